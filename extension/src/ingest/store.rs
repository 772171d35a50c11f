//! The log reader's calls into SQL, most of which `sql/6-entry-points/ingest.sql` answers. All need a transaction.

use std::time::Duration;

use pg_cdc_protocol::documents::{InstanceId, PublicationId, StoredRoute};
use pg_cdc_protocol::pgoutput::Relation;
use pg_cdc_protocol::segment::{Head, Segment};
use pg_cdc_protocol::{Lsn, RelationId, Transaction, Xid};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::postgres::error::OrRaise;
use crate::postgres::field::Field;
use crate::postgres::spi::query;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Reading,
    Paused,
    Disabled,
}

#[derive(Deserialize)]
pub struct State {
    pub is_remote: bool,
    pub position: Position,
    /// In rising order: an LSN of the WAL, and the offset from there on.
    pub lsn_offsets: Vec<(Lsn, u64)>,
    #[serde(flatten)]
    pub tables: Tables,
    pub routes: Vec<StoredRoute>,
    pub heads: Vec<(PublicationId, Head)>,
}

/// A row of `cdc_internal.positions`.
#[derive(Deserialize)]
pub struct Position {
    id: i64,
    pub read_lsn: Lsn,
    pub partial_lsn: Option<Lsn>,
    pub partial_changes: Option<i64>,
    pub lsn_offset: u64,
}

/// Times in microseconds since 2000.
#[derive(Default, Deserialize)]
pub struct ClockState {
    /// The commit time of the last transaction.
    pub last: Option<i64>,
    /// The most that the clock showed before it was set back.
    pub set_back_from: Option<i64>,
}

/// The tables beside the change tables that are written in bulk.
#[derive(Clone, Copy, Deserialize)]
pub struct Tables {
    pub transactions: RelationId,
    pub markers: RelationId,
    pub row_versions: RelationId,
}

fn fetch<T: DeserializeOwned>(sql: &'static std::ffi::CStr, arguments: &[Field]) -> T {
    serde_json::from_slice(&query(sql, arguments)).or_raise("pg_cdc's catalog")
}

pub fn is_installed() -> bool {
    fetch(c"SELECT to_json(EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_cdc'))", &[])
}

/// What the log reader should be doing. A lock keeps that from changing until the transaction ends.
pub fn mode() -> Mode {
    fetch(c"SELECT to_json(cdc_internal.reader_mode())", &[])
}

/// Raises the LSN offset for this start of the server. It fails, with advice, where the SQL is of another release.
pub fn raise_offset_at_start() {
    query(c"SELECT cdc_internal.require_library()", &[]);
    query(c"SELECT cdc_internal.raise_offset_at_start()", &[]);
}

pub fn clock_state() -> ClockState {
    fetch(c"SELECT cdc_internal.clock_state()", &[])
}

pub fn load() -> State {
    fetch(c"SELECT cdc_internal.ingest_state()", &[])
}

pub fn adopt_route(transaction: Transaction, seqval: i64, announced: &[u8]) -> StoredRoute {
    fetch(
        c"SELECT cdc_internal.adopt_route($1, $2, $3, $4::jsonb)",
        &[
            Field::Lsn(transaction.lsn),
            Field::Bigint(seqval),
            Field::Time(transaction.commit_time),
            Field::Text(announced),
        ],
    )
}

/// Brings the shadows up to a remote publisher's report, and returns the routes that are announced by that.
pub fn mirror(transaction: Transaction, report: &[u8]) -> Vec<String> {
    fetch(
        c"SELECT to_json(ARRAY(SELECT jsonb_array_elements_text(cdc_internal.mirror($1, $2, $3::jsonb))))",
        &[Field::Lsn(transaction.lsn), Field::Time(transaction.commit_time), Field::Text(report)],
    )
}

/// As [`mirror`], for a description that has come ahead of its report, if there is one that fits the relation.
pub fn adopt_early_description(transaction: Transaction, relation: &Relation) -> Vec<String> {
    let column =
        |(name, oid, typmod)| json!({"name": String::from_utf8_lossy(name), "type_oid": oid, "typmod": typmod});
    let columns = relation.columns().map(column).collect::<Value>().to_string();
    fetch(
        c"SELECT to_json(ARRAY(
            SELECT jsonb_array_elements_text(cdc_internal.adopt_early_description($1, $2, $3, $4::jsonb))))",
        &[
            Field::Lsn(transaction.lsn),
            Field::Time(transaction.commit_time),
            Field::Bigint(relation.id.0.into()),
            Field::Text(columns.as_bytes()),
        ],
    )
}

/// A remote publisher has sent a row that no route takes.
pub fn note_unknown_partition(relation: &Relation) {
    let columns = relation.columns().map(|(name, ..)| json!({"name": String::from_utf8_lossy(name)}));
    let columns = columns.collect::<Value>().to_string();
    let arguments = [Field::Bigint(relation.id.0.into()), Field::Text(columns.as_bytes())];
    query(c"SELECT cdc_internal.note_unknown_partition($1, $2::jsonb)", &arguments);
}

