/* Subscriptions.  Declaring one touches no subscriber: an agent does all of that. */

CREATE FUNCTION cdc_internal.subscription_named(subscription text) RETURNS cdc_internal.subscriptions
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result cdc_internal.subscriptions;
BEGIN
    SELECT * INTO result FROM cdc_internal.subscriptions WHERE name = subscription;
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('subscription "%s" does not exist', subscription),
            HINT = 'cdc.subscription_status lists those that do.';
    END IF;
    RETURN result;
END $$;

CREATE FUNCTION cdc_internal.check_subscription(
    address text, if_not_empty text, apply_mode text, fast_copy text, copy_jobs integer, on_drop text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF trim(address) = '' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must not be empty',
            HINT = 'Leave it out for a subscription whose agent is given --subscriber.';
    ELSIF NOT cdc_internal.is_plain_address(address) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must be a database''s name, keywords or a URL as psql takes them, '
                      'and hold no password',
            HINT = 'The agent finds a password as psql would: put it in the password file where the agent runs.';
    END IF;
    PERFORM cdc_internal.require_choice('if_not_empty', if_not_empty, '{error, truncate}');
    PERFORM cdc_internal.require_choice('apply_mode', apply_mode, '{auto, ordered}');
    PERFORM cdc_internal.require_choice('fast_copy', fast_copy, '{auto, require, off}');
    PERFORM cdc_internal.require_choice('on_drop', coalesce(on_drop, 'keep'), '{keep, drop}');
    IF copy_jobs NOT BETWEEN 1 AND 64 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'copy_jobs must be from 1 to 64';
    END IF;
END $$;

/* A publication's articles, as an agent copies them. */
CREATE FUNCTION cdc_internal.articles_of(publication integer) RETURNS jsonb
LANGUAGE sql STABLE
RETURN to_jsonb(ARRAY(
    SELECT jsonb_build_object(
               'id', a.id, 'version', a.version, 'definition', a.definition, 'filter', a.filter,
               'schema', s.description->'schema', 'name', s.description->'name',
               'leaves', CASE WHEN s.description @> '{"origin": {"is_partitioned": true}}'
                              THEN s.description#>'{origin,leaves}'
                              WHEN (SELECT relkind = 'p' FROM pg_class WHERE oid = s.relation) THEN to_jsonb(ARRAY(
                                  SELECT relation::oid::bigint FROM cdc_internal.leaves WHERE source_id = s.id)) END)
    FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = a.source_id
    WHERE a.publication_id = publication ORDER BY a.id));

/*
 * Where a subscription that starts now meets the queue.  The caller has written to cdc_internal.subscriptions, which
 * keeps cleanup from going past that point.
 */
CREATE FUNCTION cdc_internal.present_lsn(publication integer) RETURNS pg_lsn
LANGUAGE sql
RETURN cdc_internal.run_at_latest_snapshot(format('SELECT cdc_internal.settled_lsn(%s)', publication))::pg_lsn;

CREATE FUNCTION cdc_internal.create_subscription(
    caller cdc_internal.caller, new_name text, publication text, address text, snapshot boolean, if_not_empty text,
    read_only boolean, apply_mode text, fast_copy text, copy_jobs integer, on_drop text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription cdc_internal.subscriptions;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'create a subscription');
    PERFORM cdc_internal.begin_declaration();
    PERFORM cdc_internal.require_name(new_name),
            cdc_internal.check_subscription(address, if_not_empty, apply_mode, fast_copy, copy_jobs, on_drop),
            cdc_internal.require_argument('snapshot', snapshot), cdc_internal.require_argument('read_only', read_only);

    PERFORM cdc_internal.catch_up_for_origin() WHERE NOT snapshot;
    INSERT INTO cdc_internal.subscriptions (
        name, publication_id, subscriber, if_not_empty, read_only, apply_mode, fast_copy, copy_jobs, on_drop)
    VALUES (new_name, cdc_internal.publication_id(publication), address, if_not_empty, read_only, apply_mode,
            fast_copy, copy_jobs, on_drop)
    ON CONFLICT DO NOTHING RETURNING * INTO subscription;
    PERFORM cdc_internal.refuse_duplicate('subscription', new_name) WHERE NOT FOUND;
    INSERT INTO cdc_internal.deliveries (subscription_id, kept_lsn)
    VALUES (subscription.id, cdc_internal.present_lsn(subscription.publication_id));

    UPDATE cdc_internal.subscriptions SET origin = cdc_internal.run_at_latest_snapshot(format(
        $query$SELECT jsonb_build_object('meeting', cdc_internal.meeting(%1$s),
                                         'articles', cdc_internal.articles_of(%1$s))$query$,
        publication_id))::jsonb
    WHERE id = subscription.id AND NOT snapshot;
    PERFORM cdc_internal.log_event(subscription.id, 'create',
                                   format('It was created for publication "%s".', publication));
    PERFORM cdc_internal.wake_agents();
END $$;

CREATE PROCEDURE cdc.create_subscription(
    name text, publication text, subscriber text DEFAULT NULL, snapshot boolean DEFAULT true,
    if_not_empty text DEFAULT 'error', read_only boolean DEFAULT false, apply_mode text DEFAULT 'auto',
    fast_copy text DEFAULT 'auto', copy_jobs integer DEFAULT NULL, on_drop text DEFAULT NULL)
BEGIN ATOMIC
    SELECT cdc_internal.create_subscription(cdc_internal.caller(), name, publication, subscriber, snapshot,
                                            if_not_empty, read_only, apply_mode, fast_copy, copy_jobs, on_drop);
END;
COMMENT ON PROCEDURE cdc.create_subscription IS
    'keeps a publication''s queue for one more database, which pgcdc agent fills and feeds';

CREATE FUNCTION cdc_internal.drop_subscription(caller cdc_internal.caller, dropped text, if_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'drop a subscription');
    IF EXISTS (SELECT FROM cdc_internal.subscriptions JOIN cdc_internal.deliveries d ON subscription_id = id
               WHERE name = dropped AND state = 'snapshot' AND cdc_internal.agent_seen(d) IS NULL)
    THEN
        RAISE WARNING 'the snapshot of subscription "%" was interrupted, and no agent is running to clean up', dropped
            USING HINT = 'Drop any schemas pgcdc_loading_* on the subscriber, unless a snapshot is under way there.';
    END IF;
    DELETE FROM cdc_internal.subscriptions WHERE name = dropped;
    IF FOUND THEN
        PERFORM cdc_internal.wake_agents();
    ELSIF if_exists THEN
        RAISE NOTICE 'subscription "%" does not exist, skipping', dropped;
    ELSE
        PERFORM cdc_internal.subscription_named(dropped);
    END IF;
END $$;

CREATE PROCEDURE cdc.drop_subscription(name text, if_exists boolean DEFAULT false)
BEGIN ATOMIC
    SELECT cdc_internal.drop_subscription(cdc_internal.caller(), name, if_exists);
END;
COMMENT ON PROCEDURE cdc.drop_subscription IS 'stops feeding a subscriber; its tables stay as they are';
