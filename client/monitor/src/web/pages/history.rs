//! History by table, time, user or key.

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::{Error, Result, SqlState};
use serde::{Deserialize, Serialize};

use super::entries::{self, ENTRIES, Entry, Filter};
use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{address, next_steps, not_enabled};

const TABLES: &str = "SELECT to_json(ARRAY(
                          SELECT DISTINCT format('%I.%I', source_schema, source_table) FROM cdc.capture_instances ORDER BY 1))";

const KEY_COLUMNS: &str = "SELECT to_json(key_columns) FROM cdc.capture_instances
                           WHERE capture_instance = ANY (ARRAY(SELECT json_array_elements_text($1::json)))
                           ORDER BY key_columns = '{}', created_at DESC LIMIT 1";

#[derive(Clone, Deserialize)]
pub struct Query {
    table: Option<String>,
    key: Option<String>,
    user: Option<String>,
    since: Option<String>,
    until: Option<String>,
    before: Option<Lsn>,
}

#[derive(Default, Serialize)]
pub struct History {
    entries: Vec<Entry>,
    /// The value of `before` for the next page.
    next: Option<Lsn>,
    /// Those whose history the role may read.
    tables: Vec<String>,
}

impl Page for History {
    type Query = Query;
    const SECTION: Section = Section::History;

    fn title(query: &Query) -> String {
        match (&query.table, &query.key) {
            (Some(table), Some(_)) => format!("A row of {table}"),
            (Some(table), None) => format!("History of {table}"),
            (None, _) => "History".into(),
        }
    }

    async fn read(distributor: &Distributor, Context { viewer, .. }: &Context, query: &Query) -> Result<Self> {
        if !viewer.is_enabled {
            return Ok(Self::default());
        }
        let filter = query.filter(distributor).await?;
        let mut entries = match filter.key {
            Some(_) => entries::story(distributor, &filter).await?,
            None => entries::latest(distributor, &filter).await?,
        };
        // Entries with one LSN stay on one page.
        let next = (entries.len() > ENTRIES).then(|| entries[ENTRIES - 1].lsn);
        entries.retain(|entry| Some(entry.lsn) >= next);
        if filter.key.is_none() {
            entries::add_changes(distributor, &mut entries).await?;
        }
        let from_lsn = if filter.key.is_some() { next } else { entries.last().map(|entry| entry.lsn) };
        entries::add_schema_changes(distributor, &mut entries, &filter, from_lsn).await?;
        Ok(Self { entries, next, tables: distributor.look(TABLES, ()).await? })
    }

    fn heading(query: &Query) -> Markup {
        let Query { table, key, user, since, until, .. } = query;
        html! {
            h1 { (Self::title(query)) }
            form.fields action="/history" role="search" {
                label.wide { "Table" input name="table" value=[table] list="tables" placeholder="Any" autocapitalize="off"; }
                label { "Key" input name="key" value=[key] placeholder=r#"7 or {"id": 7}"# autocapitalize="off"; }
                label { "User" input name="user" value=[user] placeholder="Anyone" autocapitalize="off"; }
                label { "Since" input name="since" value=[since] placeholder="2h, or a time"; }
                label { "Until" input name="until" value=[until] placeholder="Now"; }
                button.primary { "Show" }
            }
        }
    }

    fn render(&self, context: &Context, query: &Query) -> Markup {
        if !context.viewer.is_enabled {
            return not_enabled();
        }
        html! {
            datalist #tables { @for table in &self.tables { option value=(table) {} } }
            @if self.tables.is_empty() {
                (next_steps("No history that you may read", "A table has one from when its owner enables it:", "CALL cdc.enable_table('orders');"))
            } @else if self.entries.is_empty() {
                (next_steps("No changes", "History has none that match. It starts when a table is enabled, and ends with its retention.", ""))
            }
            ol #entries .stack { @for entry in &self.entries { (entry.render()) } }
            p.pager {
                @if query.before.is_some() { a.button href=(query.address(None)) { "Newest" } }
                @if self.next.is_some() { a.button href=(query.address(self.next)) { "Older" } }
            }
        }
    }
}

impl Query {
    fn address(&self, before: Option<Lsn>) -> String {
        let Self { table, key, user, since, until, .. } = self;
        let before = &before.map(|lsn| lsn.to_string());
        let fields =
            [("table", table), ("key", key), ("user", user), ("since", since), ("until", until), ("before", before)];
        address("/history", &fields.map(|(name, value)| (name, value.as_deref().unwrap_or_default())))
    }

    async fn filter(&self, distributor: &Distributor) -> Result<Filter> {
        let instances = match &self.table {
            Some(table) => Some(distributor.instances_of(table.trim()).await?),
            None => None,
        };
        let key = match (&self.key, &instances) {
            (Some(key), Some(instances)) => {
                Some(key_as_json(key, &distributor.look::<Vec<_>>(KEY_COLUMNS, instances).await?)?)
            }
            (Some(_), None) => return Err(unclear_key("a key needs its table").hint("Name the table too.")),
            (None, _) => None,
        };
        Ok(Filter {
            instances,
            key,
            since: moment(distributor, self.since.as_deref()).await?,
            until: moment(distributor, self.until.as_deref()).await?,
            author: self.user.clone(),
            to_lsn: self.before.map(|Lsn(before)| Lsn(before.saturating_sub(1))),
            at_most: ENTRIES + 1,
        })
    }
}

async fn moment(distributor: &Distributor, text: Option<&str>) -> Result<Option<String>> {
    let Some(text) = text else { return Ok(None) };
    distributor.moment(text).await.map(Some)
}

/// JSON is taken as it is, and anything else as the value of a key that has one column.
fn key_as_json(text: &str, columns: &[String]) -> Result<String> {
    match columns {
        _ if text.trim_start().starts_with('{') => Ok(text.into()),
        [column] => Ok(serde_json::json!({column: text}).to_string()),
        [] => Err(unclear_key("the table has no key").hint(r#"Name any of its columns, as in {"name": "Lamp"}."#)),
        _ => {
            let example: Vec<_> = columns.iter().map(|column| format!("{column:?}: …")).collect();
            Err(unclear_key("the key has several columns").hint(format!("Give it as {{{}}}.", example.join(", "))))
        }
    }
}

fn unclear_key(message: &str) -> Error {
    Error::new(&SqlState::INVALID_PARAMETER_VALUE, message)
}
