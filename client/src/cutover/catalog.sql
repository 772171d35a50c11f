-- All that users have made in this database, as catalog.rs reads it.  The same query runs on both ends.
-- $1 gives, by OID, the replica identity that a table had before we set it to FULL.  $2 is whether both ends are of
-- one version.  Expressions are printed pretty, which unlike the plain form is the same after a dump and a restore.
WITH schemas AS (
    SELECT oid FROM pg_namespace WHERE nspname !~ '^(pg_|(information_schema|pgcdc|cdc|cdc_internal)$)'
), of_extensions AS (
    SELECT classid, objid FROM pg_depend WHERE deptype = 'e' AND refclassid = 'pg_extension'::regclass
), relations AS (
    SELECT * FROM pg_class c
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relnamespace IN (TABLE schemas)
      AND (c.tableoid, oid) NOT IN (TABLE of_extensions)
), columns AS (
    SELECT a.*, format('%s.%I', attrelid::regclass, attname) AS name, relispartition, relowner
    FROM relations r JOIN pg_attribute a ON attrelid = r.oid WHERE attnum > 0 AND NOT attisdropped AND relkind <> 'S'
),

-- Objects that stand by themselves.  "privileges" is the type of object that acldefault() knows it by.
candidates(class, id, schema, definition, owner, acl, privileges) AS (
    SELECT 'pg_namespace'::regclass, oid, oid, NULL::text, nspowner, nspacl, 'n' FROM pg_namespace
    UNION ALL
    SELECT 'pg_extension', oid, NULL, ROW(extnamespace::regnamespace, extversion)::text, NULL, NULL, NULL
    FROM pg_extension WHERE extname NOT IN ('pg_cdc', 'pg_cdc_sqlserver')
    UNION ALL
    SELECT 'pg_class', r.oid, relnamespace, CASE
               WHEN relkind IN ('v', 'm') THEN concat(pg_get_viewdef(r.oid, true), relispopulated)
               WHEN relkind = 'S' THEN ROW(seqtypid::regtype, seqincrement, seqmin, seqmax, seqstart, seqcache, seqcycle)::text
               WHEN relkind = 'f' THEN ROW(srvname, ftoptions)::text
               ELSE reloftype::regtype::text END,
           relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END
    FROM relations r LEFT JOIN pg_sequence ON seqrelid = r.oid
    LEFT JOIN pg_foreign_table ON ftrelid = r.oid LEFT JOIN pg_foreign_server s ON s.oid = ftserver
    UNION ALL
    SELECT 'pg_type', t.oid, typnamespace, concat(typtype, CASE typtype
               WHEN 'e' THEN ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)::text
               WHEN 'c' THEN ARRAY(SELECT ROW(attname, format_type(atttypid, atttypmod), attcollation::regcollation)::text
                                   FROM pg_attribute WHERE attrelid = typrelid AND NOT attisdropped ORDER BY attnum)::text
               WHEN 'd' THEN ROW(format_type(typbasetype, typtypmod), typcollation::regcollation, typnotnull,
                                 pg_get_expr(typdefaultbin, 0, true))::text
               WHEN 'r' THEN (SELECT ROW(rngsubtype::regtype, rngmultitypid::regtype, rngcollation::regcollation, opcname,
                                         rngcanonical, rngsubdiff)::text
                              FROM pg_range JOIN pg_opclass c ON c.oid = rngsubopc WHERE rngtypid = t.oid)
               ELSE ROW(typinput, typoutput, typreceive, typsend, typmodin, typmodout, typanalyze, typsubscript, typlen,
                        typalign, typstorage, typcategory, typdefault)::text END),
           typowner, typacl, 'T'
    FROM pg_type t WHERE typnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_proc', p.oid, pronamespace, CASE
               WHEN prokind <> 'a' THEN pg_get_functiondef(p.oid)
               ELSE ROW(aggkind, aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn, aggmtransfn, aggminvtransfn,
                        aggmfinalfn, aggfinalextra, aggfinalmodify, aggsortop::regoperator, aggtranstype::regtype, agginitval,
                        aggminitval, proparallel)::text END,
           proowner, proacl, 'f'
    FROM pg_proc p LEFT JOIN pg_aggregate ON aggfnoid::oid = p.oid
    WHERE pronamespace IN (TABLE schemas) AND (p.tableoid, p.oid) NOT IN (TABLE of_extensions)
    UNION ALL
    SELECT 'pg_operator', oid, oprnamespace, ROW(oprcode::regprocedure, oprcom::regoperator, oprnegate::regoperator, oprrest,
                                                 oprjoin, oprcanmerge, oprcanhash)::text, oprowner, NULL, NULL
    FROM pg_operator WHERE oprnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_opclass', c.oid, opcnamespace, ROW(opcintype::regtype, opckeytype::regtype, opcdefault, opfname)::text,
           opcowner, NULL, NULL
    FROM pg_opclass c JOIN pg_opfamily f ON f.oid = opcfamily
    UNION ALL
    SELECT 'pg_opfamily', f.oid, opfnamespace, ARRAY(
               SELECT ROW(amopstrategy, amopopr::regoperator, amoppurpose)::text COLLATE "C" FROM pg_amop WHERE amopfamily = f.oid
               UNION ALL SELECT ROW(amprocnum, amproc::regprocedure)::text FROM pg_amproc WHERE amprocfamily = f.oid
               ORDER BY 1)::text, opfowner, NULL, NULL
    FROM pg_opfamily f WHERE opfnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_cast', oid, NULL, ROW(castfunc::regprocedure, castcontext, castmethod)::text, NULL, NULL, NULL FROM pg_cast
    UNION ALL
    SELECT 'pg_collation', oid, collnamespace, ROW(collprovider, collisdeterministic, collcollate, collctype,
               coalesce(fields->>'colllocale', fields->>'colliculocale'), fields->>'collicurules')::text, collowner, NULL, NULL
    FROM pg_collation c, to_jsonb(c) fields WHERE collnamespace IN (TABLE schemas)  -- each version has only some fields
    UNION ALL
    SELECT 'pg_conversion', oid, connamespace, ROW(conforencoding, contoencoding, conproc, condefault)::text, conowner, NULL, NULL
    FROM pg_conversion
    UNION ALL
    SELECT 'pg_statistic_ext', s.oid, stxnamespace,
           ROW(pg_get_statisticsobjdef(s.oid), nullif(stxstattarget::integer, -1))::text, stxowner, NULL, NULL
    FROM pg_statistic_ext s JOIN relations r ON r.oid = stxrelid
    UNION ALL
    SELECT 'pg_ts_parser', oid, prsnamespace, ROW(prsstart, prstoken, prsend, prsheadline, prslextype)::text, NULL, NULL, NULL
    FROM pg_ts_parser
    UNION ALL
    SELECT 'pg_ts_template', oid, tmplnamespace, ROW(tmplinit, tmpllexize)::text, NULL, NULL, NULL FROM pg_ts_template
    UNION ALL
    SELECT 'pg_ts_dict', d.oid, dictnamespace, ROW(tmplname, dictinitoption)::text, dictowner, NULL, NULL
    FROM pg_ts_dict d JOIN pg_ts_template t ON t.oid = dicttemplate
    UNION ALL
    SELECT 'pg_ts_config', c.oid, cfgnamespace, ROW(prsname, ARRAY(
               SELECT ROW(maptokentype, mapdict::regdictionary) FROM pg_ts_config_map WHERE mapcfg = c.oid
               ORDER BY maptokentype, mapseqno))::text, cfgowner, NULL, NULL
    FROM pg_ts_config c JOIN pg_ts_parser p ON p.oid = cfgparser WHERE cfgnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_language', oid, NULL, ROW(lanpltrusted, lanplcallfoid::regproc, laninline::regproc, lanvalidator::regproc)::text,
           lanowner, lanacl, 'l' FROM pg_language
    UNION ALL
    SELECT 'pg_transform', oid, NULL, ROW(trffromsql, trftosql)::text, NULL, NULL, NULL FROM pg_transform
    UNION ALL
    SELECT 'pg_am', oid, NULL, ROW(amtype, amhandler)::text, NULL, NULL, NULL FROM pg_am
    UNION ALL
    SELECT 'pg_foreign_data_wrapper', oid, NULL, ROW(fdwhandler::regproc, fdwvalidator::regproc, fdwoptions)::text,
           fdwowner, fdwacl, 'F' FROM pg_foreign_data_wrapper
    UNION ALL
    SELECT 'pg_foreign_server', s.oid, NULL, ROW(fdwname, srvtype, srvversion, srvoptions)::text, srvowner, srvacl, 'S'
    FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw
    UNION ALL
    -- Its options hold a password, so they stay where they are.
    SELECT 'pg_user_mapping', umid, NULL, NULL, NULL, NULL, NULL FROM pg_user_mappings
    UNION ALL
    SELECT 'pg_event_trigger', e.oid, pronamespace, ROW(evtevent, evtfoid::regproc, evtenabled, evttags)::text, evtowner, NULL, NULL
    FROM pg_event_trigger e JOIN pg_proc p ON p.oid = evtfoid
    UNION ALL
    SELECT 'pg_publication', p.oid, NULL, ROW(puballtables, pubinsert, pubupdate, pubdelete, pubtruncate, pubviaroot, ARRAY(
               SELECT ROW(prrelid::regclass, pg_get_expr(prqual, prrelid, true), ARRAY(
                          SELECT attname FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs::smallint[])
                          ORDER BY 1))::text COLLATE "C"
               FROM pg_publication_rel WHERE prpubid = p.oid
               UNION ALL SELECT pnnspid::regnamespace::text FROM pg_publication_namespace WHERE pnpubid = p.oid
               ORDER BY 1))::text, pubowner, NULL, NULL
    FROM pg_publication p WHERE pubname <> 'pg_cdc'
    UNION ALL
    SELECT 'pg_subscription', oid, NULL, subpublications::text, subowner, NULL, NULL
    FROM pg_subscription WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())
    UNION ALL
    SELECT 'pg_default_acl', oid, nullif(defaclnamespace, 0::oid), NULL, defaclrole, defaclacl, NULL FROM pg_default_acl
), objects AS (
    SELECT c.*, o.type AS kind, o.identity AS name FROM candidates c, pg_identify_object(class, id, 0) o
    WHERE (id >= 16384::oid OR class = 'pg_namespace'::regclass)  -- initdb's are below
      AND (c.schema IS NULL OR c.schema IN (TABLE schemas)) AND (class::oid, id) NOT IN (TABLE of_extensions)
      -- Some are made along with another: an array type, a row type, a range's constructors.
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, objsubid, deptype) = (class::oid, id, 0, 'i')
                                              AND class <> 'pg_class'::regclass)
),

