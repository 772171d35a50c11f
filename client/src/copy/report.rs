//! What a copy did, for its user and for `cdc.copy_history`.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use indicatif::HumanCount;
use serde::Serialize;

use super::destination::Mode;
use super::plan::{Engine, Plan};
use super::progress::Progress;
use crate::name::printable;

/// The outcome of `pgcdc copy`.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Outcome {
    /// Under `--explain`.
    Explained(Plan),
    /// It has been committed.
    Copied(Report),
}

/// A copy that has ended.
#[derive(Serialize)]
pub struct Report {
    source: String,
    destination: String,
    mode: Mode,
    engine: Engine,
    reason: String,
    parts: u64,
    /// That the destination has taken.
    pub(crate) rows: u64,
    pub(crate) rejected: u64,
    /// Read from the source.
    bytes: u64,
    seconds: f64,
    /// Of the error that ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sqlstate: Option<String>,
}

impl Report {
    pub(crate) fn new(
        (source, destination): (String, String),
        mode: Mode,
        plan: &Plan,
        progress: &Progress,
        elapsed: Duration,
    ) -> Self {
        Self {
            source,
            destination,
            mode,
            engine: plan.engine,
            reason: plan.reason.clone(),
            parts: if plan.engine == Engine::Standard { 1 } else { progress.parts() },
            rows: progress.rows(),
            rejected: 0,
            bytes: progress.bytes(),
            seconds: elapsed.as_millis() as f64 / 1000.0,
            sqlstate: None,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { engine, reason, parts, rows, rejected, bytes, seconds, .. } = match self {
            Self::Explained(plan) => return plan.fmt(f),
            Self::Copied(report) => report,
        };
        let count =
            |count: u64, noun: &str| format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" });
        writeln!(f, "Copied {} ({}) in {seconds:.2} s.", count(*rows, "row"), ByteSize(*bytes))?;
        if *rejected > 0 {
            writeln!(f, "Set {} aside.", count(*rejected, "bad row"))?;
        }
        writeln!(f, "Engine: {engine}, in {} ({}).", count(*parts, "part"), printable(reason))
    }
}
