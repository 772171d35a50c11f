/*
 * What capture and replication need of the publisher, whether that is this database or a remote one.  Each function
 * here serves both, so that its callers need not ask which it is.  reader/ does the same for the log reader.
 */

/*
 * A recent snapshot of the publisher: none that is taken there from now on sees less.  A remote log reader brings one
 * with each batch.
 */
CREATE FUNCTION cdc_internal.publishers_snapshot() RETURNS pg_snapshot
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT cdc_internal.is_remote() THEN
        RETURN pg_current_snapshot();
    END IF;
    RETURN (SELECT coalesce(CASE WHEN reader_pid = pg_backend_pid()
                                 THEN nullif(current_setting('pgcdc.seen', true), '')::pg_snapshot END,
                            seen, '1:1:')
            FROM cdc_internal.reader_post);
END $$;

/* Whether a table is meant when its schema is named.  An extension's is not, nor a distributor's own. */
CREATE FUNCTION cdc_internal.goes_with_schema(relation regclass) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN cdc_internal.is_remote()
                THEN cdc_internal.full_description_of(relation) @> '{"is_of_extension": false}' IS TRUE
                ELSE cdc_internal.extension_of('pg_class', relation) IS NULL END;
END $$;

/* Raises an error for a table that is not the publisher's, or whose last remote change could not be followed. */
CREATE FUNCTION cdc_internal.require_on_publisher(wanted regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shadow cdc_internal.shadows := (SELECT s FROM cdc_internal.shadows s WHERE relation = wanted);
BEGIN
    IF NOT cdc_internal.is_remote() THEN
        RETURN;
    ELSIF shadow.relation IS NULL THEN
        RAISE wrong_object_type USING
            MESSAGE = format('%s is a table of this distributor, and not of its publisher', wanted),
            HINT = 'If the publisher has one of that name, drop this one: '
                   'the log reader then puts a shadow in its place.';
    ELSIF shadow.trouble IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('pg_cdc has lost track of table %s', wanted), DETAIL = shadow.trouble,
            HINT = shadow.advice;
    END IF;
END $$;

CREATE FUNCTION cdc_internal.refuse_remote_as_of() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cdc_internal.is_remote() THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a distributor cannot show the past of a remote publisher''s table',
            DETAIL = 'That is derived from the table''s rows, which are not here.',
            HINT = 'To reload, read the table on the publisher, '
                   'then apply all changes after the window''s to_lsn as upserts and deletes.';
    END IF;
END $$;

/*
 * Records where a new instance's history starts.  The caller has locked the table, so every change that commits from
 * here on is captured.  A shadow's lock stops no writer, so there the publisher's report sets the start later.
 */
CREATE FUNCTION cdc_internal.start_history(instance integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    is_remote boolean := cdc_internal.is_remote();
    start     pg_lsn := CASE WHEN is_remote THEN (SELECT max_lsn FROM cdc_internal.position)
                             ELSE pg_current_wal_insert_lsn() + cdc_internal.current_offset() END;
BEGIN
    INSERT INTO cdc_internal.low_marks (instance_id, min_lsn, min_time, expired_lsn, swept_lsn)
    VALUES (instance, CASE WHEN is_remote THEN cdc_internal.not_yet() ELSE start END, clock_timestamp(), start, start);
END $$;

/* Puts a tracer token in the publisher's WAL.  On a remote one, the log reader does that for us. */
CREATE FUNCTION cdc_internal.send_tracer(tracer cdc_internal.tracers) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cdc_internal.is_remote() THEN
        INSERT INTO cdc_internal.unsent_tracers VALUES (tracer.id);
    ELSE
        PERFORM cdc_internal.send('tracer', tracer.publication_id::text, tracer.id::text);
    END IF;
END $$;

/* Has the publisher obey a source's changed uses.  A local one reads them from our tables, and needs no word. */
CREATE FUNCTION cdc_internal.send_uses(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cdc_internal.is_remote() THEN
        PERFORM cdc_internal.begin_declaration();
        PERFORM cdc_internal.announce(source);
    END IF;
END $$;

/* Sets whether standbys keep a copy of the slot.  NULL changes nothing. */
CREATE FUNCTION cdc_internal.set_failover(wanted boolean) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF wanted AND NOT cdc_internal.is_remote() AND current_setting('server_version_num')::integer < 170000 THEN
        RAISE feature_not_supported USING
            MESSAGE = 'failover needs PostgreSQL 17 or later',
            HINT = 'Leave it out.  After a promotion, cdc.restart_capture() then goes on past a gap.';
    END IF;
    UPDATE cdc_internal.log_reader SET failover = wanted;
    PERFORM cdc_internal.fit_slot();
END $$;

/*
 * Where the LSN offset for this start of the server is to begin, or NULL if it has been raised.  On a distributor it
 * begins after all that is stored, in part or whole.
 */
CREATE FUNCTION cdc_internal.pending_offset_start() RETURNS pg_lsn
LANGUAGE plpgsql STABLE AS $$
DECLARE
    start pg_lsn := '0/0'::pg_lsn + cdc_internal.server_start_lsn()::numeric;
BEGIN
    IF cdc_internal.is_remote() THEN
        RETURN (SELECT coalesce(partial_lsn + 1, read_lsn) FROM cdc_internal.position, cdc_internal.publisher
                WHERE identity IS NOT NULL AND offset_raised_for IS DISTINCT FROM pg_postmaster_start_time()
                  AND cdc_internal.is_original());
    END IF;
    RETURN (SELECT start FROM cdc_internal.position
            WHERE read_lsn <= start AND NOT EXISTS (SELECT FROM cdc_internal.lsn_offsets WHERE wal_lsn >= start)
              AND cdc_internal.is_at_home());
END $$;

/* Whether capture must pass a snapshot before a subscriber commits it: on a remote publisher, or to reach a standby. */
CREATE FUNCTION cdc_internal.snapshot_needs_capture() RETURNS boolean
LANGUAGE sql STABLE
RETURN cdc_internal.is_remote() OR (SELECT failover FROM cdc_internal.log_reader);
