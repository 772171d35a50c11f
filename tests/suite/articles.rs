//! Column lists, row filters, destinations and schemas, on new and live publications.

use anyhow::Result;
use pg_cdc_tests::{Agent, apply_mode};

use crate::replica::Replica;
use crate::stage::{BIG, COPIED, DELIVERED, T, assert_error, assert_mentions, assert_omits, publisher, server};

const CUSTOMERS: &str = "CREATE TABLE customers (id int PRIMARY KEY, secret text, region text, notes text);
                         INSERT INTO customers VALUES (1, 's', 'EU', big()), (2, 's', 'US', big()), (3, 's', NULL, '');";

#[test]
fn a_row_that_enters_or_leaves_the_filter_is_an_insert_or_a_delete() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        &format!("{BIG} {CUSTOMERS} CREATE TABLE keyless (a int, b int, c int)"),
        "CALL cdc.create_publication('p');
         CALL cdc.add_article('p', 'customers', 'eu.\"Clients\"', '{region,id,notes}', $$region = 'EU' -- only these$$);
         CALL cdc.add_article('p', 'keyless', columns => '{a}', where_clause => 'b > 0')",
    )?;
    let clients = r#"SELECT id, length(notes) FROM eu."Clients" ORDER BY id"#;
    replica.deliver("")?;
    assert_eq!(replica.subscriber.rows(clients)?, ["1|128000"]);
    replica.publisher.run("UPDATE customers SET secret = 'hush'; INSERT INTO customers VALUES (4, 'hush', 'US')")?;
    replica.publisher.run("UPDATE customers SET region = CASE id WHEN 1 THEN NULL ELSE 'EU' END WHERE id < 3")?;
    replica.publisher.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(replica.publisher.rows("SELECT operation FROM cdc.browse_commands('s')")?, ["delete", "insert"]);
    replica.deliver("INSERT INTO keyless VALUES (1, 1, 1), (1, 1, 2), (1, 0, 3), (2, 0, 4); UPDATE keyless SET b = 1 - b WHERE c % 2 = 0")?;
    assert_eq!(replica.subscriber.rows(clients)?, ["2|128000"]);
    assert_eq!(replica.subscriber.rows("TABLE keyless ORDER BY a")?, ["1", "2"]);
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM pg_attribute WHERE attname = 'secret'")?, "0");

    replica.deliver("ALTER TABLE customers RENAME region TO area; ALTER TABLE customers ADD more int; ALTER TABLE customers RENAME TO c; UPDATE c SET area = 'EU'")?;
    assert_eq!(
        replica.publisher.value("SELECT * FROM cdc.articles WHERE key_columns <> '{}'")?,
        r#"p|c|eu."Clients"|{id,area,notes}|(area = 'EU'::text)|{id}|{insert,update,delete,truncate}"#
    );
    Ok(())
}

