//! End-to-end tests. Each starts its own servers, and PostgreSQL is the oracle.

mod capture;
mod connections;
mod crashes;
mod demo;
mod enabling;
mod gaps;
mod guard;
mod log_reader;
mod pgbench;
mod random_histories;
mod replication;
mod rights;
mod rows;
mod snapshot;
mod stage;
mod subscriptions;
mod values;
