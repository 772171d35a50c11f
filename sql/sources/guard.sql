/*
 * One check, made when a table is enabled and after every DDL command, keeps two things true: the
 * application's writes do not fail because of us, and no change of a source goes unseen.
 *
 * It compares the catalog with what we recorded, because an event trigger is not told of all that a
 * command touched.
 */

CREATE FUNCTION cdc_internal.refuse_table(relation regclass, reason text, advice text) RETURNS void
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = format('pg_cdc cannot follow %s', relation), DETAIL = reason, HINT = advice;
END $$;

/* Raises an error unless the table can be a source, with or without whole old rows in the log. */
CREATE FUNCTION cdc_internal.check_table(source regclass, needs_old_rows boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t    pg_class := (SELECT pg_class FROM pg_class WHERE oid = source);
    tree oid[] := ARRAY(SELECT relation FROM cdc_internal.tree(source));
BEGIN
    IF t.oid IS NULL THEN
        RAISE undefined_table USING MESSAGE = format('relation with OID %s does not exist', source::oid);
    END IF;
    PERFORM cdc_internal.refuse_table(source, CASE
        WHEN t.relkind NOT IN ('r', 'p') THEN 'It is not a table.'
        WHEN t.relpersistence <> 'p' THEN 'It is temporary or unlogged, so its changes are not in the log.'
        WHEN (SELECT nspname FROM pg_namespace WHERE oid = t.relnamespace)
             IN ('pg_catalog', 'information_schema', 'cdc', 'cdc_internal') THEN 'It is a system table.'
        WHEN NOT EXISTS (SELECT FROM pg_attribute
                         WHERE attrelid = source AND attnum > 0 AND NOT attisdropped AND attgenerated = '')
            THEN 'It has no column that is in the log.'
    END, 'Only ordinary and partitioned tables that are logged are supported.');

    PERFORM cdc_internal.refuse_table(source,
        format('Its partition %s is foreign or unlogged, so its changes are not in the log.', oid::regclass),
        'Make that partition an ordinary, logged table.')
    FROM pg_class WHERE oid = ANY (tree) AND (relkind = 'f' OR relkind = 'r' AND relpersistence <> 'p');

    PERFORM cdc_internal.refuse_table(source,
        format('Column %I is generated in only one of the table and its partition %s.', own.attname, part.attrelid::regclass),
        'Generate it in both or in neither.')
    FROM pg_attribute own JOIN pg_attribute part USING (attname)
    WHERE t.relkind = 'p' AND own.attrelid = source AND part.attrelid = ANY (tree) AND own.attgenerated <> part.attgenerated;

    PERFORM cdc_internal.refuse_table(source,
        format('It needs REPLICA IDENTITY FULL, under which the column list of publication %I '
               'makes every UPDATE and DELETE fail.', p.pubname),
        'Leave the column list out of that publication.')
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
    WHERE needs_old_rows AND r.prattrs IS NOT NULL AND (p.pubupdate OR p.pubdelete)
      AND r.prrelid = ANY (tree || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(source)));

    PERFORM cdc_internal.refuse_table(source,
        format('Under REPLICA IDENTITY FULL, %s makes every UPDATE and DELETE fail.', coalesce(
            'publication ' || quote_ident(p.pubname) || ', which leaves out generated columns,', 'its virtual column ' || quote_ident(attname))),
        CASE WHEN p.oid IS NULL THEN 'Make that column STORED.' ELSE 'Give that publication publish_generated_columns = stored.' END)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    LEFT JOIN pg_publication p ON attgenerated = 's' AND (p.pubupdate OR p.pubdelete) AND cdc_internal.omits_generated(p) AND (
        SELECT p.puballtables
               OR EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = ANY (line))
               OR EXISTS (SELECT FROM pg_publication_namespace JOIN pg_class member ON member.relnamespace = pnnspid
                          WHERE pnpubid = p.oid AND member.oid = ANY (line))
        FROM (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) up(line))
    WHERE attrelid = ANY (tree) AND attgenerated <> '' AND NOT attisdropped AND (needs_old_rows OR c.relreplident = 'f')
      AND (attgenerated = 'v' OR p.oid IS NOT NULL);
END $$;

