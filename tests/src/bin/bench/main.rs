//! `make bench`: each part prints its figures beside its targets. docs/performance.md has the method.

#![forbid(unsafe_code)]

mod audit;
mod capture;
mod contender;
mod copy;
mod ddl;
mod distant;
mod growth;
mod history;
mod latency;
mod loaders;
mod measure;
mod memory;
mod monitor;
mod moving;
mod remote;
mod replication;
mod sinks;
mod slow_link;
mod snapshot;
mod trickle;
mod two_way;
mod validate;
mod workload;

use std::time::Duration;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Database, Server, ServerBuilder};

const RUNS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(600);

/// False for a regression.
type Part = fn() -> Result<bool>;

/// The first so many run by default.
const MAIN_PARTS: usize = 6;

const PARTS: [(&str, Part); 27] = [
    ("small", || replication::run(&replication::SMALL)),
    ("insert", || replication::run(&replication::INSERT)),
    ("update", || replication::run(&replication::UPDATE)),
    ("latency", latency::small),
    ("large", latency::large),
    ("trickle", trickle::run),
    ("fan-out", || replication::run(&replication::FAN_OUT)),
    ("two-way", two_way::run),
    ("remote", remote::run),
    ("capture", capture::rate),
    ("overhead", capture::overhead),
    ("ddl", ddl::run),
    ("distant", distant::run),
    ("tenfold", growth::tenfold),
    ("extremes", growth::extremes),
    ("validate", validate::run),
    ("history", history::run),
    ("audit", audit::run),
    ("monitor", monitor::run),
    ("snapshot", snapshot::run),
    ("move", moving::run),
    ("delta", sinks::delta),
    ("kafka", sinks::kafka),
    ("files", copy::files),
    ("loaders", loaders::parquet),
    ("mariadb", loaders::mariadb),
    ("threshold", copy::threshold),
];

fn main() -> Result<()> {
    let (asked, names): (Vec<_>, _) = (std::env::args().skip(1).collect(), PARTS.map(|(name, _)| name));
    let only = match &asked.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => names[..MAIN_PARTS].to_vec(),
        ["all"] => names.to_vec(),
        some => some.to_vec(),
    };
    ensure!(only.iter().all(|name| names.contains(name)), "choose all, or from: {}", names.join(" "));
    println!("PostgreSQL {}", Server::builder().start()?.database("postgres").value("SHOW server_version")?);
    let mut failed = Vec::new();
    for (name, part) in PARTS.iter().filter(|(name, _)| only.contains(name)) {
        print!("\n{name}: ");
        if !part()? {
            failed.push(*name);
        }
    }
    ensure!(failed.is_empty(), "there is a regression in: {}", failed.join(" "));
    Ok(())
}

fn tuned() -> ServerBuilder {
    let builder = Server::builder().set("fsync", "on").set("shared_buffers", "1GB").set("max_wal_size", "20GB");
    // By default the built-in launcher waits up to five seconds to start a worker, which is not its speed.
    let builder = builder.set("wal_retrieve_retry_interval", "10ms").set("max_worker_processes", "32");
    builder.set("checkpoint_timeout", "1h").set("autovacuum", "off")
}

/// A publisher's server and a subscriber's.
fn servers() -> Result<[Server; 2]> {
    Ok([tuned().start()?, tuned().without_pg_cdc().start()?])
}

fn drop_database(database: &Database) -> Result<()> {
    database.server().database("postgres").run(&format!("DROP DATABASE {} WITH (FORCE)", database.name()))
}
