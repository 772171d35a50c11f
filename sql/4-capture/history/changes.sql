/*
 * Reading changes.  Everything here is STABLE, so the range is checked and read under one snapshot: that
 * of the calling query.
 *
 * Operations: 1 delete, 2 insert, 3 an update's old row, 4 its new row, 5 insert or update, 6 truncate,
 * 7 changes that the WAL does not itemise.
 */

/* Raises an error unless the instance holds every change in the range. */
CREATE FUNCTION cdc_internal.check_range(instance cdc_internal.instances, range_start pg_lsn, range_end pg_lsn)
RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    min_lsn  pg_lsn := (SELECT m.min_lsn FROM cdc_internal.low_marks m WHERE instance_id = instance.id);
    max_lsn  pg_lsn := cdc.get_max_lsn();
    readable text := format('The readable range is %s to %s.', min_lsn, max_lsn);
    gap      cdc_internal.gaps;
BEGIN
    IF range_start < min_lsn THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('capture instance "%s" has no history from %s', instance.name, range_start),
            DETAIL = readable,
            HINT = 'Start at cdc.get_min_lsn(), after reloading what you had derived from earlier changes.';
    ELSIF range_end > max_lsn THEN
        RAISE SQLSTATE 'ZC002' USING
            MESSAGE = format('changes up to %s are not captured yet', range_end),
            DETAIL = readable,
            HINT = 'End at cdc.get_max_lsn(), or at what cdc.wait_for_capture() returns.';
    END IF;

    SELECT * INTO gap FROM cdc_internal.gaps
    WHERE instance_id = instance.id AND from_lsn <= range_end AND coalesce(to_lsn >= range_start, true)
    ORDER BY from_lsn DESC LIMIT 1;
    IF FOUND THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('capture instance "%s" has a gap from %s%s',
                             instance.name, gap.from_lsn, ' to ' || gap.to_lsn::text),
            DETAIL = format('The readable range is %s to %s%s.  %s', min_lsn, gap.from_lsn - 1,
                            ', and ' || (gap.to_lsn + 1)::text || ' to ' || max_lsn::text, gap.reason),
            HINT = concat(CASE WHEN gap.to_lsn IS NULL THEN 'CALL cdc.restart_capture() ends the gap.  ' END,
                          'Reload what you had derived from this table, and go on after the gap.');
    END IF;
    PERFORM cdc_internal.check_bound(instance.name, range_start) WHERE range_start > min_lsn;
    PERFORM cdc_internal.check_bound(instance.name, range_end) WHERE range_end >= range_start;
END $$;

/*
 * A query for the net effect of "changes" on each key.  Only a key's first and last operation count: the
 * first tells whether the row was there before, the last whether it is there now, and with what values.
 */
CREATE FUNCTION cdc_internal.net_query(instance cdc_internal.instances, changes text, columns text, row_filter text)
RETURNS text
LANGUAGE sql STABLE
RETURN format($$
    SELECT lsn, seqval, CASE WHEN operation = 1 THEN 1 ELSE %s END AS operation,
           CASE WHEN operation <> 1 AND was_there THEN net_mask END AS mask, %s
    FROM (SELECT *, first_value(operation) OVER key <> 2 AS was_there, lead(operation) OVER key IS NULL AS is_last,
                 %s AS net_mask
          FROM (%s) changes
          WINDOW key AS (PARTITION BY %s ORDER BY lsn, seqval, operation)) keyed
    WHERE is_last AND (was_there OR operation <> 1)$$,
    CASE row_filter WHEN 'all with merge' THEN '5' ELSE 'CASE WHEN was_there THEN 4 ELSE 2 END' END,
    columns,
    CASE row_filter WHEN 'all with mask' THEN 'cdc_internal.mask_union(mask) OVER key' ELSE 'NULL::bytea' END,
    changes,
    'c' || array_to_string(instance.key, ', c'));

/*
 * The query behind every function that gives changes, from LSN $1 and seqval $2 to LSN $3.  Its columns have the
 * given types, or are one jsonb where those are NULL.
 */
