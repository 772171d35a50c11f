-- For each table whose OID is in the array $1, in that order, what reader.rs reads.  The owner is the first in its
-- partition tree who lacks the agent's rights, or else whose table has code for the planner.  The entry is null where
-- there is none.
SELECT coalesce(json_agg((
    WITH RECURSIVE tree(id, depth) AS (
        SELECT root, 0
        UNION ALL
        SELECT inhrelid, depth + 1 FROM tree JOIN pg_inherits ON inhparent = id WHERE r.relkind = 'p')
    SELECT json_build_object(
        'role', c.relowner::bigint,
        'name', c.relowner::regrole,
        'has_sandbox',
            EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure(format('pg_temp.pgcdc_read_%s(text)', c.relowner))
                                          AND prosecdef AND proowner = c.relowner
                                          AND has_function_privilege(oid, 'EXECUTE'))
            AND EXISTS (SELECT FROM pg_proc
                        WHERE oid = to_regprocedure(format('pg_temp.pgcdc_read_view_%s(text, text)', c.relowner))
                          AND pg_has_role(proowner, session_user, 'USAGE')),
        'may_read', has_table_privilege(c.relowner, r.oid, 'SELECT')
                    AND has_schema_privilege(c.relowner, r.relnamespace, 'USAGE')
                    AND NOT (r.relrowsecurity AND (r.relforcerowsecurity OR c.relowner <> r.relowner)))
    FROM tree JOIN pg_class c ON c.oid = id WHERE NOT pg_has_role(c.relowner, session_user, 'USAGE') OR {plans_code}
    ORDER BY pg_has_role(c.relowner, session_user, 'USAGE'), depth, id LIMIT 1) ORDER BY place), '[]')
FROM unnest($1::oid[]) WITH ORDINALITY tables(root, place) LEFT JOIN pg_class r ON r.oid = root
