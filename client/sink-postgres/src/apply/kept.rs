//! The changes of an article that carries only some operations.
//!
//! An archive keeps rows that the publisher has removed, so a key can come back while its former row is still there.
//! That row then gives way, and is kept in `pgcdc.conflicts`. And where inserts or updates are not carried, a change
//! may be to a row that the subscriber never got. It is passed over.

use std::rc::Rc;

use foldhash::HashMap;
use pg_cdc_protocol::Row;
use pg_cdc_protocol::segment::Command;
use pgcdc_error::Result;

use super::applier::Held;
use super::lookup::{Present, Probe, key_of, look_up};
use super::net::Merged;
use super::ordered::Pipeline;
use super::prepared::Prepared;
use super::statements::identifying_row;
use crate::conflicts::{Conflict, Kind, Side};

/// Puts right the `changes` of a table that has a key, and returns the rows that give way.
pub async fn settle<'a>(
    pipeline: &mut Pipeline<'a>,
    table: &Rc<Prepared>,
    changes: &mut [&mut Held<'a>],
    merged: &'a Merged,
) -> Result<Vec<Conflict>> {
    let destination = &table.destination;
    let with = |new: Row<'a>, old: Row<'a>| {
        Row::encode(new.values().zip(old.values()).map(|(new, old)| new.or(old)), merged.alloc(Vec::new()))
    };
    let (mut places, mut probes) = (HashMap::default(), Vec::new());
    for Held { command, may_miss_row, .. } in changes.iter().map(|change| &**change) {
        let rows = match *command {
            Command::Update(Some(old), new) => [Some(old), Some(with(new, old))],
            Command::Insert(new) => [Some(new), None],
            command => [may_miss_row.then(|| identifying_row(command)), None],
        };
        for row in rows.into_iter().flatten() {
            places.entry(key_of(table, row)).or_insert_with(|| {
                probes.push(Probe { row, is_there: false });
                probes.len() - 1
            });
        }
    }
    let mut present = look_up(pipeline, table, &probes, merged).await?;
    let place_of = |row| places.get(&key_of(table, row)).copied();

    let mut conflicts = Vec::new();
    for change in changes {
        let Some(place) = place_of(identifying_row(change.command)) else { continue };
        let arriving = match (change.command, present[place].take()) {
            (Command::Insert(new), was) => {
                present[place] = was;
                Present::from(new)
            }
            (Command::Update(_, new), Some(was)) => Present { row: with(new, was.row), extras: was.extras },
            (Command::Delete(_), Some(_)) => continue,
            (_, None) => {
                change.is_left_out = change.may_miss_row;
                continue;
            }
        };
        let place = match change.command {
            Command::Update(Some(old), new) => place_of(with(new, old)).unwrap_or(place),
            _ => place,
        };
        // A key that is spelt otherwise now has found its own row.
        let is_moved_here = |kept: &Present| matches!(change.command, Command::Update(Some(old), _) if key_of(table, old) == key_of(table, kept.row));
        if let Some(kept) = present[place].replace(arriving.clone()).filter(|kept| !is_moved_here(kept)) {
            change.before = Some(Command::Delete(kept.row));
            if kept.row == arriving.row && kept.extras.is_empty() {
                continue;
            }
            conflicts.push(Conflict {
                table_name: destination.shown(),
                key: Some(kept.key(destination)),
                conflict: Kind::InsertExists,
                lsn: Some(change.stamp.transaction.lsn),
                winner: Side::Publisher,
                losing_row: Some(kept.values(destination)),
                winning_row: Some(Present::from(arriving.row).values(destination)),
            });
        }
    }
    Ok(conflicts)
}
