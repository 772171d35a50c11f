//! One subscription's delivery: attempt after attempt, each from the position that the subscriber holds.

use std::mem::take;
use std::rc::Rc;

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{DeliveryStatus, Event, Note, Subscription, SubscriptionState};
use pgcdc_error::retry::Retries;
use pgcdc_error::{Error, Result, changes_missing};
use tokio::sync::watch;
use tracing::{Instrument, debug, info, info_span, warn};

use crate::advice::advise;
use crate::ahead::Ahead;
use crate::apply::{Applier, flush};
use crate::position::{Position, overtaken};
use crate::sink::Sink;
use crate::snapshot;
use crate::source::Source;
use crate::stream::{Stream, report};
use crate::tracker::Tracker;

/// When a delivery is done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// It goes on until it is stopped.
    Never,
    /// Soon: the log reader is catching up.
    Unknown,
    /// At this transaction or the end of the queue, whichever comes first.
    Until(Lsn),
}

/// The delivery of one subscription to a sink of kind `K`.
pub struct Delivery<K: Sink> {
    subscription: Subscription,
    distributor: <K::Source as Source>::Address,
    subscriber: Rc<K::Subscriber>,
    /// For `validate --repair`: a conflict is not for a person to decide.
    pub may_overwrite: bool,
    /// False for a command that has no time for [`Sink::use_lull`].
    pub uses_lulls: bool,
    tracker: Tracker,
    /// The subscriber's position when the queue was last found to lack what follows.
    missing_after: Option<Option<Lsn>>,
}

impl<K: Sink> Delivery<K> {
    /// It connects to neither end yet.
    pub fn new(
        subscription: Subscription,
        distributor: <K::Source as Source>::Address,
        subscriber: K::Subscriber,
    ) -> Self {
        let tracker = Tracker::default();
        Self {
            subscription,
            distributor,
            subscriber: Rc::new(subscriber),
            may_overwrite: false,
            uses_lulls: true,
            tracker,
            missing_after: None,
        }
    }

    /// Delivers all that has committed so far.
    pub async fn catch_up(&mut self) -> Result<()> {
        let source = K::Source::connect(&self.distributor, &self.subscription).await?;
        let goal = Goal::Until(source.wait_for_capture().await?);
        source.close().await;
        self.run(watch::channel(goal).1).await
    }

    /// Returns at the goal, or when the subscription is paused. An error has been recorded on the distributor.
    pub async fn run(&mut self, mut goal: watch::Receiver<Goal>) -> Result<()> {
        let span = info_span!("subscription", name = self.subscription.name);
        let mut retries = Retries::default();
        async {
            while let Err(error) = self.attempt(&mut goal, &mut retries).await {
                let error = self.reconsider(error);
                if retries.absorb(&error, self.tracker.memory.flushed).await {
                    continue;
                }
                let (error, name) = (self.record(error).await, &self.subscription.name);
                if !error.is_transient() {
                    return Err(error.context(format_args!("subscription {name:?} has stopped")));
                }
                let is_awaited = *goal.borrow() != Goal::Never;
                let waited = retries.wait_out(error, is_awaited).await;
                waited.map_err(|error| error.context(format_args!("subscription {name:?}")))?;
            }
            Ok(())
        }
        .instrument(span)
        .await
    }

    /// The same, but it also returns at `stop`, wherever it is.
    pub async fn run_until(mut self, goal: watch::Receiver<Goal>, stop: impl Future<Output = ()>) -> Result<()> {
        tokio::select! {
            biased;
            () = stop => {}
            outcome = self.run(goal) => return outcome,
        }
        K::clean_up(&self.subscriber).await;
        if self.flush_anew().await {
            self.tell(K::Source::connect(&self.distributor, &self.subscription).await, DeliveryStatus::Idle, None)
                .await;
        }
        Ok(())
    }

    /// For a delivery that ends, so that its last report has all that the subscriber does. True if that is more.
    async fn flush_anew(&mut self) -> bool {
        if self.tracker.memory.unflushed.is_none() {
            return false;
        }
        let flushed = async {
            let source = Rc::new(K::Source::connect(&self.distributor, &self.subscription).await?);
            let mut sink = K::connect(&self.subscriber, source).await?;
            flush(&mut sink, &mut self.tracker.memory).await?;
            sink.close().await;
            Ok::<_, Error>(())
        };
        flushed.await.inspect_err(|cause| debug!("could not flush the subscriber: {cause}")).is_ok()
    }

