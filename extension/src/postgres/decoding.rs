//! Logical decoding with pgoutput, in this process.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use pg_cdc_protocol::{Lsn, RelationId, batch, pgoutput};
use pgrx::PgSqlErrorCode::{
    ERRCODE_DATA_CORRUPTED, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, ERRCODE_PROGRAM_LIMIT_EXCEEDED,
};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, LogicalDecodingContext, Oid, TransactionId, XLogRecPtr};

use super::error::Failure;
use super::{OWN_ORIGIN, slot, version, wal};

unsafe extern "C-unwind" {
    /// pgrx has no binding for replication/decode.h.
    fn LogicalDecodingProcessRecord(context: *mut LogicalDecodingContext, reader: *mut pg_sys::XLogReaderState);
}

const OWN_TRANSACTIONS: usize = 64;

static PGOUTPUT_BEGIN: OnceLock<pg_sys::LogicalDecodeBeginCB> = OnceLock::new();
static PGOUTPUT_CHANGE: OnceLock<pg_sys::LogicalDecodeChangeCB> = OnceLock::new();

/// What was just read.
pub struct Record {
    pub end: Lsn,
    pub size: u64,
    /// In any database; a log reader's own transactions do not count.
    pub ends_others_transaction: bool,
}

/// Takes pgoutput's messages.
type Sink<'a> = &'a mut dyn FnMut(&[u8]);

/// A decoding context and its slot, held until the process ends.
///
/// The process must write nothing: other backends leave it out of their snapshots.
pub struct Decoding {
    context: *mut LogicalDecodingContext,
    /// The latest transactions of log readers, whose commit records do not say so. Forgetting one only costs a write.
    own: VecDeque<TransactionId>,
    awaited: Lsn,
}

impl Decoding {
    /// Prepares to deliver the transactions that commit at `start` or later.
    pub fn start(database: Oid, start: Lsn) -> Self {
        // SAFETY: the calls and their order are those of a walsender. The context copies `routine`.
        unsafe {
            pg_sys::CheckLogicalDecodingRequirements();
            version::acquire_slot(&slot::name(database));
            let slot = &(*pg_sys::MyReplicationSlot).data;
            // PostgreSQL would skip forward without a word. Only now that we hold the slot is this certain.
            if slot.confirmed_flush > start.0 || slot.restart_lsn == 0 {
                let message = "the replication slot no longer has the WAL at our position";
                Failure::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message).raise();
            }
            let restart_lsn = slot.restart_lsn;

            let mut options = std::ptr::null_mut();
            for (option, value) in [(c"proto_version", c"1"), (c"publication_names", c"pg_cdc")] {
                let value = pg_sys::makeString(pg_sys::pstrdup(value.as_ptr()));
                options = pg_sys::lappend(
                    options,
                    pg_sys::makeDefElem(pg_sys::pstrdup(option.as_ptr()), value.cast(), -1).cast(),
                );
            }
            let mut routine = pg_sys::XLogReaderRoutine {
                page_read: Some(read_page),
                segment_open: Some(open_segment),
                segment_close: Some(close_segment),
            };
            let context = pg_sys::CreateDecodingContext(
                start.0,
                options,
                false,
                &mut routine,
                Some(prepare_write),
                Some(write),
                None,
            );
            (*context).callbacks.filter_by_origin_cb = Some(is_own_write);
            PGOUTPUT_CHANGE.get_or_init(|| (*context).callbacks.change_cb);
            (*context).callbacks.change_cb = Some(print_change);
            PGOUTPUT_BEGIN.get_or_init(|| (*context).callbacks.begin_cb);
            (*context).callbacks.begin_cb = Some(begin_at_local_time);
            pg_sys::XLogBeginRead((*context).reader, restart_lsn);
            Self { context, own: VecDeque::new(), awaited: Lsn(0) }
        }
    }

    /// The end of the last record that was read.
    pub fn position(&self) -> Lsn {
        // SAFETY: the context and its reader are never freed.
        Lsn(unsafe { (*(*self.context).reader).EndRecPtr })
    }

    /// Reads one record. If it is a commit, `sink` gets the whole transaction before this returns.
    pub fn next_record(&mut self, mut sink: Sink) -> Record {
        pgrx::check_for_interrupts!();
        // SAFETY: `sink` outlives the one call that uses it, and the record is valid until the next is read.
        unsafe {
            let (context, reader) = (self.context, (*self.context).reader);
            let mut problem = std::ptr::null_mut();
            if pg_sys::XLogReadRecord(reader, &mut problem).is_null() {
                let problem = if problem.is_null() { c"no record" } else { CStr::from_ptr(problem) };
                let message = format!("could not read the WAL at {}: {}", self.position(), problem.to_string_lossy());
                Failure::new(ERRCODE_DATA_CORRUPTED, message).raise();
            }
            if self.position() > self.awaited {
                self.await_standbys();
            }
            (*context).output_writer_private = (&raw mut sink).cast();
            pg_sys::ffi::pg_guard_ffi_boundary(|| LogicalDecodingProcessRecord(context, reader));

            let record = (*reader).record;
            let xid = (*record).header.xl_xid;
            if (*record).record_origin == OWN_ORIGIN && !self.own.contains(&xid) {
                self.own.truncate(OWN_TRANSACTIONS - 1);
                self.own.push_front(xid);
            }
            let is_transaction = u32::from((*record).header.xl_rmid) == pg_sys::RmgrIds::RM_XACT_ID;
            Record {
                end: self.position(),
                size: (*record).header.xl_tot_len.into(),
                ends_others_transaction: is_transaction && !self.own.contains(&xid),
            }
        }
    }

    /// With a failover slot, waits until the standbys have all that is flushed.
    fn await_standbys(&mut self) {
        self.awaited = wal::flushed();
        // SAFETY: we hold the slot.
        unsafe { version::await_standbys(self.awaited) };
    }

    /// Lets the server forget the transactions below `lsn`, a position that is stored.
    pub fn confirm(&mut self, lsn: Lsn) {
        // SAFETY: we hold the slot, so nobody else moves it.
        unsafe {
            if lsn.0 > (*pg_sys::MyReplicationSlot).data.confirmed_flush {
                // A standby's copy of the slot must not be ahead of its copy of the position.
                self.await_standbys();
                pg_sys::LogicalConfirmReceivedLocation(lsn.0);
            }
        }
    }

    /// The server keeps the WAL from here.
    pub fn restart_lsn(&self) -> Lsn {
        // SAFETY: as above.
        Lsn(unsafe { (*pg_sys::MyReplicationSlot).data.restart_lsn })
    }

    /// What must be confirmed for `restart_lsn` to move, or zero.
    pub fn next_restart_needs(&self) -> Lsn {
        // SAFETY: as above.
        Lsn(unsafe { (*pg_sys::MyReplicationSlot).candidate_restart_valid })
    }
}

