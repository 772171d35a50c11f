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
//! nothing that a reader can see, and two are never mixed. It needs no second slot, and no stronger lock than any query takes.

mod loading;
mod reading;
mod remote;
mod staging;

use std::collections::HashMap;
use std::time::Instant;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::{ArticleId, Lsn};
use tokio_postgres::error::SqlState;
use tracing::info;

pub use self::reading::Reading;
pub use self::staging::Staged;
use super::distributor::{Article, ArticleReport, Meeting, Moment, Note, Standing, State, Tally};
use super::ends::Ends;
use super::position::{Position, overtaken};
use super::schema::{Definition, Purpose, Replica, refuse_loop, refuse_other_publisher};
use crate::Failure;
use crate::copy::Report;
use crate::session::Session;

/// Copies into one database take turns, since they may need the same schemas and types. "pgcdc" in ASCII.
const TURN: i64 = 0x70_67_63_64_63;

/// Fills the subscriber, or replaces what it had under an earlier epoch.
pub async fn take(ends: &Ends, standing: &Standing) -> Result<(), Failure> {
    let Ends { subscriber, subscription, distributor, .. } = ends;
    let started = Instant::now();
    subscriber.begin().await?;
    wait_for_turn(subscriber).await?;
    let mut replica = match (Position::seize(subscriber, subscription).await?, standing.acknowledged_lsn) {
        (Some(position), _) if position.epoch == subscription.epoch => return Err(overtaken()),
        (Some(position), None) => {
            refuse_other_publisher(ends, &position).await?;
            Replica::read(subscriber, subscription).await?
        }
        (None, None) => Replica::default(),
        // No new snapshot was asked for here. So it may have been on a successor, whose rows we must not replace.
        (Some(_), Some(lsn)) => {
            let hint = "Another copy of the publisher has taken it over, or it has been restored. \
                        If this publisher has been replaced, stop its agent.";
            return Err(unknown_subscriber(lsn, "is from another snapshot", hint));
        }
        (None, Some(lsn)) => {
            return Err(unknown_subscriber(
                lsn,
                "has no record of it",
                "Check the subscriber's address. Or another publisher has taken it over.",
            ));
        }
    };
    distributor.report(subscription, State::Snapshot, None, Tally::default()).await?;
    Position::prepare(subscriber).await?;

    let mut copy = None;
    let message = match &standing.origin {
        Some(Moment { meeting, articles }) => {
            let witness = distributor.witness(subscription).await?;
            Position::create(subscriber, subscription, &standing.publisher, meeting, &witness).await?;
            replica.claim(ends, &wanted(articles), Purpose::Trust, &standing.requests).await?;
            format!("took the rows of {} tables on trust", articles.len())
        }
        None => {
            let articles = distributor.articles(subscription).await?;
            refuse_loop(ends, &articles.iter().map(|article| &article.definition).collect::<Vec<_>>()).await?;
            for id in replica.articles().into_iter().filter(|&id| articles.iter().all(|article| article.id != id)) {
                replica.release(subscriber, id).await?;
            }
            let (meeting, rows, report) =
                load(ends, &mut replica, &articles, Purpose::Snapshot, &standing.requests).await?;
            copy = Some(report);
            let witness = distributor.witness(subscription).await?;
            Position::create(subscriber, subscription, &standing.publisher, &meeting, &witness).await?;
            format!(
                "copied {} rows of {} tables in {:.1?}",
                rows.values().sum::<u64>(),
                articles.len(),
                started.elapsed()
            )
        }
    };
    replica.settle(ends, false).await?;
    replica.own_rows.store_counts(ends).await?;
    Point::SnapshotLoaded.pass();
    subscriber.commit().await?;
    ends.staged.clear();
    info!("{message}");
    distributor.note(subscription, &[Note { copy, ..Note::new("snapshot", message, None) }]).await
}

fn unknown_subscriber(delivered: Lsn, problem: &str, hint: &str) -> Failure {
    let message = format!("the subscription was delivered up to {delivered}, but this subscriber {problem}");
    Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint).needing_snapshot()
}

pub async fn wait_for_turn(subscriber: &Session) -> Result<(), Failure> {
    if !subscriber.read(&format!("SELECT to_json(pg_try_advisory_xact_lock({TURN}))"), &[]).await? {
        info!("waiting for another copy into this subscriber");
        subscriber.run(&format!("SELECT pg_advisory_xact_lock({TURN})")).await?;
    }
    Ok(())
}

fn wanted(articles: &[Article]) -> Vec<(ArticleId, u32, &Definition)> {
    articles.iter().map(|article| (article.id, article.version, &article.definition)).collect()
}

/// Gives the subscriber these articles in its open transaction. It returns where that meets the stream, and their row counts.
///
/// The subscriber's locks come first. Were we to wait for one of its readers with the publisher's in hand, the
/// application's DDL would wait for that reader too, and its writes behind that DDL.
pub async fn load(
    ends: &Ends,
    replica: &mut Replica,
    articles: &[Article],
    purpose: Purpose,
    requests: &HashMap<ArticleId, String>,
) -> Result<(Meeting, HashMap<ArticleId, u64>, Report), Failure> {
    let reports: Vec<_> = articles.iter().map(|article| ArticleReport::new(article.id, "copying")).collect();
    ends.distributor.report_articles(&ends.subscription, &reports).await?;
    // The stream does not name the rows of a partition that has gone.
    for article in articles.iter().filter(|article| article.leaves.is_some()) {
        replica.own_rows.expect_removals(article.id);
    }
    let claims = replica.claim(ends, &wanted(articles), purpose, requests).await?;

    let ids: Vec<_> = articles.iter().map(|article| article.id).collect();
    let reading = match purpose {
        Purpose::Copy(reached) => Reading::await_at(ends, Some(&ids), reached).await?,
        Purpose::Snapshot | Purpose::Trust => Reading::await_at(ends, None, Lsn(0)).await?,
    };
    if Article::marks(&reading.articles) != Article::marks(articles) {
        return Err(Failure::again("an article has changed while its table was being prepared"));
    }

    let loaded = loading::load(ends, &reading, &claims).await;
    let loaded = reading.confirm(ends).await.and(loaded)?;
    for claim in &claims {
        replica.finish(&ends.subscriber, claim, loaded.rows.get(&claim.id).copied(), requests).await?;
    }
    let report = loaded.report(ends, articles);
    Ok((reading.meeting, loaded.rows, report))
}
