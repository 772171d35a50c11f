-- All that users have made in a database is one query, of which this is the start.  parts.sql and entries.sql follow.
-- Expressions are printed pretty, which unlike the plain form is the same after a dump and a restore.
WITH schemas AS (
    SELECT oid FROM pg_namespace WHERE nspname !~ '^(pg_|(information_schema|pgcdc|cdc|cdc_internal)$)'
), of_extensions AS (
    SELECT classid, objid FROM pg_depend WHERE deptype = 'e' AND refclassid = 'pg_extension'::regclass
), relations AS (
    SELECT *, tableoid AS class FROM pg_class c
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
               WHEN relkind = 'S'
                   THEN ROW(seqtypid::regtype, seqincrement, seqmin, seqmax, seqstart, seqcache, seqcycle)::text
               WHEN relkind = 'f' THEN ROW(srvname, ftoptions)::text
               ELSE reloftype::regtype::text END,
           relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END
    FROM relations r LEFT JOIN pg_sequence ON seqrelid = r.oid
    LEFT JOIN pg_foreign_table ON ftrelid = r.oid LEFT JOIN pg_foreign_server s ON s.oid = ftserver
    UNION ALL
    SELECT 'pg_type', t.oid, typnamespace, concat(typtype, CASE typtype
               WHEN 'e' THEN ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)::text
               WHEN 'c' THEN ARRAY(
                   SELECT ROW(attname, format_type(atttypid, atttypmod), attcollation::regcollation)::text
                   FROM pg_attribute WHERE attrelid = typrelid AND NOT attisdropped ORDER BY attnum)::text
               WHEN 'd' THEN ROW(format_type(typbasetype, typtypmod), typcollation::regcollation, typnotnull,
                                 pg_get_expr(typdefaultbin, 0, true))::text
               WHEN 'r' THEN (
                   SELECT ROW(rngsubtype::regtype, rngmultitypid::regtype, rngcollation::regcollation, opcname,
                              rngcanonical, rngsubdiff)::text
                   FROM pg_range JOIN pg_opclass c ON c.oid = rngsubopc WHERE rngtypid = t.oid)
               ELSE ROW(typinput, typoutput, typreceive, typsend, typmodin, typmodout, typanalyze, typsubscript, typlen,
                        typalign, typstorage, typcategory, typdefault)::text END),
           typowner, typacl, 'T'
    FROM pg_type t WHERE typnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_proc', p.oid, pronamespace, CASE
               WHEN prokind <> 'a' THEN pg_get_functiondef(p.oid)
               ELSE ROW(aggkind, aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn, aggmtransfn,
                        aggminvtransfn, aggmfinalfn, aggfinalextra, aggfinalmodify, aggsortop::regoperator,
                        aggtranstype::regtype, agginitval, aggminitval, proparallel)::text END,
           proowner, proacl, 'f'
    FROM pg_proc p LEFT JOIN pg_aggregate ON aggfnoid::oid = p.oid
    WHERE pronamespace IN (TABLE schemas) AND (p.tableoid, p.oid) NOT IN (TABLE of_extensions)
    UNION ALL
    SELECT 'pg_operator', oid, oprnamespace,
           ROW(oprcode::regprocedure, oprcom::regoperator, oprnegate::regoperator, oprrest,
               oprjoin, oprcanmerge, oprcanhash)::text, oprowner, NULL, NULL
    FROM pg_operator WHERE oprnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_opclass', c.oid, opcnamespace, ROW(opcintype::regtype, opckeytype::regtype, opcdefault, opfname)::text,
           opcowner, NULL, NULL
    FROM pg_opclass c JOIN pg_opfamily f ON f.oid = opcfamily
    UNION ALL
    SELECT 'pg_opfamily', f.oid, opfnamespace, ARRAY(
               SELECT ROW(amopstrategy, amopopr::regoperator, amoppurpose)::text COLLATE "C"
               FROM pg_amop WHERE amopfamily = f.oid
               UNION ALL SELECT ROW(amprocnum, amproc::regprocedure)::text FROM pg_amproc WHERE amprocfamily = f.oid
               ORDER BY 1)::text, opfowner, NULL, NULL
    FROM pg_opfamily f WHERE opfnamespace IN (TABLE schemas)
    UNION ALL
    SELECT 'pg_cast', oid, NULL, ROW(castfunc::regprocedure, castcontext, castmethod)::text, NULL, NULL, NULL
    FROM pg_cast
    UNION ALL
    SELECT 'pg_collation', oid, collnamespace, ROW(collprovider, collisdeterministic, collcollate, collctype,
               coalesce(fields->>'colllocale', fields->>'colliculocale'), fields->>'collicurules')::text,
           collowner, NULL, NULL
    FROM pg_collation c, to_jsonb(c) fields WHERE collnamespace IN (TABLE schemas)  -- each version has only some fields
    UNION ALL
    SELECT 'pg_conversion', oid, connamespace, ROW(conforencoding, contoencoding, conproc, condefault)::text,
           conowner, NULL, NULL
    FROM pg_conversion
    UNION ALL
    SELECT 'pg_statistic_ext', s.oid, stxnamespace,
           ROW(pg_get_statisticsobjdef(s.oid), nullif(stxstattarget::integer, -1))::text, stxowner, NULL, NULL
    FROM pg_statistic_ext s JOIN relations r ON r.oid = stxrelid
    UNION ALL
    SELECT 'pg_ts_parser', oid, prsnamespace, ROW(prsstart, prstoken, prsend, prsheadline, prslextype)::text,
           NULL, NULL, NULL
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
    SELECT 'pg_language', oid, NULL,
           ROW(lanpltrusted, lanplcallfoid::regproc, laninline::regproc, lanvalidator::regproc)::text,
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
    SELECT 'pg_event_trigger', e.oid, pronamespace, ROW(evtevent, evtfoid::regproc, evtenabled, evttags)::text,
           evtowner, NULL, NULL
    FROM pg_event_trigger e JOIN pg_proc p ON p.oid = evtfoid
    UNION ALL
    SELECT 'pg_publication', p.oid, NULL,
           ROW(puballtables, pubinsert, pubupdate, pubdelete, pubtruncate, pubviaroot, ARRAY(
               SELECT ROW(prrelid::regclass, pg_get_expr(prqual, prrelid, true), ARRAY(
                          SELECT attname FROM pg_attribute
                          WHERE attrelid = prrelid AND attnum = ANY (prattrs::smallint[])
                          ORDER BY 1))::text COLLATE "C"
               FROM pg_publication_rel WHERE prpubid = p.oid
               UNION ALL SELECT pnnspid::regnamespace::text FROM pg_publication_namespace WHERE pnpubid = p.oid
               ORDER BY 1))::text, pubowner, NULL, NULL
    FROM pg_publication p WHERE pubname NOT IN ('pg_cdc', 'pg_cdc_parents')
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
