//! The subscriber's table and columns for the publisher's, whatever either has called them since.
//! `sql/4-replication/two_way/counterparts.sql` has the aliases by which they are found.

use std::collections::HashMap;

use futures_util::future::try_join_all;
use pg_cdc_protocol::documents::{Clock, Definition, Fills, NodeId};
use pg_cdc_protocol::name::Quoted;
use pg_cdc_protocol::type_name::holds;
use pg_cdc_protocol::{self as protocol, ColumnNumber, RelationId, Transaction};
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ask, call};
use crate::apply::{Adapter, Source};
use crate::connections::Connections;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Counterpart {
    Missing,
    Dropped,
    Found(Table),
}

#[derive(Deserialize)]
pub struct Table {
    pub relation: RelationId,
    schema: String,
    name: String,
    /// It was found by an alias, and not only by its name.
    pub is_known: bool,
    /// It is in the subscriber's two-way publication, so that its own changes have versions.
    pub is_tracked: bool,
    /// What copies have given it.
    copies: Vec<Clock>,
    columns: Vec<Column>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    theirs: Option<ColumnNumber>,
    /// What the rows got when it was added, if that was one value.
    fill: Option<(Option<String>,)>,
}

/// These tables of the publisher's, with all their aliases.
async fn with_aliases(connections: &Connections, tables: &[protocol::Table]) -> Result<Vec<Value>> {
    let relations = json!(tables.iter().map(|table| table.relation).collect::<Vec<_>>()).to_string();
    let (installation, given): (String, Vec<(RelationId, ColumnNumber, String)>) =
        connections.publisher.fetch(&call("aliases", ", $1::jsonb"), &[&relations]).await?;
    let mut by_column = HashMap::<_, Vec<_>>::new();
    given
        .into_iter()
        .for_each(|(relation, number, alias)| by_column.entry((relation, number)).or_default().push(alias));
    let aliases = |relation: RelationId, number: ColumnNumber| {
        let given = by_column.get(&(relation, number)).into_iter().flatten().cloned();
        given.chain([format!("{installation}/{}/{}", relation.0, number.0)]).collect::<Vec<_>>()
    };
    let described = tables.iter().map(|protocol::Table { relation, schema, name, columns, .. }| {
        let columns = columns
            .iter()
            .map(|it| json!({ "number": it.number, "name": it.name, "aliases": aliases(*relation, it.number) }));
        let (name, columns) = (Quoted::qualified(schema, name), Value::from_iter(columns));
        json!({ "name": name.as_str(), "aliases": aliases(*relation, ColumnNumber(0)), "columns": columns })
    });
    Ok(described.collect())
}

/// For tables that have just these names and columns on the subscriber.
pub async fn add_aliases(connections: &Connections, tables: &[protocol::Table]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let tables = json!(with_aliases(connections, tables).await?).to_string();
    let sql = "SELECT NULL::json FROM cdc_internal.node_add_aliases(cdc_internal.caller(), $1::jsonb)";
    ask(&connections.subscriber, sql, &[&tables]).await
}

impl Counterpart {
    /// One for each of the publisher's `tables`.
    pub async fn of(connections: &Connections, tables: &[protocol::Table]) -> Result<Vec<Self>> {
        let sql = call("counterpart", ", $1::jsonb");
        let find = async |table: Value| ask(&connections.subscriber, &sql, &[&table.to_string()]).await;
        try_join_all(with_aliases(connections, tables).await?.into_iter().map(find)).await
    }

    pub fn found(self) -> Option<Table> {
        if let Self::Found(table) = self { Some(table) } else { None }
    }
}

impl Table {
    pub fn name(&self) -> Quoted {
        Quoted::qualified(&self.schema, &self.name)
    }

    /// What a copy has given it of a node's changes.
    pub fn copy_of(&self, node: &NodeId) -> Option<&Clock> {
        self.copies.iter().find(|clock| clock.node == *node)
    }

    pub fn has_copy(&self, node: &NodeId, transaction: Transaction) -> bool {
        self.copy_of(node).is_some_and(|clock| clock.has(transaction.lsn, transaction.xid))
    }

    /// How it takes the rows of `theirs`. A column that it has dropped since is left out. One that it has added gets
    /// what those rows will get on the publisher, once that has the migration.
    pub fn adapt(&self, theirs: &protocol::Table) -> Result<(protocol::Table, Option<Adapter>)> {
        let (mut columns, mut sources) = (Vec::new(), Vec::new());
        for (place, sent) in theirs.columns.iter().enumerate() {
            let Some(ours) = self.columns.iter().find(|ours| ours.theirs == Some(sent.number)) else { continue };
            let type_name = if holds(&ours.type_name, &sent.type_name) { &sent.type_name } else { &ours.type_name };
            columns.push(protocol::Column { name: ours.name.clone(), type_name: type_name.clone(), ..sent.clone() });
            sources.push(Source::Place(place));
        }
        let is_plain = columns.len() == theirs.columns.len();
        for Column { name, type_name, fill, .. } in self.columns.iter().filter(|ours| ours.theirs.is_none()) {
            let Some((fill,)) = fill else { continue };
            let (number, name, type_name) = (ColumnNumber(0), name.clone(), type_name.clone());
            columns.push(protocol::Column { number, name, type_name, type_oid: 0, typmod: -1 });
            sources.push(Source::Constant(fill.clone()));
        }
        let table = protocol::Table { schema: self.schema.clone(), name: self.name.clone(), columns, ..theirs.clone() };
        if table.key.iter().any(|&number| table.position(number).is_none()) {
            let message = format!("a change is for a key of {} that the subscriber has dropped since", table.shown());
            return Err(Error::new(&SqlState::UNDEFINED_COLUMN, message).hint(ONE_AT_A_TIME).in_table(table.shown()));
        }
        let adapter = (!is_plain || sources.len() > theirs.columns.len()).then_some(Adapter(sources));
        Ok((table, adapter))
    }
}

const ONE_AT_A_TIME: &str = "Migrate on one node at a time, and change a key only while no other node writes the table. \
                             cdc.skip_transaction() leaves this transaction out.";

/// Gives the `old` definition those columns of the `new` that the subscriber has just added in the same way.
pub async fn adopt_columns(
    connections: &Connections,
    (old, new): (&mut Definition, &Definition),
    fills: &Fills,
) -> Result<()> {
    let is_added = |number, name: &String| old.columns.iter().all(|was| was.number != number && was.name != *name);
    let added: Vec<_> = new.columns.iter().filter(|column| is_added(column.number, &column.name)).collect();
    if added.is_empty() {
        return Ok(());
    }
    let Some(table) = Counterpart::of(connections, &[old.table()]).await?.pop().and_then(Counterpart::found) else {
        return Ok(());
    };
    for column in added {
        let ours = table.columns.iter().find(|ours| ours.name == column.name && ours.theirs.is_none());
        let Some(Column { type_name, fill: Some((fill,)), .. }) = ours else { continue };
        if *type_name != column.type_name || *fill != fills.get(&column.name).cloned().flatten() {
            let message = format!("both nodes have added a column {:?}, with different types or defaults", column.name);
            return Err(Error::new(&SqlState::DUPLICATE_COLUMN, message).hint("Rename or drop it on the subscriber."));
        }
        old.columns.push(column.clone());
    }
    Ok(())
}
