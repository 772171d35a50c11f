//! Our replication slots.

use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};

use pgrx::pg_sys::{self, Oid};

use super::{shared, version};

/// `ReplicationSlotControlLock`, from lwlocknames.h of every version.
const SLOT_CONTROL_LOCK: usize = 37;

/// As `cdc_internal.slot_name()`.
pub(super) fn name(database: Oid) -> CString {
    CString::new(format!("pg_cdc_{}", database.to_u32())).unwrap_or_default()
}

/// The slot's folder. PostgreSQL removes the files there whose names start with "xid" whenever decoding starts.
pub fn folder(database: Oid) -> PathBuf {
    Path::new("pg_replslot").join(&*name(database).to_string_lossy())
}

/// For each of the server's slots, the database that it enables, if it is ours and ready.
pub fn enabled_databases() -> Vec<Option<Oid>> {
    // SAFETY: the array has one slot per reader state, and the lock keeps `in_use`, name and database still.
    unsafe {
        let lock = &raw mut (*pg_sys::MainLWLockArray.add(SLOT_CONTROL_LOCK)).lock;
        pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_SHARED);
        let databases = (0..shared::readers().len())
            .map(|index| {
                let slot =
                    (&raw const (*pg_sys::ReplicationSlotCtl).replication_slots).cast::<pg_sys::ReplicationSlot>();
                let slot = slot.add(index);
                let database = (*slot).data.database;
                let is_ours = (*slot).in_use
                    && (*slot).data.persistency == pg_sys::ReplicationSlotPersistency::RS_PERSISTENT
                    && CStr::from_ptr((&raw const (*slot).data.name).cast()) == name(database).as_c_str();
                (is_ours && database != Oid::INVALID).then_some(database)
            })
            .collect();
        pg_sys::LWLockRelease(lock);
        databases
    }
}

/// Drops a database's slot, once nobody uses it.
pub fn drop(database: Oid) {
    // SAFETY: this process holds no slot.
    unsafe { pg_sys::ReplicationSlotDrop(name(database).as_ptr(), false) };
}

/// It fails with 55006 while someone uses the slot.
pub(super) fn mark_for_failover(database: Oid, failover: bool) {
    // SAFETY: this process holds no slot.
    unsafe { version::mark_for_failover(&name(database), failover) };
}
