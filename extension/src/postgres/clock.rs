//! The server's clock, and how far it has been set.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pgrx::pg_sys;

/// The postmaster's first reading, which every process inherits.
static FIRST: OnceLock<(i64, Instant)> = OnceLock::new();

pub(super) fn install() {
    FIRST.get_or_init(read_both);
}

/// Microseconds since 2000.
pub fn now() -> i64 {
    // SAFETY: it only asks the system.
    unsafe { pg_sys::GetCurrentTimestamp() }
}

/// How many seconds the clock has gained on the monotonic one since the server started. Slewing moves both alike.
pub fn offset() -> f64 {
    let (&(first, first_instant), (now, instant)) = (FIRST.get_or_init(read_both), read_both());
    (now - first) as f64 / 1e6 - (instant - first_instant).as_secs_f64()
}

/// A process that lost the CPU between the two readings would take that for a step, so it reads again.
fn read_both() -> (i64, Instant) {
    loop {
        let (instant, now) = (Instant::now(), now());
        if instant.elapsed() < Duration::from_millis(10) {
            return (now, instant);
        }
    }
}
