//! The application is left alone, and no change of a table's shape is passed over.

use anyhow::Result;
use pg_cdc_tests::{Database, major_version};

use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

#[test]
fn a_kind_of_table_that_is_not_followed_is_refused() -> Result<()> {
    let server = server()?;
    let db =
        publisher(&server, &format!("{T} CREATE VIEW v AS SELECT 1 AS i; CREATE UNLOGGED TABLE unlogged (i int)"))?;
    for (table, reason) in [
        // A distributor has no shadow of a view.
        (if db.is_local() { "v" } else { "pg_tables" }, "not a table"),
        ("unlogged", "unlogged"),
        ("pg_class", "system table"),
        ("cdc_internal.queue", "system table"),
    ] {
        assert_error(db.error(&format!("CALL cdc.enable_table('{table}')"))?, "0A000", &[reason, "HINT"]);
        assert_error(db.error(&format!("CALL cdc.create_publication('p', '{{t,{table}}}')"))?, "0A000", &[reason]);
    }
    assert_error(db.error("CALL cdc.enable_table('nope')")?, "42P01", &["nope"]);
    assert_error(db.error("CALL cdc.create_publication('p', '{t,nope}')")?, "42P01", &["nope"]);
    assert_error(db.error("CALL cdc.enable_table(NULL)")?, "22023", &["source"]);
    assert_eq!(db.rows("SELECT tablename FROM pg_publication_tables")?, ["control"]);
    Ok(())
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn a_source_cannot_be_taken_out_of_our_publication() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE keyless (i int)")?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.create_publication('p', '{keyless}')")?;
    let (captured, published) =
        ("cdc.disable_table('public.t', 'public_t')", "cdc.drop_article('p', 'public.keyless')");
    for (ddl, way_out) in [
        ("ALTER PUBLICATION pg_cdc DROP TABLE t", captured),
        ("ALTER PUBLICATION pg_cdc DROP TABLE keyless", published),
    ] {
        assert_error(db.error(ddl)?, "0A000", &[way_out]);
    }
    Ok(())
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn an_old_snapshot_does_not_get_past_the_guard() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (i int)"))?;
    let (mut altering, mut enabling) = (db.session()?, db.session()?);
    for session in [&mut altering, &mut enabling] {
        session.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")?;
    }
    db.run("CALL cdc.enable_table('t'); ALTER TABLE u ADD j int")?;
    assert_error(altering.error("ALTER TABLE t ADD w int")?, "40001", if db.is_local() { &["Retry"] } else { &[] });
    assert_error(enabling.error("CALL cdc.enable_table('u')")?, "40001", &["Retry"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it tampers with the extension's event triggers; see remote::following")]
fn a_change_behind_the_guards_back_is_a_gap_for_that_table_alone() -> Result<()> {
    for ddl in ["ALTER TABLE t DROP v, ADD w text", "ALTER TABLE t REPLICA IDENTITY DEFAULT"] {
        let server = server()?;
        let pair = Pair::new(&server, &format!("{T} CREATE TABLE other (i int)"))?;
        let db = &pair.publisher;
        pair.deliver()?;
        db.run("INSERT INTO t VALUES (1, 'a')")?;
        let before = db.value("SELECT cdc.wait_for_capture()")?;
        db.run(&format!("ALTER EVENT TRIGGER pg_cdc_ddl DISABLE; {ddl}; DELETE FROM t; INSERT INTO other VALUES (1)"))?;

        assert_eq!(captured(db, "SELECT i FROM cdc.get_all_changes_public_other()")?, ["1"]);
        assert_error(db.error("SELECT cdc.get_all_changes_public_t()")?, "ZC001", &["gap", "event triggers"]);
        assert_eq!(db.rows(&format!("SELECT v FROM cdc.get_all_changes_public_t(to_lsn => '{before}')"))?, ["a"]);
        assert_mentions(&pair.fail()?, &["did not fire", "public.t"]);
        assert_eq!(pair.status("state, applied_lsn, error_sqlstate")?, format!("stopped|{before}|55000"));
        db.run("ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS; INSERT INTO t VALUES (2)")?;
        db.run("CALL cdc.restart_capture()")?;
        pair.deliver()?;
    }
    Ok(())
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn our_publication_cannot_be_dropped_or_altered() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    for ddl in [
        "DROP PUBLICATION pg_cdc",
        "ALTER PUBLICATION pg_cdc RENAME TO other",
        "ALTER PUBLICATION pg_cdc SET (publish = 'insert')",
        "ALTER PUBLICATION pg_cdc SET TABLE t",
    ] {
        assert_error(db.error(ddl)?, "2BP01", &["cdc.disable_db()"]);
    }
    Ok(())
}

#[test]
fn the_applications_writes_go_on_working() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        "CREATE TABLE keyless (a int); CREATE TABLE none (id int PRIMARY KEY); ALTER TABLE none REPLICA IDENTITY NOTHING;
         CREATE TABLE g (id int PRIMARY KEY, a int, b int GENERATED ALWAYS AS (a * 2) STORED)",
    )?;
    let db = &pair.publisher;
    let options = if major_version()? >= 18 { "WITH (publish_generated_columns = stored)" } else { "" };
    db.run(&format!("CREATE PUBLICATION everything FOR TABLES IN SCHEMA public {options}"))?;
    pair.deliver()?;
    for _ in 0..2 {
        db.run(
            "INSERT INTO keyless VALUES (1); UPDATE keyless SET a = 2; INSERT INTO none VALUES (1); DELETE FROM none;
             DELETE FROM g; INSERT INTO g VALUES (1, 1); UPDATE g SET a = 3",
        )?;
        pair.deliver()?;
    }
    db.wait_until("SELECT count(segment) = 0 FROM cdc_internal.queue")?;

    // These tables could not be updated under their own identity any more, so they keep ours.
    db.run("CALL cdc.disable_db()")?;
    db.run("UPDATE keyless SET a = 3; DELETE FROM none")?;
    let identities = "SELECT relreplident FROM pg_class WHERE relname IN ('g', 'keyless', 'none') ORDER BY relname";
    assert_eq!(db.rows(identities)?, ["d", "f", "f"]);
    Ok(())
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn a_column_list_that_would_break_updates_is_refused_in_either_order() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let theirs = "CREATE PUBLICATION theirs FOR TABLE t (id)";
    db.run(theirs)?;
    assert_error(db.error("CALL cdc.enable_table('t')")?, "0A000", &["publication theirs", "UPDATE"]);
    db.run("CALL cdc.create_publication('keeps_its_identity', '{t}'); UPDATE t SET v = 'a'")?;

    db.run("DROP PUBLICATION theirs; CALL cdc.enable_table('t')")?;
    assert_error(db.error(theirs)?, "0A000", &["publication theirs"]);
    db.run("UPDATE t SET v = 'b'")
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn enabling_waits_for_an_open_writer_without_making_others_wait() -> Result<()> {
    for call in [
        "CALL cdc.enable_table('t'); CALL cdc.create_publication('p', '{t}')",
        "CALL cdc.create_publication('p', '{t}')",
    ] {
        let server = server()?;
        let db = publisher(&server, T)?;
        let subscriber = server.create_database("subscriber")?;
        let mut writer = db.session()?;
        let pid = writer.value("BEGIN; INSERT INTO t VALUES (1, 'a'); SELECT pg_backend_pid()")?;
        assert_error(db.error(&format!("SET lock_timeout = '300ms'; {call}"))?, "55P03", &[&format!("process {pid}")]);

        std::thread::scope(|scope| {
            let enabling = scope.spawn(|| db.run(call));
            db.wait_until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")?;
            // Were it queued behind the enabling, which waits for the writer, this would never return.
            db.run("SET statement_timeout = '60s'; INSERT INTO t VALUES (0, 'passing')")?;
            writer.run("INSERT INTO t VALUES (2, 'b'); COMMIT")?;
            enabling.join().expect("the enabling panicked")
        })?;
        db.subscribe("s", "p", &subscriber)?;
        pg_cdc_tests::Agent::once(&db)?;
        writer.run("INSERT INTO t VALUES (3, 'c')")?;
        pg_cdc_tests::Agent::once(&db)?;
        assert_eq!(subscriber.rows("SELECT id FROM t ORDER BY id")?, ["0", "1", "2", "3"]);
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn enabling_gives_up_rather_than_keep_the_application_waiting_for_an_earlier_table() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (id int)"))?;
    let (mut writer, mut other) = (db.session()?, db.session()?);
    writer.run("BEGIN; INSERT INTO u VALUES (1)")?;
    // With the writer it is a deadlock.
    for waiter in [&mut other, &mut writer] {
        std::thread::scope(|scope| {
            let enabling = scope.spawn(|| db.error("CALL cdc.enable_table('t'); CALL cdc.enable_table('u')"));
            db.wait_until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'u'::regclass AND NOT granted")?;
            waiter.run("SET statement_timeout = '60s'; SET deadlock_timeout = '60s'; DELETE FROM t")?;
            enabling.join().expect("it panicked").map(|error| assert_error(error, "55P03", &["holding up others"]))
        })?;
    }
    writer.run("COMMIT")
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn the_tables_of_an_altered_type_are_locked_together() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, "CREATE TYPE e AS ENUM ('a', 'b'); CREATE TABLE t (e e); CREATE TABLE u (e e)")?;
    let (db, mut writer) = (&pair.publisher, pair.publisher.session()?);
    pair.deliver()?;
    writer.run("BEGIN; INSERT INTO u VALUES ('a')")?;
    std::thread::scope(|scope| {
        let altering = scope.spawn(|| db.run("ALTER TYPE e RENAME VALUE 'b' TO 'c'"));
        db.wait_until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'u'::regclass AND NOT granted")?;
        writer.run("SET statement_timeout = '60s'; INSERT INTO t VALUES ('b'); COMMIT")?;
        altering.join().expect("it panicked")
    })?;
    pair.deliver()
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn the_index_that_identifies_a_partitions_rows_stays_too() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF t DEFAULT;
         CREATE UNIQUE INDEX own ON leaf (id); ALTER TABLE leaf REPLICA IDENTITY USING INDEX own",
    )?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    assert_error(db.error("DROP INDEX CONCURRENTLY own")?, "0A000", &["public.leaf", "replica identity"]);
    db.run("INSERT INTO t VALUES (1); DELETE FROM t")
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn the_index_of_a_replica_identity_cannot_be_dropped_concurrently() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE t (id int NOT NULL, v text); CREATE UNIQUE INDEX by_id ON t (id); CREATE INDEX by_v ON t (v);
         ALTER TABLE t REPLICA IDENTITY USING INDEX by_id; INSERT INTO t VALUES (1)",
    )?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    assert_error(db.error("DROP INDEX CONCURRENTLY by_id")?, "0A000", &["updates would fail", "REPLICA IDENTITY"]);
    db.run("UPDATE t SET v = 'still works'; ALTER TABLE t REPLICA IDENTITY DEFAULT")?;
    db.run("DROP INDEX CONCURRENTLY by_id")?;
    db.run("UPDATE t SET v = 'and without a key'")?;
    db.run("DROP INDEX CONCURRENTLY by_v")?;
    db.run("DROP INDEX CONCURRENTLY IF EXISTS by_v")
}

