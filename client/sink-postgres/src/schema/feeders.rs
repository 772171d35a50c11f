//! One subscription of one publisher feeds a table, or one value of its `origin_column`. A two-way table has one for
//! each other node.
//!
//! Only the subscriber knows all who feed it, so the check is made there.

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::Definition;
use pgcdc_delivery::{Feeder, Source};
use pgcdc_error::{Error, Result, SqlState, literal};
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use crate::connections::Connections;
use crate::position::{FEEDER, StoredPosition};

/// The subscriptions other than `$1` that feed a table in `$2`, one of its partitions, or a table that it is a
/// partition of. One is left out if it has another value in the same origin column, or is another node's. Destinations are stored with both
/// names in quotes.
const RIVALS: &str = r#"
    SELECT to_json(ARRAY(
        SELECT DISTINCT ON (s.id) json_build_object(
            'id', s.id, 'name', s.name, 'applied_lsn', s.applied_lsn, 'feeder', {feeder}, 'table', wanted.shown)
        FROM json_to_recordset($2::json) wanted(name text, shown text, origin text, first_column text, node text)
        CROSS JOIN LATERAL (
            SELECT wanted.name UNION
            SELECT format('"%s"."%s"', replace(nspname::text, '"', '""'), replace(relname::text, '"', '""'))
            FROM (SELECT relid FROM pg_partition_tree(to_regclass(wanted.name)) UNION
                  SELECT relid FROM pg_partition_ancestors(to_regclass(wanted.name))) related
            JOIN pg_class c ON c.oid = relid::oid JOIN pg_namespace n ON n.oid = relnamespace) names(destination)
        JOIN pgcdc.articles a USING (destination)
        JOIN pgcdc.subscriptions s ON s.id = a.subscription AND s.id <> $1::uuid
        WHERE (destination = wanted.name AND state#>>'{definition,origin}' <> wanted.origin
               AND state#>>'{definition,columns,0,name}' = first_column) IS NOT TRUE
          AND (state#>>'{definition,is_two_way}' = 'true' AND state#>>'{definition,installation}' <> node) IS NOT TRUE))"#;

#[derive(Deserialize)]
struct Rival {
    id: String,
    name: String,
    applied_lsn: Lsn,
    feeder: Feeder,
    table: String,
}

/// Fails unless these tables are free for this subscription. The records of those that it succeeds are deleted.
pub async fn refuse_second_feeder(connections: &Connections, tables: &[&Definition]) -> Result<()> {
    let Connections { subscriber, subscription, publisher, .. } = connections;
    let wanted = tables.iter().map(|table| {
        let (first_column, node) = (table.columns.first().map(|it| &it.name), table.is_two_way.then_some(&table.installation));
        let (name, shown) = (table.destination(), table.shown());
        json!({ "name": name.as_str(), "shown": shown, "origin": table.origin, "first_column": first_column, "node": node })
    });
    let wanted = json!(wanted.collect::<Vec<_>>()).to_string();
    let rivals: Vec<Rival> = subscriber.read(&RIVALS.replace("{feeder}", FEEDER), &[&subscription.id, &wanted]).await?;
    if rivals.is_empty() {
        return Ok(());
    }

    let ours = publisher.subscriptions().await?;
    let take_over = format!("CALL cdc.take_over_subscriber({})", literal(&subscription.name));
    for Rival { id, name, applied_lsn, feeder, table } in rivals {
        let refusal = |message| Error::new(&SqlState::DUPLICATE_OBJECT, message).in_table(table.clone());
        let (message, hint) = if ours.iter().any(|other| other.id == id) {
            return Err(refusal(format!("subscription {name:?} already feeds {table} on this subscriber"))
                .hint("Drop one of the two subscriptions, or give the article another destination."));
        } else if feeder.yields_to(&publisher.state(applied_lsn).await?) {
            info!("{table} is no longer fed by subscription {name:?}{}", feeder.shown());
            StoredPosition::forget(subscriber, &id).await?;
            continue;
        } else if feeder.cut_over_at.is_some() {
            (
                format!("{table} on this subscriber has been cut over from subscription {name:?}"),
                format!("Nothing was changed. If the application no longer writes there, {take_over}."),
            )
        } else {
            let publisher = feeder.shown();
            (
                format!(
                    "subscription {name:?} of another publisher{publisher} already feeds {table} on this subscriber"
                ),
                format!(
                    "Nothing was changed. Give the article another destination, or have both subscriptions made with the \
                     same origin_column and different names. If that subscription has been dropped, \
                     run DELETE FROM pgcdc.subscriptions WHERE id = '{id}' on the subscriber, and resume this one. \
                     Or, to end its delivery and have all tables copied from here, {take_over}."
                ),
            )
        };
        return Err(refusal(message).remedy(hint));
    }
    Ok(())
}
