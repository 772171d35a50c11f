//! Loading new tables through several connections, and still all or nothing.
//!
//! No other connection can write to a table that the snapshot's transaction has made. So helpers make a twin of it
//! in a schema of its own, which no other role may use. They fill it side by side, and build its indexes together.
//! Then the snapshot's transaction puts the twin in the table's place.
//!
//! A helper touches nothing but twins, so it never waits for that transaction. Twins belong to whoever has the turn
//! to copy: those of an attempt that failed or was cancelled are dropped at once, and those of a killed agent by
//! the next.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use futures_util::future::try_join_all;
use pg_cdc_protocol::ArticleId;
use tracing::{debug, warn};

use super::reading::could_not_copy;
use super::wait_for_turn;
use crate::Failure;
use crate::agent::ends::{APPLYING, Ends};
use crate::agent::schema::{Claim, Twin};
use crate::connection::Target;
use crate::copy::Progress;
use crate::copy::postgres::parts::those_that_open;
use crate::copy::postgres::relay::{Format, Inlet, relay};
use crate::name::{Quoted, list};
use crate::session::Session;

const PREFIX: &str = "pgcdc_loading_";

/// The largest. Each takes as many locks again in the snapshot's transaction.
const MOST_TWINS: usize = 100;

/// What the server's default is, sorts of a few million keys spill to disk.
const SORTING: &str = "SELECT set_config('maintenance_work_mem', greatest(setting::bigint, 256 * 1024)::text, true)
                       FROM pg_settings WHERE name = 'maintenance_work_mem'";

