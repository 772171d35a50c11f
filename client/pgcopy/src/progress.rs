//! How far a copy is: a bar on a terminal, and log lines elsewhere.

use std::convert::Infallible;
use std::io::IsTerminal;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(5);
const BAR_INTERVAL: Duration = Duration::from_millis(200);

/// Counters that any thread may move.
#[derive(Default)]
pub struct Progress {
    /// Read from the source, as it stores or sends them.
    bytes: AtomicU64,
    /// About how many those will be, or 0.
    size: AtomicU64,
    rows: AtomicU64,
    parts: AtomicU64,
    has_ended: AtomicBool,
}

impl Progress {
    /// Adds to what is to be read.
    pub fn expect(&self, bytes: u64) {
        self.size.fetch_add(bytes, Relaxed);
    }

    /// Counts what has been read.
    pub fn add(&self, bytes: u64, rows: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.rows.fetch_add(rows, Relaxed);
    }

    /// Counts a part that has been begun.
    pub fn add_part(&self) {
        self.parts.fetch_add(1, Relaxed);
    }

    /// All has been read, and what is left is to build indexes.
    pub fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// How many have been read.
    pub fn rows(&self) -> u64 {
        self.rows.load(Relaxed)
    }

    pub(crate) fn parts(&self) -> u64 {
        self.parts.load(Relaxed)
    }

    /// A table's size is only a guess at what it sends, so this stays under 100 until all is read.
    pub fn percent(&self) -> Option<u64> {
        let percent = (self.bytes() * 100).checked_div(self.size.load(Relaxed)).map(|percent| percent.min(99));
        if self.has_ended.load(Relaxed) { Some(100) } else { percent }
    }

    /// `1,200,000 rows, 85.1 MiB/s, 40%, 12 seconds left`.
    pub fn describe(&self, elapsed: Duration) -> String {
        if self.has_ended.load(Relaxed) {
            return format!("{} rows, building indexes", HumanCount(self.rows()));
        }
        let rate = ByteSize((self.bytes() as f64 / elapsed.as_secs_f64()) as u64);
        let outlook = self.percent().filter(|&percent| percent > 0).map(|percent| {
            format!(", {percent}%, {} left", HumanDuration(elapsed.mul_f64((100 - percent) as f64 / percent as f64)))
        });
        format!("{} rows, {rate}/s{}", HumanCount(self.rows()), outlook.unwrap_or_default())
    }

    /// Runs until it is dropped.
    pub async fn show(&self) -> Infallible {
        let started = Instant::now();
        let bar = std::io::stderr().is_terminal().then(|| {
            let style =
                ProgressStyle::with_template("{bar:30} {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
            ProgressBar::new(100).with_style(style).with_finish(ProgressFinish::AndClear)
        });
        loop {
            tokio::time::sleep(if bar.is_some() { BAR_INTERVAL } else { LOG_INTERVAL }).await;
            match &bar {
                Some(bar) => {
                    bar.set_message(self.describe(started.elapsed()));
                    bar.set_position(self.percent().unwrap_or(0));
                }
                None => tracing::info!("read {}", self.describe(started.elapsed())),
            }
        }
    }
}
