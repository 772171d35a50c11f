\echo Use "ALTER EXTENSION pg_cdc_sqlserver UPDATE" to load this file. \quit
