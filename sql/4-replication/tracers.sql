/* Tracer tokens: a marker that takes the way of a change, and is timed by one clock at the end of each leg. */

CREATE FUNCTION cdc_internal.post_tracer_token(caller cdc_internal.caller, publication text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tracer cdc_internal.tracers;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.begin_declaration();
    DELETE FROM cdc_internal.tracers WHERE id IN (
        SELECT id FROM cdc_internal.tracers WHERE posted_at < now() - interval '7 days' FOR UPDATE SKIP LOCKED);
    INSERT INTO cdc_internal.tracers (publication_id) VALUES (cdc_internal.publication_id(publication))
    RETURNING * INTO tracer;
    INSERT INTO cdc_internal.tracer_deliveries
    SELECT id, tracer.id FROM cdc_internal.subscriptions WHERE publication_id = tracer.publication_id;
    PERFORM cdc_internal.send_tracer(tracer);
    RETURN tracer.id;
END $$;

CREATE FUNCTION cdc.post_tracer_token(publication text) RETURNS bigint
LANGUAGE sql
RETURN cdc_internal.post_tracer_token(cdc_internal.caller(), publication);
COMMENT ON FUNCTION cdc.post_tracer_token IS
    'sends a marker to a publication''s subscribers, and returns its id in cdc.tracer_tokens';

CREATE FUNCTION cdc_internal.deliver_tracers(subscription uuid, after pg_lsn, applied pg_lsn) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE cdc_internal.tracer_deliveries SET delivered_at = clock_timestamp()
    WHERE subscription_id = subscription AND delivered_at IS NULL AND tracer_id = ANY (ARRAY(
        SELECT id FROM cdc_internal.queued_tracers
        WHERE publication_id = (SELECT publication_id FROM cdc_internal.subscriptions WHERE id = subscription)
          AND lsn > coalesce(after, '0/0') AND lsn <= applied));
END $$;
