//! Applying a large transaction *ahead* of its commit, on a second connection to the subscriber.
//!
//! While the transaction runs, its changes come in parts beside the queue. They go into a transaction on the subscriber
//! that holds no position, and so can never commit. The stream goes on meanwhile. When it reaches the transaction, its
//! sink takes that one over, and passes over as many changes as have been applied.
//!
//! # Why this is never wrong
//!
//! The parts are not trusted. Unless the changes that the stream passes over have the same `digest`, all is rolled back.
//!
//! They are applied before those of transactions that commit earlier. But the publisher ran the two side by side, so
//! they touch different rows, and the sink takes no table whose order anything on the subscriber could see.
//!
//! It is given up whenever it is in anyone's way, and at any error. The stream then applies it like any other.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::ApplyMode;
use pg_cdc_protocol::segment::Segment;
use pg_cdc_protocol::{Lsn, Xid};
use pgcdc_error::{Error, Result};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use crate::digest::Digest;
use crate::run::Run;
use crate::sink::Sink;
use crate::source::{Part, Source};
use crate::tracker::{Open, Tracker};

/// How often it looks for a further part, and for anyone who waits for it.
const NAP: Duration = Duration::from_millis(100);

/// How long it leaves the distributor alone after an error.
const REST: Duration = Duration::from_secs(5);

/// What the stream shares with the work ahead.
pub struct Ahead<K> {
    /// The transaction that is being applied ahead.
    pub xid: Cell<Option<Xid>>,
    /// The subscriber's position.
    pub applied_lsn: Cell<Lsn>,
    /// It is locked for each step.
    applied: Mutex<Option<Applied<K>>>,
}

/// An open transaction on the subscriber, and the changes that it has.
pub struct Applied<K> {
    pub sink: K,
    pub digest: Digest,
}

impl<K: Sink> Ahead<K> {
    pub fn new() -> Self {
        Self { xid: Cell::default(), applied_lsn: Cell::default(), applied: Mutex::default() }
    }

    /// Runs beside the stream, and takes on one transaction at a time.
    pub async fn run(&self, source: &Rc<K::Source>, subscriber: &K::Subscriber) -> Infallible {
        if source.subscription().apply_mode != ApplyMode::Auto || source.subscription().conflicts.is_some() {
            return std::future::pending().await;
        }
        let mut tried = Vec::new();
        loop {
            let running = source.running(&tried).await.inspect_err(|error| debug!("could not look ahead: {error}"));
            let Ok(running) = running else {
                sleep(REST).await;
                continue;
            };
            tried.retain(|xid| running.contains(xid));
            let Some(&xid) = running.iter().find(|xid| !tried.contains(xid)) else { continue };
            tried.push(xid);
            self.xid.set(Some(xid));
            if let Err(error) = self.follow(xid, source, subscriber).await {
                info!("transaction {} is left until it has committed: {error:#}", xid.0);
            }
            OptionFuture::from(self.claim().await.map(|applied| applied.sink.close())).await;
        }
    }

    /// Ends the work ahead, and returns what it has come to.
    pub async fn claim(&self) -> Option<Applied<K>> {
        self.xid.set(None);
        self.applied.lock().await.take()
    }

    /// Returns once the transaction has been claimed, or is of no more use.
    async fn follow(&self, xid: Xid, source: &Rc<K::Source>, subscriber: &K::Subscriber) -> Result<()> {
        let Some(sink) = K::connect_ahead(subscriber, Rc::clone(source)).await? else { return Ok(()) };
        debug!("applying transaction {} ahead of its commit", xid.0);
        *self.applied.lock().await = Some(Applied { sink, digest: Digest::default() });
        let mut tracker = Tracker { open: Some(Open::default()), may_merge: true, ..Tracker::default() };
        let read = |commands| Box::pin(source.read_ahead(xid, commands, self.applied_lsn.get()));
        let mut reading = read(0);
        while self.xid.get().is_some() {
            // It must give way however slow the distributor is.
            let part = timeout(NAP, &mut reading).await.ok().transpose()?;
            let mut locked = self.applied.lock().await;
            let Some(applied) = locked.as_mut().filter(|_| !matches!(part, Some(Part::Over))) else { break };
            // Whatever fails here may leave changes that the digest does not cover.
            if let Err(error) = applied.step(part.as_ref(), &mut tracker).await {
                OptionFuture::from(locked.take().map(|applied| applied.sink.close())).await;
                return Err(error);
            }
            let commands = applied.digest.commands();
            drop(locked);
            match part {
                Some(Part::NotYet) => sleep(NAP).await,
                Some(_) => {}
                None => continue,
            }
            reading = read(commands);
        }
        Ok(())
    }
}

impl<K: Sink> Applied<K> {
    async fn step(&mut self, part: Option<&Part>, tracker: &mut Tracker) -> Result<()> {
        if let Some(Part::Next(stored)) = part {
            let segment = Segment::decode(stored)?;
            segment.entries().try_for_each(|entry| self.digest.add(&entry?))?;
            self.sink.apply(&mut Run::new(&mut segment.entries(), tracker, Lsn(0))).await?;
            Point::AppliedAhead.pass();
        }
        match self.sink.is_in_the_way().await? {
            true => Err(Error::restart("another session on the subscriber was waiting for it")),
            false => Ok(()),
        }
    }
}
