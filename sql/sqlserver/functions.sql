/* The functions, and the procedures that return rows: in PostgreSQL those are read with SELECT. */

CREATE FUNCTION sys.fn_cdc_get_min_lsn(capture_instance text) RETURNS pg_lsn
LANGUAGE sql STABLE RETURN cdc.get_min_lsn(sys.cdc_instance(capture_instance));

CREATE FUNCTION sys.fn_cdc_get_max_lsn() RETURNS pg_lsn
LANGUAGE sql STABLE RETURN cdc.get_max_lsn();

CREATE FUNCTION sys.fn_cdc_increment_lsn(lsn_value pg_lsn) RETURNS pg_lsn
LANGUAGE sql IMMUTABLE RETURN cdc.increment_lsn(lsn_value);

CREATE FUNCTION sys.fn_cdc_decrement_lsn(lsn_value pg_lsn) RETURNS pg_lsn
LANGUAGE sql IMMUTABLE RETURN cdc.decrement_lsn(lsn_value);

CREATE FUNCTION sys.fn_cdc_map_lsn_to_time(lsn_value pg_lsn) RETURNS timestamptz
LANGUAGE sql STABLE RETURN cdc.map_lsn_to_time(lsn_value);

CREATE FUNCTION sys.fn_cdc_map_time_to_lsn(relational_operator text, tracking_time timestamptz) RETURNS pg_lsn
LANGUAGE sql STABLE RETURN cdc.map_time_to_lsn(relational_operator, tracking_time);

CREATE FUNCTION sys.fn_cdc_get_column_ordinal(capture_instance text, column_name text) RETURNS integer
LANGUAGE sql STABLE
RETURN (SELECT array_position(captured_columns::text[], sys.cdc_spelling($2, captured_columns::text[]))
        FROM sys.cdc_readable_instance($1) wanted LEFT JOIN cdc.capture_instances i ON i.capture_instance = wanted);

CREATE FUNCTION sys.fn_cdc_is_bit_set("position" integer, update_mask bytea) RETURNS integer
LANGUAGE sql IMMUTABLE RETURN cdc.is_bit_set($1, update_mask)::integer;

CREATE FUNCTION sys.fn_cdc_has_column_changed(capture_instance text, column_name text, update_mask bytea)
RETURNS integer
LANGUAGE sql STABLE
RETURN sys.fn_cdc_is_bit_set(sys.fn_cdc_get_column_ordinal(capture_instance, column_name), update_mask);

CREATE FUNCTION sys.cdc_bracketed(names name[]) RETURNS text
LANGUAGE sql IMMUTABLE RETURN (SELECT string_agg('[' || replace(n, ']', ']]') || ']', ', ') FROM unnest(names) n);

CREATE FUNCTION sys.sp_cdc_help_change_data_capture(source_schema text DEFAULT NULL, source_name text DEFAULT NULL)
RETURNS TABLE (
    source_schema name, source_table name, capture_instance text, object_id integer, source_object_id oid,
    start_lsn pg_lsn, end_lsn pg_lsn, supports_net_changes integer, has_drop_pending integer, role_name name,
    index_name name, filegroup_name name, create_date timestamptz, index_column_list text, captured_column_list text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT i.source_schema, source_table, capture_instance, object_id, source::oid, min_lsn, NULL::pg_lsn,
           supports_net_changes::integer, 0, role_name, index_name, tablespace, created_at,
           sys.cdc_bracketed(key_columns), sys.cdc_bracketed(captured_columns)
    FROM cdc.capture_instances i
    WHERE source = coalesce((SELECT sys.cdc_table($1, $2) WHERE num_nonnulls($1, $2) > 0), source) ORDER BY 1, 2, 3;
END;

CREATE FUNCTION sys.sp_cdc_get_captured_columns(capture_instance text)
RETURNS TABLE (
    source_schema name, source_table name, capture_instance text, column_name name, column_id integer,
    column_ordinal integer, data_type text, character_maximum_length integer, numeric_precision integer,
    numeric_precision_radix integer, numeric_scale integer, datetime_precision integer)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT sys.cdc_readable_instance($1);
    SELECT source_schema, source_table, i.capture_instance, c.column_name, column_id, column_ordinal,
           to_regtype(column_type)::text, character_maximum_length, numeric_precision, numeric_precision_radix,
           numeric_scale, datetime_precision
    FROM cdc.capture_instances i JOIN cdc.captured_columns c USING (object_id)
    LEFT JOIN information_schema.columns s
        ON (s.table_schema, s.table_name, s.ordinal_position) = (source_schema, source_table, column_id)
    WHERE i.capture_instance = sys.cdc_instance($1) ORDER BY column_ordinal;
END;

CREATE FUNCTION sys.sp_cdc_get_ddl_history(capture_instance text)
RETURNS TABLE (source_schema name, source_table name, capture_instance text, required_column_update integer,
               ddl_command text, ddl_lsn pg_lsn, ddl_time timestamptz)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT sys.cdc_readable_instance($1);
    SELECT source_schema, source_table, h.capture_instance, required_column_update::integer, ddl_command,
           ddl_lsn, ddl_time
    FROM cdc.ddl_history h WHERE h.capture_instance = sys.cdc_instance($1) AND source_object_id IS NOT NULL;
END;
