//! The agent's calls into the extension, which `sql/replication/agent.sql` answers.

use std::collections::HashMap;
use std::time::Duration;

use pg_cdc_protocol::{ArticleId, Lsn, RelationId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::position::Sight;
use super::remote::Remote;
use super::schema::Definition;
use crate::connection::Target;
use crate::copy::{Fast, Progress, Report};
use crate::session::Session;
use crate::{Failure, log_reader};

/// What `cdc_internal.agent_interface()` must say.
const INTERFACE: i32 = 1;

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
    /// Under `snapshot => false`, what the subscriber is said to have.
    pub origin: Option<Moment>,
    /// The last call for a new copy of each article.
    pub requests: HashMap<ArticleId, String>,
    pub decisions: Vec<(Lsn, Decision)>,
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

pub struct Distributor(Session, Target);

impl Distributor {
    pub async fn connect(target: &Target) -> Result<Self, Failure> {
        // A report that is lost only keeps the queue a little longer.
        let session = Session::connect(target, &[("synchronous_commit", "'off'")]).await?;
        match session.read("SELECT pg_catalog.to_json(cdc_internal.agent_interface())", &[]).await {
            Ok(INTERFACE) => Ok(Self(session, target.clone())),
            Ok(other) => Err(Failure::new(
                &SqlState::FEATURE_NOT_SUPPORTED,
                format!("the extension in {target} has agent interface {other}, and this pgcdc has {INTERFACE}"),
            )
            .hint("Use the pgcdc of the extension's release.")),
            // A remote publisher has the schema alone.
            Err(failure) if failure.is(&SqlState::INVALID_SCHEMA_NAME) || failure.is(&SqlState::UNDEFINED_FUNCTION) => {
                Err(Failure::new(&SqlState::UNDEFINED_OBJECT, format!("the pg_cdc extension is not in {target}"))
                    .hint("Name the database that has it with -d: the publisher's, or its distributor."))
            }
            Err(failure) => Err(failure),
        }
    }

    pub async fn close(self) {
        self.0.close().await;
    }

    /// For reading the published tables, where they are in the same database.
    pub fn into_session(self) -> Session {
        self.0
    }

    pub fn session(&self) -> &Session {
        &self.0
    }

    pub async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T, Failure> {
        self.0.alone(self.0.read(sql, arguments)).await
    }

    /// Calls a function that takes a subscription as the agent knows it, and then `more`, made of `$3` on.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        function: &str,
        subscription: &Subscription,
        (more, arguments): (&str, &[&str]),
    ) -> Result<T, Failure> {
        let sql = format!("SELECT cdc_internal.{function}(cdc_internal.caller(), $1::uuid, $2::integer{more})");
        self.fetch(&sql, &[&[&subscription.id, subscription.revision.to_string().as_str()], arguments].concat()).await
    }

    /// Calls one that returns nothing.
    pub async fn tell(&self, function: &str, (parameters, arguments): (&str, &[&str])) -> Result<(), Failure> {
        let sql = format!("SELECT NULL::json FROM cdc_internal.{function}(cdc_internal.caller(), {parameters})");
        self.fetch(&sql, arguments).await
    }

    pub async fn subscriptions(&self) -> Result<Vec<Subscription>, Failure> {
        self.fetch("SELECT cdc_internal.agent_subscriptions(cdc_internal.caller())", &[]).await
    }

    /// Makes this connection the sign that an agent serves these subscriptions.
    pub async fn show_presence(&self, subscriptions: &[Subscription], is_once: bool) -> Result<(), Failure> {
        let ids = subscriptions.iter().map(|subscription| subscription.id.as_str()).collect::<Vec<_>>().join(",");
        self.tell("agent_heartbeat", ("string_to_array($1, ',')::uuid[], $2::boolean", &[&ids, &is_once.to_string()]))
            .await
    }

    pub async fn standing(&self, subscription: &Subscription, applied: Lsn) -> Result<Standing, Failure> {
        self.ask("agent_start", subscription, (", $3::pg_lsn", &[&applied.to_string()])).await
    }

    pub async fn articles(&self, subscription: &Subscription) -> Result<Vec<Article>, Failure> {
        loop {
            if let Some(articles) = self.ask("agent_articles", subscription, ("", &[])).await? {
                return Ok(articles);
            }
            self.wait_for_capture().await?;
        }
    }

    /// `None` where the publisher is this database.
    pub async fn remote(&self) -> Result<Option<Remote>, Failure> {
        self.fetch("SELECT cdc_internal.agent_publisher(cdc_internal.caller())", &[]).await
    }

    /// For the snapshot of the transaction that is open on this connection, which is to read `articles`.
    pub async fn moment(&self, subscription: &Subscription, articles: &[ArticleId]) -> Result<Moment, Failure> {
        let sql = "SELECT cdc_internal.agent_snapshot(cdc_internal.caller(), $1::uuid, $2::integer, translate($3, '[]', '{}')::integer[])";
        self.0.read(sql, &[&subscription.id, &subscription.revision.to_string(), &json!(articles).to_string()]).await
    }

    /// Capture that is not running is no fault of a subscription, and passes when someone sees to the log reader.
    pub async fn wait_for_capture(&self) -> Result<Lsn, Failure> {
        self.wait_or_capture().await.map_err(|failure| failure.passing_if(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE))
    }

    /// Where a remote publisher has no log reader, this does one's work, if the role may.
    async fn wait_or_capture(&self) -> Result<Lsn, Failure> {
        loop {
            if let Some(lsn) = self.wait_for_reader().await? {
                return Ok(lsn);
            } else if !self.remote().await?.is_some_and(|remote| remote.may_read_log) {
                return self.fetch("SELECT to_json(cdc.wait_for_capture())", &[]).await;
            } else if Box::pin(log_reader::catch_up(&self.1)).await? {
                return self.fetch("SELECT to_json(cdc.get_max_lsn())", &[]).await;
            }
        }
    }

    /// `None` where no log reader is running for a remote publisher.
    pub async fn wait_for_reader(&self) -> Result<Option<Lsn>, Failure> {
        self.fetch("SELECT cdc_internal.agent_wait(cdc_internal.caller())", &[]).await
    }

    /// The segments that follow the one with this `last_lsn` and number. `None` is one that was cleaned up.
    pub async fn read(
        &self,
        subscription: &Subscription,
        (lsn, number): (Lsn, i64),
    ) -> Result<Vec<Option<Vec<u8>>>, Failure> {
        let sql = "SELECT cdc_internal.agent_read(cdc_internal.caller(), $1::uuid, $2, $3::pg_lsn, $4)";
        let (Subscription { id, revision, .. }, lsn) = (subscription, lsn.to_string());
        let read = async {
            Ok(self
                .0
                .query_typed(
                    sql,
                    &[(id, Type::TEXT), (revision, Type::INT4), (&lsn, Type::TEXT), (&number, Type::INT8)],
                )
                .await?)
        };
        Ok(self.0.alone(read).await?.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }

    /// The queue is cleaned up to `flushed`, so the subscriber must have it on disk. `tally` is since the last report.
    pub async fn report(
        &self,
        subscription: &Subscription,
        state: State<'_>,
        flushed: Option<Lsn>,
        tally: Tally,
    ) -> Result<(), Failure> {
        let (state, failure) = match state {
            State::Snapshot => ("snapshot", None),
            State::Streaming => ("streaming", None),
            State::Idle => ("idle", None),
            State::Retrying(failure) => ("retrying", Some(failure)),
            State::Stopped(failure) => ("stopped", Some(failure)),
        };
        let report = json!({
            "epoch": subscription.epoch, "state": state, "error": failure, "applied_lsn": flushed,
            "transactions": tally.transactions, "commands": tally.commands,
        });
        let arguments = [&subscription.id, &subscription.revision.to_string(), &report.to_string()];
        self.tell("agent_report", ("$1::uuid, $2::integer, $3::jsonb", &arguments.map(String::as_str))).await
    }

    pub async fn report_block(&self, subscription: &Subscription, blocker: Option<&str>) -> Result<(), Failure> {
        self.tell("agent_report_block", ("$1::uuid, nullif($2, '')", &[&subscription.id, blocker.unwrap_or("")])).await
    }

    pub async fn report_progress(&self, subscription: &Subscription, progress: &Progress) -> Result<(), Failure> {
        let (rows, percent) = (progress.rows().to_string(), progress.percent().unwrap_or(0).to_string());
        self.tell("agent_report_progress", ("$1::uuid, $2::bigint, $3::integer", &[&subscription.id, &rows, &percent]))
            .await
    }

    pub async fn report_articles(&self, subscription: &Subscription, reports: &[ArticleReport]) -> Result<(), Failure> {
        if reports.is_empty() {
            return Ok(());
        }
        let arguments = [&subscription.id, &subscription.epoch, &json!(reports).to_string()];
        self.tell("agent_report_articles", ("$1::uuid, $2::uuid, $3::jsonb", &arguments.map(String::as_str))).await
    }

    pub async fn note(&self, subscription: &Subscription, notes: &[Note]) -> Result<(), Failure> {
        if notes.is_empty() {
            return Ok(());
        }
        self.tell("agent_note", ("$1::uuid, $2::jsonb", &[&subscription.id, &json!(notes).to_string()])).await
    }

    pub async fn listen_for_subscriptions(&self) -> Result<(), Failure> {
        self.0.run("LISTEN pg_cdc_subscriptions").await
    }

    pub async fn listen_for_segments(&self, subscription: &Subscription) -> Result<(), Failure> {
        self.0.run(&format!("LISTEN pg_cdc_queue_{}", subscription.publication_id)).await
    }

    /// True at a notification or when the connection is lost; false after `timeout`.
    pub async fn wait_for_news(&self, timeout: Duration) -> bool {
        tokio::time::timeout(timeout, self.0.notified()).await.is_ok()
    }
}
