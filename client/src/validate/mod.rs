//! `pgcdc validate`: comparing a subscriber's rows with the publisher's while writes go on.
//!
//! # Why it finds no false difference
//!
//! It acts as an agent. Holding the subscriber's position, it takes a snapshot of the publisher, and applies just
//! the queued transactions which that snapshot sees. The subscriber is then in the very state that the snapshot shows,
//! as it is after a first copy, and its position says so in the same way. A snapshot of the subscriber keeps that
//! state for the comparison, and any other agent goes on meanwhile.
//!
//! A repair must change the rows at that same point, so it keeps the position to its end.

mod compare;
mod own_columns;

use std::fmt;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::Lsn;
use serde::Serialize;
use tokio_postgres::error::SqlState;
use tracing::debug;

use self::compare::{Comparison, Outcome};
use crate::Failure;
use crate::agent::apply::Applier;
use crate::agent::delivery::Delivery;
use crate::agent::distributor::{ArticleReport, Note};
use crate::agent::ends::Ends;
use crate::agent::position::Position;
use crate::agent::schema::Replica;
use crate::agent::snapshot::Reading;
use crate::agent::stream::Stream;
use crate::agent::{Addresses, named};
use crate::name::{list, printable};
use crate::session::Session;

/// How often schema changes, locks or other agents may make it start again.
const TRIES: u32 = 50;

/// What `pgcdc validate` found.
#[derive(Serialize)]
pub struct Report {
    subscription: String,
    /// The point of the stream.
    lsn: Lsn,
    /// Whether the subscriber is equal now, after any repair.
    pub is_equal: bool,
    tables: Vec<Outcome>,
}

/// Compares every article of a subscription, and with `repairs` makes the subscriber's equal.
pub async fn run(addresses: &Addresses, subscription: &str, repairs: bool) -> Result<Report, Failure> {
    let mut delivery = Delivery::new(named(addresses, subscription).await?, addresses);
    delivery.may_overwrite = repairs;
    let ends = delivery.connect().await?;
    ends.require_snapshot().await?;
    ends.close().await;
    let mut tries = 0;
    loop {
        delivery.catch_up().await.map_err(|failure| suggest_repair(failure, repairs))?;
        tries += 1;
        match attempt(&mut delivery, repairs).await {
            Ok(report) => return Ok(report),
            // The delivery that comes next finds the transaction at fault, if there is one.
            Err(failure)
                if tries < TRIES
                    && (failure.sqlstate().starts_with("40")
                        || failure.is(&SqlState::LOCK_NOT_AVAILABLE)
                        || failure.transaction().is_some()) =>
            {
                debug!("starting again: {failure}");
                tokio::time::sleep(std::time::Duration::from_millis(10) * tries).await;
            }
            Err(failure) => return Err(failure),
        }
    }
}

fn suggest_repair(failure: Failure, repairs: bool) -> Failure {
    if repairs || !failure.is_conflict() {
        return failure;
    }
    let hint =
        format!("pgcdc validate --repair mends this row and all others. {}", failure.own_hint().unwrap_or_default());
    failure.with_only_hint(hint)
}

