//! What an agent and the distributor tell each other about a subscription.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::copy::{CopyReport, Fast};
use super::definition::Definition;
use super::two_way::{Conflicts, VersionVector};
use crate::{ArticleId, Lsn, RelationId, Transaction, Xid};

/// A subscription's options.
#[derive(Clone, Deserialize)]
pub struct Subscription {
    pub id: String,
    pub name: String,
    pub publication_id: i32,
    /// The subscriber's address.
    pub subscriber: Option<String>,
    pub format: SubscriberFormat,
    pub if_not_empty: IfNotEmpty,
    pub read_only: bool,
    pub apply_mode: ApplyMode,
    pub fast_copy: Fast,
    pub copy_jobs: Option<usize>,
    pub on_drop: OnDrop,
    /// How far apart the commits to Delta tables are, unless that is left to the agent.
    pub commit_seconds: Option<f64>,
    /// The columns that Delta tables or topics have as strings, each as `schema.table.column`.
    pub string_columns: Vec<String>,
    /// The column that holds its name in each of its rows, in tables that it shares with other publishers.
    pub origin_column: Option<String>,
    /// `None` unless it is two-way.
    pub conflicts: Option<Conflicts>,
    /// Its publication has the whole database.
    pub is_whole: bool,
    pub is_paused: bool,
    /// It changes when the subscription is reinitialized.
    pub epoch: String,
    /// It rises when the subscription is altered, paused, resumed or reinitialized.
    pub revision: i32,
    pub state: DeliveryStatus,
}

/// What kind of subscriber it has.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SubscriberFormat {
    Postgres,
    Delta,
    Kafka,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IfNotEmpty {
    Error,
    Truncate,
}

/// What becomes of the subscriber's copy of a table that the publisher drops.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnDrop {
    Keep,
    Drop,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApplyMode {
    Auto,
    Ordered,
}

/// `state` in `cdc.subscription_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeliveryStatus {
    New,
    Snapshot,
    Streaming,
    /// Streaming, with nothing new to report. It is never stored.
    Idle,
    Retrying,
    Stopped,
    Expired,
}

/// For each article, the id of the last call of `cdc.reinitialize_subscription()` that named it.
pub type CopyRequests = HashMap<ArticleId, String>;

/// What the distributor knows of a subscription whose subscriber is at some position.
#[derive(Default, Deserialize)]
pub struct SubscriptionState {
    /// The position that an agent last reported. The subscriber may be further.
    pub acknowledged_lsn: Option<Lsn>,
    pub max_lsn: Lsn,
    /// The commit time of the last transaction up to the position. `None` where the queue does not reach back so far.
    pub mark: Option<i64>,
    /// The id of the subscriber's snapshot must be among them.
    pub snapshot_ids: Vec<String>,
    /// Under `snapshot => false`, what the subscriber is said to have.
    pub origin: Option<SnapshotInfo>,
    pub requests: CopyRequests,
    pub decisions: Vec<(Lsn, Decision)>,
    pub publisher: PublisherIdentity,
    /// False for a position that the original has reached since this copy of its files was made.
    pub is_own_position: bool,
    /// `cdc.take_over_subscriber()` has been called for the snapshot that is due.
    pub may_take_over: bool,
}

impl SubscriptionState {
    /// Whether this publisher is the `earlier` one that brought the subscriber to its position, and not a copy of it.
    pub fn is_of(&self, earlier: &PublisherIdentity) -> bool {
        let now = &self.publisher;
        now.database == earlier.database
            && (now.server == earlier.server || now.capture == earlier.capture && self.is_own_position)
    }
}

/// What tells a publisher from its copies.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublisherIdentity {
    /// For people to read.
    pub shown: String,
    /// A restored dump and a promoted standby have another.
    pub database: String,
    /// A copy of the server's files has another, but so has the server itself once it is restarted.
    pub server: String,
    /// It changes when capture starts anew, as it must in a base backup.
    pub capture: String,
    /// As in the definitions of its articles.
    pub installation: String,
}

/// A publisher that is not the distributor's own database.
#[derive(Deserialize)]
pub struct RemotePublisher {
    pub address: String,
    pub slot_name: String,
    /// Whether our role on the distributor may stand in for a log reader.
    pub may_read_log: bool,
    /// Its locale, once a log reader has been there.
    pub default_collation: Option<String>,
}

/// What a person has said to do with a transaction that failed.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Skip,
    Overwrite,
    /// The subscriber's rows win its conflicts.
    Keep,
}

/// The articles that a snapshot of the publisher shows, and where it meets the stream.
#[derive(Deserialize)]
pub struct SnapshotInfo {
    pub meeting: Meeting,
    pub articles: Vec<Article>,
}

