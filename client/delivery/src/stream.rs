//! The stream from a queue into a sink: a large fetch is applied while the next is read.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::Duration;

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{Article, ArticleReport, DeliveryReport, DeliveryStatus, Note, Visibility};
use pg_cdc_protocol::segment::Segment;
use pgcdc_error::{Error, Result};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::apply::Applier;
use crate::authors::Authors;
use crate::queue::QueueReader;
use crate::sink::Sink;
use crate::source::Source;
use crate::tracker::{Memory, Open, Tracker};

/// Notifications wake the agent. This only keeps it visible as alive, and finds a connection that is dead.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// How long to wait for the rest of a transaction, or for a definition that is not yet queued.
const NAP: Duration = Duration::from_millis(100);

/// After less than this, the next fetch is not read ahead, and so has all that has come meanwhile.
const READ_AHEAD_BYTES: usize = 256 << 10;

/// A sink that is being fed.
pub struct Stream<'a, K: Sink> {
    pub(crate) applier: Applier<'a, K>,
    queue: QueueReader<'a, K::Source>,
    fetched: Vec<Segment>,
    /// The position in this stream's last report.
    reported: Option<Lsn>,
}

impl<'a, K: Sink> Stream<'a, K> {
    pub(crate) fn new(source: &'a K::Source, sink: &'a mut K, tracker: &'a mut Tracker) -> Self {
        let queue = QueueReader::after(tracker.position.applied_lsn, source);
        let applier = Applier {
            source,
            sink,
            tracker,
            ahead: None,
            has_committed: false,
            is_leisurely: false,
            next_flush: Instant::now(),
        };
        Self { applier, queue, fetched: Vec::new(), reported: None }
    }

    /// Starts a resync of the articles that `cdc.reinitialize_subscription()` has named.
    pub(crate) async fn take_requests(&mut self) -> Result<()> {
        self.applier.find_archives();
        let Applier { sink, tracker, .. } = &self.applier;
        let (articles, requests) = (sink.articles(), &tracker.state.requests);
        let asked = requests.keys().filter(|&&id| articles.awaits_copy(id, requests));
        let asked: BTreeMap<_, _> = asked.map(|&id| (id, String::from("it was reinitialized"))).collect();
        if self.applier.tracker.node.is_some() {
            self.applier.tracker.memory.copies.insert(Lsn(0), asked);
            return self.applier.copy_at_once(Lsn(0)).await;
        }
        for (id, reason) in asked {
            self.applier.begin().await?;
            self.applier.tracker.mark_stale(id, &reason)?;
        }
        Ok(())
    }

    /// True where the queue held no more when the step began.
    async fn step(&mut self) -> Result<bool> {
        let segments =
            if self.fetched.is_empty() { self.queue.read(K::RUN_BYTES).await? } else { take(&mut self.fetched) };
        if segments.iter().map(Segment::size).sum::<usize>() < READ_AHEAD_BYTES {
            return self.applier.apply(&segments).await.map(|()| segments.is_empty());
        }
        let (applied, next) = tokio::join!(self.applier.apply(&segments), self.queue.read(K::RUN_BYTES));
        self.fetched = applied.and(next)?;
        Ok(self.fetched.is_empty())
    }

    /// False where all has been applied that is known of.
    pub(crate) fn may_have_more(&self) -> bool {
        !self.fetched.is_empty() || self.queue.may_have_more()
    }

    /// Takes a step, and sees any resync through to its commit. True where nothing is left to apply.
    pub(crate) async fn advance(&mut self) -> Result<bool> {
        let is_drained = self.step().await?;
        if self.applier.tracker.resync.is_none() {
            return Ok(is_drained);
        }
        self.report().await?;
        self.resync().await.map(|()| false)
    }

    /// Applies all that is queued up to `target`, and stops between two transactions.
    async fn catch_up(&mut self, target: Lsn) -> Result<()> {
        loop {
            let is_drained = self.step().await?;
            match self.applier.tracker.reached() {
                Some(reached) if is_drained || reached >= target => return Ok(()),
                None if is_drained => timeout(NAP, self.applier.source.wait_for_segments()).await.unwrap_or(Ok(()))?,
                _ => {}
            }
        }
    }

