-- pg_upgrade to 18 gives our publications publish_generated_columns = none.  That makes every update fail on a table
-- that has a generated column and REPLICA IDENTITY FULL.  This must run beside objects of any format.
DO $$
DECLARE
    publication name;
BEGIN
    FOR publication IN
        SELECT pubname FROM pg_publication p
        WHERE pubname IN ('pg_cdc', 'pg_cdc_parents') AND cdc_internal.omits_generated(p)
    LOOP
        INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
        EXECUTE format('ALTER PUBLICATION %I SET (publish_generated_columns = stored)', publication);
        DELETE FROM cdc_internal.own_ddl;
    END LOOP;
END $$
