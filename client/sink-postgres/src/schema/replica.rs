//! What one subscription has made of the subscriber, and taking a table with rows to its next definition.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Definition, Fills, Form, Subscription, UserType};
use pg_cdc_protocol::name::{Quoted, numbered};
use pgcdc_connection::Session;
use pgcdc_delivery::{Altered, Articles};
use pgcdc_error::Result;
use serde::Deserialize;
use serde_json::json;
use tracing::warn;

use super::ddl::move_to;
use super::dependents::{VacatedNames, refuse_stranded_views};
use super::feeders::refuse_second_feeder;
use super::links::Links;
use super::loops::Upstream;
use super::overlap::refuse_overlap;
use super::own_rows::OwnRows;
use super::parts::Plan;
use super::types::{Scope, Types};
use super::{columns, generated, needs, read_only};
use crate::connections::Connections;
use crate::destination::{Found, missing_table};
use crate::named::check_names;

#[derive(Clone, Default, Deserialize)]
pub struct Replica {
    pub tables: Articles,
    pub(super) types: Types,
    #[serde(skip)]
    pub own_rows: OwnRows,
    #[serde(skip)]
    pub upstream: Upstream,
    /// What the open transaction has yet to put right before it commits.
    #[serde(skip)]
    pub(super) links: Links,
    #[serde(skip)]
    vacated: VacatedNames,
}

impl Replica {
    /// It needs a transaction, and a position.
    pub async fn read(subscriber: &Session, subscription: &Subscription) -> Result<Self> {
        let sql = "SELECT json_build_object('types', state, 'tables', (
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
        self.rename(connections, id, new).await?;
        let found = Found::read(subscriber, &new.destination()).await?.ok_or_else(|| missing_table(new.shown()))?;
        found.check_code(subscriber, &new.table()).await?;
        let old = self.tables.definition(id).cloned().unwrap_or_default();
        if let Some(reason) = columns::reason_to_copy(&found, &old, new) {
            return Ok(Altered::NeedsCopy(reason));
        }

        self.make_room(subscriber, new).await?;
        let (made, plan) = (needs::provide(subscriber, &old, new).await?, Plan::new(id, &old, new));
        check_names(subscriber, new, &new.code(), false).await?;
        self.types.fit(subscriber, new, Scope::Changed).await?;
        self.links.unlink(subscriber, &self.tables, id, Some(new)).await?;
        plan.remove(subscriber).await?;
        let found = Found::read(subscriber, &new.destination()).await?.unwrap_or(found);
        columns::reshape(subscriber, found, (&old, new), Some(fills), &made).await?;
        generated::check_changes(connections, &old, new).await?;
        plan.add(subscriber).await?;
        self.tables.record(id, version, new);
        self.links.note(&self.tables, id, &old);
        Ok(Altered::Done)
    }

    /// Of a change to a table that is to be copied, only what other tables can see cannot wait: its name, and its
    /// types.
    pub async fn keep_up(&mut self, connections: &Connections, id: ArticleId, new: &Definition) -> Result<()> {
        self.rename(connections, id, new).await?;
        self.tables.mark_changed(id);
        self.types.fit(&connections.subscriber, new, Scope::Known).await
    }

    /// The table stays as it is, but no longer keeps others from changing, nor refuses writers.
    pub async fn release(&mut self, subscriber: &Session, id: ArticleId) -> Result<()> {
        self.links.unlink(subscriber, &self.tables, id, None).await?;
        if self.tables.definition(id).is_some()
            && let Some(state) = self.tables.get_mut(id)
        {
            state.is_former = true;
            read_only::set(subscriber, &[state.definition.destination()], None).await?;
        }
        Ok(())
    }

    pub(super) async fn rename(&mut self, connections: &Connections, id: ArticleId, new: &Definition) -> Result<()> {
        let Some(old) = self.tables.definition(id).filter(|old| old.destination() != new.destination()) else {
            return Ok(());
        };
        let (subscriber, from) = (&connections.subscriber, (old.schema.clone(), old.name.clone()));
        let is_there = Found::read(subscriber, &old.destination()).await?.is_some();
        refuse_second_feeder(connections, &[new]).await?;
        if is_there {
            self.vacated.add(subscriber, &self.tables, id, Quoted::qualified(&from.0, &from.1)).await?;
            self.set_aside(subscriber, &new.destination()).await?;
            self.set_aside_type(subscriber, new).await?;
            move_to(subscriber, "TABLE", (&from.0, &from.1), (&new.schema, &new.name)).await?;
        }
        if let Some(copy) = self.tables.get_mut(id) {
            copy.renamed_from = is_there.then_some(from);
            (copy.definition.schema, copy.definition.name) = (new.schema.clone(), new.name.clone());
        }
        Ok(())
    }

    /// A table and a type cannot share a name, and what the publisher has dropped is still there on the subscriber.
    pub(super) async fn make_room(&mut self, subscriber: &Session, new: &Definition) -> Result<()> {
        // A composite may be the row type of that very table.
        for user_type in new.types.iter().filter(|user_type| !matches!(user_type.form, Form::Composite { .. })) {
            let name = Quoted::qualified(&user_type.schema, &user_type.name);
            if self.tables.live().all(|(_, table)| table.destination() != name) {
                self.set_aside(subscriber, &name).await?;
            }
        }
        self.set_aside_type(subscriber, new).await
    }

    async fn set_aside_type(&mut self, subscriber: &Session, table: &Definition) -> Result<()> {
        let is_row_type = |used: &UserType| {
            (&used.schema, &used.name) == (&table.schema, &table.name) && matches!(used.form, Form::Composite { .. })
        };
        if self.tables.live().any(|(_, definition)| definition.types.iter().any(is_row_type)) {
            return Ok(());
        }
        self.types.set_aside(subscriber, (&table.schema, &table.name), None).await
    }

    /// Frees a name that one of our own tables still has, after the publisher's was dropped or renamed.
    async fn set_aside(&mut self, subscriber: &Session, name: &Quoted) -> Result<()> {
        let holders = self.tables.all().filter(|(_, copy)| copy.definition.destination() == *name);
        for (id, table) in holders.map(|(id, copy)| (id, copy.definition.clone())).collect::<Vec<_>>() {
            let aside = numbered(&format!("{}_former", table.name), id.0);
            if Found::read(subscriber, name).await?.is_some() {
                warn!("the former copy of {} is now called {aside}, since its name has been taken", table.shown());
                self.vacated.add(subscriber, &self.tables, id, name.clone()).await?;
                move_to(subscriber, "TABLE", (&table.schema, &table.name), (&table.schema, &aside)).await?;
            }
            if let Some(copy) = self.tables.get_mut(id) {
                copy.definition.name = aside;
            }
        }
        Ok(())
    }

    /// Gives every table the trigger that `read_only` asks for, or takes it away.
    pub async fn guard(&self, subscriber: &Session, subscription: &Subscription) -> Result<()> {
        let tables: Vec<_> = self.tables.live().map(|(_, definition)| definition.destination()).collect();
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

        let changed = self.tables.take_changed();
        let rows = changed.iter().filter_map(|&id| {
            let state = self.tables.get(id)?;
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
        subscriber.read::<()>(sql, &[id, &rows, &json!(self.types).to_string()]).await
    }
}
