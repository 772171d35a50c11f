/* Subscriptions.  Declaring one touches no subscriber: an agent does all of that. */

CREATE FUNCTION cdc_internal.create_subscription(
    caller cdc_internal.caller, new_name text, publication text, address text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription uuid;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'create a subscription');
    PERFORM cdc_internal.begin_declaration();
    PERFORM cdc_internal.require_name(new_name);
    IF trim(address) = '' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must not be empty',
            HINT = 'Leave it out for a subscription whose agent is given --subscriber.';
    ELSIF address ~ '(^|[[:space:]''?&])(ssl)?password[[:space:]]*=' OR address ~ 'postgres(ql)?://[^/@:]*:[^/@]*@' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'subscriber must not hold a password',
            HINT = 'The agent finds it as psql would: put it in the password file where the agent runs.';
    END IF;

    INSERT INTO cdc_internal.subscriptions (name, publication_id, subscriber)
    VALUES (new_name, cdc_internal.publication_id(publication), address)
    ON CONFLICT DO NOTHING RETURNING id INTO subscription;
    IF NOT FOUND THEN
        RAISE duplicate_object USING
            MESSAGE = format('subscription "%s" already exists', new_name),
            HINT = 'Choose another name, or call cdc.drop_subscription() first.';
    END IF;
    INSERT INTO cdc_internal.deliveries (subscription_id) VALUES (subscription);
    NOTIFY pg_cdc_subscriptions;
END $$;

CREATE PROCEDURE cdc.create_subscription(name text, publication text, subscriber text DEFAULT NULL)
BEGIN ATOMIC
    SELECT cdc_internal.create_subscription(cdc_internal.caller(), name, publication, subscriber);
END;
COMMENT ON PROCEDURE cdc.create_subscription IS
    'keeps a publication''s queue for one more database, which pgcdc agent fills and feeds';

CREATE FUNCTION cdc_internal.drop_subscription(caller cdc_internal.caller, dropped text, if_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'drop a subscription');
    DELETE FROM cdc_internal.subscriptions WHERE name = dropped;
    IF FOUND THEN
        NOTIFY pg_cdc_subscriptions;
    ELSIF if_exists THEN
        RAISE NOTICE 'subscription "%" does not exist, skipping', dropped;
    ELSE
        RAISE undefined_object USING
            MESSAGE = format('subscription "%s" does not exist', dropped),
            HINT = 'cdc.subscription_status lists those that do.';
    END IF;
END $$;

CREATE PROCEDURE cdc.drop_subscription(name text, if_exists boolean DEFAULT false)
BEGIN ATOMIC
    SELECT cdc_internal.drop_subscription(cdc_internal.caller(), name, if_exists);
END;
COMMENT ON PROCEDURE cdc.drop_subscription IS 'stops feeding a subscriber; its tables stay as they are';

