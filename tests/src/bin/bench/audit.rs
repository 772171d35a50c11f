//! What it costs to know who changed a row, to ask about it, and to take it back.

use std::time::Instant;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Database, Server};

use crate::history::time_query;
use crate::measure::{aim, at_most, median, show, time};
use crate::workload::{INSERT, UPDATE};
use crate::{drop_database, tuned};

pub fn run() -> Result<bool> {
    println!("authors, questions, undo and large values");
    let server = &tuned().start()?;
    Ok(authors(server)? & questions(server)? & undo(server)? & large_values(server)?)
}

fn enabled<'s>(server: &'s Server, name: &str, schema: &str) -> Result<Database<'s>> {
    let db = server.create_database(name)?;
    db.enable()?;
    db.run(&format!("{schema}; CALL cdc.enable_table('t')")).map(|()| db)
}

/// The two tables differ only in that. Capture is paused, so that it takes no core away.
fn authors(server: &Server) -> Result<bool> {
    const COMMITS: u32 = 50_000;
    let db = enabled(server, "authors", "CREATE TABLE t (id int); CREATE TABLE plain (id int)")?;
    db.run("CALL cdc.pause_capture()")?;
    let mut session = db.session()?;
    session.run("SET synchronous_commit = off")?;
    let mut microseconds = |table: &str| {
        let start = Instant::now();
        session.run(&format!(
            "DO $$ BEGIN FOR n IN 1 .. {COMMITS} LOOP INSERT INTO {table} VALUES (n); COMMIT; END LOOP; END $$"
        ))?;
        Ok::<_, anyhow::Error>(start.elapsed().as_secs_f64() * 1e6 / f64::from(COMMITS))
    };
    let more = (0..15).map(|_| Ok(microseconds("t")? - microseconds("plain")?)).collect::<Result<Vec<_>>>()?;
    drop_database(&db)?;
    Ok(at_most(5.0, "microseconds that a commit takes to log its author", median(more)))
}

fn questions(server: &Server) -> Result<bool> {
    let db = enabled(server, "questions", "CREATE TABLE t (id bigint PRIMARY KEY, n int, note text)")?;
    db.run("INSERT INTO t SELECT g, 0, md5(g::text) FROM generate_series(1, 1000000) g")?;
    let (then, mut session) = (db.value("SELECT cdc.wait_for_capture()")?, db.session()?);
    session.run("SET synchronous_commit = off")?;
    session.run(
        "DO $$ BEGIN FOR i IN 0 .. 89999 LOOP
             UPDATE t SET n = n + 1 WHERE id BETWEEN i % 10000 * 100 + 1 AND i % 10000 * 100 + 100; COMMIT;
         END LOOP; END $$",
    )?;
    session.run("SELECT cdc.wait_for_capture(); CHECKPOINT")?;
    let middle = db.value("SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY lsn) FROM cdc.transactions")?;
    let (key, mut holds) = (r#"key => '{"id": 500000}'"#, true);
    for (name, query, rows) in [
        ("ms for the first of 10 million changes", "(SELECT FROM cdc.audit() LIMIT 1) first".into(), 1),
        (
            "ms for the first of the later half",
            format!("(SELECT FROM cdc.audit(from_lsn => '{middle}') LIMIT 1) first"),
            1,
        ),
        ("ms for one row's changes", format!("cdc.audit(source => 't', {key})"), 10),
        ("ms for that row as it stood at first", format!("cdc.get_rows_as_of_public_t('{then}', {key})"), 1),
    ] {
        show(&format!("{name}, in a new session"), 1e3 * time_query(&mut db.session()?, &query, rows, 1)?);
        holds &= at_most(100.0, name, 1e3 * time_query(&mut session, &query, rows, 9)?);
    }
    drop_database(&db).map(|()| holds)
}

fn undo(server: &Server) -> Result<bool> {
    let db = INSERT.database(server, "undo")?;
    db.enable()?;
    db.run("CALL cdc.enable_table('orders')")?;
    let timed = |work: &dyn Fn() -> Result<()>| {
        let seconds = time(&[server], work)?.seconds;
        db.run("SELECT cdc.wait_for_capture()")?;
        Ok::<_, anyhow::Error>((seconds, db.value("SELECT max(lsn) FROM cdc.transactions")?))
    };
    let (inserting, _) = timed(&|| (INSERT.run)(&db, 1))?;
    let (before, mut holds) = (db.digest("orders")?, true);
    let (updating, lsn) = timed(&|| (UPDATE.run)(&db, 1))?;
    let (reverting, _) = timed(&|| db.run(&format!("CALL cdc.undo_transaction('{lsn}')")))?;
    let (deleting, lsn) = timed(&|| db.run("DELETE FROM orders"))?;
    let (restoring, _) = timed(&|| db.run(&format!("CALL cdc.undo_transaction('{lsn}')")))?;
    ensure!(db.digest("orders")? == before, "the orders are not as they were");
    show("seconds to delete a million rows", deleting);
    for (what, doing, undoing) in
        [("updating half of them", updating, reverting), ("inserting them", inserting, restoring)]
    {
        show(&format!("seconds for {what}"), doing);
        holds &= at_most(aim(1.5, 3.0), "times as long for undo to do that", undoing / doing);
    }
    drop_database(&db).map(|()| holds)
}

fn large_values(server: &Server) -> Result<bool> {
    const UPDATES: u32 = 1000;
    let db = enabled(server, "large", "CREATE TABLE t (id int PRIMARY KEY, n int, body text)")?;
    db.run("INSERT INTO t SELECT 1, 0, string_agg(md5(g::text), '') FROM generate_series(1, 3200) g")?;
    let sizes = || -> Result<Vec<f64>> {
        db.run("SELECT cdc.wait_for_capture()")?;
        let sizes =
            db.value("SELECT pg_total_relation_size('cdc_internal.changes_1'), pg_current_wal_lsn() - '0/0'")?;
        Ok(sizes.split('|').map(str::parse).collect::<Result<_, _>>()?)
    };
    let before = sizes()?;
    (0..UPDATES).try_for_each(|_| db.run("UPDATE t SET n = n + 1"))?;
    let each: Vec<_> =
        sizes()?.iter().zip(before).map(|(after, before)| (after - before) / f64::from(UPDATES) / 1e3).collect();
    show("kB of WAL for an update beside a value of 100 kB", each[1]);
    Ok(at_most(2.0, "kB of history for it", each[0]))
}
