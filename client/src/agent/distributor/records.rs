//! What an agent and the distributor tell each other.

use std::collections::HashMap;

use pg_cdc_protocol::{ArticleId, Lsn, RelationId};
use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::agent::position::Sight;
use crate::agent::schema::Definition;
use crate::copy::{Fast, Report};

#[derive(Clone, Deserialize)]
pub struct Subscription {
    pub id: String,
    pub name: String,
    pub publication_id: i32,
    pub subscriber: Option<String>,
    pub if_not_empty: IfNotEmpty,
    pub read_only: bool,
    pub apply_mode: ApplyMode,
    pub fast_copy: Fast,
    pub copy_jobs: Option<usize>,
    pub is_paused: bool,
    /// It changes when the subscription is reinitialized.
    pub epoch: String,
    /// It rises when the subscription is steered in any way.
    pub revision: i32,
    pub state: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IfNotEmpty {
    Error,
    Truncate,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApplyMode {
    Auto,
    Ordered,
}

/// A subscription as the distributor has it.
#[derive(Deserialize)]
pub struct Standing {
    /// What an agent last reported. The subscriber may be further.
    pub acknowledged_lsn: Option<Lsn>,
    pub max_lsn: Lsn,
    /// What the subscriber's mark must be. `None` where the queue does not reach back to its position.
    pub mark: Option<i64>,
    /// Its snapshot's must be among them.
    pub snapshot_ids: Vec<String>,
    /// Under `snapshot => false`, what the subscriber is said to have.
    pub origin: Option<Moment>,
    /// The last call for a new copy of each article.
    pub requests: HashMap<ArticleId, String>,
    pub decisions: Vec<(Lsn, Decision)>,
    pub publisher: Publisher,
    /// False for a position that the original has reached since this copy of its files was made.
    is_own_position: bool,
    /// `cdc.take_over_subscriber()` has been called for the snapshot that is due.
    pub may_take_over: bool,
}

/// What tells a publisher from its copies: `cdc_internal.publisher_identity()`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publisher {
    pub shown: String,
    /// A restored dump and a promoted standby have another.
    database: String,
    /// A copy of the server's files has another, but so has the server itself once it is restarted.
    server: String,
    /// It changes when capture starts anew, as it must in a base backup.
    capture: String,
    /// As in the definitions of its articles.
    pub installation: String,
}

impl Standing {
    /// Whether it was this very publisher that brought a subscriber to the position that it was asked about.
    pub fn is_of(&self, earlier: &Publisher) -> bool {
        let now = &self.publisher;
        now.database == earlier.database
            && (now.server == earlier.server || now.capture == earlier.capture && self.is_own_position)
    }
}

/// What a person has said of a transaction that failed.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Skip,
    Overwrite,
}

/// The publication under some snapshot.
#[derive(Deserialize)]
pub struct Moment {
    pub meeting: Meeting,
    pub articles: Vec<Article>,
}

#[derive(Deserialize)]
pub struct Article {
    pub id: ArticleId,
    pub version: u32,
    pub definition: Definition,
    /// The source's own names.
    pub schema: String,
    pub name: String,
    pub filter: Option<String>,
    /// `None` unless it is partitioned.
    pub leaves: Option<Vec<RelationId>>,
}

/// Where a snapshot meets the stream.
#[derive(Deserialize)]
pub struct Meeting {
    /// The snapshot sees all that is queued up to here.
    pub start_lsn: Lsn,
    pub mark: i64,
    /// The transaction that is queued next, if any.
    next_lsn: Option<Lsn>,
    #[serde(rename = "visibility")]
    pub sight: Sight,
}

impl Meeting {
    /// Whether the snapshot is known to see every transaction up to one that was queued before it was taken.
    pub fn sees_up_to(&self, lsn: Lsn) -> bool {
        self.next_lsn.is_none_or(|next| lsn < next)
    }
}

/// `state` in `cdc.subscription_status`.
#[derive(Clone, Copy)]
pub enum State<'a> {
    Snapshot,
    Streaming,
    /// Streaming, with no news.
    Idle,
    Retrying(&'a Failure),
    Stopped(&'a Failure),
}

/// What has gone to a subscriber.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub transactions: u64,
    pub commands: u64,
}

/// A row for `cdc.article_status`. What is `None` stays as it is.
#[derive(Serialize)]
pub struct ArticleReport {
    pub id: ArticleId,
    pub state: &'static str,
    pub fulfilled: Option<String>,
    pub rows_copied: Option<u64>,
    /// Milliseconds since 1970.
    pub copied_at: Option<u64>,
    pub differences: Option<u64>,
}

impl Article {
    /// What tells whether two lists of articles are of the same definitions.
    pub fn marks(articles: &[Self]) -> Vec<(ArticleId, u32)> {
        articles.iter().map(|article| (article.id, article.version)).collect()
    }
}

impl ArticleReport {
    pub fn new(id: ArticleId, state: &'static str) -> Self {
        Self { id, state, fulfilled: None, rows_copied: None, copied_at: None, differences: None }
    }
}

/// A row for `cdc.agent_history`.
#[derive(Serialize)]
pub struct Note {
    pub event: &'static str,
    pub message: String,
    pub table: Option<String>,
    pub lsn: Option<Lsn>,
    /// A row for `cdc.copy_history` too.
    pub copy: Option<Report>,
}

impl Note {
    pub fn new(event: &'static str, message: String, lsn: Option<Lsn>) -> Self {
        Self { event, message, table: None, lsn, copy: None }
    }
}
