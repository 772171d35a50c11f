/* Publications: sets of tables whose changes share a queue. */

CREATE FUNCTION cdc_internal.require_name(name text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(octet_length(name), 0) NOT BETWEEN 1 AND 63 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'name must have 1 to 63 bytes';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.publication_id(publication text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    found_id integer := (SELECT id FROM cdc_internal.publications WHERE name = publication);
BEGIN
    IF found_id IS NULL THEN
        RAISE undefined_object USING
            MESSAGE = format('publication "%s" does not exist', publication),
            HINT = coalesce((SELECT 'There are: ' || string_agg(name, ', ' ORDER BY name) || '.' FROM cdc_internal.publications),
                            'cdc.create_publication() makes one.');
    END IF;
    RETURN found_id;
END $$;

CREATE FUNCTION cdc_internal.create_publication(caller cdc_internal.caller, new_name text, tables regclass[])
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer;
    published   regclass;
    source      cdc_internal.sources;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'create a publication');
    PERFORM cdc_internal.begin_declaration();
    PERFORM cdc_internal.require_name(new_name);
    tables := ARRAY(SELECT t FROM unnest(tables) WITH ORDINALITY u(t, place) GROUP BY t ORDER BY min(place));
    IF tables = '{}' OR array_position(tables, NULL) IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'tables must name at least one table, and hold no null',
            HINT = 'For example: tables => ''{orders,order_items}''.';
    END IF;

    INSERT INTO cdc_internal.publications (name) VALUES (new_name) ON CONFLICT DO NOTHING RETURNING id INTO publication;
    IF NOT FOUND THEN
        RAISE duplicate_object USING
            MESSAGE = format('publication "%s" already exists', new_name),
            HINT = 'Choose another name, or call cdc.drop_publication() first.';
    END IF;

    PERFORM cdc_internal.lock_for_use(tables, for_capture => false);
    FOREACH published IN ARRAY tables LOOP
        source := cdc_internal.use_source(published);
        UPDATE cdc_internal.sources SET key = cdc_internal.natural_key(published)
        WHERE id = source.id AND NOT EXISTS (SELECT FROM cdc_internal.articles WHERE source_id = source.id);
        INSERT INTO cdc_internal.articles (publication_id, source_id) VALUES (publication, source.id);
        PERFORM cdc_internal.settle_new_use(source.id);
    END LOOP;
END $$;

CREATE PROCEDURE cdc.create_publication(name text, tables regclass[] DEFAULT '{}')
BEGIN ATOMIC
    SELECT cdc_internal.create_publication(cdc_internal.caller(), name, tables);
END;
COMMENT ON PROCEDURE cdc.create_publication IS 'starts to queue the changes of a set of tables for subscribers';

/* The log reader removes the queue when it comes to this point. */
CREATE FUNCTION cdc_internal.drop_publication(caller cdc_internal.caller, dropped text, if_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication   integer;
    subscriptions text;
    source_ids    integer[];
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'drop a publication');
    PERFORM FROM cdc_internal.publications WHERE name = dropped FOR UPDATE;
    IF NOT FOUND AND if_exists THEN
        RAISE NOTICE 'publication "%" does not exist, skipping', dropped;
        RETURN;
    END IF;
    publication := cdc_internal.publication_id(dropped);

    SELECT string_agg(name, ', ' ORDER BY name) INTO subscriptions
    FROM cdc_internal.subscriptions WHERE publication_id = publication;
    IF subscriptions IS NOT NULL THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('cannot drop publication "%s" because it has subscriptions', dropped),
            DETAIL = format('They are: %s.', subscriptions),
            HINT = 'Call cdc.drop_subscription() for each first.';
    END IF;

    WITH gone AS (DELETE FROM cdc_internal.articles WHERE publication_id = publication RETURNING source_id)
    SELECT array_agg(source_id) INTO source_ids FROM gone;
    DELETE FROM cdc_internal.publications WHERE id = publication;
    PERFORM cdc_internal.release_sources(source_ids);
END $$;

CREATE PROCEDURE cdc.drop_publication(name text, if_exists boolean DEFAULT false)
BEGIN ATOMIC
    SELECT cdc_internal.drop_publication(cdc_internal.caller(), name, if_exists);
END;
COMMENT ON PROCEDURE cdc.drop_publication IS 'drops a publication that has no subscription, and its queue';