/// An event trigger could take a lock that the snapshot holds, and a publication would pass on rows of a twin.
const IS_UNWATCHED: &str = "
    SELECT to_json(NOT EXISTS (SELECT FROM pg_publication WHERE puballtables) AND NOT EXISTS (
        SELECT FROM pg_event_trigger
        WHERE evtenabled::text IN (
            'A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END)))";

/// The subscriber, while a snapshot has tables there that a rollback does not remove. Clones share it, so that whoever
/// cancels a delivery can clean up after it.
#[derive(Clone, Default)]
pub struct Staged(Rc<RefCell<Option<Target>>>);

impl Staged {
    /// For when they have been committed in their places.
    pub fn clear(&self) {
        self.0.take();
    }

    /// Drops them, once the snapshot's transaction has ended.
    pub async fn sweep(self) {
        let subscriber = self.0.borrow().clone();
        if let Some(subscriber) = subscriber {
            sweep(&subscriber, true).await;
            self.clear();
        }
    }
}

/// A table's share of a snapshot.
pub struct Load<'l> {
    pub claim: &'l Claim<'l>,
    /// Each is what a COPY reads.
    pub parts: Vec<String>,
    pub format: Format,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Staging<'l> {
    helpers: Vec<Session>,
    /// The largest first.
    twins: Vec<(&'l Load<'l>, Twin<'l>)>,
}

impl<'l> Staging<'l> {
    /// Makes a twin of each table that can have one.
    pub async fn begin(ends: &Ends, loads: &'l [Load<'l>], jobs: usize) -> Result<Self, Failure> {
        let subscriber = &ends.subscriber;
        if !leftovers(subscriber).await?.is_empty() {
            sweep(&ends.subscriber_address, false).await;
        }
        // A table whose rows are another's type cannot be exchanged.
        let types: Vec<_> = loads
            .iter()
            .flat_map(|load| &load.claim.definition.types)
            .map(|used| Quoted::qualified(&used.schema, &used.name))
            .collect();
        let is_candidate = |load: &&Load| {
            load.claim.is_new
                && load.claim.destination.owner.is_trusted
                && load.bytes > 0
                && load.claim.definition.types.is_empty()
                && !types.contains(&load.claim.destination.name)
        };
        let mut candidates: Vec<_> = loads.iter().filter(is_candidate).collect();
        // Such a value may name a table that helpers cannot see, and whose OID a twin would change.
        let names_objects = loads.iter().any(|load| load.claim.definition.names_objects());
        let is_possible = jobs > 1 && !candidates.is_empty() && !names_objects && !subscriber.is_pooled();
        if !is_possible || !subscriber.read(IS_UNWATCHED, &[]).await? {
            return Ok(Self::default());
        }
        candidates.sort_by_key(|load| Reverse(load.bytes));

        let helpers = those_that_open((0..jobs).map(|_| Session::connect(&ends.subscriber_address, APPLYING))).await;
        let (mut twins, attempt) = (Vec::new(), fastrand::u32(..));
        let Some(helper) = helpers.first() else { return Ok(Self::default()) };
        ends.staged.0.replace(Some(ends.subscriber_address.clone()));
        for load in candidates.into_iter().take(MOST_TWINS) {
            let twin = Twin::new(load.claim, format!("{PREFIX}{attempt:08x}_{}", load.claim.id.0));
            // It may need an extension or a collation that only the snapshot's transaction can see.
            if twin.can_replace(subscriber).await? && succeeds(helper, &twin.creation()).await? {
                twins.push((load, twin));
            }
        }
        Ok(Self { helpers, twins })
    }

    pub fn has(&self, load: &Load) -> bool {
        self.twins.iter().any(|(staged, _)| staged.claim.id == load.claim.id)
    }

    /// Pairs each reader with a helper, and has the pairs share out all parts. It returns the twins' numbers of rows.
    pub async fn fill(&self, readers: &[&Session], progress: &Progress) -> Result<HashMap<ArticleId, u64>, Failure> {
        let work = RefCell::new(
            self.twins.iter().flat_map(|(load, twin)| load.parts.chunks(1).map(move |part| (load, twin, part))),
        );
        let (next, rows) = (|| work.borrow_mut().next(), RefCell::new(HashMap::new()));
        let lane = async |reader: &Session, helper: &Session| {
            while let Some((Load { claim, parts, format, .. }, twin, part)) = next() {
                let is_only_part = parts.len() == 1;
                let inlet = Inlet::new(
                    &twin.name,
                    claim.destination.columns.iter().map(|column| &column.name),
                    *format,
                    is_only_part,
                );
                let copied = async {
                    helper.begin().await?;
                    // A twin that nobody has flushed is flushed by the commit that adopts it.
                    let emptying = if is_only_part { format!("TRUNCATE {}", twin.name) } else { String::new() };
                    helper.run(&format!("SET LOCAL synchronous_commit = off; {emptying}")).await?;
                    let (sent, _) = relay(&[reader], part, (helper, &inlet), progress).await?;
                    helper.commit().await.map(|()| sent)
                };
                let sent = copied.await.map_err(|failure| could_not_copy(failure, &claim.destination))?;
                *rows.borrow_mut().entry(claim.id).or_default() += sent;
            }
            Ok::<_, Failure>(())
        };
        try_join_all(readers.iter().zip(&self.helpers).map(|(reader, helper)| lane(reader, helper))).await?;
        Ok(rows.take())
    }

    /// Builds the twins' indexes, and puts each twin in its table's place.
    ///
    /// An index that a helper cannot build is left to the snapshot's transaction, which builds it or says why not.
    pub async fn finish(self, subscriber: &Session) -> Result<(), Failure> {
        let work = RefCell::new(self.twins.iter().flat_map(|(_, twin)| twin.indexes()));
        let next = || work.borrow_mut().next();
        let lane = async |helper: &Session| {
            while let Some(index) = next() {
                succeeds(helper, &format!("{SORTING}; {index}")).await?;
            }
            Ok::<_, Failure>(())
        };
        try_join_all(self.helpers.iter().map(lane)).await?;
        for helper in self.helpers {
            helper.close().await;
        }
        for (load, twin) in &self.twins {
            twin.adopt(subscriber).await.map_err(|failure| load.claim.destination.blame(failure, None))?;
        }
        Ok(())
    }
}

/// Runs DDL in a transaction of its own. Only an error that will pass is one here.
async fn succeeds(helper: &Session, sql: &str) -> Result<bool, Failure> {
    helper.begin().await?;
    let outcome = helper.try_to(&format!("SET LOCAL synchronous_commit = off; {sql}")).await?;
    helper.commit().await?;
    Ok(outcome.inspect_err(|failure| debug!("left to the snapshot's transaction: {failure:#}")).is_ok())
}

async fn leftovers(session: &Session) -> Result<Vec<String>, Failure> {
    let sql =
        "SELECT to_json(ARRAY(SELECT nspname FROM pg_namespace WHERE nspname ~ $1 AND pg_has_role(nspowner, 'USAGE')))";
    session.read(sql, &[&format!("^{PREFIX}[0-9a-f]{{8}}_[0-9]+$")]).await
}

/// Drops the twins of earlier attempts. Unless the caller has the turn to copy, it `must_wait` for it.
async fn sweep(subscriber: &Target, must_wait: bool) {
    let swept = async {
        let session = Session::connect(subscriber, &[APPLYING, &[("lock_timeout", "'5s'")]].concat()).await?;
        session.begin().await?;
        if must_wait {
            wait_for_turn(&session).await?;
        }
        let schemas = leftovers(&session).await?;
        if !schemas.is_empty() {
            session.run(&format!("DROP SCHEMA {} CASCADE", list(schemas.iter().map(|name| Quoted::new(name))))).await?;
        }
        session.commit().await?;
        session.close().await;
        Ok::<_, Failure>(())
    };
    if let Err(failure) = swept.await {
        warn!("the subscriber's schemas {PREFIX}* are left for the next snapshot to drop: {failure:#}");
    }
}
