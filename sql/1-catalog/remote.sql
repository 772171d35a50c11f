/* What a distributor knows of its remote publisher.  See sql/6-entry-points/remote/mirror.sql. */

/* One row where the publisher is remote. */
CREATE TABLE cdc_internal.publisher (
    is_only_row       boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    address           text NOT NULL,
    slot_name         name NOT NULL DEFAULT 'pg_cdc_' || replace(gen_random_uuid()::text, '-', ''),
    is_visited        boolean NOT NULL DEFAULT false,  -- a log reader may have made objects there
    identity          text,                            -- system identifier, timeline, database; NULL before a slot
    default_collation text,
    schemas           jsonb NOT NULL DEFAULT '{}',     -- their names by OID
    is_mirrored       boolean NOT NULL DEFAULT false,  -- every table has been reported since the slot was made
    fault             text,                            -- why its WAL after our position is not available
    offset_raised_for timestamptz                      -- the start of this server that last raised the LSN offset
);

/* The publishers that disable_db() has given up, until a log reader has removed what we have there. */
CREATE TABLE cdc_internal.former_publishers (
    slot_name name PRIMARY KEY,
    address   text NOT NULL,
    identity  text,
    problem   text
);

/* Which connection is the remote log reader's, and what that last reported. */
CREATE TABLE cdc_internal.reader_post (
    is_only_row  boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    reader_pid   integer,
    reader_since timestamptz,
    reported_at  timestamptz,
    is_decoding  boolean NOT NULL DEFAULT false,
    has_triggers boolean,      -- NULL where the publisher was given no event triggers, and false if they do not fire
    seen         pg_snapshot,  -- a recent snapshot of the publisher
    neighbours   jsonb NOT NULL DEFAULT '{}',  -- the commits beside the stored position; see crate log-reader
    log_end      pg_lsn,
    restart_lsn  pg_lsn,
    caught_up_at timestamptz,  -- all that had committed by then is stored
    answered     bigint,       -- the last question of cdc_internal.ask()
    failures     integer NOT NULL DEFAULT 0,
    last_failure text,
    advice       text
);

/*
 * An empty table for each of the publisher's, with its full description (sql/publisher/3-sources/full_descriptions.sql)
 * as of the stored position.
 */
CREATE TABLE cdc_internal.shadows (
    relation          regclass PRIMARY KEY,
    origin            oid UNIQUE,                      -- on the publisher; NULL once that is another cluster
    serial            bigint NOT NULL DEFAULT 0,       -- of its description; 0 until this slot has brought one
    full_description  jsonb NOT NULL,
    shape             text,                            -- tells whether someone else has altered it
    is_aside          boolean NOT NULL DEFAULT true,   -- it is in cdc_internal, because its name is taken
    early_description jsonb,                           -- a later one, whose report is yet to come
    has_missed        boolean NOT NULL DEFAULT false,  -- a change of partitions may have gone unreported
    trouble           text,                            -- why its uses cannot follow the full description
    advice            text,
    portrait          jsonb,                           -- see former_columns.sql
    foreseen          jsonb
);
CREATE INDEX ON cdc_internal.shadows (relation) WHERE is_aside OR serial = 0;
CREATE INDEX ON cdc_internal.shadows (relation) WHERE early_description IS NOT NULL;

/* Tables whose uses the publisher has yet to hear of, and the routes that wait for that. */
CREATE TABLE cdc_internal.requests (
    id         bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    origin     oid NOT NULL,
    route      jsonb,
    made_by    xid8 DEFAULT pg_current_xact_id(),
    is_refused boolean NOT NULL DEFAULT false,  -- for a reason that will not pass
    problem    text,
    advice     text
);
CREATE INDEX ON cdc_internal.requests (origin);

CREATE TABLE cdc_internal.unsent_tracers (
    id bigint PRIMARY KEY REFERENCES cdc_internal.tracers ON DELETE CASCADE
);

CREATE FUNCTION cdc_internal.is_remote() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM cdc_internal.publisher);
END $$;

CREATE FUNCTION cdc_internal.has_remote_reader() RETURNS boolean
LANGUAGE sql AS $$
    SELECT pg_stat_clear_snapshot();
    SELECT EXISTS (SELECT FROM cdc_internal.reader_post, pg_stat_get_activity(reader_pid)
                   WHERE pid = reader_pid AND backend_start <= reader_since);
$$;

/* What a remote publisher last reported of a table.  NULL for any table but a shadow. */
CREATE FUNCTION cdc_internal.full_description_of(shadow regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT full_description FROM cdc_internal.shadows WHERE relation = shadow);
END $$;

/* The OID by which the stream knows a source. */
CREATE FUNCTION cdc_internal.origin_of(source cdc_internal.sources) RETURNS oid
LANGUAGE sql STABLE
RETURN coalesce(((source).description#>>'{origin,table,relation}')::oid, (source).relation);

/* The low mark of an instance whose table a remote publisher has yet to prepare. */
CREATE FUNCTION cdc_internal.not_yet() RETURNS pg_lsn
LANGUAGE sql IMMUTABLE
RETURN 'FFFFFFFF/FFFFFFFF'::pg_lsn;
