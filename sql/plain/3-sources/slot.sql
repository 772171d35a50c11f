/* Why a slot cannot give the WAL from a position on, or NULL.  "slot" is NULL where there is none of that name. */
CREATE FUNCTION cdc_internal.slot_fault(name name, slot pg_replication_slots, read_lsn pg_lsn) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    RETURN format('Replication slot %s ', name) || CASE
        WHEN slot.slot_name IS NULL THEN 'has been dropped.'
        WHEN slot.wal_status = 'lost'
            THEN 'has lost WAL that it needs; see max_slot_wal_keep_size and idle_replication_slot_timeout.'
        WHEN slot.confirmed_flush_lsn > read_lsn THEN 'has been moved past changes that were not captured.'
    END;
END $$;

/* Which transactions a snapshot sees, as an agent takes it. */
CREATE FUNCTION cdc_internal.visibility_of(seen pg_snapshot) RETURNS jsonb
LANGUAGE sql STABLE
RETURN jsonb_build_object('xmax', pg_snapshot_xmax(seen)::text::numeric,
                          'running', ARRAY(SELECT pg_snapshot_xip(seen)::text::numeric));
