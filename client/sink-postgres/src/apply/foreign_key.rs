//! A foreign key on the subscriber, and the SQL that looks for one of its values in either table.
//!
//! As in the server's own check, each table is read as its owner, and so no statement names both.

use std::cell::OnceCell;
use std::rc::Rc;

use pg_cdc_protocol::documents::Definition;
use pg_cdc_protocol::{RelationId, Table};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde::Deserialize;
use tracing::warn;

use super::prepared::Prepared;
use super::properties::{Facts, Properties};
use crate::destination::{Column, Destination, altered};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Child,
    Parent,
}

#[derive(Deserialize)]
pub struct ForeignKey {
    pub oid: u32,
    pub name: String,
    pub child: End,
    pub parent: End,
    /// For each column, what gives a child's value the type in which the server compares it.
    casts: Vec<String>,
}

#[derive(Deserialize)]
pub struct End {
    /// With the foreign key's columns alone.
    pub table: Table,
    /// Of those columns, in the key's order.
    pub names: Vec<String>,
    /// Its OID, or that of the table that it is a partition of.
    pub root: RelationId,
    /// The agent may become its owner, who sees all rows.
    is_readable: bool,
    /// It has rows of the table that was asked about.
    is_here: bool,
    #[serde(skip)]
    prepared: OnceCell<Rc<Prepared>>,
}

/// A foreign key, from the side of a table that takes changes.
pub struct Reference {
    pub key: Rc<ForeignKey>,
    pub role: Role,
    /// Where the key's values stand in that table's rows.
    pub places: Vec<usize>,
}

impl Reference {
    /// Those for which the table's rows have all values.
    pub async fn all_of(subscriber: &Session, table: &Destination) -> Result<Vec<Rc<Self>>> {
        let keys = ForeignKey::all_of(subscriber, table.oid).await?;
        let keys = keys.into_iter().filter(ForeignKey::can_be_checked).map(Rc::new);
        let sides = keys.flat_map(|key| [(Rc::clone(&key), Role::Child), (key, Role::Parent)]);
        let reference = |(key, role): (Rc<ForeignKey>, _)| {
            let places = Some(key.end(role)).filter(|end| end.is_here)?.places(table)?;
            Some(Rc::new(Self { key, role, places }))
        };
        Ok(sides.filter_map(reference).collect())
    }
}

impl ForeignKey {
    pub async fn all_of(subscriber: &Session, table: u32) -> Result<Vec<Self>> {
        subscriber.read_often(include_str!("foreign_key.sql"), &[&table.to_string()]).await
    }

    pub fn end(&self, role: Role) -> &End {
        if role == Role::Child { &self.child } else { &self.parent }
    }

    fn can_be_checked(&self) -> bool {
        let Some(end) = [&self.child, &self.parent].into_iter().find(|end| !end.is_readable) else { return true };
        let (name, table) = (&self.name, end.table.shown());
        warn!("foreign key {name:?} is not checked: the agent cannot read all rows of {table} as that table's owner");
        false
    }

    pub fn is_prepared(&self) -> bool {
        self.parent.prepared.get().is_some()
    }

    /// It needs the agent's own rights.
    pub async fn prepare(&self, subscriber: &Session) -> Result<()> {
        for end in [&self.child, &self.parent] {
            let destination = Destination::find_to_query(subscriber, &end.table).await?;
            let facts = Facts::read(subscriber, [&destination.name].into_iter()).await?.pop().ok_or_else(altered)?;
            let properties = Properties::new(&destination, &Definition::default(), facts, false);
            end.prepared.get_or_init(|| Rc::new(Prepared::new(destination, properties, None, None)));
        }
        Ok(())
    }

    /// The table of this `role`, and the condition that it has a row with the values `n`, which the `source` table had.
    /// A parent that is found stays until our commit.
    pub fn has_row(&self, role: Role, source: Role) -> Result<(&Rc<Prepared>, String)> {
        let table = self.end(role).prepared()?;
        let (own, given, parent) = (self.end(role).columns()?, self.end(source).columns()?, self.parent.columns()?);
        let equal = |at: usize| {
            let (name, value) = (&own[at].name, format!("n.v{}", at + 1));
            // To name a lesser role's type could run that role's cast.
            if table.destination.owner.is_trusted && (own[at].has_untrusted_base || given[at].has_untrusted_base) {
                return format!("concat(t.{name}) = {value}");
            }
            let cast = |role| if role == Role::Child { self.casts[at].as_str() } else { "" };
            let schema = parent[at].equality.as_ref().map_or("pg_catalog", |schema| schema.as_str());
            let (left, right) = (own[at].cast(), given[at].input(&value));
            format!("t.{name}{left}{} OPERATOR({schema}.=) {right}{}", cast(role), cast(source))
        };
        let condition = (0..own.len()).map(equal).collect::<Vec<_>>().join(" AND ");
        let lock = if role == Role::Parent { " FOR KEY SHARE" } else { "" };
        Ok((table, format!("EXISTS (SELECT FROM {} t WHERE {condition}{lock})", table.destination.rows)))
    }
}

impl End {
    pub fn prepared(&self) -> Result<&Rc<Prepared>> {
        self.prepared.get().ok_or_else(altered)
    }

    fn places(&self, table: &Destination) -> Option<Vec<usize>> {
        let published = table.published_names();
        self.names.iter().map(|name| published.iter().position(|it| it == name)).collect()
    }

    fn columns(&self) -> Result<Vec<&Column>> {
        let table = &self.prepared()?.destination;
        Ok(self.places(table).ok_or_else(altered)?.into_iter().map(|place| &table.columns[place]).collect())
    }
}
