//! PostgreSQL at either end of a copy.
//!
//! A table is read in `parts`, by sessions that share one snapshot. Where both ends are PostgreSQL and the types
//! agree, the `relay` passes rows on unparsed. The snapshot of a subscription is made of those two. Otherwise a `query`
//! is parsed, and a `table` is given rows that we `encode`.

mod catalog;
mod encode;
pub mod parts;
mod query;
pub mod relay;
mod stream;
mod table;

pub use self::query::{Query, Relation};
pub use self::table::Table;
