//! When the log reader cleans up and takes its samples. It does so between batches, a bounded amount at a time.

use std::time::{Duration, Instant};

use pg_cdc_fail_points::Point;

use crate::ingest::Ingest;
use crate::ingest::store::{self, Mode};
use crate::postgres::transaction::in_transaction;
use crate::postgres::{latch, worker};

/// The least time between two cleanups of the queues.
const QUEUE_INTERVAL: Duration = Duration::from_secs(1);

/// The time between two cleanups of history, which expires whether or not anything happens.
const HISTORY_INTERVAL: Duration = Duration::from_secs(5);

/// The least time between two samples for the monitor. They go with a cleanup of history.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);

/// After a round that left work we wait this many times its duration, so that cleanup gets a tenth of the time.
const CAPTURES_SHARE: u32 = 9;

pub struct Cleanup {
    /// True in the background worker, which opens a transaction for each step. A remote log reader's call has one.
    is_worker: bool,
    /// Whether the last round of history left work.
    has_more: bool,
    has_run: bool,
    last_of_queues: Instant,
    /// Whether the queues are worth cleaning: WAL has been read, and only a commit frees a segment; or work is left.
    /// Each cleanup of history sets it too, so that an idle queue's age limit is still checked.
    has_news: bool,
    next_of_history: Instant,
    last_sampled: Option<Instant>,
    next_sample: Instant,
}

impl Cleanup {
    pub fn new(is_worker: bool) -> Self {
        let now = Instant::now();
        Self {
            is_worker,
            has_more: false,
            has_run: false,
            last_of_queues: now,
            has_news: true,
            next_of_history: now + QUEUE_INTERVAL,
            last_sampled: None,
            next_sample: now + SAMPLE_INTERVAL,
        }
    }

    pub fn note_activity(&mut self) {
        self.has_news = true;
    }

    pub fn make_due(&mut self) {
        let now = Instant::now();
        (self.has_news, self.last_of_queues, self.next_of_history) =
            (true, now.checked_sub(QUEUE_INTERVAL).unwrap_or(now), now);
    }

    pub fn has_more(&self) -> bool {
        self.has_more
    }

    /// Whether it has been through a whole round.
    pub fn has_run(&self) -> bool {
        self.has_run
    }

    /// Returns how long the caller may sleep. There is no `ingest` while capture is paused.
    pub fn run_if_due(&mut self, ingest: Option<&mut Ingest>) -> Duration {
        if self.has_news && self.last_of_queues.elapsed() >= QUEUE_INTERVAL {
            self.has_news = self.unless_disabled(store::clean_queues, Point::QueuesCleaned);
            self.last_of_queues = Instant::now();
        }
        let started = Instant::now();
        if started >= self.next_of_history {
            let (is_sampled, elapsed) = (started >= self.next_sample, self.last_sampled.map(|last| started - last));
            if is_sampled {
                (self.last_sampled, self.next_sample) = (Some(started), started + SAMPLE_INTERVAL);
            }
            let round = || {
                if is_sampled {
                    store::take_samples(elapsed);
                }
                store::clean_history()
            };
            let cleaned = self.unless_disabled(round, Point::HistoryCleaned);
            if let Some(ingest) = ingest {
                ingest.reroute(cleaned.routes);
            }
            (self.has_news, self.has_more, self.has_run) = (true, cleaned.has_more, true);
            let pause = if cleaned.has_more { started.elapsed() * CAPTURES_SHARE } else { HISTORY_INTERVAL };
            self.next_of_history = Instant::now() + pause.min(HISTORY_INTERVAL);
        }
        let next_of_queues = self.has_news.then(|| self.last_of_queues + QUEUE_INTERVAL);
        let next = next_of_queues.map_or(self.next_of_history, |next| next.min(self.next_of_history));
        next.saturating_duration_since(Instant::now())
    }

    fn unless_disabled<T: Default>(&self, clean: impl FnOnce() -> T, end: Point) -> T {
        if !self.is_worker {
            return clean();
        }
        let result = in_transaction(|| {
            let result = if store::mode() == Mode::Disabled { T::default() } else { clean() };
            end.pass_with(latch::wait);
            result
        });
        worker::report_statistics();
        result
    }
}
