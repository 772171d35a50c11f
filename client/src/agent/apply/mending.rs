//! Schema changes, and copying a table again in the midst of the stream.
//!
//! # Why a second copy shows no state that the publisher did not commit
//!
//! A table that must be copied again is *stale* from that point of the stream. The copy can only be of today, so
//! the subscriber's transaction is *held* open: the other tables are brought up to today in it, the stale ones are
//! copied under a snapshot, and the stream goes on, by that snapshot's xids, until it has passed all that the
//! snapshot sees. Only then comes the commit, and readers go from one whole state to another.
//!
//! Nothing of this is stored. After a crash, the stream leads to the same hold again.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, Transaction};
use serde::Deserialize;
use tracing::{info, warn};

use super::Applier;
use super::ordered::Prepared;
use super::sets::Run;
use crate::Failure;
use crate::agent::distributor::{Article, Decision, Note};
use crate::agent::position::Sight;
use crate::agent::schema::{Definition, Fills, Purpose, Replica, refuse_second_feeder};
use crate::agent::snapshot;

#[derive(Default)]
pub struct Hold {
    /// The transaction that started it, if one did.
    cause: Option<Lsn>,
    stale: BTreeMap<ArticleId, Stale>,
    copied: HashMap<ArticleId, Sight>,
}

struct Stale {
    reason: String,
    /// Of its last definition in the stream.
    version: u32,
}

/// What an `Alter` entry holds. There is no definition for an article that has left.
#[derive(Deserialize)]
struct Change {
    version: u32,
    definition: Option<Definition>,
    #[serde(default)]
    fills: Fills,
}

impl Hold {
    pub fn has_copied(&self, id: ArticleId, transaction: Transaction) -> bool {
        self.copied.get(&id).is_some_and(|sight| sight.sees(transaction))
    }
}

