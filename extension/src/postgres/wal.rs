//! Positions in the write-ahead log of a primary.

use std::sync::atomic::Ordering::SeqCst;

use pg_cdc_protocol::{Lsn, Xid};
use pgrx::pg_sys;

use super::shared;

/// Decoding may read up to here.
pub fn flushed() -> Lsn {
    // SAFETY: the timeline is optional.
    Lsn(unsafe { pg_sys::GetFlushRecPtr(std::ptr::null_mut()) })
}

/// Makes the WAL durable up to `end`, which must be the end of a record. It mostly is already.
pub fn flush(end: Lsn) {
    // SAFETY: any position up to the end of the last record may be asked for.
    unsafe { pg_sys::XLogFlush(end.0) };
}

/// The end of this process's last commit record.
pub fn last_commit() -> Lsn {
    // SAFETY: a plain global.
    Lsn(unsafe { pg_sys::XactLastCommitEnd })
}

/// The end of the last record that anyone has begun to insert.
pub fn inserted() -> Lsn {
    // SAFETY: reads shared memory under its spinlock, and a value that is fixed at start.
    let (next, segment_size) = unsafe { (pg_sys::GetXLogInsertRecPtr(), pg_sys::wal_segment_size as u64) };
    // That is where the next record will start. After a full page it lies past a header that is not
    // written yet, and can be neither flushed nor reached.
    let (long_header, short_header) =
        (size_of::<pg_sys::XLogLongPageHeaderData>() as u64, size_of::<pg_sys::XLogPageHeaderData>() as u64);
    Lsn(if next % segment_size == long_header {
        next - long_header
    } else if next % u64::from(pg_sys::XLOG_BLCKSZ) == short_header {
        next - short_header
    } else {
        next
    })
}

/// Remembers where the WAL ends, if nobody has since the server started. Every process comes here when it has
/// connected, and so before it can commit a change.
pub(super) fn note_start() {
    if let Some(first) = shared::first_lsn().filter(|first| first.load(SeqCst) == 0) {
        let _ = first.compare_exchange(0, inserted().0, SeqCst, SeqCst);
    }
}

/// Every commit of this run of the server is at or after this, and every earlier one before it.
pub fn at_start() -> Lsn {
    // SAFETY: the timeline is optional. The position stays once recovery has ended, and is zero if there was none.
    let replayed = unsafe { pg_sys::GetXLogReplayRecPtr(std::ptr::null_mut()) };
    Lsn(if replayed != 0 { replayed } else { shared::first_lsn().map_or(0, |first| first.load(SeqCst)) })
}

/// The id that the next transaction gets.
pub fn next_xid() -> Xid {
    // SAFETY: reads shared memory under its lock.
    Xid(unsafe { pg_sys::ReadNextFullTransactionId() }.value)
}
