-- The first function, operator or type that the SQL in $1 names, and whose owner lacks the agent's rights.  The
-- publisher prints a user's object with its schema.  If $2 is 'types', only those count.  If it is 'missing', so does
-- a function that is not there, and has no owner: anyone could create it a moment later.
SELECT json_build_object(
    'name', coalesce(pg_describe_object(class, id, 0), format('function %s.%s', token[1], token[2])),
    'owner', (SELECT json_build_object('oid', oid::bigint, 'name', rolname, 'is_trusted', false, 'has_code', true)
              FROM pg_roles WHERE oid = owner))
FROM regexp_matches(
         $1, $$'(?:[^']|'')*'|((?:"[^"]*")+|\w+)(?:\.(?:((?:"[^"]*")+|\w+)(\()?|([-+*/<>=~!@#%^&|`?]+)))?$$, 'g') token,
     LATERAL (SELECT to_regnamespace(token[1])::oid, coalesce(token[4], (parse_ident(token[2]))[1])::name
              WHERE coalesce(token[2], token[4]) IS NOT NULL AND token[1] !~ '^\d' OFFSET 0) named(schema, name)
LEFT JOIN LATERAL (
    SELECT tableoid, oid, proowner FROM pg_proc WHERE (proname, pronamespace) = (name, schema)
    UNION ALL SELECT tableoid, oid, oprowner FROM pg_operator WHERE (oprname, oprnamespace) = (name, schema)
    UNION ALL SELECT tableoid, oid, typowner FROM pg_type
              WHERE (typname, typnamespace) = (name, schema) AND typtype <> 'e'
) objects(class, id, owner) ON true
WHERE coalesce(NOT pg_has_role(owner, session_user, 'USAGE'), $2 = 'missing' AND token[3] IS NOT NULL)
  AND ($2 <> 'types' OR class = 'pg_type'::regclass)
LIMIT 1
