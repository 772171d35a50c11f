/* Only the owner changes or runs any of it, whatever ALTER DEFAULT PRIVILEGES and pg_write_all_data would give. */

SELECT cdc_internal.pin_settings('{on_ddl, on_rewrite, poll, carry_out, visibility, check_index_drop}');

CREATE FUNCTION cdc_internal.refuse_outside_writer() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = TG_RELID) THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied to change %s', TG_RELID::regclass);
    END IF;
    RETURN NULL;
END $$;

DO $$
DECLARE
    name text;
BEGIN
    FOR name IN
        SELECT 'PUBLIC' UNION
        SELECT grantee::regrole::text FROM pg_default_acl, aclexplode(defaclacl)
        WHERE grantee NOT IN (0, quote_ident(current_user)::regrole)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA cdc, cdc_internal FROM %1$s; '
                       'REVOKE ALL ON ALL TABLES IN SCHEMA cdc_internal FROM %1$s; '
                       'REVOKE ALL ON ALL SEQUENCES IN SCHEMA cdc_internal FROM %1$s; '
                       'REVOKE ALL ON ALL ROUTINES IN SCHEMA cdc, cdc_internal FROM %1$s', name);
    END LOOP;
    -- An upgrade runs this file again, and must not lock the table that the application's set_context() writes.
    FOR name IN
        SELECT oid::regclass FROM pg_class c WHERE relnamespace = 'cdc_internal'::regnamespace AND relkind = 'r'
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'refuse_outside_writer')
    LOOP
        EXECUTE format('CREATE TRIGGER refuse_outside_writer BEFORE INSERT OR UPDATE OR DELETE ON %1$s '
                       'EXECUTE FUNCTION cdc_internal.refuse_outside_writer(); '
                       'ALTER TABLE %1$s ENABLE ALWAYS TRIGGER refuse_outside_writer', name);
    END LOOP;
END $$;

GRANT USAGE ON SCHEMA cdc, cdc_internal TO PUBLIC;
GRANT EXECUTE ON FUNCTION cdc.set_context, cdc_internal.check_index_drop TO PUBLIC;

/* pg_dump by the database's owner needs these.  They show only what the catalog does, and the uses' names. */
GRANT SELECT ON ALL TABLES IN SCHEMA cdc_internal TO PUBLIC;
GRANT SELECT ON ALL SEQUENCES IN SCHEMA cdc_internal TO PUBLIC;
