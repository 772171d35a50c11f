/*
 * What we change on the tables that hold a source's rows: their place in our publication, and their replica
 * identity.  A partition can serve several sources, so both follow from all its uses together.
 */

/*
 * Whether a publication leaves out generated columns.  From PostgreSQL 18 on, that makes updates fail where one is in
 * the replica identity.
 */
CREATE FUNCTION cdc_internal.omits_generated(publication anyelement) RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT to_jsonb(publication) @> '{"pubgencols": "n"}' $$;

/* A table's row of pg_publication_rel in publication pg_cdc, or NULL. */
CREATE FUNCTION cdc_internal.membership_of(relation oid) RETURNS oid
LANGUAGE sql STABLE
RETURN (SELECT r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
        WHERE pubname = 'pg_cdc' AND prrelid = relation);

/* Whether all of a table's changes reach the log reader.  That holds for a shadow, which has no changes. */
CREATE FUNCTION cdc_internal.is_decoded(relation regclass) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN cdc_internal.full_description_of(relation) IS NOT NULL
        OR EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                   WHERE p.pubname = 'pg_cdc' AND p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate
                     AND NOT p.pubviaroot AND NOT cdc_internal.omits_generated(p)
                     AND r.prrelid = relation AND r.prattrs IS NULL AND r.prqual IS NULL);
END $$;

/* The key that a table's own replica identity logs, or would if we gave it back.  NULL for none. */
CREATE FUNCTION cdc_internal.identity_key(leaf regclass) RETURNS smallint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT k.columns FROM cdc_internal.keys(leaf) k
            JOIN pg_class c ON c.oid = leaf LEFT JOIN cdc_internal.identities i ON i.relation = leaf
            WHERE k.is_identity
               OR c.relreplident = 'f' AND (i.former = 'd' AND k.is_primary OR i.former = 'i' AND k.columns = i.key)
            LIMIT 1);
END $$;

/* What finds a row on a subscriber: what the table's identity logs, else its primary key, else all of it. */
CREATE FUNCTION cdc_internal.natural_key(relation regclass) RETURNS smallint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(cdc_internal.identity_key(relation),
                    (SELECT columns FROM cdc_internal.keys(relation) WHERE is_primary), '{}');
END $$;

CREATE FUNCTION cdc_internal.is_published(source integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM cdc_internal.uses WHERE source_id = source AND use = 'published');
END $$;

/* That key of a source.  It has none unless it is published, and each of its column lists has that key. */
CREATE FUNCTION cdc_internal.published_key(source cdc_internal.sources) RETURNS smallint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN bool_and(coalesce(key <@ columns, true)) THEN min(key) ELSE '{}' END
            FROM cdc_internal.uses, cdc_internal.natural_key(source.relation) key
            WHERE source_id = source.id AND use = 'published');
END $$;

/* Whether a published table's key is no longer the one that we recorded.  To do without a key is always safe. */
CREATE FUNCTION cdc_internal.is_rekeyed(source cdc_internal.sources) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN cdc_internal.is_published(source.id) AND source.key NOT IN ('{}', cdc_internal.published_key(source));
END $$;

/* Whether the catalog has moved on from what we recorded. */
CREATE FUNCTION cdc_internal.is_outdated(source cdc_internal.sources) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN source.rewrite IS NOT NULL
        OR source.description IS DISTINCT FROM cdc_internal.describe(source.relation)
        OR source.watched <> cdc_internal.watched(source.relation)
        OR cdc_internal.is_rekeyed(source);
END $$;

/* Whether we rely on REPLICA IDENTITY FULL. */
CREATE FUNCTION cdc_internal.needs_old_rows(leaf regclass) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM cdc_internal.leaves JOIN cdc_internal.uses u USING (source_id)
                   WHERE relation = leaf AND u.needs_old_rows)
        OR EXISTS (SELECT FROM cdc_internal.leaves l JOIN cdc_internal.sources s ON s.id = source_id
                   WHERE l.relation = leaf AND cdc_internal.is_published(l.source_id)
                     AND (s.key = '{}' OR cdc_internal.names_of(s.relation, s.key)
                                          <> cdc_internal.names_of(leaf, cdc_internal.identity_key(leaf))));
END $$;

/* Whether a source's leaves, or those "among" them, have lost the REPLICA IDENTITY FULL that we rely on. */
CREATE FUNCTION cdc_internal.lacks_old_rows(source integer, among oid[] DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM cdc_internal.leaves JOIN pg_class ON oid = relation
                   WHERE source_id = source AND (among IS NULL OR relation = ANY (among))
                     AND CASE WHEN relreplident <> 'f' THEN cdc_internal.needs_old_rows(relation) END);
