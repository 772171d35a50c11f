/* Pausing the log reader. */

/* Waits for the batch that is being stored, and keeps the next from starting until this transaction ends. */
CREATE FUNCTION cdc_internal.hold_reader() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE cdc_internal.positions IN EXCLUSIVE MODE;
END $$;

CREATE FUNCTION cdc_internal.set_paused(caller cdc_internal.caller, paused boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'pause or resume capture');
    PERFORM cdc_internal.require_enabled();
    PERFORM cdc_internal.hold_reader();
    UPDATE cdc_internal.log_reader SET is_paused = paused;
END $$;

CREATE PROCEDURE cdc.pause_capture()
BEGIN ATOMIC
    SELECT cdc_internal.set_paused(cdc_internal.caller(), true);
END;
COMMENT ON PROCEDURE cdc.pause_capture IS 'stops the log reader; the server keeps the WAL until it is resumed';

CREATE PROCEDURE cdc.resume_capture()
BEGIN ATOMIC
    SELECT cdc_internal.set_paused(cdc_internal.caller(), false);
END;
COMMENT ON PROCEDURE cdc.resume_capture IS 'lets the log reader go on from where it was paused';
