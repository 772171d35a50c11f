-- For catalog.rs: the columns of the table with OID $1.  "base" is the type without domains, and text for an enum.
SELECT coalesce(json_agg(json_build_object(
           'name', attname, 'declared', format_type(atttypid, atttypmod), 'base', base, 'is_nullable', NOT attnotnull,
           'is_generated', attgenerated <> '',
           'key', (SELECT array_position(conkey, attnum) FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p'))
       ORDER BY attnum), '[]')
FROM pg_attribute, LATERAL (
    WITH RECURSIVE layers(type, modifier, suffix) AS (
        SELECT atttypid, atttypmod, ''
        UNION ALL
        SELECT CASE WHEN t.typtype = 'd' THEN t.typbasetype ELSE t.typelem END, greatest(modifier, t.typtypmod),
               CASE WHEN t.typtype = 'd' THEN suffix ELSE '[]' END
        FROM layers JOIN pg_type t ON t.oid = type LEFT JOIN pg_type element ON element.oid = t.typelem
        WHERE t.typtype = 'd' OR element.typarray = t.oid
    )
    SELECT CASE WHEN t.typtype = 'e' THEN 'text' ELSE format_type(type, modifier) END || suffix
    FROM layers JOIN pg_type t ON t.oid = type LEFT JOIN pg_type element ON element.oid = t.typelem
    WHERE t.typtype <> 'd' AND element.typarray IS DISTINCT FROM t.oid
) found(base)
WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped
