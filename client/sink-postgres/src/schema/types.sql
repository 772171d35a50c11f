-- The type named by $1, as types.rs reads it.  No row where there is none.
SELECT json_build_object(
    'id', t.oid::bigint,
    'is_of_table', EXISTS (SELECT FROM pg_class WHERE oid = typrelid AND relkind <> 'c'),
    'shape', CASE typtype
        WHEN 'e' THEN 'an enum'
        WHEN 'd' THEN 'a domain over ' || format_type(typbasetype, typtypmod)
        WHEN 'r' THEN (SELECT 'a range of ' || rngsubtype::regtype::text FROM pg_range WHERE rngtypid = t.oid)
        WHEN 'c' THEN format('(%s)', (SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod),
                                                        ', ' ORDER BY attnum)
                                      FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped))
        ELSE 'a base type' END,
    'members', (SELECT coalesce(json_object_agg(name, id), '{}') FROM (
        SELECT enumlabel, oid::bigint FROM pg_enum WHERE enumtypid = t.oid
        UNION ALL SELECT attname, attnum FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT conname, oid::bigint FROM pg_constraint WHERE contypid = t.oid) members(name, id)))
FROM pg_type t
WHERE t.oid = to_regtype($1)
