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
//! nothing, and two are never mixed. It needs no second slot, and no stronger lock than any query takes.

mod checks;
mod schema;

use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tracing::info;

use self::checks::{claim_empty, refuse_loop, refuse_other_types, refuse_second_feeder};
use self::schema::Schema;
use super::START_OVER;
use super::destination::{Destination, all_inserted};
use super::distributor::{Article, Distributor, Standing, State, Subscription};
use super::position::{Position, overtaken};
use crate::Failure;
use crate::name::{Quoted, list, shown};

/// Snapshots into one database take turns, since they may need the same schemas and types. "pgcdc" in ASCII.
const TURN: i64 = 0x70_67_63_64_63;

/// Fills the subscriber. `publisher` is a second connection, which holds the snapshot.
pub async fn take(
    distributor: &Distributor,
    publisher: Distributor,
    subscriber: &Client,
    subscription: &Subscription,
    standing: &Standing,
) -> Result<Position, Failure> {
    let started = Instant::now();
    subscriber.batch_execute("BEGIN").await?;
    if !subscriber.query_one("SELECT pg_try_advisory_xact_lock($1)", &[&TURN]).await?.try_get::<_, bool>(0)? {
        info!("waiting for another snapshot into this subscriber");
        subscriber.execute("SELECT pg_advisory_xact_lock($1)", &[&TURN]).await?;
    }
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

    lock_published_tables(publisher.client(), articles).await?;
    let meeting = publisher.meeting(subscription).await?;

    let schema = Schema::read(publisher.client(), &missing).await?;
    schema.create_tables(subscriber).await?;
    refuse_other_types(publisher.client(), subscriber, articles).await?;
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

/// Opens the publisher's transaction. LOCK takes no snapshot, so S is younger than the locks: were it older, a
/// TRUNCATE in between would leave it an empty table. We do not wait long with some of them in hand, or
/// the application could be the one to lose a deadlock.
async fn lock_published_tables(publisher: &Client, articles: &[Article]) -> Result<(), Failure> {
    let tables = list(articles.iter().map(|article| format!("ONLY {}", Quoted::table(&article.table))));
    let begin = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '100ms';
         LOCK {tables} IN ACCESS SHARE MODE; SET LOCAL lock_timeout = 0"
    );
    for attempt in 1.. {
        match publisher.batch_execute(&begin).await.map_err(Failure::from) {
            Ok(()) => break,
            Err(failure) if failure.is(&SqlState::LOCK_NOT_AVAILABLE) => publisher.batch_execute("ROLLBACK").await?,
            Err(failure) if failure.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                return Err(failure
                    .context("publisher")
                    .hint("The agent's role needs SELECT on every published table."));
            }
            Err(failure) => return Err(failure.context("publisher")),
        }
        if attempt == 5 {
            info!("waiting for a transaction that has an exclusive lock on a published table");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn copy(publisher: &Client, subscriber: &Client, article: &Article, options: &str) -> Result<u64, Failure> {
    let columns = list(article.table.columns.iter().map(|column| Quoted::new(&column.name)));
    let copy = format!("COPY {} ({columns})", Quoted::table(&article.table));
    let copied = async {
        let mut rows = pin!(publisher.copy_out(&format!("{copy} TO STDOUT")).await?);
        let mut sink = pin!(subscriber.copy_in::<_, Bytes>(&format!("{copy} FROM STDIN {options}")).await?);
        let mut sent = 0;
        while let Some(row) = rows.try_next().await? {
            sink.feed(row).await?;
            sent += 1;
        }
        all_inserted(sent, sink.finish().await?)
    };
    let table = shown(&article.table);
    copied.await.map_err(|failure| {
        failure
            .context(format_args!("could not copy {table}"))
            .hint("Nothing was changed on the subscriber. Mend the cause, and run the agent again.")
            .in_table(table)
    })
}
