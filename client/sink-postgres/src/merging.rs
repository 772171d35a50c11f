//! Copying into an archive, which is never emptied.
//!
//! The rows that the publisher no longer has stay as they are. We cannot tell whether a row that it does have was
//! updated, or is another with a kept row's key. So each that loses a value goes to `pgcdc.conflicts`.

use pg_cdc_protocol::documents::Operation;
use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use pgcdc_pgcopy::Progress;
use postgres_protocol::escape::escape_literal;

use crate::apply::compares;
use crate::conflicts::record_replaced;
use crate::connections::Connections;
use crate::destination::{Column, Destination, printed};
use crate::writing::{SENT, receive};

const REPLACED: &str = "pg_temp.pgcdc_replaced";

/// Gives the archive the rows of these `parts`, and returns how many there were. The `new_columns` have no values yet.
pub async fn merge(
    (readers, parts): (&[&Session], &[String]),
    (connections, table): (&Connections, &Destination),
    new_columns: &[&str],
    progress: &Progress,
) -> Result<u64> {
    let Connections { subscriber, .. } = connections;
    let sent = receive(readers, parts, (subscriber, table), progress).await?;
    let columns = (table.columns.iter().zip(table.published_names()).zip(1..)).map(|((column, name), number)| Paired {
        column,
        name,
        is_new: new_columns.contains(&name),
        sent: format!("n.v{number}"),
    });
    let columns: Vec<_> = columns.collect();
    let statements = if table.has_key { by_key(table, &columns) } else { by_values(table, &columns) };
    subscriber
        .run(&format!(
            "ANALYZE {SENT}; CREATE TABLE {REPLACED} (key jsonb, losing_row jsonb, winning_row jsonb);
             GRANT INSERT ON {REPLACED} TO {}; {}",
            table.owner.name(),
            table.owner.script(&statements)
        ))
        .await?;
    record_replaced(connections, &table.shown(), REPLACED).await?;
    subscriber.run(&format!("DROP TABLE {SENT}, {REPLACED}")).await?;
    table.recheck(subscriber).await.map(|()| sent)
}

/// A column of the archive's row `t`, and of the row `n` that was sent.
struct Paired<'t> {
    column: &'t Column,
    name: &'t str,
    is_new: bool,
    sent: String,
}

/// An expression for the text of some columns of `t`, and one for that of `n`.
fn images<'p>(columns: impl Iterator<Item = &'p Paired<'p>> + Clone) -> [String; 2] {
    let ours = list(columns.clone().map(|it| printed(format!("t.{}", it.column.name))));
    [ours, list(columns.map(|it| it.column.as_printed(&it.sent)))]
        .map(|texts| format!(r#"ROW({texts})::text COLLATE "C""#))
}

fn by_key(table: &Destination, columns: &[Paired]) -> String {
    let Destination { rows, extra_names, extra_columns, .. } = table;
    let (key, others): (Vec<_>, Vec<_>) = columns.iter().partition(|it| it.column.identifies);
    let (key_names, key_values) = (key.iter().map(|it| it.name).collect(), list(key.iter().map(|it| &it.sent)));
    let key = key.iter().map(|it| format!("t.{} {}", compares(it.column), it.column.input(&it.sent)));
    let key = key.collect::<Vec<_>>().join(" AND ");
    let insert = format!("{} WHERE NOT EXISTS (SELECT FROM {rows} t WHERE {key})", table.insert_from(SENT));
    let takes_updates = table.operations.include(Operation::Update);
    let settable = others.iter().filter(|it| !it.column.is_identity_always && (takes_updates || it.is_new));
    let assignments = list(settable.map(|it| format!("{} = {}", it.column.name, it.column.input(&it.sent))));
    if assignments.is_empty() {
        return insert;
    } else if !takes_updates {
        return format!("UPDATE {rows} t SET {assignments} FROM {SENT} n WHERE {key}; {insert}");
    }

    let names = || columns.iter().map(|it| it.name);
    let object = |names: Vec<&str>, values: String| {
        format!("jsonb_object(ARRAY[{}]::text[], ARRAY[{values}]::text[])", list(names.into_iter().map(escape_literal)))
    };
    let values = columns.iter().map(|it| &it.column.name).chain(extra_columns).map(|name| printed(format!("t.{name}")));
    let losing = object(names().chain(extra_names.iter().map(String::as_str)).collect(), list(values));
    let identity = object(key_names, key_values);
    let winning = object(names().collect(), list(columns.iter().map(|it| &it.sent)));
    let is_lost = |it: &Paired| {
        let (ours, theirs) = (printed(format!("t.{}", it.column.name)), it.column.as_printed(&it.sent));
        format!(r#"nullif({ours} COLLATE "C", {theirs}) IS NOT NULL"#)
    };
    let (loses_value, [ours, theirs]) =
        (columns.iter().map(is_lost).collect::<Vec<_>>().join(" OR "), images(columns.iter()));
    format!(
        "INSERT INTO {REPLACED} SELECT {identity}, {losing}, {winning} FROM {rows} t, {SENT} n WHERE {key} AND ({loses_value});
         UPDATE {rows} t SET {assignments} FROM {SENT} n WHERE {key} AND {ours} <> {theirs}; {insert}"
    )
}

/// Without a key, each row that was sent takes the place of one that has its values, if there is one.
fn by_values(table: &Destination, columns: &[Paired]) -> String {
    let ([ours, theirs], rows) = (images(columns.iter().filter(|it| !it.is_new)), &table.rows);
    let had = format!("SELECT tableoid AS leaf, ctid AS place, {ours} AS image FROM {rows} t");
    let numbered =
        |query| format!("(SELECT *, row_number() OVER (PARTITION BY image) AS nth FROM ({query}) unnumbered)");
    let (had, sent) = (numbered(had), numbered(format!("SELECT *, {theirs} AS image FROM {SENT} n")));
    if columns.iter().all(|it| !it.is_new) {
        let missing = format!(
            "(SELECT * FROM {sent} s WHERE NOT EXISTS (SELECT FROM {had} h WHERE (h.image, h.nth) = (s.image, s.nth)))"
        );
        return table.insert_from(&missing);
    }
    format!(
        "DELETE FROM {rows} t USING {had} h JOIN {sent} s USING (image, nth) WHERE (t.tableoid, t.ctid) = (h.leaf, h.place); {}",
        table.insert_from(SENT)
    )
}
