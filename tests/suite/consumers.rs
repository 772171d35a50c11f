//! Consumers: windows, acknowledgements, reloads, and what cleanup keeps for them.

use anyhow::Result;
use pg_cdc_tests::{Database, Server};

use crate::stage::{T, assert_error, assert_mentions, captured, publisher, server};

tag_module!(NotOrdered, "they have no subscriber");

const NEXT: &str = "SELECT * FROM cdc.next_window('c')";
const RELOAD: &str = "SELECT reload FROM cdc.next_window('c')";
const ACK: &str =
    "DO $$ DECLARE l pg_lsn := (SELECT to_lsn FROM cdc.next_window('c')); BEGIN CALL cdc.ack_window('c', l); END $$";

/// A consumer of `t` and `u` that has had its first load.
fn consumer<'s>(server: &'s Server, options: &str) -> Result<Database<'s>> {
    let db = publisher(server, &format!("{T} CREATE TABLE u (i int); CREATE TABLE other (i int)"))?;
    db.run(&format!(
        "CALL cdc.enable_schema('public'); CALL cdc.create_consumer('c', '{{public_t,public_u}}' {options})"
    ))?;
    assert_eq!(db.value("SELECT from_lsn > to_lsn, reload FROM cdc.next_window('c')")?, "t|{public_t,public_u}");
    db.run(ACK)?;
    Ok(db)
}

fn commit(db: &Database, sql: &str) -> Result<String> {
    db.run(sql)?;
    db.value("SELECT cdc.wait_for_capture()")
}

#[test]
fn a_window_stays_the_same_until_it_is_acknowledged() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    commit(&db, "INSERT INTO other VALUES (1)")?;
    assert_eq!(db.rows(NEXT)?, [""; 0]);

    let first = commit(&db, "INSERT INTO t VALUES (1)")?;
    let window = db.value(NEXT)?;
    assert!(window.ends_with(&format!("|{first}|{{}}")), "{window}");
    let second = commit(&db, "TRUNCATE u")?;
    db.run(&format!("BEGIN; CALL cdc.ack_window('c', '{first}'); ROLLBACK"))?;
    server.crash().and_then(|()| server.start())?;
    assert_eq!(db.value(NEXT)?, window);

    assert_error(db.error(&format!("CALL cdc.ack_window('c', '{second}')"))?, "22023", &[&first]);
    db.run(&format!("CALL cdc.ack_window('c', '{first}')"))?;
    assert_error(db.error(&format!("CALL cdc.ack_window('c', '{first}')"))?, "22023", &["no window"]);
    assert_eq!(db.value(RELOAD)?, "{public_u}");

    // The table cannot be read as of a point before a marker, so this window has to move on.
    let third = commit(&db, "TRUNCATE u")?;
    assert_eq!(db.value("SELECT to_lsn FROM cdc.next_window('c')")?, third);
    Ok(())
}

#[test]
fn a_limit_ends_a_window_at_a_whole_transaction_and_a_seek_repeats_it() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    let first = commit(&db, "INSERT INTO t VALUES (1); UPDATE t SET v = 'a'")?;
    let second = commit(&db, "INSERT INTO u VALUES (1), (2), (3)")?;
    let third = commit(&db, "DELETE FROM t")?;
    for (limit, end) in [(1, &first), (2, &first), (3, &second), (6, &third), (7, &third)] {
        assert_eq!(&db.value(&format!("BEGIN; SELECT to_lsn FROM cdc.next_window('c', {limit})"))?, end);
    }
    assert_eq!(db.value("SELECT oldest_pending_lsn, lag > '0' FROM cdc.consumers")?, format!("{first}|t"));
    db.run(ACK)?;
    assert_eq!(db.value("SELECT acknowledged_lsn, lag FROM cdc.consumers")?, format!("{third}|00:00:00"));

    db.run(&format!(
        "CALL cdc.seek_consumer('c', '{first}'); CALL cdc.create_consumer('d', '{{public_u}}', '{second}')"
    ))?;
    for name in ["c", "d"] {
        assert_eq!(
            db.value(&format!("SELECT to_lsn, reload FROM cdc.next_window('{name}', 1)"))?,
            format!("{second}|{{}}")
        );
    }
    Ok(())
}

