//! Passing on who made the changes, to a subscriber that records or publishes them. No I/O.
//!
//! A transaction there has one author. So a commit falls wherever the publisher's next transaction has another.

use pg_cdc_protocol::segment::{Entry, Segment};
use pg_cdc_protocol::{FormatError, Lsn};

/// Who made the changes of the subscriber's open transaction.
#[derive(Default)]
pub enum Authors {
    /// It has none yet.
    #[default]
    None,
    /// An `Author` in JSON.
    One(String),
    /// Several did, or someone unknown; or it holds a copy.
    Unknown,
}

impl Authors {
    pub fn add(&mut self, author: Option<&str>) {
        match (&*self, author) {
            (Self::None, Some(author)) => *self = Self::One(author.into()),
            (Self::One(known), Some(author)) if known == author => {}
            _ => *self = Self::Unknown,
        }
    }
}

/// In rising order, the transactions that are followed by another author's.
pub fn last_of_each(segments: &[Segment], skips_echoes: bool) -> Result<Vec<Lsn>, FormatError> {
    let (mut found, mut previous, mut current) = (Vec::new(), None, (Lsn(0), None));
    let mut is_skipped = false;
    for entry in segments.iter().flat_map(Segment::entries) {
        match entry? {
            Entry::Transaction(transaction) => current = (transaction.lsn, None),
            Entry::Author(author) => current.1 = Some(author),
            Entry::Relay(relay) => is_skipped = skips_echoes && relay.is_echo,
            Entry::Commit if is_skipped => is_skipped = false,
            Entry::Commit => {
                found.extend(previous.replace(current).filter(|&(_, author)| author != current.1).map(|(lsn, _)| lsn));
            }
            _ => {}
        }
    }
    Ok(found)
}
