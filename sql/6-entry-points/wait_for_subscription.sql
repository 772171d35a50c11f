/* Waiting for a subscriber.  A stop gets two seconds' grace, since an agent may just have been started to try again. */
CREATE FUNCTION cdc_internal.wait_for_subscription(caller cdc_internal.caller, waited_for text, timeout interval)
RETURNS pg_lsn
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    started  timestamptz := clock_timestamp();
    declared cdc_internal.subscriptions;
    delivery cdc_internal.deliveries;
    target   pg_lsn;
    why      cdc.finding;
BEGIN
    PERFORM cdc_internal.require_replicator(caller);
    declared := cdc_internal.subscription_named(waited_for);
    IF cdc_internal.is_locked_for_writing('cdc_internal.subscriptions'::regclass) THEN
        RAISE active_sql_transaction USING
            MESSAGE = 'cannot wait for a subscription in a transaction that has created or changed one',
            HINT = 'Commit first.';
    END IF;
    PERFORM cdc.wait_for_capture(timeout);
    target := coalesce((SELECT complete_lsn FROM cdc_internal.queue_head(declared.publication_id)), '0/0');

    FOR round IN 1 .. 2147483647 LOOP
        declared := cdc_internal.subscription_named(waited_for);
        SELECT * INTO delivery FROM cdc_internal.deliveries WHERE subscription_id = declared.id;
        PERFORM cdc_internal.refuse_expired(waited_for, delivery);
        EXIT WHEN delivery.applied_lsn >= target AND NOT EXISTS (
            SELECT FROM cdc_internal.article_deliveries
            WHERE subscription_id = declared.id AND request IS NOT NULL AND request IS DISTINCT FROM fulfilled);

        IF clock_timestamp() - started >= timeout
           OR clock_timestamp() - started >= '2 s'
              AND (delivery.state = 'stopped' OR declared.is_paused AND timeout IS NULL) THEN
            SELECT * INTO why FROM cdc_internal.diagnose_subscriptions(caller, interval '0')
            WHERE object = 'subscription ' || waited_for ORDER BY severity LIMIT 1;
            RAISE USING
                ERRCODE = CASE WHEN clock_timestamp() - started >= timeout THEN '57014' ELSE '55000' END,
                MESSAGE = format(CASE WHEN clock_timestamp() - started >= timeout
                                      THEN 'timed out waiting for subscription "%s"'
                                      ELSE 'subscription "%s" is not being delivered' END, waited_for),
                DETAIL = coalesce(why.problem, 'It is behind.'), HINT = coalesce(why.advice, 'Allow it more time.');
        END IF;
        PERFORM cdc_internal.ask_for_reports() WHERE round % 50 = 1;
        PERFORM pg_sleep(least(0.001 * round, 0.02));
    END LOOP;
    RETURN delivery.applied_lsn;
END $$;

CREATE FUNCTION cdc.wait_for_subscription(name text, timeout interval DEFAULT NULL) RETURNS pg_lsn
LANGUAGE sql
RETURN cdc_internal.wait_for_subscription(cdc_internal.caller(), name, timeout);
COMMENT ON FUNCTION cdc.wait_for_subscription IS
    'waits until the subscriber has all that committed before the call, and returns its position';
