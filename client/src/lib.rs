//! The library behind the `pgcdc` program.

#![forbid(unsafe_code)]

pub mod agent;
pub mod connection;
mod failure;
mod name;
mod pinned;

pub use failure::Failure;
