/*
 * PostgreSQL refuses SET UNLOGGED of a table that is in a publication, so it must leave ours before that command
 * starts.
 *
 * An event trigger sees only the query's text then, which may hold other statements, or a comment.  So the tables that
 * it names are locked, and those that are still logged when the command has ended come back.
 */

CREATE FUNCTION cdc_internal.begin_unlogging(named regclass[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    leaving oid[] := ARRAY(SELECT oid FROM pg_class
                           WHERE oid = ANY (named::oid[]) AND pg_has_role(session_user, relowner, 'MEMBER')
                             AND cdc_internal.is_decoded(oid) AND oid IN (SELECT relation FROM cdc_internal.leaves));
    leaf    regclass;
BEGIN
    IF leaving = '{}' OR EXISTS (SELECT FROM cdc_internal.own_ddl) OR NOT cdc_internal.is_at_home()
       OR NOT cdc_internal.triggers_fire() THEN
        RETURN;
    END IF;
    INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
    FOREACH leaf IN ARRAY leaving LOOP
        EXECUTE format('LOCK TABLE ONLY %s', leaf);
        PERFORM cdc_internal.stop_decoding(cdc_internal.membership_of(leaf));
    END LOOP;
    DELETE FROM cdc_internal.own_ddl;
    INSERT INTO cdc_internal.unlogging SELECT unnest(leaving) ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION cdc_internal.end_unlogging() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM cdc_internal.unlogging) THEN
        INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
        PERFORM cdc_internal.start_decoding(oid) FROM cdc_internal.unlogging JOIN pg_class ON oid = relation
        WHERE relpersistence = 'p';
        DELETE FROM cdc_internal.own_ddl;
        DELETE FROM cdc_internal.unlogging;
    END IF;
END $$;

/* It must resolve names as the command will, so it keeps its caller's search_path, and qualifies all that it uses. */
CREATE FUNCTION cdc_internal.on_unlogging() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM cdc_internal.begin_unlogging(pg_catalog.array_agg(pg_catalog.to_regclass(name[1])))
    FROM pg_catalog.regexp_matches(
        pg_catalog.current_query(),
        E'\\mALTER\\s+TABLE\\s+(?:IF\\s+EXISTS\\s+)?(?:ONLY\\s+)?((?:"[^"]+"|\\w+)(?:\\.(?:"[^"]+"|\\w+))?)\\s'
        '[^;]*\\mSET\\s+UNLOGGED\\M', 'gi') name
    HAVING pg_catalog.count(*) OPERATOR(pg_catalog.>) 0;
END $$;

CREATE FUNCTION cdc_internal.create_unlogging_trigger() RETURNS void
LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    DROP EVENT TRIGGER IF EXISTS pg_cdc_unlogging;
    CREATE EVENT TRIGGER pg_cdc_unlogging ON ddl_command_start WHEN TAG IN ('ALTER TABLE')
        EXECUTE FUNCTION cdc_internal.on_unlogging();
END $$;