impl Applier<'_> {
    pub fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    /// Each with the version of its last definition.
    pub fn stale(&self) -> Vec<(ArticleId, u32)> {
        self.hold.iter().flat_map(|hold| &hold.stale).map(|(&id, stale)| (id, stale.version)).collect()
    }

    pub(super) fn is_stale(&self, id: ArticleId) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.stale.contains_key(&id))
    }

    /// Starts a hold for the articles that `cdc.reinitialize_subscription()` has named.
    pub async fn take_requests(&mut self) -> Result<(), Failure> {
        let requests = self.standing.requests.iter().filter(|&(&id, request)| self.replica.lacks(id, request));
        for id in requests.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.begin().await?;
            self.mark_stale(id, "it was reinitialized")?;
        }
        Ok(())
    }

    pub(super) fn mark_stale(&mut self, id: ArticleId, reason: &str) -> Result<(), Failure> {
        self.refuse_under_limit()?;
        // Should the copy fail, all before this transaction must have been applied.
        if let (None, Some(last)) = (&self.hold, self.open.as_ref().and_then(|open| open.last)) {
            self.memory.commit_at = last.lsn;
            return Err(Failure::again("a table is to be copied, so what came before is committed first"));
        }
        let (cause, version) = (self.current.map(|current| current.lsn), self.replica.version(id).unwrap_or(0));
        let hold = self.hold.get_or_insert_with(|| Hold { cause, ..Hold::default() });
        hold.stale.entry(id).or_insert_with(|| Stale { reason: reason.into(), version });
        Ok(())
    }

    /// As `table_to_change`, for a table that is to lose all its rows, or those that meet a `condition`.
    pub(super) async fn table_to_empty(
        &mut self,
        id: ArticleId,
        condition: Option<&str>,
        run: &mut Run<'_>,
    ) -> Result<Option<Rc<Prepared>>, Failure> {
        self.replica.own_rows.expect_removals(id);
        let Some(table) = self.table_to_change(id, run).await? else { return Ok(None) };
        self.finish(run).await?;
        // Release 0.1.0 let a second publisher in.
        self.ends.subscriber.run("SET LOCAL ROLE NONE").await?;
        refuse_second_feeder(self.ends, &Vec::from_iter(self.replica.definition(id))).await?;
        let saved = self.replica.before_removal(&self.ends.subscriber, id, condition).await;
        saved.map(|()| Some(table.clone())).map_err(|failure| table.destination.blame(failure, None))
    }

    /// For a repair, which has left a table with just the publisher's `rows`.
    pub fn note_repair(&mut self, id: ArticleId, rows: u64) {
        self.replica.own_rows.set_count(id, Some(rows));
    }

    fn refuse_under_limit(&self) -> Result<(), Failure> {
        self.limit.as_ref().map_or(Ok(()), |_| Err(Failure::again("a table is being altered or copied")))
    }

    fn note(&mut self, event: &'static str, table: String, message: String) {
        let lsn = self.current.map(|current| current.lsn);
        if let Some(open) = &mut self.open {
            open.notes.push(Note { table: Some(table), ..Note::new(event, message, lsn) });
        }
    }

    /// Statements name types and tables, and any of them may be about to change.
    async fn prepare_for_ddl(&mut self) -> Result<(), Failure> {
        self.articles.values_mut().for_each(|article| article.prepared = None);
        self.ends.subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await
    }

    pub(super) async fn alter(&mut self, id: ArticleId, change: &str) -> Result<(), Failure> {
        self.refuse_under_limit()?;
        let change: Change = serde_json::from_str(change).map_err(|error| FormatError::Malformed(error.to_string()))?;
        // Under snapshot => false, the subscriber can start with a definition that its first transaction made.
        if self.replica.version(id).is_some_and(|version| version >= change.version) {
            return Ok(());
        }
        let subscriber = &self.ends.subscriber;
        let table =
            change.definition.as_ref().or(self.replica.definition(id)).map(Definition::shown).unwrap_or_default();
        self.prepare_for_ddl().await?;

        // Skipping gives up the rows. A schema change is still made if it can be, since all later rows need it.
        let before: Option<Replica> = (self.decision() == Some(Decision::Skip)).then(|| self.replica.clone());
        if before.is_some() {
            subscriber.run("SAVEPOINT skipping").await?;
        }
        match (self.carry_out(id, &change, &table).await, before) {
            (Ok(()), None) => {}
            (Ok(()), Some(_)) => subscriber.run("RELEASE skipping").await?,
            (Err(failure), Some(before)) if !failure.is_transient() => {
                subscriber.run("ROLLBACK TO skipping; RELEASE skipping").await?;
                warn!("{failure}");
                self.replica = before;
                change.definition.iter().for_each(|new| self.replica.record(id, change.version, new));
                self.note("schema", table.clone(), format!("left out a schema change of {table}"));
            }
            (Err(failure), _) if failure.is_transient() => return Err(failure),
            (Err(failure), _) => return Err(failure.context(format_args!("could not alter {table}")).in_table(table)),
        }
        Point::Altered.pass();
        subscriber.run("SET LOCAL enable_seqscan = off").await
    }

    async fn carry_out(&mut self, id: ArticleId, change: &Change, table: &str) -> Result<(), Failure> {
        let (ends, version) = (self.ends, change.version);
        let Some(new) = &change.definition else {
            self.hold.iter_mut().for_each(|hold| drop(hold.stale.remove(&id)));
            if self.replica.definition(id).is_some() {
                self.note("schema", table.into(), format!("{table} has left the publication, and stays as it is"));
            }
            return self.replica.release(&ends.subscriber, id).await;
        };

        if self.replica.definition(id).is_none() && !self.is_stale(id) {
            let requests = HashMap::new();
            for claim in self.replica.claim(ends, &[(id, version, new)], Purpose::Copy(Lsn(0)), &requests).await? {
                self.replica.finish(&ends.subscriber, &claim, None, &requests).await?;
            }
            self.note("schema", table.into(), format!("{table} has joined the publication"));
        } else if !self.is_stale(id) {
            match self.replica.alter(ends, (id, version), new, &change.fills).await? {
                Some(reason) => self.mark_stale(id, &reason)?,
                None => self.note("schema", table.into(), format!("altered {table}")),
            }
        }
        if let Some(stale) = self.hold.as_mut().and_then(|hold| hold.stale.get_mut(&id)) {
            stale.version = version;
            self.replica.keep_up(ends, id, new).await?;
        }
        Ok(())
    }

    /// Replaces the rows of the stale tables, which are `articles`, between two transactions of the stream.
    pub async fn copy(&mut self, articles: &[Article]) -> Result<(), Failure> {
        let Some(mut hold) = self.hold.take() else { return Ok(()) };
        for (article, stale) in articles.iter().zip(hold.stale.values()) {
            info!("copying {}, because {}", article.definition.shown(), stale.reason);
        }
        self.prepare_for_ddl().await?;
        snapshot::wait_for_turn(&self.ends.subscriber).await?;
        let purpose = Purpose::Copy(self.last_begun().max(self.position.applied_lsn));
        let loaded = snapshot::load(self.ends, &mut self.replica, articles, purpose, &self.standing.requests).await;
        let (meeting, rows, report) = loaded.map_err(|failure| failure.at(hold.cause))?;
        self.ends.subscriber.run("SET LOCAL enable_seqscan = off").await?;

        for (article, (id, stale)) in articles.iter().zip(std::mem::take(&mut hold.stale)) {
            let (table, rows) = (article.definition.shown(), rows.get(&id).unwrap_or(&0));
            self.note("copy", table.clone(), format!("copied {rows} rows of {table}, because {}", stale.reason));
            hold.copied.insert(id, meeting.sight.clone());
        }
        if let Some(note) = self.open.as_mut().and_then(|open| open.notes.last_mut()) {
            note.copy = Some(report);
        }
        self.hold = Some(hold);
        Point::CopiedAgain.pass();
        Ok(())
    }
}
