//! What a remote log reader and the distributor tell each other.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Lsn;

/// What the distributor wants of its log reader.
#[derive(Deserialize)]
pub struct Requests {
    /// `None` unless the database is enabled for a remote publisher.
    pub publisher: Option<Assignment>,
    /// The publishers that `disable_db()` has given up, from which our objects are to be removed.
    pub former: Vec<FormerPublisher>,
    pub requests: Vec<Request>,
    /// Each a publication and a token.
    pub tracers: Vec<(i32, i64)>,
    /// The schemas that are published whole.
    pub schemas: Vec<String>,
}

/// The publisher that is to be read.
#[derive(Deserialize)]
pub struct Assignment {
    pub address: String,
    pub slot_name: String,
    pub identity: Option<String>,
    pub encoding: String,
    pub failover: bool,
    pub mode: CaptureMode,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaptureMode {
    /// The publisher is to get a new slot.
    Starting,
    Reading,
    Paused,
    /// The distributor is not the database that was enabled.
    Copied,
}

/// A publisher that has been given up.
#[derive(Deserialize)]
pub struct FormerPublisher {
    pub address: String,
    pub slot_name: String,
    pub identity: Option<String>,
}

/// What a table is captured and published for, as of the last call that changed it.
#[derive(Deserialize)]
pub struct Request {
    pub relation: u32,
    /// The id of the table's newest request. The publisher's report carries it back.
    pub number: i64,
    /// All of the table's requests have failed for a reason that will not pass.
    pub is_refused: bool,
    pub uses: Value,
}

impl Requests {
    /// Whether the publisher is still to be read as `assignment` said.
    pub fn continues(&self, assignment: &Assignment, mode: CaptureMode) -> bool {
        self.publisher.as_ref().is_some_and(|now| {
            (&now.address, &now.slot_name, now.failover, now.mode)
                == (&assignment.address, &assignment.slot_name, assignment.failover, mode)
        })
    }
}

/// How a log reader is doing.
#[derive(Serialize)]
pub struct Heartbeat {
    /// It has made progress, so an earlier error has passed.
    pub is_well: bool,
    pub has_triggers: Option<bool>,
    /// A `pg_snapshot` of the publisher.
    pub seen: String,
    pub log_end: Lsn,
    pub restart_lsn: Option<Lsn>,
    /// For how many seconds it has been behind.
    pub lag: f64,
    /// The last call of `cdc.wait_for_capture()` that may now return.
    pub answered: Option<i64>,
}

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
