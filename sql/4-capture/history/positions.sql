/* LSNs and commit times. */

CREATE FUNCTION cdc.get_max_lsn() RETURNS pg_lsn
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT max_lsn FROM cdc_internal.position);
COMMENT ON FUNCTION cdc.get_max_lsn IS 'the end of the readable range: all that committed up to it is readable';

CREATE FUNCTION cdc_internal.get_min_lsn(caller cdc_internal.caller, capture_instance text) RETURNS pg_lsn
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    start pg_lsn := (SELECT min_lsn FROM cdc_internal.readable_instance(caller, capture_instance) i
                     JOIN cdc_internal.low_marks ON instance_id = i.id);
BEGIN
    IF start = cdc_internal.not_yet() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('capture instance "%s" has yet to start on the publisher', capture_instance),
            HINT = 'Commit, and call cdc.wait_for_capture().';
    END IF;
    RETURN start;
END $$;

CREATE FUNCTION cdc.get_min_lsn(capture_instance text) RETURNS pg_lsn
LANGUAGE sql STABLE
RETURN cdc_internal.get_min_lsn(cdc_internal.caller(), capture_instance);
COMMENT ON FUNCTION cdc.get_min_lsn IS 'the start of a capture instance''s readable range';

CREATE FUNCTION cdc.increment_lsn(lsn pg_lsn) RETURNS pg_lsn
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN lsn + 1;
COMMENT ON FUNCTION cdc.increment_lsn IS 'the next LSN: where a range starts that follows one ending here';

CREATE FUNCTION cdc.decrement_lsn(lsn pg_lsn) RETURNS pg_lsn
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN lsn - 1;
COMMENT ON FUNCTION cdc.decrement_lsn IS 'the previous LSN';

CREATE FUNCTION cdc.map_lsn_to_time(lsn pg_lsn) RETURNS timestamptz
LANGUAGE sql STABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT commit_time FROM cdc_internal.commit_times t WHERE t.lsn = map_lsn_to_time.lsn);
COMMENT ON FUNCTION cdc.map_lsn_to_time IS 'when the transaction with this commit LSN committed, or NULL';

CREATE FUNCTION cdc.map_time_to_lsn(relational_operator text, tracking_time timestamptz) RETURNS pg_lsn
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    comparison text := CASE lower(trim(relational_operator))
        WHEN 'largest less than' THEN '<'
        WHEN 'largest less than or equal' THEN '<='
        WHEN 'smallest greater than' THEN '>'
        WHEN 'smallest greater than or equal' THEN '>='
    END;
    lsn        pg_lsn;
BEGIN
    IF comparison IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('unknown relational_operator %L', relational_operator),
            HINT = 'Use ''largest less than'', ''largest less than or equal'', ''smallest greater than'' or '
                   '''smallest greater than or equal''.';
    END IF;
    EXECUTE format('SELECT lsn FROM cdc_internal.commit_times WHERE commit_time %s $1 '
                   'ORDER BY commit_time %2$s, lsn %2$s LIMIT 1',
                   comparison, CASE WHEN comparison LIKE '<%' THEN 'DESC' ELSE 'ASC' END)
    INTO lsn USING tracking_time;
    RETURN lsn;
END $$;
COMMENT ON FUNCTION cdc.map_time_to_lsn IS 'the commit LSN nearest to a time on one side of it, or NULL';
