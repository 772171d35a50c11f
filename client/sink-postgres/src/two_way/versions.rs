//! Which node has last changed a table, and each of its rows. `sql/4-replication/two_way/versions.sql` keeps that.

use pg_cdc_protocol::documents::{KeyDigest, NodeId};
use pg_cdc_protocol::{Lsn, RelationId, Xid};
use pgcdc_connection::Session;
use pgcdc_distributor::Publisher;
use pgcdc_error::{Error, Result, Retry, SqlState};
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::{ask, call};

#[derive(Clone, Serialize, Deserialize)]
pub struct TableVersion {
    #[serde(default)]
    pub relation: RelationId,
    pub node: NodeId,
    pub lsn: Lsn,
    pub wholesale_lsn: Option<Lsn>,
    pub converted_lsn: Option<Lsn>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RowVersion {
    /// A [`KeyDigest`].
    pub key: Uuid,
    pub node: NodeId,
    pub lsn: Lsn,
    pub xid: Xid,
    pub time: i64,
}

#[derive(Default, Deserialize)]
pub struct Versions {
    pub table: Vec<TableVersion>,
    /// In the order of their keys.
    pub rows: Vec<RowVersion>,
}

/// The text of a `uuid[]`.
pub fn key_array(keys: &[KeyDigest]) -> String {
    let keys: Vec<_> = keys.iter().map(|&key| Uuid::from_bytes(key).simple().to_string()).collect();
    format!("{{{}}}", keys.join(","))
}

impl Versions {
    /// Those of a table on the subscriber, and of its rows with these `keys`. Its own last changes may be missing.
    pub async fn read(subscriber: &Session, table: RelationId, keys: &[KeyDigest]) -> Result<Self> {
        ask(subscriber, &call("versions", ", $1::bigint, $2::uuid[]"), &[&table.0.to_string(), &key_array(keys)]).await
    }

    /// Returns once the subscriber's own changes all have their versions.
    pub async fn await_own(subscriber: &Session) -> Result<()> {
        ask(subscriber, &call("await_capture", ", NULL"), &[]).await.map_err(|error| {
            error.context("subscriber").retry_if(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, Retry::Later)
        })
    }

    /// The same for a transaction whose locks may hold up the application. It is rolled back rather than wait long.
    pub async fn await_own_briefly(subscriber: &Session) -> Result<()> {
        match ask(subscriber, &call("await_capture", ", '1 s'"), &[]).await {
            Err(error) if error.is(&SqlState::QUERY_CANCELED) => {
                subscriber.roll_back().await?;
                Self::await_own(subscriber).await?;
                Err(Error::restart("the subscriber's log reader was behind"))
            }
            outcome => outcome.map_err(|error| error.context("subscriber").retry_as(Retry::Later)),
        }
    }

    /// Those of a table on the publisher, and perhaps of all its rows.
    pub async fn of_publisher(publisher: &Publisher, table: RelationId, with_rows: bool) -> Result<Self> {
        let sql = call("versions", if with_rows { ", $1::bigint, NULL" } else { ", $1::bigint, '{}'" });
        publisher.fetch(&sql, &[&table.0.to_string()]).await
    }

    pub fn of_row(&self, key: KeyDigest) -> &[RowVersion] {
        let key = Uuid::from_bytes(key);
        let rest = &self.rows[self.rows.partition_point(|version| version.key < key)..];
        &rest[..rest.partition_point(|version| version.key == key)]
    }

    /// Those that are `replacing` leave no other of their rows.
    pub async fn add(subscriber: &Session, table: RelationId, rows: &[RowVersion], is_replacing: bool) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let sql = "SELECT NULL::json
                   FROM cdc_internal.node_add_versions(cdc_internal.caller(), $1::bigint, $2::json, $3::boolean)";
        ask(subscriber, sql, &[&table.0.to_string(), &json!(rows).to_string(), &is_replacing.to_string()]).await
    }

    /// Returns once the subscriber's clock has passed a change's time.
    pub async fn await_time(subscriber: &Session, time: i64) -> Result<()> {
        let sql = "SELECT NULL::json FROM cdc_internal.node_await_time(cdc_internal.caller(), $1::bigint)";
        ask(subscriber, sql, &[&time.to_string()]).await
    }
}
