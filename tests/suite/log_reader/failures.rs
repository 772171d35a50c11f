//! A fault that passes is retried, shows while it lasts, and leaves no gap.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use pg_cdc_tests::Server;

use super::IDS;
use crate::stage::{STARTED, T, assert_omits, captured, publisher, server, signal_worker};

#[test]
fn a_tablespace_that_is_closed_for_a_while_leaves_no_gap() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let (distributor, folder) = (db.distributor(), db.distributor().server().folder().join("space"));
    fs::create_dir(&folder)?;
    server.hand_over(&folder)?;
    distributor.run(&format!("CREATE TABLESPACE space LOCATION '{}'", folder.display()))?;
    db.run("CALL cdc.enable_table('t', tablespace => 'space'); INSERT INTO t VALUES (1)")?;
    db.run("SELECT cdc.wait_for_capture()")?;

    // A process that has the files open would not notice.
    distributor.run("CHECKPOINT")?;
    fs::set_permissions(&folder, Permissions::from_mode(0o000))?;
    signal_worker(&db, "pg_terminate_backend", "log reader")?;
    db.run("INSERT INTO t VALUES (2)")?;
    distributor
        .wait_until("SELECT last_error ~ 'Permission denied' OR EXISTS (TABLE cdc.gaps) FROM cdc.capture_status")?;
    server.hand_over(&folder)?;
    db.run("INSERT INTO t VALUES (3)")?;
    assert_eq!(captured(&db, IDS)?, ["1", "2", "3"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn the_backlog_of_many_tables_does_not_fill_the_lock_table() -> Result<()> {
    let server = Server::builder().set("max_connections", "10").set("max_wal_senders", "2").start()?;
    let db = publisher(&server, "")?;
    db.run("ALTER SYSTEM SET max_locks_per_transaction = 10")?;
    server.stop().and_then(|()| server.start())?;
    let for_each_table = |body: &str| format!("DO $$ BEGIN FOR n IN 1 .. 200 LOOP {body}; END LOOP; END $$");
    db.run("CALL cdc.pause_capture()")?;
    db.run(&for_each_table(
        "EXECUTE format('CREATE TABLE t%s (v text)', n); CALL cdc.enable_table(format('t%s', n)::regclass); COMMIT",
    ))?;
    db.run(&for_each_table("EXECUTE format('INSERT INTO t%s VALUES (%1$s)', n)"))?;
    db.run("CALL cdc.resume_capture()")?;

    // The transaction that wrote to all tables is stored in parts, and still counts once.
    let rows = "SELECT count(*), count(DISTINCT lsn), sum((data->>'v')::int)
                FROM cdc.capture_instances, cdc.get_all_changes(capture_instance) c(lsn)
                WHERE object_id % 10 = 0";
    assert_eq!(captured(&db, rows)?, ["20|1|2100"]);
    assert_omits(&server.log()?, STARTED, "out of shared memory");
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn a_log_reader_that_fails_again_after_some_progress_stays_on_show() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    // Each log reader stores batches for a second, and then fails in its first cleanup.
    db.run("ALTER FUNCTION cdc_internal.sweep RENAME TO mislaid")?;
    db.wait_until("SELECT state = 'failing' FROM cdc.capture_status")?;
    for id in 1..=3 {
        db.run(&format!("INSERT INTO t VALUES ({id})"))?;
        db.run("SELECT cdc.wait_for_capture('1 min')")?;
        assert_eq!(db.value("SELECT state, last_error ~ 'sweep' FROM cdc.capture_status")?, "failing|t");
    }
    db.run("ALTER FUNCTION cdc_internal.mislaid RENAME TO sweep")?;
    db.wait_until("SELECT state = 'running' AND last_error IS NULL FROM cdc.capture_status")
}
