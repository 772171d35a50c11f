/* What an agent calls, through crate distributor. */

/* An agent checks this first, and refuses a version that it does not know. */
CREATE FUNCTION cdc_internal.agent_interface() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 2;

CREATE FUNCTION cdc_internal.agent_subscriptions(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.require_enabled();
    RETURN to_jsonb(ARRAY(
        SELECT to_jsonb(s) - 'origin' || jsonb_build_object(
            'epoch', epoch, 'revision', revision, 'state', state, 'is_whole', is_whole IS TRUE,
            'format', coalesce(s.format, 'postgres'), 'commit_seconds', extract(epoch FROM commit_interval),
            'string_columns', coalesce(string_columns, '{}'), 'conflicts', CASE WHEN two_way THEN conflicts END,
            'on_drop', coalesce(on_drop, CASE WHEN is_whole THEN 'drop' ELSE 'keep' END))
        FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries ON subscription_id = s.id
        JOIN cdc_internal.publications p ON p.id = publication_id ORDER BY s.name));
END $$;

/* Records this connection as the agent of these subscriptions, unless another one is. */
CREATE FUNCTION cdc_internal.agent_heartbeat(caller cdc_internal.caller, subscriptions uuid[], is_once boolean)
RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    UPDATE cdc_internal.deliveries
    SET agent_pid = pg_backend_pid(), agent_since = clock_timestamp(), agent_is_once = is_once, reported_at = now(),
        blocked_by = NULL
    WHERE subscription_id IN (SELECT subscription_id FROM cdc_internal.deliveries d
                              WHERE subscription_id = ANY (subscriptions)
                                AND (cdc_internal.agent_seen(d) IS NULL OR agent_is_once AND NOT is_once)
                              FOR UPDATE SKIP LOCKED);
$$;

/*
 * A subscription's publication, or an error if it has changed since the agent read it.  So a pause holds from its
 * commit on.
 */
CREATE FUNCTION cdc_internal.agent_publication(caller cdc_internal.caller, subscription uuid, known_revision integer)
RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_row record;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    SELECT name, publication_id, revision, d AS delivery INTO found_row
    FROM cdc_internal.subscriptions JOIN cdc_internal.deliveries d ON subscription_id = id WHERE id = subscription;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = 'the subscription has been dropped', HINT = 'Create it again.';
    END IF;
    PERFORM cdc_internal.refuse_expired(found_row.name, found_row.delivery);
    IF found_row.revision <> known_revision THEN
        RAISE serialization_failure USING MESSAGE = 'the subscription has been altered';
    END IF;
    RETURN found_row.publication_id;
END $$;

/* A subscriber keeps this, to tell its publisher from a copy.  Crate distributor explains the parts. */
CREATE FUNCTION cdc_internal.publisher_identity() RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'shown', coalesce(p.address, format('database %I of system %s', current_database(), h.system_identifier)),
        'database', coalesce(p.identity, concat_ws('/', h.system_identifier, h.timeline, h.database)),
        'server', coalesce(p.address, extract(epoch FROM pg_postmaster_start_time())::text),
        'capture', coalesce(p.slot_name::text, (SELECT oid::text FROM pg_publication WHERE pubname = 'pg_cdc'), ''),
        'installation', coalesce(p.identity, concat_ws('/', r.system_identifier, r.database, r.installation)))
    FROM cdc_internal.here h CROSS JOIN cdc_internal.log_reader r LEFT JOIN cdc_internal.publisher p ON true
$$;

/* What an agent needs to start on a subscription.  In a copy of the database it fails, so that nothing is delivered. */
CREATE FUNCTION cdc_internal.agent_start(
    caller cdc_internal.caller, subscription uuid, revision integer, applied pg_lsn) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer := cdc_internal.agent_publication(caller, subscription, revision);
    delivery    cdc_internal.deliveries :=
        (SELECT d FROM cdc_internal.deliveries d WHERE subscription_id = subscription);
