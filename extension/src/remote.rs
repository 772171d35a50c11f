//! The backend that serves `pgcdc log-reader`: it does with that one's batches what a worker does with its decoder's.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use pg_cdc_protocol::batch::Batch;
use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::cleanup::Cleanup;
use crate::ingest::Ingest;
use crate::notifications::Posted;
use crate::postgres::error::Failure;
use crate::postgres::{latch, shared};

const LONGEST_WAIT: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(10);

thread_local! {
    /// We take the state out while it is used, so that an error drops it. After a failed commit it is stale, and the
    /// position's key refuses its next batch.
    static STATE: Cell<Option<(Ingest, Cleanup)>> = const { Cell::new(None) };
}

/// To be called whenever a stream starts, since each brings its own Relation messages.
pub fn start() {
    STATE.set(Some((Ingest::load(), Cleanup::new(false))));
}

pub fn store(batches: &[u8], has_early_descriptions: bool) {
    with_state(|ingest, _| {
        ingest.expect_early_descriptions(has_early_descriptions);
        ingest.store(Batch::stream(batches));
    });
}

/// True if it has left work.
pub fn clean(is_due: bool) -> bool {
    with_state(|ingest, cleanup| {
        if is_due {
            cleanup.make_due()
        } else {
            cleanup.note_activity()
        }
        cleanup.run_if_due(Some(ingest));
        cleanup.has_more()
    })
}

fn with_state<T>(work: impl FnOnce(&mut Ingest, &mut Cleanup) -> T) -> T {
    let Some((mut ingest, mut cleanup)) = STATE.take() else {
        Failure::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "this connection has not started to ingest")
            .with_hint("Connect the log reader to the distributor itself, and not through a pooler.")
            .raise()
    };
    let outcome = work(&mut ingest, &mut cleanup);
    STATE.set(Some((ingest, cleanup)));
    outcome
}

/// Numbers a new question to all remote log readers. Numbers start from the clock, so they rise across a restart.
pub fn ask() -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let _ = shared::questions().compare_exchange(0, now, SeqCst, SeqCst);
    shared::questions().fetch_add(1, SeqCst) + 1
}

/// The number of the last question, once that is not `known` or a second has passed.
///
/// The log reader keeps a connection waiting here, which also sends the notifications that a worker would.
pub fn last_question(known: u64) -> u64 {
    let started = Instant::now();
    while shared::questions().load(SeqCst) == known && started.elapsed() < LONGEST_WAIT {
        if let Some(posted) = Posted::take() {
            posted.send();
            break;
        }
        latch::wait(NAP);
    }
    shared::questions().load(SeqCst)
}
