//! From a change to its table, and from its manner to the way that it takes.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, Lsn, RelationId, Row, Table, Transaction};
use pgcdc_delivery::{Articles, Change, Manner, Run, Stamp};
use pgcdc_error::{Error, Result, SqlState};

use super::net::Merged;
use super::ordered::{Pipeline, check_fit};
use super::orphans::{Suspects, Touched};
use super::prepared::Prepared;
use super::recheck::Written;
use super::sets::Batch;
use super::tables::Tables;
use super::{contested, kept};
use crate::conflicts::{self, Kind};
use crate::connections::Connections;
use crate::destination::{Destination, missing_table};
use crate::schema::{Replica, is_referred_to, refuse_second_feeder};
use crate::two_way::{Rule, Versions};

/// A commit is due after about this many commands that go one by one. A row's dead versions cannot be pruned before it,
/// so a row that every transaction updates gets slower to find with each one that shares the commit.
const SINGLES_PER_COMMIT: u64 = 2000;

/// At a table that is not prepared, so many changes are read ahead, and all their tables are prepared together.
const LOOKAHEAD: usize = SINGLES_PER_COMMIT as usize;

#[derive(Default)]
pub struct Applier {
    /// The open transaction comes before its turn, which nothing on the subscriber must be able to see.
    pub is_ahead: bool,
    /// Statements name types and tables, so they are cleared whenever any of those may change.
    pub tables: Tables,
    /// For a node: the last of the open transaction's changes to each table.
    pub changed: HashMap<RelationId, Lsn>,
    /// The tables that the open transaction has locked and checked.
    pinned: HashSet<ArticleId>,
    /// What it has written to the tables that have deferrable constraints.
    written: BTreeMap<ArticleId, Written>,
    suspects: Suspects,
    /// Its updates and deletes that are expected to go one by one.
    singles: u64,
}

/// One call of `apply`.
struct Pass<'p, 'r, 's, 'a> {
    applier: &'p mut Applier,
    connections: &'p Connections,
    replica: &'p mut Replica,
    run: &'p mut Run<'r, 's>,
    /// Taken from the run, and not yet applied.
    waiting: VecDeque<Step<'s>>,
    /// From the first change on whose row must be looked at, all wait here, to keep their order.
    held: Vec<Held<'a>>,
    batch: Batch<'a>,
    merged: &'a Merged,
    touched: Touched<'a>,
}

/// A change on its way to its table.
pub struct Held<'a> {
    id: ArticleId,
    pub table: Rc<Prepared>,
    pub manner: Manner,
    pub stamp: Stamp,
    /// All of it, if the queue has that.
    pub old_row: Option<Row<'a>>,
    /// What must be done first.
    pub before: Option<Command<'a>>,
    pub command: Command<'a>,
    /// It is to be passed over if its row is not there.
    pub may_miss_row: bool,
    pub is_left_out: bool,
}

/// A change, with what the run said of it at the time.
enum Step<'s> {
    Row {
        id: ArticleId,
        described: Rc<Table>,
        command: Command<'s>,
        old_row: Option<Row<'s>>,
        manner: Manner,
        stamp: Stamp,
    },
    Other(Change<'s>),
}

