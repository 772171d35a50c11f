//! Looking at the subscriber's rows before they are changed, and locking them.
//!
//! Mostly they are as expected, which two counts show. Only otherwise are they read.

use std::rc::Rc;

use pg_cdc_protocol::name::list;
use pg_cdc_protocol::{Row, Value};
use pgcdc_error::Result;
use serde_json::json;

use super::net::Merged;
use super::ordered::Pipeline;
use super::prepared::Prepared;
use super::set_statements;
use super::values::Array;
use crate::conflicts::Values;
use crate::destination::{Destination, printed};

/// A sandbox gives nothing back but a count, so the rows go through this.
const FOUND: &str = "pg_temp.pgcdc_found";

/// What we expect of one key.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    /// Any row that has the key.
    pub row: Row<'a>,
    /// The subscriber should have this very row. Otherwise it should have none.
    pub is_there: bool,
}

/// The subscriber's row, as the changes so far have left it.
#[derive(Clone)]
pub struct Present<'a> {
    pub row: Row<'a>,
    /// The values of the columns that only the subscriber has, if they were read.
    pub extras: Rc<[Option<String>]>,
}

impl<'a> From<Row<'a>> for Present<'a> {
    fn from(row: Row<'a>) -> Self {
        Self { row, extras: Rc::default() }
    }
}

impl Present<'_> {
    pub fn values(&self, table: &Destination) -> Values {
        let texts = self.row.values().map(|value| json!(value.text().as_deref().map(String::from_utf8_lossy)));
        let names = table.published_names().into_iter().chain(table.extra_names.iter().map(String::as_str));
        names.map(String::from).zip(texts.chain(self.extras.iter().map(|text| json!(text)))).collect()
    }

    pub fn key(&self, table: &Destination) -> Values {
        let (mut values, names) = (self.values(table), table.published_names().into_iter().zip(&table.columns));
        names.filter(|(_, column)| column.identifies).filter_map(|(name, _)| values.remove_entry(name)).collect()
    }
}

/// The encoded values that identify a row of a table with a key.
pub fn key_of(table: &Prepared, row: Row) -> Vec<u8> {
    let mut key = Vec::new();
    Row::encode(table.properties.identity.pick(row.values()), &mut key);
    key
}

/// For each probe, the row that the subscriber has. One that is as expected is the probe's own.
pub async fn look_up<'a>(
    pipeline: &mut Pipeline<'a>,
    table: &Rc<Prepared>,
    probes: &[Probe<'a>],
    merged: &'a Merged,
) -> Result<Vec<Option<Present<'a>>>> {
    let destination @ Destination { rows, columns, extra_columns, owner, .. } = &table.destination;
    let (there, absent): (Vec<&Probe>, Vec<_>) = probes.iter().partition(|probe| probe.is_there);
    let (key, same) = (set_statements::same_key(destination), set_statements::same_values(destination));
    let sent = set_statements::sent(destination, columns.len() + 1);
    let arrays = |probes: &[&Probe], is_whole: bool| {
        let mut arrays = Array::columns(probes.iter().map(|probe| {
            let wanted = probe.row.values().zip(columns);
            wanted
                .map(|(value, it)| if it.identifies || is_whole && probe.is_there { value } else { Value::Null })
                .collect()
        }));
        let mut numbers = Array::default();
        (0..probes.len()).for_each(|number| numbers.push(Value::Text(number.to_string().as_bytes())));
        arrays.push(numbers);
        arrays
    };

    let mut is_as_expected = true;
    for (probes, condition, expected) in [(&there, same.as_str(), there.len()), (&absent, "true", 0)] {
        if is_as_expected && !probes.is_empty() {
            let sql = format!("SELECT FROM {rows} t, ({sent}) n WHERE {key} AND {condition} FOR NO KEY UPDATE OF t");
            is_as_expected = pipeline.count_set(table, sql, arrays(probes, expected > 0)).await? == expected as u64;
        }
    }
    if is_as_expected {
        return Ok(probes.iter().map(|probe| probe.is_there.then(|| probe.row.into())).collect());
    }

    let creation = format!(
        "CREATE TABLE {FOUND} (place integer, texts text[], is_same boolean); GRANT INSERT ON {FOUND} TO {}",
        owner.name()
    );
    pipeline.as_agent().await?.run(&creation).await?;
    let texts = list(columns.iter().map(|it| &it.name).chain(extra_columns).map(|name| printed(format!("t.{name}"))));
    let sql = format!(
        "INSERT INTO {FOUND} SELECT n.v{}::integer, ARRAY[{texts}], {same} FROM {rows} t, ({sent}) n WHERE {key} FOR NO KEY UPDATE OF t",
        columns.len() + 1
    );
    pipeline.count_set(table, sql, arrays(&Vec::from_iter(probes), true)).await?;
    let subscriber = pipeline.as_agent().await?;
    let found = subscriber.query_typed(&format!("SELECT place, texts, is_same FROM {FOUND}"), &[]).await?;
    subscriber.run(&format!("DROP TABLE {FOUND}")).await?;

    let mut present = vec![None; probes.len()];
    for found in found {
        let (place, mut texts): (i32, Vec<Option<String>>) = (found.try_get(0)?, found.try_get(1)?);
        let extras = texts.split_off(columns.len()).into();
        let values = texts.iter().map(|text| text.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes())));
        if let Some((slot, probe)) = present.iter_mut().zip(probes).nth(place.unsigned_abs() as usize) {
            let is_as_expected = probe.is_there && found.try_get(2)?;
            let row = if is_as_expected { probe.row } else { Row::encode(values, merged.alloc(Vec::new())) };
            *slot = Some(Present { row, extras });
        }
    }
    Ok(present)
}
