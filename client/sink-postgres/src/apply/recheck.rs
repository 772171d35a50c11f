//! Which rows a transaction must check against `deferrable` constraints before it commits.

use std::rc::Rc;

use pg_cdc_protocol::name::Quoted;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{Row, Value};
use pgcdc_connection::Session;
use pgcdc_error::Result;

use super::ordered::Pipeline;
use super::prepared::Prepared;
use super::set_statements;
use super::values::Array;
use crate::deferrable::Deferrable;
use crate::destination::Destination;

/// Past so many bytes of keys for one constraint, they are forgotten, and all of the table is checked.
const KEY_BYTES: usize = 1 << 20;

/// The rows that a transaction has written to one table.
pub struct Written {
    table: Rc<Prepared>,
    /// For each constraint. `None` stands for all rows.
    keys: Vec<Option<Keys>>,
}

/// Values by which an index finds those rows, and perhaps others.
struct Keys {
    places: Vec<usize>,
    /// One for each place.
    arrays: Vec<Array>,
}

impl Written {
    pub fn new(table: &Rc<Prepared>) -> Self {
        let destination = &table.destination;
        let keys = destination.deferrables.iter().map(|constraint| Keys::new(destination, constraint)).collect();
        Self { table: Rc::clone(table), keys }
    }

    pub fn note(&mut self, command: Command) {
        let (old, new) = match command {
            Command::Insert(new) => (new, new),
            Command::Update(old, new) => (old.unwrap_or(new), new),
            Command::Delete(_) => return,
        };
        for (keys, constraint) in self.keys.iter_mut().zip(&self.table.destination.deferrables) {
            keys.take_if(|keys| !keys.add(old, new, constraint));
        }
    }

    /// False where a schema change has come since the first of the rows.
    pub fn is_of(&self, table: &Rc<Prepared>) -> bool {
        Rc::ptr_eq(&self.table, table)
    }

    pub async fn check(&self, subscriber: &Session) -> Result<()> {
        let destination = &self.table.destination;
        for (keys, constraint) in self.keys.iter().zip(&destination.deferrables) {
            let is_suspect = match keys {
                Some(keys) => keys.have_conflict(subscriber, &self.table, constraint).await?,
                None => true,
            };
            if is_suspect {
                constraint.check(subscriber, destination.oid, destination.shown()).await?;
            }
        }
        Ok(())
    }
}

impl Keys {
    /// The article's key, or else the constraint's own columns.
    fn new(table: &Destination, constraint: &Deferrable) -> Option<Self> {
        let own: Vec<_> = constraint.columns().map(Quoted::new).collect();
        let columns = table.columns.iter().enumerate().filter(|(_, column)| !column.is_nameless);
        let places: Vec<_> = columns
            .filter(|(_, column)| if table.has_key { column.identifies } else { own.contains(&column.name) })
            .map(|(place, _)| place)
            .collect();
        (!places.is_empty()).then(|| Self { arrays: vec![Array::default(); places.len()], places })
    }

    /// False where the keys no longer find every row.
    fn add(&mut self, old: Row, new: Row, constraint: &Deferrable) -> bool {
        let values = new.values().zip(old.values()).map(|(new, old)| new.or(old));
        let key: Vec<_> =
            values.enumerate().filter(|(at, _)| self.places.contains(at)).map(|(_, value)| value).collect();
        if key.contains(&Value::Null) {
            return !constraint.are_nulls_equal;
        }
        self.arrays.iter_mut().zip(&key).for_each(|(array, &value)| array.push(value));
        !key.contains(&Value::Unchanged) && self.arrays.iter().map(Array::bytes).sum::<usize>() <= KEY_BYTES
    }

    async fn have_conflict(&self, subscriber: &Session, table: &Rc<Prepared>, constraint: &Deferrable) -> Result<bool> {
        if self.arrays.iter().all(|array| array.bytes() == 0) {
            return Ok(false);
        }
        let (sent, condition) = set_statements::lookup(&table.destination, &self.places);
        let query = constraint.violation(&sent, &condition);
        Ok(Pipeline::new(subscriber).count_set(table, query, self.arrays.clone()).await? > 0)
    }
}
