/*
 * Has functions print and parse users' values as the log reader does, whatever their caller has set.  Crate protocol
 * has the same list.
 */
CREATE FUNCTION cdc_internal.pin_settings(functions name[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    function name;
BEGIN
    FOREACH function IN ARRAY functions LOOP
        EXECUTE format($alter$
            ALTER FUNCTION cdc_internal.%I
                SET DateStyle = 'ISO, MDY' SET IntervalStyle = 'postgres' SET TimeZone = 'UTC'
                SET extra_float_digits = 3 SET bytea_output = 'hex' SET lc_monetary = 'C' SET array_nulls = on
                SET xmloption = 'content' SET quote_all_identifiers = off SET standard_conforming_strings = on
                SET jit = off$alter$, function);
        IF current_setting('restrict_nonsystem_relation_kind', true) IS NOT NULL THEN
            EXECUTE format('ALTER FUNCTION cdc_internal.%I SET restrict_nonsystem_relation_kind = %L', function, '');
        END IF;
    END LOOP;
END $$;

/* The encoding in which this database's text travels.  SQL_ASCII is any bytes, which cannot be converted. */
CREATE FUNCTION cdc_internal.stream_encoding() RETURNS name
LANGUAGE sql STABLE
RETURN CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END;
