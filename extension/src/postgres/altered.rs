//! What this transaction has altered since an event trigger last looked. A command does not name all that it reaches.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use pgrx::pg_sys::{self, Datum, Oid};

/// `ConstraintRelationId`.
const CONSTRAINTS: u32 = 2606;

#[derive(Default)]
struct Altered {
    /// Each was invalidated while we had it locked for DDL.
    relations: BTreeSet<u32>,
    dropped_temporary: BTreeSet<u32>,
    /// Each has lost a constraint.
    domains: Vec<Oid>,
}

thread_local! {
    static ALTERED: RefCell<Altered> = RefCell::default();
    /// False where the library has been loaded in the midst of the command.
    static IS_COMPLETE: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn install(is_preloading: bool) {
    IS_COMPLETE.set(is_preloading);
    // SAFETY: the callback stays loaded for good.
    unsafe { pg_sys::CacheRegisterRelcacheCallback(Some(on_invalidation), Datum::null()) };
}

/// Whether this transaction holds a stronger lock on the relation than queries take.
pub(super) fn is_locked_for_ddl(relation: Oid) -> bool {
    // SAFETY: looks in the backend's own table of locks, for any OID.
    unsafe { pg_sys::CheckRelationOidLockedByMe(relation, pg_sys::ShareUpdateExclusiveLock as i32, true) }
}

/// A reset of the whole cache has no OID. It can be passed over, since our own commands' messages are never lost.
#[pgrx::pg_guard]
extern "C-unwind" fn on_invalidation(_unused: Datum, relation: Oid) {
    if relation != Oid::INVALID && is_locked_for_ddl(relation) {
        ALTERED.with_borrow_mut(|altered| altered.relations.insert(relation.to_u32()));
    }
}

fn is_temporary(relation: Oid) -> bool {
    // SAFETY: inside a transaction. A relation that is gone has no schema.
    unsafe { pg_sys::isTempOrTempToastNamespace(pg_sys::get_rel_namespace(relation)) }
}

/// Notes what the catalog will no longer tell of an object that is about to be dropped.
#[pgrx::pg_guard]
pub(super) extern "C-unwind" fn before_drop(class: Oid, object: Oid) {
    if class == pg_sys::RelationRelationId && is_temporary(object) {
        ALTERED.with_borrow_mut(|altered| altered.dropped_temporary.insert(object.to_u32()));
    } else if class.to_u32() == CONSTRAINTS {
        let (cache, none) = (pg_sys::SysCacheIdentifier::CONSTROID as i32, Datum::null());
        // SAFETY: inside a transaction. That cache has one key, and the column holds an OID.
        let domain = unsafe {
            let column = pg_sys::get_attnum(class, c"contypid".as_ptr());
            pg_sys::GetSysCacheOid(cache, column, object.into(), none, none, none)
        };
        ALTERED.with_borrow_mut(|altered| altered.domains.extend((domain != Oid::INVALID).then_some(domain)));
    }
}

/// The relations, other than temporary ones. `None` where they are not known.
pub(super) fn relations() -> Option<Vec<Oid>> {
    // Looking into the catalog can bring invalidations, so nothing is borrowed meanwhile.
    let mut relations: Vec<_> = ALTERED
        .with_borrow(|altered| altered.relations.difference(&altered.dropped_temporary).map(|&id| id.into()).collect());
    relations.retain(|&relation| is_locked_for_ddl(relation) && !is_temporary(relation));
    IS_COMPLETE.get().then_some(relations)
}

/// False only where the relation is known not to be among them.
pub(super) fn may_include(relation: Oid) -> bool {
    let is_listed = ALTERED.with_borrow(|altered| altered.relations.contains(&relation.to_u32()));
    (is_listed || !IS_COMPLETE.get()) && is_locked_for_ddl(relation)
}

pub(super) fn domains() -> Vec<Oid> {
    ALTERED.with_borrow(|altered| altered.domains.clone())
}

/// For when an event trigger has dealt with all of it, and for the end of a transaction.
pub(super) fn forget() {
    ALTERED.take();
    IS_COMPLETE.set(true);
}
