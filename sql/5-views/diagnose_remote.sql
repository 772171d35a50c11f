/* What is wrong on a remote publisher, or between it and its distributor. */
CREATE FUNCTION cdc_internal.diagnose_publisher(caller cdc_internal.caller) RETURNS SETOF cdc.finding
LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT 'error', 'log', 'slot ' || slot_name, w.problem, w.advice
    FROM cdc_internal.former_publishers f, cdc_internal.leftovers_on(f) w WHERE cdc_internal.is_replicator(caller)
    UNION ALL
    SELECT 'error', 'log', 'publisher',
           'Its event triggers pg_cdc_* do not always fire, so schema changes are found late.',
           'Run ALTER EVENT TRIGGER ... ENABLE ALWAYS there, and leave event_triggers on.'
    FROM cdc_internal.reader_post WHERE NOT has_triggers AND cdc_internal.is_remote()
    UNION ALL
    SELECT DISTINCT 'error', 'log', 'publisher',
           format('Its publication %I publishes the tables of pg_cdc.', other.name), other.advice
    FROM cdc_internal.shadows,
         jsonb_to_recordset(full_description->'other_publications') AS other(name text, advice text)
    WHERE cdc_internal.is_replicator(caller)
    UNION ALL
    SELECT DISTINCT finding.severity, 'log', 'table ' || cdc_internal.name_in(full_description->'description'),
           finding.problem, finding.advice
    FROM cdc_internal.shadows s LEFT JOIN cdc_internal.requests r USING (origin), LATERAL (VALUES
        (r.problem IS NOT NULL, CASE WHEN is_refused THEN 'error' ELSE 'warning' END,
         'A call for it has not been carried out.  ' || r.problem, r.advice),
        (trouble IS NOT NULL AND relation IN (SELECT relation FROM cdc_internal.sources), 'error',
         'It is not being followed.  ' || trouble, s.advice),
        (trouble IS NULL AND full_description ? 'hazard', 'error', full_description#>>'{hazard,detail}',
         full_description#>>'{hazard,hint}'),
        (is_aside, 'warning', 'Something else has its name here, so its shadow is ' || relation::text || '.',
         'Drop or rename that.')
    ) finding(holds, severity, problem, advice)
    WHERE holds AND (cdc_internal.is_replicator(caller)
                     OR cdc_internal.acts_as(caller, (SELECT relowner FROM pg_class WHERE oid = relation)));
END $$;
