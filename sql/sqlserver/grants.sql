SELECT cdc_internal.protect('sys.cdc_cleanup_job', holds_values => false);
GRANT USAGE ON SCHEMA sys TO PUBLIC;
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA sys TO PUBLIC;
GRANT SELECT ON ALL TABLES IN SCHEMA sys TO PUBLIC;
GRANT SELECT ON cdc.change_tables, cdc.index_columns, cdc.lsn_time_mapping, cdc.cdc_jobs TO PUBLIC;

/* pg_cdc makes cdc.fn_cdc_get_all_changes_<instance> and its sibling, once this script has ended. */
UPDATE cdc_internal.instances SET needs_refresh = true;
