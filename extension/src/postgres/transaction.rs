//! Transactions of a background worker.

use pg_cdc_protocol::Xid;
use pgrx::pg_sys;

use super::error::Failure;
use super::latch;

/// Runs `body` in a transaction, and commits. An error leaves the rollback to the end of the process.
pub fn in_transaction<T>(body: impl FnOnce() -> T) -> T {
    // A log reader with a backlog never sleeps, and must still learn of a new synchronous standby.
    latch::reload_settings();
    // SAFETY: workers call this outside any transaction. Input functions and TOAST need the snapshot.
    unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = body();
        pg_sys::PopActiveSnapshot();
        // Our origin has no name. On a commit record it would have pglogical send a message that its subscribers stop
        // at.
        let origin = pg_sys::replorigin_session_origin;
        pg_sys::replorigin_session_origin = pg_sys::InvalidRepOriginId as pg_sys::RepOriginId;
        pg_sys::CommitTransactionCommand();
        pg_sys::replorigin_session_origin = origin;
        result
    }
}

/// Runs `body` in a subtransaction. An error that blames the data is rolled back and returned.
pub fn try_data(body: impl FnOnce()) -> Result<(), Failure> {
    // SAFETY: this is what PL/pgSQL does for a block with an exception handler.
    unsafe {
        let (context, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        let outcome = Failure::catch(Failure::is_about_data, body);
        match outcome {
            Ok(()) => pg_sys::ReleaseCurrentSubTransaction(),
            Err(_) => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (context, owner);
        outcome
    }
}

/// Whether a transaction is not yet visible, as one is for a while after its commit is logged.
pub fn is_running(xid: Xid) -> bool {
    // SAFETY: inside a transaction. The slot keeps the id from wrapping around.
    unsafe { pg_sys::TransactionIdIsInProgress((xid.0 as u32).into()) }
}

/// How many objects all of the server's sessions can lock between them, at least.
pub fn lock_table_size() -> usize {
    // SAFETY: both are fixed when the server starts.
    unsafe { pg_sys::max_locks_per_xact as usize * pg_sys::MaxBackends as usize }
}
