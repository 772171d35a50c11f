/*
 * Which tables a command may have changed, so that all others cost it nothing.
 *
 * An event trigger is told what a command names, and the locks show which relations it has altered or dropped besides.
 * From those we follow pg_depend to what is built on them: from a type to its arrays, domains and columns, from a
 * schema or an extension to its members, and from a sequence to the defaults that call it.
 */

/* The relations on which this transaction holds a lock that DDL takes. */
CREATE FUNCTION cdc_internal.locked_relations() RETURNS oid[]
LANGUAGE sql
RETURN ARRAY(SELECT relation FROM pg_locks
             WHERE pid = pg_backend_pid() AND mode ~ 'Exclusive|^ShareLock' AND mode <> 'RowExclusiveLock'
               AND relation IS NOT NULL);

/*
 * The relations that the current command has reached, or NULL if that may be any.  "types" are the domains that may
 * have lost a check to a DROP ... CASCADE.  Only an event trigger can call it.
 */
CREATE FUNCTION cdc_internal.reached_relations(tag text, relations oid[], types oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A publication's options count for the partitions of its tables too, which it does not lock.
    IF tag LIKE '% PUBLICATION' THEN
        RETURN NULL;
    ELSIF tag LIKE 'DROP %' AND relations = '{}' AND types = '{}' THEN  -- it lists no commands
        RETURN '{}';
    END IF;
    -- A type that has left an extension is no longer tied to it.
    IF tag = 'ALTER EXTENSION' THEN
        types := ARRAY(SELECT t.oid FROM pg_type t LEFT JOIN pg_class c ON c.oid = typrelid
                       WHERE t.oid >= 16384 AND typelem = 0 AND coalesce(relkind = 'c', true));
    END IF;
    RETURN ARRAY(
        WITH RECURSIVE reached(class, id) AS (
            SELECT classid, objid FROM pg_event_trigger_ddl_commands()
            WHERE tag NOT IN ('COMMENT', 'SECURITY LABEL')
            UNION SELECT 'pg_class'::regclass::oid, unnest(relations)
            UNION SELECT 'pg_type'::regclass::oid, unnest(types)
            UNION
            SELECT next.* FROM reached, LATERAL (
                -- A table's foreign keys, views and partitions do not change with it unless they are locked too.
                SELECT classid, objid FROM pg_depend
                WHERE (refclassid, refobjid) = (class, id) AND deptype NOT IN ('P', 'S')
                  AND (class <> 'pg_class'::regclass OR classid IN ('pg_type'::regclass, 'pg_attrdef'::regclass))
                  AND classid NOT IN ('pg_trigger'::regclass, 'pg_policy'::regclass, 'pg_rewrite'::regclass)
                UNION ALL
                -- An index, a constraint, a default or a partition is a part of its table.
                SELECT refclassid, refobjid FROM pg_depend
                WHERE (classid, objid) = (class, id) AND deptype IN ('a', 'i')
                UNION ALL
                -- A function's callers may only name it in their bodies.
                SELECT tableoid, oid FROM pg_proc
                WHERE class = 'pg_proc'::regclass AND oid >= 16384 AND strpos(lower(prosrc COLLATE "C"), (
                          SELECT lower(proname COLLATE "C") FROM pg_proc WHERE oid = id)) > 0
                  AND pronamespace NOT IN ('cdc'::regnamespace, 'cdc_internal'::regnamespace)
                OFFSET 0) next)
        SELECT id FROM reached WHERE class = 'pg_class'::regclass);
END $$;

/* Whether a command with this tag may change a partition's indexes or constraints, and nothing else. */
CREATE FUNCTION cdc_internal.is_partitions_own(tag text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN tag IN ('CREATE INDEX', 'ALTER INDEX', 'DROP INDEX', 'ALTER TABLE');
