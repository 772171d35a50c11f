/* What pgcdc log-reader calls, as a superuser, through crate distributor. */

/*
 * Makes this connection the log reader's, unless another is.  That only spares work: the position's key is what keeps a
 * second log reader from storing anything.
 */
CREATE FUNCTION cdc_internal.reader_claim() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.require_preloaded();
    PERFORM FROM cdc_internal.reader_post FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR cdc_internal.has_remote_reader() THEN
        RETURN false;
    END IF;
    UPDATE cdc_internal.reader_post
    SET reader_pid = pg_backend_pid(), reader_since = clock_timestamp(), is_decoding = false;
    -- Otherwise each call of reader_store() would change it twice, and have every statement planned anew.
    SET session_replication_role = replica;
    RETURN true;
END $$;

CREATE FUNCTION cdc_internal.reader_resign() RETURNS void
LANGUAGE sql AS $$
    UPDATE cdc_internal.reader_post SET reader_pid = NULL, is_decoding = false WHERE reader_pid = pg_backend_pid()
$$;

/* All that the log reader has to do.  A table's uses are read under the same snapshot as its last request. */
CREATE FUNCTION cdc_internal.reader_requests() RETURNS jsonb
LANGUAGE sql AS $$
    SELECT jsonb_build_object(
        'former', ARRAY(SELECT to_jsonb(f) FROM cdc_internal.former_publishers f),
        'publisher', (
            SELECT jsonb_build_object(
                'address', address, 'slot_name', slot_name, 'identity', identity, 'failover', failover,
                'encoding', getdatabaseencoding(),
                'mode', CASE WHEN is_restarting OR identity IS NULL AND cdc_internal.is_original() THEN 'starting'
                             WHEN NOT cdc_internal.is_original() THEN 'copied' WHEN is_paused THEN 'paused'
                             ELSE 'reading' END)
            FROM cdc_internal.publisher, cdc_internal.log_reader),
        'requests', ARRAY(
            SELECT jsonb_build_object('relation', origin::bigint, 'number', max(id), 'is_refused', bool_and(is_refused),
                                      'uses', cdc_internal.uses_of(origin))
            FROM cdc_internal.requests GROUP BY origin ORDER BY min(id)),
        'tracers', ARRAY(SELECT jsonb_build_array(publication_id, id)
                         FROM cdc_internal.unsent_tracers JOIN cdc_internal.tracers USING (id) ORDER BY id),
        'schemas', ARRAY(SELECT DISTINCT name FROM cdc_internal.schemas_in_publications ORDER BY 1))
$$;

