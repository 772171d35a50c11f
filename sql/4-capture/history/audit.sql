/*
 * What happened, when, and by whom: all tables' history as one list.
 *
 * A function's result is complete before its first row is read.  So the list is made in pages that grow, each only
 * when the query comes to it, and LIMIT spares the rest.
 */

/* The stretch after one change, up to another.  Only "instances" can have rows in it, or any for NULL. */
CREATE TYPE cdc_internal.audit_page AS (
    after_lsn pg_lsn, after_seqval bigint, last_lsn pg_lsn, last_seqval bigint, instances integer[], size bigint);

CREATE TYPE cdc_internal.event AS (
    lsn pg_lsn, seqval bigint, commit_time timestamptz, operation text, old_row jsonb, new_row jsonb,
    changed_columns text[], changed_by name, context jsonb);

/* SQL for a page's rows of a change table.  Given (lsn, seqval) as a pair, an index scan reads whole transactions. */
CREATE FUNCTION cdc_internal.changes_in_page(change_table regclass, page cdc_internal.audit_page) RETURNS text
LANGUAGE sql STABLE
RETURN format(CASE WHEN (page).after_lsn = (page).last_lsn
                   THEN '(%1$s lsn = %2$L AND seqval > %3$s AND seqval <= %5$s)'
                   ELSE '(%1$s lsn = %2$L AND seqval > %3$s UNION ALL %1$s lsn > %2$L AND lsn < %4$L '
                        'UNION ALL %1$s lsn = %4$L AND seqval <= %5$s)' END,
              format('SELECT * FROM %s WHERE', change_table), (page).after_lsn, (page).after_seqval, (page).last_lsn,
              (page).last_seqval);

/* A change of key is stored as a delete and an insert with one seqval.  Here it is the update that it was. */
CREATE FUNCTION cdc_internal.row_events(
    instance cdc_internal.instances, from_lsn pg_lsn, to_lsn pg_lsn, page cdc_internal.audit_page, key jsonb)
RETURNS SETOF cdc_internal.event
LANGUAGE plpgsql STABLE AS $$
DECLARE
    in_range constant text := 'lsn BETWEEN $1 AND $2';
    names    text[] :=
        ARRAY(SELECT name FROM cdc_internal.instance_columns WHERE instance_id = instance.id ORDER BY ordinal);
    t        regclass;
    changes  text;
BEGIN
    from_lsn := greatest(from_lsn, page.after_lsn);
    to_lsn := least(to_lsn, page.last_lsn);
    FOREACH t IN ARRAY cdc_internal.change_tables_in(instance, from_lsn, to_lsn) LOOP
        changes := coalesce(cdc_internal.changes_with_key(instance.id, t, key), cdc_internal.changes_in_page(t, page));
        RETURN QUERY EXECUTE format($query$
            SELECT lsn, seqval, NULL::timestamptz,
                   CASE WHEN old IS NULL THEN 'insert' WHEN new IS NULL THEN 'delete' ELSE 'update' END, old, new,
                   ARRAY(SELECT name FROM unnest($3) WITH ORDINALITY c(name, ordinal)
                         WHERE CASE WHEN mask IS NULL THEN (old->name)::text IS DISTINCT FROM (new->name)::text
                                    ELSE cdc.is_bit_set(ordinal::integer, mask) END),
                   NULL::name, NULL::jsonb
            FROM (SELECT lsn, seqval, (array_agg(image) FILTER (WHERE operation IN (1, 3)))[1] AS old,
                         (array_agg(image) FILTER (WHERE operation IN (2, 4)))[1] AS new,
                         cdc_internal.mask_union(mask) FILTER (WHERE operation > 2) AS mask
                  FROM (SELECT lsn, seqval, operation, mask, %s AS image FROM %s c WHERE %s) images
                  GROUP BY lsn, seqval) changes$query$,
            cdc_internal.json_row(instance.id, t, with_later_columns => false), changes,
            CASE WHEN key IS NULL THEN in_range
                 ELSE format('%1$s AND (lsn, seqval) IN (SELECT lsn, seqval FROM %2$s c WHERE %1$s AND %3$s)',
                             in_range, changes, cdc_internal.has_key(instance.id, t, key)) END)
        USING from_lsn, to_lsn, names;
    END LOOP;
END $$;

/*
 * The events that name no row, but can have changed one or hidden a change: markers, gaps and erasures.  "has_past"
 * says that the table may have changed before this history starts, and that no other instance tells of that.
 */
