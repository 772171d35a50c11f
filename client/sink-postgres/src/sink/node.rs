//! What the sink does besides, where its subscriber is a node.

use pg_cdc_protocol::Table;
use pgcdc_delivery::{Position, Sink};
use pgcdc_error::Result;

use super::PostgresSink;
use crate::two_way::{Counterpart, OurTable, TableVersion};

impl PostgresSink {
    /// Just before the commit.
    pub(super) async fn record_for_node(&mut self, position: &Position) -> Result<()> {
        let Some(nodes) = &self.connections.nodes else { return Ok(()) };
        self.replica.own_rows.forget_counts();
        let mut unrecorded = std::mem::take(&mut self.unrecorded);
        let version = |(relation, lsn)| TableVersion {
            relation,
            node: nodes.sender.clone(),
            lsn,
            wholesale_lsn: None,
            converted_lsn: None,
        };
        unrecorded.tables.extend(self.applier.changed.drain().map(version));
        let has_moved = self.stored.as_ref().is_some_and(|stored| stored.position.applied_lsn != position.applied_lsn);
        nodes.record(&self.connections, (position, has_moved), (&self.replica.tables, unrecorded)).await
    }

    /// For a subscriber that has been enabled since it got its snapshot.
    pub(super) async fn become_node(&mut self, position: &Position) -> Result<()> {
        self.begin(None).await?;
        self.unrecorded.fitted = self.replica.tables.live().map(|(id, _)| id).collect();
        for &id in &self.unrecorded.fitted {
            self.replica.tables.get_mut(id).into_iter().for_each(|copy| copy.definition.is_two_way = true);
        }
        self.commit(position).await
    }

    pub(super) async fn counterpart(&mut self, table: Table) -> Result<Option<OurTable>> {
        self.open().await?;
        Ok(Counterpart::of(&self.connections, &[table]).await?.pop().and_then(Counterpart::found))
    }
}
