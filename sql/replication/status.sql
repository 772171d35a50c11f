/* Where each subscription stands.  An idle agent writes nothing; it is seen by its connection instead. */
CREATE FUNCTION cdc_internal.subscription_status(caller cdc_internal.caller)
RETURNS TABLE (
    subscription text, publication text, subscriber text, state text, applied_lsn pg_lsn, lag interval,
    last_sync_time timestamptz, agent_last_seen timestamptz,
    pending_transactions bigint, pending_commands bigint, oldest_pending_lsn pg_lsn,
    error_lsn pg_lsn, error_sqlstate text, error_table text, error_key text, error_message text, error_hint text)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT s.name, p.name, s.subscriber, d.state, d.applied_lsn,
           CASE WHEN d.applied_lsn IS NOT NULL THEN greatest(clock_timestamp() - q.pending_since, '0') END,
           d.last_sync_time,
           coalesce((SELECT a.state_change FROM pg_stat_activity a
                     WHERE a.pid = d.agent_pid AND a.backend_start <= d.reported_at), d.reported_at),
           q.pending_transactions, q.pending_commands, q.pending_lsn,
           (d.error->>'lsn')::pg_lsn, d.error->>'sqlstate', d.error->>'table', d.error->>'key',
           d.error->>'message', d.error->>'hint'
    FROM cdc_internal.subscriptions s
    JOIN cdc_internal.publications p ON p.id = s.publication_id
    JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
    CROSS JOIN cdc_internal.queue_at(p.id, coalesce(d.applied_lsn, '0/0')) q
    ORDER BY s.name;
$$;

CREATE VIEW cdc.subscription_status AS
    SELECT * FROM cdc_internal.subscription_status(cdc_internal.caller());
COMMENT ON VIEW cdc.subscription_status IS 'each subscription''s state, its position, what it still lacks, and its error';

