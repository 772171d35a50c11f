//! Who made a transaction, which PostgreSQL does not log.
//!
//! One that has written to a captured or published table ends with a no-op record that says so. Unlike a logical message, no SQL can
//! write such a record, and no other reader of the WAL sees it: recovery and logical decoding pass it over. Our decoder
//! picks it out as it reads.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use pg_cdc_protocol::RelationId;
use pg_cdc_protocol::pgoutput::encode;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Oid, TransactionId};

use super::{encoding, publication, version};

/// Tells our records from those of other extensions.
const SIGNATURE: &[u8] = b"pg_cdc";

/// `PgStat_SubXactStatus`. pgrx has no binding for `utils/pgstat_internal.h`.
#[repr(C)]
struct TransactionCounts {
    nest_level: c_int,
    previous: *mut Self,
    pending_drops: pg_sys::dlist_head,
    pending_drop_count: c_int,
    first: *mut pg_sys::PgStat_TableXactStatus,
}

unsafe extern "C-unwind" {
    fn pgstat_get_xact_stack_level(nest_level: c_int) -> *mut TransactionCounts;
}

/// Runs before a commit or a prepare, after all of the user's code. Without `track_counts` we cannot tell which tables
/// were written, and so log every transaction that has an id.
#[pg_guard]
pub(super) unsafe extern "C-unwind" fn log() {
    // SAFETY: the transaction is still in progress, and the payload outlives the insert.
    unsafe {
        if pg_sys::GetTopTransactionIdIfAny() == TransactionId::INVALID || pg_sys::MyDatabaseId == Oid::INVALID {
            return;
        }
        let Some(publication) = publication::find() else { return };
        let is_decoded = |table| publication::membership(publication, table).is_some();
        if pg_sys::pgstat_track_counts && !written_relations().any(is_decoded) {
            return;
        }
        let tables = written_relations().filter(|&id| is_users_table(id)).map(|id| RelationId(id.to_u32()));
        let mut payload = [SIGNATURE, &encode::author(&tables.collect::<Vec<_>>(), &session())].concat();
        pg_sys::XLogBeginInsert();
        pg_sys::XLogRegisterData(payload.as_mut_ptr().cast(), payload.len() as _);
        pg_sys::XLogInsert(pg_sys::RmgrIds::RM_XLOG_ID as _, pg_sys::XLOG_NOOP as _);
    }
}

/// The statistics system lists them, whatever wrote them, and without those of savepoints that were rolled back.
unsafe fn written_relations() -> impl Iterator<Item = Oid> {
    // SAFETY: no subtransaction is open, and the list stays until the transaction ends.
    unsafe {
        let counts = pg_sys::ffi::pg_guard_ffi_boundary(|| pgstat_get_xact_stack_level(1));
        std::iter::successors((*counts).first.as_ref(), |table| table.next.as_ref())
            .map(|table| version::counted_relation(&*table.parent))
    }
}

unsafe fn is_users_table(relation: Oid) -> bool {
    // SAFETY: inside a transaction. A relation that it has dropped is of no kind.
    unsafe {
        relation.to_u32() >= pg_sys::FirstNormalObjectId
            && pg_sys::get_rel_relkind(relation) as u8 == pg_sys::RELKIND_RELATION
            && pg_sys::get_rel_persistence(relation) as u8 != pg_sys::RELPERSISTENCE_TEMP
    }
}

/// In the form that `ingest/session.rs` reads.
unsafe fn session() -> Vec<u8> {
    static ADDRESS: OnceLock<String> = OnceLock::new();
    // SAFETY: inside a transaction. Both names are terminated strings, or null.
    unsafe {
        let address = || pgrx::direct_function_call::<pgrx::Inet>(pg_sys::inet_client_addr, &[]);
        let address = ADDRESS.get_or_init(|| address().map(|inet| inet.0).unwrap_or_default());
        let [application, user] =
            [pg_sys::application_name, pg_sys::GetUserNameFromId(pg_sys::GetSessionUserId(), true)]
                .map(|name| if name.is_null() { &[] } else { CStr::from_ptr(name).to_bytes() });
        [address.as_bytes(), application, &encoding::to_stream(user)].join(&b'\t')
    }
}

/// What the decoder has read of the transactions that have yet to commit. Few are that close to it, or prepared.
#[derive(Default)]
pub(super) struct Authors(Vec<(TransactionId, Vec<u8>)>);

impl Authors {
    /// Looks at the record that is about to be decoded. For a commit, it returns the message that names the author.
    pub(super) unsafe fn read(&mut self, context: *mut pg_sys::LogicalDecodingContext) -> Option<Vec<u8>> {
        // SAFETY: the caller has just read the record.
        unsafe {
            let record = &*(*(*context).reader).record;
            let (header, info) = (record.header, u32::from(record.header.xl_info));
            let xid = match (u32::from(header.xl_rmid), info & pg_sys::XLOG_XACT_OPMASK) {
                (pg_sys::RmgrIds::RM_XACT_ID, pg_sys::XLOG_XACT_COMMIT) => header.xl_xid,
                (pg_sys::RmgrIds::RM_XACT_ID, pg_sys::XLOG_XACT_COMMIT_PREPARED) => {
                    super::output::commit_record(context).twophase_xid
                }
                (pg_sys::RmgrIds::RM_XLOG_ID, _)
                    if info & pg_sys::XLR_RMGR_INFO_MASK == pg_sys::XLOG_NOOP && record.main_data_len > 0 =>
                {
                    let payload = std::slice::from_raw_parts(record.main_data.cast(), record.main_data_len as usize);
                    // The reorder buffer has forgotten those that were rolled back, or lost in a crash.
                    self.0.retain(|&(xid, _)| pg_sys::ReorderBufferXidHasBaseSnapshot((*context).reorder, xid));
                    self.0.extend(payload.strip_prefix(SIGNATURE).map(|message| (header.xl_xid, message.into())));
                    return None;
                }
                _ => return None,
            };
            let place = self.0.iter().position(|&(known, _)| known == xid)?;
            Some(self.0.swap_remove(place).1)
        }
    }
}
