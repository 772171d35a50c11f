//! The agent's calls into the extension, which `sql/replication/agent.sql` answers.

use std::time::Duration;

use pg_cdc_protocol::{ArticleId, Lsn, RelationId, Table};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Json, ToSql, Type};

use crate::connection::{Connection, Target};
use crate::{Failure, pinned};

/// What `cdc_internal.agent_interface()` must say.
const INTERFACE: i32 = 1;

#[derive(Deserialize)]
pub struct Subscription {
    pub id: String,
    pub name: String,
    publication_id: i32,
    pub subscriber: Option<String>,
}

/// A subscription as the distributor has it.
#[derive(Deserialize)]
pub struct Standing {
    /// What an agent last reported. The subscriber may be further.
    pub acknowledged_lsn: Option<Lsn>,
    pub max_lsn: Lsn,
    /// What the subscriber's mark must be. `None` where the queue does not reach back to its position.
    pub mark: Option<i64>,
    pub articles: Vec<Article>,
}

#[derive(Deserialize)]
pub struct Article {
    pub id: ArticleId,
    pub relation: RelationId,
    pub table: Table,
    /// The names of its generated columns, which are not among the table's.
    pub generated: Vec<String>,
}

/// Where a snapshot meets the stream.
#[derive(Deserialize)]
pub struct Meeting {
    /// A `pg_snapshot`.
    pub snapshot: String,
    pub start_lsn: Lsn,
    pub mark: i64,
    pub horizon_lsn: Lsn,
}

/// `state` in `cdc.subscription_status`.
#[derive(Clone, Copy)]
pub enum State<'a> {
    Snapshot,
    Streaming,
    Retrying(&'a Failure),
    Stopped(&'a Failure),
}

pub struct Distributor(Connection);

impl Distributor {
    pub async fn connect(target: &Target) -> Result<Self, Failure> {
        let connection = pinned::connect(target).await?;
        // A report that is lost only keeps the queue a little longer.
        connection.batch_execute("SET synchronous_commit = off").await?;
        let distributor = Self(connection);
        match distributor.fetch("SELECT to_json(cdc_internal.agent_interface())", &[]).await {
            Ok(INTERFACE) => Ok(distributor),
            Ok(other) => Err(Failure::new(
                &SqlState::FEATURE_NOT_SUPPORTED,
                format!("the extension in {target} has agent interface {other}, and this pgcdc has {INTERFACE}"),
            )
            .hint("Use the pgcdc of the extension's release.")),
            Err(failure) if failure.is(&SqlState::INVALID_SCHEMA_NAME) => {
                Err(Failure::new(&SqlState::UNDEFINED_OBJECT, format!("the pg_cdc extension is not in {target}"))
                    .hint("Name the publisher's database with -d."))
            }
            Err(failure) => Err(failure),
        }
    }

    /// Says goodbye, which spares the server's log a complaint.
    pub async fn close(self) {
        self.0.close().await;
    }

    /// For reading the published tables, which are in the same database.
    pub fn client(&self) -> &Client {
        &self.0
    }

    async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T, Failure> {
        let arguments: Vec<(&(dyn ToSql + Sync), _)> = arguments.iter().map(|text| (text as _, Type::TEXT)).collect();
        Ok(self.0.query_typed_one(sql, &arguments).await?.try_get::<_, Json<T>>(0)?.0)
    }

    pub async fn subscriptions(&self) -> Result<Vec<Subscription>, Failure> {
        self.fetch("SELECT cdc_internal.agent_subscriptions(cdc_internal.caller())", &[]).await
    }

    pub async fn standing(&self, subscription: &Subscription, applied: Lsn) -> Result<Standing, Failure> {
        let sql = "SELECT cdc_internal.agent_start(cdc_internal.caller(), $1::uuid, $2::pg_lsn)";
        self.fetch(sql, &[&subscription.id, &applied.to_string()]).await
    }

    /// For the snapshot of the transaction that is open on this connection.
    pub async fn meeting(&self, subscription: &Subscription) -> Result<Meeting, Failure> {
        self.fetch("SELECT cdc_internal.agent_snapshot(cdc_internal.caller(), $1::uuid)", &[&subscription.id]).await
    }

    pub async fn wait_for_capture(&self) -> Result<Lsn, Failure> {
        self.fetch("SELECT to_json(cdc.wait_for_capture())", &[]).await
    }

    /// The segments that follow the one with this `last_lsn` and number. `None` is one that was cleaned up.
    pub async fn read(
        &self,
        subscription: &Subscription,
        (lsn, number): (Lsn, i64),
    ) -> Result<Vec<Option<Vec<u8>>>, Failure> {
        let sql = "SELECT cdc_internal.agent_read(cdc_internal.caller(), $1::uuid, $2::pg_lsn, $3)";
        let lsn = lsn.to_string();
        let rows = self
            .0
            .query_typed(sql, &[(&subscription.id, Type::TEXT), (&lsn, Type::TEXT), (&number, Type::INT8)])
            .await?;
        Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }

    /// The queue is cleaned up to `flushed`, so the subscriber must have it on disk.
    pub async fn report(
        &self,
        subscription: &Subscription,
        state: State<'_>,
        flushed: Option<Lsn>,
    ) -> Result<(), Failure> {
        let (state, failure) = match state {
            State::Snapshot => ("snapshot", None),
            State::Streaming => ("streaming", None),
            State::Retrying(failure) => ("retrying", Some(Json(failure))),
            State::Stopped(failure) => ("stopped", Some(Json(failure))),
        };
        let sql = "SELECT cdc_internal.agent_report(cdc_internal.caller(), $1::uuid, $2, $3::pg_lsn, $4)";
        let flushed = flushed.map(|lsn| lsn.to_string());
        let arguments: [(&(dyn ToSql + Sync), _); 4] =
            [(&subscription.id, Type::TEXT), (&state, Type::TEXT), (&flushed, Type::TEXT), (&failure, Type::JSONB)];
        self.0.query_typed(sql, &arguments).await?;
        Ok(())
    }

    pub async fn listen_for_subscriptions(&self) -> Result<(), Failure> {
        Ok(self.0.batch_execute("LISTEN pg_cdc_subscriptions").await?)
    }

    pub async fn listen_for_segments(&self, subscription: &Subscription) -> Result<(), Failure> {
        Ok(self.0.batch_execute(&format!("LISTEN pg_cdc_queue_{}", subscription.publication_id)).await?)
    }

    /// True at a notification or when the connection is lost; false after `timeout`.
    pub async fn wait_for_news(&self, timeout: Duration) -> bool {
        tokio::time::timeout(timeout, self.0.notified()).await.is_ok()
    }
}