impl Applier {
    pub async fn apply(
        &mut self,
        connections: &Connections,
        replica: &mut Replica,
        run: &mut Run<'_, '_>,
    ) -> Result<()> {
        let merged = Merged::new();
        let batch = Batch::new(Pipeline::new(&connections.subscriber), &merged);
        let mut pass = Pass {
            applier: self,
            connections,
            replica,
            run,
            waiting: VecDeque::new(),
            held: Vec::new(),
            batch,
            merged: &merged,
            touched: Touched::default(),
        };
        while let Some(step) = pass.waiting.pop_front().map_or_else(|| pass.next_step(), |step| Ok(Some(step)))? {
            match step {
                Step::Row { id, described, mut command, mut old_row, manner, stamp } => {
                    let Some(table) = pass.table_to_change(id, &described).await? else { continue };
                    let Transaction { lsn, xid, .. } = stamp.transaction;
                    if table.copied.as_ref().is_some_and(|copied| copied.has(lsn, xid)) {
                        continue;
                    }
                    if let Some(adapter) = &table.adapter {
                        (command, old_row) =
                            (adapter.command(command, &merged), old_row.map(|old| adapter.row(old, &merged)));
                    }
                    let may_miss_row = table.destination.operations.miss_rows() || pass.run.may_miss_row(id);
                    let (before, is_left_out) = (None, false);
                    pass.take(Held { id, table, manner, stamp, old_row, before, command, may_miss_row, is_left_out })
                        .await?;
                }
                Step::Other(Change::Truncate(ids)) => {
                    let mut tables = Vec::new();
                    for &id in &ids {
                        tables.push(pass.table_to_empty(id, None).await?);
                    }
                    pass.batch.in_order().await?.truncate(&tables, is_referred_to(&pass.replica.tables, &ids)).await?;
                }
                Step::Other(Change::Remove(id, condition)) => {
                    let table = pass.table_to_empty(id, Some(condition)).await?;
                    pass.batch.in_order().await?.remove(&table, condition).await?;
                }
                Step::Other(Change::UnappliedRemoval(id)) => pass.replica.own_rows.expect_removals(id),
                Step::Other(_) => {}
            }
        }
        pass.finish().await?;
        pass.applier.suspects.add(pass.batch.in_order().await?, pass.touched).await
    }

    /// Makes the checks that have been put off until the commit.
    pub async fn end_transaction(&mut self, connections: &Connections, tables: &Articles) -> Result<()> {
        let subscriber = &connections.subscriber;
        self.pinned.clear();
        self.singles = 0;
        for (id, written) in std::mem::take(&mut self.written) {
            let checked = match tables.definition(id) {
                None => Ok(()),
                Some(_) if self.tables.last(id).is_some_and(|prepared| written.is_of(prepared)) => {
                    written.check(subscriber).await
                }
                Some(altered) => Destination::find(subscriber, altered).await?.recheck(subscriber).await,
            };
            checked.map_err(|error| error.in_article(id))?;
        }
        std::mem::take(&mut self.suspects).settle(connections).await
    }
}

