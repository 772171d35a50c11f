//! `make bench`: pg_cdc beside CREATE SUBSCRIPTION, on two servers with the same settings.
//!
//! Every contender is paused while a workload runs. Then each in turn is resumed, after a checkpoint of
//! both servers, and timed until it has everything. So all of them read the very same log.

#![forbid(unsafe_code)]

mod history;
mod memory;
mod validate;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, Server, ServerBuilder, wait_within};

use self::memory::Peaks;
use self::workload::Workload;

const RUNS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    let only = std::env::args().nth(1);
    let workloads: Vec<_> =
        workload::ALL.iter().filter(|workload| only.as_deref().is_none_or(|name| name == workload.name)).collect();
    let [has_validate, has_history] =
        ["validate", "history"].map(|part| only.as_deref().is_none_or(|name| name == part));
    ensure!(
        has_validate || has_history || !workloads.is_empty(),
        "choose validate, history, or one of {:?}",
        workload::ALL.map(|workload| workload.name)
    );

    let (publisher, subscriber) = (tuned().start()?, tuned().without_pg_cdc().start()?);
    println!("PostgreSQL {}", publisher.database("postgres").value("SHOW server_version")?);
    for workload in workloads {
        let (mut runs, mut peaks) = (Vec::new(), Peaks::default());
        for run in 0..RUNS {
            let (theirs, ours, decoding) = replicate(workload, &publisher, &subscriber, run % 2 == 0, &mut peaks)?;
            let (capture, decoding_whole_rows) = capture(workload, &publisher, &mut peaks)?;
            runs.push([theirs, ours, decoding, capture, decoding_whole_rows]);
        }
        report(workload, &runs, &peaks)?;
    }
    if has_validate {
        validate::run(&workload::ALL[1], &publisher, &subscriber)?;
    }
    if has_history { history::run(&publisher) } else { Ok(()) }
}

fn tuned() -> ServerBuilder {
    let builder = Server::builder().set("fsync", "on").set("shared_buffers", "1GB").set("max_wal_size", "20GB");
    // By default the built-in launcher waits up to five seconds to start a worker, which is not its speed.
    builder.set("wal_retrieve_retry_interval", "10ms").set("checkpoint_timeout", "1h").set("autovacuum", "off")
}

fn report(workload: &Workload, runs: &[[f64; 5]], peaks: &Peaks) -> Result<()> {
    let sorted = |contender: usize| {
        let mut seconds: Vec<_> = runs.iter().map(|run| run[contender]).collect();
        seconds.sort_by(f64::total_cmp);
        seconds
    };
    let median = |contender| sorted(contender)[RUNS / 2];
    let line = |contender, name: &str, remark: String| {
        let seconds = sorted(contender);
        println!("  {name:34} {:6.2}  ({:.2} to {:.2})  {remark}", median(contender), seconds[0], seconds[RUNS - 1]);
    };
    println!("\n{}: {}; seconds are medians of {RUNS}", workload.name, workload.description);
    line(0, "CREATE SUBSCRIPTION", String::new());
    line(1, "pg_cdc replication", format!("{:.2} times as fast", median(0) / median(1)));
    line(2, "decoding alone", String::new());
    line(3, "pg_cdc capture", format!("{:.0} changes/s", f64::from(workload.changes) / median(3)));
    line(4, "decoding alone, with old rows", String::new());
    println!("  peak private memory: {peaks}");
    peaks.ensure_flat()
}

