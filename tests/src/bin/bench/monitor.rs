//! How quick the monitor's pages are for a large database, and what an open one costs the server.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Database, Monitor};

use crate::measure::{at_most, median, show};
use crate::tuned;

/// As in `client/monitor/assets/monitor.js`.
const PAUSE_FACTOR: f64 = 180.0;
const SHORTEST_PAUSE_MS: f64 = 2000.0;

const WATCHED: Duration = Duration::from_secs(60);

/// No agent runs, so we write what agents would have reported: that every subscriber has every table.
const SET_UP: [&str; 8] = [
    "DO $$ BEGIN FOR n IN 1 .. 1000 LOOP
         EXECUTE format('CREATE TABLE t%s (id bigint PRIMARY KEY, n int, note text)', n); COMMIT;
         CALL cdc.enable_table(('t' || n)::regclass); COMMIT;
     END LOOP; END $$",
    "INSERT INTO t1 SELECT g, 0, md5(g::text) FROM generate_series(1, 1000000) g",
    "DO $$ BEGIN FOR i IN 0 .. 89999 LOOP
         UPDATE t1 SET n = n + 1 WHERE id BETWEEN i % 10000 * 100 + 1 AND i % 10000 * 100 + 100; COMMIT;
     END LOOP; END $$",
    "CALL cdc.create_publication('p', schemas => '{public}')",
    "DO $$ BEGIN FOR n IN 1 .. 100 LOOP CALL cdc.create_subscription('s' || n, 'p'); END LOOP; END $$",
    "UPDATE cdc_internal.deliveries SET state = 'streaming', applied_lsn = kept_lsn;
     INSERT INTO cdc_internal.article_deliveries (subscription_id, article_id, state)
     SELECT s.id, a.id, 'streaming' FROM cdc_internal.subscriptions s, cdc_internal.articles a",
    "DO $$ BEGIN FOR n IN 2 .. 1000 LOOP EXECUTE format('INSERT INTO t%s VALUES (1)', n); COMMIT; END LOOP; END $$",
    "SELECT cdc.wait_for_capture(); ANALYZE; CHECKPOINT",
];

pub fn run() -> Result<bool> {
    println!("1,000 tables, 100 subscriptions and ten million changes; medians of 5");
    let server = tuned().set("synchronous_commit", "off").set("max_locks_per_transaction", "256").start()?;
    let db = server.create_database("large")?;
    db.enable()?;
    SET_UP.into_iter().try_for_each(|step| db.run(step))?;
    let (monitor, mut holds) = (Monitor::start(&db, &[])?, true);
    let largest = db.value("SELECT lsn FROM cdc.audit(source => 't1') LIMIT 1")?;
    for (name, path) in [
        ("the overview", "/"),
        ("a subscription", "/subscription?name=s1"),
        ("its waiting transactions", "/pending?name=s1"),
        ("the latest history", "/history"),
        ("that of the busy table", "/history?table=t1"),
        ("that of a user who did nothing", "/history?user=nobody"),
        ("a row's story", "/history?table=t1&key=500000"),
        ("a transaction of a million rows", &format!("/transaction?lsn={largest}")),
    ] {
        let times = (0..5).map(|_| Ok(fetch(&monitor, path)?.0)).collect::<Result<Vec<_>>>()?;
        holds &= at_most(500.0, &format!("ms for {name}"), median(times));
    }
    for (name, path) in [("overview", "/"), ("subscription", "/subscription?name=s1")] {
        let (pause, share) = watch(&db, &monitor, path)?;
        show(&format!("seconds between refreshes of the {name}"), pause);
        holds &= at_most(1.0, "percent of a core that this costs the server", 100.0 * share);
    }
    Ok(holds)
}

/// The ms that a page took, and its text.
fn fetch(monitor: &Monitor, path: &str) -> Result<(f64, String)> {
    let start = Instant::now();
    let (status, text) = monitor.get(path)?;
    ensure!(status == 200, "{path} gave {status}: {text}");
    Ok((start.elapsed().as_secs_f64() * 1e3, text))
}

/// Refreshes a page as its script does. Returns the last pause in seconds, and the backends' share of a core.
fn watch(db: &Database, monitor: &Monitor, path: &str) -> Result<(f64, f64)> {
    let backends = db.rows("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgcdc'")?;
    let cpu_seconds = |pid: &String| {
        let statistics = std::fs::read_to_string(format!("/proc/{pid}/schedstat"))?;
        Ok(statistics.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
    };
    let spent = || backends.iter().map(cpu_seconds).sum::<Result<f64>>();
    let (start, before, mut costs, mut pause) = (Instant::now(), spent()?, Vec::new(), 0.0);
    while start.elapsed() < WATCHED {
        let (_, page) = fetch(monitor, path)?;
        let cost = page.split_once("data-cost=\"").and_then(|(_, rest)| rest.split('"').next()?.parse::<f64>().ok());
        costs.push(cost.context("the page names no cost")?);
        let least = costs.iter().rev().take(3).fold(f64::MAX, |least, &cost| least.min(cost));
        pause = (PAUSE_FACTOR * least).max(SHORTEST_PAUSE_MS) / 1e3;
        sleep(Duration::from_secs_f64(pause));
    }
    Ok((pause, (spent()? - before) / start.elapsed().as_secs_f64()))
}
