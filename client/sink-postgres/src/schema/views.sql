-- The plain views that read the columns in $2 of table $1, directly or not, as views.rs reads them.
WITH RECURSIVE readers(id, depth) AS (
    SELECT ev_class, 1 FROM pg_attribute
    JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass::oid, attrelid, attnum)
    JOIN pg_rewrite w ON (w.tableoid, w.oid, rulename) = (classid, objid, '_RETURN')
    WHERE attrelid = $1::regclass::oid AND $2::jsonb ? attname::text
    UNION
    SELECT ev_class, depth + 1 FROM readers
    JOIN pg_depend ON (refclassid, refobjid) = ('pg_class'::regclass::oid, id)
    JOIN pg_rewrite w ON (w.tableoid, w.oid, rulename) = (classid, objid, '_RETURN')
    WHERE ev_class <> id AND depth < 100
), views AS (
    SELECT depth, relkind = 'v' AND relpersistence <> 't' AND NOT EXISTS (
               SELECT FROM pg_depend WHERE (refclassid, refobjid, deptype) = (c.tableoid, c.oid, 'a')
               UNION ALL SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')
               UNION ALL SELECT FROM pg_seclabel WHERE (classoid, objoid) = (c.tableoid, c.oid)) AS is_plain,
           json_build_object(
               'name', c.oid::regclass, 'owner', {owner},
               'creation', format('CREATE VIEW %s %s AS %s', c.oid::regclass,
                                  'WITH (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(c.oid)),
               'properties', array_to_string(ARRAY(
                   SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, '(' || quote_ident(name) || ')',
                                 c.oid::regclass, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                                 CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
                   FROM (SELECT NULL, relacl UNION ALL
                         SELECT attname::text, attacl FROM pg_attribute WHERE attrelid = c.oid) lists(name, acl),
                        aclexplode(acl)
                   WHERE grantee <> relowner
                   UNION ALL
                   SELECT format('COMMENT ON %s %s IS %L', CASE objsubid WHEN 0 THEN 'VIEW' ELSE 'COLUMN' END,
                                 (pg_identify_object(classoid, objoid, objsubid)).identity, description)
                   FROM pg_description WHERE (classoid, objoid) = (c.tableoid, c.oid)), '; ')) AS view
    FROM (SELECT id, max(depth) FROM readers GROUP BY id) deepest(id, depth) JOIN pg_class c ON c.oid = id
)
SELECT CASE WHEN bool_and(is_plain) THEN json_agg(view ORDER BY depth) ELSE '[]' END FROM views