CREATE FUNCTION cdc_internal.changes_query(
    instance cdc_internal.instances, types cdc_internal.column_type[], tables regclass[],
    is_net boolean, row_filter text, has_markers boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    in_range constant text := 'lsn BETWEEN $1 AND $3 AND (lsn > $1 OR seqval >= $2)';
    as_json  boolean := types IS NULL;
    columns  text := 'data';
    nulls    text := 'NULL::jsonb AS data';
    query    text;
BEGIN
    IF NOT as_json THEN
        SELECT string_agg('c' || n::text, ', '),
               string_agg(format('NULL::%s AS c%s', cdc_internal.type_name(types[n]), n), ', ')
        INTO columns, nulls FROM generate_subscripts(types, 1) n;
    ELSIF is_net THEN
        -- Only the key needs a type.  With no marker between them, the last table's holds what all have.
        types := ARRAY(SELECT CASE WHEN ordinal = ANY (instance.key) THEN type END
                       FROM cdc_internal.stored_columns(instance.id, tables[cardinality(tables)]) ORDER BY ordinal);
    END IF;

    SELECT string_agg(format('SELECT lsn, seqval, operation, mask, %s FROM %s WHERE %s AND %s',
                             concat_ws(', ', CASE WHEN as_json
                                                  THEN cdc_internal.json_row(instance.id, t, true) || ' AS data' END,
                                       cdc_internal.typed_list(instance.id, t, types)),
                             t, in_range, CASE row_filter WHEN 'all update old' THEN 'true' ELSE 'operation <> 3' END),
                      ' UNION ALL ')
    INTO query FROM unnest(tables) t;
    IF is_net AND query IS NOT NULL THEN
        query := cdc_internal.net_query(instance, query, columns, row_filter);
    END IF;
    IF has_markers THEN
        query := concat(query || ' UNION ALL ', format(
            'SELECT lsn, seqval, operation, NULL::bytea AS mask, %s FROM cdc_internal.%s WHERE instance_id = %s AND %s',
            nulls, CASE WHEN is_net THEN 'net_markers' ELSE 'markers' END, instance.id, in_range));
    END IF;
    RETURN format('SELECT lsn, %s operation, mask, %s FROM (', CASE WHEN NOT is_net THEN 'seqval,' END, columns)
           || query || ') result ORDER BY lsn, seqval, operation';
END $$;

CREATE FUNCTION cdc_internal.check_reading(
    instance cdc_internal.instances, is_net boolean, from_lsn pg_lsn, to_lsn pg_lsn, row_filter text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    filters text[] := CASE WHEN is_net THEN '{all, all with mask, all with merge}' ELSE '{all, all update old}' END;
BEGIN
    IF from_lsn IS NULL OR to_lsn IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s must not be null', CASE WHEN from_lsn IS NULL THEN 'from_lsn' ELSE 'to_lsn' END),
            HINT = 'Leave the argument out to read to that end of the readable range.';
    ELSIF (row_filter = ANY (filters)) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('unknown row_filter %L', row_filter),
            HINT = format('Use one of ''%s''.', array_to_string(filters, ''', '''));
    ELSIF is_net AND NOT instance.has_net THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('capture instance "%s" does not support net changes', instance.name),
            HINT = 'That takes a key, and supports_net_changes.';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.read_changes(
    caller cdc_internal.caller, instance_id integer, types cdc_internal.column_type[], is_net boolean,
    from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) RETURNS SETOF record
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance    cdc_internal.instances := cdc_internal.readable_instance(caller, instance_id);
    from_seqval bigint := 0;
    marker      cdc_internal.markers;
    query       text;
BEGIN
    row_filter := lower(trim(row_filter));
    PERFORM cdc_internal.check_reading(instance, is_net, from_lsn, to_lsn, row_filter);
    PERFORM cdc_internal.require_argument('markers', markers);
    PERFORM cdc_internal.check_types(instance.id, types) WHERE types IS NOT NULL;
    IF from_lsn > to_lsn THEN
        PERFORM cdc_internal.check_bound(instance.name, from_lsn) WHERE from_lsn > cdc.get_max_lsn() + 1;
        RETURN;
    END IF;
    PERFORM cdc_internal.check_range(instance, from_lsn, to_lsn);

    SELECT * INTO marker
    FROM (SELECT * FROM cdc_internal.markers WHERE NOT is_net
          UNION ALL SELECT * FROM cdc_internal.net_markers WHERE is_net) m
    WHERE m.instance_id = instance.id AND lsn BETWEEN from_lsn AND to_lsn ORDER BY lsn DESC, seqval DESC LIMIT 1;
    IF FOUND AND NOT markers THEN
        RAISE SQLSTATE 'ZC003' USING
            MESSAGE = format('capture instance "%s" has a marker at %s: %s', instance.name, marker.lsn, marker.reason),
            DETAIL = 'The changes before it do not lead to the rows after it.',
            HINT = format('Pass markers => true to get a row with operation %s in that place.', marker.operation);
    ELSIF FOUND AND is_net THEN
        from_lsn := marker.lsn;
        from_seqval := marker.seqval;
    END IF;

    IF is_net THEN
        instance.key := cdc_internal.key_at(instance, to_lsn);
    END IF;
    IF is_net AND instance.key = '{}' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('capture instance "%s" has no key at %s, which net changes need', instance.name, to_lsn),
            HINT = 'Read all changes, or give its table a primary key of captured columns.';
    END IF;

    query := cdc_internal.changes_query(instance, types, cdc_internal.change_tables_in(instance, from_lsn, to_lsn),
                                        is_net, row_filter, has_markers => marker.lsn IS NOT NULL);
    IF query IS NOT NULL THEN
        RETURN QUERY EXECUTE query USING from_lsn, from_seqval, to_lsn;
    END IF;
EXCEPTION WHEN data_exception THEN
    IF query IS NULL OR types IS NULL THEN
        RAISE;
    END IF;
    RAISE USING ERRCODE = SQLSTATE,
        MESSAGE = format('a value in the history of capture instance "%s" does not fit its column''s type',
                         instance.name),
        DETAIL = format('The column has been retyped: %s.', SQLERRM),
        HINT = 'cdc.get_all_changes() and cdc.audit() give each value in the type that it had.  See cdc.ddl_history.';
END $$;

/* A default cannot refer to another argument, so the highest LSN stands for a from_lsn that was left out. */
CREATE FUNCTION cdc_internal.read_json_changes(
    caller cdc_internal.caller, instance_name text, is_net boolean,
    from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean)
RETURNS TABLE (lsn pg_lsn, seqval bigint, operation integer, mask bytea, data jsonb)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id integer := (cdc_internal.readable_instance(caller, instance_name)).id;
BEGIN
    IF from_lsn = 'FFFFFFFF/FFFFFFFF' THEN
        from_lsn := cdc_internal.get_min_lsn(caller, instance_name);
    END IF;
    IF is_net THEN
        RETURN QUERY SELECT l, NULL::bigint, o, m, d
        FROM cdc_internal.read_changes(caller, id, NULL, true, from_lsn, to_lsn, row_filter, markers)
            AS (l pg_lsn, o integer, m bytea, d jsonb);
    ELSE
        RETURN QUERY SELECT *
        FROM cdc_internal.read_changes(caller, id, NULL, false, from_lsn, to_lsn, row_filter, markers)
            AS (l pg_lsn, s bigint, o integer, m bytea, d jsonb);
    END IF;
END $$;

CREATE FUNCTION cdc.get_all_changes(
    capture_instance text, from_lsn pg_lsn DEFAULT 'FFFFFFFF/FFFFFFFF', to_lsn pg_lsn DEFAULT cdc.get_max_lsn(),
    row_filter text DEFAULT 'all', markers boolean DEFAULT false)
RETURNS TABLE ("__$start_lsn" pg_lsn, "__$seqval" bigint, "__$operation" integer, "__$update_mask" bytea, data jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM cdc_internal.read_json_changes(cdc_internal.caller(), $1, false, $2, $3, $4, $5);
END;
COMMENT ON FUNCTION cdc.get_all_changes IS
    'every change between two commit LSNs, both included, with the columns as jsonb';

CREATE FUNCTION cdc.get_net_changes(
    capture_instance text, from_lsn pg_lsn DEFAULT 'FFFFFFFF/FFFFFFFF', to_lsn pg_lsn DEFAULT cdc.get_max_lsn(),
    row_filter text DEFAULT 'all', markers boolean DEFAULT false)
RETURNS TABLE ("__$start_lsn" pg_lsn, "__$operation" integer, "__$update_mask" bytea, data jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT lsn, operation, mask, data
    FROM cdc_internal.read_json_changes(cdc_internal.caller(), $1, true, $2, $3, $4, $5);
END;
COMMENT ON FUNCTION cdc.get_net_changes IS
    'the net change to each key between two commit LSNs, with the columns as jsonb';
