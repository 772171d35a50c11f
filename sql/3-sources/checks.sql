/* When the checks of sql/plain/3-sources/guard.sql are made, and what is said where they were not. */

/* Checks every source, or those that this transaction may have altered or has named, and returns the outdated ones. */
CREATE FUNCTION cdc_internal.check_sources(everything boolean, named oid[]) RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source   cdc_internal.sources;
    outdated integer[] := '{}';
    altered  boolean;
BEGIN
    IF NOT cdc_internal.is_at_home() OR cdc_internal.is_remote() THEN
        RETURN outdated;
    END IF;
    PERFORM cdc_internal.check_own_publication();
    FOR source IN
        SELECT * FROM cdc_internal.sources
        WHERE everything OR watched && named OR EXISTS (SELECT FROM unnest(watched) w WHERE cdc_internal.may_be_altered(w))
        ORDER BY id
    LOOP
        PERFORM cdc_internal.check_source(source);
        altered := source.watched && named OR EXISTS (SELECT FROM unnest(source.watched) w WHERE cdc_internal.may_be_altered(w));
        IF cdc_internal.is_outdated(source) OR EXISTS (
            SELECT FROM cdc_internal.articles a
            WHERE source_id = source.id
              AND CASE WHEN altered OR definition->'types' <> '[]' THEN definition <> cdc_internal.define(a, source) END)
        THEN
            outdated := outdated || source.id;
        END IF;
    END LOOP;
    RETURN outdated;
END $$;

CREATE FUNCTION cdc_internal.refuse_old_snapshot() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE serialization_failure USING
        MESSAGE = 'could not serialize access: a table or its capture has changed since this transaction began',
        HINT = 'Retry the transaction.';
END $$;

CREATE FUNCTION cdc_internal.refuse_unseen_change(relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.require_shadow(relation) WHERE cdc_internal.is_remote();
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('table %s was changed while pg_cdc''s event triggers did not fire', relation),
        HINT = 'CALL cdc.restart_capture() takes up its new shape.';
END $$;

CREATE FUNCTION cdc_internal.refuse_outdated(relation regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM cdc_internal.refuse_old_snapshot();
    END IF;
    PERFORM cdc_internal.refuse_unseen_change(relation);
END $$;

/* Called from extension/src/postgres/hooks.rs for each table that a TRUNCATE reaches. */
CREATE FUNCTION cdc_internal.check_truncate(truncated oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance_name text := cdc_internal.run_at_latest_snapshot(format(
        'SELECT name FROM cdc_internal.leaves JOIN cdc_internal.instances USING (source_id) '
        'WHERE relation = %s::oid AND on_truncate = ''refuse'' AND cdc_internal.is_at_home() LIMIT 1', truncated));
BEGIN
    PERFORM cdc_internal.refuse_own_table(relation, 'History would be lost with no trace.  cdc.cleanup() and cdc.disable_db() remove it.')
    FROM cdc_internal.own_tables WHERE relation = truncated AND NOT cdc_internal.is_own_ddl() AND cdc_internal.is_at_home();
    IF instance_name IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot truncate table %s', truncated::regclass),
            DETAIL = format('Capture instance "%s" has on_truncate => ''refuse''.', instance_name),
            HINT = format('Use DELETE, or CALL cdc.alter_capture(%L, on_truncate => ''record'').', instance_name);
    END IF;
END $$;