/// The instances for which a schema change of this transaction is stored.
pub fn altered_instances(transaction: Transaction) -> Vec<InstanceId> {
    fetch(
        c"SELECT to_json(ARRAY(SELECT instance_id FROM cdc_internal.ddl_history WHERE lsn = $1))",
        &[Field::Lsn(transaction.lsn)],
    )
}

pub fn open_gap(instance: InstanceId, lsn: Lsn, reason: &str) {
    let arguments = [Field::Integer(instance.0), Field::Lsn(lsn), Field::Text(reason.as_bytes())];
    query(c"SELECT cdc_internal.open_gap($1, $2, $3)", &arguments);
}

/// Whether a value is new to a change table. `None` where it cannot be shared.
pub fn share_value(table: RelationId, ordinal: usize, id: i64, digest: &[u8]) -> Option<bool> {
    let arguments =
        [Field::Bigint(table.0.into()), Field::Integer(ordinal as i32), Field::Bigint(id), Field::Bytes(digest)];
    let state = query(c"SELECT cdc_internal.share_value($1::pg_catalog.oid, $2, $3, $4)", &arguments);
    (!state.is_empty()).then(|| state == b"new")
}

pub fn append_segment(publication: PublicationId, segment: &Segment, xids: &[Xid]) {
    let xids = format!("{{{}}}", xids.iter().map(|xid| xid.0.to_string()).collect::<Vec<_>>().join(","));
    let count = |count: u64| Field::Bigint(count.cast_signed());
    let head = segment.after;
    query(
        c"SELECT cdc_internal.store_segment($1, $2, $3, $4, $5, $6, $7, $8, $9::xid8[], $10)",
        &[
            Field::Integer(publication.0),
            Field::Lsn(head.last_lsn),
            count(head.segments),
            count(head.transactions),
            count(head.commands),
            Field::Lsn(head.complete_lsn),
            Field::Bigint(head.last_commit_time),
            Field::Lsn(segment.before.complete_lsn),
            Field::Text(xids.as_bytes()),
            Field::Bytes(&segment.encode()),
        ],
    );
}

/// An array of rows for `cdc_internal.table_versions`.
pub fn note_changes(tables: &Value) {
    query(c"SELECT cdc_internal.note_changes($1::jsonb)", &[Field::Text(tables.to_string().as_bytes())]);
}

pub fn followed_publications() -> Vec<PublicationId> {
    fetch(c"SELECT to_json(cdc_internal.followed_publications())", &[])
}

pub fn append_ahead(xid: Xid, publication: PublicationId, segment: &Segment) {
    query(
        c"SELECT cdc_internal.store_ahead($1::xid8, $2, $3, $4)",
        &[
            Field::Text(xid.0.to_string().as_bytes()),
            Field::Integer(publication.0),
            Field::Bigint(segment.before.commands.cast_signed()),
            Field::Bytes(&segment.encode()),
        ],
    );
}

pub fn withdraw(xid: Xid) {
    query(c"DELETE FROM cdc_internal.queue_ahead WHERE xid = $1::xid8", &[Field::Text(xid.0.to_string().as_bytes())]);
}

pub fn add_tracer(publication: PublicationId, token: u64, transaction: Transaction) {
    query(
        c"INSERT INTO cdc_internal.queued_tracers VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        &[
            Field::Bigint(token.cast_signed()),
            Field::Integer(publication.0),
            Field::Lsn(transaction.lsn),
            Field::Time(transaction.commit_time),
        ],
    );
}

/// Stores `position` as the successor of the one that it was loaded or last stored as.
pub fn advance(position: &mut Position, last_commit: Option<Transaction>, must_flush: bool) {
    query(
        c"SELECT cdc_internal.store_position($1, $2, $3::pg_lsn, $4::bigint, $5::pg_lsn, $6::timestamptz, $7)",
        &[
            Field::Bigint(position.id),
            Field::Lsn(position.read_lsn),
            position.partial_lsn.map_or(Field::Null, Field::Lsn),
            position.partial_changes.map_or(Field::Null, Field::Bigint),
            last_commit.map_or(Field::Null, |last| Field::Lsn(last.lsn)),
            last_commit.map_or(Field::Null, |last| Field::Time(last.commit_time)),
            Field::Boolean(must_flush),
        ],
    );
    position.id += 1;
}

/// True if there is more to do.
pub fn clean_queues() -> bool {
    fetch(c"SELECT to_json(cdc_internal.clean_queues())", &[])
}

/// What a round of `cdc_internal.clean_history()` did.
#[derive(Default, Deserialize)]
pub struct Cleaned {
    pub has_more: bool,
    /// The routes in which an instance has a new change table.
    pub routes: Vec<StoredRoute>,
}

pub fn clean_history() -> Cleaned {
    query(c"SELECT cdc_internal.watch_clock()", &[]);
    fetch(c"SELECT cdc_internal.clean_history()", &[])
}

pub fn take_samples(elapsed: Option<Duration>) {
    let milliseconds = elapsed.map_or(Field::Null, |elapsed| Field::Bigint(elapsed.as_millis() as i64));
    query(c"SELECT cdc_internal.take_samples($1::bigint::float8 * interval '1 ms')", &[milliseconds]);
}
