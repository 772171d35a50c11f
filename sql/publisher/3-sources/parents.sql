/*
 * Seeing the partitions that no event trigger has told us of.
 *
 * Publication pg_cdc lists each partition by itself.  With the partitioned table in it, a new partition would be
 * published before we had given it a replica identity, and its updates would fail.  But a partition that comes and goes
 * between two looks leaves nothing in the catalog, so only the stream can tell of it.
 *
 * Partitioned sources are therefore in a second publication, of inserts alone, which asks nothing of a partition.  An
 * insert into one that the distributor does not know makes it leave a marker: see note_unknown_partition() in
 * sql/6-entry-points/remote/early_descriptions.sql.
 */

/* NULL where it is gone, or no longer does its job. */
CREATE FUNCTION cdc_internal.parents_publication() RETURNS oid
LANGUAGE sql STABLE
RETURN (SELECT oid FROM pg_publication p
        WHERE pubname = 'pg_cdc_parents' AND pubinsert AND NOT (pubupdate OR pubdelete OR pubviaroot)
          AND NOT cdc_internal.omits_generated(p));

/* Has a partitioned table in that publication for as long as it is a source. */
CREATE FUNCTION cdc_internal.fit_parent(parent regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    publication oid := cdc_internal.parents_publication();
    is_used     boolean := EXISTS (SELECT FROM cdc_internal.sources WHERE relation = parent);
BEGIN
    IF publication IS NOT NULL AND EXISTS (SELECT FROM pg_class WHERE oid = parent::oid AND relkind = 'p')
       AND is_used <> EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = publication AND prrelid = parent::oid)
    THEN
        EXECUTE format('ALTER PUBLICATION pg_cdc_parents %s TABLE ONLY %s',
                       CASE WHEN is_used THEN 'ADD' ELSE 'DROP' END, parent);
    END IF;
END $$;
