//! Two nodes that each have a backlog for the other, with no row in common.

use std::io::Write;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, wait_within};

use crate::contender::{Contender, Feed, mark};
use crate::measure::{Timing, Timings, aim, at_least, time};
use crate::workload::{SMALL, tpc_b};
use crate::{PATIENCE, RUNS};

/// TPC-B at scale 10, on the rows whose keys are odd or even, by `node`.
const SCRIPT: &str = r"
\set aid 2 * random(1, 500000) - :node
\set bid 2 * random(1, 5) - :node
\set tid 2 * random(1, 50) - :node
\set delta random(-5000, 5000)
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = :bid;
INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (:tid, :bid, :aid, :delta, now());
END;";

/// Each with its rule for conflicts. pglogical has its default, which compares nothing.
const CONTENDERS: [(&str, Option<&str>); 3] =
    [("pglogical", None), ("pg_cdc", Some("error")), ("pg_cdc, where the latest wins", Some("latest"))];

pub fn run() -> Result<bool> {
    println!("50,000 TPC-B transactions on each of two nodes; medians of {RUNS}");
    ensure!(Contender::Pglogical.is_installed(), "this part needs pglogical");
    let mut timings = Timings::default();
    for _ in 0..RUNS {
        for (name, rule) in CONTENDERS {
            timings.add(name, run_once(rule)?);
        }
    }
    print!("{timings}");
    let [(peer, _), ours @ ..] = CONTENDERS;
    let are_met = ours.map(|(name, _)| {
        at_least(aim(1.0, 0.7), &format!("{name}, times as fast"), timings.seconds(peer) / timings.seconds(name))
    });
    Ok(!are_met.contains(&false))
}

fn run_once(rule: Option<&str>) -> Result<Timing> {
    let [one, other] = &[Contender::publishing_server()?, Contender::publishing_server()?];
    let nodes @ [a, b] = &[SMALL.database(one, "a")?, SMALL.database(other, "b")?];
    for (place, db) in (1..).zip(nodes) {
        for table in ["pgbench_history", "marks"] {
            db.run(&format!("ALTER SEQUENCE {table}_id_seq INCREMENT 2 RESTART {place}"))?;
        }
        publish(db, rule)?;
    }
    let feeds = [feed(a, b, rule)?, feed(b, a, rule)?];
    exchange(nodes, || Ok(())).and_then(|_| feeds.iter().try_for_each(Feed::pause))?;

    let mut script = tempfile::NamedTempFile::new()?;
    script.write_all(SCRIPT.as_bytes())?;
    let file = format!("--file={}", script.path().display());
    script.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    for (place, db) in nodes.iter().enumerate() {
        db.run(&format!("ALTER DATABASE {} SET synchronous_commit = off", db.name()))?;
        tpc_b(db, &[&file, &format!("--define=node={place}"), "--transactions=12500", "--protocol=prepared"])?;
        db.run(&format!("ALTER DATABASE {} RESET synchronous_commit", db.name()))?;
    }
    let timing = exchange(nodes, || feeds.iter().try_for_each(Feed::resume))?;
    a.ensure_equal(b, &SMALL.tables()).map(|()| timing)
}

/// The time from `start` until each node has all that the other has written.
fn exchange([a, b]: &[Database; 2], start: impl FnOnce() -> Result<()>) -> Result<Timing> {
    let marks = format!("SELECT FROM marks WHERE id IN ({}, {})", mark(a)?, mark(b)?);
    let mut sessions = [a.session()?, b.session()?];
    time(&[a.server(), b.server()], || {
        start()?;
        sessions.iter_mut().try_for_each(|it| wait_within(PATIENCE, "both marks", || Ok(it.rows(&marks)?.len() == 2)))
    })
}

fn publish(db: &Database, rule: Option<&str>) -> Result<()> {
    if rule.is_some() {
        return db.enable().and_then(|()| db.run("CALL cdc.create_publication('p', schemas => '{public}')"));
    }
    db.run(&format!(
        "CREATE EXTENSION pglogical; SELECT pglogical.create_node('{}', $${}$$);
         SELECT pglogical.replication_set_add_all_tables('default', '{{public}}')",
        db.name(),
        db.address()
    ))
}

fn feed<'s>(from: &Database<'s>, to: &Database<'s>, rule: Option<&str>) -> Result<Feed<'s>> {
    let (name, publisher, subscribers) = (to.name(), from.clone(), vec![to.clone()]);
    let Some(rule) = rule else {
        let options = "synchronize_data => false, forward_origins => '{}'";
        to.run(&format!("SELECT pglogical.create_subscription('{name}', $${}$$, {options})", from.address()))?;
        to.wait_until("SELECT status = 'replicating' FROM pglogical.show_subscription_status()")?;
        return Ok(Feed { contender: Contender::Pglogical, publisher, subscribers, agent: None });
    };
    let options = format!("snapshot => false, two_way => true, conflicts => '{rule}'");
    from.run(&format!("CALL cdc.create_subscription('{name}', 'p', $${}$$, {options})", to.conninfo()))?;
    Ok(Feed { contender: Contender::Ours, publisher, subscribers, agent: Some(Agent::start(from, &[])?) })
}
