//! Foreign keys under a two-way subscription, where one end can remove a parent while the other gives it a child.
//!
//! Their triggers do not fire for a replica, so the agent looks for itself. After each run, a value that a child has got
//! must have a parent, and one that a parent has lost must have no child. A later run of the transaction may still put
//! that right. So the values that fail wait in a temporary table, and those that fail again at the commit are *orphans*.
//!
//! The subscriber's own writers cannot slip past. A parent that we have found is locked, and so is one that we removed.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashSet;
use pg_cdc_protocol::documents::Conflicts;
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::{Row, Value};
use pgcdc_error::{Error, Result, SqlState, literal};
use postgres_protocol::escape::escape_literal;

use super::foreign_key::{ForeignKey, Reference, Role};
use super::ordered::Pipeline;
use super::prepared::Prepared;
use super::set_statements;
use super::values::Array;
use crate::conflicts;
use crate::connections::Connections;
use crate::two_way::clocks;

/// A foreign key's OID, and the table that the values are from.
type Source = (u32, Role);

/// The values that one run's changes have given to children, or taken from parents.
#[derive(Default)]
pub struct Touched<'a>(BTreeMap<Source, (Rc<Reference>, HashSet<Vec<Value<'a>>>)>);

/// What the open transaction must look at before it commits.
#[derive(Default)]
pub struct Suspects {
    /// Those that have a temporary table, each with its child table's OID.
    sources: BTreeMap<Source, u32>,
    /// A person has said that it is to be applied whatever it meets.
    pub is_decided: bool,
}

impl<'a> Touched<'a> {
    /// For a row that was `old` on the subscriber, and becomes `new`.
    pub fn note(&mut self, table: &Prepared, old: Option<Row<'a>>, new: Option<Row<'a>>) {
        for reference in &table.references {
            let pick = |row: Row<'a>| reference.places.iter().filter_map(|&at| row.values().nth(at)).collect();
            let (old, new): (Option<Vec<_>>, _) = (old.map(pick), new.map(pick));
            let (values, counterpart) = if reference.role == Role::Child { (new, old) } else { (old, new) };
            if let Some(values) = values.filter(|it| Some(it) != counterpart.as_ref() && !it.contains(&Value::Null)) {
                let entry = self.0.entry((reference.key.oid, reference.role));
                entry.or_insert_with(|| (Rc::clone(reference), HashSet::default())).1.insert(values);
            }
        }
    }
}

impl Suspects {
    /// Comes after the run's changes in the `pipeline`.
    pub async fn add(&mut self, pipeline: &mut Pipeline<'_>, touched: Touched<'_>) -> Result<()> {
        for (reference, values) in touched.0.into_values() {
            let Reference { key, role, .. } = &*reference;
            let added = self.add_values(pipeline, key, *role, Array::columns(values.into_iter())).await;
            added.map_err(|error| error.context(format_args!("could not check foreign key {:?}", key.name)))?;
        }
        pipeline.finish().await
    }

    async fn add_values(
        &mut self,
        pipeline: &mut Pipeline<'_>,
        key: &ForeignKey,
        role: Role,
        values: Vec<Array>,
    ) -> Result<()> {
        if !key.is_prepared() {
            key.prepare(pipeline.as_agent().await?).await?;
        }
        let (other, not) = if role == Role::Child { (Role::Parent, "NOT") } else { (Role::Child, "") };
        let (table, has_row) = key.has_row(other, role)?;
        let sent = set_statements::sent(&table.destination, values.len());
        let failing = format!("SELECT * FROM ({sent}) n WHERE {not} {has_row}");
        pipeline.pin(table);
        if pipeline.count_set(table, format!("{failing} LIMIT 1"), values.clone()).await? == 0 {
            return Ok(());
        }
        let (child, parent) = (&key.child.prepared()?.destination, &key.parent.prepared()?.destination);
        let name = temporary((key.oid, role));
        if self.sources.insert((key.oid, role), child.oid).is_none() {
            let columns = list((1..=values.len()).map(|number| format!("v{number} varchar")));
            let owners = list([child, parent].map(|table| table.owner.name()));
            let sql = format!("CREATE TABLE {name} ({columns}); GRANT SELECT, INSERT, DELETE ON {name} TO {owners}");
            pipeline.as_agent().await?.run(&sql).await?;
        }
        pipeline.count_set(table, format!("INSERT INTO {name} {failing}"), values).await.map(drop)
    }

