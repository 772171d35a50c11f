/*
 * What the log reader has stored.  It writes these tables and the change tables, each batch in one
 * transaction, so any snapshot of them shows one point of the stream.
 */

/*
 * The log reader's position.  Each batch replaces the row with one that has the next id.  The key then refuses a second
 * writer, and the row is found at once however many dead ones an old snapshot keeps alive.
 *
 * read_lsn and partial_lsn are the WAL's own.  Every other LSN that we store has an offset added, which lets ours keep
 * rising on a cluster whose own are lower: that of the last row of lsn_offsets before it, or else lsn_offset.
 */
CREATE TABLE cdc_internal.positions (
    id              bigint PRIMARY KEY,
    read_lsn        pg_lsn NOT NULL,  -- every transaction that committed below it is stored
    partial_lsn     pg_lsn,           -- a transaction that is stored in part, and not yet readable
    partial_changes bigint,           -- how many of its changes are stored
    lsn_offset      numeric(20) NOT NULL DEFAULT 0,
    max_lsn         pg_lsn NOT NULL,  -- the last transaction that is stored whole
    max_commit_time timestamptz
);

CREATE VIEW cdc_internal.position AS
    SELECT * FROM cdc_internal.positions ORDER BY id DESC LIMIT 1;

/* A row for each start of the server since the slot was made.  See sql/3-sources/reader/lsn_offsets.sql. */
CREATE TABLE cdc_internal.lsn_offsets (
    wal_lsn  pg_lsn PRIMARY KEY,  -- where the WAL ended when it started
    from_lsn pg_lsn NOT NULL,     -- wal_lsn plus the former offset
    to_lsn   pg_lsn NOT NULL      -- wal_lsn plus the new offset
);

/* When the server's clock was set, and when the server started.  See sql/3-sources/reader/clock.sql. */
CREATE TABLE cdc_internal.clock_steps (
    server_started timestamptz,
    shown          timestamptz,           -- by the clock just after the step
    step           interval NOT NULL,     -- zero for a start
    seen_at        timestamptz NOT NULL,  -- that same moment, by the clock as it is set now
    skipped_from   timestamptz,           -- history has no time between this and "shown"
    set_back_from  timestamptz,           -- what the clock showed before, where it went back
    PRIMARY KEY (server_started, shown)
);

/* Where each source's changes go, as of the log reader's position. */
CREATE TABLE cdc_internal.routes (
    source_id integer PRIMARY KEY,
    route     jsonb NOT NULL
);

/* The transactions that history mentions. */
CREATE TABLE cdc_internal.transactions (
    lsn              pg_lsn PRIMARY KEY,
    xid              xid8 NOT NULL,
    commit_time      timestamptz NOT NULL,  -- never less than that of an earlier LSN
    instances        integer[] NOT NULL,
    was_unsettled    boolean NOT NULL,      -- it was logged but not yet visible when it was stored
    changed_by       name,
    context          text,                  -- JSON, which the log reader does not parse
    application_name text,
    client_addr      inet,
    uncaptured       integer[],             -- the OIDs of the other tables that it wrote
    is_erased        boolean                -- it has lost changes to an erasure
);
CREATE INDEX ON cdc_internal.transactions (commit_time, lsn);
CREATE INDEX ON cdc_internal.transactions (lsn) WHERE was_unsettled;

/* The transactions that history mentions, and the last one read whatever it changed. */
CREATE VIEW cdc_internal.commit_times AS
    SELECT lsn, commit_time FROM cdc_internal.transactions WHERE lsn < (SELECT max_lsn FROM cdc_internal.position)
    UNION ALL
    SELECT max_lsn, max_commit_time FROM cdc_internal.position WHERE max_commit_time IS NOT NULL;

/* An instance's history is a run of change tables.  None is ever rewritten. */
CREATE TABLE cdc_internal.change_tables (
    id          integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    instance_id integer NOT NULL,
    shape       jsonb NOT NULL,
    first_lsn   pg_lsn NOT NULL,
    last_lsn    pg_lsn,     -- NULL for the one that is being written, and 0/0 for one that stayed empty
    shared      smallint[]  -- the ordinals of the columns that have shared values
);
CREATE INDEX ON cdc_internal.change_tables (instance_id, id);

/*
 * Where each instance's history starts.  min_lsn rises only past what there was to remove, so a position
 * on a quiet table does not expire.  A row outlives its instance until cleanup has removed all of that.
 */
CREATE TABLE cdc_internal.low_marks (
    instance_id integer PRIMARY KEY,
    min_lsn     pg_lsn NOT NULL,
    min_time    timestamptz NOT NULL,            -- from when on the table's state is known
    is_raised   boolean NOT NULL DEFAULT false,  -- cleanup has raised min_lsn
    expired_lsn pg_lsn NOT NULL,                 -- nothing below it is readable
    swept_lsn   pg_lsn NOT NULL                  -- how far its rows of "transactions" have followed
);

/* Changes that name no row.  They are kept apart so that a reader finds them without a scan. */
CREATE TABLE cdc_internal.markers (
    instance_id integer,
    lsn         pg_lsn,
    seqval      bigint,
    operation   integer NOT NULL,
    reason      text NOT NULL,
    PRIMARY KEY (instance_id, lsn, seqval)
);