#[test]
fn loads_that_overlap_or_fail_happen_exactly_once() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    let distributor = db.distributor();
    distributor.run(
        "CREATE TABLE loaded (i int);
         CREATE PROCEDURE load() LANGUAGE plpgsql AS $$ DECLARE w record; BEGIN
             FOR w IN SELECT * FROM cdc.next_window('c', 3) LOOP
                 INSERT INTO loaded SELECT i FROM cdc.get_all_changes_public_u(w.from_lsn, w.to_lsn);
                 CALL cdc.ack_window('c', w.to_lsn);
             END LOOP; END $$",
    )?;
    std::thread::scope(|scope| {
        let load = || {
            let (mut writer, mut session) = (db.session()?, distributor.session()?);
            (0..100).try_for_each(|i| {
                writer.run(&format!("INSERT INTO u VALUES ({i})"))?;
                session.run(&format!("BEGIN; CALL load(); {}", if i % 3 == 0 { "ROLLBACK" } else { "COMMIT" }))
            })
        };
        [scope.spawn(load), scope.spawn(load)]
            .into_iter()
            .try_for_each(|loader| loader.join().expect("a loader panicked"))
    })?;
    while !captured(&db, NEXT)?.is_empty() {
        distributor.run("CALL load()")?;
    }
    assert_eq!(distributor.digest("loaded")?, db.digest("u")?);
    Ok(())
}

#[test]
fn cleanup_waits_for_a_consumer() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    db.run("CALL cdc.alter_capture('public_t', retention => '1 ms'); CALL cdc.alter_capture('public_other', retention => '1 ms')")?;
    let end = commit(&db, "INSERT INTO t VALUES (1); INSERT INTO other VALUES (1)")?;
    db.wait_until(&format!("SELECT cdc.get_min_lsn('public_other') > '{end}'"))?;
    db.run("CALL cdc.cleanup(); CALL cdc.cleanup('public_t', cdc.get_max_lsn() + 1)")?;
    assert_eq!(db.rows("SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
    assert_mentions(
        &db.value("SELECT * FROM cdc.diagnose()")?,
        &["warning|consumer|consumer c|", "stalled", "drop_consumer"],
    );

    db.run(&format!("{ACK}; CALL cdc.cleanup()"))?;
    assert_eq!(db.value(&format!("SELECT cdc.get_min_lsn('public_t') > '{end}'"))?, "t");
    assert_eq!(db.rows("SELECT FROM cdc.diagnose() UNION ALL SELECT FROM cdc.next_window('c')")?, [""; 0]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it reads a table's past")]
fn past_its_limit_a_consumer_is_told_to_reload() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, ", max_hold => '200 ms'")?;
    let end = commit(&db, "INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")?;
    assert_eq!(db.value(RELOAD)?, "{}");
    db.run("CALL cdc.alter_capture('public_t', retention => '1 ms')")?;
    db.wait_until(&format!("SELECT cdc.get_min_lsn('public_t') > '{end}'"))?;
    assert_mentions(&db.value("SELECT * FROM cdc.diagnose()")?, &["error|consumer", "public_t", "reload"]);
    assert_eq!(
        db.value("SELECT reload, id FROM cdc.next_window('c'), cdc.get_rows_as_of_public_t(to_lsn)")?,
        "{public_t}|1"
    );
    Ok(())
}

#[test]
fn a_table_that_was_disabled_meanwhile_is_an_error_and_then_a_reload() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    db.run("CALL cdc.disable_table('t'); INSERT INTO t VALUES (1)")?;
    assert_error(db.error(NEXT)?, "22023", &["public_t"]);
    assert_mentions(&db.value("SELECT problem FROM cdc.diagnose()")?, &["public_t", "no longer captured"]);
    db.run("CALL cdc.enable_table('t')")?;
    assert_eq!(db.value(RELOAD)?, "{public_t}");
    Ok(())
}

