//! Finding one row of a table in a queue segment, for `cdc.erase_history()`.

use std::collections::HashMap;

use pg_cdc_protocol::segment::{Command, Entry, Segment};
use pg_cdc_protocol::{ColumnNumber, FormatError, RelationId, Row, Table, Value};
use serde::Deserialize;

/// A table, and the text of some of a row's values by column number.
#[derive(Deserialize)]
pub struct Wanted {
    relation: RelationId,
    values: HashMap<ColumnNumber, Option<String>>,
}

impl Wanted {
    /// Whether the segment holds an old or new row with these values.
    pub fn is_in(&self, stored: &[u8]) -> Result<bool, FormatError> {
        let mut tables = HashMap::new();
        for entry in Segment::decode(stored)?.entries() {
            match entry? {
                Entry::Table(article, description) => {
                    tables.insert(article, Table::decode(description)?);
                }
                Entry::Command(article, command) => {
                    let (old, row) = match command {
                        Command::Insert(row) | Command::Delete(row) => (None, row),
                        Command::Update(old, new) => (old, new),
                    };
                    let table = tables.get(&article);
                    if table.is_some_and(|table| old.into_iter().chain([row]).any(|row| self.is(table, row))) {
                        return Ok(true);
                    }
                }
                _ => {}
            }
        }
        Ok(false)
    }

    /// A value that the queue leaves out may be the one that we look for, unless all of them are left out.
    fn is(&self, table: &Table, row: Row) -> bool {
        let mut verdicts = table
            .columns
            .iter()
            .zip(row.values())
            .filter(|&(_, value)| value != Value::Unchanged)
            .filter_map(|(column, value)| {
                let wanted = self.values.get(&column.number)?;
                Some(value == wanted.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes())))
            })
            .peekable();
        table.relation == self.relation && verdicts.peek().is_some() && verdicts.all(|is_equal| is_equal)
    }
}
