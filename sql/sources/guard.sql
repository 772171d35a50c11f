/*
 * One check, made when a table is enabled and after every DDL command, keeps two things true: the
 * application's writes do not fail because of us, and no change of a source goes unseen.
 *
 * It compares the catalog with what we recorded, because an event trigger is not told of all that a
 * command touched.
 */

/* Raises an error unless the table can be a source, with or without whole old rows in the log. */
CREATE FUNCTION cdc_internal.check_table(relation regclass, needs_old_rows boolean, key smallint[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t       pg_class := (SELECT pg_class FROM pg_class WHERE oid = relation);
    culprit name;
    reason  text;
    advice  text := 'Only ordinary, logged tables outside partitioning and inheritance are supported.';
BEGIN
    IF t.oid IS NULL THEN
        RAISE undefined_table USING MESSAGE = format('relation with OID %s does not exist', relation::oid);
    END IF;
    reason := CASE
        WHEN t.relkind = 'p' THEN 'It is a partitioned table.'
        WHEN t.relkind <> 'r' THEN 'It is not a table.'
        WHEN t.relpersistence <> 'p' THEN 'It is temporary or unlogged, so its changes are not in the log.'
        WHEN t.relnamespace::regnamespace::text IN ('pg_catalog', 'information_schema', 'cdc', 'cdc_internal')
            THEN 'It is a system table.'
        WHEN t.relispartition THEN 'It is a partition.'
        WHEN EXISTS (SELECT FROM pg_inherits WHERE relation IN (inhrelid, inhparent))
            THEN 'It takes part in inheritance.'
        WHEN NOT EXISTS (SELECT FROM pg_attribute
                         WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = '')
            THEN 'It has no column that is in the log.'
    END;

    SELECT attname INTO culprit FROM pg_attribute WHERE attrelid = relation AND attnum = ANY (key) AND attgenerated <> '';
    IF reason IS NULL AND FOUND THEN
        reason := format('Its key includes the generated column %I, which is not in the log.', culprit);
        advice := 'Give it a key of ordinary columns.';
    END IF;

    SELECT p.pubname INTO culprit FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
    WHERE r.prrelid = relation AND r.prattrs IS NOT NULL AND (p.pubupdate OR p.pubdelete) AND needs_old_rows;
    IF reason IS NULL AND FOUND THEN
        reason := format('It needs REPLICA IDENTITY FULL, under which the column list of publication %I '
                         'makes every UPDATE and DELETE fail.', culprit);
        advice := 'Leave the column list out of that publication.';
    END IF;

    IF reason IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('pg_cdc cannot follow %s', relation), DETAIL = reason, HINT = advice;
    END IF;
END $$;

CREATE FUNCTION cdc_internal.refuse_change(source cdc_internal.sources, what text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    ways_out text := (
        SELECT string_agg(call, ' and ') FROM (
            SELECT format('cdc.disable_table(%L, %L)', format('%I.%I', source.description->>'schema',
                                                              source.description->>'name'), name)
            FROM cdc_internal.instances WHERE source_id = source.id
            UNION ALL
            SELECT format('cdc.drop_publication(%L)', p.name)
            FROM cdc_internal.articles a JOIN cdc_internal.publications p ON p.id = a.publication_id
            WHERE a.source_id = source.id) calls(call));
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = format('cannot change table %I.%I while it is captured or published',
                         source.description->>'schema', source.description->>'name'),
        DETAIL = format('pg_cdc does not follow a change to %s.', what),
        HINT = format('First call %s.', coalesce(ways_out, 'it again in a new transaction'));
END $$;

CREATE FUNCTION cdc_internal.check_source(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    was  jsonb := source.description;
    now  jsonb := cdc_internal.describe(source.relation);
    what text;
BEGIN
    what := CASE
        WHEN now IS NULL THEN 'whether it exists'
        WHEN (now->'schema', now->'name') <> (was->'schema', was->'name') THEN 'its name'
        WHEN (now->'columns', now->'generated') <> (was->'columns', was->'generated') THEN 'its columns'
        WHEN now <> was THEN 'the types of its columns'
        WHEN EXISTS (SELECT source.key UNION SELECT key FROM cdc_internal.instances WHERE source_id = source.id
                     EXCEPT SELECT columns FROM cdc_internal.keys(source.relation) EXCEPT SELECT '{}') THEN 'its key'
        WHEN (SELECT relreplident FROM pg_class WHERE oid = source.relation) <> 'f'
             AND (source.needs_old_rows OR NOT EXISTS (SELECT FROM cdc_internal.keys(source.relation)
                                                       WHERE is_identity AND columns = source.key))
            THEN 'its replica identity'
        WHEN NOT cdc_internal.is_decoded(source.relation) THEN 'its place in publication pg_cdc'
    END;
    IF what IS NOT NULL THEN
        PERFORM cdc_internal.refuse_change(source, what);
    END IF;
    PERFORM cdc_internal.check_table(source.relation, source.needs_old_rows, source.key);
END $$;

/* Whether all of a table's changes reach the log reader. */
CREATE FUNCTION cdc_internal.is_decoded(relation regclass) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                   WHERE p.pubname = 'pg_cdc' AND p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate
                     AND NOT p.pubviaroot AND r.prrelid = relation AND r.prattrs IS NULL AND r.prqual IS NULL);
END $$;

/* Checks every source, or those that this transaction has locked as DDL does. */
CREATE FUNCTION cdc_internal.check_sources(everything boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT cdc_internal.is_at_home() THEN
        RETURN;
    END IF;
    IF NOT cdc_internal.is_decoded('cdc_internal.control') THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = 'cannot change or drop publication pg_cdc',
            DETAIL = 'The log reader depends on it as it is.',
            HINT = 'cdc.disable_db() removes it.';
    END IF;
    PERFORM cdc_internal.check_source(s) FROM cdc_internal.sources s
    WHERE everything OR cdc_internal.is_locked_for_ddl(relation)
       OR EXISTS (SELECT FROM unnest(row_types) r WHERE cdc_internal.is_locked_for_ddl(r));
END $$;

/* Catches a description that was read under an old snapshot. */
CREATE FUNCTION cdc_internal.check_new_source(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.run_at_latest_snapshot(
        format('SELECT cdc_internal.check_source(s) FROM cdc_internal.sources s WHERE id = %s', source.id));
END $$;

/* A rewrite can change values and leave the description as it was. */
CREATE FUNCTION cdc_internal.check_rewrite(rewritten regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.refuse_change(s, 'its columns')
    FROM cdc_internal.sources s WHERE relation = rewritten AND cdc_internal.is_at_home();
END $$;

/* Called before DROP INDEX CONCURRENTLY, from extension/src/postgres/hooks.rs. */
CREATE FUNCTION cdc_internal.check_index_drop(dropped oid) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.refuse_change(s, 'its key')
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN cdc_internal.sources s ON s.relation = i.indrelid
    JOIN LATERAL cdc_internal.keys(s.relation) k ON k.index = c.relname
    WHERE i.indexrelid = dropped AND cdc_internal.is_at_home()
      AND (k.is_identity
           OR k.columns IN (SELECT s.key UNION SELECT key FROM cdc_internal.instances WHERE source_id = s.id)
              AND NOT EXISTS (SELECT FROM cdc_internal.keys(s.relation) WHERE columns = k.columns AND index <> k.index));
END $$;

/* Under REPEATABLE READ the transaction's own snapshot would miss a table that was enabled after it. */
CREATE FUNCTION cdc_internal.on_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    changes_values constant integer := 2 | 4;  -- AT_REWRITE_DEFAULT_VAL | AT_REWRITE_COLUMN_REWRITE
BEGIN
    -- Our own DDL ends in check_new_source().  Checking all at each step would take quadratic time, under locks.
    IF cdc_internal.is_own_ddl() THEN
        RETURN;
    ELSIF TG_EVENT = 'ddl_command_end' THEN
        -- These commands can reach a table without locking it.
        PERFORM cdc_internal.run_at_latest_snapshot(format('SELECT cdc_internal.check_sources(%L)',
            TG_TAG ~ '^(ALTER|DROP) (TYPE|DOMAIN|SCHEMA|EXTENSION|OWNED|PUBLICATION)$'));
    ELSIF pg_event_trigger_table_rewrite_reason() & changes_values <> 0 THEN
        PERFORM cdc_internal.run_at_latest_snapshot(format('SELECT cdc_internal.check_rewrite(%s)',
            pg_event_trigger_table_rewrite_oid()));
    END IF;
END $$;

