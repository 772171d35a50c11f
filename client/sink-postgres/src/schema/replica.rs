//! What one subscription has made of the subscriber, and taking a table with rows to its next definition.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Definition, Fills, Subscription};
use pgcdc_connection::Session;
use pgcdc_delivery::{Altered, Articles};
use pgcdc_error::Result;
use serde::Deserialize;
use serde_json::json;

use super::columns::Rows;
use super::dependents::{VacatedNames, refuse_stranded_views};
use super::guests::sandbox_table;
use super::links::Links;
use super::loops::Upstream;
use super::objects::{Objects, Scope};
use super::overlap::refuse_overlap;
use super::own_rows::OwnRows;
use super::parts::Plan;
use super::{columns, generated, hub, partitions, read_only};
use crate::connections::Connections;
use crate::destination::{Found, missing_table};
use crate::named::check_names;

#[derive(Clone, Default, Deserialize)]
pub struct Replica {
    pub tables: Articles,
    pub objects: Objects,
    #[serde(skip)]
    pub own_rows: OwnRows,
    #[serde(skip)]
    pub upstream: Upstream,
    /// What the open transaction has yet to put right before it commits.
    #[serde(skip)]
    pub(super) links: Links,
    #[serde(skip)]
    pub(super) vacated: VacatedNames,
}

