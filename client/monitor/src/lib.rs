//! The state of replication: `status` for a terminal, `metrics` for Prometheus, and `web` for a browser.

#![forbid(unsafe_code)]

mod http;
pub mod metrics;
mod pool;
mod shapes;
mod status;
pub mod web;

pub use self::status::Status;
