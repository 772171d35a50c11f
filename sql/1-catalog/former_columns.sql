/*
 * A dump names our columns as its own release had them, but no version of the extension, so it is restored into today's
 * tables.  A column that has been renamed therefore stays under its former name too.  That one is always NULL, since
 * what a restore puts there is moved at once.
 */

CREATE FUNCTION cdc_internal.move_former_columns() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_TABLE_NAME = 'shadows' THEN
        SELECT NEW.portrait, NEW.foreseen, NULL, NULL
        INTO NEW.full_description, NEW.early_description, NEW.portrait, NEW.foreseen;
    ELSE
        SELECT NEW.witnesses, NULL INTO NEW.snapshot_ids, NEW.witnesses;
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER move_former_columns BEFORE INSERT ON cdc_internal.shadows
    FOR EACH ROW WHEN (NEW.portrait IS NOT NULL) EXECUTE FUNCTION cdc_internal.move_former_columns();
CREATE OR REPLACE TRIGGER move_former_columns BEFORE INSERT ON cdc_internal.deliveries
    FOR EACH ROW WHEN (NEW.witnesses IS NOT NULL) EXECUTE FUNCTION cdc_internal.move_former_columns();

/* Some restores run under session_replication_role = replica. */
DO $$
BEGIN
    ALTER TABLE cdc_internal.shadows ENABLE ALWAYS TRIGGER move_former_columns;
    ALTER TABLE cdc_internal.deliveries ENABLE ALWAYS TRIGGER move_former_columns;
END $$;
