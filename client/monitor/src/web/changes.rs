//! Changes from history, with their old and new values side by side.

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::parts::address;

/// A row's change, or a marker, which has no columns.
#[derive(Serialize, Deserialize)]
pub struct Change {
    pub lsn: Lsn,
    table: String,
    operation: String,
    /// As JSON.
    key: Option<String>,
    key_words: Option<String>,
    columns: Vec<Column>,
}

#[derive(Serialize, Deserialize)]
struct Column {
    name: String,
    old: Option<String>,
    new: Option<String>,
    /// One of those is only the start of its value.
    is_cut: bool,
    is_changed: bool,
}

/// A query that reads `changes`, in which `events` picks the rows of `audit`. See `changes.sql`.
pub fn query(events: &str, select: &str) -> String {
    include_str!("changes.sql").replace("{events}", events) + select
}

impl Change {
    /// The first changes between two LSNs, after some that are skipped.
    pub async fn read(
        distributor: &Distributor,
        instances: &[&String],
        (from_lsn, to_lsn): (Lsn, Lsn),
        (skipped, at_most): (usize, usize),
    ) -> Result<Vec<Self>> {
        let sql = query(
            "SELECT *, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS n FROM audit WHERE operation NOT IN ('gap', 'erase')
             OFFSET (SELECT skipped FROM asked) LIMIT (SELECT at_most FROM asked)",
            "SELECT to_json(ARRAY(SELECT change FROM changes ORDER BY n))",
        );
        let asked = json!({"instances": instances, "from_lsn": from_lsn, "to_lsn": to_lsn, "skipped": skipped, "at_most": at_most});
        distributor.look(&sql, asked).await
    }

    /// What an undo would do in its place.
    pub fn reverse(&mut self) {
        match self.operation.as_str() {
            "insert" => self.operation = "delete".into(),
            "delete" => self.operation = "insert".into(),
            _ => {}
        }
        self.columns.iter_mut().for_each(|column| std::mem::swap(&mut column.old, &mut column.new));
    }

    pub fn is_marker(&self) -> bool {
        !["insert", "update", "delete"].contains(&self.operation.as_str())
    }

    /// `headings` stand above the old and the new values.
    pub fn render(&self, headings: [&str; 2]) -> Markup {
        let (changed, unchanged): (Vec<_>, Vec<_>) = self.columns.iter().partition(|column| column.is_changed);
        html! {
            li.change {
                p.what {
                    span.operation.(self.operation) { (self.operation) }
                    a href=(address("/history", &[("table", &self.table)])) { (self.table) }
                    @if let Some((key, words)) = self.key.as_ref().zip(self.key_words.as_ref()) {
                        a.key href=(address("/history", &[("table", &self.table), ("key", key)])) title="This row's story" { (words) }
                    }
                }
                @match self.operation.as_str() {
                    "insert" => (row(self.columns.iter().map(|column| (column, &column.new)))),
                    "delete" => (row(self.columns.iter().map(|column| (column, &column.old)))),
                    "update" => div {
                        table.diff {
                            thead { tr { th scope="col" { "Column" } @for heading in headings { th scope="col" { (heading) } } } }
                            @for column in changed {
                                tr {
                                    th scope="row" { (column.name) }
                                    td { del { (column.value(&column.old)) } }
                                    td { ins { (column.value(&column.new)) } }
                                }
                            }
                        }
                        @if !unchanged.is_empty() {
                            details {
                                summary { (unchanged.len()) " unchanged" }
                                (row(unchanged.into_iter().map(|column| (column, &column.new))))
                            }
                        }
                    },
                    "truncate" => p.quiet { "All rows were removed." },
                    "drop" => p.quiet { "The table was dropped." },
                    _ => p.quiet { "Rows changed in a way that history has no single changes for." },
                }
            }
        }
    }
}

impl Column {
    fn value(&self, text: &Option<String>) -> Markup {
        html! {
            @match text.as_deref() {
                None => i { "NULL" },
                Some("") => i { "empty" },
                Some(text) => { bdi { (text) } @if self.is_cut { " " i { "(the start only)" } } },
            }
        }
    }
}

fn row<'a>(values: impl Iterator<Item = (&'a Column, &'a Option<String>)>) -> Markup {
    html! { dl.row { @for (column, text) in values { div { dt { (column.name) } dd { (column.value(text)) } } } } }
}
