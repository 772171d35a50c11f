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
            changes.retain(|change| !change.is_marker());
            changes.iter_mut().for_each(Change::reverse);
        }
        Ok(Self { transaction, changes, has_more })
    }

    fn heading(query: &Query) -> Markup {
        html! { p.crumbs { a href="/history" { "History" } } h1 { (Self::title(query)) } }
    }

    fn render(&self, context: &Context, &Query { lsn, page, undo }: &Query) -> Markup {
        let lsn = lsn.to_string();
        let at = |undo: bool, page: &str| {
            address("/transaction", &[("lsn", &lsn), ("undo", if undo { "true" } else { "" }), ("page", page)])
        };
        let question = html! {
            label.check {
                input type="checkbox" name="partial" value="true";
                span { "Go on where history lacks a part of it (" code { "partial => true" } ")" }
            }
            div.buttons { button.danger { "Undo it" } a.button href=(at(false, "")) { "Cancel" } }
        };
        html! {
            @if undo {
                ul.effects {
                    li { "A new transaction, as " b { (context.viewer.role) } ", makes the changes below" @if self.has_more { " and those on the next pages" } ". Subscribers get it too." }
                    li { "It does all or nothing. It refuses if one of the rows has changed since, or if history lacks a part." }
                    li { "The tables' triggers fire, as for any write." }
                }
            }
            section.card.entry {
                header {
                    (self.transaction.authorship())
                    @if context.may_act() && !undo { a.button href=(at(true, "")) { "Undo…" } }
                }
                (self.transaction.render_changes(self.changes.iter(), if undo { ["It left", "Undo restores"] } else { ["Before", "After"] }))
            }
            (pager(page, self.has_more, |page| at(undo, page)))
            @if context.may_act() && undo { (form("undo", &[("lsn", &lsn)], question)) }
        }
    }
}
