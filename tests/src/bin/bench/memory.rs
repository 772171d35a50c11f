//! The most private memory that each of our processes was seen to hold.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Agent, Session};

/// For the agent, and for a database's log reader and decoder together.
const LIMIT_MB: u64 = 256;

/// Kilobytes, by process.
#[derive(Default)]
pub struct Peaks(BTreeMap<String, u64>);

impl Peaks {
    pub fn sample(&mut self, publisher: &mut Session, agent: Option<&Agent>) -> Result<()> {
        let workers = "SELECT substr(backend_type, 8), pid FROM pg_stat_get_activity(NULL) WHERE backend_type ~ '^pg_cdc (log|dec)'";
        for worker in publisher.rows(workers)? {
            let (name, pid) = worker.split_once('|').context("a worker has no pid")?;
            self.note(name, pid.parse()?, "RssAnon:");
        }
        agent.inspect(|agent| self.sample_program("agent", agent.pid()));
        Ok(())
    }

    /// `pgcdc` shares nothing, so the kernel's own high-water mark will do.
    pub fn sample_program(&mut self, name: &str, pid: u32) {
        self.note(name, pid, "VmHWM:");
    }

    fn note(&mut self, name: &str, pid: u32, field: &str) {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let kilobytes =
            status.lines().find_map(|line| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse().ok());
        if let Some(kilobytes) = kilobytes {
            let peak = self.0.entry(name.into()).or_default();
            *peak = (*peak).max(kilobytes);
        }
    }

    pub fn ensure_flat(&self) -> Result<()> {
        self.ensure_under_limit(&["agent"]).and(self.ensure_under_limit(&["log reader", "decoder"]))
    }

    /// For these processes together.
    pub fn ensure_under_limit(&self, names: &[&str]) -> Result<()> {
        let megabytes = |&name: &&str| {
            self.0.get(name).map(|kilobytes| kilobytes / 1024).with_context(|| format!("the {name} was not seen"))
        };
        let most = names.iter().map(megabytes).sum::<Result<u64>>()?;
        ensure!(most < LIMIT_MB, "{most} MB is past the limit of {LIMIT_MB} MB");
        Ok(())
    }
}

impl fmt::Display for Peaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peaks: Vec<_> =
            self.0.iter().map(|(name, kilobytes)| format!("{name} {} MB", kilobytes.div_ceil(1024))).collect();
        f.write_str(&peaks.join(", "))
    }
}
