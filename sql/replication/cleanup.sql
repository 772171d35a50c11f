/* Removing the segments that nobody needs.  The log reader does this between batches, and waits for no lock. */

/*
 * Every queued transaction up to this LSN is visible to the current snapshot, and so to any later one.
 * A snapshot for a new subscriber meets the stream here, and cleanup goes no further.
 */
CREATE FUNCTION cdc_internal.settled_lsn(publication integer) RETURNS pg_lsn
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT min(after_lsn) FROM cdc_internal.queue, unnest(unsettled_xids) xid
                     WHERE publication_id = publication AND unsettled_xids IS NOT NULL
                       AND NOT pg_visible_in_snapshot(xid, pg_current_snapshot())),
                    (SELECT max_lsn FROM cdc_internal.position));
END $$;

/* Removes a bounded number of segments that every subscriber has.  True if there may be more. */
CREATE FUNCTION cdc_internal.clean_queue(publication integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    at_once   constant integer := 200;
    head      record;
    delivered pg_lsn;
    removed   integer;
BEGIN
    SELECT last_lsn, segments INTO head FROM cdc_internal.queue_head(publication);

    -- One statement, so that a subscription which is missed here starts at or after this settled_lsn.
    SELECT least(cdc_internal.settled_lsn(publication), min(coalesce(d.applied_lsn, '0/0'))) INTO delivered
    FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
    WHERE s.publication_id = publication AND d.state <> 'expired';

    DELETE FROM cdc_internal.queue WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM cdc_internal.queue
        WHERE publication_id = publication AND last_lsn <= delivered AND segments < head.segments
        ORDER BY last_lsn, segments LIMIT at_once FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed = at_once OR head.last_lsn > delivered THEN
        RETURN removed = at_once;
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
LANGUAGE sql
RETURN (SELECT coalesce(bool_or(cdc_internal.clean_queue(id)), false) FROM cdc_internal.queue_ids() id);

