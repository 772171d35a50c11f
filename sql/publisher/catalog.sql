
/*
 * What pgcdc log-reader installs on a remote publisher, together with sql/plain (see client/src/log_reader/publisher).
 * It all belongs to the log reader's role, and needs no superuser but for the event triggers.
 */

/* One row. */
CREATE TABLE cdc_internal.service (
    is_only_row  boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    format       integer NOT NULL DEFAULT 1,    -- of these tables, and of reports
    slot_name    name NOT NULL,                 -- which tells whose they are
    turn         text,                          -- of the one log reader that may change them
    has_triggers boolean NOT NULL DEFAULT false,
    publication  text,                          -- its stamp, when we made it
    published    name[] NOT NULL DEFAULT '{}',  -- the schemas whose new tables are sources from the start
    schemas      jsonb                          -- as the log reader last reported them; NULL until it has reported every table
);

/* Each table, as it was last reported.  Whoever reports it holds this row, so reports commit in the order of their serials. */
CREATE TABLE cdc_internal.tables (
    relation regclass PRIMARY KEY,
    request  bigint NOT NULL DEFAULT 0,
    uses     jsonb NOT NULL DEFAULT '[]',  -- rows of the distributor's cdc_internal.uses, as of that request
    serial   bigint NOT NULL DEFAULT 0,
    portrait jsonb
);
CREATE SEQUENCE cdc_internal.serials;

/* When the log reader last looked at each.  Apart, so that a look never makes a user's DDL fail to serialize. */
CREATE TABLE cdc_internal.stamps (
    relation regclass PRIMARY KEY,
    stamp    numeric NOT NULL
);

/* A row that no other transaction ever sees, while we run DDL of our own.  Anyone could set a parameter. */
CREATE TABLE cdc_internal.own_ddl (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid()
);

/* Without event triggers nothing would fit a table's identity when its key changes, so it is FULL throughout. */
CREATE VIEW cdc_internal.uses AS
    SELECT s.id AS source_id, use, u.id, name, needs_old_rows OR NOT has_triggers AS needs_old_rows, refuses_truncate, u.key, columns, filter_columns
    FROM cdc_internal.sources s JOIN cdc_internal.tables USING (relation), cdc_internal.service,
         jsonb_to_recordset(uses) AS u(use text, id integer, name text, needs_old_rows boolean, refuses_truncate boolean,
                                       key smallint[], columns smallint[], filter_columns smallint[]);

CREATE FUNCTION cdc_internal.portrait_of(shadow regclass) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN NULL::jsonb;

/* A copy of the database has no slot, and there we stay inert. */
CREATE FUNCTION cdc_internal.is_at_home() RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM cdc_internal.service JOIN pg_replication_slots USING (slot_name) WHERE database = current_database())
$$;

CREATE FUNCTION cdc_internal.lock_type(id oid, is_exclusive boolean) RETURNS void
LANGUAGE sql AS $$
    SELECT CASE WHEN is_exclusive THEN pg_advisory_xact_lock(key) ELSE pg_advisory_xact_lock_shared(key) END
    FROM (SELECT (x'70636463'::bigint << 32) + id::bigint) lock(key)
$$;

CREATE FUNCTION cdc_internal.start_decoding(relation oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.stop_decoding(r.oid) FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
    WHERE pubname = 'pg_cdc' AND prrelid = relation;
    EXECUTE format('ALTER PUBLICATION pg_cdc ADD TABLE ONLY %s', relation::regclass);
END $$;

CREATE FUNCTION cdc_internal.stop_decoding(membership oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE (SELECT format('ALTER PUBLICATION pg_cdc DROP TABLE ONLY %s', prrelid::regclass) FROM pg_publication_rel WHERE oid = membership);
END $$;
