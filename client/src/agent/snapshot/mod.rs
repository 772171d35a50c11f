//! The snapshot: a subscriber's first copy of the published tables.
//!
//! # Why it meets the stream exactly
//!
//! All tables are read under one MVCC snapshot, S. A transaction's rows are in the copy if and only if S
//! sees it. The subscriber keeps S, and of the stream it applies just the transactions that S does not see.
//!
//! No LSN can stand in for S. A commit is in the log before it is visible, for as long as it waits for a
//! standby, so S may miss a transaction and see one that was logged later. Applying the first after the
//! second is safe: it still held its locks, so the second touched none of its rows.
//!
//! It remains that the queue holds every transaction that S misses. The publication was made under locks
//! that waited for all earlier writers, so those are visible and all later ones are queued. And cleanup
//! never passes a transaction that is not yet visible, which is also where the stream starts
//! (`cdc_internal.settled_lsn`).
//!
//! The subscriber gets tables, rows and position in one transaction, so an interrupted snapshot leaves
//! nothing, and two are never mixed. No writer on the publisher is blocked, and no second slot is used.

mod schema;

use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tracing::info;

use self::schema::Schema;
use super::START_OVER;
use super::destination::Destination;
use super::distributor::{Article, Distributor, Standing, State, Subscription};
use super::position::{Position, overtaken};
use crate::Failure;
use crate::name::{Quoted, list, shown};

/// Snapshots into one database take turns, since they may need the same schemas and types. "pgcdc" in ASCII.
const TAKE_TURN: &str = "SELECT pg_advisory_xact_lock(482788402275)";

/// Fills the subscriber. `publisher` is a second connection, which holds the snapshot.
pub async fn take(
    distributor: &Distributor,
    publisher: Distributor,
    subscriber: &Client,
    subscription: &Subscription,
    standing: &Standing,
) -> Result<Position, Failure> {
    let started = Instant::now();
    subscriber.batch_execute(&format!("BEGIN; {TAKE_TURN}")).await?;
    if Position::read(subscriber, subscription).await?.is_some() {
        return Err(overtaken());
    }
    if let Some(lsn) = standing.acknowledged_lsn {
        let message = format!("the subscription was delivered up to {lsn}, but this subscriber has no record of it");
        return Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint(format!("Check the subscriber's address. If it is right: {START_OVER}")));
    }
    refuse_loop(publisher.client(), subscriber).await?;
    Position::prepare(subscriber).await?;
    distributor.report(subscription, State::Snapshot, None).await?;

    let articles = &standing.articles;
    let others = distributor.subscriptions().await?;
    let (mut existing, mut missing) = (Vec::new(), Vec::new());
    for article in articles {
        refuse_second_feeder(subscriber, article, &others).await?;
        match Destination::find(subscriber, &article.table).await? {
            Some(destination) => existing.push((article, destination)),
            None => missing.push(article),
        }
    }
    for (article, destination) in &existing {
        claim_empty(subscriber, article, destination).await?;
    }

    // LOCK takes no snapshot. Were S older than the locks, a TRUNCATE in between would leave it an empty table.
    let tables = list(articles.iter().map(|article| format!("ONLY {}", Quoted::table(&article.table))));
    let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK {tables} IN ACCESS SHARE MODE");
    publisher.client().batch_execute(&begin).await.map_err(|error| {
        Failure::from(error).context("publisher").hint("The agent's role needs SELECT on every published table.")
    })?;
    let meeting = publisher.meeting(subscription).await?;

    let schema = Schema::read(publisher.client(), &missing).await?;
    schema.create_tables(subscriber).await?;
    let mut rows = 0;
    for article in &missing {
        rows += copy(publisher.client(), subscriber, article, "(FREEZE)").await?;
    }
    for (article, destination) in &existing {
        subscriber.batch_execute(&destination.become_owner()).await?;
        rows += copy(publisher.client(), subscriber, article, "").await?;
    }
    publisher.close().await;
    subscriber.batch_execute("SET LOCAL ROLE NONE").await?;
    schema.finish_tables(subscriber).await?;

    Position::create(subscriber, subscription, articles, &meeting).await?;
    subscriber.batch_execute("COMMIT").await?;
    info!("copied {rows} rows of {} tables in {:.1?}", articles.len(), started.elapsed());
    distributor.report(subscription, State::Streaming, Some(meeting.start_lsn)).await?;
    Position::read(subscriber, subscription).await?.ok_or_else(overtaken)
}

/// A physical copy of a server has its identifier, but not its start time.
async fn refuse_loop(publisher: &Client, subscriber: &Client) -> Result<(), Failure> {
    let sql = "SELECT concat_ws(' ', (pg_control_system()).system_identifier, pg_postmaster_start_time(), current_database())";
    let (one, other) = tokio::try_join!(publisher.query_typed_one(sql, &[]), subscriber.query_typed_one(sql, &[]))?;
    if one.try_get::<_, &str>(0)? == other.try_get::<_, &str>(0)? {
        return Err(Failure::new(&SqlState::INVALID_PARAMETER_VALUE, "the subscriber is the publisher itself")
            .hint("Give the subscription the address of another database."));
    }
    Ok(())
}

async fn refuse_second_feeder(subscriber: &Client, article: &Article, others: &[Subscription]) -> Result<(), Failure> {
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

/// Keeps other writers out of a table that exists, and checks that it is empty.
async fn claim_empty(subscriber: &Client, article: &Article, destination: &Destination) -> Result<(), Failure> {
    let Destination { name, .. } = destination;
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

async fn copy(publisher: &Client, subscriber: &Client, article: &Article, options: &str) -> Result<u64, Failure> {
    let columns = list(article.table.columns.iter().map(|column| Quoted::new(&column.name)));
    let copy = format!("COPY {} ({columns})", Quoted::table(&article.table));
    let copied = async {
        let mut rows = pin!(publisher.copy_out(&format!("{copy} TO STDOUT")).await?);
        let mut sink = pin!(subscriber.copy_in::<_, Bytes>(&format!("{copy} FROM STDIN {options}")).await?);
        while let Some(row) = rows.try_next().await? {
            sink.feed(row).await?;
        }
        sink.finish().await
    };
    let table = shown(&article.table);
    copied.await.map_err(|error| {
        Failure::from(error)
            .context(format_args!("could not copy {table}"))
            .hint("Nothing was changed on the subscriber. Mend the cause, and run the agent again.")
            .in_table(table)
    })
}
