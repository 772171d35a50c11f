//! How often, and after how long, work that has failed is done again. An error's [`Retry`] is all that is looked at.
//!
//! Users' code on a server can raise any SQLSTATE for ever. So nothing is retried without end unless it is reported
//! too.

use std::time::Duration;

use pg_cdc_protocol::Lsn;
use tracing::{debug, info, warn};

use crate::SqlState;
use crate::error::{Error, Result, Retry};

/// How often in a row a delivery may restart for one reason and stay silent. A burst of DDL can take many tries.
const RESTARTS: u32 = 100;

/// How often in a row it may lose a race and stay silent.
const RACES: u32 = 3;

/// How often a delivery that someone waits for reports an error before it gives up.
const REPORTS: u32 = 3;

/// How often a command tries in all.
const TRIES: u32 = 50;

/// Waits that double from a tenth of a second to five seconds.
#[derive(Default)]
pub struct Backoff {
    waits: u32,
}

impl Backoff {
    /// Takes the next.
    pub async fn wait(&mut self) {
        tokio::time::sleep(Duration::from_millis(100 << self.waits.min(6)).min(Duration::from_secs(5))).await;
        self.waits = self.waits.saturating_add(1);
    }
}

/// The errors of one delivery.
#[derive(Default)]
pub struct Retries {
    /// The reason for the last restart, or `None` for any other error; and the position at that time.
    last: (Option<String>, Option<Lsn>),
    repeats: u32,
    backoff: Backoff,
}

impl Retries {
    /// True, after any wait, where nobody need hear of an error that came with the subscriber at `position`.
    pub async fn absorb(&mut self, error: &Error, position: Option<Lsn>) -> bool {
        // Work that goes forward restarts for another reason at each step.
        let now = ((error.retry() == Retry::AtOnce).then(|| error.to_string()), position);
        self.repeats = if self.last == now { self.repeats.saturating_add(1) } else { 1 };
        self.last = now;
        match error.retry() {
            Retry::AtOnce if self.repeats <= RESTARTS => debug!("starting again: {error}"),
            Retry::Soon if self.repeats <= RACES => {
                info!("{error}");
                Backoff { waits: self.repeats - 1 }.wait().await;
            }
            _ => return false,
        }
        true
    }

    /// Waits after a transient error that has been reported. Work that `is_awaited` gets the error back in the end.
    pub async fn wait_out(&mut self, error: Error, is_awaited: bool) -> Result<()> {
        if is_awaited && self.backoff.waits + 1 >= REPORTS {
            return Err(error);
        }
        warn!("{error}");
        self.backoff.wait().await;
        Ok(())
    }

    /// Says that the work is going on again.
    pub fn recover(&mut self) {
        self.backoff = Backoff::default();
    }
}

/// For a command that someone waits for: does `work` again for as long as it restarts or loses races, within reason.
pub async fn despite_races<T>(mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    for tries in 1..TRIES {
        match work().await {
            Err(error) if matches!(error.retry(), Retry::AtOnce | Retry::Soon) => debug!("starting again: {error}"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_millis(10) * tries).await;
    }
    work().await
}

/// For a service: has `serve` work on a connection, and on a new one after each transient error.
pub async fn despite_outages<C, T>(
    connect: impl AsyncFn() -> Result<C>,
    mut serve: impl AsyncFnMut(C) -> Result<T>,
) -> Result<T> {
    let (mut backoff, mut has_connected) = (Backoff::default(), false);
    loop {
        let outcome = async {
            let connection = connect().await?;
            (has_connected, backoff) = (true, Backoff::default());
            serve(connection).await
        };
        // Whoever has just started the program is there to read of a mistyped name or password.
        let is_mistyped =
            |error: &Error| error.is(&SqlState::INVALID_CATALOG_NAME) || error.is(&SqlState::INVALID_PASSWORD);
        match outcome.await {
            Err(error) if error.is_transient() && (has_connected || !is_mistyped(&error)) => warn!("{error}"),
            outcome => return outcome,
        }
        backoff.wait().await;
    }
}
