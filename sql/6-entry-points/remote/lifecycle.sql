/* The distributor's part in enable_db, restart_capture and disable_db.  A log reader does the publisher's. */

CREATE FUNCTION cdc_internal.declare_publisher(new_address text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF trim(new_address) = '' OR NOT cdc_internal.is_plain_address(new_address) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'publisher must be a database''s name, keywords or a URL as psql takes them, '
                      'and hold no password',
            HINT = 'pgcdc finds a password as psql would: '
                   'put it in the password file where the log reader and the agents run.';
    ELSIF cdc_internal.is_remote() THEN
        UPDATE cdc_internal.publisher SET address = new_address WHERE address <> new_address;
        RAISE NOTICE '%', CASE WHEN FOUND THEN 'the publisher''s address has been changed'
                               ELSE 'pg_cdc is already enabled in this database' END;
        RETURN;
    ELSIF EXISTS (SELECT FROM cdc_internal.log_reader) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('database "%s" captures its own tables, so it cannot serve a remote publisher',
                             current_database()),
            HINT = 'Use another database, or CALL cdc.disable_db() first, which drops all history.';
    END IF;
    INSERT INTO cdc_internal.publisher (address) VALUES (new_address);
    INSERT INTO cdc_internal.positions (id, read_lsn, max_lsn) VALUES (1, '0/0', '0/0');
    INSERT INTO cdc_internal.reader_post DEFAULT VALUES
    ON CONFLICT (is_only_row) DO UPDATE
    SET failures = 0, log_end = NULL, restart_lsn = NULL, caught_up_at = NULL, has_triggers = NULL;
    RAISE NOTICE 'the publisher''s tables appear here once a log reader has run'
        USING HINT = format('Start one: pgcdc log-reader --dbname=%s', cdc_internal.shell_word(current_database()));
END $$;

/* Begins a restart.  A copy of a distributor gets a new slot name, so that it leaves its original's slot alone. */
CREATE FUNCTION cdc_internal.abandon_publisher() RETURNS void
LANGUAGE sql AS $$
    DELETE FROM cdc_internal.requests;
    UPDATE cdc_internal.publisher SET slot_name = DEFAULT, is_visited = false WHERE NOT cdc_internal.is_original();
    UPDATE cdc_internal.reader_post SET failures = 0;
$$;

/* Makes a request for each table that has stopped.  The publisher then fits it, and its report ends the gap. */
CREATE FUNCTION cdc_internal.request_resumption() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO cdc_internal.requests (origin)
    SELECT origin FROM cdc_internal.shadows JOIN cdc_internal.sources s USING (relation)
    WHERE serial > 0 AND (trouble IS NOT NULL OR EXISTS (SELECT FROM cdc_internal.instances
                                                         WHERE source_id = s.id AND cdc_internal.is_in_gap(id)));
    IF NOT FOUND THEN
        RAISE NOTICE 'capture is running, and no capture instance has stopped';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.await_resumption() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    WHILE (SELECT is_restarting FROM cdc_internal.log_reader) AND cdc_internal.has_remote_reader() LOOP
        PERFORM cdc_internal.refuse_not_running() FROM cdc_internal.reader_post WHERE failures > 2;
        PERFORM pg_sleep(0.02);
    END LOOP;
    IF (SELECT is_restarting FROM cdc_internal.log_reader)
       OR NOT (SELECT cdc_internal.await_capture(NULL, grace => '0')) THEN
        RAISE NOTICE 'capture goes on when a log reader next runs';
        RETURN;
    END IF;
    PERFORM cdc_internal.raise_refusal(r) FROM cdc_internal.requests r WHERE is_refused;
    PERFORM cdc_internal.require_on_publisher(relation) FROM cdc_internal.shadows
    WHERE serial > 0 AND trouble IS NOT NULL;
END $$;

CREATE PROCEDURE cdc.forget_publishers()
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(cdc_internal.caller(), 'forget a publisher');
    DELETE FROM cdc_internal.former_publishers;
END $$;
COMMENT ON PROCEDURE cdc.forget_publishers IS
    'no longer tries to remove what cdc.disable_db() had to leave on remote publishers';

CREATE FUNCTION cdc_internal.await_removal() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    started timestamptz := clock_timestamp();
    remains record;
BEGIN
    PERFORM cdc_internal.ask() FROM cdc_internal.former_publishers;
    WHILE EXISTS (SELECT FROM cdc_internal.former_publishers WHERE problem IS NULL) AND cdc_internal.has_remote_reader()
          AND clock_timestamp() - started < '1 min' LOOP
        PERFORM pg_sleep(0.02);
    END LOOP;
    FOR remains IN SELECT (cdc_internal.leftovers_on(f)).* FROM cdc_internal.former_publishers f LOOP
        RAISE WARNING 'objects of pg_cdc are left on the publisher'
            USING DETAIL = remains.problem, HINT = remains.advice;
    END LOOP;
END $$;
