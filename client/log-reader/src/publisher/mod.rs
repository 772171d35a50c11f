//! The remote publisher: our `calls` to it, and the `installation` of the functions that answer them.

mod calls;
mod installation;

pub use self::calls::{Look, Opened, Publisher};
