//! Why there is no connection, and the way out.

use pgcdc_error::{Error, SqlState};

/// A connection string that is not valid, or a server that could not be used. It never holds a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ConnectionError {
    message: String,
    hint: Option<String>,
    sqlstate: Option<String>,
    invalid_setting: bool,
    /// The file of the server's source that raised it.
    pub(super) file: Option<String>,
}

impl ConnectionError {
    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// The code of the server's error, if a server sent one.
    pub fn sqlstate(&self) -> Option<&str> {
        self.sqlstate.as_deref()
    }

    /// Whether the text, a variable or a local file is at fault, rather than the network or the server.
    ///
    /// A password that the server misses or rejects does not count: the same settings may work on the next try.
    pub fn is_invalid_setting(&self) -> bool {
        self.invalid_setting
    }

    /// Whether the server needed one piece of memory past its limit of 1 GB. Its allocator gives that no code of its
    /// own.
    pub fn is_too_large(&self) -> bool {
        self.sqlstate()
            .is_some_and(|code| code.starts_with("54") || code == "XX000" && self.file.as_deref() == Some("mcxt.c"))
    }

    /// The settings are at fault.
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self { invalid_setting: true, ..Self::failed(message) }
    }

    /// The network or the server is at fault.
    pub(super) fn failed(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, sqlstate: None, invalid_setting: false, file: None }
    }

    pub(super) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub(super) fn with_sqlstate(self, sqlstate: &str) -> Self {
        Self { sqlstate: Some(sqlstate.into()), ..self }
    }

    pub(super) fn with_message(self, message: String) -> Self {
        Self { message, ..self }
    }
}

impl From<ConnectionError> for Error {
    fn from(error: ConnectionError) -> Self {
        let code = match error.sqlstate() {
            Some(code) => SqlState::from_code(code),
            None if error.is_invalid_setting() => SqlState::INVALID_PARAMETER_VALUE,
            None => SqlState::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION,
        };
        error.hint().into_iter().fold(Self::new(&code, error.to_string()), Self::hint)
    }
}