#[test]
fn a_bad_article_is_refused_with_nothing_changed() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        &format!(
            "{T} CREATE TYPE e AS ENUM ('a'); CREATE FUNCTION f(int) RETURNS int IMMUTABLE RETURN $1;
             CREATE TABLE u (id int PRIMARY KEY, a int, g int GENERATED ALWAYS AS (a) STORED, e e, r regclass)"
        ),
    )?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    for (options, sqlstate, words) in [
        ("where_clause => 'a >'", "42601", "cannot filter"),
        ("where_clause => 'WHERE a > 1'", "42601", "without the word WHERE"),
        ("where_clause => 'true); DROP TABLE t; SELECT (1'", "42601", "cannot filter"),
        ("where_clause => 'true), TABLE t WHERE (true'", "42601", "cannot filter"),
        ("where_clause => 'nope = 1'", "42703", "nope"),
        ("where_clause => 'a'", "42804", "boolean"),
        ("where_clause => 'a > random()'", "0A000", "mutable"),
        (
            "where_clause => 'public.f(a) = 1'",
            if db.is_local() { "0A000" } else { "42883" },
            if db.is_local() { "User-defined" } else { "does not exist" },
        ),
        ("where_clause => $$e = 'a'$$", "0A000", if db.is_local() { "User-defined types" } else { "type" }),
        ("where_clause => 'a IN (SELECT 1)'", "0A000", "cannot filter"),
        ("where_clause => 'g = 1'", "0A000", "generated"),
        ("where_clause => 'r IS NULL'", "0A000", if db.is_local() { "catalog" } else { "type" }),
        ("columns => '{a}'", "42P10", "It lacks id"),
        ("columns => '{}'", "42P10", "no column"),
        ("columns => '{id,A}'", "42703", "{id,a,g,e,r}"),
        ("destination => 't'", "42710", "same destination, public.t"),
        ("destination => 'a.b.c'", "42602", "schema.table"),
        ("destination => 'pgcdc.articles'", "42602", "outside the schemas"),
        ("destination => 'two words'", "22023", "identifier"),
    ] {
        assert_error(db.error(&format!("CALL cdc.add_article('p', 'u', {options})"))?, sqlstate, &[words]);
    }
    // A shadow does not know what a column is generated from, so there it is the publisher that refuses.
    let ungenerable = "CALL cdc.add_article('p', 'u', columns => '{id,g}')";
    if db.is_local() {
        assert_error(db.error(ungenerable)?, "42P10", &["generate"]);
    } else {
        db.run(ungenerable)?;
        assert_error(db.error("SELECT cdc.wait_for_capture()")?, "55000", &["generate", "cdc.drop_article()"]);
        db.run("CALL cdc.drop_article('p', 'u')")?;
    }
    assert_error(db.error("CALL cdc.add_article('p', 't')")?, "42710", &["cdc.alter_article()"]);
    assert_error(db.error("CALL cdc.alter_article('p', 'u')")?, "42704", &["cdc.add_article()"]);
    assert_error(db.error("CALL cdc.alter_article('p', 't', columns => '{v}')")?, "42P10", &["It lacks id"]);
    assert_error(db.error("CALL cdc.create_publication('q', schemas => '{nope}')")?, "3F000", &["nope"]);
    assert_eq!(db.rows("SELECT source, columns FROM cdc.articles")?, ["t|{id,v}"]);
    assert_eq!(db.value("SELECT relreplident FROM pg_class WHERE relname = 'u'")?, "d");
    Ok(())
}

#[test]
#[tag(NotRemote, "it expects DDL to be refused for what only the distributor knows")]
fn ddl_that_would_break_a_row_filter_is_refused() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (id int PRIMARY KEY, a int, e text)"))?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    db.run("CALL cdc.add_article('p', 'u', 'w', '{id,e}', 'a > 0'); CALL cdc.drop_article('p', 'pg_class', if_exists => true)")?;
    for (ddl, sqlstate) in [("ALTER TABLE u DROP a", "2BP01"), ("ALTER TABLE u ALTER a TYPE text", "42883")] {
        assert_error(db.error(ddl)?, sqlstate, &["HINT"]);
    }
    Ok(())
}

