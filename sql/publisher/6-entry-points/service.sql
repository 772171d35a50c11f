/* What the log reader and the agents call on the publisher. */

/* A value that changes with our publications, and with the control table's place in them. */
CREATE FUNCTION cdc_internal.publication_stamp() RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT concat_ws(' ', r.oid, p.oid, CASE WHEN cdc_internal.triggers_fire() IS NULL THEN p.xmin::text END,
                         cdc_internal.parents_publication())
        FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid
        WHERE pubname = 'pg_cdc' AND prrelid = 'cdc_internal.control'::regclass AND cdc_internal.is_decoded(prrelid));

/*
 * Releases one source, and tells whether there was one.  We take one in each transaction, so that we hold no table's
 * lock while we wait for another's.
 */
CREATE FUNCTION cdc_internal.release_one() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source cdc_internal.sources := (SELECT s FROM cdc_internal.sources s LIMIT 1);
BEGIN
    PERFORM cdc_internal.give_up(source) WHERE source.id IS NOT NULL;
    RETURN source.id IS NOT NULL;
END $$;

/* Drops the slot, after which the event triggers do nothing. */
CREATE FUNCTION cdc_internal.drop_distributors_slot() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    slot record;
BEGIN
    LOOP
        SELECT slot_name, active_pid INTO slot FROM cdc_internal.service JOIN pg_replication_slots USING (slot_name)
        WHERE database = current_database();
        EXIT WHEN NOT FOUND;
        IF slot.active_pid IS NULL THEN
            PERFORM pg_drop_replication_slot(slot.slot_name);
        ELSE
            PERFORM pg_terminate_backend(slot.active_pid), pg_sleep(0.02);
        END IF;
    END LOOP;
END $$;

/* Leaves the user's tables as they were, and no slot.  cdc.set_context() keeps working. */
CREATE PROCEDURE cdc_internal.clear()
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.drop_distributors_slot();
    WHILE cdc_internal.release_one() LOOP
        COMMIT;
    END LOOP;
END $$;

CREATE PROCEDURE cdc.remove_pg_cdc()
LANGUAGE plpgsql AS $$
BEGIN
    CALL cdc_internal.clear();
    COMMIT;
    SET LOCAL client_min_messages = warning;
    DROP EVENT TRIGGER IF EXISTS pg_cdc_ddl, pg_cdc_rewrite, pg_cdc_index, pg_cdc_unlogging;
    DROP PUBLICATION IF EXISTS pg_cdc, pg_cdc_parents;
    DROP ROUTINE cdc.set_context, cdc.remove_pg_cdc;
    DROP SCHEMA cdc;
    DROP SCHEMA cdc_internal CASCADE;
END $$;
COMMENT ON PROCEDURE cdc.remove_pg_cdc IS
    'drops the slot and all else of pg_cdc, and gives tables their replica identity back';

/* Starts afresh for a distributor.  The slot must be made after this has committed. */
CREATE FUNCTION cdc_internal.prepare(slot name) RETURNS void
LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    DELETE FROM cdc_internal.service;
    -- At a restart our tables are there already, so a refusal would only prolong the gap.  diagnose() goes on naming
    -- it.
    PERFORM cdc_internal.check_other_publications() WHERE NOT FOUND;
    DELETE FROM cdc_internal.tables;
    DELETE FROM cdc_internal.stamps;
    IF FOUND OR EXISTS (SELECT FROM pg_publication_tables WHERE pubname = 'pg_cdc' AND schemaname = 'cdc_internal') THEN
        DROP PUBLICATION IF EXISTS pg_cdc;
    END IF;
    DROP PUBLICATION IF EXISTS pg_cdc_parents;
    PERFORM cdc_internal.create_own_publication();
    CREATE PUBLICATION pg_cdc_parents WITH (publish = 'insert', publish_via_partition_root = false);
    PERFORM cdc_internal.finish_publication('pg_cdc_parents');
    INSERT INTO cdc_internal.service (slot_name, has_triggers) VALUES (slot, cdc_internal.create_triggers());
    UPDATE cdc_internal.service SET publication = cdc_internal.publication_stamp();
END $$;

/* The state of the publisher, for a log reader that has stored all below an LSN. */
CREATE FUNCTION cdc_internal.look(slot name, stored pg_lsn) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'seen', pg_current_snapshot(), 'next_xid', pg_snapshot_xmax(pg_current_snapshot())::text::numeric,
            'log_end', pg_current_wal_flush_lsn(), 'restart_lsn', restart_lsn, 'confirmed_lsn', confirmed_flush_lsn,
            'walsender', active_pid, 'failover', to_jsonb(r) @> '{"failover": true}' IS TRUE,
            -- A walsender fails on a publication that did not exist yet at the point that it decodes.
            'has_parents_publication', restart_lsn > parents_lsn IS TRUE,
            'has_triggers', fire, 'types', CASE WHEN fire IS NOT TRUE THEN cdc_internal.types_stamp()::text END,
            'is_synchronous', EXISTS (
                SELECT FROM regexp_matches(current_setting('synchronous_standby_names'),
                                           '"([^"]*)"|([^ ,()]+)', 'g') name
                WHERE lower(coalesce(name[1], name[2])) IN ('*', lower(current_setting('application_name')))),
            'fault', CASE
                WHEN s.slot_name <> slot THEN 'Another distributor has taken over the publisher.'
                WHEN slot_fault IS NOT NULL THEN slot_fault
                WHEN pg_current_wal_flush_lsn() < stored THEN 'The publisher has been restored to an earlier state.'
                WHEN publication IS DISTINCT FROM cdc_internal.publication_stamp()
                    THEN 'Publication pg_cdc or pg_cdc_parents has been altered or dropped on the publisher.'
            END)
        FROM cdc_internal.service s LEFT JOIN pg_replication_slots r USING (slot_name),
             cdc_internal.triggers_fire() fire, cdc_internal.slot_fault(slot, r, stored));
