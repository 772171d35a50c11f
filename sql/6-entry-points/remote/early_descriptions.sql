/*
 * Following a publisher that has no event triggers.  There the log reader finds a change in the catalog, and so its
 * report comes late: rows of the new shape can be ahead of it in the stream.
 *
 * The log reader therefore looks at the catalog before it hands over a batch with a Relation message, and brings what
 * it finds as an early description.  We adopt that at the first row which fits it.  Rows from before the change may
 * still follow, so we take from it only what lets more rows in, and no new constraint, key or name.  The report does
 * the rest when it comes.  It also repeats any marker, since only then have all rows of the old shape gone by.
 */

/*
 * The columns whose values may have changed with no row in the WAL, by the traces_of() in two full descriptions.  A
 * dropped column's trace has no name.  "is_touched" means that the column's row in pg_attribute has changed.
 */
CREATE FUNCTION cdc_internal.unseen_rewrite(old jsonb, new jsonb) RETURNS name[]
LANGUAGE sql STABLE AS $$
    WITH columns AS (
        SELECT n.value->>0 AS name, o.value->>0 AS former_name, o.value IS NULL AS is_new,
               n.value IS DISTINCT FROM o.value AS is_touched,
               -- Its labels or attributes differ.  Even a new label may have been used, and then renamed.
               new#>'{traces,forms}'->key <> old#>'{traces,forms}'->key AS has_new_forms
        FROM jsonb_each(new#>'{traces,columns}') n LEFT JOIN jsonb_each(old#>'{traces,columns}') o USING (key)
        WHERE old ? 'traces')
    SELECT ARRAY(
        SELECT name::name FROM columns
        WHERE has_new_forms OR name IS NOT NULL AND is_touched AND (
            EXISTS (SELECT FROM jsonb_each(new#>'{traces,files}') WHERE value <> old#>'{traces,files}'->key)
            -- Rows in between may have had another column under this name.
            OR is_new AND EXISTS (SELECT FROM columns WHERE name IS NULL AND is_touched)
            OR name IS DISTINCT FROM former_name AND name IN (SELECT former_name FROM columns)))
$$;

/* As much of an early description as is safe to adopt: its columns, with the former name, keys, partitions and uses. */
CREATE FUNCTION cdc_internal.provisional(former jsonb, early jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT early || jsonb_build_object(
        'is_provisional', true, 'bounds', '{}'::jsonb, 'early_leaves', early->'leaves',
        'description', early->'description' || jsonb_build_object('schema', former#>'{description,schema}',
                                                                  'name', former#>'{description,name}'),
        'keys', ARRAY(SELECT k FROM jsonb_array_elements(early->'keys') k
                      WHERE k->'columns' IN (SELECT o->'columns' FROM jsonb_array_elements(former->'keys') o))
    ) || (SELECT jsonb_object_agg(key, former->key) FROM unnest('{leaves, uses, request, traces, is_lost}'::text[]) key)
$$;

/* Called by ingest before a row of a leaf whose columns are "sent".  It returns routes, as mirror() does. */
CREATE FUNCTION cdc_internal.adopt_early_description(lsn pg_lsn, commit_time timestamptz, leaf bigint, sent jsonb)
RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    was    cdc_internal.shadows;
    new    jsonb;
    shadow regclass;
BEGIN
    FOR was IN SELECT * FROM cdc_internal.shadows
               WHERE early_description IS NOT NULL AND full_description->'leaves' @> to_jsonb(leaf) LOOP
        new := was.early_description;
        CONTINUE WHEN NOT (new#>'{description,columns}' || (new#>'{description,generated}')) @> sent
                   OR EXISTS (SELECT FROM jsonb_array_elements(new#>'{description,columns}') c
                              WHERE NOT sent @> jsonb_build_array(c - '{number,type}'::text[]));
        EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', was.relation);
        shadow := cdc_internal.update_shadow(was.relation, cdc_internal.provisional(was.full_description, new));
        PERFORM cdc_internal.follow_shadow(
            lsn, commit_time, was, shadow,
            jsonb_build_object('rewrite', cdc_internal.unseen_rewrite(was.full_description, new)));
        PERFORM cdc_internal.place_shadows();
    END LOOP;
    RETURN CASE WHEN new IS NULL THEN '[]' ELSE cdc_internal.release_routes('{}') END;
END $$;

/* Whether rows with the "sent" columns could be from a partition of this table.  Only names are compared. */
CREATE FUNCTION cdc_internal.has_columns(full_description jsonb, sent jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT names @> stored
           AND names <@ (stored || jsonb_path_query_array(full_description, '$.description.generated[*].name'))
    FROM jsonb_path_query_array(sent, '$[*].name') names,
         jsonb_path_query_array(full_description, '$.description.columns[*].name') stored
$$;

/*
 * Called by ingest at a row that no route takes.  sql/publisher/3-sources/parents.sql says how it comes to be in the
 * stream.
 *
 * It sets has_missed, so that the parent's next report leaves a marker.  If an early description lists the partition,
 * that report is on its way.  Otherwise the parent is unknown, so we ask for a report of each partitioned table whose
 * columns match, or of all if none does.
 */
CREATE FUNCTION cdc_internal.note_unknown_partition(leaf bigint, sent jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM cdc_internal.shadows WHERE full_description->'leaves' @> to_jsonb(leaf)) THEN
        RETURN;
    END IF;
    UPDATE cdc_internal.shadows SET has_missed = true
    WHERE early_description->'leaves' @> to_jsonb(leaf) OR full_description->'early_leaves' @> to_jsonb(leaf);
    IF FOUND THEN
        RETURN;
    END IF;

    WITH parents AS (
        SELECT origin,
               cdc_internal.has_columns(full_description, sent)
               OR cdc_internal.has_columns(early_description, sent) IS TRUE AS fits
        FROM cdc_internal.shadows
        WHERE serial > 0 AND full_description @> '{"is_partitioned": true}' AND full_description ? 'leaves'
    ), suspects AS (
        UPDATE cdc_internal.shadows SET has_missed = true
        WHERE origin IN (SELECT origin FROM parents WHERE fits OR NOT EXISTS (SELECT FROM parents WHERE fits))
        RETURNING origin
    )
    INSERT INTO cdc_internal.requests (origin, made_by) SELECT origin, NULL FROM suspects;
END $$;
