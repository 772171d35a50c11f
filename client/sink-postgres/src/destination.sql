-- The table named by $1, as destination.rs reads it.  No row where there is none.
SELECT json_build_object(
    'oid', c.oid::bigint,
    'is_partitioned', c.relkind = 'p',
    'is_logged', c.relkind IN ('r', 'p') AND NOT EXISTS (
        SELECT FROM pg_class
        WHERE oid = ANY (c.oid || CASE WHEN c.relkind = 'p'
                                       THEN ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)) END)
          AND relkind <> 'p' AND (relkind, relpersistence) <> ('r', 'p')),
    'stamp', {stamp},
    'owner', {owner},
    'has_rules', c.relhasrules,
    'columns', ARRAY(
        SELECT json_build_object(
            'name', a.attname,
            'type', format_type(a.atttypid, a.atttypmod),
            'base_type', format_type(base.oid, -1),
            'base_oid', base.oid::bigint,
            'is_recast', EXISTS (SELECT FROM pg_cast WHERE (castsource, casttarget) = ('varchar'::regtype, base.oid)
                                                       AND castmethod = 'f' AND oid >= 16384),
            'has_untrusted_type', (SELECT NOT pg_has_role(typowner, session_user, 'USAGE') AND typtype <> 'd'
                                   FROM pg_type WHERE oid = a.atttypid AND oid >= 16384) IS TRUE,
            'has_untrusted_base', (SELECT NOT pg_has_role(typowner, session_user, 'USAGE')
                                   FROM pg_type WHERE oid = base.oid AND oid >= 16384) IS TRUE,
            'is_generated', a.attgenerated <> '',
            'is_identity', a.attidentity <> '',
            'is_identity_always', a.attidentity = 'a',
            'equality_schema', (
                SELECT n.nspname
                FROM pg_opclass class
                JOIN pg_am am ON am.oid = class.opcmethod AND am.amname = 'btree'
                JOIN pg_amop member ON member.amopfamily = class.opcfamily AND member.amopstrategy = 3
                                   AND member.amoplefttype = class.opcintype AND member.amoprighttype = class.opcintype
                JOIN pg_operator o ON o.oid = member.amopopr AND o.oprname = '='
                JOIN pg_namespace n ON n.oid = o.oprnamespace
                WHERE class.opcdefault
                  AND class.opcintype = CASE base.oid WHEN 'varchar'::regtype THEN 'text'::regtype ELSE base.oid END))
        FROM pg_attribute a,
             LATERAL (WITH RECURSIVE chain AS (
                          SELECT oid, typbasetype FROM pg_type WHERE oid = a.atttypid
                          UNION ALL
                          SELECT t.oid, t.typbasetype FROM pg_type t JOIN chain ON t.oid = chain.typbasetype)
                      SELECT oid FROM chain WHERE typbasetype = 0) base
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        ORDER BY a.attnum))
FROM pg_class c
WHERE c.oid = to_regclass($1)
