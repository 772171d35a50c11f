/* Pausing the log reader, and waiting for it. */

/* Waits for the batch that is being stored, and keeps the next from starting until this transaction ends. */
CREATE FUNCTION cdc_internal.hold_reader() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE cdc_internal.positions IN EXCLUSIVE MODE;
END $$;

CREATE FUNCTION cdc_internal.set_paused(caller cdc_internal.caller, paused boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'pause or resume capture');
    PERFORM cdc_internal.require_enabled();
    PERFORM cdc_internal.hold_reader();
    UPDATE cdc_internal.log_reader SET is_paused = paused;
END $$;

CREATE PROCEDURE cdc.pause_capture()
BEGIN ATOMIC
    SELECT cdc_internal.set_paused(cdc_internal.caller(), true);
END;
COMMENT ON PROCEDURE cdc.pause_capture IS 'stops the log reader; the server keeps the log until it is resumed';

CREATE PROCEDURE cdc.resume_capture()
BEGIN ATOMIC
    SELECT cdc_internal.set_paused(cdc_internal.caller(), false);
END;
COMMENT ON PROCEDURE cdc.resume_capture IS 'lets the log reader go on from where it was paused';

/* A name in a command that someone is to paste into a shell. */
CREATE FUNCTION cdc_internal.shell_word(word text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN word ~ '^[[:alnum:]_][[:alnum:]_.-]*$' THEN word ELSE '''' || replace(word, '''', $$'\''$$) || '''' END;

/* The reason why a log reader is not getting anywhere.  Its own error can hold a user's value. */
CREATE FUNCTION cdc_internal.why_not_reading(OUT detail text, OUT hint text)
LANGUAGE plpgsql AS $$
DECLARE
    reader record := cdc_internal.reader();
BEGIN
    IF (SELECT is_paused FROM cdc_internal.log_reader) THEN
        detail := 'Capture is paused.';
        hint := 'CALL cdc.resume_capture() resumes it.';
    ELSIF cdc_internal.is_remote() AND NOT cdc_internal.has_remote_reader() THEN
        detail := 'No log reader is running.' || coalesce('  The last one failed: ' || CASE
            WHEN reader.failures > 0 AND (SELECT rolsuper FROM pg_roles WHERE rolname = session_user) THEN reader.last_failure END || '.', '');
        hint := format('Start one: pgcdc log-reader --dbname=%s', cdc_internal.shell_word(current_database()));
    ELSIF reader.failures > 0 THEN
        detail := format('The log reader has failed: %s.', CASE
            WHEN (SELECT rolsuper FROM pg_roles WHERE rolname = session_user) THEN reader.last_failure
            ELSE 'a superuser is shown why' END);
        hint := coalesce(reader.advice, 'It is restarted by itself; the server''s log has the details.');
    ELSIF EXISTS (SELECT FROM cdc_internal.requests WHERE problem IS NOT NULL) THEN
        SELECT problem, advice INTO detail, hint FROM cdc_internal.requests WHERE problem IS NOT NULL ORDER BY id LIMIT 1;
    ELSE
        detail := 'The log reader is behind.';
        hint := 'Allow it more time.';
    END IF;
END $$;

/*
 * False where a remote publisher has had no log reader for "grace".  The log's insert position is the target, because
 * the write position misses asynchronous commits.
 */
CREATE FUNCTION cdc_internal.await_capture(timeout interval, grace interval) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    started  timestamptz := clock_timestamp();
    attended timestamptz := started;
    target   pg_lsn;
    question bigint;
    reader   record;
    failures integer;
    why      record;
BEGIN
    PERFORM cdc_internal.require_capture();
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE active_sql_transaction USING
            MESSAGE = format('cannot wait for capture in a %s transaction', current_setting('transaction_isolation')),
            DETAIL = 'Its snapshot would not show what is captured meanwhile.',
            HINT = 'Wait in a READ COMMITTED transaction first.';
    ELSIF cdc_internal.is_locked_for_ddl('cdc_internal.positions'::regclass) THEN
        RAISE active_sql_transaction USING
            MESSAGE = 'cannot wait for capture in a transaction that has paused or resumed it',
            HINT = 'Commit first.';
    END IF;

    IF cdc_internal.is_remote() THEN
        question := cdc_internal.put_question();
    ELSE
        target := '0/0'::pg_lsn + cdc_internal.flush_log();
    END IF;
    failures := coalesce((cdc_internal.reader()).failures, 0);
    FOR round IN 1 .. 2147483647 LOOP
        reader := cdc_internal.reader();
        EXIT WHEN reader.captured_lsn >= target OR cdc_internal.is_answered(question);

        IF round % 20 = 0 THEN
            PERFORM cdc_internal.require_capture();
        END IF;
        IF question IS NULL OR cdc_internal.has_remote_reader() THEN
            attended := clock_timestamp();
        ELSIF clock_timestamp() - attended >= grace THEN
            RETURN false;
        END IF;
        IF clock_timestamp() - started >= timeout THEN
            why := cdc_internal.why_not_reading();
            RAISE query_canceled USING MESSAGE = 'timed out waiting for capture', DETAIL = why.detail, HINT = why.hint;
        -- With no timeout, do not wait for what may never come.  One failure can be a passing one.
        ELSIF timeout IS NULL AND (reader.failures > failures + 2 OR (SELECT is_paused FROM cdc_internal.log_reader)) THEN
            PERFORM cdc_internal.refuse_not_running();
        END IF;
        PERFORM pg_sleep(least(0.001 * round, 0.02));
    END LOOP;
    RETURN true;
END $$;

CREATE FUNCTION cdc_internal.refuse_not_running() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    why record := cdc_internal.why_not_reading();
BEGIN
    RAISE object_not_in_prerequisite_state USING MESSAGE = 'capture is not running', DETAIL = why.detail, HINT = why.hint;
END $$;

CREATE FUNCTION cdc.wait_for_capture(timeout interval DEFAULT NULL) RETURNS pg_lsn
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT cdc_internal.await_capture(timeout, grace => CASE WHEN timeout IS NULL THEN interval '10 s' END) THEN
        PERFORM cdc_internal.refuse_not_running();
    END IF;
    PERFORM cdc_internal.raise_refusal(r) FROM cdc_internal.requests r WHERE is_refused;
    RETURN (SELECT max_lsn FROM cdc_internal.position);
END $$;
COMMENT ON FUNCTION cdc.wait_for_capture IS
    'waits until all that committed before the call is captured, and returns cdc.get_max_lsn()';
