/* Capture instances: enable_table and disable_table. */

/* <schema>_<table>, cut to 40 bytes and numbered where another table has that name. */
CREATE FUNCTION cdc_internal.default_instance_name(source cdc_internal.sources) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted    text := format('%s_%s', source.description->>'schema', source.description->>'name');
    stem      text := wanted;
    candidate text := wanted;
    suffix    text := '';
    tries     integer := 1;
BEGIN
    LOOP
        candidate := stem || suffix;
        IF octet_length(candidate) > 40 THEN
            stem := left(stem, -1);
        ELSIF EXISTS (SELECT FROM cdc_internal.instances WHERE name = candidate AND source_id <> source.id) THEN
            tries := tries + 1;
            suffix := '_' || tries;
        ELSE
            EXIT;
        END IF;
    END LOOP;
    IF candidate <> wanted THEN
        RAISE NOTICE 'the capture instance is named "%"', candidate
            USING DETAIL = format('"%s" is longer than 40 bytes, or taken.', wanted);
    END IF;
    RETURN candidate;
END $$;

CREATE FUNCTION cdc_internal.add_instance_columns(instance integer, source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    count integer := jsonb_array_length(source.description->'columns');
    clash name;
BEGIN
    -- A table can have 1600 columns, and a change table has four of its own.
    IF count > 1596 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = format('cannot capture the %s columns of table %s', count, source.relation),
            DETAIL = 'A capture instance has at most 1596 columns.';
    END IF;

    INSERT INTO cdc_internal.instance_columns
    SELECT instance, row_number() OVER (ORDER BY number), number, name, cdc_internal.stored_type(type_oid, typmod)
    FROM jsonb_to_recordset(source.description->'columns') AS (number smallint, name name, type_oid oid, typmod integer);

    SELECT name INTO clash FROM cdc_internal.instance_columns
    WHERE instance_id = instance AND name IN ('__$start_lsn', '__$seqval', '__$operation', '__$update_mask');
    IF FOUND THEN
        RAISE duplicate_column USING
            MESSAGE = format('column "%s" of table %s has the name of a metadata column', clash, source.relation),
            HINT = 'Rename the column.';
    END IF;
    IF source.description->'generated' <> '[]' THEN
        RAISE NOTICE 'the generated columns of table % are not captured', source.relation
            USING DETAIL = 'Their values are not in the log.';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.enable_table(
    caller cdc_internal.caller, captured regclass, capture_instance text, role_name name,
    supports_net_changes boolean, if_not_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source   cdc_internal.sources;
    instance cdc_internal.instances;
    key      smallint[];
BEGIN
    PERFORM cdc_internal.require_owner(caller, captured);
    PERFORM cdc_internal.begin_declaration();
    IF octet_length(capture_instance) NOT BETWEEN 1 AND 40 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('capture_instance must have 1 to 40 bytes, not %s', octet_length(capture_instance)),
            DETAIL = 'It becomes part of function names, which PostgreSQL limits to 63.';
    END IF;
    PERFORM cdc_internal.lock_for_use(ARRAY[captured], for_capture => true);
    source := cdc_internal.use_source(captured, for_capture => true);

    capture_instance := coalesce(capture_instance, cdc_internal.default_instance_name(source));
    SELECT * INTO instance FROM cdc_internal.instances WHERE name = capture_instance;
    IF FOUND AND if_not_exists AND instance.source_id = source.id THEN
        RAISE NOTICE 'capture instance "%" already exists, skipping', capture_instance;
        RETURN;
    ELSIF FOUND THEN
        RAISE duplicate_object USING
            MESSAGE = format('capture instance "%s" already exists', capture_instance),
            HINT = 'Pass another capture_instance.';
    END IF;

    key := coalesce((SELECT columns FROM cdc_internal.keys(captured) WHERE is_primary), source.key);
    PERFORM cdc_internal.check_table(captured, true, key);
    IF supports_net_changes AND key = '{}' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('table %s has no key, which supports_net_changes needs', captured),
            HINT = 'Add a primary key that is not deferrable, or leave supports_net_changes out.';
    END IF;

    -- We hold the table's lock, so every change that commits from here on is ours to capture.
    INSERT INTO cdc_internal.instances (name, source_id, gate, key, has_net, min_lsn)
    SELECT capture_instance, source.id, quote_ident(role_name)::regrole, key, coalesce(supports_net_changes, key <> '{}'),
           pg_current_wal_insert_lsn() + lsn_offset
    FROM cdc_internal.position
    RETURNING * INTO instance;

    PERFORM cdc_internal.add_instance_columns(instance.id, source);
    PERFORM cdc_internal.announce(source);
    PERFORM cdc_internal.create_query_functions(instance);
END $$;

CREATE PROCEDURE cdc.enable_table(
    source regclass, capture_instance text DEFAULT NULL, role_name name DEFAULT NULL,
    supports_net_changes boolean DEFAULT NULL, if_not_exists boolean DEFAULT false)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF role_name = '' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'role_name must not be empty',
            HINT = 'Leave it out for an instance without a gating role.';
    END IF;
    -- Here, so that it is done with the caller's rights.
    IF role_name IS NOT NULL AND to_regrole(quote_ident(role_name)) IS NULL THEN
        EXECUTE format('CREATE ROLE %I NOLOGIN', role_name);
    END IF;
    PERFORM cdc_internal.enable_table(cdc_internal.caller(), source, capture_instance, role_name,
                                      supports_net_changes, if_not_exists);
END $$;
COMMENT ON PROCEDURE cdc.enable_table IS 'starts to capture a table''s changes, and makes its query functions';

/* The log reader drops the change tables when it comes to this point. */
CREATE FUNCTION cdc_internal.drop_instances(instance_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    source_ids integer[] := ARRAY(SELECT source_id FROM cdc_internal.instances WHERE id = ANY (instance_ids));
BEGIN
    PERFORM cdc_internal.drop_query_functions(i) FROM cdc_internal.instances i WHERE id = ANY (instance_ids);
    DELETE FROM cdc_internal.instances WHERE id = ANY (instance_ids);
    PERFORM cdc_internal.release_sources(source_ids);
END $$;

CREATE FUNCTION cdc_internal.disable_table(
    caller cdc_internal.caller, captured regclass, capture_instance text, if_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ids     integer[];
    missing text := format('table %s has no capture instance%s', captured, ' "' || capture_instance || '"');
BEGIN
    PERFORM cdc_internal.require_owner(caller, captured);
    SELECT array_agg(i.id) INTO ids FROM cdc_internal.instances i JOIN cdc_internal.sources s ON s.id = i.source_id
    WHERE s.relation = captured AND i.name = coalesce(capture_instance, i.name);

    IF ids IS NOT NULL THEN
        PERFORM cdc_internal.drop_instances(ids);
    ELSIF if_exists THEN
        RAISE NOTICE '%, skipping', missing;
    ELSE
        RAISE invalid_parameter_value USING MESSAGE = missing, HINT = 'Pass if_exists => true to allow that.';
    END IF;
END $$;

CREATE PROCEDURE cdc.disable_table(source regclass, capture_instance text DEFAULT NULL, if_exists boolean DEFAULT false)
BEGIN ATOMIC
    SELECT cdc_internal.disable_table(cdc_internal.caller(), source, capture_instance, if_exists);
END;
COMMENT ON PROCEDURE cdc.disable_table IS 'drops one capture instance of a table, or all of them, with their history';

