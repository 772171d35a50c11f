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

CREATE FUNCTION cdc_internal.check_subscription(options cdc_internal.subscriptions) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kind constant text := coalesce(options.format, 'postgres');
BEGIN
    PERFORM cdc_internal.require_choice('format', kind, '{postgres, delta, kafka}');
    IF trim(options.subscriber) = '' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must not be empty',
            HINT = 'Leave it out for a subscription whose agent is given --subscriber.';
    ELSIF kind = 'delta' AND options.subscriber !~ '^(/|file:///|(s3a?|az|azure|abfss?|https)://[^?:]+$)' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must be an absolute path, or the URL of a folder in S3 or Azure, and hold no secret',
            HINT = 'The agent finds an object store''s credentials in its environment.';
    ELSIF kind = 'kafka'
          AND options.subscriber !~ '^kafka://[][A-Za-z0-9._:,-]+/[A-Za-z0-9._-]{1,100}([?]schemas=(true|false))?$'
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must be of the form kafka://host:9092/prefix, and hold no secret',
            HINT = 'Only ?schemas=false may follow. The agent finds credentials in the file of --kafka-config.';
    ELSIF kind = 'postgres' AND NOT cdc_internal.is_plain_address(options.subscriber) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must be a database''s name, keywords or a URL as psql takes them, '
                      'and hold no password',
            HINT = 'The agent finds a password as psql would: put it in the password file where the agent runs.';
    ELSIF kind <> 'postgres' AND options.read_only THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'only a database can be made read-only',
            HINT = 'Leave out read_only, and let only the agent write to the subscriber.';
    ELSIF kind <> 'delta' AND options.commit_interval IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'commit_interval is only for Delta tables',
            HINT = 'Leave it out, or create the subscription with format => ''delta''.';
    ELSIF kind = 'postgres' AND options.string_columns IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'string_columns is only for Delta tables and Kafka', HINT = 'Leave it out.';
    ELSIF options.commit_interval NOT BETWEEN '0' AND '1 hour' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'commit_interval must be from 0 to 1 hour';
    ELSIF array_ndims(options.string_columns) > 1
          OR EXISTS (SELECT FROM unnest(options.string_columns) name WHERE name LIKE '%.%.%' IS NOT TRUE)
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'string_columns must be a list of names such as public.orders.total',
            HINT = 'Give the subscriber''s schema, table and column, without quotes.';
    ELSIF kind <> 'postgres' AND options.origin_column IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'origin_column is only for a database',
            HINT = 'Give each publisher a folder or a prefix of its own.';
    ELSIF octet_length(options.origin_column) NOT BETWEEN 1 AND 63
          OR options.origin_column IN (SELECT attname::text FROM pg_attribute
                                       WHERE attrelid = 'pg_class'::regclass AND attnum < 0) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('origin_column "%s" cannot name a column', options.origin_column),
            HINT = 'Give a name of at most 63 bytes that no system column has, without quotes.';
    ELSIF options.two_way AND (kind <> 'postgres' OR options.read_only OR options.origin_column IS NOT NULL) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a two-way subscription is to a database that takes writes to the same rows',
            HINT = 'Leave out format, read_only and origin_column.';
    ELSIF options.copy_jobs NOT BETWEEN 1 AND 64 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'copy_jobs must be from 1 to 64';
    END IF;
    PERFORM cdc_internal.require_choice('if_not_empty', options.if_not_empty, '{error, truncate}');
    PERFORM cdc_internal.require_choice('apply_mode', options.apply_mode, '{auto, ordered}');
    PERFORM cdc_internal.require_choice('fast_copy', options.fast_copy, '{auto, require, off}');
    PERFORM cdc_internal.require_choice('on_drop', coalesce(options.on_drop, 'keep'), '{keep, drop}');
END $$;

/* Fails if a published table has a column of that name.  One that it gets later stops the subscription. */
CREATE FUNCTION cdc_internal.check_origin_column(options cdc_internal.subscriptions) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    holder text := (SELECT min(cdc_internal.name_in(definition)) FROM cdc_internal.articles
        WHERE publication_id = options.publication_id
          AND definition->'columns' @> jsonb_build_array(jsonb_build_object('name', options.origin_column)));
