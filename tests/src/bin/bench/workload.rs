//! The work that is replicated and captured.

use anyhow::Result;
use pg_cdc_tests::{Database, Program, Server};

use crate::contender::MARKS;
use crate::measure::{Timing, time};

pub struct Workload {
    pub description: &'static str,
    pub changes: u32,
    /// A table that only gets inserts, and how many.
    pub inserted: Option<(&'static str, u32)>,
    /// The tables that only get updates, each with its key and the columns that change.
    pub updated: &'static [(&'static str, &'static str, &'static str)],
    /// Makes the tables, with the same rows every time.
    create: fn(&Database) -> Result<()>,
    /// Does the work, or a multiple of it.
    pub run: fn(&Database, u32) -> Result<()>,
}

pub const SMALL: Workload = Workload {
    description: "100,000 TPC-B transactions at scale 10",
    changes: 400_000,
    inserted: Some(("pgbench_history", 100_000)),
    updated: &[
        ("pgbench_accounts", "aid", "abalance"),
        ("pgbench_tellers", "tid", "tbalance"),
        ("pgbench_branches", "bid", "bbalance"),
    ],
    create: |db| {
        pgbench(db, &["--initialize", "--scale=10"])?;
        db.run("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY")
    },
    // Making the work is not timed, so it need not wait for the disk.
    run: |db, times| {
        db.run(&format!("ALTER DATABASE {} SET synchronous_commit = off", db.name()))?;
        tpc_b(db, &[&format!("--transactions={}", 25_000 * times), "--protocol=prepared"])?;
        db.run(&format!("ALTER DATABASE {} RESET synchronous_commit", db.name()))
    },
};

pub const INSERT: Workload = Workload {
    description: "1,000,000 orders in one transaction",
    changes: 1_000_000,
    inserted: Some(("orders", 1_000_000)),
    updated: &[],
    create: |db| {
        db.run(
            "CREATE TABLE orders (id bigint PRIMARY KEY, customer int, placed timestamptz, total numeric(12, 2), status text, note text);
             CREATE INDEX ON orders (customer)",
        )
    },
    run: |db, times| insert_orders(db, 1_000_000 * times),
};

pub const UPDATE: Workload = Workload {
    description: "two columns of 500,000 orders in one transaction",
    changes: 500_000,
    inserted: None,
    updated: &[("orders", "id", "total, status")],
    create: |db| {
        (INSERT.create)(db).and_then(|()| insert_orders(db, 1_000_000)).and_then(|()| db.run("VACUUM ANALYZE orders"))
    },
    run: |db, _| db.run("UPDATE orders SET total = total + 1, status = 'held' WHERE id <= 500000"),
};

impl Workload {
    /// A new database with the tables.
    pub fn database<'s>(&self, server: &'s Server, name: &str) -> Result<Database<'s>> {
        let db = server.create_database(name)?;
        (self.create)(&db).and_then(|()| db.run(MARKS)).map(|()| db)
    }

    pub fn tables(&self) -> Vec<&'static str> {
        self.updated.iter().map(|&(table, ..)| table).chain(self.inserted.map(|(table, _)| table)).collect()
    }

    /// Does the work in an enabled database, and times pgoutput on it with nobody to read.
    pub fn run_and_decode(&self, db: &Database) -> Result<Timing> {
        db.run("SELECT pg_create_logical_replication_slot('alone', 'pgoutput')")?;
        (self.run)(db, 1)?;
        let decode = "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('alone', NULL, NULL, 'proto_version', '1', 'publication_names', 'pg_cdc')";
        let timing = time(&[db.server()], || db.run(decode))?;
        db.run("SELECT pg_drop_replication_slot('alone')").map(|()| timing)
    }

    /// Times `copy` loading, from local files, the rows that `db` has written since transaction `xid`.
    pub fn load_net_effect(&self, db: &Database, xid: &str, copy: &Database) -> Result<Timing> {
        let file = |table| copy.server().folder().join(table).display().to_string();
        for table in self.tables() {
            db.run(&format!("COPY (SELECT * FROM {table} WHERE age(xmin) < age('{xid}'::xid)) TO '{}'", file(table)))?;
        }
        let updates = self.updated.iter().map(|(table, key, columns)| {
            format!(
                "CREATE TEMP TABLE n (LIKE {table}); COPY n FROM '{}';
                 UPDATE {table} t SET ({columns}) = ROW(n.{}) FROM n WHERE t.{key} = n.{key}; DROP TABLE n;",
                file(table),
                columns.replace(", ", ", n.")
            )
        });
        let load: String =
            updates.chain(self.inserted.map(|(table, _)| format!("COPY {table} FROM '{}'", file(table)))).collect();
        time(&[db.server(), copy.server()], || copy.run(&load))
    }
}

fn insert_orders(db: &Database, rows: u32) -> Result<()> {
    db.run(&insert_orders_from(1, rows))
}

pub fn insert_orders_from(first: u32, last: u32) -> String {
    format!(
        "INSERT INTO orders
         SELECT g, (hashint4(g) & 2147483647) % 100000, timestamptz '2020-01-01' + g * interval '1.5 s', g % 100000 / 100.0,
                (ARRAY['new', 'paid', 'shipped'])[g % 3 + 1], md5(g::text)
         FROM generate_series({first}, {last}) g"
    )
}

/// Runs pgbench's own transaction with four clients, and returns its report.
pub fn tpc_b(db: &Database, arguments: &[&str]) -> Result<String> {
    pgbench(db, &[&["--no-vacuum", "--client=4", "--jobs=2"], arguments].concat())
}

fn pgbench(db: &Database, arguments: &[&str]) -> Result<String> {
    db.server().client("pgbench").args(arguments).arg(db.name()).succeed()
}
