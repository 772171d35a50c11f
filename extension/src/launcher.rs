//! The launcher keeps one log reader running for each enabled database.
//!
//! It connects to none of them. A database is enabled if it has a slot of our name, so nothing is
//! started in other databases, and nothing in a restored or copied one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use crate::postgres::worker::{self, Assignment, Role, Worker};
use crate::postgres::{latch, shared, slot};
use crate::reader_state::ReaderState;

/// The longest wait before a failed log reader is tried again, and between two looks at the slots.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub fn run() {
    worker::connect(None);
    let mut posts: Vec<_> =
        shared::readers().iter().enumerate().map(|(index, state)| Post::new(index, state)).collect();
    loop {
        shared::launcher().arm();
        let databases = slot::enabled_databases();
        let wait = posts.iter_mut().zip(databases).map(|(post, database)| post.tend(database)).min();
        latch::wait(wait.unwrap_or(LONGEST_WAIT));
    }
}

/// One replication slot, and the log reader that we started for it.
struct Post {
    index: usize,
    state: &'static ReaderState,
    worker: Option<Worker>,
    not_before: Instant,
}

impl Post {
    fn new(index: usize, state: &'static ReaderState) -> Self {
        Self { index, state, worker: None, not_before: Instant::now() }
    }

    /// Starts or stops the log reader to suit the slot, and says how soon to look again.
    fn tend(&mut self, database: Option<Oid>) -> Duration {
        if let Some(worker) = self.worker.take_if(|worker| worker.has_ended()) {
            worker.forget();
            self.back_off();
        }
        // A log reader can outlive the launcher that started it, and then we are not told of its end.
        let is_inherited = self.worker.is_none() && self.state.reader_pid.load(SeqCst) != 0;
        if self.worker.is_some() || is_inherited {
            if self.state.database() != database {
                self.worker.iter().for_each(Worker::terminate);
                worker::stop_reader(self.state);
            }
            return if is_inherited { LONGEST_WAIT / 10 } else { LONGEST_WAIT };
        }

        if self.state.database() != database {
            self.state.assign(database);
            self.not_before = Instant::now();
        }
        let Some(database) = database else { return LONGEST_WAIT };
        if Instant::now() >= self.not_before {
            match Worker::start(Role::LogReader, Assignment::new(self.index, database)) {
                Ok(worker) => {
                    self.worker = Some(worker);
                    return LONGEST_WAIT;
                }
                Err(failure) => {
                    failure.warn();
                    self.state.note_cause(&failure);
                    self.back_off();
                }
            }
        }
        self.not_before.saturating_duration_since(Instant::now())
    }

    fn back_off(&mut self) {
        let failures = self.state.count_failure();
        self.not_before = Instant::now() + LONGEST_WAIT.min(Duration::from_millis(50 << failures.min(10)));
    }
}