    /// Just before the commit: fails for an orphan, unless a rule or a person has said to go on. Then it is recorded.
    pub async fn settle(self, connections: &Connections) -> Result<()> {
        let Connections { subscriber, subscription, .. } = connections;
        for (&source @ (oid, role), &child) in &self.sources {
            subscriber.run("SET LOCAL ROLE NONE").await?;
            // A migration may have renamed its tables since, or dropped it.
            let key = ForeignKey::all_of(subscriber, child).await?.into_iter().find(|key| key.oid == oid);
            let name = temporary(source);
            if let Some(key) = key
                && !is_overtaken(connections, &key).await?
            {
                key.prepare(subscriber).await?;
                for (other, not) in [(Role::Parent, ""), (Role::Child, "NOT")] {
                    let (table, has_row) = key.has_row(other, role)?;
                    let sql = format!("DELETE FROM {name} n WHERE {not} {has_row}");
                    table.destination.owner.count(subscriber, &sql).await?;
                }
                match self.is_decided || subscription.conflicts != Some(Conflicts::Error) {
                    true => record(connections, &key, &name).await?,
                    false => refuse(connections, &key, &name).await?,
                }
            }
            subscriber.run(&format!("DROP TABLE {name}")).await?;
        }
        Ok(())
    }
}

/// Whether a copy has taken one of the key's tables past the other. What this node wrote is still checked on the others.
async fn is_overtaken(connections: &Connections, key: &ForeignKey) -> Result<bool> {
    if connections.nodes.is_none() {
        return Ok(false);
    }
    let vector = clocks(&connections.subscriber).await?.vector;
    Ok([&key.child, &key.parent].iter().any(|end| vector.is_ahead(end.root)))
}

fn temporary((oid, role): Source) -> String {
    format!("pg_temp.pgcdc_suspects_{oid}_{}", role as u8)
}

async fn record(connections: &Connections, key: &ForeignKey, orphans: &str) -> Result<()> {
    let pairs = key.child.names.iter().zip(1..).map(|(name, number)| format!("{}, v{number}", escape_literal(name)));
    let keys = format!("SELECT DISTINCT jsonb_build_object({}) FROM {orphans}", list(pairs));
    conflicts::record_orphans(connections, &key.child.table.shown(), &keys).await
}

async fn refuse(connections: &Connections, key: &ForeignKey, orphans: &str) -> Result<()> {
    let values = list((1..=key.child.names.len()).map(|number| format!("left(v{number}, 100)")));
    let sql = format!("SELECT to_json(min(concat_ws(', ', {values}))) FROM {orphans}");
    let Some(values): Option<String> = connections.subscriber.read(&sql, &[]).await? else { return Ok(()) };
    let (name, parent) = (&key.name, key.parent.table.shown());
    let message = format!("conflict: a row would have no parent in {parent}, against foreign key {name:?}");
    let remedy = format!(
        "One end has removed the parent, and another has given it a child. CALL cdc.resume_subscription({}, \
         on_conflict => 'overwrite') applies the transaction all the same, and so does 'keep' for the other direction. \
         Then delete the child or put the parent back, on one node.",
        literal(&connections.subscription.name)
    );
    let error = Error::new(&SqlState::FOREIGN_KEY_VIOLATION, message).remedy(remedy);
    Err(error.in_table(key.child.table.shown()).in_row(format!("({})=({values})", list(&key.child.names))))
}
