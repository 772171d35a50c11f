/*
 * Following schema changes.  At the end of a DDL command, in its transaction, each source that it changed is
 * described anew.  Its instances and their query functions take the new shape, and its route is announced
 * with the news, from which the log reader makes ddl_history, markers, and the queues' schema changes.
 */

/* In words, what sets a table's description apart from the one that we recorded. */
CREATE FUNCTION cdc_internal.list_changes(source cdc_internal.sources, now jsonb) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT format('table %s renamed to %s', was, cdc_internal.name_in(now))
        FROM cdc_internal.name_in(source.description) was WHERE was <> cdc_internal.name_in(now)
    ) || ARRAY(
        SELECT CASE
            WHEN n.number IS NULL THEN format('column %I dropped', o.name)
            WHEN o.number IS NULL THEN format('column %I %s added', n.name, n.type_name)
            WHEN n.name <> o.name THEN format('column %I renamed to %I', o.name, n.name)
            WHEN n.type_name <> o.type_name
                THEN format('column %I changed from %s to %s', n.name, o.type_name, n.type_name)
            WHEN n.is_generated <> o.is_generated THEN format('column %I no longer generated', n.name)
            WHEN n.name = ANY (source.rewrite) THEN format('column %I rewritten', n.name)
            ELSE format('type %s of column %I altered', n.type_name, n.name)
        END
        FROM cdc_internal.columns_of(source.description) o FULL JOIN cdc_internal.columns_of(now) n USING (number)
        WHERE (o.name, o.type, o.type_name, o.is_generated)
              IS DISTINCT FROM (n.name, n.type, n.type_name, n.is_generated)
           OR n.name = ANY (source.rewrite) OR NOT n.forms @> o.forms
        ORDER BY number)
$$;

