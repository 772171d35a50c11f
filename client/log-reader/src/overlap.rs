//! Making sure that the publisher's WAL is still the one that has been read.
//!
//! A server whose files were put back to an earlier copy keeps its identity, and writes other changes at LSNs that we
//! have passed. Its slot is then behind our position, as it is after a mere crash. So the stream starts at the last
//! commit that we were sent. Between there and our position it must bring that commit, unless the slot is past it,
//! and no other. A transaction that we have in part must be the next after that.

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{Commit, Neighbours};
use pgcdc_error::Result;

use crate::stop::Stop;

/// The stretch of the stream that lies before the stored position.
pub struct Overlap {
    end: Lsn,
    owed: Option<Commit>,
    /// The one that is stored in part, until it is begun again.
    pub next: Option<Commit>,
    is_passed: bool,
}

impl Overlap {
    pub fn new(slot: Lsn, Neighbours { last, open }: Neighbours, stored: Lsn) -> Self {
        Self { end: stored, owed: last.filter(|last| last.lsn >= slot), next: open, is_passed: slot >= stored }
    }

    /// Until then the slot must stay where it is, or the next start could not tell.
    pub fn is_passed(&self) -> bool {
        self.is_passed
    }

    /// Whether ingest is to have a message. A table is described only once, so it needs that in any case.
    pub fn admits(&mut self, message: &[u8]) -> Result<bool, Stop> {
        if let Some(commit) = Commit::of(message) {
            self.reach(commit.lsn)?;
            let expected = if self.is_passed { self.next.take().or(Some(commit)) } else { self.owed.take() };
            if expected != Some(commit) {
                return Err(diverged());
            }
        }
        Ok(self.is_passed || message.starts_with(b"R"))
    }

    /// Every transaction that committed below `lsn` has been sent.
    pub fn reach(&mut self, lsn: Lsn) -> Result<(), Stop> {
        if lsn >= self.end && self.owed.is_some() || self.next.is_some_and(|next| lsn > next.lsn) {
            return Err(diverged());
        }
        self.is_passed |= lsn >= self.end;
        Ok(())
    }
}

fn diverged() -> Stop {
    Stop::Fault("The publisher has been restored to an earlier state.".into())
}
