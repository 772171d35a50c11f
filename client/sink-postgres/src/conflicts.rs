//! Table `pgcdc.conflicts` on the subscriber, which keeps each row that had to give way to another, and names each orphan.

use pg_cdc_protocol::Lsn;
use pgcdc_error::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tracing::warn;

use crate::connections::Connections;

/// By column name, each value as text.
pub type Values = Map<String, Value>;

/// A row of that table.
#[derive(Serialize)]
pub struct Conflict {
    pub table_name: String,
    pub key: Option<Values>,
    pub conflict: Kind,
    pub lsn: Option<Lsn>,
    pub winner: Side,
    pub losing_row: Option<Values>,
    pub winning_row: Option<Values>,
}

/// Named after those of PostgreSQL's own subscriptions.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    InsertExists,
    UpdateExists,
    UpdateDiffers,
    UpdateMissing,
    DeleteDiffers,
    DeleteMissing,
}

impl Kind {
    /// For a change that has an old row or not, and a new one or not.
    pub fn of(has_old: bool, has_new: bool, is_found: bool) -> Self {
        match (has_old, has_new, is_found) {
            (false, ..) => Self::InsertExists,
            (true, true, true) => Self::UpdateDiffers,
            (true, true, false) => Self::UpdateMissing,
            (true, false, true) => Self::DeleteDiffers,
            (true, false, false) => Self::DeleteMissing,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Publisher,
    Subscriber,
}

const INSERT: &str =
    "INSERT INTO pgcdc.conflicts (subscription, table_name, key, conflict, lsn, winner, losing_row, winning_row)";

pub async fn record(connections: &Connections, conflicts: &[Conflict]) -> Result<()> {
    let Some(first) = conflicts.first() else { return Ok(()) };
    let rows = "SELECT $1, table_name, key, conflict, lsn, winner, losing_row, winning_row
                FROM json_populate_recordset(NULL::pgcdc.conflicts, $2::json)";
    insert_losers(connections, &first.table_name, rows, &json!(conflicts).to_string()).await
}

/// The same for the `key`s, `losing_row`s and `winning_row`s of a temporary table, which a copy of `table` has filled.
pub async fn record_replaced(connections: &Connections, table: &str, temporary: &str) -> Result<()> {
    let rows =
        format!("SELECT $1, $2, key, 'copy_differs', NULL, 'publisher', losing_row, winning_row FROM {temporary}");
    insert_losers(connections, table, &rows, table).await
}

/// For the values of a foreign key of `table` that have no parent, which the query `keys` gives.
pub async fn record_orphans(connections: &Connections, table: &str, keys: &str) -> Result<()> {
    let rows =
        format!("SELECT $1, $2, key, 'parent_missing', NULL, 'publisher', NULL, NULL FROM ({keys}) orphans(key)");
    let count = insert(connections, &rows, table).await?;
    if count > 0 {
        warn!("rows of {table} have lost {count} parents; pgcdc.conflicts on the subscriber has their keys");
    }
    Ok(())
}

async fn insert_losers(connections: &Connections, table: &str, rows: &str, argument: &str) -> Result<()> {
    let count = insert(connections, rows, argument).await?;
    if count > 0 {
        warn!("{count} rows have given way to others, first in {table}; pgcdc.conflicts on the subscriber keeps them");
    }
    Ok(())
}

async fn insert(connections: &Connections, rows: &str, argument: &str) -> Result<u64> {
    let Connections { subscriber, subscription, .. } = connections;
    let sql = format!("WITH added AS ({INSERT} {rows} RETURNING 1) SELECT to_json(count(*)) FROM added");
    subscriber.run("SET LOCAL ROLE NONE").await?;
    subscriber.read(&sql, &[&subscription.name, argument]).await
}