BEGIN
    IF holder IS NOT NULL THEN
        RAISE duplicate_column USING
            MESSAGE = format('table %s already has a column "%s"', holder, options.origin_column),
            HINT = 'Choose another origin_column, or leave that column out of the article.';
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
    read_only boolean, apply_mode text, fast_copy text, copy_jobs integer, on_drop text, format text,
    commit_interval interval, string_columns text[], origin_column text, two_way boolean, conflicts text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription cdc_internal.subscriptions;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'create a subscription');
    PERFORM cdc_internal.begin_declaration();
    SELECT gen_random_uuid(), new_name, NULL, address, if_not_empty, read_only, apply_mode, fast_copy, copy_jobs, false,
           NULL, on_drop, coalesce(format, substring(address FROM '^(kafka)://')), commit_interval, string_columns,
           origin_column, two_way
    INTO subscription;
    PERFORM cdc_internal.require_name(new_name), cdc_internal.check_subscription(subscription),
            cdc_internal.require_argument('snapshot', snapshot), cdc_internal.require_argument('read_only', read_only),
            cdc_internal.require_argument('two_way', two_way), cdc_internal.check_conflicts(subscription, conflicts);
    subscription.publication_id := cdc_internal.publication_id(publication);
    IF format = 'delta' AND NOT snapshot THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'Delta tables need a snapshot', HINT = 'Leave out snapshot => false.';
    ELSIF origin_column IS NOT NULL
          AND (SELECT is_whole FROM cdc_internal.publications WHERE id = subscription.publication_id) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a whole database has its subscriber to itself', HINT = 'Publish its schemas or tables instead.';
    END IF;

    PERFORM cdc_internal.catch_up_for_origin() WHERE NOT snapshot;
    PERFORM cdc_internal.become_node(subscription, conflicts) WHERE two_way;
    PERFORM cdc_internal.require_details(subscription.publication_id) WHERE subscription.format <> 'postgres';
    INSERT INTO cdc_internal.subscriptions SELECT subscription.*
    ON CONFLICT DO NOTHING RETURNING * INTO subscription;
    PERFORM cdc_internal.refuse_duplicate('subscription', new_name) WHERE NOT FOUND;
    PERFORM cdc_internal.check_options(a) FROM cdc_internal.articles a
    WHERE publication_id = subscription.publication_id;
    PERFORM cdc_internal.check_origin_column(subscription);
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
    fast_copy text DEFAULT 'auto', copy_jobs integer DEFAULT NULL, on_drop text DEFAULT NULL,
    format text DEFAULT NULL, commit_interval interval DEFAULT NULL, string_columns text[] DEFAULT NULL,
    origin_column text DEFAULT NULL, two_way boolean DEFAULT false, conflicts text DEFAULT NULL)
BEGIN ATOMIC
    SELECT cdc_internal.create_subscription(cdc_internal.caller(), name, publication, subscriber, snapshot,
                                            if_not_empty, read_only, apply_mode, fast_copy, copy_jobs, on_drop, format,
                                            commit_interval, string_columns, origin_column, two_way, conflicts);
END;
COMMENT ON PROCEDURE cdc.create_subscription IS
    'keeps a publication''s queue for one more subscriber, which pgcdc agent fills and feeds';

CREATE FUNCTION cdc_internal.drop_subscription(caller cdc_internal.caller, dropped text, if_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gone cdc_internal.subscriptions;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'drop a subscription');
    IF EXISTS (SELECT FROM cdc_internal.subscriptions JOIN cdc_internal.deliveries d ON subscription_id = id
               WHERE name = dropped AND coalesce(format, 'postgres') = 'postgres'
                 AND state = 'snapshot' AND cdc_internal.agent_seen(d) IS NULL)
    THEN
        RAISE WARNING 'the snapshot of subscription "%" was interrupted, and no agent is running to clean up', dropped
            USING HINT = 'Drop any schemas pgcdc_loading_* on the subscriber, unless a snapshot is under way there.';
    END IF;
    -- In the order in which an agent's report locks the two.
    DELETE FROM cdc_internal.deliveries USING cdc_internal.subscriptions WHERE subscription_id = id AND name = dropped;
    DELETE FROM cdc_internal.subscriptions WHERE name = dropped RETURNING * INTO gone;
    IF FOUND THEN
        PERFORM cdc_internal.set_conflicts(gone.publication_id, NULL)
        WHERE gone.two_way AND NOT EXISTS (SELECT FROM cdc_internal.subscriptions WHERE two_way);
        PERFORM cdc_internal.release_details(gone.publication_id) WHERE gone.format <> 'postgres' OR gone.two_way;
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
