/*
 * The instances of a table that has been dropped.  They lose their source and end in a marker, and can be read until
 * their retention is over.  Those who could read them still can: the grants that counted are kept, and are checked
 * against the memberships of the day.  They are kept as lists of roles, which unlike a grant hold up no DROP ROLE.
 */

/* The roles that an ACL gives a privilege to, with 0 for PUBLIC. */
CREATE FUNCTION cdc_internal.grantees(acl aclitem[], privilege text) RETURNS oid[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT grantee FROM aclexplode(acl) WHERE privilege_type = privilege);

/*
 * A table's owner, and what lacking_right() asks for on it, as rows of former_rights.  It reads the catalog by queries
 * alone, since the caches know nothing of a dropped table.
 */
CREATE FUNCTION cdc_internal.rights_on(relation oid, source integer) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object('owner', relowner, 'rights', ARRAY(
        SELECT DISTINCT jsonb_build_object('instance_id', i.id, 'privilege', privilege, 'roles', roles)
        FROM cdc_internal.instances i, LATERAL (
            SELECT 'USAGE', cdc_internal.grantees(coalesce(nspacl, acldefault('n', nspowner)), 'USAGE')
                            || '{pg_read_all_data, pg_write_all_data}'::regrole[]::oid[]
            UNION ALL
            SELECT 'SELECT', cdc_internal.grantees(coalesce(relacl, acldefault('r', relowner)) || attacl, 'SELECT')
                             || 'pg_read_all_data'::regrole::oid
            FROM cdc_internal.instance_columns k
            LEFT JOIN pg_attribute ON (attrelid, attnum, attname) = (relation, number, k.name) WHERE instance_id = i.id
            UNION ALL
            SELECT 'BYPASSRLS', ARRAY(SELECT relowner WHERE NOT relforcerowsecurity)
            WHERE relrowsecurity) needed(privilege, roles)
        WHERE i.source_id = source))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = relation
$$;

/* Records who may read a source's instances.  If its table was dropped earlier, unseen, only superusers may. */
CREATE FUNCTION cdc_internal.keep_rights(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    instances integer[] := ARRAY(SELECT id FROM cdc_internal.instances WHERE source_id = source.id
                                 EXCEPT SELECT instance_id FROM cdc_internal.dropped_tables);
    kept      jsonb;
BEGIN
    IF instances = '{}' THEN
        RETURN;
    END IF;
    kept := cdc_internal.run_before_drop(
        source.relation::oid, format('SELECT cdc_internal.rights_on(%s, %s)', source.relation::oid, source.id));
    INSERT INTO cdc_internal.dropped_tables (instance_id, source_id, schema, name, owner)
    SELECT unnest(instances), source.id, source.description->>'schema', source.description->>'name',
           cdc_internal.keep_role((kept->>'owner')::oid);
    INSERT INTO cdc_internal.former_rights
    SELECT instance_id, privilege, ARRAY(SELECT cdc_internal.keep_role(role) FROM unnest(roles) role)
    FROM jsonb_to_recordset(kept->'rights') AS (instance_id integer, privilege text, roles oid[]);
END $$;

/* Takes a dropped table's instances off their source, and returns the news of that for its last route. */
CREATE FUNCTION cdc_internal.close_instances(source cdc_internal.sources) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    instance cdc_internal.instances;
    news     jsonb := '[]';
BEGIN
    PERFORM cdc_internal.keep_rights(source);
    FOR instance IN UPDATE cdc_internal.instances SET source_id = NULL WHERE source_id = source.id RETURNING * LOOP
        RAISE NOTICE 'capture instance "%" keeps its history until its retention ends', instance.name
            USING HINT = format('CALL cdc.disable_table(capture_instance => %L) drops it.', instance.name);
        UPDATE cdc_internal.instance_columns
        SET type = cdc_internal.durable_type(type), fill_type = cdc_internal.durable_type(fill_type)
        WHERE instance_id = instance.id AND type <> cdc_internal.durable_type(type);
        IF FOUND THEN
            PERFORM cdc_internal.refresh_query_functions(instance.id);
        END IF;
        news := news || jsonb_build_object('id', instance.id, 'name', instance.name, 'is_drop', true,
                                           'marker', 'the table was dropped');
    END LOOP;
    RETURN news;
END $$;

/*
 * Frees a dropped table's instance name for a new instance.  A view on its functions was meant for whatever has that
 * name, so they are first bound to no instance: the view fails, and does not show a table that has gone quiet.
 */
CREATE FUNCTION cdc_internal.free_instance_name(instance cdc_internal.instances) RETURNS void
LANGUAGE plpgsql SET pg_cdc.is_own_ddl = on AS $$
DECLARE
    suffix text := format('_dropped_%s', instance.id);
    stem   text := instance.name;
BEGIN
    WHILE octet_length(stem || suffix) > 40 LOOP
        stem := left(stem, -1);
    END LOOP;
    PERFORM cdc_internal.define_functions(instance, kind, is_bound => false)
    FROM cdc_internal.kinds() kind WHERE to_regtype(cdc_internal.row_type(instance, kind)) IS NOT NULL;
    PERFORM cdc_internal.retire(instance, kind) FROM cdc_internal.kinds() kind;
    PERFORM cdc_internal.drop_retired();
    UPDATE cdc_internal.instances SET name = stem || suffix WHERE id = instance.id;
    PERFORM cdc_internal.refresh_query_functions(instance.id);
    RAISE NOTICE 'capture instance "%", whose table was dropped, is now named "%"', instance.name, stem || suffix;
END $$;

/* Drops the instances of dropped tables.  A view on their functions does not prevent it, and fails when read. */
CREATE FUNCTION cdc_internal.forget_instances(instance_ids integer[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    instance cdc_internal.instances;
BEGIN
    FOR instance IN
        DELETE FROM cdc_internal.instances WHERE id = ANY (instance_ids) AND source_id IS NULL RETURNING *
    LOOP
        PERFORM cdc_internal.retire(instance, kind) FROM cdc_internal.kinds() kind;
    END LOOP;
    IF FOUND THEN
        PERFORM cdc_internal.drop_retired();
    END IF;
END $$;

/*
 * Drops a few instances of dropped tables whose retention has ended, and whose last marker no consumer holds.  It
 * returns true if there may be more.
 */
CREATE FUNCTION cdc_internal.expire_dropped_tables() RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
    at_once constant integer := 10;
    due     integer[] := ARRAY(
        SELECT i.id FROM cdc_internal.dropped_tables JOIN cdc_internal.instances i ON i.id = instance_id
        JOIN cdc_internal.low_marks m USING (instance_id)
        WHERE cdc_internal.exceeds(now() - dropped_at, retention)
          AND NOT EXISTS (SELECT FROM cdc_internal.markers WHERE instance_id = i.id AND lsn >= m.expired_lsn)
          AND NOT EXISTS (SELECT FROM cdc_internal.routes WHERE source_id = dropped_tables.source_id)
        LIMIT at_once FOR UPDATE OF i SKIP LOCKED);
BEGIN
    PERFORM cdc_internal.forget_instances(due);
    RETURN cardinality(due) = at_once;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;
