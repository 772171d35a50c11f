//! From the rows that the stream describes to those that the subscriber's table takes, where the two differ.

use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{Row, Value};

use super::net::Merged;

/// Where a value of the subscriber's row comes from.
pub enum Source {
    /// This place of the stream's row.
    Place(usize),
    Constant(Option<String>),
}

/// The source of each of the subscriber's columns.
pub struct Adapter(pub Vec<Source>);

impl Adapter {
    pub fn row<'a>(&self, row: Row, merged: &'a Merged) -> Row<'a> {
        let sent: Vec<_> = row.values().collect();
        let value = |source| match source {
            // One that is missing makes the row too short, which is found later.
            &Source::Place(place) => sent.get(place).copied(),
            Source::Constant(text) => Some(text.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes()))),
        };
        Row::encode(self.0.iter().filter_map(value), merged.alloc(Vec::new()))
    }

    pub fn command<'a>(&self, command: Command, merged: &'a Merged) -> Command<'a> {
        match command {
            Command::Insert(new) => Command::Insert(self.row(new, merged)),
            Command::Update(old, new) => Command::Update(old.map(|old| self.row(old, merged)), self.row(new, merged)),
            Command::Delete(old) => Command::Delete(self.row(old, merged)),
        }
    }
}
