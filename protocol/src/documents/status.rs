//! The monitoring views and the findings of `cdc.diagnose()`. Columns that `pgcdc` only passes on are in `rest`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Serialize, Deserialize)]
pub struct StatusViews {
    /// `None` where the database is not enabled.
    pub log: Option<LogStatus>,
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
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub severity: String,
    pub leg: String,
    pub object: String,
    pub problem: String,
    pub advice: Option<String>,
}