END $$;

/* Whether a command has given one of these tables another replica identity or persistence than a source relies on. */
CREATE FUNCTION cdc_internal.needs_fitting(source cdc_internal.sources, among oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN cdc_internal.lacks_old_rows(source.id, among) OR EXISTS (
        SELECT FROM pg_class c
        WHERE oid = ANY (among) AND relkind = 'r'
          AND (relpersistence = 'p') <> EXISTS (SELECT FROM cdc_internal.leaves
                                                WHERE (relation, source_id) = (c.oid, source.id))
          AND source.relation IN (SELECT c.oid UNION SELECT pg_partition_ancestors(c.oid)));
END $$;

/*
 * The REPLICA IDENTITY clause that gives a table its own setting back, or NULL where it stays FULL: because
 * its owner chose that, or someone else's publication may have come to rely on it.
 */
CREATE FUNCTION cdc_internal.former_identity(leaf regclass) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    has_key boolean := cdc_internal.identity_key(leaf) IS NOT NULL;
BEGIN
    RETURN (
        SELECT CASE i.former
                   WHEN 'd' THEN 'DEFAULT'
                   WHEN 'n' THEN 'NOTHING'
                   WHEN 'i' THEN (SELECT format('USING INDEX %I', index) FROM cdc_internal.keys(leaf)
                                  WHERE columns = i.key ORDER BY is_primary, index LIMIT 1)
               END
        FROM cdc_internal.identities i JOIN pg_class c ON c.oid = i.relation
        WHERE i.relation = leaf AND c.relreplident = 'f'
          AND NOT EXISTS (SELECT FROM pg_publication p,
                               LATERAL (SELECT * FROM pg_get_publication_tables(p.pubname::text) OFFSET 0) t
                          WHERE p.pubname <> 'pg_cdc' AND (p.pubupdate OR p.pubdelete)
                            AND t.relid IN (SELECT leaf UNION SELECT * FROM pg_partition_ancestors(leaf))
                            AND (NOT has_key OR t.qual IS NOT NULL)));
END $$;

CREATE FUNCTION cdc_internal.try_to_lock(relation regclass, mode text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s IN %s MODE NOWAIT', relation, mode);
    RETURN true;
EXCEPTION WHEN lock_not_available OR undefined_table THEN
    RETURN false;
END $$;

/* Gives a locked table the place in our publication and the replica identity that its uses need, and no more. */
CREATE FUNCTION cdc_internal.fit_leaf(leaf regclass) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_used  boolean := EXISTS (SELECT FROM cdc_internal.leaves JOIN pg_class ON oid = relation
                                WHERE relation = leaf AND relpersistence = 'p');
    identity "char" := (SELECT relreplident FROM pg_class WHERE oid = leaf);
    own_key  smallint[];
    clause   text;
BEGIN
    -- It has been dropped, and another source may not have heard of that yet.
    IF identity IS NULL THEN
        DELETE FROM cdc_internal.identities WHERE relation = leaf;
        RETURN;
    END IF;
    IF NOT is_used THEN
        PERFORM cdc_internal.stop_decoding(cdc_internal.membership_of(leaf));
    ELSIF NOT cdc_internal.is_decoded(leaf) THEN
        PERFORM cdc_internal.start_decoding(leaf);
    END IF;

    IF NOT cdc_internal.needs_old_rows(leaf) THEN
        clause := cdc_internal.former_identity(leaf);
        -- FULL serves any key, so a command that gives a table one does not wait for its partitions.
        IF clause IS NOT NULL AND is_used AND NOT cdc_internal.try_to_lock(leaf, 'ACCESS EXCLUSIVE') THEN
            RETURN;
        END IF;
        DELETE FROM cdc_internal.identities WHERE relation = leaf AND (clause IS NOT NULL OR NOT is_used);
        IF clause IS NOT NULL THEN
            EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', leaf, clause);
        END IF;
    ELSIF identity <> 'f' THEN
        own_key := cdc_internal.identity_key(leaf);
        DELETE FROM cdc_internal.identities WHERE relation = leaf;
        -- An identity whose index has been dropped acts as NOTHING.
        INSERT INTO cdc_internal.identities
        VALUES (leaf, CASE WHEN identity = 'i' AND own_key IS NULL THEN 'n' ELSE identity END, own_key);
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', leaf);
    END IF;
END $$;

/* Sets REPLICA IDENTITY FULL again where a command has taken it away.  That command's choice holds once we let go. */
CREATE FUNCTION cdc_internal.restore_old_rows(source integer, among oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.fit_leaf(relation) FROM cdc_internal.leaves
    WHERE source_id = source AND CASE WHEN relation = ANY (among)
                                      THEN cdc_internal.lacks_old_rows(source, ARRAY[relation::oid]) END;
END $$;

/* A table whose owner asks for the REPLICA IDENTITY FULL that we have given it keeps that when we let go. */
CREATE FUNCTION cdc_internal.note_chosen_identity(command text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF command ~* '\mREPLICA\s+IDENTITY\s+FULL\M' THEN
        DELETE FROM cdc_internal.identities USING pg_event_trigger_ddl_commands() WHERE relation = objid;
    END IF;
END $$;

/* Records a source's leaves, which are none once it is unused, and fits those that came or went. */
CREATE FUNCTION cdc_internal.update_leaves(source cdc_internal.sources, is_used boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    wanted  regclass[] := ARRAY(SELECT relation FROM cdc_internal.tree(source.relation) WHERE is_leaf AND is_used);
    changed regclass[];
BEGIN
    WITH had AS (SELECT relation FROM cdc_internal.leaves WHERE source_id = source.id),
         went AS (DELETE FROM cdc_internal.leaves
                  WHERE source_id = source.id AND relation = ANY (ARRAY(TABLE had EXCEPT SELECT unnest(wanted)))
                  RETURNING relation),
         came AS (INSERT INTO cdc_internal.leaves SELECT *, source.id FROM (SELECT unnest(wanted) EXCEPT TABLE had) new
                  ON CONFLICT DO NOTHING RETURNING relation)
    SELECT array_agg(relation) INTO changed FROM (TABLE went UNION ALL TABLE came) l;

    PERFORM cdc_internal.lock_tables(ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (changed)), '{}');
    PERFORM cdc_internal.fit_leaf(leaf) FROM unnest(changed) leaf;
    PERFORM cdc_internal.close_table(source.relation, is_closed => false) WHERE NOT is_used;
END $$;

/*
 * Records a locked source's new description.  With "refits", a new key also gets its leaves the replica identity that
 * it needs.  The caller updates the leaves afterwards.
 */
CREATE FUNCTION cdc_internal.record_description(was cdc_internal.sources, now jsonb, refits boolean)
RETURNS cdc_internal.sources
LANGUAGE plpgsql AS $$
DECLARE
    source cdc_internal.sources;
BEGIN
    UPDATE cdc_internal.sources
    SET description = now, watched = cdc_internal.watched(relation), rewrite = NULL, fills = NULL,
        key = cdc_internal.published_key(was)
    WHERE id = was.id RETURNING * INTO source;
    IF source.key <> was.key AND refits THEN
        PERFORM cdc_internal.check_writes(source.relation, cdc_internal.needs_old_rows(source.relation));
        PERFORM cdc_internal.fit_leaf(relation) FROM cdc_internal.leaves WHERE source_id = source.id;
    END IF;
    RETURN source;
END $$;

/*
 * The leaves that have come or gone since we recorded them.  A partition that has never held a page moves no row.  A
 * table that is made unlogged keeps its rows, so that is neither a removal nor an addition, and "is_removal" is NULL.
 */
CREATE FUNCTION cdc_internal.partition_changes(source cdc_internal.sources)
RETURNS TABLE (change text, moves_rows boolean, is_removal boolean, bound jsonb, leaf bigint)
LANGUAGE sql AS $$
    SELECT CASE WHEN c.oid IS NULL THEN 'a partition dropped'
                WHEN was.relation IS NULL AND relation = ANY (source.watched)
                    THEN format('table %s made logged', relation)
                WHEN was.relation IS NULL THEN format('partition %s attached', relation)
                WHEN relpersistence <> 'p' THEN format('table %s made unlogged', relation)
                ELSE format('partition %s detached', relation) END,
           coalesce(pg_relation_size(c.oid) > 0, true)
               OR relation = ANY (source.watched) AND (was.relation IS NULL OR relpersistence <> 'p'),
           CASE WHEN was.relation IS NULL THEN false WHEN relation <> source.relation THEN true END, was.bound,
           nullif(relation, source.relation)::oid::bigint
    FROM (SELECT relation, bound FROM cdc_internal.leaves WHERE source_id = source.id) was
    FULL JOIN (SELECT relation FROM cdc_internal.tree(source.relation) WHERE is_leaf) now USING (relation)
    LEFT JOIN pg_class c ON c.oid = relation
    WHERE was.relation IS NULL OR now.relation IS NULL
$$;
