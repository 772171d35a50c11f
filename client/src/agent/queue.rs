//! Reading a publication's queue, with proof that no segment is missing.

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::segment::{Head, Segment};

use super::changes_missing;
use super::distributor::{Distributor, Subscription};
use crate::Failure;

pub struct QueueReader<'a> {
    distributor: &'a Distributor,
    subscription: &'a Subscription,
    start: Lsn,
    /// After the last segment that was read.
    head: Option<Head>,
}

impl<'a> QueueReader<'a> {
    /// Starts with the segment in which the first transaction after `start` begins.
    pub fn after(start: Lsn, distributor: &'a Distributor, subscription: &'a Subscription) -> Self {
        Self { distributor, subscription, start, head: None }
    }

    /// The next segments, as they are stored. None at the end of the queue.
    pub async fn read(&mut self) -> Result<Vec<Vec<u8>>, Failure> {
        let after = self.head.map_or((self.start, i64::MAX), |head| (head.last_lsn, head.segments.cast_signed()));
        let mut segments = Vec::new();
        for segment in self.distributor.read(self.subscription, after).await? {
            let segment = segment.ok_or_else(|| self.missing())?;
            let (before, after) = Segment::heads(&segment)?;
            // Whatever began before the first segment must be something that the subscriber has.
            if !self.head.map_or(before.last_lsn <= self.start, |head| head == before) {
                return Err(self.missing());
            }
            self.head = Some(after);
            segments.push(segment);
        }
        Ok(segments)
    }

    fn missing(&self) -> Failure {
        let lsn = self.head.map_or(self.start, |head| head.complete_lsn);
        Failure::new(&changes_missing(), format!("the queue no longer holds what follows {lsn}")).needing_snapshot()
    }
}
