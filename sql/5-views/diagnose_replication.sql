/* What is wrong with replication.  docs/runbook.md has a section for each finding. */

CREATE FUNCTION cdc_internal.diagnose_articles() RETURNS SETOF cdc.finding
LANGUAGE sql AS $$
    SELECT DISTINCT 'error', 'log', 'publication ' || p.name,
           format('Table %s has left publication pg_cdc, so its changes are not queued.', l.relation),
           format('CALL cdc.drop_article(%1$L, %2$L), and then cdc.add_article(%1$L, %2$L%3$s).',
                  p.name, s.relation, cdc_internal.options_of(a))
    FROM cdc_internal.articles a JOIN cdc_internal.publications p ON p.id = a.publication_id
    JOIN cdc_internal.sources s ON s.id = a.source_id JOIN cdc_internal.leaves l USING (source_id)
    WHERE cdc_internal.is_at_home() AND NOT cdc_internal.is_decoded(l.relation)
    UNION ALL
    SELECT 'warning', 'log', 'publication ' || p.name,
           format('Table %s is not published.  It has the name of a published table that was renamed or dropped.',
                  f.name),
           format('If it has taken that one''s place, CALL cdc.add_article(%1$L, %2$L%3$s).  '
                  'If not, CALL cdc.drop_article(%1$L, %2$L, if_exists => true).', p.name, f.name, f.options)
    FROM cdc_internal.former_names f JOIN cdc_internal.publications p ON p.id = f.publication_id
    WHERE (SELECT relkind IN ('r', 'p') AND NOT EXISTS (SELECT FROM cdc_internal.ancestors(oid)) FROM pg_class
           WHERE oid = to_regclass(f.name))
      AND NOT EXISTS (SELECT FROM cdc_internal.published_tables(p.id) WHERE relation = to_regclass(f.name))
    UNION ALL
    SELECT 'error', 'log', 'publication ' || p.name,
           format('Table %s is in one of its schemas, and has not joined it.', relation),
           format('CALL cdc.add_article(%L, %L) adds it, or says what is in the way.', p.name, relation)
    FROM cdc_internal.publications p, cdc_internal.schema_changes(p.id)
    WHERE article IS NULL AND cdc_internal.is_at_home()
    UNION ALL
    SELECT 'error', 'log', 'publication ' || p.name,
           format('Table %s is unlogged or foreign, so subscribers do not get its changes.', unlogged),
           'Make it a logged table.  Subscribers then get a new copy.'
    FROM cdc_internal.publications p, cdc_internal.published_tables(p.id),
         cdc_internal.unlogged_tables(relation) unlogged
    WHERE is_whole IS NOT TRUE
    UNION ALL
    SELECT 'warning', 'schema', 'publication ' || p.name,
           format('Table %s is in one of its schemas, but is unlogged, so it is not published.', c.oid::regclass),
           format('Make it logged, or leave it out for good: CALL cdc.drop_article(%L, %L, if_exists => true).',
                  p.name, c.oid::regclass)
    FROM cdc_internal.publications p JOIN cdc_internal.schemas_in_publications ON publication_id = p.id
    JOIN pg_class c ON relnamespace = schema AND relkind = 'r' AND relpersistence = 'u' AND NOT relispartition
    WHERE is_whole IS NOT TRUE  -- a cutover copies it
      AND c.oid NOT IN (SELECT relation FROM cdc_internal.exclusions WHERE publication_id = p.id
                        UNION ALL SELECT relation FROM cdc_internal.published_tables(p.id))
$$;

/* Without max_lag, a running agent may be a minute behind, and one that is run with --once not at all. */
CREATE FUNCTION cdc_internal.diagnose_subscriptions(
    caller cdc_internal.caller, max_lag interval, wanted text DEFAULT NULL)
