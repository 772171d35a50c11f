//! A table's description: how its shape travels through the WAL and the queue.

use serde::{Deserialize, Serialize};

/// A table's OID on the publisher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RelationId(pub u32);

/// One table in one publication. It survives a rename, and is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ArticleId(pub u32);

/// A column's `attnum` on the publisher, which tells a renamed column from a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ColumnNumber(pub i16);

/// A table as it was at some point of the stream. In a queue it has an article's name and columns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// Which table of the publisher it is.
    pub relation: RelationId,
    /// Its schema's name.
    pub schema: String,
    /// Its own name.
    pub name: String,
    /// The columns of its rows, in their order.
    pub columns: Vec<Column>,
    /// The columns that identify a row; none where only the whole row does.
    pub key: Vec<ColumnNumber>,
}

/// A column of a [`Table`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// Its number.
    pub number: ColumnNumber,
    /// Its name.
    pub name: String,
    /// Its type as SQL spells it, with schema and modifier.
    #[serde(rename = "type")]
    pub type_name: String,
    /// Its type's OID on the publisher.
    pub type_oid: u32,
    /// Its `atttypmod`.
    pub typmod: i32,
}

impl Table {
    /// Its name for people to read.
    pub fn shown(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    /// Where a column stands in a row.
    pub fn position(&self, number: ColumnNumber) -> Option<usize> {
        self.columns.iter().position(|column| column.number == number)
    }

    /// For each column of a row, whether it belongs to `key`.
    pub fn marks(&self, key: &[ColumnNumber]) -> Vec<bool> {
        self.columns.iter().map(|column| key.contains(&column.number)).collect()
    }
}
