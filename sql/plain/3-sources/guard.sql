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
    RAISE feature_not_supported USING
        MESSAGE = format('pg_cdc cannot follow %s', relation), DETAIL = reason, HINT = advice;
END $$;

/*
 * Raises an error unless the table can be a source, with or without whole old rows in the WAL.  Of its partitions, only
 * those "among" are looked at.
 */
CREATE FUNCTION cdc_internal.check_table(source regclass, needs_old_rows boolean, among oid[] DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t    pg_class := (SELECT pg_class FROM pg_class WHERE oid = source);
    tree oid[] := CASE
        -- A move to another schema can put every partition's generated column in a publication, and locks none.
        WHEN among IS NULL OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = source AND attgenerated <> '')
            THEN ARRAY(SELECT relation::oid FROM cdc_internal.tree(source))
        ELSE ARRAY(SELECT id FROM unnest(among) id, pg_partition_ancestors(id) WHERE relid = source
                   UNION SELECT source::oid) END;
BEGIN
    IF t.oid IS NULL THEN
        RAISE undefined_table USING MESSAGE = format('relation with OID %s does not exist', source::oid);
    END IF;
    IF cdc_internal.full_description_of(source) IS NOT NULL THEN
        PERFORM cdc_internal.refuse_table(source, refusal->>'detail', refusal->>'hint')
        FROM jsonb_extract_path(cdc_internal.full_description_of(source), 'refusals', needs_old_rows::text) refusal;
        RETURN;
    END IF;
    PERFORM cdc_internal.refuse_table(source, CASE
        WHEN t.relkind NOT IN ('r', 'p') THEN 'It is not a table.'
        WHEN t.relpersistence <> 'p' THEN 'It is temporary or unlogged, so its changes are not in the WAL.'
        WHEN (SELECT nspname FROM pg_namespace WHERE oid = t.relnamespace)
             IN ('pg_catalog', 'information_schema', 'cdc', 'cdc_internal') THEN 'It is a system table.'
        WHEN NOT EXISTS (SELECT FROM pg_attribute
                         WHERE attrelid = source AND attnum > 0 AND NOT attisdropped AND attgenerated = '')
            THEN 'It has no column that is in the WAL.'
    END, 'Only ordinary and partitioned tables that are logged are supported.');

    PERFORM cdc_internal.refuse_table(source,
        format('Its partition %s is foreign or unlogged, so its changes are not in the WAL.', oid::regclass),
        'Make that partition an ordinary, logged table.')
    FROM pg_class WHERE oid = ANY (tree) AND (relkind = 'f' OR relkind = 'r' AND relpersistence <> 'p');

    PERFORM cdc_internal.refuse_table(source,
        format('Column %I is generated in only one of the table and its partition %s.',
               own.attname, part.attrelid::regclass),
        'Generate it in both or in neither.')
    FROM pg_attribute own JOIN pg_attribute part USING (attname)
    WHERE t.relkind = 'p' AND own.attrelid = source AND part.attrelid = ANY (tree)
      AND own.attgenerated <> part.attgenerated;

    PERFORM cdc_internal.refuse_table(source,
        format('It needs REPLICA IDENTITY FULL, under which the column list of publication %I '
               'makes every UPDATE and DELETE fail.', p.pubname),
        'Leave the column list out of that publication.')
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
    WHERE needs_old_rows AND r.prattrs IS NOT NULL AND (p.pubupdate OR p.pubdelete)
      AND r.prrelid = ANY (tree || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(source)));

    PERFORM cdc_internal.refuse_table(source,
        format('Under REPLICA IDENTITY FULL, %s makes every UPDATE and DELETE fail.', coalesce(
            'publication ' || quote_ident(p.pubname) || ', which leaves out generated columns,',
            'its virtual column ' || quote_ident(attname))),
        CASE WHEN p.oid IS NULL THEN 'Make that column STORED.'
             ELSE 'Give that publication publish_generated_columns = stored.' END)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    LEFT JOIN pg_publication p
      ON attgenerated = 's' AND (p.pubupdate OR p.pubdelete) AND cdc_internal.omits_generated(p) AND (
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
        format('Its key includes the generated column %I, which is not in the WAL.', attname),
        'Give it a key of ordinary columns.')
    FROM pg_attribute WHERE attrelid = source AND attnum = ANY (key) AND attgenerated <> '';
END $$;

