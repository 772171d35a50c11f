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
    #[serde(skip)]
    needs_snapshot: bool,
    #[serde(skip)]
    is_passing: bool,
    #[serde(skip)]
    is_own_restart: bool,
    #[serde(skip)]
    blocker: Option<String>,
    lsn: Option<Lsn>,
    /// That transaction's own commands failed, so it can be skipped or forced through.
    is_of_transaction: bool,
    table: Option<String>,
    key: Option<String>,
}

impl Failure {
    pub(crate) fn new(code: &SqlState, message: impl Into<String>) -> Self {
        Self(Box::new(Report { sqlstate: code.code().into(), message: message.into(), ..Report::default() }))
    }

    /// Not an error: the subscriber's transaction is given up, and the work starts again at once.
    pub(crate) fn again(reason: impl Into<String>) -> Self {
        let mut failure = Self::new(&SqlState::TRANSACTION_ROLLBACK, reason);
        failure.0.is_own_restart = true;
        failure
    }

    /// Whether it comes from `again`, and not from a server, where anyone's code can raise the same SQLSTATE.
    pub(crate) fn is_own_restart(&self) -> bool {
        self.0.is_own_restart
    }

    /// For a lock that was not waited for.
    pub(crate) fn blocked(blocker: String) -> Self {
        let mut failure = Self::new(&SqlState::LOCK_NOT_AVAILABLE, format!("could not get past {blocker}"));
        failure.0.blocker = Some(blocker);
        failure.hint("Try again when that transaction has ended.")
    }

    pub(crate) fn into_blocker(mut self) -> Result<String, Self> {
        self.0.blocker.take().ok_or(self)
    }

    pub(crate) fn is_again(&self) -> bool {
        self.is(&SqlState::TRANSACTION_ROLLBACK)
    }

    /// The one place that decides between trying again for ever and asking a person.
    pub fn is_transient(&self) -> bool {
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
            "26000", // a pooler has lost a prepared statement of ours,
            "42P05", // or kept someone else's
        ];
        // This is how a full lock table is reported, and a snapshot would fill it again each time.
        let is_out_of_locks = self.is(&SqlState::OUT_OF_MEMORY) && self.0.message.contains("shared memory");
        self.0.is_passing || PASSING.iter().any(|prefix| self.0.sqlstate.starts_with(prefix)) && !is_out_of_locks
    }

    /// Whoever has just started a program is there to read of a mistyped name or password.
    pub(crate) fn is_mistyped(&self) -> bool {
        self.is(&SqlState::INVALID_CATALOG_NAME) || self.is(&SqlState::INVALID_PASSWORD)
    }

    pub(crate) fn is_out_of_room(&self) -> bool {
        [SqlState::DISK_FULL, SqlState::OUT_OF_MEMORY, SqlState::CONFIGURATION_LIMIT_EXCEEDED]
            .iter()
            .any(|code| self.is(code))
    }

    /// For a call whose errors with this code are known to pass.
    pub(crate) fn passing_if(mut self, code: &SqlState) -> Self {
        self.0.is_passing = self.is(code);
        self
    }

    /// Whether a row is missing on the subscriber, or one is in the way.
    pub(crate) fn is_conflict(&self) -> bool {
        let codes = [
            SqlState::NO_DATA_FOUND,
            SqlState::TOO_MANY_ROWS,
            SqlState::UNIQUE_VIOLATION,
            SqlState::EXCLUSION_VIOLATION,
        ];
        self.0.key.is_some() && codes.iter().any(|code| self.is(code))
    }

    pub(crate) fn sqlstate(&self) -> &str {
        &self.0.sqlstate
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

    /// A hint of ours: the agent's, or the extension's.
    pub(crate) fn own_hint(&self) -> Option<&str> {
        self.0.hint.as_deref().filter(|hint| !self.0.is_servers_hint || hint.contains("cdc."))
    }

    pub(crate) fn with_only_hint(mut self, hint: String) -> Self {
        (self.0.hint, self.0.is_servers_hint) = (Some(hint), false);
        self
    }

    /// The subscriber cannot be brought up to date from the queue.
    pub(crate) fn needing_snapshot(mut self) -> Self {
        self.0.needs_snapshot = true;
        self
    }

    pub(crate) fn needs_snapshot(&self) -> bool {
        self.0.needs_snapshot
    }

    /// Names the transaction that led to it.
    pub(crate) fn at(mut self, lsn: Option<Lsn>) -> Self {
        self.0.lsn = lsn;
        self
    }

    /// Names the transaction whose own commands failed.
    pub(crate) fn of_transaction(mut self, lsn: Lsn) -> Self {
        self.0.is_of_transaction = true;
        self.at(Some(lsn))
    }

    pub(crate) fn transaction(&self) -> Option<Lsn> {
        self.0.lsn.filter(|_| self.0.is_of_transaction)
    }

    pub(crate) fn table(&self) -> Option<&str> {
        self.0.table.as_deref()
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

/// `{:#}` leaves out the hint, for a failure that the agent deals with by itself.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { sqlstate, message, hint, lsn, table, key, .. } = &*self.0;
        write!(f, "{message} (SQLSTATE {sqlstate}")?;
        for (label, value) in [("transaction", &lsn.map(|lsn| lsn.to_string())), ("table", table), ("key", key)] {
            value.iter().try_for_each(|value| write!(f, ", {label} {value}"))?;
        }
        f.write_str(")")?;
        let hint = hint.as_ref().filter(|_| !f.alternate());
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
        let message = format!("could not read the queue: {error}");
        match error {
            FormatError::NewerVersion(_) => Self::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint("Upgrade pgcdc."),
            _ => Self::new(&SqlState::DATA_CORRUPTED, message).needing_snapshot(),
        }
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::new(&SqlState::INTERNAL_ERROR, format!("a server's answer is not what was expected: {error}"))
    }
}
