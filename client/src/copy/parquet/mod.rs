//! Parquet files, which are also what a Delta table is made of.

mod encode;
mod footer;
mod read;
mod splice;
mod write;

pub use self::encode::{Encoder, Piece};
pub use self::footer::check_for_kernel;
pub use self::read::{ParquetFiles, RowGroup, column_of, refuse_unread};
pub use self::write::{ParquetFile, declare};

/// The key under which a file, or a Delta table's column, keeps the types that PostgreSQL had. The number is the format's.
pub const TYPES_KEY: &str = "pgcdc.types.v1";