#[test]
#[tag(NotRemote, "it tampers with the extension's event triggers; see remote::following")]
fn tables_that_got_out_of_step_can_each_be_released() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE TABLE a (i int); CREATE TABLE b (i int); CREATE TABLE c (i int)")?;
    db.run("CALL cdc.create_publication('a', '{a}'); CALL cdc.create_publication('b', '{b}')")?;
    db.run("SET pg_cdc.is_own_ddl = on; ALTER TABLE a ADD j int; ALTER TABLE b ADD j int")?;
    assert_error(db.error("CALL cdc.enable_table('a')")?, "55000", &["cdc.restart_capture()"]);
    for call in ["enable_table('c')", "drop_publication('a')", "drop_publication('b')", "enable_table('a')"] {
        db.run(&format!("CALL cdc.{call}"))?;
    }
    Ok(())
}

/// Runs `meanwhile` between an insert into captured table `g` and an update, which must succeed.
fn update_beside_a_generated_column(meanwhile: impl FnOnce(&Database) -> Result<()>) -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE g (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED, v int)",
    )?;
    db.run("CALL cdc.enable_table('g'); INSERT INTO g (id) VALUES (1)")?;
    meanwhile(&db)?;
    db.run("UPDATE g SET v = 7")?;
    assert_eq!(captured(&db, "SELECT id, v FROM cdc.get_all_changes_public_g()")?, ["1|NULL", "1|7"]);
    Ok(())
}

