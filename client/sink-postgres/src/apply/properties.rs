//! What decides whether a subscriber's table can take sets.
//!
//! It is read again for every run, with the table locked, so a trigger counts from the moment that it is enabled.

use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_error::Result;
use serde::Deserialize;

use super::net::Identity;
use super::ordered::Pipeline;
use super::prepared::Prepared;
use crate::destination::Destination;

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
}

#[derive(Deserialize)]
struct Found {
    is_observed: bool,
    restless: Vec<Option<String>>,
    checks: Vec<String>,
    not_null: Vec<String>,
    indexes: Vec<Index>,
}

#[derive(Deserialize)]
struct Index {
    is_enforced: bool,
    /// It has every row of the table.
    is_whole: bool,
    /// `None` unless it is a B-tree that compares plain columns as `=` does.
    columns: Option<Vec<String>>,
}

impl Properties {
    pub async fn read(pipeline: &mut Pipeline<'_>, tables: &[&Prepared]) -> Result<Vec<Self>> {
        let oids = format!("{{{}}}", list(tables.iter().map(|table| table.destination.oid)));
        let found: Vec<Found> = pipeline.ask(include_str!("properties.sql"), &oids).await?;
        Ok(tables.iter().zip(found).map(|(table, found)| Self::new(table, &found)).collect())
    }

    fn new(Prepared { destination: table, published, .. }: &Prepared, found: &Found) -> Self {
        let Destination { columns, has_key, .. } = table;
        let place = |name: &String| {
            let name = Quoted::new(name);
            columns.iter().position(|column| column.name == name)
        };
        let (mut has_unique_key, mut is_constrained) = (false, vec![false; columns.len()]);
        for index in found.indexes.iter().filter(|index| index.is_enforced) {
            match index.columns.as_ref().and_then(|names| names.iter().map(place).collect::<Option<Vec<_>>>()) {
                Some(places) if *has_key && places.iter().all(|&at| columns[at].identifies) => {
                    has_unique_key |= index.is_whole
                }
                Some(places) => places.iter().for_each(|&at| is_constrained[at] = true),
                None => is_constrained.fill(true),
            }
        }
        let has_own_check = found.checks.iter().any(|check| !published.checks.contains(check))
            || found.not_null.iter().any(|name| !published.not_null.contains(name) && !table.has_extra(name));
        let first_column = |index: &Index| place(index.columns.as_ref()?.first()?);
        Self {
            is_observed: found.is_observed
                || found.restless.iter().any(|column| column.as_ref().is_none_or(|name| table.has_extra(name))),
            takes_sets: !columns.iter().any(|column| column.is_nameless)
                && if *has_key { has_unique_key } else { (1..=KEYLESS_COLUMNS).contains(&columns.len()) },
            identity: Identity {
                has_key: *has_key,
                identifies: columns.iter().map(|column| column.identifies).collect(),
                is_constrained,
                keeps_versions: has_own_check,
            },
            indexed: found.indexes.iter().filter(|index| index.is_whole).find_map(first_column),
        }
    }
}
