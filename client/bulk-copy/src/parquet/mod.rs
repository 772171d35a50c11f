//! Parquet files, which are also what a Delta table is made of.

mod encode;
mod read;
mod row_group;
mod write;

pub use self::encode::{Encoder, Piece};
pub use self::read::{ParquetFiles, refuse_unread};
pub use self::row_group::RowGroup;
pub use self::write::{ParquetFile, declare};
