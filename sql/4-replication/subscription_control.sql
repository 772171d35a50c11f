/*
 * Altering, pausing and resuming a subscription.  Each call raises its revision, at which a running agent drops what it
 * is doing and starts afresh.
 */

CREATE FUNCTION cdc_internal.interrupt_agent(caller cdc_internal.caller, subscription text)
RETURNS cdc_internal.deliveries
LANGUAGE plpgsql AS $$
DECLARE
    delivery cdc_internal.deliveries;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'control a subscription');
    LOCK TABLE cdc_internal.subscriptions IN ROW EXCLUSIVE MODE;
    UPDATE cdc_internal.deliveries SET revision = revision + 1, blocked_by = NULL
    WHERE subscription_id = (SELECT (cdc_internal.subscription_named(subscription)).id) RETURNING * INTO delivery;
    PERFORM cdc_internal.subscription_named(subscription);
    PERFORM cdc_internal.wake_agents();
    RETURN delivery;
END $$;

/* Clears a subscription's error, since an agent is about to try again. */
CREATE FUNCTION cdc_internal.clear_error(subscription uuid) RETURNS void
LANGUAGE sql AS $$
    UPDATE cdc_internal.deliveries
    SET state = CASE WHEN applied_lsn IS NULL THEN 'new' ELSE 'streaming' END, error = NULL
    WHERE subscription_id = subscription AND state IN ('retrying', 'stopped')
$$;

