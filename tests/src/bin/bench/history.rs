//! How reading, cleanup and capture scale with the size of history and the number of tables.

use std::time::Instant;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Database, Server, Session, wait_within};

use crate::{PATIENCE, RUNS, drop_database, time};

const TABLE: &str = "(id bigint PRIMARY KEY, n int, note text)";

pub fn run(server: &Server) -> Result<()> {
    println!("\nhistory: reading, cleanup and many tables");
    let met = [reading(server)?, cleanup(server)?, many_tables(server)?];
    ensure!(met.iter().all(|&is_met| is_met), "a target was missed");
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints two times and their ratio, and returns whether that is within the limit.
fn compare(names: [&str; 2], seconds: [f64; 2], limit: f64) -> bool {
    let ratio = seconds[1] / seconds[0];
    println!("  {:58} {:9.1} ms", names[0], seconds[0] * 1e3);
    println!("  {:58} {:9.1} ms  {ratio:.2} times as long; at most {limit}", names[1], seconds[1] * 1e3);
    ratio <= limit
}

/// Inserts rows in transactions of 100, without waiting for the disk. `table` is SQL for the name of the nth one's table.
fn insert(db: &Database, table: &str, first: u32, rows: u32) -> Result<()> {
    let mut session = db.session()?;
    session.run("SET synchronous_commit = off")?;
    session.run(&format!(
        "DO $$ BEGIN FOR n IN 0 .. {rows} / 100 - 1 LOOP
             EXECUTE format('INSERT INTO %I SELECT g, 0, md5(g::text) FROM generate_series($1, $1 + 99) g', {table}) USING {first} + n * 100;
             COMMIT;
         END LOOP; END $$"
    ))
}

/// The median seconds of a query that must give `rows`.
fn time_query(session: &mut Session, query: &str, rows: u32, times: usize) -> Result<f64> {
    let once = |_| {
        let start = Instant::now();
        let count = session.value(&format!("SELECT count(*) FROM {query}"))?;
        ensure!(count == rows.to_string(), "{query} gave {count} rows");
        Ok(start.elapsed().as_secs_f64())
    };
    (0..times).map(once).collect::<Result<_>>().map(median)
}

fn reading(server: &Server) -> Result<bool> {
    let db = server.create_database("reading")?;
    db.enable()?;
    db.run(&format!("CREATE TABLE small {TABLE}; CREATE TABLE large {TABLE}; CALL cdc.enable_schema('public')"))?;
    insert(&db, "'small'", 0, 10_000)?;
    insert(&db, "'large'", 0, 10_000_000)?;
    let mut session = db.session()?;
    session.run("SELECT cdc.wait_for_capture(); CHECKPOINT")?;

    let mut read = |kind: &str, table: &str, after: u32, rows: u32, times| {
        let nth = |n: u32| {
            format!(
                "(SELECT lsn FROM cdc.transactions WHERE 'public_{table}' = ANY (capture_instances) ORDER BY lsn OFFSET {n} LIMIT 1)"
            )
        };
        let bounds = session.value(&format!(
            "SELECT format('%L, %L', {}, {})",
            nth(after / 100 + 1),
            nth((after + rows) / 100)
        ))?;
        time_query(&mut session, &format!("cdc.get_{kind}_changes_public_{table}({bounds})"), rows, times)
    };
    let windows = [read("all", "small", 5_000, 1_000, 101)?, read("all", "large", 5_000_000, 1_000, 101)?];
    let nets = [read("net", "large", 2_000_000, 100_000, 9)?, read("net", "large", 2_000_000, 1_000_000, 9)?];
    drop_database(&db)?;
    Ok(compare(["a window of 1,000 changes, from a history of 10,000", "from a history of 10 million"], windows, 2.0)
        & compare(["net changes over 100,000 changes", "over a million"], nets, 12.0))
}

/// The longest that a commit takes to be captured, while there is `more` to wait for.
fn longest_delay(session: &mut Session, mut more: impl FnMut(&mut Session) -> Result<bool>) -> Result<f64> {
    let mut longest = 0f64;
    wait_within(PATIENCE, "cleanup", || {
        session.run("UPDATE probe SET n = n + 1")?;
        let start = Instant::now();
        session.run("SELECT cdc.wait_for_capture()")?;
        longest = longest.max(start.elapsed().as_secs_f64());
        Ok(!more(session)?)
    })?;
    Ok(longest)
}

fn cleanup(server: &Server) -> Result<bool> {
    let db = server.create_database("cleanup")?;
    db.enable()?;
    db.run(&format!(
        "CREATE TABLE old {TABLE}; CREATE TABLE probe {TABLE}; INSERT INTO probe VALUES (0, 0); CALL cdc.enable_schema('public')"
    ))?;
    let mut session = db.session()?;
    session.run("SET synchronous_commit = off")?;
    session.run(
        "DO $$ BEGIN FOR n IN 1 .. 1000000 LOOP INSERT INTO old VALUES (n, 0, md5(n::text)); COMMIT; END LOOP; END $$",
    )?;
    let end = session.value("SELECT cdc.wait_for_capture()")?;
    session.run("CHECKPOINT")?;

    let start = Instant::now();
    let usual = longest_delay(&mut session, |_| Ok(start.elapsed().as_secs() < 10))?;
    let start = Instant::now();
    session.run(&format!("CALL cdc.cleanup('public_old', cdc.increment_lsn('{end}'))"))?;
    let left = "SELECT to_regclass('cdc_internal.changes_1') IS NOT NULL OR bool_or(swept_lsn < expired_lsn) FROM cdc_internal.low_marks";
    let meanwhile = longest_delay(&mut session, |session| Ok(session.value(left)? == "t"))?;
    println!("  {:58} {:9.1} ms", "the longest from a commit to its capture", usual * 1e3);
    println!(
        "  {:58} {:9.1} ms  all freed after {:.0} s; at most 250 ms",
        "during cleanup of a million one-row transactions",
        meanwhile * 1e3,
        start.elapsed().as_secs_f64()
    );
    drop_database(&db)?;
    Ok(meanwhile <= 0.25)
}

/// The seconds to capture a million changes that are spread evenly over the first `written` of `enabled` tables.
fn capture(server: &Server, enabled: u32, written: u32) -> Result<f64> {
    let db = server.create_database("tables")?;
    db.enable()?;
    db.run(&format!(
        "DO $$ BEGIN FOR n IN 0 .. {enabled} - 1 LOOP
             EXECUTE format('CREATE TABLE t%s {TABLE}', n);
             EXECUTE format('CALL cdc.enable_table(''t%s'')', n);
             COMMIT;
         END LOOP; END $$"
    ))?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let seconds = (0..RUNS as u32).map(|run| {
        db.run("CALL cdc.pause_capture()")?;
        insert(&db, &format!("'t' || n % {written}"), run * 1_000_000, 1_000_000)?;
        time(&[server], || db.run("CALL cdc.resume_capture()").and_then(|()| db.run("SELECT cdc.wait_for_capture()")))
    });
    let seconds = median(seconds.collect::<Result<_>>()?);
    let captured = db.value("SELECT count(*) FROM cdc.get_all_changes_public_t0()")?;
    ensure!(captured == (RUNS as u32 * 1_000_000 / written).to_string(), "t0 has {captured} changes");
    drop_database(&db).map(|()| seconds)
}

fn many_tables(server: &Server) -> Result<bool> {
    let (one, idle, spread) = (capture(server, 1, 1)?, capture(server, 1_000, 1)?, capture(server, 1_000, 1_000)?);
    let alone = "capture of a million changes, with one table enabled";
    let is_met = compare([alone, "with 1,000 enabled"], [one, idle], 1.25);
    let name = "with 1,000 enabled, and all written in turn";
    println!("  {name:58} {:9.1} ms  {:.2} times as long", spread * 1e3, spread / one);
    Ok(is_met)
}
