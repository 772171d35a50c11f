/* Who may do what.  Each require_ function returns, or raises an error that names what is lacking. */

/* Every batch asks this, and a function in SQL would be planned for each. */
CREATE FUNCTION cdc_internal.is_superuser(caller cdc_internal.caller) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_roles WHERE oid = caller::oid AND rolsuper);
END $$;

CREATE FUNCTION cdc_internal.require_superuser(caller cdc_internal.caller, action text) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT cdc_internal.is_superuser(caller) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('permission denied to %s', action),
            HINT = 'Only a superuser may do this.';
    END IF;
END $$;

/* A REPLICATION role can decode every table anyway, so it gains nothing from the queue. */
CREATE FUNCTION cdc_internal.is_replicator(caller cdc_internal.caller) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_roles WHERE oid = caller::oid AND (rolsuper OR rolreplication));
END $$;

CREATE FUNCTION cdc_internal.require_replicator(caller cdc_internal.caller) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT cdc_internal.is_replicator(caller) THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'permission denied for subscriptions',
            DETAIL = 'Only superusers and roles with the REPLICATION attribute may deliver or see them.',
            HINT = format('A superuser can allow it with ALTER ROLE %s REPLICATION.', caller::oid::regrole);
    END IF;
END $$;

/* Whether the caller has the rights of a role, which may have been dropped. */
CREATE FUNCTION cdc_internal.acts_as(caller cdc_internal.caller, role oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN coalesce(pg_has_role(caller::oid, role, 'USAGE'), false) OR cdc_internal.is_superuser(caller);

CREATE FUNCTION cdc_internal.require_owner(caller cdc_internal.caller, relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = relation);
BEGIN
    PERFORM cdc_internal.require_argument('source', relation);
    IF NOT cdc_internal.acts_as(caller, owner) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('must be owner of table %s', relation),
            HINT = format('Ask its owner, %s, or a superuser.', owner);
    END IF;
END $$;

CREATE FUNCTION cdc_internal.instance_named(instance_name text) RETURNS cdc_internal.instances
LANGUAGE plpgsql STABLE AS $$
DECLARE
    instance cdc_internal.instances;
BEGIN
    PERFORM cdc_internal.require_argument('capture_instance', instance_name);
    SELECT * INTO instance FROM cdc_internal.instances WHERE name = instance_name;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('capture instance "%s" does not exist', instance_name),
            HINT = 'cdc.capture_instances lists those that do, and cdc.enable_table() makes one.';
    END IF;
    RETURN instance;
END $$;

CREATE FUNCTION cdc_internal.owned_instance(caller cdc_internal.caller, instance_name text)
RETURNS cdc_internal.instances
LANGUAGE plpgsql STABLE AS $$
DECLARE
    instance cdc_internal.instances := cdc_internal.instance_named(instance_name);
    t        cdc_internal.instance_tables :=
        (SELECT t FROM cdc_internal.instance_tables t WHERE instance_id = instance.id);
BEGIN
    IF NOT cdc_internal.acts_as(caller, t.owner) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('must be owner of table %I.%I', t.schema, t.name),
            HINT = concat('Ask ', 'its owner, ' || t.owner::text || ', or ', 'a superuser.');
    END IF;
    RETURN instance;
END $$;

/* What keeps a role from reading all that an instance holds, or NULL.  A dropped column has no grants left. */
CREATE FUNCTION cdc_internal.lacking_right(reader oid, instance cdc_internal.instances) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role   pg_roles := (SELECT r FROM pg_roles r WHERE oid = reader);
    source pg_class;
BEGIN
    IF role.rolsuper THEN
        RETURN NULL;
    END IF;
    SELECT c.* INTO source FROM cdc_internal.sources s JOIN pg_class c ON c.oid = s.relation
    WHERE s.id = instance.source_id;
    RETURN CASE
        WHEN role.oid IS NULL THEN 'a role that has not been dropped'
        WHEN instance.source_id IS NULL
             AND NOT EXISTS (SELECT FROM cdc_internal.former_rights WHERE instance_id = instance.id)
            THEN 'a superuser, since the grants on its dropped table are not known'
        WHEN instance.source_id IS NULL THEN coalesce(
            (SELECT format('%s as it was granted when its table was dropped', min(privilege))
             FROM cdc_internal.former_rights
             WHERE instance_id = instance.id AND NOT (privilege = 'BYPASSRLS' AND role.rolbypassrls)
               AND NOT EXISTS (SELECT FROM unnest(roles) kept, cdc_internal.role_of(kept) r
                               WHERE r = 0::oid OR pg_has_role(reader, r, 'USAGE'))
             HAVING count(*) > 0),
            cdc_internal.lacking_gate(reader, instance.gate))
        WHEN has_schema_privilege(reader, source.relnamespace, 'USAGE') IS NOT TRUE
            THEN format('USAGE on schema %s', source.relnamespace::regnamespace)
        WHEN has_table_privilege(reader, source.oid, 'SELECT') IS NOT TRUE
             AND EXISTS (SELECT FROM cdc_internal.instance_columns c
                         LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum, a.attname) = (source.oid, c.number, c.name)
                         WHERE c.instance_id = instance.id
                           AND has_column_privilege(reader, source.oid, a.attnum, 'SELECT') IS NOT TRUE)
            THEN format('SELECT on every captured column of %s, or on the table if one has been dropped',
                        source.oid::regclass)
        WHEN source.relrowsecurity AND NOT role.rolbypassrls
             AND (source.relforcerowsecurity OR NOT pg_has_role(reader, source.relowner, 'USAGE'))
            THEN format('the right to bypass the row security of %s', source.oid::regclass)
        ELSE cdc_internal.lacking_gate(reader, instance.gate)
    END;
