/*
 * Erasing one row's past.  The row is followed backwards through changes of its key: each key that it had
 * is erased for as long as the row had it.  The key that is named is erased for all time, whichever rows had it.
 */

/* Where a row had a key: from one change to another, both included. */
CREATE TYPE cdc_internal.tenure AS (key jsonb, from_lsn pg_lsn, from_seqval bigint, to_lsn pg_lsn, to_seqval bigint);

/* The changes of key that gave a row this one, in a tenure, and the key that each took away. */
CREATE FUNCTION cdc_internal.arrivals(instance cdc_internal.instances, t regclass, tenure cdc_internal.tenure)
RETURNS TABLE (lsn pg_lsn, seqval bigint, former_key jsonb)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY EXECUTE format(
        'SELECT lsn, seqval, (SELECT jsonb_object_agg(k, image->k) FROM %s i(image), jsonb_object_keys($1) k) '
        'FROM %s WHERE operation = 1 AND (lsn, seqval) IN (SELECT lsn, seqval FROM %2$s WHERE operation = 2 AND %s '
        '                                                  AND (lsn, seqval) >= ($2, $3) AND (lsn, seqval) <= ($4, $5))',
        cdc_internal.json_row(instance.id, t, true), t, cdc_internal.has_key(instance.id, t, tenure.key))
    USING tenure.key, tenure.from_lsn, tenure.from_seqval, tenure.to_lsn, tenure.to_seqval;
END $$;

/* The tenure of a key that ended at a change.  It began with the last insert of that key before. */
CREATE FUNCTION cdc_internal.tenure_before(instance cdc_internal.instances, tables regclass[], key jsonb, lsn pg_lsn, seqval bigint)
RETURNS cdc_internal.tenure
LANGUAGE plpgsql STABLE AS $$
DECLARE
    start record;
BEGIN
    EXECUTE (SELECT string_agg(format('SELECT lsn, seqval FROM %s WHERE operation = 2 AND (lsn, seqval) < ($1, $2) AND %s',
                                      t, cdc_internal.has_key(instance.id, t, key)), ' UNION ALL ') FROM unnest(tables) t)
            || ' ORDER BY lsn DESC, seqval DESC LIMIT 1'
    INTO start USING lsn, seqval;
    RETURN (key, coalesce(start.lsn, '0/0'), coalesce(start.seqval, 0), lsn, seqval);
END $$;

CREATE FUNCTION cdc_internal.tenures(instance cdc_internal.instances, key jsonb) RETURNS SETOF cdc_internal.tenure
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE history(tables) AS (SELECT cdc_internal.change_tables_in(instance, '0/0', 'FFFFFFFF/FFFFFFFF')),
    found AS (
        SELECT (key, '0/0', 0, 'FFFFFFFF/FFFFFFFF', 0)::cdc_internal.tenure AS tenure
        UNION
        SELECT cdc_internal.tenure_before(instance, tables, former_key, lsn, seqval)
        FROM found, history, unnest(tables) t, cdc_internal.arrivals(instance, t, tenure)
    )
    SELECT (tenure).* FROM found
$$;

