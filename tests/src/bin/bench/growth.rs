//! Replication at sizes where a wrong design runs out of time or memory.

use anyhow::Result;

use crate::contender::Contender::Ours;
use crate::contender::{Feed, MARKS, mark};
use crate::measure::{Timing, Timings, at_most, time};
use crate::memory::Peaks;
use crate::servers;
use crate::workload::{INSERT, SMALL};

/// A name, the columns of table `t`, what is delivered first, and what is timed.
const EXTREMES: [(&str, &str, &str, &str); 6] = [
    (
        "100,000 subtransactions",
        "a int PRIMARY KEY",
        "",
        "DO $$ BEGIN FOR n IN 1 .. 100000 LOOP BEGIN INSERT INTO t VALUES (n); EXCEPTION WHEN others THEN END; END LOOP; END $$",
    ),
    (
        "100,000 deletes by a key of two columns",
        "a int, b int, PRIMARY KEY (a, b)",
        "INSERT INTO t SELECT g, g FROM generate_series(1, 100000) g",
        "DELETE FROM t",
    ),
    (
        "200,000 updates with no key",
        "a int, b text",
        "INSERT INTO t SELECT g, 'x' FROM generate_series(1, 200000) g",
        "UPDATE t SET b = 'y'",
    ),
    (
        "200,000 updates of equal rows",
        "a int, b text",
        "INSERT INTO t SELECT 1, 'x' FROM generate_series(1, 200000) g",
        "UPDATE t SET b = 'y'",
    ),
    (
        "200,000 updates, planned for an empty table",
        "a int PRIMARY KEY, b text",
        "ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2); UPDATE t SET b = 'y'; TRUNCATE t",
        "INSERT INTO t SELECT g, 'x' FROM generate_series(1, 200000) g; UPDATE t SET b = 'y'",
    ),
    (
        HUGE_ROW,
        "a int PRIMARY KEY, b bytea",
        "",
        "INSERT INTO t VALUES (1, convert_to(repeat('0123456789', 40000000), 'UTF8'))",
    ),
];

const HUGE_ROW: &str = "one value of 400 MB";

/// Times the delivery of what `work` does while the feed is paused.
fn deliver(feed: &Feed, peaks: &mut Peaks, work: impl FnOnce() -> Result<()>) -> Result<Timing> {
    feed.pause().and_then(|()| work())?;
    let (end, servers) = (mark(&feed.publisher)?, [feed.publisher.server(), feed.subscribers[0].server()]);
    time(&servers, || feed.resume().and_then(|()| feed.wait_for(&end, peaks)))
}

pub fn tenfold() -> Result<bool> {
    println!("ten times the backlog, and ten times the transaction; the median of 3 runs against one");
    let (mut is_met, mut peaks) = (true, Peaks::default());
    for (workload, once, tenfold) in [(SMALL, "small", "small, ten times"), (INSERT, "insert", "insert, ten times")] {
        let mut timings = Timings::default();
        for (name, times) in [(once, 1), (once, 1), (tenfold, 10), (once, 1)] {
            let [from, to] = &servers()?;
            let (db, subscriber) = (workload.database(from, "publisher")?, workload.database(to, "subscriber")?);
            let feed = Ours.feed(&db, vec![subscriber.clone()])?;
            timings.add(name, deliver(&feed, &mut peaks, || (workload.run)(&db, times))?);
            db.ensure_equal(&subscriber, &workload.tables())?;
        }
        print!("{timings}");
        is_met &= at_most(12.0, "times as long", timings.seconds(tenfold) / timings.seconds(once));
    }
    Ok(is_met & peaks.are_flat())
}

pub fn extremes() -> Result<bool> {
    println!("one run each");
    let (mut timings, mut peaks, mut huge) = (Timings::default(), Peaks::default(), Peaks::default());
    for (name, columns, before, work) in EXTREMES {
        let [from, to] = &servers()?;
        let (db, subscriber) = (from.create_database("publisher")?, to.create_database("subscriber")?);
        [&db, &subscriber]
            .iter()
            .try_for_each(|db| db.run(&format!("CREATE TABLE t ({columns}); {MARKS}; ANALYZE t")))?;
        let feed = Ours.feed(&db, vec![subscriber.clone()])?;
        deliver(&feed, &mut peaks, || db.run(before))?;
        timings.add(name, deliver(&feed, if name == HUGE_ROW { &mut huge } else { &mut peaks }, || db.run(work))?);
        db.ensure_equal(&subscriber, &["t"])?;
    }
    println!("{timings}  peak private memory for the huge value: {huge}");
    Ok(peaks.are_flat())
}
