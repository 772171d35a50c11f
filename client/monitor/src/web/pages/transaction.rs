//! One transaction of history, or what undoing it would do.

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::{Error, Result, changes_missing};
use serde::{Deserialize, Serialize};

use super::entries::{self, Entry, Filter};
use crate::web::actions::form;
use crate::web::changes::Change;
use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{PAGE_SIZE, address, pager};

const IS_REMOTE: &str =
    "SELECT to_json(publisher IS NOT NULL OR log_reader_last_seen IS NOT NULL) FROM cdc.capture_status";

#[derive(Clone, Deserialize)]
pub struct Query {
    lsn: Lsn,
    #[serde(default)]
    page: u32,
    #[serde(default)]
    undo: bool,
}

#[derive(Serialize)]
pub struct Transaction {
    transaction: Entry,
    changes: Vec<Change>,
    has_more: bool,
    /// A remote publisher's cannot be undone.
    is_remote: bool,
}

impl Page for Transaction {
    type Query = Query;
    const SECTION: Section = Section::History;

    fn title(Query { lsn, undo, .. }: &Query) -> String {
        if *undo { format!("Undo transaction {lsn}?") } else { format!("Transaction {lsn}") }
    }

    async fn read(distributor: &Distributor, _: &Context, &Query { lsn, page, undo }: &Query) -> Result<Self> {
        let filter = Filter { to_lsn: Some(lsn), at_most: 1, ..Filter::default() };
        let mut found = entries::latest(distributor, &filter).await?;
        found.retain(|entry| entry.lsn == lsn && entry.kind == "transaction");
        entries::add_schema_changes(distributor, &mut found, &filter, Some(lsn)).await?;
        let transaction = found.pop().ok_or_else(|| {
            Error::new(&changes_missing(), format!("history has no transaction at {lsn} that you may read"))
                .hint("It may have expired since.")
        })?;
        let instances: Vec<_> = transaction.instances.iter().collect();
        let mut changes =
            Change::read(distributor, &instances, (lsn, lsn), (page as usize * PAGE_SIZE, PAGE_SIZE + 1)).await?;
        let has_more = changes.len() > PAGE_SIZE;
        changes.truncate(PAGE_SIZE);
        if undo {
            changes.iter_mut().for_each(Change::reverse);
        }
        Ok(Self { transaction, changes, has_more, is_remote: distributor.look(IS_REMOTE, ()).await? })
    }

    fn heading(query: &Query) -> Markup {
        html! { p.crumbs { a href="/history" { "History" } } h1 { (Self::title(query)) } }
    }

    fn render(&self, context: &Context, &Query { lsn, page, undo }: &Query) -> Markup {
        let lsn = lsn.to_string();
        let at = |undo: bool, page: &str| {
            address("/transaction", &[("lsn", &lsn), ("undo", if undo { "true" } else { "" }), ("page", page)])
        };
        let may_undo = context.may_act() && !self.is_remote;
        let question = html! {
            label.check {
                input type="checkbox" name="partial" value="true";
                span { "Go on where history lacks a part, or a trigger gives a row other values (" code { "partial => true" } ")" }
            }
            div.buttons { button.danger { "Undo it" } a.button href=(at(false, "")) { "Cancel" } }
        };
        let schema_changes = if page == 0 { &self.transaction.schema_changes[..] } else { &[] };
        let (rows, markers): (Vec<_>, Vec<_>) = self.changes.iter().partition(|change| !undo || !change.is_marker());
        html! {
            @if undo {
                ul.effects {
                    li { "A new transaction, as " b { (context.viewer.role) } ", makes the changes below" @if self.has_more { " and those on the next pages" } ". Subscribers get it too." }
                    li { "It does all or nothing. It refuses if one of the rows has changed since, or if history lacks a part." }
                    li { "The tables' triggers fire, as for any write. A table without a key gets deleted rows back at each undo." }
                }
            }
            section.card.entry {
                header {
                    (self.transaction.authorship())
                    @if may_undo && !undo { a.button href=(at(true, "")) { "Undo…" } }
                }
                @match undo {
                    false => (entries::listing(schema_changes, &rows, ["Before", "After"])),
                    true if rows.is_empty() => p.quiet { "No row goes back." },
                    true => (entries::listing(&[], &rows, ["It left", "Undo restores"])),
                }
            }
            @if undo && (schema_changes.len(), markers.len()) != (0, 0) {
                h2 { "Not taken back" }
                section.card.entry.warning { (entries::listing(schema_changes, &markers, ["", ""])) }
            }
            (pager(page, self.has_more, |page| at(undo, page)))
            @if may_undo && undo { (form("undo", &[("lsn", &lsn)], question)) }
        }
    }
}
