//! A queue segment as SQL text, for `cdc.browse_commands()`.

use std::collections::HashMap;

use pg_cdc_protocol::documents::{Definition, SchemaChange};
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::segment::{Command, Entry, Segment};
use pg_cdc_protocol::{FormatError, Row, Table, Value};
use pgrx::spi::{quote_identifier, quote_literal, quote_qualified_identifier};

/// A line of JSON for each entry that a subscriber acts on.
pub fn commands(stored: &[u8]) -> Result<Vec<String>, FormatError> {
    let (mut tables, mut current, mut lines) = (HashMap::new(), None, Vec::new());
    for entry in Segment::decode(stored)?.entries() {
        let table =
            |article| tables.get(&article).ok_or_else(|| FormatError::Malformed("a table is not described".into()));
        let (destination, operation, command) = match entry? {
            Entry::Transaction(transaction) => {
                current = Some(transaction);
                continue;
            }
            Entry::Table(article, description) => {
                tables.insert(article, Table::decode(description)?);
                continue;
            }
            Entry::Commit | Entry::Origin(_) | Entry::Ordinal(_) | Entry::OldRow(_) | Entry::Author(_) => continue,
            Entry::Command(article, command) => {
                let (operation, text) = statement(table(article)?, command);
                (Some(name(table(article)?)), operation, text)
            }
            Entry::Truncate(articles) => {
                let names =
                    articles.into_iter().map(|id| table(id).map(name)).collect::<Result<Vec<_>, _>>()?.join(", ");
                (Some(names.clone()), "truncate", format!("TRUNCATE {names};"))
            }
            Entry::Remove(article, condition) => {
                let name = name(table(article)?);
                (Some(name.clone()), "delete", format!("DELETE FROM {name} WHERE {condition};"))
            }
            Entry::Gap(article, reason) => {
                (Some(name(table(article)?)), "copy", comment(&format!("the table is copied again: {reason}")))
            }
            Entry::Attach(article, _) => (Some(name(table(article)?)), "copy", comment("a new partition is copied")),
            Entry::Partition(..) | Entry::Relay(_) | Entry::Time(_) | Entry::Seen(_) => continue,
            Entry::Alter(_, change) => schema_change(change)?,
            Entry::Tracer(token) => (None, "tracer", comment(&format!("tracer token {token}"))),
        };
        lines.extend(current.map(|transaction| {
            let line = serde_json::json!({
                "lsn": transaction.lsn,
                "xid": transaction.xid,
                "since_2000": format!("{} microseconds", transaction.commit_time),
                "destination": destination,
                "operation": operation,
                "command": command,
            });
            line.to_string()
        }));
    }
    Ok(lines)
}

fn name(table: &Table) -> String {
    quote_qualified_identifier(&table.schema, &table.name)
}

/// A name in it may hold a line break, after which the rest would read as SQL.
fn comment(words: &str) -> String {
    format!("-- {}", words.replace(['\n', '\r'], " "))
}

fn statement(table: &Table, command: Command) -> (&'static str, String) {
    let sent = |row: Row<'_>| -> Vec<_> {
        let values = table.columns.iter().zip(row.values()).filter_map(|(column, value)| match value {
            Value::Unchanged => None,
            _ => {
                Some((column, value.text().map_or("NULL".into(), |text| quote_literal(String::from_utf8_lossy(&text)))))
            }
        });
        values.collect()
    };
    let finding = |row| {
        let identity =
            sent(row).into_iter().filter(|(column, _)| table.key.is_empty() || table.key.contains(&column.number));
        let terms =
            identity.map(|(column, value): (_, String)| match (quote_identifier(&column.name), value.as_str()) {
                (name, "NULL") => format!("{name} IS NULL"),
                (name, _) => format!("{name} = {value}"),
            });
        let condition = terms.collect::<Vec<_>>().join(" AND ");
        if table.key.is_empty() {
            format!("ctid = (SELECT ctid FROM {} WHERE {condition} LIMIT 1)", name(table))
        } else {
            condition
        }
    };
    match command {
        Command::Insert(new) => {
            let (names, values): (Vec<_>, Vec<_>) =
                sent(new).into_iter().map(|(column, value)| (quote_identifier(&column.name), value)).unzip();
            ("insert", format!("INSERT INTO {} ({}) VALUES ({});", name(table), names.join(", "), values.join(", ")))
        }
        Command::Update(old, new) => {
            let set: Vec<_> = sent(new)
                .iter()
                .map(|(column, value)| format!("{} = {value}", quote_identifier(&column.name)))
                .collect();
            ("update", format!("UPDATE {} SET {} WHERE {};", name(table), set.join(", "), finding(old.unwrap_or(new))))
        }
        Command::Delete(old) => ("delete", format!("DELETE FROM {} WHERE {};", name(table), finding(old))),
    }
}

/// The statements depend on what the subscriber has, so only their outcome can be shown.
fn schema_change(change: &str) -> Result<(Option<String>, &'static str, String), FormatError> {
    let SchemaChange { definition, departed, .. } = SchemaChange::decode(change)?;
    let Some(Definition { schema, name, columns, parts, .. }) = definition else {
        return Ok((departed, "schema", comment("the table leaves the publication")));
    };
    let columns = columns.iter().map(|column| format!("{} {}", quote_identifier(&column.name), column.type_name));
    let parts = parts.iter().map(|part| format!("{} {}", part.kind, quote_identifier(&part.name)));
    let words = format!("the table is now ({})", list(columns.chain(parts)));
    Ok((Some(quote_qualified_identifier(schema, name)), "schema", comment(&words)))
}