impl<'s, 'a> Pass<'_, '_, 's, 'a> {
    fn next_step(&mut self) -> Result<Option<Step<'s>>> {
        Ok(match self.run.next_change()? {
            Some(Change::Row(id, command)) => {
                let (described, old_row) = (Rc::clone(self.run.table(id)?), self.run.details().old_row);
                Some(Step::Row { id, described, command, old_row, manner: self.run.manner(), stamp: self.run.stamp() })
            }
            other => other.map(Step::Other),
        })
    }

    /// Sends all that is on its way, and checks the answers.
    async fn finish(&mut self) -> Result<()> {
        self.release_held().await?;
        self.batch.in_order().await?.finish().await
    }

    async fn take(&mut self, change: Held<'a>) -> Result<()> {
        let Connections { subscription, nodes, .. } = self.connections;
        if nodes.is_some() {
            self.applier.changed.insert(RelationId(change.table.destination.oid), change.stamp.transaction.lsn);
        }
        if self.held.is_empty() && change.table.destination.operations.are_all() && subscription.conflicts.is_none() {
            return self.send(change.id, change.table, change.command, change.manner).await;
        }
        check_fit(&change.table, change.command)?;
        let is_decided = change.manner.is_decided();
        if !change.table.destination.has_key {
            contested::note_keyless(&change, (self.merged, &mut self.touched));
        }
        self.held.push(change);
        if !is_decided {
            return Ok(());
        }
        // The decision covers no later transaction. And what becomes of the change decides what later ones find.
        self.applier.suspects.is_decided = true;
        self.run.commit_soon();
        self.release_held().await
    }

    /// Looks at the rows that the held changes are for, and sends what follows from that.
    async fn release_held(&mut self) -> Result<()> {
        let mut held = std::mem::take(&mut self.held);
        let mut by_article = BTreeMap::<_, Vec<_>>::new();
        held.iter_mut().for_each(|change| by_article.entry(change.id).or_default().push(change));
        let connections @ Connections { subscription, nodes, .. } = self.connections;
        let rule = subscription.conflicts.map(|conflicts| Rule::new(nodes.as_ref(), conflicts));
        let (mut settled, mut outcomes) = (Vec::new(), Vec::new());
        for mut changes in by_article.into_values() {
            let Some(table) = changes.first().map(|change| Rc::clone(&change.table)) else { continue };
            let blame = |error: Error| {
                if error.report().table.is_some() { error } else { table.destination.blame(error, None) }
            };
            match &rule {
                Some(rule) if nodes.is_some() && !table.destination.has_key => {
                    let (pipeline, rule) = (self.batch.in_order().await?, (rule, subscription.name.as_str()));
                    contested::check_keyless(pipeline, (&table, &changes), rule).await.map_err(blame)?;
                }
                _ if !table.destination.has_key => {}
                Some(rule) => {
                    let (pipeline, rule) = (self.batch.in_order().await?, (rule, subscription.name.as_str()));
                    let run = (self.merged, &mut self.touched);
                    let mut outcome =
                        contested::settle(pipeline, (&table, &mut changes), rule, run).await.map_err(blame)?;
                    settled.append(&mut outcome.conflicts);
                    outcomes.push(outcome);
                }
                None if table.destination.operations.are_all() => {}
                None => {
                    let pipeline = self.batch.in_order().await?;
                    settled.extend(kept::settle(pipeline, &table, &mut changes, self.merged).await.map_err(blame)?);
                }
            }
        }
        for change in held {
            if change.manner != Manner::Keep || rule.is_none() {
                self.send_held(&change).await?;
            } else if let Some(kind) = self.try_to_send(&change).await? {
                settled.push(contested::refused(&change, &change.table, kind, self.merged));
            }
        }
        if let Some(rule) =
            rule.filter(|rule| (rule.needs_all_versions() || rule.records_versions) && !outcomes.is_empty())
        {
            let subscriber = self.batch.in_order().await?.as_agent().await?;
            if rule.needs_all_versions() && !rule.is_sender_main {
                Versions::await_own_briefly(subscriber).await?;
            }
            for outcome in outcomes {
                outcome.confirm(subscriber, &rule).await?;
            }
        }
        if !settled.is_empty() {
            self.batch.in_order().await?.finish().await?;
            conflicts::record(connections, &settled).await?;
        }
        Ok(())
    }

    async fn send_held(&mut self, change: &Held<'a>) -> Result<()> {
        for command in change.before.into_iter().chain((!change.is_left_out).then_some(change.command)) {
            self.send(change.id, Rc::clone(&change.table), command, change.manner).await?;
        }
        Ok(())
    }

    /// Changes nothing, and returns the conflict, if there is one that no look at the change's key could find.
    async fn try_to_send(&mut self, change: &Held<'a>) -> Result<Option<Kind>> {
        let subscriber = self.batch.in_order().await?.as_agent().await?;
        subscriber.run("SAVEPOINT keeping").await?;
        self.send_held(change).await?;
        let Err(error) = self.batch.in_order().await?.finish().await else {
            return subscriber.run("RELEASE keeping").await.map(|()| None);
        };
        let kind = match change.command {
            Command::Insert(_) if error.is(&SqlState::UNIQUE_VIOLATION) => Kind::InsertExists,
            Command::Update(..) if error.is(&SqlState::UNIQUE_VIOLATION) => Kind::UpdateExists,
            Command::Update(..) if error.is(&SqlState::NO_DATA_FOUND) => Kind::UpdateMissing,
            Command::Delete(_) if error.is(&SqlState::NO_DATA_FOUND) => Kind::DeleteMissing,
            _ => return Err(error),
        };
        subscriber.run("ROLLBACK TO keeping; RELEASE keeping").await?;
        self.batch.in_order().await?.finish().await.map(|()| Some(kind))
    }

    async fn send(&mut self, id: ArticleId, table: Rc<Prepared>, command: Command<'a>, manner: Manner) -> Result<()> {
        let Destination { has_key, operations, .. } = &table.destination;
        if !has_key && operations.miss_rows() && !matches!(command, Command::Insert(_)) {
            if self.batch.in_order().await?.count_hits(&table, command).await? > 0 {
                self.replica.own_rows.count(id, &command);
            }
            return Ok(());
        }
        self.replica.own_rows.count(id, &command);
        if !matches!(command, Command::Insert(_)) && (manner != Manner::Merged || table.goes_singly.get()) {
            self.applier.singles += 1;
            if self.applier.singles >= SINGLES_PER_COMMIT {
                self.run.commit_soon();
            }
        }
        if !table.destination.deferrables.is_empty() {
            self.applier.written.entry(id).or_insert_with(|| Written::new(&table)).note(command);
        }
        match manner {
            Manner::Merged => self.batch.gather(table, command).await,
            Manner::Ordered => self.batch.in_order().await?.send(table, command, true).await,
            Manner::Exact | Manner::Keep => self.batch.in_order().await?.send(table, command, false).await,
            Manner::Overwrite => match self.batch.in_order().await?.force(&table, command).await {
                Ok(true) => Ok(()),
                Ok(false) => self.run.copy_instead(id),
                Err(error) => Err(error.in_article(id)),
            },
        }
    }

    /// The article's table, locked and checked. `None` where a node has dropped it.
    async fn table_to_change(&mut self, id: ArticleId, described: &Rc<Table>) -> Result<Option<Rc<Prepared>>> {
        let table = loop {
            match self.applier.tables.get(self.replica, id, described) {
                Some(Some(table)) => break table,
                Some(None) => return Ok(None),
                None => self.prepare_with_next(id, described).await?,
            }
        };
        if self.applier.pinned.insert(id) {
            if self.applier.is_ahead && (table.properties.is_observed || !table.destination.operations.are_all()) {
                let table = table.destination.shown();
                return Err(Error::restart(format!(
                    "something on the subscriber sees the order of changes to {table}"
                )));
            }
            self.batch.pin(&table);
        }
        Ok(Some(table))
    }

    /// Prepares this table, and those of the next changes in the same round trips.
    async fn prepare_with_next(&mut self, id: ArticleId, described: &Rc<Table>) -> Result<()> {
        // What becomes of a change that a person has decided says how the later ones are applied.
        while self.waiting.len() < LOOKAHEAD
            && !self.run.manner().is_decided()
            && let Some(step) = self.next_step()?
        {
            self.waiting.push_back(step);
        }
        let mut wanted = BTreeMap::from([(id, Rc::clone(described))]);
        for step in &self.waiting {
            if let Step::Row { id, described, .. } = step
                && self.applier.tables.last(*id).is_none()
            {
                wanted.entry(*id).or_insert_with(|| Rc::clone(described));
            }
        }
        self.finish().await?;
        self.applier.tables.prepare(self.connections, self.replica, wanted).await
    }

    /// As `table_to_change`, for a table that is to lose all its rows, or those that meet a `condition`.
    async fn table_to_empty(&mut self, id: ArticleId, condition: Option<&str>) -> Result<Rc<Prepared>> {
        let described = Rc::clone(self.run.table(id)?);
        let table = self.table_to_change(id, &described).await?.ok_or_else(|| missing_table(described.shown()))?;
        self.finish().await?;
        let (subscriber, Replica { tables, own_rows, .. }) = (&self.connections.subscriber, &mut *self.replica);
        // Release 0.1.0 let a second publisher in.
        subscriber.run("SET LOCAL ROLE NONE").await?;
        refuse_second_feeder(self.connections, &Vec::from_iter(tables.definition(id))).await?;
        let saved = own_rows.before_removal(subscriber, tables, id, condition).await;
        saved.map_err(|error| table.destination.blame(error, None)).map(|()| table)
    }
}