#[derive(Clone, Deserialize)]
pub struct Article {
    pub id: ArticleId,
    /// It rises with each new definition.
    pub version: u32,
    pub definition: Definition,
    /// The source's own names. Those in the definition are the destination's.
    pub schema: String,
    pub name: String,
    pub filter: Option<String>,
    /// The partitions that hold its rows. `None` unless it is partitioned.
    pub leaves: Option<Vec<RelationId>>,
    /// For a copy: the subscriber lacks only the rows of these partitions, which are to be added.
    #[serde(skip)]
    pub attached: Vec<RelationId>,
}

impl Article {
    /// Two lists of articles have the same definitions if they have the same versions.
    pub fn versions(articles: &[Self]) -> Vec<(ArticleId, u32)> {
        articles.iter().map(|article| (article.id, article.version)).collect()
    }
}

/// Where a snapshot meets the stream.
#[derive(Clone, Deserialize)]
pub struct Meeting {
    /// The snapshot sees all that is queued up to here.
    pub start_lsn: Lsn,
    /// The commit time of the last of those transactions.
    pub mark: i64,
    /// The transaction that is queued next, if any.
    pub next_lsn: Option<Lsn>,
    /// Which later ones it sees. 0.1.0 stored this under the alias.
    #[serde(alias = "sight")]
    pub visibility: Visibility,
    /// What it has of other nodes' changes.
    #[serde(default)]
    pub peers: VersionVector,
}

impl Meeting {
    /// Whether the snapshot is known to see every transaction up to one that was queued before it was taken.
    pub fn sees_up_to(&self, lsn: Lsn) -> bool {
        self.next_lsn.is_none_or(|next| lsn < next)
    }
}

/// Which transactions an MVCC snapshot of the publisher sees.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Visibility {
    /// Transactions from this id on had not ended.
    pub xmax: Xid,
    /// Nor had these.
    pub running: Vec<Xid>,
    /// Nor had any that commits from here on, whatever its id.
    pub horizon_lsn: Lsn,
}

impl Visibility {
    pub fn sees(&self, Transaction { lsn, xid, .. }: Transaction) -> bool {
        self.sees_xid(lsn, xid)
    }

    /// The same for the one with this id, which has committed at `lsn`.
    pub fn sees_xid(&self, lsn: Lsn, xid: Xid) -> bool {
        lsn < self.horizon_lsn && xid < self.xmax && !self.running.contains(&xid)
    }
}

/// Who made a transaction. What is not known is left out, so a later release can add to it within the queue's format.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    /// The session user.
    pub changed_by: Option<String>,
    pub application_name: Option<String>,
    pub client_addr: Option<String>,
    /// The JSON that was given to `cdc.set_context()`.
    pub context: Option<String>,
}

/// How far a delivery is.
#[derive(Serialize)]
pub struct DeliveryReport<'r> {
    pub epoch: &'r str,
    pub state: DeliveryStatus,
    pub error: Option<&'r ErrorReport>,
    /// The queue is cleaned up to here, so the subscriber must have it on disk.
    pub applied_lsn: Option<Lsn>,
    /// Since the last report.
    #[serde(flatten)]
    pub tally: Tally,
}

/// What has gone to a subscriber.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub transactions: u64,
    pub commands: u64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { transactions: self.transactions + other.transactions, commands: self.commands + other.commands }
    }
}

/// An error, as `cdc.subscription_status` and `cdc.capture_status` show it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ErrorReport {
    pub sqlstate: String,
    pub message: String,
    pub hint: Option<String>,
    /// The transaction that led to it.
    pub lsn: Option<Lsn>,
    /// That transaction's own commands failed, so it can be skipped or forced through.
    pub is_of_transaction: bool,
    pub table: Option<String>,
    pub key: Option<String>,
}

/// A row for `cdc.article_status`. A column whose field is `None` stays as it is.
#[derive(Default, Serialize)]
pub struct ArticleReport {
    pub id: ArticleId,
    pub state: ArticleStatus,
    /// The last of the [`CopyRequests`] that has been carried out.
    pub fulfilled: Option<String>,
    pub rows_copied: Option<u64>,
    /// Milliseconds since 1970.
    pub copied_at: Option<u64>,
    pub differences: Option<u64>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ArticleStatus {
    Copying,
    #[default]
    Streaming,
}

/// A row for `cdc.agent_history`.
#[derive(Serialize)]
pub struct Note {
    pub event: Event,
    pub message: String,
    pub table: Option<String>,
    pub lsn: Option<Lsn>,
    /// A row for `cdc.copy_history` too.
    pub copy: Option<CopyReport>,
}

impl Note {
    pub fn new(event: Event, message: String, lsn: Option<Lsn>) -> Self {
        Self { event, message, table: None, lsn, copy: None }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Snapshot,
    Copy,
    Schema,
    #[serde(rename = "set aside")]
    SetAside,
    Validate,
    Repair,
}
