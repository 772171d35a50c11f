\echo Use "ALTER EXTENSION pg_cdc UPDATE" to load this file. \quit

SELECT cdc_internal.require_library();

/* They would run half old and half new.  grants.sql enables them again. */
ALTER EVENT TRIGGER pg_cdc_ddl DISABLE;
ALTER EVENT TRIGGER pg_cdc_rewrite DISABLE;

/* A dropped table's instances stay.  A column cannot be added with a default while functions take the table's rows. */
ALTER TABLE cdc_internal.instances ALTER source_id DROP NOT NULL, ADD has_past boolean, ADD is_of_schema boolean;
UPDATE cdc_internal.instances SET has_past = true;
ALTER TABLE cdc_internal.instances ALTER has_past SET NOT NULL, ALTER has_past SET DEFAULT true;
CREATE TYPE cdc_internal.column_change AS (
    number smallint, old_name name, name name, old_type cdc_internal.column_type, type cdc_internal.column_type,
    old_type_name text, type_name text, was_generated boolean, is_generated boolean, has_new_forms boolean,
    is_rewritten boolean);
CREATE TYPE cdc_internal.kept_role AS (system_identifier bigint, id oid, name name);
CREATE TABLE cdc_internal.dropped_tables (
    instance_id integer PRIMARY KEY REFERENCES cdc_internal.instances ON DELETE CASCADE,
    source_id   integer NOT NULL,
    schema      name NOT NULL,
    name        name NOT NULL,
    owner       cdc_internal.kept_role,
    dropped_at  timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE TABLE cdc_internal.former_rights (
    instance_id integer NOT NULL REFERENCES cdc_internal.instances ON DELETE CASCADE,
    privilege   text NOT NULL,
    roles       cdc_internal.kept_role[] NOT NULL
);
CREATE INDEX ON cdc_internal.former_rights (instance_id);
CREATE TABLE cdc_internal.capture_actions (
    at               timestamptz NOT NULL DEFAULT clock_timestamp(),
    done_by          name NOT NULL DEFAULT session_user,
    action           text NOT NULL,
    instance_id      integer NOT NULL,
    capture_instance text NOT NULL,
    table_name       text NOT NULL,
    owner            cdc_internal.kept_role,
    detail           jsonb
);
CREATE INDEX ON cdc_internal.capture_actions (at);

CREATE TABLE cdc_internal.lsn_offsets (
    wal_lsn  pg_lsn PRIMARY KEY,
    from_lsn pg_lsn NOT NULL,
    to_lsn   pg_lsn NOT NULL
);
ALTER TABLE cdc_internal.publisher ADD offset_raised_for timestamptz;
CREATE TABLE cdc_internal.clock_steps (
    server_started timestamptz,
    shown          timestamptz,
    step           interval NOT NULL,
    seen_at        timestamptz NOT NULL,
    skipped_from   timestamptz,
    set_back_from  timestamptz,
    PRIMARY KEY (server_started, shown)
);

/* 0.1.0 stored commit times as they were logged, also those of a replication origin.  Now they never fall. */
UPDATE cdc_internal.transactions t SET commit_time = ordered
FROM (SELECT lsn, coalesce(max(commit_time) FILTER (WHERE commit_time <= now()) OVER (ORDER BY lsn),
                           least(min(commit_time) OVER (), now()))
      FROM cdc_internal.transactions) o(lsn, ordered)
WHERE o.lsn = t.lsn AND ordered <> commit_time;
UPDATE cdc_internal.positions
SET max_commit_time = least(greatest(max_commit_time, (SELECT max(commit_time) FROM cdc_internal.transactions)), now())
WHERE max_commit_time IS NOT NULL;

ALTER TABLE cdc_internal.transactions
    ADD application_name text, ADD client_addr inet, ADD uncaptured integer[], ADD is_erased boolean;

ALTER TABLE cdc_internal.change_tables ADD shared smallint[];

/* Each instance's next change table gets an index on its key. */
UPDATE cdc_internal.change_tables t SET shape = t.shape || jsonb_build_object('key', i.key)
FROM cdc_internal.routes, jsonb_to_recordset(route->'instances') AS i(id integer, key jsonb)
WHERE instance_id = i.id AND last_lsn IS NULL;

CREATE TYPE cdc_internal.audit_page AS (
    after_lsn pg_lsn, after_seqval bigint, last_lsn pg_lsn, last_seqval bigint, instances integer[], size bigint);

/* 0.1.0 told of a conversion only in words. */
ALTER TABLE cdc_internal.ddl_history
    ADD converted smallint[], ADD former_key smallint[], ADD effect jsonb, ADD rewritten smallint[];
UPDATE cdc_internal.ddl_history h SET converted = (
    SELECT array_agg(ordinal) FROM cdc_internal.instance_columns c
    WHERE c.instance_id = h.instance_id AND command ~* 'using' AND change ~ 'column .* (rewritten|changed from)'
      AND strpos(change, format('column %I ', name)) > 0)
WHERE left_marker;
UPDATE cdc_internal.ddl_history SET rewritten = converted WHERE converted IS NOT NULL;
CREATE TYPE cdc_internal.stretch AS (instance_id integer, lsn pg_lsn, first bigint, last bigint);
CREATE TYPE cdc_internal.undo_step AS (
    stretch cdc_internal.stretch, relation regclass, action text, changed smallint[], name text, input text,
    columns text[]);

/* 0.1.0 kept only a published table's bounds up to date. */
UPDATE cdc_internal.leaves SET bound = NULL WHERE source_id NOT IN (SELECT source_id FROM cdc_internal.articles);
ALTER TABLE cdc_internal.consumers ADD repeats_effects boolean;
UPDATE cdc_internal.instances SET needs_refresh = true;

/* New names. */
ALTER TABLE cdc_internal.shadows RENAME portrait TO full_description;
ALTER TABLE cdc_internal.shadows RENAME foreseen TO early_description;
ALTER TABLE cdc_internal.shadows ADD portrait jsonb, ADD foreseen jsonb;
ALTER TYPE cdc_internal.tenure RENAME TO key_span;
ALTER FUNCTION cdc_internal.portrait_of RENAME TO full_description_of;
ALTER TABLE cdc_internal.publications ADD has_details boolean;
ALTER TABLE cdc_internal.deliveries RENAME witnesses TO snapshot_ids;
ALTER TABLE cdc_internal.deliveries ADD witnesses uuid[];

/* 0.1.0 allowed these. */
DO $$
BEGIN
    EXECUTE coalesce((SELECT string_agg(format('ALTER TABLE %s SET LOGGED', oid::regclass), '; ') FROM pg_class
                      WHERE relnamespace = 'cdc_internal'::regnamespace AND relkind = 'r' AND relpersistence = 'u'
                        AND relname ~ '^changes_'), '');
END $$;
DO $$
BEGIN
    EXECUTE coalesce((SELECT string_agg(format('GRANT SELECT ON %s TO pg_database_owner', oid::regclass), '; ')
                      FROM pg_class WHERE relnamespace = 'cdc_internal'::regnamespace AND relkind = 'r'
                        AND relname ~ '^changes_'), '');
END $$;
DELETE FROM pg_statistic USING pg_class c
WHERE starelid = c.oid AND relnamespace = 'cdc_internal'::regnamespace AND relrowsecurity;

ALTER TABLE cdc_internal.published_schemas ALTER publication_id DROP NOT NULL;
CREATE TABLE cdc_internal.schema_options (
    id          integer PRIMARY KEY REFERENCES cdc_internal.published_schemas ON DELETE CASCADE,
    gate        regrole,
    tablespace  name,
    retention   interval,
    on_truncate text NOT NULL
);
CREATE TABLE cdc_internal.disabled_tables (relation regclass PRIMARY KEY);

DROP VIEW cdc_internal.uses;
ALTER TABLE cdc_internal.publications ADD is_whole boolean, ADD conflicts text, ADD two_way_since timestamptz;
ALTER TABLE cdc_internal.subscriptions
    ADD on_drop text, ADD format text, ADD commit_interval interval, ADD string_columns text[], ADD origin_column text,
    ADD two_way boolean;
ALTER TABLE cdc_internal.deliveries ADD dropped_tables text[], ADD surroundings jsonb;
ALTER TABLE cdc_internal.articles ADD operations text[];
CREATE TABLE cdc_internal.postponed (source_id integer NOT NULL, relations oid[] NOT NULL);
CREATE UNLOGGED TABLE cdc_internal.queue_ahead (
    xid            xid8,
    publication_id integer,
    commands       bigint,
    after_lsn      pg_lsn NOT NULL,
    segment        bytea NOT NULL,
    PRIMARY KEY (xid, publication_id, commands)
);
ALTER TABLE cdc_internal.queue_ahead ALTER segment SET STORAGE EXTERNAL;

CREATE TABLE cdc_internal.node (
    id       uuid NOT NULL DEFAULT gen_random_uuid(),
    is_there boolean PRIMARY KEY DEFAULT true CHECK (is_there)
);
CREATE TABLE cdc_internal.clocks (
    node       uuid,
    relation   bigint,
    name       text NOT NULL,
    lsn        pg_lsn NOT NULL,
    visibility jsonb NOT NULL,
    last_lsn   pg_lsn NOT NULL,
    PRIMARY KEY (node, relation)
);
CREATE TABLE cdc_internal.peers (
    node      uuid PRIMARY KEY,
    conflicts text NOT NULL,
    since     bigint NOT NULL,
    seen      jsonb NOT NULL
);
CREATE TABLE cdc_internal.table_versions (
    relation      bigint,
    node          uuid,
    lsn           pg_lsn NOT NULL,
    wholesale_lsn pg_lsn,
    converted_lsn pg_lsn,
    PRIMARY KEY (relation, node)
);
CREATE TABLE cdc_internal.row_versions (
    relation bigint NOT NULL,
    key      bytea NOT NULL,
    node     uuid NOT NULL,
    lsn      pg_lsn NOT NULL,
    xid      xid8 NOT NULL,
    time     bigint NOT NULL
);
CREATE INDEX ON cdc_internal.row_versions (key);
CREATE INDEX ON cdc_internal.row_versions (node, lsn);
CREATE TABLE cdc_internal.counterparts (
    installation text,
    relation     oid,
    number       smallint,
    alias        text,
    PRIMARY KEY (alias, installation, relation, number)
);
CREATE INDEX ON cdc_internal.counterparts (relation);
CREATE TABLE cdc_internal.fills (
    source_id integer REFERENCES cdc_internal.sources ON DELETE CASCADE,
    number    smallint,
    value     text,
    PRIMARY KEY (source_id, number)
);

CREATE TABLE cdc_internal.samples (
    leg   text,
    name  text,
    at    timestamptz,
    lag   real NOT NULL,
    total numeric NOT NULL,
    rate  real,
    bytes bigint NOT NULL,
    PRIMARY KEY (leg, name, at)
);
CREATE INDEX ON cdc_internal.samples (at);
CREATE INDEX ON cdc_internal.article_deliveries (subscription_id) WHERE state = 'copying' OR differences > 0;

/* These let go of the functions that are made anew, and stay for the views that users have built on them. */
CREATE OR REPLACE FUNCTION cdc.browse_commands(
    subscription text, from_lsn pg_lsn DEFAULT NULL, to_lsn pg_lsn DEFAULT NULL)
RETURNS TABLE (
    lsn pg_lsn, seqval bigint, xid xid8, commit_time timestamptz, destination text, operation text, command text)
LANGUAGE plpgsql AS 'BEGIN END';
CREATE OR REPLACE FUNCTION cdc.diagnose() RETURNS SETOF cdc.finding LANGUAGE plpgsql AS 'BEGIN END';
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('CREATE OR REPLACE VIEW %s AS SELECT ', attrelid::regclass)
               || string_agg(format('NULL::%s AS %I', atttypid::regtype, attname), ', ' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = ANY ('{cdc.subscription_status, cdc.articles}'::regclass[]) GROUP BY attrelid
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

/* These have got further options. */
DROP PROCEDURE cdc.create_consumer, cdc.create_publication, cdc.create_subscription, cdc.alter_subscription,
    cdc.add_article, cdc.alter_article;

/*
 * audit() has got further columns, so it is made anew, with the same grants.  The former one stays for as long as a
 * user's view needs it.  It leaves the extension, so that pg_dump takes it along with that view.
 */
CREATE OR REPLACE FUNCTION cdc.audit(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, source regclass DEFAULT NULL,
    key jsonb DEFAULT NULL)
RETURNS TABLE (
    lsn pg_lsn, commit_time timestamptz, xid xid8, table_name text, operation text, old_row jsonb, new_row jsonb,
    changed_columns text[], changed_by name, context jsonb)
LANGUAGE sql STABLE AS $$
    SELECT lsn, commit_time, xid, table_name, operation, old_row, new_row, changed_columns, changed_by, context
    FROM cdc.audit($1, $2, $3, $4)
$$;
ALTER FUNCTION cdc.audit RENAME TO former_audit;
CREATE FUNCTION cdc.audit(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, source regclass DEFAULT NULL,
    key jsonb DEFAULT NULL, from_lsn pg_lsn DEFAULT NULL, to_lsn pg_lsn DEFAULT NULL,
    capture_instances text[] DEFAULT NULL)
RETURNS TABLE (
    lsn pg_lsn, commit_time timestamptz, xid xid8, table_name text, operation text, old_row jsonb, new_row jsonb,
    changed_columns text[], changed_by name, context jsonb, application_name text, client_addr inet)
LANGUAGE plpgsql AS 'BEGIN END';
DO $$
BEGIN
    REVOKE ALL ON FUNCTION cdc.audit FROM PUBLIC;
    EXECUTE coalesce((
        SELECT string_agg(format('GRANT EXECUTE ON FUNCTION cdc.audit TO %s %s',
                                 coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                                 CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END), '; ')
        FROM pg_proc, aclexplode(proacl) WHERE oid = 'cdc.former_audit'::regproc), '');
    -- pg_dump writes the grants that differ from these.
    UPDATE pg_init_privs SET initprivs = acldefault('f', proowner) FROM pg_proc p
    WHERE (classoid, objoid) = (p.tableoid, p.oid) AND p.oid = 'cdc.audit'::regproc;
    ALTER EXTENSION pg_cdc DROP FUNCTION cdc.former_audit;
    ALTER FUNCTION cdc.former_audit DEPENDS ON EXTENSION pg_cdc;
    BEGIN
        DROP FUNCTION cdc.former_audit;
    EXCEPTION WHEN dependent_objects_still_exist THEN
        RAISE NOTICE 'the objects that depend on cdc.audit() keep its former columns';
    END;
END $$;

/* The routines that are gone, or whose arguments or results have changed. */
DROP ROUTINE IF EXISTS
    cdc_internal.create_consumer,
    cdc_internal.audit,
    cdc_internal.audited,
    cdc_internal.browse_commands,
    cdc_internal.diagnose,
    cdc_internal.diagnose_subscriptions,
    cdc_internal.status,
    cdc_internal.subscription_status,
    cdc_internal.row_events,
    cdc_internal.check_point,
    cdc_internal.changes_to_undo,
    cdc_internal.weigh_changes,
    cdc_internal.as_of_query,
    cdc_internal.create_publication,
    cdc_internal.create_subscription,
    cdc_internal.alter_subscription,
    cdc_internal.check_subscription,
    cdc_internal.add_article,
    cdc_internal.alter_article,
    cdc_internal.article_list,
    cdc_internal.queue_at,
    cdc_internal.meeting_at,
    cdc_internal.publish,
    cdc_internal.agent_witness(cdc_internal.caller, uuid, integer, uuid),
    cdc_internal.reader_errands(),
    cdc_internal.list_changes(cdc_internal.sources, jsonb),
    cdc_internal.unlogged_change(integer, cdc_internal.sources, jsonb),
    cdc_internal.copy_reason(cdc_internal.articles, cdc_internal.sources, cdc_internal.sources),
    cdc_internal.follow_articles(cdc_internal.sources, cdc_internal.sources, text),
    cdc_internal.owned_sequences(regclass, smallint, "char"),
    cdc_internal.check_source(cdc_internal.sources),
    cdc_internal.result_list(integer, text),
    cdc_internal.result_columns(integer, text),
    cdc_internal.check_key(regclass, smallint[]),
    cdc_internal.check_columns(cdc_internal.sources, smallint[], text),
    cdc_internal.check_captured_keys(cdc_internal.sources),
    cdc_internal.refuse_change(cdc_internal.sources, text, text),
    cdc_internal.refuse_metadata_name(regclass, name),
    cdc_internal.key_numbers(cdc_internal.instances),
    cdc_internal.lacks_old_rows(integer),
    cdc_internal.define_parts(regclass, smallint[], oid[]),
    cdc_internal.define_needs(regclass, smallint[], oid[]),
    cdc_internal.define_table(regclass, smallint[]),
    cdc_internal.partition_changes(cdc_internal.sources),
    cdc_internal.remove_articles(integer[]),
    cdc_internal.protect(regclass, boolean),
    cdc_internal.check_article(cdc_internal.articles, cdc_internal.sources, text),
    cdc_internal.redefine(cdc_internal.articles, cdc_internal.sources, text, text, jsonb),
    cdc_internal.define(cdc_internal.articles, cdc_internal.sources),
    cdc_internal.is_broken(integer, pg_lsn, pg_lsn),
    cdc_internal.check_sources(boolean, oid[]),
    cdc_internal.may_reach_any_table(text),
    cdc_internal.schema_changes(integer),
    cdc_internal.schema_tables(integer),
    cdc_internal.admit_tables(integer, text),
    cdc_internal.follow_schemas(),
    cdc_internal.lacking_right(cdc_internal.caller, cdc_internal.instances),
    cdc_internal.define_functions(cdc_internal.instances, text, text),
    cdc_internal.follow_columns(cdc_internal.instances, cdc_internal.sources, jsonb),
    cdc_internal.table_events(cdc_internal.low_marks, timestamptz, timestamptz, text),
    cdc_internal.erase_from_queues(cdc_internal.sources, text[]),
    cdc_internal.wanted_row(cdc_internal.sources, jsonb, boolean),
    cdc_internal.warn_of_remains(regclass),
    cdc_internal.portrayed_definition(regclass, smallint[], jsonb),
    cdc_internal.shadow_columns(jsonb),
    cdc_internal.localize(jsonb),
    cdc_internal.shape_shadow(regclass, jsonb),
    cdc_internal.replace_shadow(regclass, jsonb),
    cdc_internal.require_shadow(regclass),
    cdc_internal.foresee(pg_lsn, timestamptz, bigint, jsonb),
    cdc_internal.ingest(bytea, boolean),
    cdc_internal.reader_store(name, bytea, jsonb, pg_snapshot, text),
    cdc_internal.is_within(integer, regclass, cdc_internal.key_span),
    cdc_internal.arrivals(cdc_internal.instances, regclass, cdc_internal.key_span, bigint),
    cdc_internal.tenure_before(cdc_internal.instances, regclass[], jsonb, pg_lsn, bigint),
    cdc_internal.former_tenures(cdc_internal.instances, jsonb),
    cdc_internal.erase_from_table(integer, regclass, cdc_internal.key_span[]),
    cdc_internal.leap(numeric, pg_lsn, pg_lsn),
    cdc_internal.follow(integer, text, jsonb),
    cdc_internal.ddl_command(),
    cdc_internal.flush_log(),
    cdc_internal.agent_read(cdc_internal.caller, uuid, integer, pg_lsn, bigint),
    cdc_internal.store_position(bigint, pg_lsn, pg_lsn, bigint, pg_lsn, timestamptz),
    cdc_internal.recast_shadow(regclass, jsonb),
    cdc_internal.refuse_misfit(text),
    cdc_internal.misfit(integer, jsonb),
    cdc_internal.parse_value(cdc_internal.column_type, jsonb),
    cdc_internal.lasting(cdc_internal.column_type),
    cdc_internal.steered(cdc_internal.caller, text),
    cdc_internal.hold_still(integer),
    cdc_internal.shed_sources(boolean),
    cdc_internal.loosen(jsonb, jsonb),
    cdc_internal.print_of(text),
    cdc_internal.abandon_log(),
    cdc_internal.resume_log(),
    cdc_internal.diagnose_log(cdc_internal.caller, interval),
    cdc_internal.what_is_left(cdc_internal.former_publishers);
