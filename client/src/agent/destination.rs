//! A table on the subscriber, checked against the article that feeds it.

use pg_cdc_protocol::{Row, Table, Value};
use serde::Deserialize;
use tokio_postgres::error::SqlState;

use crate::Failure;
use crate::copy::postgres::relay::Format;
use crate::name::{Quoted, list, shown};
use crate::session::Session;
use crate::widening::holds;

/// How much of a value an error shows.
const SHOWN_BYTES: usize = 100;

/// Changes with all that we rely on in table `c` of `pg_class`.
const STAMP: &str = "hashtextextended(concat(c.oid, ' ', c.relowner, c.relpersistence, ARRAY(
    SELECT (attname, atttypid, atttypmod, attidentity, attgenerated) FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum)), 0)";

pub struct Destination {
    pub oid: u32,
    pub name: Quoted,
    /// The name with ONLY, unless it is partitioned and so has no rows of its own.
    pub rows: String,
    /// What is done to the table is done as this role.
    pub owner: Quoted,
    /// The article's columns, in the order of its rows.
    pub columns: Vec<Column>,
    /// The columns that only the subscriber has.
    pub extra_columns: Vec<Quoted>,
    pub has_key: bool,
    stamp: i64,
    table: Table,
}

pub struct Column {
    pub name: Quoted,
    /// Without domain or modifier, since a cast to `varchar(n)` would cut a value short without a word.
    /// A wider type than the publisher's keeps its modifier, which decides how a value prints.
    pub base_type: String,
    pub is_wider: bool,
    /// The schema of the `=` that indexes of this very type use.
    pub equality: Option<Quoted>,
    pub is_identity_always: bool,
    /// In the key; or, where there is none, any column.
    pub identifies: bool,
}

impl Column {
    pub fn is_array(&self) -> bool {
        self.base_type.ends_with("[]")
    }
}

/// Whatever the subscriber has under a table's name.
#[derive(Deserialize)]
pub struct Found {
    oid: u32,
    is_partitioned: bool,
    is_logged: bool,
    stamp: i64,
    owner: String,
    pub columns: Vec<FoundColumn>,
}

#[derive(Deserialize)]
pub struct FoundColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    base_type: String,
    pub is_generated: bool,
    pub is_identity: bool,
    is_identity_always: bool,
    equality_schema: Option<String>,
}

impl Found {
    pub async fn read(subscriber: &Session, name: &Quoted) -> Result<Option<Self>, Failure> {
        subscriber.read(&include_str!("destination.sql").replace("{stamp}", STAMP), &[name.as_str()]).await
    }

    pub fn column(&self, name: &str) -> Option<&FoundColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn rows(&self, name: &Quoted) -> String {
        format!("{}{name}", if self.is_partitioned { "" } else { "ONLY " })
    }

    pub fn become_owner(&self) -> String {
        become_owner(&Quoted::new(&self.owner))
    }

    /// An unlogged table would lose its rows in a crash, and the position would not.
    pub fn check_kind(&self, shown: &str) -> Result<(), Failure> {
        if self.is_logged {
            return Ok(());
        }
        let message = format!("on the subscriber, {shown} is not a logged table, or has a partition that is not");
        Err(Failure::new(&SqlState::WRONG_OBJECT_TYPE, message).in_table(shown.into()))
    }
}

/// Gives what follows the owner's rights. A trigger that was deferred would run later, with someone else's.
fn become_owner(owner: &Quoted) -> String {
    format!("SET LOCAL ROLE {owner}; SET CONSTRAINTS ALL IMMEDIATE")
}

pub fn missing_table(shown: String) -> Failure {
    Failure::new(&SqlState::UNDEFINED_TABLE, format!("the subscriber has no table {shown}")).in_table(shown)
}

impl Destination {
    /// An error where the subscriber has no table that can hold `table`'s rows as they are.
    pub async fn find(subscriber: &Session, table: &Table) -> Result<Self, Failure> {
        let name = Quoted::qualified(&table.schema, &table.name);
        let mut found = Found::read(subscriber, &name).await?.ok_or_else(|| missing_table(shown(table)))?;
        found.check_kind(&shown(table))?;
        found.columns.retain(|column| !column.is_generated);

        let mismatch = |code, problem: String| {
            Failure::new(code, format!("on the subscriber, {} {problem}", shown(table))).in_table(shown(table))
        };
        let mut columns = Vec::new();
        for column in &table.columns {
            let Some(place) = found.columns.iter().position(|found| found.name == column.name) else {
                return Err(mismatch(&SqlState::UNDEFINED_COLUMN, format!("has no writable column {:?}", column.name)));
            };
            let found = found.columns.remove(place);
            if !holds(&found.type_name, &column.type_name) {
                let problem = format!("has column {:?} as {}, not {}", column.name, found.type_name, column.type_name);
                return Err(mismatch(&SqlState::DATATYPE_MISMATCH, problem));
            }
            let is_wider = found.type_name != column.type_name;
            columns.push(Column {
                name: Quoted::new(&found.name),
                base_type: if is_wider { found.type_name } else { found.base_type },
                is_wider,
                equality: found.equality_schema.as_deref().map(Quoted::new),
                is_identity_always: found.is_identity_always,
                identifies: table.key.is_empty() || table.key.contains(&column.number),
            });
        }
        let extra_columns = found.columns.iter().map(|column| Quoted::new(&column.name)).collect();
        let (rows, owner, has_key) = (found.rows(&name), Quoted::new(&found.owner), !table.key.is_empty());
        Ok(Self {
            oid: found.oid,
            name,
            rows,
            owner,
            columns,
            extra_columns,
            has_key,
            stamp: found.stamp,
            table: table.clone(),
        })
    }

    /// Keeps the table as it is until the commit, and divides by zero if someone has altered it since it was found.
    /// A narrower type would round values without a word. Only an error stops the statements that are already sent.
    pub fn pin(&self) -> String {
        let (Self { rows, stamp, .. }, name) = (self, postgres_protocol::escape::escape_literal(self.name.as_str()));
        format!(
            "LOCK {rows} IN ROW EXCLUSIVE MODE; SELECT 1 / ({STAMP} = {stamp})::integer FROM pg_class c WHERE oid = {name}::regclass"
        )
    }

    /// The fastest in which the article's rows can be copied into it.
    pub fn format(&self) -> Format {
        let types = self.table.columns.iter().zip(&self.columns);
        Format::between(types.map(|(theirs, ours)| {
            (&*theirs.type_name, if ours.is_wider { &*ours.base_type } else { &*theirs.type_name })
        }))
    }

    pub fn shown(&self) -> String {
        shown(&self.table)
    }

    pub fn has_extra(&self, column: &str) -> bool {
        self.extra_columns.contains(&Quoted::new(column))
    }

    pub fn become_owner(&self) -> String {
        become_owner(&self.owner)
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
