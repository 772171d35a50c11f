//! End-to-end tests. Each starts its own servers, and PostgreSQL is the oracle.

#![allow(clippy::unwrap_used, reason = "clippy does not know that our `#[test]` marks a test")]

#[macro_use]
extern crate pg_cdc_test_macros;

mod any_ddl;
mod articles;
mod as_of;
mod audit;
mod authors;
mod capture;
mod captured_schemas;
mod casts;
mod changes;
mod connections;
mod consumers;
mod copy;
mod crashes;
mod delta;
mod demo;
mod dropped;
mod dump;
mod enabling;
mod encodings;
mod erasure;
mod failover;
mod fast_snapshot;
mod faults;
mod gaps;
mod generated;
mod guard;
mod huge_values;
mod kafka;
mod large_transactions;
mod log_reader;
mod manual;
mod migrations;
mod monitor;
mod monitoring;
mod newer_servers;
mod options;
mod overreach;
mod own_tables;
mod partitions;
mod pgbench;
mod pooler;
mod queue;
mod random_histories;
mod random_replicas;
mod random_schemas;
mod random_sets;
mod reach;
mod recipes;
mod releases;
mod remote;
mod repack;
mod replica;
mod replication;
mod restart;
mod retention;
mod rights;
mod rows;
mod runbook;
mod runner;
mod schema_changes;
mod sets;
mod shapes;
mod shared_values;
mod snapshot;
mod sqlserver;
mod stage;
mod steering;
mod stores;
mod subscriptions;
mod tags;
mod undo;
mod validation;
mod values;
mod versions;
mod whole;

fn main() -> anyhow::Result<std::process::ExitCode> {
    runner::run()
}
