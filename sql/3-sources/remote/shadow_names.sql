/* Giving shadows their names and schemas, and dropping those that are of no more use. */

CREATE FUNCTION cdc_internal.schema_comment() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'holds the shadows of a remote publisher''s tables';

CREATE FUNCTION cdc_internal.provide_schema(name name) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = name) THEN
        EXECUTE format('CREATE SCHEMA %1$I; COMMENT ON SCHEMA %1$I IS %2$L', name, cdc_internal.schema_comment());
    END IF;
END $$;

/* Gives the shadows that are aside their names, where those are free. */
CREATE FUNCTION cdc_internal.place_shadows() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    shadow record;
BEGIN
    FOR shadow IN
        SELECT relation, full_description#>>'{description,schema}' AS schema,
               full_description#>>'{description,name}' AS name
        FROM cdc_internal.shadows
        WHERE is_aside AND to_regclass(cdc_internal.name_in(full_description->'description')) IS NULL
    LOOP
        BEGIN
            PERFORM cdc_internal.provide_schema(shadow.schema::name);
            PERFORM cdc_internal.alter_shadow(
                shadow.relation, ARRAY[format('SET SCHEMA %I', shadow.schema), format('RENAME TO %I', shadow.name)]);
            UPDATE cdc_internal.shadows SET is_aside = false, shape = cdc_internal.shape_of(relation)
            WHERE relation = shadow.relation;
        EXCEPTION WHEN duplicate_object OR duplicate_table THEN
            CONTINUE;
        END;
    END LOOP;
END $$;

/* Drops the empty schemas that we made and the publisher no longer has. */
CREATE FUNCTION cdc_internal.drop_former_schemas() RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    former name;
BEGIN
    FOR former IN
        SELECT nspname FROM pg_namespace n
        WHERE obj_description(oid, 'pg_namespace') = cdc_internal.schema_comment()
          AND nspname NOT IN (SELECT value FROM cdc_internal.publisher, jsonb_each_text(schemas))
          AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid) = (n.tableoid, n.oid))
    LOOP
        EXECUTE format('DROP SCHEMA %I', former);
    END LOOP;
END $$;

/* A schema of ours is renamed with the publisher's, so that it keeps its grants. */
CREATE FUNCTION cdc_internal.mirror_schemas(now jsonb) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    renamed record;
BEGIN
    FOR renamed IN
        SELECT value::name AS old, (now->>key)::name AS new FROM cdc_internal.publisher, jsonb_each_text(schemas)
        WHERE value <> now->>key
    LOOP
        IF obj_description(to_regnamespace(quote_ident(renamed.old)), 'pg_namespace') = cdc_internal.schema_comment()
           AND to_regnamespace(quote_ident(renamed.new)) IS NULL
        THEN
            EXECUTE format('ALTER SCHEMA %I RENAME TO %I', renamed.old, renamed.new);
        END IF;
    END LOOP;
    UPDATE cdc_internal.published_schemas SET name = now->>key, schema = NULL
    FROM cdc_internal.publisher, jsonb_each_text(schemas) WHERE name = value AND value <> now->>key;
    PERFORM cdc_internal.provide_schema(value::name) FROM jsonb_each_text(now);
    UPDATE cdc_internal.publisher SET schemas = now;
END $$;

/* Drops some of the shadows whose table is gone and that are no source, and tells whether there may be more. */
CREATE FUNCTION cdc_internal.drop_former_shadows(at_most integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    former regclass[] := ARRAY(
        SELECT relation FROM cdc_internal.shadows
        WHERE coalesce((SELECT is_mirrored AND serial = 0 FROM cdc_internal.publisher), true)
          AND relation NOT IN (SELECT relation FROM cdc_internal.sources) LIMIT at_most);
BEGIN
    PERFORM cdc_internal.drop_shadow(shadow) FROM unnest(former) shadow;
    PERFORM cdc_internal.drop_former_schemas() WHERE former <> '{}' OR NOT cdc_internal.is_remote();
    RETURN cardinality(former) = at_most;
END $$;
