//! Where delivery is in the stream, and so which changes to apply, in what manner, and when to commit. No I/O.
//!
//! A commit falls only at the end of a source transaction, so the subscriber shows no state but one that the publisher
//! committed. Many source transactions share one commit, but none waits for more to be fetched.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;
use pg_cdc_protocol::documents::{ArticleReport, Decision, Note, SubscriptionState, Tally, VersionVector, Visibility};
use pg_cdc_protocol::segment::Relay;
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, RelationId, Table, Transaction, Xid};
use pgcdc_error::{Error, Result, Retry, SqlState};
use tracing::info;

use crate::authors::Authors;
use crate::digest::Overlap;
use crate::position::Position;
use crate::resync::{Resync, Stale};
use crate::two_way::Clocks;

/// How a sink is to apply a change.
///
/// An error in merged changes does not tell which transaction is at fault. So the same changes are applied again in
/// order, and then exactly, which leaves the subscriber just before that transaction, and names the row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// In any way that has the same effect by the commit.
    Merged,
    /// In the publisher's order.
    Ordered,
    /// The same, and each row by itself. The transaction gets a commit of its own.
    Exact,
    /// The row is to become what the publisher made it, whatever the subscriber had.
    Overwrite,
    /// In order, but a row that is not as the publisher had it stays as it is. Only for a two-way subscription.
    Keep,
}

impl Manner {
    /// Whether a person has said what to do at a conflict.
    pub fn is_decided(self) -> bool {
        matches!(self, Self::Overwrite | Self::Keep)
    }
}

/// What one attempt at a delivery leaves to the next.
#[derive(Default)]
pub struct Memory {
    /// What the subscriber is known to have on disk.
    pub flushed: Option<Lsn>,
    /// What it has committed since, if anything.
    pub unflushed: Option<(Position, Tally)>,
    /// What it has flushed and the distributor has not been told.
    pub tally: Tally,
    pub notes: Vec<Note>,
    pub reports: Vec<ArticleReport>,
    /// Up to here no changes are merged.
    ordered_until: Lsn,
    /// Up to here they are applied exactly.
    exact_until: Lsn,
    /// Every transaction is forced through, as if a person had said so.
    pub overwrites_all: bool,
    /// The transaction after this one starts a resync, or fails.
    commit_at: Lsn,
    /// The articles on which a transaction could not be forced through row by row.
    to_copy: BTreeSet<(Lsn, ArticleId)>,
    /// For a node: the articles to copy before a transaction, each with its reason.
    pub copies: BTreeMap<Lsn, BTreeMap<ArticleId, String>>,
    /// Those that had left the publication by then, and so stay stale.
    pub departed: BTreeSet<ArticleId>,
    /// How many transactions may share a commit, since more have been in the way of the subscriber's own writers.
    pub most_transactions: Option<u64>,
}

#[derive(Default)]
pub struct Tracker {
    pub memory: Memory,
    pub position: Position,
    pub state: SubscriptionState,
    /// Each article's table as the stream last described it, encoded and decoded.
    pub tables: HashMap<ArticleId, (Vec<u8>, Rc<Table>)>,
    /// The partition that each partitioned article's commands are for.
    pub partitions: HashMap<ArticleId, RelationId>,
    /// Whether the sink can add the rows of one partition to a table.
    pub copies_partitions: bool,
    /// The archives that are given their changes even while they are stale.
    pub archives: BTreeSet<ArticleId>,
    /// The transaction that is being read, or was last.
    pub current: Option<Transaction>,
    pub is_inside: bool,
    /// What an agent has said of it, and of the one that is about to start.
    pub relay: Option<Relay>,
    pub next_relay: Option<Relay>,
    /// The same for its time in history, where that is another.
    pub time: Option<i64>,
    pub next_time: Option<i64>,
    pub has_author: bool,
    /// Of the transactions at hand, those after which the author changes.
    pub last_of_authors: Vec<Lsn>,
    /// Its details so far.
    pub origin: Option<Vec<u8>>,
    pub next_ordinal: Option<u64>,
    /// `None` unless the subscriber is a node.
    pub node: Option<Clocks>,
    /// What the publisher has of other nodes' changes by now.
    pub seen: Rc<VersionVector>,
    /// While the subscriber is in a transaction.
    pub open: Option<Open>,
    pub resync: Option<Resync>,
    /// For a comparison: apply only what this sees, and leave the commit to the caller.
    pub limit: Option<Visibility>,
    pub may_merge: bool,
    /// The transaction that is being applied ahead.
    pub ahead: Option<Xid>,
    /// While the stream passes over the changes that were.
    pub overlap: Option<Overlap>,
}

/// What the subscriber's open transaction has.
#[derive(Default)]
pub struct Open {
    /// The last of the source transactions, with none left out before it.
    pub last: Option<Transaction>,
    has_left_out: bool,
    /// It is to take no further source transaction.
    pub is_full: bool,
    pub has_tracer: bool,
    pub authors: Authors,
    pub tally: Tally,
    pub notes: Vec<Note>,
    /// The articles that it has altered or copied.
    pub altered: BTreeSet<ArticleId>,
}