    /// Turns an error into a restart where the next attempt may find things otherwise.
    fn reconsider(&mut self, error: Error) -> Error {
        let memory = &mut self.tracker.memory;
        if error.is(&changes_missing()) && self.missing_after.replace(memory.flushed) != Some(memory.flushed) {
            return Error::restart(format!("another agent may have delivered it: {error}"));
        } else if !(self.may_overwrite && error.is_conflict()) || memory.overwrites_all {
            return error;
        }
        warn!("{error:#}");
        let message = "A repair met a conflict, and lets the publisher's rows win from here to its end.";
        memory.notes.push(Note::new(Event::Repair, message.into(), error.transaction()));
        memory.overwrites_all = true;
        Error::restart(message)
    }

    /// Tells the distributor of an error, on a new connection since the attempt's own may be what failed.
    /// It returns the error with its advice.
    async fn record(&mut self, mut error: Error) -> Error {
        let source = K::Source::connect(&self.distributor, &self.subscription).await;
        let mut state = DeliveryStatus::Retrying;
        if !error.is_transient() {
            let articles = if let Ok(source) = &source { source.articles().await.ok() } else { None };
            error = advise(error, &self.subscription, &articles.unwrap_or_default());
            state = DeliveryStatus::Stopped;
            self.flush_anew().await;
        }
        self.tell(source, state, Some(&error)).await;
        error
    }

    async fn tell(&mut self, source: Result<K::Source>, state: DeliveryStatus, error: Option<&Error>) {
        let told = async {
            let source = source?;
            report(&source, &mut self.tracker.memory, state, error).await?;
            source.close().await;
            Ok::<_, Error>(())
        };
        told.await.unwrap_or_else(|cause| debug!("could not tell the distributor: {cause}"));
    }

    /// Connects to the distributor, and takes the subscription as it is now.
    async fn connect_source(&mut self) -> Result<Rc<K::Source>> {
        let mut source = K::Source::connect(&self.distributor, &self.subscription).await?;
        source.refresh().await?;
        if source.subscription().epoch != self.subscription.epoch {
            self.tracker = Tracker::default();
        }
        self.subscription = source.subscription().clone();
        // That raises the reason, which must not wait for a subscriber that is down.
        if self.subscription.state == DeliveryStatus::Expired {
            source.state(Lsn(0)).await?;
        }
        Ok(Rc::new(source))
    }

    /// For a command that works on the subscriber by itself.
    pub async fn connect(&mut self) -> Result<K> {
        let source = self.connect_source().await?;
        K::connect(&self.subscriber, source).await
    }

