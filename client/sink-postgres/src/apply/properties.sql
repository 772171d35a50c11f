-- For each table whose name is in the JSON array $1, in that order, what properties.rs reads.
SELECT json_agg(json_build_object(
    'is_observed',
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (tree) AND tgenabled IN ('A', 'R'))
        OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = ANY (tree) AND ev_enabled IN ('A', 'R'))
        OR EXISTS (SELECT FROM pg_publication WHERE puballtables)
        OR EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                   WHERE prrelid = ANY (family) AND pubname <> 'pg_cdc')
        OR EXISTS (SELECT FROM pg_publication_namespace
                   WHERE pnnspid = ANY (ARRAY(SELECT relnamespace FROM pg_class WHERE oid = ANY (family)))),
    'is_decoded', EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY (family)),
    -- Expressions whose result may depend on when they run: a default with its column, and a check with none.
    'restless', ARRAY(
        SELECT expressions.name FROM (
            SELECT attname, attidentity <> '', adbin
            FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (root, attnum)
            WHERE attrelid = root AND (atthasdef OR attidentity <> '')
            UNION ALL
            SELECT NULL, false, conbin FROM pg_constraint WHERE conrelid = ANY (tree) AND contype = 'c' AND conislocal
        ) expressions(name, is_identity, nodes)
        WHERE is_identity OR EXISTS (
            SELECT FROM pg_proc
            WHERE (provolatile = 'v' OR provolatile = 's' AND pronamespace <> 'pg_catalog'::regnamespace)
              AND oid = ANY (ARRAY(SELECT id[1]::oid FROM regexp_matches(nodes::text, 'funcid ([0-9]+)', 'g') id)))
        ORDER BY 1),
    -- Those of its domains too, as Definition::checks() spells them.
    'checks', ARRAY(
        SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = ANY (tree) AND contype = 'c' AND conislocal
        UNION ALL
        SELECT unnest(
            ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE contypid = t.oid AND contype = 'c')
            || ARRAY(SELECT typname::text || ' NOT NULL' WHERE typnotnull))
        FROM pg_type t
        WHERE typtype = 'd' AND oid = ANY (ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = root))
        ORDER BY 1),
    'not_null', ARRAY(
        SELECT DISTINCT attname FROM pg_attribute WHERE attrelid = ANY (tree) AND attnum > 0 AND attnotnull ORDER BY 1),
    'indexes', ARRAY(
        SELECT json_build_object(
            'is_enforced', (indisunique OR indisexclusion) AND indimmediate,
            'is_whole', indrelid = root AND indisvalid AND indpred IS NULL,
            'columns', (
                SELECT CASE WHEN bool_and((opcdefault AND opcmethod = 403 AND attcollation = indcollation[at]) IS TRUE)
                                 AND indpred IS NULL THEN array_agg(attname ORDER BY at) END
                FROM generate_series(0, indnkeyatts - 1) at
                LEFT JOIN LATERAL (SELECT attname, attcollation FROM pg_attribute
                                   WHERE (attrelid, attnum) = (indrelid, indkey[at]) OFFSET 0) attribute ON true,
                LATERAL (SELECT opcdefault, opcmethod FROM pg_opclass WHERE oid = indclass[at] OFFSET 0) class))
        FROM pg_index
        WHERE indrelid = ANY (tree)
          AND (indrelid = root OR NOT (SELECT relispartition FROM pg_class WHERE oid = indexrelid))
        ORDER BY indisunique DESC, indexrelid))
    ORDER BY place)
FROM json_array_elements_text($1::json) WITH ORDINALITY tables(name, place),
     LATERAL (SELECT to_regclass(name)::oid OFFSET 0) found(root),
     LATERAL (SELECT root || ARRAY(SELECT relid::oid FROM pg_partition_tree(root)) OFFSET 0) below(tree),
     LATERAL (SELECT tree || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(root)) OFFSET 0) around(family)