/* Raises an error unless a subscriber that gets these columns can be kept equal. */
CREATE FUNCTION cdc_internal.check_columns(source cdc_internal.sources, numbers smallint[], advice text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text;
BEGIN
    PERFORM cdc_internal.check_key(source.relation, source.key);
    PERFORM cdc_internal.refuse_table(source.relation,
        format('Its partition %s generates column %I in a way of its own, and subscribers have one table.',
               t.relation, attname),
        'Give the partition the table''s expression, or leave that column out of the article.')
    FROM pg_attribute own JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (own.attrelid, own.attnum)
    CROSS JOIN cdc_internal.tree(source.relation) t
    WHERE own.attrelid = source.relation AND own.attnum = ANY (numbers) AND own.attgenerated <> ''
      AND pg_get_expr(d.adbin, d.adrelid) <> (
        SELECT pg_get_expr(adbin, adrelid) FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = t.relation AND attname = own.attname);
    PERFORM cdc_internal.refuse_table(source.relation,
        'This server prints the name of its column system_user without quotes, '
        'and later versions read that as a function.',
        'Rename that column, or leave it out of the article.')
    FROM pg_attribute
    WHERE attrelid = source.relation AND attnum = ANY (numbers) AND quote_ident(attname) = 'system_user';
    SELECT min(CASE
        WHEN attnum = ANY (source.key) AND attnum <> ALL (numbers)
            THEN format('It lacks %I, which is in the key by which subscribers find a row.', attname)
        WHEN attnum = ANY (numbers) AND attgenerated <> ''
             AND NOT cdc_internal.reads_only(d.tableoid, d.oid, source.relation, numbers)
            THEN format('It has %I, but not all the columns from which subscribers would generate that.', attname)
        END) INTO problem
    FROM pg_attribute LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum) WHERE attrelid = source.relation;
    IF NOT EXISTS (SELECT FROM pg_attribute
                   WHERE attrelid = source.relation AND attnum = ANY (numbers) AND attgenerated = '') THEN
        problem := 'It has no column that is in the WAL.';
    END IF;
    IF problem IS NOT NULL THEN
        RAISE invalid_column_reference USING
            MESSAGE = format('cannot publish table %s with this column list', source.relation), DETAIL = problem,
            HINT = advice;
    END IF;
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
            HINT = format('First call %s.', (
                SELECT string_agg(CASE u.use WHEN 'captured' THEN format('cdc.disable_table(%L, %L)', table_name, name)
                                             ELSE format('cdc.drop_article(%L, %L)', name, table_name) END, ' and ')
                FROM cdc_internal.uses u WHERE source_id = source.id AND u.use = refuse_change.use));
    END IF;
END $$;

