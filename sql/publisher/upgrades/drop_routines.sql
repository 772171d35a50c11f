/*
 * Routines are dropped, since a new release may lack one, or give it other parameters.  Those that the application's
 * sessions enter are replaced in place: triggers and users' views depend on them, and a session may be about to call
 * one.
 */
DO $$
BEGIN
    EXECUTE (SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
             WHERE pronamespace = 'cdc_internal'::regnamespace AND proname NOT IN ('send', 'check_index_drop')
               AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype));
END $$;
