/*
 * Which node has last changed each table and row.  Ingest records this node's changes, and an agent those that it
 * brings.  A table's versions keep a copy from replacing changes that its source lacks.  A row's tell whether two
 * changes were made without each other, and which wins.
 */

/* Ingest does not know this node's id, so the tables have the nil UUID for it. */
CREATE FUNCTION cdc_internal.stored_node(node uuid) RETURNS uuid
LANGUAGE sql STABLE
RETURN coalesce(nullif(node, (SELECT id FROM cdc_internal.node)), '00000000-0000-0000-0000-000000000000');

CREATE FUNCTION cdc_internal.shown_node(node uuid, here uuid) RETURNS uuid
LANGUAGE sql IMMUTABLE
RETURN coalesce(nullif(node, '00000000-0000-0000-0000-000000000000'), here);

CREATE FUNCTION cdc_internal.note_changes(tables jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO cdc_internal.table_versions AS v
    SELECT relation, cdc_internal.stored_node(node), max(lsn), max(wholesale_lsn), max(converted_lsn)
    FROM jsonb_populate_recordset(NULL::cdc_internal.table_versions, tables) GROUP BY 1, 2 ORDER BY 1, 2
    ON CONFLICT (relation, node) DO UPDATE
    SET lsn = greatest(v.lsn, excluded.lsn), wholesale_lsn = greatest(v.wholesale_lsn, excluded.wholesale_lsn),
        converted_lsn = greatest(v.converted_lsn, excluded.converted_lsn);
END $$;

/* Returns once all that this node has committed has its versions. */
CREATE FUNCTION cdc_internal.node_await_capture(caller cdc_internal.caller, timeout interval) RETURNS json
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT NULL::json FROM cdc.wait_for_capture(timeout);
$$;

/* A table's versions, and each node's last of the rows with these "keys", or all of them for NULL. */
CREATE FUNCTION cdc_internal.node_versions(caller cdc_internal.caller, wanted bigint, keys uuid[]) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    here     constant uuid := (SELECT id FROM cdc_internal.node);
    versions cdc_internal.row_versions[];
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    IF keys IS NULL THEN
        versions := ARRAY(SELECT v FROM cdc_internal.row_versions v WHERE relation = wanted);
    ELSE
        versions := ARRAY(SELECT DISTINCT ON (key, node) v FROM cdc_internal.row_versions v
                          WHERE key = ANY (ARRAY(SELECT uuid_send(unnest(keys)))) AND relation = wanted
                          ORDER BY key, node, lsn DESC);
    END IF;
    RETURN json_build_object(
        'table', ARRAY(SELECT json_build_object('node', cdc_internal.shown_node(node, here), 'lsn', lsn,
                                                'wholesale_lsn', wholesale_lsn, 'converted_lsn', converted_lsn)
                       FROM cdc_internal.table_versions WHERE relation = wanted),
        'rows', ARRAY(SELECT json_build_object('key', encode(key, 'hex')::uuid,
                                               'node', cdc_internal.shown_node(node, here),
                                               'lsn', lsn, 'xid', xid::text::numeric, 'time', time)
                      FROM unnest(versions)));
END $$;

/*
 * By key, this node's changes to these rows whose fate on node "peer" is known.  One that has been delivered without a
 * person's choice has won.
 */
CREATE FUNCTION cdc_internal.node_decisions(caller cdc_internal.caller, peer uuid, wanted bigint, keys uuid[])
RETURNS json
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    WITH feeds AS (
        SELECT subscription_id, epoch, CASE WHEN fed = peer THEN applied_lsn END AS delivered_lsn
        FROM cdc_internal.subscriptions s JOIN cdc_internal.deliveries ON subscription_id = s.id,
             CAST(surroundings->>'node' AS uuid) fed
        -- An agent may stop before it has said which node it feeds.
        WHERE two_way AND (fed = peer) IS NOT FALSE ORDER BY fed FETCH FIRST ROW WITH TIES),
    decisions AS (
        SELECT DISTINCT ON (lsn) lsn, event = 'overwrite' AS wins
        FROM feeds JOIN cdc_internal.events USING (subscription_id, epoch)
        WHERE event IN ('skip', 'overwrite', 'keep') ORDER BY lsn, id DESC)
    SELECT coalesce(json_object_agg(encode(key, 'hex')::uuid, changes), '{}')
    FROM (SELECT key, json_agg(json_build_object('node', here.id, 'lsn', lsn, 'xid', xid::text::numeric,
                                                 'wins', wins IS NOT FALSE) ORDER BY lsn)
          FROM cdc_internal.row_versions v LEFT JOIN decisions USING (lsn), cdc_internal.node here
          WHERE key = ANY (ARRAY(SELECT uuid_send(unnest(keys)))) AND relation = wanted
            AND v.node = cdc_internal.stored_node(here.id)
            AND (wins IS NOT NULL OR lsn <= (SELECT max(delivered_lsn) FROM feeds))
          GROUP BY key) decided(key, changes);
$$;

/* Records the versions of rows that an agent has brought.  Those that are "replacing" leave no other of their rows. */
CREATE FUNCTION cdc_internal.node_add_versions(
    caller cdc_internal.caller, changed bigint, versions json, is_replacing boolean) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT cdc_internal.require_replicator(caller);

    DELETE FROM cdc_internal.row_versions
    WHERE is_replacing AND relation = changed
      AND key = ANY (ARRAY(SELECT uuid_send(key) FROM json_to_recordset(versions) AS (key uuid)));
    INSERT INTO cdc_internal.row_versions
    SELECT changed, uuid_send(key), stored, lsn, xid, time
    FROM json_to_recordset(versions) AS (key uuid, node uuid, lsn pg_lsn, xid xid8, time bigint),
         cdc_internal.stored_node(node) stored;
$$;

/* Returns once our clock has passed a change's time.  Whatever we write after we have it is then later by its time. */
CREATE FUNCTION cdc_internal.node_await_time(caller cdc_internal.caller, latest bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    seconds constant float8 := (latest + 1 - cdc_internal.microseconds(clock_timestamp())) / 1e6;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    IF seconds > 10 THEN
        RAISE system_error USING
            MESSAGE = format('the publisher''s clock is %s seconds ahead of the subscriber''s', round(seconds)),
            HINT = 'Keep the clocks of all nodes in step.  A change is applied once its time has come.';
    END IF;
    PERFORM pg_sleep(seconds) WHERE seconds > 0;
END $$;

/*
 * Removes a bounded number of the row versions that every other node is known to have had, or that are a week old.
 * True if there may be more.
 */
CREATE FUNCTION cdc_internal.clean_row_versions() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    at_once  constant integer := 50000;
    expiry   constant bigint := cdc_internal.microseconds(now() - interval '7 days');
    here     constant uuid := (SELECT id FROM cdc_internal.node);
    writer   uuid;
    known    pg_lsn;
    removed  integer;
    has_more boolean := false;
BEGIN
    FOR writer IN SELECT node FROM cdc_internal.peers UNION ALL SELECT here WHERE here IS NOT NULL LOOP
        SELECT coalesce(min(coalesce((clock->>'lsn')::pg_lsn, '0/0')), 'FFFFFFFF/FFFFFFFF') INTO known
        FROM cdc_internal.peers, jsonb_path_query_first(seen, '$[*] ? (@.node == $id && @.relation == null)',
                                                        jsonb_build_object('id', writer)) clock
        WHERE node <> writer;
        -- A node that we feed may be writing, and its agent not have come yet.
        IF (SELECT count(*) FROM cdc_internal.subscriptions WHERE two_way) > (SELECT count(*) FROM cdc_internal.peers)
        THEN
            known := '0/0';
        END IF;
        DELETE FROM cdc_internal.row_versions WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM cdc_internal.row_versions
            WHERE node = cdc_internal.stored_node(writer) AND lsn <= (
                SELECT greatest(known, max(lsn) FILTER (WHERE time < expiry))
                FROM (SELECT lsn, time FROM cdc_internal.row_versions WHERE node = cdc_internal.stored_node(writer)
                      ORDER BY lsn LIMIT 1000) oldest)
            LIMIT at_once FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS removed = ROW_COUNT;
        has_more := has_more OR removed >= 1000;
    END LOOP;
    RETURN has_more;
END $$;
