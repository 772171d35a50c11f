/*
 * The queue as a subscriber at some position finds it: the first transaction that it lacks, if any, the
 * totals before that, and the mark.  Only the segment that holds the position is opened.
 *
 * The mark is the commit time of the last transaction at or before the position.  A subscriber keeps it
 * beside its LSN, and so finds out when that LSN has come to mean something else.  It is NULL where the
 * queue no longer reaches back that far.
 */
CREATE FUNCTION cdc_internal.queue_at(publication integer, applied_lsn pg_lsn)
RETURNS TABLE (pending_lsn pg_lsn, pending_since timestamptz, pending_transactions bigint, pending_commands bigint, mark bigint)
LANGUAGE sql STABLE AS $$
    SELECT first.lsn, timestamptz '2000-01-01 UTC' + first.since_2000,
           coalesce(head.transactions - first.transactions_before, 0), coalesce(head.commands - first.commands_before, 0),
           CASE WHEN head.last_lsn > applied_lsn THEN first.mark ELSE coalesce(head.mark, 0) END
    FROM (SELECT (SELECT segment FROM cdc_internal.queue WHERE publication_id = publication AND last_lsn > applied_lsn
                  ORDER BY last_lsn, segments LIMIT 1)) next(segment)
    LEFT JOIN json_to_record(cdc_internal.first_pending(next.segment, applied_lsn::text)::json)
        AS first(lsn pg_lsn, since_2000 interval, transactions_before bigint, commands_before bigint, mark bigint) ON true
    LEFT JOIN cdc_internal.queue_head(publication) head ON true
$$;

