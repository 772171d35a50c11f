//! Reading history, with no more rights than any reader has.

use std::pin::pin;

use futures_util::TryStreamExt;
use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{AuditRow, Window};
use pgcdc_error::{Error, Result, SqlState};
use tokio_postgres::types::{Json, ToSql, Type};

use crate::Distributor;

/// A window ends with the transaction that has this many changes in it.
const WINDOW_CHANGES: u32 = 10_000;

/// Times are shown in the user's own zone.
pub(crate) const IN_OWN_ZONE: &str = "SET LOCAL TimeZone TO DEFAULT";

/// Instance `$1` as of LSN `$2`, in the columns of `cdc.audit()`.
const RELOAD: &str = "
    SELECT $2::pg_lsn AS lsn, NULL AS commit_time, NULL AS xid, format('%I.%I', source_schema, source_table) AS table_name,
           operation, NULL::jsonb AS old_row, new_row, CASE operation WHEN 'read' THEN captured_columns::text[] END AS changed_columns,
           NULL AS changed_by, NULL AS context, NULL AS application_name, NULL AS client_addr
    FROM (SELECT 'reload', NULL UNION ALL SELECT 'read', data FROM cdc.get_rows_as_of($1, $2::pg_lsn)) r(operation, new_row),
         cdc.capture_instances WHERE capture_instance = $1";

/// A part of history.
#[derive(Default)]
pub struct Range {
    /// As the server prints a time.
    pub since: Option<String>,
    /// Included.
    pub from_lsn: Option<Lsn>,
    /// `None` for all that the role may read.
    pub instances: Option<Vec<String>>,
}

impl Distributor {
    /// A query whose arguments mean what they would in the user's psql.
    async fn ask<T: serde::de::DeserializeOwned>(&self, sql: &str, argument: &str) -> Result<T> {
        self.begin_reading().await?;
        self.session.run("SET LOCAL search_path TO DEFAULT").await?;
        let answer = self.session.read(sql, &[argument]).await?;
        self.end_reading().await.map(|()| answer)
    }

    /// The capture instances of a table, which may have been dropped.
    pub async fn instances_of(&self, table: &str) -> Result<Vec<String>> {
        let sql = "SELECT json_agg(capture_instance) FROM cdc.capture_instances
                   WHERE source = to_regclass($1)
                      OR source IS NULL AND parse_ident($1) IN (ARRAY[source_table::text], ARRAY[source_schema, source_table]::text[])";
        self.ask::<Option<_>>(sql, table).await?.ok_or_else(|| {
            Error::new(&SqlState::UNDEFINED_TABLE, format!("table {table} has no history that you may read"))
                .hint("cdc.capture_instances lists the tables that do.")
        })
    }

    /// The time that a user has typed, or that lies as long ago as they have.
    pub async fn moment(&self, text: &str) -> Result<String> {
        let Ok(ago) = humantime::parse_duration(text) else {
            let hint = "Give a time such as 2026-03-01 14:30, or how long ago: 5min, 2h, 1day.";
            return self.ask("SELECT to_json($1::timestamptz)", text).await.map_err(|error| error.hint(hint));
        };
        self.ask("SELECT to_json(now() - $1::interval)", &format!("{} s", ago.as_secs_f64())).await
    }

    /// The end of history, and the state of capture.
    pub async fn captured(&self) -> Result<(Lsn, String)> {
        let sql = "SELECT json_build_array(max_lsn, state) FROM cdc.capture_status";
        self.fetch::<Option<_>>(sql, &[]).await?.ok_or_else(|| {
            Error::new(&SqlState::UNDEFINED_OBJECT, "pg_cdc is not enabled in this database")
                .hint("CALL cdc.enable_db().")
        })
    }

    /// Waits until all that has committed is in history, for as long as capture runs.
    pub async fn await_history(&self) -> Result<()> {
        match self.fetch("SELECT NULL::json FROM cdc.wait_for_capture()", &[]).await {
            Err(error) if error.is(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => Ok(()),
            outcome => outcome,
        }
    }

    /// Opens the transaction that the calls below need.
    pub async fn begin_reading(&self) -> Result<()> {
        self.session.begin().await?;
        self.session.run(IN_OWN_ZONE).await
    }

    /// Commits it.
    pub async fn end_reading(&self) -> Result<()> {
        self.session.commit().await
    }

    /// Gives `take` the events of a range up to an LSN, in order.
    pub async fn read_changes(
        &self,
        range: &Range,
        to_lsn: Lsn,
        take: impl FnMut(AuditRow) -> Result<()>,
    ) -> Result<()> {
        let sql = "SELECT * FROM cdc.audit(since => $1::timestamptz, from_lsn => $2::pg_lsn, to_lsn => $3::pg_lsn, capture_instances => $4)";
        let (from_lsn, to_lsn) = (range.from_lsn.map(|lsn| lsn.to_string()), to_lsn.to_string());
        let arguments: [(&(dyn ToSql + Sync), _); _] = [
            (&range.since, Type::TEXT),
            (&from_lsn, Type::TEXT),
            (&to_lsn, Type::TEXT),
            (&range.instances, Type::TEXT_ARRAY),
        ];
        self.read_events(sql, &arguments, take).await
    }

    /// Gives it an event `reload`, and then a `read` for each row that an instance's table had at an LSN.
    pub async fn read_table(&self, instance: &str, lsn: Lsn, take: impl FnMut(AuditRow) -> Result<()>) -> Result<()> {
        self.read_events(RELOAD, &[(&instance, Type::TEXT), (&lsn.to_string(), Type::TEXT)], take).await
    }

    async fn read_events(
        &self,
        events: &str,
        arguments: &[(&(dyn ToSql + Sync), Type)],
        mut take: impl FnMut(AuditRow) -> Result<()>,
    ) -> Result<()> {
        let sql = include_str!("history.sql").replace("{events}", events);
        let mut rows = pin!(self.session.query_typed_raw(&sql, arguments.iter().cloned()).await?);
        while let Some(row) = rows.try_next().await? {
            take(row.try_get::<_, Json<_>>(0)?.0)?;
        }
        Ok(())
    }

    /// `None` where it has read all. The consumer stays locked to the end of the transaction.
    pub async fn next_window(&self, consumer: &str) -> Result<Option<Window>> {
        let sql = "SELECT json_build_object('from_lsn', from_lsn, 'to_lsn', to_lsn, 'reload', w.reload, 'changed', ARRAY(
                              SELECT name FROM cdc.consumers, unnest(capture_instances) name WHERE consumer = $1 AND name <> ALL (w.reload)))
                   FROM cdc.next_window($1, $2::bigint) w";
        self.session.read(sql, &[consumer, &WINDOW_CHANGES.to_string()]).await
    }

    /// Moves a consumer past its window.
    pub async fn acknowledge(&self, consumer: &str, window: &Window) -> Result<()> {
        self.session.read("CALL cdc.ack_window($1, $2::pg_lsn)", &[consumer, &window.to_lsn.to_string()]).await
    }
}
