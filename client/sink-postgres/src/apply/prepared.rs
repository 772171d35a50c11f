//! A table that is ready to take changes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use pg_cdc_protocol::documents::Clock;
use tokio_postgres::Statement;

use super::adapter::Adapter;
use super::foreign_key::Reference;
use super::properties::Properties;
use super::statements::Shape;
use crate::destination::Destination;

/// A destination, and the statements that the subscriber has prepared for it.
pub struct Prepared {
    pub destination: Destination,
    pub properties: Properties,
    pub adapter: Option<Adapter>,
    /// What a copy has given a node's table of the publisher's changes.
    pub copied: Option<Clock>,
    /// For a two-way subscription, the foreign keys from and to it.
    pub references: Vec<Rc<Reference>>,
    /// Whether most of its last updates and deletes found no set.
    pub goes_singly: Cell<bool>,
    /// `None` for one that is being prepared.
    pub statements: RefCell<HashMap<Sql, Option<Statement>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Sql {
    /// Its text is made only when it is needed.
    Row(Shape),
    Set(String),
}

impl Sql {
    pub fn text(&self, destination: &Destination) -> String {
        match self {
            Self::Row(shape) => shape.sql(destination, &|number| format!("${number}")),
            Self::Set(text) => text.clone(),
        }
    }
}

impl Prepared {
    pub fn new(
        destination: Destination,
        properties: Properties,
        adapter: Option<Adapter>,
        copied: Option<Clock>,
    ) -> Self {
        let (references, statements) = Default::default();
        Self { destination, properties, adapter, copied, references, goes_singly: Cell::new(true), statements }
    }
}
