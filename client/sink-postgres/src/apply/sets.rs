//! Set apply: a run of commands goes to the subscriber as its net effect, in a few statements for each table.
//!
//! # Why the subscriber cannot tell the difference
//!
//! A run lies inside one of its transactions, so no other session sees the order. Within the transaction only code that
//! runs for each row could. A command for such an *observed* table is therefore sent alone, with all before it applied.
//!
//! Each statement must hit as many rows as it was sent, under a unique index or by counting equal rows. Keys that came
//! and went must be absent, and every value of a second unique index is written. So where a row is missing, or stays in
//! the way, a set fails as ordered apply would. The caller then rolls back and applies the run in order, which finds
//! the transaction at fault. Where the subscriber has a check that the publisher lacks, every version of a row is
//! written.

use std::rc::Rc;

use foldhash::HashMap;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{Row, Value};
use pgcdc_error::Result;

use super::net::{Merged, Net};
use super::ordered::{Pipeline, ROWS_PER_STATEMENT, check_fit};
use super::prepared::Prepared;
use super::properties::Properties;
use super::set_statements::{self, Reach};
use super::statements::{self, Shape, identifying_row};
use super::values::Array;

/// Printing every row of a table costs about as much as this many scans that only compare.
const SCANS_PER_PRINTING: usize = 16;

/// Sets must be able to spare so many statements, to make up for confirming the tables' properties.
const FEWEST_SPARED: usize = 16;

/// So many commands of a run go ahead, which keeps the subscriber at work while we gather and reduce the rest.
const HEAD_START: usize = 4096;

/// Commands that are gathered on their way into a pipeline.
pub struct Batch<'a> {
    pipeline: Pipeline<'a>,
    merged: &'a Merged,
    tables: Vec<Rc<Prepared>>,
    /// So many of those have had their properties confirmed.
    confirmed: usize,
    /// By OID, the places in `tables`.
    places: HashMap<u32, usize>,
    commands: Vec<(usize, Command<'a>)>,
}

/// One table's part of a run.
struct Part<'p, 'a> {
    pipeline: &'p mut Pipeline<'a>,
    table: &'p Rc<Prepared>,
    properties: &'p Properties,
}

impl<'a> Batch<'a> {
    pub fn new(pipeline: Pipeline<'a>, merged: &'a Merged) -> Self {
        let (tables, confirmed, places, commands) = Default::default();
        Self { pipeline, merged, tables, confirmed, places, commands }
    }

    pub async fn gather(&mut self, table: Rc<Prepared>, command: Command<'a>) -> Result<()> {
        check_fit(&table, command)?;
        let place = *self.places.entry(table.destination.oid).or_insert(self.tables.len());
        if place == self.tables.len() {
            self.tables.push(table);
        }
        self.commands.push((place, command));
        // A table without a key would pay for it with one more scan.
        let is_due = self.commands.len() == HEAD_START && self.confirmed == 0;
        if is_due && self.tables.iter().all(|table| table.destination.has_key) {
            self.send_gathered().await?;
        }
        Ok(())
    }

    /// Comes before a transaction's first change to a table.
    pub fn pin(&mut self, table: &Rc<Prepared>) {
        self.pipeline.pin(table);
    }

    /// Sends what has been gathered, and returns the pipeline for something that must follow it.
    pub async fn in_order(&mut self) -> Result<&mut Pipeline<'a>> {
        self.send_gathered().await?;
        self.tables.clear();
        self.confirmed = 0;
        self.places.clear();
        Ok(&mut self.pipeline)
    }

    async fn send_gathered(&mut self) -> Result<()> {
        let Self { pipeline, merged, tables, confirmed, commands, .. } = self;
        if commands.len() >= tables.len() + FEWEST_SPARED {
            pipeline.confirm(&tables[std::mem::replace(confirmed, tables.len())..]).await?;
            let is_observed = |&(place, _): &(usize, _)| tables[place].properties.is_observed;
            for piece in commands.chunk_by_mut(|one, next| !is_observed(one) && !is_observed(next)) {
                piece.sort_by_key(|&(place, _)| place);
                for own in piece.chunk_by(|one, next| one.0 == next.0) {
                    let (place, own) = (own[0].0, own.iter().map(|&(_, command)| command).collect::<Vec<_>>());
                    Part { pipeline, table: &tables[place], properties: &tables[place].properties }
                        .send(&own, merged)
                        .await?;
                }
            }
        } else {
            for &(place, command) in &*commands {
                pipeline.send(Rc::clone(&tables[place]), command, true).await?;
            }
        }
        commands.clear();
        Ok(())
    }
}

