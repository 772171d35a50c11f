/* The log reader's side of the catalog.  It calls these from extension/src/ingest/store.rs. */

/*
 * Opens each of the log reader's transactions, and says what it should be doing: 'reading', 'paused' or 'disabled'.  No
 * reader of history can hold a lock that conflicts with this one; hold_reader() does.
 */
CREATE FUNCTION cdc_internal.reader_mode() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE cdc_internal.positions IN ROW SHARE MODE;
    RETURN coalesce((SELECT CASE WHEN is_paused OR is_restarting THEN 'paused' ELSE 'reading' END
                     FROM cdc_internal.log_reader), 'disabled');
END $$;

/* All that ingest keeps in memory.  The first call takes its position from the slot that enable_db made. */
CREATE FUNCTION cdc_internal.ingest_state() RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO cdc_internal.positions (id, read_lsn, max_lsn)
    SELECT 1, confirmed_flush_lsn, confirmed_flush_lsn - 1 FROM pg_replication_slots
    WHERE slot_name = cdc_internal.slot_name() AND NOT EXISTS (SELECT FROM cdc_internal.position);
    -- A remote log reader has just seen for itself that it can go on.
    PERFORM cdc_internal.require_capture() WHERE NOT cdc_internal.is_remote();
    PERFORM cdc_internal.raise_offset_at_start();
    DELETE FROM cdc_internal.queue_ahead;
    -- Only a promoted standby with a copy of the slot gets here on another timeline.
    IF EXISTS (SELECT FROM cdc_internal.log_reader r, cdc_internal.here h
               WHERE r.timeline <> h.timeline AND cdc_internal.is_original()) THEN
        UPDATE cdc_internal.log_reader SET timeline = (SELECT timeline FROM cdc_internal.here);
    END IF;

    RETURN jsonb_build_object(
        'is_remote', cdc_internal.is_remote(),
        'position', (SELECT to_jsonb(p) FROM cdc_internal.position p),
        'lsn_offsets', to_jsonb(ARRAY(SELECT jsonb_build_array(wal_lsn, to_lsn - wal_lsn)
                                FROM cdc_internal.lsn_offsets ORDER BY wal_lsn)),
        'routes', to_jsonb(ARRAY(SELECT cdc_internal.resolve(route) FROM cdc_internal.routes)),
        'transactions', 'cdc_internal.transactions'::regclass::oid::bigint,
        'markers', 'cdc_internal.markers'::regclass::oid::bigint,
        'row_versions', 'cdc_internal.row_versions'::regclass::oid::bigint,
        'heads', to_jsonb(ARRAY(
            SELECT jsonb_build_array(id, jsonb_build_object(
                       'segments', segments, 'transactions', transactions, 'commands', commands,
                       'complete_lsn', complete_lsn, 'last_lsn', last_lsn, 'last_commit_time', mark))
            FROM cdc_internal.queue_ids() id, cdc_internal.queue_head(id))));
END $$;

/* Takes up a route that announce() put in the stream, and returns it resolved. */
CREATE FUNCTION cdc_internal.adopt_route(lsn pg_lsn, seqval bigint, commit_time timestamptz, announced jsonb)
RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    news     jsonb := announced->'news';
    instance record;
    was      text;
BEGIN
    DELETE FROM cdc_internal.routes WHERE source_id = (announced->'source')::integer
    RETURNING cdc_internal.name_in(route->'table') INTO was;
    INSERT INTO cdc_internal.routes SELECT (announced->'source')::integer, announced - 'news'
    WHERE announced->'instances' <> '[]' OR announced->'articles' <> '[]';

    FOR instance IN
        SELECT id, shape || jsonb_build_object('key', key) AS shape
        FROM jsonb_to_recordset(announced->'instances') AS (id integer, shape jsonb, key jsonb)
    LOOP
        UPDATE cdc_internal.gaps SET to_lsn = lsn, to_time = commit_time
        WHERE instance_id = instance.id AND to_lsn IS NULL AND news ? 'resumes';
        IF FOUND OR NOT cdc_internal.is_in_gap(instance.id) AND NOT EXISTS (
            SELECT FROM cdc_internal.change_tables
            WHERE instance_id = instance.id AND last_lsn IS NULL AND shape = instance.shape)
        THEN
            PERFORM cdc_internal.start_change_table(instance.id, instance.shape, lsn);
        END IF;
    END LOOP;

    FOR instance IN
        SELECT * FROM jsonb_to_recordset(nullif(news->'instances', 'null'))
            AS (id integer, name text, marker text, is_retype boolean, is_drop boolean, converted smallint[],
                former_key smallint[], effect jsonb, rewritten smallint[])
    LOOP
        UPDATE cdc_internal.gaps SET to_lsn = lsn, to_time = commit_time
        WHERE instance_id = instance.id AND to_lsn IS NULL AND instance.is_drop;
        INSERT INTO cdc_internal.ddl_history
        VALUES (instance.id, lsn, seqval, commit_time, instance.name, announced#>>'{table,schema}',
                announced#>>'{table,name}', was, news->>'command', news->>'change', instance.is_retype IS TRUE,
                instance.is_drop IS TRUE, instance.marker IS NOT NULL, instance.converted, instance.former_key,
                instance.effect, instance.rewritten)
        ON CONFLICT DO NOTHING;
        INSERT INTO cdc_internal.markers
        SELECT instance.id, lsn, seqval, 7, instance.marker WHERE instance.marker IS NOT NULL ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN cdc_internal.resolve(announced - 'news');
END $$;

/*
 * Appends a segment to a queue, and notes which of its transactions are not visible yet.  A commit is in the WAL a
 * moment before it is visible, or long before where it waits for a standby.
 */
CREATE FUNCTION cdc_internal.store_segment(
    publication integer, last_lsn pg_lsn, segments bigint, transactions bigint, commands bigint,
    complete_lsn pg_lsn, mark bigint, after_lsn pg_lsn, xids xid8[], segment bytea) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    bytes_before bigint := coalesce((SELECT bytes FROM cdc_internal.queue_head(publication)), 0);
BEGIN
    INSERT INTO cdc_internal.queue
    VALUES (publication, last_lsn, segments, transactions, commands, complete_lsn, mark, after_lsn,
            bytes_before, bytes_before + octet_length(segment), clock_timestamp(),
            (SELECT array_agg(xid) FROM cdc_internal.publishers_snapshot() now, unnest(xids) xid
             WHERE NOT pg_visible_in_snapshot(xid, now)),
            segment);
    PERFORM cdc_internal.wake_agents(publication);
END $$;

/*
 * Readers of history act on what they see here, so it is flushed first.  So it is for a remote publisher, whose slot is
 * confirmed next.  A queue alone need not wait: its transactions are on disk, and a crash has them queued again.
 */
CREATE FUNCTION cdc_internal.store_position(
    previous bigint, read pg_lsn, partial pg_lsn, changes bigint, last_lsn pg_lsn, last_commit_time timestamptz,
    must_flush boolean)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A stricter setting stays, but once wake_agents() has notified, the commit must not wait for a standby that is
    -- named in this very moment.
    IF current_setting('synchronous_commit') = 'off' OR NOT cdc_internal.has_synchronous_standby() THEN
        PERFORM set_config('synchronous_commit', CASE WHEN must_flush THEN 'local' ELSE 'off' END, true);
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