async fn attempt(delivery: &mut Delivery, repairs: bool) -> Result<Report, Failure> {
    let ends = delivery.connect().await?;
    let Ends { subscriber, subscription, distributor, .. } = &ends;
    let paused = || {
        Failure::new(
            &SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            "the subscription is paused, and the subscriber is behind",
        )
        .hint("Resume it with cdc.resume_subscription(): the two can be compared only at one point of the stream.")
    };
    let restart = |reason| if subscription.is_paused { paused() } else { Failure::again(reason) };
    let onlooker = Session::connect(&ends.subscriber_address, &[]).await?;

    subscriber.begin().await?;
    let position =
        Position::seize(subscriber, subscription).await?.filter(|position| position.epoch == subscription.epoch);
    let position = position.ok_or_else(|| restart("the subscription was reinitialized"))?;
    let replica = Replica::read(subscriber, subscription).await?;
    let fed: Vec<_> = replica.articles().into_iter().filter_map(|id| Some((id, replica.definition(id)?))).collect();
    replica.refuse_overlap(&ends, &fed).await?;
    let standing = distributor.standing(subscription, position.applied_lsn).await?;
    position.check_against(&standing)?;
    if repairs {
        position.refuse_cut_over()?;
    }
    let reading = Reading::open(&ends, None).await?;
    if !reading.meeting.sees_up_to(position.applied_lsn) {
        return Err(restart("the subscriber has a commit that is not yet visible on the publisher"));
    }
    if reading.articles.iter().any(|article| replica.version(article.id) != Some(article.version)) {
        return Err(restart("a table has been altered"));
    }

    // With the publisher's tables locked, we must not wait long for the subscriber's.
    subscriber.run("SET LOCAL enable_seqscan = off; SET LOCAL lock_timeout = '1s'").await?;
    let mut stream = Stream::new(&ends, Applier::new(&ends, &mut delivery.memory, position, replica, standing));
    stream.applier.limit_to(reading.meeting.sight.clone());
    stream.catch_up().await?;
    if subscription.is_paused && stream.applier.uncommitted_commands() > 0 {
        return Err(paused());
    }
    subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
    if !repairs {
        stream.applier.commit().await?;
        look_on(&onlooker, &ends, &reading, stream.applier.position()).await?;
    }

    let tables = compare_all(&reading, if repairs { subscriber } else { &onlooker }, repairs).await?;
    for (article, table) in reading.articles.iter().zip(&tables).filter(|_| repairs) {
        stream.applier.note_repair(article.id, table.rows);
    }
    reading.confirm(&ends).await?;
    reading.end().await?;
    Point::Compared.pass();
    stream.applier.commit().await?;

    let report = Report {
        subscription: subscription.name.clone(),
        lsn: stream.applier.position().applied_lsn,
        is_equal: tables.iter().all(|table| table.remaining() == 0),
        tables,
    };
    let memory = &mut *stream.applier.memory;
    let reports = reading.articles.iter().zip(&report.tables);
    memory.reports.extend(reports.map(|(article, table)| ArticleReport {
        differences: Some(table.remaining()),
        ..ArticleReport::new(article.id, "streaming")
    }));
    let event = if report.tables.iter().any(|table| table.is_repaired) { "repair" } else { "validate" };
    memory.notes.push(Note::new(event, report.summary(), Some(report.lsn)));
    stream.report().await?;
    Ok(report)
}

async fn compare_all(reading: &Reading, subscriber: &Session, repairs: bool) -> Result<Vec<Outcome>, Failure> {
    let (mut comparisons, mut tables) = (Vec::new(), Vec::new());
    for article in &reading.articles {
        let comparison = Comparison::new(reading, article, subscriber).await?;
        tables.push(comparison.run(repairs).await.map_err(|failure| failure.in_table(article.definition.shown()))?);
        comparisons.push(comparison);
    }
    // A trigger or rule can carry a repair into any table, so only those that were compared after the last are known.
    let in_doubt = tables.iter().rposition(|table| table.is_repaired).map_or(0, |last| last + 1);
    for comparison in &comparisons[..in_doubt] {
        comparison.confirm().await?;
    }
    Ok(tables)
}

/// Opens a transaction that keeps the subscriber as it is at `position`. The locks keep a later TRUNCATE from emptying it.
async fn look_on(onlooker: &Session, ends: &Ends, reading: &Reading, position: &Position) -> Result<(), Failure> {
    let tables = list(
        reading
            .articles
            .iter()
            .map(|article| article.definition.destination().to_string())
            .chain(["pgcdc.subscriptions".into()]),
    );
    // It writes only the temporary functions of sandboxes.
    let opening =
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE; SET LOCAL ROLE NONE; SET LOCAL statement_timeout = 0";
    onlooker
        .begin_with(&format!("{opening}; SET LOCAL lock_timeout = '1s'; LOCK {tables} IN ACCESS SHARE MODE"))
        .await?;
    match Position::read(onlooker, &ends.subscription).await? {
        Some(seen) if seen.is_same(position) => Ok(()),
        _ => Err(Failure::again("an agent was quicker")),
    }
}

impl Report {
    fn summary(&self) -> String {
        let differing: Vec<_> = self.tables.iter().filter(|table| table.differences > 0).collect();
        let (rows, differences) = (
            self.tables.iter().map(|table| table.rows).sum::<u64>(),
            differing.iter().map(|table| table.differences).sum::<u64>(),
        );
        match (differences, self.is_equal) {
            (0, _) => format!("All {rows} rows of {} tables are equal at {}.", self.tables.len(), self.lsn),
            (_, true) => format!(
                "Repaired {differences} rows of {} at {}. All are equal now.",
                list(differing.iter().map(|table| &table.table)),
                self.lsn
            ),
            (_, false) => format!(
                "{differences} rows differ in {} at {}.",
                list(differing.iter().map(|table| &table.table)),
                self.lsn
            ),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables.iter().try_for_each(|table| write!(f, "{table}"))?;
        writeln!(f, "{}", printable(&self.summary()))?;
        if self.is_equal {
            Ok(())
        } else {
            writeln!(f, "Run it again with --repair to give the subscriber the publisher's rows.")
        }
    }
}