RETURNS SETOF cdc.finding
LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT finding.severity, finding.leg, 'subscription ' || subscription, finding.problem, finding.advice
    FROM cdc_internal.subscription_status(caller, wanted) s
    JOIN cdc_internal.subscriptions declared ON declared.name = subscription
    JOIN cdc_internal.deliveries d ON d.subscription_id = declared.id
    JOIN cdc_internal.publications p ON p.id = declared.publication_id
    LEFT JOIN cdc_internal.backlog(p.id, coalesce(d.applied_lsn, d.kept_lsn)) b ON s.state <> 'expired'
    CROSS JOIN LATERAL (
        SELECT string_agg(name, ', ' ORDER BY name) FILTER (WHERE state = 'copying' AND d.error IS NULL),
               string_agg(name, ', ' ORDER BY name) FILTER (WHERE differences > 0)
        FROM cdc_internal.article_deliveries JOIN cdc_internal.articles ON id = article_id,
             cdc_internal.name_in(definition) name
        WHERE subscription_id = declared.id AND (state = 'copying' OR differences > 0)) a(copying, differing)
    CROSS JOIN LATERAL (
        SELECT string_agg(DISTINCT e.message, '; it has ') FROM cdc_internal.events e
        WHERE e.subscription_id = declared.id AND e.event = 'set aside' AND e.id > (
            SELECT coalesce(max(id), 0) FROM cdc_internal.events
            WHERE subscription_id = declared.id AND event = 'resume')) aside(tables)
    CROSS JOIN LATERAL (
        SELECT format('%s (SQLSTATE %s%s%s%s).', error_message, error_sqlstate, ', transaction ' || error_lsn::text,
                      ', table ' || error_table, ', key ' || error_key),
               format('%s transactions wait%s.', pending_transactions,
                      ', the oldest for ' || date_trunc('second', lag)::text),
               format('--dbname=%s', cdc_internal.shell_word(current_database())),
               format('--subscription=%s%s', cdc_internal.shell_word(subscription),
                      CASE WHEN s.subscriber IS NULL THEN ' --subscriber=CONN' END),
               s.state IN ('new', 'snapshot', 'streaming')) words(failure, waiting, here, there, is_well)
    CROSS JOIN LATERAL (VALUES
        (s.state = 'expired', 'error', 'queue', 'It has expired.  ' || error_message, error_hint),
        (b.age > p.max_queue_age * 0.75 OR b.bytes > p.max_queue_size * 0.75, 'warning', 'queue',
         format('It will soon expire: the queue keeps %s for it, since %s ago, and may keep %s.',
                pg_size_pretty(b.bytes),
                date_trunc('second', b.age), concat_ws(' or ', pg_size_pretty(p.max_queue_size), p.max_queue_age)),
         format('Get it delivered, or raise the limit with cdc.alter_publication(%L, ...).', p.name)),
        (s.state = 'stopped', 'error', 'subscriber', 'It has stopped: ' || failure, error_hint),
        (s.state = 'retrying', 'error', 'subscriber', 'The agent cannot get through: ' || failure,
         concat(error_hint || '  ', 'A running agent keeps trying.')),
        (s.state = 'paused', 'warning', 'subscriber', 'It is paused.  ' || waiting,
         format('CALL cdc.resume_subscription(%L).', subscription)),
        (s.blocked_by IS NOT NULL, 'error', 'subscriber',
         format('The agent waits for a lock that is held by %s.', s.blocked_by),
         'Let that transaction finish, or end it there with SELECT pg_terminate_backend(pid).'),
        (NOT agent_is_running AND (is_well OR s.state = 'retrying')
         AND (d.agent_is_once IS NOT TRUE OR s.applied_lsn IS NULL OR lag > coalesce(max_lag, '0')),
         'error', 'subscriber',
         format('No agent is running: %s.  %s',
                coalesce('one was last seen at ' || date_trunc('second', agent_last_seen)::text, 'none has been seen'),
                waiting),
         concat_ws(' ', 'Start one: pgcdc agent', here, CASE WHEN s.subscriber IS NULL THEN there END)),
        (is_well AND s.applied_lsn IS NULL, 'warning', 'subscriber',
         concat('Its snapshot has not been applied yet.',
                '  The agent is copying ' || CASE WHEN agent_is_running THEN copying END || '.'),
         CASE WHEN agent_is_running
              THEN 'Wait: the subscriber shows it all at once, at the end.  cdc.article_status lists the tables.'
              ELSE 'An agent applies it.' END),
        (is_well AND agent_is_running AND s.applied_lsn IS NOT NULL AND copying IS NOT NULL, 'warning', 'subscriber',
         format('The agent is copying %s again, and later transactions wait for that.', copying),
         'Wait.  The agent''s log has the reason.'),
        (is_well AND agent_is_running AND s.blocked_by IS NULL AND copying IS NULL AND lag > coalesce(max_lag, '1 min'),
         'warning', 'subscriber', 'The agent is behind.  ' || waiting,
         'A large transaction takes a while.  If the lag keeps growing, look on the subscriber for a slow trigger, '
         'or a table that has no index on its key.'),
        (aside.tables IS NOT NULL, 'warning', 'subscriber', format('It has %s.', aside.tables),
         format('Put back the rows that you need, and drop that table.  '
                'CALL cdc.resume_subscription(%L) ends this warning.', subscription)),
        (d.dropped_tables IS NOT NULL, 'warning', 'schema',
         format('Its subscriber still has tables that the publisher has dropped: %s.',
                array_to_string(d.dropped_tables, ', ')),
         format('CALL cdc.alter_subscription(%1$L, on_drop => ''drop'') drops each that has no rows or objects of the '
                'subscriber''s own.  Or drop or rename them there, and CALL cdc.resume_subscription(%1$L).',
                subscription)),
        (s.two_way AND d.surroundings IS NOT NULL
         AND NOT EXISTS (SELECT FROM cdc_internal.peers WHERE node = (d.surroundings->>'node')::uuid),
         'warning', 'schema', 'It is two-way, but nothing has come back from its subscriber.',
         'Publish the same tables there, create a subscription to this database with two_way => true and '
         'snapshot => false, and run an agent for it.'),
        (d.surroundings->>'unpublished' IS NOT NULL, 'warning', 'schema',
         format('It is two-way, but its subscriber does not send back %s.', d.surroundings->>'unpublished'),
         'Add each to the two-way publication there, or take it out of this one.'),
        (d.surroundings->>'sequences' IS NOT NULL, 'warning', 'schema',
         'Its subscriber would take the same keys from its sequences.', d.surroundings->>'sequences'),
        (differing IS NOT NULL, 'error', 'subscriber', format('When it was last validated, %s differed.', differing),
         format('Run pgcdc validate %s %s --repair', here, there))
    ) finding(holds, severity, leg, problem, advice)
    WHERE holds;
