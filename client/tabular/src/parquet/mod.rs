//! The parts of a Parquet file that the parquet crate leaves to us.

pub mod footer;
pub mod splice;
