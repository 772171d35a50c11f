//! The state of replication: `status` for a terminal, and `metrics` for Prometheus.

#![forbid(unsafe_code)]

pub mod metrics;
mod status;

pub use self::status::Status;
