//! The JSON documents that the SQL and the Rust exchange. A field has the name of its key in the SQL.

#![expect(missing_docs, reason = "a field is explained only where its name does not do that")]

mod copy;
mod definition;
mod delivery;
mod history;
mod log_reader;
mod operations;
mod route;
mod status;
mod two_way;

pub use self::copy::*;
pub use self::definition::*;
pub use self::delivery::*;
pub use self::history::*;
pub use self::log_reader::*;
pub use self::operations::*;
pub use self::route::*;
pub use self::status::*;
pub use self::two_way::*;
