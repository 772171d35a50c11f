//! Deferrable keys and exclusion constraints on a subscriber.
//!
//! Their index takes any row, and leaves the check to a trigger that does not fire for a replica. That lets the
//! publisher's rows pass through each other, but would also let them double a row of the subscriber's own. So the agent
//! makes the check itself, before it commits.

use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::Reader;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Deferrable {
    name: String,
    is_exclusion: bool,
    /// The table or partition that has it.
    rows: String,
    predicate: String,
    pub are_nulls_equal: bool,
    keys: Vec<Key>,
}

#[derive(Deserialize)]
struct Key {
    expression: String,
    cast: String,
    operator: String,
    /// Where it is a plain column that the index can look up by `=`.
    column: Option<String>,
}

impl Deferrable {
    pub async fn read(subscriber: &Session, table: u32) -> Result<Vec<Self>> {
        subscriber.read_often(include_str!("deferrable.sql"), &[&table.to_string()]).await
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().filter_map(|key| key.column.as_deref())
    }

    /// A query for the key of one row that conflicts with another. It looks at the rows `t` that meet `condition` with
    /// a row `n` of `sent`.
    pub fn violation(&self, sent: &str, condition: &str) -> String {
        let keys = || self.keys.iter().zip(1..);
        let values = list(keys().map(|(Key { expression, cast, .. }, at)| format!("({expression}){cast} AS k{at}")));
        let rows =
            format!("SELECT tableoid AS leaf, ctid AS place, {values} FROM {} t WHERE {}", self.rows, self.predicate);
        let conflicts = keys().map(|(Key { operator, .. }, at)| match self.are_nulls_equal {
            true => format!("(other.k{at} {operator} one.k{at} OR other.k{at} IS NULL AND one.k{at} IS NULL)"),
            false => format!("other.k{at} {operator} one.k{at}"),
        });
        format!(
            "SELECT ROW({})::text FROM ({sent}) n, LATERAL ({rows} AND {condition} OFFSET 0) one
             WHERE EXISTS (SELECT FROM ({rows}) other
                           WHERE (other.leaf, other.place) <> (one.leaf, one.place) AND {} OFFSET 0)
             LIMIT 1",
            list(keys().map(|(_, at)| format!("one.k{at}"))),
            conflicts.collect::<Vec<_>>().join(" AND ")
        )
    }

    /// Checks every row of the table with this OID and name.
    pub async fn check(&self, subscriber: &Session, table: u32, shown: String) -> Result<()> {
        let query = format!("SELECT to_json(({}))", self.violation("SELECT", "true"));
        let query = Reader::new(subscriber, table).await?.query(&query, &["json"])?;
        let Some(key): Option<String> = subscriber.read(&query, &[]).await? else { return Ok(()) };
        let (code, problem) = match self.is_exclusion {
            true => (SqlState::EXCLUSION_VIOLATION, "conflicting key value violates exclusion"),
            false => (SqlState::UNIQUE_VIOLATION, "duplicate key value violates unique"),
        };
        let names = list(self.keys.iter().map(|key| &key.expression));
        let error = Error::new(&code, format!("{problem} constraint {:?}", self.name));
        Err(error.in_table(shown).in_row(format!("({names})={key:.200}")))
    }
}
