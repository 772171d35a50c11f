//! Choosing an engine, before anything is written.

use std::fmt;
use std::io::Write;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize, Serializer};
use tabwriter::TabWriter;
use tokio_postgres::error::SqlState;

use super::error::Result;
use crate::Failure;
use crate::name::printable;

/// Below this, threads and further connections cost more than they save. `make bench ONLY=threshold` measures it.
pub const THRESHOLD: u64 = 8 << 20;

/// When the fast engine is used.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fast {
    /// Where every step allows it, and the source is large enough
    Auto,
    /// At any size; fail if a step prevents it
    Require,
    /// Never
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// Parts side by side, unparsed where both sides agree.
    Fast { jobs: usize },
    /// One stream, in which every value is converted.
    Standard,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Standard { "standard" } else { "fast" })
    }
}

impl Serialize for Engine {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Serialize)]
pub struct Step {
    pub step: String,
    #[serde(rename = "is_fast")]
    pub fast: bool,
    pub reason: String,
}

impl Step {
    pub fn fast(step: impl ToString, reason: impl ToString) -> Self {
        Self { step: step.to_string(), fast: true, reason: reason.to_string() }
    }

    pub fn slow(step: impl ToString, reason: impl ToString) -> Self {
        Self { fast: false, ..Self::fast(step, reason) }
    }
}

/// Which engine a copy takes, and why.
#[derive(Serialize)]
pub struct Plan {
    pub(crate) engine: Engine,
    pub(crate) reason: String,
    steps: Vec<Step>,
    #[serde(skip)]
    is_refused: bool,
}

impl Plan {
    pub(crate) fn new(steps: Vec<Step>, size: Option<u64>, fast: Fast, jobs: usize) -> Self {
        let obstacle = steps.iter().find(|step| !step.fast);
        let (size, threshold) = (ByteSize(size.unwrap_or(0)), ByteSize(THRESHOLD));
        let (engine, reason) = match (fast, obstacle) {
            (Fast::Off, _) => (Engine::Standard, "fast copy is off".into()),
            (_, Some(Step { step, reason, .. })) => {
                (Engine::Standard, format!("the step \"{step}\" is not fast: {reason}"))
            }
            (Fast::Require, None) => (Engine::Fast { jobs }, "fast copy is required, and every step is fast".into()),
            (Fast::Auto, None) if size < threshold => {
                (Engine::Standard, format!("{size} is under the threshold of {threshold}"))
            }
            (Fast::Auto, None) => (
                Engine::Fast { jobs },
                format!("every step is fast, and {size} is not under the threshold of {threshold}"),
            ),
        };
        Self { engine, reason, is_refused: fast == Fast::Require && engine == Engine::Standard, steps }
    }

    /// Fails where the fast engine is required and cannot run. `hint` says how to ask for the other.
    pub(crate) fn check(&self, hint: &str) -> Result<()> {
        if !self.is_refused {
            return Ok(());
        }
        let message = format!("fast copy is required, but {}", printable(&self.reason));
        Err(Failure::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint(hint))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = TabWriter::new(Vec::new());
        for Step { step, fast, reason } in &self.steps {
            let mark = if *fast { "fast" } else { "not fast" };
            writeln!(table, "{mark}\t{}\t{}", printable(step), printable(reason)).map_err(|_| fmt::Error)?;
        }
        f.write_str(&String::from_utf8_lossy(&table.into_inner().map_err(|_| fmt::Error)?))?;
        writeln!(f, "Engine: {} ({}).", self.engine, printable(&self.reason))
    }
}
