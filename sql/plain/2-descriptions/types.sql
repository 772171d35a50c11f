/* The types in which history is kept, and which changes of type leave every value as it was. */

CREATE FUNCTION cdc_internal.type_name(type cdc_internal.column_type) RETURNS text
LANGUAGE sql STABLE SET quote_all_identifiers = off
RETURN format_type((type).id, (type).typmod);

/* SQL for what a value's output function prints.  A cast to text may differ, or be a user's function. */
CREATE FUNCTION cdc_internal.text_of(expression text) RETURNS text
LANGUAGE sql STABLE
RETURN format($$CASE WHEN num_nulls(%1$s) = 0 THEN format('%%s', %1$s) COLLATE "C" END$$, expression);

/* The type under any number of domains. */
CREATE FUNCTION cdc_internal.base_type(type cdc_internal.column_type) RETURNS cdc_internal.column_type
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT cdc_internal.base_type((typbasetype, typtypmod)) FROM pg_type
                     WHERE oid = type.id AND typtype = 'd'), type);
END $$;

/*
 * The type in which a change table keeps a column.  Reading a value back must depend on no catalog and run
 * no user's code, so that neither can stop or enter the log reader.  A domain gives way to its base type,
 * and what is neither built in nor an extension's base type is kept as text.
 */
CREATE FUNCTION cdc_internal.stored_type(type cdc_internal.column_type) RETURNS cdc_internal.column_type
LANGUAGE plpgsql STABLE AS $$
DECLARE
    base    cdc_internal.column_type := cdc_internal.base_type(type);
    t       pg_type := (SELECT pg_type FROM pg_type WHERE oid = base.id);
    element cdc_internal.column_type;
BEGIN
    IF t.typinput = 'array_in'::regproc THEN
        element := cdc_internal.stored_type((t.typelem, base.typmod));
        -- An array of arrays, through a domain, has no array type here: it is not one of more dimensions.
        SELECT typarray, element.typmod INTO base FROM pg_type
        WHERE oid = element.id AND typarray <> 0 AND (oid <> 'text'::regtype OR oid = t.typelem);
        IF FOUND THEN
            RETURN base;
        END IF;
    ELSIF t.typnamespace = 'pg_catalog'::regnamespace THEN
        IF t.typtype NOT IN ('c', 'p') AND t.typcategory <> 'Z' AND t.typname !~ '^(reg|aclitem$)'
           OR t.typname = 'char' THEN
            RETURN base;
        END IF;
    ELSIF t.typtype = 'b' AND EXISTS (SELECT FROM pg_depend
                                      WHERE classid = 'pg_type'::regclass AND objid = t.oid AND deptype = 'e') THEN
        RETURN base;
    END IF;
    RETURN ('text'::regtype, -1);
END $$;

/* Whether a built-in cast takes every value of one type to the other, unchanged. */
CREATE FUNCTION cdc_internal.is_widening(narrow cdc_internal.column_type, wide cdc_internal.column_type)
RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    n      pg_type := (SELECT pg_type FROM pg_type WHERE oid = narrow.id);
    w      pg_type := (SELECT pg_type FROM pg_type WHERE oid = wide.id);
    digits integer := CASE n.typname WHEN 'int2' THEN 5 WHEN 'int4' THEN 10 WHEN 'int8' THEN 19 END;
    grows  boolean := wide.typmod = -1 OR narrow.typmod BETWEEN 0 AND wide.typmod;
BEGIN
    -- The typmod of numeric(p, s) is p * 65536 + s + 4.  Another scale changes how a value prints.
    RETURN coalesce(CASE
        WHEN narrow = wide THEN true
        WHEN n.typnamespace <> 'pg_catalog'::regnamespace OR w.typnamespace <> n.typnamespace THEN false
        WHEN n.typinput = 'array_in'::regproc AND w.typinput = n.typinput
            THEN cdc_internal.is_widening((n.typelem, narrow.typmod), (w.typelem, wide.typmod))
        WHEN w.typname IN ('int4', 'int8') THEN digits > 0 AND n.typlen < w.typlen
        WHEN w.typname = 'numeric' AND digits > 0
            THEN wide.typmod = -1 OR wide.typmod % 65536 = 4 AND wide.typmod / 65536 >= digits
        WHEN w.typname = 'numeric' AND n.oid = w.oid
            THEN grows AND (wide.typmod = -1 OR (wide.typmod - narrow.typmod) % 65536 = 0)
        WHEN w.typname = 'float8' THEN n.typname = 'float4'
        WHEN w.typname IN ('varchar', 'text') THEN n.typname IN ('varchar', 'text') AND grows
        WHEN w.typname IN ('varbit', 'time', 'timetz', 'timestamp', 'timestamptz') THEN n.oid = w.oid AND grows
    END, false);
END $$;

/* Whether one is timestamp and the other timestamptz.  Under UTC, that change of type rewrites no table. */
CREATE FUNCTION cdc_internal.is_zone_change(old cdc_internal.column_type, new cdc_internal.column_type) RETURNS boolean
LANGUAGE sql STABLE
RETURN ARRAY[(cdc_internal.base_type(old)).id, (cdc_internal.base_type(new)).id]
       @> '{timestamp, timestamptz}'::regtype[];

/*
 * Whether a column's values stay as they were when it goes from one type to another, under any domains.  A rewrite that
 * comes with a change of zone is noted by itself.
 */
CREATE FUNCTION cdc_internal.keeps_values(old cdc_internal.column_type, new cdc_internal.column_type) RETURNS boolean
LANGUAGE sql STABLE
RETURN cdc_internal.is_widening(cdc_internal.base_type(old), cdc_internal.base_type(new))
    OR cdc_internal.is_zone_change(old, new);

/* What decides how this database orders text and changes its case.  Each version has only some of the fields. */
CREATE FUNCTION cdc_internal.default_collation() RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT replace(lower(concat_ws(' ', datcollate, datctype, nullif(datlocprovider, 'c'), fields->>'daticulocale',
                                   fields->>'datlocale', fields->>'daticurules')), '-', '')
    FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()
$$;

/*
 * The types that one is directly made of, among zeros: its base, its element, its attributes, its range or subtype.
 * It takes the columns of pg_type one by one, because the planner fails on a whole row here once it has inlined us.
 */
CREATE FUNCTION cdc_internal.type_parts(id oid, base oid, element oid, row_type oid) RETURNS SETOF oid
LANGUAGE sql STABLE AS $$
    SELECT base
    UNION ALL SELECT element
    UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = row_type AND attnum > 0
    UNION ALL SELECT CASE id WHEN rngtypid THEN rngsubtype ELSE rngtypid END
              FROM pg_range WHERE id IN (rngtypid, rngmultitypid)
$$;

/* The types that these are made of, each after its parts. */
CREATE FUNCTION cdc_internal.type_closure(roots oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE used(oid, depth) AS (
            SELECT unnest(roots), 0
            UNION
            SELECT part, depth + 1
            FROM used, LATERAL (SELECT * FROM pg_type WHERE oid = used.oid AND oid >= 16384 OFFSET 0) t,
                 cdc_internal.type_parts(t.oid, t.typbasetype, t.typelem, t.typrelid) part)
        SELECT oid FROM used WHERE oid >= 16384 GROUP BY oid ORDER BY max(depth) DESC, oid);  -- initdb's are below
END $$;
