//! Running SQL. Unlike pgrx's wrapper, this takes no transaction id for a statement that only might
//! write, passes text as bytes, and frees each statement's memory at once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};

use pgrx::pg_sys;

use super::encoding;
use super::field::Field;

thread_local! {
    /// By a statement's text and its arguments' types.
    static PLANS: RefCell<HashMap<(&'static CStr, Vec<pg_sys::Oid>), pg_sys::SPIPlanPtr>> = RefCell::default();
}

/// Runs a statement, and returns the text of its first value; empty where there is none.
pub fn query(sql: &'static CStr, arguments: &[Field]) -> Vec<u8> {
    let key = (sql, arguments.iter().map(|field| field.type_oid()).collect::<Vec<_>>());
    // SAFETY: the three arrays have one length. A plan that is kept lives as long as the process.
    connected(|| unsafe {
        let plan = PLANS.with_borrow(|plans| plans.get(&key).copied()).unwrap_or_else(|| {
            let plan = pg_sys::SPI_prepare(sql.as_ptr(), key.1.len() as i32, key.1.as_ptr().cast_mut());
            pg_sys::SPI_keepplan(plan);
            PLANS.with_borrow_mut(|plans| plans.insert(key, plan));
            plan
        });
        let (mut values, nulls): (Vec<_>, Vec<_>) = arguments
            .iter()
            .map(|field| field.datum().map_or((pg_sys::Datum::null(), b'n' as c_char), |datum| (datum, b' ' as c_char)))
            .unzip();
        pg_sys::SPI_execute_plan(plan, values.as_mut_ptr(), nulls.as_ptr(), false, 0);
    })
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
        let result = connected(|| _ = pg_sys::SPI_execute(sql.as_ptr(), true, 0));
        pg_sys::PopActiveSnapshot();
        result
    }
}

/// Calls `execute` inside SPI, and returns the text of the first value that it has left.
fn connected(execute: impl FnOnce()) -> Vec<u8> {
    // SAFETY: all that SPI allocates is copied before `SPI_finish`.
    unsafe {
        pg_sys::SPI_connect();
        execute();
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
