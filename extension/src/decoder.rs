//! The decoder turns the WAL into batches of pgoutput messages for its log reader.
//!
//! It is a process of its own because PostgreSQL delivers a transaction whole, inside one call in
//! which nothing may be written. Here that call simply blocks on the pipe while the log reader stores
//! what came before. So the two work side by side, and the process that writes never has a historic snapshot.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::batch::{self, BatchWriter, LINGER, NAP, Progress};
use pg_cdc_protocol::pgoutput::encode;
use pgrx::PgSqlErrorCode::ERRCODE_IO_ERROR;

use crate::postgres::decoding::{Decoding, Record};
use crate::postgres::error::Failure;
use crate::postgres::pipe::Sender;
use crate::postgres::worker::Assignment;
use crate::postgres::{latch, slot, wal};
use crate::reader_state::ReaderState;
use crate::spool::Spools;

/// How often the slot follows WAL that holds nothing for us. Other databases do not ring our doorbell.
const IDLE_ROUND: Duration = Duration::from_secs(1);

/// After this much WAL with no commit in it, the slot is moved anyway.
const NOTABLE_BYTES: u64 = 1 << 20;

pub fn run(state: &ReaderState, assignment: Assignment) {
    let mut outbox = Outbox::new(Sender::attach(assignment.pipe), assignment.start);
    let mut decoding = Decoding::start(assignment.database, assignment.start);
    let mut spools = Spools::new(slot::folder(assignment.database));
    let (mut others, mut confirmer) = (OthersWork::default(), Confirmer::default());
    let mut next_flush = Instant::now();
    loop {
        let round = Instant::now();
        // An asynchronous commit cannot be decoded until it is flushed. Nobody's hurry makes us do that more often.
        if state.committed.get() > wal::flushed() {
            latch::sleep_until(next_flush);
            next_flush = Instant::now() + NAP;
        }
        // Whoever asks from now on may want more than this round brings.
        let was_awaited = state.is_awaited.swap(false, SeqCst);
        let committed = state.committed.get();
        wal::flush(committed);

        let end = wal::flushed();
        while decoding.position() < end {
            state.attempted.raise(Lsn(decoding.position().0 + 1));
            others.note(decoding.next_record(&mut |event| {
                if let Err(error) = spools.take(event, &mut |message| outbox.push(message)) {
                    Failure::new(ERRCODE_IO_ERROR, format!("could not spool a large transaction: {error}")).raise();
                }
            }));
            outbox.end_record(decoding.position());
            if outbox.is_due() {
                outbox.send(others.is_worth_releasing(&outbox, &decoding));
                confirmer.confirm(state, &mut decoding);
            }
        }
        // Mere progress costs the log reader a transaction too, so that never hurries.
        let has_changes = outbox.batch.size() > 0;
        let is_sent = has_changes || outbox.sent.1.elapsed() >= NAP;
        state.is_awaited.fetch_or(was_awaited && !has_changes, SeqCst);
        if is_sent {
            outbox.send(others.is_worth_releasing(&outbox, &decoding));
        }
        confirmer.confirm(state, &mut decoding);

        // A batch for one queue ends the hurry of every agent, so the others must not wait long.
        nap(state, round + if state.has_queues.load(SeqCst) { NAP } else { LINGER });
        state.doorbell.arm();
        if state.committed.get() == committed {
            latch::wait(if is_sent { IDLE_ROUND } else { NAP.saturating_sub(outbox.sent.1.elapsed()) });
        }
    }
}

/// Lets changes gather until `deadline`, or until someone is ready for them.
fn nap(state: &ReaderState, deadline: Instant) {
    while !state.is_awaited.load(SeqCst)
        && let Some(remaining) = deadline.checked_duration_since(Instant::now())
    {
        state.alarm.arm();
        if !state.is_awaited.load(SeqCst) {
            latch::wait(remaining);
        }
    }
}

/// Has the slot follow the stored position, once a crash cannot undo that. It flushes nothing itself.
#[derive(Default)]
struct Confirmer {
    /// A position that had to wait, with the end of its commit. On a busy server the latest always has to.
    earlier: Option<(Lsn, Lsn)>,
}

