//! The monitoring views and the findings of `cdc.diagnose()`. Columns that `pgcdc` only passes on are in `rest`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::two_way::{Conflicts, NodeId};

#[derive(Serialize, Deserialize)]
pub struct StatusViews {
    /// `None` where the database is not enabled.
    pub log: Option<LogStatus>,
    /// The publisher's name.
    #[serde(default)]
    pub database: String,
    pub queues: Vec<QueueStatus>,
    pub subscriptions: Vec<SubscriptionStatus>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
pub struct LogStatus {
    pub state: String,
    pub slot_name: Option<String>,
    /// The address of one that is remote.
    pub publisher: Option<String>,
    pub lag_seconds: Option<f64>,
    pub unread_log_bytes: Option<u64>,
    pub retained_log_bytes: Option<u64>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct QueueStatus {
    pub publication: String,
    pub queue_size: u64,
    pub queue_age_seconds: f64,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct SubscriptionStatus {
    pub subscription: String,
    pub state: String,
    pub lag_seconds: Option<f64>,
    pub end_to_end_lag_seconds: Option<f64>,
    pub last_sync_seconds: Option<f64>,
    pub agent_is_running: bool,
    pub blocked_by: Option<String>,
    pub pending_transactions: Option<u64>,
    pub pending_commands: Option<u64>,
    pub snapshot_rows: Option<u64>,
    pub snapshot_percent: Option<u64>,
    pub delivered_transactions: u64,
    pub delivered_commands: u64,
    pub origin_column: Option<String>,
    /// `None` unless it is two-way.
    pub conflicts: Option<Conflicts>,
    /// Some of its articles carry neither deletes nor truncations.
    #[serde(default)]
    pub is_archive: bool,
    pub surroundings: Option<Surroundings>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// What an agent last found on a subscriber that is more than the end of one subscription.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Surroundings {
    /// The name of its database.
    pub subscriber: String,
    /// The other subscriptions that feed its tables.
    pub feeders: Vec<String>,
    /// How many rows have given way in the last day, up to a limit.
    pub conflicts: u64,
    pub onward: Vec<Onward>,
    pub node: Option<NodeId>,
    /// The statements that would keep its sequences apart from the publisher's.
    pub sequences: Option<String>,
    /// The tables that a node does not send back.
    pub unpublished: Option<String>,
}

/// A subscription further down a chain.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Onward {
    pub id: String,
    /// The subscriptions that lead there, each with its subscriber.
    pub path: Vec<(String, String)>,
    pub state: String,
    /// When the oldest change that waits on that way was first committed, in microseconds since 2000.
    pub waiting_since: Option<i64>,
    /// Only in status: how far that end is behind this publisher.
    #[serde(default)]
    pub lag_seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub severity: String,
    pub leg: String,
    pub object: String,
    pub problem: String,
    pub advice: Option<String>,
}
