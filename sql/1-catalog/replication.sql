/* What users have declared for replication, and what agents report.  Ingest never reads these tables. */

CREATE TABLE cdc_internal.publications (
    id             integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    name           text NOT NULL UNIQUE,
    max_queue_age  interval,
    max_queue_size bigint,
    has_details    boolean,  -- see require_details()
    is_whole       boolean,  -- it has the whole database
    conflicts      text,     -- the rule of its two-way subscriptions; NULL while it has none
    two_way_since  timestamptz
);

/* The schemas whose tables are all articles, but for those that were dropped by name. */
CREATE TABLE cdc_internal.published_schemas (
    id             integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    publication_id integer REFERENCES cdc_internal.publications ON DELETE CASCADE,  -- NULL for one that is captured
    name           name NOT NULL,
    schema         oid  -- NULL while no schema has that name.  pg_upgrade would refuse a regnamespace.
);

/* The options that the new tables of a captured schema get. */
CREATE TABLE cdc_internal.schema_options (
    id          integer PRIMARY KEY REFERENCES cdc_internal.published_schemas ON DELETE CASCADE,
    gate        regrole,
    tablespace  name,
    retention   interval,
    on_truncate text NOT NULL
);

/* The tables of those that someone has disabled. */
CREATE TABLE cdc_internal.disabled_tables (relation regclass PRIMARY KEY);

/* The published schemas, and every schema for a publication of the whole database. */
CREATE VIEW cdc_internal.schemas_in_publications AS
    SELECT publication_id, name, schema FROM cdc_internal.published_schemas WHERE publication_id IS NOT NULL
    UNION ALL
    SELECT p.id, nspname, n.oid FROM cdc_internal.publications p, pg_namespace n
    WHERE is_whole AND nspname !~ '^(pg_|(information_schema|pgcdc|cdc|cdc_internal)$)';

CREATE TABLE cdc_internal.exclusions (
    publication_id integer REFERENCES cdc_internal.publications ON DELETE CASCADE,
    relation       regclass,
    PRIMARY KEY (publication_id, relation)
);

CREATE TABLE cdc_internal.articles (
    id             integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    publication_id integer NOT NULL REFERENCES cdc_internal.publications,
    source_id      integer NOT NULL REFERENCES cdc_internal.sources,
    is_of_schema   boolean NOT NULL,  -- it is here because its schema is
    destination    name[],            -- schema and name; NULL for the source's own, whatever they become
    columns        name[],            -- NULL for all, present and future
    filter         text,
    filter_tree    text,              -- the filter's parse tree
    definition     jsonb,             -- see sql/plain/2-descriptions/definition.sql
    version        integer NOT NULL DEFAULT 0,  -- counts the changes that subscribers were sent
    operations     text[],            -- NULL for all
    UNIQUE (source_id, publication_id)
);
CREATE UNIQUE INDEX ON cdc_internal.articles (publication_id, (definition->>'schema'), (definition->>'name'));

/* DDL on partitions that their articles have yet to follow.  See postponing.sql. */
CREATE TABLE cdc_internal.postponed (source_id integer NOT NULL, relations oid[] NOT NULL);

/* The former names of renamed or dropped articles.  A table that takes one is probably meant to be published. */
CREATE TABLE cdc_internal.former_names (
    publication_id integer REFERENCES cdc_internal.publications ON DELETE CASCADE,
    name           text,
    options        text NOT NULL,  -- the article's, as arguments of cdc.add_article()
    PRIMARY KEY (publication_id, name)
);

/* A subscription's id is random, so that a subscriber never takes one's position for another's. */
CREATE TABLE cdc_internal.subscriptions (
    id             uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    name           text NOT NULL UNIQUE,
    publication_id integer NOT NULL REFERENCES cdc_internal.publications,
    subscriber     text,  -- NULL for a pull subscription
    if_not_empty   text NOT NULL,
    read_only      boolean NOT NULL,
    apply_mode     text NOT NULL,
    fast_copy      text NOT NULL,
    copy_jobs      integer,  -- NULL leaves it to the agent
    is_paused      boolean NOT NULL DEFAULT false,
    origin         jsonb,  -- under snapshot => false: the point of the stream that the subscriber is said to be at
    on_drop        text,   -- NULL for 'keep'
    format         text,   -- NULL for 'postgres'
    commit_interval interval,
    string_columns text[],
    origin_column  text,
    two_way        boolean
);

