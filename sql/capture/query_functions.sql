/*
 * An instance's typed functions, get_all_changes_<instance> and get_net_changes_<instance>, and the
 * composite types that they return.  They hold no logic: it all stays in read_changes().
 */

CREATE FUNCTION cdc_internal.query_kinds(instance cdc_internal.instances)
RETURNS TABLE (is_net boolean, row_type text, function text)
LANGUAGE sql IMMUTABLE AS $$
    SELECT kind = 'net', format('cdc.%I', kind || '_changes_' || instance.name),
           format('cdc.%I', 'get_' || kind || '_changes_' || instance.name)
    FROM unnest('{all, net}'::text[]) kind WHERE kind = 'all' OR instance.has_net
$$;

CREATE FUNCTION cdc_internal.create_query_functions(instance cdc_internal.instances) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    kind    record;
    columns text;
BEGIN
    FOR kind IN SELECT * FROM cdc_internal.query_kinds(instance) LOOP
        SELECT format('"__$start_lsn" pg_lsn, %s "__$operation" integer, "__$update_mask" bytea, %s',
                      CASE WHEN NOT kind.is_net THEN '"__$seqval" bigint,' END,
                      string_agg(format('%I %s', name, stored_type), ', ' ORDER BY ordinal))
        INTO columns FROM cdc_internal.instance_columns WHERE instance_id = instance.id;

        EXECUTE format('CREATE TYPE %s AS (%s)', kind.row_type, columns);
        EXECUTE format($function$
            CREATE FUNCTION %1$s(from_lsn pg_lsn DEFAULT cdc.get_min_lsn(%2$L), to_lsn pg_lsn DEFAULT cdc.get_max_lsn(),
                                 row_filter text DEFAULT 'all', markers boolean DEFAULT false)
            RETURNS SETOF %3$s LANGUAGE sql STABLE
            BEGIN ATOMIC
                SELECT * FROM cdc_internal.read_changes(cdc_internal.caller(), %2$L, %4$L, $1, $2, $3, $4) AS (%5$s);
            END$function$, kind.function, instance.name, kind.row_type, kind.is_net, columns);
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', kind.function);
        EXECUTE format('COMMENT ON FUNCTION %s IS %L', kind.function,
                       CASE WHEN kind.is_net THEN 'the net change to each key between two commit LSNs, both included'
                            ELSE 'every change between two commit LSNs, both included, in commit order' END);
    END LOOP;
END $$;

CREATE FUNCTION cdc_internal.drop_query_functions(instance cdc_internal.instances) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    kind       record;
    dependents text;
BEGIN
    FOR kind IN SELECT * FROM cdc_internal.query_kinds(instance) LOOP
        EXECUTE format('DROP FUNCTION IF EXISTS %s(pg_lsn, pg_lsn, text, boolean)', kind.function);
        EXECUTE format('DROP TYPE IF EXISTS %s', kind.row_type);
    END LOOP;
EXCEPTION WHEN dependent_objects_still_exist THEN
    GET STACKED DIAGNOSTICS dependents = PG_EXCEPTION_DETAIL;
    RAISE dependent_objects_still_exist USING
        MESSAGE = format('cannot drop capture instance "%s" because other objects depend on it', instance.name),
        DETAIL = dependents,
        HINT = 'Drop those objects first.';
END $$;

