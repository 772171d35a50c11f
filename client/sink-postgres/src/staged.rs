//! The staging tables that a snapshot leaves on a subscriber outside its transaction, and dropping them.
//!
//! They belong to whoever has the lock for copying. Those of an attempt that failed or was cancelled are dropped at
//! once, and those of a killed agent by the next.

use std::cell::RefCell;
use std::rc::Rc;

use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result};
use tracing::{info, warn};

/// Of their schemas' names.
pub const PREFIX: &str = "pgcdc_loading_";

/// Copies into one database take turns, since they may need the same schemas and types. "pgcdc" in ASCII.
const COPY_LOCK: i64 = 0x70_67_63_64_63;

/// The settings of a session that writes to a subscriber.
pub const APPLYING: &[(&str, &str)] = &[
    ("session_replication_role", "'replica'"),
    // A commit is flushed, unless it says otherwise.
    ("synchronous_commit", "pg_catalog.replace(pg_catalog.current_setting('synchronous_commit'), 'off', 'local')"),
];

/// The subscriber, while a snapshot has tables there that a rollback does not remove. Clones share it, so that whoever
/// cancels a delivery can clean up after it.
#[derive(Clone, Default)]
pub struct Staged(Rc<RefCell<Option<Target>>>);

impl Staged {
    pub fn expect(&self, subscriber: &Target) {
        self.0.replace(Some(subscriber.clone()));
    }

    /// For when they have been committed in their places.
    pub fn clear(&self) {
        self.0.take();
    }

    /// Drops them, once the snapshot's transaction has ended.
    pub async fn sweep(&self) {
        let subscriber = self.0.borrow().clone();
        if let Some(subscriber) = subscriber {
            sweep(&subscriber, true).await;
            self.clear();
        }
    }
}

/// Takes that lock, until the open transaction ends.
pub async fn lock_for_copying(subscriber: &Session) -> Result<()> {
    if !subscriber.read(&format!("SELECT to_json(pg_try_advisory_xact_lock({COPY_LOCK}))"), &[]).await? {
        info!("waiting for another copy into this subscriber");
        subscriber.run(&format!("SELECT pg_advisory_xact_lock({COPY_LOCK})")).await?;
    }
    Ok(())
}

/// The same for a transaction that may have written to tables which other subscriptions feed too. Whoever has the lock
/// may be waiting for those, so it is rolled back before it waits.
pub async fn take_turn(subscriber: &Session) -> Result<()> {
    if subscriber.read(&format!("SELECT to_json(pg_try_advisory_xact_lock({COPY_LOCK}))"), &[]).await? {
        return Ok(());
    }
    subscriber.roll_back().await?;
    subscriber.begin().await?;
    lock_for_copying(subscriber).await?;
    Err(Error::restart("another subscription was altering or copying a table"))
}

pub async fn leftovers(session: &Session) -> Result<Vec<String>> {
    let sql =
        "SELECT to_json(ARRAY(SELECT nspname FROM pg_namespace WHERE nspname ~ $1 AND pg_has_role(nspowner, 'USAGE')))";
    session.read(sql, &[&format!("^{PREFIX}[0-9a-f]{{8}}_[0-9]+$")]).await
}

/// Drops the staging tables of earlier attempts. Unless the caller has the lock for copying, it `must_wait` for it.
pub async fn sweep(subscriber: &Target, must_wait: bool) {
    let swept = async {
        let session = Session::connect(subscriber, &[APPLYING, &[("lock_timeout", "'5s'")]].concat()).await?;
        session.begin().await?;
        if must_wait {
            lock_for_copying(&session).await?;
        }
        let schemas = leftovers(&session).await?;
        if !schemas.is_empty() {
            session.run(&format!("DROP SCHEMA {} CASCADE", list(schemas.iter().map(|name| Quoted::new(name))))).await?;
        }
        session.commit().await?;
        session.close().await;
        Ok::<_, Error>(())
    };
    if let Err(error) = swept.await {
        warn!("the subscriber's schemas {PREFIX}* are left for the next snapshot to drop: {error:#}");
    }
}
