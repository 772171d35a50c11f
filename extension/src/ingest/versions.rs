//! When this node has last changed each table that other nodes write too, and each of its rows.
//! `sql/4-replication/two_way/versions.sql` says what that is for.

use std::collections::HashMap;

use pg_cdc_protocol::documents::{Conflicts, KeyDigest};
use pg_cdc_protocol::pgoutput::Change;
use pg_cdc_protocol::{Lsn, RelationId, Row, Transaction, Value};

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
    /// The last transaction that has changed each table, and the last that has done more than change single rows.
    tables: HashMap<RelationId, (Lsn, Option<Lsn>)>,
    rows: HashMap<(RelationId, KeyDigest), Transaction>,
}

impl Versions {
    pub fn add<'a>(&mut self, route: &Route, current: &Current, layout: &[usize], change: Change<'a>) {
        if self.add_table(route, current, false).is_none_or(|rule| rule == Conflicts::Error) {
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
            self.rows.extend(route.digester.digest(sent).map(|key| ((route.table.relation, key), current.dated())));
        }
    }

    /// It returns the table's rule for conflicts, unless this is no change of this node's to a two-way table.
    pub fn add_table(&mut self, route: &Route, current: &Current, is_wholesale: bool) -> Option<Conflicts> {
        let rule = route.conflicts.filter(|_| !current.relay.is_some_and(|relay| relay.is_echo))?;
        let (lsn, (last, wholesale)) = (current.transaction.lsn, self.tables.entry(route.table.relation).or_default());
        (*last, *wholesale) = (lsn, is_wholesale.then_some(lsn).or(*wholesale));
        Some(rule)
    }

    pub fn flush(&mut self, row_versions: RelationId) {
        if !self.tables.is_empty() {
            store::note_changes(self.tables.drain().map(|(relation, (lsn, wholesale))| (relation, lsn, wholesale)));
        }
        append(row_versions, self.rows.drain(), |table, ((relation, key), transaction)| {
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
