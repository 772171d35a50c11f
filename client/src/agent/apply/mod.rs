//! Applying the stream to a subscriber.
//!
//! This file decides what to apply and when to commit. `sets` reduces rows to their net effect, `ordered` sends them, and
//! `mending` deals with what is not rows. A commit falls only at the end of a source transaction, so the subscriber shows
//! no state but one that the publisher committed. Many source transactions share one, but none waits for more to be fetched.

mod mending;
mod net;
mod ordered;
mod recheck;
mod set_statements;
mod sets;
mod statements;
mod traits;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use pg_cdc_fail_points::Point;
use pg_cdc_protocol::segment::{Command, Entry, Segment};
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, Table, Transaction};

use self::mending::Hold;
use self::net::Merged;
use self::ordered::{Pipeline, Prepared};
use self::recheck::Written;
use self::sets::Run;
use super::destination::Destination;
use super::distributor::{ApplyMode, ArticleReport, Decision, Note, Standing, Tally};
use super::ends::Ends;
use super::position::{Position, Sight};
use super::schema::Replica;
use crate::Failure;

/// A commit is due after about this many commands that go one by one. A row's dead versions cannot be pruned before it,
/// so a row that every transaction updates gets slower to find with each one that shares the commit.
const SINGLES_PER_COMMIT: u64 = 2000;

/// Segments of this size hold a huge row, of which a set would only make copies.
const SET_BYTES: usize = 64 << 20;

/// What one attempt at a delivery leaves to the next.
#[derive(Default)]
pub struct Memory {
    /// What the subscriber is known to have committed.
    pub flushed: Option<Lsn>,
    /// What it has committed and the distributor has not been told.
    pub tally: Tally,
    pub notes: Vec<Note>,
    pub reports: Vec<ArticleReport>,
    pub caution: Caution,
    /// Every transaction is forced through, as if a person had said so.
    pub overwrites_all: bool,
    /// The transaction after this one starts a hold.
    commit_at: Lsn,
    /// The articles on which a transaction could not be forced through row by row.
    to_copy: BTreeSet<(Lsn, ArticleId)>,
}

/// An error is found late, so it is tracked down by applying the same again, in two steps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Caution {
    /// Up to here there are no sets.
    ordered_until: Lsn,
    /// Up to here each transaction has a commit of its own and each row a statement, so that an error
    /// names the very row, with all before its transaction applied.
    careful_until: Lsn,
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
    may_gather: bool,
}

/// What the subscriber's open transaction has.
#[derive(Default)]
struct Open {
    /// The last of the source transactions, with none left out before it.
    last: Option<Transaction>,
    has_left_out: bool,
    pinned: HashSet<ArticleId>,
    /// For the tables that have deferrable constraints.
    written: BTreeMap<ArticleId, Written>,
    tally: Tally,
    /// The updates and deletes that are expected to go one by one.
    singles: u64,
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
            may_gather: false,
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

    /// Applies segments. A transaction that goes on past the last is left open for the next call.
    pub async fn apply(&mut self, segments: &[Segment]) -> Result<(), Failure> {
        self.may_gather = self.ends.subscription.apply_mode == ApplyMode::Auto
            && segments.iter().map(Segment::size).sum::<usize>() < SET_BYTES;
        match self.try_to_apply(segments).await {
            // A set may also want memory or temporary files that single rows do not.
            Err(failure) if !failure.is_transient() || self.is_gathering() && failure.is_out_of_room() => {
                let (lsn, was_gathering) = (self.last_begun(), self.is_gathering());
                let Caution { ordered_until, careful_until } = &mut self.memory.caution;
                *ordered_until = lsn.max(*ordered_until);
                if !was_gathering {
                    *careful_until = lsn.max(*careful_until);
                }
                Err(failure.of_transaction(lsn))
            }
            outcome => outcome,
        }
    }

    async fn try_to_apply(&mut self, segments: &[Segment]) -> Result<(), Failure> {
        let Some(commit_at) = segments.last().map(|last| last.after.complete_lsn) else { return Ok(()) };
        let (ends, merged) = (self.ends, Merged::new());
        let mut run = Run::new(Pipeline::new(&ends.subscriber), &merged);
        for entry in segments.iter().flat_map(Segment::entries) {
            match entry? {
                Entry::Transaction(transaction) => {
                    (self.current, self.is_inside) = (Some(transaction), true);
                    if transaction.lsn > self.position.applied_lsn {
                        self.begin().await?;
                    }
                }
                Entry::Table(article, description) => self.describe(article, description)?,
                Entry::Command(article, command) => self.change_row(article, command, &mut run).await?,
                Entry::Truncate(articles) => {
                    let (mut ids, mut tables) = (Vec::new(), Vec::new());
                    for id in articles {
                        if let Some(table) = self.table_to_empty(id, None, &mut run).await? {
                            ids.push(id);
                            tables.push(table);
                        }
                    }
                    run.in_order().await?.truncate(&tables, self.replica.is_referred_to(&ids)).await?;
                }
                Entry::Remove(article, condition) => {
                    if let Some(table) = self.table_to_empty(article, Some(condition), &mut run).await? {
                        run.in_order().await?.remove(&table, condition).await?;
                    }
                }
                Entry::Gap(article, reason) if self.is_wanted(article)? => self.mark_stale(article, reason)?,
                Entry::Alter(article, change) if self.is_wanted(article)? => {
                    self.finish(&mut run).await?;
                    self.alter(article, change).await?;
                }
                Entry::Gap(..) | Entry::Alter(..) | Entry::Tracer(_) => {}
                Entry::Commit => {
                    if self.end_transaction(commit_at) {
                        self.finish(&mut run).await?;
                        if self.hold.is_none() && self.limit.is_none() {
                            self.commit().await?;
                        }
                    }
                }
            }
        }
        self.finish(&mut run).await
    }

