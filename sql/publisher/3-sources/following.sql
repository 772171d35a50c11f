/*
 * Keeping the sources fit for their uses, and reporting the tables that have changed.
 * sql/6-entry-points/remote/mirror.sql reads the reports.
 */

CREATE FUNCTION cdc_internal.start_decoding(relation oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.stop_decoding(cdc_internal.membership_of(relation));
    EXECUTE format('ALTER PUBLICATION pg_cdc ADD TABLE ONLY %s', relation::regclass);
END $$;

CREATE FUNCTION cdc_internal.stop_decoding(membership oid) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    EXECUTE (SELECT format('ALTER PUBLICATION pg_cdc DROP TABLE ONLY %s', prrelid::regclass) FROM pg_publication_rel
             WHERE oid = membership);
END $$;

/* The trigger's argument names the instance, because our tables might not show it to an old snapshot. */
CREATE FUNCTION cdc_internal.refuse_truncate() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF cdc_internal.is_at_home() THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot truncate table %s', TG_RELID::regclass),
            DETAIL = format('Capture instance "%s" has on_truncate => ''refuse''.', TG_ARGV[0]),
            HINT = format(
                'Use DELETE, or on the distributor CALL cdc.alter_capture(%L, on_truncate => ''record'').', TG_ARGV[0]);
    END IF;
    RETURN NULL;
END $$;

/* TRUNCATE fires no event trigger, so a table that is to refuse it gets a trigger of its own. */
CREATE FUNCTION cdc_internal.fit_truncate(candidates oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    leaf record;
BEGIN
    FOR leaf IN
        SELECT c.oid::regclass AS name, instance FROM pg_class c
        LEFT JOIN pg_trigger ON (tgrelid, tgname) = (c.oid, 'pg_cdc_refuse_truncate'),
        LATERAL (SELECT min(name) FROM cdc_internal.leaves JOIN cdc_internal.uses USING (source_id)
                 WHERE relation = c.oid AND refuses_truncate) refusing(instance)
        WHERE c.oid = ANY (candidates) AND tgargs IS DISTINCT FROM convert_to(instance, getdatabaseencoding()) || '\x00'
    LOOP
        EXECUTE format(CASE WHEN leaf.instance IS NULL THEN 'DROP TRIGGER pg_cdc_refuse_truncate ON %s' ELSE
            'CREATE OR REPLACE TRIGGER pg_cdc_refuse_truncate BEFORE TRUNCATE ON %1$s '
            'EXECUTE FUNCTION cdc_internal.refuse_truncate(%2$L); '
            'ALTER TABLE %1$s ENABLE ALWAYS TRIGGER pg_cdc_refuse_truncate' END, leaf.name, leaf.instance);
    END LOOP;
END $$;

/* Takes the right to report a table, and keeps it to the end of the transaction. */
CREATE FUNCTION cdc_internal.hold_table(held regclass) RETURNS cdc_internal.tables
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.tables (relation) VALUES (held) ON CONFLICT DO NOTHING;
    SELECT * FROM cdc_internal.tables WHERE relation = held FOR UPDATE;
$$;

/* Gives a locked source's tables the settings that they had before we used them. */
CREATE FUNCTION cdc_internal.release(source cdc_internal.sources) RETURNS void
LANGUAGE sql AS $$
    UPDATE cdc_internal.tables SET uses = '[]' WHERE relation = source.relation;
    SELECT cdc_internal.update_leaves(source, is_used => false);
    SELECT cdc_internal.fit_truncate(source.watched);
    DELETE FROM cdc_internal.sources WHERE id = source.id;
    SELECT cdc_internal.fit_parent(source.relation);
$$;

/* Locks and releases a source.  One that has got another owner can only leave the publication. */
CREATE FUNCTION cdc_internal.give_up(source cdc_internal.sources) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_sources(ARRAY[source.id]);
    PERFORM cdc_internal.hold_table(source.relation), cdc_internal.release(source);
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'table % keeps the replica identity that pg_cdc gave it, since role % no longer owns it',
        source.relation, current_user;
    UPDATE cdc_internal.tables SET uses = '[]' WHERE relation = source.relation;
    DELETE FROM cdc_internal.leaves WHERE source_id = source.id;
    DELETE FROM cdc_internal.sources WHERE id = source.id;
    PERFORM cdc_internal.fit_parent(source.relation);
    PERFORM cdc_internal.stop_decoding(cdc_internal.membership_of(part)) FROM unnest(source.watched) part
    WHERE part NOT IN (SELECT relation FROM cdc_internal.leaves);
END $$;

/*
 * Records a source as it is, fits what has changed, and returns the news.  One that is found late may have had writers
 * meanwhile: a new partition is locked before its size is believed, and a former one's bound may pick others' rows by
 * now.
 */
CREATE FUNCTION cdc_internal.follow(was cdc_internal.sources, is_late boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    source     cdc_internal.sources;
    now        jsonb;
    partitions jsonb;
BEGIN
    PERFORM cdc_internal.lock_types(was.relation);
    now := cdc_internal.describe(was.relation);
    IF is_late THEN
        PERFORM cdc_internal.check_usable(was.relation, false),
                cdc_internal.lock_for_use(array_agg(relation), needs_old_rows => true)
        FROM cdc_internal.tree(was.relation)
        WHERE is_leaf AND relation NOT IN (SELECT relation FROM cdc_internal.leaves WHERE source_id = was.id)
        HAVING count(*) > 0;
    ELSE
        PERFORM cdc_internal.lock_for_new_forms(ARRAY[was.id]);
    END IF;
    SELECT coalesce(jsonb_agg(to_jsonb(p) - CASE WHEN is_late THEN 'bound' ELSE '' END), '[]') INTO partitions
    FROM cdc_internal.partition_changes(was) p;

    source := cdc_internal.record_description(was, now, refits => (SELECT has_triggers FROM cdc_internal.service));
    PERFORM cdc_internal.update_leaves(source, is_used => true);
    -- It locks a default partition, which a command on the table alone must not wait for.
    PERFORM cdc_internal.record_bounds(source, everything => is_late OR now <> was.description)
    WHERE is_late OR now <> was.description OR source.watched <> was.watched OR partitions <> '[]'
       OR NOT EXISTS (SELECT FROM cdc_internal.leaves WHERE source_id = source.id AND bound IS NOT NULL);
    PERFORM cdc_internal.fit_parent(source.relation) WHERE is_late;
    PERFORM cdc_internal.fit_truncate(was.watched || source.watched) WHERE partitions <> '[]';
    RETURN jsonb_build_object('rewrite', was.rewrite, 'fills', was.fills, 'partitions', partitions);
END $$;

/*
 * Gives a table these uses.  Once it returns, all that wrote to it before are visible, and all that write later are
 * decoded as they need.
 */
CREATE FUNCTION cdc_internal.set_uses(used regclass, new_uses jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    needs_old_rows boolean :=
        new_uses @> '[{"needs_old_rows": true}]' OR NOT (SELECT has_triggers FROM cdc_internal.service);
    source         cdc_internal.sources := (SELECT s FROM cdc_internal.sources s WHERE relation = used);
    news           jsonb := '{}';
BEGIN
    IF new_uses = '[]' THEN
        PERFORM cdc_internal.give_up(source) WHERE source.id IS NOT NULL;
        RETURN news;
    END IF;
    PERFORM cdc_internal.lock_sources(ARRAY[source.id]) WHERE source.id IS NOT NULL AND NOT needs_old_rows;
    PERFORM cdc_internal.check_usable(used, needs_old_rows), cdc_internal.lock_for_use(ARRAY[used], needs_old_rows);
    PERFORM cdc_internal.hold_table(used), cdc_internal.lock_types(used);

    SELECT * INTO source FROM cdc_internal.sources WHERE relation = used;
    IF FOUND THEN
        news := cdc_internal.follow(source, is_late => true);
    ELSE
        INSERT INTO cdc_internal.sources (relation, description, watched)
        VALUES (used, cdc_internal.describe(used), cdc_internal.watched(used));
    END IF;
    UPDATE cdc_internal.tables SET uses = new_uses WHERE relation = used;
    UPDATE cdc_internal.sources s SET key = cdc_internal.published_key(s)
    WHERE relation = used RETURNING * INTO source;
    PERFORM cdc_internal.fit_leaf(relation) FROM cdc_internal.leaves WHERE source_id = source.id;
    PERFORM cdc_internal.update_leaves(source, is_used => true);
    PERFORM cdc_internal.record_bounds(source, everything => true), cdc_internal.fit_truncate(source.watched);
    PERFORM cdc_internal.fit_parent(used);
    PERFORM cdc_internal.check_source(source), cdc_internal.check_uses(source);
    RETURN news;
END $$;

/* A held table's part of a report, or NULL if there is nothing to say. */
CREATE FUNCTION cdc_internal.entry(held regclass, news jsonb, is_forced boolean DEFAULT false, among oid[] DEFAULT NULL)
RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    now jsonb := cdc_internal.describe_fully(held, among);
BEGIN
    IF now IS NULL THEN
        PERFORM cdc_internal.release(s) FROM cdc_internal.sources s WHERE relation = held;
        DELETE FROM cdc_internal.stamps WHERE relation = held;
        DELETE FROM cdc_internal.tables WHERE relation = held;
        RETURN jsonb_build_object('relation', held::oid::bigint);
    END IF;
    UPDATE cdc_internal.tables SET portrait = now, serial = nextval('cdc_internal.serials')
    WHERE relation = held AND (is_forced OR portrait IS DISTINCT FROM now)
    RETURNING jsonb_build_object('relation', held::oid::bigint, 'portrait', now || jsonb_build_object('serial', serial),
                                 'news', news) INTO now;
    RETURN now;
END $$;

/*
 * Sends entries in reports of at most 100.  The distributor takes a few locks for each table, and may commit between
 * two reports.
 */
CREATE FUNCTION cdc_internal.report(entries jsonb[], more jsonb DEFAULT '{}') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    entries := coalesce(array_remove(entries, NULL), '{}');
    FOR start IN 1 .. greatest(cardinality(entries), (more - 'command' <> '{}')::integer) BY 100 LOOP
        PERFORM cdc_internal.send(
            'report', '', (more || jsonb_build_object('format', 1, 'tables', entries[start : start + 99]))::text);
    END LOOP;
END $$;
