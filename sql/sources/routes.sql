/*
 * Making a table a source, and telling the log reader where its changes go.
 *
 * A declaration locks the table (lock_tables), takes it (use_source), adds its instance or article, and
 * announces the table's new route.  The route travels in the log, so it takes effect at exactly that point
 * of the transaction, however far behind the log reader is, and not at all if the transaction rolls back.
 */

/* What identifies a row of a table that is not yet a source: what its identity logs, else its primary key. */
CREATE FUNCTION cdc_internal.natural_key(relation regclass) RETURNS smallint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT columns FROM cdc_internal.keys(relation) WHERE is_identity OR is_primary
                     ORDER BY is_identity DESC LIMIT 1), '{}');
END $$;

/* Whether use_source() would have to alter the table. */
CREATE FUNCTION cdc_internal.lacks_identity(relation regclass, for_capture boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT relreplident <> 'f' FROM pg_class WHERE oid = relation)
       AND (for_capture OR NOT EXISTS (SELECT FROM cdc_internal.keys(relation) WHERE is_identity));
END $$;

/* Locks tables that are about to be captured or published, once it is known that they can be. */
CREATE FUNCTION cdc_internal.lock_for_use(tables regclass[], for_capture boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.check_table(t, for_capture OR cdc_internal.lacks_identity(t, false), cdc_internal.natural_key(t))
    FROM unnest(tables) t;
    PERFORM cdc_internal.lock_tables(tables,
        ARRAY(SELECT t FROM unnest(tables) t WHERE cdc_internal.lacks_identity(t, for_capture)));
END $$;

/* Makes a locked table a source, or an existing source fit for one more use. */
CREATE FUNCTION cdc_internal.use_source(used regclass, for_capture boolean) RETURNS cdc_internal.sources
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    natural_key smallint[] := cdc_internal.natural_key(used);
    former      "char";
    source      cdc_internal.sources;
BEGIN
    IF cdc_internal.lacks_identity(used, for_capture) THEN
        -- An identity whose index has been dropped acts as NOTHING.
        SELECT CASE WHEN relreplident = 'i' AND cdc_internal.lacks_identity(used, false) THEN 'n' ELSE relreplident END
        INTO former FROM pg_class WHERE oid = used;
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', used);
    END IF;
    IF NOT cdc_internal.is_decoded(used) THEN
        EXECUTE format('ALTER PUBLICATION pg_cdc ADD TABLE ONLY %s', used);
    END IF;

    INSERT INTO cdc_internal.sources AS s (relation, description, row_types, key, needs_old_rows, former_identity)
    VALUES (used, cdc_internal.describe(used),
            ARRAY(SELECT typrelid FROM cdc_internal.types_in(used) WHERE typrelid <> 0),
            natural_key, for_capture OR natural_key = '{}' OR former IS NOT NULL, former)
    ON CONFLICT (relation) DO UPDATE
    SET needs_old_rows = s.needs_old_rows OR for_capture, former_identity = coalesce(former, s.former_identity)
    RETURNING * INTO source;
    PERFORM cdc_internal.check_new_source(source);
    RETURN source;
END $$;

/*
 * Puts a source's whole route in the stream; extension/src/ingest/route.rs reads it.  Every caller has
 * updated the source's row, so one with an outdated snapshot has failed rather than announce a stale route.
 */
CREATE FUNCTION cdc_internal.announce(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    route jsonb := jsonb_build_object(
        'format', 1,
        'source', source.id,
        'relation', source.relation::oid::bigint,
        'table', source.description - '{generated,types}'::text[] || jsonb_build_object('key', source.key),
        'instances', to_jsonb(ARRAY(
            SELECT jsonb_build_object('id', i.id, 'key', i.key,
                                      'columns', array_agg(c.number ORDER BY c.ordinal),
                                      'types', array_agg(c.stored_type ORDER BY c.ordinal))
            FROM cdc_internal.instances i JOIN cdc_internal.instance_columns c ON c.instance_id = i.id
            WHERE i.source_id = source.id GROUP BY i.id)),
        'articles', to_jsonb(ARRAY(
            SELECT jsonb_build_object('id', id, 'publication', publication_id)
            FROM cdc_internal.articles WHERE source_id = source.id)));
    sent uuid;
BEGIN
    -- In a SQL_ASCII database a name can be any bytes.  Fail here, not in the log reader.
    PERFORM convert_to(route::text, 'UTF8');
    INSERT INTO cdc_internal.control (message) VALUES (route::text) RETURNING id INTO sent;
    DELETE FROM cdc_internal.control WHERE id = sent;
END $$;

/*
 * The REPLICA IDENTITY clause that gives a source its own setting back, or NULL where it stays FULL: because
 * its owner chose that, we still need it, or someone else's publication may have come to rely on it.
 */
CREATE FUNCTION cdc_internal.former_identity(source cdc_internal.sources) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE source.former_identity
               WHEN 'd' THEN 'DEFAULT'
               WHEN 'n' THEN 'NOTHING'
               WHEN 'i' THEN (SELECT format('USING INDEX %I', index) FROM cdc_internal.keys(source.relation)
                              WHERE columns = source.key ORDER BY is_primary, index LIMIT 1)
           END
    FROM pg_class t
    WHERE t.oid = source.relation AND t.relreplident = 'f' AND NOT source.needs_old_rows
      AND NOT EXISTS (SELECT FROM pg_publication_tables pt JOIN pg_publication p USING (pubname)
                      WHERE pubname <> 'pg_cdc' AND (p.pubupdate OR p.pubdelete)
                        AND to_regclass(format('%I.%I', pt.schemaname, pt.tablename)) = t.oid
                        AND (source.key = '{}' OR source.former_identity = 'n' OR pt.rowfilter IS NOT NULL))
$$;

/* To be called for sources that have lost an instance or an article: undoes what is no longer needed. */
CREATE FUNCTION cdc_internal.release_sources(source_ids integer[]) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    source   cdc_internal.sources;
    tables   regclass[] := ARRAY(SELECT relation FROM cdc_internal.sources JOIN pg_class ON oid = relation
                                 WHERE id = ANY (source_ids));
    identity text;
BEGIN
    PERFORM cdc_internal.lock_tables(tables,
        ARRAY(SELECT relation FROM cdc_internal.sources WHERE id = ANY (source_ids) AND former_identity IS NOT NULL));

    FOR source IN
        UPDATE cdc_internal.sources s
        SET needs_old_rows = EXISTS (SELECT FROM cdc_internal.instances WHERE source_id = s.id)
            OR EXISTS (SELECT FROM cdc_internal.articles WHERE source_id = s.id)
               AND (key = '{}' OR former_identity IS NOT DISTINCT FROM 'n')
        WHERE id = ANY (source_ids) RETURNING *
    LOOP
        PERFORM cdc_internal.announce(source);
        DELETE FROM cdc_internal.sources
        WHERE id = source.id AND NOT EXISTS (SELECT FROM cdc_internal.instances WHERE source_id = source.id)
                             AND NOT EXISTS (SELECT FROM cdc_internal.articles WHERE source_id = source.id);
        IF FOUND AND cdc_internal.is_decoded(source.relation) THEN
            EXECUTE format('ALTER PUBLICATION pg_cdc DROP TABLE ONLY %s', source.relation);
        END IF;
        identity := cdc_internal.former_identity(source);
        IF identity IS NOT NULL THEN
            EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', source.relation, identity);
            UPDATE cdc_internal.sources SET former_identity = NULL WHERE id = source.id;
        END IF;
    END LOOP;
END $$;

