//! The entries of history, newest first: transactions with their first changes, gaps and erasures.

use std::collections::BTreeSet;

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::web::changes::{self, Change};
use crate::web::parts::{Time, address, counted};

/// How many entries a page has, and how many changes each shows.
pub const ENTRIES: usize = 15;
const CHANGES_SHOWN: usize = 5;

/// How many changes one query reads: fewer than `cdc.audit()` has on its first page.
const CHANGES_READ: usize = 48;

const LATEST: &str = "
    SELECT to_json(ARRAY(
        SELECT to_jsonb(e) || jsonb_build_object('context', left(context::text, 2000))
        FROM json_to_record($1::json) a(
                 since timestamptz, until timestamptz, instances text[], author name, to_lsn pg_lsn, at_most integer),
             cdc_internal.latest_events(cdc_internal.caller(), since, until, a.instances, author, to_lsn + 1, at_most) e))";

const STORY_EVENTS: &str = "
    SELECT * FROM (
        SELECT *, dense_rank() OVER (ORDER BY lsn DESC) AS age, row_number() OVER (PARTITION BY lsn, kind ORDER BY n) AS place
        FROM (SELECT *, row_number() OVER () AS n, CASE WHEN operation IN ('gap', 'erase') THEN operation ELSE 'transaction' END AS kind
              FROM audit) numbered
        WHERE (SELECT author IS NULL OR changed_by = author OR kind = 'gap' FROM asked)) ranked
    WHERE age <= (SELECT at_most FROM asked) AND place <= 6";

const STORY: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object(
            'lsn', lsn, 'at', min(commit_time), 'kind', kind, 'instances', (SELECT instances FROM asked),
            'changed_by', min(changed_by::text), 'application_name', min(application_name), 'client_addr', min(client_addr),
            'context', left(min(context::text), 2000),
            'changes', coalesce(json_agg(change ORDER BY n) FILTER (WHERE kind = 'transaction'), '[]'))
        FROM changes GROUP BY lsn, kind ORDER BY lsn DESC, kind))";

/// A table's instances each have a row for the same change.
const SCHEMA_CHANGES: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object('lsn', ddl_lsn, 'at', min(ddl_time), 'table', format('%I.%I', source_schema, source_table),
                                 'change', change, 'command', left(min(ddl_command), 2000))
        FROM json_to_record($1::json) a(since timestamptz, until timestamptz, instances text[], from_lsn pg_lsn, to_lsn pg_lsn),
             (SELECT *, row_number() OVER () AS n FROM cdc.ddl_history) numbered
        WHERE capture_instance = ANY (instances)
          AND (ddl_lsn < from_lsn OR ddl_lsn > to_lsn OR ddl_time < since OR ddl_time > until) IS NOT TRUE
        GROUP BY ddl_lsn, source_schema, source_table, change ORDER BY min(n)))";

/// Which entries are wanted. What is `None` does not limit them.
#[derive(Default, Serialize)]
pub struct Filter {
    pub instances: Option<Vec<String>>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub author: Option<String>,
    pub key: Option<String>,
    pub to_lsn: Option<Lsn>,
    pub at_most: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub lsn: Lsn,
    at: Time,
    /// `transaction`, `gap` or `erase`.
    pub kind: String,
    pub instances: Vec<String>,
    changed_by: Option<String>,
    application_name: Option<String>,
    client_addr: Option<String>,
    /// As JSON. For a gap or an erasure, it has the details.
    context: Option<String>,
    /// One more than is shown, where there are more.
    #[serde(default)]
    changes: Vec<Change>,
    #[serde(default)]
    pub schema_changes: Vec<SchemaChange>,
}

#[derive(Serialize, Deserialize)]
pub struct SchemaChange {
    lsn: Lsn,
    at: Time,
    table: String,
    change: String,
    command: Option<String>,
}

/// The latest entries, without their changes.
pub async fn latest(distributor: &Distributor, filter: &Filter) -> Result<Vec<Entry>> {
    distributor.look(LATEST, filter).await
}

/// The latest entries of one row, with that row's changes.
pub async fn story(distributor: &Distributor, filter: &Filter) -> Result<Vec<Entry>> {
    distributor.look(&changes::query(STORY_EVENTS, STORY), filter).await
}

/// Gives each transaction its first changes. Small ones share a query, and a large one is not read to its end.
pub async fn add_changes(distributor: &Distributor, entries: &mut [Entry]) -> Result<()> {
    let mut unread: Vec<_> = entries.iter_mut().filter(|entry| entry.kind == "transaction").collect();
    while let (Some(newest), Some(oldest)) = (unread.first(), unread.last()) {
        let range @ (oldest, newest) = (oldest.lsn, newest.lsn);
        let instances = Vec::from_iter(unread.iter().flat_map(|entry| &entry.instances).collect::<BTreeSet<_>>());
        let changes = Change::read(distributor, &instances, range, (0, CHANGES_READ)).await?;
        // The transaction at which a full answer ends may have been cut short, and is read again unless it came first.
        let read_until = changes.get(CHANGES_READ - 1).map_or(newest, |last| Lsn(last.lsn.0 - 1).max(oldest));
        let mut read = unread.split_off(unread.partition_point(|entry| entry.lsn > read_until));
        for change in changes {
            let entry = read.iter_mut().find(|entry| entry.lsn == change.lsn && entry.changes.len() <= CHANGES_SHOWN);
            entry.into_iter().zip([change]).for_each(|(entry, change)| entry.changes.push(change));
        }
    }
    Ok(())
}

