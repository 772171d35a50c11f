/* What pgcdc monitor cannot take from the public views, since no condition or LIMIT reaches through those. */

/* One subscription, with a page of its articles and one of its events.  Articles that need a look come first. */
CREATE FUNCTION cdc_internal.subscription_details(
    caller cdc_internal.caller, wanted text, page_size integer, article_page integer, event_page integer) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    declared cdc_internal.subscriptions;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    declared := cdc_internal.subscription_named(wanted);
    RETURN (
        WITH articles AS NOT MATERIALIZED (
            SELECT * FROM cdc_internal.article_states WHERE subscription = wanted
            ORDER BY differences > 0 IS NOT TRUE, state = 'streaming', state, source::text COLLATE "C"),
        events AS NOT MATERIALIZED (
            SELECT happened_at, event, message, table_name, key, caused_by FROM cdc_internal.events
            WHERE subscription_id = declared.id AND event <> 'progress' ORDER BY id DESC)
        SELECT json_build_object(
            'status', (SELECT to_jsonb(s) || jsonb_build_object('lag_seconds', extract(epoch FROM lag))
                       FROM cdc_internal.subscription_status(caller, wanted) s),
            'is_stopped_at_transaction', (SELECT state = 'stopped' AND error @> '{"is_of_transaction": true}'
                                          FROM cdc_internal.deliveries WHERE subscription_id = declared.id),
            'findings', ARRAY(SELECT f FROM cdc_internal.diagnose_subscriptions(caller, NULL, wanted) f
                              ORDER BY severity),
            'article_count',
            (SELECT count(*) FROM cdc_internal.articles WHERE publication_id = declared.publication_id),
            'articles', ARRAY(SELECT a FROM articles a WHERE source = ANY (ARRAY(
                SELECT source FROM articles OFFSET article_page::bigint * page_size LIMIT page_size))),
            'events', ARRAY(SELECT e FROM (TABLE events OFFSET event_page::bigint * page_size LIMIT page_size + 1) e),
            'last_validation', (SELECT e FROM events e WHERE event IN ('validate', 'repair') LIMIT 1)));
END $$;

/*
 * The last transactions, gaps and erasures below an LSN, of the instances that the caller may read.  A gap has no
 * author, and is listed for any, since it may hide their work.
 */
CREATE FUNCTION cdc_internal.latest_events(
    caller cdc_internal.caller, since timestamptz, until timestamptz, named text[], author name, before pg_lsn,
    at_most integer)
RETURNS TABLE (lsn pg_lsn, at timestamptz, kind text, instances text[], changed_by name, application_name text,
               client_addr inet, context jsonb)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_custom_plan AS $$
#variable_conflict use_column
DECLARE
    fault text := CASE WHEN NOT pg_is_in_recovery() THEN cdc_internal.fault() END;
    ids   integer[];
    start pg_lsn;
    first pg_lsn;
    last  pg_lsn;
BEGIN
    PERFORM cdc_internal.require_enabled();
    SELECT array_agg(id), min(min_lsn) INTO ids, start
    FROM cdc_internal.readable_instances(caller) JOIN cdc_internal.low_marks ON instance_id = id
    WHERE named IS NULL OR name = ANY (named);
    SELECT * INTO first, last FROM cdc_internal.audit_range(since, until, start, before - 1);

    RETURN QUERY
    (SELECT lsn, commit_time, 'transaction', names, changed_by, application_name, client_addr, context::jsonb
     FROM cdc_internal.transactions t,
          LATERAL (SELECT array_agg(name) FROM cdc_internal.instances JOIN cdc_internal.low_marks ON instance_id = id
                   WHERE id = ANY (t.instances) AND id = ANY (ids) AND min_lsn <= t.lsn) touched(names)
     WHERE lsn BETWEEN first AND last AND (author IS NULL OR changed_by = author) AND t.instances && ids
       AND names IS NOT NULL
     ORDER BY lsn DESC LIMIT at_most)
    UNION ALL
    SELECT lsn, min(commit_time), operation, array_agg(name), changed_by, NULL, NULL, context
    FROM cdc_internal.instances JOIN cdc_internal.low_marks m ON instance_id = id,
         cdc_internal.table_events(m, since, until, NULL, CASE WHEN source_id IS NOT NULL THEN fault END, has_past)
    WHERE id = ANY (ids) AND operation IN ('gap', 'erase')
      AND (lsn >= before OR commit_time < since OR commit_time > until OR changed_by <> author) IS NOT TRUE
    GROUP BY lsn, seqval, operation, changed_by, context
    ORDER BY 1 DESC FETCH FIRST (at_most) ROWS WITH TIES;
END $$;
