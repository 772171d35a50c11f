/* The errors for a source whose recorded description is not what the catalog says now. */

CREATE FUNCTION cdc_internal.refuse_old_snapshot() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE serialization_failure USING
        MESSAGE = 'could not serialize access: a table or its capture has changed since this transaction began',
        HINT = 'Retry the transaction.';
END $$;

CREATE FUNCTION cdc_internal.refuse_unseen_change(relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.require_on_publisher(relation);
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('table %s was changed while pg_cdc''s event triggers did not fire', relation),
        HINT = 'CALL cdc.restart_capture() takes up its new shape.';
END $$;

CREATE FUNCTION cdc_internal.refuse_outdated(relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM cdc_internal.refuse_old_snapshot();
    END IF;
    PERFORM cdc_internal.refuse_unseen_change(relation);
END $$;
