/*
 * Telling another node's tables and columns among ours.
 *
 * Its changes may be older than a migration that we have made, so names will not do.  Each table and column has an
 * alias, made of its node's installation, its OID and its number.  An agent that makes or takes over one of ours gives
 * it all the aliases that the publisher's has.  Two are the same if they share an alias.
 */

CREATE FUNCTION cdc_internal.installation() RETURNS text
LANGUAGE sql STABLE
RETURN cdc_internal.publisher_identity()->>'installation';

/* Our installation, and the aliases that agents have given to these tables of ours and their columns. */
CREATE FUNCTION cdc_internal.node_aliases(caller cdc_internal.caller, relations jsonb) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT jsonb_build_array(here, ARRAY(
        SELECT jsonb_build_array(relation::bigint, number, alias) FROM cdc_internal.counterparts
        WHERE relation = ANY (ARRAY(SELECT jsonb_array_elements_text(relations)::oid)) AND installation = here))
    FROM cdc_internal.installation() here;
$$;

/* Each of "tables" has a name and aliases, and so has each of its columns.  Our namesakes get those aliases. */
CREATE FUNCTION cdc_internal.node_add_aliases(caller cdc_internal.caller, tables jsonb) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    INSERT INTO cdc_internal.counterparts
    SELECT here, ours, coalesce(attnum, 0), alias
    FROM cdc_internal.installation() here, jsonb_array_elements(tables) theirs, to_regclass(theirs->>'name') ours,
         jsonb_array_elements(theirs || (theirs->'columns')) WITH ORDINALITY parts(part, place),
         LATERAL (SELECT max(attnum) FROM pg_attribute
                  WHERE place > 1 AND (attrelid, attname::text) = (ours, part->>'name')) namesake(attnum),
         jsonb_array_elements_text(part->'aliases') alias
    WHERE ours IS NOT NULL AND (place = 1 OR attnum IS NOT NULL) AND NOT starts_with(alias, here || '/')
    ON CONFLICT DO NOTHING;
$$;

/* Those of ours that have one of these aliases, dropped ones too. */
CREATE FUNCTION cdc_internal.counterparts_of(aliases jsonb, here text) RETURNS TABLE (relation oid, number smallint)
LANGUAGE sql STABLE AS $$
    SELECT relation, number FROM cdc_internal.counterparts
    WHERE alias = ANY (ARRAY(SELECT jsonb_array_elements_text(aliases))) AND installation = here
    UNION
    SELECT split_part(alias, '/', -2)::oid, split_part(alias, '/', -1)::smallint
    FROM jsonb_array_elements_text(aliases) alias WHERE starts_with(alias, here || '/')
$$;

/* Our table for one of "theirs", as a Counterpart of crate sink-postgres.  What has no alias here goes by its name. */
CREATE FUNCTION cdc_internal.node_counterpart(caller cdc_internal.caller, theirs jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here     constant text := cdc_internal.installation();
    known    constant oid[] := ARRAY(SELECT relation FROM cdc_internal.counterparts_of(theirs->'aliases', here));
    ours     oid := (SELECT max(oid) FROM pg_class WHERE oid = ANY (known));
    source   integer;
    matches  jsonb;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    IF known = '{}' THEN
        ours := to_regclass(theirs->>'name');
    END IF;
    IF ours IS NULL THEN
        RETURN CASE WHEN known = '{}' THEN '"missing"' ELSE '"dropped"' END;
    END IF;
    SELECT s.id INTO source FROM cdc_internal.sources s JOIN cdc_internal.articles ON source_id = s.id
    JOIN cdc_internal.publications p ON p.id = publication_id WHERE relation = ours AND conflicts IS NOT NULL;

    SELECT coalesce(jsonb_agg(jsonb_build_object('theirs', their->'number', 'name', their->'name', 'ours', number)),
                    '[]') INTO matches
    FROM jsonb_array_elements(theirs->'columns') their
    LEFT JOIN LATERAL (SELECT max(number) FROM cdc_internal.counterparts_of(their->'aliases', here)
                       WHERE relation = ours) found(number) ON true;
    RETURN jsonb_build_object('found', (
        SELECT jsonb_build_object(
            'relation', ours::bigint, 'schema', nspname, 'name', relname,
            'is_known', known <> '{}', 'is_tracked', source IS NOT NULL,
            'copies', ARRAY(SELECT to_jsonb(c) FROM cdc_internal.clocks c WHERE relation = ours::bigint),
            'columns', ARRAY(
                SELECT jsonb_build_object(
                    'name', attname, 'type', format_type(atttypid, atttypmod),
                    'theirs', (SELECT m.theirs FROM jsonb_to_recordset(matches) m(theirs smallint, name text, ours int)
                               WHERE coalesce(m.ours = attnum, m.name = attname::text) ORDER BY m.ours LIMIT 1),
                    'fill', (SELECT jsonb_build_array(value) FROM cdc_internal.fills
                             WHERE (source_id, number) = (source, attnum)))
                FROM pg_attribute WHERE attrelid = ours AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                ORDER BY attnum))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ours));
END $$;
