/*
 * Our LSNs are the WAL's plus an offset, which we raise at every start of the server, and with every new slot.
 *
 * A server cannot tell a restart from having had its files put back to a copy, nor a promoted standby whether its
 * primary got further.  Either then writes other transactions at WAL positions that the original has used, and a poller
 * that kept such a position would pass over them.  So each run of the server numbers its commits from a value that
 * rises with the clock, and faster than any WAL.  A position from a history that was lost then lies in a range that the
 * new offset has skipped, where reading is an error.  A position that we gave out ourselves lies outside, and reads
 * across that range.
 *
 * The new offset starts at the end of the WAL as the server found it, and not at the stored position.  What committed
 * before keeps the LSN that a snapshot, a new instance or a former primary has already reckoned with.
 */

/* The offset for the WAL from "start" on.  The clock counts 2 GB a second.  Where it is behind, we skip 16 TB. */
CREATE FUNCTION cdc_internal.next_offset(former_offset numeric, read_lsn pg_lsn, start pg_lsn) RETURNS numeric
LANGUAGE sql
RETURN (SELECT CASE WHEN clock > reached THEN clock ELSE reached + (1::bigint << 44) END - (start - '0/0')
        FROM (SELECT greatest(read_lsn, start) - '0/0' + former_offset,
                     trunc((extract(epoch FROM clock_timestamp()) - extract(epoch FROM timestamp '2026-01-01'))
                           * (1::bigint << 31))
             ) now(reached, clock));

CREATE FUNCTION cdc_internal.latest_offset() RETURNS numeric
LANGUAGE sql STABLE
RETURN coalesce((SELECT to_lsn - wal_lsn FROM cdc_internal.lsn_offsets ORDER BY wal_lsn DESC LIMIT 1),
                (SELECT lsn_offset FROM cdc_internal.position));

/* Raises the offset for this start of the server.  The log reader does so first of all, even while it is paused. */
CREATE FUNCTION cdc_internal.raise_offset_at_start() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    start pg_lsn := cdc_internal.pending_offset_start();
BEGIN
    IF start IS NOT NULL THEN
        -- It is flushed before anything is decoded, so a standby that has a later commit has this one.
        SET LOCAL synchronous_commit = local;
        INSERT INTO cdc_internal.lsn_offsets
        SELECT start, start + former, start + cdc_internal.next_offset(former, start, start)
        FROM cdc_internal.latest_offset() former
        ON CONFLICT (wal_lsn) DO UPDATE SET to_lsn = excluded.to_lsn;
        UPDATE cdc_internal.publisher SET offset_raised_for = pg_postmaster_start_time();
    END IF;
END $$;

/* Has reading go on here, at the start of a new slot.  The very first slot needs no new offset. */
CREATE FUNCTION cdc_internal.start_at_new_slot(start pg_lsn) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE cdc_internal.positions
    SET id = id + 1, read_lsn = start, partial_lsn = NULL, partial_changes = NULL,
        max_lsn = CASE WHEN max_lsn = '0/0' THEN start - 1 ELSE max_lsn END,
        lsn_offset = CASE WHEN max_lsn = '0/0' THEN lsn_offset
                          ELSE cdc_internal.next_offset(cdc_internal.latest_offset(), read_lsn, start) END;
    DELETE FROM cdc_internal.lsn_offsets;
    UPDATE cdc_internal.log_reader
    SET is_restarting = false, (system_identifier, timeline, database, installation) = (TABLE cdc_internal.here);
END $$;

/* The offset for what commits from now on.  Just after a start, that takes a wait for the log reader. */
CREATE FUNCTION cdc_internal.current_offset() RETURNS numeric
LANGUAGE plpgsql AS $$
DECLARE
    lsn_offset text;
BEGIN
    FOR attempt IN 1 .. 2000 LOOP
        lsn_offset := cdc_internal.run_at_latest_snapshot(
            'SELECT cdc_internal.latest_offset() WHERE cdc_internal.pending_offset_start() IS NULL');
        IF lsn_offset IS NOT NULL THEN
            RETURN lsn_offset::numeric;
        END IF;
        PERFORM pg_sleep(0.01);
    END LOOP;
    PERFORM cdc_internal.refuse_not_running();
END $$;

/* The offset that has skipped an LSN, if one has.  The LSNs next to a commit do not count, since we give those out. */
CREATE FUNCTION cdc_internal.offset_skipping(lsn pg_lsn) RETURNS SETOF cdc_internal.lsn_offsets
LANGUAGE sql STABLE AS $$ SELECT * FROM cdc_internal.lsn_offsets WHERE lsn > from_lsn AND lsn < to_lsn - 1 $$;

/* Raises an error for a bound of a range that an offset has skipped. */
CREATE FUNCTION cdc_internal.check_bound(instance_name text, bound pg_lsn) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    skipped cdc_internal.lsn_offsets;
BEGIN
    SELECT * INTO skipped FROM cdc_internal.offset_skipping(bound);
    IF FOUND THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('capture instance "%s" has no history at %s', instance_name, bound),
            DETAIL = format('This server has given out no position between %s and %s.  It may have been put back to a '
                            'copy of its files, or promoted, and lack changes that you have read.',
                            skipped.from_lsn, skipped.to_lsn),
            HINT = 'Reload what you had derived from this table, and go on from cdc.get_max_lsn().';
    END IF;
END $$;
