//! `enable_db` and `disable_db`: what they refuse, and that a refusal leaves nothing behind.

use anyhow::Result;
use pg_cdc_tests::{Database, Program, Server};

use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

tag_module!(NotRemote, "they are about the local workers and slot; see remote::refusals");

const LEFTOVERS: &str = "SELECT cdc.is_enabled(), (SELECT count(*) FROM pg_publication),
    (SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND plugin = 'pgoutput'),
    (SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type ~ 'pg_cdc')";
const NOTHING: &str = "f|0|0|0";

fn assert_refused(db: &Database, sqlstate: &str, words: &[&str]) -> Result<()> {
    db.run("CREATE EXTENSION pg_cdc")?;
    assert_error(db.error("CALL cdc.enable_db()")?, sqlstate, words);
    assert_eq!(db.value(LEFTOVERS)?, NOTHING);
    Ok(())
}

#[test]
fn a_wrong_wal_level_is_named() -> Result<()> {
    let server = Server::builder().set("wal_level", "replica").start()?;
    assert_refused(&server.database("postgres"), "55000", &["wal_level is replica", "restart"])
}

#[test]
fn a_missing_preload_is_named() -> Result<()> {
    let server = Server::builder().set("shared_preload_libraries", "").start()?;
    let db = server.database("postgres");
    assert_refused(&db, "55000", &["shared_preload_libraries", "restart"])?;
    db.run(T)?;
    db.run("CALL cdc.disable_db()")
}

#[test]
fn a_lack_of_slots_is_named() -> Result<()> {
    let server = Server::builder().set("max_replication_slots", "1").start()?;
    let db = server.database("postgres");
    db.run("SELECT pg_create_physical_replication_slot('taken')")?;
    assert_refused(&db, "53400", &["no replication slot is free", "raise max_replication_slots"])?;
    db.run("SELECT pg_drop_replication_slot('taken')")?;
    db.enable()
}

#[test]
fn a_lack_of_workers_is_named() -> Result<()> {
    // PostgreSQL's own launcher takes one. That leaves none for our launcher, log reader or decoder.
    for workers in ["1", "2", "3"] {
        let server = Server::builder().set("max_worker_processes", workers).start()?;
        assert_refused(&server.database("postgres"), "55000", &["raise max_worker_processes"])?;
    }
    Ok(())
}

#[test]
fn an_encoding_that_needs_conversion_is_refused() -> Result<()> {
    let server = server()?;
    server.database("postgres").run("CREATE DATABASE latin TEMPLATE template0 ENCODING MULE_INTERNAL LOCALE 'C'")?;
    let mut psql = server.client("psql");
    psql.env("PGCLIENTENCODING", "SQL_ASCII").args([
        "-X",
        "latin",
        "-c",
        "CREATE EXTENSION pg_cdc",
        "-c",
        "CALL cdc.enable_db()",
    ]);
    assert_mentions(&psql.end_with(1)?, &["MULE_INTERNAL", "UTF8"]);
    Ok(())
}

#[test]
fn it_runs_alone_and_can_be_repeated() -> Result<()> {
    let server = server()?;
    let db = server.database("postgres");
    db.run(&format!("CREATE EXTENSION pg_cdc; {T}"))?;
    for call in
        ["CALL cdc.enable_table('t')", "CALL cdc.create_publication('p', '{t}')", "SELECT cdc.wait_for_capture()"]
    {
        assert_error(db.error(call)?, "55000", &["cdc.enable_db()"]);
    }
    for call in ["CALL cdc.enable_db()", "CALL cdc.disable_db()"] {
        assert_error(db.error(&format!("BEGIN; {call}"))?, "25001", &["by itself"]);
        assert_error(db.error(&format!("SELECT 1; {call}"))?, "25001", &["by itself"]);
    }
    assert_eq!(db.value(LEFTOVERS)?, NOTHING);

    db.run("ALTER DATABASE postgres SET default_transaction_isolation = serializable")?;
    for (call, state) in [("enable", "t|1|1|2"), ("disable", NOTHING)].repeat(2) {
        for _ in 0..2 {
            db.run(&format!("CALL cdc.{call}_db()"))?;
            assert_eq!(db.value(LEFTOVERS)?, state);
        }
    }
    Ok(())
}

#[test]
fn a_cancelled_wait_for_an_open_writer_leaves_nothing() -> Result<()> {
    let server = server()?;
    let db = server.database("postgres");
    db.run(&format!("CREATE EXTENSION pg_cdc; {T}"))?;
    let mut writer = db.session()?;
    let pid = writer.value("BEGIN; INSERT INTO t VALUES (1); SELECT pg_backend_pid()")?;

    let psql = server
        .client("psql")
        .args(["-X", "-c", "SET statement_timeout = '1s'", "-c", "CALL cdc.enable_db()"])
        .end_with(1)?;
    assert_mentions(&psql, &[&format!("process {pid}"), "statement timeout"]);
    assert_eq!(db.value(LEFTOVERS)?, NOTHING);
    Ok(())
}

#[test]
fn the_first_change_after_enabling_is_captured() -> Result<()> {
    let server = server()?;
    let db = server.database("postgres");
    db.run(&format!("CREATE EXTENSION pg_cdc; {T}"))?;
    let mut session = db.session()?;
    for id in 1..=5 {
        session.run("CALL cdc.enable_db()")?;
        session.run(&format!("CALL cdc.enable_table('t'); INSERT INTO t VALUES ({id})"))?;
        assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, [id.to_string()]);
        session.run("CALL cdc.disable_db()")?;
    }
    Ok(())
}

