//! From a change to its table, and from its manner to the way that it takes.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, FormatError, Table};
use pgcdc_connection::Session;
use pgcdc_delivery::{Articles, Change, Manner, Run};
use pgcdc_error::Result;

use super::net::Merged;
use super::ordered::Pipeline;
use super::prepared::Prepared;
use super::recheck::Written;
use super::sets::Batch;
use crate::connections::Connections;
use crate::destination::Destination;
use crate::schema::{Replica, is_referred_to, refuse_second_feeder};

/// A commit is due after about this many commands that go one by one. A row's dead versions cannot be pruned before it,
/// so a row that every transaction updates gets slower to find with each one that shares the commit.
const SINGLES_PER_COMMIT: u64 = 2000;

#[derive(Default)]
pub struct Applier {
    /// Each with the description that it was prepared for.
    prepared: HashMap<ArticleId, (Rc<Table>, Rc<Prepared>)>,
    /// The tables that the open transaction has locked and checked.
    pinned: HashSet<ArticleId>,
    /// What it has written to the tables that have deferrable constraints.
    written: BTreeMap<ArticleId, Written>,
    /// Its updates and deletes that are expected to go one by one.
    singles: u64,
}

/// One call of `apply`.
struct Pass<'p, 'r, 's, 'a> {
    applier: &'p mut Applier,
    connections: &'p Connections,
    replica: &'p mut Replica,
    run: &'p mut Run<'r, 's>,
    batch: Batch<'a>,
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
        let mut pass = Pass { applier: self, connections, replica, run, batch };
        while let Some(change) = pass.run.next_change()? {
            match change {
                Change::Row(id, command) => pass.change_row(id, command).await?,
                Change::Truncate(ids) => {
                    let mut tables = Vec::new();
                    for &id in &ids {
                        tables.push(pass.table_to_empty(id, None).await?);
                    }
                    pass.batch.in_order().await?.truncate(&tables, is_referred_to(&pass.replica.tables, &ids)).await?;
                }
                Change::Remove(id, condition) => {
                    let table = pass.table_to_empty(id, Some(condition)).await?;
                    pass.batch.in_order().await?.remove(&table, condition).await?;
                }
                Change::UnappliedRemoval(id) => pass.replica.own_rows.expect_removals(id),
                Change::Author(_) => {}
            }
        }
        pass.finish().await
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
                Some(_) if self.prepared.get(&id).is_some_and(|(_, table)| written.is_of(table)) => {
                    written.check(subscriber).await
                }
                Some(altered) => Destination::find(subscriber, &altered.table()).await?.recheck(subscriber).await,
            };
            checked.map_err(|error| error.in_article(id))?;
        }
        Ok(())
    }
}

impl<'a> Pass<'_, '_, '_, 'a> {
    /// Sends all that is on its way, and checks the answers.
    async fn finish(&mut self) -> Result<()> {
        self.batch.in_order().await?.finish().await
    }

    async fn change_row(&mut self, id: ArticleId, command: Command<'a>) -> Result<()> {
        let (table, manner) = (self.table_to_change(id).await?, self.run.manner());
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
    async fn table_to_change(&mut self, id: ArticleId) -> Result<Rc<Prepared>> {
        let described = self.run.table(id)?;
        let table = match self.applier.prepared.get(&id) {
            Some((known, table)) if Rc::ptr_eq(known, described) => Rc::clone(table),
            _ => self.prepare(id, Rc::clone(described)).await?,
        };
        if self.applier.pinned.insert(id) {
            self.batch.pin(&table).await?;
        }
        Ok(table)
    }

    async fn prepare(&mut self, id: ArticleId, described: Rc<Table>) -> Result<Rc<Prepared>> {
        self.finish().await?;
        let subscriber = &self.connections.subscriber;
        let unknown = || FormatError::Malformed("a command is for a table that the subscriber was never given".into());
        let definition = self.replica.tables.definition(id).ok_or_else(unknown)?;
        // The last table's owner may have no right to look in this one's schema.
        subscriber.run("SET LOCAL ROLE NONE").await?;
        self.replica.check_destination(self.connections, id, definition).await?;
        // The stream names types as the publisher does.
        let mut table = Table::clone(&described);
        for column in &mut table.columns {
            let same = definition.column(column.number).filter(|it| it.type_id == (column.type_oid, column.typmod));
            same.inspect(|same| column.type_name.clone_from(&same.type_name));
        }
        let table = Rc::new(Prepared::new(Destination::find(subscriber, &table).await?, definition));
        self.applier.prepared.insert(id, (described, Rc::clone(&table)));
        Ok(table)
    }

    /// As `table_to_change`, for a table that is to lose all its rows, or those that meet a `condition`.
    async fn table_to_empty(&mut self, id: ArticleId, condition: Option<&str>) -> Result<Rc<Prepared>> {
        let table = self.table_to_change(id).await?;
        self.finish().await?;
        let (subscriber, Replica { tables, own_rows, .. }) = (&self.connections.subscriber, &mut *self.replica);
        // Release 0.1.0 let a second publisher in.
        subscriber.run("SET LOCAL ROLE NONE").await?;
        refuse_second_feeder(self.connections, &Vec::from_iter(tables.definition(id))).await?;
        let saved = own_rows.before_removal(subscriber, tables, id, condition).await;
        saved.map_err(|error| table.destination.blame(error, None)).map(|()| table)
    }
}
