//! Each point of a commit to Kafka against each fault, under pgbench.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pg_cdc_fail_points::{Point, REACHED};
use pg_cdc_tests::{Agent, Broker, wait_for, wait_within};

use super::Topics;
use crate::pgbench::{Load, bank};
use crate::replica::PUBLISH_SCHEMA;
use crate::stage::{T, assert_never_stopped, is_thorough, server};

tag_module!(NotRemote, "they crash their publisher, or hold its agent at a point");

#[derive(Clone, Copy, Debug)]
enum Fault {
    AgentKilled,
    PublisherCrashed,
    /// The agent sleeps while another one goes on, and then tries to commit.
    Fenced,
}

const FAULTS: [Fault; 3] = [Fault::AgentKilled, Fault::Fenced, Fault::PublisherCrashed];

/// Each with what leads to it.
const POINTS: [(Point, &str); 5] = [
    (Point::SnapshotLoaded, "CALL cdc.reinitialize_subscription('s')"),
    (Point::Applied, ""),
    (Point::ApplyCommitted, ""),
    (Point::CopiedAgain, "CALL cdc.reinitialize_subscription('s', article => 'pgbench_history')"),
    (Point::Altered, "ALTER TABLE pgbench_tellers ADD added_# int"),
];

const WAIT: &str = "SELECT cdc.wait_for_subscription('s', '80 s')";

#[test]
fn each_change_arrives_once_through_any_fault() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let db = bank(&server)?;
    db.run(PUBLISH_SCHEMA)?;
    let topics = Topics::subscribe(&db, &broker, "s", "")?;
    topics.peer("create", "public.pgbench_tellers", &["4"])?;
    topics.deliver("")?;

    let cells = POINTS.iter().enumerate().flat_map(|point| FAULTS.iter().enumerate().map(move |fault| (point, fault)));
    let cells = cells.filter(|((place, _), (number, _))| is_thorough() || place % FAULTS.len() == *number);
    for (cell, ((_, &(point, sql)), (_, fault))) in cells.enumerate() {
        println!("{fault:?} at {point:?}");
        let (_load, reached) = (Load::at_rate(&db, 100)?, server.folder().join(REACHED));
        db.run(&sql.replace('#', &cell.to_string()))?;
        std::fs::write(server.folder().join(point.name()), "")?;
        let mut agent = Agent::start(&db, &[])?;
        wait_for(&format!("{point:?}"), || Ok(reached.exists()))?;
        match fault {
            Fault::AgentKilled => agent = Agent::start(&db, &[])?,
            Fault::PublisherCrashed => server.crash().and_then(|()| server.start())?,
            Fault::Fenced => drop(Agent::once(&db)?),
        }
        std::fs::remove_file(reached)?;
        db.run("UPDATE pgbench_branches SET filler = filler")?;
        db.run(WAIT).with_context(|| agent.log().unwrap_or_default())?;
    }
    db.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'")?;
    topics.deliver("")?;
    assert_never_stopped(&db)
}

/// The broker has a commit's requests unread when the agent gives up on it, and carries them out afterwards.
#[test]
#[tag(Slow, "it waits for the agent's timeout")]
fn a_broker_that_stalls_at_a_commit_gets_each_change_once() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let (topics, reached) = (Topics::of_schema(&server, &broker, T)?, server.folder().join(REACHED));
    let process = broker.process.as_ref().context("the broker is not ours to stop")?;
    topics.deliver("")?;
    std::fs::write(server.folder().join(Point::Applied.name()), "")?;
    let agent = Agent::start(&topics.db, &[])?;
    topics.db.run("INSERT INTO t SELECT generate_series(1, 3)")?;
    wait_for("the commit", || Ok(reached.exists()))?;
    process.signal(Signal::SIGSTOP)?;
    std::fs::remove_file(reached)?;
    wait_within(Duration::from_secs(300), "the agent to give up", || Ok(agent.log()?.contains("WARN")))?;
    process.signal(Signal::SIGCONT)?;
    topics.db.run("INSERT INTO t VALUES (4)").and_then(|()| topics.db.run(WAIT))?;
    assert_eq!(topics.operations("public.t")?, "cccc");
    assert_never_stopped(&topics.db)
}

