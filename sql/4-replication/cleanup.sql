/* Removing the segments that nobody needs.  The log reader does this between batches, and waits for no lock. */

/*
 * Expires the subscriptions that hold a queue past its limits.  The size alone does not expire one whose agent is
 * working and less than a minute behind: one large transaction would then expire them all.
 */
CREATE FUNCTION cdc_internal.expire_laggards() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    laggard record;
BEGIN
    FOR laggard IN
        SELECT s.id, p.max_queue_age, p.max_queue_size, is_old
        FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
        JOIN cdc_internal.publications p ON p.id = s.publication_id,
        cdc_internal.backlog(p.id, coalesce(d.applied_lsn, d.kept_lsn)) b,
        cdc_internal.exceeds(b.age, p.max_queue_age) is_old
        WHERE d.state <> 'expired'
          AND (is_old OR b.bytes > p.max_queue_size AND NOT (
               NOT cdc_internal.exceeds(b.age, '1 min') AND d.state IN ('new', 'snapshot', 'streaming')
               AND NOT s.is_paused AND d.blocked_by IS NULL AND cdc_internal.agent_seen(d) IS NOT NULL))
        FOR UPDATE OF d SKIP LOCKED
    LOOP
        PERFORM cdc_internal.expire(laggard.id, CASE
            WHEN laggard.is_old THEN format('It was further behind than max_queue_age, %s.', laggard.max_queue_age)
            ELSE format('It was further behind than max_queue_size, %s.', pg_size_pretty(laggard.max_queue_size)) END);
    END LOOP;
END $$;

/* Removes a bounded number of segments that every subscriber has.  True if there may be more. */
CREATE FUNCTION cdc_internal.clean_queue(publication integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    at_once   constant integer := 10000;
    room      constant bigint := 200 * 1024 * 1024;
    head      record;
    delivered pg_lsn;
    has_more  boolean;
BEGIN
    SELECT last_lsn, segments INTO head FROM cdc_internal.queue_head(publication);

    SELECT least(cdc_internal.settled_lsn(publication), min(coalesce(d.applied_lsn, d.kept_lsn))) INTO delivered
    FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
    WHERE s.publication_id = publication AND d.state <> 'expired';

    WITH oldest AS (SELECT ctid, bytes_before FROM cdc_internal.queue
                    WHERE publication_id = publication AND last_lsn <= delivered AND segments < head.segments
                    ORDER BY last_lsn, segments LIMIT at_once FOR UPDATE SKIP LOCKED),
         removed AS (DELETE FROM cdc_internal.queue WHERE ctid = ANY (ARRAY(
                         SELECT ctid FROM oldest WHERE bytes_before < (SELECT min(bytes_before) FROM oldest) + room))
                     RETURNING 1)
    SELECT count(*) = at_once OR count(*) > (SELECT count(*) FROM removed) INTO has_more FROM oldest;
    IF has_more OR head.last_lsn > delivered THEN
        RETURN has_more;
    END IF;

    UPDATE cdc_internal.queue SET segment = NULL, unsettled_xids = NULL WHERE ctid = (
        SELECT ctid FROM cdc_internal.queue
        WHERE (publication_id, last_lsn, segments) = (publication, head.last_lsn, head.segments) AND segment IS NOT NULL
        FOR UPDATE SKIP LOCKED);

    IF NOT EXISTS (SELECT FROM cdc_internal.publications WHERE id = publication) AND NOT EXISTS (
        SELECT FROM cdc_internal.routes
        WHERE route->'articles' @> jsonb_build_array(jsonb_build_object('publication', publication)))
    THEN
        DELETE FROM cdc_internal.queue WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM cdc_internal.queue WHERE publication_id = publication FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN false;
END $$;

CREATE FUNCTION cdc_internal.clean_queues() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- A subscription that is being made or reinitialized has chosen its place in the queue, and we cannot see that yet.
    BEGIN
        LOCK TABLE cdc_internal.subscriptions IN SHARE MODE NOWAIT;
    EXCEPTION WHEN lock_not_available THEN
        RETURN true;
    END;
    PERFORM cdc_internal.expire_laggards();
    DELETE FROM cdc_internal.queued_tracers
    WHERE id = ANY (ARRAY(SELECT id FROM cdc_internal.queued_tracers ORDER BY id LIMIT 100))
      AND queued_at < now() - interval '7 days';
    RETURN (SELECT bool_or(has_more) FROM (SELECT cdc_internal.clean_queue(id) FROM cdc_internal.queue_ids() id
                                           UNION ALL SELECT cdc_internal.clean_row_versions()) cleaned(has_more));
END $$;
