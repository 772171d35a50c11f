/* What pgcdc cutover asks of the publisher, from client/src/cutover.rs. */

/* Who has a transaction open that has written to a published table, and where the queue ends. */
CREATE FUNCTION cdc_internal.cutover_writers(caller cdc_internal.caller, subscription uuid, revision integer) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'commands', coalesce((SELECT commands FROM cdc_internal.queue_head(publication)), 0),
        'writers', ARRAY(
            SELECT DISTINCT format('%s is writing to %s', CASE WHEN l.pid IS NULL THEN 'a prepared transaction' ELSE
                                   format('process %s (%s)', l.pid, concat_ws(', ', v.usename, nullif(v.application_name, ''))) END,
                                   s.relation)
            FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = a.source_id
            CROSS JOIN cdc_internal.tree(s.relation) t
            JOIN pg_locks l ON l.relation = t.relation AND l.database = (SELECT database FROM cdc_internal.here)
            LEFT JOIN pg_stat_activity v USING (pid)
            WHERE a.publication_id = publication AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
              AND v.backend_type IS DISTINCT FROM 'autovacuum worker'))
    FROM cdc_internal.agent_publication(caller, subscription, revision) publication
$$;

/* Why the subscriber is known or likely to differ, or null. */
CREATE FUNCTION cdc_internal.cutover_doubt(caller cdc_internal.caller, subscription uuid, revision integer) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(coalesce(
        (SELECT 'rows differed when it was last validated' FROM cdc_internal.article_deliveries
         WHERE subscription_id = subscription AND differences > 0 LIMIT 1),
        (SELECT format('transaction %s was skipped, and it has not been validated since', lsn)
         FROM (SELECT lsn, happened_at FROM cdc_internal.events JOIN cdc_internal.deliveries USING (subscription_id, epoch)
               WHERE subscription_id = subscription AND event = 'skip' ORDER BY id DESC LIMIT 1) skipped
         WHERE NOT EXISTS (SELECT FROM cdc_internal.article_deliveries WHERE subscription_id = subscription AND validated_at > happened_at))))
    FROM cdc_internal.agent_publication(caller, subscription, revision)
$$;

CREATE FUNCTION cdc_internal.sequence_state(sequence regclass, OUT last_value bigint, OUT is_called boolean)
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT last_value, is_called FROM %s', sequence) INTO last_value, is_called;
END $$;

CREATE FUNCTION cdc_internal.is_users(class regclass, object oid, schema oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN object >= 16384 AND cdc_internal.extension_of(class, object) IS NULL
   AND (SELECT nspname !~ '^(pg_|(information_schema|pgcdc|cdc|cdc_internal)$)' FROM pg_namespace WHERE oid = schema);

/* Every sequence, with the published column that it serves, if any; and all else that a subscriber is not given. */
CREATE FUNCTION cdc_internal.cutover_plan(caller cdc_internal.caller, subscription uuid, revision integer) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH published AS (
        SELECT s.relation, a.definition, a.filter, cdc_internal.published_columns(a, s.relation) AS numbers
        FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = a.source_id
        WHERE a.publication_id = (SELECT cdc_internal.agent_publication(caller, subscription, revision))
    ), served AS (
        SELECT sequence, cdc_internal.name_in(definition) AS destination, attname
        FROM published JOIN pg_attribute ON attrelid = relation AND attnum = ANY (numbers),
             LATERAL (SELECT cdc_internal.owned_sequences(relation, attnum, 'i')
                      UNION SELECT refobjid FROM pg_attrdef f JOIN pg_depend ON (classid, objid) = (f.tableoid, f.oid)
                            JOIN pg_sequence ON refclassid = 'pg_class'::regclass AND seqrelid = refobjid
                            WHERE (adrelid, adnum) = (attrelid, attnum)) found(sequence)
    ), omitted(kind, name) AS (
        SELECT CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' WHEN 'f' THEN 'foreign table' ELSE 'table' END,
               oid::regclass::text
        FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND cdc_internal.is_users(tableoid, oid, relnamespace)
          AND oid NOT IN (SELECT t.relation FROM published, cdc_internal.tree(relation) t)
        UNION ALL
        SELECT 'column', format('%s.%I', relation, attname)
        FROM published JOIN pg_attribute ON attrelid = relation AND attnum > 0 AND NOT attisdropped AND attnum <> ALL (numbers)
        UNION ALL
        SELECT 'rows', format('of %s outside %s', relation, filter) FROM published WHERE filter IS NOT NULL
        UNION ALL
        SELECT 'default', format('of %s.%I', relation, c->>'name')
        FROM published, jsonb_array_elements(definition->'columns') c WHERE (c->'is_default_left')::boolean
        UNION ALL
        SELECT part->>'kind', format('%I of %s', part->>'name', relation)
        FROM published, jsonb_array_elements(definition->'parts') part WHERE part->>'body' IS NULL
        UNION ALL
        SELECT 'foreign key', format('%I of %s', key->>'name', relation)
        FROM published, jsonb_array_elements(definition->'foreign_keys') key
        WHERE (key->>'target')::oid NOT IN (SELECT relation FROM published WHERE filter IS NULL)
        UNION ALL
        SELECT 'partitioning', format('of %s', relation) FROM published JOIN pg_partitioned_table ON partrelid = relation
        UNION ALL
        SELECT 'trigger', format('%I on %s', tgname, relation) FROM published JOIN pg_trigger ON tgrelid = relation AND NOT tgisinternal
        UNION ALL
        SELECT 'policy', format('%I on %s', polname, relation) FROM published JOIN pg_policy ON polrelid = relation
        UNION ALL
        SELECT 'grants', format('on %s', relation) FROM published JOIN pg_class ON oid = relation WHERE relacl IS NOT NULL
        UNION ALL
        SELECT 'function', oid::regprocedure::text FROM pg_proc p
        WHERE cdc_internal.is_users(tableoid, oid, pronamespace)
          AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'i'))
        UNION ALL
        SELECT 'large objects', format('(%s)', count(*)) FROM pg_largeobject_metadata HAVING count(*) > 0
    )
    SELECT jsonb_build_object(
        'sequences', ARRAY(
            SELECT jsonb_build_object('name', seqrelid::regclass, 'table', destination, 'column', attname,
                                      'last_value', last_value, 'is_called', is_called, 'type', seqtypid::regtype,
                                      'options', cdc_internal.sequence_options(seqrelid))
            FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid LEFT JOIN served ON sequence = seqrelid
            CROSS JOIN LATERAL (SELECT * FROM cdc_internal.sequence_state(seqrelid) WHERE relpersistence <> 't') state
            WHERE cdc_internal.is_users(c.tableoid, c.oid, relnamespace) ORDER BY seqrelid::regclass::text),
        'unpublished', ARRAY(SELECT to_jsonb(omitted) FROM omitted ORDER BY kind, name))
    FROM cdc_internal.agent_publication(caller, subscription, revision)
$$;

/* The application is about to write to the subscriber, so its tables must no longer refuse that. */
CREATE FUNCTION cdc_internal.cutover_done(caller cdc_internal.caller, subscription uuid, revision integer, summary text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.agent_publication(caller, subscription, revision);
    UPDATE cdc_internal.subscriptions SET read_only = false WHERE id = subscription AND read_only;
    IF FOUND THEN
        UPDATE cdc_internal.deliveries d SET revision = d.revision + 1 WHERE subscription_id = subscription;
        NOTIFY pg_cdc_subscriptions;
    END IF;
    PERFORM cdc_internal.log_event(subscription, 'cutover', summary);
END $$;

