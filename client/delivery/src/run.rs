//! A run: the changes that a sink is given in one call, picked out of the queue's entries as it asks for them.

use std::rc::Rc;

use pg_cdc_protocol::documents::{Decision, VersionVector};
use pg_cdc_protocol::segment::{Command, Entry};
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, Row, Table, Transaction, Value, Xid};
use pgcdc_error::Result;

use crate::tracker::{Manner, NOT_FORCED, Tracker};
use crate::two_way::Stamp;

/// A change to the rows of an article.
#[derive(Debug)]
pub enum Change<'s> {
    /// One row has changed.
    Row(ArticleId, Command<'s>),
    /// One statement has emptied these articles.
    Truncate(Vec<ArticleId>),
    /// The article has lost the rows of a partition, which meet this condition.
    Remove(ArticleId, &'s str),
    /// The publisher has removed rows, and the sink is not to: a copy covers that, or a person has skipped it.
    /// This is for a sink that must tell the publisher's rows from the subscriber's own.
    UnappliedRemoval(ArticleId),
}

/// What else is known of a change. All but its transaction is there only if the publication's queue has details.
#[derive(Debug, PartialEq, Eq)]
pub struct Details<'d, 's> {
    /// Its transaction.
    pub transaction: Option<Transaction>,
    /// The name of the replication origin that this was replayed from, if any.
    pub origin: Option<&'d [u8]>,
    /// Its place in the transaction.
    pub ordinal: Option<u64>,
    /// The whole row before an update or a delete. A new row's `Value::Unchanged` is as in this.
    pub old_row: Option<Row<'s>>,
}

/// Why a run has ended.
pub(crate) enum End<'s> {
    /// A transaction follows, and the subscriber has none open.
    Begin,
    /// One follows that is being applied ahead.
    TakeOver,
    /// One follows that a node is not ready for.
    Prepare,
    /// These tables of a node may have to be copied, for this reason.
    Replace(Vec<ArticleId>, &'s str),
    Alter(ArticleId, &'s str),
    Commit,
    /// No more has been fetched.
    Drained,
}

pub(crate) type Entries<'r, 's> = &'r mut dyn Iterator<Item = Result<Entry<'s>, FormatError>>;

/// Changes in the publisher's order, up to the next commit or schema change. The rows live as long as `'s`.
pub struct Run<'r, 's> {
    entries: Entries<'r, 's>,
    tracker: &'r mut Tracker,
    last_fetched: Lsn,
    /// What the last entry has left to be yielded.
    unapplied: Vec<ArticleId>,
    /// Those of the last change.
    ordinal: Option<u64>,
    old_row: Option<Row<'s>>,
    next_old_row: Option<Row<'s>>,
    pub(crate) end: Option<End<'s>>,
}

impl<'r, 's> Run<'r, 's> {
    pub(crate) fn new(entries: Entries<'r, 's>, tracker: &'r mut Tracker, last_fetched: Lsn) -> Self {
        Self {
            entries,
            tracker,
            last_fetched,
            unapplied: Vec::new(),
            ordinal: None,
            old_row: None,
            next_old_row: None,
            end: None,
        }
    }

    /// The next change, or `None` at the end of the run.
    pub fn next_change(&mut self) -> Result<Option<Change<'s>>> {
        loop {
            if let Some(id) = self.unapplied.pop() {
                return Ok(Some(Change::UnappliedRemoval(id)));
            } else if self.end.is_some() {
                return Ok(None);
            }
            match self.entries.next().transpose()? {
                Some(entry) => match self.take(entry)? {
                    None => {}
                    change => return Ok(change),
                },
                None => self.end = Some(End::Drained),
            }
        }
    }

    /// How the last change is to be applied.
    pub fn manner(&self) -> Manner {
        self.tracker.manner()
    }

    /// Whether the article is an archive that is being copied, and so may lack the row of its last change.
    pub fn may_miss_row(&self, id: ArticleId) -> bool {
        self.tracker.resync.as_ref().is_some_and(|resync| resync.includes(id)) && self.tracker.archives.contains(&id)
    }

    /// Whether a person has said to leave out the current transaction.
    pub fn is_skipped(&self) -> bool {
        self.tracker.decision() == Some(Decision::Skip)
    }

    /// The rest of what the queue says about the last change.
    pub fn details(&self) -> Details<'_, 's> {
        let Self { tracker, ordinal, old_row, .. } = self;
        Details {
            transaction: tracker.current,
            origin: tracker.origin.as_deref(),
            ordinal: *ordinal,
            old_row: *old_row,
        }
    }

    /// What decides a conflict with the last change.
    pub fn stamp(&self) -> Stamp {
        let Tracker { current, time, seen, .. } = &*self.tracker;
        let current = current.unwrap_or(Transaction { lsn: Lsn(0), xid: Xid(0), commit_time: 0 });
        Stamp {
            transaction: Transaction { commit_time: time.unwrap_or(current.commit_time), ..current },
            seen: Rc::clone(seen),
        }
    }

    /// The last change's row as it was and as it is, with all values that the queue has of them.
    pub fn whole_rows(&self, command: Command<'s>) -> (Option<Vec<Value<'s>>>, Option<Vec<Value<'s>>>) {
        let (old, new) = match command {
            Command::Insert(new) => (None, Some(new)),
            Command::Update(old, new) => (self.old_row.or(old), Some(new)),
            Command::Delete(old) => (self.old_row.or(Some(old)), None),
        };
        let before = self.old_row.iter().flat_map(|row| row.values()).chain(std::iter::repeat(Value::Unchanged));
        let new = new.map(|row| row.values().zip(before).map(|(new, old)| new.or(old)).collect());
        (old.map(|row| row.values().collect()), new)
    }

    /// The columns and key of the article's rows. It is the same `Rc` for as long as they are the same.
    pub fn table(&self, id: ArticleId) -> Result<&Rc<Table>, FormatError> {
        let described = self.tracker.tables.get(&id).map(|(_, table)| table);
        described.ok_or_else(|| FormatError::Malformed("a command comes before its table".into()))
    }

    /// Asks for a commit at the end of the current transaction.
    pub fn commit_soon(&mut self) {
        self.tracker.open.iter_mut().for_each(|open| open.is_full = true);
    }

    /// For a change that does not say enough to overwrite the subscriber's row. The article is copied again instead.
    pub fn copy_instead(&mut self, id: ArticleId) -> Result<()> {
        self.copy_because(id, NOT_FORCED)
    }

    /// The same for any other change that the sink cannot make.
    pub fn copy_because(&mut self, id: ArticleId, reason: &str) -> Result<()> {
        self.tracker.mark_stale(id, reason)
    }

    fn take(&mut self, entry: Entry<'s>) -> Result<Option<Change<'s>>> {
        let tracker = &mut *self.tracker;
        if matches!(entry, Entry::Command(..) | Entry::Truncate(_) | Entry::Remove(..)) {
            (self.ordinal, self.old_row) = (tracker.next_ordinal, self.next_old_row.take());
            tracker.next_ordinal = self.ordinal.map(|ordinal| ordinal + 1);
        }
        let is_applied = tracker.overlap.is_some();
        if tracker.overlap.as_mut().map_or(Ok(false), |overlap| overlap.pass(&entry))? {
            tracker.overlap = None;
        }
        if tracker.node.is_some() && self.take_for_node(&entry)? {
            return Ok(None);
        }
        let tracker = &mut *self.tracker;
        match entry {
            Entry::Relay(relay) => tracker.next_relay = Some(relay),
            Entry::Time(time) => tracker.next_time = Some(time),
            Entry::Transaction(transaction) => {
                let is_start = !tracker.is_inside;
                if is_start {
                    (tracker.relay, tracker.time) = (tracker.next_relay.take(), tracker.next_time.take());
                    tracker.has_author = false;
                }
                (tracker.current, tracker.is_inside) = (Some(transaction), true);
                (tracker.origin, tracker.next_ordinal) = (None, None);
                if is_start && tracker.ahead == Some(transaction.xid) && !tracker.position.has(transaction) {
                    self.end = Some(End::TakeOver);
                } else if is_start && !tracker.position.has(transaction) && tracker.needs_preparing() {
                    self.end = Some(End::Prepare);
                } else if tracker.open.is_none() && transaction.lsn > tracker.position.applied_lsn {
                    self.end = Some(End::Begin);
                }
            }
            Entry::Table(id, encoded) => {
                if tracker.tables.get(&id).is_none_or(|(known, _)| known != encoded) {
                    tracker.tables.insert(id, (encoded.into(), Rc::new(Table::decode(encoded)?)));
                }
            }
            Entry::Command(..) if is_applied => tracker.open.iter_mut().for_each(|open| open.tally.commands += 1),
            Entry::Command(id, command) => {
                if tracker.cannot_force(id) && tracker.lacks(id)? {
                    tracker.mark_stale(id, NOT_FORCED)?;
                }
                if tracker.is_in_copied_partition(id) {
                    return Ok(None);
                }
                return Ok(self.admit(id, command.removes_key())?.then_some(Change::Row(id, command)));
            }
            Entry::Truncate(ids) => {
                let mut admitted = Vec::new();
                for id in ids {
                    admitted.extend(self.admit_removal(id)?.then_some(id));
                }
                return Ok((!admitted.is_empty()).then_some(Change::Truncate(admitted)));
            }
            Entry::Remove(id, condition) => {
                return Ok(self.admit_removal(id)?.then_some(Change::Remove(id, condition)));
            }
            Entry::Partition(id, partition) => _ = tracker.partitions.insert(id, partition),
            Entry::Attach(id, partition) if tracker.lacks(id)? => tracker.mark_attached(id, partition)?,
            Entry::Gap(id, reason) if tracker.lacks(id)? => tracker.mark_stale(id, reason)?,
            Entry::Alter(id, change) if tracker.lacks(id)? => self.end = Some(End::Alter(id, change)),
            Entry::Origin(name) => tracker.origin = Some(name.into()),
            Entry::Ordinal(ordinal) => tracker.next_ordinal = Some(ordinal),
            Entry::OldRow(row) => self.next_old_row = Some(row),
            Entry::Author(author) if tracker.current.is_some_and(|current| !tracker.position.has(current)) => {
                tracker.has_author = true;
                tracker.open.iter_mut().for_each(|open| open.authors.add(Some(author)));
            }
            Entry::Tracer(_) => tracker.open.iter_mut().for_each(|open| open.has_tracer = true),
            Entry::Attach(..) | Entry::Gap(..) | Entry::Alter(..) | Entry::Author(_) | Entry::Seen(_) => {}
            Entry::Commit => self.end = tracker.end_transaction(self.last_fetched).then_some(End::Commit),
        }
        Ok(None)
    }

    /// True where the entry is done with, since a node takes it otherwise.
    fn take_for_node(&mut self, entry: &Entry<'s>) -> Result<bool> {
        let tracker = &mut *self.tracker;
        let (mut ids, reason) = match *entry {
            Entry::Seen(json) => {
                let news = VersionVector::decode(json)?;
                news.0.iter().for_each(|clock| Rc::make_mut(&mut tracker.seen).add(clock));
                return Ok(true);
            }
            Entry::Command(..) | Entry::Author(_) => return Ok(tracker.is_echo()),
            Entry::Truncate(ref ids) => (ids.clone(), crate::two_way::TRUNCATED),
            Entry::Remove(id, _) | Entry::Attach(id, _) => (vec![id], "a partition came or went with its rows"),
            Entry::Gap(id, reason) => (vec![id], reason),
            _ => return Ok(false),
        };
        let is_wanted = !tracker.is_echo() && tracker.decision() != Some(Decision::Skip);
        ids.retain(|&id| is_wanted && !tracker.is_stale(id) && tracker.lacks(id).is_ok_and(|lacks| lacks));
        self.end = (!ids.is_empty()).then_some(End::Replace(ids, reason));
        Ok(true)
    }

    /// As `admit`, for a change that names no row.
    fn admit_removal(&mut self, id: ArticleId) -> Result<bool> {
        if self.tracker.resync.as_ref().is_some_and(|resync| resync.has_partition_of(id)) && self.tracker.lacks(id)? {
            self.tracker.mark_stale(id, "it lost rows while a partition was being copied")?;
        }
        self.admit(id, true)
    }

    /// Whether the sink is to apply a change that the current transaction made to the article.
    fn admit(&mut self, id: ArticleId, is_removal: bool) -> Result<bool> {
        let tracker = &mut *self.tracker;
        let is_admitted = tracker.lacks(id)? && !tracker.is_stale(id) && tracker.decision() != Some(Decision::Skip);
        match &mut tracker.open {
            Some(open) if is_admitted => open.tally.commands += 1,
            Some(_) if is_removal => self.unapplied.push(id),
            _ => {}
        }
        Ok(is_admitted)
    }
}
