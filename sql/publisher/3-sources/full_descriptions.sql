/* A table's full description: all that a distributor needs of this catalog to make its shadow. */

CREATE VIEW cdc_internal.user_schemas AS
    SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^(pg_|(information_schema|pgcdc|cdc|cdc_internal)$)';

CREATE VIEW cdc_internal.user_tables AS
    SELECT c.oid, relname, nspname FROM pg_class c JOIN cdc_internal.user_schemas n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p');

CREATE FUNCTION cdc_internal.schema_names() RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(oid, nspname), '{}') FROM cdc_internal.user_schemas);

CREATE FUNCTION cdc_internal.check_usable(relation regclass, needs_old_rows boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.check_table(relation, needs_old_rows OR NOT has_triggers) FROM cdc_internal.service;
    PERFORM cdc_internal.refuse_table(check_usable.relation,
        format('On the publisher, role %I does not own %s.', current_user, t.relation),
        format('Run GRANT %s TO %I there.', relowner::regrole, current_user))
    FROM cdc_internal.tree(check_usable.relation) t JOIN pg_class ON oid = t.relation
    WHERE NOT pg_has_role(relowner, 'USAGE');
END $$;

/* Refuses a change that the source's articles cannot follow.  The distributor hears of it too late to do so. */
CREATE FUNCTION cdc_internal.check_uses(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    article record;
BEGIN
    FOR article IN
        SELECT *, format('First change the article on the distributor with cdc.alter_article(%L, %L, ...), '
                         'or call cdc.drop_article().',
                         name, cdc_internal.name_in(source.description)) AS advice
        FROM cdc_internal.uses WHERE source_id = source.id AND use = 'published'
    LOOP
        IF NOT article.filter_columns <@ cdc_internal.present_columns(source.relation, NULL) THEN
            RAISE dependent_objects_still_exist USING
                MESSAGE = format('cannot drop a column of table %s that a row filter reads', source.relation),
                HINT = article.advice;
        END IF;
        PERFORM cdc_internal.check_columns(
            source.relation, cdc_internal.present_columns(source.relation, article.columns), article.advice);
    END LOOP;
END $$;

CREATE FUNCTION cdc_internal.present_columns(relation regclass, numbers smallint[]) RETURNS smallint[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT attnum FROM pg_attribute
             WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND coalesce(attnum = ANY (numbers), true)
             ORDER BY attnum);

/* The error that a use of a table would get, or that the uses of a source do, as JSON.  NULL for none. */
CREATE FUNCTION cdc_internal.objection(
    relation regclass, needs_old_rows boolean, source cdc_internal.sources DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    detail text;
    hint   text;
BEGIN
    IF source.id IS NULL THEN
        PERFORM cdc_internal.check_usable(relation, needs_old_rows);
    ELSE
        PERFORM cdc_internal.check_source(source), cdc_internal.check_uses(source),
                cdc_internal.check_usable(relation, needs_old_rows);
    END IF;
    RETURN NULL;
EXCEPTION WHEN feature_not_supported OR dependent_objects_still_exist OR invalid_column_reference THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
    RETURN jsonb_build_object('detail', coalesce(nullif(detail, ''), SQLERRM), 'hint', hint);
END $$;

/* By column: the type in which history would keep it, by name, and the type that it has under any domains. */
CREATE FUNCTION cdc_internal.storage_of(relation regclass) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_object_agg(attnum, jsonb_build_object(
        'extension', (SELECT extname FROM pg_extension
                      WHERE oid = coalesce(cdc_internal.extension_of('pg_type', t.oid),
                                           cdc_internal.extension_of('pg_type', t.typelem))),
        'type_name', typname, 'typmod', kept.typmod, 'base', jsonb_build_array(base.id::oid::bigint, base.typmod),
        'collation_name', (SELECT CASE WHEN oid < 16384 THEN collname ELSE '' END FROM pg_collation
                           WHERE oid = attcollation))), '{}')
    FROM pg_attribute, cdc_internal.stored_type((atttypid, atttypmod)) kept,
         cdc_internal.base_type((atttypid, atttypmod)) base, pg_type t
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND t.oid = kept.id
$$;

/*
 * What even a change that was undone leaves in the catalog.  By column: its name unless it is dropped, and its row's
 * version.
 */
CREATE FUNCTION cdc_internal.traces_of(source cdc_internal.sources) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'columns', (SELECT coalesce(jsonb_object_agg(attnum, jsonb_build_array(
                               CASE WHEN NOT attisdropped THEN attname END, xmin::text, ctid::text)), '{}')
                    FROM pg_attribute WHERE attrelid = source.relation AND attnum > 0),
        'forms', cdc_internal.describe(source.relation)->'forms',
        'attachments', (
            SELECT coalesce(jsonb_object_agg(inhrelid, CASE WHEN NOT inhdetachpending THEN i.xmin::text END), '{}')
            FROM cdc_internal.tree(source.relation) t JOIN pg_inherits i ON inhrelid = t.relation::oid
            WHERE t.relation <> source.relation),
        'versions', coalesce(jsonb_object_agg(c.oid, c.xmin::text), '{}'),
        'files', coalesce(jsonb_object_agg(c.oid, relfilenode), '{}'),
        'memberships', coalesce(jsonb_object_agg(c.oid, cdc_internal.membership_of(c.oid)), '{}'))
    FROM cdc_internal.leaves l JOIN pg_class c ON c.oid = l.relation WHERE source_id = source.id
$$;

/*
 * A table's full description, or NULL if it is gone.  To define a partition locks it, so one that is not "among" those
 * that may have changed is taken from the last report.
 */
CREATE FUNCTION cdc_internal.describe_fully(described regclass, among oid[] DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    source   cdc_internal.sources := (SELECT s FROM cdc_internal.sources s WHERE relation = described);
    leaves   regclass[] := ARRAY(SELECT relation FROM cdc_internal.tree(described) WHERE is_leaf ORDER BY 1);
    identity smallint[] := cdc_internal.identity_key(described);
    result   jsonb;
BEGIN
    SELECT jsonb_build_object(
        'relation', oid::bigint, 'request', request, 'uses', uses,
        'description', cdc_internal.describe(oid), 'storage', cdc_internal.storage_of(oid),
        'keys', ARRAY(SELECT to_jsonb(k) || jsonb_build_object('is_identity', columns = identity IS TRUE)
                      FROM cdc_internal.keys(oid) k ORDER BY index),
        'fills', (SELECT coalesce(jsonb_object_agg(key, value), '{}')
                  FROM unnest(leaves) leaf, jsonb_each(cdc_internal.fills_of(leaf))),
        'is_partitioned', relkind = 'p', 'routing', ARRAY(SELECT cdc_internal.routing_columns(oid) ORDER BY 1),
        'ancestors', ARRAY(SELECT relid::oid::bigint FROM pg_partition_ancestors(oid) WHERE relid <> oid),
        'is_logged', relpersistence = 'p', 'has_policies', relrowsecurity, 'forces_policies', relforcerowsecurity,
        'is_of_extension', cdc_internal.extension_of('pg_class', oid) IS NOT NULL,
        'refusals', jsonb_build_object('false', cdc_internal.objection(oid, false),
                                       'true', cdc_internal.objection(oid, true)))
    INTO result FROM pg_class JOIN cdc_internal.tables ON relation = oid
    WHERE oid = described AND oid IN (SELECT oid FROM cdc_internal.user_tables);
    IF result IS NULL OR source.id IS NULL THEN
        RETURN result;
    END IF;

    RETURN result || jsonb_strip_nulls(jsonb_build_object('hazard', cdc_internal.objection(described, false, source)))
                  || jsonb_build_object(
        'leaves', leaves::oid[]::bigint[], 'unlogged', ARRAY(SELECT cdc_internal.unlogged_tables(described) ORDER BY 1),
        'bounds', cdc_internal.recorded_bounds(source.id),
        'definitions', (
            SELECT coalesce(jsonb_object_agg(numbers::text, cdc_internal.define_table(
                       described, numbers, (SELECT portrait->'definitions'->numbers::text FROM cdc_internal.tables
                                            WHERE relation = described), among)), '{}')
            FROM (SELECT DISTINCT cdc_internal.present_columns(described, columns) FROM cdc_internal.uses
                  WHERE source_id = source.id AND use = 'published') lists(numbers)),
        'traces', cdc_internal.traces_of(source),
        'other_publications', ARRAY(SELECT to_jsonb(p)
                                    FROM cdc_internal.publications_of_own_tables() p ORDER BY p.name),
        'detaching', (SELECT coalesce(jsonb_object_agg(leaving, advice), '{}') FROM cdc_internal.detaching(source)),
        'is_lost', leaves <> ARRAY(SELECT relation FROM cdc_internal.leaves WHERE source_id = source.id ORDER BY 1)
                   OR EXISTS (SELECT FROM unnest(leaves) leaf WHERE NOT cdc_internal.is_decoded(leaf))
                   OR cdc_internal.lacks_old_rows(source.id));
END $$;
