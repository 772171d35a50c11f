
/* What pgcdc cutover must know of the publisher.  "articles" are as cdc_internal.articles_of() gives them. */

/* Who has a transaction open that has written to a published table. */
CREATE FUNCTION cdc_internal.writers(articles jsonb) RETURNS jsonb
LANGUAGE sql AS $$
    SELECT to_jsonb(ARRAY(
        SELECT DISTINCT format('%s is writing to %s', CASE WHEN l.pid IS NULL THEN 'a prepared transaction' ELSE
                               format('process %s (%s)', l.pid, concat_ws(', ', v.usename, nullif(v.application_name, ''))) END, root)
        FROM (SELECT (a#>>'{definition,relation}')::oid::regclass FROM jsonb_array_elements(articles) a) published(root)
        CROSS JOIN cdc_internal.tree(root) t
        JOIN pg_locks l ON l.relation = t.relation AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
        LEFT JOIN pg_stat_activity v USING (pid)
        WHERE l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND v.backend_type IS DISTINCT FROM 'autovacuum worker'))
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
CREATE FUNCTION cdc_internal.inventory(articles jsonb) RETURNS jsonb
LANGUAGE sql SET jit = off AS $$
    WITH published AS (
        SELECT (definition->>'relation')::oid::regclass AS relation, definition, filter,
               ARRAY(SELECT (c->'number')::smallint FROM jsonb_array_elements(definition->'columns') c) AS numbers
        FROM jsonb_to_recordset(articles) AS (definition jsonb, filter text)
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
        SELECT 'trigger', format('%I on %s', tgname, relation) FROM published JOIN pg_trigger ON tgrelid = relation
        WHERE NOT tgisinternal AND tgname <> 'pg_cdc_refuse_truncate'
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
            CROSS JOIN LATERAL (SELECT * FROM cdc_internal.sequence_state(seqrelid)
                                WHERE relpersistence <> 't' AND (sequence IS NOT NULL OR has_table_privilege(seqrelid, 'SELECT'))) state
            WHERE cdc_internal.is_users(c.tableoid, c.oid, relnamespace) ORDER BY seqrelid::regclass::text),
        'unpublished', ARRAY(SELECT to_jsonb(omitted) FROM omitted ORDER BY kind, name))
$$;
