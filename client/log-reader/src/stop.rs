//! The two ways in which reading ends before its time.

use pgcdc_error::Error;

/// Why reading has ended.
pub enum Stop {
    /// Capture cannot go on from its position, for this reason, which the distributor records.
    Fault(String),
    /// Any other failure, which may be tried again.
    Error(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}
