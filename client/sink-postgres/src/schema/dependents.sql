-- What the subscriber has hung on table $1, as dependents.rs reads it.  $2 are the tables that the subscription feeds.
-- The statements name the table as it is called now, and so will mean whichever has that name when they run.
WITH dependents AS (
    SELECT DISTINCT d.classid, d.objid, v.oid AS view
    FROM pg_depend d
    LEFT JOIN pg_rewrite r ON (r.tableoid, r.oid) = (d.classid, d.objid) AND r.rulename = '_RETURN'
    LEFT JOIN pg_class v ON v.oid = r.ev_class AND v.relkind = 'v'
    WHERE d.refclassid = 'pg_class'::regclass::oid AND d.refobjid = $1::regclass::oid
      AND CASE d.classid::regclass::text
          WHEN 'pg_trigger' THEN
              (SELECT NOT tgisinternal AND tgname <> 'pgcdc_read_only' FROM pg_trigger WHERE oid = d.objid)
          WHEN 'pg_constraint' THEN
              (SELECT confrelid = d.refobjid AND conrelid <> confrelid AND NOT EXISTS (
                          SELECT FROM json_array_elements_text($2::json) fed WHERE to_regclass(fed)::oid = conrelid)
               FROM pg_constraint WHERE oid = d.objid)
          WHEN 'pg_publication_rel' THEN
              (SELECT pubname <> 'pg_cdc' FROM pg_publication_rel m JOIN pg_publication p ON p.oid = prpubid
               WHERE m.oid = d.objid)
          ELSE d.classid::regclass::text IN ('pg_rewrite', 'pg_policy', 'pg_proc') END)
SELECT json_build_object(
    'views', ARRAY(
        SELECT json_build_array(v.oid::regclass, format(
                   'CREATE OR REPLACE VIEW %s %s AS %s', v.oid::regclass,
                   'WITH (' || array_to_string(v.reloptions, ', ') || ')', pg_get_viewdef(v.oid)))
        FROM dependents JOIN pg_class v ON v.oid = view WHERE v.relpersistence <> 't' ORDER BY v.oid),
    'owner', nullif(pg_get_userbyid(c.relowner), current_user),
    'grants', ARRAY(
        SELECT json_build_array(name, format(
                   'GRANT %s %s ON %s TO %s %s', privilege_type, '(' || quote_ident(name) || ')', $1,
                   CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                   CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END))
        FROM (SELECT NULL, c.relacl UNION ALL
              SELECT attname::text, attacl FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
             ) lists(name, acl), aclexplode(acl)
        WHERE grantee <> c.relowner),
    'others', ARRAY(
        SELECT pg_describe_object(classid, objid, 0) FROM dependents WHERE view IS NULL
        UNION ALL SELECT 'row security' WHERE c.relrowsecurity ORDER BY 1))
FROM pg_class c WHERE c.oid = $1::regclass::oid
