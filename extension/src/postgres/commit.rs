//! What we do in users' backends after a commit: ring the log reader's doorbell.

use std::ffi::c_void;

use pgrx::pg_sys;

use super::{altered, shared, wal, worker};
use crate::notifications;

/// Only while `shared_preload_libraries` is being loaded.
pub(super) fn install() {
    // SAFETY: the callback stays loaded for good.
    unsafe { pg_sys::RegisterXactCallback(Some(after_transaction), std::ptr::null_mut()) };
}

/// Runs after a commit, an abort or a prepare. It waits for nothing, allocates nothing and cannot fail.
extern "C-unwind" fn after_transaction(event: pg_sys::XactEvent::Type, _: *mut c_void) {
    use pg_sys::XactEvent::{XACT_EVENT_ABORT, XACT_EVENT_COMMIT, XACT_EVENT_PREPARE};
    if matches!(event, XACT_EVENT_ABORT | XACT_EVENT_PREPARE) {
        altered::forget();
        notifications::end_transaction(false);
    } else if event == XACT_EVENT_COMMIT {
        altered::forget();
        wal::note_start();
        let has_posted = notifications::end_transaction(true);
        // The log reader's own commits must not wake it.
        let Some(state) = shared::reader_of(worker::database()).filter(|_| !worker::is_writer()) else { return };
        state.announce(wal::last_commit());
        if has_posted {
            state.mail.ring();
        }
    }
}
