//! What a walsender and its client say inside CopyData, once replication has started.

use crate::wire::Cursor;
use crate::{FormatError, Lsn};

/// One message of the server's.
#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// A message of the output plugin. For a commit, the LSN is the end of its record.
    Data(Lsn, &'a [u8]),
    /// A sign of life.
    KeepAlive {
        /// Every transaction that committed below this has been sent.
        sent_lsn: Lsn,
        /// The server is about to give up on us.
        wants_reply: bool,
    },
}

impl<'a> Message<'a> {
    /// Reads the whole of a CopyData's contents.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FormatError> {
        let cursor = &mut Cursor(bytes);
        match cursor.u8()? {
            b'w' => {
                let (lsn, _log_end, _clock) = (cursor.u64()?, cursor.u64()?, cursor.u64()?);
                Ok(Self::Data(Lsn(lsn), cursor.0))
            }
            b'k' => {
                let (sent_lsn, _clock) = (Lsn(cursor.u64()?), cursor.u64()?);
                Ok(Self::KeepAlive { sent_lsn, wants_reply: cursor.u8()? != 0 })
            }
            tag => Err(FormatError::UnknownTag { what: "replication message", tag }),
        }
    }
}

/// The client's status update. The slot moves to `stored`. `clock` is in microseconds since 2000.
pub fn feedback(received: Lsn, stored: Lsn, clock: u64, wants_reply: bool) -> Vec<u8> {
    let fields = [received.0, stored.0, stored.0, clock].into_iter().flat_map(u64::to_be_bytes);
    [b'r'].into_iter().chain(fields).chain([wants_reply.into()]).collect()
}
