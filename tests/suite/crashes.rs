//! Each part is killed under load, and every row arrives once.

use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pg_cdc_tests::{Agent, Server, pass_on, wait_for};

use crate::pgbench::{Load, advance, bank, ensure_history_is_complete};
use crate::stage::{Pair, STARTED, assert_mentions, is_thorough, publisher, server, signal_worker};

/// Runs `fault` several times while pgbench and an agent run, and then checks subscriber and history.
fn survive(fault: impl Fn(&Pair, &mut Option<Agent>) -> Result<()>) -> Result<()> {
    // Commits that only our own settings make durable.
    let careless = || Server::builder().set("synchronous_commit", "off");
    let (server, other) = (careless().start()?, careless().without_pg_cdc().start()?);
    let db = bank(&server)?;
    let pair = Pair::between(db.clone(), other.database("postgres"), true)?;
    pair.deliver()?;

    let mut agent = None;
    for _ in 0..if is_thorough() { 10 } else { 3 } {
        let load = Load::start(&db)?;
        if agent.is_none() {
            agent = Some(Agent::start(&db, &[])?);
        }
        advance(&pair.subscriber, 200)?;
        fault(&pair, &mut agent)?;
        load.stop(&db)?;
    }
    let _agent = agent.map_or_else(|| Agent::start(&db, &[]), Ok)?;
    pair.catch_up()?;
    ensure_history_is_complete(&db)
}

#[test]
fn the_agent_is_killed() -> Result<()> {
    survive(|pair, agent| {
        *agent = None;
        advance(&pair.publisher, 100)
    })
}

#[test]
fn the_workers_are_terminated() -> Result<()> {
    survive(|pair, _| {
        for worker in ["log reader", "decoder"] {
            signal_worker(&pair.publisher, "pg_terminate_backend", worker)?;
            advance(&pair.subscriber, 100)?;
        }
        Ok(())
    })
}

#[test]
#[tag(NotRemote, "it is about the local workers; see remote::faults")]
fn the_log_reader_is_killed_outright() -> Result<()> {
    survive(|Pair { publisher, .. }, _| {
        let recoveries = || anyhow::Ok(publisher.server().log()?.matches(STARTED).count());
        let before = recoveries()?;
        let pid = publisher.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_cdc log reader'")?;
        kill(Pid::from_raw(pid.parse()?), Signal::SIGKILL)?;
        wait_for("the server to recover", || Ok(recoveries()? > before))
    })
}

#[test]
fn the_publisher_crashes() -> Result<()> {
    survive(|pair, _| {
        pair.publisher.server().crash()?;
        pair.publisher.server().start()
    })
}

#[test]
fn the_subscriber_crashes_and_the_slot_keeps_moving() -> Result<()> {
    survive(|Pair { publisher, subscriber, .. }, _| {
        subscriber.server().crash()?;
        advance(publisher, 300)?;
        let now = publisher.value("SELECT pg_current_wal_lsn()")?;
        let moved = format!("CHECKPOINT; SELECT restart_lsn > '{now}' FROM pg_replication_slots");
        wait_for("the slot to move", || Ok(publisher.value(&moved)? == "t"))?;
        publisher
            .wait_until("SELECT state = 'retrying' AND pending_transactions >= 300 FROM cdc.subscription_status")?;
        subscriber.server().start()
    })
}

#[test]
fn a_subscriber_that_crashes_after_cleanup_has_all_that_it_acknowledged() -> Result<()> {
    let server = server()?;
    let other =
        Server::builder().without_pg_cdc().set("synchronous_commit", "off").set("wal_writer_delay", "10s").start()?;
    let pair = Pair::between(publisher(&server, "CREATE TABLE log (n int)")?, other.database("postgres"), false)?;
    for rows in [0, 1, 100_000] {
        pair.publisher.run(&format!("INSERT INTO log SELECT generate_series(1, {rows})"))?;
        Agent::once(&pair.publisher)?;
        pair.publisher.wait_until("SELECT count(segment) = 0 FROM cdc_internal.queue")?;
        other.crash()?;
        other.start()?;
        pair.ensure_equal()?;
    }
    Ok(())
}

/// Passes one connection on to `server`, and cuts it just after the agent has sent each of `words`. False if it ends first.
fn cut_after(mut words: &[&[u8]], listener: &UnixListener, server: &Server) -> Result<bool> {
    let (agent, _) = listener.accept()?;
    let backend = UnixStream::connect(server.folder().join(format!(".s.PGSQL.{}", server.port())))?;
    pass_on(&agent, &backend, |sent| {
        while words.first().is_some_and(|word| sent.windows(word.len()).any(|window| window == *word)) {
            words = &words[1..];
        }
        words.is_empty()
    })?;
    Ok(words.is_empty())
}

#[test]
fn a_connection_is_cut_inside_a_transaction_and_before_the_reply_to_its_commit() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, "CREATE TABLE log (n int)")?;
    pair.deliver()?;
    pair.publisher.run("INSERT INTO log SELECT generate_series(1, 100000)")?;

    let proxy = tempfile::tempdir()?;
    let listener = UnixListener::bind(proxy.path().join(format!(".s.PGSQL.{}", server.port())))?;
    let through_proxy = format!("{} host={}", pair.subscriber.conninfo(), proxy.path().display());
    let agent = Agent::start(&pair.publisher, &["--subscription", "s", "--subscriber", &through_proxy])?;
    for (words, rows) in [(&[&b"70000"[..]][..], "0"), (&[b"UPDATE pgcdc.subscriptions", b"COMMIT\0"], "100000")] {
        // The agent also connects to look for locks.
        while !cut_after(words, &listener, &server)? {}
        assert_eq!(pair.subscriber.value("SELECT count(*) FROM log")?, rows);
    }
    wait_for("the agent to notice", || Ok(agent.log()?.matches("SQLSTATE 08006").count() == 2))?;
    assert_mentions(&pair.status("state, pending_transactions")?, &["retrying|1"]);
    drop(agent);
    pair.deliver()
}