#[test]
fn a_bad_call_is_refused_with_its_cause() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    db.run("CREATE ROLE stranger; GRANT SELECT ON t, u TO stranger")?;
    for (call, code, word) in [
        ("CALL cdc.create_consumer('c', '{public_t}')", "42710", "already exists"),
        ("CALL cdc.create_consumer('', '{public_t}')", "22023", "name"),
        ("CALL cdc.create_consumer('d', '{}')", "22023", "capture_instances"),
        ("CALL cdc.create_consumer('d', '{public_t,nope}')", "22023", "nope"),
        ("CALL cdc.create_consumer('d', '{public_t}', '0/0')", "ZC001", "readable range"),
        ("CALL cdc.create_consumer('d', '{public_t}', 'F/0')", "ZC002", "readable range"),
        ("CALL cdc.create_consumer('d', '{public_t}', max_hold => '1 year')", "22023", "90 days"),
        ("CALL cdc.seek_consumer('c', '0/1')", "ZC001", "readable range"),
        ("CALL cdc.seek_consumer('c', 'FFFFFFFF/FFFFFFFF')", "ZC002", "readable range"),
        ("CALL cdc.ack_window('c', NULL)", "22023", "lsn"),
        ("SELECT cdc.next_window('nope')", "22023", "cdc.consumers"),
        ("SELECT cdc.next_window('c', 0)", "22023", "max_changes"),
        ("CALL cdc.drop_consumer('nope')", "22023", "nope"),
        ("SET ROLE stranger; SELECT cdc.next_window('c')", "42501", "owner"),
        ("SET ROLE stranger; CALL cdc.seek_consumer('c', cdc.get_max_lsn())", "42501", "owner"),
        ("SET ROLE stranger; CALL cdc.drop_consumer('c')", "42501", "owner"),
    ] {
        assert_error(db.error(call)?, code, &[word]);
    }
    assert_eq!(db.rows("SET ROLE stranger; TABLE cdc.consumers")?, [""; 0]);
    assert_eq!(
        db.rows("CALL cdc.drop_consumer('c'); CALL cdc.drop_consumer('c', true); TABLE cdc.consumers")?,
        [""; 0]
    );
    Ok(())
}

