//! Applying the stream to a subscriber.
//!
//! This file decides what to apply and when to commit; `ordered` sends the rows, and `mending` deals with what is
//! not rows. A commit falls only at the end of a source transaction, so the subscriber shows no state but one that
//! the publisher committed. Many source transactions share one, but none waits for more to be fetched.

mod mending;
mod ordered;
mod statements;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use pg_cdc_protocol::segment::{Command, Entry, Segment};
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, Table, Transaction};

use self::mending::Hold;
use self::ordered::{Pipeline, Prepared};
use super::destination::Destination;
use super::distributor::{ArticleReport, Decision, Note, Standing, Tally};
use super::ends::Ends;
use super::position::{Position, Sight};
use super::schema::Replica;
use crate::Failure;

/// A commit is due after this many commands. A row's dead versions cannot be pruned before it, so a row that
/// every transaction updates gets slower to find with each one that shares the commit.
const COMMANDS_PER_COMMIT: u64 = 2000;

/// What one attempt at a delivery leaves to the next.
#[derive(Default)]
pub struct Memory {
    /// What the subscriber is known to have committed.
    pub flushed: Option<Lsn>,
    /// What it has committed and the distributor has not been told.
    pub tally: Tally,
    pub notes: Vec<Note>,
    pub reports: Vec<ArticleReport>,
    /// Up to here each transaction has a commit of its own and each row a statement, so that an error
    /// names the very row, with all before its transaction applied.
    pub careful_until: Lsn,
    /// Every transaction is forced through, as if a person had said so.
    pub overwrites_all: bool,
    /// The transaction after this one starts a hold.
    commit_at: Lsn,
    /// The articles on which a transaction could not be forced through row by row.
    to_copy: BTreeSet<(Lsn, ArticleId)>,
}

pub struct Applier<'c> {
    ends: &'c Ends,
    pub memory: &'c mut Memory,
    position: Position,
    replica: Replica,
    standing: Standing,
    articles: HashMap<ArticleId, Article>,
    /// The transaction that is being read, or was last.
    current: Option<Transaction>,
    is_inside: bool,
    /// While the subscriber is in a transaction.
    open: Option<Open>,
    hold: Option<Hold>,
    /// For a comparison: apply only what this sees, and leave the commit to the caller.
    limit: Option<Sight>,
    has_committed: bool,
}

/// What the subscriber's open transaction has.
#[derive(Default)]
struct Open {
    /// The last of the source transactions, with none left out before it.
    last: Option<Transaction>,
    has_left_out: bool,
    pinned: HashSet<ArticleId>,
    tally: Tally,
    notes: Vec<Note>,
}

/// An article as the stream last described it. Its table is looked up when there is something to apply.
struct Article {
    description: Vec<u8>,
    table: Table,
    prepared: Option<Rc<Prepared>>,
}

impl<'c> Applier<'c> {
    pub fn new(
        ends: &'c Ends,
        memory: &'c mut Memory,
        position: Position,
        replica: Replica,
        standing: Standing,
    ) -> Self {
        memory.flushed = Some(position.applied_lsn);
        let (articles, current, open, hold, limit) = Default::default();
        Self {
            ends,
            memory,
            position,
            replica,
            standing,
            articles,
            current,
            is_inside: false,
            open,
            hold,
            limit,
            has_committed: false,
        }
    }

