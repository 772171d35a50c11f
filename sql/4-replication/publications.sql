/* Publications: sets of tables whose changes share a queue. */

/* "size" is a number of bytes, or a size with a unit. */
CREATE FUNCTION cdc_internal.set_queue_limits(publication integer, age interval, size text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF age <= '0' OR pg_size_bytes(size) <= 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s must be more than zero',
                             CASE WHEN age <= '0' THEN 'max_queue_age' ELSE 'max_queue_size' END),
            HINT = 'NULL sets no limit.';
    END IF;
    UPDATE cdc_internal.publications SET max_queue_age = age, max_queue_size = pg_size_bytes(size)
    WHERE id = publication;
END $$;

CREATE FUNCTION cdc_internal.create_publication(
    caller cdc_internal.caller, new_name text, tables regclass[], schemas name[], age interval, size text,
    whole boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'create a publication');
    PERFORM cdc_internal.begin_declaration();
    PERFORM cdc_internal.require_name(new_name);
    tables := ARRAY(SELECT t FROM unnest(tables) WITH ORDINALITY u(t, place) GROUP BY t ORDER BY min(place));
    IF array_position(tables, NULL) IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'tables must hold no null',
            HINT = 'For example: tables => ''{orders,order_items}''.';
    ELSIF whole AND tables <> '{}' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a publication of the whole database takes no tables', HINT = 'It has them all.';
    END IF;

    INSERT INTO cdc_internal.publications (name, is_whole) VALUES (new_name, whole)
    ON CONFLICT DO NOTHING RETURNING id INTO publication;
    PERFORM cdc_internal.refuse_duplicate('publication', new_name) WHERE NOT FOUND;
    PERFORM cdc_internal.set_queue_limits(publication, age, size);

    PERFORM cdc_internal.lock_for_use(tables, needs_old_rows => false) WHERE coalesce(schemas, '{}') = '{}';
    PERFORM cdc_internal.set_schemas(publication, schemas, tables) WHERE schemas <> '{}' OR whole;
    PERFORM cdc_internal.publish(publication, t, 'snapshot', false) FROM unnest(tables) t;
    PERFORM cdc_internal.admit_tables(publication, 'snapshot');
    PERFORM cdc_internal.mention_children(publication, tables);
END $$;

CREATE PROCEDURE cdc.create_publication(
    name text, tables regclass[] DEFAULT '{}', schemas name[] DEFAULT '{}',
    max_queue_age interval DEFAULT '3 days', max_queue_size anycompatible DEFAULT NULL::text,
    whole_database boolean DEFAULT false)
LANGUAGE sql AS $$
    SELECT cdc_internal.create_publication(
        cdc_internal.caller(), name, tables, schemas, max_queue_age, max_queue_size::pg_catalog.text, whole_database)
$$;
COMMENT ON PROCEDURE cdc.create_publication IS 'starts to queue the changes of a set of tables for subscribers';

CREATE FUNCTION cdc_internal.alter_publication(
    caller cdc_internal.caller, altered text, schemas name[], age interval, size text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'alter a publication');
    publication := cdc_internal.publication_id(altered);
    PERFORM cdc_internal.set_queue_limits(id, CASE WHEN age = '-1 microsecond' THEN max_queue_age ELSE age END,
                                          CASE WHEN size = '' THEN max_queue_size::text ELSE size END)
    FROM cdc_internal.publications WHERE id = publication;
    IF schemas IS DISTINCT FROM '{""}' THEN
        PERFORM cdc_internal.begin_declaration();
        PERFORM cdc_internal.set_schemas(publication, schemas, '{}');
        PERFORM cdc_internal.admit_tables(publication, 'copy');
    END IF;
END $$;

CREATE PROCEDURE cdc.alter_publication(
    name text, schemas name[] DEFAULT '{""}',
    max_queue_age interval DEFAULT '-1 microsecond', max_queue_size anycompatible DEFAULT ''::text)
LANGUAGE sql AS $$
    SELECT cdc_internal.alter_publication(cdc_internal.caller(), name, schemas, max_queue_age,
                                          max_queue_size::pg_catalog.text)
$$;
COMMENT ON PROCEDURE cdc.alter_publication IS 'changes the options that are named, with NULL for none';

/* Drops a publication.  The log reader removes its queue when it comes to this point. */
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

    PERFORM cdc_internal.close_table(relation, is_closed => false) FROM cdc_internal.published_tables(publication)
    WHERE (SELECT is_whole FROM cdc_internal.publications WHERE id = publication);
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

/*
 * From this point of the stream on, a publication's queue has the details that protocol/src/segment describes.  They
 * take whole old rows in the WAL, so this is only for a kind of subscriber that needs them.
 */
CREATE FUNCTION cdc_internal.require_details(publication integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    used integer[];
BEGIN
    IF (SELECT has_details FROM cdc_internal.publications WHERE id = publication FOR UPDATE) THEN
        RETURN;
    END IF;
    used := ARRAY(SELECT source_id FROM cdc_internal.articles WHERE publication_id = publication);
    PERFORM cdc_internal.lock_for_use(ARRAY(SELECT relation FROM cdc_internal.sources WHERE id = ANY (used)),
                                      needs_old_rows => true);
    UPDATE cdc_internal.publications SET has_details = true WHERE id = publication;
    PERFORM cdc_internal.settle_new_use((cdc_internal.hold_source(id)).id) FROM unnest(used) id;
END $$;

/* The reverse, unless another subscription needs them. */
CREATE FUNCTION cdc_internal.release_details(publication integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM cdc_internal.publications WHERE id = publication FOR UPDATE;
    UPDATE cdc_internal.publications SET has_details = false
    WHERE id = publication
      AND NOT EXISTS (SELECT FROM cdc_internal.subscriptions
                      WHERE publication_id = publication AND (format <> 'postgres' OR two_way));
    IF FOUND THEN
        PERFORM cdc_internal.release_sources(
            ARRAY(SELECT source_id FROM cdc_internal.articles WHERE publication_id = publication));
    END IF;
END $$;
