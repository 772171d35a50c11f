//! Which engine runs, and what is said and recorded of it.

use anyhow::Result;
use pg_cdc_tests::Program;
use serde_json::json;

use super::Desk;
use crate::stage::{assert_mentions, server};

const TABLES: &str =
    "CREATE TABLE small (id int PRIMARY KEY, v text, n numeric); INSERT INTO small VALUES (1, 'a', 1.5), (2, 'b', 2);
                      CREATE TABLE large AS SELECT g AS id, repeat('x', 1000) AS v FROM generate_series(1, 9000) g;
                      CREATE VIEW seen AS TABLE small";

#[test]
fn the_engine_follows_eligibility_size_and_the_flag() -> Result<()> {
    let desk = Desk::new(TABLES)?;
    for (source, engine, reason) in [
        ("--table small", "standard", "under the threshold"),
        ("--table large", "fast", "every step is fast"),
        ("--table small --fast require", "fast", "required"),
        ("--table large --fast off", "standard", "off"),
        ("--query `TABLE large; `", "standard", "a query cannot be read in parts"),
        ("--table seen", "standard", "it is a view"),
    ] {
        let report = desk.copy(&format!("--from DB {source} --to t.parquet --mode replace"))?;
        assert_eq!(report["engine"], engine, "{source}");
        assert_eq!(report["rows"], if source.contains("large") { 9000 } else { 2 });
        assert!(report["bytes"].as_u64() > Some(0) && report["seconds"].is_f64() && report["parts"].as_u64() > Some(0));
        assert_mentions(&report["reason"].to_string(), &[reason]);
    }
    desk.refuse(
        "--from DB --table seen --to DB --into u --fast require",
        &["required", "read public.seen", "it is a view"],
    )?;
    assert_eq!(desk.db().value("SELECT to_regclass('u')")?, "NULL");
    Ok(())
}

#[test]
fn steps_stay_fast_and_explain_writes_nothing() -> Result<()> {
    let desk = Desk::new(TABLES)?;
    desk.copy("--from DB --table small --to small.parquet")?;
    desk.copy("--from DB --table small --to small.csv")?;
    let steps =
        "--columns n,id --rename n=amount --cast `amount=numeric(5, 2),id=bigint` --where `v <> 'b'` --fast require";
    for (number, source) in ["DB --table small", "small.parquet", "small.csv"].iter().enumerate() {
        let line = format!("--from {source} --to DB --into u{number} {steps}");
        let plan = desk.copy(&format!("{line} --explain"))?;
        let marks: Vec<_> = plan["steps"].as_array().into_iter().flatten().map(|step| &step["is_fast"]).collect();
        assert_eq!((&plan["engine"], marks), (&json!("fast"), vec![&json!(true); 6]));
        assert_eq!(desk.copy(&line)?["engine"], "fast");
        assert_eq!(desk.columns(&format!("u{number}"))?, "amount numeric(5,2), id bigint");
        assert_eq!(desk.db().rows(&format!("TABLE u{number}"))?, ["1.50|1"]);
    }
    let text = desk.command("--from DB --table seen --to lake --to-format delta --rename v=w --explain")?.succeed()?;
    assert_mentions(&text, &["not fast  read public.seen", "it is a view", "fast      --rename", "Engine: standard"]);
    assert!(!desk.path("lake").exists());
    Ok(())
}