/// Gives each transaction its schema changes, from `from_lsn` on. A row's story gets entries for those that it lacks.
pub async fn add_schema_changes(
    distributor: &Distributor,
    entries: &mut Vec<Entry>,
    filter: &Filter,
    from_lsn: Option<Lsn>,
) -> Result<()> {
    let named = entries.iter().flat_map(|entry| &entry.instances).chain(filter.instances.iter().flatten());
    let Filter { since, until, to_lsn, .. } = filter;
    let instances: BTreeSet<_> = named.collect();
    let asked = json!({"instances": instances, "since": since, "until": until, "from_lsn": from_lsn, "to_lsn": to_lsn});
    for change in distributor.look::<Vec<SchemaChange>>(SCHEMA_CHANGES, asked).await? {
        match entries.iter_mut().find(|entry| entry.lsn == change.lsn && entry.kind == "transaction") {
            Some(entry) => entry.schema_changes.push(change),
            None if filter.key.is_some() => entries.push(Entry::of(change)),
            None => {}
        }
    }
    // An erasure has the LSN of the last transaction before it.
    entries.sort_by_key(|entry| (std::cmp::Reverse(entry.lsn), entry.kind == "transaction"));
    Ok(())
}

impl Entry {
    fn of(change: SchemaChange) -> Self {
        let (lsn, at, kind) = (change.lsn, change.at.clone(), "transaction".into());
        let (instances, changed_by, application_name, client_addr, context, changes) = Default::default();
        Self {
            lsn,
            at,
            kind,
            instances,
            changed_by,
            application_name,
            client_addr,
            context,
            changes,
            schema_changes: vec![change],
        }
    }

    pub fn render(&self) -> Markup {
        let whole = address("/transaction", &[("lsn", &self.lsn.to_string())]);
        html! {
            li.card.entry.(self.kind) {
                header { (self.authorship()) @if self.kind == "transaction" { a.lsn href=(whole) { (self.lsn) } } }
                @match self.kind.as_str() {
                    "transaction" => {
                        (listing(&self.schema_changes, &Vec::from_iter(self.changes.iter().take(CHANGES_SHOWN)), ["Before", "After"]))
                        @if self.changes.len() > CHANGES_SHOWN { p { a href=(whole) { "All changes of this transaction" } } }
                    },
                    _ => p { (self.note()) },
                }
            }
        }
    }

    /// When, who and from where.
    pub fn authorship(&self) -> Markup {
        html! {
            p {
                (self.at)
                @if let Some(user) = &self.changed_by { " by " a href=(address("/history", &[("user", user)])) { (user) } }
                @if let Some(application) = self.application_name.as_ref().filter(|name| !name.is_empty()) { " in " (application) }
                @if let Some(client) = &self.client_addr { " from " (client) }
                @if let Some(context) = self.context.as_ref().filter(|_| self.kind == "transaction") { " " code { (context) } }
            }
        }
    }

    /// What a gap or an erasure has taken from history.
    fn note(&self) -> Markup {
        #[derive(Default, Deserialize)]
        struct Details {
            reason: Option<String>,
            to_time: Option<Time>,
            changes: Option<u64>,
        }
        let details = serde_json::from_str(self.context.as_deref().unwrap_or_default());
        let Details { reason, to_time, changes } = details.unwrap_or_default();
        let (named, others) = self.instances.split_at(self.instances.len().min(3));
        let instances = html! { (named.join(", ")) @if !others.is_empty() { " and " (others.len()) " more" } };
        html! {
            @if self.kind == "gap" {
                b { "A gap. " } "History of " (instances) " is missing from then "
                @if let Some(end) = to_time { "until " (end) } @else { "on" } ". " (reason.unwrap_or_default())
            } @else {
                b { "An erasure. " } "It took " (counted(changes.unwrap_or(0), "change")) " out of " (instances) "."
            }
        }
    }
}

/// A transaction's changes. `headings` stand above the old and the new values.
pub fn listing(schema_changes: &[SchemaChange], changes: &[&Change], headings: [&str; 2]) -> Markup {
    html! {
        ul.changes {
            @if changes.is_empty() && schema_changes.is_empty() {
                li.change.quiet { "No captured value changed, as when a table is only enabled or published." }
            }
            @for SchemaChange { table, change, command, .. } in schema_changes {
                li.change {
                    p.what { span.operation { "schema" } a href=(address("/history", &[("table", table)])) { (table) } }
                    div { p { (change) } @if let Some(command) = command { pre { (command) } } }
                }
            }
            @for change in changes { (change.render(headings)) }
        }
    }
}
