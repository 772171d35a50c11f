/*
 * The files of sql/plain need no library.  They are part of the extension, and pgcdc installs them on a remote
 * publisher too.  Each side gives them the view "uses", full_description_of(), is_at_home(), lock_type(),
 * start_decoding() and stop_decoding().
 */

/* The tables that are captured, published, or both. */
CREATE TABLE cdc_internal.sources (
    id          integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    relation    regclass NOT NULL UNIQUE,
    description jsonb NOT NULL,
    watched     oid[] NOT NULL,                    -- the relations by whose DDL it can change
    key         smallint[] NOT NULL DEFAULT '{}',  -- finds a row on a subscriber; empty for the whole row
    rewrite     name[],                            -- during a rewrite: the columns that get new values
    fills       jsonb                              -- by column name, the defaults that this rewrite will write out
);

/* The tables that hold a source's rows: itself, or its partitions. */
CREATE TABLE cdc_internal.leaves (
    relation  regclass,
    source_id integer REFERENCES cdc_internal.sources,
    bound     jsonb,  -- of a partition: what tells its rows from the others', if anything does
    PRIMARY KEY (relation, source_id)
);
CREATE INDEX ON cdc_internal.leaves (source_id);

/* The leaves that we gave REPLICA IDENTITY FULL, and what they had before. */
CREATE TABLE cdc_internal.identities (
    relation regclass PRIMARY KEY,
    former   "char" NOT NULL,  -- relreplident
    key      smallint[]        -- the columns that it logged, if any
);

CREATE TYPE cdc_internal.column_type AS (id regtype, typmod integer);

/* How a transaction tells the log reader something: it inserts a row and deletes it at once, and the WAL keeps it. */
CREATE TABLE cdc_internal.control (
    id      uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    kind    text NOT NULL,
    subject text NOT NULL,
    message text
);