#[test]
fn parts_cover_partitions_and_heirs_under_one_snapshot() -> Result<()> {
    let desk = Desk::new(
        "CREATE TABLE p (id int, v text) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (100);
         CREATE TABLE p2 (v text, id int); ALTER TABLE p ATTACH PARTITION p2 DEFAULT;
         INSERT INTO p SELECT g, md5(g::text) FROM generate_series(1, 5000) g;
         CREATE TABLE elder (LIKE p); CREATE TABLE heir (more int) INHERITS (elder); INSERT INTO heir TABLE p;
         CREATE TABLE accounts AS SELECT g AS id, 0 AS balance FROM generate_series(1, 20000) g; CREATE INDEX ON accounts (id)",
    )?;
    for table in ["p", "elder"] {
        assert_eq!(
            desk.copy(&format!("--from DB --table {table} --to DB --into {table}_copy --fast require -j 4"))?["parts"],
            4
        );
        assert_eq!(desk.db().digest(&format!("{table}_copy"))?, desk.db().digest(table)?);
    }

    let mut writer = desk.db().session()?;
    std::thread::scope(|scope| {
        let copies = scope.spawn(|| {
            (0..5).try_for_each(|_| {
                desk.copy("--from DB --table accounts --to DB --into copies --mode append --fast require -j 4")
                    .map(drop)
            })
        });
        for turn in (1..10_000).cycle().take_while(|_| !copies.is_finished()) {
            writer.run(&format!(
                "UPDATE accounts SET balance = balance + sign(id - 10000) WHERE id IN ({turn}, {})",
                20_000 - turn
            ))?;
        }
        copies.join().expect("the copies panicked")
    })?;
    assert_eq!(desk.db().value("SELECT count(*), sum(balance) FROM copies")?, "100000|0");
    Ok(())
}

#[test]
fn copy_history_shows_each_role_its_own_copies() -> Result<()> {
    let (desk, server) = (Desk::new(TABLES)?, server()?);
    let history = server.database("postgres");
    let line = format!("--from DB --table large --to t.csv -j 3 -d `{} password=hunter2 user=ann`", history.conninfo());
    history.run("CREATE ROLE ann LOGIN; CREATE ROLE bob")?;
    desk.refuse(&line, &["extension is not in"])?;
    history.run("CREATE EXTENSION pg_cdc")?;
    let report = desk.copy(&line)?;
    desk.refuse(&format!("{line} --mode replace --cast v=int"), &["row 1"])?;
    assert_eq!(
        history.rows(
            "SELECT engine, parts > 0, rows, destination, mode, error_sqlstate, role_name FROM cdc.copy_history"
        )?,
        ["fast|t|9000|t.csv|create|NULL|ann", "fast|t|0|t.csv|replace|22000|ann"]
    );
    let first = "SELECT parts, bytes, duration > '0', source ~ '^large in database' FROM cdc.copy_history LIMIT 1";
    assert_eq!(history.value(first)?, format!("3|{}|t|t", report["bytes"]));
    assert_eq!(history.value("SET ROLE ann; SELECT count(*) FROM cdc.copy_history")?, "2");
    assert_eq!(history.value("SET ROLE bob; SELECT count(*) FROM cdc.copy_history")?, "0");

    // Its readers would be sent the record, and stop at it.
    history.run("CREATE PUBLICATION everything FOR ALL TABLES")?;
    desk.copy(&format!("{line} --mode replace"))?;
    assert_eq!(history.value("SELECT count(*) FROM cdc.copy_history")?, "2");
    Ok(())
}

#[test]
fn arguments_that_do_not_go_together_are_wrong_usage() -> Result<()> {
    let desk = Desk::new("")?;
    for (line, words) in [
        ("--from DB --to t.csv", "--table or --query"),
        ("--from a.csv --table t --to t.csv", "not a database"),
        ("--from DB --query `SELECT 1` --to DB", "--into"),
        ("--from a.csv --to t.csv --rejects a.csv", "a file of its own"),
        ("--from a.csv --to t.csv --rename a", "equals sign"),
        ("--from ftp://host/a.csv --to t.csv", "ftp://"),
    ] {
        let output = desk.command(line)?.output()?;
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert_mentions(&String::from_utf8(output.stderr)?, &[words]);
    }
    desk.refuse("--from missing.csv --to t.csv", &["missing.csv does not exist"])?;
    desk.refuse("--from DB --table missing --to t.csv", &["no table public.missing"])?;
    desk.refuse("--from DB --table pg_am --to t.xlsx", &["--to-format"])
}
