/* What an agent calls, from client/src/agent/distributor.rs. */

/* An agent checks this first, and refuses a version that it does not know. */
CREATE FUNCTION cdc_internal.agent_interface() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 1;

CREATE FUNCTION cdc_internal.agent_subscriptions(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.require_enabled();
    RETURN to_jsonb(ARRAY(SELECT s FROM cdc_internal.subscriptions s ORDER BY name));
END $$;

CREATE FUNCTION cdc_internal.agent_subscription(caller cdc_internal.caller, subscription uuid)
RETURNS cdc_internal.subscriptions
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result cdc_internal.subscriptions;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    SELECT * INTO result FROM cdc_internal.subscriptions WHERE id = subscription;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = 'the subscription has been dropped';
    ELSIF EXISTS (SELECT FROM cdc_internal.deliveries WHERE subscription_id = subscription AND state = 'expired') THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('subscription "%s" has expired', result.name),
            DETAIL = 'Capture was restarted after a gap, so changes that it lacks are lost.',
            HINT = 'Drop the subscription, empty its tables on the subscriber, and create it again.';
    END IF;
    RETURN result;
END $$;

/* What an agent needs to start on a subscription.  A copy of the distributor gives none of it away. */
CREATE FUNCTION cdc_internal.agent_start(caller cdc_internal.caller, subscription uuid, applied pg_lsn) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer := (cdc_internal.agent_subscription(caller, subscription)).publication_id;
BEGIN
    IF NOT cdc_internal.is_at_home() THEN
        PERFORM cdc_internal.require_capture();
    END IF;
    RETURN jsonb_build_object(
        'acknowledged_lsn', (SELECT applied_lsn FROM cdc_internal.deliveries WHERE subscription_id = subscription),
        'max_lsn', cdc.get_max_lsn(),
        'mark', (SELECT mark FROM cdc_internal.queue_at(publication, applied)),
        'articles', to_jsonb(ARRAY(
            SELECT jsonb_build_object('id', a.id, 'relation', s.relation::oid::bigint,
                                      'table', s.description || jsonb_build_object('key', s.key),
                                      'generated', jsonb_path_query_array(s.description, '$.generated.name'))
            FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = a.source_id
            WHERE a.publication_id = publication ORDER BY a.id)));
END $$;

/*
 * Where the calling transaction's snapshot meets the stream: it holds all that is queued up to start_lsn,
 * and nothing from horizon_lsn on.  Between the two, each transaction's xid decides.
 *
 * The log is flushed to the horizon, or a crash could undo an asynchronous commit that has been copied, and
 * give its xid and LSN to another.
 */
CREATE FUNCTION cdc_internal.agent_snapshot(caller cdc_internal.caller, subscription uuid) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer := (cdc_internal.agent_subscription(caller, subscription)).publication_id;
    start_lsn   pg_lsn := cdc_internal.settled_lsn(publication);
BEGIN
    PERFORM cdc_internal.require_capture();
    -- The tables are copied as they are now, so they must be what the stream describes.
    PERFORM cdc_internal.check_source(s) FROM cdc_internal.sources s JOIN cdc_internal.articles a ON a.source_id = s.id
    WHERE a.publication_id = publication;
    RETURN jsonb_build_object(
        'snapshot', pg_current_snapshot(),
        'start_lsn', start_lsn,
        'mark', (SELECT mark FROM cdc_internal.queue_at(publication, start_lsn)),
        'horizon_lsn', (SELECT '0/0'::pg_lsn + cdc_internal.flush_log() + lsn_offset FROM cdc_internal.position));
END $$;

/*
 * The segments that follow a point, up to about a megabyte.  A NULL stands for one that has been
 * cleaned up; the agent finds any other that is missing by the heads that segments carry.
 */
CREATE FUNCTION cdc_internal.agent_read(caller cdc_internal.caller, subscription uuid, lsn pg_lsn, number bigint)
RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    publication integer := (cdc_internal.agent_subscription(caller, subscription)).publication_id;
BEGIN
    RETURN QUERY
    SELECT segment FROM (
        SELECT segment, sum(octet_length(segment)) OVER (ORDER BY last_lsn, segments ROWS UNBOUNDED PRECEDING)
                        - octet_length(segment) AS bytes_before
        FROM cdc_internal.queue WHERE publication_id = publication AND (last_lsn, segments) > (lsn, number)
        ORDER BY last_lsn, segments LIMIT 100) following
    WHERE coalesce(bytes_before, 0) < 1024 * 1024;
END $$;

/* Records an agent's state.  "applied" is a position that the subscriber has flushed, or NULL. */
CREATE FUNCTION cdc_internal.agent_report(
    caller cdc_internal.caller, subscription uuid, new_state text, applied pg_lsn, new_error jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.agent_subscription(caller, subscription);
    UPDATE cdc_internal.deliveries
    SET state = new_state, error = new_error, applied_lsn = greatest(applied_lsn, applied),
        last_sync_time = CASE WHEN applied IS NULL THEN last_sync_time ELSE now() END,
        agent_pid = pg_backend_pid(), reported_at = now()
    WHERE subscription_id = subscription AND state <> 'expired'
      AND NOT (state = 'streaming' AND new_state = 'streaming' AND applied IS NULL);  -- an idle agent writes nothing
END $$;

