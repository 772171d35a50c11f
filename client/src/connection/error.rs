//! Why there is no connection, and the way out.

/// A connection string that is not valid, or a server that could not be used. It never holds a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ConnectionError {
    message: String,
    hint: Option<String>,
    sqlstate: Option<String>,
    invalid_setting: bool,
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

    /// The settings are at fault.
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self { invalid_setting: true, ..Self::failed(message) }
    }

    /// The network or the server is at fault.
    pub(super) fn failed(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, sqlstate: None, invalid_setting: false }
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
