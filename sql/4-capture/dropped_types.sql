/*
 * History outlives the extension whose type it is stored in.  Left alone, a change table would hold up DROP EXTENSION
 * long after the application has stopped using that type, and CASCADE would take its values.  So they become text
 * first.
 */

/* Called from extension/src/postgres/hooks.rs, before an extension is dropped, or a schema with CASCADE. */
CREATE FUNCTION cdc_internal.keep_values_as_text(caller cdc_internal.caller, kind text, dropped text, cascades boolean)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET pg_cdc.is_own_ddl = on
SET extra_float_digits = 3 AS $$
DECLARE
    types     oid[] := ARRAY(
        SELECT unnest(ARRAY[t.oid, typarray]) FROM pg_extension e JOIN pg_namespace n ON n.oid = extnamespace
        JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')
        JOIN pg_type t ON (t.tableoid, t.oid) = (classid, objid) AND typtype = 'b'
        WHERE CASE kind WHEN 'extension' THEN extname = dropped AND cdc_internal.acts_as(caller, extowner)
                        ELSE nspname = dropped AND cdc_internal.acts_as(caller, nspowner) END);
    statement text;
BEGIN
    -- The command is about to fail for a table that still has such a column.
    IF types = '{}' OR NOT cascades AND EXISTS (SELECT FROM cdc_internal.instance_columns WHERE (type).id = ANY (types))
    THEN
        RETURN;
    END IF;
    FOR statement IN
        SELECT format('ALTER TABLE %s %s', relation,
                      string_agg(format('ALTER %I TYPE text USING %s', attname, cdc_internal.text_of(attname)), ', '))
        FROM cdc_internal.own_tables JOIN pg_attribute ON attrelid = relation
        WHERE relname ~ '^changes_' AND atttypid = ANY (types) AND NOT cdc_internal.has_dependents(relation)
        GROUP BY relation
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

/* Stands for a column of a change table that some other CASCADE has taken. */
CREATE FUNCTION cdc_internal.lost_value(column_name name) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'ZC001' USING
        MESSAGE = format('history has lost its values of column "%s"', column_name),
        DETAIL = 'They were dropped with their type.',
        HINT = 'Read from a later point, or give up the earlier history with cdc.cleanup().';
END $$;
