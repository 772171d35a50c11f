/* What the files of sql/plain ask of the side that runs them. */

/* Without event triggers nothing would fit a table's identity when its key changes, so it is FULL throughout. */
CREATE VIEW cdc_internal.uses AS
    SELECT s.id AS source_id, use, u.id, name, needs_old_rows OR NOT has_triggers AS needs_old_rows, refuses_truncate,
           columns, filter_columns
    FROM cdc_internal.sources s JOIN cdc_internal.tables USING (relation), cdc_internal.service,
         jsonb_to_recordset(uses)
             AS u(use text, id integer, name text, needs_old_rows boolean, refuses_truncate boolean,
                  columns smallint[], filter_columns smallint[]);

/* A publisher has no shadows. */
CREATE FUNCTION cdc_internal.full_description_of(shadow regclass) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN NULL::jsonb;

/* Whether we follow DDL here.  A copy of the database has no slot, and there we do nothing. */
CREATE FUNCTION cdc_internal.is_at_home() RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM cdc_internal.service JOIN pg_replication_slots USING (slot_name)
                   WHERE database = current_database())
$$;

CREATE FUNCTION cdc_internal.lock_type(id oid, is_exclusive boolean) RETURNS void
LANGUAGE sql AS $$
    SELECT CASE WHEN is_exclusive THEN pg_advisory_xact_lock(key) ELSE pg_advisory_xact_lock_shared(key) END
    FROM (SELECT (x'70636463'::bigint << 32) + id::bigint) lock(key)
$$;

/* Whether our event triggers always fire, or NULL where we have none. */
CREATE FUNCTION cdc_internal.triggers_fire() RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT (SELECT count(*) = 2 FROM pg_event_trigger
                WHERE evtname IN ('pg_cdc_ddl', 'pg_cdc_rewrite') AND evtenabled = 'A')
               AND current_setting('event_triggers', true) IS DISTINCT FROM 'off'
        FROM cdc_internal.service WHERE has_triggers);
