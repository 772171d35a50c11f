//! One subscription's delivery: attempt after attempt, each from the position that the subscriber holds.

use std::time::Duration;

use pg_cdc_protocol::Lsn;
use tokio::sync::watch;
use tokio_postgres::error::SqlState;
use tracing::{Instrument, debug, error, info, info_span, warn};

use super::apply::Applier;
use super::distributor::{Distributor, State, Subscription};
use super::position::Position;
use super::queue::QueueReader;
use super::{HEARTBEAT, Options, changes_missing, snapshot};
use crate::connection::{Connection, Target};
use crate::{Failure, pinned};

/// How often `--once` tries before it gives up on what a continuous agent would try for ever.
const TRIES_FOR_ONCE: u32 = 3;

/// When a delivery is done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Never,
    /// Soon: the log reader is catching up.
    Unknown,
    /// At this transaction or the end of the queue, whichever comes first.
    Until(Lsn),
}

pub struct Delivery {
    subscription: Subscription,
    distributor: Target,
    subscriber: Option<Target>,
    goal: watch::Receiver<Goal>,
    backoff: Backoff,
    /// What the subscriber is known to have committed.
    flushed: Option<Lsn>,
    /// Up to here, transactions are applied one by one, because one of them has failed.
    careful_until: Lsn,
}

impl Delivery {
    pub fn new(subscription: Subscription, options: &Options, goal: watch::Receiver<Goal>) -> Self {
        let (distributor, subscriber) = (options.distributor.clone(), options.subscriber.clone());
        Self {
            subscription,
            distributor,
            subscriber,
            goal,
            backoff: Backoff::default(),
            flushed: None,
            careful_until: Lsn(0),
        }
    }

    /// True when the goal is reached; false when the subscription has stopped, which is logged and recorded.
    pub async fn run(mut self) -> bool {
        let span = info_span!("subscription", name = self.subscription.name);
        async {
            let mut missing_after = None;
            loop {
                let was_careful_until = self.careful_until;
                let Err(failure) = self.attempt().await else { return true };
                if self.careful_until > was_careful_until {
                    debug!("looking for the transaction at fault: {failure}");
                } else if failure.is(&changes_missing()) && missing_after.replace(self.flushed) != Some(self.flushed) {
                    debug!("looking whether another agent has delivered it: {failure}");
                } else if failure.is(&SqlState::T_R_SERIALIZATION_FAILURE) {
                    info!("{failure}");
                    self.backoff.wait().await;
                } else if !failure.is_transient() {
                    self.record(State::Stopped(&failure)).await;
                    error!("stopped: {failure}");
                    return false;
                } else {
                    self.record(State::Retrying(&failure)).await;
                    if *self.goal.borrow() != Goal::Never && self.backoff.failures + 1 >= TRIES_FOR_ONCE {
                        error!("{failure}");
                        return false;
                    }
                    warn!("{failure}");
                    self.backoff.wait().await;
                }
            }
        }
        .instrument(span)
        .await
    }

    /// On a new connection, since the attempt's own may be what failed.
    async fn record(&self, state: State<'_>) {
        let report = async {
            Distributor::connect(&self.distributor).await?.report(&self.subscription, state, self.flushed).await
        };
        if let Err(failure) = report.await {
            debug!("could not record the error: {failure}");
        }
    }

    async fn attempt(&mut self) -> Result<(), Failure> {
        let distributor = Distributor::connect(&self.distributor).await?;
        let subscriber = self.connect_to_subscriber().await?;

        // The subscriber first: another agent may be moving both, and it moves the subscriber last.
        let position = Position::read(&subscriber, &self.subscription).await?;
        let applied = position.as_ref().map_or(Lsn(0), |position| position.applied_lsn);
        let standing = distributor.standing(&self.subscription, applied).await?;
        let position = match position {
            Some(position) => position.check_against(&standing).map(|()| position)?,
            None => {
                let publisher = Distributor::connect(&self.distributor).await?;
                snapshot::take(&distributor, publisher, &subscriber, &self.subscription, &standing).await?
            }
        };
        info!("streaming from {}", position.applied_lsn);
        self.stream(&distributor, &subscriber, position).await?;
        info!("delivered up to {}", self.flushed.unwrap_or_default());
        tokio::join!(subscriber.close(), distributor.close());
        Ok(())
    }

