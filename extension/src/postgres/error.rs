//! Errors, as values until they are raised.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::{PgLogLevel, PgSqlErrorCode, PgTryBuilder};

/// The files of PostgreSQL that report a failed read of a catalog or a library.
const STORAGE_FILES: [&str; 5] = ["md.c", "fd.c", "bufmgr.c", "slru.c", "dfmgr.c"];

/// What is being done with a row. An error's code alone does not tell whether the row is its cause.
#[derive(Clone, Copy)]
pub(super) enum Activity {
    Storing,
    /// A type's input function or a row filter is running.
    Computing,
    /// A trigger that a tool has put on one of our tables is running.
    Triggering,
}

thread_local! {
    static ACTIVITY: Cell<Activity> = const { Cell::new(Activity::Storing) };
}

impl Activity {
    /// An error in `body` leaves the activity in place for [`Failure::is_about_data`].
    pub(super) fn run<T>(self, body: impl FnOnce() -> T) -> T {
        let outer = ACTIVITY.replace(self);
        let result = body();
        ACTIVITY.set(outer);
        result
    }
}

/// What an ERROR says.
pub struct Failure {
    code: PgSqlErrorCode,
    pub message: String,
    pub hint: Option<String>,
    is_from_storage: bool,
}

impl Failure {
    pub fn new(code: PgSqlErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), hint: None, is_from_storage: false }
    }

    pub fn with_hint(self, hint: &str) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub(super) fn caught(error: &CaughtError) -> Self {
        let (CaughtError::PostgresError(report)
        | CaughtError::ErrorReport(report)
        | CaughtError::RustPanic { ereport: report, .. }) = error;
        Self {
            code: report.sql_error_code(),
            message: report.message().into(),
            hint: report.hint().map(Into::into),
            is_from_storage: STORAGE_FILES.contains(&report.file()),
        }
    }

    /// Whether the row is known to be at fault, so that trying again cannot help. Every other error is retried. A disk
    /// error has many codes: 42501 for a file without permissions, and XX000 for an `errno` with none of its own.
    pub(super) fn is_about_data(&self) -> bool {
        use PgSqlErrorCode::*;
        let is_in = |class: PgSqlErrorCode| self.code as i32 & 0xfff == class as i32; // ERRCODE_TO_CATEGORY
        match ACTIVITY.replace(Activity::Storing) {
            // The row is too large, or its table has lost a column to DROP ... CASCADE.
            Activity::Storing => self.is_about_printing() || self.code == ERRCODE_DATATYPE_MISMATCH,
            // Some types refuse a value with no code, or with one of their own, which pgrx gives as XX000 too.
            Activity::Computing if self.code == ERRCODE_INTERNAL_ERROR => !self.is_from_storage,
            Activity::Computing => {
                is_in(ERRCODE_DATA_EXCEPTION)
                    || is_in(ERRCODE_PROGRAM_LIMIT_EXCEEDED)
                    || matches!(
                        self.code,
                        ERRCODE_SYNTAX_ERROR
                            | ERRCODE_INVALID_NAME
                            | ERRCODE_NAME_TOO_LONG
                            | ERRCODE_UNDEFINED_OBJECT
                            | ERRCODE_INDETERMINATE_COLLATION
                            | ERRCODE_FEATURE_NOT_SUPPORTED
                    )
            }
            Activity::Triggering => false,
        }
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
    pub(super) fn is_about_printing(&self) -> bool {
        use PgSqlErrorCode::*;
        matches!(
            self.code,
            ERRCODE_PROGRAM_LIMIT_EXCEEDED | ERRCODE_STATEMENT_TOO_COMPLEX | ERRCODE_UNTRANSLATABLE_CHARACTER
        ) || self.message.starts_with("invalid memory alloc request size")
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
