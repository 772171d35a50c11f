//! When the log reader cleans up. It does so between batches, a bounded amount at a time.

use std::time::{Duration, Instant};

use crate::ingest::Ingest;
use crate::ingest::store::{self, Mode};
use crate::postgres::transaction::in_transaction;
use crate::postgres::worker;

/// The least time between two cleanups of the queues.
const QUEUE_INTERVAL: Duration = Duration::from_secs(1);

/// The time between two cleanups of history, which expires whether or not anything happens.
const HISTORY_INTERVAL: Duration = Duration::from_secs(5);

/// A round that left work is followed by this many times its own length for capture alone.
const CAPTURES_SHARE: u32 = 9;

pub struct Cleanup {
    last_of_queues: Instant,
    /// Whatever makes a segment removable is a commit, so between two cleanups of history, which also find a
    /// queue that has grown too old, queues are looked at only after there has been log to read.
    has_news: bool,
    next_of_history: Instant,
}

impl Cleanup {
    pub fn new() -> Self {
        Self { last_of_queues: Instant::now(), has_news: true, next_of_history: Instant::now() + QUEUE_INTERVAL }
    }

    pub fn note_activity(&mut self) {
        self.has_news = true;
    }

    /// Returns how long the caller may sleep. There is no `ingest` while capture is paused.
    pub fn run_if_due(&mut self, ingest: Option<&mut Ingest>) -> Duration {
        if self.has_news && self.last_of_queues.elapsed() >= QUEUE_INTERVAL {
            self.has_news = unless_disabled(store::clean_queues);
            self.last_of_queues = Instant::now();
        }
        let started = Instant::now();
        if started >= self.next_of_history {
            let cleaned = unless_disabled(store::clean_history);
            if let Some(ingest) = ingest {
                ingest.reroute(cleaned.routes);
            }
            self.has_news = true;
            let pause = if cleaned.has_more { started.elapsed() * CAPTURES_SHARE } else { HISTORY_INTERVAL };
            self.next_of_history = Instant::now() + pause.min(HISTORY_INTERVAL);
        }
        let next_of_queues = self.has_news.then(|| self.last_of_queues + QUEUE_INTERVAL);
        let next = next_of_queues.map_or(self.next_of_history, |next| next.min(self.next_of_history));
        next.saturating_duration_since(Instant::now())
    }
}

fn unless_disabled<T: Default>(clean: fn() -> T) -> T {
    let result = in_transaction(|| if store::mode() == Mode::Disabled { T::default() } else { clean() });
    worker::report_statistics();
    result
}
