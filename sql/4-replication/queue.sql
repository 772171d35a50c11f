/* Places in a queue. */

/*
 * Every queued transaction up to this LSN is visible to publishers_snapshot(), and so to any later one.
 * A snapshot for a new subscriber meets the stream here, and cleanup goes no further.
 */
CREATE FUNCTION cdc_internal.settled_lsn(publication integer) RETURNS pg_lsn
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT min(after_lsn) FROM cdc_internal.queue, unnest(unsettled_xids) xid
                     WHERE publication_id = publication AND unsettled_xids IS NOT NULL
                       AND NOT pg_visible_in_snapshot(xid, (SELECT cdc_internal.publishers_snapshot()))),
                    (SELECT max_lsn FROM cdc_internal.position));
END $$;

/*
 * The queue as a subscriber at some position finds it: the first transaction that it lacks, if any, the
 * totals before that, and the mark.  Only the segment that holds the position is opened.
 *
 * The mark is the commit time of the last transaction at or before the position.  A subscriber keeps it
 * beside its LSN, and so finds out when that LSN has come to mean something else.  It is NULL where the
 * queue no longer reaches back that far.
 */
CREATE FUNCTION cdc_internal.queue_at(publication integer, applied_lsn pg_lsn)
RETURNS TABLE (
    pending_lsn pg_lsn, pending_since timestamptz, pending_transactions bigint, pending_commands bigint, mark bigint,
    first_since timestamptz)  -- pending_since on the first publisher of a chain
LANGUAGE sql STABLE AS $$
    SELECT first.lsn, timestamptz '2000-01-01 UTC' + first.since_2000,
           coalesce(head.transactions - first.transactions_before, 0),
           coalesce(head.commands - first.commands_before, 0),
           CASE WHEN head.last_lsn > applied_lsn THEN first.mark ELSE coalesce(head.mark, 0) END,
           timestamptz '2000-01-01 UTC' + first.first_since_2000
    FROM (SELECT (SELECT segment FROM cdc_internal.queue WHERE publication_id = publication AND last_lsn > applied_lsn
                  ORDER BY last_lsn, segments LIMIT 1)) next(segment)
    LEFT JOIN json_to_record(cdc_internal.first_pending(next.segment, applied_lsn::text)::json)
        AS first(lsn pg_lsn, since_2000 interval, first_since_2000 interval, transactions_before bigint,
                 commands_before bigint, mark bigint) ON true
    LEFT JOIN cdc_internal.queue_head(publication) head ON true
$$;

/* What this database has of other nodes' changes. */
CREATE FUNCTION cdc_internal.version_vector() RETURNS jsonb
LANGUAGE sql STABLE
RETURN to_jsonb(ARRAY(SELECT to_jsonb(c) || jsonb_build_object('relation', nullif(relation, 0))
                      FROM cdc_internal.clocks c));

/*
 * Where the current snapshot meets the stream: it holds all that is queued up to start_lsn, and nothing from
 * horizon_lsn on.  Between the two, each transaction's xid decides.
 *
 * The WAL is flushed to the horizon, or a crash could undo an asynchronous commit that has been copied, and
 * give its xid and LSN to another.
 */
CREATE FUNCTION cdc_internal.meeting(publication integer) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
BEGIN
    -- A distributor's snapshot holds what has been ingested, and nothing else.
    IF cdc_internal.is_remote() THEN
        RETURN cdc_internal.meeting_at(publication, cdc.get_max_lsn())
            || '{"visibility": {"xmax": 0, "running": [], "horizon_lsn": "0/0"}}';
    END IF;
    RETURN cdc_internal.meeting_at(publication, cdc_internal.settled_lsn(publication)) || jsonb_build_object(
        'peers', cdc_internal.version_vector(),
        'visibility', cdc_internal.visibility_of(seen) || jsonb_build_object(
            'horizon_lsn', '0/0'::pg_lsn + cdc_internal.current_offset() + cdc_internal.flush_wal()::numeric));
END $$;

CREATE FUNCTION cdc_internal.meeting_at(publication integer, start_lsn pg_lsn) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT jsonb_build_object('start_lsn', start_lsn, 'mark', mark, 'next_lsn', pending_lsn)
        FROM cdc_internal.queue_at(publication, start_lsn));

/* How much of a queue is kept for a subscriber at some position, and since when.  No row where there is nothing. */
CREATE FUNCTION cdc_internal.backlog(publication integer, applied_lsn pg_lsn) RETURNS TABLE (bytes bigint, age interval)
LANGUAGE sql AS $$
    SELECT (SELECT h.bytes FROM cdc_internal.queue_head(publication) h) - bytes_before, clock_timestamp() - stored_at
    FROM cdc_internal.queue
    WHERE publication_id = publication AND last_lsn > applied_lsn ORDER BY last_lsn, segments LIMIT 1
$$;