    /// Sends all that is on its way, and checks the answers.
    async fn finish(&mut self, run: &mut Run<'_>) -> Result<(), Failure> {
        run.in_order().await?.finish().await
    }

    fn is_gathering(&self) -> bool {
        self.may_gather && self.last_begun() > self.memory.caution.ordered_until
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
        let Caution { ordered_until, careful_until } = self.memory.caution;
        let is_left_out = self.limit.as_ref().is_some_and(|limit| !limit.sees(transaction));
        open.has_left_out |= is_left_out;
        open.tally.transactions += u64::from(!is_left_out && !self.position.has(transaction));
        if !open.has_left_out {
            open.last = Some(transaction);
        }
        // A schema change holds strong locks, so it does not wait for others.
        let is_full = self.hold.is_none()
            && self.limit.is_none()
            && (open.singles >= SINGLES_PER_COMMIT || !open.notes.is_empty());
        is_full || [commit_at, self.memory.commit_at, ordered_until].contains(&lsn) || lsn <= careful_until
    }

    /// Commits the subscriber's open transaction, at the end of a source transaction.
    pub async fn commit(&mut self) -> Result<(), Failure> {
        let Some(Open { last, tally, notes, written, .. }) = self.open.take() else { return Ok(()) };
        for (id, written) in written {
            self.recheck(id, &written).await?;
        }
        let changed = self.replica.settle(self.ends, self.position.is_republished()).await?;
        Point::Applied.pass();
        let counts = self.replica.own_rows.store_counts(self.ends);
        tokio::try_join!(biased; counts, self.position.commit(&self.ends.subscriber, last, self.limit.take()))?;
        Point::ApplyCommitted.pass();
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

    /// Makes the checks that an article's deferrable constraints have put off.
    async fn recheck(&mut self, id: ArticleId, written: &Written) -> Result<(), Failure> {
        let subscriber = &self.ends.subscriber;
        let prepared = self.articles.get(&id).and_then(|article| article.prepared.as_ref());
        let checked = match self.replica.definition(id) {
            None => Ok(()),
            Some(_) if prepared.is_some_and(|table| written.is_of(table)) => written.check(subscriber).await,
            Some(altered) => Destination::find(subscriber, &altered.table()).await?.recheck(subscriber).await,
        };
        let Err(failure) = checked else { return Ok(()) };
        // Only a transaction that commits alone is known to be the one at fault.
        let (lsn, is_forced) = (self.last_begun(), self.decision() == Some(Decision::Overwrite));
        let is_alone = lsn <= self.memory.caution.careful_until;
        if failure.is_conflict() && is_forced && is_alone && self.memory.to_copy.insert((lsn, id)) {
            return Err(Failure::again("a row of the subscriber's is in the way of a deferrable constraint"));
        }
        Err(failure)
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

    async fn change_row<'s>(&mut self, id: ArticleId, command: Command<'s>, run: &mut Run<'s>) -> Result<(), Failure> {
        let table = self.table_to_change(id, run).await?;
        self.replica.own_rows.count(id, &command, table.is_some());
        let Some(table) = table else { return Ok(()) };
        let (lsn, is_forced) = (self.last_begun(), self.decision() == Some(Decision::Overwrite));
        let is_gathered = !is_forced && self.is_gathering();
        let is_single = !matches!(command, Command::Insert(_)) && (!is_gathered || table.goes_singly.get());
        if let Some(open) = &mut self.open {
            open.singles += u64::from(is_single);
            if !table.destination.deferrables.is_empty() {
                open.written.entry(id).or_insert_with(|| Written::new(&table)).note(command);
            }
        }
        if is_gathered {
            return run.gather(table, command).await;
        }
        let pipeline = run.in_order().await?;
        if !is_forced {
            return pipeline.send(table, command, lsn > self.memory.caution.careful_until).await;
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
    async fn table_to_change(&mut self, id: ArticleId, run: &mut Run<'_>) -> Result<Option<Rc<Prepared>>, Failure> {
        if !self.is_wanted(id)? || self.is_stale(id) || self.decision() == Some(Decision::Skip) {
            return Ok(None);
        }
        if self.articles.get(&id).is_some_and(|article| article.prepared.is_none()) {
            self.finish(run).await?;
            // The last table's owner may have no right to look in this one's schema.
            self.ends.subscriber.run("SET LOCAL ROLE NONE").await?;
            self.replica.check_destination(self.ends, id).await?;
        }
        let (Some(article), Some(open)) = (self.articles.get_mut(&id), &mut self.open) else {
            return Err(FormatError::Malformed("a command comes before its table".into()).into());
        };
        if article.prepared.is_none() {
            let Some(definition) = self.replica.definition(id) else {
                let problem = "a command is for a table that the subscriber was never given";
                return Err(FormatError::Malformed(problem.into()).into());
            };
            let destination = Destination::find(&self.ends.subscriber, &article.table).await?;
            article.prepared = Some(Rc::new(Prepared::new(destination, definition)));
        }
        if let Some(table) = article.prepared.as_ref().filter(|_| open.pinned.insert(id)) {
            run.pin(table).await?;
        }
        open.tally.commands += 1;
        Ok(article.prepared.clone())
    }
}
