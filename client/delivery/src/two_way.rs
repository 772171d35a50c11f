//! Delivery to a *node*: a subscriber that takes writes of its own, and those of further nodes through other agents.
//!
//! The publisher's queue has its own transactions, and the *echoes* of those that it has applied for others. The rows of
//! an echo are passed over, since the subscriber made them or gets them from where they were made. An echo also says
//! how much of others' changes the publisher has *seen*. Its later transactions may build on those, so they wait until
//! the subscriber has them too. That cannot deadlock: what they wait for was committed before them.
//!
//! A `resync` would hold its locks through such waits. So a node's table is copied in a transaction of its own, just
//! before the one that calls for it, and the sink remembers which changes the copy has.

use std::rc::Rc;
use std::time::Duration;

use pg_cdc_protocol::documents::{Event, NodeId, Note, SchemaChange, VersionVector};
use pg_cdc_protocol::{ArticleId, Lsn, Transaction};
use pgcdc_error::{Error, Result, Retry, SqlState};
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::apply::Applier;
use crate::authors::Authors;
use crate::sink::{Loaded, Sink};
use crate::snapshot;
use crate::source::Source;

/// After so long a wait in which the subscriber has got nothing of what it lacks, that is reported.
const PATIENCE: Duration = Duration::from_secs(3);

/// A reason for a copy.
pub const TRUNCATED: &str = "it was truncated";

/// What a node was last found to have.
#[derive(Default)]
pub struct Clocks {
    /// `None` until it has a two-way subscription of its own.
    pub id: Option<NodeId>,
    /// Of the others' changes.
    pub vector: VersionVector,
}

/// What decides a conflict with a change.
#[derive(Clone)]
pub struct Stamp {
    /// Its transaction, with a commit time that is never before an earlier one's.
    pub transaction: Transaction,
    /// What its node had of the others' changes by then.
    pub seen: Rc<VersionVector>,
}

impl<K: Sink> Applier<'_, K> {
    /// As `begin`, for a transaction that must wait for other nodes' changes, or for a copy.
    pub async fn prepare(&mut self) -> Result<()> {
        if self.tracker.may_commit() {
            self.commit().await?;
        }
        self.await_others().await?;
        self.copy_at_once(self.tracker.last_begun()).await?;
        self.begin().await
    }

    async fn await_others(&mut self) -> Result<()> {
        let (mut reached, mut since) = (None, Instant::now());
        loop {
            let clocks = self.tracker.node.insert(self.sink.clocks().await?);
            let Some(lacking) = self.tracker.seen.ahead_of(&clocks.vector, clocks.id.as_ref()) else { return Ok(()) };
            let now = clocks.vector.0.iter().filter(|clock| clock.node == lacking.node).map(|clock| clock.lsn).max();
            if std::mem::replace(&mut reached, now) != now {
                since = Instant::now();
            }
            if since.elapsed() > PATIENCE || self.tracker.limit.is_some() {
                let message = format!(
                    "the next transaction may build on changes that the publisher got through another node's \
                     subscription {:?}, and the subscriber lacks those",
                    lacking.name
                );
                let hint = "That node needs a running two-way subscription to this subscriber. If it is gone for good, \
                            reinitialize this subscription.";
                let retry = if self.tracker.limit.is_some() { Retry::Soon } else { Retry::Later };
                return Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .remedy(hint)
                    .retry_as(retry));
            }
            sleep(Duration::from_millis(1) + since.elapsed() / 8).await;
        }
    }

    /// For tables whose rows the current transaction has changed without naming them.
    pub async fn replace(&mut self, ids: Vec<ArticleId>, reason: &str) -> Result<()> {
        let mut outcome = Ok(());
        for id in ids {
            let Some(((_, table), transaction)) = self.tracker.tables.get(&id).zip(self.tracker.current) else {
                continue;
            };
            if !self.sink.has_copy(table, transaction).await? {
                outcome = self.tracker.mark_stale(id, reason);
            }
        }
        outcome
    }

    /// Whether a copy from another node has brought a schema change of the current transaction.
    pub async fn is_copied(&mut self, change: &SchemaChange) -> Result<bool> {
        match change.definition.as_ref().zip(self.tracker.current).filter(|_| self.tracker.node.is_some()) {
            Some((definition, transaction)) => self.sink.has_copy(&definition.table(), transaction).await,
            None => Ok(false),
        }
    }

    /// Makes the copies that are due before the transaction at `lsn`, and commits them.
    pub async fn copy_at_once(&mut self, lsn: Lsn) -> Result<()> {
        let due = self.tracker.memory.copies.get(&lsn).cloned().unwrap_or_default();
        if due.is_empty() {
            return Ok(());
        }
        self.tracker.refuse_under_limit()?;
        let mut articles = self.source.articles().await?;
        articles.retain(|article| due.contains_key(&article.id));
        let departed = due.keys().filter(|&&id| articles.iter().all(|article| article.id != id));
        self.tracker.memory.departed.extend(departed);
        if !articles.is_empty() {
            self.begin().await?;
            let reasons = articles.iter().filter_map(|it| Some((it.id, it.definition.shown(), due.get(&it.id)?)));
            reasons.clone().for_each(|(_, table, reason)| info!("copying {table}, because {reason}"));
            due.iter().filter(|(_, reason)| *reason == TRUNCATED).for_each(|(&id, _)| self.sink.expect_emptied(id));
            let reached = Some(lsn.max(self.tracker.position.applied_lsn));
            let loaded = snapshot::copy(self.source, self.sink, &articles, &self.tracker.state.requests, reached).await;
            let Loaded { rows, report, .. } = loaded.map_err(|error| error.at((lsn != Lsn(0)).then_some(lsn)))?;
            let mut report = Some(report);
            for (id, table, reason) in reasons {
                let message = format!("copied {} rows of {table}, because {reason}", rows.get(&id).unwrap_or(&0));
                self.note(id, table, Note { copy: report.take(), ..Note::new(Event::Copy, message, None) });
            }
            self.tracker.open.iter_mut().for_each(|open| open.authors = Authors::Unknown);
            self.commit().await?;
        }
        self.tracker.memory.copies.remove(&lsn);
        Ok(())
    }
}
