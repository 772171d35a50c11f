//! Why a login can fail, in the same words for either client of the protocol.

use crate::error::ConnectionError;
use crate::next::{Failure, Next};
use crate::password_file::Password;
use crate::target::ServerKind;

impl ServerKind {
    /// A query, the answer that a server of this kind gives, and the error for any other.
    pub(super) fn test(self) -> Option<(&'static str, &'static str, ConnectionError)> {
        const READ_ONLY: &str = "SHOW transaction_read_only";
        const IN_RECOVERY: &str = "SELECT pg_catalog.pg_is_in_recovery()";
        let (query, expected, otherwise) = match self {
            Self::Any => return None,
            Self::ReadWrite => (READ_ONLY, "off", "the session is read-only"),
            Self::ReadOnly => (READ_ONLY, "on", "the session is not read-only"),
            Self::Primary => (IN_RECOVERY, "f", "the server is a standby"),
            Self::Standby => (IN_RECOVERY, "t", "the server is not a standby"),
        };
        let hint = "List a host of the kind that target_session_attrs asks for.";
        Some((query, expected, ConnectionError::failed(otherwise).with_hint(hint)))
    }
}

/// For an error of the server's.
pub(super) fn refused(sqlstate: &str, cause: String, hint: Option<&str>, password: &Password) -> Failure {
    let hint = hint.map_or_else(|| advice(sqlstate, password), String::from);
    Next::for_sqlstate(sqlstate).after(ConnectionError::failed(cause).with_sqlstate(sqlstate).with_hint(hint))
}

pub(super) fn no_password(password: &Password) -> Failure {
    let why = if let Password::Missing(Some(why)) = password { why.to_string() } else { "none was supplied".into() };
    stop(
        format!("the server asks for a password, and {why}"),
        "Put it in the password file (~/.pgpass, mode 600), or set PGPASSWORD.",
    )
}

pub(super) fn not_bound() -> Failure {
    stop(
        "the server did not use channel binding, which channel_binding requires",
        "Channel binding needs TLS, and scram-sha-256 in pg_hba.conf.",
    )
}

pub(super) fn unknown_method() -> Failure {
    stop(
        "the server asks for a method of authentication that is not supported",
        "Use scram-sha-256, cert or peer for this role in pg_hba.conf.",
    )
}

pub(super) fn garbled(cause: impl Into<String>) -> Failure {
    stop(cause, "Check that the port is PostgreSQL's, and see the server's log.")
}

fn stop(message: impl Into<String>, hint: &str) -> Failure {
    Next::Stop.after(ConnectionError::failed(message).with_hint(hint))
}

fn advice(sqlstate: &str, password: &Password) -> String {
    match (sqlstate, password) {
        ("28P01", Password::Filed(_, file)) => {
            return format!("Check the role's name, and its password in \"{}\".", file.display());
        }
        ("28P01", _) => "Check the role's name and its password.",
        ("28000", _) => {
            "Check that the role exists and may log in, and that a line of the server's pg_hba.conf admits it \
             to this database, from this address, with this encryption and certificate."
        }
        ("3D000", _) => "Name a database that exists: psql -l lists them. The default is the role's name.",
        ("42501", _) => "Grant the role CONNECT on the database, and the right to set what is in options.",
        ("53300", _) => "Close other connections, or raise max_connections or the connection limit.",
        ("57P03", _) => "Try again once the server takes connections.",
        _ => "See the server's log.",
    }
    .into()
}
