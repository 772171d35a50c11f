/*
 * Enabling a database.
 *
 * A slot cannot be made in a transaction that has written, must be younger than the publication that it decodes, and
 * outlives a rollback.  So enable_db commits between steps, and undoes by hand.  A procedure that commits can have no
 * SET clause; hence it only calls functions, of this file and of sql/3-sources/reader/slot.sql.
 */

CREATE FUNCTION cdc_internal.require_alone(procedure text, may_commit boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT may_commit THEN
        RAISE active_sql_transaction USING
            MESSAGE = format('%s cannot run inside a transaction block', procedure),
            HINT = 'Send the CALL by itself: not after BEGIN, in a function, or in one string with other statements.';
    END IF;
END $$;

/* An upgrade of an enabled database fails where a publication carries our tables, as enable_db does. */
SELECT cdc_internal.check_other_publications() FROM cdc_internal.log_reader;

/*
 * The jobs of pg_restore load our tables in any order, with their foreign keys already there.  So the checks on the
 * referring side are off until the database is enabled or restarted, before which nothing is declared.
 */
CREATE FUNCTION cdc_internal.check_references(is_on boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s %s', tgrelid::regclass,
                      string_agg(format('%s TRIGGER %I', CASE WHEN is_on THEN 'ENABLE' ELSE 'DISABLE' END, tgname),
                                 ', '))
        FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
        WHERE relnamespace = 'cdc_internal'::regnamespace AND tgfoid = '"RI_FKey_check_ins"'::regproc
          AND (tgenabled = 'D') = is_on
        GROUP BY tgrelid
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
SELECT cdc_internal.check_references(false) WHERE NOT EXISTS (SELECT FROM cdc_internal.log_reader);

/* The first step of enable_db.  It takes over what an earlier attempt left. */
CREATE FUNCTION cdc_internal.declare_database(publisher text, failover boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET pg_cdc.is_own_ddl = on AS $$
BEGIN
    LOCK TABLE cdc_internal.log_reader IN SHARE UPDATE EXCLUSIVE MODE;
    PERFORM cdc_internal.declare_publisher(publisher) WHERE publisher IS NOT NULL;
    PERFORM cdc_internal.require_logical_decoding();
    IF EXISTS (SELECT FROM cdc_internal.log_reader) THEN
        PERFORM cdc_internal.set_failover(failover);
        RETURN;
    ELSIF publisher IS NULL AND EXISTS (SELECT FROM pg_publication WHERE pubname = 'pg_cdc') THEN
        RAISE duplicate_object USING
            MESSAGE = 'a publication named pg_cdc is in the way',
            HINT = 'Rename it, or DROP PUBLICATION pg_cdc if an earlier installation left it.';
    END IF;
    PERFORM cdc_internal.drop_slot(), cdc_internal.check_references(true);
    -- A query function that drop_leftovers() had to leave must not come to read another instance.
    PERFORM setval('cdc_internal.instances_id_seq',
                   greatest(max(bound[1]::integer), nextval('cdc_internal.instances_id_seq')))
    FROM pg_proc, regexp_match(pg_get_function_sqlbody(oid), 'read_\w+\((?:cdc_internal\.caller\(\), )?(\d+),') bound
    WHERE pronamespace IN ('cdc'::regnamespace, 'cdc_internal'::regnamespace) HAVING count(bound) > 0;
    PERFORM cdc_internal.create_own_publication() WHERE publisher IS NULL;
    INSERT INTO cdc_internal.log_reader (system_identifier, timeline, database, installation)
    SELECT * FROM cdc_internal.here;
    PERFORM cdc_internal.set_failover(failover);
END $$;

CREATE PROCEDURE cdc.enable_db(publisher text DEFAULT NULL, failover boolean DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    code    pg_catalog.text;
    message pg_catalog.text;
    hint    pg_catalog.text;
BEGIN
    PERFORM cdc_internal.require_superuser(cdc_internal.caller(), 'enable pg_cdc');
    PERFORM cdc_internal.require_alone('cdc.enable_db()', cdc_internal.may_commit());
    IF cdc.is_enabled() AND publisher IS NULL THEN
        PERFORM cdc_internal.begin_declaration();
        PERFORM cdc_internal.set_failover(failover);
        RAISE NOTICE 'pg_cdc is already enabled in this database%',
            CASE WHEN failover THEN ', and failover is now on'
                 WHEN NOT failover THEN ', and failover is now off' ELSE '' END;
        RETURN;
    END IF;

    WHILE cdc_internal.drop_leftovers() LOOP
        COMMIT;
    END LOOP;
    PERFORM cdc_internal.declare_database(publisher, failover);
    IF publisher IS NOT NULL THEN
        RETURN;
    END IF;
    COMMIT;
    BEGIN
        PERFORM cdc_internal.create_slot();
        PERFORM cdc_internal.await_reader();
        RETURN;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        GET STACKED DIAGNOSTICS code = RETURNED_SQLSTATE, message = MESSAGE_TEXT, hint = PG_EXCEPTION_HINT;
    END;
    CALL cdc.disable_db();
    RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = 'The database has been left as it was.',
        HINT = CASE WHEN hint OPERATOR(pg_catalog.=) '' THEN 'Call cdc.enable_db() again when the cause is gone.'
                    ELSE hint END;
END $$;
COMMENT ON PROCEDURE cdc.enable_db IS
    'makes this database''s replication slot and starts its log reader, '
    'or makes it the distributor of a remote publisher';
