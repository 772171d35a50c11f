/*
 * What a marker did to a table's rows, where one statement can say it.  Such an effect is kept in ddl_history:
 *
 *   {"condition": ..., "columns": [{"ordinal", "name", "type"}]}   the rows that meet the condition were removed
 *   {"from": ..., "to": ...}                                       a label was renamed in the "converted" columns
 *
 * As-of can go back across these markers, and a consumer can repeat them on its copy rather than reload it.
 */

/* The effect of removing partitions with these bounds, if an instance keeps their columns in the same types. */
CREATE FUNCTION cdc_internal.removal_effect(instance integer, description jsonb, bounds jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN bool_and(c.ordinal IS NOT NULL) AND NOT bounds @> 'null' THEN jsonb_build_object(
        'condition', (SELECT string_agg(format('(%s)', bound->>'condition'), ' OR ')
                      FROM jsonb_array_elements(bounds) bound),
        'columns', jsonb_agg(jsonb_build_object('ordinal', ordinal, 'name', c.name,
                                                'type', cdc_internal.type_name(c.type)))) END
    FROM cdc_internal.columns_of(description) own
    LEFT JOIN cdc_internal.instance_columns c ON (instance_id, c.number, c.type) = (instance, own.number, own.type)
    WHERE jsonb_path_query_array(bounds, '$[*].columns[*]') ? own.name;
END $$;

/* The effect of renaming one label, if a command did no more to an instance, and in columns of that enum itself. */
CREATE FUNCTION cdc_internal.rename_effect(instance integer, was jsonb, now jsonb, altered cdc_internal.column_change[])
RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN count(DISTINCT label.key) = 1
                     AND bool_and((typtype = 'e' AND renamed IS NOT NULL AND is_rewritten IS NOT TRUE
                                   AND (old_type, was_generated) = (a.type, is_generated)) IS TRUE)
                THEN jsonb_build_object('from', min(label.value), 'to', min(renamed)) END
    FROM cdc_internal.instance_columns JOIN unnest(altered) a USING (number)
    LEFT JOIN pg_type ON oid = (cdc_internal.base_type(a.type)).id
    LEFT JOIN (jsonb_each_text(was->'forms'->number::text) label
               CROSS JOIN jsonb_extract_path_text(now->'forms'->number::text, label.key) renamed)
        ON label.value IS DISTINCT FROM renamed
    WHERE instance_id = instance;
END $$;

/* The markers whose effect is known, and can still be put in today's columns. */
CREATE VIEW cdc_internal.marker_effects AS
    SELECT instance_id, lsn, seqval, effect->>'condition' AS condition, effect->'columns' AS columns,
           converted, effect->>'from' AS old_label, effect->>'to' AS new_label
    FROM cdc_internal.ddl_history h
    WHERE effect IS NOT NULL AND former_key IS NULL AND NOT EXISTS (
        SELECT * FROM jsonb_to_recordset(effect->'columns') AS (ordinal smallint, name name, type text)
        EXCEPT
        SELECT ordinal, name, cdc_internal.type_name(type) FROM cdc_internal.instance_columns
        WHERE instance_id = h.instance_id AND number IS NOT NULL);

/* SQL for a column's text with the labels from before these markers.  "place" is SQL for its LSN and seqval. */
CREATE FUNCTION cdc_internal.with_former_labels(
    value text, ordinal smallint, place text, crossed cdc_internal.marker_effects[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m cdc_internal.marker_effects;
BEGIN
    FOR m IN SELECT * FROM unnest(crossed) WHERE ordinal = ANY (converted) ORDER BY lsn DESC, seqval DESC LOOP
        value := format(
            '(array_replace(ARRAY[%1$s], CASE WHEN (%2$s) > (%3$L, %4$s) THEN %5$L ELSE %6$L END, %6$L))[1]',
            value, place, m.lsn, m.seqval, m.new_label, m.old_label);
    END LOOP;
    RETURN value;
END $$;

/* SQL for whether none of these markers would have removed the row whose columns' texts are in the array "image". */
CREATE FUNCTION cdc_internal.is_untouched(crossed cdc_internal.marker_effects[]) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(string_agg(format('(SELECT %s FROM (SELECT %s) r) IS NOT TRUE', condition, list), ' AND '), 'true')
    FROM unnest(crossed),
         LATERAL (SELECT string_agg(format('image[%s]::%s AS %I', ordinal, type, name), ', ')
                  FROM jsonb_to_recordset(columns) AS (ordinal smallint, name name, type text)) c(list)
    WHERE condition IS NOT NULL
$$;

/*
 * The markers in a range that keep its changes from leading to its last state.  Where effects are repeated, those that
 * come before the first change do not: the reader repeats them first.
 */
CREATE FUNCTION cdc_internal.breaking_markers(
    instance cdc_internal.instances, range_start pg_lsn, range_end pg_lsn, repeats_effects boolean)
RETURNS SETOF cdc_internal.markers
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM (SELECT * FROM cdc_internal.markers WHERE NOT instance.has_net
                   UNION ALL SELECT * FROM cdc_internal.net_markers WHERE instance.has_net) m
    WHERE instance_id = instance.id AND lsn BETWEEN range_start AND range_end
      AND CASE WHEN repeats_effects AND EXISTS (SELECT FROM cdc_internal.marker_effects e
                                                WHERE (e.instance_id, e.lsn, e.seqval) = (instance.id, m.lsn, m.seqval))
               THEN lsn >= (SELECT cdc_internal.nth_change(ARRAY[instance], range_start, 1)) ELSE true END;
END $$;

CREATE FUNCTION cdc_internal.marker_commands(
    caller cdc_internal.caller, instance_name text, target text, from_lsn pg_lsn, to_lsn pg_lsn) RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance cdc_internal.instances := cdc_internal.readable_instance(caller, instance_name);
    marker   cdc_internal.markers;
BEGIN
    PERFORM cdc_internal.require_argument('target', target), cdc_internal.require_argument('from_lsn', from_lsn),
            cdc_internal.require_argument('to_lsn', to_lsn);
    target := string_agg(quote_ident(part), '.') FROM unnest(parse_ident(target)) part;
    PERFORM cdc_internal.check_range(instance, from_lsn, to_lsn) WHERE from_lsn <= to_lsn;
    SELECT * INTO marker FROM cdc_internal.breaking_markers(instance, from_lsn, to_lsn, true) ORDER BY lsn DESC LIMIT 1;
    IF FOUND THEN
        RAISE SQLSTATE 'ZC003' USING
            MESSAGE = format('capture instance "%s" has a marker at %s: %s', instance.name, marker.lsn, marker.reason),
            DETAIL = 'No statement ahead of this range''s changes can repeat it.',
            HINT = 'Take the range from a consumer that has markers => true, or reload the table.';
    END IF;

    RETURN QUERY
    SELECT CASE WHEN condition IS NOT NULL THEN format('DELETE FROM %s WHERE %s', target, condition)
                ELSE format('UPDATE %1$s SET %2$I = %3$L WHERE %2$I = %4$L', target, c.name, new_label, old_label) END
    FROM cdc_internal.marker_effects m
    LEFT JOIN cdc_internal.instance_columns c ON c.instance_id = m.instance_id AND ordinal = ANY (converted)
    WHERE m.instance_id = instance.id AND lsn BETWEEN from_lsn AND to_lsn
      AND (condition IS NOT NULL OR c.number IS NOT NULL)
    ORDER BY lsn, seqval, ordinal;
END $$;

CREATE FUNCTION cdc.marker_commands(capture_instance text, target text, from_lsn pg_lsn, to_lsn pg_lsn)
RETURNS SETOF text
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT cdc_internal.marker_commands(cdc_internal.caller(), capture_instance, target, from_lsn, to_lsn);
END;
COMMENT ON FUNCTION cdc.marker_commands IS 'the statements that do to a copy of a table what a window''s markers did';
