/*
 * What pgcdc log-reader installs on a remote publisher, together with sql/plain (see crate log-reader).
 * It all belongs to the log reader's role, and needs no superuser but for the event triggers.
 *
 * A change to a table here or in sql/plain/1-catalog/tables.sql needs a script in upgrades/.
 */

/* One row, about the distributor that this publisher serves. */
CREATE TABLE cdc_internal.service (
    is_only_row  boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    format       integer NOT NULL DEFAULT 2,    -- of all our objects here
    slot_name    name NOT NULL,                 -- which tells whose they are
    turn         text,                          -- of the one log reader that may change them
    has_triggers boolean NOT NULL DEFAULT false,
    publication  text,                          -- its stamp, when we made it
    published    name[] NOT NULL DEFAULT '{}',  -- the schemas whose new tables are sources from the start
    schemas      jsonb,                         -- as last reported; NULL until every table has been
    parents_lsn  pg_lsn DEFAULT '0/0'           -- pg_cdc_parents exists from here on; NULL until take_turn() knows
);

/*
 * Each table, as it was last reported.  Whoever reports it holds this row, so reports commit in the order of their
 * serials.
 */
CREATE TABLE cdc_internal.tables (
    relation regclass PRIMARY KEY,
    request  bigint NOT NULL DEFAULT 0,
    uses     jsonb NOT NULL DEFAULT '[]',  -- rows of the distributor's cdc_internal.uses, as of that request
    serial   bigint NOT NULL DEFAULT 0,
    -- The full description.  Its name stays that of 0.1.0, whose trigger may be waiting for an upgrade and then read
    -- it.
    portrait jsonb
);
CREATE SEQUENCE cdc_internal.serials;

/*
 * Each table's stamp when the log reader last looked.  It is a table of its own, so that a look never makes a user's
 * DDL fail to serialize.
 */
CREATE TABLE cdc_internal.stamps (
    relation regclass PRIMARY KEY,
    stamp    numeric NOT NULL
);

/*
 * It has a row, which no other transaction ever sees, while we run DDL of our own.  A parameter would not do, since
 * anyone could set that.
 */
CREATE TABLE cdc_internal.own_ddl (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid()
);

/* The tables that have left our publication for the length of the current command.  See unlogging.sql. */
CREATE TABLE cdc_internal.unlogging (
    relation oid PRIMARY KEY
);
