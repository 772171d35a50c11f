//! What went wrong, in the terms of a PostgreSQL error, and whether trying again can help.

use std::error::Error;
use std::fmt;

use pg_cdc_protocol::{FormatError, Lsn};
use serde::Serialize;
use tokio_postgres::error::SqlState;

use crate::connection::ConnectionError;

/// An error of ours or a server's. It serializes to what `cdc.subscription_status` shows.
#[derive(Debug, Serialize)]
pub struct Failure(Box<Report>);

#[derive(Debug, Default, Serialize)]
struct Report {
    sqlstate: String,
    message: String,
    hint: Option<String>,
    #[serde(skip)]
    is_servers_hint: bool,
    lsn: Option<String>,
    table: Option<String>,
    key: Option<String>,
}

impl Failure {
    pub(crate) fn new(code: &SqlState, message: impl Into<String>) -> Self {
        Self(Box::new(Report { sqlstate: code.code().into(), message: message.into(), ..Report::default() }))
    }

    /// The one place that decides between trying again for ever and asking a person.
    pub(crate) fn is_transient(&self) -> bool {
        const PASSING: &[&str] = &[
            "08",    // the connection failed or was lost
            "28",    // a password or pg_hba.conf, either of which can be mended while we wait
            "3D",    // the database is not there yet
            "40",    // a deadlock, or another agent
            "53",    // out of disk, memory or connections
            "57",    // shut down, starting, or cancelled
            "58",    // an I/O error
            "25006", // a standby
            "55P03", // a lock
        ];
        // This is how a full lock table is reported, and a snapshot would fill it again each time.
        let is_out_of_locks = self.is(&SqlState::OUT_OF_MEMORY) && self.0.message.contains("shared memory");
        PASSING.iter().any(|prefix| self.0.sqlstate.starts_with(prefix)) && !is_out_of_locks
    }

    pub(crate) fn is(&self, code: &SqlState) -> bool {
        self.0.sqlstate == code.code()
    }

    /// Says what was being done.
    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Names the way out, unless a more exact one is known. A server's hint gives way: it is meant for whoever
    /// wrote the statement, and following it (TRUNCATE … CASCADE) could harm a subscriber.
    pub(crate) fn hint(mut self, hint: impl Into<String>) -> Self {
        if self.0.hint.is_none() || std::mem::take(&mut self.0.is_servers_hint) {
            self.0.hint = Some(hint.into());
        }
        self
    }

    pub(crate) fn in_transaction(mut self, lsn: Lsn) -> Self {
        self.0.lsn = Some(lsn.to_string());
        self
    }

    pub(crate) fn in_table(mut self, table: String) -> Self {
        self.0.table = Some(table);
        self
    }

    pub(crate) fn in_row(mut self, key: String) -> Self {
        self.0.key = Some(key);
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { sqlstate, message, hint, lsn, table, key, .. } = &*self.0;
        write!(f, "{message} (SQLSTATE {sqlstate}")?;
        for (label, value) in [("transaction", lsn), ("table", table), ("key", key)] {
            value.iter().try_for_each(|value| write!(f, ", {label} {value}"))?;
        }
        f.write_str(")")?;
        hint.iter().try_for_each(|hint| write!(f, "\nHINT: {hint}"))
    }
}

impl Error for Failure {}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(error) = error.as_db_error() {
            let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
            let mut failure = Self::new(error.code(), format!("{}{detail}", error.message()));
            (failure.0.hint, failure.0.is_servers_hint) = (error.hint().map(Into::into), error.hint().is_some());
            return failure;
        }
        let is_lost = error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>());
        let code = if is_lost { SqlState::CONNECTION_FAILURE } else { SqlState::INTERNAL_ERROR };
        Self::new(&code, error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")))
    }
}

impl From<ConnectionError> for Failure {
    fn from(error: ConnectionError) -> Self {
        let code = match error.sqlstate() {
            Some(code) => SqlState::from_code(code),
            None if error.is_invalid_setting() => SqlState::INVALID_PARAMETER_VALUE,
            None => SqlState::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION,
        };
        error.hint().into_iter().fold(Self::new(&code, error.to_string()), Self::hint)
    }
}

impl From<FormatError> for Failure {
    fn from(error: FormatError) -> Self {
        let (code, hint) = match error {
            FormatError::NewerVersion(_) => (SqlState::FEATURE_NOT_SUPPORTED, "Upgrade pgcdc."),
            _ => (SqlState::DATA_CORRUPTED, crate::agent::START_OVER),
        };
        Self::new(&code, format!("could not read the queue: {error}")).hint(hint)
    }
}
