//! Sleeping, and waking another process.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys;

/// Sleeps until the latch is set or `timeout` has passed, then serves interrupts and reloads.
pub fn wait(timeout: Duration) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    let milliseconds = timeout.as_micros().div_ceil(1000) as _;
    // SAFETY: every process has a latch of its own.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events as i32, milliseconds, pg_sys::PG_WAIT_EXTENSION);
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    pgrx::check_for_interrupts!();
    reload_settings();
}

/// Reads the configuration again if the server has been told to, unless we are inside a transaction.
pub(super) fn reload_settings() {
    // SAFETY: outside a transaction is where a process may do that.
    unsafe {
        if pg_sys::ConfigReloadPending != 0 && !pg_sys::IsTransactionState() {
            pg_sys::ConfigReloadPending = 0;
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
    }
}

/// Sleeps whatever the latch does.
pub fn sleep_until(deadline: Instant) {
    while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
        wait(remaining);
    }
}

/// A way to wake a process that costs the ringer one load unless that process has asked for it.
///
/// The sleeper arms it, looks once more for work, and calls [`wait`].
pub struct Doorbell(AtomicPtr<pg_sys::Latch>);

impl Doorbell {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// Has the next ring wake this process.
    pub fn arm(&self) {
        // SAFETY: our workers have a PGPROC, whose latch is their `MyLatch`.
        self.0.store(unsafe { &raw mut (*pg_sys::MyProc).procLatch }, SeqCst);
    }

    pub fn ring(&self) {
        if self.0.load(SeqCst).is_null() {
            return;
        }
        let latch = self.0.swap(std::ptr::null_mut(), SeqCst);
        if !latch.is_null() {
            // SAFETY: a PGPROC is never freed. If it has a new owner, that one wakes for nothing.
            unsafe { pg_sys::SetLatch(latch) };
        }
    }
}
