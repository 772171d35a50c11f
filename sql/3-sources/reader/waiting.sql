/*
 * Waiting until capture has caught up.
 *
 * For a local publisher we flush the WAL, and wait until the log reader is that far.  For a remote one, the waiter
 * cannot commit a request, so it puts a numbered question in shared memory.  The log reader then carries out the
 * requests, looks at the catalog, has the publisher flush its WAL, and answers once it has read that far.
 */

CREATE FUNCTION cdc_internal.put_question() RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    IF cdc_internal.is_locked_for_writing('cdc_internal.requests'::regclass) THEN
        RAISE active_sql_transaction USING
            MESSAGE = 'cannot wait for a remote publisher in a transaction that has made calls for it',
            HINT = 'Commit first.';
    END IF;
    RETURN cdc_internal.ask();
END $$;

CREATE FUNCTION cdc_internal.is_answered(question bigint) RETURNS boolean
LANGUAGE sql STRICT
RETURN EXISTS (SELECT FROM cdc_internal.reader_post WHERE answered BETWEEN question AND cdc_internal.last_question());

/*
 * Waits until all that has committed is captured.  It returns false where a remote publisher has had no log reader for
 * "grace".  The target is the WAL's insert position, because the write position misses asynchronous commits.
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
        target := '0/0'::pg_lsn + cdc_internal.flush_wal();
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
        ELSIF timeout IS NULL AND (reader.failures > failures + 2 OR (SELECT is_paused FROM cdc_internal.log_reader))
        THEN
            PERFORM cdc_internal.refuse_not_running();
        END IF;
        PERFORM pg_sleep(least(0.001 * round, 0.02));
    END LOOP;
    RETURN true;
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

/* Under snapshot => false a subscriber is taken to be where the distributor is, so that must first catch up. */
CREATE FUNCTION cdc_internal.catch_up_for_origin() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT cdc_internal.is_remote() THEN
        RETURN;
    ELSIF NOT cdc_internal.await_capture(NULL, grace => '0') THEN
        PERFORM cdc_internal.refuse_not_running() FROM cdc_internal.requests;
        RAISE NOTICE 'no log reader is running, so the subscriber is taken to be where the last one stopped';
    END IF;
    PERFORM cdc_internal.raise_refusal(r) FROM cdc_internal.requests r WHERE is_refused;
END $$;
