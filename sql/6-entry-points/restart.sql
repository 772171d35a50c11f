/*
 * Going on after changes were lost.
 *
 * Where the WAL after our position is not available, every instance gets a gap, and publication and slot are made
 * anew.  Like enable_db, that takes several transactions; is_restarting keeps all else idle between them, and
 * makes the next call start over.  Where the log reader is well, only the instances that stopped by themselves
 * are started again.  Either way a gap ends where the log reader meets the route that "resumes".
 */

/* The first step of a restart.  Where there is no fault, it does nothing and returns false. */
CREATE FUNCTION cdc_internal.abandon_stream() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    fault text;
BEGIN
    PERFORM cdc_internal.require_enabled(), cdc_internal.require_logical_decoding();
    LOCK TABLE cdc_internal.log_reader IN SHARE UPDATE EXCLUSIVE MODE;
    fault := cdc_internal.fault();
    IF fault IS NULL THEN
        RETURN false;
    END IF;
    LOCK TABLE cdc_internal.log_reader IN EXCLUSIVE MODE;
    PERFORM cdc_internal.hold_reader(), cdc_internal.check_references(true);

    UPDATE cdc_internal.published_schemas SET schema = (SELECT oid FROM pg_namespace WHERE nspname = name)
    WHERE NOT cdc_internal.is_original();
    UPDATE cdc_internal.log_reader SET is_restarting = true, is_paused = false;
    INSERT INTO cdc_internal.gaps (instance_id, from_lsn, from_time, reason)
    SELECT instance_id, greatest(max_lsn + 1, min_lsn), greatest(max_commit_time, min_time), fault
    FROM cdc_internal.low_marks, cdc_internal.position
    WHERE NOT cdc_internal.is_in_gap(instance_id)
      AND NOT EXISTS (SELECT FROM cdc_internal.ddl_history h WHERE h.instance_id = low_marks.instance_id AND is_drop);
    UPDATE cdc_internal.transactions SET was_unsettled = false WHERE was_unsettled;
    DELETE FROM cdc_internal.routes;
    DELETE FROM cdc_internal.queue;
    PERFORM cdc_internal.expire(id, 'Capture was restarted after a gap.  ' || fault) FROM cdc_internal.subscriptions;

    IF cdc_internal.is_remote() THEN
        PERFORM cdc_internal.abandon_publisher();
    ELSE
        DROP PUBLICATION IF EXISTS pg_cdc;
        PERFORM cdc_internal.create_own_publication();
    END IF;
    RETURN true;
END $$;

/*
 * A restored table has its columns in their order, but numbered without holes.  They are found by name, or by place
 * if they have been renamed since.  follow_source() drops those that are not found.
 */
CREATE FUNCTION cdc_internal.renumber_columns(source cdc_internal.sources) RETURNS void
LANGUAGE sql AS $$
    WITH was AS (SELECT *, row_number() OVER (ORDER BY number) AS place
                 FROM cdc_internal.columns_of(source.description)),
    now AS (SELECT * FROM cdc_internal.columns_of(cdc_internal.describe(source.relation))),
    found AS (
        SELECT was.name AS former_name, now.name, now.number FROM was JOIN now
        ON now.name = was.name
           OR (now.number, now.type_name) = (was.place, was.type_name)
              AND now.name NOT IN (SELECT name FROM was) AND was.name NOT IN (SELECT name FROM now)),
    articles AS (
        UPDATE cdc_internal.articles
        SET filter_tree = NULL,
            columns = CASE WHEN columns IS NOT NULL
                           THEN ARRAY(SELECT name FROM found WHERE former_name = ANY (columns)) END
        WHERE source_id = source.id),
    instances AS (
        UPDATE cdc_internal.instances
        SET excluded = excluded || ARRAY(SELECT name FROM found
                                         WHERE former_name = ANY (excluded) AND name <> ALL (excluded))
        WHERE source_id = source.id RETURNING id)
    UPDATE cdc_internal.instance_columns c
    SET number = coalesce((SELECT number FROM found WHERE former_name = c.name), -1)
    WHERE instance_id IN (TABLE instances) AND number IS NOT NULL;
    UPDATE cdc_internal.sources SET description = coalesce(cdc_internal.describe(relation), description)
    WHERE id = source.id;