CREATE FUNCTION cdc_internal.check_captured_keys(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.refuse_change(source, 'captured', 'its key') FROM cdc_internal.uses
    WHERE source_id = source.id AND key IS NOT NULL
      AND key NOT IN (SELECT columns FROM cdc_internal.keys(source.relation));
END $$;

/* Raises an error unless a source can be followed as it is now.  Of its leaves, only those "among" are looked at. */
CREATE FUNCTION cdc_internal.check_source(source cdc_internal.sources, among oid[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_captured boolean := EXISTS (SELECT FROM cdc_internal.uses WHERE source_id = source.id AND use = 'captured');
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = source.relation) THEN
        RETURN;
    END IF;

    PERFORM cdc_internal.check_captured_keys(source);

    PERFORM cdc_internal.refuse_change(source, CASE WHEN is_captured THEN 'captured' ELSE 'published' END, CASE
        -- A published table whose key has changed is about to be given the identity that it needs.
        WHEN c.relreplident <> 'f' AND cdc_internal.needs_old_rows(l.relation) AND (is_captured OR NOT EXISTS (
            SELECT FROM cdc_internal.leaves o JOIN cdc_internal.sources s ON s.id = o.source_id
            WHERE o.relation = l.relation AND cdc_internal.is_rekeyed(s))) THEN 'its replica identity'
        WHEN NOT cdc_internal.is_decoded(l.relation) THEN 'its place in publication pg_cdc'
    END)
    FROM cdc_internal.leaves l JOIN pg_class c ON c.oid = l.relation
    WHERE l.source_id = source.id AND (among IS NULL OR l.relation = ANY (among));

    PERFORM cdc_internal.check_table(
        source.relation, is_captured OR cdc_internal.needs_old_rows(source.relation), among);
END $$;

CREATE FUNCTION cdc_internal.refuse_publication_change(name name) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE dependent_objects_still_exist USING
        MESSAGE = format('cannot change or drop publication %I', name),
        DETAIL = 'The log reader depends on it as it is.',
        HINT = 'cdc.disable_db() removes it.';
END $$;

CREATE FUNCTION cdc_internal.check_own_publication() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.refuse_publication_change('pg_cdc') WHERE NOT cdc_internal.is_decoded('cdc_internal.control');
END $$;

/*
 * The publications that carry our own tables: they would give their readers all history and queues, and stop their
 * subscriptions at each table of ours.  PostgreSQL can leave no table out of FOR ALL TABLES.
 */
CREATE FUNCTION cdc_internal.publications_of_own_tables() RETURNS TABLE (name name, advice text)
LANGUAGE sql STABLE AS $$
    SELECT pubname, CASE WHEN NOT puballtables THEN 'Leave schema cdc_internal and its tables out of it.' ELSE format(
               'Let it name your schemas, in one transaction: DROP PUBLICATION IF EXISTS %1$I; '
               'CREATE PUBLICATION %1$I%2$s WITH (publish = %3$L, publish_via_partition_root = %4$s%5$s);  '
               'For Debezium, set publication.autocreate.mode to filtered.', pubname,
               (SELECT ' FOR TABLES IN SCHEMA ' || string_agg(quote_ident(nspname), ', ' ORDER BY nspname)
                FROM pg_namespace n
                WHERE nspname !~ '^(pg_.*|information_schema|cdc|cdc_internal)$'
                  AND NOT EXISTS (SELECT FROM pg_class WHERE (relname, relnamespace) = ('cdc_cleanup_job', n.oid))),
               concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                         CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END),
               pubviaroot::text,
               CASE WHEN to_jsonb(p) @> '{"pubgencols": "s"}' THEN ', publish_generated_columns = stored' END) END
    FROM pg_publication p
    WHERE pubname <> 'pg_cdc' AND (
        puballtables
        OR EXISTS (SELECT FROM pg_publication_namespace
                   WHERE pnpubid = p.oid AND pnnspid = 'cdc_internal'::regnamespace)
        OR EXISTS (SELECT FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid
                   WHERE prpubid = p.oid AND relnamespace = 'cdc_internal'::regnamespace))
$$;

CREATE FUNCTION cdc_internal.check_other_publications() RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    other record;
BEGIN
    FOR other IN SELECT * FROM cdc_internal.publications_of_own_tables() ORDER BY name LOOP
        RAISE feature_not_supported USING
            MESSAGE = format('publication %I would publish the tables of pg_cdc', other.name),
            DETAIL = 'Its readers would be sent what those hold, '
                     'and a subscription to it would stop at the first of them.',
            HINT = other.advice;
    END LOOP;
END $$;

/*
 * Takes the tables that have lost their key out of our publication, in a copy of the database.  Nothing is checked or
 * fitted there, so the publication would make their updates fail.  No change is lost, since a restart makes it anew.
 */
CREATE FUNCTION cdc_internal.let_go_of_keyless() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    LOOP
        -- We take only a table that this transaction has locked.  The jobs of a restore would otherwise meet at one
        -- whose key is yet to come.
        PERFORM cdc_internal.stop_decoding(membership) FROM (
            SELECT r.oid
            FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
            WHERE pubname = 'pg_cdc' AND obj_description(p.oid, 'pg_publication') = 'private to pg_cdc'
              AND relreplident <> 'f'
              AND c.oid = ANY (ARRAY(SELECT relation FROM pg_locks
                                     WHERE pid = pg_backend_pid()
                                       AND mode IN ('AccessExclusiveLock', 'ShareUpdateExclusiveLock')))
              AND NOT EXISTS (SELECT FROM pg_index
                              WHERE indrelid = c.oid AND indisvalid AND indimmediate
                                AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
            LIMIT 1) keyless(membership);
        EXIT WHEN NOT FOUND;
    END LOOP;
END $$;

/* The partitions that DETACH CONCURRENTLY has begun on.  A query leaves them out, and the stream does not yet. */
CREATE FUNCTION cdc_internal.detaching(source cdc_internal.sources) RETURNS TABLE (leaving text, advice text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT inhrelid::regclass::text,
           format('If that command was interrupted, run ALTER TABLE %s DETACH PARTITION %s FINALIZE.',
                  inhparent::regclass, inhrelid::regclass)
    FROM pg_inherits WHERE inhdetachpending AND inhparent = ANY (source.watched)
    UNION ALL
    SELECT * FROM jsonb_each_text(cdc_internal.full_description_of(source.relation)->'detaching');
END $$;

CREATE FUNCTION cdc_internal.refuse_detaching(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    detaching record;
BEGIN
    FOR detaching IN SELECT * FROM cdc_internal.detaching(source) LOOP
        RAISE lock_not_available USING
            MESSAGE = format('cannot read table %s while its partition %s is being detached',
                             source.relation, detaching.leaving),
            HINT = detaching.advice;
    END LOOP;
END $$;

/*
 * Refuses to drop the index of a key that we rely on.  It is called before DROP INDEX CONCURRENTLY, which commits as it
 * goes, so that an error at its end would undo nothing.
 */
CREATE FUNCTION cdc_internal.check_index_drop(dropped oid) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.refuse_change(s, use, 'its key')
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN cdc_internal.sources s ON s.relation = i.indrelid
    JOIN LATERAL cdc_internal.keys(s.relation) k ON k.index = c.relname
    JOIN LATERAL (SELECT 'published', s.key
                  UNION SELECT use, u.key FROM cdc_internal.uses u WHERE source_id = s.id) held(use, key)
        ON held.key = k.columns
    WHERE i.indexrelid = dropped AND cdc_internal.is_at_home()
      AND (k.is_identity
           OR NOT EXISTS (SELECT FROM cdc_internal.keys(s.relation) WHERE columns = k.columns AND index <> k.index));

    PERFORM cdc_internal.refuse_change(s, 'published', format('the key of its partition %s', l.relation))
    FROM pg_index i JOIN cdc_internal.leaves l ON l.relation = i.indrelid
    JOIN cdc_internal.sources s ON s.id = l.source_id
    WHERE i.indexrelid = dropped AND i.indisreplident AND cdc_internal.is_at_home();
END $$;
