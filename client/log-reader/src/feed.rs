//! From a walsender's stream to batches.
//!
//! This is a task of its own. So the socket is read while the last batch is stored, and the server hears from us
//! however long that takes. At most three batches are in memory: one being filled, one waiting, and one being stored.

use std::mem::replace;
use std::time::Duration;

use pg_cdc_protocol::batch::{self, BatchWriter, LINGER, NAP};
use pg_cdc_protocol::documents::{Commit, Neighbours};
use pg_cdc_protocol::walsender::Message;
use pg_cdc_protocol::{Footprint, Lsn, RelationId, pgoutput};
use pgcdc_connection::{ConnectionError, Walsender};
use pgcdc_error::{Error, Result, SqlState};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use crate::overlap::Overlap;
use crate::stop::Stop;

/// Between two reads that empty the socket. The server sends each message by itself, and waking us for each slows it.
/// So the thread itself sleeps: a timer would leave it waiting on the socket.
const READ_NAP: Duration = Duration::from_millis(1);

/// The longest between two signs of life.
const FEEDBACK_INTERVAL: Duration = Duration::from_secs(1);

/// A batch that has yet to be told its progress.
#[derive(Default)]
pub struct Load {
    pub messages: BatchWriter,
    /// Every transaction that committed below this is complete in this load or an earlier one.
    pub read_lsn: Lsn,
    /// A table may have been altered.
    pub has_relation: bool,
    /// At its end.
    pub neighbours: Neighbours,
    pub footprint: Footprint,
}

impl Load {
    /// One that has only progress.
    pub fn up_to(read_lsn: Lsn) -> Self {
        Self { read_lsn, ..Self::default() }
    }

    fn push(&mut self, lsn: Lsn, message: &[u8]) {
        match *message {
            [b'B', ..] => self.neighbours.open = Commit::of(message),
            [b'C', ..] => (self.read_lsn, self.neighbours.last) = (self.read_lsn.max(lsn), self.neighbours.open.take()),
            [b'R', ..] => self.has_relation = true,
            [b'I' | b'U' | b'D', a, b, c, d, ..] if message.len() > batch::MAX_MESSAGE => {
                return self.messages.push(&pgoutput::encode::too_large(RelationId(u32::from_be_bytes([a, b, c, d]))));
            }
            _ => {}
        }
        self.footprint.add(message);
        self.messages.push(message);
    }

    fn is_full(&self) -> bool {
        self.messages.size() >= batch::FULL || self.footprint.is_full()
    }
}

/// Dropping it closes the connection.
pub struct Feed {
    loads: mpsc::Receiver<Load>,
    stored: watch::Sender<Lsn>,
    task: JoinSet<Result<(), Stop>>,
}

impl Feed {
    /// For a walsender that is to give what follows `start`, and gives up on us after `timeout` unless that is zero.
    pub fn new(walsender: Walsender, overlap: Overlap, start: Lsn, timeout: Duration) -> Self {
        let ((outlet, loads), (stored, confirmable), mut task) =
            (mpsc::channel(1), watch::channel(start), JoinSet::new());
        let period = if timeout.is_zero() { FEEDBACK_INTERVAL } else { (timeout / 4).clamp(NAP, FEEDBACK_INTERVAL) };
        task.spawn(pump(walsender, overlap, outlet, confirmable, period));
        Self { loads, stored, task }
    }

    /// Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Load, Stop> {
        if let Some(load) = self.loads.recv().await {
            return Ok(load);
        }
        Err(match self.task.join_next().await {
            Some(Ok(Err(stop))) => stop,
            _ => Error::new(&SqlState::CONNECTION_FAILURE, "the stream has ended").into(),
        })
    }

    /// Lets the slot move. The distributor must have flushed all below `lsn`.
    pub fn confirm(&self, lsn: Lsn) {
        self.stored.send_replace(lsn);
    }

    /// Closes the connection at once.
    pub fn cut(&mut self) {
        self.task.abort_all();
    }

    /// Returns when the server has had the last confirmation.
    pub async fn close(self) {
        let Self { loads, stored, mut task } = self;
        drop(stored);
        task.join_next().await;
        drop(loads);
    }
}

async fn pump(
    mut walsender: Walsender,
    mut overlap: Overlap,
    outlet: mpsc::Sender<Load>,
    mut stored: watch::Receiver<Lsn>,
    period: Duration,
) -> Result<(), Stop> {
    let start = *stored.borrow();
    let (mut load, mut sent) = (Load::up_to(start), (start, Instant::now()));
    load.neighbours.open = overlap.next;
    // A server that has read all its WAL says so with a keep-alive.
    let mut is_drained = false;
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        while !load.is_full()
            && let Some(message) = walsender.take().map_err(stop)?
        {
            match message {
                Some(Message::Data(lsn, message)) if overlap.admits(message)? => load.push(lsn, message),
                Some(Message::KeepAlive { sent_lsn, wants_reply }) => {
                    overlap.reach(sent_lsn)?;
                    (load.read_lsn, is_drained) = (load.read_lsn.max(sent_lsn), true);
                    if wants_reply {
                        ticks.reset_immediately();
                    }
                }
                _ => {}
            }
        }
        let (is_full, has_news) = (load.is_full(), load.messages.size() > 0 || load.read_lsn > sent.0);
        let due = sent.1 + if is_drained { NAP } else { LINGER };
        let room = async {
            if !is_full {
                sleep_until(due).await;
            }
            outlet.reserve().await
        };
        let confirmable = |stored: &watch::Receiver<Lsn>| if overlap.is_passed() { *stored.borrow() } else { Lsn(0) };
        tokio::select! {
            biased;
            // The reply tells how far the server is with WAL that holds nothing for us.
            _ = ticks.tick() => walsender.confirm(load.read_lsn, confirmable(&stored), !is_full).await.map_err(stop)?,
            changed = stored.changed() => {
                walsender.confirm(load.read_lsn, confirmable(&stored), false).await.map_err(stop)?;
                if changed.is_err() {
                    walsender.close().await;
                    return Ok(());
                }
            }
            Ok(permit) = room, if has_news => {
                (sent, is_drained) = ((load.read_lsn, Instant::now()), false);
                let (neighbours, footprint) = (Neighbours { last: None, ..load.neighbours }, load.footprint.next());
                let next = Load { neighbours, footprint, ..Load::up_to(load.read_lsn) };
                permit.send(replace(&mut load, next));
            }
            filled = walsender.fill(), if !is_full => {
                if filled.map_err(stop)? && !is_drained {
                    std::thread::sleep(READ_NAP);
                }
            }
        }
    }
}

/// A walsender that cannot print a row fails there again at every start.
fn stop(error: ConnectionError) -> Stop {
    if error.is_too_large() {
        return Stop::Fault(batch::TOO_LARGE.into());
    }
    Error::from(error).context("publisher").into()
}