-- Objects that belong to a table or a domain.  One that is implied comes with that, as a partition's share of an index does.
parts(class, id, number, kind, name, definition, whole, is_implied) AS (
    SELECT 'pg_class'::regclass, attrelid, attnum::integer, 'column', name,
           ROW(format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull, attidentity, attgenerated,
               attstorage, attcompression, nullif(attstattarget::integer, -1), attfdwoptions,
               -- Users can set only these options.  Some builds keep a version of their own there, which pg_dump omits too.
               ARRAY(SELECT option COLLATE "C" FROM unnest(attoptions) option WHERE option ~ '^n_distinct' ORDER BY 1),
               CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid, true) END)::text, attrelid, true
    FROM columns LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT 'pg_attrdef', d.oid, 0, 'default', format('of %s', name), pg_get_expr(adbin, adrelid, true), adrelid, true
    FROM columns JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum) WHERE attgenerated = ''
    UNION ALL
    SELECT 'pg_constraint', c.oid, 0,
           CASE contype WHEN 'c' THEN 'check' WHEN 'p' THEN 'primary key' WHEN 'f' THEN 'foreign key' ELSE 'key' END,
           format('%I of %s', conname, o.name),
           concat(pg_get_constraintdef(c.oid, true), (SELECT reloptions FROM pg_class WHERE oid = conindid AND contype <> 'f')),
           conrelid, conparentid <> 0::oid OR NOT conislocal
    FROM pg_constraint c
    JOIN objects o ON (class, id) = (CASE conrelid WHEN 0::oid THEN 'pg_type' ELSE 'pg_class' END::regclass, greatest(conrelid, contypid))
    WHERE contype IN ('c', 'p', 'u', 'x', 'f')
      -- A key that refers to a partitioned table has a further row for each partition.
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = c.conparentid AND conrelid = c.conrelid)
    UNION ALL
    SELECT 'pg_class', indexrelid, 0, 'index', format('%I of %s', i.relname, indrelid::regclass),
           concat(replace(pg_get_indexdef(indexrelid, 0, true), ' ON ONLY ', ' ON '), CASE WHEN NOT indisvalid THEN ' INVALID' END),
           indrelid, i.relispartition
    FROM relations r JOIN pg_index ON indrelid = r.oid JOIN pg_class i ON i.oid = indexrelid
    WHERE (indisvalid OR i.relkind = 'I')
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, conindid) = (indrelid, indexrelid) AND contype IN ('p', 'u', 'x'))
    UNION ALL
    SELECT 'pg_trigger', t.oid, 0, 'trigger', format('%I on %s', tgname, tgrelid::regclass),
           concat(pg_get_triggerdef(t.oid, true), tgenabled), tgrelid, tgparentid <> 0::oid
    FROM relations r JOIN pg_trigger t ON tgrelid = r.oid JOIN pg_proc p ON p.oid = tgfoid
    WHERE NOT tgisinternal AND (pronamespace IN (TABLE schemas) OR pronamespace = 'pg_catalog'::regnamespace::oid)
    UNION ALL
    SELECT 'pg_rewrite', w.oid, 0, 'rule', format('%I on %s', rulename, ev_class::regclass),
           concat(pg_get_ruledef(w.oid, true), ev_enabled), ev_class, false
    FROM relations r JOIN pg_rewrite w ON ev_class = r.oid WHERE rulename <> '_RETURN'
    UNION ALL
    SELECT 'pg_policy', p.oid, 0, 'policy', format('%I on %s', polname, polrelid::regclass),
           format('%s %s USING (%s) WITH CHECK (%s) TO %s', polcmd, polpermissive,
                  pg_get_expr(polqual, polrelid, true), pg_get_expr(polwithcheck, polrelid, true),
                  ARRAY(SELECT role::regrole::text COLLATE "C" FROM unnest(polroles) role ORDER BY 1)), polrelid, false
    FROM pg_policy p JOIN pg_class r ON r.oid = polrelid WHERE relnamespace IN (TABLE schemas)
),

