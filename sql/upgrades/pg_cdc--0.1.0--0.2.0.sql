\echo Use "ALTER EXTENSION pg_cdc UPDATE" to load this file. \quit

SELECT cdc_internal.require_library();

/* They would run half old and half new.  grants.sql enables them again. */
ALTER EVENT TRIGGER pg_cdc_ddl DISABLE;
ALTER EVENT TRIGGER pg_cdc_rewrite DISABLE;

