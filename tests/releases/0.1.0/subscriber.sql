\restrict k
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA pgcdc;
ALTER SCHEMA pgcdc OWNER TO postgres;
COMMENT ON SCHEMA pgcdc IS 'how far pgcdc agent has brought this database';
CREATE TYPE public.mood AS ENUM (
    'glad'
);
ALTER TYPE public.mood OWNER TO postgres;
CREATE FUNCTION pgcdc.refuse_outsider() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    IF pg_has_role('pg_write_all_data', 'USAGE') AND NOT (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = TG_RELID) THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied to change %s', TG_RELID::regclass);
    END IF;
    RETURN NULL;
END $$;
ALTER FUNCTION pgcdc.refuse_outsider() OWNER TO postgres;
CREATE FUNCTION pgcdc.refuse_writer() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RAISE read_only_sql_transaction USING
        MESSAGE = format('table %I.%I is a read-only copy, which subscription "%s" feeds', TG_TABLE_SCHEMA, TG_TABLE_NAME, TG_ARGV[0]),
        HINT = 'Write to the publisher.  If the subscription has been dropped, drop the table''s trigger pgcdc_read_only.';
END $$;
ALTER FUNCTION pgcdc.refuse_writer() OWNER TO postgres;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE pgcdc.articles (
    subscription uuid NOT NULL,
    article integer NOT NULL,
    destination text,
    state json NOT NULL
);
ALTER TABLE pgcdc.articles OWNER TO postgres;
CREATE TABLE pgcdc.subscriptions (
    id uuid NOT NULL,
    format integer NOT NULL,
    name text NOT NULL,
    epoch uuid NOT NULL,
    turn bigint NOT NULL,
    applied_lsn pg_lsn NOT NULL,
    mark bigint NOT NULL,
    sight json NOT NULL,
    witness uuid NOT NULL
);
ALTER TABLE pgcdc.subscriptions OWNER TO postgres;
CREATE TABLE pgcdc.types (
    subscription uuid NOT NULL,
    state json NOT NULL
);
ALTER TABLE pgcdc.types OWNER TO postgres;
CREATE TABLE public.log (
    n integer
);
ALTER TABLE public.log OWNER TO postgres;
CREATE TABLE public.t (
    id integer NOT NULL,
    v text,
    m public.mood
);
ALTER TABLE public.t OWNER TO postgres;
COPY pgcdc.articles (subscription, article, destination, state) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	1	"public"."t"	{"copied_at":1798509262215,"definition":{"columns":[{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":true,"name":"id","number":1,"sequences":[],"type":"integer","type_id":[23,-1]},{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"v","number":2,"sequences":[],"type":"text","type_id":[25,-1]},{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"m","number":3,"sequences":[],"type":"public.mood","type_id":[16386,-1]}],"foreign_keys":[],"installation":"7724526962119761758/16384/16399","is_filtered":false,"key":[1],"name":"t","needs":[],"parents":[],"parts":[{"body":"PRIMARY KEY (id)","is_unique":true,"kind":"primary key","name":"t_pkey","print":"b80d32c6bb0c6fbd2e11ed3d0c5777003a55a26ef644f6d7789fa049f0c7e6cb"}],"relation":16389,"schema":"public","types":[{"id":16386,"kind":"enum","labels":[{"id":16388,"name":"glad"}],"name":"mood","schema":"public"}]},"fulfilled":null,"is_former":false,"rows_copied":0,"version":1}
96cd30fd-53e4-4c29-95f9-cf6f63a58337	2	"public"."log"	{"copied_at":1798509262200,"definition":{"columns":[{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"n","number":1,"sequences":[],"type":"integer","type_id":[23,-1]}],"foreign_keys":[],"installation":"7724526962119761758/16384/16399","is_filtered":false,"key":[],"name":"log","needs":[],"parents":[],"parts":[],"relation":16396,"schema":"public","types":[]},"fulfilled":null,"is_former":false,"rows_copied":0,"version":1}
\.
COPY pgcdc.subscriptions (id, format, name, epoch, turn, applied_lsn, mark, sight, witness) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	1	s	40fb82b4-830f-46ff-9728-b6763b5c48fb	1	0/2200218	851824462340277	{"horizon_lsn":"0/21FC060","running":[743],"xmax":745}	5535227a-11ce-455d-9a0f-ee296d8cbfbf
\.
COPY pgcdc.types (subscription, state) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	{"installation":"7724526962119761758/16384/16399","known":{"16386":{"id":16386,"kind":"enum","labels":[{"id":16388,"name":"glad"}],"name":"mood","schema":"public"}}}
\.
COPY public.log (n) FROM stdin;
\.
COPY public.t (id, v, m) FROM stdin;
1	a	glad
\.
ALTER TABLE ONLY pgcdc.articles
    ADD CONSTRAINT articles_pkey PRIMARY KEY (subscription, article);
ALTER TABLE ONLY pgcdc.subscriptions
    ADD CONSTRAINT subscriptions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY pgcdc.types
    ADD CONSTRAINT types_pkey PRIMARY KEY (subscription);
ALTER TABLE ONLY public.t
    ADD CONSTRAINT t_pkey PRIMARY KEY (id);
CREATE TRIGGER refuse_outsider BEFORE INSERT OR DELETE OR UPDATE ON pgcdc.articles FOR EACH STATEMENT EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR DELETE OR UPDATE ON pgcdc.subscriptions FOR EACH STATEMENT EXECUTE FUNCTION pgcdc.refuse_outsider();
CREATE TRIGGER refuse_outsider BEFORE INSERT OR DELETE OR UPDATE ON pgcdc.types FOR EACH STATEMENT EXECUTE FUNCTION pgcdc.refuse_outsider();
ALTER TABLE ONLY pgcdc.articles
    ADD CONSTRAINT articles_subscription_fkey FOREIGN KEY (subscription) REFERENCES pgcdc.subscriptions(id) ON DELETE CASCADE;
ALTER TABLE ONLY pgcdc.types
    ADD CONSTRAINT types_subscription_fkey FOREIGN KEY (subscription) REFERENCES pgcdc.subscriptions(id) ON DELETE CASCADE;
\unrestrict k
