-- The objects and their properties, as mod.rs reads them.  $1 gives, by OID, the replica identity that a table had
-- before we set it to FULL.  $2 is whether both ends are of one version.

-- What may be granted on.  PostgreSQL's own objects and an extension's count once their grants have been changed.
secured(name, acl, owner, privileges, class, id) AS (
    SELECT CASE WHEN class = 'pg_class'::regclass THEN name ELSE format('%s %s', kind, name) END,
           acl, owner, privileges, class, id
    FROM objects WHERE privileges IS NOT NULL OR acl IS NOT NULL
    UNION ALL
    SELECT name, attacl, relowner, NULL, NULL, NULL FROM columns WHERE attacl <> '{}'
    UNION ALL
    SELECT format('%s %s', o.type, o.identity), acl, owner, NULL, NULL, NULL
    FROM (SELECT tableoid, oid, pronamespace, proacl, proowner FROM pg_proc
          UNION ALL SELECT tableoid, oid, relnamespace, relacl, relowner FROM pg_class)
         given(class, id, schema, acl, owner)
    LEFT JOIN pg_init_privs ON (classoid, objoid, objsubid) = (class, id, 0), pg_identify_object(class, id, 0) o
    WHERE acl IS NOT NULL AND acl IS DISTINCT FROM initprivs
      AND (given.schema = 'pg_catalog'::regnamespace::oid
           OR given.schema IN (TABLE schemas) AND (class, id) IN (TABLE of_extensions))
),

-- An implied entry is not worth a line of its own where the object "whole" is missing too.
entries(kind, name, definition, whole_class, whole, is_implied) AS (
    SELECT kind, name, definition, NULL::regclass, NULL::oid, false
    FROM objects WHERE class <> 'pg_default_acl'::regclass
    UNION ALL
    SELECT kind, name, definition, 'pg_class', whole, is_implied FROM parts
    UNION ALL
    SELECT 'owner', format('of %s %s', kind, name), owner::regrole::text, class, id, true
    FROM objects WHERE owner IS NOT NULL AND class <> 'pg_default_acl'::regclass
    UNION ALL
    SELECT 'grants', format('on %s', name), granted, class, id, acl IS NULL
    FROM secured, LATERAL (
        SELECT ARRAY(
            SELECT concat_ws(' ', CASE grantee WHEN owner THEN 'its owner' ELSE grantee::regrole::text END,
                             privilege_type, is_grantable) COLLATE "C"
            FROM aclexplode(nullif(coalesce(acl, acldefault(privileges::"char", owner)), '{}'))
            -- Before 17 there is no such privilege, and GRANT ALL must compare equal.
            WHERE privilege_type <> 'MAINTAIN' OR $2::boolean GROUP BY 1 ORDER BY 1)::text) listed(granted)
    UNION ALL
    SELECT aspect, format('of %s', r.oid::regclass), value, 'pg_class', r.oid, is_implied OR value IS NULL
    FROM relations r, LATERAL (VALUES
        ('column order', true, to_json(ARRAY(
            SELECT attname FROM pg_attribute WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped
            ORDER BY attnum))::text),
        ('partitioning', true, pg_get_partkeydef(r.oid)),
        ('parents', true, (
            SELECT concat(string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno),
                          ' ' || pg_get_expr(relpartbound, r.oid))
            FROM pg_inherits WHERE inhrelid = r.oid)),
        ('row security', false,
            CASE WHEN relrowsecurity OR relforcerowsecurity THEN ROW(relrowsecurity, relforcerowsecurity)::text END),
        ('replica identity', false, CASE WHEN relkind IN ('r', 'p')
            THEN nullif(coalesce($1::jsonb->>r.oid::text, relreplident::text), 'd') END),
        ('clustering', false, (
            SELECT relname::text FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = r.oid AND indisclustered)),
        ('owning column', true, (
            SELECT format('%s.%I', attrelid::regclass, attname)
            FROM pg_depend JOIN pg_attribute ON (refclassid, refobjid, refobjsubid) = (r.class, attrelid, attnum)
            WHERE (classid, objid) = (r.class, r.oid) AND relkind = 'S' AND deptype IN ('a', 'i'))),
        ('options', true, concat_ws(', ',
            nullif(relpersistence, 'p'),
            (SELECT amname FROM pg_am WHERE oid = relam AND amname <> 'heap'),
            (SELECT spcname FROM pg_tablespace WHERE oid = reltablespace),
            (SELECT string_agg(option, ', ' ORDER BY option COLLATE "C") FROM (
                 SELECT unnest(r.reloptions)
                 UNION ALL SELECT format('toast.%s', unnest(reloptions)) FROM pg_class WHERE oid = r.reltoastrelid
             ) options(option))))
    ) aspects(aspect, is_implied, value)
    WHERE value IS NOT NULL OR relkind IN ('r', 'p')
    UNION ALL
    SELECT remark, format('on %s %s', kind, name), text, NULL, NULL, false
    FROM (SELECT classoid, objoid, objsubid, 'comment', description FROM pg_description
          UNION ALL SELECT classoid, objoid, objsubid, format('security label of %s', provider), label FROM pg_seclabel
    ) remarks(class, id, number, remark, text)
    JOIN (SELECT class::oid, id, 0, kind, name FROM objects WHERE class <> 'pg_extension'::regclass
          UNION ALL SELECT class::oid, id, number, kind, name FROM parts)
         named(class, id, number, kind, name) USING (class, id, number)
    WHERE text <> 'standard public schema'
    UNION ALL
    SELECT 'setting', concat(split_part(setting, '=', 1),
                             CASE WHEN setrole <> 0::oid THEN format(' for role %s', setrole::regrole) END),
           setting, NULL, NULL, false
    FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting
    WHERE datname = current_database()
    UNION ALL
    SELECT 'locale', 'of the database', replace(lower(concat_ws(' ', encoding, datcollate, datctype, datlocprovider,
               fields->>'daticulocale', fields->>'datlocale', fields->>'daticurules')), '-', ''), NULL, NULL, false
    FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()
)
SELECT coalesce(json_agg(json_build_object(
           'kind', e.kind, 'name', e.name, 'definition', coalesce(e.definition, ''),
           'whole', CASE WHEN o.id IS NOT NULL THEN json_build_array(o.kind, o.name) END,
           'is_implied', is_implied)), '[]')
FROM entries e LEFT JOIN objects o ON (o.class, o.id) = (whole_class, whole)
