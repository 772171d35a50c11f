/*
 * Following a row backwards through changes of its key.  The key that a user names counts for all time, whichever
 * rows had it.  A former key counts only for as long as the row had it.  It is the instance's own key, the only
 * one that has been unique all along, or else the whole former row.
 */

/* When a row had a key: from one change to another, both included.  A former key's values are text. */
CREATE TYPE cdc_internal.key_span AS (key jsonb, from_lsn pg_lsn, from_seqval bigint, to_lsn pg_lsn, to_seqval bigint);

CREATE FUNCTION cdc_internal.all_time(key jsonb) RETURNS cdc_internal.key_span
LANGUAGE sql IMMUTABLE
RETURN (key, '0/0', 0, 'FFFFFFFF/FFFFFFFF', 0)::cdc_internal.key_span;

/* Every change table, expired or not, locked.  One that cleanup drops meanwhile has nothing left to find. */
CREATE FUNCTION cdc_internal.all_change_tables(instance integer) RETURNS regclass[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name   text;
    tables regclass[] := '{}';
BEGIN
    FOR name IN
        SELECT cdc_internal.change_table_name(id) FROM cdc_internal.change_tables WHERE instance_id = instance
    LOOP
        BEGIN
            EXECUTE format('SELECT FROM %s WHERE false', name);
            tables := tables || name::regclass;
        EXCEPTION WHEN undefined_table THEN
            CONTINUE;
        END;
    END LOOP;
    RETURN tables;
END $$;

/* SQL for whether a row of a change table lies in a span. */
CREATE FUNCTION cdc_internal.is_in_span(instance integer, change_table regclass, span cdc_internal.key_span)
RETURNS text
LANGUAGE sql STABLE
RETURN format('(lsn, seqval) >= (%L, %s) AND (lsn, seqval) <= (%L, %s) AND %s',
              (span).from_lsn, (span).from_seqval, (span).to_lsn, (span).to_seqval,
              cdc_internal.has_key(instance, change_table, (span).key));

/*
 * The WAL has a move between partitions as a delete and an insert, and does not say that they are one row.  They
 * are taken for one where they agree in these columns: the rest of the key, or else the rest of the row.
 */
CREATE FUNCTION cdc_internal.kept_by_a_move(source regclass, key_columns name[]) RETURNS name[]
LANGUAGE sql STABLE AS $$
    WITH routing AS (SELECT cdc_internal.routing_columns(source))
    SELECT coalesce(array_agg(attname) FILTER (WHERE attname = ANY (key_columns)), array_agg(attname))
    FROM pg_attribute WHERE attrelid = source AND attname NOT IN (TABLE routing) AND EXISTS (TABLE routing)
$$;

/* The last changes in a span that gave a row its key.  For an update, also the key that it took away, and where. */
CREATE FUNCTION cdc_internal.key_assignments(
    instance cdc_internal.instances, t regclass, span cdc_internal.key_span, at_most bigint)
RETURNS TABLE (lsn pg_lsn, seqval bigint, former_key jsonb, former_seqval bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    named name[] := ARRAY(SELECT name FROM cdc_internal.instance_columns
                          WHERE instance_id = instance.id AND number IS NOT NULL
                            AND (ordinal = ANY (instance.key) OR instance.key = '{}'));
    kept  name[] :=
        (SELECT cdc_internal.kept_by_a_move(relation, named) FROM cdc_internal.sources WHERE id = instance.source_id);
    lists record;
BEGIN
    SELECT string_agg(format('%L, %s', name, text), ', ') FILTER (WHERE name = ANY (named)) AS key,
           coalesce('ARRAY[' || string_agg(text, ', ') FILTER (WHERE name = ANY (kept)) || ']', 'NULL::text[]') AS kept
    INTO lists
    FROM cdc_internal.stored_columns(instance.id, t) s, cdc_internal.text_of(value) text
    WHERE ordinal IN (SELECT ordinal FROM cdc_internal.instance_columns
                      WHERE instance_id = instance.id AND number IS NOT NULL);

    RETURN QUERY EXECUTE format($query$
        SELECT new.lsn, new.seqval,
               CASE WHEN NOT has_key AND (old.seqval = new.seqval OR old.operation = 1 AND old.kept = new.kept)
                    THEN key END,
               old.seqval
        FROM (SELECT lsn, seqval, operation, %2$s AS kept FROM %1$s WHERE operation IN (2, 4) AND %3$s) new
        LEFT JOIN LATERAL (SELECT seqval, operation, %2$s AS kept, (%4$s) IS TRUE AS has_key,
                                  jsonb_object(ARRAY[%5$s]) AS key
                           FROM %1$s WHERE lsn = new.lsn AND (seqval, operation) < (new.seqval, new.operation)
                           ORDER BY seqval DESC, operation DESC LIMIT 1) old ON true
        WHERE (old.seqval = new.seqval AND has_key) IS NOT TRUE
        ORDER BY new.lsn DESC, new.seqval DESC LIMIT $1$query$,
        t, lists.kept, cdc_internal.is_in_span(instance.id, t, span), cdc_internal.has_key(instance.id, t, span.key),
        lists.key)
    USING at_most;
END $$;

/* The span of a key that a row lost at a change.  It began when the row last got that key, or with this history. */
CREATE FUNCTION cdc_internal.key_span_before(
    instance cdc_internal.instances, tables regclass[], key jsonb, lsn pg_lsn, seqval bigint)
RETURNS cdc_internal.key_span
LANGUAGE sql STABLE AS $$
    SELECT key, starts.*, $4, $5 FROM (
        SELECT a.lsn, a.seqval
        FROM unnest(tables) t, cdc_internal.key_assignments(instance, t, (key, '0/0', 0, $4, $5 - 1), 1) a
        UNION ALL
        SELECT min(first_lsn), 0 FROM cdc_internal.change_tables WHERE instance_id = instance.id
        ORDER BY 1 DESC, 2 DESC LIMIT 1) starts
$$;

/* The spans of the keys that a row had before this one. */
CREATE FUNCTION cdc_internal.former_key_spans(instance cdc_internal.instances, key jsonb)
RETURNS SETOF cdc_internal.key_span
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE history(tables) AS (SELECT cdc_internal.all_change_tables(instance.id)),
    found AS (
        SELECT cdc_internal.all_time(key) AS span
        UNION
        SELECT cdc_internal.key_span_before(instance, tables, former_key, lsn, former_seqval)
        FROM found, history, LATERAL (
            SELECT lsn, former_key, former_seqval
            FROM unnest(tables) t, cdc_internal.key_assignments(instance, t, span, NULL)
            UNION ALL
            SELECT * FROM cdc_internal.conversions(instance, tables, span)) changes
        WHERE former_key IS NOT NULL
    )
    SELECT (span).* FROM found WHERE span <> cdc_internal.all_time(key)
$$;
