//! Places at which a test can hold a process, and so have a fault strike exactly there. Release builds leave them out.
//!
//! The test makes a file with the point's name in the folder that [`FOLDER`] names. The first process to come by renames
//! it to [`REACHED`], and waits until the test has removed that.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::time::Duration;

/// The environment variable that names the folder.
pub const FOLDER: &str = "PG_CDC_FAIL_POINTS";

/// The file that exists while a process is held.
pub const REACHED: &str = "reached";

/// A place just before or after a commit.
#[derive(Clone, Copy, Debug)]
pub enum Point {
    /// A log reader has not loaded its state. Under `enable_db`, there is a slot and no position.
    ReaderStarting,
    /// Ingest has taken up a table's new route, and not committed.
    RouteAdopted,
    /// A batch is written, and not committed.
    BatchWritten,
    /// It is committed, and the slot has not been told.
    BatchCommitted,
    /// The queues are cleaned up, and that is not committed.
    QueuesCleaned,
    /// The same for history.
    HistoryCleaned,
    /// The agent has found that the subscriber lacks a snapshot, and not yet looked at its tables.
    SnapshotBegun,
    /// It has loaded a snapshot, and not committed.
    SnapshotLoaded,
    /// It has applied changes, and not committed.
    Applied,
    /// It has committed them, and not told the distributor.
    ApplyCommitted,
    /// It has written an entry of a lake's journal, and no table has that.
    Journaled,
    /// One table has it.
    TableCommitted,
    /// It has sent a change or a snapshot's row to Kafka.
    Sent,
    /// It has committed a Kafka transaction that ran long, without a new position.
    CommittedEarly,
    /// It has applied a part of a transaction that the publisher has yet to commit.
    AppliedAhead,
    /// That has committed, and the agent has yet to compare the two.
    TakenOver,
    /// It has altered a table, and not committed.
    Altered,
    /// It has copied a table again, and not committed.
    CopiedAgain,
    /// `pgcdc validate` has compared or repaired, and not committed.
    Compared,
}

impl Point {
    /// The name of its file.
    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// Returns at once, unless a test has asked for this point.
    #[inline]
    pub fn pass(self) {
        self.pass_with(std::thread::sleep);
    }

    /// The same for a process that must `nap` in a way of its own, to answer signals.
    #[inline]
    pub fn pass_with(self, nap: fn(Duration)) {
        if cfg!(debug_assertions)
            && let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from)
            && std::fs::rename(folder.join(self.name()), folder.join(REACHED)).is_ok()
        {
            while folder.join(REACHED).exists() {
                nap(Duration::from_millis(2));
            }
        }
    }
}
