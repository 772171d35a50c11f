/* What the catalog says of a table.  A table travels as this description, never as its owner's SQL. */

/* Every user-defined type that a table's values are made of. */
CREATE FUNCTION cdc_internal.types_in(relation regclass) RETURNS SETOF pg_type
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE used(oid) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND attnum > 0
        UNION
        SELECT part
        FROM used JOIN pg_type t USING (oid),
             LATERAL (SELECT t.typbasetype
                      UNION ALL SELECT t.typelem
                      UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                      UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts(part)
        WHERE t.typnamespace <> 'pg_catalog'::regnamespace
    )
    -- OFFSET keeps the planner, which expects many more rows, from scanning all of pg_type.
    SELECT t.* FROM used, LATERAL (SELECT * FROM pg_type WHERE oid = used.oid OFFSET 0) t
    WHERE t.typnamespace <> 'pg_catalog'::regnamespace
$$;

/*
 * All that decides how a table's rows look in the log: its columns, and the labels and attributes of their
 * types.  Generated columns are not logged.  NULL for a table that is gone.
 */
CREATE FUNCTION cdc_internal.describe(relation regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE SET quote_all_identifiers = off AS $$
DECLARE
    result jsonb;
BEGIN
    WITH columns AS (
        SELECT attnum, attgenerated <> '' AS is_generated,
               jsonb_build_object('number', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod),
                                  'type_oid', atttypid::bigint, 'typmod', atttypmod) AS description
        FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
    )
    SELECT jsonb_build_object(
        'schema', n.nspname,
        'name', c.relname,
        'columns', to_jsonb(ARRAY(SELECT description FROM columns WHERE NOT is_generated ORDER BY attnum)),
        'generated', to_jsonb(ARRAY(SELECT description FROM columns WHERE is_generated ORDER BY attnum)),
        'types', (SELECT jsonb_object_agg(t.oid::regtype, ARRAY(
                             SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder
                         ) || ARRAY(
                             SELECT format('%s %I %s', attnum, attname, format_type(atttypid, atttypmod))
                             FROM pg_attribute
                             WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
                         ))
                  FROM cdc_internal.types_in(relation) t))
    INTO result FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = relation;
    RETURN result;
END $$;

/* The indexes that identify a row at every moment.  A deferrable one does not: its keys can be doubled. */
CREATE FUNCTION cdc_internal.keys(relation regclass)
RETURNS TABLE (index name, columns smallint[], is_primary boolean, is_identity boolean)
LANGUAGE sql STABLE AS $$
    SELECT c.relname, k.columns, i.indisprimary,
           CASE t.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_class t ON t.oid = i.indrelid,
         LATERAL (SELECT array_agg(attnum ORDER BY attnum) FROM pg_attribute
                  WHERE attrelid = relation AND attnum = ANY (i.indkey[:i.indnkeyatts - 1]) AND attnotnull) k(columns)
    WHERE i.indrelid = relation AND i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL
      AND cardinality(k.columns) = i.indnkeyatts
$$;

/*
 * The type in which a change table keeps a column.  Reading a value back must depend on no catalog and run
 * no user's code, so that neither can stop or enter the log reader.  A domain gives way to its base type,
 * and what is neither built in nor an extension's base type is kept as text.
 */
CREATE FUNCTION cdc_internal.stored_type(type_oid oid, typmod integer) RETURNS text
LANGUAGE plpgsql STABLE SET quote_all_identifiers = off AS $$
DECLARE
    t       pg_type := (SELECT pg_type FROM pg_type WHERE oid = type_oid);
    element text;
BEGIN
    IF t.typtype = 'd' THEN
        RETURN cdc_internal.stored_type(t.typbasetype, t.typtypmod);
    ELSIF t.typinput = 'array_in'::regproc THEN
        element := cdc_internal.stored_type(t.typelem, typmod);
        -- An array of arrays, through a domain, is not one of more dimensions.
        RETURN CASE WHEN element LIKE '%[]' OR (element = 'text' AND t.typelem <> 'text'::regtype)
                    THEN 'text' ELSE element || '[]' END;
    ELSIF t.typnamespace = 'pg_catalog'::regnamespace THEN
        IF t.typtype <> 'c' AND t.typcategory <> 'Z' AND t.typname !~ '^(reg|aclitem$)' OR t.typname = 'char' THEN
            RETURN format_type(type_oid, typmod);
        END IF;
    ELSIF t.typtype = 'b' AND EXISTS (SELECT FROM pg_depend
                                      WHERE classid = 'pg_type'::regclass AND objid = type_oid AND deptype = 'e') THEN
        RETURN format_type(type_oid, typmod);
    END IF;
    RETURN 'text';
END $$;