END $$;

CREATE FUNCTION cdc_internal.lacking_gate(reader oid, gate regrole) RETURNS text
LANGUAGE sql STABLE STRICT
RETURN CASE WHEN NOT EXISTS (SELECT FROM pg_roles WHERE oid = gate)
                THEN 'a gating role that has been dropped, until cdc.alter_capture() sets another role_name'
            WHEN NOT pg_has_role(reader, gate::oid, 'USAGE') THEN format('membership in role %s', gate) END;

CREATE FUNCTION cdc_internal.readable_instance(caller cdc_internal.caller, instance_name text)
RETURNS cdc_internal.instances
LANGUAGE plpgsql STABLE AS $$
DECLARE
    instance cdc_internal.instances := cdc_internal.instance_named(instance_name);
    lacking  text := cdc_internal.lacking_right(caller::oid, instance);
BEGIN
    IF lacking IS NOT NULL THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('permission denied for capture instance "%s"', instance_name),
            DETAIL = format('Reading it takes %s.', lacking),
            HINT = format('Have that granted to %s.', caller::oid::regrole);
    END IF;
    RETURN instance;
END $$;

/* A typed query function names its instance by id, so that it never reads another that has taken the name. */
CREATE FUNCTION cdc_internal.readable_instance(caller cdc_internal.caller, instance_id integer)
RETURNS cdc_internal.instances
LANGUAGE plpgsql STABLE AS $$
DECLARE
    instance_name text := (SELECT name FROM cdc_internal.instances WHERE id = instance_id);
BEGIN
    IF instance_name IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the capture instance of this function does not exist',
            DETAIL = 'It has been dropped, or is newer than this transaction''s snapshot.',
            HINT = 'cdc.capture_instances lists those that do.';
    END IF;
    RETURN cdc_internal.readable_instance(caller, instance_name);
END $$;

CREATE FUNCTION cdc_internal.readable_instances(caller cdc_internal.caller) RETURNS SETOF cdc_internal.instances
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM cdc_internal.instances i
    WHERE (SELECT cdc_internal.is_superuser(caller)) OR cdc_internal.lacking_right(caller::oid, i) IS NULL
$$;

CREATE FUNCTION cdc_internal.refuse_outside_writer() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(cdc_internal.caller(), format('change %s', TG_RELID::regclass));
    RETURN NULL;
END $$;

/*
 * Closes one of our tables to everyone but superusers, whatever ALTER DEFAULT PRIVILEGES says.  Members of
 * pg_write_all_data need no grant, so a trigger stops them.  Row security with no policy hides all rows from
 * pg_read_all_data, and from the database's owner, whose pg_dump needs SELECT (see extension/src/postgres/dump.rs).
 */
CREATE FUNCTION cdc_internal.protect(relation regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    kind     "char" := (SELECT relkind FROM pg_class WHERE oid = relation);
    grantees text := (SELECT string_agg(DISTINCT ', ' || grantee::regrole::text, '')
                      FROM pg_class, aclexplode(relacl) WHERE oid = relation AND grantee NOT IN (0, relowner));
BEGIN
    EXECUTE format('REVOKE ALL ON %s FROM PUBLIC%s', relation, grantees);
    IF kind = 'r' THEN
        EXECUTE format('CREATE OR REPLACE TRIGGER refuse_outside_writer BEFORE INSERT OR UPDATE OR DELETE ON %s '
                       'EXECUTE FUNCTION cdc_internal.refuse_outside_writer()', relation);
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER refuse_outside_writer, ENABLE ROW LEVEL SECURITY',
                       relation);
    END IF;
    IF kind <> 'v' THEN
        EXECUTE format('GRANT SELECT ON %s TO pg_database_owner', relation);
    END IF;
    -- pg_dump would warn of this among an extension's initial privileges.
    IF NOT cdc_internal.is_in_extension_script() THEN
        EXECUTE format('REVOKE ALL ON TYPE %s FROM PUBLIC', relation);
    END IF;
END $$;