impl Replica {
    /// It needs a transaction, and a position.
    pub async fn read(subscriber: &Session, subscription: &Subscription) -> Result<Self> {
        let sql = "SELECT json_build_object('objects', state, 'tables', (
                       SELECT coalesce(json_object_agg(article, state), '{}') FROM pgcdc.articles
                       WHERE subscription = $1::uuid))
                   FROM pgcdc.types WHERE subscription = $1::uuid";
        let replica = subscriber.read::<Option<Self>>(sql, &[&subscription.id]).await?.unwrap_or_default();
        let sql = "SELECT to_json(ARRAY(SELECT json_build_array(article, row_count, is_assumed)
                                        FROM pgcdc.row_counts WHERE subscription = $1::uuid))";
        Ok(Self { own_rows: OwnRows::new(subscriber.read(sql, &[&subscription.id]).await?), ..replica })
    }

    /// Fails unless rows that go to the article's table would be the publisher's there, and no other article's.
    pub async fn check_destination(&self, connections: &Connections, id: ArticleId, table: &Definition) -> Result<()> {
        refuse_overlap(&connections.subscriber, &self.tables, &[(id, table)]).await?;
        generated::check_values(connections, table).await
    }

    /// Carries out a schema change on a table with rows. Where that would not do, it only renames it.
    pub async fn alter(
        &mut self,
        connections: &Connections,
        (id, version): (ArticleId, u32),
        new: &Definition,
        fills: &Fills,
    ) -> Result<Altered> {
        let subscriber = &connections.subscriber;
        if let Some(old) = self.tables.definition(id)
            && hub::is_move(connections, old, new).await?
        {
            return Ok(Altered::NeedsCopy("it has another name, and other publishers feed it too".into()));
        }
        self.rename(connections, id, new).await?;
        let mut found = Found::read(subscriber, &new.destination()).await?.ok_or_else(|| missing_table(new.shown()))?;
        let old = self.tables.definition(id).cloned().unwrap_or_default();
        hub::hide_others(connections, &mut found, &old).await?;
        if let Some(reason) = columns::reason_to_copy(&found, &old, new) {
            return Ok(Altered::NeedsCopy(reason));
        }

        self.absorb_partitions(connections, new).await?;
        self.make_room(subscriber, new).await?;
        let made = self.objects.provide(connections, &self.tables, new, Scope::Changed).await?;
        sandbox_table(connections, new).await?;
        let found = Found::read(subscriber, &new.destination()).await?.unwrap_or(found);
        found.check_code(subscriber, &new.table()).await?;
        check_names(subscriber, new, &new.code(), false).await?;

        if new.origin.is_some() {
            hub::follow(connections, id, (Some(&old), new), fills).await?;
            self.tables.record(id, version, new);
            return generated::check_changes(connections, &old, new).await.map(|()| Altered::Done);
        }

        let plan = Plan::new(id, &old, new);
        self.links.unlink(subscriber, &self.tables, id, Some(new)).await?;
        plan.remove(subscriber).await?;
        partitions::remove(subscriber, id, &old, new).await?;
        let rows = if new.operations.keep_rows() { Rows::Kept(fills) } else { Rows::Published(fills) };
        columns::reshape(subscriber, found, (&old, new), rows, &made).await?;
        generated::check_changes(connections, &old, new).await?;
        partitions::add(subscriber, Some(&old), new).await?;
        partitions::check_expressions(subscriber, new).await?;
        plan.add(subscriber).await?;
        partitions::add_parts(subscriber, id, &old, new).await?;
        self.tables.record(id, version, new);
        self.links.note(&self.tables, id, &old);
        Ok(Altered::Done)
    }

    /// Of a change to a table that is to be copied, only what other tables can see cannot wait: its name, and the
    /// objects that it shares.
    pub async fn keep_up(&mut self, connections: &Connections, id: ArticleId, new: &Definition) -> Result<()> {
        self.rename(connections, id, new).await?;
        self.tables.mark_changed(id);
        self.objects.provide(connections, &self.tables, new, Scope::Known).await.map(drop)
    }

    /// The table stays as it is, but no longer keeps others from changing, nor refuses writers.
    pub async fn release(&mut self, subscriber: &Session, id: ArticleId) -> Result<()> {
        self.links.unlink(subscriber, &self.tables, id, None).await?;
        if self.tables.definition(id).is_some()
            && let Some(state) = self.tables.get_mut(id)
        {
            state.is_former = true;
            read_only::set(subscriber, &[&state.definition], None).await?;
        }
        Ok(())
    }

    /// For before the objects that no table needs are changed by another hand than the stream's.
    pub async fn forget_unused_objects(&mut self, connections: &Connections) -> Result<()> {
        let tables = || self.tables.all().map(|(_, copy)| &copy.definition);
        let types = tables().flat_map(|table| &table.types).map(|used| used.id);
        let used = types.chain(tables().flat_map(|table| &table.needs).filter_map(|need| need.id)).collect();
        self.objects.types.retain(&used);
        self.objects.needs.retain(&used);
        let sql = "UPDATE pgcdc.types SET state = $2::json WHERE subscription = $1::uuid";
        connections.subscriber.read(sql, &[&connections.subscription.id, &json!(self.objects).to_string()]).await
    }

    /// Gives every table the trigger that `read_only` asks for, or takes it away.
    pub async fn guard(&self, subscriber: &Session, subscription: &Subscription) -> Result<()> {
        let tables: Vec<_> = self.tables.live().map(|(_, definition)| definition).collect();
        read_only::set(subscriber, &tables, subscription.read_only.then_some(&subscription.name)).await
    }

    /// What must come before the commit.
    pub async fn settle(&mut self, connections: &Connections, is_republished: bool) -> Result<()> {
        let Connections { subscriber, subscription, .. } = connections;
        if !self.tables.have_changed() {
            if is_republished {
                self.upstream.record(connections, &self.tables, false).await?;
            }
            return self.own_rows.set_aside(connections, &self.tables).await;
        }
        subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
        self.upstream.record(connections, &self.tables, true).await?;
        self.vacated.move_dependents(subscriber, &mut self.tables).await?;
        refuse_stranded_views(subscriber, &mut self.tables).await?;
        self.own_rows.set_aside(connections, &self.tables).await?;
        self.links.link(subscriber, &self.tables).await?;
        self.guard(subscriber, subscription).await?;
        self.report_dropped(connections).await?;

        let changed = Vec::from_iter(self.tables.take_changed());
        self.store(connections, &changed, false).await
    }

    /// Writes the record of these tables. Those that are not fed yet go in `as_former` ones, for the next to take over.
    pub async fn store(&self, connections: &Connections, changed: &[ArticleId], as_former: bool) -> Result<()> {
        let Connections { subscriber, subscription, .. } = connections;
        let rows = changed.iter().filter_map(|&id| {
            let mut state = self.tables.get(id)?.clone();
            state.is_former |= as_former;
            let destination = (!state.is_former).then(|| state.definition.destination().to_string());
            Some(json!({ "subscription": subscription.id, "article": id, "destination": destination, "state": state }))
        });
        let (id, rows) = (subscription.id.as_str(), json!(rows.collect::<Vec<_>>()).to_string());
        let sql = "DELETE FROM pgcdc.articles
                   WHERE subscription = $1::uuid AND article = ANY (translate($2, '[]', '{}')::integer[])";
        subscriber.read::<()>(sql, &[id, &json!(changed).to_string()]).await?;
        let sql = "WITH tables AS (INSERT INTO pgcdc.articles
                                   SELECT * FROM json_populate_recordset(NULL::pgcdc.articles, $2::json))
                   INSERT INTO pgcdc.types VALUES ($1::uuid, $3::json)
                   ON CONFLICT (subscription) DO UPDATE SET state = excluded.state";
        subscriber.read::<()>(sql, &[id, &rows, &json!(self.objects).to_string()]).await
    }
}