#[test]
fn disabling_leaves_the_database_as_it_was() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE TABLE keyless (i int)"))?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (1)")?;
    pair.deliver()?;

    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.value(LEFTOVERS)?, NOTHING);
    assert_eq!(db.rows("SELECT relreplident FROM pg_class WHERE relname IN ('t', 'keyless')")?, ["d", "d"]);
    assert_eq!(db.value("SELECT count(*) FROM cdc.subscription_status")?, "0");
    db.run("DROP EXTENSION pg_cdc; DROP TABLE t")
}

#[test]
fn dropping_the_extension_frees_the_slot() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.run("DROP EXTENSION pg_cdc CASCADE")?;
    db.wait_until("SELECT count(*) = 0 FROM pg_replication_slots")?;
    db.run("CREATE EXTENSION pg_cdc")?;
    assert_error(db.error("CALL cdc.enable_db()")?, "42710", &["DROP PUBLICATION pg_cdc"]);
    Ok(())
}

#[test]
fn each_database_has_a_log_reader_of_its_own() -> Result<()> {
    let server = server()?;
    let databases = [server.create_database("one")?, server.create_database("two")?];
    for db in &databases {
        db.enable()?;
        db.run(&format!("{T} CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, current_database())"))?;
    }
    for db in &databases {
        assert_eq!(captured(db, "SELECT v FROM cdc.get_all_changes_public_t()")?, [db.name()]);
    }
    Ok(())
}

#[test]
fn disabling_waits_for_a_table_that_is_being_enabled() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let mut enabling = db.session()?;
    enabling.run("BEGIN; CALL cdc.enable_table('t')")?;
    std::thread::scope(|scope| {
        let disabling = scope.spawn(|| db.run("CALL cdc.disable_db()"));
        db.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")?;
        enabling.run("COMMIT")?;
        disabling.join().expect("the disabling panicked")
    })?;
    db.enable()?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
    Ok(())
}

#[test]
#[tag(Slow, "it enables 230 tables")]
fn more_tables_than_a_transaction_can_lock_are_enabled_and_disabled() -> Result<()> {
    let server = Server::builder().set("max_locks_per_transaction", "30").set("max_connections", "10").start()?;
    let db = publisher(&server, "")?;
    db.run(
        "DO $$ BEGIN FOR n IN 1 .. 230 LOOP EXECUTE format('CREATE TABLE t%s (i int)', n); COMMIT; END LOOP; END $$",
    )?;
    db.run("CALL cdc.enable_schema('public')")?;
    db.run("INSERT INTO t230 VALUES (1); CREATE VIEW feed AS SELECT i FROM cdc.get_all_changes_public_t230()")?;
    assert_eq!(captured(&db, "TABLE feed")?, ["1"]);

    assert_error(db.error("CALL cdc.disable_db()")?, "2BP01", &["feed"]);
    assert_eq!(db.value("DROP VIEW feed; SELECT count(*) FROM cdc.capture_instances")?, "230");
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.value(LEFTOVERS)?, NOTHING);
    db.run("DROP EXTENSION pg_cdc")
}

#[test]
fn a_publication_that_an_interrupted_disabling_has_thinned_takes_no_subscription() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "")?;
    db.run("DO $$ BEGIN FOR n IN 1 .. 60 LOOP EXECUTE format('CREATE TABLE t%s (i int)', n); END LOOP; END $$")?;
    let tables: Vec<_> = (1..=60).map(|n| format!("t{n}")).collect();
    db.run(&format!("CALL cdc.create_publication('p', '{{{}}}')", tables.join(",")))?;
    let (mut old, mut writer, mut disabling) = (db.session()?, db.session()?, db.session()?);
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")?;
    writer.run("BEGIN; INSERT INTO t1 VALUES (1)")?;
    disabling.run("SET lock_timeout = '1s'")?;
    assert_error(disabling.error("CALL cdc.disable_db()")?, "55P03", &["t1"]);
    writer.run("COMMIT")?;
    assert_eq!(db.value("SELECT count(*) FROM cdc_internal.articles")?, "50");

    let subscribe = "CALL cdc.create_subscription('s', 'p')";
    for call in [subscribe, "CALL cdc.enable_table('t60')", "CALL cdc.enable_db()"] {
        assert_error(db.error(call)?, "55000", &["being disabled", "disable_db"]);
    }
    assert_error(old.error(subscribe)?, "55000", &["being disabled"]);
    old.run("ROLLBACK")?;
    assert_eq!(db.value("SELECT severity FROM cdc.diagnose() WHERE advice ~ 'disable_db'")?, "error");
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.value(LEFTOVERS)?, NOTHING);
    db.run("CALL cdc.enable_db()")?;
    db.run("CALL cdc.enable_table('t60')")
}

#[test]
fn a_prepared_transaction_that_is_waited_for_is_named() -> Result<()> {
    let server = Server::builder().set("max_prepared_transactions", "1").start()?;
    let (db, prepare) = (server.database("postgres"), "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'g'");
    db.run(&format!("CREATE EXTENSION pg_cdc; {T}")).and_then(|()| db.run(prepare))?;
    let psql = server
        .client("psql")
        .args(["-X", "-c", "SET statement_timeout = '2s'", "-c", "CALL cdc.enable_db()"])
        .end_with(1)?;
    assert_mentions(&psql, &["prepared transaction 'g'"]);
    db.run("ROLLBACK PREPARED 'g'").and_then(|()| db.enable()).and_then(|()| db.run(prepare))?;
    assert_error(
        db.error("SET lock_timeout = '300ms'; CALL cdc.enable_table('t')")?,
        "55P03",
        &["a prepared transaction"],
    );
    Ok(())
}
