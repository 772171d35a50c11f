/* How tables are related, whether they are this database's own or shadows, which are all plain tables. */

/* The partitioned tables above a partition. */
CREATE FUNCTION cdc_internal.ancestors(part regclass) RETURNS SETOF regclass
LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
    RETURN QUERY
    SELECT relid FROM pg_partition_ancestors(part) WHERE relid <> part
    UNION ALL
    SELECT relation FROM jsonb_array_elements_text(cdc_internal.full_description_of(part)->'ancestors') id
    JOIN cdc_internal.shadows ON origin = id::oid;
END $$;

/* A table and its partitions. */
CREATE FUNCTION cdc_internal.family(root regclass) RETURNS TABLE (relation regclass)
LANGUAGE sql STABLE AS $$
    SELECT relation FROM cdc_internal.tree(root)
    UNION ALL
    SELECT relation FROM cdc_internal.shadows
    WHERE full_description->'ancestors' @> (cdc_internal.full_description_of(root)->'relation')
$$;

/* False only for a table that is certain to be empty: it has no page, or a remote publisher has only just made it. */
CREATE FUNCTION cdc_internal.may_hold_rows(root regclass) RETURNS boolean
LANGUAGE sql
RETURN coalesce(NOT cdc_internal.full_description_of(root) ? 'is_newborn',
                EXISTS (SELECT FROM cdc_internal.tree(root) WHERE pg_relation_size(relation) > 0));

/* False only for a table that never had a row.  TRUNCATE leaves another file, and VACUUM a row count. */
CREATE FUNCTION cdc_internal.may_have_been_written(root regclass) RETURNS boolean
LANGUAGE sql
RETURN cdc_internal.may_hold_rows(root)
    OR EXISTS (SELECT FROM cdc_internal.tree(root) JOIN pg_class ON oid = relation
               WHERE is_leaf AND (relfilenode <> oid OR reltuples >= 0));
