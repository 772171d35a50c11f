//! A foreign key on the subscriber, and the SQL that looks for one of its values in either table.
//!
//! As in the server's own check, each table is read as its owner, and so no statement names both.

use std::cell::OnceCell;
use std::rc::Rc;

use pg_cdc_protocol::Table;
use pg_cdc_protocol::documents::Definition;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde::Deserialize;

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
}

#[derive(Deserialize)]
pub struct End {
    /// With the foreign key's columns alone.
    pub table: Table,
    /// Of those columns, in the key's order.
    pub names: Vec<String>,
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
        let keys = ForeignKey::all_of(subscriber, table.oid).await?.into_iter().map(Rc::new);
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

    pub fn is_prepared(&self) -> bool {
        self.parent.prepared.get().is_some()
    }

    /// It needs the agent's own rights.
    pub async fn prepare(&self, subscriber: &Session) -> Result<()> {
        for end in [&self.child, &self.parent] {
            let destination = Destination::find_as(subscriber, &end.table, None).await?;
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
        let columns = self.end(role).columns()?.zip(self.end(source).columns()?).zip(self.parent.columns()?);
        let equal = |(((own, given), parent), number): (((&Column, &Column), &Column), usize)| {
            if own.is_nameless || given.is_nameless {
                return format!("concat(t.{}) = n.v{number}", own.name);
            }
            let schema = parent.equality.as_ref().map_or("pg_catalog", |schema| schema.as_str());
            format!("t.{}{} OPERATOR({schema}.=) {}", own.name, own.cast(), given.input(&format!("n.v{number}")))
        };
        let condition = columns.zip(1..).map(equal).collect::<Vec<_>>().join(" AND ");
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

    fn columns(&self) -> Result<impl Iterator<Item = &Column>> {
        let table = &self.prepared()?.destination;
        Ok(self.places(table).ok_or_else(altered)?.into_iter().map(|place| &table.columns[place]))
    }
}
