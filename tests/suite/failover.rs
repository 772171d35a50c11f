//! A standby is promoted, or a backup is recovered to a point in time.

use std::fs;

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Role, Server, ServerBuilder, wait_for};

use crate::pgbench::{Load, advance, bank, ensure_history_is_complete};
use crate::replica::command;
use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

tag_module!(NotRemote, "they choose their own kind of publisher");
tag_module!(MainPath, "they differ between versions");

const IDS: &str = "SELECT id FROM cdc.get_all_changes_public_t";

fn subscriber() -> Result<Server> {
    Server::builder().without_pg_cdc().start()
}

fn await_replay(primary: &Database, standby: &Database) -> Result<()> {
    let end = primary.value("SELECT pg_current_wal_flush_lsn()")?;
    standby.wait_until(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"))
}

fn promote(standby: &Database) -> Result<()> {
    assert_eq!(standby.value("SELECT pg_promote()")?, "t");
    Ok(())
}

/// A reload wakes the worker that copies it.
fn is_slot_copied(standby: &Server, past: &str) -> Result<bool> {
    let sql = format!(
        "SELECT pg_reload_conf(); SELECT NOT temporary AND confirmed_flush_lsn > '{past}' FROM pg_replication_slots"
    );
    Ok(standby.database("postgres").rows(&sql)? == ["t"])
}

/// A running standby that has a lasting copy of our slot.
fn standby_with_slot(builder: ServerBuilder, primary: &Server) -> Result<Server> {
    let postgres = primary.database("postgres");
    postgres.run("SELECT pg_create_physical_replication_slot('standby', true)")?;
    let builder = builder
        .set("primary_slot_name", "standby")
        .set("hot_standby_feedback", "on")
        .set("sync_replication_slots", "on");
    let standby = builder.set("wal_receiver_status_interval", "1s").create_standby_of(primary)?;
    standby.start()?;
    wait_for("the slot's copy", || {
        postgres.run("SELECT pg_current_xact_id(); COMMIT; SELECT pg_log_standby_snapshot()")?;
        is_slot_copied(&standby, "0/0")
    })?;
    Ok(standby)
}

/// The subscriber has row 2, which `successor` never had. That writes until its positions are past the subscriber's.
fn ensure_fork_is_refused(successor: &Database, subscriber: &Database, cause: &str) -> Result<()> {
    successor.run("CREATE TABLE filler AS SELECT generate_series(1, 100000); INSERT INTO t VALUES (3, 'new')")?;
    assert_mentions(&command(successor, 1, &["agent", "--once"])?, &[cause]);
    assert_eq!(subscriber.rows("SELECT id FROM t ORDER BY id")?, ["1", "2"]);
    Ok(())
}

/// History is readable up to the fork, and after `restart_capture` on the other side of a gap.
fn go_on_past_a_gap(successor: &Database, subscriber: &Database, kept: &str) -> Result<()> {
    ensure_fork_is_refused(successor, subscriber, "cdc.restart_capture()")?;
    assert_eq!(successor.rows(&format!("{IDS}()"))?, ["1"]);
    assert_mentions(&command(successor, 1, &["status", "--check"])?, &["needs restart", "promoted"]);
    successor.run("CALL cdc.restart_capture()")?;
    assert_mentions(&command(successor, 1, &["agent", "--once"])?, &["expired"]);
    successor.run("CALL cdc.take_over_subscriber('s'); INSERT INTO t VALUES (4)")?;
    Agent::once(successor)?;
    successor.ensure_equal(subscriber, &["t"])?;
    assert_eq!(captured(successor, &format!("{IDS}((SELECT to_lsn + 1 FROM cdc.gaps))"))?, ["4"]);
    assert_error(successor.error(&format!("{IDS}('{kept}')"))?, "ZC001", &["gap"]);
    Ok(())
}

#[test]
fn a_promoted_standby_keeps_its_history_and_waits_for_a_restart() -> Result<()> {
    let (server, other) = (server()?, subscriber()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
    let standby = Server::builder().create_standby_of(&server)?;
    let (db, successor) = (&pair.publisher, standby.database("publisher"));
    standby.start()?;
    db.run("INSERT INTO t VALUES (1)")?;
    pair.deliver()?;
    await_replay(db, &successor)?;
    assert_eq!(successor.rows(&format!("{IDS}()"))?, ["1"]);
    assert_eq!(successor.value("SELECT state FROM cdc.capture_status")?, "standby");
    assert_error(successor.error("SELECT cdc.wait_for_capture()")?, "55000", &["standby", "primary"]);

    standby.stop()?;
    db.run("INSERT INTO t VALUES (2, 'old')")?;
    pair.deliver()?;
    let kept = db.value("SELECT cdc.get_max_lsn() + 1")?;
    server.crash().and_then(|()| standby.start())?;
    promote(&successor)?;
    go_on_past_a_gap(&successor, &pair.subscriber, &kept)?;

    // The former primary comes back, and takes itself for the publisher.
    server.start()?;
    assert_mentions(&pair.fail()?, &["another snapshot", "stop its agent"]);
    successor.ensure_equal(&pair.subscriber, &["t"])
}

#[test]
#[tag(Slow, "it starts two base backups")]
fn a_position_is_not_taken_for_one_of_a_backup_that_is_started_as_it_is_or_for_a_second_time() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    // The backups are of a database whose LSN offset has just been raised.
    db.run("CALL cdc.pause_capture()")?;
    db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
    db.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")?;
    db.run("CALL cdc.restart_capture()")?;
    let backups = [Server::builder().create_standby_of(&server)?, Server::builder().create_standby_of(&server)?];
    let go_on = |db: &Database| {
        db.run("CREATE TABLE filler AS SELECT generate_series(1, 1000); SELECT pg_switch_wal(); CREATE TABLE more (); SELECT pg_switch_wal()")?;
        db.run("INSERT INTO t VALUES (1)").and_then(|()| db.value("SELECT cdc.wait_for_capture()"))
    };
    let mut kept = go_on(&db)?;
    for backup in &backups {
        fs::remove_file(backup.data_folder().join("standby.signal"))?;
        backup.start()?;
        let restored = backup.database("publisher");
        restored.run("CALL cdc.restart_capture()")?;
        let position = go_on(&restored)?;
        assert_error(restored.error(&format!("{IDS}('{kept}')"))?, "ZC001", &["gap"]);
        kept = position;
    }
    Ok(())
}

#[test]
#[tag(Slow, "it recovers a base backup")]
fn a_recovery_to_a_point_in_time_does_the_same() -> Result<()> {
    let (server, other) = (Server::builder().set("wal_keep_size", "1GB").start()?, subscriber()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
    let restore = format!("cp {}/pg_wal/%f %p", server.data_folder().display());
    let recovery = Server::builder().set("restore_command", &restore).set("recovery_target_name", "before");
    let (db, recovered) =
        (&pair.publisher, recovery.set("recovery_target_action", "promote").create_standby_of(&server)?);
    for sql in ["INSERT INTO t VALUES (1)", "SELECT pg_create_restore_point('before'); INSERT INTO t VALUES (2, 'old')"]
    {
        db.run(sql).and_then(|()| pair.deliver())?;
    }
    let kept = db.value("SELECT cdc.get_max_lsn() + 1")?;
    server.stop()?;

    fs::rename(recovered.data_folder().join("standby.signal"), recovered.data_folder().join("recovery.signal"))?;
    recovered.start()?;
    recovered.database("postgres").wait_until("SELECT NOT pg_is_in_recovery()")?;
    go_on_past_a_gap(&recovered.database("publisher"), &pair.subscriber, &kept)
}

#[test]
#[tag(Before(17), "later versions have failover slots")]
fn an_older_server_refuses_a_failover_slot() -> Result<()> {
    assert_error(publisher(&server()?, T)?.error("CALL cdc.enable_db(failover => true)")?, "0A000", &["17"]);
    Ok(())
}

#[test]
#[tag(Before(17), "later versions have failover slots")]
fn so_does_an_older_remote_publisher() -> Result<()> {
    let server = Server::builder().remote(Some(Role::Superuser)).start()?;
    let distributor = publisher(&server, T)?.distributor();
    distributor.run("CALL cdc.enable_db(failover => true)")?;
    distributor.wait_until("SELECT last_error ~ 'failover needs 17' FROM cdc.capture_status")
}

#[test]
#[tag(Since(17), "failover slots came with 17")]
fn with_a_failover_slot_a_promotion_under_load_leaves_no_gap() -> Result<()> {
    let (server, other) = (server()?, subscriber()?);
    let db = bank(&server)?;

    db.run("CALL cdc.enable_db(failover => true)")?;
    let pair = Pair::between(db.clone(), other.database("postgres"), true)?;
    let (standby, agent) = (standby_with_slot(Server::builder(), &server)?, Agent::start(&db, &[])?);
    db.run("ALTER SYSTEM SET synchronized_standby_slots = standby")?;
    db.run("SELECT pg_reload_conf()")?;
    db.wait_until("SELECT state = 'streaming' FROM cdc.subscription_status")?;

    let (_load, successor) = (Load::start(&db)?, standby.database("publisher"));
    advance(&pair.subscriber, 300)?;
    let now = db.value("SELECT pg_current_wal_lsn()")?;
    wait_for("the slot's copy to move", || is_slot_copied(&standby, &now))?;
    advance(&pair.subscriber, 100)?;
    // The primary goes on alone for a while, and nobody may be given what it writes.
    standby.stop()?;
    db.wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'WaitForStandbyConfirmation'")?;
    advance(&db, 300)?;
    server.crash().and_then(|()| standby.start())?;
    drop(agent);

    promote(&successor)?;
    successor.run("ALTER TABLE pgbench_tellers ADD since int DEFAULT 1")?;
    let (load, _agent) = (Load::start(&successor)?, Agent::start(&successor, &[])?);
    advance(&pair.subscriber, 300)?;
    load.stop(&successor)?;
    Pair { publisher: successor.clone(), ..pair }.catch_up()?;
    assert_eq!(successor.value("SELECT failover, (SELECT count(*) FROM cdc.gaps) FROM cdc.capture_status")?, "t|0");
    ensure_history_is_complete(&successor)
}

#[test]
#[tag(Since(17), "failover slots came with 17")]
fn a_subscriber_that_got_further_than_the_standby_is_refused_despite_a_failover_slot() -> Result<()> {
    let (server, other) = (server()?, subscriber()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
    let db = &pair.publisher;
    db.run("CALL cdc.enable_db(failover => true)")?;
    db.run("INSERT INTO t VALUES (1)").and_then(|()| pair.deliver())?;
    let standby = standby_with_slot(Server::builder(), &server)?;
    let successor = standby.database("publisher");
    await_replay(db, &successor).and_then(|()| standby.stop())?;
    db.run("INSERT INTO t VALUES (2, 'old')").and_then(|()| pair.deliver())?;
    server.crash().and_then(|()| standby.start())?;
    promote(&successor)?;
    ensure_fork_is_refused(&successor, &pair.subscriber, "cdc.reinitialize_subscription('s')")?;
    assert_eq!(captured(&successor, &format!("{IDS}()"))?, ["1", "3"]);
    Ok(())
}

#[test]
#[tag(Since(17), "failover slots came with 17")]
fn a_remote_publishers_standby_takes_over_with_a_failover_slot() -> Result<()> {
    let (server, other) = (Server::builder().remote(Some(Role::Superuser)).start()?, subscriber()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
    let (db, distributor) = (&pair.publisher, pair.publisher.distributor());
    distributor.run("CALL cdc.enable_db(failover => true)")?;

    db.wait_until("SELECT failover FROM pg_replication_slots")?;
    db.run("INSERT INTO t VALUES (1)").and_then(|()| pair.deliver())?;
    let standby = standby_with_slot(Server::builder().set("shared_preload_libraries", ""), &server)?;
    let successor = standby.database("publisher");
    db.run("INSERT INTO t VALUES (2)").and_then(|()| pair.deliver())?;
    db.kill_log_reader()?;
    db.run("INSERT INTO t VALUES (3)")?;
    await_replay(db, &successor).and_then(|()| server.crash())?;
    promote(&successor)?;
    successor.run("ALTER TABLE t ADD w int; INSERT INTO t VALUES (4)")?;

    distributor.run(&format!("CALL cdc.enable_db(publisher => $${}$$)", successor.conninfo()))?;
    Agent::once(db)?;
    assert_eq!(distributor.rows(&format!("{IDS}()"))?, ["1", "2", "3", "4"]);
    successor.ensure_equal(&pair.subscriber, &["t"])
}

#[test]
fn a_snapshot_of_what_the_publisher_has_since_lost_is_refused() -> Result<()> {
    let (server, other) = (server()?, subscriber()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (1)").and_then(|()| db.run("SELECT cdc.wait_for_capture()"))?;
    server.stop().and_then(|()| server.copy_files()).and_then(|()| server.start())?;
    // The snapshot has row 2, and the stream has not come that far.
    db.run("CALL cdc.pause_capture(); INSERT INTO t VALUES (2, 'old')")?;
    assert_mentions(&pair.fail()?, &["copied 2 rows"]);

    server.put_files_back()?;
    ensure_fork_is_refused(db, &pair.subscriber, "has been restored")
}
