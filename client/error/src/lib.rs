//! Errors in the terms of PostgreSQL's, and the one policy for trying again.

#![forbid(unsafe_code)]

mod error;
pub mod retry;
mod text;

pub use self::error::{Error, Result, Retry, changes_missing};
pub use self::text::{literal, printable};
pub use tokio_postgres::error::SqlState;
