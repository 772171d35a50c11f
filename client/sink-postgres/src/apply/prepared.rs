//! A table that is ready to take changes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use pg_cdc_protocol::documents::Definition;
use tokio_postgres::Statement;

use super::statements::Shape;
use crate::destination::Destination;

/// A destination, and the statements that the subscriber has prepared for it.
pub struct Prepared {
    pub destination: Destination,
    pub published: Published,
    /// Whether most of its last updates and deletes found no set.
    pub goes_singly: Cell<bool>,
    pub statements: RefCell<HashMap<Sql, Statement>>,
}

/// What the publisher has held every version of a row to.
pub struct Published {
    pub checks: Vec<String>,
    pub not_null: Vec<String>,
}

impl Published {
    pub fn new(definition: &Definition) -> Self {
        let not_null = definition.columns.iter().filter(|column| column.is_not_null).map(|column| column.name.clone());
        Self { checks: definition.checks(), not_null: not_null.collect() }
    }
}

#[derive(PartialEq, Eq, Hash)]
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
    pub fn new(destination: Destination, definition: &Definition) -> Self {
        Self {
            destination,
            published: Published::new(definition),
            goes_singly: Cell::new(true),
            statements: RefCell::default(),
        }
    }
}