#[test]
#[tag(Since(18), "publish_generated_columns came with 18")]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn a_move_that_would_make_a_partitions_updates_fail_is_refused() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE p (a int, g int GENERATED ALWAYS AS (a) STORED) PARTITION BY LIST (a);
         CREATE TABLE p1 PARTITION OF p DEFAULT; CREATE SCHEMA s; CREATE PUBLICATION theirs FOR TABLES IN SCHEMA s",
    )?;
    db.run("CALL cdc.create_publication('p', '{p}')")?;
    assert_error(db.error("ALTER TABLE p SET SCHEMA s")?, "0A000", &["publish_generated_columns"]);
    Ok(())
}

#[test]
fn generated_columns_never_make_an_update_fail() -> Result<()> {
    update_beside_a_generated_column(|_| Ok(()))
}

#[test]
#[tag(Since(18), "publish_generated_columns and virtual columns came with 18")]
fn nor_does_a_publication_that_leaves_them_out() -> Result<()> {
    update_beside_a_generated_column(|db| {
        assert_error(db.error("CREATE PUBLICATION other FOR TABLE g")?, "0A000", &["publish_generated_columns"]);
        assert_error(
            db.error("CREATE PUBLICATION other FOR TABLES IN SCHEMA public")?,
            "0A000",
            &["publish_generated_columns"],
        );
        assert_error(db.error("ALTER TABLE g ADD w int GENERATED ALWAYS AS (v) VIRTUAL")?, "0A000", &["STORED"]);
        assert_error(
            db.error("ALTER PUBLICATION pg_cdc SET (publish_generated_columns = none)")?,
            "2BP01",
            &["pg_cdc"],
        );
        db.run("CREATE PUBLICATION other FOR TABLE g WITH (publish_generated_columns = stored)")
    })
}
