//! One stretch of reading: storing batches, and between them a round of requests.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::batch::Progress;
use pg_cdc_protocol::documents::{Assignment, CaptureMode, Heartbeat, Request, Requests};
use pgcdc_connection::Target;
use pgcdc_distributor::LogReaderSession;
use pgcdc_error::{Error, Result, Retry, SqlState};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::feed::{Feed, Load};
use crate::overlap::Overlap;
use crate::publisher::{Look, Opened, Publisher};
use crate::stop::Stop;

/// Between two rounds that nobody waits for, and two moves of a slot whose WAL holds nothing for us.
const ROUND: Duration = Duration::from_secs(1);

/// Looking for changed tables takes no more than a hundredth of the time, unless someone waits for it.
const POLL_SHARE: u32 = 100;

/// How long a batch waits for a look at a table that is locked.
const LOOK_AHEAD_PATIENCE: Duration = Duration::from_secs(5);

pub struct Reading<'r> {
    distributor: &'r LogReaderSession,
    assignment: &'r Assignment,
    publisher: Publisher,
    feed: Feed,
    /// Whether the feed has publication `pg_cdc_parents` too.
    reads_parents: bool,
    turn: String,
    /// What the distributor has flushed, and when.
    stored: (Lsn, Instant),
    /// At or past that, with nothing of ours in between.
    reached: Lsn,
    /// An end of the publisher's WAL that has not been reached yet, and when it was seen.
    behind: Option<(Lsn, Instant)>,
    /// Whether it has got anywhere, which shows that an earlier failure has passed.
    is_well: bool,
    /// By table, the last request that was carried out, and when one that failed is tried again.
    carried: HashMap<u32, i64>,
    deferred: HashMap<u32, Instant>,
    published: Option<Vec<String>>,
    next_poll: Instant,
    /// The last description and the types' stamp that the distributor has been told of ahead of the stream.
    described: (u64, Option<String>),
}

impl<'r> Reading<'r> {
    pub async fn start(distributor: &'r LogReaderSession, assignment: &'r Assignment) -> Result<Self, Stop> {
        let (slot, publisher) = (&assignment.slot_name, Publisher::connect(&assignment.address).await?);
        let Opened { mut walsender, pid, identity, timeout_ms } = publisher.open(assignment).await?;
        if assignment.mode == CaptureMode::Starting {
            publisher.check_vacancy(slot).await?;
            distributor.visit(slot).await?;
            let (start, collation) = publisher.prepare(&mut walsender, slot).await?;
            distributor.begin(slot, &identity, start, &collation).await?;
        } else if !publisher.is_assigned(assignment, &identity) {
            publisher.publish_generated_columns(slot).await.unwrap_or_else(|error| warn!("{error}"));
            let fault = "Another cluster or database is at the publisher's address, or it has been restored, upgraded \
                         or promoted.";
            return Err(Stop::Fault(fault.into()));
        } else if !publisher.is_installed() {
            return Err(Stop::Fault("The objects of pg_cdc have been removed from the publisher.".into()));
        } else if publisher.holder().await?.is_none_or(|(holder, _)| holder != *slot) {
            // That one's log reader may be of another release, so the objects are not ours to upgrade.
            return Err(Stop::Fault("Another distributor has taken over the publisher.".into()));
        } else {
            publisher.upgrade().await?;
            publisher.check_version().await?;
        }

        let (start, neighbours) = distributor.start_ingest().await?;
        let Look { failover, has_parents_publication, .. } = look(&publisher, slot, start).await?;
        if failover != assignment.failover {
            publisher.fit_slot(&mut walsender, assignment).await?;
        }
        let publications = if has_parents_publication { "pg_cdc, pg_cdc_parents" } else { "pg_cdc" };
        walsender
            .start(slot, neighbours.last.map_or(Lsn(0), |last| last.lsn), publications)
            .await
            .map_err(|error| Error::from(error).context("publisher"))?;
        // The server would skip forward to a slot that was moved, without a word. Only now that we hold it is this
        // certain.
        let Look { walsender: holder, has_triggers, confirmed_lsn, .. } = look(&publisher, slot, start).await?;
        if holder != Some(pid) {
            return Err(Error::new(
                &SqlState::CONNECTION_FAILURE,
                "the publisher's address leads to more than one server",
            )
            .into());
        }
        let overlap = Overlap::new(confirmed_lsn.unwrap_or_default(), neighbours, start);
        let feed = Feed::new(walsender, overlap, start, Duration::from_millis(timeout_ms));
        let turn = uuid::Uuid::new_v4().to_string();
        publisher.take_turn(slot, &turn).await?;
        info!(
            "reading slot {slot} from {start}, {} event triggers",
            if has_triggers == Some(true) { "with" } else { "without" }
        );

        let (now, carried, deferred) = (Instant::now(), HashMap::new(), HashMap::new());
        Ok(Self {
            distributor,
            assignment,
            publisher,
            feed,
            reads_parents: has_parents_publication,
            turn,
            stored: (start, now),
            reached: start,
            behind: None,
            is_well: false,
            carried,
            deferred,
            published: None,
            next_poll: now,
            described: (0, None),
        })
    }

