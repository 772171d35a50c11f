/*
 * Reading history.  Everything here is STABLE, so the range is checked and read under one snapshot: that
 * of the calling query.
 *
 * Operations: 1 delete, 2 insert, 3 an update's old row, 4 its new row, 5 insert or update, 6 truncate.
 */

/* Raises an error unless the instance holds every change in the range. */
CREATE FUNCTION cdc_internal.check_range(instance cdc_internal.instances, range_start pg_lsn, range_end pg_lsn)
RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    max_lsn  pg_lsn := cdc.get_max_lsn();
    readable text := format('The readable range is %s to %s.', instance.min_lsn, max_lsn);
    gap      cdc_internal.gaps;
BEGIN
    IF range_start < instance.min_lsn THEN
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
    ORDER BY from_lsn LIMIT 1;
    IF FOUND THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('capture instance "%s" has a gap from %s', instance.name, gap.from_lsn),
            DETAIL = format('The readable range is %s to %s.  %s', instance.min_lsn, gap.from_lsn - 1, gap.reason),
            HINT = 'Enable the table under another capture_instance, and reload what you had derived from this one.';
    END IF;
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
    (SELECT string_agg('c' || ordinal::text, ', ') FROM cdc_internal.instance_columns
     WHERE instance_id = instance.id AND number = ANY (instance.key)));

/* What the typed query functions call. */
CREATE FUNCTION cdc_internal.read_changes(
    caller cdc_internal.caller, instance_name text, is_net boolean,
    from_lsn pg_lsn, to_lsn pg_lsn, row_filter text, markers boolean) RETURNS SETOF record
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    instance cdc_internal.instances := cdc_internal.readable_instance(caller, instance_name);
    filters  text[] := CASE WHEN is_net THEN '{all, all with mask, all with merge}' ELSE '{all, all update old}' END;
    filter   text := lower(trim(row_filter));
    marker   cdc_internal.markers;
    columns  text;
    nulls    text;
    query    text;
BEGIN
    IF from_lsn IS NULL OR to_lsn IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s must not be null', CASE WHEN from_lsn IS NULL THEN 'from_lsn' ELSE 'to_lsn' END),
            HINT = 'Leave the argument out to read to that end of the readable range.';
    ELSIF (filter = ANY (filters)) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('unknown row_filter %L', row_filter),
            HINT = format('Use one of ''%s''.', array_to_string(filters, ''', '''));
    END IF;
    PERFORM cdc_internal.require_argument('markers', markers);
    IF from_lsn > to_lsn THEN
        RETURN;
    END IF;
    PERFORM cdc_internal.check_range(instance, from_lsn, to_lsn);

    SELECT * INTO marker FROM cdc_internal.markers
    WHERE instance_id = instance.id AND lsn BETWEEN from_lsn AND to_lsn ORDER BY lsn DESC, seqval DESC LIMIT 1;
    IF FOUND AND NOT markers THEN
        RAISE SQLSTATE 'ZC003' USING
            MESSAGE = format('the table of capture instance "%s" was truncated at %s', instance.name, marker.lsn),
            DETAIL = 'The log does not list the rows that were removed.',
            HINT = 'Pass markers => true to get a row with operation 6 in that place.';
    END IF;

    SELECT string_agg('c' || ordinal, ', ' ORDER BY ordinal), string_agg('NULL::' || stored_type, ', ' ORDER BY ordinal)
    INTO columns, nulls FROM cdc_internal.instance_columns WHERE instance_id = instance.id;

    SELECT string_agg(format('SELECT lsn, seqval, operation, mask, %s FROM %s '
                             'WHERE (lsn, seqval) >= ($1, $2) AND lsn <= $3 AND %s',
                             columns, cdc_internal.change_table_name(id),
                             CASE filter WHEN 'all update old' THEN 'true' ELSE 'operation <> 3' END), ' UNION ALL ')
    INTO query FROM cdc_internal.change_tables WHERE instance_id = instance.id AND first_lsn <= to_lsn;
    IF query IS NULL THEN
        RETURN;  -- the range ends before the transaction that enabled it
    END IF;

    IF is_net THEN
        query := cdc_internal.net_query(instance, query, columns, filter);
    END IF;
    IF marker.lsn IS NOT NULL THEN
        query := format('%s UNION ALL SELECT lsn, seqval, operation, NULL::bytea, %s FROM cdc_internal.markers '
                        'WHERE instance_id = %s AND (lsn, seqval) >= ($1, $2) AND lsn <= $3', query, nulls, instance.id);
    END IF;

    -- Net changes start at the last marker, since nothing before it is left.
    RETURN QUERY EXECUTE format('SELECT lsn, %s operation, mask, %s FROM (%s) result ORDER BY lsn, seqval, operation',
                                CASE WHEN NOT is_net THEN 'seqval,' END, columns, query)
    USING coalesce(CASE WHEN is_net THEN marker.lsn END, from_lsn),
          coalesce(CASE WHEN is_net THEN marker.seqval END, 0),
          to_lsn;
END $$;

