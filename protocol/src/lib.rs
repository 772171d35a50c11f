//! The formats that carry a change from the WAL to a subscriber, in the order that it meets them:
//!
//! 1. [`pgoutput`]: the messages of PostgreSQL's output plugin, which a remote [`walsender`] wraps in its own;
//! 2. [`batch`]: a run of those messages, as a log reader hands it to ingest;
//! 3. [`segment`]: a row of a publication's queue, as ingest writes it and an agent reads it.
//!
//! Beside them are the JSON [`documents`] that the SQL and the Rust exchange.
//!
//! Values stay the text that PostgreSQL printed under [`settings`], but for a huge `bytea`; nothing here looks inside one.
//! There is no I/O, and no input makes a decoder panic.

#![forbid(unsafe_code)]

pub mod batch;
pub mod documents;
mod footprint;
pub mod name;
pub mod pgoutput;
mod position;
mod row;
pub mod segment;
pub mod settings;
mod table;
pub mod type_name;
pub mod walsender;
mod wire;

pub use footprint::Footprint;
pub use position::{Lsn, Transaction, Xid};
pub use row::{Row, Value};
pub use table::{ArticleId, Column, ColumnNumber, RelationId, Table};
pub use wire::FormatError;
