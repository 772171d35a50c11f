/*
 * What a node knows of the others, for their agents to read and write.  Crate sink-postgres, in two_way/mod.rs, shows
 * why the nodes end equal.
 */

CREATE FUNCTION cdc_internal.node_state(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own cdc_internal.peers;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    SELECT n.id, conflicts, cdc_internal.microseconds(two_way_since) INTO own.node, own.conflicts, own.since
    FROM cdc_internal.node n LEFT JOIN cdc_internal.publications ON conflicts IS NOT NULL;
    RETURN jsonb_build_object(
        'id', own.node, 'conflicts', own.conflicts, 'since', own.since,
        'main', (SELECT jsonb_build_array(since, node) FROM (TABLE cdc_internal.peers UNION ALL SELECT own.*) known
                 WHERE conflicts = 'publisher' ORDER BY since, node LIMIT 1),
        'place', 1 + (SELECT count(*) FROM cdc_internal.peers WHERE since < own.since IS NOT FALSE),
        'has_third', (SELECT count(*) > 1 FROM cdc_internal.peers)
                     OR (SELECT count(*) > 1 FROM cdc_internal.subscriptions WHERE two_way),
        'has_other_readers', EXISTS (SELECT FROM cdc_internal.instances)
                             OR EXISTS (SELECT FROM cdc_internal.subscriptions WHERE two_way IS NOT TRUE));
END $$;

CREATE FUNCTION cdc_internal.node_clocks(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT cdc_internal.version_vector();
$$;

/* The clocks that another node had at the point of its stream that we have reached.  NULL before its first commit. */
CREATE FUNCTION cdc_internal.node_seen(caller cdc_internal.caller, peer uuid) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT seen FROM cdc_internal.peers WHERE node = peer;
$$;

/* The last transaction of the publication's queue, once all that has committed is there. */
CREATE FUNCTION cdc_internal.node_head(caller cdc_internal.caller) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT cdc.wait_for_capture();
    SELECT to_jsonb(coalesce(max(complete_lsn), '0/0'))
    FROM cdc_internal.publications, cdc_internal.queue_head(id) WHERE conflicts IS NOT NULL;
$$;

/*
 * Ends an agent's transaction.  It has moved these "clocks", and changed these "tables" on behalf of "peer", which is a
 * row of cdc_internal.peers.  This returns node_state().
 */
CREATE FUNCTION cdc_internal.node_commit(caller cdc_internal.caller, peer jsonb, new_clocks jsonb, tables jsonb)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sender constant uuid := peer->>'node';
    sent   jsonb;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    INSERT INTO cdc_internal.peers SELECT * FROM jsonb_populate_record(NULL::cdc_internal.peers, peer)
    ON CONFLICT (node) DO UPDATE SET conflicts = excluded.conflicts, since = excluded.since, seen = excluded.seen;
    WITH stored AS (
        INSERT INTO cdc_internal.clocks AS c
        SELECT node, coalesce(relation, 0), name, lsn, visibility, last_lsn
        FROM jsonb_populate_recordset(NULL::cdc_internal.clocks, new_clocks)
        ON CONFLICT (node, relation) DO UPDATE
        SET name = excluded.name, lsn = excluded.lsn, visibility = excluded.visibility,
            last_lsn = greatest(c.last_lsn, excluded.last_lsn)
        RETURNING *)
    SELECT jsonb_agg(to_jsonb(s) || jsonb_build_object('relation', nullif(relation, 0))) INTO sent FROM stored s;
    DELETE FROM cdc_internal.clocks c USING cdc_internal.clocks whole
    WHERE (c.node, whole.node, whole.relation) = (sender, sender, 0) AND c.relation <> 0
      AND greatest(c.lsn, (c.visibility->>'horizon_lsn')::pg_lsn) <= whole.lsn;
    IF tables <> '[]' THEN
        PERFORM cdc_internal.note_changes(tables);
    END IF;
    -- A change that has left its row alone must be known to have come, too.  But echoes of echoes would never end.
    PERFORM cdc_internal.send('seen', coalesce(min(id)::text, ''), sent::text)
    FROM cdc_internal.publications WHERE conflicts IS NOT NULL AND tables <> '[]';
    RETURN cdc_internal.node_state(caller);
END $$;

/* What a sequence gave last, or will give first. */
CREATE FUNCTION cdc_internal.sequence_value(sequence regclass, OUT value bigint)
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT last_value FROM %s', sequence) INTO value;
END $$;

/* By name, the sequences that give these tables their keys. */
CREATE FUNCTION cdc_internal.node_sequences(caller cdc_internal.caller, names jsonb) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT coalesce(jsonb_object_agg(s::text, jsonb_build_object(
        'increment', seqincrement, 'least', seqmin, 'most', seqmax, 'last', cdc_internal.sequence_value(s))), '{}')
    FROM cdc_internal.key_sequences(ARRAY(SELECT to_regclass(name) FROM jsonb_array_elements_text(names) name)) s
    JOIN pg_sequence ON seqrelid = s;
$$;
