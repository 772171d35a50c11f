//! `pgcdc validate` beside the snapshot of the same table.

use std::process::Stdio;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Database, Server, pgcdc, wait_within};

use crate::memory::Peaks;
use crate::workload::Workload;
use crate::{PATIENCE, RUNS, drop_database, time};

const TASKS: [&str; 4] = ["snapshot", "validate, all equal", "validate, one value changed", "validate --repair"];

pub fn run(workload: &Workload, from: &Server, to: &Server) -> Result<()> {
    let db = from.create_database("validated")?;
    (workload.create)(&db).and_then(|()| (workload.run)(&db))?;
    db.run("VACUUM ANALYZE")?;
    db.enable()?;
    db.run("CALL cdc.create_publication('p', '{orders}')")?;

    let (mut seconds, mut peaks) = (TASKS.map(|_| Vec::new()), Peaks::default());
    for _ in 0..RUNS {
        let subscriber = to.create_database("copy")?;
        db.subscribe("s", "p", &subscriber)?;
        let mut timed = |task: usize, arguments: &[&str], status| {
            seconds[task].push(time(&[from, to], || command(&db, arguments, status, &mut peaks))?);
            anyhow::Ok(())
        };
        timed(0, &["agent", "--once"], 0)?;
        timed(1, &["validate"], 0)?;
        subscriber.run("UPDATE orders SET total = total + 0.01 WHERE id = 654321")?;
        timed(2, &["validate"], 1)?;
        timed(3, &["validate", "--repair"], 0)?;
        db.ensure_equal(&subscriber, &["orders"])?;
        db.run("CALL cdc.drop_subscription('s')")?;
        drop_database(&subscriber)?;
    }

    println!("\nvalidate: a table of 1,000,000 orders; seconds are medians of {RUNS}");
    for (task, seconds) in TASKS.iter().zip(&mut seconds) {
        seconds.sort_by(f64::total_cmp);
        println!("  {task:34} {:6.2}  ({:.2} to {:.2})", seconds[RUNS / 2], seconds[0], seconds[RUNS - 1]);
    }
    println!("  peak private memory: {peaks}");
    let [snapshot, equal, changed, _] = seconds.map(|seconds| seconds[RUNS / 2]);
    ensure!(equal.max(changed) <= snapshot, "validating took longer than the snapshot");
    peaks.ensure_under_limit(&["validate"]).and(drop_database(&db))
}

fn command(db: &Database, arguments: &[&str], status: i32, peaks: &mut Peaks) -> Result<()> {
    let mut pgcdc = pgcdc()?;
    pgcdc.args(arguments).args(["--subscription", "s", "-d", &db.conninfo()]);
    let mut process = pgcdc.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    wait_within(PATIENCE, arguments[0], || {
        peaks.sample_program(arguments[0], process.id());
        Ok(process.try_wait()?.is_some())
    })?;
    ensure!(process.wait()?.code() == Some(status), "pgcdc {arguments:?} did not end with {status}");
    Ok(())
}
