//! The snapshot: a subscriber's first copy of the published tables.
//!
//! # Why it meets the stream exactly
//!
//! All tables are read under one MVCC snapshot, S. A transaction's rows are in the copy if and only if S
//! sees it. The subscriber keeps S, and of the stream it applies just the transactions that S does not see.
//!
//! No LSN can stand in for S. A commit is in the WAL before it is visible, for as long as it waits for a
//! standby, so S may miss a transaction and see one that was logged later. Applying the first after the
//! second is safe: it still held its locks, so the second touched none of its rows.
//!
//! It remains that the queue holds every transaction that S misses. The publication was made under locks
//! that waited for all earlier writers, so those are visible and all later ones are queued. And cleanup
//! never passes a transaction that is not yet visible, which is also where the stream starts.
//!
//! The subscriber gets tables, rows and position in one transaction, so an interrupted snapshot leaves
//! nothing that a reader can see, and two are never mixed. It needs no second slot, and no stronger lock than any query
//! takes.

use std::time::{Duration, Instant};

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::{
    Article, ArticleReport, ArticleStatus, Clock, CopyRequests, DeliveryReport, DeliveryStatus, Event, Note,
    SnapshotInfo, Tally, VersionVector,
};
use pg_cdc_protocol::{ArticleId, Lsn};
use pgcdc_error::{Error, Result, SqlState};
use tracing::info;

use crate::position::{Feeder, Position, overtaken};
use crate::sink::{Loaded, Sink};
use crate::source::{Blocker, Source};

const RETRY_AFTER: Duration = Duration::from_millis(100);

/// Fills the subscriber, or replaces what it had under an earlier epoch.
pub async fn take<K: Sink>(source: &K::Source, sink: &mut K) -> Result<()> {
    let (started, state, epoch) = (Instant::now(), source.state(Lsn(0)).await?, &source.subscription().epoch);
    match (sink.begin_snapshot().await?, state.acknowledged_lsn) {
        (Some(position), _) if position.epoch == *epoch => return Err(overtaken()),
        (Some(position), None) => position.refuse_other_publisher(source).await?,
        (None, None) => {}
        // No new snapshot was asked for here. So it may have been on a successor, whose rows we must not replace.
        (Some(_), Some(lsn)) => {
            let hint = "Another copy of the publisher has taken it over, or it has been restored. \
                        If this publisher has been replaced, stop its agent.";
            return Err(unknown_subscriber(lsn, "is from another snapshot", hint));
        }
        (None, Some(lsn)) => {
            let hint = "Check the subscriber's address. Or another publisher has taken it over.";
            return Err(unknown_subscriber(lsn, "has no record of it", hint));
        }
    }
    Point::SnapshotBegun.pass();
    let (status, tally) = (DeliveryStatus::Snapshot, Tally::default());
    source.report(&DeliveryReport { epoch, state: status, error: None, applied_lsn: None, tally }).await?;

    let (meeting, message, report) = match state.origin {
        Some(SnapshotInfo { mut meeting, articles }) => {
            sink.assume(&articles, &state.requests).await?;
            // A node that has been copied from a third one knows better what it has.
            if let Some(lsn) = sink.copies_reach().await? {
                (meeting.start_lsn, meeting.visibility) = (lsn.min(meeting.start_lsn), Default::default());
                meeting.mark = source.state(meeting.start_lsn).await?.mark.unwrap_or_default();
            }
            (meeting, format!("took the rows of {} tables on trust", articles.len()), None)
        }
        None => {
            let articles = source.articles().await?;
            let Loaded { meeting, rows, report } = copy(source, sink, &articles, &state.requests, None).await?;
            let (rows, tables, time) = (rows.values().sum::<u64>(), articles.len(), started.elapsed());
            (meeting, format!("copied {rows} rows of {tables} tables in {time:.1?}"), Some(report))
        }
    };
    let position = Position {
        epoch: epoch.clone(),
        applied_lsn: meeting.start_lsn,
        mark: meeting.mark,
        visibility: meeting.visibility,
        snapshot_id: source.record_snapshot().await?,
        feeder: Feeder { publisher: Some(state.publisher), ..Feeder::default() },
        // The subscriber need not wait for what it starts with.
        seen: VersionVector(meeting.peers.0.into_iter().map(|clock| Clock { last_lsn: Lsn(0), ..clock }).collect()),
    };
    sink.commit(&position).await?;
    info!("{message}");
    source.note(&[Note { copy: report, ..Note::new(Event::Snapshot, message, None) }]).await
}

fn unknown_subscriber(delivered: Lsn, problem: &str, hint: &str) -> Error {
    let message = format!("the subscription was delivered up to {delivered}, but this subscriber {problem}");
    Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint).needing_snapshot()
}

/// Has the sink copy `articles` in its open transaction.
///
/// For a first snapshot they must still be all of the publication. In the midst of the stream they are some, and the
/// snapshot must see all that the stream has `reached`, since their changes up to there were left out.
pub async fn copy<K: Sink>(
    source: &K::Source,
    sink: &mut K,
    articles: &[Article],
    requests: &CopyRequests,
    reached: Option<Lsn>,
) -> Result<Loaded> {
    let ids: Vec<_> = articles.iter().map(|article| article.id).collect();
    let reports = ids.iter().map(|&id| ArticleReport { id, state: ArticleStatus::Copying, ..ArticleReport::default() });
    source.report_articles(&reports.collect::<Vec<_>>()).await?;
    let snapshot = async {
        let snapshot = await_snapshot(source, reached.map(|_| &ids[..]), reached.unwrap_or_default()).await?;
        if Article::versions(&snapshot.as_ref().articles) != Article::versions(articles) {
            return Err(Error::restart("an article has changed while its table was being prepared"));
        }
        Ok(snapshot)
    };
    sink.copy(articles, requests, snapshot).await
}

/// Waits, and says so: for the publisher's locks, and for a snapshot that sees all that is queued up to `lsn`.
async fn await_snapshot<S: Source>(source: &S, wanted: Option<&[ArticleId]>, lsn: Lsn) -> Result<S::Snapshot> {
    let (mut tries, mut reported) = (0, None);
    loop {
        tries += 1;
        let blocker = match source.open_snapshot(wanted).await? {
            Ok(snapshot) if snapshot.as_ref().meeting.sees_up_to(lsn) => {
                if reported.is_some() {
                    source.report_blocker(None).await?;
                }
                return Ok(snapshot);
            }
            Ok(_) => "a commit that is in the WAL but not yet visible on the publisher".into(),
            Err(Blocker(blocker)) => blocker,
        };
        if tries >= 4 && reported.as_ref() != Some(&blocker) {
            info!("waiting for {blocker}");
            source.report_blocker(Some(reported.insert(blocker))).await?;
        }
        tokio::time::sleep(RETRY_AFTER * tries.min(5)).await;
    }
}
