CREATE SCHEMA cdc;
CREATE SCHEMA cdc_internal;
COMMENT ON SCHEMA cdc IS 'made by pgcdc log-reader for a remote distributor';
COMMENT ON SCHEMA cdc_internal IS 'private to pg_cdc; CALL cdc.remove_pg_cdc() removes all of it, and its slot';
