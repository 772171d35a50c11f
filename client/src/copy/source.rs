//! What the engine asks of a source. Another kind of database needs only this.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::Field;

use super::error::Result;
use super::parquet::RowGroup;
use super::plan::{Engine, Step};
use super::postgres::Query;
use super::progress::Progress;
use super::rejects::BadRow;
use super::value::{Limit, Spelling, Type};

/// A batch has at most so many rows, and is ended once it has so many bytes.
pub const BATCH_ROWS: usize = 8192;
pub const BATCH_BYTES: usize = 1 << 20;

pub trait Source {
    fn columns(&self) -> &[Column];

    /// Decides the types that are still open, which may take a look at the values. There is a need for each column.
    fn settle(&mut self, _needs: &[Need], _jobs: usize) -> Result<()> {
        Ok(())
    }

    /// The destination takes no row that is all NULL, so a row with nothing in it is not data.
    fn rule_out_null_rows(&mut self) {}

    /// Whether its numbers and dates are as people write them, so that even a destination of text gets them parsed.
    fn is_spelt(&self) -> bool {
        false
    }

    /// Whether it can be read in parts, and how.
    fn step(&self) -> Step;

    /// Its size in bytes, if that is known.
    fn size(&self) -> Option<u64>;

    /// Its rows, with values in the `wanted` columns at least. They count their bytes in `progress`.
    fn parts<'s>(&'s self, engine: Engine, wanted: &'s [bool], progress: &'s Progress) -> Result<Parts<'s>>;

    /// For a destination that can take its rows unparsed.
    fn as_query(&self) -> Option<&Query> {
        None
    }
}

/// A column of a source or of a destination.
#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    pub is_nullable: bool,
    /// Its type in PostgreSQL, if it is or was there.
    pub declared: Option<String>,
    /// What that type has room for, where `kind` does not tell.
    pub limit: Option<Limit>,
    /// Its form in Parquet, if it is there.
    pub stored: Option<Field>,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// At this place in the primary key.
    Key(usize),
    Generated,
    /// Of a Delta table.
    Partition,
}

impl Column {
    pub fn new(name: impl Into<String>, kind: Type) -> Self {
        Self {
            name: name.into(),
            kind,
            is_nullable: true,
            declared: None,
            limit: None,
            stored: None,
            role: Role::Plain,
        }
    }

    /// The decimals of its money, if that has other than two.
    pub fn currency(&self) -> Option<u32> {
        self.limit.as_ref()?.currency()
    }

    /// A column of a CSV file that is written takes the text of any value.
    pub fn is_typed(&self) -> bool {
        self.declared.is_some() || self.stored.is_some()
    }
}

/// What a copy wants of a column.
#[derive(Clone, PartialEq)]
pub enum Need {
    Nothing,
    /// Values, of whatever type they have.
    Any,
    /// For a column of the destination.
    Of(Type),
    Cast(Type),
}

impl Need {
    pub fn kind(&self) -> Option<&Type> {
        if let Self::Of(kind) | Self::Cast(kind) = self { Some(kind) } else { None }
    }
}

pub struct Parts<'s> {
    pub parts: Box<dyn Iterator<Item = Result<Part<'s>>> + Send + 's>,
    /// How many can be read at a time.
    pub most_jobs: usize,
}

/// Rows that one thread reads, while others read other parts.
pub struct Part<'s> {
    pub batches: Box<dyn Iterator<Item = Result<Batch>> + Send + 's>,
    /// The same rows as Parquet has them, where they may be passed on in that form.
    pub row_group: Option<RowGroup>,
}

/// A column of text may stand for one of any type, and is parsed when it is needed.
pub struct Batch {
    pub origin: Arc<Origin>,
    /// One for each column of the source. `None` is all NULL.
    pub columns: Vec<Option<ArrayRef>>,
    /// Each row's line or number in the origin.
    pub places: Vec<u64>,
    /// Each row as the file has it, where rows may be set aside.
    pub records: Option<StringArray>,
    /// Rows that could not even be split into values.
    pub bad_rows: Vec<BadRow>,
}

/// The file or table that rows are from.
#[derive(Default)]
pub struct Origin {
    pub name: String,
    pub has_lines: bool,
    /// How each column is spelt, for a file that people may have typed.
    pub spellings: Vec<Spelling>,
    /// Where places count from the start of a part: how many rows the earlier parts had, once they have been read.
    pub rows_before: Option<Box<dyn Fn() -> u64 + Send + Sync>>,
}
