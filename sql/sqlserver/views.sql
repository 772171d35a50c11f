/* SQL Server's metadata tables, as views.  cdc.captured_columns and cdc.ddl_history are defined by pg_cdc itself. */

CREATE VIEW sys.databases AS
    SELECT datname AS name, oid AS database_id,
           CASE WHEN datname = current_database() THEN cdc.is_enabled()
                ELSE EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = 'pg_cdc_' || d.oid::text) END::integer
               AS is_cdc_enabled
    FROM pg_database d;

CREATE VIEW sys.tables AS
    SELECT relname AS name, c.oid AS object_id, relnamespace AS schema_id, nspname AS schema_name,
           (c.oid IN (SELECT relation FROM cdc_internal.sources s JOIN cdc_internal.instances ON source_id = s.id))
               ::integer AS is_tracked_by_cdc
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_.*|information_schema|cdc_internal|sys)$';

CREATE VIEW cdc.change_tables AS
    SELECT object_id, 0 AS version, source::oid AS source_object_id, capture_instance, min_lsn AS start_lsn,
           NULL::pg_lsn AS end_lsn, supports_net_changes::integer,
           (dropped_at IS NOT NULL)::integer AS has_drop_pending, role_name, index_name,
           tablespace AS filegroup_name, created_at AS create_date, 1 AS partition_switch
    FROM cdc.capture_instances;

CREATE VIEW cdc.index_columns AS
    SELECT object_id, column_name, array_position(key_columns, column_name) AS index_ordinal, column_id
    FROM cdc.capture_instances JOIN cdc.captured_columns USING (object_id) WHERE is_key;

/* Like cdc.map_lsn_to_time(), it is open to all, and names no table.  The WAL lacks a transaction's start time. */
CREATE VIEW cdc.lsn_time_mapping AS
    SELECT lsn AS start_lsn, NULL::timestamptz AS tran_begin_time, c.commit_time AS tran_end_time, xid AS tran_id,
           NULL::pg_lsn AS tran_begin_lsn
    FROM cdc_internal.commit_times c LEFT JOIN cdc_internal.transactions USING (lsn);

/* The log reader does not work in scans, so there is only the row of totals. */
CREATE VIEW sys.dm_cdc_log_scan_sessions AS
    SELECT 0 AS session_id, state AS scan_phase, failures AS error_count, max_lsn AS last_commit_lsn, last_commit_time,
           extract(epoch FROM lag)::integer AS latency, failures AS failed_sessions_count
    FROM cdc.capture_status;

CREATE VIEW sys.dm_cdc_errors AS
    SELECT 0 AS session_id, statement_timestamp() AS entry_time, object || ': ' || problem AS error_message
    FROM cdc.diagnose() WHERE severity = 'error';
