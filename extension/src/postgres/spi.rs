//! Running SQL. Unlike pgrx's wrapper, this takes no transaction id for a statement that only might
//! write, passes text as bytes, and frees each statement's memory at once.

use std::ffi::{CStr, c_char};

use pgrx::pg_sys;

use super::encoding;
use super::field::Field;

/// Runs a statement, and returns the text of its first value; empty where there is none.
pub fn query(sql: &CStr, arguments: &[Field]) -> Vec<u8> {
    execute(sql, arguments, false)
}

/// Runs a query, and the STABLE functions that it calls, under a snapshot of this very moment. That shows nothing of
/// what this transaction has done from the command `before` on.
pub(super) fn query_at_latest_snapshot(sql: &CStr, before: Option<pg_sys::CommandId>) -> Vec<u8> {
    // SAFETY: the active snapshot is our own copy. A read-only statement uses it, and an error pops it with the
    // transaction.
    unsafe {
        pg_sys::PushCopiedSnapshot(pg_sys::GetLatestSnapshot());
        if let Some(command) = before {
            (*pg_sys::GetActiveSnapshot()).curcid = command;
        }
        let result = execute(sql, &[], true);
        pg_sys::PopActiveSnapshot();
        result
    }
}

fn execute(sql: &CStr, arguments: &[Field], read_only: bool) -> Vec<u8> {
    // SAFETY: the three arrays have one length, and all that SPI allocates is copied before `SPI_finish`.
    unsafe {
        pg_sys::SPI_connect();
        let mut types: Vec<_> = arguments.iter().map(|field| field.type_oid()).collect();
        let (mut values, nulls): (Vec<_>, Vec<_>) = arguments
            .iter()
            .map(|field| field.datum().map_or((pg_sys::Datum::null(), b'n' as c_char), |datum| (datum, b' ' as c_char)))
            .unzip();
        let count = arguments.len() as i32;
        pg_sys::SPI_execute_with_args(
            sql.as_ptr(),
            count,
            types.as_mut_ptr(),
            values.as_mut_ptr(),
            nulls.as_ptr(),
            read_only,
            0,
        );

        let mut result = Vec::new();
        if pg_sys::SPI_processed > 0 && !pg_sys::SPI_tuptable.is_null() {
            let text = pg_sys::SPI_getvalue(*(*pg_sys::SPI_tuptable).vals, (*pg_sys::SPI_tuptable).tupdesc, 1);
            if !text.is_null() {
                result.extend(encoding::to_utf8(CStr::from_ptr(text).to_bytes()).iter());
            }
        }
        pg_sys::SPI_finish();
        result
    }
}
