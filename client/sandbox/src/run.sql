-- Makes pg_temp.pgcdc_run_{role}(statement, sent), unless the session has it.  It runs a statement as that role, in a
-- security-restricted operation, and returns its row count.  mod.rs says why.
DO $provision$
DECLARE
    owner constant regrole := {role}::oid;
BEGIN
    -- Code in another role's sandbox may have taken these names.
    IF EXISTS (SELECT FROM pg_class WHERE oid = to_regclass('pg_temp.pgcdc_sandbox_{role}') AND relowner = owner)
       AND EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure('pg_temp.pgcdc_run_{role}(text, varchar[])')
                                         AND pg_has_role(proowner, session_user, 'USAGE'))
    THEN
        RETURN;
    END IF;
    EXECUTE $objects$
        DROP TABLE IF EXISTS pg_temp.pgcdc_sandbox_{role};
        DROP SEQUENCE IF EXISTS pg_temp.pgcdc_count_{role};
        DROP FUNCTION IF EXISTS pg_temp.pgcdc_run_{role}(text, varchar[]), pg_temp.pgcdc_serve_{role}(),
                                pg_temp.pgcdc_enter_{role}(boolean);

        -- It brings the row count out, and is -1 while a statement waits in the cursor.
        CREATE TEMP SEQUENCE pgcdc_count_{role} MINVALUE -1;
        SELECT setval('pg_temp.pgcdc_count_{role}', 0);

        CREATE FUNCTION pg_temp.pgcdc_serve_{role}() RETURNS boolean LANGUAGE plpgsql AS $$
        DECLARE
            request   refcursor := 'pgcdc_request';
            statement text;
            sent      varchar[];
            hits      bigint;
        BEGIN
            IF currval('pg_temp.pgcdc_count_{role}') = -1 THEN
                -- An error must not leave it at -1: the database's owner may ANALYZE this table too, with a cursor of
                -- its own.
                PERFORM setval('pg_temp.pgcdc_count_{role}', 0);
                FETCH request INTO statement, sent;
                CLOSE request;
                EXECUTE statement USING sent;
                GET DIAGNOSTICS hits = ROW_COUNT;
                PERFORM pg_catalog.setval('pg_temp.pgcdc_count_{role}', hits);
            END IF;
            RETURN false;
        END $$;

        -- ANALYZE evaluates an index's predicate for the one row, as the table's owner.  It has no statistics to store.
        CREATE FUNCTION pg_temp.pgcdc_enter_{role}(boolean) RETURNS boolean LANGUAGE plpgsql IMMUTABLE
        AS 'BEGIN RETURN pg_temp.pgcdc_serve_{role}(); END';
        CREATE TEMP TABLE pgcdc_sandbox_{role} AS SELECT true AS door;
        ALTER TABLE pg_temp.pgcdc_sandbox_{role} ALTER door SET STATISTICS 0;
        CREATE INDEX ON pg_temp.pgcdc_sandbox_{role} (door) WHERE pg_temp.pgcdc_enter_{role}(door);

        CREATE FUNCTION pg_temp.pgcdc_run_{role}(statement text, sent varchar[]) RETURNS bigint LANGUAGE plpgsql AS $$
        DECLARE
            request refcursor := 'pgcdc_request';
        BEGIN
            SET CONSTRAINTS ALL IMMEDIATE;
            OPEN request FOR SELECT statement, sent;
            PERFORM setval('pg_temp.pgcdc_count_{role}', -1);
            ANALYZE pg_temp.pgcdc_sandbox_{role};
            IF currval('pg_temp.pgcdc_count_{role}') = -1 THEN
                RAISE insufficient_privilege USING MESSAGE = format('could not run a statement as %s', {role}::regrole);
            END IF;
            RETURN currval('pg_temp.pgcdc_count_{role}');
        END $$;
    $objects$;
    -- Default privileges would let other roles' code into this sandbox.
    EXECUTE (SELECT concat_ws(', ', 'REVOKE ALL ON SEQUENCE pg_temp.pgcdc_count_{role} FROM PUBLIC',
                              string_agg(grantee::regrole::text, ', '))
             FROM pg_class, aclexplode(relacl)
             WHERE oid = to_regclass('pg_temp.pgcdc_count_{role}') AND grantee NOT IN (0, relowner));
    EXECUTE format('GRANT USAGE, UPDATE ON SEQUENCE pg_temp.pgcdc_count_{role} TO %1$s;
                    GRANT EXECUTE ON FUNCTION pg_temp.pgcdc_serve_{role}(), pg_temp.pgcdc_enter_{role}(boolean) TO %1$s;
                    ALTER TABLE pg_temp.pgcdc_sandbox_{role} OWNER TO %1$s', owner);
EXCEPTION WHEN insufficient_privilege THEN
    RAISE insufficient_privilege USING
        MESSAGE = format('could not take the rights of %s, who owns a table on the subscriber', owner),
        DETAIL = SQLERRM;
END $provision$