impl<'a> Part<'_, 'a> {
    async fn send(&mut self, mut commands: &[Command<'a>], merged: &'a Merged) -> Result<()> {
        let changes = commands.iter().filter(|command| !matches!(command, Command::Insert(_))).count();
        if !self.properties.takes_sets || changes == 0 {
            return self.send_each(commands).await;
        }
        let singles = self.pipeline.singles;
        while !commands.is_empty() {
            let net = Net::of(commands, &self.properties.identity, merged);
            let (stretch, rest) = commands.split_at(net.commands.max(1));
            let few = if self.scans() { SCANS_PER_PRINTING } else { 2 };
            if stretch.len() < few {
                self.send_each(stretch).await?
            } else {
                self.send_net(net).await?
            }
            commands = rest;
        }
        self.table.goes_singly.set(2 * (self.pipeline.singles - singles) > changes);
        Ok(())
    }

    /// The pipeline sends a long run of inserts together.
    async fn send_each(&mut self, commands: &[Command<'a>]) -> Result<()> {
        for &command in commands {
            self.pipeline.send(Rc::clone(self.table), command, true).await?;
        }
        Ok(())
    }

    async fn send_net(&mut self, Net { mut deletes, passing, mut updates, inserts, .. }: Net<'a>) -> Result<()> {
        let (table, properties) = (self.table, self.properties);
        let (destination, identity) = (&table.destination, &properties.identity);
        // Neighbours in the index are looked up one after the other. Integers sort rightly by length and then by text.
        let rank = |&command: &Command<'a>| match identity.pick(identifying_row(command).values()).next() {
            Some(Value::Text(text)) => (text.len(), text),
            _ => (0, &[][..]),
        };
        deletes.sort_by_cached_key(rank);
        if !identity.is_constrained.contains(&true) {
            updates.sort_by_cached_key(|command| (left_alone(*command), rank(command)));
        }

        self.send_set(&deletes).await?;
        if !passing.is_empty() {
            let sql = set_statements::by_key(destination, &Shape::Update(Vec::new()));
            self.pipeline.send_set(table, sql, self.arrays(&passing), 0).await?;
        }
        for alike in updates.chunk_by(|&one, &next| left_alone(one) == left_alone(next)) {
            self.send_set(alike).await?;
        }
        self.send_each(&inserts).await
    }

    /// Updates or deletes of one shape.
    async fn send_set(&mut self, commands: &[Command<'a>]) -> Result<()> {
        if commands.len() < 2 || self.scans() && commands.len() < SCANS_PER_PRINTING && self.is_independent(commands) {
            return self.send_each(commands).await;
        }
        let (table, (shape, _)) = (self.table, statements::plan(&self.table.destination, commands[0]));
        if table.destination.has_key {
            let sql = set_statements::by_key(&table.destination, &shape);
            for some in commands.chunks(ROWS_PER_STATEMENT) {
                self.pipeline.send_set(table, sql.clone(), self.arrays(some), some.len() as u64).await?;
            }
            return Ok(());
        }
        let (arrays, rows) = (self.arrays(commands), commands.len() as u64);
        let reach = self.indexed().map_or(Reach::Scan, |column| {
            let is_null = |&command: &Command| identifying_row(command).values().nth(column) == Some(Value::Null);
            Reach::Index { column, wants_null: commands.iter().any(is_null) }
        });
        let other_joins = |are| format!("SET LOCAL enable_nestloop = {are}; SET LOCAL enable_mergejoin = {are}");
        self.pipeline.send_setting(table, other_joins("off")).await?;
        self.pipeline.send_set(table, set_statements::by_text(&table.destination, &shape, reach), arrays, rows).await?;
        self.pipeline.send_setting(table, other_joins("on")).await
    }

    /// Without a key, one update's new row could be taken for the old row of a later one.
    fn is_independent(&self, commands: &[Command]) -> bool {
        let new_rows: Vec<Row> = commands.iter().filter_map(|&command| new_row(command)).collect();
        !commands.iter().any(|&command| new_rows.contains(&identifying_row(command)))
    }

    fn arrays(&self, commands: &[Command]) -> Vec<Array> {
        Array::columns(commands.iter().map(|&command| statements::plan(&self.table.destination, command).1))
    }

    fn indexed(&self) -> Option<usize> {
        self.properties.indexed.filter(|&at| !self.table.destination.columns[at].is_array())
    }

    fn scans(&self) -> bool {
        !self.table.destination.has_key && self.indexed().is_none()
    }
}

fn new_row(command: Command) -> Option<Row> {
    if let Command::Update(_, new) = command { Some(new) } else { None }
}

/// The places of the large values that an update does not set.
fn left_alone(command: Command) -> Vec<usize> {
    let values = new_row(command).into_iter().flat_map(|row| row.values());
    values.enumerate().filter(|(_, value)| *value == Value::Unchanged).map(|(at, _)| at).collect()
}
