/*
 * A command on a partition's index or constraint does not lock the partitioned table, and we need that lock to follow
 * it.  Its holder may be waiting for this very partition, as the jobs of pg_restore do.  So we do not wait: no row
 * depends on such a change, and the agent has it followed a few seconds later.  A new index always goes that way, since
 * the lock would last as long as its transaction.
 */

/* True where a source is left for later. */
CREATE FUNCTION cdc_internal.postpone(postponed_id integer, tag text, reached oid[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO cdc_internal.postponed
    SELECT id, reached FROM cdc_internal.sources s JOIN pg_class c ON c.oid = relation AND relkind = 'p'
    WHERE id = postponed_id AND CASE
        WHEN NOT cdc_internal.is_partitions_own(tag) THEN false
        WHEN cdc_internal.is_locked_for_ddl(relation) THEN false
        WHEN tag <> 'CREATE INDEX' AND cdc_internal.try_to_lock(relation, 'SHARE UPDATE EXCLUSIVE') THEN false
        ELSE NOT cdc_internal.is_outdated(s) AND NOT cdc_internal.needs_fitting(s, reached) END;
    RETURN FOUND;
END $$;

CREATE FUNCTION cdc_internal.agent_follow_postponed(caller cdc_internal.caller) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    source  record;
    reached oid[];
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    FOR source IN SELECT DISTINCT source_id, relation FROM cdc_internal.postponed
                  LEFT JOIN cdc_internal.sources ON id = source_id WHERE cdc_internal.is_at_home() LIMIT 100 LOOP
        BEGIN
            CONTINUE WHEN source.relation IS NOT NULL
                          AND NOT cdc_internal.try_to_lock(source.relation, 'SHARE UPDATE EXCLUSIVE');
            WITH due AS (DELETE FROM cdc_internal.postponed WHERE source_id = source.source_id RETURNING relations)
            SELECT array_agg(relation) INTO reached FROM due, unnest(relations) relation;
            PERFORM cdc_internal.follow_source(source.source_id, 'DDL on a partition', among => reached)
            WHERE source.relation IS NOT NULL;
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
    END LOOP;
END $$;
