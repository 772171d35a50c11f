//! One subscription's delivery: attempt after attempt, each from the position that the subscriber holds.

use std::mem::take;
use std::time::Duration;

use pg_cdc_protocol::Lsn;
use tokio::sync::watch;
use tokio_postgres::error::SqlState;
use tracing::{Instrument, debug, info, info_span, warn};

use super::advice::advise;
use super::apply::{Applier, Memory};
use super::distributor::{Article, Distributor, Note, State, Subscription};
use super::ends::Ends;
use super::position::{Position, overtaken};
use super::schema::Replica;
use super::snapshot::Staged;
use super::stream::Stream;
use super::{Addresses, changes_missing, snapshot};
use crate::Failure;

/// How often a delivery with a goal tries before it gives up on what a continuous one would try for ever.
const TRIES_FOR_GOAL: u32 = 3;

/// How often in a row, with nothing applied in between, a rollback is put down to a race that was lost.
const RACES: u32 = 3;

/// The same for starting again at once for one reason. A burst of DDL can take many tries.
const RESTARTS: u32 = 100;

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
    pub subscription: Subscription,
    addresses: Addresses,
    pub memory: Memory,
    /// For `validate --repair`: a conflict is not for a person to decide.
    pub may_overwrite: bool,
    pub staged: Staged,
    backoff: Backoff,
}

impl Delivery {
    pub fn new(subscription: Subscription, addresses: &Addresses) -> Self {
        Self {
            subscription,
            addresses: addresses.clone(),
            memory: Memory::default(),
            may_overwrite: false,
            staged: Staged::default(),
            backoff: Backoff::default(),
        }
    }

    /// Delivers all that has committed so far.
    pub async fn catch_up(&mut self) -> Result<(), Failure> {
        let distributor = Distributor::connect(&self.addresses.distributor).await?;
        let goal = Goal::Until(distributor.wait_for_capture().await?);
        distributor.close().await;
        self.run(watch::channel(goal).1).await
    }

    /// Returns at the goal, or when the subscription is paused. An error has been recorded on the distributor.
    pub async fn run(&mut self, mut goal: watch::Receiver<Goal>) -> Result<(), Failure> {
        let span = info_span!("subscription", name = self.subscription.name);
        async {
            let (mut missing_after, mut stall) = (None, Stall::default());
            loop {
                let caution = self.memory.caution;
                let Err(failure) = self.attempt(&mut goal).await else { return Ok(()) };
                let flushed = self.memory.flushed;
                let repeats = stall.count(&failure, flushed);
                if failure.is_own_restart() && repeats <= RESTARTS {
                    debug!("starting again: {failure}");
                } else if self.memory.caution != caution {
                    info!("applying the same again in order, to find the transaction at fault: {failure:#}");
                } else if failure.is(&changes_missing()) && missing_after.replace(flushed) != Some(flushed) {
                    debug!("looking whether another agent has delivered it: {failure}");
                } else if (failure.is(&SqlState::T_R_SERIALIZATION_FAILURE) || failure.is_again()) && repeats <= RACES {
                    info!("{failure}");
                    Backoff { failures: repeats - 1 }.wait().await;
                } else if self.overwrites_from(&failure) {
                    warn!("{failure:#}");
                } else if !failure.is_transient() {
                    let failure = advise(failure, &self.subscription.name, &self.articles().await.unwrap_or_default());
                    self.record(State::Stopped(&failure)).await;
                    return Err(failure.context(format_args!("subscription {:?} has stopped", self.subscription.name)));
                } else {
                    self.record(State::Retrying(&failure)).await;
                    if *goal.borrow() != Goal::Never && self.backoff.failures + 1 >= TRIES_FOR_GOAL {
                        return Err(failure.context(format_args!("subscription {:?}", self.subscription.name)));
                    }
                    warn!("{failure}");
                    self.backoff.wait().await;
                }
            }
        }
        .instrument(span)
        .await
    }

    /// Whether this is the first conflict of a delivery that may force its way through.
    pub fn overwrites_from(&mut self, failure: &Failure) -> bool {
        let is_first = self.may_overwrite && failure.is_conflict() && !self.memory.overwrites_all;
        if is_first {
            let message = "A repair met a conflict, and lets the publisher's rows win from here to its end.".into();
            self.memory.notes.push(Note::new("repair", message, failure.transaction()));
            self.memory.overwrites_all = true;
        }
        is_first
    }

    async fn articles(&self) -> Result<Vec<Article>, Failure> {
        let distributor = Distributor::connect(&self.addresses.distributor).await?;
        let articles = distributor.articles(&self.subscription).await;
        distributor.close().await;
        articles
    }

    /// On a new connection, since the attempt's own may be what failed.
    async fn record(&mut self, state: State<'_>) {
        let Self { subscription, addresses, memory, .. } = self;
        let report = async {
            let distributor = Distributor::connect(&addresses.distributor).await?;
            distributor.note(subscription, &take(&mut memory.notes)).await?;
            distributor.report(subscription, state, memory.flushed, take(&mut memory.tally)).await?;
            distributor.close().await;
            Ok::<_, Failure>(())
        };
        if let Err(failure) = report.await {
            debug!("could not record the error: {failure}");
        }
    }

