//! Errors, as values until they are raised.

use std::fmt::Display;

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::{PgLogLevel, PgSqlErrorCode};

/// What an ERROR says.
pub struct Failure {
    code: PgSqlErrorCode,
    pub message: String,
    pub hint: Option<String>,
}

impl Failure {
    pub fn new(code: PgSqlErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), hint: None }
    }

    pub fn with_hint(self, hint: &str) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub(super) fn caught(error: &CaughtError) -> Self {
        let (CaughtError::PostgresError(report)
        | CaughtError::ErrorReport(report)
        | CaughtError::RustPanic { ereport: report, .. }) = error;
        Self { code: report.sql_error_code(), message: report.message().into(), hint: report.hint().map(Into::into) }
    }

    /// Whether the rows or their table are at fault, so that trying again cannot help: classes 22, 42 and 54.
    pub(super) fn is_about_data(&self) -> bool {
        use PgSqlErrorCode::*;
        let class = self.code as i32 & 0xfff; // ERRCODE_TO_CATEGORY
        [ERRCODE_DATA_EXCEPTION, ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION, ERRCODE_PROGRAM_LIMIT_EXCEEDED]
            .into_iter()
            .any(|code| code as i32 == class)
    }

    fn report(&self) -> ErrorReport {
        let report = ErrorReport::new(self.code, self.message.clone(), "pg_cdc");
        self.hint.iter().fold(report, ErrorReport::set_hint)
    }

    pub fn warn(&self) {
        self.report().report(PgLogLevel::WARNING);
    }

    pub fn raise(&self) -> ! {
        // This is how pgrx raises an ERROR.
        std::panic::panic_any(self.report())
    }
}

/// For data of our own that should never be unreadable.
pub trait OrRaise<T> {
    /// `what` completes "could not read …".
    fn or_raise(self, what: &str) -> T;
}

impl<T, E: Display> OrRaise<T> for Result<T, E> {
    fn or_raise(self, what: &str) -> T {
        self.unwrap_or_else(|error| {
            Failure::new(PgSqlErrorCode::ERRCODE_DATA_CORRUPTED, format!("could not read {what}: {error}")).raise()
        })
    }
}
