//! From a change to its table, and from its manner to the way that it takes.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use futures_util::future::try_join_all;
use pg_cdc_protocol::documents::Definition;
use pg_cdc_protocol::name::Quoted;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, Table};
use pgcdc_connection::Session;
use pgcdc_delivery::{Articles, Change, Manner, Run};
use pgcdc_error::{Error, Result};

use super::adapter::{Adapter, Source};
use super::kept;
use super::net::Merged;
use super::ordered::{Pipeline, check_fit};
use super::prepared::Prepared;
use super::properties::{Facts, Properties};
use super::recheck::Written;
use super::sets::Batch;
use crate::conflicts;
use crate::connections::Connections;
use crate::destination::Destination;
use crate::schema::{Replica, is_referred_to, refuse_second_feeder};

/// A commit is due after about this many commands that go one by one. A row's dead versions cannot be pruned before it,
/// so a row that every transaction updates gets slower to find with each one that shares the commit.
const SINGLES_PER_COMMIT: u64 = 2000;

/// At a table that is not prepared, so many changes are read ahead, and all their tables are prepared together.
const LOOKAHEAD: usize = SINGLES_PER_COMMIT as usize;

#[derive(Default)]
pub struct Applier {
    /// The open transaction comes before its turn, which nothing on the subscriber must be able to see.
    pub is_ahead: bool,
    prepared: HashMap<ArticleId, Known>,
    /// The tables that the open transaction has locked and checked.
    pinned: HashSet<ArticleId>,
    /// What it has written to the tables that have deferrable constraints.
    written: BTreeMap<ArticleId, Written>,
    /// Its updates and deletes that are expected to go one by one.
    singles: u64,
}

struct Known {
    /// The description that was last found to be the one below.
    described: Rc<Table>,
    /// What it was prepared for, with the subscriber's names of types.
    table: Table,
    prepared: Rc<Prepared>,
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
}

/// A change on its way to its table.
pub struct Held<'a> {
    id: ArticleId,
    table: Rc<Prepared>,
    manner: Manner,
    /// That of its transaction.
    pub lsn: Lsn,
    /// What must be done first.
    pub before: Option<Command<'a>>,
    pub command: Command<'a>,
    /// It is to be passed over if its row is not there.
    pub may_miss_row: bool,
    pub is_left_out: bool,
}

