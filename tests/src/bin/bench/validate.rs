//! `pgcdc validate` beside the snapshot of the same table.

use anyhow::Result;
use pg_cdc_tests::{Database, pgcdc};

use crate::measure::{Timings, at_most, time};
use crate::memory::{Peaks, watch};
use crate::workload::INSERT;
use crate::{RUNS, drop_database, servers};

const TASKS: [&str; 4] = ["snapshot", "validate, all equal", "validate, one value changed", "validate --repair"];

pub fn run() -> Result<bool> {
    println!("a table of 1,000,000 orders; medians of {RUNS}");
    let [from, to] = &servers()?;
    let db = INSERT.database(from, "validated")?;
    (INSERT.run)(&db, 1)?;
    db.run("VACUUM ANALYZE")?;
    db.enable()?;
    db.run("CALL cdc.create_publication('p', '{orders}')")?;

    let (mut timings, mut peaks) = (Timings::default(), Peaks::default());
    for _ in 0..RUNS {
        let subscriber = to.create_database("copy")?;
        db.subscribe("s", "p", &subscriber)?;
        let mut timed = |task: usize, arguments: &[&str], status| {
            timings.add(TASKS[task], time(&[from, to], || command(&db, arguments, status, &mut peaks))?);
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

    print!("{timings}");
    let [snapshot, equal, changed, _] = TASKS.map(|task| timings.seconds(task));
    Ok(at_most(1.0, "validate, times as long as the snapshot", equal.max(changed) / snapshot) & peaks.are_flat())
}

fn command(db: &Database, arguments: &[&str], status: i32, peaks: &mut Peaks) -> Result<()> {
    let mut pgcdc = pgcdc()?;
    pgcdc.args(arguments).args(["--subscription", "s", "-d", &db.conninfo()]);
    watch(&mut pgcdc, arguments[0], status, peaks)
}
