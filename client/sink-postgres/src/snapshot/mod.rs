//! Giving tables the rows of a snapshot: they are claimed, filled by `loading` and perhaps `staging`, and then indexed.

mod ahead;
mod loading;
mod staging;

pub use self::loading::{load, translated, wanted};
