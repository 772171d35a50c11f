/* A server that this release refuses keeps objects that the earlier one can go on with. */
SELECT cdc_internal.require_version(current_setting('server_version_num')::integer);

/* Without its stamp a table is looked at again, and reported if this release describes it differently. */
DELETE FROM cdc_internal.stamps;
SELECT cdc_internal.create_unlogging_trigger() FROM cdc_internal.service WHERE has_triggers;
UPDATE cdc_internal.service SET format = DEFAULT;
DELETE FROM cdc_internal.own_ddl;