pub const NOT_FORCED: &str = "a transaction could not be forced through row by row";

impl Tracker {
    /// After an error, the transaction at fault is this one or an earlier one.
    pub fn last_begun(&self) -> Lsn {
        self.current.map_or(Lsn(0), |transaction| transaction.lsn)
    }

    /// The last transaction that has been read, unless another has been begun.
    pub fn reached(&self) -> Option<Lsn> {
        (!self.is_inside).then(|| self.last_begun().max(self.position.applied_lsn))
    }

    /// When the current transaction's changes were first committed.
    pub fn first_time(&self) -> Option<i64> {
        self.current.filter(|_| self.is_inside).map(|it| self.relay.map_or(it.commit_time, |relay| relay.first_time))
    }

    /// Whether the current transaction is another node's, and so reaches this one by another way.
    pub fn is_echo(&self) -> bool {
        self.node.is_some() && self.relay.is_some_and(|relay| relay.is_echo)
    }

    /// Whether it cannot be applied without a look at the subscriber, or a copy.
    pub fn needs_preparing(&self) -> bool {
        let lacks_others = |node: &Clocks| self.seen.ahead_of(&node.vector, node.id.as_ref()).is_some();
        !self.is_echo()
            && (self.node.as_ref().is_some_and(lacks_others) || self.memory.copies.contains_key(&self.last_begun()))
    }

    pub fn decision(&self) -> Option<Decision> {
        let said = self.state.decisions.iter().rfind(|(lsn, _)| *lsn == self.last_begun());
        said.map(|&(_, decision)| decision).or(self.memory.overwrites_all.then_some(Decision::Overwrite))
    }

    fn is_merging(&self) -> bool {
        self.may_merge && self.last_begun() > self.memory.ordered_until
    }

    pub fn manner(&self) -> Manner {
        match self.decision() {
            Some(Decision::Overwrite) => Manner::Overwrite,
            Some(Decision::Keep) => Manner::Keep,
            _ if self.is_merging() => Manner::Merged,
            _ if self.last_begun() > self.memory.exact_until => Manner::Ordered,
            _ => Manner::Exact,
        }
    }

    /// Whether the subscriber lacks what the current transaction did to the article. It may have it by a copy.
    pub fn lacks(&self, id: ArticleId) -> Result<bool, FormatError> {
        let transaction =
            self.current.ok_or_else(|| FormatError::Malformed("an entry comes before its transaction".into()))?;
        let copied = self.resync.as_ref().and_then(|resync| resync.copied.get(&id));
        let copied = copied.filter(|_| !self.archives.contains(&id));
        Ok(!self.position.has(transaction)
            && self.limit.as_ref().is_none_or(|limit| limit.sees(transaction))
            && copied.is_none_or(|copied| !copied.sees(transaction)))
    }

    pub fn is_stale(&self, id: ArticleId) -> bool {
        let stale = self.resync.as_ref().and_then(|resync| resync.stale.get(&id));
        stale.is_some_and(|stale| stale.partitions.is_none()) && !self.archives.contains(&id)
            || self.memory.departed.contains(&id)
    }

    /// Whether the article's next command is for a partition whose copy covers it.
    pub fn is_in_copied_partition(&self, id: ArticleId) -> bool {
        let (Some(resync), Some(transaction)) = (&self.resync, self.current) else { return false };
        self.partitions.get(&id).is_some_and(|&partition| resync.covers(id, partition, transaction))
            && !self.archives.contains(&id)
    }

    /// Whether an earlier attempt has found that the current transaction takes a new copy of the article.
    pub fn cannot_force(&self, id: ArticleId) -> bool {
        self.memory.to_copy.contains(&(self.last_begun(), id))
    }

    pub fn mark_stale(&mut self, id: ArticleId, reason: &str) -> Result<()> {
        if self.node.is_some() {
            let lsn = self.last_begun();
            self.memory.to_copy.remove(&(lsn, id));
            self.memory.copies.entry(lsn).or_default().insert(id, reason.into());
            return Err(Error::restart(format!("article {} is to be copied before the transaction at {lsn}", id.0)));
        }
        let stale = self.stale(id, reason)?;
        if stale.partitions.take().is_some() {
            stale.reason = reason.into();
        }
        Ok(())
    }

    pub fn mark_attached(&mut self, id: ArticleId, partition: RelationId) -> Result<()> {
        let reason = "a partition was attached with its rows";
        if !self.copies_partitions {
            return self.mark_stale(id, reason);
        }
        self.stale(id, reason)?.partitions.iter_mut().for_each(|partitions| partitions.push(partition));
        Ok(())
    }

    fn stale(&mut self, id: ArticleId, reason: &str) -> Result<&mut Stale> {
        self.refuse_under_limit()?;
        // Should the copy fail, all before this transaction must have been applied.
        if let (None, Some(last)) = (&self.resync, self.open.as_ref().and_then(|open| open.last)) {
            self.memory.commit_at = last.lsn;
            return Err(Error::restart("a table is to be copied, so what came before is committed first"));
        }
        let cause = self.current.map(|current| current.lsn);
        let resync = self.resync.get_or_insert_with(|| Resync { cause, ..Resync::default() });
        let new = || Stale { reason: reason.into(), version: None, partitions: Some(Vec::new()) };
        Ok(resync.stale.entry(id).or_insert_with(new))
    }

