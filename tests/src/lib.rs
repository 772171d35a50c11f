//! Throw-away PostgreSQL servers with pg_cdc installed, for the tests, the demo and the benchmarks.
//!
//! Everything here runs what `make build` left in the target folder, and touches nothing outside
//! a temporary folder per server.

#![forbid(unsafe_code)]

mod agent;
mod cluster;
mod database;
mod idle;
mod installation;
mod kafka;
mod mariadb;
mod monitor;
mod program;
mod proxy;
mod relay;
mod remote;
mod server;
mod wait;

pub use agent::{Agent, pgcdc};
pub use cluster::copy_folder;
pub use database::{Database, Session, apply_mode};
pub use installation::{has_icu, has_library, installed, major_version, product_folder, python, python_of, tool};
pub use kafka::{Broker, free_port};
pub use mariadb::MariaDb;
pub use monitor::{Monitor, http_client};
pub use program::{Background, Program};
pub use proxy::{Proxy, pass_on};
pub use remote::Role;
pub use server::{Server, ServerBuilder};
pub use wait::{DEADLINE, wait_for, wait_within};
