/*
 * Row filters.  The log reader runs a filter's tree on each change, and a copy runs its text as a WHERE clause.
 * Both must give one answer and run no user's code, which is what PostgreSQL asks of its own row filters.
 */

/* The numbers of the columns that a tree reads. */
CREATE FUNCTION cdc_internal.filter_columns(tree text) RETURNS smallint[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT DISTINCT found[1]::smallint FROM regexp_matches(tree, ' :varattno (-?\d+)', 'g') found ORDER BY 1);

/*
 * Why a filter could pick other rows on a distributor, which runs it on the stream, than on the remote publisher, which
 * runs it for a copy.  NULL where it cannot.
 */
CREATE FUNCTION cdc_internal.filter_obstacle(shadow regclass, tree text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT min(format('Column %I has a type or collation that is not built into both servers.', attname))
         FROM pg_attribute
         WHERE attrelid = shadow AND attnum = ANY (cdc_internal.filter_columns(tree))
           AND NOT cdc_internal.full_description_of(shadow)->'exact' @> to_jsonb(attnum)),
        (SELECT format('It orders text or changes its case, '
                       'and the publisher''s locale (%s) is not this database''s (%s).',
                       default_collation, cdc_internal.default_collation())
         FROM cdc_internal.publisher,
              (SELECT string_agg(oid::text, '|') FROM pg_proc
               WHERE oid < 16384
                 AND proname ~ '^((text|bpchar|name)(eq|ne|n?like|cat|len)|starts_with|length|substr(ing)?|left|right)$'
              ) blind(ids)
         WHERE default_collation <> cdc_internal.default_collation()
           AND regexp_replace(tree, format(':(op)?funcid (%s) [^{}]*:inputcollid 100', ids), '', 'g')
               ~ ':inputcollids? (\([^)]* )?100\M'))
$$;

/* Returns a filter's tree.  We create a publication with it and roll that back, so the server's own rules judge it. */
CREATE FUNCTION cdc_internal.parse_filter(source regclass, filter text, advice text) RETURNS text
LANGUAGE plpgsql STRICT SET pg_cdc.is_own_ddl = on SET client_min_messages = error AS $$
DECLARE
    trial   name := 'pg_cdc_trial_' || pg_backend_pid()::text;
    tree    text;
    detail  text;
    refused text;
BEGIN
    BEGIN
        PERFORM cdc_internal.check_expression(filter);
        EXECUTE format(E'CREATE PUBLICATION %I FOR TABLE ONLY %s WHERE (%s\n) WITH (publish_via_partition_root)',
                       trial, source, filter);
        SELECT prqual INTO tree FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = trial;
        RAISE no_data_found;
    EXCEPTION
        WHEN no_data_found THEN
            NULL;
        WHEN syntax_error_or_access_rule_violation OR data_exception OR feature_not_supported
             OR invalid_schema_name THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
            RAISE USING
                ERRCODE = SQLSTATE,
                MESSAGE = format('cannot filter table %s by "%s"', source, filter),
                DETAIL = coalesce(nullif(detail, ''), upper(left(SQLERRM, 1)) || substr(SQLERRM, 2) || '.'),
                HINT = advice;
    END;

    SELECT min(CASE WHEN number = 0 THEN 'It reads the whole row.'
                    WHEN attgenerated <> '' THEN format('Column %I is generated, and so is not in the WAL.', attname)
                    WHEN (cdc_internal.stored_type((atttypid, atttypmod))).id <> atttypid
                        THEN format('The values of column %I depend on the catalog.', attname) END)
    INTO refused FROM unnest(cdc_internal.filter_columns(tree)) number
    LEFT JOIN pg_attribute ON (attrelid, attnum) = (source, number);
    refused := coalesce(refused, cdc_internal.filter_obstacle(source, tree));
    IF refused IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot filter table %s by "%s"', source, filter), DETAIL = refused, HINT = advice;
    END IF;
    RETURN tree;
END $$;

/* Prints a filter with today's column names, and with constants that do not depend on a session's settings. */
CREATE FUNCTION cdc_internal.print_filter(source regclass, tree text) RETURNS text
LANGUAGE sql STABLE STRICT
RETURN cdc_internal.print_tree(tree, source);
