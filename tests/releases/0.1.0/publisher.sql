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
CREATE EXTENSION IF NOT EXISTS pg_cdc_sqlserver WITH SCHEMA pg_catalog;
COMMENT ON EXTENSION pg_cdc_sqlserver IS 'SQL Server''s names for change data capture, on top of pg_cdc';
CREATE TYPE cdc.all_changes_public_log AS (
	"__$start_lsn" pg_lsn,
	"__$seqval" bigint,
	"__$operation" integer,
	"__$update_mask" bytea,
	n integer
);
ALTER TYPE cdc.all_changes_public_log OWNER TO postgres;
COMMENT ON TYPE cdc.all_changes_public_log IS 'a row of a capture instance''s query functions';
CREATE TYPE cdc.all_changes_public_t AS (
	"__$start_lsn" pg_lsn,
	"__$seqval" bigint,
	"__$operation" integer,
	"__$update_mask" bytea,
	id integer,
	v text,
	m text,
	w integer
);
ALTER TYPE cdc.all_changes_public_t OWNER TO postgres;
COMMENT ON TYPE cdc.all_changes_public_t IS 'a row of a capture instance''s query functions';
CREATE TYPE cdc.net_changes_public_t AS (
	"__$start_lsn" pg_lsn,
	"__$operation" integer,
	"__$update_mask" bytea,
	id integer,
	v text,
	m text,
	w integer
);
ALTER TYPE cdc.net_changes_public_t OWNER TO postgres;
COMMENT ON TYPE cdc.net_changes_public_t IS 'a row of a capture instance''s query functions';
CREATE TYPE cdc.rows_public_log AS (
	n integer
);
ALTER TYPE cdc.rows_public_log OWNER TO postgres;
COMMENT ON TYPE cdc.rows_public_log IS 'a row of a capture instance''s query functions';
CREATE TYPE cdc.rows_public_t AS (
	id integer,
	v text,
	m text,
	w integer
);
ALTER TYPE cdc.rows_public_t OWNER TO postgres;
COMMENT ON TYPE cdc.rows_public_t IS 'a row of a capture instance''s query functions';
CREATE TYPE public.mood AS ENUM (
    'glad'
);
ALTER TYPE public.mood OWNER TO postgres;
CREATE FUNCTION cdc.fn_cdc_get_all_changes_public_log(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) RETURNS SETOF cdc.all_changes_public_log
    LANGUAGE sql STABLE
    BEGIN ATOMIC
 SELECT read_changes."__$start_lsn",
     read_changes."__$seqval",
     read_changes."__$operation",
     read_changes."__$update_mask",
     read_changes.n
    FROM cdc_internal.read_changes(cdc_internal.caller(), 2, '{"(integer,-1)"}'::cdc_internal.column_type[], false, fn_cdc_get_all_changes_public_log.from_lsn, fn_cdc_get_all_changes_public_log.to_lsn, fn_cdc_get_all_changes_public_log.row_filter_option, false) read_changes("__$start_lsn" pg_lsn, "__$seqval" bigint, "__$operation" integer, "__$update_mask" bytea, n integer);
END;
ALTER FUNCTION cdc.fn_cdc_get_all_changes_public_log(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) DEPENDS ON EXTENSION pg_cdc_sqlserver;
ALTER FUNCTION cdc.fn_cdc_get_all_changes_public_log(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) OWNER TO postgres;
COMMENT ON FUNCTION cdc.fn_cdc_get_all_changes_public_log(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) IS 'every change between two commit LSNs, both included, in commit order';
CREATE FUNCTION cdc.fn_cdc_get_all_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) RETURNS SETOF cdc.all_changes_public_t
    LANGUAGE sql STABLE
    BEGIN ATOMIC
 SELECT read_changes."__$start_lsn",
     read_changes."__$seqval",
     read_changes."__$operation",
     read_changes."__$update_mask",
     read_changes.id,
     read_changes.v,
     read_changes.m,
     read_changes.w
    FROM cdc_internal.read_changes(cdc_internal.caller(), 1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], false, fn_cdc_get_all_changes_public_t.from_lsn, fn_cdc_get_all_changes_public_t.to_lsn, fn_cdc_get_all_changes_public_t.row_filter_option, false) read_changes("__$start_lsn" pg_lsn, "__$seqval" bigint, "__$operation" integer, "__$update_mask" bytea, id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.fn_cdc_get_all_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) DEPENDS ON EXTENSION pg_cdc_sqlserver;
ALTER FUNCTION cdc.fn_cdc_get_all_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) OWNER TO postgres;
COMMENT ON FUNCTION cdc.fn_cdc_get_all_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) IS 'every change between two commit LSNs, both included, in commit order';
CREATE FUNCTION cdc.fn_cdc_get_net_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) RETURNS SETOF cdc.net_changes_public_t
    LANGUAGE sql STABLE
    BEGIN ATOMIC
 SELECT read_changes."__$start_lsn",
     read_changes."__$operation",
     read_changes."__$update_mask",
     read_changes.id,
     read_changes.v,
     read_changes.m,
     read_changes.w
    FROM cdc_internal.read_changes(cdc_internal.caller(), 1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], true, fn_cdc_get_net_changes_public_t.from_lsn, fn_cdc_get_net_changes_public_t.to_lsn, fn_cdc_get_net_changes_public_t.row_filter_option, false) read_changes("__$start_lsn" pg_lsn, "__$operation" integer, "__$update_mask" bytea, id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.fn_cdc_get_net_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) DEPENDS ON EXTENSION pg_cdc_sqlserver;
