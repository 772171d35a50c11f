-- Objects that belong to a table or a domain.  An implied one comes with that, like a partition's share of an index.
parts(class, id, number, kind, name, definition, whole, is_implied) AS (
    SELECT 'pg_class'::regclass, attrelid, attnum::integer, 'column', name,
           concat(format_type(atttypid, atttypmod), ' ', attcollation::regcollation,
                  ROW(attnotnull, attidentity, attgenerated, attstorage, attcompression,
                      nullif(attstattarget::integer, -1), attfdwoptions),
                  -- Users can set only these.  Some builds keep an option of their own, which pg_dump omits too.
                  ARRAY(SELECT option COLLATE "C" FROM unnest(attoptions) option WHERE option ~ '^n_distinct'
                        ORDER BY 1),
                  CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid, true) END),
           attrelid, true
    FROM columns LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT 'pg_attrdef', d.oid, 0, 'default', format('of %s', name), pg_get_expr(adbin, adrelid, true), adrelid, true
    FROM columns JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum) WHERE attgenerated = ''
    UNION ALL
    SELECT 'pg_constraint', c.oid, 0,
           CASE contype WHEN 'c' THEN 'check' WHEN 'p' THEN 'primary key' WHEN 'f' THEN 'foreign key' ELSE 'key' END,
           format('%I of %s', conname, o.name),
           concat(pg_get_constraintdef(c.oid, true),
                  (SELECT reloptions FROM pg_class WHERE oid = conindid AND contype <> 'f')),
           conrelid, conparentid <> 0::oid OR NOT conislocal
    FROM pg_constraint c
    JOIN objects o ON (class, id)
        = (CASE conrelid WHEN 0::oid THEN 'pg_type' ELSE 'pg_class' END::regclass, greatest(conrelid, contypid))
    WHERE contype IN ('c', 'p', 'u', 'x', 'f')
      -- A key that refers to a partitioned table has a further row for each partition.
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = c.conparentid AND conrelid = c.conrelid)
    UNION ALL
    SELECT 'pg_class', indexrelid, 0, 'index', format('%I of %s', i.relname, indrelid::regclass),
           concat(replace(pg_get_indexdef(indexrelid, 0, true), ' ON ONLY ', ' ON '),
                  indisvalid, (SELECT spcname FROM pg_tablespace WHERE oid = i.reltablespace)),
           indrelid, i.relispartition
    FROM relations r JOIN pg_index ON indrelid = r.oid JOIN pg_class i ON i.oid = indexrelid
    WHERE (indisvalid OR i.relkind = 'I')
      AND NOT EXISTS (SELECT FROM pg_constraint
                      WHERE (conrelid, conindid) = (indrelid, indexrelid) AND contype IN ('p', 'u', 'x'))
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
