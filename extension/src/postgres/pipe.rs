//! The shared-memory queue from a decoder to its log reader.

use pg_cdc_protocol::batch;
use pgrx::PgSqlErrorCode::ERRCODE_CONNECTION_FAILURE;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, shm_mq_result};

use super::error::Failure;
use super::worker::{Assignment, Role, Worker};

/// Room for the decoder to go on while a batch is stored. A larger message passes through in parts.
const CAPACITY: usize = 8 * batch::FULL;

/// The log reader's end. The decoder lives no longer than it does, however this process ends.
pub struct Receiver {
    segment: *mut pg_sys::dsm_segment,
    queue: *mut pg_sys::shm_mq_handle,
    decoder: Worker,
}

pub enum Received<'a> {
    Message(&'a [u8]),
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

    /// Never waits.
    pub fn receive(&mut self) -> Received<'_> {
        let (mut length, mut data) = (0, std::ptr::null_mut());
        // SAFETY: the message stays where it is until the next call, which the borrow rules out.
        unsafe {
            match pg_sys::shm_mq_receive(self.queue, &mut length, &mut data, true) {
                shm_mq_result::SHM_MQ_SUCCESS => Received::Message(std::slice::from_raw_parts(data.cast(), length)),
                shm_mq_result::SHM_MQ_WOULD_BLOCK => Received::Nothing,
                _ => Received::End,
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
    pub fn send(&mut self, message: &[u8]) {
        // SAFETY: the message is copied before the call returns.
        let result = unsafe { pg_sys::shm_mq_send(self.0, message.len(), message.as_ptr().cast(), false, true) };
        if result != shm_mq_result::SHM_MQ_SUCCESS {
            reader_is_gone();
        }
    }
}

fn reader_is_gone() -> ! {
    Failure::new(ERRCODE_CONNECTION_FAILURE, "the log reader has ended").raise()
}