-- What may be granted on.  PostgreSQL's own objects and an extension's count once they have other grants than they came with.
secured(name, acl, owner, privileges, class, id) AS (
    SELECT CASE WHEN class = 'pg_class'::regclass THEN name ELSE format('%s %s', kind, name) END, acl, owner, privileges, class, id
    FROM objects WHERE privileges IS NOT NULL OR acl IS NOT NULL
    UNION ALL
    SELECT name, attacl, relowner, NULL, NULL, NULL FROM columns WHERE attacl <> '{}'
    UNION ALL
    SELECT format('%s %s', o.type, o.identity), acl, owner, NULL, NULL, NULL
    FROM (SELECT tableoid, oid, pronamespace, proacl, proowner FROM pg_proc
          UNION ALL SELECT tableoid, oid, relnamespace, relacl, relowner FROM pg_class) given(class, id, schema, acl, owner)
    LEFT JOIN pg_init_privs ON (classoid, objoid, objsubid) = (class, id, 0), pg_identify_object(class, id, 0) o
    WHERE acl IS NOT NULL AND acl IS DISTINCT FROM initprivs
      AND (given.schema = 'pg_catalog'::regnamespace::oid OR given.schema IN (TABLE schemas) AND (class, id) IN (TABLE of_extensions))
),

