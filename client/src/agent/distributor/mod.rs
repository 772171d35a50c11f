//! The agent's calls into the extension, which `sql/replication/agent.sql` answers.

mod records;

use std::time::Duration;

use pg_cdc_protocol::{ArticleId, Lsn};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

pub use self::records::*;
use super::remote::Remote;
use crate::connection::Target;
use crate::copy::Progress;
use crate::session::Session;
use crate::{Failure, log_reader};

/// What `cdc_internal.agent_interface()` must say.
const INTERFACE: i32 = 2;

pub struct Distributor(Session, Target);

impl Distributor {
    pub async fn connect(target: &Target) -> Result<Self, Failure> {
        // A report that is lost only keeps the queue a little longer.
        let session = Session::connect(target, &[("synchronous_commit", "'off'")]).await?;
        match session.read("SELECT pg_catalog.to_json(cdc_internal.agent_interface())", &[]).await {
            Ok(INTERFACE) => Ok(Self(session, target.clone())),
            Ok(..INTERFACE) => {
                let code = SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE;
                let failure = Failure::new(&code, format!("the extension in {target} is older than this pgcdc"));
                Err(failure.hint("Run ALTER EXTENSION pg_cdc UPDATE there.").passing_if(&code))
            }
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

    /// To be called when a snapshot has been read. What it returns tells this publisher from one that lacks a part of that.
    pub async fn witness(&self, subscription: &Subscription) -> Result<String, Failure> {
        let witness = uuid::Uuid::new_v4().to_string();
        if self.ask("agent_record_snapshot", subscription, (", $3::uuid", &[&witness])).await? {
            self.wait_for_capture().await?;
        }
        Ok(witness)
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