/// Seconds for CREATE SUBSCRIPTION, for pg_cdc, and for decoding alone.
fn replicate(
    workload: &Workload,
    from: &Server,
    to: &Server,
    ours_first: bool,
    peaks: &mut Peaks,
) -> Result<(f64, f64, f64)> {
    let (db, builtin, ours) =
        (from.create_database("replicated")?, to.create_database("builtin")?, to.create_database("ours")?);
    for database in [&db, &builtin, &ours] {
        (workload.create)(database)?;
        database.run("CREATE TABLE done (id int PRIMARY KEY)")?;
    }
    let tables = format!("{}, done", workload.tables.join(", "));
    ours.run(&format!("TRUNCATE {tables}"))?;
    db.enable()?;
    db.run(&format!(
        "CALL cdc.create_publication('p', '{{{tables}}}'); CREATE PUBLICATION builtin FOR TABLE {tables}"
    ))?;
    db.subscribe("s", "p", &ours)?;
    Agent::once(&db)?;
    ours.run("VACUUM ANALYZE")?;
    let options = "copy_data = false, enabled = false";
    builtin
        .run(&format!("CREATE SUBSCRIPTION s CONNECTION $${}$$ PUBLICATION builtin WITH ({options})", db.conninfo()))?;

    let agent = Agent::start(&db, &[])?;
    let decoding = run_paused(workload, &db)?;
    db.run("INSERT INTO done VALUES (1)")?;
    let until_done = |subscriber: &Database, meanwhile: &mut dyn FnMut() -> Result<()>| {
        let mut session = subscriber.session()?;
        wait_within(PATIENCE, "the subscriber", || {
            meanwhile().and(session.value("SELECT count(*) FROM done")).map(|count| count == "1")
        })
    };
    let time_builtin = || {
        let seconds = time(&[from, to], || {
            builtin.run("ALTER SUBSCRIPTION s ENABLE").and_then(|()| until_done(&builtin, &mut || Ok(())))
        });
        builtin.run("DROP SUBSCRIPTION s").and(seconds)
    };
    let mut time_ours = || {
        let mut session = db.session()?;
        time(&[from, to], || {
            session.run("CALL cdc.resume_capture()")?;
            until_done(&ours, &mut || peaks.sample(&mut session, Some(&agent)))
        })
    };
    let (theirs, ours_seconds) = if ours_first {
        let ours = time_ours()?;
        (time_builtin()?, ours)
    } else {
        (time_builtin()?, time_ours()?)
    };

    drop(agent);
    for subscriber in [&builtin, &ours] {
        db.ensure_equal(subscriber, workload.tables)?;
    }
    [db, builtin, ours].iter().try_for_each(drop_database)?;
    Ok((theirs, ours_seconds, decoding))
}

/// Seconds for capture into change tables, and for decoding alone.
fn capture(workload: &Workload, server: &Server, peaks: &mut Peaks) -> Result<(f64, f64)> {
    let db = server.create_database("captured")?;
    (workload.create)(&db)?;
    db.enable()?;
    for table in workload.tables {
        db.run(&format!("CALL cdc.enable_table('{table}')"))?;
    }
    let decoding = run_paused(workload, &db)?;

    let mut session = db.session()?;
    let seconds = time(&[server], || {
        session.run("CALL cdc.resume_capture()")?;
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| db.run("SELECT cdc.wait_for_capture()"));
            wait_within(PATIENCE, "capture", || peaks.sample(&mut session, None).map(|()| waiting.is_finished()))
        })
    })?;

    let (table, rows) = workload.inserted;
    let captured = db.value(&format!("SELECT count(*) FROM cdc.get_all_changes_public_{table}()"))?;
    ensure!(captured == rows.to_string(), "{captured} of the {rows} rows of {table} were captured");
    drop_database(&db)?;
    Ok((seconds, decoding))
}

/// Runs the workload with capture paused. Returns the seconds that pgoutput takes for it with nobody to read.
fn run_paused(workload: &Workload, db: &Database) -> Result<f64> {
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run("CALL cdc.pause_capture()")?;
    db.run("SELECT pg_create_logical_replication_slot('alone', 'pgoutput')")?;
    (workload.run)(db)?;
    let decode = "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('alone', NULL, NULL, 'proto_version', '1', 'publication_names', 'pg_cdc')";
    let seconds = time(&[db.server()], || db.run(decode))?;
    db.run("SELECT pg_drop_replication_slot('alone')")?;
    Ok(seconds)
}

fn time(servers: &[&Server], work: impl FnOnce() -> Result<()>) -> Result<f64> {
    servers.iter().try_for_each(|server| server.database("postgres").run("CHECKPOINT"))?;
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

fn drop_database(database: &Database) -> Result<()> {
    database.server().database("postgres").run(&format!("DROP DATABASE {} WITH (FORCE)", database.name()))
}