    /// Connects to the distributor, and takes the subscription as it is now.
    async fn refresh(&mut self) -> Result<Distributor, Failure> {
        let distributor = Distributor::connect(&self.addresses.distributor).await?;
        let now = distributor.subscriptions().await?.into_iter().find(|now| now.id == self.subscription.id);
        let now = now
            .ok_or_else(|| Failure::new(&SqlState::UNDEFINED_OBJECT, "it has been dropped").hint("Create it again."))?;
        if now.epoch != self.subscription.epoch {
            self.memory = Memory::default();
        }
        self.subscription = now;
        // That raises the reason, which must not wait for a subscriber that is down.
        if self.subscription.state == "expired" {
            distributor.standing(&self.subscription, Lsn(0)).await?;
        }
        Ok(distributor)
    }

    pub async fn connect(&mut self) -> Result<Ends, Failure> {
        Ends::connect(self.refresh().await?, self.subscription.clone(), &self.addresses).await
    }

    async fn attempt(&mut self, goal: &mut watch::Receiver<Goal>) -> Result<(), Failure> {
        let distributor = self.refresh().await?;
        if self.subscription.is_paused {
            info!("it is paused, until cdc.resume_subscription() is called");
            return Ok(());
        }
        let mut ends = Ends::connect(distributor, self.subscription.clone(), &self.addresses).await?;
        ends.staged = self.staged.clone();
        let delivered = tokio::select! {
            delivered = self.deliver(&ends, goal) => delivered,
            never = ends.watch() => match never {},
        };
        if delivered.is_err() {
            drop(ends);
            self.staged.clone().sweep().await;
            return delivered;
        }
        info!("delivered up to {}", self.memory.flushed.unwrap_or_default());
        ends.close().await;
        Ok(())
    }

    async fn deliver(&mut self, ends: &Ends, goal: &mut watch::Receiver<Goal>) -> Result<(), Failure> {
        let Ends { distributor, subscription, .. } = ends;
        let (mut position, mut replica) = match state_of(ends).await? {
            Some(state) => state,
            None => {
                snapshot::take(ends, &distributor.standing(subscription, Lsn(0)).await?).await?;
                state_of(ends).await?.ok_or_else(overtaken)?
            }
        };
        // The subscriber first: another agent may be moving both, and it moves the subscriber last.
        let mut standing = distributor.standing(subscription, position.applied_lsn).await?;
        if position.applied_lsn > standing.max_lsn {
            // A promoted standby may have the subscriber's last transactions in its log, and not yet in its queue.
            distributor.wait_for_capture().await?;
            standing = distributor.standing(subscription, position.applied_lsn).await?;
        }
        position.check_against(&standing)?;
        position.confirm(ends, &mut replica, &standing.publisher).await?;
        replica.assume_counts(ends, &position).await?;
        info!("streaming from {}", position.applied_lsn);
        distributor.listen_for_segments(subscription).await?;
        distributor
            .report_articles(
                subscription,
                &replica.articles().into_iter().filter_map(|id| replica.report(id)).collect::<Vec<_>>(),
            )
            .await?;

        // Until something has gone through, or nothing is left, an earlier error stays on show.
        let (mut may_report, mut reported) = (standing.acknowledged_lsn.is_none(), None);
        let mut stream = Stream::new(ends, Applier::new(ends, &mut self.memory, position, replica, standing));
        stream.applier.take_requests().await?;
        loop {
            // Only a read that starts after the goal is known can tell that the queue holds nothing more for it.
            let until = match *goal.borrow_and_update() {
                Goal::Until(lsn) => Some(lsn),
                Goal::Never | Goal::Unknown => None,
            };
            let is_drained = stream.advance().await?;
            let (applied, has_committed) = (stream.applier.position().applied_lsn, stream.applier.has_committed());
            may_report |= has_committed || is_drained;
            if may_report && (reported != Some(applied) || !stream.applier.memory.notes.is_empty()) {
                stream.report().await?;
                reported = Some(applied);
            }
            if has_committed || is_drained {
                self.backoff = Backoff::default();
            }
            if until.is_some_and(|until| is_drained || applied >= until) {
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

/// What the subscriber has, unless it needs a snapshot. This is also when a change of `read_only` is carried out.
async fn state_of(Ends { subscriber, subscription, .. }: &Ends) -> Result<Option<(Position, Replica)>, Failure> {
    subscriber.begin().await?;
    let state =
        match Position::read(subscriber, subscription).await?.filter(|position| position.epoch == subscription.epoch) {
            Some(position) => {
                let replica = Replica::read(subscriber, subscription).await?;
                replica.guard(subscriber, subscription).await?;
                Some((position, replica))
            }
            None => None,
        };
    subscriber.commit().await.map(|()| state)
}

/// Attempts that have failed alike, at one position. The subscriber's code can raise any SQLSTATE for ever, so none
/// may be tried again without end and without being reported.
#[derive(Default)]
struct Stall {
    last: Option<(Option<String>, Option<Lsn>)>,
    repeats: u32,
}

impl Stall {
    /// How many there have been, with this one.
    fn count(&mut self, failure: &Failure, flushed: Option<Lsn>) -> u32 {
        // The agent's own reasons differ from step to step of work that goes forward. A server's count as one.
        let now = Some((failure.is_own_restart().then(|| failure.to_string()), flushed));
        self.repeats = if self.last == now { self.repeats.saturating_add(1) } else { 1 };
        self.last = now;
        self.repeats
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
