/*
 * Between two attempts of lock_tables() we still have the locks that our transaction took before.  So we give up when
 * the table's holder waits for one of those, which the server cannot see as a deadlock while we sleep, or when we have
 * kept a query waiting for one.  We do so before the default deadlock_timeout could make the application the victim.
 */
CREATE FUNCTION cdc_internal.refuse_to_hold_up(wanted regclass, is_exclusive boolean, started timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    waiter integer;
BEGIN
    WITH locks AS MATERIALIZED (
        SELECT * FROM pg_locks
        WHERE database IS NULL OR database = (SELECT oid FROM pg_database WHERE datname = current_database()))
    SELECT pid INTO waiter FROM locks w
    WHERE CASE WHEN granted THEN false
               WHEN pid IN (SELECT pid FROM locks
                            WHERE granted AND relation = wanted
                              AND (is_exclusive OR mode NOT IN ('AccessShareLock', 'RowShareLock')))
                    OR mode IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')
                       AND clock_timestamp() - '400 ms'::interval > ALL (ARRAY[waitstart, started])
                       AND relation IN (SELECT oid FROM pg_class WHERE relnamespace <> 'cdc_internal'::regnamespace)
               THEN pg_backend_pid() = ANY (pg_blocking_pids(pid)) END;
    IF FOUND THEN
        RAISE lock_not_available USING
            MESSAGE = format('could not lock table %s without holding up others', wanted),
            DETAIL = format('Process %s waits for a lock that this transaction has taken earlier.', waiter),
            HINT = 'Try again, in a transaction of its own if you can.';
    END IF;
END $$;

/*
 * Locks tables against writers, and those in "altered" against readers too.  Once it returns, every
 * transaction that wrote to them before has ended and is visible, and none writes until ours ends.
 *
 * Whoever waits for a strong lock makes everyone else queue behind it.  So an attempt gets 100 ms for all
 * its locks, and lets go of them if it fails.  The table that it failed on goes first next time: that
 * settles on the one which the application's transactions take first.  The caller's lock_timeout, if any,
 * bounds the attempts together.
 */
CREATE FUNCTION cdc_internal.lock_tables(tables regclass[], altered regclass[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    patience text := current_setting('lock_timeout');
    started  timestamptz := clock_timestamp();
    deadline timestamptz;
    wanted   regclass;
    holders  text;
BEGIN
    FOR attempt IN 1 .. 2147483647 LOOP
        BEGIN
            deadline := clock_timestamp() + interval '100 ms';
            FOREACH wanted IN ARRAY tables LOOP
                PERFORM set_config('lock_timeout',
                                   greatest(ceil(1000 * extract(epoch FROM deadline - clock_timestamp())), 1)::text,
                                   true);
                EXECUTE format('LOCK TABLE ONLY %s IN %s MODE', wanted,
                               CASE WHEN wanted = ANY (altered) THEN 'ACCESS EXCLUSIVE' ELSE 'SHARE ROW EXCLUSIVE' END);
            END LOOP;
            PERFORM set_config('lock_timeout', patience, true);
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            tables := wanted || array_remove(tables, wanted);
        END;

        holders := (SELECT format('It is locked by %s.', coalesce(
                               string_agg(DISTINCT coalesce('process ' || l.pid::text, 'a prepared transaction'), ', '),
                               'short transactions'))
                    FROM pg_locks l JOIN pg_database d ON d.oid = l.database
                    WHERE d.datname = current_database() AND l.relation = wanted AND l.granted
                      AND l.pid IS DISTINCT FROM pg_backend_pid());
        IF patience <> '0' AND clock_timestamp() - started >= patience::interval THEN
            RAISE lock_not_available USING
                MESSAGE = format('could not lock table %s within lock_timeout', wanted),
                DETAIL = holders,
                HINT = 'Try again when they have finished, or raise lock_timeout.';
        ELSIF attempt = 3 THEN
            RAISE NOTICE 'waiting for a lock on table %', wanted USING DETAIL = holders;
        END IF;
        FOR nap IN 1 .. least((attempt + 4) / 5, 4) LOOP
            PERFORM cdc_internal.refuse_to_hold_up(wanted, wanted = ANY (altered), started),
                    pg_sleep(least(0.05 * attempt, 0.25));
        END LOOP;
    END LOOP;
END $$;

/*
 * Locks a table's types, before it is described.  ALTER TYPE finds the tables to follow among those that it can see,
 * and locks none, so it would miss one that is just coming to use the type.  lock_altered_types() conflicts with this.
 */
CREATE FUNCTION cdc_internal.lock_types(relation regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_type(id, is_exclusive => false)
    FROM unnest(cdc_internal.type_closure(ARRAY(SELECT atttypid FROM pg_attribute
                                                WHERE attrelid = relation AND atttypid >= 16384))) id;
END $$;

/* Locks the types that the current command has altered.  Only an event trigger can call it. */
CREATE FUNCTION cdc_internal.lock_altered_types() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_type(coalesce(r.reltype, objid), is_exclusive => true)
    FROM pg_event_trigger_ddl_commands() LEFT JOIN pg_class r ON (r.tableoid, r.oid) = (classid, objid)
    WHERE classid IN ('pg_type'::regclass, 'pg_class'::regclass);
END $$;

/*
 * Locks the sources whose values print otherwise since an ALTER TYPE, which locks no table.  Without this, a row that
 * has the old form could commit after the marker.  The sources of one command are best locked together, since the
 * application may write to them in any order.
 */
CREATE FUNCTION cdc_internal.lock_for_new_forms(source_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_tables(array_agg(t.relation), '{}')
    FROM (SELECT relation FROM cdc_internal.sources, jsonb_extract_path(description, 'forms') forms
          WHERE id = ANY (source_ids)
            AND CASE WHEN forms <> 'null' THEN NOT cdc_internal.describe(relation)->'forms' @> forms END
          OFFSET 0) altered, cdc_internal.tree(altered.relation) t
    HAVING count(*) > 0;
END $$;

/* Locks tables that are about to be captured or published, once it is known that they can be. */
CREATE FUNCTION cdc_internal.lock_for_use(tables regclass[], needs_old_rows boolean, others regclass[] DEFAULT '{}')
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.check_table(t, needs_old_rows OR cdc_internal.natural_key(t) = '{}') FROM unnest(tables) t;
    PERFORM cdc_internal.lock_tables(
        others || array_agg(relation),
        array_agg(relation) FILTER (WHERE is_leaf AND (SELECT relreplident FROM pg_class WHERE oid = relation) <> 'f'
                                      AND (needs_old_rows OR cdc_internal.natural_key(t) = '{}'
                                           OR cdc_internal.identity_key(relation) IS NULL)))
    FROM unnest(tables) t, cdc_internal.tree(t);
END $$;

/* Locks sources that are about to lose a use, and so may get their replica identity back. */
CREATE FUNCTION cdc_internal.lock_sources(source_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_tables(coalesce(array_agg(t.relation), '{}'), array_remove(array_agg(i.relation), NULL))
    FROM cdc_internal.sources s CROSS JOIN cdc_internal.tree(s.relation) t
    LEFT JOIN cdc_internal.identities i ON i.relation = t.relation
    WHERE s.id = ANY (source_ids);
END $$;
