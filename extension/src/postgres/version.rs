//! The calls that differ between versions of PostgreSQL, each with one signature.

pub(super) use self::calls::*;

#[cfg(feature = "pg15")]
mod calls {
    use std::ffi::CStr;
    use std::ptr::null_mut;

    pub use pgrx::pg_sys::pqsignal;
    use pgrx::pg_sys::{self, Buffer, EState, Oid, Relation, ResultRelInfo, TupleTableSlot};

    unsafe extern "C-unwind" {
        fn _bt_get_endpoint(index: Relation, level: u32, rightmost: bool, snapshot: pg_sys::Snapshot) -> Buffer;
    }

    pub unsafe fn last_leaf(index: Relation) -> Buffer {
        // SAFETY: as for the function that is called.
        unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| _bt_get_endpoint(index, 0, true, null_mut())) }
    }

    pub unsafe fn insert_index_entries(table: *mut ResultRelInfo, row: *mut TupleTableSlot, executor: *mut EState) {
        // SAFETY: as above.
        unsafe { pg_sys::ExecInsertIndexTuples(table, row, executor, false, false, null_mut(), null_mut()) };
    }

    pub unsafe fn acquire_slot(name: &CStr) {
        // SAFETY: as above.
        unsafe { pg_sys::ReplicationSlotAcquire(name.as_ptr(), true) }
    }

    pub unsafe fn owns_database(database: Oid) -> bool {
        // SAFETY: as above.
        unsafe { pg_sys::pg_database_ownercheck(database, pg_sys::GetUserId()) }
    }
}

#[cfg(feature = "pg18")]
mod calls {
    use std::ffi::CStr;
    use std::ptr::null_mut;

    pub use pgrx::pg_sys::pqsignal_be as pqsignal;
    use pgrx::pg_sys::{self, Buffer, EState, Oid, Relation, ResultRelInfo, TupleTableSlot};

    unsafe extern "C-unwind" {
        fn _bt_get_endpoint(index: Relation, level: u32, rightmost: bool) -> Buffer;
    }

    pub unsafe fn last_leaf(index: Relation) -> Buffer {
        // SAFETY: as for the function that is called.
        unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| _bt_get_endpoint(index, 0, true)) }
    }

    pub unsafe fn insert_index_entries(table: *mut ResultRelInfo, row: *mut TupleTableSlot, executor: *mut EState) {
        // SAFETY: as above.
        unsafe { pg_sys::ExecInsertIndexTuples(table, row, executor, false, false, null_mut(), null_mut(), false) };
    }

    pub unsafe fn acquire_slot(name: &CStr) {
        // SAFETY: as above.
        unsafe { pg_sys::ReplicationSlotAcquire(name.as_ptr(), true, true) }
    }

    pub unsafe fn owns_database(database: Oid) -> bool {
        // SAFETY: as above.
        unsafe { pg_sys::object_ownercheck(pg_sys::DatabaseRelationId, database, pg_sys::GetUserId()) }
    }
}
