/*
 * What an agent calls on a subscriber that has the extension too, so that this one's history and queues can say where
 * a transaction has come from.  extension/src/ingest/control.rs reads it.
 */

/* A time as the queue holds it. */
CREATE FUNCTION cdc_internal.microseconds(at timestamptz) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN extract(epoch FROM at - timestamptz '2000-01-01 UTC') * 1000000;

/* Comes before the transaction's first change.  A "first_time" of NULL is now. */
CREATE FUNCTION cdc_internal.relay(caller cdc_internal.caller, first_time bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.send('relay', coalesce(first_time, cdc_internal.microseconds(now()))::text, NULL);
END $$;

/* Says who made all of the transaction's changes. */
CREATE FUNCTION cdc_internal.relay_author(caller cdc_internal.caller, author json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    PERFORM cdc_internal.send(
        'author',
        format(E'%s\t%s\t%s', author->>'client_addr', author->>'application_name', (author->>'changed_by')::name),
        (author->>'context')::jsonb::text);
END $$;
