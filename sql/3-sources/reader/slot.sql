/*
 * The slot: making it, marking it for failover, dropping it, and going on in another.
 *
 * With that mark, a standby keeps a copy of the slot, and is_original() holds once it is promoted.  The copy must not
 * be ahead of the standby's stored position, and no one should have been given what the standby lacks.  So the decoder
 * waits for the standbys of synchronized_standby_slots before it decodes and before it confirms
 * (extension/src/postgres/decoding.rs).
 */

/* Gives the slot the mark that has been asked for, if there is a slot.  A remote log reader does that for its own. */
CREATE FUNCTION cdc_internal.fit_slot() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    wanted boolean := (SELECT failover FROM cdc_internal.log_reader);
BEGIN
    WHILE (SELECT (to_jsonb(s)->'failover')::boolean <> wanted FROM pg_replication_slots s
           WHERE slot_name = cdc_internal.slot_name()) LOOP
        PERFORM cdc_internal.stop_reader();
        BEGIN
            PERFORM cdc_internal.mark_for_failover(wanted);
        EXCEPTION WHEN object_in_use THEN
            PERFORM pg_sleep(0.01);
        END;
    END LOOP;
END $$;

/* Makes the slot.  That waits for every transaction that has written, in any database, so we name those. */
CREATE FUNCTION cdc_internal.create_slot() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    writers text;
BEGIN
    LOCK TABLE cdc_internal.log_reader IN SHARE UPDATE EXCLUSIVE MODE;
    IF EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = cdc_internal.slot_name()) THEN
        RETURN;
    ELSIF (SELECT count(*) FROM pg_replication_slots) >= current_setting('max_replication_slots')::integer THEN
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('no replication slot is free: max_replication_slots is %s',
                             current_setting('max_replication_slots')),
            HINT = 'Drop a slot that is not needed, or raise max_replication_slots and restart the server.';
    END IF;

    SELECT string_agg(writer, ', ') INTO writers FROM (
        SELECT format('process %s', pid) FROM pg_stat_activity WHERE backend_xid IS NOT NULL
        UNION ALL
        SELECT format('prepared transaction %L', gid) FROM pg_prepared_xacts) running(writer);
    IF writers IS NOT NULL THEN
        RAISE NOTICE 'waiting for open transactions to end: %', writers;
    END IF;
    PERFORM pg_create_logical_replication_slot(cdc_internal.slot_name(), 'pgoutput');
    PERFORM cdc_internal.fit_slot();
END $$;

/* Waits until the log reader has started.  Its first act is to store its position, which makes the database enabled. */
CREATE FUNCTION cdc_internal.await_reader() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    started timestamptz := clock_timestamp();
    reader  record;
BEGIN
    PERFORM cdc_internal.wake_launcher();
    LOOP
        reader := cdc_internal.reader();
        EXIT WHEN reader.is_decoding;
        IF reader.failures > 3 THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('the log reader could not start: %s', reader.last_failure),
                HINT = coalesce(reader.advice, 'The server''s log has the details.');
        ELSIF reader.failures IS NULL AND clock_timestamp() - started > '5 s' THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = 'the pg_cdc launcher is not running',
                HINT = 'It takes a background worker: raise max_worker_processes, and restart the server.';
        END IF;
        PERFORM pg_sleep(0.005);
    END LOOP;
END $$;

/* Frees the slot and the workers.  The launcher may start another before it sees that the slot is gone. */
CREATE FUNCTION cdc_internal.drop_slot() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    FOR attempt IN 1 .. 2147483647 LOOP
        PERFORM cdc_internal.stop_reader();
        BEGIN
            PERFORM pg_drop_replication_slot(cdc_internal.slot_name())
            FROM pg_replication_slots WHERE slot_name = cdc_internal.slot_name();
            PERFORM cdc_internal.wake_launcher();
            EXIT WHEN cdc_internal.reader_report() IS NULL;
        EXCEPTION WHEN object_in_use OR undefined_object THEN
            IF attempt = 100 THEN
                RAISE NOTICE 'waiting for the slot: %', SQLERRM;
            END IF;
        END;
        PERFORM pg_sleep(0.01);
    END LOOP;
END $$;
