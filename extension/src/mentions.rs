//! Finding one row of a table in a queue segment, for `cdc.erase_history()`.

use std::collections::{BTreeSet, HashMap};

use pg_cdc_protocol::segment::{Command, Entry, Segment};
use pg_cdc_protocol::{ColumnNumber, FormatError, RelationId, Row, Table, Value};
use serde::Deserialize;

/// A table, and the text of some of a row's values by column number.
#[derive(Deserialize)]
pub struct Wanted {
    relation: RelationId,
    values: HashMap<ColumnNumber, Option<String>>,
}

/// Calls `visit` for each old and new row that a segment has of a table.
fn visit_rows(stored: &[u8], relation: RelationId, mut visit: impl FnMut(&Table, Row)) -> Result<(), FormatError> {
    let (mut tables, mut whole_old) = (HashMap::new(), None);
    for entry in Segment::decode(stored)?.entries() {
        match entry? {
            Entry::Table(article, description) => {
                tables.insert(article, Table::decode(description)?);
            }
            Entry::OldRow(row) => whole_old = Some(row),
            Entry::Command(article, command) => {
                let (old, row) = match command {
                    Command::Insert(row) | Command::Delete(row) => (None, row),
                    Command::Update(old, new) => (old, new),
                };
                let old = whole_old.take().or(old);
                if let Some(table) = tables.get(&article).filter(|table| table.relation == relation) {
                    old.into_iter().chain([row]).for_each(|row| visit(table, row));
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// The distinct texts that a segment has in one column.
pub fn values(stored: &[u8], relation: RelationId, number: ColumnNumber) -> Result<BTreeSet<String>, FormatError> {
    let mut found = BTreeSet::new();
    visit_rows(stored, relation, |table, row| {
        let mut values = table.columns.iter().zip(row.values());
        if let Some(text) = values.find(|(column, _)| column.number == number).and_then(|(_, value)| value.text()) {
            found.insert(String::from_utf8_lossy(&text).into_owned());
        }
    })?;
    Ok(found)
}

impl Wanted {
    /// Whether the segment holds an old or new row with these values.
    pub fn is_in(&self, stored: &[u8]) -> Result<bool, FormatError> {
        let mut is_found = false;
        visit_rows(stored, self.relation, |table, row| is_found = is_found || self.is(table, row))?;
        Ok(is_found)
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
                Some(value.text().as_deref() == wanted.as_ref().map(String::as_bytes))
            })
            .peekable();
        verdicts.peek().is_some() && verdicts.all(|is_equal| is_equal)
    }
}
