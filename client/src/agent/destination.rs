//! A table on the subscriber, checked against the article that feeds it.

use pg_cdc_protocol::{Row, Table, Value};
use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Json, Type};

use crate::Failure;
use crate::name::{Quoted, list, shown};

/// How much of a value an error shows.
const SHOWN_BYTES: usize = 100;

pub struct Destination {
    pub name: Quoted,
    /// What is done to the table is done as this role.
    pub owner: Quoted,
    /// The article's columns, in the order of its rows.
    pub columns: Vec<Column>,
    /// The columns that only the subscriber has.
    pub extra_columns: Vec<Quoted>,
    pub has_key: bool,
    table: Table,
}

pub struct Column {
    pub name: Quoted,
    /// Without domain or modifier, since a cast to `varchar(n)` would cut a value short without a word.
    pub base_type: String,
    /// The schema of the `=` that indexes of this very type use.
    pub equality: Option<Quoted>,
    pub is_identity_always: bool,
    /// In the key; or, where there is none, any column.
    pub identifies: bool,
}

#[derive(Deserialize)]
struct FoundTable {
    is_ordinary: bool,
    owner: String,
    columns: Vec<FoundColumn>,
}

#[derive(Deserialize)]
struct FoundColumn {
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    base_type: String,
    is_identity_always: bool,
    equality_schema: Option<String>,
}

impl Destination {
    /// `None` where the subscriber has no such table; an error where it cannot hold `table`'s rows as they are.
    pub async fn find(subscriber: &Client, table: &Table) -> Result<Option<Self>, Failure> {
        let name = Quoted::table(table);
        let found =
            subscriber.query_typed_opt(include_str!("destination.sql"), &[(&name.as_str(), Type::TEXT)]).await?;
        let Some(found) = found else { return Ok(None) };
        let FoundTable { is_ordinary, owner, columns: mut found } = found.try_get::<_, Json<_>>(0)?.0;

        let mismatch = |code, problem: String| {
            Failure::new(code, format!("on the subscriber, {} {problem}", shown(table)))
                .hint("Make it match the publisher's table, and run the agent again.")
                .in_table(shown(table))
        };
        // An unlogged table would lose its rows in a crash, and the position would not.
        if !is_ordinary {
            return Err(mismatch(&SqlState::WRONG_OBJECT_TYPE, "is not an ordinary, logged table".into()));
        }
        let mut columns = Vec::new();
        for column in &table.columns {
            let Some(place) = found.iter().position(|found| found.name == column.name) else {
                return Err(mismatch(&SqlState::UNDEFINED_COLUMN, format!("has no writable column {:?}", column.name)));
            };
            let found = found.remove(place);
            if found.type_name != column.type_name {
                let problem = format!("has column {:?} as {}, not {}", column.name, found.type_name, column.type_name);
                return Err(mismatch(&SqlState::DATATYPE_MISMATCH, problem));
            }
            columns.push(Column {
                name: Quoted::new(&found.name),
                base_type: found.base_type,
                equality: found.equality_schema.as_deref().map(Quoted::new),
                is_identity_always: found.is_identity_always,
                identifies: table.key.is_empty() || table.key.contains(&column.number),
            });
        }
        let extra_columns = found.iter().map(|column| Quoted::new(&column.name)).collect();
        let (owner, has_key) = (Quoted::new(&owner), !table.key.is_empty());
        Ok(Some(Self { name, owner, columns, extra_columns, has_key, table: table.clone() }))
    }

    /// Gives what follows the owner's rights. A trigger that was deferred would run later, with someone else's.
    pub fn become_owner(&self) -> String {
        format!("SET LOCAL ROLE {}; SET CONSTRAINTS ALL IMMEDIATE", self.owner)
    }

    /// Adds the table to an error, and the row's key if it is known.
    pub fn blame(&self, failure: Failure, row: Option<Row>) -> Failure {
        let failure = failure.in_table(shown(&self.table));
        let Some(row) = row else { return failure };
        let (names, values): (Vec<_>, Vec<_>) = (self.table.columns.iter().zip(&self.columns).zip(row.values()))
            .filter(|((_, column), _)| column.identifies)
            .map(|((published, _), value)| match value {
                Value::Text(text) if text.len() > SHOWN_BYTES => {
                    (&published.name, format!("{}...", String::from_utf8_lossy(&text[..SHOWN_BYTES])))
                }
                Value::Text(text) => (&published.name, String::from_utf8_lossy(text).into_owned()),
                Value::Null | Value::Unchanged => (&published.name, "null".into()),
            })
            .unzip();
        failure.in_row(format!("({})=({})", list(names), list(values)))
    }
}

/// A trigger or rule of the subscriber's can drop a row without an error.
pub fn all_inserted(sent: u64, inserted: u64) -> Result<u64, Failure> {
    if inserted == sent {
        return Ok(inserted);
    }
    let message = format!("a trigger or rule on the subscriber let in {inserted} of {sent} rows");
    Err(Failure::new(&SqlState::TRIGGERED_ACTION_EXCEPTION, message))
}
