//! Names in SQL text. This is the one place that quotes them.

use std::fmt;

/// A name that is ready to stand in a statement, whatever it holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quoted(String);

impl Quoted {
    /// `"name"`.
    pub fn new(name: &str) -> Self {
        Self(format!("\"{}\"", name.replace('"', "\"\"")))
    }

    /// `"schema"."table"`.
    pub fn qualified(schema: &str, name: &str) -> Self {
        Self(format!("{}.{}", Self::new(schema), Self::new(name)))
    }

    /// The name with its quotes.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Quoted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `a, b, c`.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `name_7`, within the 63 bytes of a name.
pub fn numbered(name: &str, number: u32) -> String {
    format!("{}_{number}", &name[..name.floor_char_boundary(52)])
}
