/*
 * Shadows.  Each gives a publisher's table a name and grants here, and columns for a filter to be parsed against.  They
 * have the publisher's numbers, and the types in which history keeps them.  All else is in the full description, so
 * nothing that the publisher sends is run here, and no type, function or extension of its users is needed.
 */

/* A shadow's columns.  A type that this server lacks is kept as text.  A filter may read those that are "exact". */
CREATE FUNCTION cdc_internal.shadow_columns(full_description jsonb)
RETURNS TABLE (
    number smallint, name name, type cdc_internal.column_type, collation_id oid, is_generated boolean, is_exact boolean)
LANGUAGE sql STABLE AS $$
    SELECT number, c.name, kept,
           CASE WHEN (SELECT typcollation <> 0 FROM pg_type WHERE oid = (kept).id) THEN coalesce(o.oid, 100) ELSE 0 END,
           is_generated, kept = type AND (kept).id::oid < 10000 AND (s.collation_name IS NULL OR o.oid IS NOT NULL)
    FROM cdc_internal.columns_of(full_description->'description') c
    CROSS JOIN jsonb_to_record(full_description->'storage'->number::text)
              AS s(extension name, type_name name, typmod integer, collation_name name)
    LEFT JOIN pg_type t ON t.typname = s.type_name AND t.typnamespace = CASE
        WHEN s.extension IS NULL THEN 'pg_catalog'::regnamespace
        ELSE (SELECT extnamespace FROM pg_extension WHERE extname = s.extension) END
    LEFT JOIN LATERAL (SELECT oid FROM pg_collation WHERE collname = s.collation_name AND oid < 16384
                         AND collencoding IN (-1, pg_char_to_encoding(getdatabaseencoding())) LIMIT 1) o ON true
    CROSS JOIN LATERAL (SELECT CASE WHEN t.oid IS NULL THEN ('text'::regtype, -1)::cdc_internal.column_type
                                    ELSE cdc_internal.stored_type((t.oid, s.typmod)) END OFFSET 0) k(kept)
$$;