END $$;

/* All that pgcdc status and the metrics show, for crate monitor.  Intervals are in seconds. */
CREATE FUNCTION cdc_internal.status(caller cdc_internal.caller, max_lag interval, checks_tables boolean) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET TimeZone = UTC AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT jsonb_build_object(
        'log', (SELECT to_jsonb(c) - 'lag' || jsonb_build_object('lag_seconds', extract(epoch FROM lag))
                FROM cdc_internal.capture_status(caller) c),
        'queues', ARRAY(SELECT to_jsonb(p) - '{queue_age,max_queue_age}'::text[] || jsonb_build_object(
                                   'queue_age_seconds', extract(epoch FROM queue_age),
                                   'max_queue_age_seconds', extract(epoch FROM max_queue_age))
                        FROM cdc_internal.publication_status(caller) p),
        'database', coalesce((SELECT address FROM cdc_internal.publisher), current_database()),
        'subscriptions', ARRAY(
            SELECT to_jsonb(s) - '{lag,end_to_end_lag}'::text[] || jsonb_build_object(
                'lag_seconds', extract(epoch FROM lag), 'end_to_end_lag_seconds', extract(epoch FROM end_to_end_lag),
                'last_sync_seconds', extract(epoch FROM clock_timestamp() - s.last_sync_time),
                'is_archive', publication_id IN (SELECT publication_id FROM cdc_internal.articles
                                                 WHERE NOT operations @> '{delete, truncate}'),
                'surroundings', surroundings || jsonb_build_object('onward', ARRAY(
                    SELECT far || jsonb_build_object('lag_seconds', greatest(
                        extract(epoch FROM end_to_end_lag),
                        (cdc_internal.microseconds(clock_timestamp()) - (far->>'waiting_since')::bigint) / 1e6))
                    FROM jsonb_array_elements(surroundings->'onward') far)))
            FROM cdc_internal.subscription_status(caller) s JOIN cdc_internal.subscriptions ON name = subscription
            JOIN cdc_internal.deliveries ON subscription_id = id ORDER BY name),
        'findings', ARRAY(SELECT to_jsonb(f) FROM cdc_internal.findings(caller, max_lag, checks_tables) f));
$$;
