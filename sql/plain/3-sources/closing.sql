/* After the cutover of a whole database, its former tables refuse writes, which would reach nobody. */

CREATE FUNCTION cdc_internal.refuse_write() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE read_only_sql_transaction USING
        MESSAGE = format('table %I.%I has been cut over to another server', TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = 'Write there.  To take this table back into use, drop the subscription and its publication.';
END $$;

/* The unlogged tables, whose rows a cutover copies. */
CREATE FUNCTION cdc_internal.unlogged_user_tables() RETURNS SETOF regclass
LANGUAGE sql STABLE AS $$
    SELECT oid FROM pg_class
    WHERE relkind = 'r' AND relpersistence = 'u' AND cdc_internal.extension_of(tableoid, oid) IS NULL
      AND relnamespace <> 'cdc_internal'::regnamespace
$$;

/* Gives a table and its partitions the trigger, or takes it away.  Unlogged tables open with the first that does. */
CREATE FUNCTION cdc_internal.close_table(root regclass, is_closed boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    member regclass;
BEGIN
    FOR member IN
        SELECT relation FROM cdc_internal.tree(root)
        WHERE is_closed <> EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (relation, 'pg_cdc_cut_over'))
          AND (SELECT relkind <> 'f' FROM pg_class WHERE oid = relation)
    LOOP
        EXECUTE format(CASE WHEN NOT is_closed THEN 'DROP TRIGGER pg_cdc_cut_over ON %s' ELSE
            'CREATE TRIGGER pg_cdc_cut_over BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s '
            'EXECUTE FUNCTION cdc_internal.refuse_write(); '
            'ALTER TABLE ONLY %1$s ENABLE ALWAYS TRIGGER pg_cdc_cut_over' END, member);
    END LOOP;
    IF FOUND AND NOT is_closed AND (SELECT relpersistence = 'p' FROM pg_class WHERE oid = root) THEN
        PERFORM cdc_internal.close_table(unlogged, false) FROM cdc_internal.unlogged_user_tables() unlogged;
    END IF;
END $$;

/* The same for "articles" as cdc_internal.articles_of() gives them, and for the unlogged tables. */
CREATE FUNCTION cdc_internal.close_tables(articles jsonb, is_closed boolean) RETURNS void
LANGUAGE sql SET lock_timeout = '2s' AS $$
    SELECT cdc_internal.close_table((article#>>'{definition,relation}')::oid, is_closed)
    FROM jsonb_array_elements(articles) article;

    SELECT cdc_internal.close_table(unlogged, is_closed) FROM cdc_internal.unlogged_user_tables() unlogged
    WHERE articles <> '[]';
$$;
