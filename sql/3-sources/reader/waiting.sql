/*
 * Waiting for a remote publisher.  The waiter cannot commit, so it puts its question in shared memory.  The log reader
 * then carries out the requests, looks at the catalog, has the publisher flush its log, and answers once it has read that far.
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

/* Under snapshot => false, a subscriber is taken to be where the distributor is. */
CREATE FUNCTION cdc_internal.catch_up_for_origin() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT cdc_internal.await_capture(NULL, grace => '0') THEN
        PERFORM cdc_internal.refuse_not_running() FROM cdc_internal.requests;
        RAISE NOTICE 'no log reader is running, so the subscriber is taken to be where the last one stopped';
    END IF;
    PERFORM cdc_internal.raise_refusal(r) FROM cdc_internal.requests r WHERE is_refused;
END $$;
