-- Makes the functions through which reader.rs queries the tables with these OIDs, for each owner who lacks the agent's
-- rights, or whose table has a function that the planner may call.  They are made anew, since their owner's code may
-- have altered them.
DO $provision$
DECLARE
    owner    regrole;
    has_code boolean;
    reader   text;
BEGIN
    FOR owner, has_code IN
        WITH RECURSIVE tree(id) AS (
            SELECT unnest('{{tables}}'::oid[])
            UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
        SELECT relowner, bool_or(calls) FROM tree JOIN pg_class c ON oid = id, LATERAL (SELECT {plans_code}) code(calls)
        WHERE calls OR NOT pg_has_role(relowner, session_user, 'USAGE') GROUP BY relowner
    LOOP
        BEGIN
            -- The application's event triggers need not hear of this.
            PERFORM set_config('session_replication_role', 'replica', true)
            WHERE current_setting('is_superuser')::boolean;
            EXECUTE format($objects$
                DROP FUNCTION IF EXISTS pg_temp.pgcdc_read_%1$s(text), pg_temp.pgcdc_read_view_%1$s(text, text);

                -- The rows outlast the rollback, and so would prepared statements.
                CREATE FUNCTION pg_temp.pgcdc_read_%1$s(query text) RETURNS SETOF record
                LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET work_mem = '64MB' AS $$
                DECLARE
                    is_done  boolean := false;
                    prepared text;
                BEGIN
                    BEGIN
                        SET LOCAL transaction_read_only = on;
                        RETURN QUERY EXECUTE query;
                        is_done := true;
                        RAISE raise_exception;
                    EXCEPTION WHEN raise_exception THEN
                        IF NOT is_done THEN RAISE; END IF;
                    END;
                    FOR prepared IN SELECT name FROM pg_prepared_statements
                                    WHERE from_sql AND prepare_time >= transaction_timestamp() LOOP
                        EXECUTE 'DEALLOCATE ' || quote_ident(prepared);
                    END LOOP;
                END $$;

                -- A view reads its tables with its own owner's rights, and runs functions with its reader's.
                CREATE FUNCTION pg_temp.pgcdc_read_view_%1$s(query text, columns text) RETURNS SETOF record
                LANGUAGE plpgsql SET work_mem = '64MB' AS $$
                DECLARE
                    is_done boolean := false;
                BEGIN
                    PERFORM set_config('session_replication_role', 'replica', true)
                    WHERE current_setting('is_superuser')::boolean;
                    EXECUTE 'CREATE TEMP VIEW pgcdc_rows AS ' || query;
                    EXECUTE 'GRANT SELECT ON pg_temp.pgcdc_rows TO ' || %1$s::regrole::text;
                    RETURN QUERY EXECUTE
                        'SELECT * FROM pg_temp.pgcdc_read_%1$s(''TABLE pg_temp.pgcdc_rows''::text) AS ' || columns;
                    is_done := true;
                    RAISE raise_exception;
                EXCEPTION WHEN raise_exception THEN
                    IF NOT is_done THEN RAISE; END IF;
                END $$;
            $objects$, owner::oid);
            -- Other roles' code runs in this session too, and must not query as this one.
            reader := format('pg_temp.pgcdc_read_%s(text)', owner::oid);
            EXECUTE (SELECT concat_ws(', ', format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', reader),
                                      string_agg(grantee::regrole::text, ', '))
                     FROM pg_proc, aclexplode(proacl)
                     WHERE oid = to_regprocedure(reader) AND grantee NOT IN (0, proowner));
            IF has_code THEN
                EXECUTE format('ALTER FUNCTION %s SET search_path = %s', reader, ({path}));
            END IF;
            EXECUTE format('ALTER FUNCTION %s OWNER TO %s', reader, owner);
        EXCEPTION WHEN insufficient_privilege THEN
            NULL;  -- reader.rs finds the function missing
        END;
    END LOOP;
END $provision$
