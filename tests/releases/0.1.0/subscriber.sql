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
CREATE EXTENSION IF NOT EXISTS pg_cdc WITH SCHEMA pg_catalog;
COMMENT ON EXTENSION pg_cdc IS 'change data capture and transactional replication';
CREATE SCHEMA pgcdc;
ALTER SCHEMA pgcdc OWNER TO postgres;
COMMENT ON SCHEMA pgcdc IS 'how far pgcdc agent has brought this database';
CREATE EXTENSION IF NOT EXISTS pg_cdc_sqlserver WITH SCHEMA pg_catalog;
COMMENT ON EXTENSION pg_cdc_sqlserver IS 'SQL Server''s names for change data capture, on top of pg_cdc';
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
COPY cdc_internal.publications (id, name, max_queue_age, max_queue_size) FROM stdin;
\.
COPY cdc_internal.sources (id, relation, description, watched, key, rewrite, fills) FROM stdin;
\.
COPY cdc_internal.articles (id, publication_id, source_id, is_of_schema, destination, columns, filter, filter_tree, definition, version) FROM stdin;
\.
COPY cdc_internal.subscriptions (id, name, publication_id, subscriber, if_not_empty, read_only, apply_mode, fast_copy, copy_jobs, is_paused, origin) FROM stdin;
\.
COPY cdc_internal.article_deliveries (subscription_id, article_id, request, fulfilled, state, rows_copied, copied_at, validated_at, differences) FROM stdin;
\.
COPY cdc_internal.change_tables (id, instance_id, shape, first_lsn, last_lsn) FROM stdin;
\.
COPY cdc_internal.consumers (name, owner, instances, instance_ids, max_hold, next_lsn, window_end, window_reload, acknowledged_at) FROM stdin;
\.
COPY cdc_internal.control (id, kind, subject, message) FROM stdin;
\.
COPY cdc_internal.copy_runs (id, copied_by, finished_at, duration, subscription, source, destination, mode, engine, reason, parts, rows, rejected, bytes, error_sqlstate) FROM stdin;
\.
COPY cdc_internal.ddl_history (instance_id, lsn, seqval, commit_time, instance_name, source_schema, source_table, former_name, command, change, is_retype, is_drop, left_marker) FROM stdin;
\.
COPY cdc_internal.deliveries (subscription_id, epoch, revision, state, kept_lsn, applied_lsn, witnesses, last_sync_time, transactions, commands, agent_pid, agent_since, agent_is_once, reported_at, blocked_by, copied_rows, copied_percent, error) FROM stdin;
\.
COPY cdc_internal.instances (id, name, source_id, gate, key, has_net, follows_new_columns, excluded, tablespace, retention, on_truncate, created_at, needs_refresh) FROM stdin;
\.
COPY cdc_internal.erasures (instance_id, number, last_lsn, changes, lsn, erased_at, erased_by) FROM stdin;
\.
COPY cdc_internal.events (subscription_id, id, epoch, happened_at, caused_by, event, message, lsn, sqlstate, table_name, key, transactions, commands) FROM stdin;
\.
COPY cdc_internal.exclusions (publication_id, relation) FROM stdin;
\.
COPY cdc_internal.former_names (publication_id, name, options) FROM stdin;
\.
COPY cdc_internal.former_publishers (slot_name, address, identity, problem) FROM stdin;
\.
COPY cdc_internal.gaps (instance_id, from_lsn, to_lsn, from_time, to_time, reason) FROM stdin;
\.
COPY cdc_internal.identities (relation, former, key) FROM stdin;
\.
COPY cdc_internal.instance_columns (instance_id, ordinal, number, name, type, fill, fill_type) FROM stdin;
\.
COPY cdc_internal.leaves (relation, source_id, bound) FROM stdin;
\.
COPY cdc_internal.log_reader (is_only_row, format, system_identifier, timeline, database, installation, failover, is_paused, is_restarting, is_disabling) FROM stdin;
\.
COPY cdc_internal.low_marks (instance_id, min_lsn, min_time, is_raised, expired_lsn, swept_lsn) FROM stdin;
\.
COPY cdc_internal.markers (instance_id, lsn, seqval, operation, reason) FROM stdin;
\.
COPY cdc_internal.positions (id, read_lsn, partial_lsn, partial_changes, lsn_offset, max_lsn, max_commit_time) FROM stdin;
\.
COPY cdc_internal.published_schemas (id, publication_id, name, schema) FROM stdin;
\.
COPY cdc_internal.publisher (is_only_row, address, slot_name, is_visited, identity, default_collation, schemas, is_mirrored, fault) FROM stdin;
\.
COPY cdc_internal.queue (publication_id, last_lsn, segments, transactions, commands, complete_lsn, mark, after_lsn, bytes_before, bytes, stored_at, unsettled_xids, segment) FROM stdin;
\.
COPY cdc_internal.queued_tracers (id, publication_id, lsn, commit_time, queued_at) FROM stdin;
\.
COPY cdc_internal.reader_post (is_only_row, reader_pid, reader_since, reported_at, is_decoding, has_triggers, seen, neighbours, log_end, restart_lsn, caught_up_at, answered, failures, last_failure, advice) FROM stdin;
\.
COPY cdc_internal.requests (id, origin, route, made_by, is_refused, problem, advice) FROM stdin;
\.
COPY cdc_internal.routes (source_id, route) FROM stdin;
\.
COPY cdc_internal.shadows (relation, origin, serial, portrait, shape, is_aside, foreseen, has_missed, trouble, advice) FROM stdin;
\.
COPY cdc_internal.tracers (id, publication_id, posted_at) FROM stdin;
\.
COPY cdc_internal.tracer_deliveries (subscription_id, tracer_id, delivered_at) FROM stdin;
\.
COPY cdc_internal.transactions (lsn, xid, commit_time, instances, was_unsettled, changed_by, context) FROM stdin;
\.
COPY cdc_internal.unsent_tracers (id) FROM stdin;
\.
COPY pgcdc.articles (subscription, article, destination, state) FROM stdin;
2f14ff80-7a71-411d-b54d-ab962dd1bf23	1	"public"."t"	{"copied_at":1798505615604,"definition":{"columns":[{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":true,"name":"id","number":1,"sequences":[],"type":"integer","type_id":[23,-1]},{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"v","number":2,"sequences":[],"type":"text","type_id":[25,-1]},{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"m","number":3,"sequences":[],"type":"public.mood","type_id":[16386,-1]}],"foreign_keys":[],"installation":"7724522788592863800/16384/16399","is_filtered":false,"key":[1],"name":"t","needs":[],"parents":[],"parts":[{"body":"PRIMARY KEY (id)","is_unique":true,"kind":"primary key","name":"t_pkey","print":"b80d32c6bb0c6fbd2e11ed3d0c5777003a55a26ef644f6d7789fa049f0c7e6cb"}],"relation":16389,"schema":"public","types":[{"id":16386,"kind":"enum","labels":[{"id":16388,"name":"glad"}],"name":"mood","schema":"public"}]},"fulfilled":null,"is_former":false,"rows_copied":0,"version":1}
2f14ff80-7a71-411d-b54d-ab962dd1bf23	2	"public"."log"	{"copied_at":1798505615599,"definition":{"columns":[{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"n","number":1,"sequences":[],"type":"integer","type_id":[23,-1]}],"foreign_keys":[],"installation":"7724522788592863800/16384/16399","is_filtered":false,"key":[],"name":"log","needs":[],"parents":[],"parts":[],"relation":16396,"schema":"public","types":[]},"fulfilled":null,"is_former":false,"rows_copied":0,"version":1}
2f14ff80-7a71-411d-b54d-ab962dd1bf23	3	"sys"."cdc_cleanup_job"	{"copied_at":1798505615600,"definition":{"columns":[{"collate":"","default":"true","generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":true,"name":"is_only_row","number":1,"sequences":[],"type":"boolean","type_id":[16,-1]},{"collate":"","default":null,"generated":null,"generated_print":null,"identity":null,"is_default_left":false,"is_not_null":false,"name":"retention","number":2,"sequences":[],"type":"bigint","type_id":[20,-1]}],"foreign_keys":[],"installation":"7724522788592863800/16384/16399","is_filtered":false,"key":[1],"name":"cdc_cleanup_job","needs":[{"kind":"extension","name":"pg_cdc_sqlserver","schema":"pg_catalog","statement":"CREATE EXTENSION pg_cdc_sqlserver SCHEMA pg_catalog CASCADE"}],"parents":[],"parts":[{"body":"CHECK (is_only_row)","is_unique":false,"kind":"check","name":"cdc_cleanup_job_is_only_row_check","print":"47b6f3c7bec3ede299a0f28a09da37ed6de41e82c3c7edd62d6f14a9f27e1d59"},{"body":"PRIMARY KEY (is_only_row)","is_unique":true,"kind":"primary key","name":"cdc_cleanup_job_pkey","print":"f3c704a39a857e5ce051177dca8e9dcb3e9f8b66f32a3a380674429acdaf8b3f"}],"relation":17564,"schema":"sys","types":[]},"fulfilled":null,"is_former":false,"rows_copied":0,"version":1}
\.
COPY pgcdc.subscriptions (id, format, name, epoch, turn, applied_lsn, mark, sight, witness) FROM stdin;
2f14ff80-7a71-411d-b54d-ab962dd1bf23	1	s	ecb28433-360f-47c2-ad35-408a51eac1a6	1	0/2638318	851820815686477	{"horizon_lsn":"0/2611FC8","running":[745],"xmax":747}	dadbd2ea-16e1-473e-a7b9-3c9d5be4be38
\.
COPY pgcdc.types (subscription, state) FROM stdin;
2f14ff80-7a71-411d-b54d-ab962dd1bf23	{"installation":"7724522788592863800/16384/16399","known":{"16386":{"id":16386,"kind":"enum","labels":[{"id":16388,"name":"glad"}],"name":"mood","schema":"public"}}}
\.
COPY public.log (n) FROM stdin;
\.
COPY public.t (id, v, m) FROM stdin;
1	a	glad
\.
COPY sys.cdc_cleanup_job (is_only_row, retention) FROM stdin;
\.
SELECT pg_catalog.setval('cdc_internal.articles_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.change_tables_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.copy_runs_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.erasure_numbers', 1, false);
SELECT pg_catalog.setval('cdc_internal.events_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.instances_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.publications_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.published_schemas_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.requests_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.sources_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.tracers_id_seq', 1, false);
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
