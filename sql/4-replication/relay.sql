/*
 * What an agent calls on a subscriber that has the extension too, so that this one's history and queues can say where
 * a transaction has come from.  extension/src/ingest/control.rs reads it.
 */

/* A time as the queue holds it. */
CREATE FUNCTION cdc_internal.microseconds(at timestamptz) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN extract(epoch FROM at - timestamptz '2000-01-01 UTC') * 1000000;

/* Comes before the transaction's first change.  A "first_time" of NULL is now.  An echo is another node's. */
CREATE FUNCTION cdc_internal.relay(caller cdc_internal.caller, first_time bigint, is_echo boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.send(CASE WHEN is_echo THEN 'echo' ELSE 'relay' END,
                              coalesce(first_time, cdc_internal.microseconds(now()))::text, NULL);
END $$;

/* Says who made all of the transaction's changes. */
CREATE FUNCTION cdc_internal.relay_author(caller cdc_internal.caller, author json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.send(
        'author',
        format(E'%s\t%s\t%s', author->>'client_addr', author->>'application_name', (author->>'changed_by')::name),
        (author->>'context')::jsonb::text);
END $$;

/* The subscriptions that take these tables' rows further, and those beyond them: see Onward in crate protocol. */
CREATE FUNCTION cdc_internal.onward(caller cdc_internal.caller, asking uuid, names jsonb) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT coalesce(jsonb_agg(jsonb_build_object(
               'id', coalesce(far.id, s.id), 'path', hop || coalesce(far.path, '[]'),
               'state', coalesce(far.state, CASE WHEN is_paused THEN 'paused'
                                                 WHEN cdc_internal.agent_seen(d) IS NULL THEN 'no agent'
                                                 ELSE d.state END),
               'waiting_since', least(cdc_internal.microseconds(first_since), far.waiting_since))
               ORDER BY s.name, far.path NULLS FIRST), '[]')
    FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries d ON subscription_id = id,
         cdc_internal.queue_at(publication_id, coalesce(applied_lsn, kept_lsn)),
         jsonb_build_array(jsonb_build_array(name, coalesce(surroundings->>'subscriber', ''))) hop,
         jsonb_to_recordset('[{}]' || coalesce(surroundings->'onward', '[]'))
             AS far(id uuid, path jsonb, state text, waiting_since bigint)
    WHERE two_way IS NOT TRUE AND (far.id IN (asking, s.id) OR jsonb_array_length(far.path) >= 8) IS NOT TRUE
      AND EXISTS (SELECT FROM cdc_internal.published_tables(publication_id)
                  WHERE relation = ANY (ARRAY(SELECT to_regclass(jsonb_array_elements_text(names)))));
$$;
