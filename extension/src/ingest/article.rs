//! An article: which of a source's rows and columns a publication takes, and under what name.

use pg_cdc_protocol::documents::{Bound, Operation, Operations, PublicationId, StoredArticle};
use pg_cdc_protocol::pgoutput::Change;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, ColumnNumber, FormatError, Row, Table, Value};

use crate::postgres::error::Failure;
use crate::postgres::filter::Filter;

pub struct Article {
    pub id: ArticleId,
    pub publication: PublicationId,
    pub has_details: bool,
    pub operations: Operations,
    /// The destination, as a segment holds it.
    pub description: Vec<u8>,
    table: Table,
    /// Where its columns stand in the source's rows, unless they are all of them.
    positions: Option<Vec<usize>>,
    /// For each of its columns, whether it is in the key. Empty where there is no key.
    key: Vec<bool>,
    /// With the positions of the columns that it reads.
    filter: Option<(Filter, Vec<usize>)>,
}

/// Room for the rows of one command, kept only to be used again.
#[derive(Default)]
pub struct Buffers {
    old: Vec<u8>,
    new: Vec<u8>,
    key: Vec<u8>,
}

impl Article {
    pub fn new(stored: StoredArticle, source: &Table) -> Result<Self, FormatError> {
        let StoredArticle {
            id,
            publication,
            schema,
            name,
            columns,
            filter,
            filter_columns,
            has_details,
            operations,
            ..
        } = stored;
        let find = |numbers: &[ColumnNumber]| {
            let positions: Option<Vec<_>> = numbers.iter().map(|&number| source.position(number)).collect();
            positions.ok_or_else(|| FormatError::Malformed("an article has a column that its table lacks".into()))
        };
        let (positions, read) = (find(&columns)?, find(&filter_columns)?);
        let columns = positions.iter().map(|&at| source.columns[at].clone()).collect();
        let table = Table { relation: source.relation, schema, name, columns, key: source.key.clone() };
        let inputs: Vec<_> = read.iter().map(|&at| &source.columns[at]).collect();
        Ok(Self {
            id,
            publication,
            has_details,
            operations,
            description: table.encode()?,
            positions: (positions.len() < source.columns.len()).then_some(positions),
            key: if table.key.is_empty() { Vec::new() } else { table.marks(&table.key) },
            filter: filter.map(|tree| (Filter::new(&tree, &inputs), read)),
            table,
        })
    }

    pub fn needs_old_rows(&self) -> bool {
        self.filter.is_some() || self.has_details
    }

    /// The bound's condition, if subscribers have the columns that it reads.
    pub fn condition<'b>(&self, bound: &'b Bound) -> Option<&'b str> {
        let is_published = |name: &String| self.table.columns.iter().any(|column| column.name == *name);
        bound.columns.iter().all(is_published).then_some(&bound.condition)
    }

    /// What a change is to a subscriber, if anything, and as much of the old row as the WAL has.
    /// `layout` is where the source's columns stand in its rows.
    pub fn command<'a>(
        &self,
        change: Change<'a>,
        layout: &[usize],
        may_be_reordered: bool,
        buffers: &'a mut Buffers,
    ) -> Result<Option<(Command<'a>, Option<Row<'a>>)>, Failure> {
        let (old, mut new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update(old, new) => (old, Some(new)),
            Change::Delete(old) => (Some(old), None),
        };
        let mut is_update = matches!(change, Change::Update(..));
        let is_whole = old.is_some_and(|old| old.is_whole);
        let mut old_row = old.map(|old| old.row);

        // Most articles take rows as they are.
        if self.filter.is_some() || self.positions.is_some() || may_be_reordered {
            let before: Option<Vec<_>> = old_row.map(|row| row.values().collect());
            let after: Option<Vec<_>> = new.map(|row| row.values().collect());
            let whole_after = |at: usize| {
                let value = |row: &Option<Vec<Value<'a>>>| row.as_ref().map_or(Value::Unchanged, |row| row[layout[at]]);
                value(&after).or(value(&before))
            };
            let was_in = before.as_ref().map_or(Ok(is_update), |row| self.admits(|at| row[layout[at]]))?;
            let is_in = after.is_some() && self.admits(whole_after)?;
            is_update = was_in && is_in;

            old_row = before.as_ref().filter(|_| was_in).map(|row| self.cut(|at| row[layout[at]], &mut buffers.old));
            new = match after.as_ref().filter(|_| is_in) {
                // A row that enters the filter is inserted, with the large values that the update left alone.
                Some(_) if !was_in => Some(self.cut(whole_after, &mut buffers.new)),
                row => row.map(|row| self.cut(|at| row[layout[at]], &mut buffers.new)),
            };
            let is_same = |(old, new): (Row, Row)| old.values().zip(new.values()).all(|(old, new)| new.or(old) == old);
            if self.positions.is_some() && is_whole && old_row.zip(new).is_some_and(is_same) {
                return Ok(None);
            }
        }

        let command = match (old_row, new) {
            (old, Some(new)) if is_update => {
                let old = old.filter(|&old| !self.has_same_key(old, new));
                Some(Command::Update(old.map(|old| self.identity(old, &mut buffers.key)), new))
            }
            (_, Some(new)) => Some(Command::Insert(new)),
            (old, None) => old.map(|old| Command::Delete(self.identity(old, &mut buffers.key))),
        };
        let is_carried = |command: &Command| {
            self.operations.include(match command {
                Command::Insert(_) => Operation::Insert,
                Command::Update(..) => Operation::Update,
                Command::Delete(_) => Operation::Delete,
            })
        };
        Ok(command.filter(is_carried).map(|command| (command, old_row)))
    }

    fn admits<'v>(&self, value: impl Fn(usize) -> Value<'v>) -> Result<bool, Failure> {
        self.filter.as_ref().map_or(Ok(true), |(filter, read)| filter.holds(read.iter().map(|&at| value(at))))
    }

    fn cut<'a, 'v>(&self, value: impl Fn(usize) -> Value<'v>, buffer: &'a mut Vec<u8>) -> Row<'a> {
        match &self.positions {
            Some(positions) => Row::encode(positions.iter().map(|&at| value(at)), buffer),
            None => Row::encode((0..self.table.columns.len()).map(value), buffer),
        }
    }

    /// What a subscriber needs of an old row to find it. Capture makes the WAL hold more than that.
    fn identity<'a>(&self, old: Row<'a>, buffer: &'a mut Vec<u8>) -> Row<'a> {
        if self.key.is_empty() {
            return old;
        }
        let values = old.values().zip(&self.key).map(|(value, &is_key)| if is_key { value } else { Value::Unchanged });
        Row::encode(values, buffer)
    }

    /// A large key that an update left alone is missing from the new row, and so does not count as the same.
    fn has_same_key(&self, old: Row, new: Row) -> bool {
        !self.key.is_empty()
            && old.values().zip(new.values()).zip(&self.key).all(|((old, new), &is_key)| !is_key || old == new)
    }
}
