/* What has happened to each subscription. */

/* Records an event.  We keep the last thousand, and all about rows that were forced through, left out or set aside. */
CREATE FUNCTION cdc_internal.log_event(subscription uuid, what text, words text, details jsonb DEFAULT '{}')
RETURNS void
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.events (
        subscription_id, epoch, event, message, lsn, sqlstate, table_name, key, transactions, commands)
    SELECT subscription, epoch, what, words, coalesce((details->>'lsn')::pg_lsn, applied_lsn), details->>'sqlstate',
           details->>'table', details->>'key', transactions, commands
    FROM cdc_internal.deliveries WHERE subscription_id = subscription;

    DELETE FROM cdc_internal.events WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM cdc_internal.events
        WHERE subscription_id = subscription
          AND event NOT IN ('skip', 'overwrite', 'keep', 'repair', 'set aside', 'take over')
          AND id <= (SELECT id FROM cdc_internal.events
                     WHERE subscription_id = subscription ORDER BY id DESC OFFSET 1000 LIMIT 1)
        FOR UPDATE SKIP LOCKED));
$$;

/* When a subscription's agent was last seen, or NULL.  An idle one writes nothing, so we look at its connection. */
CREATE FUNCTION cdc_internal.agent_seen(delivery cdc_internal.deliveries) RETURNS timestamptz
LANGUAGE sql AS $$
    SELECT pg_stat_clear_snapshot();
    SELECT seen FROM pg_stat_get_activity(delivery.agent_pid) a,
                     LATERAL (SELECT CASE WHEN a.state = 'active' THEN clock_timestamp()
                                          ELSE coalesce(a.state_change, now()) END) s(seen)
    WHERE a.pid = delivery.agent_pid AND a.backend_start <= delivery.agent_since
      AND seen > clock_timestamp() - interval '30 s';
$$;