impl Confirmer {
    fn confirm(&mut self, state: &ReaderState, decoding: &mut Decoding) {
        let (latest, flushed) = ((state.stored.get(), state.stored_until.get()), wal::flushed());
        let earlier = *self.earlier.get_or_insert(latest);
        if let Some((position, _)) = [latest, earlier].into_iter().find(|&(_, until)| until <= flushed) {
            decoding.confirm(position);
            self.earlier = None;
        }
    }
}

/// The batch that is being filled.
struct Outbox {
    pipe: Sender,
    batch: BatchWriter,
    /// Decoding starts over at the slot's `restart_lsn`, but this never goes below the stored position.
    read_lsn: Lsn,
    /// `read_lsn` and the time, at the last batch.
    sent: (Lsn, Instant),
    /// `read_lsn` and the time, at the last batch that the log reader will store.
    stored: (Lsn, Instant),
    records: u32,
    /// The record at hand has brought a Commit, which `read_lsn` does not cover yet.
    is_at_commit: bool,
    /// It comes before its transaction, of which we may decode nothing. So it waits for the Commit.
    author: Option<Vec<u8>>,
}

impl Outbox {
    fn new(pipe: Sender, start: Lsn) -> Self {
        let (sent, stored) = ((Lsn(0), Instant::now()), (start, Instant::now()));
        let (batch, records, is_at_commit, author) = Default::default();
        Self { pipe, batch, read_lsn: start, sent, stored, records, is_at_commit, author }
    }

    fn push(&mut self, message: &[u8]) {
        if message.starts_with(encode::AUTHOR) {
            self.author = Some(message.into());
            return;
        }
        // We cut before a message rather than after it, so that a batch never waits to be sent for want of a Commit.
        if self.batch.size() >= batch::FULL && !self.is_at_commit {
            self.send(false);
        }
        self.is_at_commit |= message.starts_with(encode::COMMIT);
        self.author.take_if(|_| self.is_at_commit).inspect(|author| self.batch.push(author));
        self.batch.push(message);
    }

    fn end_record(&mut self, end: Lsn) {
        (self.read_lsn, self.is_at_commit, self.author) = (self.read_lsn.max(end), false, None);
    }

    /// It is asked between two records. Ending a batch at half its size here spares small transactions a cut.
    fn is_due(&mut self) -> bool {
        self.records = self.records.wrapping_add(1);
        self.batch.size() >= batch::FULL / 2 || self.records.is_multiple_of(256) && self.sent.1.elapsed() >= LINGER
    }

    fn send(&mut self, releases_log: bool) {
        let is_stored = releases_log || self.batch.size() > 0;
        if is_stored || self.read_lsn > self.sent.0 {
            let progress = Progress { read_lsn: self.read_lsn, recent_xid: wal::next_xid(), releases_log };
            self.pipe.send(&self.batch.finish(progress));
            self.sent = (self.read_lsn, Instant::now());
        }
        if is_stored {
            self.stored = self.sent;
        }
    }
}

/// Decides when the slot should move though nothing was captured.
///
/// The slot may only follow the stored position, or a slot that someone has tampered with could not be
/// told from ours. But storing the position writes WAL, which must not be a reason to store it again.
/// So only the work of others counts.
#[derive(Default)]
struct OthersWork {
    until: Lsn,
    bytes_since: u64,
}

impl OthersWork {
    fn note(&mut self, record: Record) {
        self.bytes_since += record.size;
        if record.ends_others_transaction || self.bytes_since >= NOTABLE_BYTES {
            *self = Self { until: record.end, bytes_since: 0 };
        }
    }

    fn is_worth_releasing(&self, outbox: &Outbox, decoding: &Decoding) -> bool {
        let (stored_lsn, stored_at) = outbox.stored;
        let is_unconfirmed = self.until > stored_lsn && stored_at.elapsed() >= IDLE_ROUND;
        // The slot keeps WAL from its restart_lsn, which moves only at a later record of running transactions.
        let is_held = self.until > decoding.restart_lsn() && decoding.next_restart_needs() > stored_lsn;
        (is_unconfirmed || is_held) && outbox.read_lsn > stored_lsn
    }
}
