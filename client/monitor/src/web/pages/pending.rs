//! What a subscriber still lacks: its transactions, or the changes of one.

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{PAGE_SIZE, Time, address, count, next_steps, pager, subscription_address};
use crate::web::table::Column::{Number, Prose, Word};
use crate::web::table::{cell, table};

/// A page of transactions reads no further into the queue than this many commands.
const COMMANDS_READ: usize = 1000;

const TRANSACTIONS: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object('lsn', lsn, 'commit_time', commit_time, 'commands', count(*),
                                 'tables', array_remove(array_agg(DISTINCT destination), NULL))
        FROM json_to_record($1::json) a(name text, after pg_lsn, at_most bigint),
             cdc_internal.browse_commands(cdc_internal.caller(), name, after + 1, NULL, at_most)
        GROUP BY lsn, commit_time ORDER BY lsn))";

const COMMANDS: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object('operation', operation, 'text', left(command, 2000), 'is_cut', length(command) > 2000)
        FROM json_to_record($1::json) a(name text, lsn pg_lsn, skipped bigint, at_most bigint),
             cdc_internal.browse_commands(cdc_internal.caller(), name, a.lsn, a.lsn, skipped + at_most)
        WHERE seqval > skipped ORDER BY seqval))";

#[derive(Clone, Deserialize)]
pub struct Query {
    name: String,
    /// The list starts after this transaction.
    after: Option<Lsn>,
    /// The one to show in place of the list.
    lsn: Option<Lsn>,
    #[serde(default)]
    page: u32,
}

#[derive(Serialize)]
pub struct Pending {
    transactions: Vec<Transaction>,
    commands: Vec<Command>,
    has_more: bool,
}

#[derive(Serialize, Deserialize)]
struct Transaction {
    lsn: Lsn,
    commit_time: Time,
    commands: u64,
    /// It may have more than that.
    #[serde(default)]
    is_cut: bool,
    tables: Vec<String>,
}

/// A queued change as SQL text.
#[derive(Serialize, Deserialize)]
pub struct Command {
    operation: String,
    text: String,
    is_cut: bool,
}

impl Command {
    pub async fn read(
        distributor: &Distributor,
        name: &str,
        lsn: Lsn,
        skipped: usize,
        at_most: usize,
    ) -> Result<Vec<Self>> {
        distributor.look(COMMANDS, json!({"name": name, "lsn": lsn, "skipped": skipped, "at_most": at_most})).await
    }
}

pub fn listing(commands: &[Command]) -> Markup {
    html! {
        ol.commands {
            @for Command { operation, text, is_cut } in commands {
                li { span.operation.(operation) { (operation) } code { (text) @if *is_cut { " " i { "(the start only)" } } } }
            }
        }
    }
}

impl Page for Pending {
    type Query = Query;
    const SECTION: Section = Section::Overview;

    fn title(query: &Query) -> String {
        query.lsn.map_or("Waiting transactions".into(), |lsn| format!("Queued transaction {lsn}"))
    }

    async fn read(distributor: &Distributor, _: &Context, Query { name, after, lsn, page }: &Query) -> Result<Self> {
        if let Some(lsn) = *lsn {
            let mut commands = Command::read(distributor, name, lsn, *page as usize * PAGE_SIZE, PAGE_SIZE + 1).await?;
            let has_more = commands.len() > PAGE_SIZE;
            commands.truncate(PAGE_SIZE);
            return Ok(Self { transactions: Vec::new(), commands, has_more });
        }
        let asked = json!({"name": name, "after": after, "at_most": COMMANDS_READ});
        let mut transactions: Vec<Transaction> = distributor.look(TRANSACTIONS, asked).await?;
        let is_cut = transactions.iter().map(|transaction| transaction.commands).sum::<u64>() == COMMANDS_READ as u64;
        transactions.last_mut().into_iter().for_each(|last| last.is_cut = is_cut);
        let has_more = is_cut || transactions.len() > PAGE_SIZE;
        transactions.truncate(PAGE_SIZE);
        Ok(Self { transactions, commands: Vec::new(), has_more })
    }

    fn heading(query: &Query) -> Markup {
        html! {
            p.crumbs {
                a href="/" { "Overview" } " / " a href=(subscription_address(&query.name)) { (query.name) }
                @if query.lsn.is_some() { " / " a href=(address("/pending", &[("name", &query.name)])) { "Waiting" } }
            }
            h1 { (Self::title(query)) }
        }
    }

    fn render(&self, _: &Context, Query { name, lsn, page, .. }: &Query) -> Markup {
        let at = |field, lsn: Lsn, page: &str| {
            address("/pending", &[("name", name), (field, &lsn.to_string()), ("page", page)])
        };
        let rows = self.transactions.iter().map(|Transaction { lsn, commit_time, commands, is_cut, tables }| {
            let changes = html! { @if *is_cut { "at least " } (count(*commands)) };
            [html! { a href=(at("lsn", *lsn, "")) { (lsn) } }, cell(commit_time), changes, cell(tables.join(", "))]
        });
        html! {
            @match (*lsn, self.transactions.last()) {
                (Some(_), _) if self.commands.is_empty() => {
                    (next_steps("It is not in the queue", "A transaction leaves the queue once every subscriber has it.", ""))
                },
                (Some(lsn), _) => {
                    div.card { (listing(&self.commands)) }
                    (pager(*page, self.has_more, |page| at("lsn", lsn, page)))
                },
                (None, None) => (next_steps("Nothing is waiting", "The queue has no further transaction for this subscriber.", "")),
                (None, Some(last)) => {
                    p.lead { "The oldest comes first." }
                    (table("Transactions", [Word("Transaction"), Word("Committed"), Number("Changes"), Prose("Tables")], rows))
                    @if self.has_more { p.pager { a.button href=(at("after", last.lsn, "")) { "Later" } } }
                },
            }
        }
    }
}