    /// A `daemon` answers every call of `cdc.wait_for_capture()`. Otherwise it ends with its first answer.
    pub async fn run(mut self, daemon: Option<&Target>) -> Result<(), Stop> {
        let first = self.distributor.last_question(None).await?;
        let listener = match daemon {
            Some(address) => Some(LogReaderSession::connect(address).await?),
            None => None,
        };
        let mut questions = pin!(
            stream::unfold((listener.as_ref(), first), async |(listener, known)| {
                let asked = listener?.last_question(Some(known)).await;
                let last = *asked.as_ref().unwrap_or(&known);
                Some((asked.map(|last| (last != known).then_some(last)), (listener, last)))
            })
            .fuse()
        );

        // The question that is being answered, and the LSN that answers it once all that it waits for is in the WAL.
        let (mut question, mut goal, mut next_round) = (Some(first), None, Instant::now());
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_round) => {
                    let is_awaited = question.is_some() && goal.is_none();
                    if self.round(is_awaited).await? && is_awaited {
                        goal = Some(self.publisher.flush_log().await?);
                    }
                    let has_more = self.distributor.tidy(&self.assignment.slot_name, false).await?;
                    next_round = Instant::now() + if has_more { ROUND / 10 } else { ROUND };
                }
                Some(asked) = questions.next(), if question.is_none() => {
                    question = asked?;
                    next_round = if question.is_some() { Instant::now() } else { next_round };
                }
                load = self.feed.next() => self.store(load?, false).await?,
            }

            if goal.take_if(|goal| self.reached >= *goal).is_some() {
                self.is_well = true;
                // What was just stored may have led to further requests.
                if self.requests().await?.requests.iter().any(|request| !request.is_refused) {
                    next_round = Instant::now();
                } else if daemon.is_some() {
                    self.report(question.take()).await?;
                } else {
                    return self.finish(question).await;
                }
            }
        }
    }

    async fn finish(mut self, question: Option<i64>) -> Result<(), Stop> {
        self.store(Load::up_to(self.reached), true).await?;
        self.report(question).await?;
        while self.distributor.tidy(&self.assignment.slot_name, true).await? {}
        info!("all is stored up to {}", self.reached);
        tokio::join!(self.feed.close(), self.publisher.close());
        Ok(())
    }

    async fn requests(&self) -> Result<Requests> {
        let requests = self.distributor.requests().await?;
        if requests.continues(self.assignment, CaptureMode::Reading) {
            Ok(requests)
        } else {
            Err(Error::restart("the requests have changed"))
        }
    }

    /// The slot may only follow the stored position, so progress alone is stored too, now and then.
    async fn store(
        &mut self,
        Load { mut messages, read_lsn, has_relation, neighbours, .. }: Load,
        is_last: bool,
    ) -> Result<(), Stop> {
        let has_messages = messages.size() > 0;
        if has_messages || read_lsn > self.stored.0 && (is_last || self.stored.1.elapsed() >= ROUND) {
            let look = self.look().await?;
            let is_unsure = has_messages && look.types.is_some() && (has_relation || look.types != self.described.1);
            let descriptions = if is_unsure { Some(self.look_ahead(look.types).await?) } else { None };
            let batch = messages.finish(Progress { read_lsn, recent_xid: look.next_xid, releases_log: true });
            let mut storing = pin!(self.distributor.store(
                &self.assignment.slot_name,
                &batch,
                has_messages.then_some(neighbours),
                &look.seen,
                descriptions
            ));
            tokio::select! {
                stored = &mut storing => stored?,
                // A server that is shutting down waits for its walsenders' clients, and a lock may hold us up for long.
                () = self.publisher.closed() => {
                    self.feed.cut();
                    storing.await?;
                }
            }
            self.feed.confirm(read_lsn);
            (self.stored, self.is_well) =
                ((read_lsn, Instant::now()), self.is_well || read_lsn > self.stored.0 && has_messages);
        }
        self.reached = read_lsn;
        Ok(())
    }

    /// The descriptions of tables that the distributor has yet to be given ahead of the stream.
    async fn look_ahead(&mut self, types: Option<String>) -> Result<String> {
        let started = Instant::now();
        while !self.publisher.poll(true).await? && started.elapsed() < LOOK_AHEAD_PATIENCE {}
        let (descriptions, serial) = self.publisher.latest(self.described.0).await?;
        self.described = (serial, types);
        Ok(descriptions)
    }

    /// True if all that has been asked for is in the publisher's WAL, or has been refused.
    async fn round(&mut self, is_awaited: bool) -> Result<bool, Stop> {
        let Requests { requests, tracers, schemas, .. } = self.requests().await?;
        self.store(Load::up_to(self.reached), false).await?;
        self.report(None).await?;
        if self.published.as_ref() != Some(&schemas) {
            self.publisher.set_published(&schemas).await?;
            self.published = Some(schemas);
        }
        let mut is_complete = true;
        for request in &requests {
            is_complete &= self.carry_out(request, is_awaited).await?;
        }
        for tracer in tracers {
            self.publisher.post_tracer(tracer).await?;
            self.distributor.note_tracer(tracer.1).await?;
        }
        let started = Instant::now();
        if is_awaited || started >= self.next_poll {
            is_complete &= self.publisher.poll(false).await?;
            self.next_poll = started + started.elapsed().min(ROUND) * POLL_SHARE;
        }
        Ok(is_complete)
    }

    /// False where it must wait for a lock. Each try holds up the table's writers for a moment, so they are a round
    /// apart.
    async fn carry_out(&mut self, request: &Request, is_awaited: bool) -> Result<bool> {
        let is_deferred = self.deferred.get(&request.relation).is_some_and(|&until| Instant::now() < until);
        if self.carried.get(&request.relation) >= Some(&request.number) {
            return Ok(true);
        } else if is_deferred && !(is_awaited && request.is_refused) {
            return Ok(request.is_refused);
        }
        let Err(error) = self.publisher.carry_out(&self.turn, request).await else {
            self.carried.insert(request.relation, request.number);
            self.deferred.remove(&request.relation);
            return Ok(true);
        };
        let is_blocked = error.is(&SqlState::LOCK_NOT_AVAILABLE) || error.retry() == Retry::Soon;
        if error.is_transient() && !is_blocked {
            return Err(error.context("publisher"));
        }
        self.distributor.defer(request, &error).await?;
        if self.deferred.insert(request.relation, Instant::now() + ROUND * if is_blocked { 1 } else { 10 }).is_none() {
            warn!("a call waits, and is tried again: {error:#}");
        }
        Ok(!is_blocked)
    }

    async fn look(&self) -> Result<Look, Stop> {
        look(&self.publisher, &self.assignment.slot_name, self.stored.0).await
    }

    async fn report(&mut self, answered: Option<i64>) -> Result<(), Stop> {
        let Look { seen, log_end, restart_lsn, has_triggers, has_parents_publication, .. } = self.look().await?;
        if has_parents_publication && !self.reads_parents {
            return Err(Error::restart("the stream can now have both publications").into());
        }
        let is_ahead = |&(lsn, _): &(Lsn, Instant)| lsn > self.reached;
        self.behind = self.behind.filter(is_ahead).or(Some((log_end, Instant::now())).filter(is_ahead));
        let lag = self.behind.map_or(0.0, |(_, since)| since.elapsed().as_secs_f64());
        let report = Heartbeat { is_well: self.is_well, has_triggers, seen, log_end, restart_lsn, lag, answered };
        Ok(self.distributor.heartbeat(&self.assignment.slot_name, &report).await?)
    }
}

async fn look(publisher: &Publisher, slot: &str, stored: Lsn) -> Result<Look, Stop> {
    let mut look = publisher.look(slot, stored).await?;
    look.fault.take().map_or(Ok(look), |fault| Err(Stop::Fault(fault)))
}
