/*
 * Disabling a database.  A transaction can lock only some thousand objects, so one with many tables goes in steps.
 * Each step leaves a state from which the next call goes on.  A publication may lack tables by then, so
 * is_disabling keeps anything new from being declared.
 */

/*
 * Releases 50 tables and 50 dropped ones, unless no more than that are left.  The first step makes sure that no later
 * one is refused.
 */
CREATE FUNCTION cdc_internal.release_some_sources(is_first boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    released integer[] := ARRAY(SELECT id FROM cdc_internal.sources ORDER BY id OFFSET 50 LIMIT 50);
    dropped  integer[] := ARRAY(SELECT instance_id FROM cdc_internal.dropped_tables OFFSET 50 LIMIT 50);
    instance cdc_internal.instances;
BEGIN
    IF released = '{}' AND dropped = '{}' THEN
        RETURN false;
    END IF;
    LOCK TABLE cdc_internal.log_reader IN EXCLUSIVE MODE;
    UPDATE cdc_internal.log_reader SET is_disabling = true WHERE NOT is_disabling;
    FOR instance IN SELECT * FROM cdc_internal.instances WHERE is_first AND source_id IS NOT NULL LOOP
        BEGIN
            PERFORM cdc_internal.drop_query_functions(instance);
            RAISE no_data_found;  -- undoes that, and lets go of its locks
        EXCEPTION WHEN no_data_found THEN
            CONTINUE;
        END;
    END LOOP;

    DELETE FROM cdc_internal.deliveries;
    DELETE FROM cdc_internal.subscriptions;
    DELETE FROM cdc_internal.published_schemas;
    PERFORM cdc_internal.wake_agents();
    PERFORM cdc_internal.forget_instances(dropped), cdc_internal.drop_sources(released);
    RETURN true;
END $$;

CREATE FUNCTION cdc_internal.drop_sources(source_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_sources(source_ids);
    PERFORM cdc_internal.drop_query_functions(i) FROM cdc_internal.instances i WHERE source_id = ANY (source_ids);
    DELETE FROM cdc_internal.instances WHERE source_id = ANY (source_ids);
    DELETE FROM cdc_internal.articles WHERE source_id = ANY (source_ids);
    PERFORM cdc_internal.release_sources(source_ids);
END $$;

/* Undoes the first step of enable_db, and all that has been declared and stored since.  Change tables stay for now. */
CREATE FUNCTION cdc_internal.forget_database() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET pg_cdc.is_own_ddl = on AS $$
BEGIN
    LOCK TABLE cdc_internal.log_reader IN EXCLUSIVE MODE;
    PERFORM cdc_internal.hold_reader();
    -- A copy of a distributor leaves the publisher to its original.
    INSERT INTO cdc_internal.former_publishers (slot_name, address, identity)
    SELECT slot_name, address, identity FROM cdc_internal.publisher WHERE is_visited AND cdc_internal.is_original();
    DELETE FROM cdc_internal.log_reader;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    -- History goes first: waiting for its readers must not keep the application's tables locked.
    TRUNCATE cdc_internal.routes, cdc_internal.transactions, cdc_internal.markers, cdc_internal.gaps,
             cdc_internal.ddl_history, cdc_internal.queue, cdc_internal.queue_ahead, cdc_internal.queued_tracers;
    DELETE FROM cdc_internal.low_marks;
    DELETE FROM cdc_internal.change_tables;  -- an old snapshot must miss the tables, not find that there are none
    DELETE FROM cdc_internal.positions;
    DELETE FROM cdc_internal.lsn_offsets;
    DELETE FROM cdc_internal.clock_steps;
    DELETE FROM cdc_internal.samples;  -- a monitor locks this before the queue, so TRUNCATE could deadlock

    DELETE FROM cdc_internal.clocks;
    DELETE FROM cdc_internal.peers;
    DELETE FROM cdc_internal.table_versions;
    DELETE FROM cdc_internal.row_versions;
    DELETE FROM cdc_internal.counterparts;
    DELETE FROM cdc_internal.capture_actions;
    DELETE FROM cdc_internal.consumers;
    DELETE FROM cdc_internal.deliveries;
    DELETE FROM cdc_internal.subscriptions;
    PERFORM cdc_internal.forget_instances(ARRAY(SELECT instance_id FROM cdc_internal.dropped_tables));
    PERFORM cdc_internal.drop_sources(ARRAY(SELECT id FROM cdc_internal.sources));
    PERFORM cdc_internal.drop_retired();
    DELETE FROM cdc_internal.publications;
    DELETE FROM cdc_internal.published_schemas;
    DELETE FROM cdc_internal.disabled_tables;
    DELETE FROM cdc_internal.requests;
    DELETE FROM cdc_internal.publisher;
    IF NOT FOUND THEN
        DROP PUBLICATION IF EXISTS pg_cdc;
    END IF;
    PERFORM cdc_internal.wake_agents();
END $$;

/*
 * Drops up to 200 change tables, row types and shadows that the catalog does not know of, and tells whether there may
 * be more.  A dump of the schema alone brings such too.  What a user's object needs stays, for its instance to take up.
 */
CREATE FUNCTION cdc_internal.drop_leftovers() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    leftover pg_class;
    dropped  integer := 0;
BEGIN
    FOR leftover IN
        SELECT * FROM pg_class
        WHERE (relnamespace = 'cdc_internal'::regnamespace AND relname ~ '^changes_\d+$'
               OR oid IN (SELECT cdc_internal.freed_change_tables())
               OR relnamespace = 'cdc'::regnamespace AND relname ~ '^(all_changes|net_changes|rows)_' AND relkind = 'c')
          AND NOT EXISTS (SELECT FROM cdc_internal.log_reader)
    LOOP
        IF leftover.relkind = 'r' THEN
            PERFORM cdc_internal.drop_change_table(to_regclass(format('cdc_internal.%I', leftover.relname)));
        ELSE
            CONTINUE WHEN NOT cdc_internal.drop_if_unused(leftover.reltype);
        END IF;
        dropped := dropped + 1;
        EXIT WHEN dropped = 200;
    END LOOP;
    RETURN dropped = 200 OR cdc_internal.drop_former_shadows(200 - dropped);
END $$;

CREATE PROCEDURE cdc.disable_db()
LANGUAGE plpgsql AS $$
DECLARE
    is_first pg_catalog.bool := true;
BEGIN
    PERFORM cdc_internal.require_superuser(cdc_internal.caller(), 'disable pg_cdc');
    PERFORM cdc_internal.require_alone('cdc.disable_db()', cdc_internal.may_commit());
    LOOP
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        EXIT WHEN NOT cdc_internal.release_some_sources(is_first);
        is_first := false;
    END LOOP;
    PERFORM cdc_internal.forget_database();
    COMMIT;
    PERFORM cdc_internal.drop_slot();
    WHILE cdc_internal.drop_leftovers() LOOP
        COMMIT;
    END LOOP;
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    PERFORM cdc_internal.await_removal();
END $$;
COMMENT ON PROCEDURE cdc.disable_db IS
    'drops all history, publications and subscriptions, and frees the slot and the log reader';