#[test]
#[tag(NotRemote, "it reads a table's past")]
fn an_instance_that_is_replaced_while_its_changes_are_acknowledged_asks_for_a_reload() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    let mut replacing = db.session()?;
    replacing.run("BEGIN; CALL cdc.disable_table('t'); INSERT INTO t VALUES (1); CALL cdc.enable_table('t')")?;
    commit(&db, "INSERT INTO u VALUES (1)")?;
    db.run(ACK)?;
    replacing.run("COMMIT")?;
    let reload = "SELECT reload, id FROM cdc.next_window('c'), cdc.get_rows_as_of_public_t(to_lsn)";
    assert_eq!(captured(&db, reload)?, ["{public_t}|1"]);
    commit(&db, "CALL cdc.disable_table('u'); CALL cdc.enable_table('u')")?;
    assert_eq!(db.value(RELOAD)?, "{public_t,public_u}");
    db.run(ACK)?;
    assert_eq!(db.rows(NEXT)?, [""; 0]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it reads a table's past")]
fn a_window_that_a_later_retype_makes_unreadable_becomes_a_reload() -> Result<()> {
    let server = server()?;
    let db = consumer(&server, "")?;
    commit(&db, "INSERT INTO t VALUES (1, '12 EUR')")?;
    assert_eq!(db.value(RELOAD)?, "{}");
    commit(&db, "ALTER TABLE t ALTER v TYPE numeric USING split_part(v, ' ', 1)::numeric")?;
    assert_eq!(
        db.value("SELECT reload, v FROM cdc.next_window('c'), cdc.get_rows_as_of_public_t(to_lsn)")?,
        "{public_t}|12"
    );
    db.run(ACK)?;
    assert_eq!(db.rows(NEXT)?, [""; 0]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn a_consumer_can_start_where_a_table_is_being_enabled() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.create_consumer('c', '{public_t}', cdc.get_min_lsn('public_t')); INSERT INTO t VALUES (1)")?;
    let window = "SELECT reload, id FROM cdc.next_window('c'), cdc.get_all_changes_public_t(from_lsn, to_lsn)";
    assert_eq!(captured(&db, window)?, ["{}|1"]);
    Ok(())
}

/// Keeps `copy` equal to `t`, and fails at a reload.
const LOADER: &str = r#"
    CREATE TABLE copy (id int, part int, m text);
    CALL cdc.create_consumer('c', '{public_t}', markers => true);
    CREATE PROCEDURE load() LANGUAGE plpgsql AS $$
    DECLARE w record; command text;
    BEGIN
        LOOP
            SELECT * INTO w FROM cdc.next_window('c');
            EXIT WHEN NOT FOUND;
            ASSERT w.reload = '{}';
            FOR command IN SELECT cdc.marker_commands('public_t', 'public.Copy', w.from_lsn, w.to_lsn) LOOP
                EXECUTE command;
            END LOOP;
            MERGE INTO copy o
            USING (SELECT * FROM cdc.get_net_changes_public_t(w.from_lsn, w.to_lsn, markers => true)
                   WHERE "__$operation" <> 7) c ON (c.id, c.part) = (o.id, o.part)
            WHEN MATCHED AND "__$operation" = 1 THEN DELETE
            WHEN MATCHED THEN UPDATE SET m = c.m
            WHEN NOT MATCHED THEN INSERT VALUES (c.id, c.part, c.m);
            CALL cdc.ack_window('c', w.to_lsn);
        END LOOP;
    END $$"#;

fn partitioned_with_loader(server: &Server) -> Result<Database<'_>> {
    let parts: String = (0..40).map(|n| format!("CREATE TABLE p{n} PARTITION OF t FOR VALUES IN ({n});")).collect();
    let db = publisher(
        server,
        &format!(
            "CREATE TYPE mood AS ENUM ('l0', 'other');
             CREATE TABLE t (id int, part int, m mood, PRIMARY KEY (id, part)) PARTITION BY LIST (part); {parts}"
        ),
    )?;
    commit(&db, "CALL cdc.enable_table('t')")?;
    db.run(LOADER)?;
    db.run("CALL cdc.seek_consumer('c', cdc.get_max_lsn())")?;
    Ok(db)
}

#[test]
#[tag(NotRemote, "its loader reads history and writes a copy in one database")]
fn a_consumer_that_repeats_markers_need_not_reload() -> Result<()> {
    let server = server()?;
    let db = partitioned_with_loader(&server)?;
    let mut random = fastrand::Rng::with_seed(17);
    let (mut first, mut label) = (0, 0);
    for id in 0..60 {
        let part = random.u32(first..first + 3);
        let step = match random.u32(0..10) {
            0 | 1 => {
                label += 1;
                format!("ALTER TYPE mood RENAME VALUE 'l{}' TO 'l{label}'", label - 1)
            }
            2 | 3 => {
                first += 1;
                format!(
                    "{} p{}",
                    if random.bool() { "DROP TABLE" } else { "ALTER TABLE t DETACH PARTITION" },
                    first - 1
                )
            }
            4 => format!("UPDATE t SET part = {part}, m = 'other' WHERE id % 5 = {}", id % 5),
            _ => format!("INSERT INTO t VALUES ({id}, {part}, 'l{label}')"),
        };
        db.run(&step)?;
        if random.u32(0..5) == 0 || id == 59 {
            db.run("SELECT cdc.wait_for_capture()")?;
            assert_eq!(db.value("SELECT reload FROM cdc.consumers")?, "{}", "after {step}");
            db.run("CALL load()")?;
            assert_eq!(db.rows("TABLE copy ORDER BY 1")?, db.rows("TABLE t ORDER BY 1")?, "after {step}");
        }
    }
    assert!(first > 3);
    Ok(())
}

#[test]
#[tag(NotLimited, "without event triggers, every marker asks for a reload")]
fn a_marker_that_cannot_be_repeated_ahead_of_the_changes_asks_for_a_reload() -> Result<()> {
    let server = server()?;
    let db = partitioned_with_loader(&server)?;
    db.run("CALL cdc.create_consumer('plain', '{public_t}', cdc.get_max_lsn() + 1)")?;
    let start = commit(&db, "INSERT INTO t SELECT n, n, 'l0' FROM generate_series(0, 4) n")?;
    let end = commit(&db, "DROP TABLE p0")?;
    assert_eq!(db.rows("SELECT consumer, reload FROM cdc.consumers")?, ["c|{}", "plain|{public_t}"]);
    let commands = |from: &str| format!("SELECT cdc.marker_commands('public_t', '\"a;b\".C', '{from}', '{end}')");
    assert_error(db.error(&commands(&start))?, "ZC003", &["partition dropped"]);
    assert_eq!(db.rows(&commands(&end))?, [r#"DELETE FROM "a;b".c WHERE (((part IS NOT NULL) AND (part = 0)))"#]);

    for step in [
        "INSERT INTO t VALUES (9, 1); DROP TABLE p1",
        "TRUNCATE p2",
        "DROP TABLE p3; ALTER TABLE t RENAME part TO piece",
    ] {
        let before = commit(&db, "SELECT")?;
        commit(&db, step)?;
        db.run(&format!("CALL cdc.seek_consumer('c', '{before}')"))?;
        assert_eq!(db.value(RELOAD)?, "{public_t}", "after {step}");
    }
    Ok(())
}
