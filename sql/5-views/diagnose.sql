/*
 * cdc.diagnose(), and its findings about capture.
 *
 * The monitor asks again and again.  So what it asks is in PL/pgSQL, whose plans a session keeps.
 */

CREATE TYPE cdc.finding AS (severity text, leg text, object text, problem text, advice text);
COMMENT ON TYPE cdc.finding IS 'a row of cdc.diagnose()';

CREATE FUNCTION cdc_internal.diagnose_reader(caller cdc_internal.caller, max_lag interval) RETURNS SETOF cdc.finding
LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT finding.severity,
           CASE WHEN finding.object = 'log reader' AND NOT cdc_internal.is_remote() THEN 'queue' ELSE 'log' END,
           finding.object, finding.problem, finding.advice
    FROM cdc_internal.capture_status(caller) status
    LEFT JOIN pg_replication_slots USING (slot_name)
    CROSS JOIN cdc_internal.why_not_reading() why
    CROSS JOIN LATERAL (VALUES
        (state = 'needs restart', 'error', 'slot ' || coalesce(slot_name, cdc_internal.slot_name()), last_error,
         'CALL cdc.restart_capture() records the gap and goes on.  Consumers are then told to reload.'),
        ((SELECT is_disabling FROM cdc_internal.log_reader), 'error', 'database ' || current_database(),
         'It is being disabled, and some of its tables have been released.',
         'If that was interrupted, CALL cdc.disable_db() finishes it.'),
        (state = 'standby', 'warning', 'database ' || current_database(),
         'This server is a standby, where history can only be read.',
         'Ask the primary how capture and replication are doing.'),
        (state = 'paused', 'warning', 'log reader', why.detail || '  The server keeps the WAL meanwhile.', why.hint),
        (state = 'failing', 'error', 'log reader', why.detail, why.hint),
        (state = 'stopped', 'error', 'log reader', why.detail || '  The publisher keeps its WAL meanwhile.', why.hint),
        (state = 'starting' AND cdc_internal.is_remote(), 'warning', 'log reader',
         'The log reader is preparing the publisher.',
         'A new slot waits there for the transactions that have written.'),
        (state = 'starting' AND NOT cdc_internal.is_remote(), 'warning', 'log reader', 'The log reader is not running.',
         'It starts within seconds where pg_cdc is in shared_preload_libraries '
         'and max_worker_processes leaves it room.'),
        (state = 'running' AND lag > coalesce(max_lag, '10 s'), 'warning', 'log reader',
         format('The log reader has been behind for %s, and has %s of WAL to read.',
                date_trunc('second', lag), pg_size_pretty(unread_log_bytes)),
         coalesce((SELECT format('It waits for a lock of process %s: end that transaction.', (pg_blocking_pids(pid))[1])
                   FROM pg_stat_activity
                   WHERE (backend_type = 'pg_cdc log reader'
                          OR pid = (SELECT reader_pid FROM cdc_internal.reader_post))
                     AND datname = current_database() AND wait_event_type = 'Lock'),
                  (SELECT 'It waits for a standby of synchronized_standby_slots: start that one, '
                          'or take it off the list.'
                   FROM pg_stat_activity WHERE backend_type = 'pg_cdc decoder' AND datname = current_database()
                     AND wait_event = 'WaitForStandbyConfirmation'),
                  'A large transaction takes a while.  If the lag keeps growing, capture fewer tables or columns.')),
        (retained_log_bytes > least(pg_size_bytes(current_setting('max_wal_size')), safe_wal_size),
         'warning', 'slot ' || slot_name,
         concat(format('It holds back %s of WAL.', pg_size_pretty(retained_log_bytes)),
                '  It is lost after ' || pg_size_pretty(safe_wal_size) || ' more.'),
         CASE WHEN unread_log_bytes > retained_log_bytes / 2 OR state <> 'running'
              THEN 'The WAL is let go once the log reader has read it.  '
                   'cdc.disable_db() frees it at once, and drops all history.'
              ELSE coalesce(
                  (SELECT format('The WAL is kept from the start of the oldest transaction that has written.  End %s.',
                                 who)
                   FROM (SELECT format('that of process %s', pid), backend_xid FROM pg_stat_activity
                         UNION ALL
                         SELECT format('prepared transaction %L', gid), transaction FROM pg_prepared_xacts
                        ) open(who, xid)
                   WHERE xid IS NOT NULL AND NOT cdc_internal.is_remote() ORDER BY age(xid) DESC LIMIT 1),
                  'It has been read, and is let go within a minute of the end of the oldest transaction '
                  'that has written.') END)
    ) finding(holds, severity, object, problem, advice)
    WHERE holds
    UNION ALL
    SELECT 'error', 'log', 'event trigger ' || evtname, 'It does not always fire, so schema changes can go unseen.',
           format('Run ALTER EVENT TRIGGER %I ENABLE ALWAYS, and then CALL cdc.restart_capture().', evtname)
    FROM pg_event_trigger WHERE evtname IN ('pg_cdc_ddl', 'pg_cdc_rewrite') AND evtenabled <> 'A'
    UNION ALL
    SELECT 'error', 'log', 'publication ' || name::text,
           'It publishes the tables of pg_cdc, which hold history and queues.', advice
    FROM cdc_internal.publications_of_own_tables() WHERE cdc.is_enabled()
    UNION ALL
    SELECT 'error', 'log', 'setting event_triggers', 'It is off, so schema changes go unseen.',
           'Turn it on, and then CALL cdc.restart_capture().'
    WHERE current_setting('event_triggers', true) = 'off';
