/* Large transactions that are still running.  client/delivery/src/ahead.rs says what an agent does with them. */

/* The publications with a subscriber that could start on one. */
CREATE FUNCTION cdc_internal.followed_publications() RETURNS integer[]
LANGUAGE sql
RETURN ARRAY(SELECT DISTINCT publication_id
             FROM cdc_internal.subscriptions JOIN cdc_internal.deliveries d ON subscription_id = id
             WHERE state = 'streaming' AND apply_mode = 'auto' AND NOT is_paused AND NOT agent_is_once
               AND cdc_internal.agent_seen(d) IS NOT NULL);

CREATE FUNCTION cdc_internal.store_ahead(xid xid8, publication integer, commands bigint, segment bytea) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.queue_ahead
    VALUES (xid, publication, commands,
            coalesce((SELECT complete_lsn FROM cdc_internal.queue_head(publication)), '0/0'), segment);

    SELECT cdc_internal.wake_agents(-2) WHERE commands = 0;
$$;

CREATE FUNCTION cdc_internal.agent_running(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN to_jsonb(ARRAY(
    SELECT xid::text::numeric
    FROM cdc_internal.agent_publication(caller, subscription, revision) publication
    JOIN cdc_internal.queue_ahead ON publication_id = publication
    WHERE commands = 0 AND pg_xact_status(xid) = 'in progress' ORDER BY xid));

/*
 * The part that follows so many of a transaction's changes, once the subscriber has all that committed before it.
 *
 * The parts go when the transaction ends, or rolls back to a savepoint.  After a commit, what has been applied is
 * still of use until the subscriber has got there.
 */
CREATE FUNCTION cdc_internal.agent_read_ahead(
    caller cdc_internal.caller, subscription uuid, revision integer, running xid8, changes bigint, applied pg_lsn)
RETURNS TABLE (stored bytea, is_over boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT (SELECT segment FROM cdc_internal.queue_ahead
            WHERE (xid, publication_id, commands) = (running, publication, changes) AND after_lsn <= applied),
           status = 'aborted'
           OR NOT EXISTS (SELECT FROM cdc_internal.queue_ahead WHERE (xid, publication_id) = (running, publication))
              AND (status = 'in progress'
                   OR NOT EXISTS (SELECT FROM cdc_internal.queue_head(publication) WHERE last_lsn > applied))
    FROM cdc_internal.agent_publication(caller, subscription, revision) publication, pg_xact_status(running) status
$$;
