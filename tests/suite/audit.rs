//! `audit()`, `set_context()` and `erase_history()`.

use anyhow::Result;
use pg_cdc_tests::Database;

use crate::stage::{BIG, Pair, T, assert_error, captured, publisher, server};

#[test]
fn every_table_is_listed_in_commit_order_and_each_change_once() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (at timestamptz)"))?;
    db.run("CALL cdc.enable_table('t', 'narrow', captured_columns => '{id}'); CALL cdc.enable_table('t'); CALL cdc.enable_table('u')")?;
    db.run("INSERT INTO t VALUES (1, 'a'); INSERT INTO u VALUES ('2031-04-05 12:00+02'); UPDATE t SET v = 'b'")?;
    let middle = db.value("SELECT now()")?;
    db.run("UPDATE t SET id = 2; DELETE FROM t; TRUNCATE u")?;

    let all = [
        r#"public.t|insert|NULL|{"v": "a", "id": 1}|{id,v}"#,
        r#"public.u|insert|NULL|{"at": "2031-04-05T10:00:00+00:00"}|{at}"#,
        r#"public.t|update|{"v": "a", "id": 1}|{"v": "b", "id": 1}|{v}"#,
        r#"public.t|update|{"v": "b", "id": 1}|{"v": "b", "id": 2}|{id}"#,
        r#"public.t|delete|{"v": "b", "id": 2}|NULL|{id,v}"#,
        "public.u|truncate|NULL|NULL|NULL",
    ];
    for (arguments, places) in [
        ("", &[0, 1, 2, 3, 4, 5][..]),
        (&format!("since => '{middle}'"), &[3, 4, 5]),
        (&format!("until => '{middle}'"), &[0, 1, 2]),
        ("since => now()", &[]),
        ("source => 'u'", &[1, 5]),
        (r#"source => 't', key => '{"id": "2"}'"#, &[3, 4]),
        (r#"key => '{"at": "2031-04-05 19:00+09"}'"#, &[1, 5]),
    ] {
        let query =
            format!("SELECT table_name, operation, old_row, new_row, changed_columns FROM cdc.audit({arguments})");
        assert_eq!(captured(&db, &query)?, places.iter().map(|&place| all[place]).collect::<Vec<_>>(), "{arguments}");
    }
    for (arguments, word) in [
        ("source => 'pg_class'", "not captured"),
        ("key => '7'", "JSON object"),
        (r#"key => '{"nope": 1}'"#, "cdc.captured_columns"),
        (r#"key => '{"id": "x"}'"#, "does not fit"),
    ] {
        assert_error(db.error(&format!("SELECT cdc.audit({arguments})"))?, "22023", &[word]);
    }
    Ok(())
}

#[test]
fn a_context_belongs_to_its_transaction_and_names_the_session_user() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        &format!("{T} CREATE ROLE app; CREATE ROLE worn; GRANT worn TO app; GRANT ALL ON t TO worn"),
    )?;
    db.run("CALL cdc.enable_table('t')")?;
    let mut session = db.session()?;
    session.run("SET SESSION AUTHORIZATION app; SET ROLE worn")?;
    for transaction in [
        "SELECT cdc.set_context('1'); INSERT INTO t VALUES (1); SELECT cdc.set_context('2')",
        "INSERT INTO t VALUES (2)",
        "BEGIN; SAVEPOINT s; SELECT cdc.set_context('3'); ROLLBACK TO s; INSERT INTO t VALUES (3); COMMIT",
        "BEGIN READ ONLY; SELECT cdc.set_context('4'); COMMIT",
        "SELECT cdc.set_context(NULL); INSERT INTO t VALUES (4)",
    ] {
        session.run(transaction)?;
    }
    assert_eq!(
        captured(&db, "SELECT changed_by, context FROM cdc.audit()")?,
        ["app|2", "NULL|NULL", "NULL|NULL", "app|NULL"]
    );
    assert_error(session.error("SELECT cdc.set_context(to_jsonb(repeat('x', 70000)))")?, "54000", &["65536"]);
    Ok(())
}

/// The tables of ours in which a text is to be found.
fn holders(db: &Database, text: &str) -> Result<Vec<String>> {
    db.rows(&format!(
        "SELECT relname FROM pg_class WHERE relnamespace = 'cdc_internal'::regnamespace AND relkind = 'r'
         AND query_to_xml(format('SELECT t::text FROM cdc_internal.%I t', relname), false, false, '')::text ~ '{text}'"
    ))
}

#[test]
fn an_erased_row_is_in_no_table_of_ours_under_any_key_that_it_had() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} {BIG}"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('t', 'second')")?;
    db.run(
        "INSERT INTO t VALUES (1, 'earlier'); DELETE FROM t; INSERT INTO t VALUES (1, 'secret' || big()), (5, 'other')",
    )?;
    db.run("UPDATE t SET id = 2 WHERE id = 1; ALTER TABLE t ALTER id TYPE text; INSERT INTO t VALUES (1, 'later')")?;
    db.run("UPDATE t SET id = 3, v = 'secret too' WHERE id = '2'; DELETE FROM t WHERE id = '3'")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(holders(&db, "secret")?.len(), 4);

    db.run(r#"CALL cdc.erase_history('t', '{"id": 3}')"#)?;
    assert_eq!(holders(&db, "secret")?, [""; 0]);
    assert_eq!(
        db.rows("SELECT operation, coalesce(new_row, old_row)->>'v', changed_by FROM cdc.audit()")?,
        [
            "insert|earlier|NULL",
            "delete|earlier|NULL",
            "insert|other|NULL",
            "rewrite|NULL|NULL",
            "insert|later|NULL",
            "erase|NULL|postgres"
        ]
    );
    Ok(())
}