END $$;

CREATE FUNCTION cdc_internal.diagnose_history(caller cdc_internal.caller) RETURNS SETOF cdc.finding
LANGUAGE sql AS $$
    SELECT 'error', 'history', 'capture instance ' || name,
           format('Nothing has been captured since %s.  %s', from_lsn, reason),
           'CALL cdc.restart_capture() ends the gap.  Consumers are then told to reload.'
    FROM cdc_internal.readable_instances(caller) JOIN cdc_internal.gaps ON instance_id = id
    WHERE to_lsn IS NULL AND source_id IS NOT NULL
    UNION ALL
    SELECT DISTINCT 'error', 'history', 'capture instance ' || name,
           format('Table %s has left publication pg_cdc, so its changes are not captured.', relation),
           'Disable the table and enable it again, and reload what you had derived from it.'
    FROM cdc_internal.readable_instances(caller) JOIN cdc_internal.leaves USING (source_id)
    WHERE cdc_internal.is_at_home() AND NOT cdc_internal.is_decoded(relation)
    UNION ALL
    SELECT 'error', 'history', 'capture instance ' || name,
           format('Table %s is unlogged or foreign, so its changes are not captured.', unlogged),
           'Make it a logged table.  History then goes on, after a marker.'
    FROM cdc_internal.readable_instances(caller)
    JOIN cdc_internal.sources s ON s.id = source_id, cdc_internal.unlogged_tables(relation) unlogged
    UNION ALL
    SELECT 'warning', 'history', 'capture instance ' || name, 'It has lost its key, so it has no net changes.',
           format('Give table %s a primary key of captured columns, '
                  'or CALL cdc.alter_capture(%L, supports_net_changes => false).', relation, name)
    FROM cdc_internal.readable_instances(caller) i JOIN cdc_internal.sources s ON s.id = source_id
    WHERE has_net AND i.key = '{}'
    UNION ALL
    SELECT 'warning', 'history', 'table ' || relation::text, 'Its schema is captured, and it is not.',
           'Call cdc.enable_table(), which says what is in the way.'
    FROM cdc_internal.tables_to_capture(NULL) JOIN pg_class ON oid = relation
    WHERE cdc_internal.acts_as(caller, relowner)
    UNION ALL
    SELECT 'warning', 'history', 'capture instance ' || i.name,
           format('Column %I is not captured: it has the name of a metadata column, or the instance is full.', c.name),
           'Rename it, or capture it in a second instance.'
    FROM cdc_internal.readable_instances(caller) i
    JOIN cdc_internal.sources s ON s.id = source_id, cdc_internal.columns_of(description) c
    WHERE follows_new_columns AND NOT is_generated AND c.name <> ALL (excluded) AND NOT EXISTS (
        SELECT FROM cdc_internal.instance_columns WHERE instance_id = i.id AND number = c.number)
    UNION ALL
    SELECT 'warning', 'history', 'capture instance ' || name,
           format('Partition %s is being detached.  '
                  'Its rows have left the table, and history has no marker for that yet.', leaving), advice
    FROM cdc_internal.readable_instances(caller)
    JOIN cdc_internal.sources s ON s.id = source_id, cdc_internal.detaching(s)
    UNION ALL
    SELECT DISTINCT 'warning', 'history', 'capture instance ' || i.name,
           format('Its table was %s.  The table that is now called %s is not captured.',
                  coalesce('renamed to ' || s.relation::text, 'dropped'), former_name),
           'If that one has taken its place, enable it, and reload what you had derived from the other.'
    FROM cdc_internal.readable_instances(caller) i LEFT JOIN cdc_internal.sources s ON s.id = i.source_id
    JOIN cdc_internal.ddl_history ON instance_id = i.id
    JOIN to_regclass(former_name) namesake ON namesake IS NOT NULL
    WHERE namesake NOT IN (SELECT relation FROM cdc_internal.sources c JOIN cdc_internal.instances ON source_id = c.id)
    UNION ALL
    SELECT DISTINCT 'warning', 'history', dependent,
           format('It depends on the query functions of capture instance "%s" as they were before its table was %s.',
                  r.instance_name, CASE WHEN i.id IS NULL THEN 'dropped' ELSE 'altered or replaced' END),
           CASE WHEN i.id IS NULL THEN 'Drop it.'
                ELSE 'It does not follow that change.  Drop it and create it again.' END
    FROM cdc_internal.retired r
    CROSS JOIN cdc_internal.functions_of(r.row_type) functions
    JOIN pg_depend d ON d.deptype = 'n' AND (d.refclassid = 'pg_proc'::regclass AND d.refobjid = ANY (functions::oid[])
                                             OR (d.refclassid, d.refobjid) = ('pg_type'::regclass, r.row_type))
    LEFT JOIN pg_rewrite w ON (d.classid, d.objid) = ('pg_rewrite'::regclass, w.oid)
    CROSS JOIN coalesce(pg_describe_object('pg_class'::regclass, w.ev_class, 0),
                        pg_describe_object(d.classid, d.objid, d.objsubid)) dependent
    LEFT JOIN cdc_internal.readable_instances(caller) i ON i.name = r.instance_name
    WHERE NOT (d.classid = 'pg_proc'::regclass AND d.objid = ANY (functions::oid[]))
      AND (i.id IS NOT NULL OR cdc_internal.is_superuser(caller))
