/*
 * Mirroring a remote publisher's tables.
 *
 * The publisher puts a "report" in the stream whenever a table has changed: its full description, and news of what no
 * catalog shows afterwards.  Ingest calls mirror() at that point.  It alters the shadow, and then does what an event
 * trigger does here after DDL, with the same follow_source().  So all that is declared on a distributor is as of its
 * stored position.
 *
 * A user's declaration takes the other way.  Its route waits as a request.  The log reader tells the publisher the
 * table's uses; the publisher locks and fits it, and reports it with the request's number; and there the route takes
 * effect.
 *
 * Nothing can be refused any more at that point.  Where follow_source() fails, the table is "in trouble": its instances
 * have a gap and its articles cannot be copied, until a later report can be followed.
 */

/*
 * The columns whose type has changed on the publisher, though a shadow keeps them as text.  follow_source() would not
 * see that.
 */
CREATE FUNCTION cdc_internal.hidden_conversions(old jsonb, new jsonb) RETURNS name[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT n.name
        FROM cdc_internal.columns_of(old->'description') o
        JOIN cdc_internal.columns_of(new->'description') n USING (number),
             LATERAL (SELECT old->'storage'->number::text->'base', new->'storage'->number::text->'base') bases(was, now)
        WHERE was <> now AND ((o.type).id = 'text'::regtype AND (was->>0)::oid <> 'text'::regtype
                              OR (n.type).id = 'text'::regtype AND (now->>0)::oid <> 'text'::regtype))
$$;

