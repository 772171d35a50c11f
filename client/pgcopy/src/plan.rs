//! Choosing an engine, before anything is written.

use std::fmt;
use std::io::Write;
use std::time::Duration;

use bytesize::ByteSize;
use pg_cdc_protocol::documents::{CopyReport, Fast, Mode};
use pgcdc_error::{Error, Result, SqlState, printable};
use serde::{Serialize, Serializer};
use tabwriter::TabWriter;

use crate::progress::Progress;

/// Below this, threads and further connections cost more than they save. `make bench ONLY=threshold` measures it.
const THRESHOLD: u64 = 8 << 20;

/// More than four at a time could take more than 512 MB.
pub fn default_jobs() -> usize {
    std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4))
}

/// How a copy is carried out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// Parts side by side, unparsed where both sides agree.
    Fast {
        /// How many at a time.
        jobs: usize,
    },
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

/// Something that a copy does, and whether the fast engine can do it.
#[derive(Clone, Serialize)]
pub struct Step {
    step: String,
    #[serde(rename = "is_fast")]
    fast: bool,
    reason: String,
}

impl Step {
    /// One that it can.
    pub fn fast(step: impl ToString, reason: impl ToString) -> Self {
        Self { step: step.to_string(), fast: true, reason: reason.to_string() }
    }

    /// One that it cannot.
    pub fn slow(step: impl ToString, reason: impl ToString) -> Self {
        Self { fast: false, ..Self::fast(step, reason) }
    }
}

/// Which engine a copy takes, and why.
#[derive(Serialize)]
pub struct Plan {
    /// The one that was picked.
    pub engine: Engine,
    reason: String,
    steps: Vec<Step>,
    #[serde(skip)]
    is_refused: bool,
}

impl Plan {
    /// For a source of `size` bytes, if that is known.
    pub fn new(steps: Vec<Step>, size: Option<u64>, fast: Fast, jobs: usize) -> Self {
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
    pub fn check(&self, hint: &str) -> Result<()> {
        if !self.is_refused {
            return Ok(());
        }
        let message = format!("fast copy is required, but {}", printable(&self.reason));
        Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, message).remedy(hint))
    }

    /// For a copy that has been carried out by this plan.
    pub fn report(
        &self,
        (source, destination): (String, String),
        mode: Mode,
        progress: &Progress,
        elapsed: Duration,
    ) -> CopyReport {
        CopyReport {
            source,
            destination,
            mode,
            engine: self.engine.to_string(),
            reason: self.reason.clone(),
            parts: if self.engine == Engine::Standard { 1 } else { progress.parts() },
            rows: progress.rows(),
            bytes: progress.bytes(),
            seconds: elapsed.as_millis() as f64 / 1000.0,
            ..CopyReport::default()
        }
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
