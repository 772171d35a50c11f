-- The first object that the table with OID $1 relies on, and whose owner lacks the agent's rights.  $2 is a JSON array
-- of the columns that are written, or null where the table is only queried.  An enum has no code.
WITH RECURSIVE given(root, is_written) AS (
    SELECT $1::oid, $2 <> 'null'
), tree(id) AS (
    SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid)
), used(class, id) AS (
    SELECT class::oid, part FROM given, tree, LATERAL (
        SELECT 'pg_class'::regclass, id
        WHERE is_written OR EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = id AND partexprs IS NOT NULL)
        UNION ALL SELECT 'pg_class'::regclass, indexrelid FROM pg_index WHERE indrelid = id
        UNION ALL SELECT tableoid, oid FROM pg_statistic_ext WHERE stxrelid = id
        -- The planner reads a partition's checks.
        UNION ALL SELECT tableoid, oid FROM pg_constraint
                  WHERE conrelid = id AND contype = 'c' AND (is_written OR id <> root)
        UNION ALL SELECT tableoid, oid FROM pg_trigger WHERE tgrelid = id AND tgenabled IN ('A', 'R') AND is_written
        UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class = id AND ev_enabled IN ('A', 'R') AND is_written
        UNION ALL SELECT d.tableoid, d.oid FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                  WHERE adrelid = id AND is_written AND NOT $2::jsonb ? attname::text
    ) parts(class, part)
    UNION
    SELECT further.class::oid, part FROM used, LATERAL (
        SELECT refclassid::regclass, refobjid FROM pg_depend
        WHERE (classid, objid) = (used.class, id) AND deptype IN ('n', 'i')
          AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_type'::regclass)
        UNION ALL SELECT tableoid, oid FROM pg_constraint
                  WHERE used.class = 'pg_type'::regclass AND conrelid = 0 AND contypid = id
        UNION ALL SELECT 'pg_class'::regclass, typrelid FROM pg_type
                  WHERE (tableoid, oid) = (used.class, id) AND typrelid <> 0
    ) further(class, part)
)
SELECT json_build_object('name', pg_describe_object(class, id, 0), 'owner', owner::regrole)
FROM given, used, LATERAL (
    SELECT proowner FROM pg_proc WHERE (tableoid, oid) = (class, id)
    UNION ALL SELECT oprowner FROM pg_operator WHERE (tableoid, oid) = (class, id)
    UNION ALL SELECT typowner FROM pg_type
              WHERE (tableoid, oid) = (class, id) AND typtype <> 'e' AND typelem = 0 AND is_written
    UNION ALL SELECT relowner FROM pg_class
              WHERE (tableoid, oid) = (class, id) AND relispartition AND relkind IN ('r', 'p') AND is_written
                AND relowner <> (SELECT relowner FROM pg_class WHERE oid = root)
) owners(owner)
WHERE NOT pg_has_role(owner, session_user, 'USAGE')
ORDER BY class, id LIMIT 1
