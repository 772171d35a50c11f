-- A database with objects of many kinds, of which a subscriber is given only some.
CREATE EXTENSION citext;
CREATE SCHEMA aside;
CREATE TABLE aside.kept (a int, b serial);
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TYPE pair AS (a int, b text);
CREATE TYPE span AS RANGE (subtype = float8);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE COLLATION bytewise (locale = 'C');
CREATE SEQUENCE tickets;

CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN n * 2;
CREATE FUNCTION secret() RETURNS int RETURN 1;
REVOKE EXECUTE ON FUNCTION secret FROM PUBLIC;
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE PROCEDURE tidy() LANGUAGE sql AS 'SELECT 1';
CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int);
CREATE OPERATOR ### (function = twice, rightarg = int);
CREATE CAST (pair AS json) WITH INOUT;
CREATE EVENT TRIGGER watch ON sql_drop EXECUTE FUNCTION on_ddl();

CREATE TABLE plain (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, note text NOT NULL DEFAULT '');
CREATE TABLE t (
    id serial PRIMARY KEY,
    state varchar(9) CHECK (state IN ('new', 'done')),
    n int DEFAULT twice(2) CONSTRAINT small CHECK (twice(n) < 100),
    m mood CONSTRAINT ranged CHECK (id BETWEEN 1 AND 9 AND m IS NOT NULL)
) WITH (fillfactor = 70);
CREATE INDEX t_by_state ON t (state) WHERE state IN ('new', 'done');
CREATE INDEX t_doubled ON t (twice(n));
ALTER TABLE t ADD CONSTRAINT later CHECK (n > 0) NOT VALID, ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON t TO pg_monitor USING (n > 0);
CREATE TRIGGER stamp BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE RULE quiet AS ON DELETE TO t DO INSTEAD NOTHING;
CREATE STATISTICS paired ON state, n FROM t;
COMMENT ON COLUMN t.state IS 'new or done';
GRANT SELECT ON t TO pg_monitor;
GRANT UPDATE (n) ON t TO pg_monitor;

CREATE TABLE ev (id int PRIMARY KEY, t_id int, v int) PARTITION BY RANGE (id);
CREATE TABLE ev1 PARTITION OF ev FOR VALUES FROM (0) TO (10);
CREATE INDEX ev1_own ON ev1 (v);
ALTER TABLE ev1 ADD CONSTRAINT ev1_once UNIQUE (v), ADD CONSTRAINT ev1_to_t FOREIGN KEY (t_id) REFERENCES t;

CREATE VIEW open AS SELECT id FROM t WHERE state IN ('new', 'newer');
CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM ev;
CREATE TEXT SEARCH DICTIONARY stems (template = simple);
CREATE TEXT SEARCH CONFIGURATION words (copy = simple);
CREATE FOREIGN DATA WRAPPER nothing;
CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
CREATE USER MAPPING FOR postgres SERVER nowhere;
CREATE FOREIGN TABLE aside.far (a int) SERVER nowhere;
ALTER DEFAULT PRIVILEGES IN SCHEMA aside GRANT SELECT ON TABLES TO pg_monitor;
GRANT EXECUTE ON FUNCTION pg_reload_conf TO pg_monitor;