#[test]
fn changing_a_live_publication_copies_only_that_table() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{BIG} {T} {CUSTOMERS} INSERT INTO t VALUES (1); ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES customers"
    );
    let replica = Replica::declare(&server, &schema, "CALL cdc.create_publication('p', '{t}')")?;
    replica.deliver("")?;
    let (untouched, keys) = ("SELECT xmin FROM t", "SELECT count(*) FROM pg_constraint WHERE conname = 't_id_fkey'");
    let before = replica.subscriber.value(untouched)?;
    for (call, copied, foreign_keys) in [
        ("add_article('p', 'customers')", "copied 3 rows of public.customers", "1"),
        ("alter_article('p', 'customers', where_clause => 'id > 1', columns => '{id,region}')", "copied 2 rows", "0"),
        ("alter_article('p', 'customers', where_clause => NULL)", "copied 3 rows", "1"),
        ("alter_article('p', 'customers', columns => NULL)", "copied 3 rows", "1"),
        ("drop_article('p', 'customers')", "has left the publication", "0"),
        ("add_article('p', 'customers')", "copied 3 rows", "1"),
        ("alter_article('p', 'customers', destination => 'clients')", "copied 3 rows of public.clients", "1"),
    ] {
        let change = "UPDATE customers SET region = region || '!'";
        assert_mentions(&replica.deliver(&format!("{change}; CALL cdc.{call}; {change}"))?, &[copied]);
        replica.deliver(change)?;
        assert_eq!(replica.subscriber.value(keys)?, foreign_keys, "after {call}");
    }
    assert_eq!(replica.subscriber.value(untouched)?, before);
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM customers")?, "3");
    assert_eq!(
        replica.publisher.rows("SELECT state, rows_copied FROM cdc.article_status")?,
        ["streaming|3", "streaming|1"]
    );
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn an_article_that_cannot_be_copied_stops_at_its_place_and_can_be_withdrawn() -> Result<()> {
    let server = server()?;
    let replica =
        Replica::declare(&server, &format!("{T} CREATE TABLE u (i int)"), "CALL cdc.create_publication('p', '{t}')")?;
    replica.deliver("")?;
    replica.subscriber.run("CREATE TABLE u AS SELECT 7 AS i")?;
    for sql in ["INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2); CALL cdc.add_article('p', 'u')"] {
        replica.publisher.run(sql)?;
    }
    assert_mentions(
        &replica.fail("INSERT INTO t VALUES (3)")?,
        &["public.u on the subscriber is not empty", "if_not_empty"],
    );
    assert_eq!(replica.subscriber.rows("SELECT id FROM t")?, ["1"]);
    let skip = format!("CALL cdc.skip_transaction('s', '{}')", replica.status("error_lsn")?);
    assert_error(replica.publisher.error(&skip)?, "55000", &["if_not_empty"]);
    replica.deliver("CALL cdc.drop_article('p', 'u')")?;
    assert_eq!(replica.subscriber.value("TABLE u")?, "7");
    Ok(())
}

#[test]
fn a_filter_that_fails_on_a_row_stops_neither_the_application_nor_the_log_reader() -> Result<()> {
    let server = server()?;
    let declarations = "CALL cdc.enable_table('t'); CALL cdc.create_publication('p'); CALL cdc.add_article('p', 't', where_clause => '10 / id > 1')";
    let replica = Replica::declare(&server, T, declarations)?;
    replica.deliver("")?;
    assert_mentions(&replica.fail("INSERT INTO t VALUES (0), (1)")?, &["division by zero", "public.t"]);
    assert_eq!(replica.publisher.value("SELECT count(*) FROM cdc.get_all_changes_public_t()")?, "2");
    assert_mentions(&replica.deliver("DELETE FROM t WHERE id = 0")?, &["its filter failed on a row"]);
    Ok(())
}

