//! What went wrong, where, and whether trying again can help.

use std::error::Error as _;
use std::fmt;

use pg_cdc_protocol::documents::ErrorReport;
use pg_cdc_protocol::{ArticleId, FormatError, Lsn};
use tokio_postgres::error::{DbError, SqlState};

/// The result of anything in `pgcdc` that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of ours or a server's.
#[derive(Debug)]
pub struct Error(Box<Inner>);

#[derive(Debug)]
struct Inner {
    report: ErrorReport,
    retry: Retry,
    hint: HintKind,
    needs_snapshot: bool,
    article: Option<ArticleId>,
}

/// When the work that failed is worth doing again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// Nothing is wrong: we gave up a transaction ourselves, in order to start it differently.
    AtOnce,
    /// It lost a race with another session.
    Soon,
    /// A server or a resource is not available for now.
    Later,
    /// Not before a person has seen to it.
    Never,
}

impl Retry {
    fn for_sqlstate(code: &str) -> Self {
        const UNAVAILABLE: &[&str] = &[
            "08",    // the connection failed or was lost
            "28",    // a password or pg_hba.conf, either of which can be mended while we wait
            "3D",    // the database is not there yet
            "53",    // out of disk, memory or connections
            "57",    // shut down, starting, or cancelled
            "58",    // an I/O error
            "25006", // a standby
            "55P03", // a lock
            "26000", // a pooler has lost a prepared statement of ours,
            "42P05", // or kept someone else's
        ];
        match code {
            _ if code.starts_with("40") => Self::Soon,
            _ if UNAVAILABLE.iter().any(|prefix| code.starts_with(prefix)) => Self::Later,
            _ => Self::Never,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HintKind {
    /// PostgreSQL's or a user's. It is meant for whoever wrote the statement, and following it (TRUNCATE … CASCADE)
    /// could harm a subscriber.
    Foreign,
    /// The extension's.
    Extension,
    /// Ours, for the cause. Whoever reports the error may add how to go on afterwards.
    Cause,
    /// Ours, and it says how to go on as well.
    Remedy,
}

/// The code for changes that are no longer kept, in a queue as in history.
pub fn changes_missing() -> SqlState {
    SqlState::from_code("ZC001")
}

impl Error {
    /// An error with no hint. Its code decides whether it is retried.
    pub fn new(code: &SqlState, message: impl Into<String>) -> Self {
        let report = ErrorReport { sqlstate: code.code().into(), message: message.into(), ..ErrorReport::default() };
        let retry = Retry::for_sqlstate(code.code());
        Self(Box::new(Inner { report, retry, hint: HintKind::Foreign, needs_snapshot: false, article: None }))
    }

    /// Gives up the open transaction, and has the work start again at once. No server can raise one.
    pub fn restart(reason: impl Into<String>) -> Self {
        Self::new(&SqlState::TRANSACTION_ROLLBACK, reason).retry_as(Retry::AtOnce)
    }

    /// When to try again.
    pub fn retry(&self) -> Retry {
        self.0.retry
    }

    /// Whether it may pass by itself.
    pub fn is_transient(&self) -> bool {
        self.0.retry != Retry::Never
    }

    /// For a caller that knows better than the code does.
    pub fn retry_as(mut self, retry: Retry) -> Self {
        self.0.retry = retry;
        self
    }

    /// The same for errors with one code.
    pub fn retry_if(self, code: &SqlState, retry: Retry) -> Self {
        if self.is(code) { self.retry_as(retry) } else { self }
    }

    /// Its code.
    pub fn sqlstate(&self) -> &str {
        &self.0.report.sqlstate
    }

    /// Whether it has this code.
    pub fn is(&self, code: &SqlState) -> bool {
        self.sqlstate() == code.code()
    }

    /// Whether the server lacked disk or memory.
    pub fn is_out_of_room(&self) -> bool {
        [SqlState::DISK_FULL, SqlState::OUT_OF_MEMORY, SqlState::CONFIGURATION_LIMIT_EXCEEDED]
            .iter()
            .any(|code| self.is(code))
    }

    /// Whether a row is missing on the subscriber, or one is in the way.
    pub fn is_conflict(&self) -> bool {
        let is_missing = self.is(&SqlState::NO_DATA_FOUND) || self.is(&SqlState::TOO_MANY_ROWS);
        let is_in_the_way = self.is(&SqlState::UNIQUE_VIOLATION) || self.is(&SqlState::EXCLUSION_VIOLATION);
        self.0.report.key.is_some() && (is_missing || is_in_the_way)
    }

    /// What the distributor is told.
    pub fn report(&self) -> &ErrorReport {
        &self.0.report
    }

    /// Says what was being done.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.report.message = format!("{context}: {}", self.0.report.message);
        self
    }

    /// Says how to mend the cause, unless code that was nearer to it has done so. A server's hint gives way.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        if matches!(self.0.hint, HintKind::Foreign | HintKind::Extension) {
            (self.0.report.hint, self.0.hint) = (Some(hint.into()), HintKind::Cause);
        }
        self
    }

