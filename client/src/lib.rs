//! The library behind the `pgcdc` program.

#![forbid(unsafe_code)]

pub mod agent;
pub mod connection;
pub mod copy;
pub mod cutover;
mod failure;
pub mod log_reader;
mod name;
mod session;
pub mod status;
pub mod validate;
mod widening;

pub use failure::Failure;
