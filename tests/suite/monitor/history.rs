//! The monitor's pages of history, against `cdc.audit()`.

use anyhow::Result;
use pg_cdc_tests::{Database, Monitor};
use serde_json::Value;

use crate::stage::{T, assert_mentions, for_seeds, publisher, server};

/// The entries of all pages, newest first.
fn entries(monitor: &Monitor, filter: &str) -> Result<Vec<Value>> {
    let (mut entries, mut before) = (Vec::new(), String::new());
    loop {
        let page = monitor.json(&format!("history?{filter}&before={before}"))?;
        entries.extend(page["entries"].as_array().unwrap().iter().cloned());
        let Some(next) = page["next"].as_str() else { return Ok(entries) };
        before = next.into();
    }
}

fn in_words(change: &Value) -> String {
    let v = &change["columns"][1];
    let parts = [&change["lsn"], &change["table"], &change["operation"], &v["old"], &v["new"]];
    parts.map(|part| part.as_str().unwrap_or("NULL")).join("|")
}

fn write_at_random(db: &Database, seed: u64) -> Result<()> {
    let (mut random, mut session) = (fastrand::Rng::with_seed(seed), db.session()?);
    for n in 0..70 {
        let statements: Vec<_> = (0..random.usize(1..3))
            .map(|_| {
                let (table, rows) = (random.usize(..6), [1, 1, 1, 2, 6, 47, 48, 200][random.usize(..8)]);
                match random.u8(..12) {
                    0 => format!("TRUNCATE t{table}"),
                    1 | 2 => format!("DELETE FROM t{table} WHERE id <= {rows}"),
                    _ => format!("INSERT INTO t{table} SELECT generate_series(1, {rows}), {n} ON CONFLICT (id) DO UPDATE SET v = {n}"),
                }
            })
            .collect();
        session.run(if random.bool() { "SET SESSION AUTHORIZATION clerk" } else { "RESET SESSION AUTHORIZATION" })?;
        session.run(&statements.join("; "))?;
    }
    db.run("SELECT cdc.wait_for_capture()")
}

#[test]
#[tag(NotRemote, "only a local publisher names every author")]
fn the_pages_have_the_first_changes_of_every_transaction_that_matches() -> Result<()> {
    for_seeds(1, 5, |seed| {
        let server = server()?;
        let tables: String = (0..6).map(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY, v int);")).collect();
        let db = publisher(
            &server,
            &format!("{tables} CREATE ROLE clerk; GRANT ALL ON ALL TABLES IN SCHEMA public TO clerk"),
        )?;
        db.run("CALL cdc.enable_schema('public')")?;
        write_at_random(&db, seed)?;
        let monitor = Monitor::start(&db, &[])?;
        let middle =
            db.value("SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY commit_time) FROM cdc.transactions")?;
        let encoded = middle.replace(' ', "T").replace('+', "%2B");
        for (filter, condition) in [
            ("", "true".to_owned()),
            ("table=t1", "table_name = 'public.t1'".into()),
            ("user=clerk", "changed_by = 'clerk'".into()),
            (&format!("since={encoded}"), format!("commit_time >= '{middle}'")),
            (
                &format!("until={encoded}&user=clerk&since=1h"),
                format!("commit_time <= '{middle}' AND changed_by = 'clerk'"),
            ),
            (
                "table=t2&key=1",
                "table_name = 'public.t2' AND coalesce(new_row, old_row, '{\"id\": 1}')->'id' = '1'".into(),
            ),
        ] {
            let expected = db.rows(&format!(
                "SELECT lsn, table_name, operation, old_row->>'v', new_row->>'v'
                 FROM (SELECT *, row_number() OVER (PARTITION BY lsn ORDER BY ordinality) AS place
                       FROM cdc.audit() WITH ORDINALITY WHERE {condition}) numbered
                 WHERE place <= 6 ORDER BY lsn DESC, place"
            ))?;
            let entries = entries(&monitor, filter)?;
            let shown: Vec<_> =
                entries.iter().flat_map(|entry| entry["changes"].as_array().unwrap()).map(in_words).collect();
            assert!(!expected.is_empty());
            assert_eq!(shown, expected, "{filter}");
        }

        let largest = db.value("SELECT lsn FROM cdc.audit() GROUP BY lsn ORDER BY count(*) DESC LIMIT 1")?;
        let third = monitor.json(&format!("transaction?lsn={largest}&page=2"))?;
        let expected = db.rows(&format!(
            "SELECT lsn, table_name, operation, old_row->>'v', new_row->>'v' FROM cdc.audit() WHERE lsn = '{largest}' OFFSET 50 LIMIT 25"
        ))?;
        assert_eq!(third["changes"].as_array().unwrap().iter().map(in_words).collect::<Vec<_>>(), expected);
        Ok(())
    })
}

#[test]
#[tag(NotRemote, "it drops the local slot")]
fn gaps_markers_and_erasures_stand_in_their_place() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    for step in [
        "INSERT INTO t VALUES (0)",
        "CALL cdc.enable_table('t')",
        "INSERT INTO t VALUES (1), (2)",
        "TRUNCATE t",
        "SELECT cdc.wait_for_capture()",
        "CALL cdc.erase_history('t', '{\"id\": 2}')",
        "CALL cdc.pause_capture()",
    ] {
        db.run(step)?;
    }
    db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
    db.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")?;
    let monitor = Monitor::start(&db, &[])?;
    let before_the_restart = entries(&monitor, "since=1day")?;
    assert_eq!([&before_the_restart[0]["kind"], &before_the_restart.last().unwrap()["kind"]], ["gap"; 2]);
    for step in [
        "CALL cdc.restart_capture()",
        "CALL cdc.resume_capture()",
        "INSERT INTO t VALUES (1)",
        "SELECT cdc.wait_for_capture()",
    ] {
        db.run(step)?;
    }
    for filter in ["", "table=t&key=1"] {
        let entries = entries(&monitor, filter)?;
        let kinds = entries.iter().filter_map(|it| it["changes"][0]["operation"].as_str().or(it["kind"].as_str()));
        let kinds: Vec<_> = kinds.filter(|&kind| kind != "transaction").collect();
        assert_eq!(kinds, ["insert", "gap", "erase", "truncate", "insert"], "{filter}");
        let (_, page) = monitor.get(&format!("/history?{filter}"))?;
        assert_mentions(&page, &["History of public_t is missing", "It took 1 change out of", "All rows were removed"]);
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "a distributor cannot undo")]
fn an_undo_says_what_it_leaves() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int, x int)")?;
    db.run("CALL cdc.enable_schema('public')")?;
    db.run("INSERT INTO a VALUES (1); ALTER TABLE b DROP x; ALTER TABLE b ADD c int; TRUNCATE b")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let (lsn, monitor) = (db.value("SELECT max(lsn) FROM cdc.audit()")?, Monitor::start(&db, &[])?);
    let (_, page) = monitor.get(&format!("/transaction?lsn={lsn}&undo=true"))?;
    let places =
        [">delete<", "Not taken back", "column x", "column c", "All rows were removed"].map(|words| page.find(words));
    assert!(places[0].is_some() && places.is_sorted(), "{page}");
    assert_eq!(monitor.post("undo", &[("lsn", &lsn)])?.0, 409);
    assert_mentions(&monitor.post("undo", &[("lsn", &lsn), ("partial", "true")])?.1, &["as far as"]);
    assert_eq!(db.value("SELECT count(*) FROM a")?, "0");
    Ok(())
}
