//! Tables outside PostgreSQL: typed values and their Arrow form, Parquet, Delta Lake, and the stores that hold files.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "an item is explained only where its name does not do that")]

pub mod column;
pub mod delta;
pub mod error;
pub mod parquet;
pub mod pipeline;
pub mod store;
pub mod value;