CREATE FUNCTION cdc_internal.check_key(source regclass, key smallint[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.refuse_table(source,
        format('Its key includes the generated column %I, which is not in the log.', attname),
        'Give it a key of ordinary columns.')
    FROM pg_attribute WHERE attrelid = source AND attnum = ANY (key) AND attgenerated <> '';
END $$;

/* Refuses a change to "what", unless that is NULL, for the sake of a source's articles or of its instances. */
CREATE FUNCTION cdc_internal.refuse_change(source cdc_internal.sources, use text, what text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    table_name text := cdc_internal.name_in(source.description);
BEGIN
    IF what IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot change table %s while it is %s', table_name, use),
            DETAIL = format('pg_cdc does not follow a change to %s.', what),
            HINT = format('First call %s.', (SELECT string_agg(call, ' and ') FROM (
                SELECT format('cdc.disable_table(%L, %L)', table_name, name)
                FROM cdc_internal.instances WHERE source_id = source.id AND use = 'captured'
                UNION ALL
                SELECT format('cdc.drop_article(%L, %L)', p.name, table_name)
                FROM cdc_internal.articles a JOIN cdc_internal.publications p ON p.id = a.publication_id
                WHERE a.source_id = source.id AND use = 'published') calls(call)));
    END IF;
END $$;

CREATE FUNCTION cdc_internal.check_source(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_captured boolean := EXISTS (SELECT FROM cdc_internal.instances WHERE source_id = source.id);
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = source.relation) THEN
        RETURN;
    END IF;

    PERFORM cdc_internal.refuse_change(source, 'captured', 'its key') FROM cdc_internal.instances i
    WHERE source_id = source.id AND key <> '{}'
      AND cdc_internal.key_numbers(i) NOT IN (SELECT columns FROM cdc_internal.keys(source.relation));

    PERFORM cdc_internal.refuse_change(source, CASE WHEN is_captured THEN 'captured' ELSE 'published' END, CASE
        -- With a new key, follow() is about to fit the identity.
        WHEN c.relreplident <> 'f' AND cdc_internal.needs_old_rows(l.relation) AND (is_captured OR NOT EXISTS (
            SELECT FROM cdc_internal.leaves o JOIN cdc_internal.sources s ON s.id = o.source_id
            WHERE o.relation = l.relation AND cdc_internal.is_rekeyed(s))) THEN 'its replica identity'
        WHEN NOT cdc_internal.is_decoded(l.relation) THEN 'its place in publication pg_cdc'
    END)
    FROM cdc_internal.leaves l JOIN pg_class c ON c.oid = l.relation WHERE l.source_id = source.id;

    PERFORM cdc_internal.check_table(source.relation, is_captured OR cdc_internal.needs_old_rows(source.relation));
END $$;

/* Checks every source, or those that this transaction may have altered or has named, and returns the outdated ones. */
CREATE FUNCTION cdc_internal.check_sources(everything boolean, named oid[]) RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source   cdc_internal.sources;
    outdated integer[] := '{}';
    altered  boolean;
BEGIN
    IF NOT cdc_internal.is_at_home() THEN
        RETURN outdated;
    ELSIF NOT cdc_internal.is_decoded('cdc_internal.control') THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = 'cannot change or drop publication pg_cdc',
            DETAIL = 'The log reader depends on it as it is.',
            HINT = 'cdc.disable_db() removes it.';
    END IF;
    FOR source IN
        SELECT * FROM cdc_internal.sources
        WHERE everything OR watched && named OR EXISTS (SELECT FROM unnest(watched) w WHERE cdc_internal.may_be_altered(w))
        ORDER BY id
    LOOP
        PERFORM cdc_internal.check_source(source);
        altered := source.watched && named OR EXISTS (SELECT FROM unnest(source.watched) w WHERE cdc_internal.may_be_altered(w));
        IF cdc_internal.is_outdated(source) OR EXISTS (
            SELECT FROM cdc_internal.articles a
            WHERE source_id = source.id
              AND CASE WHEN altered OR definition->'types' <> '[]' THEN definition <> cdc_internal.define(a, source) END)
        THEN
            outdated := outdated || source.id;
        END IF;
    END LOOP;
    RETURN outdated;
END $$;

CREATE FUNCTION cdc_internal.refuse_old_snapshot() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE serialization_failure USING
        MESSAGE = 'could not serialize access: a table or its capture has changed since this transaction began',
        HINT = 'Retry the transaction.';
END $$;

CREATE FUNCTION cdc_internal.refuse_unseen_change(relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('table %s was changed while pg_cdc''s event triggers did not fire', relation),
        HINT = 'CALL cdc.restart_capture() takes up its new shape.';
END $$;

CREATE FUNCTION cdc_internal.refuse_outdated(relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM cdc_internal.refuse_old_snapshot();
    END IF;
    PERFORM cdc_internal.refuse_unseen_change(relation);
END $$;

/* Called before DROP INDEX CONCURRENTLY, from extension/src/postgres/hooks.rs. */
CREATE FUNCTION cdc_internal.check_index_drop(dropped oid) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.refuse_change(s, use, 'its key')
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN cdc_internal.sources s ON s.relation = i.indrelid
    JOIN LATERAL cdc_internal.keys(s.relation) k ON k.index = c.relname
    JOIN LATERAL (SELECT 'published', s.key
                  UNION SELECT 'captured', cdc_internal.key_numbers(n) FROM cdc_internal.instances n WHERE source_id = s.id)
        uses(use, key) ON uses.key = k.columns
    WHERE i.indexrelid = dropped AND cdc_internal.is_at_home()
      AND (k.is_identity
           OR NOT EXISTS (SELECT FROM cdc_internal.keys(s.relation) WHERE columns = k.columns AND index <> k.index));
END $$;

/* Called from there too, for each table that a TRUNCATE reaches. */
CREATE FUNCTION cdc_internal.check_truncate(truncated oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance_name text := cdc_internal.run_at_latest_snapshot(format(
        'SELECT name FROM cdc_internal.leaves JOIN cdc_internal.instances USING (source_id) '
        'WHERE relation = %s::oid AND on_truncate = ''refuse'' AND cdc_internal.is_at_home() LIMIT 1', truncated));
BEGIN
    IF instance_name IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot truncate table %s', truncated::regclass),
            DETAIL = format('Capture instance "%s" has on_truncate => ''refuse''.', instance_name),
            HINT = format('Use DELETE, or CALL cdc.alter_capture(%L, on_truncate => ''record'').', instance_name);
    END IF;
END $$;
