//! Notifications that the log reader sends on behalf of a transaction that has committed.
//!
//! `sql/3-sources/reader/notifications.sql` says why. Agents also look every few seconds, so one that is lost only
//! delays them.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

use crate::postgres::field::Field;
use crate::postgres::{shared, spi, worker};

thread_local! {
    /// The publications that this transaction has news of.
    static DEFERRED: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) };
}

pub fn defer(publication: i32) {
    DEFERRED.with_borrow_mut(|deferred| {
        if !deferred.contains(&publication) {
            deferred.push(publication);
        }
    });
}

/// Posts what a transaction has deferred, if it has committed. True if there was any.
pub fn end_transaction(is_committed: bool) -> bool {
    DEFERRED.with_borrow_mut(|deferred| {
        let is_posted = is_committed && !deferred.is_empty();
        if is_posted {
            post(deferred);
        }
        deferred.clear();
        is_posted
    })
}

pub fn post(publications: &[i32]) {
    let (Some(places), database) = (shared::mailbox(), worker::database().to_u32()) else { return };
    for publication in publications.iter().map(|id| id.cast_unsigned()) {
        let place = database.wrapping_mul(37).wrapping_add(publication) as usize % places.len();
        places[place].store(u64::from(database) << 32 | u64::from(publication), SeqCst);
    }
}

/// The notifications that were posted for this database.
pub struct Posted(Vec<i32>);

impl Posted {
    pub fn take() -> Option<Self> {
        let database = u64::from(worker::database().to_u32());
        let own = shared::mailbox()?.iter().filter_map(|place| {
            place.fetch_update(SeqCst, SeqCst, |letter| (letter >> 32 == database).then_some(0)).ok()
        });
        let publications: Vec<_> = own.map(|letter| letter as i32).collect();
        (!publications.is_empty()).then_some(Self(publications))
    }

    /// In a transaction that writes nothing else.
    pub fn send(self) {
        spi::query(c"SELECT cdc_internal.send_notifications($1)", &[Field::Integers(&self.0)]);
    }
}
