//! A database's log reader: the worker that takes batches from a decoder and stores them.
//!
//! It does not try to recover by itself. On any error it ends, its transaction rolls back, its decoder
//! ends with it, and the launcher starts another at the stored position.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::batch::{self, Batch};
use pgrx::PgSqlErrorCode::ERRCODE_CONNECTION_FAILURE;

use crate::cleanup::Cleanup;
use crate::ingest::Ingest;
use crate::ingest::store::{self, Mode};
use crate::notifications::Posted;
use crate::postgres::error::Failure;
use crate::postgres::pipe::{Received, Receiver};
use crate::postgres::transaction::in_transaction;
use crate::postgres::worker::{self, Assignment};
use crate::postgres::{latch, slot, wal};
use crate::reader_state::ReaderState;

/// The least time between two looks at whether capture is still paused.
const PAUSED_NAP: Duration = Duration::from_millis(20);

pub fn run(state: &ReaderState, assignment: Assignment) {
    worker::become_writer();
    let (mut cleanup, mut has_raised_offset) = (Cleanup::new(true), false);
    loop {
        let committed = state.committed.get();
        match in_transaction(|| if store::is_installed() { store::mode() } else { Mode::Disabled }) {
            Mode::Reading => read(state, assignment, &mut cleanup),
            Mode::Paused => {
                if !std::mem::replace(&mut has_raised_offset, true) {
                    in_transaction(store::raise_offset_at_start);
                }
                // Any commit in the database may be the one that resumes us.
                worker::report_activity(c"paused");
                latch::sleep_until(Instant::now() + PAUSED_NAP);
                let wait = clean(state, &mut cleanup, None);
                notify(state);
                state.doorbell.arm();
                if state.committed.get() == committed {
                    latch::wait(wait);
                }
                cleanup.note_activity();
            }
            // The extension was dropped, or disable_db() was interrupted. The slot would hold WAL for ever.
            Mode::Disabled => return slot::drop(assignment.database),
        }
    }
}

/// Stores batches until capture is paused or disabled.
fn read(state: &ReaderState, assignment: Assignment, cleanup: &mut Cleanup) {
    Point::ReaderStarting.pass_with(latch::wait);
    let Some(mut ingest) = in_transaction(|| (store::mode() == Mode::Reading).then(Ingest::load)) else { return };
    // The last log reader may have ended before it told anyone which commit the slot must wait for.
    wal::flush(wal::inserted());
    let mut pipe = Receiver::start_decoder(Assignment { start: ingest.stored_lsn(), ..assignment });
    worker::report_activity(c"reading the WAL");

    let mut batches = Vec::new();
    loop {
        let wait = clean(state, cleanup, Some(&mut ingest));
        notify(state);
        // Join what has piled up, so that a slow commit is shared by more changes.
        while batches.len() < ingest.batch_limit() {
            match pipe.receive(&mut batches) {
                Received::Batch => {}
                Received::Nothing => break,
                Received::End => Failure::new(ERRCODE_CONNECTION_FAILURE, "the decoder has ended").raise(),
            }
        }
        if batches.is_empty() {
            latch::wait(wait);
            continue;
        }

        if !store_all(state, &mut ingest, &batches, cleanup.has_run()) {
            break;
        }
        cleanup.note_activity();
        batches.clear();
        batches.shrink_to(2 * ingest.batch_limit() + batch::FULL);
    }
    state.is_decoding.store(false, SeqCst);
    pipe.stop_decoder();
}

/// Stores joined batches, in one transaction unless they touch very many tables. False if capture is no longer on.
fn store_all(state: &ReaderState, ingest: &mut Ingest, batches: &[u8], has_cleaned: bool) -> bool {
    let mut stream = Batch::stream(batches).peekable();
    while stream.peek().is_some() {
        let stored = in_transaction(|| (store::mode() == Mode::Reading).then(|| ingest.store(&mut stream)));
        let Some(captured) = stored else { return false };
        let stored_until = wal::last_commit();
        Point::BatchCommitted.pass_with(latch::wait);
        notify(state);
        state.has_queues.store(ingest.has_queues(), SeqCst);
        state.stored_until.raise(stored_until);
        state.stored.raise(ingest.stored_lsn());
        state.set_captured(captured, has_cleaned);
    }
    true
}

fn clean(state: &ReaderState, cleanup: &mut Cleanup, ingest: Option<&mut Ingest>) -> Duration {
    state.is_cleaning.store(true, SeqCst);
    let wait = cleanup.run_if_due(ingest);
    state.is_cleaning.store(false, SeqCst);
    if cleanup.has_run() {
        state.set_cleaned();
    }
    wait
}

/// Sends the notifications that have been posted, and has the next one wake us.
fn notify(state: &ReaderState) {
    state.mail.arm();
    if let Some(posted) = Posted::take() {
        in_transaction(|| posted.send());
    }
}
