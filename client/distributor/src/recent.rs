//! The latest reads of a queue, so that its subscriptions fetch each segment once between them. No I/O.
//!
//! Segments are only ever added at the end. So a read that began after one place and ended at another has all that
//! lies between the two, for whoever asks.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::Subscription;

/// A subscription that is further behind than this reads for itself.
const KEPT_BYTES: usize = 8 << 20;
const KEPT_READS: usize = 256;

/// A segment's `last_lsn` and number, by which a queue is sorted.
pub type Place = (Lsn, i64);

pub struct Read {
    pub after: Place,
    pub segments: Vec<(Place, Arc<[u8]>)>,
    /// A time at which nothing followed these segments, if there is one.
    pub was_last_at: Option<Instant>,
    /// The subscriptions that were entitled to them, each with its revision.
    pub revisions: HashMap<String, i32>,
}

impl Read {
    fn covers(&self, place: Place) -> bool {
        self.after <= place && place <= self.segments.last().map_or(self.after, |&(last, _)| last)
    }

    fn size(&self) -> usize {
        self.segments.iter().map(|(_, segment)| segment.len()).sum()
    }
}

#[derive(Default)]
pub struct Recent {
    reads: Mutex<VecDeque<Read>>,
    /// Whoever holds it is reading, and the others wait for what that brings.
    pub turn: tokio::sync::Mutex<()>,
}

impl Recent {
    pub fn add(&self, read: Read) {
        let mut reads = self.reads.lock().unwrap_or_else(PoisonError::into_inner);
        reads.push_back(read);
        let mut bytes: usize = reads.iter().map(Read::size).sum();
        while bytes > KEPT_BYTES || reads.len() > KEPT_READS {
            bytes -= reads.pop_front().map_or(0, |oldest| oldest.size());
        }
    }

    /// The segments that are known to follow a place, and a time at which nothing followed those.
    pub fn after(&self, mut place: Place, reader: &Subscription) -> (Vec<Arc<[u8]>>, Option<Instant>) {
        let (mut segments, mut was_last_at) = (Vec::new(), None);
        for read in self.reads.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            if read.covers(place) && read.revisions.get(&reader.id) == Some(&reader.revision) {
                for (next, segment) in &read.segments[read.segments.partition_point(|&(it, _)| it <= place)..] {
                    segments.push(Arc::clone(segment));
                    (place, was_last_at) = (*next, None);
                }
                was_last_at = was_last_at.max(read.was_last_at);
            }
        }
        (segments, was_last_at)
    }
}