BEGIN
    IF NOT cdc_internal.is_at_home() THEN
        PERFORM cdc_internal.require_capture();
    END IF;
    RETURN jsonb_build_object(
        'acknowledged_lsn', delivery.applied_lsn,
        'publisher', cdc_internal.publisher_identity(),
        'is_own_position', applied <= cdc.get_max_lsn()
                           AND NOT EXISTS (SELECT FROM cdc_internal.offset_skipping(applied)),
        'may_take_over', delivery.applied_lsn IS NULL AND EXISTS (
            SELECT FROM cdc_internal.events
            WHERE subscription_id = subscription AND epoch = delivery.epoch AND event = 'take over'),
        'max_lsn', cdc.get_max_lsn(),
        'snapshot_ids', delivery.snapshot_ids,
        'mark', (SELECT mark FROM cdc_internal.queue_at(publication, applied)),
        'origin', (SELECT origin FROM cdc_internal.subscriptions
                   WHERE id = subscription AND delivery.applied_lsn IS NULL),
        'requests', (SELECT coalesce(jsonb_object_agg(article_id, request), '{}') FROM cdc_internal.article_deliveries
                     WHERE subscription_id = subscription AND request IS NOT NULL),
        'decisions', ARRAY(SELECT jsonb_build_array(lsn, event) FROM cdc_internal.events
                           WHERE subscription_id = subscription AND epoch = delivery.epoch AND lsn > applied
                             AND event IN ('skip', 'overwrite', 'keep') ORDER BY id));
END $$;

/*
 * Records that a snapshot has been read.  The subscriber keeps its id, and a copy of this database that has it too has
 * all that the snapshot saw.  True where capture must pass that point as well.
 */
CREATE FUNCTION cdc_internal.agent_record_snapshot(caller cdc_internal.caller, subscription uuid, revision integer,
                                                   snapshot_id uuid)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.agent_publication(caller, subscription, revision);
    -- An agent that has lost its subscriber can come late, so it does not replace another's.
    UPDATE cdc_internal.deliveries SET snapshot_ids = snapshot_id || snapshot_ids[:9]
    WHERE subscription_id = subscription;
    SET LOCAL synchronous_commit = local;
    RETURN to_jsonb(cdc_internal.snapshot_needs_capture());
END $$;

/* A subscription's articles, or NULL while a remote publisher has yet to confirm them. */
CREATE FUNCTION cdc_internal.agent_articles(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT cdc_internal.articles_of(publication)
        FROM cdc_internal.agent_publication(caller, subscription, revision) publication
        WHERE NOT cdc_internal.awaits_publisher(publication));

/*
 * Where the caller's snapshot meets the stream.  It fails unless these articles' tables, which the caller is about to
 * read, are as the stream describes them.
 */
