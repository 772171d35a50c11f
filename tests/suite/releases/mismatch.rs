//! Parts of different releases meet, say so, and lose nothing.

use anyhow::Result;

use super::VERSION;
use crate::replica::command;
use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

#[test]
fn a_library_that_is_newer_than_the_sql_waits_for_the_update_and_leaves_no_gap() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let (db, ids) = (&pair.publisher, "SELECT id FROM cdc.get_all_changes_public_t()");
    db.run("INSERT INTO t VALUES (1)").and_then(|()| pair.deliver())?;
    db.run("UPDATE pg_extension SET extversion = '0.0.1' WHERE extname = 'pg_cdc'")?;
    server.stop().and_then(|()| server.start())?;

    db.run("INSERT INTO t VALUES (2); ALTER TABLE t ADD w int")?;
    assert_eq!(db.rows(ids)?, ["1"]);
    let words = [VERSION, "0.0.1", "ALTER EXTENSION pg_cdc UPDATE"];
    assert_error(db.error("SELECT cdc.wait_for_capture()")?, "55000", &words);
    db.wait_until("SELECT state = 'failing' FROM cdc.capture_status")?;
    assert_mentions(&command(db, 1, &["status", "--check"])?, &words);

    server.add_script(&format!("pg_cdc--0.0.1--{VERSION}.sql"), b"SELECT cdc_internal.require_library();")?;
    db.run("ALTER EXTENSION pg_cdc UPDATE")?;
    assert_eq!(captured(db, ids)?, ["1", "2"]);
    pair.deliver()
}

#[test]
fn an_update_is_refused_while_an_older_library_is_loaded() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    server.add_script(&format!("pg_cdc--{VERSION}--99.0.0.sql"), b"SELECT cdc_internal.require_library();")?;
    assert_error(pair.publisher.error("ALTER EXTENSION pg_cdc UPDATE TO '99.0.0'")?, "55000", &["restart the server"]);
    pair.publisher.run("INSERT INTO t VALUES (1)").and_then(|()| pair.deliver())
}

#[test]
fn an_agent_that_meets_a_newer_format_or_a_damaged_segment_says_so_and_changes_nothing() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    pair.deliver()?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    pair.publisher.run("SELECT cdc.wait_for_capture()")?;
    let state = || {
        pair.subscriber
            .value("SELECT turn, applied_lsn, (SELECT count(*) FROM t) FROM pgcdc.subscriptions WHERE name = 's'")
    };
    let before = state()?;
    for (database, set_format, words) in [
        (&pair.subscriber, "UPDATE pgcdc.subscriptions SET format = $N", ["position has format 2", "Upgrade pgcdc"]),
        (
            &pair.subscriber,
            "INSERT INTO pgcdc.subscriptions SELECT witness, 2, 'other', epoch, 0, applied_lsn, mark, sight, witness
             FROM pgcdc.subscriptions WHERE $N = 2; DELETE FROM pgcdc.subscriptions WHERE format > $N",
            ["position has format 2", "Upgrade pgcdc"],
        ),
        (
            &pair.publisher,
            "UPDATE cdc_internal.queue SET segment = set_byte(segment, 0, $N + 1)",
            ["format version 3", "Upgrade pgcdc"],
        ),
        (
            &pair.publisher,
            "UPDATE cdc_internal.queue SET segment = set_byte(segment, 110, get_byte(segment, 110) # 1)",
            ["checksum", "cdc.reinitialize_subscription"],
        ),
        (
            &pair.publisher,
            "CREATE OR REPLACE FUNCTION cdc_internal.agent_interface() RETURNS integer RETURN $N + 1",
            ["agent interface 3", "extension's release"],
        ),
    ] {
        database.run(&set_format.replace("$N", "2"))?;
        assert_mentions(&pair.fail()?, &words);
        assert_eq!(state()?, before);
        database.run(&set_format.replace("$N", "1"))?;
    }
    pair.deliver()
}

#[test]
fn so_does_a_log_reader_that_meets_newer_objects_on_the_publisher() -> Result<()> {
    let server = super::remote::server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')").and_then(|()| db.kill_log_reader())?;
    let mut there = db.session_without_relay()?;
    there.run("UPDATE cdc_internal.service SET format = 99; ALTER FUNCTION cdc_internal.look RENAME TO later; INSERT INTO t VALUES (1)")?;
    let state = "SELECT turn, confirmed_flush_lsn FROM cdc_internal.service, pg_replication_slots";
    let before = there.value(state)?;
    assert_mentions(&command(&db, 1, &["log-reader", "--once"])?, &["have format 99", "Upgrade pgcdc"]);
    assert_eq!(there.value(state)?, before);

    there.run("UPDATE cdc_internal.service SET format = DEFAULT; ALTER FUNCTION cdc_internal.later RENAME TO look")?;
    db.start_log_reader()?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
    Ok(())
}

#[test]
fn a_minor_release_that_can_lose_changes_is_refused() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    for (last_bad, needed) in [(150_013, "15.14"), (160_009, "16.10"), (170_005, "17.6")] {
        assert_error(db.error(&format!("SELECT cdc_internal.require_version({last_bad})"))?, "55000", &[needed]);
        db.run(&format!("SELECT cdc_internal.require_version({last_bad} + 1)"))?;
    }
    db.run("SELECT cdc_internal.require_version(180000)")
}

/// The check is made to see a version that is too old, as after an upgrade of pg_cdc or a failover it can.
#[test]
fn so_is_one_on_a_remote_publisher_that_is_already_enabled() -> Result<()> {
    let server = super::remote::server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')").and_then(|()| db.kill_log_reader())?;
    let mut there = db.session_without_relay()?;
    there.run(
        "ALTER FUNCTION cdc_internal.require_version RENAME TO real; INSERT INTO t VALUES (1);
         CREATE FUNCTION cdc_internal.require_version(integer) RETURNS void LANGUAGE sql AS 'SELECT cdc_internal.real(150013)'",
    )?;
    assert_mentions(&command(&db, 1, &["log-reader", "--once"])?, &["PostgreSQL 15.13", "to 15.14"]);

    there.run(
        "DROP FUNCTION cdc_internal.require_version; ALTER FUNCTION cdc_internal.real RENAME TO require_version",
    )?;
    db.start_log_reader()?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
    Ok(())
}
