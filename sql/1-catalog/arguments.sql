/* Checks on users' arguments. */

CREATE FUNCTION cdc_internal.require_argument(name text, value anyelement) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF value IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s must not be null', name);
    END IF;
END $$;

/* Intervals compare by their sums.  One with a million years, and about as many days taken off, overflows where it is used. */
CREATE FUNCTION cdc_internal.has_negative_part(span interval) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN date_trunc('month', span) < '0' OR extract(day FROM span) < 0 OR span - date_trunc('day', span) < '0';
