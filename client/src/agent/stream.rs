//! The stream from a queue into a subscriber: one fetch is applied while the next is read.

use std::mem::take;
use std::time::Duration;

use pg_cdc_protocol::segment::Segment;

use super::HEARTBEAT;
use super::apply::Applier;
use super::distributor::{Article, State};
use super::ends::Ends;
use super::queue::QueueReader;
use crate::Failure;

/// How long to wait for the rest of a transaction, or for one that is not yet visible.
const NAP: Duration = Duration::from_millis(100);

pub struct Stream<'c> {
    ends: &'c Ends,
    pub applier: Applier<'c>,
    queue: QueueReader<'c>,
    fetched: Vec<Segment>,
}

impl<'c> Stream<'c> {
    pub fn new(ends: &'c Ends, applier: Applier<'c>) -> Self {
        let queue = QueueReader::after(applier.position().applied_lsn, &ends.distributor, &ends.subscription);
        Self { ends, applier, queue, fetched: Vec::new() }
    }

    /// True where the queue held no more when the step began.
    async fn step(&mut self) -> Result<bool, Failure> {
        let (applied, next) = tokio::join!(self.applier.apply(&self.fetched), self.queue.read());
        self.fetched = applied.and(next)?;
        Ok(self.fetched.is_empty())
    }

    /// Takes a step, and sees any hold through to its commit. True where nothing is left to apply.
    pub async fn advance(&mut self) -> Result<bool, Failure> {
        let is_drained = self.step().await?;
        if !self.applier.is_holding() {
            return Ok(is_drained);
        }
        self.report().await?;
        self.mend().await?;
        Ok(false)
    }

    /// Applies all that committed on the publisher before the call, and stops between two transactions.
    pub async fn catch_up(&mut self) -> Result<(), Failure> {
        let target = self.ends.distributor.wait_for_capture().await?;
        loop {
            let is_drained = self.step().await?;
            match self.applier.reached() {
                Some(reached) if is_drained || reached >= target => return Ok(()),
                None if is_drained => _ = self.ends.distributor.wait_for_news(NAP).await,
                _ => {}
            }
        }
    }

    /// The steps that head `apply/mending.rs`.
    async fn mend(&mut self) -> Result<(), Failure> {
        loop {
            self.catch_up().await?;
            let stale = self.applier.stale();
            if stale.is_empty() {
                break;
            }
            // The publisher may have definitions that the stream has yet to bring.
            let mut articles = self.ends.distributor.articles(&self.ends.subscription).await?;
            articles.retain(|article| stale.iter().any(|&(id, _)| id == article.id));
            if Article::marks(&articles) == stale {
                self.applier.copy(&articles).await?;
            } else {
                tokio::time::sleep(NAP).await;
            }
        }
        self.applier.commit().await
    }

    /// Tells the distributor what has been committed. Articles and notes go first, since people wait on the position.
    pub async fn report(&mut self) -> Result<(), Failure> {
        let (Ends { distributor, subscription, .. }, memory) = (self.ends, &mut *self.applier.memory);
        let latest: std::collections::BTreeMap<_, _> =
            take(&mut memory.reports).into_iter().map(|report| (report.id, report)).collect();
        distributor.note(subscription, &take(&mut memory.notes)).await?;
        distributor.report_articles(subscription, &latest.into_values().collect::<Vec<_>>()).await?;
        distributor.report(subscription, State::Streaming, memory.flushed, take(&mut memory.tally)).await
    }

    /// Returns when there may be more in the queue.
    pub async fn idle(&self) -> Result<(), Failure> {
        let Ends { distributor, subscriber, subscription, .. } = self.ends;
        tokio::select! {
            has_news = distributor.wait_for_news(HEARTBEAT) => {
                // Another agent, one with a wrong address say, may have left its error there.
                if has_news { Ok(()) } else { distributor.report(subscription, State::Idle, self.applier.memory.flushed, Default::default()).await }
            }
            // Nothing is sent to an idle subscriber, so this means that its connection is lost.
            () = subscriber.notified() => subscriber.run("").await,
        }
    }
}