ALTER FUNCTION cdc.fn_cdc_get_net_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) OWNER TO postgres;
COMMENT ON FUNCTION cdc.fn_cdc_get_net_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter_option text) IS 'the net change to each key between two commit LSNs, both included';
CREATE FUNCTION cdc.get_all_changes_public_log(from_lsn pg_lsn DEFAULT cdc.get_min_lsn('public_log'::text), to_lsn pg_lsn DEFAULT cdc.get_max_lsn(), row_filter text DEFAULT 'all'::text, markers boolean DEFAULT false) RETURNS SETOF cdc.all_changes_public_log
    LANGUAGE sql STABLE
    BEGIN ATOMIC
 SELECT read_changes."__$start_lsn",
     read_changes."__$seqval",
     read_changes."__$operation",
     read_changes."__$update_mask",
     read_changes.n
    FROM cdc_internal.read_changes(cdc_internal.caller(), 2, '{"(integer,-1)"}'::cdc_internal.column_type[], false, get_all_changes_public_log.from_lsn, get_all_changes_public_log.to_lsn, get_all_changes_public_log.row_filter, get_all_changes_public_log.markers) read_changes("__$start_lsn" pg_lsn, "__$seqval" bigint, "__$operation" integer, "__$update_mask" bytea, n integer);
END;
ALTER FUNCTION cdc.get_all_changes_public_log(from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_all_changes_public_log(from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) IS 'every change between two commit LSNs, both included, in commit order';
CREATE FUNCTION cdc.get_all_changes_public_t(from_lsn pg_lsn DEFAULT cdc.get_min_lsn('public_t'::text), to_lsn pg_lsn DEFAULT cdc.get_max_lsn(), row_filter text DEFAULT 'all'::text, markers boolean DEFAULT false) RETURNS SETOF cdc.all_changes_public_t
    LANGUAGE sql STABLE
    BEGIN ATOMIC
 SELECT read_changes."__$start_lsn",
     read_changes."__$seqval",
     read_changes."__$operation",
     read_changes."__$update_mask",
     read_changes.id,
     read_changes.v,
     read_changes.m,
     read_changes.w
    FROM cdc_internal.read_changes(cdc_internal.caller(), 1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], false, get_all_changes_public_t.from_lsn, get_all_changes_public_t.to_lsn, get_all_changes_public_t.row_filter, get_all_changes_public_t.markers) read_changes("__$start_lsn" pg_lsn, "__$seqval" bigint, "__$operation" integer, "__$update_mask" bytea, id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.get_all_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_all_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) IS 'every change between two commit LSNs, both included, in commit order';
