\echo Use "ALTER EXTENSION pg_cdc_sqlserver UPDATE" to load this file. \quit

SELECT cdc_internal.protect('sys.cdc_cleanup_job');