$$;

/* A consumer has stalled once cleanup has to wait for it, or it has been behind for a day. */
CREATE FUNCTION cdc_internal.diagnose_consumers(caller cdc_internal.caller) RETURNS SETOF cdc.finding
LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT finding.severity, 'consumer', 'consumer ' || consumer, finding.problem, finding.advice
    FROM cdc_internal.consumer_status(caller) c,
         LATERAL (SELECT min(retention), string_agg(wanted, ', ') FILTER (WHERE source_id IS NULL),
                         string_agg(wanted, ', ') FILTER (WHERE acknowledged_lsn + 1 < min_lsn)
                  FROM unnest(capture_instances) wanted LEFT JOIN cdc_internal.instances ON name = wanted
                  LEFT JOIN cdc_internal.low_marks ON instance_id = id) i(retention, missing, expired),
         LATERAL (VALUES
             (missing IS NOT NULL, 'error', format('It reads %s, which is no longer captured.', missing),
              'Enable the table again under that name, or call cdc.drop_consumer().'),
             (expired IS NOT NULL, 'error', format('History of %s that it had not acknowledged is gone.', expired),
              'Run its job: cdc.next_window() tells it to reload.  If it is of no more use, call cdc.drop_consumer().'),
             (expired IS NULL AND lag > least(retention, '1 day'), 'warning',
              concat(format('It has stalled: a change has waited for %s.', date_trunc('second', lag)),
                     '  Cleanup keeps it for another '
                     || date_trunc('second', retention + max_hold - lag)::text || '.'),
              'Run its job.  If it is of no more use, call cdc.drop_consumer().')
         ) finding(holds, severity, problem, advice)
    WHERE holds;