/* Stretches of an instance's history that are missing.  Nothing is captured while one is open. */
CREATE TABLE cdc_internal.gaps (
    instance_id integer,
    from_lsn    pg_lsn,
    to_lsn      pg_lsn,
    from_time   timestamptz NOT NULL,  -- at or before its start
    to_time     timestamptz,
    reason      text NOT NULL,
    PRIMARY KEY (instance_id, from_lsn)
);

/* The schema changes of each instance's table. */
CREATE TABLE cdc_internal.ddl_history (
    instance_id   integer,
    lsn           pg_lsn,
    seqval        bigint,
    commit_time   timestamptz NOT NULL,
    instance_name text NOT NULL,
    source_schema name NOT NULL,
    source_table  name NOT NULL,
    former_name   text,  -- of the table, before this change
    command       text,
    change        text NOT NULL,
    is_retype     boolean NOT NULL,
    is_drop       boolean NOT NULL,
    left_marker   boolean NOT NULL,
    converted     smallint[],  -- the ordinals of the columns whose values it changed
    former_key    smallint[],  -- where it changed the instance's key
    effect        jsonb,       -- of its marker: see sql/4-capture/history/marker_effects.sql
    rewritten     smallint[],  -- of the converted columns, those whose new values are no cast of the old ones
    PRIMARY KEY (instance_id, lsn, seqval)
);

/*
 * The queues: a row per segment, in the format that crate protocol defines.  Cleanup empties a queue's last
 * row rather than delete it, so that row always tells where the queue ends.
 */
CREATE TABLE cdc_internal.queue (
    publication_id integer,
    last_lsn       pg_lsn,           -- the last transaction that it touches
    segments       bigint,           -- its number
    transactions   bigint NOT NULL,  -- how many have ended, here and before
    commands       bigint NOT NULL,  -- how many changes are queued, here and before
    complete_lsn   pg_lsn NOT NULL,  -- the last transaction that has ended
    mark           bigint NOT NULL,  -- the commit time of last_lsn
    after_lsn      pg_lsn NOT NULL,  -- complete_lsn before this segment
    bytes_before   bigint NOT NULL,  -- the size of all earlier segments
    bytes          bigint NOT NULL,  -- the same, with this segment
    stored_at      timestamptz NOT NULL,
    unsettled_xids xid8[],           -- its transactions that were logged but not yet visible
    segment        bytea,
    PRIMARY KEY (publication_id, last_lsn, segments)
);
ALTER TABLE cdc_internal.queue ALTER segment SET STORAGE EXTERNAL;  -- it is compressed already
CREATE INDEX ON cdc_internal.queue (publication_id, after_lsn) WHERE unsettled_xids IS NOT NULL;

/* What large transactions have done so far, in parts that look like segments.  It may be lost at any time. */
CREATE UNLOGGED TABLE cdc_internal.queue_ahead (
    xid            xid8,
    publication_id integer,
    commands       bigint,           -- how many of its changes the earlier parts have
    after_lsn      pg_lsn NOT NULL,  -- the last transaction that the queue had by then
    segment        bytea NOT NULL,
    PRIMARY KEY (xid, publication_id, commands)
);
ALTER TABLE cdc_internal.queue_ahead ALTER segment SET STORAGE EXTERNAL;

/* The tracer tokens that have reached their queue. */
CREATE TABLE cdc_internal.queued_tracers (
    id             bigint PRIMARY KEY,
    publication_id integer NOT NULL,
    lsn            pg_lsn NOT NULL,
    commit_time    timestamptz NOT NULL,
    queued_at      timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON cdc_internal.queued_tracers (publication_id, lsn);

/* How each leg has done over the last day.  See sql/5-views/samples.sql. */
CREATE TABLE cdc_internal.samples (
    leg   text,
    name  text,              -- of a publication or a subscription, or '' for the whole leg
    at    timestamptz,
    lag   real NOT NULL,     -- in seconds
    total numeric NOT NULL,  -- bytes of WAL read, or changes queued or applied
    rate  real,              -- what "total" has grown by in each second
    bytes bigint NOT NULL,   -- of WAL or of a queue, that are kept for it
    PRIMARY KEY (leg, name, at)
);
CREATE INDEX ON cdc_internal.samples (at);

/* The last row of a queue, if it ever had one. */
CREATE FUNCTION cdc_internal.queue_head(publication integer) RETURNS SETOF cdc_internal.queue
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM cdc_internal.queue WHERE publication_id = publication
    ORDER BY last_lsn DESC, segments DESC LIMIT 1;
END;

/* The publications that have a queue, found by an index probe each. */
CREATE FUNCTION cdc_internal.queue_ids() RETURNS SETOF integer
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found(id) AS (
        SELECT min(publication_id) FROM cdc_internal.queue
        UNION ALL
        SELECT (SELECT min(publication_id) FROM cdc_internal.queue WHERE publication_id > id)
        FROM found WHERE id IS NOT NULL
    )
    SELECT id FROM found WHERE id IS NOT NULL
$$;

CREATE FUNCTION cdc_internal.change_table_name(id integer) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'cdc_internal.changes_' || id::text;