    /// Goes on in a transaction that has seized the position, towards the very state that `sight` shows.
    pub fn limit_to(&mut self, sight: Sight) {
        (self.limit, self.open) = (Some(sight), Some(Open::default()));
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    pub fn has_committed(&self) -> bool {
        self.has_committed
    }

    pub fn uncommitted_commands(&self) -> u64 {
        self.open.as_ref().map_or(0, |open| open.tally.commands)
    }

    /// After an error, the transaction at fault is this one or an earlier one.
    pub fn last_begun(&self) -> Lsn {
        self.current.map_or(Lsn(0), |transaction| transaction.lsn)
    }

    /// The last transaction that has been read, unless another has been begun.
    pub fn reached(&self) -> Option<Lsn> {
        (!self.is_inside).then(|| self.last_begun().max(self.position.applied_lsn))
    }

    /// Applies stored segments. A transaction that goes on past the last is left open for the next call.
    pub async fn apply(&mut self, segments: &[Vec<u8>]) -> Result<(), Failure> {
        let Some(last) = segments.last() else { return Ok(()) };
        let commit_at = Segment::heads(last)?.1.complete_lsn;
        for segment in segments {
            if let Err(failure) = self.apply_segment(&Segment::decode(segment)?, commit_at).await {
                if failure.is_transient() {
                    return Err(failure);
                }
                self.memory.careful_until = self.memory.careful_until.max(self.last_begun());
                return Err(failure.of_transaction(self.last_begun()));
            }
        }
        Ok(())
    }

    async fn apply_segment(&mut self, segment: &Segment, commit_at: Lsn) -> Result<(), Failure> {
        let ends = self.ends;
        let mut pipeline = Pipeline::new(&ends.subscriber);
        for entry in segment.entries() {
            match entry? {
                Entry::Transaction(transaction) => {
                    (self.current, self.is_inside) = (Some(transaction), true);
                    if transaction.lsn > self.position.applied_lsn {
                        self.begin().await?;
                    }
                }
                Entry::Table(article, description) => self.describe(article, description)?,
                Entry::Command(article, command) => self.change_row(article, command, &mut pipeline).await?,
                Entry::Truncate(articles) => {
                    let (mut ids, mut tables) = (Vec::new(), Vec::new());
                    for id in articles {
                        if let Some(table) = self.table_to_change(id, &mut pipeline).await? {
                            ids.push(id);
                            tables.push(table);
                        }
                    }
                    pipeline.truncate(&tables, self.replica.is_referred_to(&ids)).await?;
                }
                Entry::Remove(article, condition) => {
                    if let Some(table) = self.table_to_change(article, &mut pipeline).await? {
                        pipeline.remove(&table, condition).await?;
                    }
                }
                Entry::Gap(article, reason) if self.is_wanted(article)? => self.mark_stale(article, reason)?,
                Entry::Alter(article, change) if self.is_wanted(article)? => {
                    pipeline.finish().await?;
                    self.alter(article, change).await?;
                    pipeline = Pipeline::new(&ends.subscriber);
                }
                Entry::Gap(..) | Entry::Alter(..) | Entry::Tracer(_) => {}
                Entry::Commit => {
                    if self.end_transaction(commit_at) {
                        pipeline.finish().await?;
                        if self.hold.is_none() && self.limit.is_none() {
                            self.commit().await?;
                            pipeline = Pipeline::new(&ends.subscriber);
                        }
                    }
                }
            }
        }
        pipeline.finish().await
    }

    async fn begin(&mut self) -> Result<(), Failure> {
        if self.open.is_none() {
            self.position.begin(&self.ends.subscriber).await?;
            self.open = Some(Open::default());
        }
        Ok(())
    }

    /// True where a commit is due.
    fn end_transaction(&mut self, commit_at: Lsn) -> bool {
        self.is_inside = false;
        let (Some(transaction), Some(open)) = (self.current, &mut self.open) else { return false };
        let lsn = transaction.lsn;
        if lsn <= self.position.applied_lsn {
            return false;
        }
        let is_left_out = self.limit.as_ref().is_some_and(|limit| !limit.sees(transaction));
        open.has_left_out |= is_left_out;
        open.tally.transactions += u64::from(!is_left_out && !self.position.has(transaction));
        if !open.has_left_out {
            open.last = Some(transaction);
        }
        // A schema change holds strong locks, so it does not wait for others.
        let is_full = self.hold.is_none()
            && self.limit.is_none()
            && (open.tally.commands >= COMMANDS_PER_COMMIT || !open.notes.is_empty());
        is_full || lsn == commit_at || lsn == self.memory.commit_at || lsn <= self.memory.careful_until
    }

    /// Commits the subscriber's open transaction, at the end of a source transaction.
    pub async fn commit(&mut self) -> Result<(), Failure> {
        let Some(Open { last, tally, notes, .. }) = self.open.take() else { return Ok(()) };
        let changed = self.replica.settle(&self.ends.subscriber, &self.ends.subscription).await?;
        self.position.commit(&self.ends.subscriber, last, self.limit.take()).await?;
        (self.hold, self.has_committed) = (None, true);

        notes.iter().for_each(|note| tracing::info!("{}", note.message));
        let memory = &mut *self.memory;
        memory.flushed = Some(self.position.applied_lsn);
        memory.tally.transactions += tally.transactions;
        memory.tally.commands += tally.commands;
        memory.notes.extend(notes);
        memory.reports.extend(changed.into_iter().filter_map(|id| self.replica.report(id)));
        Ok(())
    }

    fn describe(&mut self, id: ArticleId, description: &[u8]) -> Result<(), FormatError> {
        if self.articles.get(&id).is_none_or(|known| known.description != description) {
            let table = Table::decode(description)?;
            self.articles.insert(id, Article { description: description.into(), table, prepared: None });
        }
        Ok(())
    }

    fn decision(&self) -> Option<Decision> {
        let said = self.standing.decisions.iter().rfind(|(lsn, _)| *lsn == self.last_begun());
        said.map(|&(_, decision)| decision).or(self.memory.overwrites_all.then_some(Decision::Overwrite))
    }

    /// Whether the subscriber is to get what the current transaction did to the article. It may have it by a copy.
    fn is_wanted(&self, id: ArticleId) -> Result<bool, FormatError> {
        let transaction =
            self.current.ok_or_else(|| FormatError::Malformed("an entry comes before its transaction".into()))?;
        Ok(!self.position.has(transaction)
            && self.limit.as_ref().is_none_or(|limit| limit.sees(transaction))
            && !self.hold.as_ref().is_some_and(|hold| hold.has_copied(id, transaction)))
    }

    async fn change_row<'s>(
        &mut self,
        id: ArticleId,
        command: Command<'s>,
        pipeline: &mut Pipeline<'s>,
    ) -> Result<(), Failure> {
        let Some(table) = self.table_to_change(id, pipeline).await? else { return Ok(()) };
        let lsn = self.last_begun();
        if self.decision() != Some(Decision::Overwrite) {
            return pipeline.send(table, command, lsn > self.memory.careful_until).await;
        }
        let reason = "a transaction could not be forced through row by row";
        if self.memory.to_copy.contains(&(lsn, id)) {
            return self.mark_stale(id, reason);
        }
        match pipeline.force(&table, command).await {
            Ok(true) => Ok(()),
            Ok(false) => self.mark_stale(id, reason),
            Err(failure) if failure.is_conflict() => {
                self.memory.to_copy.insert((lsn, id));
                Err(Failure::again(reason))
            }
            Err(failure) => Err(failure),
        }
    }

    /// `None` where the current transaction's rows are not to go to the article's table.
    async fn table_to_change(
        &mut self,
        id: ArticleId,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Option<Rc<Prepared>>, Failure> {
        if !self.is_wanted(id)? || self.is_stale(id) || self.decision() == Some(Decision::Skip) {
            return Ok(None);
        }
        let (Some(article), Some(open)) = (self.articles.get_mut(&id), &mut self.open) else {
            return Err(FormatError::Malformed("a command comes before its table".into()).into());
        };
        if article.prepared.is_none() {
            if self.replica.definition(id).is_none() {
                return Err(FormatError::Malformed(
                    "a command is for a table that the subscriber was never given".into(),
                )
                .into());
            }
            pipeline.finish().await?;
            article.prepared =
                Some(Rc::new(Prepared::new(Destination::find(&self.ends.subscriber, &article.table).await?)));
        }
        if let Some(table) = article.prepared.as_ref().filter(|_| open.pinned.insert(id)) {
            pipeline.pin(table).await?;
        }
        open.tally.commands += 1;
        Ok(article.prepared.clone())
    }
}
