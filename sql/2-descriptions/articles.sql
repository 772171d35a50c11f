/* An article whose table is a shadow. */

/* Why a filter could pick other rows here, from the stream, than on the publisher, for a copy.  NULL where it cannot. */
CREATE FUNCTION cdc_internal.filter_obstacle(shadow regclass, tree text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT min(format('Column %I has a type or collation that is not built into both servers.', attname)) FROM pg_attribute
         WHERE attrelid = shadow AND attnum = ANY (cdc_internal.filter_columns(tree))
           AND NOT cdc_internal.portrait_of(shadow)->'exact' @> to_jsonb(attnum)),
        (SELECT format('It orders text or changes its case, and the publisher''s locale (%s) is not this database''s (%s).',
                       default_collation, cdc_internal.default_collation())
         FROM cdc_internal.publisher,
              (SELECT string_agg(oid::text, '|') FROM pg_proc
               WHERE oid < 16384 AND proname ~ '^((text|bpchar|name)(eq|ne|n?like|cat|len)|starts_with|length|substr(ing)?|left|right)$') blind(ids)
         WHERE default_collation <> cdc_internal.default_collation()
           AND regexp_replace(tree, format(':(op)?funcid (%s) [^{}]*:inputcollid 100', ids), '', 'g') ~ ':inputcollids? (\([^)]* )?100\M'))
$$;

/*
 * The publisher defines a table for each list of columns that is published.  Until it has heard of a list, the shadow
 * stands in, and no subscriber is shown that.
 */
CREATE FUNCTION cdc_internal.portrayed_definition(shadow regclass, numbers smallint[], former jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    portrait   jsonb := cdc_internal.portrait_of(shadow);
    definition jsonb := portrait->'definitions'->numbers::text;
BEGIN
    RETURN CASE WHEN definition IS NULL THEN cdc_internal.define_table(shadow, numbers) || '{"is_stand_in": true}'
                WHEN portrait ? 'is_provisional' THEN cdc_internal.loosen(definition, former)
                ELSE definition END;
END $$;
