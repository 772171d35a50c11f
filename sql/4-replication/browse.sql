/* A queue as SQL text, which extension/src/browse.rs writes.  It is for reading: the agent sends parameters. */
CREATE FUNCTION cdc_internal.browse_commands(
    caller cdc_internal.caller, subscription text, from_lsn pg_lsn, to_lsn pg_lsn, at_most bigint)
RETURNS TABLE (
    lsn pg_lsn, seqval bigint, xid xid8, commit_time timestamptz, destination text, operation text, command text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    declared cdc_internal.subscriptions;
    stored   bytea;
    entry    record;
    last_lsn pg_lsn;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    declared := cdc_internal.subscription_named(subscription);
    from_lsn := coalesce(from_lsn, (SELECT coalesce(applied_lsn, kept_lsn) + 1 FROM cdc_internal.deliveries
                                    WHERE subscription_id = declared.id));
    to_lsn := least(to_lsn, (SELECT complete_lsn FROM cdc_internal.queue_head(declared.publication_id)));

    <<segments>>
    FOR stored IN
        SELECT segment FROM cdc_internal.queue q
        WHERE publication_id = declared.publication_id AND q.last_lsn >= from_lsn AND after_lsn < to_lsn
          -- This is implied, and lets the index scan end.
          AND q.last_lsn <= (SELECT coalesce(min(n.last_lsn), to_lsn) FROM cdc_internal.queue n
                             WHERE n.publication_id = declared.publication_id AND n.last_lsn > to_lsn)
        ORDER BY q.last_lsn, segments
    LOOP
        FOR entry IN
            SELECT c.* FROM cdc_internal.segment_commands(stored) line,
                 json_to_record(line::json)
                     AS c(lsn pg_lsn, xid xid8, since_2000 interval, destination text, operation text, command text)
            WHERE c.lsn BETWEEN from_lsn AND to_lsn
        LOOP
            seqval := CASE WHEN entry.lsn = last_lsn THEN seqval + 1 ELSE 1 END;
            last_lsn := entry.lsn;
            SELECT entry.lsn, entry.xid, timestamptz '2000-01-01 UTC' + entry.since_2000, entry.destination,
                   entry.operation, entry.command
            INTO lsn, xid, commit_time, destination, operation, command;
            RETURN NEXT;
            at_most := at_most - 1;
            EXIT segments WHEN at_most = 0;
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION cdc.browse_commands(subscription text, from_lsn pg_lsn DEFAULT NULL, to_lsn pg_lsn DEFAULT NULL)
RETURNS TABLE (
    lsn pg_lsn, seqval bigint, xid xid8, commit_time timestamptz, destination text, operation text, command text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM cdc_internal.browse_commands(cdc_internal.caller(), subscription, from_lsn, to_lsn, NULL);
END;
COMMENT ON FUNCTION cdc.browse_commands IS
    'the queued changes as SQL text; by default, those that the subscriber lacks';