    /// The stream into a sink that is at `position`, which has been checked against `state`.
    pub fn stream<'a>(
        &'a mut self,
        source: &'a K::Source,
        sink: &'a mut K,
        position: Position,
        state: SubscriptionState,
    ) -> Stream<'a, K> {
        let (node, seen) = (sink.is_node().then(Default::default), Rc::new(position.seen.clone()));
        self.tracker =
            Tracker { memory: take(&mut self.tracker.memory), position, state, node, seen, ..Tracker::default() };
        // Whoever has committed the position may have ended before it was flushed.
        let Tracker { memory, position, state, .. } = &mut self.tracker;
        memory.flushed = state.acknowledged_lsn.min(Some(position.applied_lsn));
        let kept = memory.unflushed.take().filter(|(ours, _)| ours.applied_lsn <= position.applied_lsn);
        if kept.is_some() || memory.flushed != Some(position.applied_lsn) {
            memory.unflushed = Some((position.clone(), kept.map(|(_, tally)| tally).unwrap_or_default()));
        }
        Stream::new(source, sink, &mut self.tracker)
    }

    async fn attempt(&mut self, goal: &mut watch::Receiver<Goal>, retries: &mut Retries) -> Result<()> {
        let source = self.connect_source().await?;
        if self.subscription.is_paused {
            info!("it is paused, until cdc.resume_subscription() is called");
            return Ok(());
        }
        let mut sink = K::connect(&self.subscriber, Rc::clone(&source)).await?;
        let (watch, ahead, subscriber) = (sink.watch(), Ahead::new(), Rc::clone(&self.subscriber));
        let runs_on = *goal.borrow() == Goal::Never;
        let delivered = tokio::select! {
            delivered = self.deliver(&source, (&mut sink, &ahead), goal, retries) => delivered,
            never = watch => match never {},
            never = ahead.run(&source, &subscriber), if runs_on => match never {},
        };
        drop(ahead);
        if delivered.is_err() {
            drop((sink, source));
            K::clean_up(&self.subscriber).await;
            return delivered;
        }
        info!("delivered up to {}", self.tracker.memory.flushed.unwrap_or_default());
        sink.close().await;
        if let Some(source) = Rc::into_inner(source) {
            source.close().await;
        }
        Ok(())
    }

    async fn deliver(
        &mut self,
        source: &K::Source,
        (sink, ahead): (&mut K, &Ahead<K>),
        goal: &mut watch::Receiver<Goal>,
        retries: &mut Retries,
    ) -> Result<()> {
        let (position, state) = start(source, sink).await?;
        // Until something has gone through, or nothing is left, an earlier error stays on show.
        let (mut may_report, uses_lulls) = (state.acknowledged_lsn.is_none(), self.uses_lulls);
        let mut stream = self.stream(source, sink, position, state);
        stream.applier.ahead = Some(ahead);
        flush(stream.applier.sink, &mut stream.applier.tracker.memory).await?;
        stream.take_requests().await?;
        loop {
            // Only a read that starts after the goal is known can tell that the queue holds nothing more for it.
            let now = *goal.borrow_and_update();
            stream.applier.is_leisurely = now == Goal::Never;
            let Tracker { position, open, .. } = &*stream.applier.tracker;
            let is_drained = match now {
                // Another agent may have got there, and leave no gap in which to apply more.
                Goal::Until(until) if position.applied_lsn >= until && open.is_none() => true,
                Goal::Until(_) | Goal::Unknown => stream.advance().await?,
                Goal::Never => stream.advance().await? || !stream.may_have_more(),
            };
            let Applier { tracker, has_committed, .. } = &stream.applier;
            let (applied, is_well) = (tracker.position.applied_lsn, *has_committed || is_drained);
            ahead.applied_lsn.set(applied);
            may_report |= is_well;
            if may_report {
                stream.report_news().await?;
            }
            if is_well {
                retries.recover();
            }
            let is_done = matches!(now, Goal::Until(until) if is_drained || applied >= until);
            if (is_done || is_drained) && uses_lulls && stream.applier.tracker.open.is_none() {
                stream.sink().use_lull().await?;
            }
            if is_done {
                return Ok(());
            }
            if is_drained {
                tokio::select! {
                    idled = stream.idle() => idled?,
                    Ok(()) = goal.changed() => {}
                }
            }
        }
    }
}

/// Finds the subscriber's position, after a snapshot if it has none, and makes sure that this publisher continues it.
async fn start<K: Sink>(source: &K::Source, sink: &mut K) -> Result<(Position, SubscriptionState)> {
    let mut position = match sink.position().await? {
        Some(position) => position,
        None => {
            snapshot::take(source, sink).await?;
            sink.position().await?.ok_or_else(overtaken)?
        }
    };
    // The subscriber first: another agent may be moving both, and it moves the subscriber last.
    let mut state = source.state(position.applied_lsn).await?;
    if position.applied_lsn > state.max_lsn {
        // A promoted standby may have the subscriber's last transactions in its WAL, and not yet in its queue.
        source.wait_for_capture().await?;
        state = source.state(position.applied_lsn).await?;
    }
    position.check_against(&state, source.subscription())?;
    if position.feeder.cut_over_at.is_none() {
        // A copy of the server's files looks like the server after a restart. So the first of the two to come here
        // records a new id on both ends, which shuts the other out.
        if position.feeder.publisher.replace(state.publisher.clone()).is_some_and(|earlier| earlier != state.publisher)
        {
            position.snapshot_id = source.record_snapshot().await?;
        }
        sink.start(&position).await?;
    }
    info!("streaming from {}", position.applied_lsn);
    let articles = sink.articles();
    source.report_articles(&articles.live().filter_map(|(id, _)| articles.report(id)).collect::<Vec<_>>()).await?;
    Ok((position, state))
}
