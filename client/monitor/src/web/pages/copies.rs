//! Snapshots and bulk copies, each with its engine.

use maud::{Markup, html};
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};

use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{PAGE_SIZE, Time, address, badge, count, counted, duration, next_steps, pager, size};
use crate::web::table::Column::{Number, Prose, Word};
use crate::web::table::{cell, table};

const COPIES: &str = "
    SELECT json_build_object('copies', ARRAY(
        SELECT to_jsonb(c) || jsonb_build_object('seconds', extract(epoch FROM duration))
        FROM (SELECT * FROM cdc.copy_history ORDER BY finished_at DESC
              OFFSET ($1::json->>0)::bigint LIMIT ($1::json->>1)::bigint) c))";

#[derive(Clone, Deserialize)]
pub struct Query {
    #[serde(default)]
    page: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Copies {
    /// One more than a page, where there are more.
    copies: Vec<Copy>,
}

/// A row of `cdc.copy_history`.
#[derive(Serialize, Deserialize)]
struct Copy {
    finished_at: Time,
    seconds: f64,
    subscription: Option<String>,
    source: String,
    destination: String,
    mode: String,
    engine: String,
    reason: String,
    parts: u64,
    rows: u64,
    rejected: u64,
    bytes: u64,
    error_sqlstate: Option<String>,
}

impl Page for Copies {
    type Query = Query;
    const SECTION: Section = Section::Copies;

    fn title(_: &Query) -> String {
        "Copies".into()
    }

    async fn read(distributor: &Distributor, _: &Context, query: &Query) -> Result<Self> {
        distributor.look(COPIES, (query.page as usize * PAGE_SIZE, PAGE_SIZE + 1)).await
    }

    fn render(&self, _: &Context, &Query { page }: &Query) -> Markup {
        if self.copies.is_empty() {
            let words =
                "Subscriptions' snapshots are listed here, and each bulk copy that is given this database with -d:";
            return next_steps(
                "No copy is on record",
                words,
                "pgcdc copy -d shop --from dbname=shop --table orders --to orders.parquet",
            );
        }
        let rows = self.copies.iter().take(PAGE_SIZE).map(|copy| {
            [
                cell(&copy.finished_at),
                html! {
                    (copy.source) " → " (copy.destination)
                    p.quiet { (copy.mode) @if let Some(name) = &copy.subscription { ", for subscription " (name) } }
                },
                html! { b { (copy.engine) } ", in " (counted(copy.parts, "part")) p.quiet { (copy.reason) } },
                html! { (count(copy.rows)) @if copy.rejected > 0 { p.quiet { (count(copy.rejected)) " rejected" } } },
                cell(size(copy.bytes)),
                cell(duration(copy.seconds)),
                copy.error_sqlstate
                    .as_ref()
                    .map_or_else(|| badge("done"), |code| html! { (badge("failed")) " " (code) }),
            ]
        });
        let columns = [
            Word("Finished"),
            Prose("Copy"),
            Prose("Engine"),
            Number("Rows"),
            Number("Size"),
            Number("Time"),
            Word("Outcome"),
        ];
        html! {
            (table("Copies", columns, rows))
            (pager(page, self.copies.len() > PAGE_SIZE, |page| address("/copies", &[("page", page)])))
        }
    }
}
