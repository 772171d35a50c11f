/*
 * What users have declared.  Their transactions write these tables.  Ingest never reads them, because
 * it may be hours behind: it learns of each declaration through the log (see sources/routes.sql).
 */

/* One row while the database is enabled.  It binds all our state to the place where it was made. */
CREATE TABLE cdc_internal.log_reader (
    is_only_row       boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    format            integer NOT NULL DEFAULT 1,  -- of this catalog and of the change tables
    system_identifier bigint NOT NULL,
    timeline          text NOT NULL,
    database          oid NOT NULL,
    is_paused         boolean NOT NULL DEFAULT false
);

/* The tables that are captured, published, or both. */
CREATE TABLE cdc_internal.sources (
    id              integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    relation        regclass NOT NULL UNIQUE,
    description     jsonb NOT NULL,
    row_types       oid[] NOT NULL,       -- the relations that define composite types in its columns
    key             smallint[] NOT NULL,  -- what finds a row on a subscriber; empty for the whole row
    needs_old_rows  boolean NOT NULL,     -- we rely on REPLICA IDENTITY FULL
    former_identity "char"                -- relreplident before we made it FULL, if we did
);

CREATE TABLE cdc_internal.instances (
    id        integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    name      text NOT NULL UNIQUE,
    source_id integer NOT NULL REFERENCES cdc_internal.sources,
    gate      regrole,
    key       smallint[] NOT NULL,  -- empty where the table has none
    has_net   boolean NOT NULL,
    min_lsn   pg_lsn NOT NULL
);
CREATE INDEX ON cdc_internal.instances (source_id);

/* A column's ordinal is its bit in the update mask, and names it in the change tables. */
CREATE TABLE cdc_internal.instance_columns (
    instance_id integer REFERENCES cdc_internal.instances ON DELETE CASCADE,
    ordinal     smallint,
    number      smallint NOT NULL,
    name        name NOT NULL,
    stored_type text NOT NULL,
    PRIMARY KEY (instance_id, ordinal)
);

CREATE TABLE cdc_internal.publications (
    id   integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    name text NOT NULL UNIQUE
);

CREATE TABLE cdc_internal.articles (
    id             integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    publication_id integer NOT NULL REFERENCES cdc_internal.publications,
    source_id      integer NOT NULL REFERENCES cdc_internal.sources,
    UNIQUE (source_id, publication_id)
);

/* The id is random, so that a subscriber never takes one subscription's position for another's. */
CREATE TABLE cdc_internal.subscriptions (
    id             uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    name           text NOT NULL UNIQUE,
    publication_id integer NOT NULL REFERENCES cdc_internal.publications,
    subscriber     text  -- NULL for a pull subscription
);

/* What agents report.  The subscriber's own record of its position is the true one, and may be ahead. */
CREATE TABLE cdc_internal.deliveries (
    subscription_id uuid PRIMARY KEY REFERENCES cdc_internal.subscriptions ON DELETE CASCADE,
    state           text NOT NULL DEFAULT 'new'
                    CHECK (state IN ('new', 'snapshot', 'streaming', 'retrying', 'stopped')),
    applied_lsn     pg_lsn,  -- NULL until the snapshot is applied
    last_sync_time  timestamptz,
    agent_pid       integer,
    reported_at     timestamptz,
    error           jsonb
);

/* The way into the stream: a row is written and deleted at once, and the log keeps it. */
CREATE TABLE cdc_internal.control (
    id      uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    message text NOT NULL
);

