//! The shared-memory queue from a decoder to its log reader.

use pg_cdc_protocol::batch;
use pgrx::PgSqlErrorCode::ERRCODE_CONNECTION_FAILURE;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, shm_mq_result};

use super::error::Failure;
use super::worker::{Assignment, Role, Worker};

/// Room for the decoder to go on while a batch is stored.
const CAPACITY: usize = 8 * batch::FULL;

/// A batch passes in pieces, of which only the last is smaller than this. The queue would keep room for the largest.
const PIECE: usize = 2 * batch::FULL;

/// The log reader's end. The decoder lives no longer than it does, however this process ends.
pub struct Receiver {
    segment: *mut pg_sys::dsm_segment,
    queue: *mut pg_sys::shm_mq_handle,
    decoder: Worker,
}

pub enum Received {
    Batch,
    /// The latch is set when there is more.
    Nothing,
    End,
}

impl Receiver {
    /// Makes a pipe, and starts a decoder at its other end. Not inside a transaction.
    pub fn start_decoder(assignment: Assignment) -> Self {
        // SAFETY: with no resource owner, the segment stays mapped until it is detached; the handles are
        // allocated in TopMemoryContext.
        unsafe {
            let segment = pg_sys::dsm_create(CAPACITY, 0);
            let queue = pg_sys::shm_mq_create(pg_sys::dsm_segment_address(segment), CAPACITY);
            pg_sys::shm_mq_set_receiver(queue, pg_sys::MyProc);

            let assignment = Assignment { pipe: pg_sys::dsm_segment_handle(segment), ..assignment };
            let decoder = Worker::start(Role::Decoder, assignment).unwrap_or_else(|failure| failure.raise());
            let queue = pg_sys::shm_mq_attach(queue, segment, decoder.handle());
            pg_sys::on_dsm_detach(segment, Some(terminate), Datum::from(decoder.handle()));
            Self { segment, queue, decoder }
        }
    }

    /// Appends a batch to `batches`. It waits only for the rest of one.
    pub fn receive(&mut self, batches: &mut Vec<u8>) -> Received {
        let (mut length, mut data) = (0, std::ptr::null_mut());
        loop {
            // SAFETY: the piece stays where it is until the next call.
            unsafe {
                let is_first = length != PIECE;
                match pg_sys::shm_mq_receive(self.queue, &mut length, &mut data, is_first) {
                    shm_mq_result::SHM_MQ_SUCCESS if length == 0 => {}
                    shm_mq_result::SHM_MQ_SUCCESS => {
                        batches.extend_from_slice(std::slice::from_raw_parts(data.cast(), length))
                    }
                    shm_mq_result::SHM_MQ_WOULD_BLOCK => return Received::Nothing,
                    _ => return Received::End,
                }
            }
            if length < PIECE {
                return Received::Batch;
            }
        }
    }

    /// Returns when the decoder has ended and let go of the slot.
    pub fn stop_decoder(self) {
        // SAFETY: `self` is consumed. The decoder is told to end before it can find the queue gone.
        unsafe {
            pg_sys::TerminateBackgroundWorker(self.decoder.handle());
            pg_sys::WaitForBackgroundWorkerShutdown(self.decoder.handle());
            pg_sys::shm_mq_detach(self.queue);
            pg_sys::dsm_detach(self.segment);
        }
        self.decoder.forget();
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn terminate(_segment: *mut pg_sys::dsm_segment, decoder: Datum) {
    // SAFETY: the handle is freed only after the segment is detached.
    unsafe { pg_sys::TerminateBackgroundWorker(decoder.cast_mut_ptr()) }
}

/// The decoder's end.
pub struct Sender(*mut pg_sys::shm_mq_handle);

impl Sender {
    /// Not inside a transaction.
    pub fn attach(pipe: pg_sys::dsm_handle) -> Self {
        // SAFETY: the segment holds a queue that has no sender, and stays mapped until we end.
        unsafe {
            let segment = pg_sys::dsm_attach(pipe);
            if segment.is_null() {
                reader_is_gone();
            }
            let queue = pg_sys::dsm_segment_address(segment).cast();
            pg_sys::shm_mq_set_sender(queue, pg_sys::MyProc);
            Self(pg_sys::shm_mq_attach(queue, segment, std::ptr::null_mut()))
        }
    }

    /// Waits for room.
    pub fn send(&mut self, batch: &[u8]) {
        let (whole, last) = batch.split_at(batch.len() - batch.len() % PIECE);
        for piece in whole.chunks(PIECE).chain([last]) {
            // SAFETY: the piece is copied before the call returns.
            let result = unsafe { pg_sys::shm_mq_send(self.0, piece.len(), piece.as_ptr().cast(), false, true) };
            if result != shm_mq_result::SHM_MQ_SUCCESS {
                reader_is_gone();
            }
        }
    }
}

fn reader_is_gone() -> ! {
    Failure::new(ERRCODE_CONNECTION_FAILURE, "the log reader has ended").raise()
}