/// The flushed WAL can end inside a record. Flush the rest rather than wait for someone else to.
#[pg_guard]
unsafe extern "C-unwind" fn read_page(
    reader: *mut pg_sys::XLogReaderState,
    page: XLogRecPtr,
    length: c_int,
    record: XLogRecPtr,
    buffer: *mut c_char,
) -> c_int {
    if wal::flushed() < Lsn(page + length as u64) {
        wal::flush(wal::inserted());
    }
    // SAFETY: the arguments are the reader's own.
    unsafe { pg_sys::read_local_xlog_page(reader, page, length, record, buffer) }
}

#[pg_guard]
unsafe extern "C-unwind" fn open_segment(
    reader: *mut pg_sys::XLogReaderState,
    segment: pg_sys::XLogSegNo,
    timeline: *mut pg_sys::TimeLineID,
) {
    // SAFETY: the arguments are the reader's own.
    unsafe { pg_sys::wal_segment_open(reader, segment, timeline) }
}

#[pg_guard]
unsafe extern "C-unwind" fn close_segment(reader: *mut pg_sys::XLogReaderState) {
    // SAFETY: the argument is the reader's own.
    unsafe { pg_sys::wal_segment_close(reader) }
}

#[pg_guard]
unsafe extern "C-unwind" fn prepare_write(
    context: *mut LogicalDecodingContext,
    _lsn: XLogRecPtr,
    _xid: TransactionId,
    _is_last: bool,
) {
    // SAFETY: `out` is the context's own buffer.
    unsafe { (*(*context).out).len = 0 }
}

#[pg_guard]
unsafe extern "C-unwind" fn write(
    context: *mut LogicalDecodingContext,
    _lsn: XLogRecPtr,
    _xid: TransactionId,
    _is_last: bool,
) {
    // SAFETY: we are inside `next_record`, which has put its sink there; `out` holds one message.
    unsafe {
        let (sink, out) = ((*context).output_writer_private.cast::<Sink>(), (*context).out);
        if (*out).len as usize > batch::MAX_MESSAGE {
            Failure::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "the row is too large").raise();
        }
        (*sink)(std::slice::from_raw_parts((*out).data.cast(), (*out).len as usize));
    }
}

/// PostgreSQL gives a transaction with a replication origin the time of its commit there, which can be any. History
/// is about when this server's tables changed, and the commit record has that time too.
#[pg_guard]
unsafe extern "C-unwind" fn begin_at_local_time(
    context: *mut LogicalDecodingContext,
    transaction: *mut pg_sys::ReorderBufferTXN,
) {
    let Some(&Some(pgoutput_begin)) = PGOUTPUT_BEGIN.get() else { return };
    // SAFETY: without streaming and two-phase decoding, a transaction is delivered while its commit record is the
    // reader's current one. The data of both kinds of commit record start with this struct.
    unsafe {
        let commit = (*(*(*context).reader).record).main_data.cast::<pg_sys::xl_xact_commit>().read_unaligned();
        (*transaction).xact_time.commit_time = commit.xact_time;
        pg_sys::ffi::pg_guard_ffi_boundary(|| pgoutput_begin(context, transaction));
    }
}

/// A row can be small on disk and still print as more than PostgreSQL can hold, or have a byte that Unicode lacks. The
/// error would come again at every restart and stop all tables, so a message that says so takes the row's place.
#[pg_guard]
unsafe extern "C-unwind" fn print_change(
    context: *mut LogicalDecodingContext,
    transaction: *mut pg_sys::ReorderBufferTXN,
    relation: pg_sys::Relation,
    change: *mut pg_sys::ReorderBufferChange,
) {
    let Some(&Some(pgoutput_change)) = PGOUTPUT_CHANGE.get() else { return };
    // SAFETY: the arguments are passed on as they came. No subtransaction is needed: such an error is raised with
    // no lock held, pgoutput frees its memory after the next row, and decoding aborts its transaction anyway.
    unsafe {
        let memory = pg_sys::CurrentMemoryContext;
        let print = || pg_sys::ffi::pg_guard_ffi_boundary(|| pgoutput_change(context, transaction, relation, change));
        if Failure::catch(Failure::is_about_printing, print).is_err() {
            pg_sys::CurrentMemoryContext = memory;
            let sink = (*context).output_writer_private.cast::<Sink>();
            (*sink)(&pgoutput::too_large(RelationId((*relation).rd_id.to_u32())));
        }
    }
}

extern "C-unwind" fn is_own_write(_: *mut LogicalDecodingContext, origin: pg_sys::RepOriginId) -> bool {
    origin == OWN_ORIGIN
}