/// A change, with what the run said of it at the time.
enum Step<'s> {
    Row(ArticleId, Rc<Table>, Command<'s>, Manner, Lsn),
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
        };
        while let Some(step) = pass.waiting.pop_front().map_or_else(|| pass.next_step(), |step| Ok(Some(step)))? {
            match step {
                Step::Row(id, described, command, manner, lsn) => {
                    let table = pass.table_to_change(id, &described).await?;
                    let command = table.adapter.as_ref().map_or(command, |adapter| adapter.command(command, &merged));
                    let may_miss_row = table.destination.operations.miss_rows() || pass.run.may_miss_row(id);
                    pass.take(Held { id, table, manner, lsn, before: None, command, may_miss_row, is_left_out: false })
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
        pass.finish().await
    }

    fn table(&mut self, replica: &Replica, id: ArticleId, described: &Rc<Table>) -> Option<Rc<Prepared>> {
        let known = self.prepared.get_mut(&id)?;
        if !Rc::ptr_eq(&known.described, described) {
            replica.tables.definition(id).filter(|definition| translate(described, definition) == known.table)?;
            known.described = Rc::clone(described);
        }
        Some(Rc::clone(&known.prepared))
    }

    /// Prepares these tables in the same round trips. It needs a transaction.
    pub async fn prepare(
        &mut self,
        connections: &Connections,
        replica: &Replica,
        wanted: BTreeMap<ArticleId, Rc<Table>>,
    ) -> Result<()> {
        let names: Vec<_> = wanted.values().map(|table| Quoted::qualified(&table.schema, &table.name)).collect();
        let ((), found, facts) = tokio::try_join!(
            biased;
            // The last table's owner may have no right to look in these ones' schemas.
            connections.subscriber.run("SET LOCAL ROLE NONE"),
            try_join_all(wanted.iter().map(|(&id, described)| find(connections, replica, id, described))),
            Facts::read(&connections.subscriber, names.iter()),
        )?;
        for (((id, described), (destination, definition, adapter)), facts) in wanted.into_iter().zip(found).zip(facts) {
            let properties = Properties::new(&destination, definition, facts);
            let (table, prepared) =
                (translate(&described, definition), Rc::new(Prepared::new(destination, properties, adapter)));
            self.prepared.insert(id, Known { described, table, prepared });
        }
        Ok(())
    }

    /// Statements name types and tables, and any of them may be about to change.
    pub fn forget_statements(&mut self) {
        self.prepared.clear();
    }

    /// Makes the checks that deferrable constraints have put off until the commit.
    pub async fn end_transaction(&mut self, subscriber: &Session, tables: &Articles) -> Result<()> {
        self.pinned.clear();
        self.singles = 0;
        for (id, written) in std::mem::take(&mut self.written) {
            let checked = match tables.definition(id) {
                None => Ok(()),
                Some(_) if self.prepared.get(&id).is_some_and(|known| written.is_of(&known.prepared)) => {
                    written.check(subscriber).await
                }
                Some(altered) => Destination::find(subscriber, altered).await?.recheck(subscriber).await,
            };
            checked.map_err(|error| error.in_article(id))?;
        }
        Ok(())
    }
}

impl<'s, 'a> Pass<'_, '_, 's, 'a> {
    fn next_step(&mut self) -> Result<Option<Step<'s>>> {
        Ok(match self.run.next_change()? {
            Some(Change::Row(id, command)) => {
                let lsn = self.run.details().transaction.map_or(Lsn(0), |transaction| transaction.lsn);
                Some(Step::Row(id, Rc::clone(self.run.table(id)?), command, self.run.manner(), lsn))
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
        if self.held.is_empty() && change.table.destination.operations.are_all() {
            return self.send(change.id, change.table, change.command, change.manner).await;
        }
        check_fit(&change.table, change.command)?;
        let manner = change.manner;
        self.held.push(change);
        // What becomes of a change that overwrites decides which of the later ones are applied.
        if manner == Manner::Overwrite { self.release_held().await } else { Ok(()) }
    }

    /// Looks at the rows that the held changes are for, and sends what follows from that.
    async fn release_held(&mut self) -> Result<()> {
        let mut held = std::mem::take(&mut self.held);
        let mut by_article = BTreeMap::<_, Vec<_>>::new();
        held.iter_mut().for_each(|change| by_article.entry(change.id).or_default().push(change));
        for mut changes in by_article.into_values() {
            let Some(table) = changes.first().map(|change| Rc::clone(&change.table)) else { continue };
            if table.destination.has_key && !table.destination.operations.are_all() {
                let pipeline = self.batch.in_order().await?;
                let settled = kept::settle(pipeline, &table, &mut changes, self.merged).await;
                let settled = settled.map_err(|error| table.destination.blame(error, None))?;
                if !settled.is_empty() {
                    pipeline.finish().await?;
                    conflicts::record(self.connections, &settled).await?;
                }
            }
        }
        for Held { id, table, manner, before, command, is_left_out, .. } in held {
            for command in before.into_iter().chain((!is_left_out).then_some(command)) {
                self.send(id, Rc::clone(&table), command, manner).await?;
            }
        }
        Ok(())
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
            Manner::Exact => self.batch.in_order().await?.send(table, command, false).await,
            Manner::Overwrite => match self.batch.in_order().await?.force(&table, command).await {
                Ok(true) => Ok(()),
                Ok(false) => self.run.copy_instead(id),
                Err(error) => Err(error.in_article(id)),
            },
        }
    }

    /// The article's table, locked and checked.
    async fn table_to_change(&mut self, id: ArticleId, described: &Rc<Table>) -> Result<Rc<Prepared>> {
        let table = loop {
            match self.applier.table(self.replica, id, described) {
                Some(table) => break table,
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
        Ok(table)
    }

    /// Prepares this table, and those of the next changes in the same round trips.
    async fn prepare_with_next(&mut self, id: ArticleId, described: &Rc<Table>) -> Result<()> {
        // What becomes of a change that overwrites decides which of the later ones are applied.
        while self.waiting.len() < LOOKAHEAD
            && self.run.manner() != Manner::Overwrite
            && let Some(step) = self.next_step()?
        {
            self.waiting.push_back(step);
        }
        let mut wanted = BTreeMap::from([(id, Rc::clone(described))]);
        for step in &self.waiting {
            if let Step::Row(id, described, ..) = step
                && !self.applier.prepared.contains_key(id)
            {
                wanted.entry(*id).or_insert_with(|| Rc::clone(described));
            }
        }
        self.finish().await?;
        self.applier.prepare(self.connections, self.replica, wanted).await
    }

    /// As `table_to_change`, for a table that is to lose all its rows, or those that meet a `condition`.
    async fn table_to_empty(&mut self, id: ArticleId, condition: Option<&str>) -> Result<Rc<Prepared>> {
        let table = self.table_to_change(id, &Rc::clone(self.run.table(id)?)).await?;
        self.finish().await?;
        let (subscriber, Replica { tables, own_rows, .. }) = (&self.connections.subscriber, &mut *self.replica);
        // Release 0.1.0 let a second publisher in.
        subscriber.run("SET LOCAL ROLE NONE").await?;
        refuse_second_feeder(self.connections, &Vec::from_iter(tables.definition(id))).await?;
        let saved = own_rows.before_removal(subscriber, tables, id, condition).await;
        saved.map_err(|error| table.destination.blame(error, None)).map(|()| table)
    }
}

/// The subscriber's table for an article that the stream has described so, and that article's definition.
async fn find<'r>(
    connections: &Connections,
    replica: &'r Replica,
    id: ArticleId,
    described: &Table,
) -> Result<(Destination, &'r Definition, Option<Adapter>)> {
    let unknown = || FormatError::Malformed("a command is for a table that the subscriber was never given".into());
    let definition = replica.tables.definition(id).ok_or_else(unknown)?;
    let mut table = translate(described, definition);
    let adapter = definition.origin.as_ref().map(|origin| {
        let sources =
            [Source::Constant(Some(origin.clone()))].into_iter().chain((0..table.columns.len()).map(Source::Place));
        let Table { columns, .. } = definition.table();
        if !table.key.is_empty() {
            table.key.extend(columns.first().map(|column| column.number));
        }
        table.columns.splice(..0, columns.into_iter().take(1));
        Adapter(sources.collect())
    });
    let checked = replica.check_destination(connections, id, definition);
    let (checked, destination) =
        tokio::join!(biased; checked, Destination::find_as(&connections.subscriber, &table, Some(definition)));
    Ok((checked.and(destination)?, definition, adapter))
}

/// The stream names types as the publisher does.
fn translate(described: &Table, definition: &Definition) -> Table {
    let mut table = described.clone();
    for column in &mut table.columns {
        let same = definition.column(column.number).filter(|it| it.type_id == (column.type_oid, column.typmod));
        same.inspect(|same| column.type_name.clone_from(&same.type_name));
    }
    table
}
