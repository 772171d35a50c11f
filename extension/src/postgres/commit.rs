//! What we do in users' backends after a commit: ring the log reader's doorbell.

use std::ffi::c_void;

use pg_cdc_protocol::Lsn;
use pgrx::pg_sys;

use super::worker;
use crate::reader_state::ReaderState;

/// Only while `shared_preload_libraries` is being loaded.
pub(super) fn install() {
    // SAFETY: the callback stays loaded for good.
    unsafe { pg_sys::RegisterXactCallback(Some(after_transaction), std::ptr::null_mut()) };
}

/// Runs once the commit is done. It takes no lock, allocates nothing and cannot fail.
extern "C-unwind" fn after_transaction(event: pg_sys::XactEvent::Type, _: *mut c_void) {
    // SAFETY: plain globals.
    let (database, end) = unsafe { (pg_sys::MyDatabaseId, pg_sys::XactLastCommitEnd) };
    if event == pg_sys::XactEvent::XACT_EVENT_COMMIT
        && !worker::is_writer()
        && let Some(state) = ReaderState::of(database)
    {
        state.announce(Lsn(end));
    }
}