CREATE FUNCTION cdc_internal.table_events(
    mark cdc_internal.low_marks, since timestamptz, until timestamptz, start pg_lsn, fault text, has_past boolean)
RETURNS TABLE (lsn pg_lsn, seqval bigint, commit_time timestamptz, operation text, changed_by name, context jsonb)
LANGUAGE sql STABLE AS $$
    SELECT lsn, seqval, NULL::timestamptz,
           CASE WHEN operation = 6 THEN 'truncate' WHEN is_drop THEN 'drop' ELSE 'rewrite' END, NULL::name, NULL::jsonb
    FROM cdc_internal.markers LEFT JOIN cdc_internal.ddl_history USING (instance_id, lsn, seqval)
    WHERE instance_id = mark.instance_id AND lsn BETWEEN mark.min_lsn AND cdc.get_max_lsn()
    UNION ALL
    SELECT greatest(from_lsn, start), 0, greatest(from_time, since), 'gap', NULL,
           jsonb_build_object('reason', reason, 'to_lsn', to_lsn, 'to_time', to_time)
    FROM cdc_internal.gaps
    WHERE instance_id = mark.instance_id
      AND (to_lsn < greatest(mark.min_lsn, start) OR to_time < since OR from_time > until) IS NOT TRUE
    UNION ALL
    -- The gap that restart_capture() will record.
    SELECT max_lsn + 1, 0, greatest(max_commit_time, mark.min_time, since), 'gap', NULL,
           jsonb_build_object('reason', fault, 'to_lsn', NULL, 'to_time', NULL)
    FROM cdc_internal.position WHERE fault IS NOT NULL AND NOT cdc_internal.is_in_gap(mark.instance_id)
    UNION ALL
    SELECT coalesce(start, mark.min_lsn - 1), 0, coalesce(since, mark.min_time), 'gap', NULL,
           jsonb_build_object(
               'reason', CASE WHEN mark.is_raised THEN 'History has expired.' ELSE 'The table was enabled later.' END,
               'to_lsn', mark.min_lsn - 1, 'to_time', mark.min_time)
    WHERE (mark.is_raised OR has_past) AND (since <= mark.min_time OR start < mark.min_lsn)
    UNION ALL
    -- This seqval sorts after the transaction's own changes, and is equal for the instances that one call has erased.
    SELECT lsn, (1::bigint << 62) + number, erased_at, 'erase', erased_by, jsonb_build_object('changes', changes)
    FROM cdc_internal.erasures WHERE instance_id = mark.instance_id
$$;

