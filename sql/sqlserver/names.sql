\echo Use "CREATE EXTENSION pg_cdc_sqlserver" to load this file. \quit

/*
 * SQL Server's names and arguments for change data capture.  Every routine runs with its caller's rights and
 * calls pg_cdc's public ones, which do the checking.  A bit is an integer, and an LSN a pg_lsn.
 */
CREATE SCHEMA sys;
COMMENT ON SCHEMA sys IS 'SQL Server''s names for change data capture';

/* A name as SQL Server takes it: in any case, and with trailing blanks.  One that matches none is refused later. */
CREATE FUNCTION sys.cdc_spelling(given text, existing text[]) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce((SELECT n FROM unnest(existing) n WHERE n = given LIMIT 1),
                (SELECT min(n) FROM unnest(existing) n
                 WHERE lower(n) = lower(rtrim(given)) HAVING count(*) = 1), given);

/* A view, because it must know the instances that the caller may not read, to say so. */
CREATE VIEW sys.cdc_instance_names AS SELECT name FROM cdc_internal.instances;

CREATE FUNCTION sys.cdc_instance(given text) RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(
    (SELECT name FROM sys.cdc_instance_names WHERE lower(name COLLATE "C") = lower(rtrim(given) COLLATE "C")), given);

/* The same, with an error unless the caller may read it. */
CREATE FUNCTION sys.cdc_readable_instance(given text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN cdc.get_min_lsn(sys.cdc_instance(given)) IS NOT NULL THEN sys.cdc_instance(given) END;

CREATE FUNCTION sys.cdc_table(source_schema text, source_name text) RETURNS regclass
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema text := sys.cdc_spelling(source_schema, ARRAY(SELECT nspname::text FROM pg_namespace));
    result regclass := (
        WITH tables AS (SELECT c.oid, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                        WHERE nspname = schema)
        SELECT oid FROM tables WHERE relname = (SELECT sys.cdc_spelling(source_name, array_agg(relname)) FROM tables));
BEGIN
    IF result IS NULL THEN
        RAISE undefined_table USING
            MESSAGE = format('source_schema %L and source_name %L name no table', source_schema, source_name),
            HINT = 'Pass both, without quotes or brackets.';
    END IF;
    RETURN result;
END $$;

/* A list such as 'id, [unit price], "Name"'. */
CREATE FUNCTION sys.cdc_column_list(list text, existing text[]) RETURNS name[]
LANGUAGE sql IMMUTABLE STRICT
RETURN ARRAY(
    SELECT sys.cdc_spelling(coalesce(replace(m[1], '""', '"'), replace(m[2], ']]', ']'), trim(m[3], E' \t\r\n')),
                            existing)
    FROM regexp_matches(list, '\s*(?:"((?:[^"]|"")+)"\s*|\[((?:[^]]|]])+)]\s*|([^,\s][^,]*))(?:,|$)', 'g') m);

CREATE FUNCTION sys.cdc_bit(name text, value integer) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF value NOT IN (0, 1) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s must be 0 or 1, not %s', name, value);
    END IF;
    RETURN value = 1;
END $$;