CREATE FUNCTION cdc_internal.follow_drop(source cdc_internal.sources, command text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    departed jsonb;
BEGIN
    PERFORM cdc_internal.note_former_name(a, source) FROM cdc_internal.articles a WHERE source_id = source.id;
    departed := cdc_internal.remove_articles(ARRAY(SELECT id FROM cdc_internal.articles WHERE source_id = source.id));
    PERFORM cdc_internal.settle(source.id, jsonb_build_object(
        'command', command, 'change', 'table dropped', 'instances', cdc_internal.close_instances(source),
        'articles', departed, 'is_drop', true));
END $$;

/*
 * Takes a source, its instances and its articles to the table's present shape.  "partitions" are the rows of
 * partition_changes() that a remote publisher has found.
 */
CREATE FUNCTION cdc_internal.follow_source(source_id integer, command text, partitions jsonb DEFAULT '[]') RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    source     cdc_internal.sources := cdc_internal.hold_source(source_id);
    now        jsonb;
    was        cdc_internal.sources := source;
    changes    text[];
    moved_rows text;
    added_rows text;
    removed    jsonb;
    affected   jsonb;
    articles   jsonb;
    is_moved   boolean;
BEGIN
    PERFORM cdc_internal.lock_types(source.relation);
    now := cdc_internal.describe(source.relation);
    IF now IS NULL THEN
        PERFORM cdc_internal.follow_drop(source, command);
        RETURN;
    END IF;

    SELECT cdc_internal.list_changes(source, now) || array_agg(DISTINCT change), min(change) FILTER (WHERE moves_rows),
           min(change) FILTER (WHERE moves_rows AND NOT is_removal),
           jsonb_agg(bound) FILTER (WHERE moves_rows AND is_removal)
    INTO changes, moved_rows, added_rows, removed
    FROM (SELECT * FROM cdc_internal.partition_changes(source)
          UNION ALL
          SELECT * FROM jsonb_to_recordset(partitions)
              AS (change text, moves_rows boolean, is_removal boolean, bound jsonb)) p;
    PERFORM cdc_internal.lock_for_new_forms(ARRAY[source.id]);

    SELECT jsonb_agg(jsonb_build_object('id', i.id, 'name', i.name, 'is_retype', f.is_retype, 'converted', f.converted,
                                        'marker', coalesce(f.marker, moved_rows)))
    INTO affected FROM cdc_internal.instances i, cdc_internal.follow_columns(i, source, now) f
    WHERE i.source_id = source.id;

    source := cdc_internal.record_description(was, now, refits => true);
    -- A new branch of partitions that has no leaves is not among the changes, but moves a default partition's bound.
    is_moved :=
        changes <> '{}' OR source.watched <> was.watched OR now->'origin' IS DISTINCT FROM was.description->'origin';
    IF is_moved THEN
        PERFORM cdc_internal.update_leaves(source, is_used => true);
        PERFORM cdc_internal.record_bounds(source, everything => now <> was.description);
    END IF;

    articles := cdc_internal.follow_articles(was, source, added_rows);
    IF is_moved OR articles IS NOT NULL OR source.key <> was.key THEN
        PERFORM cdc_internal.announce(source, jsonb_build_object(
            'command', command, 'change', array_to_string(changes, '; '),
            'instances', CASE WHEN changes <> '{}' THEN affected END, 'articles', articles, 'removed', removed));
    END IF;
END $$;

/* Called before a table is rewritten: for each column that has USING, then with NULL. */
CREATE FUNCTION cdc_internal.note_rewrite(rewritten oid, using_column text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    for_default constant boolean := pg_event_trigger_table_rewrite_reason() & 2 <> 0;  -- AT_REWRITE_DEFAULT_VAL
    for_retype  constant boolean := pg_event_trigger_table_rewrite_reason() & 4 <> 0;  -- AT_REWRITE_COLUMN_REWRITE
    source_id   integer;
    source      cdc_internal.sources;
BEGIN
    FOREACH source_id IN ARRAY cdc_internal.run_at_latest_snapshot(format(
        'SELECT ARRAY(SELECT source_id FROM cdc_internal.leaves '
        'WHERE relation = %s::oid AND cdc_internal.is_at_home())',
        rewritten))::integer[]
    LOOP
        source := cdc_internal.hold_source(source_id);
        CONTINUE WHEN NOT (for_default OR for_retype OR cdc_internal.is_outdated(source));
        UPDATE cdc_internal.sources
        SET fills = cdc_internal.fills_of(rewritten), rewrite = ARRAY(
            SELECT unnest(rewrite) UNION SELECT using_column::name
            UNION SELECT name FROM cdc_internal.columns_of(cdc_internal.describe(relation))
                  WHERE for_default AND number NOT IN (SELECT number FROM cdc_internal.columns_of(description))
            EXCEPT SELECT NULL)
        WHERE id = source_id;
    END LOOP;
END $$;

/* Checks every source, or those that this transaction may have altered or has named, and returns the outdated ones. */
CREATE FUNCTION cdc_internal.check_sources(everything boolean, named oid[]) RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source   cdc_internal.sources;
    outdated integer[] := '{}';
    altered  boolean;
BEGIN
    IF NOT cdc_internal.is_at_home() OR cdc_internal.is_remote() THEN
        RETURN outdated;
    END IF;
    PERFORM cdc_internal.check_own_publication();
    FOR source IN
        SELECT * FROM cdc_internal.sources
        WHERE everything OR watched && named
           OR EXISTS (SELECT FROM unnest(watched) w WHERE cdc_internal.may_be_altered(w))
        ORDER BY id
    LOOP
        PERFORM cdc_internal.check_source(source);
        altered := source.watched && named OR EXISTS (SELECT FROM unnest(source.watched) w
                                                      WHERE cdc_internal.may_be_altered(w));
        IF cdc_internal.is_outdated(source) OR EXISTS (
            SELECT FROM cdc_internal.articles a
            WHERE source_id = source.id
              AND CASE WHEN altered OR definition->'types' <> '[]'
                       THEN definition <> cdc_internal.define(a, source) END)
        THEN
            outdated := outdated || source.id;
        END IF;
    END LOOP;
    RETURN outdated;
END $$;

CREATE FUNCTION cdc_internal.on_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    command    text := cdc_internal.last_ddl_command();
    everything boolean := cdc_internal.may_reach_any_table(TG_TAG);
    named      oid[];
    has_table  boolean;
    outdated   integer[];
BEGIN
    -- Checking all at each step of our own DDL would take quadratic time, under locks.
    IF cdc_internal.is_own_ddl() THEN
        RETURN;
    END IF;
    IF cdc_internal.is_remote() THEN
        PERFORM cdc_internal.check_shadows(everything OR TG_TAG LIKE 'DROP %');
    END IF;
    PERFORM cdc_internal.check_own_tables() WHERE TG_TAG IN ('ALTER TABLE', 'CREATE TRIGGER');
    -- A command that names only an index or a sequence can reach its table without locking it, too.
    SELECT coalesce(array_agg(coalesce(i.indrelid, d.refobjid)) FILTER (WHERE object_type IN ('index', 'sequence')),
                    '{}'),
           bool_or(object_type = 'table' AND schema_name <> 'pg_temp')
    INTO named, has_table
    FROM pg_event_trigger_ddl_commands() c LEFT JOIN pg_index i ON i.indexrelid = c.objid
    LEFT JOIN pg_depend d ON object_type = 'sequence'
                             AND (d.classid, d.objid, d.refclassid) = (c.classid, c.objid, c.classid);

    PERFORM cdc_internal.lock_altered_types() WHERE TG_TAG IN ('ALTER TYPE', 'ALTER DOMAIN');

    -- Under REPEATABLE READ the transaction's own snapshot would miss a table that was enabled after it.
    outdated :=
        cdc_internal.run_at_latest_snapshot(format('SELECT cdc_internal.check_sources(%L, %L)', everything, named));
    IF TG_TAG IN ('CREATE PUBLICATION', 'ALTER PUBLICATION') AND cdc_internal.is_at_home() THEN
        PERFORM cdc_internal.check_other_publications();
    END IF;
    PERFORM cdc_internal.lock_for_new_forms(outdated) WHERE cardinality(outdated) > 1;
    PERFORM cdc_internal.follow_source(id, command) FROM unnest(outdated) id;
    IF (has_table OR TG_TAG LIKE 'DROP %')
       AND NOT cdc_internal.run_at_latest_snapshot('SELECT cdc_internal.is_at_home()')::boolean THEN
        PERFORM cdc_internal.let_go_of_keyless();
    END IF;
    IF has_table OR TG_TAG IN ('ALTER SCHEMA', 'DROP SCHEMA', 'DROP OWNED') THEN
        PERFORM cdc_internal.follow_schemas();
    END IF;
    PERFORM cdc_internal.forget_alterations();

    IF TG_TAG LIKE '% EXTENSION' THEN
        PERFORM cdc_internal.refresh_query_functions(id) FROM cdc_internal.instances WHERE needs_refresh;
    END IF;
    IF TG_TAG LIKE 'DROP %' THEN
        DELETE FROM cdc_internal.exclusions WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relation);
        PERFORM cdc_internal.drop_retired();
    END IF;
END $$;
