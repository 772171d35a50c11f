/* Removing what nobody needs.  The log reader does this between batches, and never waits for a reader. */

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
    WHERE s.publication_id = publication;

    DELETE FROM cdc_internal.queue WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM cdc_internal.queue
        WHERE publication_id = publication AND last_lsn <= delivered AND segments < head.segments
        ORDER BY last_lsn, segments LIMIT at_once));
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed = at_once OR head.last_lsn > delivered THEN
        RETURN removed = at_once;
    END IF;

    UPDATE cdc_internal.queue SET segment = NULL, unsettled_xids = NULL
    WHERE (publication_id, last_lsn, segments) = (publication, head.last_lsn, head.segments) AND segment IS NOT NULL;

    IF NOT EXISTS (SELECT FROM cdc_internal.publications WHERE id = publication) THEN
        DELETE FROM cdc_internal.queue WHERE publication_id = publication AND NOT EXISTS (
            SELECT FROM cdc_internal.routes
            WHERE route->'articles' @> jsonb_build_array(jsonb_build_object('publication', publication)));
    END IF;
    RETURN false;
END $$;

/* Drops the history of instances that are disabled.  True if a reader is still in one. */
CREATE FUNCTION cdc_internal.clean_change_tables() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    orphan     cdc_internal.change_tables;
    is_pending boolean := false;
BEGIN
    FOR orphan IN
        SELECT * FROM cdc_internal.change_tables t
        WHERE NOT EXISTS (SELECT FROM cdc_internal.instances WHERE id = t.instance_id)
          AND instance_id NOT IN (SELECT (i->'id')::integer
                                  FROM cdc_internal.routes, jsonb_array_elements(route->'instances') i)
    LOOP
        BEGIN
            IF to_regclass(cdc_internal.change_table_name(orphan.id)) IS NOT NULL THEN
                EXECUTE format('LOCK TABLE %1$s NOWAIT; DROP TABLE %1$s', cdc_internal.change_table_name(orphan.id));
            END IF;
            DELETE FROM cdc_internal.change_tables WHERE id = orphan.id;
            DELETE FROM cdc_internal.markers WHERE instance_id = orphan.instance_id;
            DELETE FROM cdc_internal.gaps WHERE instance_id = orphan.instance_id;
        EXCEPTION WHEN lock_not_available OR dependent_objects_still_exist THEN
            is_pending := true;
        END;
    END LOOP;
    RETURN is_pending;
END $$;

/* True if it should be called again even though nothing else happens. */
CREATE FUNCTION cdc_internal.clean_up() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    is_pending boolean := cdc_internal.clean_change_tables();
BEGIN
    RETURN (SELECT coalesce(bool_or(cdc_internal.clean_queue(id)), false) FROM cdc_internal.queue_ids() id) OR is_pending;
END $$;

