/* Scripts for functions that read changes between two times. */

/* Raises an error for times that history does not cover.  Otherwise it waits until their end is captured. */
CREATE FUNCTION sys.cdc_await_times(instance text, start_time timestamptz, end_time timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known timestamptz := (SELECT min_time FROM cdc.capture_instances WHERE capture_instance = instance);
    gap   cdc.gaps;
BEGIN
    IF start_time < known THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('capture instance "%s" has no history from %s', instance, start_time),
            DETAIL = format('The readable range is %s to now.', known), HINT = 'Pass NULL to start there.';
    ELSIF end_time > clock_timestamp() THEN
        RAISE SQLSTATE 'ZC002' USING
            MESSAGE = format('end_time %s is in the future', end_time),
            HINT = 'Pass NULL for all that has been captured.';
    ELSIF end_time >= coalesce(cdc.map_lsn_to_time(cdc.get_max_lsn()), '-infinity') THEN
        PERFORM cdc.wait_for_capture();
    END IF;

    -- No transaction in a gap is known, so both ends would map to the last one before it.
    SELECT * INTO gap FROM cdc.gaps
    WHERE capture_instance = instance AND (to_time < start_time OR from_time >= end_time) IS NOT TRUE;
    IF FOUND THEN
        RAISE SQLSTATE 'ZC001' USING
            MESSAGE = format('capture instance "%s" has a gap from %s%s',
                             instance, gap.from_time, ' to ' || gap.to_time::text),
            DETAIL = gap.reason, HINT = 'Reload what you had derived from this table, and go on after the gap.';
    END IF;
END $$;

/* Both ends are cut alike, so that one call's end is the next one's start. */
CREATE FUNCTION sys.cdc_cut(instance text, moment timestamptz, is_closed boolean) RETURNS pg_lsn
LANGUAGE sql STABLE
RETURN greatest(cdc.get_min_lsn(instance) - 1,
                cdc.map_time_to_lsn('largest less than' || CASE WHEN is_closed THEN ' or equal' ELSE '' END, moment));

CREATE FUNCTION sys.cdc_wrapper_script(instance text, kind text, is_closed boolean, columns name[], flags name[])
RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $script$
    WITH captured AS (SELECT * FROM cdc.captured_columns WHERE capture_instance = instance),
    result(part, ordinal, name, type, value) AS (
        SELECT * FROM (VALUES (1, 1, '__CDC_STARTLSN', 'pg_lsn', 'c."__$start_lsn"'),
                              (1, 2, '__CDC_SEQVAL', 'bigint', 'c."__$seqval"')) metadata WHERE kind = 'all'
        UNION ALL
        SELECT 2, column_ordinal, column_name, column_type, format('c.%I', column_name)
        FROM captured WHERE column_name = ANY (columns)
        UNION ALL
        SELECT 3, 1, '__CDC_OPERATION', 'text', $$('{D,I,UO,UN,M}'::text[])[c."__$operation"]$$
        UNION ALL
        SELECT 4, column_ordinal, column_name || '_uflag', 'integer',
               format('CASE c."__$operation" WHEN 4 THEN sys.fn_cdc_is_bit_set(%s, c."__$update_mask") END',
                      column_ordinal)
        FROM captured WHERE column_name = ANY (flags))
    SELECT format(E'CREATE FUNCTION %I(start_time timestamptz, end_time timestamptz, row_filter_option text)\n'
                  'RETURNS TABLE (%s) LANGUAGE sql AS\n%L',
                  lower(format('fn_%s_changes_%s', kind, instance) COLLATE "C"),
                  string_agg(format('%I %s', name, type), ', ' ORDER BY part, ordinal),
                  format(E'SELECT sys.cdc_await_times(%1$L, $1, $2);\nSELECT %2$s\n'
                         'FROM cdc.%3$I(sys.cdc_cut(%1$L, $1, %4$s) + 1, '
                         'CASE WHEN $2 IS NULL THEN cdc.get_max_lsn() ELSE sys.cdc_cut(%1$L, $2, %4$s) END, $3) c',
                         instance, string_agg(value, ', ' ORDER BY part, ordinal),
                         format('get_%s_changes_%s', kind, instance), is_closed::text))
    FROM result
$script$;

CREATE FUNCTION sys.sp_cdc_generate_wrapper_function(
    capture_instance text DEFAULT NULL, closed_high_end_point integer DEFAULT 1,
    column_list text DEFAULT NULL, update_flag_list text DEFAULT NULL)
RETURNS TABLE (function_name text, create_script text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted   text := (SELECT sys.cdc_readable_instance($1) WHERE $1 IS NOT NULL);
    instance cdc.capture_instances;
    columns  name[];
    flags    name[];
BEGIN
    IF wanted IS NULL AND concat(column_list, update_flag_list) <> '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'column_list and update_flag_list need a capture_instance';
    END IF;
    FOR instance IN
        SELECT * FROM cdc.capture_instances i WHERE i.capture_instance = coalesce(wanted, i.capture_instance)
    LOOP
        columns := coalesce(nullif(sys.cdc_column_list(column_list, instance.captured_columns::text[]), '{}'),
                            instance.captured_columns);
        flags := sys.cdc_column_list(update_flag_list, instance.captured_columns::text[]);
        IF NOT columns || flags <@ instance.captured_columns THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'column_list or update_flag_list names a column that is not captured',
                HINT = format('The captured columns are %s.', instance.captured_columns);
        END IF;
        RETURN QUERY
        SELECT lower(format('fn_%s_changes_%s', kind, instance.capture_instance) COLLATE "C"),
               sys.cdc_wrapper_script(instance.capture_instance, kind,
                                      sys.cdc_bit('closed_high_end_point', closed_high_end_point) IS NOT FALSE,
                                      columns, flags)
        FROM unnest('{all, net}'::text[]) kind WHERE kind = 'all' OR instance.supports_net_changes;
    END LOOP;
END $$;
