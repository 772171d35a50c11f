//! The properties of tables and domains, which `pg_dump` prints as a part of statements that cannot be run again.

use std::collections::HashMap;
use std::rc::Rc;

use pgcdc_error::Result;
use pgcdc_sandbox::{Owner, with_users_path};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Outcome, Stage};
use crate::cutover::is_same_sql;
use crate::sink::PostgresSink;

/// One that is not as a new object has it.
#[derive(Deserialize)]
struct Property {
    key: String,
    value: String,
    /// The statements that give an object this value, and that take it away.
    set: String,
    reset: String,
    /// It could refuse a row, or is the stream's to keep until the cutover.
    is_last: bool,
    /// Whose code setting it runs.
    owner: Option<String>,
}

pub async fn follow(sink: &mut PostgresSink, stage: Stage, outcome: &mut Outcome) -> Result<()> {
    let connections = Rc::clone(&sink.connections);
    let (publisher, subscriber) = (&connections.publisher, &connections.subscriber);
    let tables = sink.replica.tables.live().map(|(_, table)| table.destination().to_string());
    let tables = json!(tables.collect::<Vec<_>>()).to_string();
    let identities = match stage {
        Stage::Streaming => json!({}),
        Stage::Cutover => publisher.inventory::<Value>().await?["identities"].take(),
    };
    let (sql, identities) = (include_str!("properties.sql"), identities.to_string());
    let ours: Vec<Property> = publisher.fetch(sql, &[&tables, &identities]).await?;
    let theirs: Vec<Property> = subscriber.fetch(sql, &[&tables, "{}"]).await?;
    let mut theirs: HashMap<_, _> = theirs.into_iter().map(|property| (property.key.clone(), property)).collect();
    let is_due = |property: &Property| stage == Stage::Cutover || !property.is_last;

    let (lesser, mut settings) = (subscriber.alone(Owner::lesser(subscriber, None)).await?, Vec::new());
    for property in ours.iter().filter(|property| is_due(property)) {
        let reset = match theirs.remove(&property.key) {
            Some(found) if is_same_sql(&found.value, &property.value) => continue,
            None if property.key.starts_with("name of ") => continue,
            found => found.map(|found| found.reset).unwrap_or_default(),
        };
        let mut sql = format!("{reset}; {}", property.set);
        if let Some(owner) = &property.owner {
            sql = lesser.get(owner).map_or_else(|| with_users_path(&sql), |owner| owner.script(&sql));
        }
        settings.push((format!("could not set the {}", property.key), sql));
    }
    // The database may have been given settings of its own, and a name cannot be taken away.
    let extra = theirs.into_values().filter(|property| {
        is_due(property) && !property.key.starts_with("setting ") && !property.key.starts_with("name of ")
    });
    let resets = extra.map(|property| (format!("could not reset the {}", property.key), property.reset));
    let outcomes = sink.run_each(resets.chain(settings).collect()).await?;
    outcome.failures.extend(outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));
    Ok(())
}
