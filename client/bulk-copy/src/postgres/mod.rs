//! PostgreSQL at either end of a copy.
//!
//! Where both ends are PostgreSQL and the types agree, rows are passed on unparsed. Otherwise a `query` is parsed, and
//! a `table` is given a `stream` of rows that we `encode`.

mod catalog;
mod encode;
mod query;
mod stream;
mod table;

pub use self::query::{Query, Relation};
pub use self::table::Table;