    /// The steps that head `resync.rs`.
    async fn resync(&mut self) -> Result<()> {
        loop {
            self.catch_up(self.applier.source.wait_for_capture().await?).await?;
            let Applier { source, sink, tracker, .. } = &self.applier;
            let stale: Vec<_> = tracker.resync.iter().flat_map(|resync| resync.versions(sink.articles())).collect();
            if stale.is_empty() {
                return self.applier.commit().await;
            }
            // The publisher may have definitions that the stream has yet to bring.
            let mut articles = source.articles().await?;
            articles.retain(|article| stale.iter().any(|&(id, _)| id == article.id));
            if Article::versions(&articles) == stale {
                self.applier.copy(&mut articles).await?;
            } else {
                sleep(NAP).await;
            }
        }
    }

    /// For a comparison: brings the sink to the very state that a snapshot shows, and returns how many commands that
    /// took. The sink must have a transaction open in which nobody else can move its position. It is left open.
    pub async fn catch_up_to(&mut self, snapshot: Visibility) -> Result<u64> {
        let mut open = Open::default();
        open.authors = Authors::Unknown;
        (self.applier.tracker.limit, self.applier.tracker.open) = (Some(snapshot), Some(open));
        // The caller will want to look at that state before an agent has moved on.
        (self.applier.is_leisurely, self.applier.next_flush) = (true, Instant::now() + HEARTBEAT);
        // A remote log reader may be waiting for the locks of that snapshot.
        let captured = timeout(2 * HEARTBEAT, self.applier.source.wait_for_capture()).await;
        self.catch_up(captured.map_err(|_| Error::restart("the log reader has not caught up"))??).await?;
        Ok(self.applier.tracker.open.as_ref().map_or(0, |open| open.tally.commands))
    }

    /// Commits that transaction, unless this has been done. It returns the subscriber's position.
    pub async fn commit(&mut self) -> Result<Lsn> {
        self.applier.commit().await.map(|()| self.applier.tracker.position.applied_lsn)
    }

    /// The sink.
    pub fn sink(&mut self) -> &mut K {
        self.applier.sink
    }

    /// Tells the distributor of a comparison, with all else that has been committed.
    pub async fn report_comparison(&mut self, note: Note, reports: impl Iterator<Item = ArticleReport>) -> Result<()> {
        self.applier.tracker.memory.notes.push(note);
        self.applier.tracker.memory.reports.extend(reports);
        self.applier.flush().await?;
        self.report().await
    }

    /// Reports, unless the last report says all.
    pub(crate) async fn report_news(&mut self) -> Result<()> {
        let Memory { flushed, notes, .. } = &self.applier.tracker.memory;
        if self.reported == *flushed && notes.is_empty() { Ok(()) } else { self.report().await }
    }

    async fn report(&mut self) -> Result<()> {
        self.reported = self.applier.tracker.memory.flushed;
        report(self.applier.source, &mut self.applier.tracker.memory, DeliveryStatus::Streaming, None).await
    }

    /// Returns when there may be more in the queue. Meanwhile it reports the last commits, once that is due.
    pub(crate) async fn idle(&mut self) -> Result<()> {
        loop {
            let Applier { source, sink, tracker, next_flush, .. } = &mut self.applier;
            let may_flush = tracker.memory.unflushed.is_some() && tracker.open.is_none();
            tokio::select! {
                biased;
                outcome = source.wait_for_segments() => return outcome,
                outcome = sink.idle() => return outcome,
                _ = timeout_at(*next_flush, source.awaited()), if may_flush => {}
                // Another agent, one with a wrong address say, may have left its error there.
                () = sleep(HEARTBEAT) => return report(*source, &mut tracker.memory, DeliveryStatus::Idle, None).await,
            }
            self.applier.flush().await?;
            self.report().await?;
        }
    }
}

/// Tells the distributor what has been committed. Notes and articles go first, since people wait on the position.
pub async fn report(
    source: &impl Source,
    memory: &mut Memory,
    state: DeliveryStatus,
    error: Option<&Error>,
) -> Result<()> {
    let latest: BTreeMap<_, _> = take(&mut memory.reports).into_iter().map(|report| (report.id, report)).collect();
    source.note(&take(&mut memory.notes)).await?;
    source.report_articles(&latest.into_values().collect::<Vec<_>>()).await?;
    let (epoch, error, tally) = (&source.subscription().epoch, error.map(Error::report), take(&mut memory.tally));
    source.report(&DeliveryReport { epoch, state, error, applied_lsn: memory.flushed, tally }).await
}
