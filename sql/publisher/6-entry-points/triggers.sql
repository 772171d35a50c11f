/*
 * The event triggers, where the role may have them.  They refuse and follow DDL in its own transaction, as the
 * extension's do.
 */

/* The text of the current command, or only its tag where the query string has several, which may hold users' values. */
CREATE FUNCTION cdc_internal.ddl_command(tag text) RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(substring(current_query() FROM '(?i)^\s*(' || split_part(tag, ' ', 1) || '\s[^;]*[^;\s])[;\s]*$'), tag);

/*
 * Whether a source is no longer as it was reported.  One that still is need not be held, so DDL on other objects
 * neither waits for its table nor fails to serialize.  Only a whole full description takes a lock, and few commands
 * need that.
 */
CREATE FUNCTION cdc_internal.has_changed(source cdc_internal.sources, is_locked boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    reported jsonb := (SELECT portrait FROM cdc_internal.tables WHERE relation = source.relation);
BEGIN
    IF cdc_internal.is_outdated(source) THEN
        RETURN true;
    ELSIF is_locked OR reported @? '$.definitions.*.types[*]' OR reported @? '$.definitions.*.needs[*]' THEN
        RETURN reported IS DISTINCT FROM cdc_internal.describe_fully(source.relation, cdc_internal.locked_relations());
    END IF;
    RETURN reported->'hazard'
           IS DISTINCT FROM jsonb_strip_nulls(cdc_internal.objection(source.relation, false, source));
END $$;

/*
 * A managed service that lets an ordinary role own event triggers may skip them, as Supabase and Neon do for their
 * superusers.  No catalog shows that.
 */
CREATE FUNCTION cdc_internal.triggers_may_be_skipped() RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT NOT rolsuper FROM pg_roles WHERE rolname = current_user);

/* Whether this transaction wrote a visible row that has this xmin, which must be a recent one. */
CREATE FUNCTION cdc_internal.is_own_xid(writer xid) RETURNS boolean
LANGUAGE sql
RETURN (SELECT pg_xact_status((own::text::bigint + age(own::xid) - age(writer))::text::xid8) = 'in progress'
        FROM pg_current_xact_id() own);

/*
 * Whether a command that fired no trigger has changed a source since its last report.  The log reader's next look would
 * find that by the traces, but the report that we are about to make replaces them.  So this one must count as late.
 */
CREATE FUNCTION cdc_internal.has_unseen_change(source cdc_internal.sources) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    was jsonb := (SELECT portrait->'traces' FROM cdc_internal.tables WHERE relation = source.relation);
    now jsonb := cdc_internal.traces_of(source);
BEGIN
    RETURN was IS NOT NULL AND (
        EXISTS (SELECT FROM jsonb_each(now->'columns')
                WHERE CASE WHEN value->>1 IS DISTINCT FROM was->'columns'->key->>1
                           THEN NOT cdc_internal.is_own_xid((value->>1)::xid) END)
        OR was ? 'attachments' AND EXISTS (
            SELECT FROM jsonb_each_text(was->'attachments') o
            FULL JOIN jsonb_each_text(now->'attachments') n USING (key)
            WHERE (o.key IS NULL OR n.key IS NULL OR o.value <> n.value)
              AND key::oid NOT IN (
                  SELECT relation FROM pg_locks
                  WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND relation IS NOT NULL))
        -- Our command may have overwritten a column's trace.  A new file alone proves nothing, since TRUNCATE makes one
        -- too.
        OR source.rewrite IS NULL AND cdc_internal.triggers_may_be_skipped()
           AND EXISTS (SELECT FROM jsonb_each(now->'files') WHERE value <> was->'files'->key));
END $$;

/*
 * Whether a command has changed only a partition's indexes or constraints, while another holds the partitioned table.
 * That one may be waiting for this very partition, so the log reader's next look is to find the change.  It
 * always finds a new index, since to hold the table would last as long as the transaction.
 */
