//! The subscriber's copies of tables that the publisher has dropped, or has made partitions of another article.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Definition, OnDrop};
use pgcdc_error::Result;
use serde_json::json;
use tracing::info;

use super::replica::Replica;
use super::{obstacles, sequences};
use crate::connections::Connections;
use crate::destination::Found;

fn is_absorbed(table: &Definition, parent: &Definition) -> bool {
    table.is_of_schema && table.installation == parent.installation && parent.partitions.contains_key(&table.relation.0)
}

impl Replica {
    /// For an article whose table is gone.
    pub async fn follow_drop(&mut self, connections: &Connections, id: ArticleId) -> Result<()> {
        self.release(&connections.subscriber, id).await?;
        self.tables.get_mut(id).into_iter().for_each(|copy| copy.is_dropped = true);
        match connections.subscription.on_drop {
            OnDrop::Drop => self.discard(connections, id).await,
            OnDrop::Keep => Ok(()),
        }
    }

    /// A table of a published schema that becomes a partition of `new` is no longer an article, and its rows come anew.
    pub(super) async fn absorb_partitions(&mut self, connections: &Connections, new: &Definition) -> Result<()> {
        let absorbed = self.tables.all().filter(|(_, copy)| !copy.is_dropped && is_absorbed(&copy.definition, new));
        for id in absorbed.map(|(id, _)| id).collect::<Vec<_>>() {
            self.release(&connections.subscriber, id).await?;
            self.tables.get_mut(id).into_iter().for_each(|copy| copy.is_dropped = true);
            self.discard(connections, id).await?;
            if let Some(name) = self.tables.get(id).map(|kept| kept.definition.destination()) {
                self.set_aside(&connections.subscriber, &name).await?;
            }
        }
        Ok(())
    }

    /// Whether that has happened to a table. The command that attaches it may still send a last definition of it.
    pub fn has_absorbed(&self, table: &Definition) -> bool {
        self.tables.live().any(|(_, parent)| is_absorbed(table, parent))
    }

    /// Drops a copy, unless the subscriber has put rows into it or built something on it.
    async fn discard(&mut self, connections: &Connections, id: ArticleId) -> Result<()> {
        let Connections { subscriber, subscription, .. } = connections;
        let Some(table) = self.tables.get(id).map(|copy| copy.definition.clone()) else { return Ok(()) };
        if let Some(found) = Found::read(subscriber, &table.destination()).await? {
            subscriber.run(&format!("LOCK {}", found.rows(&table.destination()))).await?;
            if self.own_rows.may_have_any(subscriber, (id, &found), &table).await? {
                return Ok(());
            }
            if table.origin.is_some() {
                return self.leave(connections, id).await;
            }
            let released = sequences::release(subscriber, &table, None).await?;
            if subscription.is_whole {
                obstacles::drop_around(subscriber, &self.tables, &table).await?;
            }
            if let Err(error) = subscriber.try_to(&format!("DROP TABLE IF EXISTS {}", table.destination())).await? {
                info!("{} stays on the subscriber: {error:#}", table.shown());
                let made: Vec<_> = released.iter().map(String::as_str).collect();
                return sequences::assign(subscriber, &table, &table, &made).await;
            }
            sequences::drop_unused(subscriber, &released, None).await?;
        }
        self.own_rows.set_count(id, None);
        self.tables.remove(id);
        Ok(())
    }

    /// Whether `on_drop` asks for more than has been done.
    pub fn has_drops_due(&self, connections: &Connections) -> bool {
        connections.subscription.on_drop == OnDrop::Drop && self.tables.all().any(|(_, copy)| copy.is_dropped)
    }

    pub async fn discard_dropped(&mut self, connections: &Connections) -> Result<()> {
        for id in self.tables.all().filter(|(_, copy)| copy.is_dropped).map(|(id, _)| id).collect::<Vec<_>>() {
            self.discard(connections, id).await?;
        }
        Ok(())
    }

    /// Tells the distributor which are still there.
    pub async fn report_dropped(&self, connections: &Connections) -> Result<()> {
        let dropped = self.tables.all().filter(|(_, copy)| copy.is_dropped);
        let names: Vec<_> = dropped.map(|(_, copy)| copy.definition.destination().to_string()).collect();
        let sql =
            "SELECT to_json(ARRAY(SELECT kept FROM json_array_elements_text($1::json) name, to_regclass(name) kept
                                        WHERE kept IS NOT NULL))";
        let kept: Vec<String> = connections.subscriber.read(sql, &[&json!(names).to_string()]).await?;
        connections.publisher.report_dropped(&kept).await
    }
}
