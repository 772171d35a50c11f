/* Whether the log reader can go on from where it stands. */

/* The launcher finds enabled databases by this name, and a restored copy never finds its original's slot. */
CREATE FUNCTION cdc_internal.slot_name() RETURNS name
LANGUAGE sql STABLE
RETURN (SELECT 'pg_cdc_' || oid::text FROM pg_database WHERE datname = current_database());

CREATE VIEW cdc_internal.here AS
    SELECT (pg_control_system()).system_identifier,
           CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END AS timeline,
           oid AS database,
           (SELECT oid FROM pg_extension WHERE extname = 'pg_cdc') AS installation
    FROM pg_database WHERE datname = current_database();

/* Enabled, and in the very database, cluster and timeline where that was done. */
CREATE FUNCTION cdc_internal.is_original() RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM cdc_internal.log_reader JOIN cdc_internal.here USING (system_identifier, timeline, database, installation));

/* Elsewhere, and in the midst of a restart, we stay inert. */
CREATE FUNCTION cdc_internal.is_at_home() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN cdc_internal.is_original() AND NOT (SELECT is_restarting FROM cdc_internal.log_reader);
END $$;

/* Why the log after our position cannot be had, or NULL.  None of these conditions mends itself. */
CREATE FUNCTION cdc_internal.fault() RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    -- The position moves before the slot does.  So it is read after the slot, and not under the caller's snapshot.
    slot     pg_replication_slots := (SELECT s FROM pg_replication_slots s WHERE slot_name = cdc_internal.slot_name());
    read_lsn pg_lsn := cdc_internal.run_at_latest_snapshot('SELECT read_lsn FROM cdc_internal.position');
BEGIN
    RETURN CASE
        WHEN (SELECT is_restarting FROM cdc_internal.log_reader)
            THEN 'A call of cdc.restart_capture() has not finished.'
        WHEN NOT cdc_internal.is_at_home()
            THEN 'This database is a copy, or was restored, upgraded or promoted, since it was enabled.'
        WHEN cdc_internal.is_remote()
            THEN (SELECT fault FROM cdc_internal.publisher)
        WHEN slot.slot_name IS NULL
            THEN format('Replication slot %s has been dropped.', cdc_internal.slot_name())
        WHEN slot.wal_status = 'lost'
            THEN format('Replication slot %s has lost log that it needs; see max_slot_wal_keep_size.', slot.slot_name)
        WHEN slot.confirmed_flush_lsn > read_lsn
            THEN format('Replication slot %s has been moved past changes that were not captured.', slot.slot_name)
    END;
END $$;

CREATE FUNCTION cdc_internal.require_preloaded() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT cdc_internal.is_preloaded() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pg_cdc is not in shared_preload_libraries',
            HINT = 'Add pg_cdc to shared_preload_libraries in postgresql.conf, and restart the server.';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.require_enabled() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM cdc_internal.position) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('pg_cdc is not enabled in database "%s"', current_database()),
            HINT = 'A superuser enables it with CALL cdc.enable_db().';
    END IF;
END $$;

/* What is written from now on can be captured. */
CREATE FUNCTION cdc_internal.require_capture() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fault text;
BEGIN
    PERFORM cdc_internal.require_enabled();
    PERFORM cdc_internal.require_preloaded();
    fault := cdc_internal.fault();
    IF fault IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'capture cannot go on in this database',
            DETAIL = fault,
            HINT = 'History up to cdc.get_max_lsn() is still readable.  '
                   'CALL cdc.restart_capture() records the gap and goes on.';
    END IF;
END $$;

/* The same for a transaction that declares something, which disable_db() must then wait for. */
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

/* What the log reader says of itself.  All NULL where the launcher does not know of this database. */
CREATE FUNCTION cdc_internal.reader(
    OUT is_decoding boolean, OUT captured_lsn pg_lsn, OUT lag interval,
    OUT failures integer, OUT last_failure text, OUT advice text)
LANGUAGE sql AS $$
    SELECT is_decoding, captured_lsn,
           CASE WHEN is_behind THEN greatest(clock_timestamp() - to_timestamp(behind_since / 1e6), '0') ELSE '0' END,
           failures, last_failure, advice
    FROM json_to_record(cdc_internal.reader_report()::json) AS report(
        is_decoding boolean, captured_lsn pg_lsn, is_behind boolean, behind_since bigint,
        failures integer, last_failure text, advice text)
    WHERE NOT cdc_internal.is_remote()
    UNION ALL
    SELECT is_decoding AND is_there, NULL, CASE WHEN clock_timestamp() - caught_up_at > '2 s' THEN clock_timestamp() - caught_up_at ELSE '0' END,
           failures, last_failure, advice
    FROM cdc_internal.reader_post, cdc_internal.has_remote_reader() is_there WHERE cdc_internal.is_remote()
$$;

