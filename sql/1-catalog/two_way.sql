/* For databases that write to the same tables.  sql/4-replication/two_way explains these. */

/* The id of this database among those that write to the same tables.  It has none until it first does. */
CREATE TABLE cdc_internal.node (
    id       uuid NOT NULL DEFAULT gen_random_uuid(),
    is_there boolean PRIMARY KEY DEFAULT true CHECK (is_there)
);

/* How much this database has of each other node's changes: see Clock in crate protocol.  That node's agent keeps it. */
CREATE TABLE cdc_internal.clocks (
    node       uuid,
    relation   bigint,  -- 0 for all tables
    name       text NOT NULL,
    lsn        pg_lsn NOT NULL,
    visibility jsonb NOT NULL,
    last_lsn   pg_lsn NOT NULL,
    PRIMARY KEY (node, relation)
);

/* What each of them was at that point of its stream. */
CREATE TABLE cdc_internal.peers (
    node      uuid PRIMARY KEY,
    conflicts text NOT NULL,
    since     bigint NOT NULL,
    seen      jsonb NOT NULL  -- its own clocks
);

/* Each node's last change to each table that this database has.  This one is the nil UUID. */
CREATE TABLE cdc_internal.table_versions (
    relation      bigint,
    node          uuid,
    lsn           pg_lsn NOT NULL,
    wholesale_lsn pg_lsn,  -- the last that no commands name row by row
    converted_lsn pg_lsn,  -- the last that gave the rows other values, as by ALTER COLUMN ... USING
    PRIMARY KEY (relation, node)
);

/* The same for each row, deleted ones too, for as long as another node may not know of the change. */
CREATE TABLE cdc_internal.row_versions (
    relation bigint NOT NULL,
    key      bytea NOT NULL,  -- a digest
    node     uuid NOT NULL,
    lsn      pg_lsn NOT NULL,
    xid      xid8 NOT NULL,
    time     bigint NOT NULL
);
CREATE INDEX ON cdc_internal.row_versions (key);
CREATE INDEX ON cdc_internal.row_versions (node, lsn);

/* Which table or column of another node each of ours is.  A number of 0 is the table. */
CREATE TABLE cdc_internal.counterparts (
    installation text,  -- ours, since a restore changes OIDs and numbers
    relation     oid,
    number       smallint,
    alias        text,  -- the other's installation/relation/number
    PRIMARY KEY (alias, installation, relation, number)
);
CREATE INDEX ON cdc_internal.counterparts (relation);

/* What a two-way table's rows got in each column when that was added. */
CREATE TABLE cdc_internal.fills (
    source_id integer REFERENCES cdc_internal.sources ON DELETE CASCADE,
    number    smallint,
    value     text,
    PRIMARY KEY (source_id, number)
);
