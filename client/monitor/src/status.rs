//! `pgcdc status`: the three legs of a change's way, and which of them is at fault.
//!
//! The extension does the diagnosis, and this shows it.

use std::fmt;
use std::io::Write;
use std::time::Duration;

use pg_cdc_protocol::documents::{Finding, StatusViews};
use pgcdc_connection::Target;
use pgcdc_distributor::{Distributor, remote};
use pgcdc_error::{Result, printable};
use serde::Serialize;
use tabwriter::TabWriter;
use tokio::time::timeout;

use crate::shapes::Shape;

pub const LEGS: [&str; 3] = ["log", "queue", "subscriber"];

/// How much WAL a remote publisher keeps for slot `$1`, and how much of it is unread.
const HELD: &str = "SELECT json_build_array(pg_current_wal_lsn() - restart_lsn,
                                            greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0))
                    FROM pg_replication_slots WHERE slot_name = $1";
const PATIENCE: Duration = Duration::from_secs(3);

/// The state of a database's replication. Its JSON has every column of the views that it is made from.
#[derive(Serialize)]
pub struct Status {
    /// Whether `--check` passes.
    pub is_healthy: bool,
    /// The first leg that has a problem.
    leg_at_fault: Option<String>,
    #[serde(flatten)]
    pub(crate) views: StatusViews,
}

impl Status {
    /// `max_lag` takes the place of the lags at which the diagnosis speaks up by itself.
    pub async fn read(distributor: &Target, max_lag: Option<Duration>) -> Result<Self> {
        let distributor = Distributor::connect(distributor).await?;
        let status = Self::of(&distributor, max_lag).await?;
        distributor.close().await;
        Ok(status)
    }

    pub(crate) async fn of(distributor: &Distributor, max_lag: Option<Duration>) -> Result<Self> {
        Self::complete(distributor, distributor.status(max_lag, true).await?).await
    }

    /// Adds what only a remote publisher knows.
    pub(crate) async fn complete(distributor: &Distributor, mut views: StatusViews) -> Result<Self> {
        // The publisher's WAL grows most when there is no log reader to say so.
        if let Some(log) = views.log.as_mut().filter(|log| log.publisher.is_some() && log.state != "running")
            && let Some(publisher) = distributor.remote().await?
            && let Ok(Ok(sizes)) = timeout(PATIENCE, remote::fetch(&publisher, HELD, &[&publisher.slot_name])).await
        {
            (log.retained_log_bytes, log.unread_log_bytes) = sizes;
        }
        Ok(Self::new(views))
    }

    pub(crate) fn new(views: StatusViews) -> Self {
        // Findings come with errors first, and then in the order of the legs.
        let fault =
            views.findings.iter().find(|finding| finding.severity == "error" || LEGS.contains(&finding.leg.as_str()));
        Self { is_healthy: fault.is_none(), leg_at_fault: fault.map(|finding| finding.leg.clone()), views }
    }

    fn rows(&self) -> Vec<[String; 5]> {
        let time = |seconds: Option<f64>| {
            seconds.map_or("-".into(), |seconds| {
                humantime::format_duration(Duration::from_secs(seconds as u64)).to_string()
            })
        };
        let size = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| bytesize::ByteSize(bytes).to_string());
        let mut rows = vec![["LEG", "NAME", "STATE", "LAG", "BACKLOG"].map(String::from)];
        if let Some(log) = &self.views.log {
            let is_well = self.views.findings.iter().all(|finding| finding.leg != "log");
            let slot = format!("slot {}", log.slot_name.as_deref().unwrap_or("(none)"));
            let state = if is_well { "ok" } else { "see below" };
            rows.push([
                "log".into(),
                slot,
                state.into(),
                "-".into(),
                format!(
                    "{} of WAL kept{}",
                    size(log.retained_log_bytes),
                    if log.publisher.is_some() { " on the publisher" } else { "" }
                ),
            ]);
            let unread = format!("{} of WAL unread", size(log.unread_log_bytes));
            let leg = if log.publisher.is_some() { "log" } else { "queue" };
            rows.push([leg.into(), "log reader".into(), log.state.clone(), time(log.lag_seconds), unread]);
        }
        for queue in &self.views.queues {
            let backlog = format!("{} queued", size(Some(queue.queue_size)));
            rows.push(["queue".into(), format!("publication {}", queue.publication), "-".into(), "-".into(), backlog]);
        }
        for subscription in &self.views.subscriptions {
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
        let shapes = self.views.subscriptions.iter().filter_map(|it| Some((Shape::of(it)?, &it.subscription)));
        let lines: Vec<_> = shapes.flat_map(|(shape, name)| shape.lines(&self.views.database, name)).collect();
        lines.iter().try_for_each(|line| writeln!(f, "{}", printable(line)))?;
        if !lines.is_empty() {
            writeln!(f)?;
        }
        for Finding { severity, leg, object, problem, advice } in &self.views.findings {
            writeln!(
                f,
                "{} in the {leg} leg, {}\n  Cause: {}",
                severity.to_uppercase(),
                printable(object),
                printable(problem)
            )?;
            advice.iter().try_for_each(|advice| writeln!(f, "  Next:  {}", printable(advice)))?;
        }
        if self.views.findings.is_empty() { writeln!(f, "All is well.") } else { Ok(()) }
    }
}
