/*
 * Waking agents.
 *
 * A transaction that has notified holds a lock of the whole cluster until its commit ends, and so while it waits for a
 * synchronous standby.  Every NOTIFY of the application would hang behind it.  So where there is such a standby, the
 * log reader notifies afterwards, in a transaction that waits for nothing (extension/src/notifications.rs).
 */

CREATE FUNCTION cdc_internal.has_synchronous_standby() RETURNS boolean
LANGUAGE sql STABLE
RETURN current_setting('synchronous_standby_names') <> '';

CREATE FUNCTION cdc_internal.channel(publication integer) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE publication WHEN 0 THEN 'pg_cdc_subscriptions' WHEN -1 THEN 'pg_cdc_awaited' WHEN -2 THEN 'pg_cdc_ahead'
                        ELSE 'pg_cdc_queue_' || publication::text END;

/*
 * Tells agents, at the commit, of a new segment in a publication's queue.  With 0 it tells of a change to a
 * subscription, and with -2 of a large transaction that is running.
 */
CREATE FUNCTION cdc_internal.wake_agents(publication integer DEFAULT 0) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cdc_internal.has_synchronous_standby() THEN
        PERFORM cdc_internal.defer_notification(publication);
    ELSE
        PERFORM pg_notify(cdc_internal.channel(publication), '');
    END IF;
END $$;

/* Has agents report each commit for the next two seconds, without waiting for this transaction's own. */
CREATE FUNCTION cdc_internal.ask_for_reports() RETURNS void
LANGUAGE sql AS $$
    SELECT cdc_internal.post_notification(-1);
$$;

CREATE FUNCTION cdc_internal.send_notifications(publications integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    PERFORM pg_notify(cdc_internal.channel(id), '') FROM unnest(publications) id;
END $$;