#[test]
fn of_two_agents_one_stands_by() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let topics = Topics::of_schema(&server, &broker, &format!("{T} INSERT INTO t VALUES (0)"))?;
    let mut agents = vec![Agent::start(&topics.db, &[])?, Agent::start(&topics.db, &[])?];
    for id in 1..=12 {
        topics.db.run(&format!("INSERT INTO t VALUES ({id})")).and_then(|()| topics.db.run(WAIT))?;
        if id % 4 == 0 {
            agents = vec![agents.remove(1), Agent::start(&topics.db, &[])?];
        }
    }
    assert_eq!(topics.operations("public.t")?.len(), 13);
    topics.ensure_equal().and_then(|_| assert_never_stopped(&topics.db))
}

#[test]
fn an_agent_takes_the_snapshot_of_one_that_has_overtaken_it() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let topics = Topics::of_schema(&server, &broker, &format!("{T} INSERT INTO t VALUES (1)"))?;
    let (db, reached) = (&topics.db, server.folder().join(REACHED));
    std::fs::write(server.folder().join(Point::SnapshotBegun.name()), "")?;
    let agent = Agent::start(db, &["--once"])?;
    wait_for("the snapshot", || Ok(reached.exists()))?;
    Agent::once(db).and_then(|_| db.run("INSERT INTO t VALUES (2)"))?;
    std::fs::remove_file(reached)?;
    let (status, log) = agent.finish()?;
    assert!(status.success(), "{log}");
    topics.deliver("")?;
    assert_eq!(topics.operations("public.t")?, "rc");
    assert_never_stopped(db)
}

/// The agent is held in the midst of its work until its transaction is overdue, and killed once it has committed that.
#[test]
fn what_outlasts_the_brokers_limit_is_committed_in_parts() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let rows = "SELECT g, g FROM generate_series(1, 500) g";
    let topics = Topics::of_schema(&server, &broker, &format!("{T} INSERT INTO t {rows}; CREATE TABLE u (LIKE t)"))?;
    let (config, reached) = (topics.config("transaction.timeout.ms=6000")?, server.folder().join(REACHED));
    // So many rows come before the one at which it is held.
    let interrupt = |sql: &str, rows: usize| {
        topics.db.run(sql)?;
        let hold_at = |point: Point| std::fs::write(server.folder().join(point.name()), "");
        hold_at(Point::Sent).and_then(|()| hold_at(Point::CommittedEarly))?;
        let agent = Agent::start(&topics.db, &["--kafka-config", &config])?;
        for _ in 0..rows {
            wait_for("a message", || Ok(reached.exists()))?;
            hold_at(Point::Sent).and_then(|()| std::fs::remove_file(&reached))?;
        }
        wait_for("a message", || Ok(reached.exists()))?;
        std::thread::sleep(Duration::from_secs(2));
        std::fs::remove_file(&reached)?;
        wait_for("the early commit", || Ok(reached.exists()))?;
        drop(agent);
        anyhow::Ok(std::fs::remove_file(&reached)?)
    };

    interrupt("SELECT", 0)?;
    assert_eq!(topics.operations("public.t")?, "r");
    topics.deliver("")?;
    interrupt(&format!("BEGIN; DROP TABLE u; CREATE TABLE u (LIKE t); INSERT INTO u {rows}; COMMIT"), 0)?;
    assert!(topics.operations("public.u")?.ends_with("tc"));
    topics.deliver("")?;
    assert_eq!(topics.operations("public.u")?.matches('c').count(), 500);
    // In the midst of a copy, after another table's changes.
    interrupt("BEGIN; ALTER TABLE t ADD n int DEFAULT 1; UPDATE u SET v = 'new' WHERE id < 3; COMMIT", 2)?;
    assert!(topics.operations("public.t")?.ends_with("tr"));
    topics.deliver("")?;
    assert_eq!(topics.operations("public.u")?.matches('u').count(), 2);
    Ok(())
}

/// A remote log reader carries out that call before it answers anyone, and needs the table's lock for it.
#[test]
fn a_snapshot_ends_though_a_call_waits_for_its_locks() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let schema = "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (m mood); INSERT INTO t VALUES ('a')";
    let (topics, reached) = (Topics::of_schema(&server, &broker, schema)?, server.folder().join(REACHED));
    std::fs::write(server.folder().join(Point::Sent.name()), "")?;
    let agent = Agent::start(&topics.db, &["--once"])?;
    wait_for("a message", || Ok(reached.exists()))?;
    if !topics.db.is_local() {
        topics.db.distributor().session_without_relay()?.run("CALL cdc.drop_article('p', 't')")?;
    }
    std::fs::remove_file(&reached)?;
    let (status, log) = agent.finish()?;
    assert!(status.success(), "{log}");
    Ok(())
}
