//! How many tables a batch has ingest lock.
//!
//! A distributor stores each batch of a remote log reader in one transaction, whose locks come out of a table that its
//! whole server shares. So that log reader ends a batch early if it names very many tables.

use std::collections::HashSet;

use crate::pgoutput::{Change, Message};
use crate::{RelationId, Value};

/// Each takes up to three locks, of about 7,800 that a server has by default.
const MOST_TABLES: usize = 1000;

/// About 50 tables' portraits. Following one takes a few dozen locks.
const MOST_REPORT_BYTES: usize = 50_000;

/// What the batch that is being filled has named so far.
#[derive(Default)]
pub struct Footprint {
    control: Option<RelationId>,
    tables: HashSet<RelationId>,
    report_bytes: usize,
}

impl Footprint {
    /// Takes note of a pgoutput message. One that is malformed is for ingest to report.
    pub fn add(&mut self, message: &[u8]) {
        match *message {
            [b'I' | b'U' | b'D', a, b, c, d, ..] => {
                let table = RelationId(u32::from_be_bytes([a, b, c, d]));
                self.tables.insert(table);
                if self.control == Some(table) && is_report(message) {
                    self.report_bytes += message.len();
                }
            }
            [b'R', ..] => match Message::parse(message) {
                Ok(Message::Relation(table)) if table.is("cdc_internal", "control") => self.control = Some(table.id),
                _ => {}
            },
            _ => {}
        }
    }

    /// Whether the batch should end here.
    pub fn is_full(&self) -> bool {
        self.tables.len() >= MOST_TABLES || self.report_bytes >= MOST_REPORT_BYTES
    }

    /// That of the next batch of the same stream.
    pub fn next(&self) -> Self {
        Self { control: self.control, ..Self::default() }
    }
}

fn is_report(control_row: &[u8]) -> bool {
    let Ok(Message::Change(_, Change::Insert(row))) = Message::parse(control_row) else { return false };
    row.values().nth(1) == Some(Value::Text(b"report"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert(table: u32, kind: &str, size: usize) -> Vec<u8> {
        let text = |text: &str| [b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat();
        [b"I", &table.to_be_bytes()[..], b"N\0\x03", &text("1"), &text(kind), &text(&"x".repeat(size))].concat()
    }

    #[test]
    fn it_fills_with_tables_and_not_with_rows() {
        let mut footprint = Footprint::default();
        (0..5000).for_each(|row| footprint.add(&insert(row % 999, "report", 100)));
        assert!(!footprint.is_full());
        footprint.add(&insert(999, "", 0));
        assert!(footprint.is_full() && !footprint.next().is_full());
    }

    #[test]
    fn it_fills_with_reports_and_not_with_contexts() {
        let mut footprint = Footprint::default();
        footprint.add(b"R\0\0\0\x07cdc_internal\0control\0d\0\0");
        let mut footprint = footprint.next();
        footprint.add(&insert(7, "context", MOST_REPORT_BYTES));
        assert!(!footprint.is_full());
        footprint.add(&insert(7, "report", MOST_REPORT_BYTES));
        assert!(footprint.is_full());
    }
}
