-- An application's schema, with owners, grants and contents of every kind.
CREATE SCHEMA shop AUTHORIZATION app;
COMMENT ON SCHEMA shop IS 'the shop''s';
CREATE EXTENSION pg_trgm SCHEMA shop;
GRANT USAGE ON SCHEMA shop TO clerk;
SET ROLE app;
SET search_path = shop;

CREATE FUNCTION folded(word text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT lower(word)';
CREATE TYPE tier AS ENUM ('plain', 'gold');
CREATE TABLE customers (
    id int GENERATED ALWAYS AS IDENTITY (START 1 CACHE 1) PRIMARY KEY,
    name text NOT NULL,
    key text GENERATED ALWAYS AS (folded(name)) STORED UNIQUE,
    tier tier DEFAULT 'plain');
CREATE INDEX by_name ON customers USING gin (name gin_trgm_ops);
ALTER TABLE customers ALTER name SET STATISTICS 500, ALTER name SET STORAGE EXTERNAL, CLUSTER ON customers_pkey;
CREATE TABLE orders (id bigserial PRIMARY KEY, customer int REFERENCES customers DEFERRABLE, total int);
CREATE TABLE trail (what text);
CREATE UNLOGGED TABLE sessions (id serial PRIMARY KEY, token text);
CREATE TABLE notes (body text CHECK (body <> ''));
CREATE TABLE urgent_notes (due date) INHERITS (notes);
CREATE TABLE visits (day int NOT NULL, page text) PARTITION BY HASH (day);
CREATE TABLE visits_even PARTITION OF visits FOR VALUES WITH (MODULUS 2, REMAINDER 0) WITH (fillfactor = 90);
CREATE TABLE visits_odd PARTITION OF visits FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX by_page ON visits (page);

CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO shop.trail VALUES (TG_OP); RETURN NULL; END';
CREATE TRIGGER audit AFTER INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION audit();
CREATE RULE gone AS ON DELETE TO orders DO ALSO INSERT INTO trail VALUES ('gone');
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON orders TO clerk USING (total < 100);
CREATE VIEW large WITH (security_barrier) AS SELECT * FROM orders WHERE total > 10;
CREATE VIEW larger AS SELECT id FROM large WHERE total > 15;
GRANT SELECT, UPDATE (total) ON orders TO clerk WITH GRANT OPTION;
GRANT SELECT ON larger TO PUBLIC;
GRANT USAGE ON SEQUENCE orders_id_seq TO clerk;

INSERT INTO customers (name) VALUES ('Ann'), ('Bo');
INSERT INTO orders (customer, total) VALUES (1, 10), (2, 20);
INSERT INTO sessions (token) VALUES ('a');
INSERT INTO urgent_notes VALUES ('call', '2031-01-01');
INSERT INTO visits SELECT g, 'home' FROM generate_series(1, 9) g;
CREATE MATERIALIZED VIEW takings AS SELECT sum(total) FROM orders;
CREATE UNIQUE INDEX ON takings (sum);
CREATE MATERIALIZED VIEW someday AS TABLE trail WITH NO DATA;
SELECT lo_from_bytea(70001, 'small'), lo_from_bytea(70002, convert_to(repeat('large', 1000000), 'UTF8'));
GRANT SELECT ON LARGE OBJECT 70001 TO clerk;
COMMENT ON LARGE OBJECT 70001 IS 'a receipt';
RESET ROLE;
RESET search_path;
