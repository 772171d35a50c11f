/* What a call needs of the server and of capture.  Each returns, or raises an error that names the way out. */

/*
 * The library and the SQL must be of one release.  An upgrade script calls this first, and may lead to an earlier one
 * than the library's.
 */
CREATE FUNCTION cdc_internal.require_library() RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    library   text := cdc_internal.library_version();
    installed text := (SELECT extversion FROM pg_extension WHERE extname = 'pg_cdc');
    is_older  boolean := string_to_array(library, '.')::integer[] < string_to_array(installed, '.')::integer[];
BEGIN
    IF is_older OR library <> installed AND NOT cdc_internal.is_in_extension_script() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('the pg_cdc library that is loaded is %s, and the extension is %s', library, installed),
            HINT = CASE WHEN is_older THEN format('Install the library of %s, and restart the server.', installed)
                        ELSE 'Run ALTER EXTENSION pg_cdc UPDATE.  The WAL is kept meanwhile.' END;
    END IF;
END $$;
SELECT cdc_internal.require_library();

CREATE FUNCTION cdc_internal.require_preloaded() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT cdc_internal.is_preloaded() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pg_cdc is not in shared_preload_libraries',
            HINT = 'Add pg_cdc to shared_preload_libraries in postgresql.conf, and restart the server.';
    END IF;
    PERFORM cdc_internal.require_library();
END $$;

CREATE FUNCTION cdc.is_enabled() RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN EXISTS (SELECT FROM cdc_internal.position);
COMMENT ON FUNCTION cdc.is_enabled IS 'whether cdc.enable_db() has been called in this database';

CREATE FUNCTION cdc_internal.require_enabled() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM cdc_internal.position) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('pg_cdc is not enabled in database "%s"', current_database()),
            HINT = 'A superuser enables it with CALL cdc.enable_db().';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.require_logical_decoding() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.require_preloaded(), cdc_internal.check_other_publications();
    IF current_setting('wal_level') <> 'logical' AND NOT cdc_internal.is_remote() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('wal_level is %s, and pg_cdc needs logical', current_setting('wal_level')),
            HINT = 'Run ALTER SYSTEM SET wal_level = logical, and restart the server.';
    ELSIF getdatabaseencoding() = 'MULE_INTERNAL' THEN
        RAISE feature_not_supported USING
            MESSAGE = format('the database encoding %s has no conversion to UTF8', getdatabaseencoding()),
            HINT = 'Use a database with any other encoding.';
    END IF;
END $$;

/* Raises an error unless what is written from now on can be captured. */
CREATE FUNCTION cdc_internal.require_capture() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fault text;
BEGIN
    PERFORM cdc_internal.require_enabled();
    PERFORM cdc_internal.require_preloaded();
    -- A distributor decodes nothing, and its log reader checks the publisher.
    PERFORM cdc_internal.require_version(current_setting('server_version_num')::integer)
    WHERE NOT cdc_internal.is_remote();
    IF pg_is_in_recovery() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'capture does not run on a standby',
            HINT = 'History can be read here.  For all else, connect to the primary.';
    END IF;
    fault := cdc_internal.fault();
    IF fault IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'capture cannot go on in this database',
            DETAIL = fault,
            HINT = 'History up to cdc.get_max_lsn() is still readable.  '
                   'CALL cdc.restart_capture() records the gap and goes on.';
    END IF;
END $$;

/* require_capture() for a transaction that declares something.  Its lock makes disable_db() wait for it. */
CREATE FUNCTION cdc_internal.begin_declaration() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE cdc_internal.log_reader IN ROW SHARE MODE;
    IF cdc_internal.run_at_latest_snapshot('SELECT is_disabling FROM cdc_internal.log_reader')::boolean THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('pg_cdc is being disabled in database "%s"', current_database()),
            HINT = 'If that was interrupted, CALL cdc.disable_db() finishes it.';
    END IF;
    PERFORM cdc_internal.require_capture();
END $$;
