/* What pgcdc cutover must know of the publisher.  "articles" are as cdc_internal.articles_of() gives them. */

/* Who has a transaction open that has written to a published table. */
CREATE FUNCTION cdc_internal.writers(articles jsonb) RETURNS jsonb
LANGUAGE sql AS $$
    SELECT to_jsonb(ARRAY(
        SELECT DISTINCT format(
            '%s is writing to %s',
            CASE WHEN l.pid IS NULL THEN 'a prepared transaction'
                 ELSE format('process %s (%s)', l.pid, concat_ws(', ', v.usename, nullif(v.application_name, ''))) END,
            root)
        FROM (SELECT (a#>>'{definition,relation}')::oid::regclass FROM jsonb_array_elements(articles) a) published(root)
        CROSS JOIN cdc_internal.tree(root) t
        JOIN pg_locks l ON l.relation = t.relation
                           AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
        LEFT JOIN pg_stat_activity v USING (pid)
        WHERE l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
          AND v.backend_type IS DISTINCT FROM 'autovacuum worker'))
$$;

CREATE FUNCTION cdc_internal.sequence_state(sequence regclass, OUT last_value bigint, OUT is_called boolean)
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT last_value, is_called FROM %s', sequence) INTO last_value, is_called;
END $$;

CREATE FUNCTION cdc_internal.is_users(class regclass, object oid, schema oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN object >= 16384 AND cdc_internal.extension_of(class, object) IS NULL
   AND (SELECT NOT cdc_internal.is_system_schema(nspname) FROM pg_namespace WHERE oid = schema);

/*
 * What the catalog alone does not tell: where each sequence stands and which published column it serves, which tables
 * have other names on a subscriber, what replica identities we have replaced, and what contents are never published.
 * Each of those names the object that holds it, as pgcdc cutover does when it compares the catalogs.
 */
CREATE FUNCTION cdc_internal.inventory(articles jsonb) RETURNS jsonb
LANGUAGE sql SET jit = off AS $$
    WITH published AS (
        SELECT (definition->>'relation')::oid::regclass AS relation, filter,
               cdc_internal.name_in(definition) AS destination,
               ARRAY(SELECT (c->'number')::smallint FROM jsonb_array_elements(definition->'columns') c) AS numbers
        FROM jsonb_to_recordset(articles) AS (definition jsonb, filter text)
    ), served AS (
        SELECT sequence, jsonb_build_object('table', destination, 'name', attname,
                                            'type', format_type(atttypid, atttypmod),
                                            'is_moved', destination <> relation::text) AS served_column
        FROM published JOIN pg_attribute ON attrelid = relation AND attnum = ANY (numbers),
             LATERAL (SELECT sequence FROM cdc_internal.owned_sequences(relation) WHERE number = attnum AND is_identity
                      UNION SELECT refobjid FROM pg_attrdef f JOIN pg_depend ON (classid, objid) = (f.tableoid, f.oid)
                            JOIN pg_sequence ON refclassid = 'pg_class'::regclass AND seqrelid = refobjid
                            WHERE (adrelid, adnum) = (attrelid, attnum)) found(sequence)
    ), contents(kind, name, whole, is_copied_at_cutover) AS (
        SELECT 'rows', format('of %s', oid::regclass), jsonb_build_array('table', oid::regclass),
               relpersistence = 'u' OR cdc_internal.extension_of(tableoid, oid) IS NOT NULL
        FROM pg_class
        WHERE CASE WHEN relkind = 'r' AND relnamespace::regnamespace::text !~ '^(cdc|cdc_internal)$'
                    AND (cdc_internal.is_users(tableoid, oid, relnamespace)
                         OR oid IN (SELECT unnest(extconfig) FROM pg_extension))
                    AND oid NOT IN (SELECT t.relation FROM published, cdc_internal.tree(relation) t WHERE is_leaf)
                   THEN pg_relation_size(oid::regclass) > 0 END
        UNION ALL
        SELECT 'rows', format('of %s outside %s', relation, filter), NULL, false FROM published WHERE filter IS NOT NULL
        UNION ALL
        SELECT 'values', format('of %s', name), jsonb_build_array('column', name), false
        FROM published JOIN pg_attribute ON attrelid = relation, format('%s.%I', relation, attname) name
        WHERE attnum > 0 AND NOT attisdropped AND attgenerated = '' AND attnum <> ALL (numbers)
        UNION ALL
        SELECT 'large objects', format('(%s)', count(*)), NULL, true FROM pg_largeobject_metadata HAVING count(*) > 0
    )
    SELECT jsonb_build_object(
        'sequences', ARRAY(
            SELECT jsonb_build_object('name', seqrelid::regclass, 'column', served_column, 'state', state,
                                      'options', to_jsonb(s) || jsonb_build_object('type', seqtypid::regtype))
            FROM pg_sequence s JOIN pg_class c ON c.oid = seqrelid LEFT JOIN served ON sequence = seqrelid
            LEFT JOIN LATERAL (
                SELECT to_jsonb(cdc_internal.sequence_state(seqrelid))
                WHERE relpersistence <> 't' AND (sequence IS NOT NULL OR has_table_privilege(seqrelid, 'SELECT')
                                                                     AND has_schema_privilege(relnamespace, 'USAGE'))
                OFFSET 0) readable(state) ON true
            WHERE cdc_internal.is_users(c.tableoid, c.oid, relnamespace) ORDER BY seqrelid::regclass::text),
        'destinations', (SELECT coalesce(jsonb_object_agg(relation::text, destination), '{}') FROM published
                         WHERE destination <> relation::text),
        'identities', (SELECT coalesce(jsonb_object_agg(relation::oid, former), '{}') FROM cdc_internal.identities),
        'contents', ARRAY(SELECT to_jsonb(contents) FROM contents))
$$;