    /// Says all that there is to do, in place of any hint.
    pub fn remedy(mut self, hint: impl Into<String>) -> Self {
        (self.0.report.hint, self.0.hint) = (Some(hint.into()), HintKind::Remedy);
        self
    }

    /// Whether its hint says all that there is to do.
    pub fn has_remedy(&self) -> bool {
        self.0.hint == HintKind::Remedy
    }

    /// Its hint, if that is `pgcdc`'s or the extension's.
    pub fn own_hint(&self) -> Option<&str> {
        self.0.report.hint.as_deref().filter(|_| self.0.hint != HintKind::Foreign)
    }

    /// Says that the subscriber cannot be brought up to date from the queue.
    pub fn needing_snapshot(mut self) -> Self {
        self.0.needs_snapshot = true;
        self
    }

    /// Whether that has been said.
    pub fn needs_snapshot(&self) -> bool {
        self.0.needs_snapshot
    }

    /// Names the transaction that led to it.
    pub fn at(mut self, lsn: Option<Lsn>) -> Self {
        self.0.report.lsn = lsn;
        self
    }

    /// Names the transaction whose own commands failed.
    pub fn of_transaction(mut self, lsn: Lsn) -> Self {
        self.0.report.is_of_transaction = true;
        self.at(Some(lsn))
    }

    /// That transaction.
    pub fn transaction(&self) -> Option<Lsn> {
        self.0.report.lsn.filter(|_| self.0.report.is_of_transaction)
    }

    /// Names the article whose rows conflict, so that a new copy of it can settle that.
    pub fn in_article(mut self, article: ArticleId) -> Self {
        self.0.article = Some(article);
        self
    }

    /// That article.
    pub fn article(&self) -> Option<ArticleId> {
        self.0.article
    }

    /// Names the table, as people read it.
    pub fn in_table(mut self, table: String) -> Self {
        self.0.report.table = Some(table);
        self
    }

    /// Names the row, as in `(id)=(7)`.
    pub fn in_row(mut self, key: String) -> Self {
        self.0.report.key = Some(key);
        self
    }

    fn from_server(cause: &DbError) -> Self {
        let detail = cause.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
        let mut error = Self::new(cause.code(), format!("{}{detail}", cause.message()));
        error.0.report.hint = cause.hint().map(Into::into);
        // The first line of the context names the function that raised it.
        if cause.where_().and_then(|context| context.lines().next()).is_some_and(|it| it.contains("cdc_internal.")) {
            error.0.hint = if error.is(&changes_missing()) { HintKind::Remedy } else { HintKind::Extension };
        }
        // A full lock table has the code for no memory, but the same work would fill it again each time.
        if cause.file() == Some("lock.c") { error.retry_if(&SqlState::OUT_OF_MEMORY, Retry::Never) } else { error }
    }
}

/// `{:#}` leaves out the hint, for an error that we deal with by ourselves.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ErrorReport { sqlstate, message, hint, lsn, table, key, .. } = &self.0.report;
        write!(f, "{message} (SQLSTATE {sqlstate}")?;
        for (label, value) in [("transaction", &lsn.map(|lsn| lsn.to_string())), ("table", table), ("key", key)] {
            value.iter().try_for_each(|value| write!(f, ", {label} {value}"))?;
        }
        f.write_str(")")?;
        let hint = hint.as_ref().filter(|_| !f.alternate());
        hint.iter().try_for_each(|hint| write!(f, "\nHINT: {hint}"))
    }
}

impl std::error::Error for Error {}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(error) = error.as_db_error() {
            return Self::from_server(error);
        }
        let is_lost = error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>());
        let code = if is_lost { SqlState::CONNECTION_FAILURE } else { SqlState::INTERNAL_ERROR };
        Self::new(&code, error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")))
    }
}

impl From<FormatError> for Error {
    fn from(error: FormatError) -> Self {
        let message = format!("could not read the queue: {error}");
        match error {
            FormatError::NewerVersion(_) => Self::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint("Upgrade pgcdc."),
            _ => Self::new(&SqlState::DATA_CORRUPTED, message).needing_snapshot(),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(&SqlState::INTERNAL_ERROR, format!("a server's answer is not what was expected: {error}"))
    }
}
