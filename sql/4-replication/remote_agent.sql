/* What an agent asks of a distributor whose publisher is remote.  See client/distributor/src/remote_snapshot.rs. */

/* How to reach the remote publisher, or NULL where the publisher is this database. */
CREATE FUNCTION cdc_internal.agent_publisher(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);
    SELECT jsonb_build_object('address', address, 'slot_name', slot_name, 'default_collation', default_collation,
                              'may_read_log', cdc_internal.is_superuser(caller))
    FROM cdc_internal.publisher;
$$;

/*
 * As cdc.wait_for_capture(), but other tables' refusals do not count, and it gives NULL at once if no log reader is
 * running.
 */
CREATE FUNCTION cdc_internal.agent_wait(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    IF cdc_internal.await_capture(NULL, grace => '0') THEN
        RETURN to_jsonb(cdc.get_max_lsn());
    END IF;
    RETURN NULL;
END $$;

/*
 * Where the stream starts for a snapshot that is yet to be taken, and the full descriptions that this snapshot must
 * find: those of the articles, and of whatever is in a published schema.  "wanted" is NULL for all articles.
 */
CREATE FUNCTION cdc_internal.agent_meeting(
    caller cdc_internal.caller, subscription uuid, revision integer, wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer := cdc_internal.agent_publication(caller, subscription, revision);
    schemas     name[] := ARRAY(SELECT name FROM cdc_internal.schemas_in_publications
                                WHERE publication_id = publication);
BEGIN
    PERFORM cdc_internal.require_capture();
    -- While capture is paused, what was read could not be committed.  Until the LSN offset is raised, the horizon would
    -- be too low.
    IF cdc_internal.awaits_publisher(publication) OR (SELECT is_paused FROM cdc_internal.log_reader)
       OR cdc_internal.pending_offset_start() IS NOT NULL THEN
        RETURN NULL;
    END IF;
    PERFORM cdc_internal.require_on_publisher(relation) FROM cdc_internal.published_tables(publication)
    WHERE coalesce(wanted @> to_jsonb(article), true);
    RETURN cdc_internal.meeting_at(publication, cdc_internal.settled_lsn(publication)) || jsonb_build_object(
        'articles', cdc_internal.articles_of(publication),
        'lsn_offset', cdc_internal.latest_offset(),
        'schemas', schemas,
        'serials', (SELECT coalesce(jsonb_object_agg(origin, serial), '{}') FROM cdc_internal.shadows
                    WHERE serial > 0
                      AND (full_description#>>'{description,schema}' = ANY (schemas)
                           OR relation IN (SELECT relation FROM cdc_internal.published_tables(publication)))));
END $$;
