/* An article's definition: its own options, and its table's from the catalog or from a remote publisher's report. */

CREATE FUNCTION cdc_internal.published_columns(article cdc_internal.articles, source regclass) RETURNS smallint[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT attnum FROM pg_attribute
             WHERE attrelid = source AND attnum > 0 AND NOT attisdropped
               AND coalesce(attname = ANY ((article).columns), true)
             ORDER BY attnum);

/*
 * A definition less the constraints that "former" lacks.  An early description may be applied before rows that do not
 * meet them yet.
 */
CREATE FUNCTION cdc_internal.without_new_constraints(definition jsonb, former jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT definition || jsonb_build_object(
        'columns', ARRAY(
            SELECT CASE WHEN former->'columns'
                             @> jsonb_build_array(jsonb_build_object('number', c->'number', 'is_not_null', true))
                        THEN c ELSE c || '{"is_not_null": false, "identity": null}' END
            FROM jsonb_array_elements(definition->'columns') c),
        'parts', ARRAY(SELECT p FROM jsonb_array_elements(definition->'parts') p
                       WHERE former->'parts' @> jsonb_build_array(jsonb_build_object('print', p->'print'))),
        'partitions', coalesce(former->'partitions', '{}'),
        'foreign_keys', ARRAY(SELECT k FROM jsonb_array_elements(definition->'foreign_keys') k
                              WHERE former->'foreign_keys' @> jsonb_build_array(k)),
        'types', ARRAY(
            SELECT t || CASE WHEN t->>'kind' <> 'domain' THEN '{}' ELSE jsonb_build_object(
                       'is_not_null', t @> '{"is_not_null": true}' AND was @> '{"is_not_null": true}' IS TRUE,
                       'checks', (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(t->'checks')
                                  WHERE was->'checks'->key = value)) END
            FROM jsonb_array_elements(definition->'types') WITH ORDINALITY types(t, place),
                 jsonb_path_query_first(former, '$.types[*] ? (@.id == $id)', jsonb_build_object('id', t->'id')) was
            ORDER BY place))
$$;

/*
 * A shadow's definition.  The publisher reports one for each list of columns that is published.  Until it has heard of
 * a new list, we define the shadow itself as a stand-in, which no subscriber is shown.
 */
CREATE FUNCTION cdc_internal.reported_definition(shadow regclass, numbers smallint[], former jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    full_description jsonb := cdc_internal.full_description_of(shadow);
    definition       jsonb := full_description->'definitions'->numbers::text;
BEGIN
    RETURN CASE WHEN definition IS NULL THEN cdc_internal.define_table(shadow, numbers) || '{"is_stand_in": true}'
                WHEN full_description ? 'is_provisional' THEN cdc_internal.without_new_constraints(definition, former)
                ELSE definition END;
END $$;

CREATE FUNCTION cdc_internal.define(
    article cdc_internal.articles, source cdc_internal.sources, among oid[] DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    numbers smallint[] := cdc_internal.published_columns(article, source.relation);
BEGIN
    RETURN jsonb_build_object(
        -- OIDs and column numbers mean something within one installation only.
        'installation', coalesce((SELECT identity FROM cdc_internal.publisher),
                                 (SELECT concat(system_identifier, '/', database, '/', installation)
                                  FROM cdc_internal.log_reader)),
        'schema', coalesce(article.destination[1], source.description->>'schema'),
        'name', coalesce(article.destination[2], source.description->>'name'),
        'source_schema', source.description->>'schema',
        'is_of_schema', article.is_of_schema,
        'is_filtered', article.filter IS NOT NULL,
        'key', source.key
    ) || jsonb_strip_nulls(jsonb_build_object('operations', article.operations))
      || CASE WHEN source.description ? 'origin'
              THEN cdc_internal.reported_definition(source.relation, numbers, article.definition)
              ELSE cdc_internal.define_table(source.relation, numbers, article.definition, among) END;
END $$;