-- An implied entry is not worth a line of its own where the object "whole" is missing too.
entries(kind, name, definition, whole_class, whole, is_implied) AS (
    SELECT kind, name, definition, NULL::regclass, NULL::oid, false FROM objects WHERE class <> 'pg_default_acl'::regclass
    UNION ALL
    SELECT kind, name, definition, 'pg_class', whole, is_implied FROM parts
    UNION ALL
    SELECT 'owner', format('of %s %s', kind, name), owner::regrole::text, class, id, true
    FROM objects WHERE owner IS NOT NULL AND class <> 'pg_default_acl'::regclass
    UNION ALL
    SELECT 'grants', format('on %s', name), granted, class, id, acl IS NULL
    FROM secured, LATERAL (
        SELECT ARRAY(
            SELECT concat_ws(' ', CASE grantee WHEN owner THEN 'its owner' ELSE grantee::regrole::text END, privilege_type,
                             is_grantable) COLLATE "C"
            FROM aclexplode(nullif(coalesce(acl, acldefault(privileges::"char", owner)), '{}'))
            -- Before 17 there is no such privilege, and GRANT ALL must compare equal.
            WHERE privilege_type <> 'MAINTAIN' OR $2::boolean GROUP BY 1 ORDER BY 1)::text) listed(granted)
    UNION ALL
    SELECT aspect, format('of %s', r.oid::regclass), value, 'pg_class', r.oid, is_implied OR value IS NULL
    FROM relations r, LATERAL (VALUES
        ('column order', to_json(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped
                                       ORDER BY attnum))::text, true),
        ('partitioning', pg_get_partkeydef(r.oid), true),
        ('parents', (SELECT concat(string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno), pg_get_expr(relpartbound, r.oid))
                     FROM pg_inherits WHERE inhrelid = r.oid), true),
        ('row security', CASE WHEN relrowsecurity OR relforcerowsecurity THEN ROW(relrowsecurity, relforcerowsecurity)::text END, false),
        ('replica identity', CASE WHEN relkind IN ('r', 'p') THEN nullif(coalesce($1::jsonb->>r.oid::text, relreplident::text), 'd') END, false),
        ('clustering', (SELECT relname::text FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = r.oid AND indisclustered), false),
        ('owning column', (SELECT format('%s.%I', attrelid::regclass, attname)
                           FROM pg_depend JOIN pg_attribute ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
                           WHERE (classid, objid) = ('pg_class'::regclass, r.oid) AND relkind = 'S' AND deptype IN ('a', 'i')), true),
        ('options', concat_ws(', ', nullif(relpersistence, 'p'), (SELECT amname FROM pg_am WHERE oid = relam AND amname <> 'heap'),
                              (SELECT spcname FROM pg_tablespace WHERE oid = reltablespace),
                              (SELECT string_agg(option, ', ' ORDER BY option COLLATE "C")
                               FROM (SELECT unnest(r.reloptions)
                                     UNION ALL SELECT format('toast.%s', unnest(reloptions)) FROM pg_class WHERE oid = r.reltoastrelid
                               ) options(option))), true)
    ) aspects(aspect, value, is_implied)
    WHERE value IS NOT NULL OR relkind IN ('r', 'p')
    UNION ALL
    SELECT remark, format('on %s %s', kind, name), text, NULL, NULL, false
    FROM (SELECT classoid, objoid, objsubid, 'comment', description FROM pg_description
          UNION ALL SELECT classoid, objoid, objsubid, format('security label of %s', provider), label FROM pg_seclabel
    ) remarks(class, id, number, remark, text)
    JOIN (SELECT class::oid, id, 0, kind, name FROM objects WHERE class <> 'pg_extension'::regclass
          UNION ALL SELECT class::oid, id, number, kind, name FROM parts) named(class, id, number, kind, name) USING (class, id, number)
    WHERE text <> 'standard public schema'
    UNION ALL
    SELECT 'setting', concat(split_part(setting, '=', 1), CASE WHEN setrole <> 0::oid THEN format(' for role %s', setrole::regrole) END),
           setting, NULL, NULL, false
    FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting WHERE datname = current_database()
    UNION ALL
    SELECT 'locale', 'of the database', replace(lower(concat_ws(' ', encoding, datcollate, datctype, datlocprovider,
               fields->>'daticulocale', fields->>'datlocale', fields->>'daticurules')), '-', ''), NULL, NULL, false
    FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()
)
SELECT coalesce(json_agg(json_build_object(
           'kind', e.kind, 'name', e.name, 'definition', coalesce(e.definition, ''),
           'whole', CASE WHEN o.id IS NOT NULL THEN json_build_array(o.kind, o.name) END, 'is_implied', is_implied)), '[]')
FROM entries e LEFT JOIN objects o ON (o.class, o.id) = (whole_class, whole)