CREATE FUNCTION cdc.get_net_changes_public_t(from_lsn pg_lsn DEFAULT cdc.get_min_lsn('public_t'::text), to_lsn pg_lsn DEFAULT cdc.get_max_lsn(), row_filter text DEFAULT 'all'::text, markers boolean DEFAULT false) RETURNS SETOF cdc.net_changes_public_t
    LANGUAGE sql STABLE
    BEGIN ATOMIC
 SELECT read_changes."__$start_lsn",
     read_changes."__$operation",
     read_changes."__$update_mask",
     read_changes.id,
     read_changes.v,
     read_changes.m,
     read_changes.w
    FROM cdc_internal.read_changes(cdc_internal.caller(), 1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], true, get_net_changes_public_t.from_lsn, get_net_changes_public_t.to_lsn, get_net_changes_public_t.row_filter, get_net_changes_public_t.markers) read_changes("__$start_lsn" pg_lsn, "__$operation" integer, "__$update_mask" bytea, id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.get_net_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_net_changes_public_t(from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) IS 'the net change to each key between two commit LSNs, both included';
CREATE FUNCTION cdc.get_rows_as_of_public_log(lsn pg_lsn) RETURNS SETOF cdc.rows_public_log
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT read_as_of.n
    FROM cdc_internal.read_as_of(2, '{"(integer,-1)"}'::cdc_internal.column_type[], get_rows_as_of_public_log.lsn, NULL::timestamp with time zone) read_as_of(n integer);
END;
ALTER FUNCTION cdc.get_rows_as_of_public_log(lsn pg_lsn) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_rows_as_of_public_log(lsn pg_lsn) IS 'the whole table as it stood at an LSN or a time';
CREATE FUNCTION cdc.get_rows_as_of_public_log(lsn_or_moment text) RETURNS SETOF cdc.rows_public_log
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT read_as_of.n
    FROM cdc_internal.read_as_of(2, '{"(integer,-1)"}'::cdc_internal.column_type[], cdc_internal.as_lsn(get_rows_as_of_public_log.lsn_or_moment), cdc_internal.as_moment(get_rows_as_of_public_log.lsn_or_moment)) read_as_of(n integer);
END;
ALTER FUNCTION cdc.get_rows_as_of_public_log(lsn_or_moment text) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_rows_as_of_public_log(lsn_or_moment text) IS 'the whole table as it stood at an LSN or a time';
CREATE FUNCTION cdc.get_rows_as_of_public_log(moment timestamp with time zone) RETURNS SETOF cdc.rows_public_log
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT read_as_of.n
    FROM cdc_internal.read_as_of(2, '{"(integer,-1)"}'::cdc_internal.column_type[], NULL::pg_lsn, get_rows_as_of_public_log.moment) read_as_of(n integer);
END;
ALTER FUNCTION cdc.get_rows_as_of_public_log(moment timestamp with time zone) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_rows_as_of_public_log(moment timestamp with time zone) IS 'the whole table as it stood at an LSN or a time';
CREATE FUNCTION cdc.get_rows_as_of_public_t(lsn pg_lsn) RETURNS SETOF cdc.rows_public_t
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT read_as_of.id,
     read_as_of.v,
     read_as_of.m,
     read_as_of.w
    FROM cdc_internal.read_as_of(1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], get_rows_as_of_public_t.lsn, NULL::timestamp with time zone) read_as_of(id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.get_rows_as_of_public_t(lsn pg_lsn) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_rows_as_of_public_t(lsn pg_lsn) IS 'the whole table as it stood at an LSN or a time';
CREATE FUNCTION cdc.get_rows_as_of_public_t(lsn_or_moment text) RETURNS SETOF cdc.rows_public_t
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT read_as_of.id,
     read_as_of.v,
     read_as_of.m,
     read_as_of.w
    FROM cdc_internal.read_as_of(1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], cdc_internal.as_lsn(get_rows_as_of_public_t.lsn_or_moment), cdc_internal.as_moment(get_rows_as_of_public_t.lsn_or_moment)) read_as_of(id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.get_rows_as_of_public_t(lsn_or_moment text) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_rows_as_of_public_t(lsn_or_moment text) IS 'the whole table as it stood at an LSN or a time';
CREATE FUNCTION cdc.get_rows_as_of_public_t(moment timestamp with time zone) RETURNS SETOF cdc.rows_public_t
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT read_as_of.id,
     read_as_of.v,
     read_as_of.m,
     read_as_of.w
    FROM cdc_internal.read_as_of(1, '{"(integer,-1)","(text,-1)","(text,-1)","(integer,-1)"}'::cdc_internal.column_type[], NULL::pg_lsn, get_rows_as_of_public_t.moment) read_as_of(id integer, v text, m text, w integer);
END;
ALTER FUNCTION cdc.get_rows_as_of_public_t(moment timestamp with time zone) OWNER TO postgres;
COMMENT ON FUNCTION cdc.get_rows_as_of_public_t(moment timestamp with time zone) IS 'the whole table as it stood at an LSN or a time';
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE cdc_internal.changes_1 (
    lsn pg_lsn NOT NULL,
    seqval bigint NOT NULL,
    operation integer NOT NULL,
    mask bytea,
    c1 integer,
    c2 text,
    c3 text
);
ALTER TABLE ONLY cdc_internal.changes_1 ALTER COLUMN c1 SET STATISTICS 0;
ALTER TABLE ONLY cdc_internal.changes_1 ALTER COLUMN c2 SET STATISTICS 0;
ALTER TABLE ONLY cdc_internal.changes_1 ALTER COLUMN c3 SET STATISTICS 0;
ALTER TABLE cdc_internal.changes_1 OWNER TO postgres;
CREATE TABLE cdc_internal.changes_2 (
    lsn pg_lsn NOT NULL,
    seqval bigint NOT NULL,
    operation integer NOT NULL,
    mask bytea,
    c1 integer
);
ALTER TABLE ONLY cdc_internal.changes_2 ALTER COLUMN c1 SET STATISTICS 0;
ALTER TABLE cdc_internal.changes_2 OWNER TO postgres;
CREATE TABLE cdc_internal.changes_3 (
    lsn pg_lsn NOT NULL,
    seqval bigint NOT NULL,
    operation integer NOT NULL,
    mask bytea,
    c1 integer,
    c2 text,
    c3 text,
    c4 integer
);
ALTER TABLE ONLY cdc_internal.changes_3 ALTER COLUMN c1 SET STATISTICS 0;
ALTER TABLE ONLY cdc_internal.changes_3 ALTER COLUMN c2 SET STATISTICS 0;
ALTER TABLE ONLY cdc_internal.changes_3 ALTER COLUMN c3 SET STATISTICS 0;
ALTER TABLE ONLY cdc_internal.changes_3 ALTER COLUMN c4 SET STATISTICS 0;
ALTER TABLE cdc_internal.changes_3 OWNER TO postgres;
CREATE TABLE public.log (
    n integer
);
ALTER TABLE ONLY public.log REPLICA IDENTITY FULL;
ALTER TABLE public.log OWNER TO postgres;
CREATE TABLE public.t (
    id integer NOT NULL,
    v text,
    m public.mood,
    w integer DEFAULT 7
);
ALTER TABLE ONLY public.t REPLICA IDENTITY FULL;
ALTER TABLE public.t OWNER TO postgres;
COPY cdc_internal.publications (id, name, max_queue_age, max_queue_size) FROM stdin;
1	p	\N	\N
\.
COPY cdc_internal.sources (id, relation, description, watched, key, rewrite, fills) FROM stdin;
1	public.t	{"name": "t", "forms": {"3": {"label 16388": "glad"}}, "schema": "public", "columns": [{"name": "id", "type": "integer", "number": 1, "typmod": -1, "type_oid": 23}, {"name": "v", "type": "text", "number": 2, "typmod": -1, "type_oid": 25}, {"name": "m", "type": "public.mood", "number": 3, "typmod": -1, "type_oid": 16386}, {"name": "w", "type": "integer", "number": 4, "typmod": -1, "type_oid": 23}], "generated": []}	{16389}	{1}	\N	\N
2	public.log	{"name": "log", "forms": null, "schema": "public", "columns": [{"name": "n", "type": "integer", "number": 1, "typmod": -1, "type_oid": 23}], "generated": []}	{16396}	{}	\N	\N
\.
COPY cdc_internal.articles (id, publication_id, source_id, is_of_schema, destination, columns, filter, filter_tree, definition, version) FROM stdin;
2	1	2	f	\N	\N	\N	\N	{"key": [], "name": "log", "needs": [], "parts": [], "types": [], "schema": "public", "columns": [{"name": "n", "type": "integer", "number": 1, "collate": "", "default": null, "type_id": [23, -1], "identity": null, "generated": null, "sequences": [], "is_not_null": false, "generated_print": null, "is_default_left": false}], "parents": [], "relation": 16396, "is_filtered": false, "foreign_keys": [], "installation": "7724526962119761758/16384/16399"}	1
1	1	1	f	\N	\N	\N	\N	{"key": [1], "name": "t", "needs": [], "parts": [{"body": "PRIMARY KEY (id)", "kind": "primary key", "name": "t_pkey", "print": "b80d32c6bb0c6fbd2e11ed3d0c5777003a55a26ef644f6d7789fa049f0c7e6cb", "is_unique": true}], "types": [{"id": 16386, "kind": "enum", "name": "mood", "labels": [{"id": 16388, "name": "glad"}], "schema": "public"}], "schema": "public", "columns": [{"name": "id", "type": "integer", "number": 1, "collate": "", "default": null, "type_id": [23, -1], "identity": null, "generated": null, "sequences": [], "is_not_null": true, "generated_print": null, "is_default_left": false}, {"name": "v", "type": "text", "number": 2, "collate": "", "default": null, "type_id": [25, -1], "identity": null, "generated": null, "sequences": [], "is_not_null": false, "generated_print": null, "is_default_left": false}, {"name": "m", "type": "public.mood", "number": 3, "collate": "", "default": null, "type_id": [16386, -1], "identity": null, "generated": null, "sequences": [], "is_not_null": false, "generated_print": null, "is_default_left": false}, {"name": "w", "type": "integer", "number": 4, "collate": "", "default": "7", "type_id": [23, -1], "identity": null, "generated": null, "sequences": [], "is_not_null": false, "generated_print": null, "is_default_left": false}], "parents": [], "relation": 16389, "is_filtered": false, "foreign_keys": [], "installation": "7724526962119761758/16384/16399"}	2
\.
COPY cdc_internal.subscriptions (id, name, publication_id, subscriber, if_not_empty, read_only, apply_mode, fast_copy, copy_jobs, is_paused, origin) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	s	1	dbname=subscriber	error	f	auto	require	\N	f	\N
\.
COPY cdc_internal.article_deliveries (subscription_id, article_id, request, fulfilled, state, rows_copied, copied_at, validated_at, differences) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	1	\N	\N	streaming	0	2026-12-29 01:54:22.215+00	\N	\N
96cd30fd-53e4-4c29-95f9-cf6f63a58337	2	\N	\N	streaming	0	2026-12-29 01:54:22.2+00	\N	\N
\.
COPY cdc_internal.change_tables (id, instance_id, shape, first_lsn, last_lsn) FROM stdin;
2	2	{"types": ["integer"], "tablespace": null}	0/2169698	\N
1	1	{"types": ["integer", "text", "text"], "tablespace": null}	0/2169698	0/2201E68
3	1	{"types": ["integer", "text", "text", "integer"], "tablespace": null}	0/220FCF0	\N
\.
COPY cdc_internal.changes_1 (lsn, seqval, operation, mask, c1, c2, c3) FROM stdin;
0/2200218	1	2	\\x07	1	a	glad
0/22013A8	1	2	\\x07	2	b	\N
0/22013A8	2	2	\\x07	3	\N	\N
0/2201E68	1	3	\\x02	2	b	\N
0/2201E68	1	4	\\x02	2	longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong	\N
0/2201E68	2	1	\\x07	3	\N	\N
0/2201E68	2	2	\\x07	4	\N	\N
0/2201E68	3	1	\\x07	1	a	glad
\.
COPY cdc_internal.changes_2 (lsn, seqval, operation, mask, c1) FROM stdin;
0/22013A8	3	2	\\x01	1
0/22013A8	4	2	\\x01	1
0/2219110	2	2	\\x01	2
\.
COPY cdc_internal.changes_3 (lsn, seqval, operation, mask, c1, c2, c3, c4) FROM stdin;
0/220FCF0	2	3	\\x08	4	\N	\N	7
0/220FCF0	2	4	\\x08	4	\N	\N	8
\.
COPY cdc_internal.consumers (name, owner, instances, instance_ids, max_hold, next_lsn, window_end, window_reload, acknowledged_at) FROM stdin;
c	postgres	{public_t}	{1}	7 days	0/21792C1	\N	\N	\N
\.
COPY cdc_internal.control (id, kind, subject, message) FROM stdin;
\.
COPY cdc_internal.copy_runs (id, copied_by, finished_at, duration, subscription, source, destination, mode, engine, reason, parts, rows, rejected, bytes, error_sqlstate) FROM stdin;
1	postgres	2026-12-29 01:54:22.237242+00	00:00:00.032	s	public.t, public.log	subscriber	replace	fast	fast copy is required, and every step is fast	2	0	0	0	\N
\.
COPY cdc_internal.ddl_history (instance_id, lsn, seqval, commit_time, instance_name, source_schema, source_table, former_name, command, change, is_retype, is_drop, left_marker) FROM stdin;
1	0/220FCF0	1	2026-12-29 01:54:22.845199+00	public_t	public	t	public.t	ALTER TABLE t ADD w int DEFAULT 7	column w integer added	f	f	f
\.
COPY cdc_internal.deliveries (subscription_id, epoch, revision, state, kept_lsn, applied_lsn, witnesses, last_sync_time, transactions, commands, agent_pid, agent_since, agent_is_once, reported_at, blocked_by, copied_rows, copied_percent, error) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	40fb82b4-830f-46ff-9728-b6763b5c48fb	2	streaming	0/21792C0	0/2200218	{5535227a-11ce-455d-9a0f-ee296d8cbfbf}	2026-12-29 01:54:22.491586+00	1	1	24530	2026-12-29 01:54:22.390698+00	t	2026-12-29 01:54:22.491586+00	\N	\N	\N	\N
\.
COPY cdc_internal.instances (id, name, source_id, gate, key, has_net, follows_new_columns, excluded, tablespace, retention, on_truncate, created_at, needs_refresh) FROM stdin;
1	public_t	1	\N	{1}	t	t	{}	\N	\N	record	2026-12-29 01:54:21.263069+00	f
2	public_log	2	\N	{}	f	t	{}	\N	\N	record	2026-12-29 01:54:21.370117+00	f
\.
COPY cdc_internal.erasures (instance_id, number, last_lsn, changes, lsn, erased_at, erased_by) FROM stdin;
\.
COPY cdc_internal.events (subscription_id, id, epoch, happened_at, caused_by, event, message, lsn, sqlstate, table_name, key, transactions, commands) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	1	40fb82b4-830f-46ff-9728-b6763b5c48fb	2026-12-29 01:54:21.646824+00	postgres	create	It was created for publication "p".	\N	\N	\N	\N	0	0
96cd30fd-53e4-4c29-95f9-cf6f63a58337	2	40fb82b4-830f-46ff-9728-b6763b5c48fb	2026-12-29 01:54:22.235898+00	postgres	snapshot	copied 0 rows of 2 tables in 223.2ms	\N	\N	\N	\N	0	0
96cd30fd-53e4-4c29-95f9-cf6f63a58337	3	40fb82b4-830f-46ff-9728-b6763b5c48fb	2026-12-29 01:54:22.497042+00	postgres	progress	Delivered up to 0/2200218.	0/2200218	\N	\N	\N	1	1
96cd30fd-53e4-4c29-95f9-cf6f63a58337	4	40fb82b4-830f-46ff-9728-b6763b5c48fb	2026-12-29 01:54:22.985432+00	postgres	alter	It has subscriber => 'dbname=subscriber', if_not_empty => 'error', read_only => false, apply_mode => 'auto', fast_copy => 'require'.	0/2200218	\N	\N	\N	1	1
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
public.t	d	{1}
public.log	d	\N
\.
COPY cdc_internal.instance_columns (instance_id, ordinal, number, name, type, fill, fill_type) FROM stdin;
1	1	1	id	(integer,-1)	\N	\N
1	2	2	v	(text,-1)	\N	\N
1	3	3	m	(text,-1)	\N	\N
2	1	1	n	(integer,-1)	\N	\N
1	4	4	w	(integer,-1)	7	(integer,-1)
\.
COPY cdc_internal.leaves (relation, source_id, bound) FROM stdin;
public.t	1	\N
public.log	2	\N
\.
COPY cdc_internal.log_reader (is_only_row, format, system_identifier, timeline, database, installation, failover, is_paused, is_restarting, is_disabling) FROM stdin;
t	1	7724526962119761758	00000001	16384	16399	f	f	f	f
\.
COPY cdc_internal.low_marks (instance_id, min_lsn, min_time, is_raised, expired_lsn, swept_lsn) FROM stdin;
1	0/21553B8	2026-12-29 01:54:21.27746+00	f	0/21553B8	0/21553B8
2	0/2161DA8	2026-12-29 01:54:21.372516+00	f	0/2161DA8	0/2161DA8
\.
COPY cdc_internal.markers (instance_id, lsn, seqval, operation, reason) FROM stdin;
2	0/2219110	1	6	the table was truncated
\.
COPY cdc_internal.positions (id, read_lsn, partial_lsn, partial_changes, lsn_offset, max_lsn, max_commit_time) FROM stdin;
8	0/2219188	\N	\N	0	0/2219110	2026-12-29 01:54:22.904226+00
\.
COPY cdc_internal.published_schemas (id, publication_id, name, schema) FROM stdin;
\.
COPY cdc_internal.publisher (is_only_row, address, slot_name, is_visited, identity, default_collation, schemas, is_mirrored, fault) FROM stdin;
\.
COPY cdc_internal.queue (publication_id, last_lsn, segments, transactions, commands, complete_lsn, mark, after_lsn, bytes_before, bytes, stored_at, unsettled_xids, segment) FROM stdin;
1	0/2200218	1	1	1	0/2200218	851824462340277	0/0	0	348	2026-12-29 01:54:22.3422+00	\N	\\x0100000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000010000000000000001000000000000000100000000022002180000000002200218000306bad67d20b500000152904200000000022002180800f54b000002ee000306bad67d20b55200000001000001137b2272656c6174696f6e223a31363338392c22736368656d61223a227075626c6963222c226e616d65223a2274222c22636f6c756d6e73223a5b7b226e756d626572223a312200f3046964222c2274797065223a22696e74656765721100815f6f6964223a32331f00966d6f64223a2d317d2c44001532440013763200007100336578740e000340001f3540000515334000136d320005c100442e6d6f6f98000247005931363338364a00d15d2c226b6579223a5b315d7d491c01200374070011310600b0617400000004676c6164431256ac54
1	0/22013A8	2	2	5	0/22013A8	851824462571329	0/2200218	348	751	2026-12-29 01:54:22.575153+00	\N	\\x0100000000000000010000000000000001000000000000000100000000022002180000000002200218000306bad67d20b500000000000000020000000000000002000000000000000500000000022013a800000000022013a8000306bad680a74100000205904200000000022013a80800f54b000002f6000306bad680a7415200000001000001137b2272656c6174696f6e223a31363338392c22736368656d61223a227075626c6963222c226e616d65223a2274222c22636f6c756d6e73223a5b7b226e756d626572223a312200f3046964222c2274797065223a22696e74656765721100815f6f6964223a32331f00966d6f64223a2d317d2c44001532440013763200007100336578740e000340001f3540000515334000136d320005c100442e6d6f6f98000247005931363338364a00d15d2c226b6579223a5b315d7d491c0120037407001132060028626e140030336e6e3f015b02000000893f012f39363f01083f6c6f6741010e166ebd000f40011005b60002b50031020001af001031ae00a002000174000000013143eaaa7d2b
1	0/2201E68	3	3	8	0/2201E68	851824462588710	0/22013A8	751	1126	2026-12-29 01:54:22.593889+00	\N	\\x0100000000000000020000000000000002000000000000000500000000022013a800000000022013a8000306bad680a7410000000000000003000000000000000300000000000000080000000002201e680000000002201e68000306bad680eb260000030190420000000002201e680800f54b000002f9000306bad680eb265200000001000001137b2272656c6174696f6e223a31363338392c22736368656d61223a227075626c6963222c226e616d65223a2274222c22636f6c756d6e73223a5b7b226e756d626572223a312200f3046964222c2274797065223a22696e74656765721100815f6f6964223a32331f00966d6f64223a2d317d2c44001532440013763200007100336578740e000340001f3540000515334000136d320005c100442e6d6f6f98000247005931363338364a00d15d2c226b6579223a5b315d7d551c012003740700af3274000001906c6f6e670400ff7a206e4b9c0103a301333375750a0045346e6e4419006000013175754313591bd8
1	0/220FCF0	4	4	10	0/220FCF0	851824462845199	0/2201E68	1126	2043	2026-12-29 01:54:22.871835+00	\N	\\x010000000000000003000000000000000300000000000000080000000002201e680000000002201e68000306bad680eb2600000000000000040000000000000004000000000000000a000000000220fcf0000000000220fcf0000306bad684d50f000006b59042000000000220fcf00800f120000002fc000306bad684d50f41000000010000051e7b22646566696e6974696f6e223a7b22636f6c756d6e73223a5b0c00906c617465223a22222c2700fd0661756c74223a6e756c6c2c2267656e6572617465641100555f7072696e2800846964656e7469747927003369735f4a00c15f6c656674223a66616c73651800406e6f745f5d00b0223a747275652c226e616d7c00f1136964222c226e756d626572223a312c2273657175656e636573223a5b5d2c227479702600726e7465676572221100ef5f6964223a5b32332c2d315d7d2cca006803de0003cb001776ca001f32ca00054a74657874c7001f35c7007c176dc7001f33c70005a07075626c69632e6d6f6fc00100a6010295015f3136333836d1000b3f22372261024c0a97011777d0001f34d000050f610208e35d2c22666f726569676e5f6b6579980282696e7374616c6c615903f00622373732343532363936323131393736313735382f0b01103406003139392202038566696c7465726564a100856b6579223a5b315d4202001a02436e656564650066706172656e740d00010b00f20a7b22626f6479223a225052494d415259204b45592028696429650064756e697175656503f0006b696e64223a227072696d617279207100066d00225f70100003d203f4392262383064333263366262306336666264326531316564336430633537373730303361353561323665663634346636643737383966613034396630633765366362227d5d2c227265150100000190392c22736368656d61850001330203fc0200d500207b22c8030027001536aa0030656e7580025a6c6162656c24001538b90041676c61646c000378030385020c6900807d5d7d2c2266696c4800307b2277a60181227d2c22766572730e0532327d5227053f01567bb70011036e0000a40108470507bc04032200146913030e5802106ff2002132333203706d6f64223a2d31c10404440015324400004c040056030b320402400011351c000f400000153340000045010340000fab03000147000379010f4a000315344a00003f03034a000b25030146000bcd00165dd602217d555f012004740700a0346e6e74000000013843a9b092e9
1	0/2219110	5	5	12	0/2219110	851824462904226	0/220FCF0	2043	2336	2026-12-29 01:54:22.906165+00	\N	\\x0100000000000000040000000000000004000000000000000a000000000220fcf0000000000220fcf0000306bad684d50f00000000000000050000000000000005000000000000000c00000000022191100000000002219110000306bad685bba2000000cb904200000000022191100800d000000302000306bad685bba2521800f53c000000897b2272656c6174696f6e223a31363339362c22736368656d61223a227075626c6963222c226e616d65223a226c6f67222c22636f6c756d6e73223a5b7b226e756d626572223a312400706e222c227479702f0073696e74656765721100815f6f6964223a32331f00f0096d6f64223a2d317d5d2c226b6579223a5b5d7d5400000001960010490500300001741000b0324d00000000000000014361931b8f
\.
COPY cdc_internal.queued_tracers (id, publication_id, lsn, commit_time, queued_at) FROM stdin;
1	1	0/2219110	2026-12-29 01:54:22.904226+00	2026-12-29 01:54:22.905315+00
\.
COPY cdc_internal.reader_post (is_only_row, reader_pid, reader_since, reported_at, is_decoding, has_triggers, seen, neighbours, log_end, restart_lsn, caught_up_at, answered, failures, last_failure, advice) FROM stdin;
\.
COPY cdc_internal.requests (id, origin, route, made_by, is_refused, problem, advice) FROM stdin;
\.
COPY cdc_internal.routes (source_id, route) FROM stdin;
2	{"table": {"key": [], "name": "log", "schema": "public", "columns": [{"name": "n", "type": "integer", "number": 1, "typmod": -1, "type_oid": 23}], "relation": 16396}, "bounds": {}, "format": 1, "leaves": [16396], "source": 2, "articles": [{"id": 2, "name": "log", "filter": null, "schema": "public", "columns": [1], "publication": 1, "filter_columns": []}], "generated": [], "instances": [{"id": 2, "key": [], "shape": {"types": ["integer"], "tablespace": null}, "columns": [1]}], "is_partitioned": false}
1	{"table": {"key": [1], "name": "t", "schema": "public", "columns": [{"name": "id", "type": "integer", "number": 1, "typmod": -1, "type_oid": 23}, {"name": "v", "type": "text", "number": 2, "typmod": -1, "type_oid": 25}, {"name": "m", "type": "public.mood", "number": 3, "typmod": -1, "type_oid": 16386}, {"name": "w", "type": "integer", "number": 4, "typmod": -1, "type_oid": 23}], "relation": 16389}, "bounds": {}, "format": 1, "leaves": [16389], "source": 1, "articles": [{"id": 1, "name": "t", "filter": null, "schema": "public", "columns": [1, 2, 3, 4], "publication": 1, "filter_columns": []}], "generated": [], "instances": [{"id": 1, "key": [1], "shape": {"types": ["integer", "text", "text", "integer"], "tablespace": null}, "columns": [1, 2, 3, 4]}], "is_partitioned": false}
\.
COPY cdc_internal.shadows (relation, origin, serial, portrait, shape, is_aside, foreseen, has_missed, trouble, advice) FROM stdin;
\.
COPY cdc_internal.tracers (id, publication_id, posted_at) FROM stdin;
1	1	2026-12-29 01:54:22.894809+00
\.
COPY cdc_internal.tracer_deliveries (subscription_id, tracer_id, delivered_at) FROM stdin;
96cd30fd-53e4-4c29-95f9-cf6f63a58337	1	\N
\.
COPY cdc_internal.transactions (lsn, xid, commit_time, instances, was_unsettled, changed_by, context) FROM stdin;
0/2169698	730	2026-12-29 01:54:21.397344+00	{1,2}	f	\N	\N
0/21792C0	736	2026-12-29 01:54:21.6191+00	{1,2}	f	\N	\N
0/2200218	750	2026-12-29 01:54:22.340277+00	{1}	f	\N	\N
0/22013A8	758	2026-12-29 01:54:22.571329+00	{1,2}	f	postgres	{"why": 1}
0/2201E68	761	2026-12-29 01:54:22.58871+00	{1}	f	\N	\N
0/220FCF0	764	2026-12-29 01:54:22.845199+00	{1}	f	\N	\N
0/2219110	770	2026-12-29 01:54:22.904226+00	{2}	f	\N	\N
\.
COPY cdc_internal.unsent_tracers (id) FROM stdin;
\.
COPY public.log (n) FROM stdin;
2
\.
COPY public.t (id, v, m, w) FROM stdin;
2	longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong	\N	7
4	\N	\N	8
\.
COPY sys.cdc_cleanup_job (is_only_row, retention) FROM stdin;
\.
SELECT pg_catalog.setval('cdc_internal.articles_id_seq', 2, true);
SELECT pg_catalog.setval('cdc_internal.change_tables_id_seq', 3, true);
SELECT pg_catalog.setval('cdc_internal.copy_runs_id_seq', 1, true);
SELECT pg_catalog.setval('cdc_internal.erasure_numbers', 1, false);
SELECT pg_catalog.setval('cdc_internal.events_id_seq', 4, true);
SELECT pg_catalog.setval('cdc_internal.instances_id_seq', 2, true);
SELECT pg_catalog.setval('cdc_internal.publications_id_seq', 1, true);
SELECT pg_catalog.setval('cdc_internal.published_schemas_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.requests_id_seq', 1, false);
SELECT pg_catalog.setval('cdc_internal.sources_id_seq', 4, true);
SELECT pg_catalog.setval('cdc_internal.tracers_id_seq', 1, true);
ALTER TABLE ONLY cdc_internal.changes_1
    ADD CONSTRAINT changes_1_pkey PRIMARY KEY (lsn, seqval, operation);
ALTER TABLE ONLY cdc_internal.changes_2
    ADD CONSTRAINT changes_2_pkey PRIMARY KEY (lsn, seqval, operation);
ALTER TABLE ONLY cdc_internal.changes_3
    ADD CONSTRAINT changes_3_pkey PRIMARY KEY (lsn, seqval, operation);
ALTER TABLE ONLY public.t
    ADD CONSTRAINT t_pkey PRIMARY KEY (id);
CREATE TRIGGER refuse_outside_writer BEFORE INSERT OR DELETE OR UPDATE ON cdc_internal.changes_1 FOR EACH STATEMENT EXECUTE FUNCTION cdc_internal.refuse_outside_writer();
ALTER TABLE cdc_internal.changes_1 ENABLE ALWAYS TRIGGER refuse_outside_writer;
CREATE TRIGGER refuse_outside_writer BEFORE INSERT OR DELETE OR UPDATE ON cdc_internal.changes_2 FOR EACH STATEMENT EXECUTE FUNCTION cdc_internal.refuse_outside_writer();
ALTER TABLE cdc_internal.changes_2 ENABLE ALWAYS TRIGGER refuse_outside_writer;
CREATE TRIGGER refuse_outside_writer BEFORE INSERT OR DELETE OR UPDATE ON cdc_internal.changes_3 FOR EACH STATEMENT EXECUTE FUNCTION cdc_internal.refuse_outside_writer();
ALTER TABLE cdc_internal.changes_3 ENABLE ALWAYS TRIGGER refuse_outside_writer;
ALTER TABLE cdc_internal.changes_1 ENABLE ROW LEVEL SECURITY;
ALTER TABLE cdc_internal.changes_2 ENABLE ROW LEVEL SECURITY;
ALTER TABLE cdc_internal.changes_3 ENABLE ROW LEVEL SECURITY;
CREATE PUBLICATION pg_cdc WITH (publish = 'insert, update, delete, truncate');
ALTER PUBLICATION pg_cdc OWNER TO postgres;
ALTER PUBLICATION pg_cdc ADD TABLE ONLY public.log;
ALTER PUBLICATION pg_cdc ADD TABLE ONLY public.t;
\unrestrict k