#[test]
fn a_schema_brings_its_future_tables() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        &format!("{T} CREATE SCHEMA other; CREATE ROLE app ROLE postgres; GRANT CREATE ON SCHEMA public TO app"),
    )?;
    let tables = || replica.publisher.value("SELECT string_agg(source::text, ' ') FROM cdc.articles");
    let log = replica.deliver(
        "SET ROLE app; CREATE TABLE a (id serial, v text); INSERT INTO a (v) VALUES ('x'); UPDATE a SET v = 'y';
         ALTER TABLE a ADD PRIMARY KEY (id); UPDATE a SET v = 'z'; CREATE UNLOGGED TABLE scratch (i int); CREATE TEMP TABLE mine (i int)",
    )?;
    // Without event triggers a new table is found only later, so it is copied, and keeps the full replica identity.
    let identity = replica.publisher.value("SELECT relreplident FROM pg_class WHERE relname = 'a'")?;
    let expected = if replica.publisher.has_event_triggers() { (false, "d") } else { (true, "f") };
    assert_eq!((log.contains(COPIED), identity.as_str()), expected, "{log}");
    replica.deliver(
        "CREATE TABLE b AS SELECT 1 AS i; CREATE TABLE other.c AS SELECT 2 AS i; ALTER TABLE other.c SET SCHEMA public",
    )?;
    assert_eq!(tables()?, "a b c t");
    replica.deliver(
        "ALTER TABLE b SET SCHEMA other; CALL cdc.drop_article('p', 'c'); ALTER TABLE c ADD j int; DROP TABLE t",
    )?;
    assert_eq!(tables()?, "a");
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM other.b, c")?, "1");
    replica.deliver("CALL cdc.alter_publication('p', schemas => '{other}')")?;
    assert_eq!(tables()?, "other.b");
    replica.deliver_no_article("DROP SCHEMA other CASCADE")?;
    replica.deliver("CREATE SCHEMA other; CREATE TABLE other.b AS SELECT 'after a reset' AS v")?;
    assert_eq!(replica.publisher.value("SELECT schemas, articles FROM cdc.publications")?, "{other}|1");
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn a_table_that_is_being_created_while_its_schema_is_published_is_not_missed() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let (mut creating, mut old) = (db.session()?, db.session()?);
    creating.run("BEGIN; CREATE TABLE a (i int)")?;
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")?;
    std::thread::scope(|scope| {
        let publishing = scope.spawn(|| db.run("CALL cdc.create_publication('p', schemas => '{public}')"));
        db.wait_until("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event IN ('relation', 'PgSleep'))")?;
        creating.run("COMMIT")?;
        publishing.join().expect("it panicked")
    })?;
    assert_eq!(db.rows("SELECT source FROM cdc.articles")?, ["a", "t"]);
    assert_error(old.error("CREATE TABLE b (i int)")?, "40001", &["Retry"]);
    Ok(())
}

#[test]
#[tag(NotSuperuser, "ALTER PUBLICATION makes its transactions take turns")]
fn tables_are_created_side_by_side() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, "CREATE TABLE p (i int) PARTITION BY LIST (i)")?;
    let mut slow = replica.publisher.session()?;
    slow.run("BEGIN; CREATE TABLE a (i int); INSERT INTO a VALUES (1)")?;
    replica.deliver("SET lock_timeout = '5s'; CREATE TABLE b (i int); CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1); DROP TABLE b")?;
    slow.run("COMMIT")?;
    replica.deliver("").map(drop)
}

#[test]
fn a_table_that_replaces_a_published_one_is_noticed_and_gets_its_options() -> Result<()> {
    let server = server()?;
    let declarations = "CALL cdc.create_publication('p'); CALL cdc.add_article('p', 't', 'copy', '{id}', $$v <> ''$$)";
    let replica = Replica::declare(&server, T, declarations)?;
    let swap = "CREATE TABLE t2 (LIKE t INCLUDING ALL); INSERT INTO t2 VALUES (1, 'secret'), (2, ''); DROP TABLE t; ALTER TABLE t2 RENAME TO t";
    for (call, articles) in [(0, "1"), (1, "0")] {
        replica.deliver_no_article(swap)?;
        let advice = replica.publisher.value("SELECT advice FROM cdc.diagnose() WHERE advice ~ 'add_article'")?;
        let calls: Vec<_> = advice.split("CALL ").skip(1).map(|rest| rest.rsplit_once(')').unwrap().0).collect();
        let advised = format!("CALL {})", calls[call]);
        if articles == "0" { replica.deliver_no_article(&advised) } else { replica.deliver(&advised).map(drop) }?;
        assert_eq!(
            replica.publisher.value(
                "SELECT count(*), (SELECT count(*) FROM cdc.diagnose() WHERE advice ~ 'add_article') FROM cdc.articles"
            )?,
            format!("{articles}|0")
        );
        assert_eq!(replica.subscriber.rows("TABLE copy")?, ["1"]);
    }
    Ok(())
}

