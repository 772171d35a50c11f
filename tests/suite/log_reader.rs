//! The log reader: order, progress, the slot, and staying out of the server's way.

mod clock;
mod failures;
mod lsn_offsets;
mod notifications;

use std::time::Duration;

use anyhow::Result;
use pg_cdc_tests::{Agent, Server, wait_for};

use crate::dump::restore;
use crate::stage::{Pair, T, assert_error, captured, publisher, server, server_with_absent_standby, signal_worker};

const IDS: &str = "SELECT id FROM cdc.get_all_changes_public_t()";
const COUNT: &str = "SELECT count(*), count(DISTINCT id) FROM cdc.get_all_changes_public_t()";

#[test]
fn a_transaction_that_began_first_and_committed_last_comes_last() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    pair.deliver()?;
    let mut slow = pair.publisher.session()?;
    slow.run("BEGIN; INSERT INTO t VALUES (1, 'slow')")?;
    pair.publisher.run("INSERT INTO t VALUES (2, 'fast')")?;
    pair.deliver()?;
    signal_worker(&pair.publisher, "pg_terminate_backend", "log reader")?;
    slow.run("COMMIT")?;
    pair.deliver()?;
    assert_eq!(pair.publisher.rows(IDS)?, ["2", "1"]);
    Ok(())
}

#[test]
fn rows_that_share_an_lsn_and_commits_that_touch_each_arrive_once() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    pair.deliver()?;
    db.run("COPY t (id) FROM PROGRAM 'seq 5000'")?;

    // These commit records follow one another with nothing between, and a restart falls on each boundary.
    let mut writers = (0..4).map(|_| db.session()).collect::<Result<Vec<_>>>()?;
    for (id, writer) in (5001..).zip(&mut writers) {
        writer.run(&format!("BEGIN; INSERT INTO t VALUES ({id})"))?;
    }
    for writer in &mut writers {
        writer.run("COMMIT")?;
        pair.deliver()?;
        signal_worker(db, "pg_terminate_backend", "decoder")?;
    }
    assert_eq!(captured(db, COUNT)?, ["5004|5004"]);
    Ok(())
}

#[test]
fn a_transaction_that_is_stored_in_part_is_hidden_and_then_finished_once() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE TABLE last (i int)"))?;
    let db = &pair.publisher;
    pair.deliver()?;
    let agent = Agent::start(db, &[])?;

    // The log reader gets stuck at the transaction's last row, with many batches of it stored.
    let mut blocker = db.session()?;
    blocker.run("BEGIN; LOCK cdc_internal.changes_2 IN SHARE MODE")?;
    db.run("COPY t (id) FROM PROGRAM 'seq 200000'; INSERT INTO last VALUES (1)")?;
    let end = db.value("SELECT pg_current_wal_lsn()")?;
    db.run("CREATE TABLE uncaptured AS SELECT 1")?;
    db.distributor().wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")?;
    db.wait_until(
        "SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = 'subscriber' AND state = 'idle in transaction'",
    )?;

    assert_eq!(db.value("SELECT count(*) > 0 FROM cdc_internal.changes_1")?, "t");
    assert_eq!(db.value(COUNT)?, "0|0");
    assert_eq!(pair.subscriber.value("SELECT count(*) FROM t")?, "0");
    assert_eq!(db.value(&format!("SELECT confirmed_flush_lsn < '{end}' FROM pg_replication_slots"))?, "t");
    assert_error(db.error("SELECT cdc.wait_for_capture('50 ms')")?, "57014", &["behind"]);

    signal_worker(db, "pg_cancel_backend", "log reader")?;
    drop((agent, blocker));
    assert_eq!(captured(db, COUNT)?, ["200000|200000"]);
    pair.deliver()
}

#[test]
fn asynchronous_commits_are_not_jumped_over_before_or_after_a_crash() -> Result<()> {
    let server = Server::builder().set("synchronous_commit", "off").set("wal_writer_delay", "10s").start()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    for round in 0..2 {
        let mut session = db.session()?;
        for id in (1..=30).map(|n| 30 * round + n) {
            session.run(&format!("INSERT INTO t VALUES ({id})"))?;
            session.run("SELECT cdc.wait_for_capture()")?;
            assert_eq!(session.value(COUNT)?, format!("{id}|{id}"));
        }
        server.crash()?;
        server.start()?;
    }
    assert_eq!(captured(&db, COUNT)?, ["60|60"]);
    Ok(())
}

