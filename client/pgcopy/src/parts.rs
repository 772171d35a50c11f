//! Reading a table in ranges of its pages, by several sessions under one snapshot.
//!
//! Every row version that the snapshot sees stays where it is for as long as the table is locked against a rewrite,
//! so ranges of `ctid` that cover all pages give each row exactly once. They need no key, and read in disk order.

use std::time::Duration;

use futures_util::future::join_all;
use pgcdc_connection::{STREAMING, Session, Target};
use pgcdc_error::Result;
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tracing::info;

use crate::plan::Step;

const PART_BYTES: u64 = 32 << 20;

/// Each part of a partitioned table is planned over all partitions.
const MOST_PARTS: u64 = 4096;

/// A pooler keeps a session waiting when it has no backend to spare.
const PATIENCE: Duration = Duration::from_secs(5);

/// Rows come in the order of their pages, from one process.
pub const READING: &str = "SET LOCAL synchronize_seqscans = off; SET LOCAL max_parallel_workers_per_gather = 0";

/// How much there is of a table.
#[derive(Deserialize)]
pub struct Extent {
    /// On disk.
    pub bytes: u64,
    /// Of its largest partition.
    pages: u64,
    /// Why it has no pages to split by.
    obstacle: Option<String>,
}

impl Extent {
    /// Of tables that are locked, each with its partitions, and with those that inherit from it unless `only`.
    pub async fn of(session: &Session, tables: &[u32], only: bool) -> Result<Vec<Self>> {
        session.read(include_str!("extent.sql"), &[&serde_json::json!(tables).to_string(), &only.to_string()]).await
    }

    /// Reading it, for a plan.
    pub fn step(&self, name: &str) -> Step {
        match &self.obstacle {
            Some(obstacle) => Step::slow(format!("read {name}"), format!("{obstacle}, so it cannot be read in parts")),
            None => Step::fast(format!("read {name}"), "ranges of its pages are read side by side, under one snapshot"),
        }
    }

    /// A condition for each part, where the table is one of several that have `total` bytes for `jobs` to share.
    pub fn ranges(&self, total: u64, jobs: usize) -> Vec<Option<String>> {
        let size = total.div_ceil(jobs as u64).clamp(1, PART_BYTES);
        let count = self.bytes.div_ceil(size).clamp(1, self.pages.clamp(1, MOST_PARTS));
        let start = |part: u64| format!("'({},0)'::pg_catalog.tid", self.pages * part / count);
        let range = |part: u64| {
            let from = (part > 0).then(|| format!("ctid OPERATOR(pg_catalog.>=) {}", start(part)));
            let to = (part + 1 < count).then(|| format!("ctid OPERATOR(pg_catalog.<) {}", start(part + 1)));
            from.into_iter().chain(to).reduce(|from, to| format!("{from} AND {to}"))
        };
        (0..count).map(range).collect()
    }
}

/// Up to `count` more sessions with the snapshot of `leader`.
///
/// `opening` is given the statement that imports the snapshot. It returns what begins their transactions, and takes the
/// leader's locks with a short timeout. Each takes them at once, or is done without: later it would queue behind any
/// DDL that waits for the leader, and the server could not see that the leader waits for it. `settings` follow ours.
pub async fn followers(
    leader: &Session,
    target: &Target,
    count: usize,
    opening: impl FnOnce(&str) -> String,
    settings: &str,
) -> Result<Vec<Session>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let snapshot: String = leader.read("SELECT pg_catalog.to_json(pg_catalog.pg_export_snapshot())", &[]).await?;
    let opening = opening(&format!("SET TRANSACTION SNAPSHOT {}", escape_literal(&snapshot)));
    let follow = || async {
        let session = Session::connect(target, &[]).await?;
        session.begin_with(&opening).await?;
        session.run(&format!("{STREAMING}; {READING}; {settings}")).await.map(|()| session)
    };
    Ok(those_that_open((0..count).map(|_| follow())).await)
}

/// A copy gets by with fewer sessions than it would like.
pub async fn those_that_open(openings: impl Iterator<Item = impl Future<Output = Result<Session>>>) -> Vec<Session> {
    let mut sessions = Vec::new();
    for outcome in join_all(openings.map(|opening| tokio::time::timeout(PATIENCE, opening))).await {
        match outcome {
            Ok(Ok(session)) => sessions.push(session),
            Ok(Err(error)) => info!("copying with one connection fewer: {error:#}"),
            Err(_) => info!("copying with one connection fewer, since the server has none to spare"),
        }
    }
    sessions
}