END $$;

/* A finding about replication, as far as the caller may see it. */
CREATE FUNCTION cdc_internal.as_shown_to(caller cdc_internal.caller, finding cdc.finding) RETURNS cdc.finding
LANGUAGE sql STABLE
RETURN CASE WHEN cdc_internal.is_replicator(caller) THEN finding ELSE (
    (finding).severity, (finding).leg, (finding).object, 'It has a problem, whose details can hold users'' values.',
    'A superuser or a REPLICATION role is shown them.')::cdc.finding END;

CREATE FUNCTION cdc_internal.is_shown_replication(caller cdc_internal.caller) RETURNS boolean
LANGUAGE sql STABLE
RETURN cdc_internal.is_replicator(caller) OR pg_has_role(caller::oid, 'pg_monitor', 'USAGE');

/* The findings that take a look at every table.  With many of those, the monitor asks for them less often. */
CREATE FUNCTION cdc_internal.diagnose_tables(caller cdc_internal.caller) RETURNS SETOF cdc.finding
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM cdc_internal.diagnose_history(caller)
    UNION ALL
    SELECT shown.* FROM cdc_internal.diagnose_articles() f, cdc_internal.as_shown_to(caller, f) shown
    WHERE cdc_internal.is_shown_replication(caller);
END $$;

/* They are sorted by the way that a change takes, so that a cause comes before its effects. */
CREATE FUNCTION cdc_internal.findings(caller cdc_internal.caller, max_lag interval, checks_tables boolean)
RETURNS SETOF cdc.finding
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    findings cdc.finding[] := ARRAY(
        SELECT ('warning', 'log', 'database ' || current_database(), 'pg_cdc is not enabled.',
                'A superuser enables it with CALL cdc.enable_db().')::cdc.finding WHERE NOT cdc.is_enabled()
        UNION ALL SELECT cdc_internal.diagnose_reader(caller, max_lag)
        UNION ALL SELECT cdc_internal.diagnose_publisher(caller)
        UNION ALL SELECT cdc_internal.diagnose_tables(caller) WHERE checks_tables
        UNION ALL SELECT cdc_internal.diagnose_consumers(caller)
        UNION ALL SELECT cdc_internal.as_shown_to(caller, f)
                  FROM cdc_internal.diagnose_subscriptions(cdc_internal.caller(), max_lag) f
                  WHERE cdc_internal.is_shown_replication(caller));
BEGIN
    RETURN QUERY SELECT * FROM unnest(findings)
                 ORDER BY severity, array_position('{log,queue,subscriber,schema,history,consumer}', leg), object;
END $$;

CREATE FUNCTION cdc.diagnose() RETURNS SETOF cdc.finding
LANGUAGE sql
BEGIN ATOMIC
    SELECT * FROM cdc_internal.findings(cdc_internal.caller(), NULL, checks_tables => true);
END;
COMMENT ON FUNCTION cdc.diagnose IS 'a row for each problem, with advice; none when all is well';