    async fn connect_to_subscriber(&self) -> Result<Connection, Failure> {
        let stored = || {
            Target::parse(self.subscription.subscriber.as_deref().unwrap_or_default()).map_err(|error| {
                let failure =
                    Failure::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the subscription's address: {error}"));
                failure
                    .hint("Create the subscription again with an address that psql would take, or pass --subscriber.")
            })
        };
        let target = self.subscriber.clone().map_or_else(stored, Ok)?;
        let subscriber = pinned::connect(&target).await.map_err(|failure| failure.context("subscriber"))?;
        // A position is reported once it is committed, which must therefore mean flushed.
        let settings = "SET session_replication_role = replica;
                        SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
        subscriber.batch_execute(settings).await.map_err(|error| {
            let grant = format!("GRANT SET ON PARAMETER session_replication_role TO {}", target.user());
            Failure::from(error).context("subscriber").hint(format!("Connect as a superuser, or have one run {grant}."))
        })?;
        Ok(subscriber)
    }

    /// Applies one fetch of the queue while the next is read.
    async fn stream(
        &mut self,
        distributor: &Distributor,
        subscriber: &Connection,
        position: Position,
    ) -> Result<(), Failure> {
        let Self { subscription, goal, backoff, flushed, careful_until, .. } = self;
        distributor.listen_for_segments(subscription).await?;
        *flushed = Some(position.applied_lsn);
        let mut queue = QueueReader::after(position.applied_lsn, distributor, subscription);
        let mut applier = Applier::new(subscriber, position, *careful_until).await?;
        let (mut segments, mut reported) = (Vec::new(), None);
        loop {
            // Only a read that starts after the goal is known can tell that the queue holds nothing more for it.
            let until = match *goal.borrow_and_update() {
                Goal::Until(lsn) => Some(lsn),
                Goal::Never | Goal::Unknown => None,
            };
            let (applied, next) = tokio::join!(applier.apply(&segments), queue.read());
            *flushed = Some(applier.applied_lsn());
            if let Err(failure) = applied {
                if !failure.is_transient() {
                    *careful_until = applier.last_begun().max(*careful_until);
                }
                return Err(failure);
            }
            segments = next?;

            // Until something has gone through, or nothing is left, an earlier error stays on show.
            let has_moved = reported.is_some() || applier.has_committed() || segments.is_empty();
            if has_moved && reported != *flushed {
                distributor.report(subscription, State::Streaming, *flushed).await?;
                (reported, *backoff) = (*flushed, Backoff::default());
            }
            if until.is_some_and(|until| segments.is_empty() || applier.applied_lsn() >= until) {
                return Ok(());
            }
            if segments.is_empty() {
                tokio::select! {
                    has_news = distributor.wait_for_news(HEARTBEAT) => {
                        // Another agent, one with a wrong address say, may have left its error there.
                        if !has_news {
                            distributor.report(subscription, State::Streaming, None).await?;
                        }
                    }
                    Ok(()) = goal.changed() => {}
                    // Nothing is sent to an idle subscriber, so this means that its connection is lost.
                    () = subscriber.notified() => subscriber.batch_execute("").await?,
                }
            }
        }
    }
}

/// Waits that double from a tenth of a second to five seconds.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub async fn wait(&mut self) {
        tokio::time::sleep(Duration::from_millis(100 << self.failures.min(6)).min(Duration::from_secs(5))).await;
        self.failures = self.failures.saturating_add(1);
    }
}
