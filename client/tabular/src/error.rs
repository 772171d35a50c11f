//! The errors of files and formats.

use std::fmt::Display;

use pgcdc_error::{Error, Result, SqlState, printable};

/// What was asked for cannot be done.
pub fn refusal(message: impl Display, hint: impl Into<String>) -> Error {
    Error::new(&SqlState::INVALID_PARAMETER_VALUE, printable(&message.to_string())).hint(hint)
}

/// A source holds what it should not.
pub fn bad_input(message: impl Display, hint: impl Into<String>) -> Error {
    Error::new(&SqlState::DATA_EXCEPTION, printable(&message.to_string())).hint(hint)
}

pub fn exists(name: impl Display) -> Error {
    Error::new(&SqlState::DUPLICATE_OBJECT, printable(&format!("{name} already exists")))
        .hint("Use --mode append to add to it, or --mode replace to replace its rows.")
}

/// For the errors of files, object stores and the libraries of formats.
pub trait Could<T> {
    /// Says "could not `verb` `name`".
    fn could(self, verb: &str, name: impl Display) -> Result<T>;
}

impl<T, E: Display> Could<T> for std::result::Result<T, E> {
    fn could(self, verb: &str, name: impl Display) -> Result<T> {
        self.map_err(|error| {
            // An object store's error quotes its request, and a library's may bring a backtrace.
            let error = error.to_string();
            let secret = |word: &str| word.find("sig=").map_or(word.into(), |at| format!("{}sig=...", &word[..at]));
            let cause: Vec<String> = error.lines().next().unwrap_or_default().split(' ').map(secret).collect();
            Error::new(&SqlState::IO_ERROR, printable(&format!("could not {verb} {name}: {}", cause.join(" "))))
        })
    }
}
