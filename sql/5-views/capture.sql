/*
 * The views on capture.  Each shows only the instances that the caller may read.  They are security barriers, so
 * that a user's function in WHERE sees no other row.
 */

CREATE VIEW cdc_internal.visible_instances WITH (security_barrier) AS
    SELECT id, i.name, i.source_id, gate, key, has_net, follows_new_columns, excluded, tablespace, retention,
           on_truncate, created_at, needs_refresh, relation,
           t.schema COLLATE "default" AS source_schema, t.name COLLATE "default" AS source_table,
           min_lsn, min_time, dropped_at
    FROM cdc_internal.readable_instances(cdc_internal.caller()) i
    JOIN cdc_internal.instance_tables t ON t.instance_id = i.id JOIN cdc_internal.low_marks m ON m.instance_id = i.id;

/* For cdc.capture_instances: the index that has an instance's key. */
CREATE FUNCTION cdc_internal.key_index(caller cdc_internal.caller, instance_id integer) RETURNS name
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT index
    FROM cdc_internal.readable_instance(caller, instance_id) i JOIN cdc_internal.sources s ON s.id = i.source_id,
         cdc_internal.keys(s.relation)
    WHERE columns = ARRAY(SELECT number FROM cdc_internal.instance_columns c
                          WHERE c.instance_id = i.id AND ordinal = ANY (i.key) ORDER BY number)
    ORDER BY is_primary DESC, index LIMIT 1
$$;

CREATE VIEW cdc.capture_instances WITH (security_barrier) AS
    SELECT i.name AS capture_instance, relation AS source, source_schema, source_table,
           nullif(min_lsn, cdc_internal.not_yet()) AS min_lsn, min_time,
           has_net AS supports_net_changes, pg_get_userbyid(gate) AS role_name,
           cdc_internal.key_index(cdc_internal.caller(), id) AS index_name,
           coalesce(k.names, '{}') AS key_columns,
           ARRAY(SELECT name FROM cdc_internal.instance_columns
                 WHERE instance_id = i.id ORDER BY ordinal) AS captured_columns,
           excluded AS excluded_columns, follows_new_columns, tablespace, retention, on_truncate, created_at,
           id AS object_id, dropped_at
    FROM cdc_internal.visible_instances i,
         LATERAL (SELECT array_agg(name ORDER BY place) FROM unnest(key) WITH ORDINALITY u(ordinal, place)
                  JOIN cdc_internal.instance_columns USING (ordinal) WHERE instance_id = i.id) k(names);
COMMENT ON VIEW cdc.capture_instances IS 'each capture instance, its table and its options';

CREATE VIEW cdc.captured_schemas AS
    SELECT name AS schema, pg_get_userbyid(gate) AS role_name, tablespace, retention, on_truncate
    FROM cdc_internal.published_schemas JOIN cdc_internal.schema_options USING (id);
COMMENT ON VIEW cdc.captured_schemas IS 'the schemas whose new tables are captured, and the options that those get';

CREATE VIEW cdc.captured_columns WITH (security_barrier) AS
    SELECT i.name AS capture_instance, c.name AS column_name, ordinal::integer AS column_ordinal,
           format_type((type).id, (type).typmod) AS column_type, number::integer AS column_id,
           number IS NULL AS is_dropped, ordinal = ANY (key) AS is_key, i.id AS object_id,
           EXISTS (SELECT FROM pg_attribute WHERE (attrelid, attnum) = (relation, number) AND attgenerated <> '')
               AS is_computed
    FROM cdc_internal.visible_instances i JOIN cdc_internal.instance_columns c ON c.instance_id = i.id
    ORDER BY i.name, ordinal;
COMMENT ON VIEW cdc.captured_columns IS 'each capture instance''s columns; the ordinal is the bit in the update mask';

/* A command can quote any column's values.  A DROP TABLE's row outlives its instance, and is then for superusers. */
CREATE VIEW cdc.ddl_history WITH (security_barrier) AS
    SELECT coalesce(i.name, instance_name) AS capture_instance, h.source_schema, h.source_table, lsn AS ddl_lsn,
           commit_time AS ddl_time,
           CASE WHEN is_drop OR is_superuser OR has_table_privilege(relation, 'SELECT') THEN command END AS ddl_command,
           change, left_marker, is_retype AS required_column_update,
           relation::oid AS source_object_id, instance_id AS object_id
    FROM cdc_internal.ddl_history h LEFT JOIN cdc_internal.visible_instances i ON i.id = h.instance_id,
         (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) caller(is_superuser)
    WHERE lsn <= cdc.get_max_lsn() AND (i.id IS NOT NULL OR is_drop AND is_superuser)
    ORDER BY lsn, seqval;
COMMENT ON VIEW cdc.ddl_history IS 'the schema changes of captured tables';

CREATE VIEW cdc.transactions WITH (security_barrier) AS
    WITH visible AS MATERIALIZED (
        SELECT jsonb_object_agg(id, jsonb_build_object('name', name, 'min_lsn', min_lsn)) AS by_id
        FROM cdc_internal.visible_instances)
    SELECT lsn, commit_time, xid, capture_instances, changed_by, context::jsonb, application_name, client_addr
    FROM cdc_internal.transactions,
         LATERAL (SELECT array_agg(by_id->id::text->>'name') FROM visible, unnest(instances) id
                  WHERE (by_id->id::text->>'min_lsn')::pg_lsn <= lsn) touched(capture_instances)
    WHERE capture_instances IS NOT NULL;
