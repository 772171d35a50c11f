//! The two ways in which reading ends before its time.

use pgcdc_error::Error;

/// Why reading has ended.
pub enum Stop {
    /// The WAL after our position cannot be had, for this reason.
    Fault(String),
    Error(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}
