//! One subscription of one publisher feeds a table.
//!
//! Only the subscriber knows all who feed it, so the check is made there. It cannot tell a publisher that is gone for
//! good from one that is merely out of reach, nor a restored database that replaces its original from one that runs
//! beside it. So a person says which it is, with `cdc.take_over_subscriber()`.

use pg_cdc_protocol::Lsn;
use serde::Deserialize;
use serde_json::json;
use tokio_postgres::error::SqlState;
use tracing::info;

use super::definition::Definition;
use crate::Failure;
use crate::agent::distributor::Publisher;
use crate::agent::ends::Ends;
use crate::agent::position::Position;
use crate::name::literal;

/// What the subscriber has recorded of subscription `s`.
const RECORD: &str = "
    'id', s.id, 'name', s.name, 'applied_lsn', s.applied_lsn,
    'publisher', p.identity, 'is_cut_over', p.cut_over_at IS NOT NULL,
    'installation', (SELECT state->'definition'->>'installation' FROM pgcdc.articles
                     WHERE subscription = s.id ORDER BY destination LIMIT 1)";

/// The subscriptions other than `$1` that feed a table in `$2`, one of its partitions, or a table that it is a
/// partition of. Destinations are stored with both names in quotes.
const RIVALS: &str = r#"
    SELECT to_json(ARRAY(
        SELECT DISTINCT ON (s.id) json_build_object({record}, 'table', wanted.shown)
        FROM json_to_recordset($2::json) wanted(name text, shown text)
        CROSS JOIN LATERAL (
            SELECT wanted.name UNION
            SELECT format('"%s"."%s"', replace(nspname::text, '"', '""'), replace(relname::text, '"', '""'))
            FROM (SELECT relid FROM pg_partition_tree(to_regclass(wanted.name)) UNION
                  SELECT relid FROM pg_partition_ancestors(to_regclass(wanted.name))) related
            JOIN pg_class c ON c.oid = relid::oid JOIN pg_namespace n ON n.oid = relnamespace) names(destination)
        JOIN pgcdc.articles a USING (destination)
        JOIN pgcdc.subscriptions s ON s.id = a.subscription AND s.id <> $1::uuid
        LEFT JOIN pgcdc.publishers p ON p.subscription = s.id))"#;

#[derive(Deserialize)]
struct Record {
    id: String,
    name: String,
    applied_lsn: Lsn,
    /// `None` until an agent later than 0.1.0 has served it. The `installation` of its definitions stands in.
    publisher: Option<Publisher>,
    installation: Option<String>,
    is_cut_over: bool,
    #[serde(default)]
    table: String,
}

impl Record {
    /// Whether it was this very publisher that fed it, or one that a person has told it to replace.
    async fn is_ours(&self, ends: &Ends) -> Result<bool, Failure> {
        let standing = ends.distributor.standing(&ends.subscription, self.applied_lsn).await?;
        let is_same = match &self.publisher {
            Some(recorded) => standing.is_of(recorded),
            None => self.installation.iter().all(|installation| *installation == standing.publisher.installation),
        };
        Ok(standing.may_take_over || is_same && !self.is_cut_over)
    }

    fn publisher_shown(&self) -> String {
        self.publisher.as_ref().map_or_else(String::new, |publisher| format!(" ({})", publisher.shown))
    }
}

/// Fails unless these tables are free for this subscription. The records of those that it succeeds are deleted.
pub async fn refuse_second_feeder(ends: &Ends, tables: &[&Definition]) -> Result<(), Failure> {
    let Ends { subscriber, subscription, distributor, .. } = ends;
    let wanted = tables.iter().map(|table| json!({ "name": table.destination().as_str(), "shown": table.shown() }));
    let wanted = json!(wanted.collect::<Vec<_>>()).to_string();
    let rivals: Vec<Record> =
        subscriber.read(&RIVALS.replace("{record}", RECORD), &[&subscription.id, &wanted]).await?;
    if rivals.is_empty() {
        return Ok(());
    }

    let ours = distributor.subscriptions().await?;
    let take_over = format!("CALL cdc.take_over_subscriber({})", literal(&subscription.name));
    for rival in rivals {
        let Record { id, name, table, .. } = &rival;
        let (message, hint) = if ours.iter().any(|other| other.id == *id) {
            (
                format!("subscription {name:?} already feeds {table} on this subscriber"),
                "Drop one of the two subscriptions, or give the article another destination.".into(),
            )
        } else if rival.is_ours(ends).await? {
            info!("{table} is no longer fed by subscription {name:?}{}", rival.publisher_shown());
            Position::forget(subscriber, id).await?;
            continue;
        } else if rival.is_cut_over {
            (
                format!("{table} on this subscriber has been cut over from subscription {name:?}"),
                format!("Nothing was changed. If the application no longer writes there, {take_over}."),
            )
        } else {
            let publisher = rival.publisher_shown();
            (
                format!(
                    "subscription {name:?} of another publisher{publisher} already feeds {table} on this subscriber"
                ),
                format!(
                    "Nothing was changed. Give the article another destination. If that subscription has been dropped, \
                     run DELETE FROM pgcdc.subscriptions WHERE id = '{id}' on the subscriber, and resume this one. \
                     Or, to end its delivery and have all tables copied from here, {take_over}."
                ),
            )
        };
        return Err(Failure::new(&SqlState::DUPLICATE_OBJECT, message).hint(hint).in_table(table.clone()));
    }
    Ok(())
}

/// Fails unless this publisher may replace what the subscriber has had under the same subscription.
pub async fn refuse_other_publisher(ends: &Ends, position: &Position) -> Result<(), Failure> {
    let Ends { subscriber, subscription, .. } = ends;
    let sql = format!(
        "SELECT json_build_object({RECORD})
         FROM pgcdc.subscriptions s LEFT JOIN pgcdc.publishers p ON p.subscription = s.id WHERE s.id = $1::uuid"
    );
    let record: Record = subscriber.read(&sql, &[&subscription.id]).await?;
    if record.is_ours(ends).await? {
        return Ok(());
    }
    position.refuse_cut_over()?;
    let (name, publisher) = (literal(&subscription.name), record.publisher_shown());
    let message = format!(
        "the subscriber belongs to another publisher{publisher}: \
         this database is a copy of that one, or was restored, upgraded or promoted"
    );
    let hint = format!(
        "Nothing was changed. If that one is still in use, CALL cdc.drop_subscription({name}) here, or give it another \
         subscriber with cdc.alter_subscription(). If this one has replaced it, CALL cdc.take_over_subscriber({name})."
    );
    Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint))
}
