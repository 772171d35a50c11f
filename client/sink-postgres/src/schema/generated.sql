-- Those columns of the table named by $1 that are in the array $2, as generated.rs reads them.
SELECT to_json(ARRAY(
    SELECT json_build_object(
        'name', attname,
        'expression', pg_get_expr(adbin, adrelid),
        'functions', ARRAY(SELECT DISTINCT id[1]::oid::regprocedure::text
                           FROM regexp_matches(adbin::text, ':(?:op)?funcid (\d+)', 'g') called(id)
                           WHERE id[1]::oid >= 16384::oid),
        'inputs', (SELECT coalesce(json_object_agg(input.attname, collname), '{}')
                   FROM pg_attribute input JOIN pg_collation c ON c.oid = input.attcollation
                   WHERE input.attrelid = adrelid AND adbin::text ~ format(' :varattno %s ', input.attnum)),
        -- A parse tree gives the collation of every call that takes text, whether or not the function looks at it.
        'calls', ARRAY(
            SELECT json_build_object(
                'collation', collname,
                'locale', CASE WHEN collprovider <> 'd' THEN replace(lower(concat_ws(
                    ' ', coalesce(collcollate, 'none'), coalesce(collctype, 'none'), nullif(collprovider, 'c'),
                    fields->>'colliculocale', fields->>'colllocale', fields->>'collicurules')), '-', '') END,
                'reliance', CASE
                    WHEN p.oid IS NULL THEN 'order'  -- GREATEST, LEAST, or a comparison of rows
                    WHEN p.oid >= 16384 OR prosrc ~ '^jsonb_path' THEN 'unknown'
                    WHEN proname ~ '(to_tsvector|to_tsquery)$|^ts_(headline|lexize)$' THEN 'words'
                    WHEN prosrc ~ '^(lower|upper|initcap|casefold)$|regex|icn?like'
                      OR proname = 'substring' AND prosrc = ''
                        THEN 'letters'
                    WHEN proname ~ '^(bt)?(text|bpchar|name|array|record)+_?(lt|le|gt|ge|cmp|larger|smaller)$'
                      OR proname IN ('width_bucket', 'array_sort') THEN 'order'
                    WHEN proname ~ '^(md5|(octet|bit)_length|hash.*)$' THEN 'bytes'
                    WHEN proname ~ '^(text|bpchar)(eq|ne|cat)$' THEN 'nothing'
                    ELSE 'characters' END)
            FROM regexp_matches(adbin::text, '\{[^{}]*:inputcollids? [^{}]*', 'g') nodes(node)
            CROSS JOIN regexp_matches(substring(node[1] FROM ':inputcollids? ([^:]*)'), '\d+', 'g') collations(id)
            JOIN pg_collation c ON c.oid = id[1]::oid
            CROSS JOIN to_jsonb(c) fields  -- each version has only some of them
            LEFT JOIN pg_proc p ON p.oid = substring(node[1] FROM ':(?:op)?funcid (\d+)')::oid))
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) AND attgenerated <> ''
    WHERE attrelid = to_regclass($1) AND $2::jsonb ? attname::text ORDER BY attnum))