CREATE FUNCTION cdc_internal.agent_snapshot(
    caller cdc_internal.caller, subscription uuid, revision integer, articles integer[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer := cdc_internal.agent_publication(caller, subscription, revision);
    source      cdc_internal.sources;
BEGIN
    PERFORM cdc_internal.require_capture();
    FOR source IN SELECT s.* FROM cdc_internal.sources s JOIN cdc_internal.articles a ON a.source_id = s.id
                  WHERE a.id = ANY (articles) LOOP
        IF cdc_internal.lacks_old_rows(source.id) THEN
            PERFORM cdc_internal.refuse_unseen_change(source.relation);
        END IF;
        PERFORM cdc_internal.check_source(source);
        PERFORM cdc_internal.refuse_detaching(source);
        IF cdc_internal.is_outdated(source) THEN
            -- Functions that print names see a later catalog than our snapshot does.
            PERFORM cdc_internal.refuse_old_snapshot()
            WHERE cdc_internal.run_at_latest_snapshot(format(
                'SELECT cdc_internal.is_outdated(s) FROM cdc_internal.sources s WHERE id = %s', source.id
            )) IS DISTINCT FROM 't';
            PERFORM cdc_internal.refuse_unseen_change(source.relation);
        END IF;
    END LOOP;
    RETURN jsonb_build_object('meeting', cdc_internal.meeting(publication),
                              'articles', cdc_internal.articles_of(publication));
END $$;

/*
 * The segments that follow a point, up to about two megabytes.  A NULL stands for one that has been cleaned up; the
 * agent finds any other that is missing by the heads that segments carry.
 *
 * A last row has only a summary: whether those were all, and the revisions of the subscriptions that may have them.
 */
CREATE FUNCTION cdc_internal.agent_read(
    caller cdc_internal.caller, subscription uuid, known_revision integer, lsn pg_lsn, number bigint)
RETURNS TABLE (stored bytea, summary json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    publication integer := cdc_internal.agent_publication(caller, subscription, known_revision);
    room        bigint := 2 * 1024 * 1024;
BEGIN
    FOR stored IN SELECT segment FROM cdc_internal.queue
                  WHERE publication_id = publication AND (last_lsn, segments) > (lsn, number)
                  ORDER BY last_lsn, segments LOOP
        RETURN NEXT;
        room := room - coalesce(octet_length(stored), room);
        EXIT WHEN room <= 0;
    END LOOP;
    PERFORM cdc_internal.hurry_decoder() WHERE room > 0;
    RETURN QUERY SELECT NULL::bytea, json_build_array(room > 0, json_object_agg(id, revision))
    FROM cdc_internal.subscriptions JOIN cdc_internal.deliveries ON subscription_id = id
    WHERE publication_id = publication AND state <> 'expired';
END $$;

/*
 * Records an agent's state.  The report's applied_lsn, if it has one, is a position that the subscriber has flushed.
 * That counts even from an agent that has not heard of the last revision, unless the subscription was reinitialized.
 * Delivery does not wait for a change of the subscription that someone has left open: an idle agent repeats its
 * position.
 */
CREATE FUNCTION cdc_internal.agent_report(
    caller cdc_internal.caller, subscription uuid, known_revision integer, report jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
    applied pg_lsn := report->>'applied_lsn';
    failure jsonb := nullif(report->'error', 'null');
    was     cdc_internal.deliveries;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    -- An idle agent that repeats its position writes nothing.
    PERFORM FROM cdc_internal.deliveries
    WHERE subscription_id = subscription AND report->>'state' = 'idle' AND state = 'streaming'
      AND applied <= applied_lsn;
    IF FOUND THEN
        RETURN;
    END IF;
    -- A block that catches errors would take a second transaction id, so it is only for waiting.
    SELECT * INTO was FROM cdc_internal.deliveries WHERE subscription_id = subscription FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        BEGIN
            SELECT * INTO was FROM cdc_internal.deliveries WHERE subscription_id = subscription FOR UPDATE;
        EXCEPTION WHEN lock_not_available THEN
            RETURN;
        END;
    END IF;
    IF was.epoch IS DISTINCT FROM (report->>'epoch')::uuid OR was.state = 'expired' THEN
        RETURN;
    END IF;

    UPDATE cdc_internal.deliveries
    SET state = CASE WHEN revision = known_revision THEN replace(report->>'state', 'idle', 'streaming') ELSE state END,
        error = CASE WHEN revision = known_revision THEN failure ELSE error END,
        applied_lsn = greatest(applied_lsn, applied), blocked_by = NULL, copied_rows = NULL, copied_percent = NULL,
        reported_at = now(),
        last_sync_time = CASE WHEN applied IS NULL OR failure IS NOT NULL AND applied <= applied_lsn
                              THEN last_sync_time ELSE now() END,
        transactions = transactions + (report->'transactions')::bigint,
        commands = commands + (report->'commands')::bigint
    WHERE subscription_id = subscription;
    IF applied > coalesce(was.applied_lsn, '0/0') THEN
        PERFORM cdc_internal.deliver_tracers(subscription, was.applied_lsn, applied);
    END IF;

    IF was.revision <> known_revision THEN
        RETURN;
    ELSIF failure IS NOT NULL AND failure->'message' IS DISTINCT FROM was.error->'message' THEN
        PERFORM cdc_internal.log_event(subscription, CASE report->>'state' WHEN 'stopped' THEN 'stop' ELSE 'retry' END,
                                       failure->>'message', failure);
    ELSIF report->>'state' = 'streaming' AND (was.error IS NOT NULL OR (report->'transactions')::bigint > 0 AND (
        SELECT happened_at < now() - interval '1 min' OR event <> 'progress' FROM cdc_internal.events
        WHERE subscription_id = subscription ORDER BY id DESC LIMIT 1))
    THEN
        PERFORM cdc_internal.log_event(
            subscription, 'progress', format('Delivered up to %s.', greatest(was.applied_lsn, applied)));
    END IF;
END $$;

CREATE FUNCTION cdc_internal.agent_report_block(caller cdc_internal.caller, subscription uuid, blocker text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    UPDATE cdc_internal.deliveries SET blocked_by = blocker
    WHERE subscription_id = subscription AND blocked_by IS DISTINCT FROM blocker;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END $$;

CREATE FUNCTION cdc_internal.agent_report_dropped(caller cdc_internal.caller, subscription uuid, names jsonb)
RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    WITH reported(kept) AS (SELECT array_agg(name ORDER BY name) FROM jsonb_array_elements_text(names) name)
    UPDATE cdc_internal.deliveries SET dropped_tables = (TABLE reported)
    WHERE subscription_id = (SELECT subscription_id FROM cdc_internal.deliveries
                             WHERE subscription_id = subscription AND dropped_tables IS DISTINCT FROM (TABLE reported)
                             FOR UPDATE SKIP LOCKED);
$$;

CREATE FUNCTION cdc_internal.agent_report_surroundings(caller cdc_internal.caller, subscription uuid, reported jsonb)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    UPDATE cdc_internal.deliveries SET surroundings = reported
    WHERE subscription_id = subscription AND surroundings IS DISTINCT FROM reported;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END $$;

CREATE FUNCTION cdc_internal.agent_report_progress(
    caller cdc_internal.caller, subscription uuid, row_count bigint, percent integer) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    UPDATE cdc_internal.deliveries SET copied_rows = row_count, copied_percent = percent
    WHERE subscription_id = (SELECT subscription_id FROM cdc_internal.deliveries
                             WHERE subscription_id = subscription FOR UPDATE SKIP LOCKED);
$$;

/* Each report gives an article's id, and those of its columns in article_deliveries that are known. */
CREATE FUNCTION cdc_internal.agent_report_articles(
    caller cdc_internal.caller, subscription uuid, known_epoch uuid, reports jsonb) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    INSERT INTO cdc_internal.article_deliveries AS old
    SELECT subscription, a.id, NULL, r.fulfilled, r.state, r.rows_copied,
           timestamptz 'epoch' + r.copied_at * interval '1 ms',
           CASE WHEN r.differences IS NOT NULL THEN now() END, r.differences
    FROM jsonb_to_recordset(reports)
        AS r(id integer, fulfilled uuid, state text, rows_copied bigint, copied_at bigint, differences bigint)
    JOIN cdc_internal.articles a ON a.id = r.id
    WHERE EXISTS (SELECT FROM cdc_internal.deliveries WHERE (subscription_id, epoch) = (subscription, known_epoch))
    FOR KEY SHARE OF a SKIP LOCKED
    ON CONFLICT (subscription_id, article_id) DO UPDATE
    SET state = excluded.state, fulfilled = coalesce(excluded.fulfilled, old.fulfilled),
        rows_copied = coalesce(excluded.rows_copied, old.rows_copied),
        copied_at = coalesce(excluded.copied_at, old.copied_at),
        validated_at = coalesce(excluded.validated_at, old.validated_at),
        differences = CASE WHEN excluded.copied_at IS DISTINCT FROM old.copied_at AND excluded.copied_at IS NOT NULL
                           THEN NULL
                           ELSE coalesce(excluded.differences, old.differences) END;
$$;

CREATE FUNCTION cdc_internal.agent_note(caller cdc_internal.caller, subscription uuid, notes jsonb) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    -- An agent's note must not pass for a person's decision, which other agents would obey.
    SELECT cdc_internal.log_event(subscription, note->>'event', note->>'message', note)
    FROM jsonb_array_elements(notes) note WHERE note->>'event' NOT IN ('skip', 'overwrite', 'keep', 'take over');

    SELECT cdc_internal.log_copy(caller, name, note->'copy')
    FROM jsonb_array_elements(notes) note, cdc_internal.subscriptions
    WHERE id = subscription AND note->'copy' <> 'null';
$$;