CREATE FUNCTION cdc_internal.is_left_to_poll(reached regclass, tag text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT cdc_internal.is_partitions_own(tag) OR (SELECT relkind <> 'p' FROM pg_class WHERE oid = reached) THEN
        RETURN false;
    END IF;
    PERFORM FROM cdc_internal.tables
    WHERE relation = reached AND (tag <> 'CREATE INDEX' OR relation = ANY (cdc_internal.locked_relations()))
    FOR UPDATE SKIP LOCKED;
    RETURN NOT FOUND AND EXISTS (SELECT FROM cdc_internal.sources s WHERE relation = reached
                                   AND NOT cdc_internal.is_outdated(s) AND NOT cdc_internal.lacks_old_rows(id));
END $$;

/* The tables that a command may have changed.  It does not name all that it reaches, but it has locked them. */
CREATE FUNCTION cdc_internal.reached_tables(tag text) RETURNS regclass[]
LANGUAGE plpgsql AS $$
DECLARE
    named   oid[] := ARRAY(
        SELECT coalesce(i.indrelid, d.refobjid, c.objid)
        FROM pg_event_trigger_ddl_commands() c LEFT JOIN pg_index i ON i.indexrelid = c.objid
        LEFT JOIN pg_depend d ON object_type = 'sequence'
                                 AND (d.classid, d.objid, d.refclassid) = (c.classid, c.objid, c.classid)
        WHERE c.classid = 'pg_class'::regclass);
    locked  oid[] := cdc_internal.locked_relations();
    reached oid[] := cdc_internal.reached_relations(
        tag, locked, ARRAY(SELECT oid FROM pg_type
                           WHERE tag ~ '^DROP (TYPE|DOMAIN|SCHEMA|EXTENSION|OWNED)$'
                             AND oid >= 16384 AND typtype = 'd'));
BEGIN
    RETURN ARRAY(
        SELECT relation FROM (
            SELECT relation FROM cdc_internal.sources s
            WHERE CASE WHEN reached IS NULL OR watched && reached
                       THEN CASE WHEN NOT cdc_internal.is_left_to_poll(relation, tag)
                                 THEN cdc_internal.has_changed(s, watched && (named || locked)) END END
            UNION SELECT oid FROM cdc_internal.user_tables WHERE oid = ANY (named)
            UNION SELECT relation FROM cdc_internal.tables LEFT JOIN cdc_internal.user_tables ON oid = relation
                  WHERE CASE WHEN tag = 'ALTER SCHEMA' THEN nspname IS DISTINCT FROM portrait#>>'{description,schema}'
                             WHEN relation = ANY (locked)
                                 THEN oid IS NULL OR relation = ANY (named)
                                      OR tag = 'ALTER TABLE' AND portrait->'ancestors' <> to_jsonb(ARRAY(
                                          SELECT relid::oid::bigint FROM pg_partition_ancestors(relation)
                                          WHERE relid <> relation)) END
        ) changed ORDER BY relation);
END $$;

/* A table that is new in a published schema is decoded from its first row, so that it needs no copy. */
CREATE FUNCTION cdc_internal.adopt_newborn(newborn regclass) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM cdc_internal.service, cdc_internal.user_tables JOIN pg_class c USING (oid)
    WHERE oid = newborn AND nspname = ANY (published) AND NOT relispartition AND pg_relation_size(oid) = 0
      AND cdc_internal.objection(oid, cdc_internal.natural_key(oid) = '{}') IS NULL;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM cdc_internal.set_uses(newborn, '[{"use": "published", "needs_old_rows": false, "filter_columns": []}]');
    RETURN jsonb_set(cdc_internal.entry(newborn, '{}'), '{portrait,is_newborn}', 'true');
END $$;

CREATE FUNCTION cdc_internal.on_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables  regclass[];
    reached regclass;
    source  cdc_internal.sources;
    is_late boolean;
    news    jsonb;
    entries jsonb[] := '{}';
BEGIN
    -- The last command of remove_pg_cdc() drops the table that we would look at.
    IF to_regclass('cdc_internal.own_ddl') IS NULL THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM cdc_internal.own_ddl) THEN
        RETURN;
    ELSIF NOT cdc_internal.is_at_home() THEN
        PERFORM cdc_internal.let_go_of_keyless();
        RETURN;
    END IF;
    PERFORM cdc_internal.check_own_publication();
    PERFORM cdc_internal.refuse_publication_change('pg_cdc_parents') WHERE cdc_internal.parents_publication() IS NULL;
    PERFORM cdc_internal.check_other_publications() WHERE TG_TAG IN ('CREATE PUBLICATION', 'ALTER PUBLICATION');
    PERFORM cdc_internal.lock_altered_types() WHERE TG_TAG IN ('ALTER TYPE', 'ALTER DOMAIN');
    PERFORM cdc_internal.end_unlogging();
    PERFORM cdc_internal.note_chosen_identity(cdc_internal.ddl_command(TG_TAG)) WHERE TG_TAG = 'ALTER TABLE';

    tables := cdc_internal.reached_tables(TG_TAG);
    PERFORM cdc_internal.lock_for_new_forms(ARRAY(SELECT id FROM cdc_internal.sources WHERE relation = ANY (tables)))
    WHERE cardinality(tables) > 1;
    FOREACH reached IN ARRAY tables LOOP
        CONTINUE WHEN cdc_internal.is_left_to_poll(reached, TG_TAG);
        INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
        IF (cdc_internal.hold_table(reached)).portrait IS NULL AND TG_TAG = 'CREATE TABLE'
           AND EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE objid = reached AND command_tag = TG_TAG) THEN
            entries := entries || cdc_internal.adopt_newborn(reached);
        END IF;
        news := '{}';
        FOR source IN SELECT s.* FROM cdc_internal.sources s JOIN cdc_internal.user_tables ON oid = relation
                      WHERE relation = reached LOOP
            PERFORM cdc_internal.check_source(source);
            is_late := cdc_internal.has_unseen_change(source);
            PERFORM cdc_internal.lock_for_new_forms(ARRAY[source.id]) WHERE is_late;
            news := cdc_internal.follow(source, is_late) || jsonb_build_object('is_late', is_late);
            PERFORM cdc_internal.restore_old_rows(source.id, cdc_internal.locked_relations());
            PERFORM cdc_internal.check_uses(s) FROM cdc_internal.sources s WHERE id = source.id;
        END LOOP;
        entries := entries || cdc_internal.entry(reached, news, among => cdc_internal.locked_relations());
        DELETE FROM cdc_internal.own_ddl;
    END LOOP;
    PERFORM cdc_internal.report(entries, jsonb_build_object('command', cdc_internal.ddl_command(TG_TAG))
        || CASE WHEN TG_TAG LIKE '% SCHEMA' THEN jsonb_build_object('schemas', cdc_internal.schema_names())
                ELSE '{}' END);