/* The instances that an audit reads.  Asking about a table that nothing captures is an error, not an empty answer. */
CREATE FUNCTION cdc_internal.audited(caller cdc_internal.caller, audited regclass, named text[], wanted jsonb)
RETURNS cdc_internal.instances[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    captured cdc_internal.instances[] := ARRAY(
        SELECT i FROM cdc_internal.instances i JOIN cdc_internal.instance_tables ON instance_id = i.id
        WHERE (audited IS NULL OR relation = audited) AND (named IS NULL OR i.name = ANY (named)));
    readable cdc_internal.instances[] :=
        ARRAY(SELECT i FROM unnest(captured) i WHERE cdc_internal.lacking_right(caller::oid, i) IS NULL);
    keyed    cdc_internal.instances[] :=
        ARRAY(SELECT i FROM unnest(readable) i WHERE cdc_internal.captures_key(i.id, wanted));
    fitting  cdc_internal.instances[] :=
        ARRAY(SELECT i FROM unnest(keyed) i
              WHERE wanted IS NULL OR cdc_internal.key_mismatch(i.source_id, wanted) IS NULL);
BEGIN
    PERFORM cdc_internal.readable_instance(caller, name) FROM unnest(named) name;
    IF audited IS NOT NULL AND captured = '{}' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('source %s is not captured', audited),
            HINT = 'cdc.capture_instances lists the tables that are.';
    ELSIF audited IS NOT NULL AND readable = '{}' THEN
        RAISE WARNING 'permission denied for the history of table %', audited
            USING DETAIL = format('Reading it takes %s.', cdc_internal.lacking_right(caller::oid, captured[1]));
    ELSIF readable <> '{}' AND keyed = '{}' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'key names a column that is not captured', HINT = 'cdc.captured_columns lists those that are.';
    ELSIF keyed <> '{}' AND fitting = '{}' THEN
        PERFORM cdc_internal.refuse_key_mismatch(cdc_internal.key_mismatch((keyed[1]).source_id, wanted));
    END IF;
    RETURN fitting;
END $$;

CREATE FUNCTION cdc_internal.append_new(known text[], more text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE STRICT
RETURN known || ARRAY(SELECT name FROM unnest(more) name WHERE name <> ALL (known));

/* A known null is replaced, since it may be that of a dropped column whose name another has now. */
CREATE FUNCTION cdc_internal.append_new(known jsonb, more jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE STRICT
RETURN known || more || (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(known)
                         WHERE value <> 'null');

CREATE AGGREGATE cdc_internal.merged(text[]) (SFUNC = cdc_internal.append_new, STYPE = text[]);
CREATE AGGREGATE cdc_internal.merged(jsonb) (SFUNC = cdc_internal.append_new, STYPE = jsonb);

/* The first and last transaction within these bounds.  Where there is none, the first is above the last. */
CREATE FUNCTION cdc_internal.audit_range(
    since timestamptz, until timestamptz, from_lsn pg_lsn, to_lsn pg_lsn, OUT first pg_lsn, OUT last pg_lsn)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    first := greatest(from_lsn, CASE WHEN since IS NULL THEN '0/0' ELSE coalesce(
        cdc.map_time_to_lsn('smallest greater than or equal', since), cdc.get_max_lsn() + 1) END);
    last := least(to_lsn, CASE WHEN until IS NULL THEN cdc.get_max_lsn()
                               ELSE coalesce(cdc.map_time_to_lsn('largest less than or equal', until), '0/0') END);
END $$;

/*
 * The page that follows another, or the first one for NULL.  It has at most "size" rows of any one change table.  With
 * many instances it also ends after as many transactions, which spares us a look at those that they did not touch.
 * A key's changes are few, and make one page.
 */
CREATE FUNCTION cdc_internal.next_audit_page(
    caller cdc_internal.caller, since timestamptz, until timestamptz, source regclass, key jsonb, from_lsn pg_lsn,
    to_lsn pg_lsn, named text[], former cdc_internal.audit_page) RETURNS cdc_internal.audit_page
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    page    cdc_internal.audit_page := (coalesce(former.last_lsn, '0/0'), coalesce(former.last_seqval, -1),
                                        'FFFFFFFF/FFFFFFFF', 0, NULL, coalesce(former.size * 8, 100));
    audited cdc_internal.instances[];
    first   pg_lsn;
    last    pg_lsn;
    query   text;
BEGIN
    PERFORM cdc_internal.require_enabled(), cdc_internal.check_key_argument(key);
    audited := cdc_internal.audited(caller, source, named, key);
    IF audited = '{}' THEN
        RETURN NULL;
    ELSIF key IS NOT NULL THEN
        RETURN page;
    END IF;
    SELECT greatest(r.first, page.after_lsn), r.last INTO first, last
    FROM cdc_internal.audit_range(since, until, from_lsn, to_lsn) r;

    IF cardinality(audited) > 4 THEN
        page.last_lsn := coalesce((SELECT lsn FROM cdc_internal.transactions WHERE lsn BETWEEN first AND last
                                   ORDER BY lsn OFFSET page.size LIMIT 1), page.last_lsn);
        last := least(last, page.last_lsn);
        page.instances := ARRAY(SELECT unnest(instances) FROM cdc_internal.transactions WHERE lsn BETWEEN first AND last
                                INTERSECT SELECT id FROM unnest(audited));
    END IF;
    -- Of two lower bounds, an index scan may start at the lower one.
    SELECT string_agg(format(
               'UNION ALL (SELECT lsn, seqval FROM %s WHERE (lsn, seqval) > (%L, %s) AND lsn <= %L '
               'ORDER BY lsn, seqval OFFSET $1 LIMIT 1) ',
               t, start, CASE start WHEN page.after_lsn THEN page.after_seqval ELSE -1 END, last), '')
    INTO query
    FROM unnest(audited) i JOIN cdc_internal.low_marks ON instance_id = i.id,
         LATERAL (SELECT greatest(first, min_lsn)) s(start), unnest(cdc_internal.change_tables_in(i, start, last)) t
    WHERE page.instances IS NULL OR i.id = ANY (page.instances);
    EXECUTE format('SELECT $2, 0::bigint %s ORDER BY 1, 2 LIMIT 1', query) INTO page.last_lsn, page.last_seqval
    USING page.size, page.last_lsn;
    RETURN page;
END $$;

/* Where a table has several instances, a change has the columns of all that hold it. */
CREATE FUNCTION cdc_internal.read_audit_page(
    caller cdc_internal.caller, since timestamptz, until timestamptz, source regclass, key jsonb, from_lsn pg_lsn,
    to_lsn pg_lsn, named text[], page cdc_internal.audit_page)
RETURNS TABLE (
    lsn pg_lsn, commit_time timestamptz, xid xid8, table_name text, operation text, old_row jsonb, new_row jsonb,
    changed_columns text[], changed_by name, context jsonb, application_name text, client_addr inet)
LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 100 SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
DECLARE
    audited cdc_internal.instances[] := cdc_internal.audited(caller, source, named, key);
    fault   text := CASE WHEN NOT pg_is_in_recovery() THEN cdc_internal.fault() END;
    first   pg_lsn;
    last    pg_lsn;
BEGIN
    PERFORM cdc_internal.check_key_argument(key);
    SELECT * INTO first, last FROM cdc_internal.audit_range(since, until, from_lsn, to_lsn);

    RETURN QUERY
    SELECT e.lsn, min(moment), (array_agg(t.xid))[1], format('%I.%I', s.schema, s.name), max(e.operation),
           cdc_internal.merged(e.old_row ORDER BY NOT i.follows_new_columns, i.id),
           cdc_internal.merged(e.new_row ORDER BY NOT i.follows_new_columns, i.id),
           cdc_internal.merged(e.changed_columns ORDER BY i.id),
           min(coalesce(e.changed_by, t.changed_by))::name,
           (array_agg(coalesce(e.context, t.context::jsonb) ORDER BY i.id))[1],
           min(t.application_name), min(t.client_addr)
    FROM unnest(audited) i
    JOIN (SELECT *, instance_id = min(instance_id) OVER (PARTITION BY source_id) AS is_oldest
          FROM cdc_internal.instance_tables
          WHERE instance_id IN (SELECT id FROM unnest(audited))) s ON s.instance_id = i.id
    JOIN cdc_internal.low_marks m ON m.instance_id = i.id
    CROSS JOIN LATERAL (
        SELECT * FROM cdc_internal.row_events(i, greatest(first, m.min_lsn), last, page, read_audit_page.key)
        WHERE page.instances IS NULL OR i.id = ANY (page.instances)
        UNION ALL
        SELECT lsn, seqval, commit_time, operation, NULL, NULL, NULL, changed_by, context
        FROM cdc_internal.table_events(m, since, until, from_lsn, CASE WHEN s.dropped_at IS NULL THEN fault END,
                                       i.has_past AND is_oldest)
        WHERE (lsn, seqval) > (page.after_lsn, page.after_seqval) AND (lsn, seqval) <= (page.last_lsn, page.last_seqval)
          AND (lsn < from_lsn OR lsn > to_lsn) IS NOT TRUE) e
    LEFT JOIN LATERAL (SELECT * FROM cdc_internal.transactions WHERE lsn = e.lsn AND e.commit_time IS NULL OFFSET 0) t
        ON true
    CROSS JOIN coalesce(e.commit_time, t.commit_time) moment
    WHERE moment BETWEEN coalesce(since, '-infinity') AND coalesce(until, 'infinity')
    GROUP BY e.lsn, e.seqval, s.source_id, s.schema, s.name ORDER BY e.lsn, e.seqval, s.source_id;
END $$;

CREATE FUNCTION cdc.audit(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, source regclass DEFAULT NULL,
    key jsonb DEFAULT NULL, from_lsn pg_lsn DEFAULT NULL, to_lsn pg_lsn DEFAULT NULL,
    capture_instances text[] DEFAULT NULL)
RETURNS TABLE (
    lsn pg_lsn, commit_time timestamptz, xid xid8, table_name text, operation text, old_row jsonb, new_row jsonb,
    changed_columns text[], changed_by name, context jsonb, application_name text, client_addr inet)
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE pages(page) AS (
        SELECT cdc_internal.next_audit_page(cdc_internal.caller(), $1, $2, $3, $4, $5, $6, $7, NULL)
        UNION ALL
        SELECT cdc_internal.next_audit_page(cdc_internal.caller(), $1, $2, $3, $4, $5, $6, $7, page)
        FROM pages WHERE (page).last_lsn < 'FFFFFFFF/FFFFFFFF')
    SELECT e.* FROM pages, cdc_internal.read_audit_page(cdc_internal.caller(), $1, $2, $3, $4, $5, $6, $7, page) e
    WHERE (page).size IS NOT NULL;
END;
COMMENT ON FUNCTION cdc.audit IS 'the changes to every table whose history the caller may read, in commit order';
