/* What psql shows of each name.  Those that start with sys.cdc_ are private. */

COMMENT ON FUNCTION sys.fn_cdc_get_min_lsn IS 'the start of a capture instance''s readable range';
COMMENT ON FUNCTION sys.fn_cdc_get_max_lsn IS 'the end of the readable range';
COMMENT ON FUNCTION sys.fn_cdc_increment_lsn IS 'the next LSN';
COMMENT ON FUNCTION sys.fn_cdc_decrement_lsn IS 'the LSN before';
COMMENT ON FUNCTION sys.fn_cdc_map_lsn_to_time IS 'when the transaction with an LSN committed';
COMMENT ON FUNCTION sys.fn_cdc_map_time_to_lsn IS 'the LSN of the transaction next to a time';
COMMENT ON FUNCTION sys.fn_cdc_get_column_ordinal IS 'a column''s bit in the update mask';
COMMENT ON FUNCTION sys.fn_cdc_is_bit_set IS '1 if an update mask has this bit';
COMMENT ON FUNCTION sys.fn_cdc_has_column_changed IS '1 if an update mask has this column';
COMMENT ON FUNCTION sys.sp_cdc_help_change_data_capture IS 'the capture instances, of one table or of all';
COMMENT ON FUNCTION sys.sp_cdc_get_captured_columns IS 'a capture instance''s columns';
COMMENT ON FUNCTION sys.sp_cdc_get_ddl_history IS 'the schema changes of a capture instance''s table';
COMMENT ON FUNCTION sys.sp_cdc_help_jobs IS 'the capture job and the cleanup job';
COMMENT ON FUNCTION sys.sp_cdc_generate_wrapper_function IS 'scripts for functions that read changes between two times';

COMMENT ON PROCEDURE sys.sp_cdc_enable_db IS 'as cdc.enable_db()';
COMMENT ON PROCEDURE sys.sp_cdc_disable_db IS 'as cdc.disable_db()';
COMMENT ON PROCEDURE sys.sp_cdc_enable_table IS 'captures a table with fixed columns, and refuses its TRUNCATE';
COMMENT ON PROCEDURE sys.sp_cdc_disable_table IS 'drops one capture instance of a table, or all';
COMMENT ON PROCEDURE sys.sp_cdc_cleanup_change_table(text, pg_lsn, bigint) IS 'lets history below an LSN expire';
COMMENT ON PROCEDURE sys.sp_cdc_cleanup_change_table(text, pg_lsn, bigint, integer) IS
    'lets history below an LSN expire, and gives 0';
COMMENT ON PROCEDURE sys.sp_cdc_change_job IS 'sets the cleanup job''s retention';
COMMENT ON PROCEDURE sys.sp_cdc_start_job IS 'resumes capture, or cleans up';
COMMENT ON PROCEDURE sys.sp_cdc_stop_job IS 'pauses capture';
COMMENT ON PROCEDURE sys.sp_cdc_add_job IS 'brings back a job that was dropped';
COMMENT ON PROCEDURE sys.sp_cdc_drop_job IS 'pauses capture, or keeps all history';
COMMENT ON PROCEDURE sys.sp_cdc_scan IS 'captures all that has committed, even while capture is paused';
COMMENT ON PROCEDURE sys.sp_cdc_enable_db_change_data_capture IS 'an early name of sys.sp_cdc_enable_db';
COMMENT ON PROCEDURE sys.sp_cdc_disable_db_change_data_capture IS 'an early name of sys.sp_cdc_disable_db';
COMMENT ON PROCEDURE sys.sp_cdc_enable_table_change_data_capture IS 'an early name of sys.sp_cdc_enable_table';
COMMENT ON PROCEDURE sys.sp_cdc_disable_table_change_data_capture IS 'an early name of sys.sp_cdc_disable_table';

COMMENT ON VIEW cdc.cdc_jobs IS 'the capture job and the cleanup job';
COMMENT ON VIEW cdc.change_tables IS 'each capture instance';
COMMENT ON VIEW cdc.index_columns IS 'each capture instance''s key';
COMMENT ON VIEW cdc.lsn_time_mapping IS 'each captured transaction''s commit time';
COMMENT ON VIEW sys.databases IS 'whether this database is enabled';
COMMENT ON VIEW sys.tables IS 'whether each table is captured';
COMMENT ON VIEW sys.dm_cdc_errors IS 'what is wrong with capture';
COMMENT ON VIEW sys.dm_cdc_log_scan_sessions IS 'the log reader''s state';
