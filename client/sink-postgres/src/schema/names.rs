//! Renaming tables, and freeing the names that what the publisher has dropped still has on the subscriber.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Definition, Form, UserType};
use pg_cdc_protocol::name::{Quoted, numbered};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde_json::json;
use tracing::warn;

use super::ddl::move_to;
use super::feeders::refuse_second_feeder;
use super::hub;
use super::replica::Replica;
use crate::connections::Connections;
use crate::destination::Found;

/// Each index, sequence and partition that goes with one of the tables in `$1`: its full and bare names, its OID, and
/// whatever has that bare name in schema `$2`.
const BELONGINGS: &str = "
    SELECT to_json(ARRAY(
        SELECT DISTINCT jsonb_build_array(c.oid::regclass, c.relname, c.oid::bigint,
                                          to_regclass(format('%I.%I', $2, c.relname)))
        FROM json_array_elements_text($1::json) name, to_regclass(name) root,
             LATERAL (SELECT root::oid UNION SELECT relid FROM pg_partition_tree(root)) tree(id),
             LATERAL (SELECT indexrelid FROM pg_index WHERE indrelid = id
                      UNION ALL SELECT id WHERE id <> root::oid
                      UNION ALL SELECT objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
                                WHERE (refclassid, refobjid) = ('pg_class'::regclass::oid, id)
                                  AND deptype IN ('a', 'i')) parts(part)
        JOIN pg_class c ON c.oid = part))";

type Belonging = (String, String, u32, Option<String>);

async fn belongings(subscriber: &Session, tables: &[Quoted], schema: &str) -> Result<Vec<Belonging>> {
    let tables = json!(tables.iter().map(Quoted::as_str).collect::<Vec<_>>()).to_string();
    subscriber.read(BELONGINGS, &[&tables, schema]).await
}

async fn rename_to(subscriber: &Session, relation: &str, name: &str) -> Result<()> {
    subscriber.run(&format!("ALTER TABLE {relation} RENAME TO {}", Quoted::new(name))).await
}

impl Replica {
    pub(super) async fn rename(&mut self, connections: &Connections, id: ArticleId, new: &Definition) -> Result<()> {
        let Some(old) = self.tables.definition(id).filter(|old| old.destination() != new.destination()) else {
            return Ok(());
        };
        if hub::is_move(connections, old, new).await? {
            return self.leave(connections, id).await;
        }
        let (subscriber, from) = (&connections.subscriber, (old.schema.clone(), old.name.clone()));
        let is_there = Found::read(subscriber, &old.destination()).await?.is_some();
        refuse_second_feeder(connections, &[new]).await?;
        if is_there {
            self.vacated.add(subscriber, &self.tables, id, Quoted::qualified(&from.0, &from.1)).await?;
            self.set_aside(subscriber, &new.destination()).await?;
            self.set_aside_type(subscriber, new).await?;
            if from.0 != new.schema {
                self.make_room_for_move(subscriber, (id, Quoted::qualified(&from.0, &from.1)), new).await?;
            }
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
        let partitions = new.partitions.values().map(|partition| &partition.name);
        let names: Vec<_> = new.parts.iter().map(|part| &part.name).chain(partitions).map(String::as_str).collect();
        self.free_belongings(subscriber, new, &names).await?;
        self.set_aside_type(subscriber, new).await
    }

    async fn set_aside_type(&mut self, subscriber: &Session, table: &Definition) -> Result<()> {
        let is_row_type = |used: &UserType| {
            (&used.schema, &used.name) == (&table.schema, &table.name) && matches!(used.form, Form::Composite { .. })
        };
        if self.tables.live().any(|(_, definition)| definition.types.iter().any(is_row_type)) {
            return Ok(());
        }
        self.objects.types.set_aside(subscriber, (&table.schema, &table.name), None).await
    }

    /// Frees a name that one of our own tables still has, after the publisher's was dropped or renamed.
    pub(super) async fn set_aside(&mut self, subscriber: &Session, name: &Quoted) -> Result<()> {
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

    /// Frees these names in `new`'s schema from what belongs to the other tables that have left the publication.
    async fn free_belongings(&self, subscriber: &Session, new: &Definition, names: &[&str]) -> Result<()> {
        let former = self.tables.all().filter(|(_, copy)| copy.is_former && copy.definition.schema == new.schema);
        let former: Vec<_> =
            former.map(|(_, copy)| copy.definition.destination()).filter(|name| *name != new.destination()).collect();
        if former.is_empty() {
            return Ok(());
        }
        for (relation, name, id, _) in belongings(subscriber, &former, &new.schema).await? {
            if names.contains(&name.as_str()) {
                rename_to(subscriber, &relation, &numbered(&format!("{name}_former"), id)).await?;
            }
        }
        Ok(())
    }

    /// A table takes its indexes and sequences to its new schema, where their names must be free.
    async fn make_room_for_move(
        &self,
        subscriber: &Session,
        (id, table): (ArticleId, Quoted),
        new: &Definition,
    ) -> Result<()> {
        let table = [table];
        let moving = belongings(subscriber, &table, &new.schema).await?;
        self.free_belongings(subscriber, new, &moving.iter().map(|it| it.1.as_str()).collect::<Vec<_>>()).await?;
        for (relation, name, _, namesake) in belongings(subscriber, &table, &new.schema).await? {
            if namesake.is_some_and(|namesake| namesake != relation) {
                rename_to(subscriber, &relation, &numbered(&name, id.0)).await?;
            }
        }
        Ok(())
    }
}
