-- The deferrable keys and exclusion constraints of the table with OID $1 and of its partitions, for deferrable.rs.
SELECT to_json(ARRAY(
    SELECT json_build_object(
        'name', conname,
        'is_exclusion', contype = 'x',
        'rows', concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, conrelid::regclass),
        'predicate', coalesce(pg_get_expr(indpred, indrelid), 'true'),
        'are_nulls_equal', indnullsnotdistinct,
        'keys', ARRAY(
            SELECT json_build_object(
                'expression', pg_get_indexdef(indexrelid, at, false),
                -- A domain over an enum has no operators of its own.
                'cast', CASE WHEN typtype = 'd' THEN '::' || format_type(typbasetype, -1) ELSE '' END,
                'operator', format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname),
                'column', CASE WHEN oprname = '=' OR typtype IN ('r', 'm') THEN attname END)
            FROM generate_series(1, indnkeyatts::integer) at
            JOIN pg_opclass class ON class.oid = indclass[at - 1]
            JOIN pg_operator o ON o.oid = coalesce(conexclop[at], (
                SELECT amopopr FROM pg_amop
                WHERE (amopfamily, amoplefttype, amoprighttype) = (opcfamily, opcintype, opcintype)
                    AND amopstrategy = 3))
            LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[at - 1])
            LEFT JOIN pg_type t ON t.oid = atttypid
            ORDER BY at))
    FROM pg_constraint k JOIN pg_index ON indexrelid = conindid JOIN pg_class r ON r.oid = conrelid
    WHERE conrelid = ANY ($1::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)))
      AND contype IN ('p', 'u', 'x') AND condeferrable AND (conparentid = 0 OR conrelid = $1::oid)
    ORDER BY k.oid))
