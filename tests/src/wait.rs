//! Waiting for a condition with a deadline.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// How long anything in a test may take before it counts as stuck.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Polls `holds` until it is true. `what` completes "gave up waiting for …".
pub fn wait_for(what: &str, holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_within(DEADLINE, what, holds)
}

/// [`wait_for`] with a deadline of its own.
pub fn wait_within(limit: Duration, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        if start.elapsed() > limit {
            bail!("gave up waiting for {what} after {limit:?}");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}
