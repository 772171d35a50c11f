/* The two jobs.  "capture" is the log reader, and "cleanup" one retention for all instances. */

/* At most one row.  Its retention, in minutes, is given to new instances; NULL keeps all. */
CREATE TABLE sys.cdc_cleanup_job (is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row), retention bigint);
SELECT pg_extension_config_dump('sys.cdc_cleanup_job', '');

CREATE VIEW cdc.cdc_jobs AS
    SELECT oid AS database_id, job_type, md5(oid::text || job_type)::uuid AS job_id,
           NULL::integer AS maxtrans, NULL::integer AS maxscans,
           (job_type = 'capture')::integer AS continuous, 0::bigint AS pollinginterval,
           CASE WHEN job_type = 'capture' THEN NULL WHEN is_only_row THEN retention ELSE 4320 END AS retention,
           NULL::bigint AS threshold
    FROM pg_database, unnest('{capture, cleanup}'::text[]) job_type LEFT JOIN sys.cdc_cleanup_job ON true
    WHERE datname = current_database() AND cdc.is_enabled();

CREATE FUNCTION sys.sp_cdc_help_jobs()
RETURNS TABLE (job_id uuid, job_type text, job_name text, maxtrans integer, maxscans integer, continuous integer,
               pollinginterval bigint, retention bigint, threshold bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT job_id, job_type, format('cdc.%s_%s', current_database(), job_type), maxtrans, maxscans, continuous,
           pollinginterval, retention, threshold FROM cdc.cdc_jobs;
END;

CREATE FUNCTION sys.cdc_is_capture_job(job_type text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(cdc_internal.caller(), 'change a job');
    IF (lower(rtrim(job_type)) IN ('capture', 'cleanup')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('unknown job_type %L', job_type), HINT = 'Use ''capture'' or ''cleanup''.';
    END IF;
    RETURN lower(rtrim(job_type)) = 'capture';
END $$;

CREATE PROCEDURE sys.cdc_set_retention(minutes bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance text;
BEGIN
    IF minutes NOT BETWEEN 1 AND 52594800 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('retention must be 1 to 52594800 minutes, not %s', minutes);
    END IF;
    INSERT INTO sys.cdc_cleanup_job VALUES (true, minutes) ON CONFLICT (is_only_row) DO UPDATE SET retention = minutes;
    FOR instance IN SELECT capture_instance FROM cdc.capture_instances LOOP
        CALL cdc.alter_capture(instance, retention => minutes * interval '1 minute');
    END LOOP;
END $$;

CREATE PROCEDURE sys.sp_cdc_change_job(
    job_type text DEFAULT 'capture', maxtrans integer DEFAULT NULL, maxscans integer DEFAULT NULL,
    continuous integer DEFAULT NULL,
    pollinginterval bigint DEFAULT NULL, retention bigint DEFAULT NULL, threshold bigint DEFAULT NULL)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    scan_settings integer := num_nonnulls(maxtrans, maxscans, continuous, pollinginterval);
BEGIN
    IF (CASE WHEN sys.cdc_is_capture_job(job_type) THEN num_nonnulls(retention, threshold) ELSE scan_settings END) > 0
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('a setting does not belong to job_type %L', job_type),
            HINT = 'retention and threshold belong to ''cleanup'', and the others to ''capture''.';
    ELSIF scan_settings > 0 OR threshold IS NOT NULL THEN
        RAISE NOTICE 'maxtrans, maxscans, continuous, pollinginterval and threshold have no effect'
            USING DETAIL = 'The log reader wakes at each commit, and cleanup drops whole tables.';
    END IF;
    IF retention IS NOT NULL THEN
        CALL sys.cdc_set_retention(retention);
    END IF;
END $$;

CREATE PROCEDURE sys.sp_cdc_start_job(job_type text DEFAULT 'capture')
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF sys.cdc_is_capture_job(job_type) THEN
        CALL cdc.resume_capture();
    ELSE
        CALL cdc.cleanup();
    END IF;
END $$;

CREATE PROCEDURE sys.sp_cdc_stop_job(job_type text DEFAULT 'capture')
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF sys.cdc_is_capture_job(job_type) THEN
        CALL cdc.pause_capture();
    ELSE
        RAISE NOTICE 'cleanup has no long run to stop' USING HINT = 'sys.sp_cdc_drop_job(''cleanup'') turns it off.';
    END IF;
END $$;

CREATE PROCEDURE sys.sp_cdc_add_job(
    job_type text, start_job integer DEFAULT 1, maxtrans integer DEFAULT NULL, maxscans integer DEFAULT NULL,
    continuous integer DEFAULT NULL, pollinginterval bigint DEFAULT NULL, retention bigint DEFAULT NULL,
    threshold bigint DEFAULT NULL)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    CALL sys.sp_cdc_change_job(job_type, maxtrans, maxscans, continuous, pollinginterval,
                               CASE WHEN sys.cdc_is_capture_job(job_type) THEN retention
                                    ELSE coalesce(retention, 4320) END, threshold);
    IF sys.cdc_bit('start_job', start_job) THEN
        CALL sys.sp_cdc_start_job(job_type);
    END IF;
END $$;

CREATE PROCEDURE sys.sp_cdc_drop_job(job_type text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF sys.cdc_is_capture_job(job_type) THEN
        CALL cdc.pause_capture();
    ELSE
        CALL sys.cdc_set_retention(NULL);
    END IF;
END $$;

/* Captures all that has committed, also while the capture job is stopped.  That takes commits, and so no SET clause. */
CREATE PROCEDURE sys.sp_cdc_scan(
    maxtrans integer DEFAULT 500, maxscans integer DEFAULT 10, continuous integer DEFAULT 0,
    pollinginterval bigint DEFAULT 0)
LANGUAGE plpgsql AS $$
DECLARE
    was_paused boolean := (SELECT state OPERATOR(pg_catalog.=) 'paused' FROM cdc.capture_status);
BEGIN
    IF was_paused THEN
        CALL cdc.resume_capture();
        COMMIT;
    END IF;
    PERFORM cdc.wait_for_capture();
    IF was_paused AND NOT sys.cdc_bit('continuous', continuous) THEN
        CALL cdc.pause_capture();
    END IF;
END $$;