/* What agents report.  The subscriber's own record of its position is the true one, and may be ahead. */
CREATE TABLE cdc_internal.deliveries (
    subscription_id uuid PRIMARY KEY REFERENCES cdc_internal.subscriptions ON DELETE CASCADE,
    epoch           uuid NOT NULL DEFAULT gen_random_uuid(),  -- a subscriber that has another needs a snapshot
    revision        integer NOT NULL DEFAULT 1,               -- an agent that knows another starts afresh
    state           text NOT NULL DEFAULT 'new'
                    CHECK (state IN ('new', 'snapshot', 'streaming', 'retrying', 'stopped', 'expired')),
    kept_lsn        pg_lsn NOT NULL,  -- its snapshot will meet the stream here or later
    applied_lsn     pg_lsn,           -- NULL until the snapshot is applied
    snapshot_ids    uuid[] NOT NULL DEFAULT '{}',  -- the last ten; see agent_record_snapshot()
    last_sync_time  timestamptz,
    transactions    bigint NOT NULL DEFAULT 0,  -- delivered so far
    commands        bigint NOT NULL DEFAULT 0,
    agent_pid       integer,
    agent_since     timestamptz,
    agent_is_once   boolean,
    reported_at     timestamptz,
    blocked_by      text,
    copied_rows     bigint,  -- of a copy that is under way
    copied_percent  integer,
    error           jsonb,
    witnesses       uuid[],  -- see former_columns.sql
    dropped_tables  text[],  -- the subscriber's copies of tables that the publisher has dropped
    surroundings    jsonb    -- see Surroundings in crate protocol
);

CREATE TABLE cdc_internal.article_deliveries (
    subscription_id uuid REFERENCES cdc_internal.subscriptions ON DELETE CASCADE,
    article_id      integer REFERENCES cdc_internal.articles ON DELETE CASCADE,
    request         uuid,  -- the last call for a new copy
    fulfilled       uuid,  -- the last that the subscriber has had
    state           text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'copying', 'streaming')),
    rows_copied     bigint,
    copied_at       timestamptz,
    validated_at    timestamptz,
    differences     bigint,
    PRIMARY KEY (subscription_id, article_id)
);
CREATE INDEX ON cdc_internal.article_deliveries (subscription_id) WHERE state = 'copying' OR differences > 0;

/* What has happened to each subscription.  Agents obey the rows for 'skip', 'overwrite' and 'keep'. */
CREATE TABLE cdc_internal.events (
    subscription_id uuid REFERENCES cdc_internal.subscriptions ON DELETE CASCADE,
    id              bigint GENERATED ALWAYS AS IDENTITY,
    epoch           uuid NOT NULL,
    happened_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    caused_by       name NOT NULL DEFAULT session_user,
    event           text NOT NULL,
    message         text NOT NULL,
    lsn             pg_lsn,
    sqlstate        text,
    table_name      text,
    key             text,
    transactions    bigint NOT NULL,
    commands        bigint NOT NULL,
    PRIMARY KEY (subscription_id, id)
);

/* A row for each bulk copy.  An error's message is not kept, since it may quote a value. */
CREATE TABLE cdc_internal.copy_runs (
    id             bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    copied_by      regrole NOT NULL,
    finished_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    duration       interval NOT NULL,
    subscription   text,
    source         text NOT NULL,
    destination    text NOT NULL,
    mode           text NOT NULL,
    engine         text NOT NULL,
    reason         text NOT NULL,
    parts          bigint NOT NULL,
    rows           bigint NOT NULL,
    rejected       bigint NOT NULL,
    bytes          bigint NOT NULL,
    error_sqlstate text
);
CREATE INDEX ON cdc_internal.copy_runs (copied_by, id);

CREATE TABLE cdc_internal.tracers (
    id             bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    publication_id integer NOT NULL REFERENCES cdc_internal.publications ON DELETE CASCADE,
    posted_at      timestamptz NOT NULL DEFAULT clock_timestamp()
);

/* A row for each subscription that a token was posted to. */
CREATE TABLE cdc_internal.tracer_deliveries (
    subscription_id uuid REFERENCES cdc_internal.subscriptions ON DELETE CASCADE,
    tracer_id       bigint REFERENCES cdc_internal.tracers ON DELETE CASCADE,
    delivered_at    timestamptz,
    PRIMARY KEY (subscription_id, tracer_id)
);
