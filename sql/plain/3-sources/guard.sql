/*
 * What is refused.  A table that cannot be followed cannot be enabled.  But once it is a source, its DDL is refused
 * only where PostgreSQL would then make the application's writes fail, or where a row filter would let more rows
 * through.
 */

CREATE FUNCTION cdc_internal.refuse_table(relation regclass, reason text, advice text) RETURNS void
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = format('pg_cdc cannot follow %s', relation), DETAIL = reason, HINT = advice;
END $$;

/*
 * Raises an error if the table's updates and deletes would fail once it is a source, with or without whole old rows in
 * the WAL.  Of its partitions, only those "among" are looked at.
 */
CREATE FUNCTION cdc_internal.check_writes(source regclass, needs_old_rows boolean, among oid[] DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tree oid[] := CASE
        -- A move to another schema can put every partition's generated column in a publication, and locks none.
        WHEN among IS NULL OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = source AND attgenerated <> '')
            THEN ARRAY(SELECT relation::oid FROM cdc_internal.tree(source))
        ELSE ARRAY(SELECT id FROM unnest(among) id, pg_partition_ancestors(id) WHERE relid = source
                   UNION SELECT source::oid) END;
BEGIN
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

/* Raises an error unless the table can become a source. */
CREATE FUNCTION cdc_internal.check_table(source regclass, needs_old_rows boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t pg_class := (SELECT pg_class FROM pg_class WHERE oid = source);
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
        WHEN t.relpersistence <> 'p' AND NOT EXISTS (SELECT FROM cdc_internal.sources WHERE relation = source)
            THEN 'It is temporary or unlogged, so its changes are not in the WAL.'
        WHEN (SELECT nspname FROM pg_namespace WHERE oid = t.relnamespace)
             IN ('pg_catalog', 'information_schema', 'cdc', 'cdc_internal') THEN 'It is a system table.'
    END, 'Only ordinary and partitioned tables that are logged are supported.');
    PERFORM cdc_internal.check_writes(source, needs_old_rows);
END $$;

/* Raises an error unless a subscriber that gets these columns can generate those of them that are generated. */
CREATE FUNCTION cdc_internal.check_columns(source regclass, numbers smallint[], advice text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    lacking name := (
        SELECT min(attname) FROM pg_attribute JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = source AND attnum = ANY (numbers) AND attgenerated <> ''
          AND NOT cdc_internal.reads_only(d.tableoid, d.oid, source, numbers));
BEGIN
    IF lacking IS NOT NULL THEN
        RAISE invalid_column_reference USING
            MESSAGE = format('cannot publish table %s with this column list', source),
            DETAIL = format('It has %I, but not all the columns from which subscribers would generate that.', lacking),
            HINT = advice;
    END IF;
END $$;

/* The calls after which a table is no longer a source. */
CREATE FUNCTION cdc_internal.releasing_calls(source cdc_internal.sources) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT string_agg(CASE use WHEN 'captured' THEN format('cdc.disable_table(%L, %L)', table_name, name)
                               ELSE format('cdc.drop_article(%L, %L)', name, table_name) END, ' and ')
    FROM cdc_internal.uses, cdc_internal.name_in(source.description) table_name WHERE source_id = source.id
$$;

/* Raises an error unless a source can be followed as it is now.  Of its leaves, only those "among" are looked at. */
CREATE FUNCTION cdc_internal.check_source(source cdc_internal.sources, among oid[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = source.relation) THEN
        RETURN;
    END IF;
    PERFORM cdc_internal.refuse_table(
        source.relation, format('Table %s must stay in publication pg_cdc, as it is.', l.relation),
        format('First call %s.', cdc_internal.releasing_calls(source)))
    FROM cdc_internal.leaves l JOIN pg_class c ON c.oid = l.relation
    WHERE l.source_id = source.id AND (among IS NULL OR l.relation = ANY (among))
      AND relpersistence = 'p' AND NOT cdc_internal.is_decoded(l.relation);

    PERFORM cdc_internal.check_writes(
        source.relation,
        EXISTS (SELECT FROM cdc_internal.uses WHERE source_id = source.id AND needs_old_rows)
            OR cdc_internal.needs_old_rows(source.relation),
        among);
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
 * Refuses DROP INDEX CONCURRENTLY of a replica identity's index, before it starts.  That command commits as it goes,
 * and the table's updates would fail from its first commit until its end.
 */
CREATE FUNCTION cdc_internal.check_index_drop(dropped oid) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.refuse_table(
        l.relation, format('Index %s is its replica identity, so its updates would fail meanwhile.', dropped::regclass),
        'First give it another REPLICA IDENTITY, or leave out CONCURRENTLY.')
    FROM pg_index JOIN pg_class c ON c.oid = indrelid JOIN cdc_internal.leaves l ON l.relation = indrelid
    WHERE indexrelid = dropped AND indisreplident AND relreplident = 'i' AND cdc_internal.is_at_home();
END $$;