/* Holds off disable_db() and restart_capture(), and makes sure that neither has come since the requests were read. */
CREATE FUNCTION cdc_internal.reader_hold(slot name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE cdc_internal.positions IN ROW SHARE MODE;
    IF NOT EXISTS (SELECT FROM cdc_internal.publisher WHERE slot_name = slot) THEN
        RAISE transaction_rollback USING MESSAGE = 'the publisher has been given up';
    END IF;
END $$;

/* Records that the log reader is about to make objects on the publisher, so that disable_db() has them removed. */
CREATE FUNCTION cdc_internal.reader_visit(slot name) RETURNS void
LANGUAGE sql AS $$
    SELECT cdc_internal.reader_hold(slot);
    UPDATE cdc_internal.publisher SET is_visited = true;
$$;

/*
 * The publisher has a new slot, and is about to report every table.  Where either side is not the one that it was,
 * OIDs and column numbers mean nothing.
 */
CREATE FUNCTION cdc_internal.reader_begin(slot name, new_identity text, start pg_lsn, new_collation text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    is_same boolean;
BEGIN
    PERFORM cdc_internal.reader_hold(slot);
    SELECT identity = new_identity AND read_lsn <= start AND cdc_internal.is_original() INTO is_same
    FROM cdc_internal.publisher, cdc_internal.position;
    PERFORM cdc_internal.start_at_new_slot(start);
    UPDATE cdc_internal.publisher
    SET identity = new_identity, default_collation = new_collation, is_mirrored = false, fault = NULL,
        offset_raised_for = pg_postmaster_start_time(), schemas = CASE WHEN is_same THEN schemas ELSE '{}' END;
    UPDATE cdc_internal.reader_post SET seen = NULL, neighbours = '{}';
    UPDATE cdc_internal.shadows
    SET serial = 0, origin = CASE WHEN is_same THEN origin END, early_description = NULL,
        full_description = full_description - '{traces, is_provisional}'::text[],
        trouble = 'The publisher has not shown this table since capture was restarted.',
        advice = 'If it is gone, call cdc.disable_table() and cdc.drop_article() for it.';
END $$;

/*
 * Starts ingest, and returns where the stream goes on.  We wait and flush first, since another log reader's last batch
 * may be on its way, or not flushed yet.
 */
CREATE FUNCTION cdc_internal.reader_start() RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.hold_reader();
    PERFORM cdc_internal.start_ingest(), cdc_internal.flush_wal();
    RETURN (SELECT jsonb_build_array(read_lsn, neighbours) FROM cdc_internal.position, cdc_internal.reader_post);
END $$;

/* Stores batches, unless capture is paused.  "seen" is a snapshot of the publisher that is younger than they are. */
CREATE FUNCTION cdc_internal.reader_store(
    slot name, batches bytea, new_neighbours jsonb, seen pg_snapshot, early_descriptions text) RETURNS void
LANGUAGE plpgsql SET session_replication_role = replica SET enable_seqscan = off
SET max_parallel_workers_per_gather = 0 AS $$
BEGIN
    PERFORM cdc_internal.reader_hold(slot);
    IF cdc_internal.reader_mode() <> 'reading' THEN
        RAISE transaction_rollback USING MESSAGE = 'capture has been paused or restarted';
    END IF;
    -- The session's own setting is for reports, which may be lost.  store_position() raises it where the server's is
    -- off.
    RESET synchronous_commit;
    PERFORM set_config('pgcdc.seen', seen::text, true);
    UPDATE cdc_internal.shadows SET early_description = later
    FROM jsonb_array_elements(convert_from(decode(early_descriptions, 'hex'),
                                           cdc_internal.stream_encoding())::jsonb) later
    WHERE origin = (later->>'relation')::oid AND serial > 0 AND serial < (later->'serial')::bigint;
    PERFORM cdc_internal.ingest(batches, EXISTS (SELECT FROM cdc_internal.shadows WHERE early_description IS NOT NULL));
    UPDATE cdc_internal.reader_post SET neighbours = neighbours || new_neighbours WHERE new_neighbours IS NOT NULL;
END $$;

/* A round of cleanup, if one is due.  True if it has left work. */
CREATE FUNCTION cdc_internal.reader_tidy(slot name, is_due boolean) RETURNS boolean
LANGUAGE plpgsql SET session_replication_role = replica SET enable_seqscan = off
SET max_parallel_workers_per_gather = 0 AS $$
BEGIN
    PERFORM cdc_internal.reader_hold(slot);
    IF EXISTS (SELECT FROM cdc_internal.shadows WHERE is_aside OR serial = 0) THEN
        PERFORM cdc_internal.drop_former_shadows(200), cdc_internal.place_shadows();
    END IF;
    RETURN cdc_internal.clean_between_batches(is_due);
END $$;

/* Records that the log reader is alive.  A fault can pass, as when an address leads to the right server again. */
CREATE FUNCTION cdc_internal.reader_heartbeat(slot name, report jsonb) RETURNS void
LANGUAGE sql AS $$
    SELECT cdc_internal.reader_hold(slot);
    UPDATE cdc_internal.reader_post p
    SET reported_at = clock_timestamp(), is_decoding = true, failures = CASE WHEN r.is_well THEN 0 ELSE failures END,
        (has_triggers, seen, log_end, restart_lsn) = (r.has_triggers, r.seen, r.log_end, r.restart_lsn),
        caught_up_at = coalesce(clock_timestamp() - make_interval(secs => r.lag), caught_up_at),
        answered = coalesce(r.answered, p.answered)
    FROM jsonb_to_record(report) AS r(is_well boolean, has_triggers boolean, seen pg_snapshot, log_end pg_lsn,
                                      restart_lsn pg_lsn, lag float8, answered bigint);
    UPDATE cdc_internal.publisher SET fault = NULL WHERE fault IS NOT NULL AND report @> '{"is_well": true}';
$$;

CREATE FUNCTION cdc_internal.reader_fail(slot name, failure jsonb, new_fault text) RETURNS void
LANGUAGE sql AS $$
    SELECT cdc_internal.reader_hold(slot);
    UPDATE cdc_internal.reader_post
    SET reported_at = clock_timestamp(), is_decoding = false, failures = failures + 1,
        last_failure = failure->>'message', advice = failure->>'hint';
    UPDATE cdc_internal.publisher SET fault = new_fault WHERE new_fault IS NOT NULL;
$$;

/* Records why the publisher has not carried out a table's requests. */
CREATE FUNCTION cdc_internal.reader_defer(table_origin oid, number bigint, failure jsonb, will_pass boolean)
RETURNS void
LANGUAGE sql AS $$
    UPDATE cdc_internal.requests
    SET is_refused = NOT will_pass, problem = format('On the publisher: %s', rtrim(failure->>'message', '.') || '.'),
        advice = CASE WHEN will_pass THEN 'The log reader tries again every second.  Let that transaction finish.'
                      ELSE concat_ws('  ', failure->>'hint',
                                     'Or take the call back here, with cdc.disable_table() or cdc.drop_article().') END
    WHERE origin = table_origin AND id <= number
$$;

CREATE FUNCTION cdc_internal.reader_sent_tracer(sent bigint) RETURNS void
LANGUAGE sql AS $$ DELETE FROM cdc_internal.unsent_tracers WHERE id = sent $$;

/* Records an attempt to remove our objects from a former publisher.  "failure" is NULL once none is left. */
CREATE FUNCTION cdc_internal.reader_left(slot name, failure text) RETURNS void
LANGUAGE sql AS $$
    UPDATE cdc_internal.former_publishers SET problem = failure WHERE slot_name = slot;
    DELETE FROM cdc_internal.former_publishers WHERE slot_name = slot AND failure IS NULL;
$$;