#[test]
fn a_subscribers_own_tables_may_be_wider_partitioned_or_full() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(5, 2), s varchar(3)); CREATE TABLE keyless (LIKE t);
         INSERT INTO t VALUES (1, 1.5, 'a'); INSERT INTO keyless TABLE t",
        "CALL cdc.create_publication('p', '{t,keyless}')",
    )?;
    replica.subscriber.run(
        "CREATE TABLE t (mine int DEFAULT 7, s text, n numeric(9, 4), id bigint PRIMARY KEY); INSERT INTO t (id) VALUES (9);
         CREATE TABLE keyless (LIKE t) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF keyless FOR VALUES IN (1);
         CREATE TABLE rest PARTITION OF keyless DEFAULT",
    )?;
    assert_mentions(&replica.fail("")?, &["is not empty"]);
    replica.publisher.run("CALL cdc.alter_subscription('s', if_not_empty => 'truncate')")?;
    for step in [
        "",
        "INSERT INTO keyless VALUES (2, 1.5, 'a'), (3, 2, 'b'); UPDATE t SET n = 2.25; DELETE FROM keyless WHERE id = 2",
        "ALTER TABLE t ALTER s TYPE varchar(9)",
    ] {
        replica.publisher.run(step)?;
        Agent::once(&replica.publisher)?;
    }
    assert_eq!(replica.subscriber.rows("SELECT *, pg_typeof(s) FROM t")?, ["7|a|2.2500|1|text"]);
    assert_eq!(replica.subscriber.rows("SELECT id FROM keyless ORDER BY id")?, ["1", "3"]);
    assert_mentions(&replica.command(0, &["validate", "--subscription", "s"])?, &["All 3 rows of 2 tables are equal"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn without_a_snapshot_the_stream_starts_where_the_subscription_was_made() -> Result<()> {
    let server = server()?;
    let replica = Replica { publisher: publisher(&server, T)?, subscriber: server.create_database("subscriber")? };
    let db = &replica.publisher;
    db.run("CALL cdc.create_publication('p', '{t}'); CALL cdc.pause_capture()")?;
    db.run("INSERT INTO t VALUES (1, 'had')")?;
    db.run(&format!(
        "CALL cdc.create_subscription('s', 'p', $${}$$, snapshot => false, apply_mode => '{}')",
        replica.subscriber.conninfo(),
        apply_mode()
    ))?;
    db.run("UPDATE t SET v = 'new'; ALTER TABLE t ADD w int DEFAULT 5; INSERT INTO t VALUES (2); CALL cdc.resume_capture()")?;
    assert_mentions(&replica.fail("")?, &["has no table public.t", "snapshot => false"]);
    replica.subscriber.run(&format!("{T} INSERT INTO t VALUES (1, 'had')"))?;
    assert_omits(&replica.deliver("")?, DELIVERED, COPIED);
    Ok(())
}

#[test]
fn read_only_tables_refuse_every_writer_but_the_agent() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    replica
        .publisher
        .run("CALL cdc.alter_subscription('s', read_only => true); CREATE TABLE u (i int); INSERT INTO t VALUES (1)")?;
    replica.catch_up()?;
    for write in ["INSERT INTO t VALUES (2)", "UPDATE t SET v = ''", "DELETE FROM u", "TRUNCATE t"] {
        assert_error(replica.subscriber.error(write)?, "25006", &["read-only copy", "subscription \"s\""]);
    }
    replica.publisher.run("CALL cdc.drop_article('p', 'u'); TRUNCATE t")?;
    replica.catch_up()?;
    replica.subscriber.run("DELETE FROM u")?;
    replica.publisher.run("CALL cdc.alter_subscription('s', read_only => false)")?;
    replica.subscriber.wait_until("SELECT count(*) = 0 FROM pg_trigger WHERE tgname = 'pgcdc_read_only'")
}
