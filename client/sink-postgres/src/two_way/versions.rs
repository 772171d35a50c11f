//! Which node has last changed a table, and each of its rows. `sql/4-replication/two_way/versions.sql` keeps that.

use pg_cdc_protocol::documents::{KeyDigest, NodeId};
use pg_cdc_protocol::{Lsn, RelationId, Xid};
use pgcdc_connection::Session;
use pgcdc_distributor::Publisher;
use pgcdc_error::{Result, Retry, SqlState};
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

impl Versions {
    /// Those of a table on the subscriber, and of its rows with these `keys`. Unless it `waits` for the subscriber's log
    /// reader, its own last changes may be missing.
    pub async fn read(subscriber: &Session, table: RelationId, keys: &[KeyDigest], waits: bool) -> Result<Self> {
        let sql = call("versions", ", $1::bigint, $2::uuid[], $3::boolean");
        let keys: Vec<_> = keys.iter().map(|&key| Uuid::from_bytes(key).simple().to_string()).collect();
        let arguments = [table.0.to_string(), format!("{{{}}}", keys.join(",")), waits.to_string()];
        let versions = ask(subscriber, &sql, &arguments.each_ref().map(String::as_str)).await;
        versions.map_err(|error| {
            error.context("subscriber").retry_if(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, Retry::Later)
        })
    }

    /// Those of a table on the publisher, and perhaps of all its rows.
    pub async fn of_publisher(publisher: &Publisher, table: RelationId, with_rows: bool) -> Result<Self> {
        let sql = call("versions", if with_rows { ", $1::bigint, NULL, false" } else { ", $1::bigint, '{}', false" });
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
        ask(subscriber, "SELECT NULL::json FROM cdc_internal.node_await_time($1::bigint)", &[&time.to_string()]).await
    }
}
