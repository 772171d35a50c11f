//! Errors, as values until they are raised.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::{PgLogLevel, PgSqlErrorCode, PgTryBuilder};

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

    /// Whether the data is at fault, so that trying again cannot help. A type's input function
    /// may raise any code, so this is every error but those of the server's own circumstances.
    pub(super) fn is_about_data(&self) -> bool {
        use PgSqlErrorCode::*;
        let class = self.code as i32 & 0xfff; // ERRCODE_TO_CATEGORY
        let passing = [
            ERRCODE_CONNECTION_EXCEPTION,
            ERRCODE_TRANSACTION_ROLLBACK,
            ERRCODE_INSUFFICIENT_RESOURCES,
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            ERRCODE_OPERATOR_INTERVENTION,
            ERRCODE_SYSTEM_ERROR,
        ];
        !passing.into_iter().any(|code| code as i32 == class)
    }

    /// Runs `body`, and returns an error for which `is_wanted` holds. The caller must undo what `body` left.
    pub(super) fn catch(is_wanted: fn(&Self) -> bool, body: impl FnOnce()) -> Result<(), Self> {
        PgTryBuilder::new(AssertUnwindSafe(|| {
            body();
            Ok(())
        }))
        .catch_others(|error| match Self::caught(&error) {
            failure if is_wanted(&failure) => Err(failure),
            _ => error.rethrow(),
        })
        .execute()
    }

    /// Whether a value was too large or too deep to print. The allocator's refusal has no code of its own.
    pub(super) fn is_about_size(&self) -> bool {
        use PgSqlErrorCode::*;
        matches!(self.code, ERRCODE_PROGRAM_LIMIT_EXCEEDED | ERRCODE_STATEMENT_TOO_COMPLEX)
            || self.message.starts_with("invalid memory alloc request size")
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
