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

/*
 * Whether we are enabled, and in the very database, cluster and timeline where that was done.  A promoted standby
 * counts too if it has kept a copy of the slot: it has our position by the same WAL that it has the changes by, so
 * nothing lies between the two.
 */
CREATE FUNCTION cdc_internal.is_original() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM cdc_internal.log_reader r JOIN cdc_internal.here h USING (system_identifier, database, installation)
        WHERE r.timeline = h.timeline OR h.timeline IS NOT NULL AND EXISTS (
            SELECT FROM pg_replication_slots s
            WHERE slot_name = cdc_internal.slot_name() AND to_jsonb(s) @> '{"synced": true}'));
END $$;

/* Whether we follow DDL and capture here.  In a copy of the database, and in the midst of a restart, we do nothing. */
CREATE FUNCTION cdc_internal.is_at_home() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN cdc_internal.is_original() AND NOT (SELECT is_restarting FROM cdc_internal.log_reader);
END $$;

/* Why the WAL after our position is not available, or NULL.  None of these conditions passes by itself. */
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
        ELSE cdc_internal.slot_fault(cdc_internal.slot_name(), slot, read_lsn)
    END;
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
    SELECT is_decoding AND is_there, NULL,
           CASE WHEN clock_timestamp() - caught_up_at > '2 s' THEN clock_timestamp() - caught_up_at ELSE '0' END,
           failures, last_failure, advice
    FROM cdc_internal.reader_post, cdc_internal.has_remote_reader() is_there WHERE cdc_internal.is_remote()
$$;

/* Why the log reader makes no progress.  Its own error can hold a user's value, so only a superuser is shown that. */
CREATE FUNCTION cdc_internal.why_not_reading(OUT detail text, OUT hint text)
LANGUAGE plpgsql AS $$
DECLARE
    reader record := cdc_internal.reader();
    shown  boolean := (SELECT rolsuper FROM pg_roles WHERE rolname = session_user);
BEGIN
    IF (SELECT is_paused FROM cdc_internal.log_reader) THEN
        detail := 'Capture is paused.';
        hint := 'CALL cdc.resume_capture() resumes it.';
    ELSIF cdc_internal.is_remote() AND NOT cdc_internal.has_remote_reader() THEN
        detail := concat('No log reader is running.', CASE
            WHEN reader.failures > 0 AND shown THEN '  The last one failed: ' || reader.last_failure || '.' END);
        hint := format('Start one: pgcdc log-reader --dbname=%s', cdc_internal.shell_word(current_database()));
    ELSIF reader.failures > 0 THEN
        detail := format('The log reader has failed: %s.',
                         CASE WHEN shown THEN reader.last_failure ELSE 'a superuser is shown why' END);
        hint := coalesce(reader.advice, 'It is restarted by itself; the server''s log has the details.');
    ELSIF EXISTS (SELECT FROM cdc_internal.requests WHERE problem IS NOT NULL) THEN
        SELECT problem, advice INTO detail, hint FROM cdc_internal.requests
        WHERE problem IS NOT NULL ORDER BY id LIMIT 1;
    ELSE
        detail := 'The log reader is behind.';
        hint := 'Allow it more time.';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.refuse_not_running() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    why record := cdc_internal.why_not_reading();
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'capture is not running', DETAIL = why.detail, HINT = why.hint;
END $$;
