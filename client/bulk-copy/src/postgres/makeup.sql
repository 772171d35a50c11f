-- For catalog.rs: the types that type $1 with modifier $2 is made of, each with its own modifier.
SELECT json_build_object(
    'name', CASE WHEN t.typtype = 'e' THEN 'text' ELSE format_type(t.oid, $2::integer) END,
    'form', CASE WHEN element.oid IS NULL THEN t.typtype::text ELSE 'a' END,
    'parts', (
        SELECT coalesce(json_agg(json_build_array(type::bigint, modifier) ORDER BY place), '[]')
        FROM (
            SELECT atttypid, atttypmod, attnum::integer
            FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
            UNION ALL SELECT t.typbasetype, t.typtypmod, 0 WHERE t.typtype = 'd'
            UNION ALL SELECT element.oid, $2::integer, 0 WHERE element.oid IS NOT NULL
            UNION ALL SELECT rngsubtype, -1, 0 FROM pg_range WHERE rngtypid = t.oid
            -- A source before 14 has no such column.
            UNION ALL SELECT rngtypid, -1, 0 FROM pg_range r WHERE (to_json(r)->>'rngmultitypid')::oid = t.oid
        ) parts(type, modifier, place)))
FROM pg_type t LEFT JOIN pg_type element ON element.oid = t.typelem AND element.typarray = t.oid
WHERE t.oid = $1::oid