COMMENT ON VIEW cdc.transactions IS 'the transactions in history, and the capture instances whose tables each touched';

/* The rows of cdc.capture_actions: of the instances that the caller may read, and of the tables that were theirs. */
CREATE FUNCTION cdc_internal.visible_actions(caller cdc_internal.caller)
RETURNS TABLE (at timestamptz, done_by name, action text, capture_instance text, table_name text, detail jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT at, done_by, action, capture_instance, table_name, detail FROM cdc_internal.capture_actions
    WHERE instance_id IN (SELECT id FROM cdc_internal.readable_instances(caller))
       OR cdc_internal.acts_as(caller, cdc_internal.role_of(owner))
    ORDER BY at
$$;

CREATE VIEW cdc.capture_actions AS SELECT * FROM cdc_internal.visible_actions(cdc_internal.caller());
COMMENT ON VIEW cdc.capture_actions IS 'who has enabled, altered, disabled, cleaned or erased which history';

CREATE VIEW cdc.gaps WITH (security_barrier) AS
    SELECT name AS capture_instance, from_lsn, to_lsn, from_time, to_time, reason
    FROM cdc_internal.visible_instances JOIN cdc_internal.gaps ON instance_id = id
    WHERE coalesce(to_lsn >= min_lsn, true) ORDER BY from_lsn, name;
COMMENT ON VIEW cdc.gaps IS 'where history is missing; to_lsn is NULL until cdc.restart_capture() is called';

/* The rows of cdc.consumers.  A consumer's first pending transaction is found in its change tables, without a scan. */
CREATE FUNCTION cdc_internal.consumer_status(caller cdc_internal.caller)
RETURNS TABLE (
    consumer text, owner regrole, capture_instances text[], acknowledged_lsn pg_lsn, acknowledged_at timestamptz,
    window_to_lsn pg_lsn, oldest_pending_lsn pg_lsn, lag interval, reload text[], max_hold interval)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT name, owner, instances, next_lsn - 1, acknowledged_at,
           window_end, pending,
           CASE WHEN next_lsn IS NOT NULL THEN coalesce(statement_timestamp() - cdc.map_lsn_to_time(pending), '0') END,
           ARRAY(SELECT name FROM unnest(readable) i WHERE cdc_internal.must_reload(whole, i, last_lsn)),
           max_hold
    FROM (SELECT *, c AS whole,
                 ARRAY(SELECT i FROM cdc_internal.instances i
                       WHERE name = ANY (c.instances) AND cdc_internal.lacking_right(caller::oid, i) IS NULL)
                     AS readable
          FROM cdc_internal.consumers c WHERE cdc_internal.acts_as(caller, owner)) own,
         cdc_internal.first_unread(readable, next_lsn) pending,
         cdc_internal.window_limit(whole, readable, cdc.get_max_lsn()) last_lsn
    ORDER BY name
$$;

CREATE VIEW cdc.consumers AS SELECT * FROM cdc_internal.consumer_status(cdc_internal.caller());
COMMENT ON VIEW cdc.consumers IS 'the caller''s consumers, and how far behind each is';

CREATE FUNCTION cdc_internal.capture_status(caller cdc_internal.caller)
RETURNS TABLE (state text, max_lsn pg_lsn, last_commit_time timestamptz, lag interval, slot_name name,
               unread_log_bytes numeric, retained_log_bytes numeric, failures integer, last_error text,
               publisher text, log_reader_last_seen timestamptz, failover boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT CASE WHEN pg_is_in_recovery() THEN 'standby' WHEN fault IS NOT NULL THEN 'needs restart'
                WHEN is_paused THEN 'paused'
                WHEN address IS NOT NULL AND NOT cdc_internal.has_remote_reader() THEN 'stopped'
                WHEN r.failures > 0 THEN 'failing' WHEN r.is_decoding THEN 'running' ELSE 'starting' END,
           max_lsn, max_commit_time, lag, s.slot_name,
           CASE WHEN fault IS NULL THEN greatest(log_end - greatest(captured_lsn, read_lsn), 0) END,
           log_end - restart_lsn, coalesce(r.failures, 0),
           coalesce(fault, CASE WHEN r.failures > 0 AND cdc_internal.is_superuser(caller) THEN last_failure END),
           CASE WHEN cdc_internal.is_replicator(caller) THEN address END, seen_at, failover
    FROM cdc_internal.log_reader, cdc_internal.position, cdc_internal.reader() r,
         (SELECT CASE WHEN NOT pg_is_in_recovery() THEN cdc_internal.fault() END) f(fault),
         (SELECT slot_name, CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_lsn() END, restart_lsn, NULL::text,
                 NULL::timestamptz
          FROM (SELECT WHERE NOT cdc_internal.is_remote()) here
          LEFT JOIN pg_replication_slots ON slot_name = cdc_internal.slot_name()
          UNION ALL
          SELECT slot_name, log_end, restart_lsn, address, reported_at
          FROM cdc_internal.publisher, cdc_internal.reader_post
         ) s(slot_name, log_end, restart_lsn, address, seen_at);
END $$;

CREATE VIEW cdc.capture_status AS SELECT * FROM cdc_internal.capture_status(cdc_internal.caller());
COMMENT ON VIEW cdc.capture_status IS 'the log reader''s state, how far behind it is, and how much WAL is kept for it';
