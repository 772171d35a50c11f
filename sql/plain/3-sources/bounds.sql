/*
 * When a partition is truncated, detached or dropped, subscribers and consumers delete the rows that meet its bound,
 * which is therefore recorded while the partition still exists.
 */

/*
 * A leaf's condition, and the columns that it reads.  NULL where it might pick other rows elsewhere: a hash bound
 * holds an OID, the order of text depends on the server, and an operator or function may be a user's.
 */
CREATE FUNCTION cdc_internal.bound_of(leaf regclass) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN bool_and(partstrat <> 'h' AND partexprs IS NULL AND class < 16384 AND key_collation < 16384
                              AND (partstrat = 'l' OR key_collation = 0))
                THEN jsonb_build_object('condition', coalesce(pg_get_partition_constraintdef(leaf), 'true'),
                                        'columns', array_agg(DISTINCT attname)) END
    FROM pg_partition_ancestors(leaf) JOIN pg_partitioned_table ON partrelid = relid
    CROSS JOIN unnest(partattrs::smallint[], partclass::oid[], partcollation::oid[]) k(number, class, key_collation)
    LEFT JOIN pg_attribute ON (attrelid, attnum) = (partrelid, number)
$$;

/*
 * Records the bounds of a source's partitions.  Unless its columns have changed ("everything"), only new ones
 * and default ones need that: a default partition's bound is whatever the others leave.
 */
CREATE FUNCTION cdc_internal.record_bounds(source cdc_internal.sources, everything boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    root pg_class := (SELECT pg_class FROM pg_class WHERE oid = source.relation);
BEGIN
    IF root.relkind = 'p' THEN
        -- The bounds of a source that is a partition itself would stop holding when it is detached.
        UPDATE cdc_internal.leaves
        SET bound = CASE WHEN NOT root.relispartition THEN cdc_internal.bound_of(relation) END
        WHERE source_id = source.id
          AND (everything OR bound IS NULL OR relation IN (
              SELECT below.relation FROM pg_partitioned_table, cdc_internal.tree(partdefid) below
              WHERE partrelid = ANY (source.watched)));
    END IF;
END $$;

/* A source's recorded bounds, by the OID of each leaf that has one. */
CREATE FUNCTION cdc_internal.recorded_bounds(source integer) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(relation::oid, bound), '{}') FROM cdc_internal.leaves
        WHERE source_id = source AND bound IS NOT NULL);
