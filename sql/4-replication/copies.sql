/* The record of bulk copies: those of pgcdc copy -d, and subscriptions' snapshots. */

/* Records a copy.  We keep the last ten thousand of each role, so that nobody can push out another's. */
CREATE FUNCTION cdc_internal.log_copy(caller cdc_internal.caller, subscription text, report jsonb) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.copy_runs (copied_by, subscription, source, destination, mode, engine, reason,
                                        parts, rows, rejected, bytes, duration, error_sqlstate)
    SELECT caller::oid, log_copy.subscription, left(source, 1000), left(destination, 1000), left(mode, 10),
           left(engine, 10), left(reason, 1000), parts, rows, rejected, bytes,
           make_interval(secs => least(greatest(seconds, 0), 1e9)), left(sqlstate, 5)
    FROM jsonb_to_record(report) AS r(source text, destination text, mode text, engine text, reason text, parts bigint,
                                      rows bigint, rejected bigint, bytes bigint, seconds float8, sqlstate text);

    DELETE FROM cdc_internal.copy_runs WHERE id = ANY (ARRAY(
        SELECT id FROM cdc_internal.copy_runs WHERE copied_by = caller::oid AND id <= (
            SELECT id FROM cdc_internal.copy_runs WHERE copied_by = caller::oid ORDER BY id DESC OFFSET 10000 LIMIT 1)
        FOR UPDATE SKIP LOCKED));
$$;

CREATE FUNCTION cdc_internal.record_copy(caller cdc_internal.caller, report jsonb) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.check_other_publications();
    SELECT cdc_internal.log_copy(caller, NULL, report);
$$;
