-- The tables that release 0.1.0 did not make.  They are added to its schema pgcdc, and to a new one alike.

-- Which publisher feeds each subscription: a copy of that database has the same subscription ids.
CREATE TABLE pgcdc.publishers (
    subscription uuid PRIMARY KEY REFERENCES pgcdc.subscriptions ON DELETE CASCADE,
    identity     json,
    cut_over_at  timestamptz  -- from then on it may not write here
);

-- How many rows the agent has put into each table, and not deleted.  schema/own_rows.rs says why.
CREATE TABLE pgcdc.row_counts (
    subscription uuid REFERENCES pgcdc.subscriptions ON DELETE CASCADE,
    article      integer,
    row_count    bigint,  -- NULL where it is not known
    is_assumed   boolean NOT NULL,  -- it includes rows that the agent found there
    PRIMARY KEY (subscription, article)
);

-- For a whole database: what whole/objects.rs remembers of the objects other than tables.
CREATE TABLE pgcdc.objects (
    subscription uuid PRIMARY KEY REFERENCES pgcdc.subscriptions ON DELETE CASCADE,
    state        json NOT NULL
);
CREATE TABLE pgcdc.large_objects (id oid PRIMARY KEY);  -- those that we have brought

-- The rows that had to give way to others.  Row security hides them from pg_read_all_data, as their own tables might.
CREATE TABLE pgcdc.conflicts (
    id           bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    found_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    subscription text NOT NULL,
    table_name   text NOT NULL,
    key          jsonb NOT NULL,
    conflict     text NOT NULL,
    lsn          pg_lsn,          -- the publisher's transaction; NULL for a copy or an orphan
    winner       text NOT NULL,   -- 'publisher' or 'subscriber'
    losing_row   jsonb,           -- each value as text; NULL where a delete has lost
    winning_row  jsonb
);
ALTER TABLE pgcdc.conflicts ENABLE ROW LEVEL SECURITY;
CREATE INDEX ON pgcdc.conflicts (subscription, found_at);

CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.large_objects
    EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.objects
    EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.publishers
    EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.row_counts
    EXECUTE FUNCTION pgcdc.refuse_outsider();

-- Each subscription has a row there, for StoredPosition::flush() to lock.
INSERT INTO pgcdc.publishers (subscription) SELECT id FROM pgcdc.subscriptions;
