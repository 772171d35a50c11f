//! Commits that have been seen, and that a crash then undoes.

use std::fs;

use anyhow::Result;
use pg_cdc_fail_points::{Point, REACHED};
use pg_cdc_tests::{Agent, Server, wait_for};

use super::fault_test::servers;
use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{assert_never_stopped, publisher};

const COUNT: &str = "SELECT count(*) FROM log";

/// A table without a key, where a row that came twice would show. No table is captured.
fn streaming([server, other]: &[Server; 2]) -> Result<(Replica<'_>, Agent)> {
    let publisher = publisher(server, "CREATE TABLE log (n int)")?;
    let replica = Replica { publisher, subscriber: other.database("postgres") };
    replica.publisher.run(PUBLISH_SCHEMA)?;
    replica.publisher.subscribe("s", "p", &replica.subscriber)?;
    let agent = Agent::start(&replica.publisher, &[])?;
    replica.catch_up().map(|()| (replica, agent))
}

/// Inserts a row, and holds the agent once the subscriber has committed it.
fn insert_and_hold(replica: &Replica) -> Result<()> {
    let (folder, point) = (replica.publisher.server().folder(), Point::ApplyCommitted);
    fs::write(folder.join(point.name()), "")?;
    replica.publisher.run("SET synchronous_commit = local; INSERT INTO log VALUES (1)")?;
    wait_for(&point.name(), || Ok(folder.join(REACHED).exists()))
}

#[test]
fn a_subscriber_gets_again_what_it_had_shown_and_not_flushed() -> Result<()> {
    let servers @ [server, other] = &servers()?;
    let (replica, _agent) = streaming(servers)?;
    other.stall_wal_writer()?;
    insert_and_hold(&replica)?;
    assert_eq!(replica.subscriber.value(COUNT)?, "1");
    other.crash().and_then(|()| other.start())?;
    assert_eq!(replica.subscriber.value(COUNT)?, "0");

    fs::remove_file(server.folder().join(REACHED))?;
    replica.catch_up().and_then(|()| assert_never_stopped(&replica.publisher))
}

#[test]
fn a_subscriber_keeps_what_has_been_reported() -> Result<()> {
    let servers @ [_, other] = &servers()?;
    let (replica, agent) = streaming(servers)?;
    other.stall_wal_writer()?;
    // The next agent reports a commit that this one has left unflushed.
    insert_and_hold(&replica)?;
    drop(agent);
    Agent::once(&replica.publisher)?;
    assert_eq!(replica.status("pending_transactions")?, "0");
    other.crash().and_then(|()| other.start())?;
    assert_eq!(replica.subscriber.value(COUNT)?, "1");
    Ok(())
}

#[test]
fn a_publisher_queues_again_what_it_had_delivered_and_not_flushed() -> Result<()> {
    let servers @ [server, _] = &servers()?;
    let (replica, agent) = streaming(servers)?;
    server.stall_wal_writer()?;
    // Its report would be a commit, which the decoder flushes.
    insert_and_hold(&replica)?;
    drop(agent);
    let stored = "SELECT max(last_lsn) FROM cdc_internal.queue";
    let before = replica.publisher.value(stored)?;

    // Without workers, the queue stays as recovery leaves it.
    replica.publisher.run("ALTER SYSTEM SET max_worker_processes = 0")?;
    server.crash().and_then(|()| server.start())?;
    assert_ne!(replica.publisher.value(stored)?, before);
    replica.publisher.run("ALTER SYSTEM RESET max_worker_processes")?;
    server.stop().and_then(|()| server.start())?;

    replica.deliver("INSERT INTO log VALUES (2)")?;
    assert_eq!(replica.subscriber.value(COUNT)?, "2");
    assert_never_stopped(&replica.publisher)
}

#[test]
fn the_slot_does_not_follow_a_position_that_a_killed_log_reader_has_left_unflushed() -> Result<()> {
    let [server, _] = &servers()?;
    let db = publisher(server, "CREATE TABLE log (n int)")?;
    db.run(PUBLISH_SCHEMA)?;
    db.run("SELECT cdc.wait_for_capture()")?;
    server.stall_wal_writer()?;
    fs::write(server.folder().join(Point::BatchCommitted.name()), "")?;
    db.run("SET synchronous_commit = local; INSERT INTO log VALUES (1)")?;
    wait_for("the batch", || Ok(server.folder().join(REACHED).exists()))?;
    let position = db.value("SELECT read_lsn FROM cdc_internal.position")?;
    let committed = db.value("SELECT pg_current_wal_insert_lsn()")?;

    db.run("SELECT pg_terminate_backend(pid, 80000) FROM pg_stat_activity WHERE backend_type = 'pg_cdc log reader'")?;
    db.wait_until(&format!("SELECT confirmed_flush_lsn >= '{position}' FROM pg_replication_slots"))?;
    // The insert position may lie past a page's header.
    assert_eq!(db.value(&format!("SELECT pg_current_wal_flush_lsn() + 40 >= '{committed}'"))?, "t");
    Ok(())
}
