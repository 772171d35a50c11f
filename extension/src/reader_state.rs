//! What a database's log reader, its decoder, the launcher and users' backends know of each other.
//!
//! It is all atomics, valid when zero, so that a committing backend takes no lock of ours and a
//! process may die at any point. Nothing here needs to outlive a restart.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::SystemTime;

use pg_cdc_protocol::Lsn;
use pgrx::pg_sys::Oid;

use crate::postgres::error::Failure;
use crate::postgres::latch::Doorbell;

/// The state that goes with one replication slot.
pub struct ReaderState {
    /// Zero where the slot is not ours. Only the launcher changes it.
    database: AtomicU32,
    pub reader_pid: AtomicI32,
    pub decoder_pid: AtomicI32,
    /// Rung when there is WAL to read. The decoder answers it, or a paused log reader.
    pub doorbell: Doorbell,
    /// Rung when there are notifications to send. The log reader answers it.
    pub mail: Doorbell,
    /// Someone has taken all that was stored, and is ready for more. Otherwise the decoder lets changes gather.
    pub is_awaited: AtomicBool,
    /// Rung when that becomes true.
    pub alarm: Doorbell,
    /// Whether the log reader has met a published table. History alone is in no hurry.
    pub has_queues: AtomicBool,
    /// The end of the last commit in the database.
    pub committed: RisingLsn,
    /// The position that is stored. The slot may be confirmed up to it, once `stored_until` is flushed.
    pub stored: RisingLsn,
    /// The end of the commit that has stored it, or of a later one.
    pub stored_until: RisingLsn,
    /// At or past `stored`, with nothing of ours in between.
    captured: RisingLsn,
    /// When a commit last found all earlier ones captured, in microseconds since 1970.
    behind_since: AtomicU64,
    pub is_decoding: AtomicBool,
    /// Just past the start of the furthest record that a decoder has begun to read.
    pub attempted: RisingLsn,
    pub is_cleaning: AtomicBool,
    /// How often the log reader has ended since it last got past the place where it did.
    pub failures: AtomicU32,
    /// That place: `attempted` and `is_cleaning` as they were then.
    failed_at: RisingLsn,
    failed_in_cleanup: AtomicBool,
    has_cause: AtomicBool,
    last_failure: Note,
    advice: Note,
}

impl ReaderState {
    pub fn database(&self) -> Option<Oid> {
        Some(Oid::from(self.database.load(SeqCst))).filter(|&database| database != Oid::INVALID)
    }

    /// Starts afresh for another database, or none. No log reader may be running.
    pub fn assign(&self, database: Option<Oid>) {
        for lsn in [&self.committed, &self.stored, &self.stored_until, &self.captured, &self.attempted, &self.failed_at]
        {
            lsn.0.store(0, SeqCst);
        }
        self.is_decoding.store(false, SeqCst);
        self.failures.store(0, SeqCst);
        self.database.store(database.map_or(0, Oid::to_u32), SeqCst);
    }

    /// Tells the log reader that the WAL is worth reading up to `end`.
    pub fn announce(&self, end: Lsn) {
        let was_caught_up = self.committed.get() <= self.captured.get();
        if self.committed.raise(end) {
            if was_caught_up {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                self.behind_since.store(now.as_micros() as u64, SeqCst);
            }
            self.doorbell.ring();
        }
    }

    pub fn hurry(&self) {
        self.is_awaited.store(true, SeqCst);
        self.alarm.ring();
    }

    /// All that committed below `lsn` can be read. Failures are forgotten only once the work that failed has been done.
    pub fn set_captured(&self, lsn: Lsn, has_cleaned: bool) {
        // Whoever waits for this LSN then finds the failures forgotten.
        if lsn >= self.failed_at.get() && (has_cleaned || !self.failed_in_cleanup.load(SeqCst)) {
            self.failures.store(0, SeqCst);
        }
        self.is_decoding.store(true, SeqCst);
        self.captured.raise(lsn);
    }

    /// A round of cleanup has ended well, which may be all that was missing.
    pub fn set_cleaned(&self) {
        if self.is_decoding.load(SeqCst) {
            self.set_captured(self.captured.get(), true);
        }
    }

    /// Notes why the log reader is about to end. When one process takes the other along, the first is kept.
    pub fn note_cause(&self, failure: &Failure) {
        if !self.has_cause.swap(true, SeqCst) {
            self.last_failure.set(&failure.message);
            self.advice.set(failure.hint.as_deref().unwrap_or_default());
        }
    }

    /// Counts a log reader that has ended or could not start, and returns the count.
    pub fn count_failure(&self) -> u32 {
        if !self.has_cause.swap(false, SeqCst) {
            self.last_failure.set("it was terminated");
            self.advice.set("");
        }
        self.is_decoding.store(false, SeqCst);
        self.failed_at.raise(self.attempted.get());
        self.failed_in_cleanup.store(self.is_cleaning.swap(false, SeqCst), SeqCst);
        self.failures.fetch_add(1, SeqCst) + 1
    }

    /// The JSON that `cdc_internal.reader()` reads.
    pub fn report(&self) -> String {
        serde_json::json!({
            "is_decoding": self.is_decoding.load(SeqCst),
            "captured_lsn": self.captured.get().to_string(),
            "is_behind": self.committed.get() > self.captured.get(),
            "behind_since": self.behind_since.load(SeqCst),
            "failures": self.failures.load(SeqCst),
            "last_failure": self.last_failure.get(),
            "advice": self.advice.get(),
        })
        .to_string()
    }
}

/// An LSN that only goes up.
pub struct RisingLsn(AtomicU64);

impl RisingLsn {
    pub fn get(&self) -> Lsn {
        Lsn(self.0.load(SeqCst))
    }

    /// True if it was lower. Most callers find that it is not, and write nothing.
    pub fn raise(&self, lsn: Lsn) -> bool {
        self.get() < lsn && self.0.fetch_max(lsn.0, SeqCst) < lsn.0
    }
}

/// A message for people, cut to fit. One that is read while it changes is garbled, which does no harm.
struct Note([AtomicU8; 400]);

impl Note {
    fn set(&self, text: &str) {
        for (cell, byte) in self.0.iter().zip(text.bytes().chain([0])) {
            cell.store(byte, SeqCst);
        }
    }

    fn get(&self) -> Option<String> {
        let bytes: Vec<u8> = self.0.iter().map(|cell| cell.load(SeqCst)).take_while(|&byte| byte != 0).collect();
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }
}
