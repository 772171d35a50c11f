//! What to try after a try to connect has failed.

use crate::error::ConnectionError;

/// What is worth trying after a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// The same address with TLS if this try was without, and the reverse, where the `sslmode` permits.
    OtherEncryption,
    Address,
    Host,
    Stop,
}

impl Next {
    pub fn after(self, error: ConnectionError) -> Failure {
        Failure { error, next: self }
    }

    /// After an error that the server sent during start-up.
    pub fn for_sqlstate(sqlstate: &str) -> Self {
        match sqlstate {
            // The server is starting, stopping or in recovery.
            "57P03" => Self::Host,
            // Another line of pg_hba.conf may apply.
            _ if sqlstate.starts_with("28") => Self::OtherEncryption,
            _ => Self::Stop,
        }
    }
}

/// A try that failed.
pub(super) struct Failure {
    pub error: ConnectionError,
    pub next: Next,
}
