/* The views of publications and subscriptions.  They are for superusers and REPLICATION roles. */

CREATE FUNCTION cdc_internal.publication_status(caller cdc_internal.caller)
RETURNS TABLE (publication text, schemas name[], articles bigint, subscriptions bigint,
               max_queue_age interval, max_queue_size bigint, queue_age interval, queue_size bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    RETURN QUERY
    SELECT p.name,
           ARRAY(SELECT DISTINCT name FROM cdc_internal.schemas_in_publications
                 WHERE publication_id = p.id ORDER BY 1),
           (SELECT count(*) FROM cdc_internal.articles WHERE publication_id = p.id),
           (SELECT count(*) FROM cdc_internal.subscriptions WHERE publication_id = p.id),
           p.max_queue_age, p.max_queue_size, coalesce(b.age, '0'), coalesce(b.bytes, 0)
    FROM cdc_internal.publications p
    LEFT JOIN cdc_internal.backlog(
        p.id, (SELECT last_lsn - 1 FROM cdc_internal.queue WHERE publication_id = p.id AND segment IS NOT NULL
               ORDER BY last_lsn, segments LIMIT 1)) b ON true
    ORDER BY p.name;
END $$;

CREATE VIEW cdc.publications AS SELECT * FROM cdc_internal.publication_status(cdc_internal.caller());
COMMENT ON VIEW cdc.publications IS 'each publication, and the limits and size of its queue';

CREATE FUNCTION cdc_internal.article_list(caller cdc_internal.caller)
RETURNS TABLE (
    publication text, source regclass, destination text, columns name[], where_clause text, key_columns name[],
    operations text[])
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT p.name, s.relation, cdc_internal.name_in(a.definition),
           ARRAY(SELECT c->>'name' FROM jsonb_array_elements(a.definition->'columns') c)::name[], a.filter,
           ARRAY(SELECT name FROM cdc_internal.columns_of(s.description) WHERE number = ANY (s.key) ORDER BY number),
           coalesce(a.operations, '{insert, update, delete, truncate}')
    FROM cdc_internal.articles a JOIN cdc_internal.publications p ON p.id = a.publication_id
    JOIN cdc_internal.sources s ON s.id = a.source_id
    ORDER BY 1, 3;
$$;

CREATE VIEW cdc.articles AS SELECT * FROM cdc_internal.article_list(cdc_internal.caller());
COMMENT ON VIEW cdc.articles IS 'the tables of each publication, and which of their columns and rows go where';

CREATE FUNCTION cdc_internal.subscription_status(caller cdc_internal.caller, wanted text DEFAULT NULL)
RETURNS TABLE (
    subscription text, publication text, subscriber text, state text, applied_lsn pg_lsn, lag interval,
    last_sync_time timestamptz, agent_is_running boolean, agent_last_seen timestamptz, blocked_by text,
    pending_transactions bigint, pending_commands bigint, pending_bytes bigint, oldest_pending_lsn pg_lsn,
    delivered_transactions bigint, delivered_commands bigint, if_not_empty text, read_only boolean, apply_mode text,
    fast_copy text, copy_jobs integer, snapshot_rows bigint, snapshot_percent integer,
    error_lsn pg_lsn, error_sqlstate text, error_table text, error_key text, error_message text, error_hint text,
    format text, on_drop text, commit_interval interval, string_columns text[], origin_column text,
    end_to_end_lag interval, two_way boolean, conflicts text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    RETURN QUERY
    SELECT s.name, p.name, s.subscriber,
           CASE WHEN s.is_paused AND d.state <> 'expired' THEN 'paused' ELSE d.state END, d.applied_lsn,
           CASE WHEN d.applied_lsn IS NOT NULL AND d.state <> 'expired'
                THEN greatest(clock_timestamp() - q.pending_since, '0') END,
           d.last_sync_time, seen IS NOT NULL, greatest(seen, d.reported_at),
           CASE WHEN seen IS NOT NULL THEN d.blocked_by END, q.pending_transactions, q.pending_commands,
           CASE WHEN d.state <> 'expired' THEN coalesce(b.bytes, 0) END, q.pending_lsn,
           d.transactions, d.commands, s.if_not_empty, s.read_only, s.apply_mode, s.fast_copy, s.copy_jobs,
           CASE WHEN seen IS NOT NULL THEN d.copied_rows END, CASE WHEN seen IS NOT NULL THEN d.copied_percent END,
           (d.error->>'lsn')::pg_lsn, d.error->>'sqlstate', d.error->>'table', d.error->>'key',
           d.error->>'message', d.error->>'hint',
           coalesce(s.format, 'postgres'), coalesce(s.on_drop, 'keep'), s.commit_interval, s.string_columns,
           s.origin_column,
           CASE WHEN d.applied_lsn IS NOT NULL AND d.state <> 'expired'
                THEN greatest(clock_timestamp() - least(q.first_since, q.pending_since), '0') END,
           s.two_way IS TRUE, CASE WHEN s.two_way THEN p.conflicts END
    FROM cdc_internal.subscriptions s
    JOIN cdc_internal.publications p ON p.id = s.publication_id
    JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
    CROSS JOIN cdc_internal.agent_seen(d) seen
    LEFT JOIN cdc_internal.queue_at(p.id, coalesce(d.applied_lsn, d.kept_lsn)) q ON d.state <> 'expired'
    LEFT JOIN cdc_internal.backlog(p.id, coalesce(d.applied_lsn, d.kept_lsn)) b ON true
    WHERE s.name = coalesce(wanted, s.name) ORDER BY s.name;
END $$;

CREATE VIEW cdc.subscription_status AS SELECT * FROM cdc_internal.subscription_status(cdc_internal.caller());
COMMENT ON VIEW cdc.subscription_status IS
    'each subscription''s state, its position, what it still lacks, and its error';

CREATE VIEW cdc_internal.article_states AS
    SELECT s.name AS subscription, p.name AS publication, o.relation AS source,
           cdc_internal.name_in(a.definition) AS destination,
           CASE WHEN d.state = 'copying' AND whole.error IS NULL THEN 'copying'
                WHEN d.state = 'streaming' AND coalesce(d.request, d.fulfilled) IS NOT DISTINCT FROM d.fulfilled
                    THEN 'streaming'
                ELSE 'pending' END AS state,
           d.rows_copied, d.copied_at, d.validated_at, d.differences
    FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries whole ON whole.subscription_id = s.id
    JOIN cdc_internal.publications p ON p.id = s.publication_id
    JOIN cdc_internal.articles a ON a.publication_id = p.id JOIN cdc_internal.sources o ON o.id = a.source_id
    LEFT JOIN cdc_internal.article_deliveries d ON (d.subscription_id, d.article_id) = (s.id, a.id);

CREATE FUNCTION cdc_internal.article_status(caller cdc_internal.caller)
RETURNS TABLE (subscription text, publication text, source regclass, destination text, state text,
               rows_copied bigint, copied_at timestamptz, validated_at timestamptz, differences bigint)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT * FROM cdc_internal.article_states ORDER BY subscription, destination;
$$;

CREATE VIEW cdc.article_status AS SELECT * FROM cdc_internal.article_status(cdc_internal.caller());
COMMENT ON VIEW cdc.article_status IS
    'whether each subscriber has each table, when it was copied, and what validation last found';

CREATE FUNCTION cdc_internal.agent_history(caller cdc_internal.caller)
RETURNS TABLE (subscription text, event_time timestamptz, event text, message text, lsn pg_lsn, sqlstate text,
               table_name text, key text, delivered_transactions bigint, delivered_commands bigint, role_name name)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT s.name, happened_at, event, message, lsn, sqlstate, table_name, key, transactions, commands, caused_by
    FROM cdc_internal.events e JOIN cdc_internal.subscriptions s ON s.id = subscription_id ORDER BY e.id;
$$;

CREATE VIEW cdc.agent_history AS SELECT * FROM cdc_internal.agent_history(cdc_internal.caller());
COMMENT ON VIEW cdc.agent_history IS
    'each subscription''s copies, schema changes, errors and progress, and what people did to it';

CREATE FUNCTION cdc_internal.copy_history(caller cdc_internal.caller)
RETURNS TABLE (started_at timestamptz, finished_at timestamptz, duration interval, subscription text, source text,
               destination text, mode text, engine text, reason text, parts bigint, rows bigint,
               rejected bigint, bytes bigint, error_sqlstate text, role_name name)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT finished_at - duration, finished_at, duration, subscription, source, destination, mode, engine, reason,
           parts, rows, rejected, bytes, error_sqlstate, (SELECT rolname FROM pg_roles WHERE oid = copied_by)
    FROM cdc_internal.copy_runs WHERE cdc_internal.is_replicator(caller) OR copied_by = caller::oid ORDER BY id;
$$;

CREATE VIEW cdc.copy_history AS SELECT * FROM cdc_internal.copy_history(cdc_internal.caller());
COMMENT ON VIEW cdc.copy_history IS
    'each bulk copy and snapshot: which engine ran and why, and its parts, rows, bytes and time';

CREATE FUNCTION cdc_internal.tracer_status(caller cdc_internal.caller)
RETURNS TABLE (token bigint, publication text, subscription text, lsn pg_lsn,
               posted_at timestamptz, queued_at timestamptz, delivered_at timestamptz,
               queue_latency interval, subscriber_latency interval, total_latency interval)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT t.id, p.name, s.name, q.lsn, start, q.queued_at, d.delivered_at,
           q.queued_at - start, d.delivered_at - q.queued_at, d.delivered_at - start
    FROM cdc_internal.tracers t JOIN cdc_internal.publications p ON p.id = t.publication_id
    LEFT JOIN cdc_internal.queued_tracers q ON q.id = t.id
    CROSS JOIN coalesce(CASE WHEN NOT cdc_internal.is_remote() THEN q.commit_time END, t.posted_at) start
    LEFT JOIN cdc_internal.tracer_deliveries d ON d.tracer_id = t.id
    LEFT JOIN cdc_internal.subscriptions s ON s.id = d.subscription_id
    ORDER BY t.id, s.name;
$$;

CREATE VIEW cdc.tracer_tokens AS SELECT * FROM cdc_internal.tracer_status(cdc_internal.caller());
COMMENT ON VIEW cdc.tracer_tokens IS
    'how long each token took from its commit to the queue, and from there to each subscriber';
