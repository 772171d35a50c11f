/*
 * The functions that print or parse users' values do so as the log reader does (protocol/src/settings.rs),
 * whatever their caller has set.
 */
DO $$
DECLARE
    function text;
BEGIN
    FOREACH function IN ARRAY '{follow, note_rewrite, read_changes, read_as_of, changes_to_undo, audit, erase_history,
                                define, record_bounds, print_filter}'::text[]
    LOOP
        EXECUTE format($alter$
            ALTER FUNCTION cdc_internal.%I
                SET DateStyle = 'ISO, MDY' SET IntervalStyle = 'postgres' SET TimeZone = 'UTC' SET extra_float_digits = 3
                SET bytea_output = 'hex' SET lc_monetary = 'C' SET array_nulls = on SET xmloption = 'content'
                SET quote_all_identifiers = off SET standard_conforming_strings = on SET jit = off$alter$, function);
    END LOOP;
END $$;

/* A change table may have no statistics yet.  It is in the order of its index, which is right for any range. */
ALTER FUNCTION cdc_internal.read_changes SET enable_seqscan = off SET enable_bitmapscan = off;
ALTER FUNCTION cdc_internal.changes_to_undo SET enable_seqscan = off SET enable_bitmapscan = off;
ALTER FUNCTION cdc_internal.former_tenures SET enable_seqscan = off SET enable_bitmapscan = off;

