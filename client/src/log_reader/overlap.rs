//! Making sure that the publisher's log is still the one that has been read.
//!
//! A server whose files were put back to an earlier copy keeps its identity, and writes other changes at LSNs that we
//! have passed. Its slot is then behind our position, as it is after a mere crash. So the stream starts at the last
//! commit that we were sent. Between there and our position it must bring that commit, unless the slot is past it,
//! and no other. A transaction that we have in part must be the next after that.

use pg_cdc_protocol::Lsn;
use serde::{Deserialize, Serialize};

use super::Stop;

/// What tells a transaction from any other that might have committed in its place.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub lsn: Lsn,
    time: u64,
}

impl Commit {
    /// That which a Begin message announces.
    pub fn of(message: &[u8]) -> Option<Self> {
        let (lsn, rest) = message.strip_prefix(b"B")?.split_first_chunk()?;
        Some(Self { lsn: Lsn(u64::from_be_bytes(*lsn)), time: u64::from_be_bytes(*rest.first_chunk()?) })
    }
}

/// The transactions on either side of a position.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Neighbours {
    /// The last that is complete. In a batch that completes none it is `None`, and the stored one stays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<Commit>,
    /// One that has been begun.
    pub open: Option<Commit>,
}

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
