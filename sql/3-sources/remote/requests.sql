/* Requests: how a declaration reaches a remote publisher, and when its route takes effect. */

/* What the publisher is to be told of a table. */
CREATE FUNCTION cdc_internal.uses_of(table_origin oid) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(to_jsonb(u) - 'source_id' ORDER BY use, u.id), '[]')
    FROM cdc_internal.shadows JOIN cdc_internal.sources s USING (relation),
         LATERAL (SELECT * FROM cdc_internal.uses WHERE source_id = s.id OFFSET 0) u
    WHERE origin = table_origin AND serial > 0
$$;

/*
 * Removes and returns the routes that take effect at this point of the stream, in order.  "carried" has, by table, the
 * last request that the publisher has carried out.
 *
 * A route that ingest has just made must take effect too, or the rows that follow would not fit.  It takes all earlier
 * ones of its table along, ready or not.  That loses nothing: an instance is left out until it has started, and an
 * article comes with a call for a copy, which waits for its request.
 */
CREATE FUNCTION cdc_internal.release_routes(carried jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    changed oid[] := ARRAY(SELECT origin FROM cdc_internal.requests WHERE made_by = pg_current_xact_id());
    heard   oid[] := changed || ARRAY(SELECT jsonb_object_keys(carried)::oid);
    routes  jsonb := to_jsonb(ARRAY(
        SELECT jsonb_set(route, '{instances}', to_jsonb(ARRAY(
                   SELECT i FROM jsonb_array_elements(route->'instances') i
                   JOIN cdc_internal.low_marks ON instance_id = (i->'id')::integer
                                                  AND min_lsn <> cdc_internal.not_yet())))
        FROM cdc_internal.requests
        WHERE origin = ANY (heard) AND route IS NOT NULL
          AND (origin = ANY (changed) OR id <= (carried->origin::text)::bigint)
        ORDER BY id));
BEGIN
    DELETE FROM cdc_internal.requests
    WHERE origin = ANY (heard) AND (made_by = pg_current_xact_id() OR id <= (carried->origin::text)::bigint);
    UPDATE cdc_internal.requests SET route = NULL WHERE origin = ANY (changed);

    -- Following a change can itself change a table's uses.
    INSERT INTO cdc_internal.requests (origin, made_by)
    SELECT origin, NULL FROM cdc_internal.shadows s
    WHERE origin = ANY (heard) AND full_description->'uses' <> cdc_internal.uses_of(origin)
      AND NOT EXISTS (SELECT FROM cdc_internal.requests WHERE origin = s.origin);
    DELETE FROM cdc_internal.low_marks
    WHERE min_lsn = cdc_internal.not_yet() AND instance_id NOT IN (SELECT id FROM cdc_internal.instances);
    RETURN routes;
END $$;

CREATE FUNCTION cdc_internal.raise_refusal(request cdc_internal.requests) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'the publisher has refused a call', DETAIL = request.problem, HINT = request.advice;
END $$;

/*
 * Whether a publication's articles may yet change without any further call or DDL.  Any open request counts, since one
 * for a dropped article no longer shows which publication it was for.
 */
CREATE FUNCTION cdc_internal.awaits_publisher(publication integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shadow cdc_internal.shadows;
BEGIN
    FOR shadow IN
        SELECT h.* FROM cdc_internal.shadows h JOIN cdc_internal.sources s USING (relation)
        JOIN cdc_internal.articles ON source_id = s.id WHERE publication_id = publication
    LOOP
        PERFORM cdc_internal.raise_refusal(r) FROM cdc_internal.requests r WHERE origin = shadow.origin AND is_refused;
        IF shadow.full_description ? 'is_provisional' THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN EXISTS (SELECT FROM cdc_internal.requests WHERE NOT is_refused);
END $$;

CREATE FUNCTION cdc_internal.leftovers_on(former cdc_internal.former_publishers, OUT problem text, OUT advice text)
LANGUAGE sql STABLE AS $$
    SELECT format('Replication slot %s, which holds back its WAL, publication pg_cdc, schemas cdc and cdc_internal, '
                  'and any event triggers and replica identities that we set are still on the publisher (%s).  %s',
                  former.slot_name, former.address,
                  coalesce('The log reader failed: ' || former.problem || '.', 'No log reader has removed them yet.')),
           format('Run pgcdc log-reader --once --dbname=%s.  '
                  'Or run CALL cdc.remove_pg_cdc() on the publisher, and here CALL cdc.forget_publishers().',
                  cdc_internal.shell_word(current_database()))
$$;
