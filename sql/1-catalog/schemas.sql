\echo Use "CREATE EXTENSION pg_cdc" to load this file. \quit

/*
 * Schema cdc holds what users call, and cdc_internal the rest.
 *
 * A public routine runs with its caller's rights and does little more than pass cdc_internal.caller()
 * to a function in cdc_internal.  Such a function is SECURITY DEFINER, pins search_path, and checks
 * that caller first.  All other internal functions are reached only from those or from the log reader,
 * and inherit that search_path.  sql/6-entry-points/grants.sql lists who may execute what.
 */
CREATE SCHEMA cdc;
CREATE SCHEMA cdc_internal;

COMMENT ON SCHEMA cdc IS 'change data capture and transactional replication';
COMMENT ON SCHEMA cdc_internal IS 'private to pg_cdc';
