//! A run of pgoutput messages, as a log reader hands it to ingest.
//!
//! A batch may end anywhere, inside a transaction too, so that no size of transaction needs more
//! memory than another. Batches can be joined by putting one after the other. They are never stored.

use std::mem::take;
use std::time::Duration;

use crate::pgoutput::Message;
use crate::wire::{Cursor, put_counted};
use crate::{FormatError, Lsn, Xid};

/// The size at which a batch is handed over without waiting for the WAL to be drained.
pub const FULL: usize = 1 << 20;

/// The least time between two batches that are not full, unless someone is waiting. A busy server's commits share one.
pub const NAP: Duration = Duration::from_millis(10);

/// The longest that a change is held back while there is more log to read.
pub const LINGER: Duration = Duration::from_millis(100);

/// The largest message that is printed, and the largest command. With the rest of its batch it stays under the 1 GiB that PostgreSQL can allocate.
pub const MAX_MESSAGE: usize = 1_000_000_000;

/// What is said of a larger one.
pub const TOO_LARGE: &str =
    "A row has a character that UTF-8 lacks, or is too large to decode: it takes more than 1 GB.";

/// A batch that is being filled.
#[derive(Default)]
pub struct BatchWriter {
    messages: Vec<u8>,
}

impl BatchWriter {
    /// Adds a pgoutput message.
    pub fn push(&mut self, message: &[u8]) {
        put_counted(&mut self.messages, message);
    }

    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        self.messages.len()
    }

    /// Returns the batch and starts the next.
    pub fn finish(&mut self, progress: Progress) -> Vec<u8> {
        let mut heading = Vec::new();
        heading.extend(progress.read_lsn.0.to_be_bytes());
        heading.extend(progress.recent_xid.0.to_be_bytes());
        heading.push(progress.releases_log.into());
        heading.extend((self.messages.len() as u32).to_be_bytes());
        // A huge row is moved, and the usual buffer kept.
        let mut batch = if self.size() > 2 * FULL { take(&mut self.messages) } else { self.messages.clone() };
        batch.splice(..0, heading);
        self.messages.clear();
        batch
    }
}

/// How far the log reader had come at the end of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Every transaction that committed below this is complete in this batch or an earlier one.
    pub read_lsn: Lsn,
    /// A recent id, from which those in the batch take their epoch.
    pub recent_xid: Xid,
    /// The position is worth storing even without a message, so that the slot can move.
    pub releases_log: bool,
}

/// A message with the progress of its batch. `None` stands for the end of that batch.
pub type Item<'a> = (Progress, Option<Message<'a>>);

/// A batch that is being read.
pub struct Batch<'a> {
    /// Where it ends.
    pub progress: Progress,
    messages: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batches that were joined in `bytes`.
    pub fn split(bytes: &'a [u8]) -> impl Iterator<Item = Result<Self, FormatError>> {
        Cursor(bytes).repeat(|cursor| {
            let progress = Progress {
                read_lsn: Lsn(cursor.u64()?),
                recent_xid: Xid(cursor.u64()?),
                releases_log: cursor.u8()? != 0,
            };
            Ok(Self { progress, messages: cursor.counted()? })
        })
    }

    /// All that joined batches hold, in order.
    pub fn stream(bytes: &'a [u8]) -> impl Iterator<Item = Result<Item<'a>, FormatError>> {
        Self::split(bytes).flat_map(|batch| {
            let progress = batch.as_ref().ok().map(|batch| batch.progress);
            let messages = batch.as_ref().ok().map(Self::messages).into_iter().flatten();
            let messages = messages.filter_map(move |message| progress.map(|at| Ok((at, Some(message?)))));
            messages.chain([batch.map(|batch| (batch.progress, None))])
        })
    }

    /// Whether it brings nothing but progress.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Its messages.
    pub fn messages(&self) -> impl Iterator<Item = Result<Message<'a>, FormatError>> + use<'a> {
        Cursor(self.messages).repeat(|cursor| Message::parse(cursor.counted()?))
    }
}
