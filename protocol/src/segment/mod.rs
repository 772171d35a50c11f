//! A segment: one stored row of a publication's queue.
//!
//! A segment holds whole transactions in commit order, except that its first may have begun in the
//! segment before and its last may go on in the next. It describes every table that it mentions, so
//! it can be read with no catalog and no earlier segment.
//!
//! Most subscribers need only the changes. Others need *details* too: ordinals, whole old rows and origins. Those are
//! entries of their own, which a queue has only if its publication asks for them, and which a reader may pass over.
//! They, authors, what agents say of their own transactions, and [`Value::Bytea`](crate::Value::Bytea) are what format 2 adds to format 1.
//!
//! ```text
//! version (1 byte), the Head before it, the Head after it, the entries' size (4 bytes), the entries as an LZ4 block,
//! the CRC-32 of all that (4 bytes)
//! ```

mod entry;

pub use entry::{Command, Entry, Relay};

use crate::wire::Cursor;
use crate::{FormatError, Lsn};

/// The version of the format that this release writes.
const VERSION: u8 = 2;

/// No LZ4 block expands by more, so a larger claim is refused before any memory is taken.
const MAX_EXPANSION: usize = 255;

/// The end of a queue, as it stands between two segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub struct Head {
    /// The number of segments so far, which is also the number of the last.
    pub segments: u64,
    /// The number of transactions that have ended.
    pub transactions: u64,
    /// The number of commands.
    pub commands: u64,
    /// The last transaction that has ended.
    pub complete_lsn: Lsn,
    /// The last transaction that has begun.
    pub last_lsn: Lsn,
    /// Its commit time. A restored publisher uses LSNs a second time, but not with the same times.
    pub last_commit_time: i64,
}

impl Head {
    /// Whether the last transaction goes on in the next segment.
    pub fn is_open(&self) -> bool {
        self.last_lsn != self.complete_lsn
    }

    /// Moves the head past `entry`.
    pub fn advance(&mut self, entry: &Entry) {
        match entry {
            Entry::Transaction(transaction) => {
                (self.last_lsn, self.last_commit_time) = (transaction.lsn, transaction.commit_time)
            }
            Entry::Command(..) | Entry::Truncate(_) | Entry::Remove(..) => self.commands += 1,
            Entry::Attach(..) | Entry::Gap(..) | Entry::Alter(..) => self.commands += 1,
            Entry::Commit => {
                self.transactions += 1;
                self.complete_lsn = self.last_lsn;
            }
            Entry::Relay(_)
            | Entry::Time(_)
            | Entry::Seen(_)
            | Entry::Table(..)
            | Entry::Partition(..)
            | Entry::Tracer(_) => {}
            Entry::Origin(_) | Entry::Ordinal(_) | Entry::OldRow(_) | Entry::Author(_) => {}
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        for field in [self.segments, self.transactions, self.commands, self.complete_lsn.0, self.last_lsn.0] {
            out.extend(field.to_be_bytes());
        }
        out.extend(self.last_commit_time.to_be_bytes());
    }

    fn parse(cursor: &mut Cursor) -> Result<Self, FormatError> {
        Ok(Self {
            segments: cursor.u64()?,
            transactions: cursor.u64()?,
            commands: cursor.u64()?,
            complete_lsn: Lsn(cursor.u64()?),
            last_lsn: Lsn(cursor.u64()?),
            last_commit_time: cursor.u64()?.cast_signed(),
        })
    }
}

/// A segment's entries, and the heads on either side of them.
#[derive(Debug, PartialEq, Eq)]
pub struct Segment {
    /// Equal to the previous segment's `after`, which is how a reader knows that none is missing.
    pub before: Head,
    /// The head once this segment is stored.
    pub after: Head,
    entries: Vec<u8>,
}

impl Segment {
    /// An empty segment that follows `head`.
    pub fn following(head: Head) -> Self {
        Self { before: head, after: Head { segments: head.segments + 1, ..head }, entries: Vec::new() }
    }

    /// Adds an entry.
    pub fn push(&mut self, entry: &Entry) {
        self.after.advance(entry);
        entry.put(&mut self.entries);
    }

    /// Whether it has no entry.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The bytes that its entries take.
    pub fn size(&self) -> usize {
        self.entries.len()
    }

    /// Its entries.
    pub fn entries(&self) -> impl Iterator<Item = Result<Entry<'_>, FormatError>> {
        Cursor(&self.entries).repeat(Entry::parse)
    }

    /// Its stored form.
    pub fn encode(&self) -> Vec<u8> {
        let mut heading = vec![VERSION];
        self.before.put(&mut heading);
        self.after.put(&mut heading);
        heading.extend((self.entries.len() as u32).to_be_bytes());
        let mut out = lz4_flex::compress(&self.entries);
        out.splice(..0, heading);
        out.extend(crc32fast::hash(&out).to_be_bytes());
        out
    }

    /// A stored segment's `before` and `after`, without the work of decompressing it.
    pub fn heads(bytes: &[u8]) -> Result<(Head, Head), FormatError> {
        Self::parse_heads(&mut Cursor(bytes))
    }

    fn parse_heads(cursor: &mut Cursor) -> Result<(Head, Head), FormatError> {
        match cursor.u8()? {
            1..=VERSION => Ok((Head::parse(cursor)?, Head::parse(cursor)?)),
            version => Err(FormatError::NewerVersion(version)),
        }
    }

    /// Reads the stored form.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let (sealed, sum) = bytes.split_last_chunk().ok_or(FormatError::CutOff)?;
        let mut cursor = Cursor(sealed);
        let (before, after) = Self::parse_heads(&mut cursor)?;
        // LZ4 would hand damaged values on, and not every server has checksums on its pages.
        if crc32fast::hash(sealed) != u32::from_be_bytes(*sum) {
            return Err(FormatError::Malformed("a segment does not match its checksum".into()));
        }
        let size = cursor.u32()? as usize;
        if size / MAX_EXPANSION > cursor.0.len() {
            return Err(FormatError::CutOff);
        }
        let entries =
            lz4_flex::decompress(cursor.0, size).map_err(|error| FormatError::Malformed(error.to_string()))?;
        if entries.len() != size {
            return Err(FormatError::CutOff);
        }
        Ok(Self { before, after, entries })
    }
}