/* Puts a table "in trouble": its instances get a gap, and its subscribers must copy it again. */
CREATE FUNCTION cdc_internal.lose_track(lsn pg_lsn, source cdc_internal.sources, problem text, cure text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE cdc_internal.shadows
    SET trouble = problem, advice = concat_ws('  ', nullif(cure, ''), 'Then CALL cdc.restart_capture().')
    WHERE relation = source.relation;
    PERFORM cdc_internal.open_gap(id, lsn, problem)
    FROM cdc_internal.instances JOIN cdc_internal.low_marks ON instance_id = id
    WHERE source_id = source.id AND min_lsn <= lsn AND NOT cdc_internal.is_in_gap(id);
    PERFORM cdc_internal.call_for_copies(source, 'a change to it could not be followed');
END $$;

/* Takes a locked shadow's uses from the full description that it had to the one that it has. */
CREATE FUNCTION cdc_internal.follow_shadow(
    lsn pg_lsn, commit_time timestamptz, was cdc_internal.shadows, shadow regclass, news jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    full_description jsonb := cdc_internal.full_description_of(shadow);
    source           cdc_internal.sources := (SELECT s FROM cdc_internal.sources s WHERE relation = shadow);
    ready            integer[] :=
        ARRAY(SELECT id FROM jsonb_to_recordset(full_description->'uses') AS (use text, id integer)
              WHERE use = 'captured' AND NOT full_description ? 'is_provisional');
    has_begun        boolean;
    detail           text;
    hint             text;
BEGIN
    UPDATE cdc_internal.shadows SET trouble = NULL, advice = NULL WHERE relation = shadow AND trouble IS NOT NULL;
    IF source.id IS NULL THEN
        RETURN;
    END IF;
    UPDATE cdc_internal.low_marks SET min_lsn = lsn, min_time = commit_time, expired_lsn = lsn, swept_lsn = lsn
    WHERE instance_id = ANY (ready) AND min_lsn = cdc_internal.not_yet();
    has_begun := FOUND;
    PERFORM cdc_internal.renumber_columns(source) WHERE was.origin IS NULL;
    IF full_description @> '{"is_lost": true}' THEN
        PERFORM cdc_internal.lose_track(
            lsn, source, coalesce(
                full_description#>>'{hazard,detail}',
                'For a time, its replica identity or publication pg_cdc kept changes out of the stream.'),
            full_description#>>'{hazard,hint}');
        RETURN;
    END IF;

    BEGIN
        UPDATE cdc_internal.sources
        SET fills = nullif(news->'fills', 'null'),
            rewrite = nullif(ARRAY(SELECT jsonb_array_elements_text(nullif(news->'rewrite', 'null'))::name)
                             || CASE WHEN was.origin IS NOT NULL
                                     THEN cdc_internal.hidden_conversions(was.full_description, full_description) END,
                             '{}')
        WHERE id = source.id;
        PERFORM cdc_internal.follow_source(source.id, news->>'command', coalesce(news->'partitions', '[]'));
    EXCEPTION
        WHEN transaction_rollback OR insufficient_resources OR operator_intervention OR system_error
             OR lock_not_available THEN
            RAISE;
        WHEN OTHERS THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
            PERFORM cdc_internal.lose_track(lsn, source, rtrim(format(
                'The publisher has made a change that would have been refused: %s.  %s', SQLERRM, detail)), hint);
            RETURN;
    END;

    -- The publisher has read this full description after every row that did not fit the last.
    IF EXISTS (SELECT FROM unnest(ready) id WHERE cdc_internal.is_in_gap(id)) THEN
        PERFORM cdc_internal.announce(cdc_internal.hold_source(source.id), '{"resumes": true}');
    ELSIF has_begun AND NOT EXISTS (SELECT FROM cdc_internal.requests
                                    WHERE origin = was.origin AND id = (full_description->'request')::bigint
                                      AND route IS NOT NULL) THEN
        PERFORM cdc_internal.announce(cdc_internal.hold_source(source.id));
    END IF;
END $$;

/* A table's shadow, locked against declarations, or a new one.  On another cluster, tables are known by their names. */
CREATE FUNCTION cdc_internal.hold_shadow(table_origin oid, now jsonb) RETURNS cdc_internal.shadows
LANGUAGE plpgsql AS $$
DECLARE
    shadow cdc_internal.shadows := coalesce(
        (SELECT s FROM cdc_internal.shadows s WHERE origin = table_origin),
        (SELECT s FROM cdc_internal.shadows s
         WHERE origin IS NULL
           AND cdc_internal.name_in(full_description->'description')
               = CASE WHEN now IS NOT NULL THEN cdc_internal.name_in(now->'description') END
         LIMIT 1));
BEGIN
    IF EXISTS (SELECT FROM pg_class WHERE oid = shadow.relation) THEN
        EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', shadow.relation);
    ELSIF shadow.relation IS NULL AND now IS NOT NULL THEN
        INSERT INTO cdc_internal.shadows (relation, origin, full_description)
        VALUES (cdc_internal.new_shadow(), table_origin, now) RETURNING * INTO shadow;
    END IF;
    RETURN shadow;
END $$;

/* The news of a report that came late, with what the publisher may have missed but the catalog's traces show. */
CREATE FUNCTION cdc_internal.late_news(was cdc_internal.shadows, now jsonb, news jsonb) RETURNS jsonb
LANGUAGE sql STABLE
RETURN news || jsonb_build_object(
    'rewrite', cdc_internal.unseen_rewrite((was).full_description, now),
    'partitions', coalesce(news->'partitions', '[]') || to_jsonb(ARRAY(
        SELECT jsonb_build_object('change', change, 'moves_rows', true, 'is_removal', false) FROM (VALUES
            ('its partitions changed', (was).has_missed),
            ('a partition detached and attached again', EXISTS (
                SELECT FROM jsonb_each_text(now#>'{traces,attachments}')
                WHERE value <> (was).full_description#>'{traces,attachments}'->>key)),
            ('it was out of publication pg_cdc', EXISTS (
                SELECT FROM jsonb_each(now#>'{traces,memberships}')
                WHERE value <> (was).full_description#>'{traces,memberships}'->key))) c(change, holds)
        WHERE holds)));

/* Called by ingest for each report.  It returns the routes that take effect there. */
CREATE FUNCTION cdc_internal.mirror(lsn pg_lsn, commit_time timestamptz, report jsonb) RETURNS jsonb
LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    entry   record;
    was     cdc_internal.shadows;
    shadow  regclass;
    carried jsonb := '{}';
    routes  jsonb;
BEGIN
    IF report->'format' <> '1' THEN
        RAISE feature_not_supported USING
            MESSAGE = format('the publisher''s reports have format %s, which this release cannot read',
                             report->'format'),
            HINT = 'Upgrade the extension to the release of pgcdc.';
    END IF;
    PERFORM cdc_internal.mirror_schemas(report->'schemas') WHERE report ? 'schemas';

    FOR entry IN
        -- Reports that 0.1.0 left in the WAL fix the name of this key.
        SELECT relation, portrait AS full_description, news
        FROM jsonb_to_recordset(report->'tables') AS (relation oid, portrait jsonb, news jsonb)
    LOOP
        was := cdc_internal.hold_shadow(entry.relation, entry.full_description);
        IF entry.full_description IS NULL THEN
            carried := carried || jsonb_build_object(entry.relation, 9223372036854775807);
            PERFORM cdc_internal.keep_rights(s) FROM cdc_internal.sources s WHERE relation = was.relation;
            PERFORM cdc_internal.drop_shadow(was.relation) WHERE was.relation IS NOT NULL;
            PERFORM cdc_internal.follow_drop(s, report->>'command') FROM cdc_internal.sources s
            WHERE relation = was.relation;
        ELSIF (entry.full_description->'serial')::bigint < was.serial THEN
            UPDATE cdc_internal.shadows SET has_missed = true
            WHERE relation = was.relation AND entry.news->'partitions' <> '[]';
        ELSE
            carried := carried || jsonb_build_object(entry.relation, entry.full_description->'request');
            shadow := cdc_internal.update_shadow(was.relation, entry.full_description);
            PERFORM cdc_internal.place_shadows();
            PERFORM cdc_internal.follow_shadow(
                lsn, commit_time, was, shadow, jsonb_build_object('command', report->'command') || CASE
                    WHEN report ? 'command' AND NOT was.full_description ? 'is_provisional' AND NOT was.has_missed
                         AND NOT entry.news @> '{"is_late": true}' THEN entry.news
                    ELSE cdc_internal.late_news(was, entry.full_description, entry.news) END);
            -- We keep has_missed while a later report is known to come, since this one may be older than what was
            -- missed.
            UPDATE cdc_internal.shadows SET has_missed = false
            WHERE relation = shadow AND has_missed AND early_description IS NULL AND NOT EXISTS (
                SELECT FROM cdc_internal.requests r
                WHERE r.origin = entry.relation AND r.id > (entry.full_description->'request')::bigint);
        END IF;
    END LOOP;

    UPDATE cdc_internal.publisher SET is_mirrored = true WHERE report ? 'is_complete';
    PERFORM cdc_internal.place_shadows();
    PERFORM cdc_internal.drop_former_schemas() WHERE report ? 'schemas';
    PERFORM cdc_internal.follow_schemas();
    routes := cdc_internal.release_routes(carried);
    UPDATE cdc_internal.shadows SET full_description = full_description - 'is_newborn'
    WHERE origin = ANY (ARRAY(SELECT jsonb_object_keys(carried)::oid)) AND full_description ? 'is_newborn';
    RETURN routes;
END $$;
