/*
 * Finding the changes that no event trigger has reported.  A stamp sums the versions of catalog rows, which is cheap to
 * do for all tables.
 */

CREATE FUNCTION cdc_internal.version_of(version xid, place tid) RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtidextended(place, version::text::bigint);

/* The stamp of users' types.  The log reader watches it, since a new label or attribute brings no Relation message. */
CREATE FUNCTION cdc_internal.types_stamp() RETURNS numeric
LANGUAGE sql STABLE
RETURN (SELECT coalesce(sum(cdc_internal.version_of(version, place)), 0) FROM (
    SELECT xmin, ctid FROM pg_enum
    UNION ALL SELECT xmin, ctid FROM pg_type WHERE oid >= 16384 AND typtype IN ('e', 'd', 'r')
    UNION ALL SELECT xmin, ctid FROM pg_constraint WHERE contypid >= 16384
    UNION ALL SELECT a.xmin, a.ctid FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid
              WHERE c.oid >= 16384 AND relkind = 'c' AND attnum > 0) versions(version, place));

/* The stamps that differ from the recorded ones.  That of a table that is gone is NULL. */
CREATE FUNCTION cdc_internal.new_stamps(sources_only boolean) RETURNS TABLE (relation regclass, stamp numeric)
LANGUAGE sql STABLE AS $$
    WITH own AS (
        SELECT id, sum(cdc_internal.version_of(version, place)) AS stamp FROM (
            SELECT oid, xmin, ctid FROM pg_class
            UNION ALL SELECT c.oid, n.xmin, n.ctid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            UNION ALL SELECT attrelid, xmin, ctid FROM pg_attribute WHERE attnum > 0
            UNION ALL SELECT adrelid, xmin, ctid FROM pg_attrdef
            UNION ALL SELECT conrelid, xmin, ctid FROM pg_constraint
            UNION ALL SELECT indrelid, xmin, ctid FROM pg_index
            UNION ALL SELECT indrelid, c.xmin, c.ctid FROM pg_index JOIN pg_class c ON c.oid = indexrelid
            UNION ALL SELECT unnest(ARRAY[inhparent, inhrelid]), xmin, ctid FROM pg_inherits
            UNION ALL SELECT prrelid, xmin, ctid FROM pg_publication_rel
            UNION ALL SELECT refobjid, v.* FROM pg_sequence s JOIN pg_class c ON c.oid = seqrelid
                      CROSS JOIN LATERAL (VALUES (s.xmin, s.ctid), (c.xmin, c.ctid)) v
                      JOIN pg_depend
                          ON (classid, objid, refclassid) = ('pg_class'::regclass, seqrelid, 'pg_class'::regclass)
        ) versions(id, version, place) WHERE id >= 16384 GROUP BY id
    ), shared AS (
        SELECT cdc_internal.types_stamp() + coalesce(sum(cdc_internal.version_of(version, place)), 0) AS stamp FROM (
            SELECT xmin, ctid FROM pg_publication
            UNION ALL SELECT xmin, ctid FROM pg_proc WHERE oid >= 16384 AND provolatile = 'i'
                      AND pronamespace IN (SELECT oid FROM cdc_internal.user_schemas)
            UNION ALL SELECT xmin, ctid FROM pg_auth_members) versions(version, place)
    ), now AS (
        SELECT t.oid, sum(own.stamp) + (TABLE shared) AS stamp
        FROM cdc_internal.user_tables t LEFT JOIN cdc_internal.sources ON relation = t.oid
        CROSS JOIN unnest(coalesce(watched, ARRAY[t.oid])) part JOIN own ON own.id = part GROUP BY t.oid
    )
    SELECT coalesce(now.oid::regclass, known.relation), now.stamp
    FROM now FULL JOIN (SELECT * FROM cdc_internal.tables LEFT JOIN cdc_internal.stamps USING (relation)) known
        ON known.relation::oid = now.oid
    WHERE (now.stamp = known.stamp) IS NOT TRUE AND (NOT sources_only OR known.uses <> '[]')
$$;

/*
 * Reports up to 100 tables.  It says "more" where there may be others, and "later" where a source that may have changed
 * unseen is locked.  A source's lock keeps its columns as they are reported until that has committed.
 */
CREATE FUNCTION cdc_internal.poll(sources_only boolean) RETURNS text
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
DECLARE
    changed record;
    source  cdc_internal.sources;
    news    jsonb;
    entries jsonb[] := '{}';
    outcome text := 'done';
    more    jsonb := '{}';
BEGIN
    FOR changed IN SELECT * FROM cdc_internal.new_stamps(sources_only) ORDER BY stamp IS NOT NULL, relation LOOP
        BEGIN
            INSERT INTO cdc_internal.own_ddl DEFAULT VALUES;
            PERFORM cdc_internal.hold_table(changed.relation);
            news := '{}';
            FOR source IN SELECT s.* FROM cdc_internal.sources s JOIN cdc_internal.user_tables ON oid = relation
                          WHERE relation = changed.relation LOOP
                BEGIN
                    EXECUTE format('LOCK TABLE %s IN ACCESS SHARE MODE', source.relation);
                    news := cdc_internal.follow(source, is_late => true);
                EXCEPTION WHEN feature_not_supported OR insufficient_privilege THEN
                    NULL;  -- its full description says why
                END;
            END LOOP;
            entries := entries || cdc_internal.entry(changed.relation, news);
            INSERT INTO cdc_internal.stamps SELECT changed.relation, changed.stamp WHERE changed.stamp IS NOT NULL
            ON CONFLICT (relation) DO UPDATE SET stamp = excluded.stamp;
            DELETE FROM cdc_internal.own_ddl;
        EXCEPTION WHEN lock_not_available OR deadlock_detected OR undefined_table THEN
            outcome := CASE WHEN cdc_internal.triggers_fire() AND NOT cdc_internal.triggers_may_be_skipped()
                                 AND (SELECT schemas IS NOT NULL FROM cdc_internal.service) THEN outcome
                            ELSE 'later' END;
        END;
        IF cardinality(entries) = 100 THEN
            outcome := 'more';
            EXIT;
        END IF;
    END LOOP;

    SELECT jsonb_build_object('schemas', now)
        || CASE WHEN outcome = 'done' AND NOT sources_only THEN '{"is_complete": true}' ELSE '{}' END::jsonb
    INTO more FROM cdc_internal.service, cdc_internal.schema_names() now WHERE schemas IS DISTINCT FROM now;
    UPDATE cdc_internal.service SET schemas = more->'schemas' WHERE more ? 'is_complete';
    PERFORM cdc_internal.report(entries, coalesce(more, '{}'));
    RETURN outcome;
END $$;

/*
 * The sources' full descriptions that are later than a serial, and the last serial.  In SQL_ASCII they are any bytes,
 * so they go as hex.
 */
CREATE FUNCTION cdc_internal.latest(known bigint) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_array(
        encode(convert_to(coalesce(jsonb_agg(portrait || jsonb_build_object('serial', serial)), '[]')::text,
                          cdc_internal.stream_encoding()), 'hex'),
        coalesce(max(serial), known))
    FROM cdc_internal.tables WHERE serial > known AND uses <> '[]'
$$;
