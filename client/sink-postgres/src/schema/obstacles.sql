-- The relations and types with the names in $1, and the views, rules, triggers, policies and functions on them.  It
-- leaves out those whose loss would cost rows: of the tables in $2, or of any that has some.
WITH RECURSIVE named(class, id, is_kept) AS (
    SELECT found.*, (name->>2)::boolean
        FROM json_array_elements($1::json) name JOIN pg_namespace n ON nspname = name->>0, LATERAL (
        SELECT tableoid, oid FROM pg_class WHERE (relname, relnamespace) = ((name->>1)::name, n.oid)
        UNION ALL SELECT tableoid, oid FROM pg_type WHERE (typname, typnamespace) = ((name->>1)::name, n.oid)) found
), candidates(class, id) AS (
    SELECT class, id FROM named
    WHERE NOT is_kept
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (class, id) AND deptype IN ('e', 'i'))
      -- types.rs adds labels in a transaction of their own, and names them later.
      AND NOT EXISTS (SELECT FROM pg_enum WHERE enumtypid = id AND enumlabel ~ '^pgcdc \d+$')
    UNION
    SELECT CASE WHEN w.oid IS NULL THEN classid ELSE 'pg_class'::regclass::oid END, coalesce(ev_class, objid)
    FROM named JOIN pg_depend ON (refclassid, refobjid) = (class, id)
    LEFT JOIN pg_rewrite w ON (w.tableoid, w.oid, rulename) = (classid, objid, '_RETURN')
    WHERE classid::regclass::text IN ('pg_rewrite', 'pg_trigger', 'pg_policy', 'pg_proc') AND deptype <> 'i'
      AND NOT EXISTS (SELECT FROM pg_trigger t WHERE (t.tableoid, t.oid) = (classid, objid)
                                                 AND (tgisinternal OR tgparentid <> 0::oid))
), cascade(root_class, root, class, id) AS (
    SELECT class, id, class, id FROM candidates
    UNION
    SELECT root_class, root, classid, objid FROM cascade JOIN pg_depend ON (refclassid, refobjid) = (class, id)
), fed(id) AS (
    SELECT to_regclass(name)::oid FROM json_array_elements_text($2::json) name
)
SELECT to_json(ARRAY(
    SELECT json_build_array(replace(o.type, 'composite ', ''), o.identity)
    FROM candidates c, pg_identify_object(class, id, 0) o
    WHERE NOT EXISTS (
        SELECT FROM cascade k
        WHERE (root_class, root) = (c.class, c.id) AND k.class = 'pg_class'::regclass::oid
          AND (coalesce(pg_partition_root(k.id)::oid, k.id) IN (TABLE fed)
               OR (SELECT relkind = 'r' AND pg_relation_size(oid) > 0 FROM pg_class WHERE oid = k.id)))
    ORDER BY id DESC))
