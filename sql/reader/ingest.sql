/* The log reader's side of the catalog.  It calls these from extension/src/ingest/store.rs. */

/*
 * Opens each of its transactions, and says what it should be doing: 'reading', 'paused' or 'disabled'.
 * No reader can hold a lock that conflicts with this one; hold_reader() does.
 */
CREATE FUNCTION cdc_internal.reader_mode() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE cdc_internal.positions IN ROW SHARE MODE;
    RETURN coalesce((SELECT CASE WHEN is_paused THEN 'paused' ELSE 'reading' END FROM cdc_internal.log_reader),
                    'disabled');
END $$;

/* A route as ingest needs it: each instance with its current change table, and none that is in a gap. */
CREATE FUNCTION cdc_internal.resolve(route jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    RETURN jsonb_set(route, '{instances}', to_jsonb(ARRAY(
        SELECT i || jsonb_build_object('change_table', coalesce(to_regclass(cdc_internal.change_table_name(t.id))::oid::bigint, 0))
        FROM jsonb_array_elements(route->'instances') i,
             LATERAL (SELECT max(id) FROM cdc_internal.change_tables WHERE instance_id = (i->'id')::integer) t(id)
        WHERE NOT EXISTS (SELECT FROM cdc_internal.gaps WHERE instance_id = (i->'id')::integer AND to_lsn IS NULL))));
END $$;

/* All that ingest keeps in memory.  The first call takes its position from the slot that enable_db made. */
CREATE FUNCTION cdc_internal.ingest_state() RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO cdc_internal.positions (id, read_lsn, max_lsn)
    SELECT 1, confirmed_flush_lsn, confirmed_flush_lsn - 1 FROM pg_replication_slots
    WHERE slot_name = cdc_internal.slot_name() AND NOT EXISTS (SELECT FROM cdc_internal.position);
    PERFORM cdc_internal.require_capture();

    RETURN jsonb_build_object(
        'position', (SELECT to_jsonb(p) FROM cdc_internal.position p),
        'routes', to_jsonb(ARRAY(SELECT cdc_internal.resolve(route) FROM cdc_internal.routes)),
        'transactions', 'cdc_internal.transactions'::regclass::oid::bigint,
        'markers', 'cdc_internal.markers'::regclass::oid::bigint,
        'heads', to_jsonb(ARRAY(
            SELECT jsonb_build_array(id, jsonb_build_object(
                       'segments', segments, 'transactions', transactions, 'commands', commands,
                       'complete_lsn', complete_lsn, 'last_lsn', last_lsn, 'last_commit_time', mark))
            FROM cdc_internal.queue_ids() id, cdc_internal.queue_head(id))));
END $$;

/* The publications that have a queue, found by an index probe each. */
CREATE FUNCTION cdc_internal.queue_ids() RETURNS SETOF integer
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found(id) AS (
        SELECT min(publication_id) FROM cdc_internal.queue
        UNION ALL
        SELECT (SELECT min(publication_id) FROM cdc_internal.queue WHERE publication_id > id) FROM found WHERE id IS NOT NULL
    )
    SELECT id FROM found WHERE id IS NOT NULL
$$;

/*
 * Columns are named by ordinal, so that no name of a user's can clash with ours, and a rename is free.
 * The route may be old: a type that it names can be gone by now, or be another one.
 */
CREATE FUNCTION cdc_internal.add_change_table(instance jsonb, lsn pg_lsn) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    name text;
BEGIN
    INSERT INTO cdc_internal.change_tables (instance_id, first_lsn) VALUES ((instance->'id')::integer, lsn)
    RETURNING cdc_internal.change_table_name(id) INTO name;
    EXECUTE format('CREATE TABLE %s (lsn pg_lsn, seqval bigint, operation integer, mask bytea, %s, '
                   'PRIMARY KEY (lsn, seqval, operation)) USING heap',
                   name, (SELECT string_agg(format('c%s %s', ordinal, type), ', ' ORDER BY ordinal)
                          FROM jsonb_array_elements_text(instance->'types') WITH ORDINALITY c(type, ordinal)));
    PERFORM cdc_internal.protect(name::regclass, holds_values => true);
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = name::regclass AND attnum > 0
               AND cdc_internal.stored_type(atttypid, atttypmod) <> format_type(atttypid, atttypmod)) THEN
        RAISE undefined_object USING MESSAGE = 'the type of a column has been replaced';
    END IF;
EXCEPTION WHEN undefined_object OR invalid_schema_name THEN
    PERFORM cdc_internal.open_gap((instance->'id')::integer, lsn, format('Its change table could not be made: %s.', SQLERRM));
END $$;

/* Takes up a route that announce() put in the stream, and returns it resolved. */
CREATE FUNCTION cdc_internal.adopt_route(lsn pg_lsn, announced jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM cdc_internal.routes WHERE source_id = (announced->'source')::integer;
    INSERT INTO cdc_internal.routes SELECT (announced->'source')::integer, announced
    WHERE announced->'instances' <> '[]' OR announced->'articles' <> '[]';

    PERFORM cdc_internal.add_change_table(i, lsn) FROM jsonb_array_elements(announced->'instances') i
    WHERE NOT EXISTS (SELECT FROM cdc_internal.change_tables WHERE instance_id = (i->'id')::integer)
      AND NOT EXISTS (SELECT FROM cdc_internal.gaps WHERE instance_id = (i->'id')::integer);
    RETURN cdc_internal.resolve(announced);
END $$;

CREATE FUNCTION cdc_internal.open_gap(instance integer, lsn pg_lsn, reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM cdc_internal.gaps WHERE instance_id = instance AND from_lsn >= lsn;
    INSERT INTO cdc_internal.gaps VALUES (instance, lsn, NULL, reason);
    RAISE WARNING 'capture instance "%" has stopped at %',
        coalesce((SELECT name FROM cdc_internal.instances WHERE id = instance), instance::text), lsn
        USING DETAIL = reason;
END $$;

/* A commit is logged a moment before it is visible, or long before where it waits for a standby. */
CREATE FUNCTION cdc_internal.store_segment(
    publication integer, last_lsn pg_lsn, segments bigint, transactions bigint, commands bigint,
    complete_lsn pg_lsn, mark bigint, after_lsn pg_lsn, xids xid8[], segment bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO cdc_internal.queue
    VALUES (publication, last_lsn, segments, transactions, commands, complete_lsn, mark, after_lsn,
            (SELECT array_agg(xid) FROM pg_current_snapshot() now, unnest(xids) xid
             WHERE NOT pg_visible_in_snapshot(xid, now)),
            segment);
    PERFORM pg_notify('pg_cdc_queue_' || publication, '');
END $$;

CREATE FUNCTION cdc_internal.store_position(
    previous bigint, read pg_lsn, partial pg_lsn, changes bigint, last_lsn pg_lsn, last_commit_time timestamptz)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Agents act on what they see here, and the slot is confirmed next.  A stricter setting stays.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = local;
    END IF;
    WITH old AS (DELETE FROM cdc_internal.positions WHERE id = previous RETURNING *)
    INSERT INTO cdc_internal.positions
    SELECT id + 1, read, partial, changes, lsn_offset,
           coalesce(last_lsn, max_lsn), coalesce(last_commit_time, max_commit_time)
    FROM old;
    IF NOT FOUND THEN
        RAISE serialization_failure USING MESSAGE = 'the log reader''s position was moved by someone else';
    END IF;
END $$;

