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
//!
//! A node has other writers. A repair holds them up, and a comparison fails where they may explain a difference.

mod compare;
mod own_columns;

use std::rc::Rc;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::{Article, ArticleReport, Event, Note, SnapshotInfo};
use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_delivery::validation::{Outcome, Report, paused};
use pgcdc_delivery::{Articles, Blocker, Clocks, Delivery, Sink, Source};
use pgcdc_distributor::Snapshot;
use pgcdc_error::retry::despite_races;
use pgcdc_error::{Error, Result, Retry, SqlState};

use self::compare::Comparison;
use crate::connections::Connections;
use crate::position::StoredPosition;
use crate::schema::refuse_overlap;
use crate::sink::PostgresSink;
use crate::two_way::{make_safe, unsent};

/// Compares every article of a subscription, and with `repairs` makes the subscriber's equal.
pub async fn run(mut delivery: Delivery<PostgresSink>, repairs: bool) -> Result<Report> {
    let mut sink = delivery.connect().await?;
    // Between two writers it takes a choice that is on record, which the other direction's is checked against.
    let is_one_way = sink.connections.subscription.conflicts.is_none();
    (delivery.may_overwrite, delivery.uses_lulls) = (repairs && is_one_way, false);
    sink.require_snapshot().await?;
    sink.close().await;
    despite_races(async || {
        delivery.catch_up().await.map_err(|error| error.retry_as(Retry::Never))?;
        attempt(&mut delivery, repairs).await.map_err(|error| match error.transaction() {
            // The delivery that comes next deals with the transaction at fault.
            Some(_) => error.retry_as(Retry::Soon),
            None => error.retry_if(&SqlState::LOCK_NOT_AVAILABLE, Retry::Soon),
        })
    })
    .await
}

async fn attempt(delivery: &mut Delivery<PostgresSink>, repairs: bool) -> Result<Report> {
    let mut sink = delivery.connect().await?;
    let connections @ Connections { subscriber, subscriber_address, subscription, publisher, nodes, .. } =
        &*Rc::clone(&sink.connections);
    let restart = |reason| if subscription.is_paused { paused() } else { Error::restart(reason) };
    let reader = Session::connect(subscriber_address, &[]).await?;

    let position = sink.lock().await?.ok_or_else(|| restart("the subscription was reinitialized"))?;
    refuse_overlap(subscriber, sink.articles(), &sink.articles().live().collect::<Vec<_>>()).await?;
    let state = publisher.state(position.applied_lsn).await?;
    position.check_against(&state, subscription)?;
    if repairs {
        position.refuse_cut_over(subscription)?;
        if let Some(nodes) = nodes {
            make_safe((connections, nodes), &mut sink.replica, &publisher.articles().await?).await?;
        }
    }
    let snapshot = publisher.open_snapshot(None).await?.map_err(Blocker::into_error)?;
    let SnapshotInfo { meeting, articles } = snapshot.as_ref();
    let peers = meeting.peers.clone();
    if !meeting.sees_up_to(position.applied_lsn) {
        return Err(restart("the subscriber has a commit that is not yet visible on the publisher"));
    }
    if articles.iter().any(|article| sink.articles().version(article.id) != Some(article.version)) {
        return Err(restart("a table has been altered"));
    }

    // With the publisher's tables locked, we must not wait long for the subscriber's.
    subscriber.run("SET LOCAL enable_seqscan = off; SET LOCAL lock_timeout = '1s'").await?;
    let mut stream = delivery.stream(publisher, &mut sink, position, state);
    if stream.catch_up_to(meeting.visibility.clone()).await? > 0 && subscription.is_paused {
        return Err(paused());
    }
    subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
    if nodes.is_some() {
        let Clocks { id, vector } = stream.sink().clocks().await?;
        if meeting.peers.ahead_of(&vector, id.as_ref()).is_some() {
            return Err(restart("the publisher has changes of a third node that the subscriber lacks"));
        }
    }
    if !repairs {
        stream.commit().await?;
        keep_state(&reader, stream.sink(), articles).await?;
    }

    let tables = compare_all(
        (&snapshot, connections),
        stream.sink().articles(),
        if repairs { subscriber } else { &reader },
        repairs,
    )
    .await?;
    for (article, table) in articles.iter().zip(&tables).filter(|_| repairs) {
        stream.sink().replica.own_rows.set_count(article.id, Some(table.rows));
    }
    let articles = snapshot.confirm(publisher).await?.articles;
    if let Some(nodes) = nodes.as_ref().filter(|_| !repairs) {
        let differing = articles.iter().zip(&tables).filter(|(_, table)| table.differences > 0);
        let differing: Vec<_> = differing.map(|(article, _)| article.clone()).collect();
        if let Some(article) = unsent((connections, nodes), &differing, &peers).await? {
            return Err(written_meanwhile(article));
        }
    }
    Point::Compared.pass();
    let lsn = stream.commit().await?;

    let report = Report::new(subscription, lsn, tables);
    let reports = articles.iter().zip(&report.tables).map(|(article, table)| ArticleReport {
        id: article.id,
        differences: Some(table.remaining()),
        ..ArticleReport::default()
    });
    let event = if report.tables.iter().any(|table| table.is_repaired) { Event::Repair } else { Event::Validate };
    stream.report_comparison(Note::new(event, report.summary(), Some(lsn)), reports).await?;
    Ok(report)
}