#[test]
fn a_consumer_that_has_not_seen_the_erased_changes_reloads() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} INSERT INTO t VALUES (1), (2)"))?;
    db.run("CALL cdc.enable_table('t')")?;
    db.run("SELECT cdc.wait_for_capture(); CALL cdc.create_consumer('c', '{public_t}', cdc.get_min_lsn('public_t')); DELETE FROM t WHERE id = 1")?;
    let window = captured(&db, "SELECT to_lsn FROM cdc.next_window('c')")?.concat();
    db.run(r#"CALL cdc.erase_history('t', '{"id": 1}')"#)?;
    assert_error(db.error(&format!("CALL cdc.ack_window('c', '{window}')"))?, "40001", &["erased"]);
    assert_eq!(
        db.value("SELECT reload, id FROM cdc.next_window('c'), cdc.get_rows_as_of_public_t(to_lsn)")?,
        "{public_t}|2"
    );
    Ok(())
}

#[test]
fn erasure_is_refused_while_a_subscription_needs_the_changes() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    pair.deliver()?;
    db.run("INSERT INTO t VALUES (1, 'secret'); DELETE FROM t")?;
    let erase = r#"CALL cdc.erase_history('t', '{"id": 1}')"#;
    assert_error(db.error(erase)?, "55006", &["subscription \"s\""]);
    db.run(r#"CALL cdc.erase_history('t', '{"id": 9}')"#)?;

    pair.deliver()?;
    db.run("INSERT INTO t VALUES (2, 'pending')")?;
    db.run(erase)?;
    let wanted = r#"{"schema": "public", "name": "t", "values": {"v": "secret"}}"#;
    assert_eq!(
        db.rows(&format!("SELECT FROM cdc_internal.queue WHERE cdc_internal.segment_mentions(segment, '{wanted}')"))?,
        [""; 0]
    );
    assert_eq!(holders(db, "secret")?, [""; 0]);
    pair.deliver()
}

#[test]
fn an_erasure_that_could_miss_something_is_refused() -> Result<()> {
    let server = server()?;
    let db =
        publisher(&server, &format!("{T} CREATE TABLE u (i int); CREATE ROLE reader; GRANT SELECT ON t TO reader"))?;
    db.run("CALL cdc.enable_table('t')")?;
    let erase = r#"CALL cdc.erase_history('t', '{"id": 1}')"#;
    for (call, code, word) in [
        (r#"CALL cdc.erase_history('t', '{"v": "a"}')"#, "22023", "{id}"),
        (r#"CALL cdc.erase_history('t', '{"id": 1.5}')"#, "22023", "does not fit"),
        ("CALL cdc.erase_history('t', '{}')", "22023", "JSON object"),
        ("CALL cdc.erase_history('t', NULL)", "22023", "key"),
        (r#"CALL cdc.erase_history('u', '{"i": 1}')"#, "22023", "neither captured nor published"),
        (&format!("SET ROLE reader; {erase}"), "42501", "owner"),
        (&format!("DELETE FROM t; {erase}"), "25001", "Commit first"),
    ] {
        assert_error(db.error(call)?, code, &[word]);
    }
    db.run("CALL cdc.enable_table('t', 'blind', captured_columns => '{v}', supports_net_changes => false)")?;
    assert_error(db.error(erase)?, "22023", &["blind"]);
    Ok(())
}
