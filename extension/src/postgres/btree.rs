//! Filling a primary key whose keys arrive in order.
//!
//! An insert into a B-tree searches, checks for a duplicate, and writes a log record. None of that is needed for a key
//! that is greater than all others and fits on the last leaf: it goes at the end, and one record covers many. All else,
//! splitting the leaf included, is left to an ordinary insert.

use pgrx::pg_sys::{self, BlockNumber, Buffer, Datum, IndexTuple, ItemPointerData, Page, Relation, TupleTableSlot};

use super::version;

/// `BTP_LEAF`, and with it `BTP_DELETED`, `BTP_HALF_DEAD` and `BTP_INCOMPLETE_SPLIT`.
const LEAF: u16 = 1;
const LEAF_OR_UNFIT: u16 = LEAF | 1 << 2 | 1 << 4 | 1 << 7;

/// `INDEX_ALT_TID_MASK`: the entry's TID field holds something else.
const HAS_NO_TID: u16 = 0x2000;

/// Our primary keys have no more columns.
const COLUMNS: usize = 3;

/// `BTPageOpaqueData`. pgrx has no binding for access/nbtree.h.
#[repr(C)]
struct Opaque {
    previous: BlockNumber,
    next: BlockNumber,
    level: u32,
    flags: u16,
}

/// A row's key, as datums and as numbers that compare as the index does.
struct Key {
    datums: [Datum; COLUMNS],
    rank: [i128; COLUMNS],
}

/// Makes entries for as many of `rows` as follow `last` in the key's order and fit behind it. Returns their number.
///
/// # Safety
/// `index` is the open primary key of the table that all the rows have been stored in, and has an entry for `last`.
pub(super) unsafe fn extend(index: Relation, last: *mut TupleTableSlot, rows: &[*mut TupleTableSlot]) -> usize {
    // SAFETY: the leaf is changed under an exclusive lock, in a copy that GenericXLogFinish logs and then installs.
    unsafe {
        let Some(mut before) = key(index, last) else { return 0 };
        let leaf = last_leaf(index);
        let change = pg_sys::GenericXLogStart(index);
        let page = pg_sys::GenericXLogRegisterBuffer(change, leaf, 0);
        let add = |&&row: &&*mut TupleTableSlot| {
            let Some(mut key) = key(index, row).filter(|key| key.rank > before.rank) else { return false };
            let entry =
                pg_sys::index_form_tuple((*index).rd_att, key.datums.as_mut_ptr(), [false; COLUMNS].as_mut_ptr());
            ((*entry).t_tid, before) = ((*row).tts_tid, key);
            let size = usize::from((*entry).t_info & pg_sys::INDEX_SIZE_MASK as u16);
            pg_sys::PageAddItemExtended(page, entry.cast(), size, pg_sys::InvalidOffsetNumber, 0)
                != pg_sys::InvalidOffsetNumber
        };
        let added = if ends_index_with(page, (*last).tts_tid) { rows.iter().take_while(add).count() } else { 0 };
        if added > 0 {
            pg_sys::GenericXLogFinish(change);
        } else {
            pg_sys::GenericXLogAbort(change);
        }
        pg_sys::UnlockReleaseBuffer(leaf);
        added
    }
}

/// `None` for a key that we cannot rank. A primary key has no NULL, and sorts upwards in each type's own order.
unsafe fn key(index: Relation, row: *mut TupleTableSlot) -> Option<Key> {
    let mut key = Key { datums: [Datum::null(); COLUMNS], rank: [0; COLUMNS] };
    // SAFETY: `indkey` has an entry for each column, and the row has the values up to `tts_nvalid`.
    unsafe {
        let definition = &*(*index).rd_index;
        if definition.indnatts != definition.indnkeyatts || definition.indnatts as usize > COLUMNS {
            return None;
        }
        for (at, &number) in definition.indkey.values.as_slice(definition.indnatts as usize).iter().enumerate() {
            if (*row).tts_nvalid < number {
                pg_sys::slot_getsomeattrs_int(row, number.into());
            }
            key.datums[at] = *(*row).tts_values.add(number as usize - 1);
            let value = key.datums[at].value();
            key.rank[at] = match *(*index).rd_opcintype.add(at) {
                pg_sys::PG_LSNOID => (value as u64).into(),
                pg_sys::INT8OID => (value as i64).into(),
                pg_sys::INT4OID => (value as i32).into(),
                _ => return None,
            };
        }
    }
    Some(key)
}

/// Pinned and locked for writing. By then it may no longer be the last.
unsafe fn last_leaf(index: Relation) -> Buffer {
    // SAFETY: an index that is not empty has a leaf, which comes back pinned and locked for reading.
    unsafe {
        let leaf = version::last_leaf(index);
        pg_sys::LockBuffer(leaf, pg_sys::BUFFER_LOCK_UNLOCK as i32);
        pg_sys::LockBuffer(leaf, pg_sys::BUFFER_LOCK_EXCLUSIVE as i32);
        leaf
    }
}

/// Whether the greatest key of the index is on this page, and is that of the row at `place`.
unsafe fn ends_index_with(page: Page, place: ItemPointerData) -> bool {
    // SAFETY: every page of a B-tree has that special space, and each of its items is an index tuple.
    unsafe {
        let opaque = &*page.add((*page.cast::<pg_sys::PageHeaderData>()).pd_special.into()).cast::<Opaque>();
        if opaque.next != 0 || opaque.flags & LEAF_OR_UNFIT != LEAF || pg_sys::PageGetMaxOffsetNumber(page) == 0 {
            return false;
        }
        let item = pg_sys::PageGetItemId(page, pg_sys::PageGetMaxOffsetNumber(page));
        let entry: IndexTuple = pg_sys::PageGetItem(page, item).cast();
        (*entry).t_info & HAS_NO_TID == 0 && pg_sys::ItemPointerEquals(&raw mut (*entry).t_tid, &mut { place })
    }
}
