-- For catalog.rs: the name of type atttypid with modifier atttypmod, without its domains, and with text for an enum.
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
