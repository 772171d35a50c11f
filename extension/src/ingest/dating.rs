//! The commit times that history gets. They never fall, so that a time names one point of it, and what is older by
//! its time is also earlier by its LSN. `sql/3-sources/reader/clock.sql` has the rest.
//!
//! Where a transaction's own time cannot be right, it gets one that is not earlier than its commit: history may then
//! expire late, but never early. The queue keeps the time as it was logged, which tells a transaction from any other.

use pg_cdc_protocol::Xid;

use super::store::{self, ClockState};
use crate::postgres::clock;

/// In microseconds. Commits take their time a moment before their place in the WAL, so that two can be out of order.
const DISORDER: i64 = 1_000_000;

/// The wider margin for a remote clock. We cannot watch that one, so we must rule out a stalled commit.
const REMOTE_DISORDER: i64 = 60 * DISORDER;

/// In seconds. A smaller step of the clock is not looked into.
const NOTABLE_STEP: f64 = 0.5;

pub struct Dating {
    is_remote: bool,
    state: ClockState,
    /// The clock's offset when `state` was read.
    offset: Option<f64>,
    now: i64,
    /// The publisher's next id at the end of the last batch, and our time then. Transactions from it on are younger.
    earlier: Option<(Xid, i64)>,
}

impl Dating {
    pub fn new(is_remote: bool) -> Self {
        Self { is_remote, state: ClockState::default(), offset: None, now: 0, earlier: None }
    }

    /// To be called at the start of each of the log reader's transactions.
    pub fn read_clock(&mut self) {
        let offset = clock::offset();
        if self.offset.is_none_or(|known| (offset - known).abs() > NOTABLE_STEP) {
            (self.state, self.offset) = (store::clock_state(), Some(offset));
        }
        self.now = clock::now();
    }

    pub fn end_batch(&mut self, next_xid: Xid) {
        self.earlier = Some((next_xid, self.now));
    }

    /// The time of the next transaction, which was logged with this one.
    pub fn date(&mut self, xid: Xid, logged: i64) -> i64 {
        let last = self.state.last.unwrap_or(i64::MIN);
        let behind = last.saturating_sub(logged);
        // A remote publisher's clock may have been behind all along, and ours is the one that history expires by.
        let is_slow = |(next_xid, then): (Xid, i64)| xid >= next_xid && then.saturating_sub(logged) > REMOTE_DISORDER;
        let time = if self.is_remote && (behind > REMOTE_DISORDER || self.earlier.is_some_and(is_slow)) {
            self.now
        } else if !self.is_remote && behind > DISORDER {
            self.state.set_back_from.unwrap_or(last)
        } else if self.now >= last {
            // It cannot have committed after we read it, unless it is our clock that is behind.
            logged.min(self.now)
        } else {
            logged
        };
        self.follow(time)
    }

    /// The time of the same transaction, once we know that it was logged with that of another server's commit.
    pub fn date_replayed(&mut self) -> i64 {
        self.follow(self.now)
    }

    fn follow(&mut self, time: i64) -> i64 {
        *self.state.last.insert(self.state.last.map_or(time, |last| last.max(time)))
    }
}