END $$;

/*
 * Makes the caller the one log reader that may change uses.  One that has been replaced may still have a call on its
 * way, with uses that no longer hold.
 */
CREATE FUNCTION cdc_internal.take_turn(slot name, new_turn text) RETURNS void
LANGUAGE sql AS $$
    UPDATE cdc_internal.service SET turn = new_turn, parents_lsn = coalesce(parents_lsn, pg_current_wal_insert_lsn())
    WHERE slot_name = slot
$$;

CREATE FUNCTION cdc_internal.set_published(schemas name[]) RETURNS void
LANGUAGE sql AS $$ UPDATE cdc_internal.service SET published = $1 WHERE published <> $1 $$;

/*
 * Carries out a table's requests, or fails with 55P03.  Autovacuum gives way only to one who has waited for
 * deadlock_timeout, which takes a superuser to shorten.  So the first lock is one whose waiter holds up no reader or
 * writer.
 */
CREATE FUNCTION cdc_internal.carry_out(own_turn text, used oid, number bigint, uses jsonb) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '1500ms' AS $$
DECLARE
    news jsonb;
BEGIN
    PERFORM FROM cdc_internal.service WHERE turn = own_turn FOR SHARE;
    IF NOT FOUND THEN
        RAISE transaction_rollback USING MESSAGE = 'another log reader has taken over';
    END IF;
    INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
    IF EXISTS (SELECT FROM cdc_internal.user_tables WHERE oid = used) THEN
        IF uses <> '[]' THEN
            PERFORM cdc_internal.check_usable(used, false);
            EXECUTE format('LOCK TABLE %s %s IN SHARE UPDATE EXCLUSIVE MODE',
                           (SELECT 'ONLY' FROM pg_class WHERE oid = used AND relkind = 'r'), used::regclass);
        END IF;
        SET LOCAL lock_timeout = '100ms';
        news := cdc_internal.set_uses(used, uses);
    END IF;
    PERFORM cdc_internal.hold_table(used);
    UPDATE cdc_internal.tables SET request = number WHERE relation = used;
    PERFORM cdc_internal.report(ARRAY[cdc_internal.entry(used, news, is_forced => true)]);
    DELETE FROM cdc_internal.own_ddl;
END $$;

/* Returns an LSN that is past every commit so far.  The caller's own commit then flushes the WAL that far. */
CREATE FUNCTION cdc_internal.flush_log() RETURNS pg_lsn
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
    DELETE FROM cdc_internal.own_ddl;
    SELECT pg_current_wal_insert_lsn() FROM set_config('synchronous_commit', 'local', true);
$$;

/*
 * What the caller's snapshot sees, for an agent that copies under it: which transactions, and which full descriptions
 * of the articles and of the tables in some schemas.  The tables of "wanted" that have changed since theirs are
 * "outdated".
 */
CREATE FUNCTION cdc_internal.visibility(articles oid[], wanted oid[], schemas name[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
BEGIN
    PERFORM cdc_internal.refuse_detaching(s) FROM cdc_internal.sources s WHERE relation = ANY (wanted);
    RETURN cdc_internal.visibility_of(seen) || jsonb_build_object(
        'serials', (SELECT coalesce(jsonb_object_agg(relation::oid, serial), '{}') FROM cdc_internal.tables
                    WHERE relation = ANY (articles) OR portrait#>>'{description,schema}' = ANY (schemas)),
        'outdated', ARRAY(
            SELECT relation::oid::bigint FROM cdc_internal.tables
            WHERE CASE WHEN relation = ANY (wanted)
                       THEN portrait - 'traces' IS DISTINCT FROM cdc_internal.describe_fully(relation) - 'traces' END));
END $$;

/* For a cutover. */
CREATE FUNCTION cdc_internal.close_articles(articles jsonb, is_closed boolean) RETURNS boolean
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
    SELECT cdc_internal.close_tables(articles, is_closed);
    DELETE FROM cdc_internal.own_ddl;
    SELECT true;
$$;

/* Has the log reader look at these tables again, whatever their stamps say. */
CREATE FUNCTION cdc_internal.forget_stamps(relations oid[]) RETURNS void
LANGUAGE sql AS $$ DELETE FROM cdc_internal.stamps WHERE relation = ANY (relations) $$;
