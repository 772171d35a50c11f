//! A hint for B-trees whose keys arrive in order.
//!
//! PostgreSQL remembers the last leaf of such an index, and inserts there with no descent. But it starts to
//! do so only once the tree has three levels, which few change tables reach where there are many of them.

use pgrx::pg_sys::{self, Buffer, Relation};

const INVALID_BLOCK: pg_sys::BlockNumber = pg_sys::BlockNumber::MAX;

#[cfg(feature = "pg15")]
unsafe extern "C-unwind" {
    /// pgrx has no binding for access/nbtree.h.
    fn _bt_get_endpoint(index: Relation, level: u32, rightmost: bool, snapshot: pg_sys::Snapshot) -> Buffer;
}

/// Has the next insert try the last leaf first. It is only a hint: `_bt_search_insert` checks under a lock
/// that the page is still the last and that the key belongs and fits there, and otherwise forgets it.
///
/// # Safety
/// `index` is an open B-tree.
pub(super) unsafe fn aim_at_last_leaf(index: Relation) {
    // SAFETY: the leaf comes back pinned and locked, or not at all from an empty index.
    unsafe {
        if !(*index).rd_smgr.is_null() && (*(*index).rd_smgr).smgr_targblock != INVALID_BLOCK {
            return;
        }
        let leaf = pg_sys::ffi::pg_guard_ffi_boundary(|| _bt_get_endpoint(index, 0, true, std::ptr::null_mut()));
        if leaf != pg_sys::InvalidBuffer as Buffer {
            (*pg_sys::RelationGetSmgr(index)).smgr_targblock = pg_sys::BufferGetBlockNumber(leaf);
            pg_sys::UnlockReleaseBuffer(leaf);
        }
    }
}
