-- The foreign keys from and to the table with OID $1, for foreign_key.rs.  Those of its partitions count, and those of
-- the tables that it is a partition of.  The stream has no generated values, and a PERIOD is not compared by "=".
SELECT to_json(ARRAY(
    SELECT json_build_object(
        'oid', k.oid::bigint, 'name', conname, 'child', ends[1], 'parent', ends[2],
        'casts', ARRAY(SELECT CASE WHEN typtype <> 'p' THEN '::' || format_type(oprright, -1) ELSE '' END
                       FROM unnest(conpfeqop) WITH ORDINALITY equalities(id, place)
                       JOIN pg_operator o ON o.oid = id JOIN pg_type t ON t.oid = oprright ORDER BY place))
    FROM pg_constraint k, LATERAL (
        SELECT array_agg(json_build_object(
                   'is_here', id = ANY (family),
                   'is_readable', pg_has_role(session_user, relowner, 'MEMBER') AND (
                       SELECT rolsuper OR rolbypassrls OR NOT (relrowsecurity AND relforcerowsecurity)
                       FROM pg_roles WHERE oid = relowner),
                   'root', coalesce(pg_partition_root(id)::oid, id)::bigint,
                   'names', names,
                   'table', json_build_object('relation', id::bigint, 'schema', nspname, 'name', relname,
                                              'columns', columns, 'key', '[]'::json)) ORDER BY is_parent),
               bool_or(is_generated)
        FROM (VALUES (false, conrelid, conkey), (true, confrelid, confkey)) sides(is_parent, id, numbers)
        JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace,
        LATERAL (SELECT array_agg(attname ORDER BY place), bool_or(attgenerated <> ''),
                        jsonb_agg(DISTINCT jsonb_build_object(
                            'number', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod),
                            'type_oid', atttypid::bigint, 'typmod', atttypmod))
                 FROM unnest(numbers) WITH ORDINALITY key(number, place)
                 JOIN pg_attribute ON (attrelid, attnum) = (id, number)) attributes(names, is_generated, columns)
    ) described(ends, has_generated)
    WHERE k.oid IN (SELECT tgconstraint FROM pg_trigger WHERE tgrelid = ANY (family))
      AND contype = 'f' AND conparentid = 0 AND NOT has_generated AND (to_jsonb(k)->>'conperiod')::boolean IS NOT TRUE
    ORDER BY k.oid))
FROM (SELECT $1::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid))
                     || ARRAY(SELECT relid::oid FROM pg_partition_ancestors($1::oid)) OFFSET 0) around(family)
