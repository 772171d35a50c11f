/* Reading an update mask: one big-endian number, whose lowest bit is the first captured column. */

CREATE FUNCTION cdc.is_bit_set(ordinal integer, update_mask bytea) RETURNS boolean
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE WHEN ordinal BETWEEN 1 AND 8 * length(update_mask)
            THEN get_bit(substr(update_mask, length(update_mask) - (ordinal - 1) / 8, 1), (ordinal - 1) % 8) = 1
            ELSE false END;
COMMENT ON FUNCTION cdc.is_bit_set IS 'whether a mask has the column with this ordinal';

/* An instance's columns by ordinal.  It is an error for a wanted one not to be among them. */
CREATE FUNCTION cdc_internal.column_names(caller cdc_internal.caller, instance_name text, wanted name[]) RETURNS name[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    instance integer := (cdc_internal.readable_instance(caller, instance_name)).id;
    names    name[] :=
        ARRAY(SELECT name FROM cdc_internal.instance_columns WHERE instance_id = instance ORDER BY ordinal);
BEGIN
    IF NOT wanted <@ names THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('column_name %L is not captured by instance "%s"', wanted[1], instance_name),
            HINT = format('Its columns are %s.', names);
    END IF;
    RETURN names;
END $$;

CREATE FUNCTION cdc.changed_columns(capture_instance text, update_mask bytea) RETURNS text[]
LANGUAGE sql STABLE
RETURN (SELECT CASE WHEN bool_and(update_mask IS NOT NULL)
                    THEN coalesce(array_agg(name::text COLLATE "default" ORDER BY ordinal)
                                      FILTER (WHERE cdc.is_bit_set(ordinal::integer, update_mask)), '{}') END
        FROM unnest(cdc_internal.column_names(cdc_internal.caller(), capture_instance, '{}'))
             WITH ORDINALITY c(name, ordinal));
COMMENT ON FUNCTION cdc.changed_columns IS 'the names of the columns that a mask has';

CREATE FUNCTION cdc.has_column_changed(capture_instance text, column_name name, update_mask bytea) RETURNS boolean
LANGUAGE sql STABLE
RETURN cdc.is_bit_set(
    array_position(cdc_internal.column_names(cdc_internal.caller(), capture_instance, ARRAY[column_name]), column_name),
    update_mask);
COMMENT ON FUNCTION cdc.has_column_changed IS 'whether a mask has the column with this name';