    pub fn refuse_under_limit(&self) -> Result<()> {
        self.limit.as_ref().map_or(Ok(()), |_| Err(Error::restart("a table is being altered or copied")))
    }

    /// Whether the transaction at fault is being looked for, or may be the next.
    pub fn is_narrowing_down(&self) -> bool {
        self.last_begun() <= self.memory.ordered_until || self.last_begun() == self.memory.commit_at
    }

    /// False where the transaction stays open for a resync or a comparison.
    pub fn may_commit(&self) -> bool {
        self.resync.is_none() && self.limit.is_none()
    }

    /// True where a commit is due. `last_fetched` is the last transaction that is at hand whole.
    pub fn end_transaction(&mut self, last_fetched: Lsn) -> bool {
        self.is_inside = false;
        let (may_commit, is_echo) = (self.may_commit(), self.is_echo());
        let (Some(transaction), Some(open)) = (self.current, &mut self.open) else { return false };
        let lsn = transaction.lsn;
        if lsn <= self.position.applied_lsn {
            return false;
        }
        let is_left_out = self.limit.as_ref().is_some_and(|limit| !limit.sees(transaction));
        open.has_left_out |= is_left_out;
        open.tally.transactions += u64::from(!is_left_out && !is_echo && !self.position.has(transaction));
        if !open.has_left_out {
            open.last = Some(transaction);
        }
        if !self.has_author && !is_echo && !self.position.has(transaction) {
            open.authors.add(None);
        }
        open.is_full |= self.last_of_authors.binary_search(&lsn).is_ok();
        open.is_full |= self.memory.most_transactions.is_some_and(|most| open.tally.transactions >= most);
        let Memory { ordered_until, exact_until, commit_at, .. } = self.memory;
        may_commit && open.is_full || [last_fetched, commit_at, ordered_until].contains(&lsn) || lsn <= exact_until
    }

    /// For a subscriber that has writers of its own: has fewer transactions share a commit after a race with them.
    pub fn give_way(&mut self, error: Error) -> Error {
        let races = [SqlState::LOCK_NOT_AVAILABLE, SqlState::T_R_DEADLOCK_DETECTED, SqlState::UNIQUE_VIOLATION];
        match self.open.as_ref().map_or(0, |open| open.tally.transactions) {
            many @ 2.. if races.iter().any(|code| error.is(code)) => {
                self.memory.most_transactions = Some(many.div_ceil(4));
                Error::restart(format!("{many} transactions were too many at once: {error:#}"))
            }
            _ => error.retry_if(&SqlState::LOCK_NOT_AVAILABLE, Retry::Soon),
        }
    }

    /// Turns an error in applying into a restart, for as long as another manner could say more about it.
    pub fn narrow_down(&mut self, error: Error) -> Error {
        let (lsn, was_merging) = (self.last_begun(), self.is_merging());
        // Merged changes may want memory or temporary files that single rows do not.
        if error.is_transient() && !(was_merging && error.is_out_of_room()) {
            return error;
        }
        let (error, memory) = (error.of_transaction(lsn), &mut self.memory);
        if lsn <= memory.exact_until {
            return self.copy_if_forced(error);
        }
        memory.ordered_until = lsn.max(memory.ordered_until);
        if !was_merging {
            memory.exact_until = lsn;
        }
        info!("applying the same again in order, to find the transaction at fault: {error:#}");
        Error::restart(format!(
            "the changes up to {lsn} are applied {}",
            if was_merging { "in order" } else { "exactly" }
        ))
    }

    /// The same where the transaction at fault is known, until the subscriber has flushed all before it.
    pub fn stop_before(&mut self, error: Error) -> Error {
        let unflushed = self.memory.unflushed.as_ref().map(|(position, _)| position.applied_lsn);
        let before = self.open.as_ref().and_then(|open| open.last).map(|last| last.lsn).or(unflushed);
        match before.filter(|&before| before != self.memory.commit_at && self.may_commit()) {
            _ if error.is_transient() => error,
            Some(before) => {
                self.memory.commit_at = before;
                Error::restart(format!("the changes up to {before} are committed first"))
            }
            None => error.of_transaction(self.last_begun()),
        }
    }

    /// The same for a conflict that overwriting rows has not settled, as on a second unique index. A new copy will.
    pub fn copy_if_forced(&mut self, error: Error) -> Error {
        // Only a transaction that commits alone is known to be the one at fault.
        let is_forced = self.manner() == Manner::Overwrite && self.last_begun() <= self.memory.exact_until;
        match error.article().filter(|_| is_forced && error.is_conflict()) {
            Some(id) if self.memory.to_copy.insert((self.last_begun(), id)) => Error::restart(NOT_FORCED),
            _ => error,
        }
    }
}
