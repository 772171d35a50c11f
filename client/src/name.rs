//! Names in SQL text. This is the one place that quotes them.

use std::fmt;

use pg_cdc_protocol::Table;
use postgres_protocol::escape::escape_identifier;

/// A name that is ready to stand in a statement, whatever it holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quoted(String);

impl Quoted {
    pub fn new(name: &str) -> Self {
        Self(escape_identifier(name))
    }

    /// `"schema"."table"`.
    pub fn table(table: &Table) -> Self {
        Self(format!("{}.{}", Self::new(&table.schema), Self::new(&table.name)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Quoted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A table's name for people to read.
pub fn shown(table: &Table) -> String {
    format!("{}.{}", table.schema, table.name)
}

/// `a, b, c`.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