/* Gives a full description this server's types.  What announce() needs of the publisher's goes under "origin". */
CREATE FUNCTION cdc_internal.localize(full_description jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    WITH kept AS MATERIALIZED (SELECT * FROM cdc_internal.shadow_columns(full_description))
    SELECT full_description || jsonb_build_object(
        'exact', ARRAY(SELECT number FROM kept WHERE is_exact),
        'description', (full_description->'description')
            || (SELECT jsonb_object_agg(list, ARRAY(
                           SELECT c || jsonb_build_object('type_oid', (type).id::oid::bigint, 'typmod', (type).typmod)
                           FROM jsonb_array_elements(full_description->'description'->list) c
                           JOIN kept ON number = (c->'number')::smallint ORDER BY number))
                FROM unnest('{columns, generated}'::text[]) list)
            || jsonb_build_object('origin', jsonb_build_object(
                   'table', jsonb_build_object('relation', full_description->'relation',
                                               'columns', full_description#>'{description,columns}'),
                   'generated', full_description#>'{description,generated}',
                   'is_partitioned', full_description->'is_partitioned',
                   'leaves', coalesce(full_description->'leaves', '[]'),
                   'bounds', coalesce(full_description->'bounds', '{}'))))
$$;

CREATE FUNCTION cdc_internal.new_shadow() RETURNS regclass
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    name text := 'cdc_internal.shadow_' || replace(gen_random_uuid()::text, '-', '');
BEGIN
    EXECUTE format('CREATE TABLE %1$s (CONSTRAINT "its rows are on the publisher" CHECK (false)); '
                   'ALTER TABLE %1$s REPLICA IDENTITY FULL', name);
    RETURN name;
END $$;

CREATE FUNCTION cdc_internal.alter_shadow(shadow regclass, actions text[]) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    action text;
BEGIN
    FOREACH action IN ARRAY coalesce(array_remove(actions, NULL), '{}') LOOP
        EXECUTE format('ALTER TABLE %s %s', shadow, action);
    END LOOP;
END $$;

/*
 * Gives a shadow the columns of a full description.  It fails where they cannot get the publisher's numbers, as in a
 * shadow that was restored from a dump.  It also fails at a retype, since ALTER COLUMN would evaluate, with our rights,
 * the checks of anyone's domain over the shadow.
 */
CREATE FUNCTION cdc_internal.shape_shadow(shadow regclass, full_description jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    filler constant text := '........pg_cdc.';
BEGIN
    PERFORM cdc_internal.alter_shadow(shadow, ARRAY(
        WITH both_sides AS (
            SELECT coalesce(attnum, number) AS place, *,
                   cdc_internal.type_name(type) || cdc_internal.collate_clause(collation_id) AS declared
            FROM (SELECT * FROM pg_attribute WHERE attrelid = shadow AND attnum > 0 AND NOT attisdropped) had
            FULL JOIN cdc_internal.shadow_columns(full_description) ON number = attnum
        ), holes AS (
            SELECT generate_series(relnatts + 1, (SELECT max(number) FROM both_sides)) AS place FROM pg_class
            WHERE oid = shadow
            EXCEPT SELECT number FROM both_sides
        )
        SELECT action FROM (
            SELECT step, place, action FROM both_sides, LATERAL (VALUES
                (1, number IS NULL, format('DROP %I', coalesce(attname, ''))),
                (2, attname <> name, format('RENAME %I TO %I', coalesce(attname, ''), filler || place::text)),
                (3, attname <> name, format('RENAME %I TO %I', filler || place::text, coalesce(name, ''))),
                (4, attgenerated <> '' AND NOT is_generated, format('ALTER %I DROP EXPRESSION', coalesce(name, ''))),
                (5, attnum IS NULL,
                 format('ADD %I %s%s', coalesce(name, ''), declared,
                        CASE WHEN is_generated THEN ' GENERATED ALWAYS AS (NULL) STORED' END))
            ) steps(step, is_needed, action) WHERE is_needed
            UNION ALL SELECT 5, place, format('ADD %I boolean', filler || place::text) FROM holes
            UNION ALL SELECT 6, place, format('DROP %I', filler || place::text) FROM holes
        ) actions ORDER BY step, place));

    PERFORM cdc_internal.alter_shadow(shadow, ARRAY[
        CASE WHEN (relpersistence = 'p') <> is_logged
             THEN CASE WHEN is_logged THEN 'SET LOGGED' ELSE 'SET UNLOGGED' END END,
        CASE WHEN relrowsecurity <> has_policies
             THEN CASE WHEN has_policies THEN 'ENABLE' ELSE 'DISABLE' END || ' ROW LEVEL SECURITY' END,
        CASE WHEN relforcerowsecurity <> forces_policies
             THEN CASE WHEN forces_policies THEN '' ELSE 'NO ' END || 'FORCE ROW LEVEL SECURITY' END])
    FROM (SELECT * FROM pg_class WHERE oid = shadow OFFSET 0) c,
         jsonb_to_record(full_description) AS (is_logged boolean, has_policies boolean, forces_policies boolean);

    IF EXISTS (SELECT number, name, is_generated, (type).id::oid, (type).typmod, collation_id
               FROM cdc_internal.shadow_columns(full_description)
               EXCEPT SELECT attnum, attname, attgenerated <> '', atttypid, atttypmod, attcollation FROM pg_attribute
                      WHERE attrelid = shadow) THEN
        RAISE invalid_table_definition USING MESSAGE = format('the columns of %s are not as on the publisher', shadow);
    END IF;
END $$;

/* Moves a shadow into cdc_internal, which frees its name. */
CREATE FUNCTION cdc_internal.put_aside(shadow regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.alter_shadow(
        shadow, ARRAY['RENAME TO shadow_' || replace(gen_random_uuid()::text, '-', ''), 'SET SCHEMA cdc_internal'])
    FROM pg_class WHERE oid = shadow AND relnamespace <> 'cdc_internal'::regnamespace;
    UPDATE cdc_internal.shadows SET is_aside = true, shape = cdc_internal.shape_of(shadow) WHERE relation = shadow;
END $$;

/* Drops a shadow.  One that a user's view needs is put aside instead. */
CREATE FUNCTION cdc_internal.drop_shadow(shadow regclass) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
BEGIN
    DELETE FROM cdc_internal.shadows WHERE relation = shadow;
    DELETE FROM cdc_internal.exclusions WHERE relation = shadow;
    BEGIN
        IF EXISTS (SELECT FROM pg_class WHERE oid = shadow) THEN
            EXECUTE format('DROP TABLE %s', shadow);
        END IF;
    EXCEPTION WHEN dependent_objects_still_exist THEN
        PERFORM cdc_internal.put_aside(shadow);
    END;
END $$;

/* Makes a shadow anew, with the owner, the grants and the uses that it had. */
CREATE FUNCTION cdc_internal.replace_shadow(old regclass, full_description jsonb) RETURNS regclass
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    new regclass := cdc_internal.new_shadow();
BEGIN
    PERFORM cdc_internal.shape_shadow(new, full_description);
    PERFORM cdc_internal.alter_shadow(
        new, ARRAY(SELECT 'OWNER TO ' || relowner::regrole::text FROM pg_class WHERE oid = old));
    EXECUTE coalesce((
        SELECT string_agg(format('GRANT SELECT %s ON %s TO %s', '(' || quote_ident(attname) || ')', new,
                                 CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END), '; ')
        FROM (SELECT NULL, relacl FROM pg_class WHERE oid = old
              UNION ALL SELECT attname, o.attacl FROM pg_attribute o JOIN pg_attribute n USING (attname)
                        WHERE (o.attrelid, n.attrelid) = (old, new) AND NOT o.attisdropped) held(attname, acl),
             aclexplode(acl)
        WHERE privilege_type = 'SELECT'), '');
    UPDATE cdc_internal.shadows SET relation = new, is_aside = true WHERE relation = old;
    UPDATE cdc_internal.sources SET relation = new, watched = ARRAY[new] WHERE relation = old;
    UPDATE cdc_internal.leaves SET relation = new WHERE relation = old;
    UPDATE cdc_internal.exclusions SET relation = new WHERE relation = old;
    PERFORM cdc_internal.drop_shadow(old);
    RETURN new;
END $$;

/* Gives a locked shadow a full description, and returns it, or the one that has had to take its place. */
CREATE FUNCTION cdc_internal.update_shadow(shadow regclass, new jsonb) RETURNS regclass
LANGUAGE plpgsql AS $$
BEGIN
    BEGIN
        -- Its owner can have added to it while capture waited for a restart.
        PERFORM cdc_internal.refuse_shadow_change(shadow::text) FROM cdc_internal.shadows
        WHERE relation = shadow AND shape <> cdc_internal.shape_of(shadow);
        PERFORM cdc_internal.shape_shadow(shadow, new);
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR feature_not_supported OR dependent_objects_still_exist
                   OR program_limit_exceeded THEN
        shadow := cdc_internal.replace_shadow(shadow, new);
    END;
    UPDATE cdc_internal.shadows
    SET origin = (new->>'relation')::oid, serial = (new->'serial')::bigint,
        full_description = cdc_internal.localize(new), shape = cdc_internal.shape_of(shadow),
        early_description = CASE WHEN early_description->'serial' > new->'serial' THEN early_description END
    WHERE relation = shadow;
    PERFORM cdc_internal.put_aside(shadow) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = shadow
      AND (nspname, relname) <> ((new#>>'{description,schema}')::name, (new#>>'{description,name}')::name);
    RETURN shadow;
END $$;
