//! What a snapshot refuses, before it copies a row.

use std::collections::HashMap;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::Failure;
use crate::agent::destination::Destination;
use crate::agent::distributor::{Article, Subscription};
use crate::agent::position::Position;
use crate::name::{Quoted, shown};

/// A physical copy of a server has its identifier, but not its start time.
pub async fn refuse_loop(publisher: &Client, subscriber: &Client) -> Result<(), Failure> {
    let sql = "SELECT concat_ws(' ', (pg_control_system()).system_identifier, pg_postmaster_start_time(), current_database())";
    let (one, other) = tokio::try_join!(publisher.query_typed_one(sql, &[]), subscriber.query_typed_one(sql, &[]))?;
    if one.try_get::<_, &str>(0)? == other.try_get::<_, &str>(0)? {
        return Err(Failure::new(&SqlState::INVALID_PARAMETER_VALUE, "the subscriber is the publisher itself")
            .hint("Give the subscription the address of another database."));
    }
    Ok(())
}

pub async fn refuse_second_feeder(
    subscriber: &Client,
    article: &Article,
    others: &[Subscription],
) -> Result<(), Failure> {
    let Some(other) = Position::feeder_of(subscriber, &Quoted::table(&article.table), others).await? else {
        return Ok(());
    };
    let table = shown(&article.table);
    Err(Failure::new(
        &SqlState::DUPLICATE_OBJECT,
        format!("subscription {other:?} already feeds {table} on this subscriber"),
    )
    .hint("Drop one of the two subscriptions.")
    .in_table(table))
}

/// Keeps other writers out of a table that exists, and checks that it can take the copy.
pub async fn claim_empty(subscriber: &Client, article: &Article, destination: &Destination) -> Result<(), Failure> {
    let Destination { name, extra_columns, .. } = destination;
    if let Some(column) = article.generated.iter().find(|column| extra_columns.contains(&Quoted::new(column))) {
        let message = format!("on the subscriber, column {column:?} of {} is not generated", shown(&article.table));
        let hint = "Its values are not in the log. Make it a generated column, or drop it, and run the agent again.";
        return Err(destination.blame(Failure::new(&SqlState::DATATYPE_MISMATCH, message).hint(hint), None));
    }
    let found = async {
        subscriber
            .batch_execute(&format!("LOCK ONLY {name} IN EXCLUSIVE MODE; {}", destination.become_owner()))
            .await?;
        let row = subscriber.query_typed_opt(&format!("SELECT FROM ONLY {name} LIMIT 1"), &[]).await?;
        subscriber.batch_execute("SET LOCAL ROLE NONE").await.map(|()| row)
    };
    let failure = match found.await {
        Ok(None) => return Ok(()),
        Ok(Some(_)) => {
            let message = format!("table {} on the subscriber is not empty", shown(&article.table));
            Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Nothing was changed. Truncate or drop it there, and run the agent again.")
        }
        Err(error) => {
            Failure::from(error).context("subscriber").hint("The agent's role must be the table's owner, or a member.")
        }
    };
    Err(destination.blame(failure, None))
}

/// A type that the subscriber had already is used, and its name alone does not say what it holds.
pub async fn refuse_other_types(publisher: &Client, subscriber: &Client, articles: &[Article]) -> Result<(), Failure> {
    let tables: Vec<_> = articles.iter().map(|article| Quoted::table(&article.table).to_string()).collect();
    let shapes = async |client: &Client| {
        let rows = client.query(include_str!("type_shapes.sql"), &[&tables]).await?;
        rows.iter()
            .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
            .collect::<Result<HashMap<String, String>, Failure>>()
    };
    let (published, found) = tokio::try_join!(shapes(publisher), shapes(subscriber))?;
    for (name, shape) in &published {
        if let Some(other) = found.get(name).filter(|&other| other != shape) {
            let message = format!("on the subscriber, type {name} is {other}, not {shape}");
            return Err(Failure::new(&SqlState::DATATYPE_MISMATCH, message)
                .hint("Make it match the publisher's, and run the agent again."));
        }
    }
    Ok(())
}