fn written_meanwhile(article: &Article) -> Error {
    let table = article.definition.shown();
    let message = format!("{table} differs, but the subscriber has changes to it that the publisher had yet to get");
    Error::new(&SqlState::OBJECT_IN_USE, message).hint("Run this again while only the publisher writes to that table.")
}

async fn compare_all(
    (snapshot, connections): (&Snapshot, &Connections),
    stored: &Articles,
    subscriber: &Session,
    repairs: bool,
) -> Result<Vec<Outcome>> {
    let articles = &snapshot.as_ref().articles;
    let order: Vec<_> = articles.iter().map(|article| article.id).collect();
    // A repair comes back to its tables, so it lets go of none.
    let readers = snapshot.readers(&connections.publisher, usize::from(!repairs), &order).await?;
    let (reader, mut comparisons, mut tables) = (readers.sessions()[0], Vec::new(), Vec::new());
    for article in articles {
        readers.reach(reader, article.id, false).await?;
        let definition = stored.definition(article.id).unwrap_or(&article.definition);
        let comparison = Comparison::new(snapshot, article, definition, (reader, subscriber)).await?;
        tables.push(
            comparison.run(connections, repairs).await.map_err(|error| error.in_table(article.definition.shown()))?,
        );
        comparisons.push(comparison);
    }
    // A trigger or rule can carry a repair into any table, so only those that were compared after the last are known.
    let in_doubt = tables.iter().rposition(|table| table.is_repaired).map_or(0, |last| last + 1);
    for comparison in &comparisons[..in_doubt] {
        comparison.confirm().await?;
    }
    drop(comparisons);
    readers.end().await.map(|()| tables)
}

/// Opens a transaction that keeps the subscriber as the sink has left it. The locks keep a later TRUNCATE from emptying
/// it.
async fn keep_state(reader: &Session, sink: &PostgresSink, articles: &[Article]) -> Result<()> {
    let tables = articles.iter().map(|article| article.definition.destination().to_string());
    let tables = list(tables.chain(["pgcdc.subscriptions".into()]));
    // It writes only the temporary functions of sandboxes.
    let opening =
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE; SET LOCAL ROLE NONE; SET LOCAL statement_timeout = 0";
    reader.begin_with(&format!("{opening}; SET LOCAL lock_timeout = '1s'; LOCK {tables} IN ACCESS SHARE MODE")).await?;
    match StoredPosition::read(reader, &sink.connections.subscription).await?.zip(sink.stored.as_ref()) {
        Some((seen, stored)) if seen.is_same(stored) => Ok(()),
        _ => Err(Error::restart("an agent was quicker")),
    }
}
