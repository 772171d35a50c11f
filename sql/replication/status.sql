/*
 * Where each subscription stands.  Segments carry running totals, so what is pending is the queue's head
 * less the totals at the subscriber's position, and only the segment that holds that position is opened.
 *
 * An idle agent writes nothing; it is seen by its connection instead.
 */
CREATE FUNCTION cdc_internal.subscription_status(caller cdc_internal.caller)
RETURNS TABLE (
    subscription text, publication text, subscriber text, state text, applied_lsn pg_lsn, lag interval,
    last_sync_time timestamptz, agent_last_seen timestamptz,
    pending_transactions bigint, pending_commands bigint, oldest_pending_lsn pg_lsn,
    error_lsn pg_lsn, error_sqlstate text, error_table text, error_key text, error_message text, error_hint text)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT s.name, p.name, s.subscriber, d.state, d.applied_lsn,
           CASE WHEN d.applied_lsn IS NOT NULL
                THEN greatest(clock_timestamp() - (timestamptz '2000-01-01 UTC' + oldest.since_2000), '0') END,
           d.last_sync_time,
           coalesce((SELECT a.state_change FROM pg_stat_activity a
                     WHERE a.pid = d.agent_pid AND a.backend_start <= d.reported_at), d.reported_at),
           coalesce(head.transactions - oldest.transactions_before, 0),
           coalesce(head.commands - oldest.commands_before, 0),
           oldest.lsn,
           (d.error->>'lsn')::pg_lsn, d.error->>'sqlstate', d.error->>'table', d.error->>'key',
           d.error->>'message', d.error->>'hint'
    FROM cdc_internal.subscriptions s
    JOIN cdc_internal.publications p ON p.id = s.publication_id
    JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
    LEFT JOIN cdc_internal.queue_head(p.id) head ON true
    LEFT JOIN LATERAL (SELECT q.segment FROM cdc_internal.queue q
                       WHERE q.publication_id = p.id AND q.last_lsn > coalesce(d.applied_lsn, '0/0')
                       ORDER BY q.last_lsn, q.segments LIMIT 1) next ON true
    LEFT JOIN json_to_record(cdc_internal.first_pending(next.segment, coalesce(d.applied_lsn, '0/0')::text)::json)
        AS oldest(lsn pg_lsn, since_2000 interval, transactions_before bigint, commands_before bigint) ON true
    ORDER BY s.name;
$$;

CREATE VIEW cdc.subscription_status AS
    SELECT * FROM cdc_internal.subscription_status(cdc_internal.caller());
COMMENT ON VIEW cdc.subscription_status IS 'each subscription''s state, its position, what it still lacks, and its error';

