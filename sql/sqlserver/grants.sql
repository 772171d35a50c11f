SELECT cdc_internal.protect(id) FROM cdc_internal.members
WHERE (type, identity) = ('table', 'sys.cdc_cleanup_job') AND is_new;
GRANT SELECT ON sys.cdc_cleanup_job TO PUBLIC;
SELECT cdc_internal.open_new_members('pg_cdc_sqlserver');

/* pg_cdc makes cdc.fn_cdc_get_all_changes_<instance> and its sibling, once this script has ended. */
UPDATE cdc_internal.instances SET needs_refresh = true;
