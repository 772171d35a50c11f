//! `pgcdc status`: the three legs of a change's way, and which of them is at fault.
//!
//! The extension does the diagnosis, in `sql/replication/diagnose.sql`. This shows it, and `metrics` counts it.

pub mod metrics;

use std::fmt;
use std::io::Write;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tabwriter::TabWriter;

use crate::Failure;
use crate::agent::distributor::Distributor;
use crate::connection::Target;
use crate::name::printable;

const LEGS: [&str; 3] = ["log", "queue", "subscriber"];

/// How much log a remote publisher keeps for slot `$1`, and how much of it is unread.
const HELD: &str = "SELECT json_build_array(pg_current_wal_lsn() - restart_lsn, greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0))
                    FROM pg_replication_slots WHERE slot_name = $1";
const PATIENCE: Duration = Duration::from_secs(3);

/// The state of a database's replication. Its JSON has every column of the views that it is made from.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// Whether `--check` passes.
    #[serde(default)]
    pub is_healthy: bool,
    /// The first leg that has a problem.
    #[serde(default)]
    leg_at_fault: Option<String>,
    /// `None` where the database is not enabled.
    log: Option<Log>,
    queues: Vec<Queue>,
    subscriptions: Vec<Subscription>,
    findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
struct Log {
    state: String,
    slot_name: Option<String>,
    /// The address of one that is remote.
    publisher: Option<String>,
    lag_seconds: Option<f64>,
    unread_log_bytes: Option<u64>,
    retained_log_bytes: Option<u64>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Queue {
    publication: String,
    queue_size: u64,
    queue_age_seconds: f64,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Subscription {
    subscription: String,
    state: String,
    lag_seconds: Option<f64>,
    last_sync_seconds: Option<f64>,
    agent_is_running: bool,
    blocked_by: Option<String>,
    pending_transactions: Option<u64>,
    pending_commands: Option<u64>,
    snapshot_rows: Option<u64>,
    snapshot_percent: Option<u64>,
    delivered_transactions: u64,
    delivered_commands: u64,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Finding {
    severity: String,
    leg: String,
    object: String,
    problem: String,
    advice: Option<String>,
}

impl Status {
    /// `max_lag` takes the place of the lags at which the diagnosis speaks up by itself.
    pub async fn read(distributor: &Target, max_lag: Option<Duration>) -> Result<Self, Failure> {
        let distributor = Distributor::connect(distributor).await?;
        let session = distributor.session();
        let max_lag = max_lag.map(|lag| format!("{} microseconds", lag.as_micros().min(1 << 60))).unwrap_or_default();
        session.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY").await?;
        let sql = "SELECT cdc_internal.status(cdc_internal.caller(), nullif($1, '')::interval)";
        let mut status: Self = session.read(sql, &[&max_lag]).await?;
        session.commit().await?;
        // The publisher's log grows most when there is no log reader to say so.
        if let Some(log) = status.log.as_mut().filter(|log| log.publisher.is_some() && log.state != "running")
            && let Some(remote) = distributor.remote().await?
            && let Ok(Ok(sizes)) = tokio::time::timeout(PATIENCE, remote.fetch(HELD, &[&remote.slot_name])).await
        {
            (log.retained_log_bytes, log.unread_log_bytes) = sizes;
        }
        distributor.close().await;

        // Findings come with errors first, and then in the order of the legs.
        let fault =
            status.findings.iter().find(|finding| finding.severity == "error" || LEGS.contains(&finding.leg.as_str()));
        (status.is_healthy, status.leg_at_fault) = (fault.is_none(), fault.map(|finding| finding.leg.clone()));
        Ok(status)
    }

    fn rows(&self) -> Vec<[String; 5]> {
        let time = |seconds: Option<f64>| {
            seconds.map_or("-".into(), |seconds| {
                humantime::format_duration(Duration::from_secs(seconds as u64)).to_string()
            })
        };
        let size = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| bytesize::ByteSize(bytes).to_string());
        let mut rows = vec![["LEG", "NAME", "STATE", "LAG", "BACKLOG"].map(String::from)];
        if let Some(log) = &self.log {
            let is_well = self.findings.iter().all(|finding| finding.leg != "log");
            let slot = format!("slot {}", log.slot_name.as_deref().unwrap_or("(none)"));
            let state = if is_well { "ok" } else { "see below" };
            rows.push([
                "log".into(),
                slot,
                state.into(),
                "-".into(),
                format!(
                    "{} of log kept{}",
                    size(log.retained_log_bytes),
                    if log.publisher.is_some() { " on the publisher" } else { "" }
                ),
            ]);
            let unread = format!("{} of log unread", size(log.unread_log_bytes));
            let leg = if log.publisher.is_some() { "log" } else { "queue" };
            rows.push([leg.into(), "log reader".into(), log.state.clone(), time(log.lag_seconds), unread]);
        }
        for queue in &self.queues {
            let backlog = format!("{} queued", size(Some(queue.queue_size)));
            rows.push(["queue".into(), format!("publication {}", queue.publication), "-".into(), "-".into(), backlog]);
        }
        for subscription in &self.subscriptions {
            let state = if subscription.blocked_by.is_some() { "blocked" } else { &subscription.state };
            let state = match (state, subscription.snapshot_rows.zip(subscription.snapshot_percent)) {
                (state, Some((rows, 100))) => format!("{state}, indexing {rows} rows"),
                (state, Some((rows, percent))) => format!("{state}, {percent}% copied, {rows} rows"),
                (state, None) if subscription.agent_is_running => state.into(),
                (state, None) => format!("{state}, no agent"),
            };
            let counts = subscription.pending_transactions.zip(subscription.pending_commands);
            let backlog = counts.map_or("-".into(), |(transactions, commands)| {
                format!("{transactions} transactions, {commands} commands")
            });
            let name = format!("subscription {}", subscription.subscription);
            rows.push(["subscriber".into(), name, state, time(subscription.lag_seconds), backlog]);
        }
        rows
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = TabWriter::new(Vec::new());
        for row in self.rows() {
            writeln!(table, "{}", row.map(|cell| printable(&cell)).join("\t")).map_err(|_| fmt::Error)?;
        }
        writeln!(f, "{}", String::from_utf8_lossy(&table.into_inner().map_err(|_| fmt::Error)?))?;
        for Finding { severity, leg, object, problem, advice } in &self.findings {
            writeln!(
                f,
                "{} in the {leg} leg, {}\n  Cause: {}",
                severity.to_uppercase(),
                printable(object),
                printable(problem)
            )?;
            advice.iter().try_for_each(|advice| writeln!(f, "  Next:  {}", printable(advice)))?;
        }
        if self.findings.is_empty() { writeln!(f, "All is well.") } else { Ok(()) }
    }
}
