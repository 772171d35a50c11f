/* Guarding our own tables against tools that go through all tables, and against objects that others build on them. */

/* Our tables.  A shadow that is put aside is in our schema too, and does not count. */
CREATE VIEW cdc_internal.own_tables AS
    SELECT oid::regclass AS relation, relname, relpersistence, relowner FROM pg_class
    WHERE relnamespace = 'cdc_internal'::regnamespace AND relkind = 'r' AND relname !~ '^shadow_';

CREATE FUNCTION cdc_internal.refuse_own_table(relation regclass, reason text) RETURNS void
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = format('cannot make this change to table %s, which is pg_cdc''s', relation), DETAIL = reason,
        HINT = 'Leave out schema cdc_internal.';
END $$;

/*
 * Refuses DDL on our tables that would lose or leak history.  Ingest keeps up every index and fires AFTER INSERT row
 * triggers, so those pass, which is what pg_repack needs.
 */
CREATE FUNCTION cdc_internal.check_own_tables() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.refuse_own_table(relation, CASE
        WHEN relpersistence <> 'p' THEN 'A crash empties an unlogged table.'
        WHEN NOT (SELECT rolsuper FROM pg_roles WHERE oid = relowner)
            THEN 'Its owner can read all that it holds, and have code run with the log reader''s rights.'
        -- The bits of tgtype: 1 for each row, 2 before, 4 on insert.
        WHEN t.tgtype::integer & 4 <> 0 AND t.tgtype::integer & 3 <> 1
            THEN 'Of the triggers on INSERT, the log reader fires only those that run after each row.' END)
    FROM pg_event_trigger_ddl_commands() c
    LEFT JOIN pg_trigger t ON (t.tableoid, t.oid) = (c.classid, c.objid) AND tgname <> 'refuse_outside_writer'
    JOIN cdc_internal.own_tables ON relation = CASE c.classid WHEN 'pg_class'::regclass THEN c.objid ELSE tgrelid END
    WHERE cdc_internal.is_at_home();
END $$;

/* Called from extension/src/postgres/hooks.rs for each table that a TRUNCATE reaches. */
CREATE FUNCTION cdc_internal.check_truncate(truncated oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance_name text := cdc_internal.run_at_latest_snapshot(format(
        'SELECT name FROM cdc_internal.leaves JOIN cdc_internal.instances USING (source_id) '
        'WHERE relation = %s::oid AND on_truncate = ''refuse'' AND cdc_internal.is_at_home() LIMIT 1', truncated));
BEGIN
    PERFORM cdc_internal.refuse_own_table(
        relation, 'History would be lost with no trace.  cdc.cleanup() and cdc.disable_db() remove it.')
    FROM cdc_internal.own_tables
    WHERE relation = truncated AND NOT cdc_internal.is_own_ddl() AND cdc_internal.is_at_home();
    IF instance_name IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot truncate table %s', truncated::regclass),
            DETAIL = format('Capture instance "%s" has on_truncate => ''refuse''.', instance_name),
            HINT = format('Use DELETE, or CALL cdc.alter_capture(%L, on_truncate => ''record'').', instance_name);
    END IF;
END $$;

/* The library calls this before a TOAST table is read, since no row security hides that from pg_read_all_data. */
CREATE FUNCTION cdc_internal.check_toast_read(toast oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF cdc_internal.run_at_latest_snapshot(format(
        'SELECT true FROM pg_class JOIN cdc_internal.own_tables ON relation = oid WHERE reltoastrelid = %s::oid',
        toast))::boolean
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('permission denied for table %s', toast::regclass),
            DETAIL = 'It holds values of pg_cdc''s history or queues.',
            HINT = 'Read history through the functions of schema cdc.';
    END IF;
END $$;

/* Whether DROP TABLE would need CASCADE.  We ask the catalog, since a trial would wait for those objects' locks. */
CREATE FUNCTION cdc_internal.has_dependents(relation regclass) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM pg_type t,
             LATERAL (VALUES ('pg_class'::regclass, typrelid),
                             (t.tableoid, t.oid), (t.tableoid, typarray)) own(class, id)
        JOIN pg_depend d ON (refclassid, refobjid, deptype) = (class, id, 'n')
        WHERE t.oid = (SELECT reltype FROM pg_class WHERE oid = relation)
          AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, refclassid, refobjid, deptype)
                                                      = (d.classid, d.objid, 'pg_class'::regclass, relation, 'a')))
$$;

/*
 * Drops a change table.  Anyone can make a view depend on one, since that takes no right, and must not keep history
 * alive by it.  Such a table is emptied and renamed, so that an old snapshot misses it, and dropped once it is free.
 */
CREATE FUNCTION cdc_internal.drop_change_table(relation regclass) RETURNS void
LANGUAGE plpgsql STRICT SET pg_cdc.is_own_ddl = on AS $$
BEGIN
    IF cdc_internal.has_dependents(relation) THEN
        EXECUTE format('TRUNCATE ONLY %1$s; ALTER TABLE %1$s RENAME TO emptied_%2$s',
                       relation, replace(gen_random_uuid()::text, '-', ''));
    ELSE
        EXECUTE format('DROP TABLE %s', relation);
    END IF;
END $$;

CREATE FUNCTION cdc_internal.freed_change_tables() RETURNS SETOF regclass
LANGUAGE sql STABLE AS $$
    SELECT relation
    FROM unnest(ARRAY(SELECT relation FROM cdc_internal.own_tables WHERE relname ~ '^emptied_')) relation
    WHERE NOT cdc_internal.has_dependents(relation)
$$;
