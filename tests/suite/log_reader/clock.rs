//! History's times are those at which this server's tables changed, whatever an origin or the clock says.

use anyhow::Result;
use pg_cdc_tests::{Database, Role, Server};

use super::IDS;
use crate::stage::{Pair, T, assert_past, captured, publisher, server};

const DAY: i64 = 86_400;

/// Inserts a row, and gives the time after it has been captured.
fn insert(db: &Database, id: i32) -> Result<String> {
    db.run(&format!("INSERT INTO t VALUES ({id})"))?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.distributor().value("SELECT clock_timestamp()")
}

fn server_with_clock() -> Result<Server> {
    let server = Server::builder().create()?;
    server.set_clock(0).and_then(|()| server.start())?;
    Ok(server)
}

/// Row 1 was inserted before `first`, row 2 between that and `second`, and row 3 after it, all in the last minutes.
fn assert_times(db: &Database, first: &str, second: &str) -> Result<()> {
    db.run("CALL cdc.cleanup()")?;
    assert_eq!(captured(db, IDS)?, ["1", "2", "3"]);
    let audit = |range: &str| db.rows(&format!("SELECT new_row->>'id' FROM cdc.audit({range})"));
    assert_eq!(audit(&format!("since => '{first}'"))?, ["2", "3"]);
    assert_eq!(audit(&format!("since => '{first}', until => '{second}'"))?, ["2"]);
    assert_eq!(audit("until => now()")?, ["1", "2", "3"]);
    for (moment, ids) in [(first, &["1"][..]), (second, &["1", "2"])] {
        let mapped = format!("{IDS} WHERE \"__$start_lsn\" <= cdc.map_time_to_lsn('largest less than', '{moment}')");
        assert_eq!(db.rows(&mapped)?, ids);
        assert_past(
            db,
            &format!("SELECT id FROM cdc.get_rows_as_of_public_t(timestamptz '{moment}') ORDER BY 1"),
            ids,
        )?;
    }
    Ok(())
}

#[test]
fn the_time_of_a_replication_origin_is_not_taken_for_ours() -> Result<()> {
    for distance in ["-2 days", "-2 s", "2 days"] {
        let server = server()?;
        let db = publisher(&server, T)?;
        db.run("CALL cdc.enable_table('t', retention => '1 day')")?;
        let first = insert(&db, 1)?;
        let mut replayer = db.session_without_relay()?;
        replayer.run("SELECT pg_replication_origin_create('upstream')")?;
        replayer.run("SELECT pg_replication_origin_session_setup('upstream')")?;
        replayer.run(&format!(
            "SELECT pg_replication_origin_xact_setup('0/1', now() + '{distance}'); INSERT INTO t VALUES (2)"
        ))?;
        db.run("SELECT cdc.wait_for_capture()")?;
        let second = db.value("SELECT clock_timestamp()")?;
        insert(&db, 3)?;
        assert_times(&db, &first, &second)?;
    }
    Ok(())
}

#[test]
fn a_clock_that_is_wrong_for_a_while_costs_no_history_and_no_subscription() -> Result<()> {
    for error in [-10 * DAY, 10 * DAY] {
        let server = server_with_clock()?;
        let pair = Pair::new(&server, T)?;
        let db = &pair.publisher;
        db.run("CALL cdc.alter_publication('p', max_queue_age => '1 day')")?;
        pair.deliver()?;
        let first = insert(db, 1)?;

        server.set_clock(error)?;
        db.run("CALL cdc.cleanup()")?;
        insert(db, 2)?;
        db.run("CALL cdc.cleanup(); SELECT cdc_internal.expire_laggards()")?;
        server.set_clock(0)?;
        let second = db.value("SELECT clock_timestamp()")?;
        insert(db, 3)?;

        assert_times(db, &first, &second)?;
        db.run("SELECT cdc_internal.expire_laggards()")?;
        pair.deliver()?;
    }
    Ok(())
}

#[test]
fn history_goes_on_expiring_after_the_clock_was_set_forward() -> Result<()> {
    let server = server_with_clock()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t', retention => '1 s')")?;
    insert(&db, 1)?;
    server.set_clock(DAY)?;
    insert(&db, 2)?;
    db.wait_until("CALL cdc.cleanup(); SELECT count(*) = 0 FROM cdc.get_all_changes_public_t()")
}

#[test]
fn a_clock_that_is_ahead_when_the_server_starts_leaves_no_time_in_the_future() -> Result<()> {
    let server = server_with_clock()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    let first = insert(&db, 1)?;
    server.stop().and_then(|()| server.set_clock(DAY)).and_then(|()| server.start())?;
    insert(&db, 2)?;
    server.set_clock(0)?;
    let second = db.value("SELECT clock_timestamp()")?;
    insert(&db, 3)?;
    assert_times(&db, &first, &second)
}

#[test]
fn a_remote_publishers_clock_can_be_wrong_for_good() -> Result<()> {
    for error in [-10 * DAY, 10 * DAY] {
        let server = Server::builder().remote(Some(Role::Superuser)).create()?;
        server.set_clock(error).and_then(|()| server.start())?;
        let db = publisher(&server, T)?;
        db.run("CALL cdc.enable_table('t')")?;
        let (first, second) = (insert(&db, 1)?, insert(&db, 2)?);
        insert(&db, 3)?;
        assert_times(&db, &first, &second)?;
    }
    Ok(())
}
