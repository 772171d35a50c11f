\echo Use "CREATE EXTENSION pg_cdc" to load this file. \quit

/*
 * Schema cdc holds what users call, and cdc_internal the rest.
 *
 * A public routine runs with its caller's rights and does little more than pass cdc_internal.caller()
 * to an entry point in cdc_internal.  Entry points are SECURITY DEFINER, pin search_path, and check
 * that caller first.  All other internal functions are reached only from them or from the log reader,
 * and inherit that search_path.  grants.sql lists who may execute what.
 */
CREATE SCHEMA cdc;
CREATE SCHEMA cdc_internal;

COMMENT ON SCHEMA cdc IS 'change data capture and transactional replication';
COMMENT ON SCHEMA cdc_internal IS 'private to pg_cdc';
