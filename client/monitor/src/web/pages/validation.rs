//! A subscription's last validation.

use maud::{Markup, html};
use pgcdc_delivery::validation::Report;

use super::details::Event;
use crate::web::failure;
use crate::web::parts::{PAGE_SIZE, duration};
use crate::web::table::Column::{Prose, Word};
use crate::web::table::{cell, table};
use crate::web::validations::Validation;

/// `recorded` is anyone's, and `ours` was started from a page. Only that one knows which rows differ.
pub fn render(recorded: Option<&Event>, ours: Option<&Validation>) -> Markup {
    let ago = ours.map(|ours| duration(ours.started.elapsed().as_secs_f64())).unwrap_or_default();
    html! {
        @match recorded {
            Some(event) => p { (event.message) " " span.quiet { (event.happened_at) } },
            None => p.quiet { "None yet. A validation compares every row with the publisher's, while writes go on." },
        }
        @match ours.map(|ours| ours.outcome.get()) {
            Some(None) => { progress aria-label="Validating" {} p.quiet { "One has been running for " (ago) "." } },
            Some(Some(Err(error))) => { p.quiet { "The one that was started " (ago) " ago has failed." } (failure::as_html(error)) },
            Some(Some(Ok(report))) if recorded.is_some_and(|event| event.message == report.summary()) => (differences(report)),
            _ => {},
        }
    }
}

fn differences(report: &Report) -> Markup {
    let rows = report.tables.iter().flat_map(|table| table.differing_rows.iter().map(move |row| (&table.table, row)));
    let rows = rows.take(PAGE_SIZE).map(|(table, row)| [cell(table), cell(&row.key), cell(row.kind)]);
    let columns = [Word("Table"), Prose("Row"), Word("On the subscriber")];
    html! { @if !report.is_equal { (table("The first rows that differ", columns, rows)) } }
}
