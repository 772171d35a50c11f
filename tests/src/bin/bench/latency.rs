//! From a commit on the publisher to its rows on the subscriber, and what the processes use when there is none.

use std::collections::HashMap;
use std::thread::{scope, sleep};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use pg_cdc_tests::Database;

use crate::contender::Contender::{BuiltIn, Ours};
use crate::contender::{Feed, mark};
use crate::measure::{at_most, cpu_seconds, median, quantile, show};
use crate::memory::{Peaks, workers};
use crate::workload::{SMALL, tpc_b};
use crate::{RUNS, servers};

const IDLE: Duration = Duration::from_secs(10);

pub fn run() -> Result<bool> {
    println!("1,000 TPC-B transactions a second; medians of {RUNS} runs of 10 s");
    let mut is_met = true;
    for contender in [BuiltIn, Ours] {
        let [from, to] = &servers()?;
        let (db, subscriber) = (SMALL.database(from, "publisher")?, SMALL.database(to, "subscriber")?);
        let feed = contender.feed(&db, vec![subscriber.clone()])?;
        let runs: Vec<_> = (0..RUNS).map(|_| delays(&feed, &subscriber)).collect::<Result<_>>()?;
        db.ensure_equal(&subscriber, &SMALL.tables())?;

        let percentile = |share| median(runs.iter().map(|delays| quantile(delays.iter().copied(), share)));
        let name = |what| format!("{}, {what}", contender.name());
        show(&name("median ms"), percentile(0.5));
        if contender == Ours {
            is_met &= at_most(100.0, &name("99th percentile ms"), percentile(0.99)) & idle(&feed)?;
        } else {
            show(&name("99th percentile ms"), percentile(0.99));
        }
    }
    Ok(is_met)
}

/// For each transaction, the milliseconds from its start until a query on the subscriber first saw it.
fn delays(feed: &Feed, subscriber: &Database) -> Result<Vec<f64>> {
    let mut session = subscriber.session()?;
    let first: i64 = session.value("SELECT coalesce(max(id), 0) FROM pgbench_history")?.parse()?;
    let look = "SELECT id, 1000 * date_part('epoch', clock_timestamp() - mtime) FROM pgbench_history WHERE id > $1";
    session.run("SET enable_seqscan = off")?;
    let look = session.0.prepare(look)?;
    scope(|scope| {
        let writer = scope.spawn(|| {
            tpc_b(&feed.publisher, &["--time=10", "--rate=1000", "--protocol=prepared"])?;
            feed.wait_for(&mark(&feed.publisher)?, &mut Peaks::default())
        });
        let (mut delays, mut complete, mut is_last) = (HashMap::<i64, f64>::new(), first, false);
        while !is_last {
            is_last = writer.is_finished();
            for row in session.0.query(&look, &[&complete])? {
                delays.entry(row.get(0)).or_insert(row.get(1));
            }
            complete = (complete..).find(|id| !delays.contains_key(&(id + 1))).unwrap_or(complete);
            sleep(Duration::from_millis(1));
        }
        writer.join().map_err(|_| anyhow!("the writer panicked"))?.map(|()| delays.into_values().collect())
    })
}

fn idle(feed: &Feed) -> Result<bool> {
    sleep(IDLE / 2);
    let workers: Vec<_> = workers(&mut feed.publisher.session()?)?.into_iter().map(|(_, pid)| pid).collect();
    let agent = feed.agent.as_ref().context("there is no agent")?.pid();
    let used = || anyhow::Ok([workers.iter().map(|&pid| cpu_seconds(pid)).sum::<Result<f64>>()?, cpu_seconds(agent)?]);
    let before = used()?;
    sleep(IDLE);
    let after = used()?;
    let percent = |at: usize| 100.0 * (after[at] - before[at]) / IDLE.as_secs_f64();
    Ok(at_most(1.0, "idle, % of a core for the workers", percent(0))
        & at_most(1.0, "idle, % of a core for the agent", percent(1)))
}
