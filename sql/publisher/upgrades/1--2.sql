/* From the objects of 0.1.0 to those of 0.2.0. */

ALTER TABLE cdc_internal.service ALTER format SET DEFAULT 2;

/* 0.1.0 kept only a published table's bounds up to date. */
UPDATE cdc_internal.leaves SET bound = NULL
WHERE source_id NOT IN (SELECT source_id FROM cdc_internal.uses WHERE use = 'published');

DROP VIEW cdc_internal.uses;
CREATE TABLE cdc_internal.unlogging (
    relation oid PRIMARY KEY
);

ALTER TABLE cdc_internal.service ADD parents_lsn pg_lsn;
ALTER TABLE cdc_internal.service ALTER parents_lsn SET DEFAULT '0/0';

/* The next look at each partitioned source adds it. */
CREATE PUBLICATION pg_cdc_parents WITH (publish = 'insert', publish_via_partition_root = false);
COMMENT ON PUBLICATION pg_cdc_parents IS 'private to pg_cdc';
DO $$
BEGIN
    IF current_setting('server_version_num')::integer >= 180000 THEN
        ALTER PUBLICATION pg_cdc_parents SET (publish_generated_columns = stored);
    END IF;
END $$;
UPDATE cdc_internal.service SET publication = concat_ws(' ', publication, p.oid)
FROM pg_publication p WHERE pubname = 'pg_cdc_parents';
