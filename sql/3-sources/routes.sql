/*
 * Making a table a source, and telling the log reader where its changes go.
 *
 * A declaration locks the table (lock_for_use), makes it a source (use_source), adds its instance or article, and
 * calls settle(), which announces the table's new route.  The route travels in the WAL, so it takes effect at
 * exactly that point of the transaction, however far behind the log reader is, and not at all if the
 * transaction rolls back.
 */

/* Makes a locked table a source, unless it is one. */
CREATE FUNCTION cdc_internal.use_source(used regclass) RETURNS cdc_internal.sources
LANGUAGE plpgsql AS $$
DECLARE
    source cdc_internal.sources;
BEGIN
    PERFORM cdc_internal.require_on_publisher(used);
    PERFORM cdc_internal.lock_types(used);
    INSERT INTO cdc_internal.sources AS s (relation, description, watched)
    VALUES (used, cdc_internal.describe(used), cdc_internal.watched(used))
    ON CONFLICT (relation) DO UPDATE SET key = s.key
    RETURNING * INTO source;
    RETURN source;
END $$;

/*
 * Takes the right to change a source's route, and keeps it to the end of the transaction.  Whoever announces
 * a route has updated the source's row, so a transaction with an older snapshot fails here rather than
 * announce a stale one.  The table's lock comes first, as it does in DDL; it holds up no writer.
 */
CREATE FUNCTION cdc_internal.hold_source(source_id integer) RETURNS cdc_internal.sources
LANGUAGE plpgsql AS $$
DECLARE
    held   regclass := (SELECT relation FROM cdc_internal.sources JOIN pg_class ON oid = relation WHERE id = source_id);
    source cdc_internal.sources;
BEGIN
    -- An old snapshot shows a table that we have dropped, if another transaction had altered it since.
    PERFORM cdc_internal.refuse_old_snapshot() WHERE held IS NOT NULL AND pg_table_is_visible(held::oid) IS NULL;
    IF NOT cdc_internal.is_locked_for_ddl(held) THEN
        EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', held);
    END IF;
    UPDATE cdc_internal.sources SET key = key WHERE id = source_id RETURNING * INTO source;
    IF NOT FOUND THEN
        PERFORM cdc_internal.refuse_old_snapshot();
    END IF;
    RETURN source;
END $$;

/* By column name, the values that a source's existing rows got in the command that is being followed. */
CREATE FUNCTION cdc_internal.pending_fills(source cdc_internal.sources) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(source.fills, (SELECT cdc_internal.fills_of(relation) FROM cdc_internal.leaves
                                   WHERE source_id = source.id LIMIT 1), '{}')
$$;

/* Sends a source's whole route, with any news for adopt_route(); extension/src/ingest/route.rs reads it. */
CREATE FUNCTION cdc_internal.announce(source cdc_internal.sources, news jsonb DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    route  jsonb := jsonb_build_object(
        'format', 1,
        'source', source.id,
        'is_partitioned', EXISTS (SELECT FROM pg_class WHERE oid = source.relation AND relkind = 'p'),
        'leaves', to_jsonb(ARRAY(SELECT relation::oid::bigint FROM cdc_internal.leaves WHERE source_id = source.id)),
        'bounds', CASE WHEN cdc_internal.is_published(source.id) THEN cdc_internal.recorded_bounds(source.id)
                       ELSE '{}' END,
        'table', source.description - '{generated,forms,origin}'::text[]
                 || jsonb_build_object('relation', source.relation::oid::bigint, 'key', source.key),
        'generated', source.description->'generated',
        'instances', to_jsonb(ARRAY(
            SELECT jsonb_build_object(
                       'id', i.id, 'key', i.key, 'columns', array_agg(c.number ORDER BY c.ordinal),
                       'shape', jsonb_build_object(
                           'types', array_agg(cdc_internal.type_name(c.type) ORDER BY c.ordinal),
                           'tablespace', i.tablespace))
            FROM cdc_internal.instances i JOIN cdc_internal.instance_columns c ON c.instance_id = i.id
            WHERE i.source_id = source.id GROUP BY i.id)),
        'articles', to_jsonb(ARRAY(
            SELECT jsonb_build_object(
                       'id', id, 'publication', publication_id, 'schema', definition->'schema',
                       'name', definition->'name', 'has_details', cdc_internal.has_details(publication_id),
                       'columns', jsonb_path_query_array(definition, '$.columns[*] ? (@.generated == null).number'),
                       'filter', filter_tree, 'filter_columns', cdc_internal.filter_columns(filter_tree),
                       'operations', operations,
                       'conflicts', (SELECT conflicts FROM cdc_internal.publications p WHERE p.id = publication_id))
            FROM cdc_internal.articles WHERE source_id = source.id)),
        'news', news);
    origin jsonb := source.description->'origin';
BEGIN
    -- The stream knows a remote publisher's tables and types by that server's OIDs.
    IF origin IS NOT NULL THEN
        route := route || origin || jsonb_build_object('table', (route->'table') || (origin->'table'));
    END IF;
    -- In a SQL_ASCII database a name can be any bytes.  Fail here, not in the log reader.
    PERFORM convert_to(route::text, 'UTF8');
    IF origin IS NULL THEN
        PERFORM cdc_internal.send('route', source.id::text, route::text);
    ELSE
        INSERT INTO cdc_internal.requests (origin, route) VALUES (cdc_internal.origin_of(source), route);
    END IF;
END $$;

/* Fits a locked source's tables and announces its route, after it has gained or lost an instance or an article. */
CREATE FUNCTION cdc_internal.settle(settled integer, news jsonb DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_published boolean := cdc_internal.is_published(settled);
    is_used      boolean := is_published OR EXISTS (SELECT FROM cdc_internal.instances WHERE source_id = settled);
    source       cdc_internal.sources;
BEGIN
    UPDATE cdc_internal.sources SET key = CASE WHEN is_published THEN key ELSE '{}' END WHERE id = settled
    RETURNING * INTO source;
    PERFORM cdc_internal.fit_leaf(relation) FROM cdc_internal.leaves JOIN pg_class ON oid = relation
    WHERE source_id = settled AND is_used;
    PERFORM cdc_internal.update_leaves(source, is_used);
    PERFORM cdc_internal.record_bounds(source, everything => true);
    PERFORM cdc_internal.announce(source, news);
    DELETE FROM cdc_internal.sources WHERE id = settled AND NOT is_used;
END $$;

/* settle() for a source that has gained a use.  It fails if the description was read under an outdated snapshot. */
CREATE FUNCTION cdc_internal.settle_new_use(settled integer, news jsonb DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.settle(settled, news);
    PERFORM cdc_internal.run_at_latest_snapshot(format(
        'SELECT cdc_internal.check_source(s), CASE WHEN cdc_internal.is_outdated(s) '
        'THEN cdc_internal.refuse_outdated(relation) END FROM cdc_internal.sources s WHERE id = %s', settled));
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM cdc_internal.run_at_latest_snapshot(format(
            'SELECT cdc_internal.refuse_old_snapshot() '
            'FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = source_id '
            'WHERE s.id = %s AND definition <> cdc_internal.define(a, s)', settled));
    END IF;
END $$;

CREATE FUNCTION cdc_internal.release_sources(source_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_sources(source_ids);
    PERFORM cdc_internal.settle(id) FROM cdc_internal.sources WHERE id = ANY (source_ids);
END $$;
