//! What decides whether a subscriber's table can take sets.
//!
//! Every run that relies on it reads it again, with the table locked, and fails if it has changed.

use std::rc::Rc;

use pg_cdc_protocol::documents::Definition;
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde::Deserialize;
use serde_json::json;

use super::net::Identity;
use super::prepared::Prepared;
use crate::destination::{Destination, altered};

/// A statement for a table without a key selects every column twice, and PostgreSQL allows 1,664.
const KEYLESS_COLUMNS: usize = 800;

pub struct Properties {
    /// Something on the subscriber runs for each row, or records it, and may look at other tables.
    pub is_observed: bool,
    /// Whether one statement can find many rows, and its count proves that it found each once.
    pub takes_sets: bool,
    pub identity: Identity,
    /// The place of a column that an index starts with.
    pub indexed: Option<usize>,
    facts: Facts,
}

/// What the subscriber's catalog says.
#[derive(PartialEq, Deserialize)]
pub struct Facts {
    is_observed: bool,
    /// It is in some publication, if only pg_cdc's own.
    is_decoded: bool,
    restless: Vec<Option<String>>,
    checks: Vec<String>,
    not_null: Vec<String>,
    indexes: Vec<Index>,
}

#[derive(PartialEq, Deserialize)]
struct Index {
    is_enforced: bool,
    /// It has every row of the table.
    is_whole: bool,
    /// `None` unless it is a B-tree that compares plain columns as `=` does.
    columns: Option<Vec<String>>,
}

impl Facts {
    pub async fn read(subscriber: &Session, tables: impl Iterator<Item = &Quoted>) -> Result<Vec<Self>> {
        let names = json!(tables.map(Quoted::as_str).collect::<Vec<_>>()).to_string();
        subscriber.read_often(include_str!("properties.sql"), &[&names]).await
    }
}

impl Properties {
    /// Fails unless these tables are as they were when they were prepared.
    pub async fn confirm(subscriber: &Session, tables: &[Rc<Prepared>]) -> Result<()> {
        let now = Facts::read(subscriber, tables.iter().map(|table| &table.destination.name)).await?;
        if now.iter().eq(tables.iter().map(|table| &table.properties.facts)) { Ok(()) } else { Err(altered()) }
    }

    /// Where the subscriber's pg_cdc `reads_only_echoes`, nobody sees how we have made a change.
    pub fn new(table: &Destination, published: &Definition, facts: Facts, reads_only_echoes: bool) -> Self {
        let Destination { columns, has_key, .. } = table;
        let place = |name: &String| {
            let name = Quoted::new(name);
            columns.iter().position(|column| column.name == name)
        };
        let (mut has_unique_key, mut is_constrained) = (false, vec![false; columns.len()]);
        for index in facts.indexes.iter().filter(|index| index.is_enforced) {
            match index.columns.as_ref().and_then(|names| names.iter().map(place).collect::<Option<Vec<_>>>()) {
                Some(places) if *has_key && places.iter().all(|&at| columns[at].identifies) => {
                    has_unique_key |= index.is_whole
                }
                Some(places) => places.iter().for_each(|&at| is_constrained[at] = true),
                None => is_constrained.fill(true),
            }
        }
        // The publisher has held every version of a row to its own.
        let checks = published.checks();
        let is_required = |name: &String| published.columns.iter().any(|it| it.name == *name && it.is_not_null);
        let has_own_check = facts.checks.iter().any(|check| !checks.contains(check))
            || facts.not_null.iter().any(|name| !is_required(name) && !table.has_extra(name));
        let first_column = |index: &Index| place(index.columns.as_ref()?.first()?);
        Self {
            is_observed: facts.is_observed
                || facts.is_decoded && !reads_only_echoes
                || facts.restless.iter().any(|column| column.as_ref().is_none_or(|name| table.has_extra(name))),
            takes_sets: !columns.iter().any(|column| column.is_nameless)
                && if *has_key { has_unique_key } else { (1..=KEYLESS_COLUMNS).contains(&columns.len()) },
            identity: Identity {
                has_key: *has_key,
                identifies: columns.iter().map(|column| column.identifies).collect(),
                is_constrained,
                keeps_versions: has_own_check,
            },
            indexed: facts.indexes.iter().filter(|index| index.is_whole).find_map(first_column),
            facts,
        }
    }
}