END $$;

/*
 * Only the parse tree tells a plain change of type from USING, and SQL cannot see it.  So USING is assumed, unless all
 * the text that led here is at hand and has none but "USING column::new_type", which migration tools write for every
 * retype.
 */
CREATE FUNCTION cdc_internal.on_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plain_cast  constant text := '\mALTER\s+(?:COLUMN\s+)?("[^"]+"|\w+)\s+(?:SET\s+DATA\s+)?'
                                 'TYPE\s+([\w ]+(?:\([\d, ]+\))?)\s+'
                                 'USING\s+("[^"]+"|\w+)\s*::\s*\2\s*(?=[,;]|$)';
    for_default constant boolean := pg_event_trigger_table_rewrite_reason() & 2 <> 0;  -- AT_REWRITE_DEFAULT_VAL
    for_retype  constant boolean := pg_event_trigger_table_rewrite_reason() & 4 <> 0;  -- AT_REWRITE_COLUMN_REWRITE
    rewritten   constant oid := pg_event_trigger_table_rewrite_oid();
    context     text;
BEGIN
    GET DIAGNOSTICS context = PG_CONTEXT;
    PERFORM cdc_internal.hold_table(s.relation)
    FROM cdc_internal.leaves l JOIN cdc_internal.sources s ON s.id = source_id
    WHERE l.relation = rewritten AND cdc_internal.is_at_home();
    IF NOT FOUND THEN
        RETURN;
    END IF;
    UPDATE cdc_internal.sources s
    SET fills = cdc_internal.fills_of(rewritten), rewrite = ARRAY(
        SELECT unnest(rewrite)
        UNION
        SELECT cdc_internal.zone_changes(s.relation, s.description)
        UNION
        SELECT (value->>0)::name
        FROM jsonb_each(cdc_internal.traces_of(s)->'columns'),
             jsonb_extract_path(portrait, 'traces', 'columns', key) was
        WHERE value->>0 IS NOT NULL
              AND CASE WHEN was IS NULL THEN for_default ELSE for_retype AND value <> was AND may_convert END
           OR value->>0 IS NOT NULL AND value IS DISTINCT FROM was AND may_have_missed)
    FROM cdc_internal.tables t,
         LATERAL (SELECT cdc_internal.triggers_may_be_skipped()
                         AND to_jsonb(pg_relation_filenode(rewritten))
                             <> portrait#>'{traces,files}'->rewritten::text) m(may_have_missed),
         (SELECT context ~ '\mSQL function' OR regexp_count(context || current_query(), '\musing\M', 1, 'i') > count(*)
          FROM regexp_matches(current_query(), plain_cast, 'gi') part WHERE part[1] = part[3]) c(may_convert)
    WHERE t.relation = s.relation AND id IN (SELECT source_id FROM cdc_internal.leaves WHERE relation = rewritten);
END $$;

/*
 * Checks DROP INDEX CONCURRENTLY before it starts.  It must resolve the index's name as the command will, so it runs
 * with its caller's rights and search_path.
 */
CREATE FUNCTION cdc_internal.on_index_drop() RETURNS event_trigger
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.check_index_drop(pg_catalog.to_regclass(pg_catalog.substring(pg_catalog.current_query(),
        E'(?i)\\mDROP\\s+INDEX\\s+CONCURRENTLY\\s+(?:IF\\s+EXISTS\\s+)?((?:"[^"]+"|\\w+)(?:\\.(?:"[^"]+"|\\w+))?)')));
END $$;

/* Creates the event triggers, and returns false where the role may not. */
CREATE FUNCTION cdc_internal.create_triggers() RETURNS boolean
LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    DROP EVENT TRIGGER IF EXISTS pg_cdc_ddl, pg_cdc_rewrite, pg_cdc_index;
    CREATE EVENT TRIGGER pg_cdc_ddl ON ddl_command_end EXECUTE FUNCTION cdc_internal.on_ddl();
    CREATE EVENT TRIGGER pg_cdc_rewrite ON table_rewrite EXECUTE FUNCTION cdc_internal.on_rewrite();
    CREATE EVENT TRIGGER pg_cdc_index ON ddl_command_start WHEN TAG IN ('DROP INDEX')
        EXECUTE FUNCTION cdc_internal.on_index_drop();
    ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS;
    ALTER EVENT TRIGGER pg_cdc_rewrite ENABLE ALWAYS;
    ALTER EVENT TRIGGER pg_cdc_index ENABLE ALWAYS;
    PERFORM cdc_internal.create_unlogging_trigger();
    RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
    RETURN false;
END $$;