$$;

CREATE FUNCTION cdc_internal.resume_sources(source_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_tables(
        coalesce(array_agg(t.relation), '{}'), array_agg(t.relation) FILTER (WHERE is_leaf AND relreplident <> 'f'
                                                                         AND cdc_internal.needs_old_rows(t.relation)))
    FROM cdc_internal.sources s CROSS JOIN cdc_internal.tree(s.relation) t JOIN pg_class c ON c.oid = t.relation
    WHERE s.id = ANY (source_ids);
    PERFORM cdc_internal.follow_source(id, 'CALL cdc.restart_capture()') FROM unnest(source_ids) id;
    PERFORM cdc_internal.settle_new_use(id, '{"resumes": true}') FROM cdc_internal.sources WHERE id = ANY (source_ids);
END $$;

/* The last step, once there is a slot again. */
CREATE FUNCTION cdc_internal.resume_stream() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    start pg_lsn := (SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = cdc_internal.slot_name());
    was   cdc_internal.log_reader;
BEGIN
    LOCK TABLE cdc_internal.log_reader IN EXCLUSIVE MODE;
    PERFORM cdc_internal.hold_reader();
    SELECT * INTO was FROM cdc_internal.log_reader WHERE is_restarting;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    PERFORM cdc_internal.start_at_new_slot(start);
    IF was.installation <> (SELECT installation FROM cdc_internal.here) THEN
        PERFORM cdc_internal.renumber_columns(s) FROM cdc_internal.sources s;
    END IF;

    PERFORM cdc_internal.resume_sources(ARRAY(SELECT id FROM cdc_internal.sources));
    PERFORM cdc_internal.follow_schemas();
END $$;

CREATE FUNCTION cdc_internal.resume_stopped() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stopped integer[];
BEGIN
    PERFORM cdc.wait_for_capture();
    stopped :=
        ARRAY(SELECT id FROM cdc_internal.sources s WHERE cdc_internal.is_outdated(s) OR cdc_internal.lacks_old_rows(id)
              UNION SELECT source_id FROM cdc_internal.instances
                    WHERE source_id IS NOT NULL AND cdc_internal.is_in_gap(id));
    IF stopped = '{}' THEN
        RAISE NOTICE 'capture is running, and no capture instance has stopped';
    END IF;
    PERFORM cdc_internal.call_for_copies(cdc_internal.hold_source(s.id),
                                         'it was changed while pg_cdc''s event triggers did not fire')
    FROM cdc_internal.sources s
    WHERE s.id = ANY (stopped) AND cdc_internal.is_published(s.id) AND cdc_internal.is_outdated(s);
    PERFORM cdc_internal.resume_sources(stopped);
    PERFORM cdc_internal.follow_schemas();
END $$;

CREATE PROCEDURE cdc.restart_capture()
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(cdc_internal.caller(), 'restart capture');
    PERFORM cdc_internal.require_alone('cdc.restart_capture()', cdc_internal.may_commit());
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    IF cdc_internal.is_remote() THEN
        PERFORM cdc_internal.request_resumption() WHERE NOT cdc_internal.abandon_stream();
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        PERFORM cdc_internal.await_resumption();
        RETURN;
    ELSIF cdc_internal.abandon_stream() THEN
        COMMIT;
        PERFORM cdc_internal.drop_slot();
        PERFORM cdc_internal.create_slot();
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        PERFORM cdc_internal.resume_stream();
    ELSE
        PERFORM cdc_internal.resume_stopped();
    END IF;
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    PERFORM cdc_internal.await_reader();
    PERFORM cdc.wait_for_capture();
END $$;
COMMENT ON PROCEDURE cdc.restart_capture IS 'records what was lost as a gap, and goes on capturing';
