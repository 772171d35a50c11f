-- The first function, operator or type that the SQL in $2 names, and whose owner lacks the agent's rights; unless
-- table $1 is such a role's too, and so has a sandbox.  The publisher prints a user's object with its schema.
-- With $3, a function that is missing counts too, and has no owner: anyone could create it a moment later.
SELECT json_build_object(
    'name', coalesce(pg_describe_object(class, id, 0), format('function %s.%s', token[1], token[2])),
    'owner', owner::regrole)
FROM regexp_matches(
         $2, $$'(?:[^']|'')*'|((?:"[^"]*")+|\w+)(?:\.(?:((?:"[^"]*")+|\w+)(\()?|([-+*/<>=~!@#%^&|`?]+)))?$$, 'g') token,
     LATERAL (SELECT to_regnamespace(token[1])::oid, coalesce(token[4], (parse_ident(token[2]))[1])::name
              WHERE coalesce(token[2], token[4]) IS NOT NULL AND token[1] !~ '^\d' OFFSET 0) named(schema, name)
LEFT JOIN LATERAL (
    SELECT tableoid, oid, proowner FROM pg_proc WHERE (proname, pronamespace) = (name, schema)
    UNION ALL SELECT tableoid, oid, oprowner FROM pg_operator WHERE (oprname, oprnamespace) = (name, schema)
    UNION ALL SELECT tableoid, oid, typowner FROM pg_type
              WHERE (typname, typnamespace) = (name, schema) AND typtype <> 'e'
) objects(class, id, owner) ON true
WHERE coalesce(NOT pg_has_role(owner, session_user, 'USAGE'), $3::boolean AND token[3] IS NOT NULL)
  AND NOT EXISTS (SELECT FROM pg_class WHERE oid = to_regclass($1) AND NOT pg_has_role(relowner, session_user, 'USAGE'))
LIMIT 1
