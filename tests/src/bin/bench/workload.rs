//! The work that is replicated and captured.

use anyhow::{Result, ensure};
use pg_cdc_tests::Database;

pub struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    pub changes: u32,
    pub tables: &'static [&'static str],
    /// A table that only gets inserts, and how many.
    pub inserted: (&'static str, u32),
    /// Makes the tables, with the same rows every time.
    pub create: fn(&Database) -> Result<()>,
    pub run: fn(&Database) -> Result<()>,
}

pub const ALL: [Workload; 2] = [
    Workload {
        name: "small",
        description: "100,000 TPC-B transactions at scale 10",
        changes: 400_000,
        tables: &["pgbench_accounts", "pgbench_tellers", "pgbench_branches", "pgbench_history"],
        inserted: ("pgbench_history", 100_000),
        create: |db| {
            pgbench(db, &["--initialize", "--scale=10"])?;
            db.run("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY")
        },
        run: |db| {
            pgbench(db, &["--no-vacuum", "--protocol=prepared", "--client=4", "--jobs=2", "--transactions=25000"])
        },
    },
    Workload {
        name: "insert",
        description: "1,000,000 orders in one transaction",
        changes: 1_000_000,
        tables: &["orders"],
        inserted: ("orders", 1_000_000),
        create: |db| {
            db.run(
                "CREATE TABLE orders (id bigint PRIMARY KEY, customer int, placed timestamptz, total numeric(12, 2), status text, note text);
                 CREATE INDEX ON orders (customer)",
            )
        },
        run: |db| {
            db.run(
                "INSERT INTO orders
                 SELECT g, (hashint4(g) & 2147483647) % 100000, timestamptz '2020-01-01' + g * interval '1.5 s', g % 100000 / 100.0,
                        (ARRAY['new', 'paid', 'shipped'])[g % 3 + 1], md5(g::text)
                 FROM generate_series(1, 1000000) g",
            )
        },
    },
];

/// Making the work is not timed, so it need not wait for the disk.
fn pgbench(db: &Database, arguments: &[&str]) -> Result<()> {
    let mut pgbench = db.server().client("pgbench");
    let output = pgbench.env("PGOPTIONS", "-c synchronous_commit=off").args(arguments).arg(db.name()).output()?;
    ensure!(output.status.success(), "pgbench failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