CREATE FUNCTION cdc_internal.expire(subscription uuid, reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE cdc_internal.deliveries
    SET state = 'expired', revision = revision + 1, blocked_by = NULL, error = jsonb_build_object(
        'sqlstate', 'ZC001', 'message', reason || '  The changes that it lacks are no longer kept.',
        'hint', format('CALL cdc.reinitialize_subscription(%L) has its tables copied again.', name))
    FROM cdc_internal.subscriptions WHERE id = subscription AND subscription_id = id AND state <> 'expired';
    IF FOUND THEN
        PERFORM cdc_internal.log_event(subscription, 'expire', reason, '{"sqlstate": "ZC001"}');
        RAISE LOG 'subscription "%" has expired', (SELECT name FROM cdc_internal.subscriptions WHERE id = subscription)
            USING DETAIL = reason;
        PERFORM cdc_internal.wake_agents();
    END IF;
END $$;

CREATE FUNCTION cdc_internal.refuse_expired(subscription text, delivery cdc_internal.deliveries) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF delivery.state = 'expired' THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('subscription "%s" has expired', subscription),
            DETAIL = delivery.error->>'message', HINT = delivery.error->>'hint';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.alter_subscription(
    caller cdc_internal.caller, subscription text, address text, new_if_not_empty text, new_read_only boolean,
    new_apply_mode text, new_fast_copy text, new_copy_jobs integer, new_on_drop text, new_commit_interval interval,
    new_string_columns text[], new_conflicts text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    altered cdc_internal.subscriptions;
BEGIN
    altered.id := (cdc_internal.interrupt_agent(caller, subscription)).subscription_id;
    UPDATE cdc_internal.subscriptions
    SET subscriber = CASE WHEN address = '' THEN subscriber ELSE address END,
        if_not_empty = coalesce(new_if_not_empty, if_not_empty), read_only = coalesce(new_read_only, read_only),
        apply_mode = coalesce(new_apply_mode, apply_mode), fast_copy = coalesce(new_fast_copy, fast_copy),
        copy_jobs = coalesce(new_copy_jobs, copy_jobs), on_drop = coalesce(new_on_drop, on_drop),
        commit_interval = coalesce(new_commit_interval, commit_interval),
        string_columns = coalesce(new_string_columns, string_columns)
    WHERE id = altered.id RETURNING * INTO altered;
    PERFORM cdc_internal.check_subscription(altered), cdc_internal.check_conflicts(altered, new_conflicts);
    IF new_conflicts IS NOT NULL THEN
        PERFORM cdc_internal.begin_declaration();
        PERFORM cdc_internal.set_conflicts(altered.publication_id, new_conflicts);
        PERFORM cdc_internal.interrupt_agent(caller, name) FROM cdc_internal.subscriptions WHERE two_way;
    END IF;
    PERFORM cdc_internal.clear_error(altered.id);
    PERFORM cdc_internal.log_event(altered.id, 'alter', format(
        'It has subscriber => %L, if_not_empty => %L, read_only => %s, apply_mode => %L, fast_copy => %L%s%s%s%s%s.',
        altered.subscriber, altered.if_not_empty, altered.read_only::text, altered.apply_mode, altered.fast_copy,
        ', copy_jobs => ' || altered.copy_jobs::text, ', on_drop => ' || quote_literal(altered.on_drop),
        ', commit_interval => ' || quote_literal(altered.commit_interval::text),
        ', string_columns => ' || quote_literal(altered.string_columns::text),
        ', conflicts => ' || quote_literal(new_conflicts)));
END $$;

CREATE PROCEDURE cdc.alter_subscription(
    name text, subscriber text DEFAULT '', if_not_empty text DEFAULT NULL, read_only boolean DEFAULT NULL,
    apply_mode text DEFAULT NULL, fast_copy text DEFAULT NULL, copy_jobs integer DEFAULT NULL,
    on_drop text DEFAULT NULL, commit_interval interval DEFAULT NULL, string_columns text[] DEFAULT NULL,
    conflicts text DEFAULT NULL)
BEGIN ATOMIC
    SELECT cdc_internal.alter_subscription(cdc_internal.caller(), name, subscriber, if_not_empty, read_only, apply_mode,
                                           fast_copy, copy_jobs, on_drop, commit_interval, string_columns, conflicts);
END;
COMMENT ON PROCEDURE cdc.alter_subscription IS
    'changes the options that are named, and has a stopped subscription tried again';

CREATE FUNCTION cdc_internal.pause_subscription(caller cdc_internal.caller, subscription text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    paused uuid := (cdc_internal.interrupt_agent(caller, subscription)).subscription_id;
BEGIN
    UPDATE cdc_internal.subscriptions SET is_paused = true WHERE id = paused;
    PERFORM cdc_internal.log_event(paused, 'pause', 'It was paused.');
END $$;

CREATE PROCEDURE cdc.pause_subscription(name text)
BEGIN ATOMIC
    SELECT cdc_internal.pause_subscription(cdc_internal.caller(), name);
END;
COMMENT ON PROCEDURE cdc.pause_subscription IS
    'delivers nothing that commits from now on; the queue keeps it, up to its limits';

/* Records what is to become of the transaction that a subscription is stopped at. */
CREATE FUNCTION cdc_internal.decide(subscription text, delivery cdc_internal.deliveries, decision text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF delivery.state <> 'stopped' OR delivery.error->'is_of_transaction' IS DISTINCT FROM 'true' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('subscription "%s" is not stopped at a transaction, so there is none to %s',
                             subscription, decision),
            HINT = coalesce(delivery.error->>'hint', 'cdc.subscription_status shows its state.');
    END IF;
    PERFORM cdc_internal.log_event(delivery.subscription_id, decision,
        format('Transaction %s is %s.  It had failed: %s', delivery.error->>'lsn',
               CASE decision WHEN 'skip' THEN 'skipped' WHEN 'keep' THEN 'applied where it meets no conflict'
                             ELSE 'forced through' END, delivery.error->>'message'),
        delivery.error);
END $$;

CREATE FUNCTION cdc_internal.resume_subscription(caller cdc_internal.caller, subscription text, on_conflict text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery cdc_internal.deliveries := cdc_internal.interrupt_agent(caller, subscription);
BEGIN
    PERFORM cdc_internal.require_choice('on_conflict', on_conflict, '{error, overwrite, keep}');
    PERFORM cdc_internal.check_conflicts(cdc_internal.subscription_named(subscription), on_conflict)
    WHERE on_conflict = 'keep';
    PERFORM cdc_internal.refuse_expired(subscription, delivery);
    PERFORM cdc_internal.decide(subscription, delivery, on_conflict) WHERE on_conflict <> 'error';
    UPDATE cdc_internal.subscriptions SET is_paused = false WHERE id = delivery.subscription_id;
    PERFORM cdc_internal.clear_error(delivery.subscription_id);
    PERFORM cdc_internal.log_event(delivery.subscription_id, 'resume', 'It was resumed.');
END $$;

CREATE PROCEDURE cdc.resume_subscription(name text, on_conflict text DEFAULT 'error')
BEGIN ATOMIC
    SELECT cdc_internal.resume_subscription(cdc_internal.caller(), name, on_conflict);
END;
COMMENT ON PROCEDURE cdc.resume_subscription IS
    'lets a paused or stopped subscription go on; '
    'with on_conflict => ''overwrite'', the publisher''s rows win in that one transaction, '
    'and with ''keep'' a two-way subscriber''s';

CREATE FUNCTION cdc_internal.skip_transaction(caller cdc_internal.caller, subscription text, lsn pg_lsn) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery cdc_internal.deliveries := cdc_internal.interrupt_agent(caller, subscription);
BEGIN
    PERFORM cdc_internal.require_argument('lsn', lsn);
    PERFORM cdc_internal.decide(subscription, delivery, 'skip');
    IF lsn <> (delivery.error->>'lsn')::pg_lsn THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('subscription "%s" is stopped at transaction %s, not %s',
                             subscription, delivery.error->>'lsn', lsn),
            HINT = 'Only that one can be skipped.  cdc.browse_commands() shows what it holds.';
    END IF;
    PERFORM cdc_internal.clear_error(delivery.subscription_id);
END $$;

CREATE PROCEDURE cdc.skip_transaction(subscription text, lsn pg_lsn)
BEGIN ATOMIC
    SELECT cdc_internal.skip_transaction(cdc_internal.caller(), subscription, lsn);
END;
COMMENT ON PROCEDURE cdc.skip_transaction IS
    'leaves out the rows of the transaction that a subscription is stopped at, and records that';

CREATE FUNCTION cdc_internal.reinitialize_subscription(caller cdc_internal.caller, subscription text, article regclass)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery    cdc_internal.deliveries := cdc_internal.interrupt_agent(caller, subscription);
    publication integer := (cdc_internal.subscription_named(subscription)).publication_id;
BEGIN
    PERFORM cdc_internal.begin_declaration();
    IF article IS NULL THEN
        UPDATE cdc_internal.subscriptions SET origin = NULL WHERE id = delivery.subscription_id;
        UPDATE cdc_internal.deliveries
        SET epoch = DEFAULT, state = DEFAULT, error = NULL, applied_lsn = NULL,
            kept_lsn = cdc_internal.present_lsn(publication)
        WHERE subscription_id = delivery.subscription_id;
        DELETE FROM cdc_internal.article_deliveries WHERE subscription_id = delivery.subscription_id;
    ELSE
        PERFORM cdc_internal.refuse_expired(subscription, delivery);
        INSERT INTO cdc_internal.article_deliveries (subscription_id, article_id, request)
        VALUES (delivery.subscription_id, (cdc_internal.article_of(publication, article)).id, gen_random_uuid())
        ON CONFLICT (subscription_id, article_id) DO UPDATE SET request = excluded.request;
        PERFORM cdc_internal.clear_error(delivery.subscription_id);
    END IF;
    PERFORM cdc_internal.log_event(delivery.subscription_id, 'reinitialize',
                                   format('%s to be copied again.',
                                          coalesce('Table ' || article::text || ' is', 'All tables are')));
END $$;

CREATE PROCEDURE cdc.reinitialize_subscription(name text, article regclass DEFAULT NULL)
BEGIN ATOMIC
    SELECT cdc_internal.reinitialize_subscription(cdc_internal.caller(), name, article);
END;
COMMENT ON PROCEDURE cdc.reinitialize_subscription IS
    'has the agent replace the subscriber''s copy of one table, or of all';

/*
 * Lets a subscription replace another publisher.  The permission holds for this epoch's snapshot alone, so a copy of
 * the database, which needs a new epoch, lacks it.
 */
CREATE FUNCTION cdc_internal.take_over_subscriber(caller cdc_internal.caller, subscription text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    delivery cdc_internal.deliveries := cdc_internal.interrupt_agent(caller, subscription);
BEGIN
    IF (cdc_internal.subscription_named(subscription)).origin IS NOT NULL
       AND delivery.applied_lsn IS NULL AND delivery.state <> 'expired'
    THEN
        PERFORM cdc_internal.clear_error(delivery.subscription_id);  -- snapshot => false still holds
    ELSE
        PERFORM cdc_internal.reinitialize_subscription(caller, subscription, NULL::regclass);
    END IF;
    PERFORM cdc_internal.log_event(delivery.subscription_id, 'take over', 'It is to replace its tables'' publisher.');
END $$;

CREATE PROCEDURE cdc.take_over_subscriber(subscription text)
BEGIN ATOMIC
    SELECT cdc_internal.take_over_subscriber(cdc_internal.caller(), subscription);
END;
COMMENT ON PROCEDURE cdc.take_over_subscriber IS
    'reinitializes a subscriber that another publisher has fed, or that was cut over, and shuts out that publisher';
