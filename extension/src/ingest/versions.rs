//! When this node has last changed each table that other nodes write too, and each of its rows.
//! `sql/4-replication/two_way/versions.sql` says what that is for.

use std::collections::HashMap;

use pg_cdc_protocol::documents::{KeyDigest, News};
use pg_cdc_protocol::pgoutput::Change;
use pg_cdc_protocol::{Lsn, RelationId, Row, Transaction, Value};
use serde_json::json;

use super::current::Current;
use super::route::Route;
use super::store;
use crate::postgres::append::append;
use crate::postgres::field::Field;

/// What stands for this node in the tables.
const HERE: &[u8] = b"00000000-0000-0000-0000-000000000000";

/// What is waiting to be written.
#[derive(Default)]
pub struct Versions {
    tables: HashMap<RelationId, TableVersion>,
    /// For each transaction, since a person may decide on any of them.
    rows: HashMap<(RelationId, KeyDigest, Lsn), Transaction>,
}

/// As in `cdc_internal.table_versions`.
#[derive(Default)]
struct TableVersion {
    lsn: Lsn,
    wholesale_lsn: Option<Lsn>,
    converted_lsn: Option<Lsn>,
}

impl Versions {
    pub fn add<'a>(&mut self, route: &Route, current: &Current, layout: &[usize], change: Change<'a>) {
        if self.add_table(route, current).is_none() {
            return;
        }
        let (old, new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update(old, new) => (old.map(|old| old.row), Some(new)),
            Change::Delete(old) => (Some(old.row), None),
        };
        let value = |row: Option<Row<'a>>, place: usize| row.and_then(|row| row.values().nth(layout[place]));
        for row in [old, new].into_iter().filter(Option::is_some) {
            let sent = |place| value(row, place).unwrap_or(Value::Null).or(value(old, place).unwrap_or(Value::Null));
            if let Some(key) = route.digester.digest(sent) {
                self.rows.insert((route.table.relation, key, current.transaction.lsn), current.dated());
            }
        }
    }

    pub fn add_wholesale(&mut self, route: &Route, current: &Current) {
        if let Some(version) = self.add_table(route, current) {
            version.wholesale_lsn = Some(version.lsn);
        }
    }

    pub fn add_news(&mut self, route: &Route, current: &Current, news: &News) {
        if let Some(TableVersion { lsn, wholesale_lsn, converted_lsn }) = self.add_table(route, current) {
            *wholesale_lsn = news.is_wholesale().then_some(*lsn).or(*wholesale_lsn);
            *converted_lsn = news.is_conversion().then_some(*lsn).or(*converted_lsn);
        }
    }

    /// `None` unless this is a change of this node's to a two-way table.
    fn add_table(&mut self, route: &Route, current: &Current) -> Option<&mut TableVersion> {
        route.conflicts.filter(|_| !current.relay.is_some_and(|relay| relay.is_echo))?;
        let version = self.tables.entry(route.table.relation).or_default();
        version.lsn = current.transaction.lsn;
        Some(version)
    }

    pub fn flush(&mut self, row_versions: RelationId) {
        if !self.tables.is_empty() {
            let row = |(relation, TableVersion { lsn, wholesale_lsn, converted_lsn })| json!({ "relation": relation, "lsn": lsn, "wholesale_lsn": wholesale_lsn, "converted_lsn": converted_lsn });
            store::note_changes(&self.tables.drain().map(row).collect());
        }
        append(row_versions, self.rows.drain(), |table, ((relation, key, _), transaction)| {
            table.push([
                Field::Bigint(relation.0.into()),
                Field::Bytes(&key),
                Field::Text(HERE),
                Field::Lsn(transaction.lsn),
                Field::Xid(transaction.xid),
                Field::Bigint(transaction.commit_time),
            ]);
        });
    }
}