#[test]
fn savepoints_and_prepared_transactions_count_only_as_they_commit() -> Result<()> {
    let server =
        Server::builder().set("logical_decoding_work_mem", "64kB").set("max_prepared_transactions", "2").start()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    pair.deliver()?;
    db.run(
        "BEGIN; INSERT INTO t VALUES (0, 'keep'); SAVEPOINT s; INSERT INTO t SELECT g, 'no' FROM generate_series(10, 50000) g;
         ROLLBACK TO s; PREPARE TRANSACTION 'kept'",
    )?;
    db.run("BEGIN; INSERT INTO t VALUES (1, 'no'); PREPARE TRANSACTION 'undone'")?;
    db.run("INSERT INTO t VALUES (2, 'other')")?;
    pair.deliver()?;
    assert_eq!(db.rows(IDS)?, ["2"]);

    server.stop()?;
    server.start()?;
    db.run("ROLLBACK PREPARED 'undone'")?;
    db.run("COMMIT PREPARED 'kept'")?;
    pair.deliver()?;
    assert_eq!(db.rows(IDS)?, ["2", "0"]);
    Ok(())
}

#[test]
fn a_pause_lasts_through_a_restart_and_loses_nothing() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.run("CALL cdc.pause_capture()")?;
    db.run("INSERT INTO t VALUES (1)")?;
    server.stop()?;
    server.start()?;

    assert_error(db.error("SELECT cdc.wait_for_capture()")?, "55000", &["paused", "resume_capture"]);
    assert_error(db.error("SELECT cdc.wait_for_capture(timeout => '300 ms')")?, "57014", &["paused"]);
    assert_error(db.error("CALL cdc.resume_capture(); SELECT cdc.wait_for_capture()")?, "25001", &["Commit first"]);
    assert_eq!(db.rows(IDS)?, [""; 0]);
    db.run("CALL cdc.resume_capture()")?;
    assert_eq!(captured(&db, IDS)?, ["1"]);
    assert_error(
        db.error("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT cdc.wait_for_capture()")?,
        "25001",
        &["snapshot"],
    );
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn a_slot_that_was_tampered_with_stops_capture() -> Result<()> {
    let advance = "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots";
    let drop = "SELECT pg_drop_replication_slot(cdc_internal.slot_name())";
    let create = "SELECT pg_create_logical_replication_slot(cdc_internal.slot_name(), 'pgoutput')";
    for (tampering, cause) in [(&[advance][..], "moved past"), (&[drop], "dropped"), (&[drop, create], "moved past")] {
        let server = server()?;
        let db = publisher(&server, T)?;
        db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
        db.run("SELECT cdc.wait_for_capture()")?;
        db.run("CALL cdc.pause_capture()")?;
        db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
        db.run("INSERT INTO t VALUES (2)")?;
        tampering.iter().try_for_each(|statement| db.run(statement))?;
        db.run("CALL cdc.resume_capture(); INSERT INTO t VALUES (3)")?;

        for call in ["SELECT cdc.wait_for_capture()", "CALL cdc.enable_db()", "CALL cdc.enable_table('t', 'again')"] {
            assert_error(db.error(call)?, "55000", &[cause, "cdc.restart_capture()"]);
        }
        if cause != "dropped" {
            wait_for("the log reader's error", || {
                Ok(server.log()?.contains("log reader: ERROR:  capture cannot go on"))
            })?;
        }
        assert_eq!(db.rows(IDS)?, ["1"]);
        db.run("CALL cdc.disable_db()")?;
        db.enable()?;
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn the_slot_follows_other_databases_writes_and_then_all_is_quiet() -> Result<()> {
    let server = Server::builder().set("autovacuum", "off").start()?;
    let pair = Pair::new(&server, T)?;
    let (db, other) = (&pair.publisher, server.database("postgres"));
    let _agent = Agent::start(db, &[])?;
    db.run("INSERT INTO t VALUES (1)")?;
    pair.catch_up()?;

    let noise = other.value("CREATE TABLE noise AS SELECT generate_series(1, 500000); SELECT pg_current_xact_id()")?;
    let end = other.value("SELECT pg_current_wal_lsn()")?;
    let moved =
        format!("SELECT restart_lsn >= '{end}' AND catalog_xmin::text::bigint > {noise} FROM pg_replication_slots");
    wait_for("the slot to follow", || Ok(other.value(&format!("CHECKPOINT; {moved}"))? == "t"))?;

    // Quiet is a stretch longer than a round of cleanup in which no transaction writes, even after a checkpoint.
    let next_xid = || other.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    wait_for("the server to fall quiet", || {
        let before = next_xid()?;
        other.run("CHECKPOINT")?;
        std::thread::sleep(Duration::from_secs(6));
        Ok(next_xid()? == before)
    })
}

#[test]
#[tag(NotRemote, "it is about the local workers; see remote::faults")]
fn a_failing_log_reader_shows_why_and_takes_nothing_else_down() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let mut bystander = db.session()?;
    db.run("CALL cdc.enable_table('t')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run(
        "ALTER TABLE cdc_internal.positions ADD CONSTRAINT broken CHECK (false) NOT VALID; INSERT INTO t VALUES (1)",
    )?;
    assert_error(db.error("SELECT cdc.wait_for_capture()")?, "55000", &["log reader has failed", "\"broken\""]);

    bystander.run("ALTER TABLE cdc_internal.positions DROP CONSTRAINT broken")?;
    assert_eq!(captured(&db, IDS)?, ["1"]);
    signal_worker(&db, "pg_terminate_backend", "launcher")?;
    signal_worker(&db, "pg_terminate_backend", "log reader")?;
    bystander.run("INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&db, IDS)?, ["1", "2"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn the_workers_make_way_for_commands_on_their_database() -> Result<()> {
    let server = server()?;
    let postgres = server.database("postgres");
    publisher(&server, T)?.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    server.database("publisher").run("SELECT cdc.wait_for_capture()")?;
    postgres.run("CREATE DATABASE copied TEMPLATE publisher")?;
    postgres.run("ALTER DATABASE publisher RENAME TO renamed")?;

    // The copy has the history, and leaves the original's slot alone.
    let (copied, renamed) = (server.database("copied"), server.database("renamed"));
    assert_eq!(copied.rows(IDS)?, ["1"]);
    assert_error(copied.error("SELECT cdc.wait_for_capture()")?, "55000", &["a copy"]);
    copied.run("CALL cdc.disable_db()")?;
    renamed.run("INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&renamed, IDS)?, ["1", "2"]);

    postgres.run("DROP DATABASE copied")?;
    postgres.run("DROP DATABASE renamed")?;
    assert_eq!(postgres.value("SELECT count(*) FROM pg_replication_slots")?, "0");
    Ok(())
}

#[test]
#[tag(NotRemote, "it copies a database that holds both tables and history")]
fn a_dump_restores_with_its_history_and_stays_inert() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    pair.publisher.run("SELECT cdc.wait_for_capture()")?;
    let restored = server.create_database("restored")?;
    restore(&pair.publisher, &[], &restored)?;

    assert_eq!(restored.rows(IDS)?, ["1"]);
    let (status, log) = Agent::start(&restored, &["--once"])?.finish()?;
    assert!(status.code() == Some(1) && log.contains("restored"), "{log}");
    assert_eq!(pair.subscriber.value("SELECT to_regclass('t')")?, "NULL");
    pair.deliver()
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn a_log_reader_that_waits_for_a_standby_does_not_hold_up_shutdown() -> Result<()> {
    let server = server_with_absent_standby()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    let mut writer = db.session()?;
    writer.run("SET synchronous_commit = local")?;
    db.run("ALTER SYSTEM SET synchronous_commit = on")?;
    db.run("SELECT pg_reload_conf()")?;
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND backend_type ~ 'pg_cdc'";
    wait_for("the log reader to wait", || {
        writer.run("INSERT INTO t SELECT count(*) FROM t")?;
        Ok(writer.value(waiting)? == "1")
    })?;
    server.stop()
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn an_error_in_a_utility_statement_keeps_its_code_and_context() -> Result<()> {
    let error =
        server()?.database("postgres").error("DO $$ BEGIN RAISE SQLSTATE 'AB123' USING COLUMN = 'c'; END $$")?;
    assert_eq!((error.code().code(), error.column()), ("AB123", Some("c")));
    assert!(error.where_().is_some_and(|context| context.contains("at RAISE")));
    Ok(())
}

#[test]
fn a_databases_defaults_do_not_reach_the_workers() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE ROLE application"))?;
    let mut session = pair.publisher.session()?;
    let pid =
        session.value("SELECT pid FROM pg_stat_activity WHERE backend_type IN ('pg_cdc log reader', 'walsender')")?;
    for setting in [
        "role = application",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
        // A client needs a statement to turn it off.
        if pair.publisher.is_local() { "statement_timeout = 1" } else { "statement_timeout = 1000" },
        "plpgsql.extra_errors = 'all'",
    ] {
        session.run(&format!("ALTER DATABASE publisher SET {setting}"))?;
    }
    session.run(&format!("SELECT pg_terminate_backend({pid}, 60000); CALL cdc.enable_table('t', 'second')"))?;
    session.run("INSERT INTO t SELECT generate_series(1, 10000)")?;
    session.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(session.value("SELECT count(*) FROM cdc.get_all_changes_second()")?, "10000");
    session.run("ALTER DATABASE publisher RESET statement_timeout")?;
    Agent::once(&pair.publisher)?;
    assert_eq!(pair.subscriber.value("SELECT count(*) FROM t")?, "10000");
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn an_old_snapshot_does_not_take_the_slots_progress_for_a_fault() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (i int)"))?;
    let mut old = db.session()?;
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    let lsn = db.value("SELECT cdc.wait_for_capture()")?;
    db.wait_until(&format!("SELECT confirmed_flush_lsn > '{lsn}' FROM pg_replication_slots"))?;
    old.run("CALL cdc.enable_table('u'); INSERT INTO u VALUES (2); COMMIT")?;
    assert_eq!(captured(&db, "SELECT i FROM cdc.get_all_changes_public_u()")?, ["2"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn the_wal_of_history_passes_the_consistency_check_of_recovery() -> Result<()> {
    let server = Server::builder().set("wal_consistency_checking", "all").start()?;
    let db = publisher(&server, &format!("{T} CREATE EXTENSION amcheck"))?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t SELECT generate_series(1, 50)")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    // A scan marks the index entry of an erased row as dead, which is not logged. Then its page gets more entries.
    db.run(r#"CALL cdc.erase_history('t', '{"id": 5}')"#)?;
    db.wait_until(
        "SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_xmin IS NOT NULL AND pid <> pg_backend_pid()",
    )?;
    db.run(&format!("SET enable_seqscan = off; SET enable_bitmapscan = off; {COUNT}"))?;
    db.run("INSERT INTO t SELECT generate_series(51, 1000)")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    server.crash().and_then(|()| server.start())?;
    let checked = "SELECT count(bt_index_parent_check(indexrelid, heapallindexed => true, rootdescend => true)) >= 2 FROM pg_index
                   WHERE indrelid IN ('cdc_internal.changes_1'::regclass, 'cdc_internal.transactions'::regclass)";
    assert_eq!(db.value(checked)?, "t");
    assert_eq!(db.value(COUNT)?, "999|999");
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn its_commits_have_no_origin_that_another_plugin_could_not_name() -> Result<()> {
    let server = Server::builder().set("track_commit_timestamp", "on").start()?;
    let pair = Pair::new(&server, T)?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    let origins = "SELECT DISTINCT roident FROM cdc_internal.queue, pg_xact_commit_timestamp_origin(xmin)";
    assert_eq!(captured(&pair.publisher, origins)?, ["0"]);
    Ok(())
}
