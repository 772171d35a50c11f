/*
 * The users' functions that a table needs.  pg_depend tells those that its expressions call.  It knows nothing of a
 * body that is a string, so we take each word in one for the function or type of that name, if there is one.
 */

CREATE FUNCTION cdc_internal.extension_of(class regclass, object oid) RETURNS oid
LANGUAGE sql STABLE
RETURN (SELECT refobjid FROM pg_depend WHERE (classid, objid) = (class, object) AND deptype = 'e');

/* The names in a function's body, other than its parameters'. */
CREATE FUNCTION cdc_internal.words_of(function pg_proc) RETURNS TABLE (word name, is_call boolean)
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT word, found[3] IS NOT NULL
    FROM regexp_matches(function.prosrc, '(?:"([^"]+)"|([[:alpha:]_][\w$]*))(\s*\()?', 'g') found,
         LATERAL (SELECT coalesce(found[1], lower(found[2] COLLATE "C"))::name) named(word)
    WHERE found[3] IS NOT NULL OR word <> ALL (coalesce(function.proargnames, '{}')::name[])
$$;

/* The functions, types and relations that a user's function uses directly. */
CREATE FUNCTION cdc_internal.used_by(id oid) RETURNS TABLE (class oid, object oid)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT refclassid, refobjid FROM pg_depend
    WHERE (classid, objid, deptype) = ('pg_proc'::regclass, id, 'n') AND refclassid <> 'pg_namespace'::regclass
    UNION
    SELECT named.class, named.object
    FROM pg_proc caller, cdc_internal.words_of(caller), LATERAL (
        SELECT tableoid, oid, pronamespace FROM pg_proc WHERE proname = word AND is_call
        UNION ALL SELECT tableoid, oid, typnamespace FROM pg_type WHERE typname = word AND NOT is_call
        OFFSET 0) named(class, object, schema)
    WHERE caller.oid = id AND named.object >= 16384
      AND NOT cdc_internal.is_system_schema((SELECT nspname FROM pg_namespace WHERE oid = schema));
END $$;

/* These functions and all that they use, each with how many calls away it is.  An extension's are not looked into. */
CREATE FUNCTION cdc_internal.function_closure(roots oid[]) RETURNS TABLE (class oid, object oid, depth integer)
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE used(class, id, level) AS (
        SELECT 'pg_proc'::regclass::oid, unnest(roots), 0
        UNION
        SELECT next.*, level + 1 FROM used, cdc_internal.used_by(CASE
            WHEN used.class = 'pg_proc'::regclass AND cdc_internal.extension_of('pg_proc', id) IS NULL THEN id END) next
        WHERE level < 10)
    SELECT used.class, id, max(level) FROM used WHERE id >= 16384 GROUP BY 1, 2;
END $$;

/*
 * Whether a function works on a subscriber as it does here: it reads no table, and lends nobody its owner's rights.  A
 * domain's checks run wherever the type is used, so for them it must be a superuser's.
 */
CREATE FUNCTION cdc_internal.function_travels(id oid, is_for_domain boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM cdc_internal.function_closure(ARRAY[id])
        WHERE cdc_internal.extension_of(class, object) IS NULL AND NOT CASE class
            WHEN 'pg_proc'::regclass THEN (
                SELECT lanname IN ('sql', 'plpgsql') AND prokind = 'f' AND NOT prosecdef
                       AND (rolsuper OR NOT is_for_domain)
                FROM pg_proc p JOIN pg_language l ON l.oid = prolang JOIN pg_roles r ON r.oid = proowner
                WHERE p.oid = object)
            WHEN 'pg_type'::regclass THEN NOT EXISTS (
                SELECT FROM pg_type t JOIN pg_class c ON c.oid = typrelid
                WHERE t.oid = ANY (cdc_internal.type_closure(ARRAY[object])) AND relkind <> 'c')
            ELSE false END);
END $$;

/* What holds the expressions of a table's published columns, and of these types. */
CREATE FUNCTION cdc_internal.holders_of(source regclass, numbers smallint[], types oid[])
RETURNS TABLE (class oid, id oid)
LANGUAGE sql STABLE AS $$
    SELECT tableoid, oid FROM pg_attrdef WHERE adrelid = source AND adnum = ANY (numbers)
    UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid = source AND contype <> 'f'
    UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid = 0 AND contypid = ANY (types)
    UNION ALL SELECT 'pg_class'::regclass::oid, indexrelid FROM pg_index WHERE indrelid = source
    UNION ALL SELECT 'pg_class'::regclass::oid, partrelid FROM pg_partitioned_table
              WHERE partrelid = source AND partexprs IS NOT NULL
    UNION ALL SELECT tableoid, oid FROM pg_type
              WHERE oid = ANY (types) AND cdc_internal.extension_of(tableoid, oid) IS NULL
$$;

/* The users' functions that those expressions call, and that travel.  A generated column's must. */
CREATE FUNCTION cdc_internal.functions_needed(source regclass, numbers smallint[], types oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT array_agg(DISTINCT refobjid)
        FROM cdc_internal.holders_of(source, numbers, types), LATERAL (
            SELECT refobjid FROM pg_depend
            WHERE (classid, objid, refclassid) = (class, id, 'pg_proc'::regclass) OFFSET 0) called
        WHERE cdc_internal.extension_of('pg_proc', refobjid) IS NULL
          AND (cdc_internal.function_travels(refobjid, is_for_domain => false) OR EXISTS (
                   SELECT FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                   WHERE (d.tableoid, d.oid) = (class, id) AND attgenerated <> '')));
END $$;
