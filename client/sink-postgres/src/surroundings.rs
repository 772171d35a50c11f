//! Telling the distributor what else feeds the subscriber and what that feeds in turn, for status to draw.

use std::time::Instant;

use pg_cdc_protocol::documents::Surroundings;
use pgcdc_delivery::{Articles, HEARTBEAT};
use pgcdc_error::Result;
use serde_json::json;
use tracing::warn;

use crate::connections::Connections;
use crate::two_way::{clocks, collisions};

/// For subscription `$1`, which is called `$2` and feeds the tables in `$3`.
const NEIGHBOURS: &str = "
    SELECT json_build_object(
        'subscriber', current_database(),
        'feeders', ARRAY(
            SELECT name FROM pgcdc.subscriptions s
            WHERE id <> $1::uuid AND EXISTS (SELECT FROM pgcdc.articles WHERE subscription = s.id AND $3::jsonb ? destination)
            ORDER BY name),
        'conflicts', (SELECT count(*) FROM (SELECT FROM pgcdc.conflicts
                                            WHERE subscription = $2 AND found_at > now() - interval '1 day' LIMIT 10000) recent))";

#[derive(Default)]
pub struct Survey {
    last: Option<(Instant, Surroundings)>,
}

impl Survey {
    /// Looks again, unless it has just done so. No transaction may be open.
    pub async fn repeat(&mut self, connections: &Connections, articles: &Articles) -> Result<()> {
        let Connections { subscriber, subscription, publisher, relay, nodes, .. } = connections;
        let is_plain = || {
            !relay.is_heard
                && subscription.origin_column.is_none()
                && subscription.conflicts.is_none()
                && articles.live().all(|(_, table)| table.operations.are_all())
        };
        if self.last.as_ref().is_some_and(|(at, _)| at.elapsed() < HEARTBEAT / 2 || is_plain()) {
            return Ok(());
        } else if is_plain() {
            self.last = Some((Instant::now(), Surroundings::default()));
            return publisher.report_surroundings(None).await;
        }

        let names = json!(articles.live().map(|(_, it)| it.destination().to_string()).collect::<Vec<_>>()).to_string();
        let mut now: Surroundings =
            subscriber.fetch(NEIGHBOURS, &[&subscription.id, &subscription.name, &names]).await?;
        if relay.is_heard {
            let sql = "SELECT cdc_internal.onward(cdc_internal.caller(), $1::uuid, $2::jsonb)";
            now.onward = subscriber.fetch(sql, &[&subscription.id, &names]).await?;
        }
        if let Some(nodes) = nodes {
            now.sequences = collisions((connections, nodes), articles).await?;
            let sql = "SELECT cdc_internal.node_unpublished(cdc_internal.caller(), $1::jsonb)";
            now.unpublished = subscriber.fetch(sql, &[&names]).await?;
            now.node = clocks(subscriber).await?.id;
        }
        let was = self.last.replace((Instant::now(), now.clone())).map(|(_, was)| was);
        if let Some(statements) =
            now.sequences.as_ref().filter(|_| was.as_ref().is_none_or(|was| was.sequences.is_none()))
        {
            warn!("the two nodes would take the same keys from their sequences. {statements}");
        }
        // Even if it is no news, since the distributor gives up a report that would wait for a lock.
        publisher.report_surroundings(Some(&now)).await
    }
}
