/*
 * Steps of the server's clock.  The system's monotonic clock tells them from the passing of time.
 *
 * Commit times in history never fall (extension/src/ingest/dating.rs), so that a time names one point of it.  While the
 * clock is set back they stand still.  When it is set forward they follow, but the step does not count towards the age
 * of anything.  If the clock then comes back into the stretch that it skipped, the step was a mistake, and we take it
 * out of the times that were stored meanwhile.  A start of the server counts as such a step, of unknown size.
 */

/* How far the clock has been set since the log reader last looked. */
CREATE FUNCTION cdc_internal.unrecorded_step() RETURNS interval
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN step NOT BETWEEN '-1 s' AND '1 s' THEN step ELSE '0' END
    FROM (SELECT make_interval(secs => cdc_internal.clock_offset()) - coalesce(sum(step), '0')
          FROM cdc_internal.clock_steps WHERE server_started = pg_postmaster_start_time()) since(step)
$$;

/*
 * Takes a moment that is some interval before now, and moves it back by the clock's forward steps since.  All that was
 * stored before the result is then really that old.
 */
CREATE FUNCTION cdc_internal.discount_clock_steps(moment timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT moment - greatest(unrecorded, '0')
           - (SELECT coalesce(sum(step), '0') FROM cdc_internal.clock_steps
              WHERE step > '0' AND seen_at + unrecorded > moment)
    FROM cdc_internal.unrecorded_step() unrecorded
$$;

/* Whether an age by the clock is really more than a limit. */
CREATE FUNCTION cdc_internal.exceeds(age interval, age_limit interval) RETURNS boolean
LANGUAGE sql STABLE
RETURN CASE WHEN age > age_limit THEN now() - age < cdc_internal.discount_clock_steps(now() - age_limit) ELSE false END;

/* Moves the stored times that lie in the future back by a step, keeping their order. */
CREATE FUNCTION cdc_internal.take_back_times(present timestamptz, step interval) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    earliest timestamptz := (SELECT max(commit_time) FROM cdc_internal.transactions WHERE commit_time <= present);
    stored   record;
BEGIN
    FOR stored IN
        SELECT * FROM (VALUES ('transactions', 'commit_time'), ('positions', 'max_commit_time'),
                              ('ddl_history', 'commit_time'), ('low_marks', 'min_time'), ('gaps', 'from_time'),
                              ('gaps', 'to_time'), ('queue', 'stored_at')) times(relation, name)
    LOOP
        EXECUTE format('UPDATE cdc_internal.%I SET %2$I = least(greatest(%2$I + $2, $3), $1) WHERE %2$I > $1',
                       stored.relation, stored.name)
        USING present, step, earliest;
    END LOOP;
    UPDATE cdc_internal.clock_steps SET skipped_from = NULL, set_back_from = NULL
    WHERE greatest(shown, set_back_from) > present;
END $$;

/* Records a step, if there was one.  The log reader calls this before cleanup, and before a batch after a step. */
CREATE FUNCTION cdc_internal.watch_clock() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := pg_postmaster_start_time();
    moved   interval := cdc_internal.unrecorded_step();
    present timestamptz := clock_timestamp();
BEGIN
    IF NOT EXISTS (SELECT FROM cdc_internal.clock_steps WHERE server_started = started) THEN
        INSERT INTO cdc_internal.clock_steps
        SELECT started, started, '0', started, max(commit_time)
        FROM cdc_internal.commit_times WHERE commit_time < started;
    ELSIF moved = '0' THEN
        RETURN;
    END IF;
    IF moved <> '0' THEN
        UPDATE cdc_internal.clock_steps SET seen_at = seen_at + moved;
        INSERT INTO cdc_internal.clock_steps
        SELECT started, present, moved, present,
               CASE WHEN moved > '0' THEN greatest(present - moved, max(set_back_from)) END,
               CASE WHEN moved < '0' THEN present - moved END
        FROM cdc_internal.clock_steps;
    END IF;
    IF EXISTS (SELECT FROM cdc_internal.clock_steps WHERE skipped_from <= present AND present < shown) THEN
        PERFORM cdc_internal.take_back_times(present, least(moved, '0'));
    END IF;
END $$;

/* What ingest dates commits by, in microseconds since 2000. */
CREATE FUNCTION cdc_internal.clock_state() RETURNS jsonb
LANGUAGE sql AS $$
    SELECT cdc_internal.watch_clock();
    SELECT jsonb_object_agg(name, (extract(epoch FROM moment - timestamptz '2000-01-01 UTC') * 1000000)::bigint)
    FROM (VALUES ('last', (SELECT max_commit_time FROM cdc_internal.position)),
                 ('set_back_from', (SELECT max(set_back_from) FROM cdc_internal.clock_steps))) times(name, moment);
$$;