/* Removes the segments that hold the row, unless a subscription still needs one. */
CREATE FUNCTION cdc_internal.erase_from_queues(source cdc_internal.sources, wanted text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    needy text;
BEGIN
    WITH erased AS (
        UPDATE cdc_internal.queue SET segment = NULL
        WHERE EXISTS (SELECT FROM unnest(wanted) w WHERE cdc_internal.segment_mentions(segment, w))
        RETURNING publication_id, last_lsn)
    SELECT string_agg(DISTINCT format('"%s"', s.name), ', ') INTO needy
    FROM erased JOIN cdc_internal.subscriptions s USING (publication_id) JOIN cdc_internal.deliveries d ON d.subscription_id = s.id
    WHERE d.state <> 'expired' AND coalesce(d.applied_lsn < erased.last_lsn, true);
    IF needy IS NOT NULL THEN
        RAISE object_in_use USING
            MESSAGE = format('cannot erase this row of table %s, because subscription %s still needs its changes',
                             source.relation, needy),
            HINT = 'Let the agent deliver them, or drop the subscription.';
    END IF;
END $$;

/* The columns of a key as they are called now, with their text, for extension/src/mentions.rs. */
CREATE FUNCTION cdc_internal.wanted_row(source cdc_internal.sources, key jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object('schema', source.description->'schema', 'name', source.description->'name', 'values', (
        SELECT jsonb_object_agg(name, (cdc_internal.parse_value(name, cdc_internal.stored_type(type), key->name)).as_text)
        FROM cdc_internal.columns_of(source.description) WHERE key ? name));
END $$;

CREATE FUNCTION cdc_internal.check_erasure(source cdc_internal.sources, key jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    numbers smallint[] := ARRAY(SELECT number FROM jsonb_object_keys(key) k
                                LEFT JOIN cdc_internal.columns_of(source.description) c ON c.name = k AND NOT is_generated
                                ORDER BY number);
    blind   text := (SELECT min(name) FROM cdc_internal.instances
                     WHERE source_id = source.id AND NOT cdc_internal.captures_key(id, check_erasure.key));
    keys    text := (SELECT string_agg(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = source.relation
                                             AND attnum = ANY (columns) ORDER BY attnum)::text, ' or ')
                     FROM cdc_internal.keys(source.relation));
BEGIN
    IF array_position(numbers, NULL) IS NOT NULL
       OR keys IS NOT NULL AND numbers NOT IN (SELECT columns FROM cdc_internal.keys(source.relation)) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('key must name the columns of a key of table %s', source.relation),
            HINT = coalesce('Name ' || keys || '.', 'The table has no key: name any of its columns.');
    ELSIF blind IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('capture instance "%s" does not capture the columns of key, so the row cannot be found in it', blind),
            HINT = 'Drop that instance with cdc.disable_table() first.';
    ELSIF EXISTS (SELECT FROM cdc_internal.tree(source.relation) WHERE cdc_internal.is_locked_for_writing(relation)) THEN
        RAISE active_sql_transaction USING
            MESSAGE = format('cannot erase history of table %s in a transaction that has changed it', source.relation),
            DETAIL = 'Those changes would be captured afterwards.',
            HINT = 'Commit first.';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.erase_history(caller cdc_internal.caller, erased regclass, key jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source   cdc_internal.sources := (SELECT s FROM cdc_internal.sources s WHERE relation = erased);
    instance cdc_internal.instances;
    tenures  cdc_internal.tenure[];
    t        regclass;
    outcome  record;
    erasure  cdc_internal.erasures;
    total    bigint := 0;
BEGIN
    PERFORM cdc_internal.require_owner(caller, erased), cdc_internal.require_argument('key', key),
            cdc_internal.check_key_argument(key);
    IF source.id IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('source %s is neither captured nor published', erased),
            HINT = 'cdc.capture_instances lists the tables that have a history.';
    END IF;
    PERFORM cdc_internal.check_erasure(source, key);
    -- Where capture cannot go on, nothing is on its way.
    PERFORM cdc.wait_for_capture() WHERE cdc_internal.fault() IS NULL;

    tenures := (key, '0/0', 0, 'FFFFFFFF/FFFFFFFF', 0)::cdc_internal.tenure
               || ARRAY(SELECT DISTINCT n FROM cdc_internal.instances i, cdc_internal.tenures(i, erase_history.key) n
                        WHERE i.source_id = source.id);
    PERFORM cdc_internal.erase_from_queues(source, ARRAY(SELECT DISTINCT cdc_internal.wanted_row(source, n.key) FROM unnest(tenures) n));

    erasure.number := nextval('cdc_internal.erasure_numbers');
    FOR instance IN SELECT * FROM cdc_internal.instances WHERE source_id = source.id LOOP
        SELECT 0, NULL INTO erasure.changes, erasure.last_lsn;
        FOREACH t IN ARRAY cdc_internal.change_tables_in(instance, '0/0', 'FFFFFFFF/FFFFFFFF') LOOP
            EXECUTE format('WITH gone AS (DELETE FROM %s WHERE %s RETURNING lsn, seqval) '
                           'SELECT count(DISTINCT (lsn, seqval)) AS changes, max(lsn) AS last_lsn FROM gone', t,
                           (SELECT string_agg(format('%s AND (lsn, seqval) >= (%L, %s) AND (lsn, seqval) <= (%L, %s)',
                                                     cdc_internal.has_key(instance.id, t, n.key),
                                                     from_lsn, from_seqval, to_lsn, to_seqval), ' OR ')
                            FROM unnest(tenures) n))
            INTO outcome;
            erasure.changes := erasure.changes + outcome.changes;
            erasure.last_lsn := greatest(erasure.last_lsn, outcome.last_lsn);
        END LOOP;
        INSERT INTO cdc_internal.erasures (instance_id, number, last_lsn, changes, lsn)
        VALUES (instance.id, erasure.number, erasure.last_lsn, erasure.changes, cdc.get_max_lsn());
        total := greatest(total, erasure.changes);
    END LOOP;
    RAISE NOTICE 'changes erased from the history of table %: %', erased, total;
END $$;

CREATE PROCEDURE cdc.erase_history(source regclass, key jsonb)
BEGIN ATOMIC
    SELECT cdc_internal.erase_history(cdc_internal.caller(), source, key);
END;
COMMENT ON PROCEDURE cdc.erase_history IS 'removes one row''s past from history and queues, and records that it did';

