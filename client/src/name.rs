//! Names in SQL text. This is the one place that quotes them.

use std::fmt;

use pg_cdc_protocol::Table;
use postgres_protocol::escape::{escape_identifier, escape_literal};

/// A name that is ready to stand in a statement, whatever it holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quoted(String);

impl Quoted {
    pub fn new(name: &str) -> Self {
        Self(escape_identifier(name))
    }

    /// `"schema"."table"`.
    pub fn qualified(schema: &str, name: &str) -> Self {
        Self(format!("{}.{}", Self::new(schema), Self::new(name)))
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

/// A string constant, for a call that a person is to type.
pub fn literal(text: &str) -> String {
    escape_literal(text).trim_start().into()
}

/// A table's name for people to read.
pub fn shown(table: &Table) -> String {
    format!("{}.{}", table.schema, table.name)
}

/// `a, b, c`.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `name_7`, within the 63 bytes of a name.
pub fn numbered(name: &str, number: u32) -> String {
    format!("{}_{number}", &name[..name.floor_char_boundary(52)])
}

/// Users' text for a line of a terminal, on which it must not start another line or move the cursor.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() })
        .collect()
}
