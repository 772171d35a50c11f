-- What the agent keeps on a subscriber.  position.rs reads the first table, and schema/replica.rs the others.
CREATE SCHEMA IF NOT EXISTS pgcdc;
COMMENT ON SCHEMA pgcdc IS 'how far pgcdc agent has brought this database';

CREATE TABLE pgcdc.subscriptions (
    id          uuid PRIMARY KEY,
    format      integer NOT NULL,
    name        text NOT NULL,
    epoch       uuid NOT NULL,
    turn        bigint NOT NULL,  -- the number of commits so far
    applied_lsn pg_lsn NOT NULL,
    mark        bigint NOT NULL,
    sight       json NOT NULL,    -- Position::visibility
    witness     uuid NOT NULL     -- Position::snapshot_id
);

CREATE TABLE pgcdc.articles (
    subscription uuid REFERENCES pgcdc.subscriptions ON DELETE CASCADE,
    article      integer,
    destination  text,  -- NULL once it has left the publication
    state        json NOT NULL,
    PRIMARY KEY (subscription, article)
);

CREATE TABLE pgcdc.types (
    subscription uuid PRIMARY KEY REFERENCES pgcdc.subscriptions ON DELETE CASCADE,
    state        json NOT NULL
);

-- Like any ordinary trigger, it does not fire for the agent.
CREATE FUNCTION pgcdc.refuse_writer() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE read_only_sql_transaction USING
        MESSAGE = format('table %I.%I is a read-only copy, which subscription "%s" feeds',
                         TG_TABLE_SCHEMA, TG_TABLE_NAME, TG_ARGV[0]),
        HINT = 'Write to the publisher.  If the subscription has been dropped, '
               'drop the table''s trigger pgcdc_read_only.';
END $$;

-- Nor does this one.  Definitions hold SQL that the agent runs, and pg_write_all_data needs no grant.
CREATE FUNCTION pgcdc.refuse_outsider() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_has_role('pg_write_all_data', 'USAGE')
       AND NOT (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = TG_RELID) THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied to change %s', TG_RELID::regclass);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.subscriptions
    EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.articles
    EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR UPDATE OR DELETE ON pgcdc.types
    EXECUTE FUNCTION pgcdc.refuse_outsider();
