//! The values of the subscriber's own columns outlive a repair.
//!
//! A repair deletes rows and copies the publisher's, in which those columns get their defaults. So the rows are saved
//! first, and each that comes back with its key is given its values again. Equal rows without a key are paired in turn.

use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_error::Result;

use crate::destination::Destination;

const SAVED: &str = "pg_temp.pgcdc_repaired";

/// Saves the rows that meet `condition`. `key` is an expression for the text of a row's key.
pub async fn save(subscriber: &Session, table: &Destination, key: &str, condition: &str) -> Result<()> {
    let Destination { name, rows, owner, extra_columns, .. } = table;
    if extra_columns.is_empty() {
        return Ok(());
    }
    let creation = format!(
        r#"SET LOCAL ROLE NONE; CREATE TABLE {SAVED} (key text COLLATE "C", nth bigint, was {name});
           GRANT SELECT, INSERT ON {SAVED} TO {}"#,
        owner.name()
    );
    subscriber.run(&creation).await.map_err(|error| {
        error
            .context("could not save the values of the subscriber's own columns")
            .hint("The agent's role needs TEMPORARY on that database.")
    })?;
    let insert = format!(
        "INSERT INTO {SAVED} SELECT {key}, row_number() OVER (PARTITION BY {key}), ROW(t.*)::{name}
         FROM {rows} t WHERE {condition}"
    );
    subscriber.run(&owner.script(&insert)).await
}

/// UPDATE cannot set a column that is GENERATED ALWAYS AS IDENTITY, so the rows are deleted and inserted again.
pub async fn restore(subscriber: &Session, table: &Destination, key: &str) -> Result<()> {
    let Destination { name, rows, owner, columns, extra_columns, .. } = table;
    if extra_columns.is_empty() {
        return Ok(());
    }
    let published = || columns.iter().map(|column| &column.name);
    let (own, saved) = (list(extra_columns), list(extra_columns.iter().map(|column| format!("(p.was).{column}"))));
    let statement = format!(
        r#"WITH copied AS (
               SELECT *, row_number() OVER (PARTITION BY key) AS nth
               FROM (SELECT tableoid, ctid, {key}, ROW({own})::text FROM {rows}) present(leaf, place, key, own)
               WHERE key IN (SELECT key FROM {SAVED})
           ), paired AS (
               SELECT leaf, place, was FROM copied JOIN {SAVED} p USING (key, nth)
               WHERE own <> ROW({saved})::text COLLATE "C"
           ), removed AS (
               DELETE FROM {rows} t USING paired p WHERE (t.tableoid, t.ctid) = (p.leaf, p.place)
               RETURNING {}, {saved}
           )
           INSERT INTO {name} ({}, {own}) OVERRIDING SYSTEM VALUE SELECT * FROM removed"#,
        list(published().map(|column| format!("t.{column}"))),
        list(published())
    );
    subscriber.run(&format!("ANALYZE {SAVED} (key, nth); {}; DROP TABLE {SAVED}", owner.script(&statement))).await
}
