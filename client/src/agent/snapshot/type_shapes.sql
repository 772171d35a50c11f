-- What the text of a value means, for each domain, composite and range in the tables named by $1.
-- An enum needs no such check: a label is either known or an error.
WITH RECURSIVE used(oid) AS (
    SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1::text[]::regclass[]) AND attnum > 0
    UNION
    SELECT part
    FROM used JOIN pg_type t USING (oid),
         LATERAL (SELECT t.typbasetype
                  UNION ALL SELECT t.typelem
                  UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                  UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts(part)
)
SELECT t.oid::regtype::text, CASE typtype
    WHEN 'd' THEN 'a domain over ' || format_type(typbasetype, typtypmod)
    WHEN 'c' THEN format('(%s)', (SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
                                  FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped))
    WHEN 'e' THEN 'an enum'
    WHEN 'b' THEN 'a base type'
    ELSE (SELECT 'a range of ' || rngsubtype::regtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid))
    END
FROM used JOIN pg_type t USING (oid)
WHERE typnamespace <> 'pg_catalog'::regnamespace
