//! The library behind the `pgcdc` program.

#![forbid(unsafe_code)]

pub mod connection;
