/* An instance's columns.  Ordinals are never reused and never move: a column that is dropped stays. */

CREATE FUNCTION cdc_internal.refuse_metadata_name(source regclass, column_name name) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF column_name IN ('__$start_lsn', '__$seqval', '__$operation', '__$update_mask') THEN
        RAISE duplicate_column USING
            MESSAGE = format('column "%s" of table %s has the name of a metadata column', column_name, source),
            HINT = 'Give the column another name, or leave it out with excluded_columns.';
    END IF;
END $$;

/* Appends the columns of a description that have these names, in the table's order. */
CREATE FUNCTION cdc_internal.add_columns(instance integer, source regclass, description jsonb, names name[])
RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    existing integer := (SELECT count(*) FROM cdc_internal.instance_columns WHERE instance_id = instance);
BEGIN
    -- A table can have 1600 columns, and a change table has four of its own.
    IF existing + cardinality(names) > 1596 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = format('cannot capture the %s columns of table %s', existing + cardinality(names), source),
            DETAIL = 'A capture instance has at most 1596 columns, counting those that were dropped.',
            HINT = 'Share them between two instances with captured_columns.';
    END IF;
    PERFORM cdc_internal.refuse_metadata_name(source, name) FROM unnest(names) name;

    INSERT INTO cdc_internal.instance_columns
    SELECT instance, existing + row_number() OVER (ORDER BY number), number, name, cdc_internal.stored_type(type)
    FROM cdc_internal.columns_of(description) WHERE name = ANY (names);
END $$;

/*
 * The type in which to keep values whose column is dropped or retyped.  An extension's type may be dropped next, so
 * those become text.
 */
CREATE FUNCTION cdc_internal.durable_type(type cdc_internal.column_type) RETURNS cdc_internal.column_type
LANGUAGE sql STABLE
RETURN coalesce((SELECT type FROM pg_type WHERE oid = (type).id AND typnamespace = 'pg_catalog'::regnamespace),
                ('text'::regtype, -1)::cdc_internal.column_type);

/* Why the rows that an instance has captured no longer lead to the table's, or NULL. */
CREATE FUNCTION cdc_internal.unlogged_change(instance integer, source cdc_internal.sources, now jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT min(CASE
        WHEN o.number IS NULL AND n.name = ANY (source.rewrite) THEN format('column %I was added by a rewrite', n.name)
        WHEN o.is_generated THEN format('column %I is no longer generated', n.name)
        WHEN n.name = ANY (source.rewrite)
          OR o.number IS NOT NULL AND NOT cdc_internal.keeps_values(o.type, n.type)
            THEN format('column %I was converted to %s', n.name, n.type_name)
        WHEN NOT n.forms @> o.forms THEN format('the type of column %I was altered', n.name)
    END)
    FROM cdc_internal.instance_columns c JOIN cdc_internal.columns_of(now) n USING (number)
    LEFT JOIN cdc_internal.columns_of(source.description) o USING (number)
    WHERE c.instance_id = instance
$$;

/*
 * The columns whose values a command may have changed, so that a row is no longer found by its old value.  A cast from
 * an integer or a string to a string changes none.
 */
CREATE FUNCTION cdc_internal.converted_columns(instance integer, source cdc_internal.sources, now jsonb)
RETURNS smallint[]
LANGUAGE sql STABLE AS $$
    SELECT array_agg(ordinal) FROM cdc_internal.instance_columns c JOIN cdc_internal.columns_of(now) n USING (number)
    LEFT JOIN cdc_internal.columns_of(source.description) o USING (number), cdc_internal.stored_type(o.type) was
    WHERE c.instance_id = instance
      AND (n.name = ANY (source.rewrite) OR NOT n.forms @> o.forms
           OR o.type <> n.type AND NOT cdc_internal.is_widening(was, c.type)
              AND NOT (was.id = ANY ('{smallint, integer, bigint, text, varchar}'::regtype[])
                       AND EXISTS (SELECT FROM pg_type WHERE oid = (c.type).id AND typcategory = 'S')))
$$;

/* Takes an instance from its source's recorded description to a new one. */
CREATE FUNCTION cdc_internal.follow_columns(
    instance cdc_internal.instances, source cdc_internal.sources, now jsonb,
    OUT marker text, OUT is_retype boolean, OUT converted smallint[])
LANGUAGE plpgsql AS $$
DECLARE
    before cdc_internal.instance_columns[] :=
        ARRAY(SELECT c FROM cdc_internal.instance_columns c WHERE instance_id = instance.id ORDER BY ordinal);
    added  name[];
    barred name[];
BEGIN
    -- A column that is left out stays out when it is renamed, and so does the next one to bear its name.
    UPDATE cdc_internal.instances
    SET excluded = excluded || ARRAY(SELECT n.name FROM cdc_internal.columns_of(source.description) o
                                     JOIN cdc_internal.columns_of(now) n USING (number)
                                     WHERE o.name = ANY (excluded) AND n.name <> ALL (excluded))
    WHERE id = instance.id AND excluded <> '{}' RETURNING excluded INTO barred;
    barred := ARRAY(SELECT n.name FROM unnest(before) c JOIN cdc_internal.columns_of(now) n USING (number)
                    WHERE n.name = ANY (barred) AND c.ordinal <> ALL (instance.key));
    IF barred <> '{}' THEN
        RAISE NOTICE 'capture instance "%" no longer captures column "%"', instance.name, barred[1]
            USING DETAIL = 'That name is among its excluded_columns.';
    END IF;

    UPDATE cdc_internal.instance_columns
    SET number = NULL, type = cdc_internal.durable_type(type), fill_type = cdc_internal.durable_type(fill_type)
    WHERE instance_id = instance.id
      AND number NOT IN (SELECT number FROM cdc_internal.columns_of(now) n
                         WHERE NOT is_generated AND n.name <> ALL (barred));

    UPDATE cdc_internal.instance_columns c
    SET name = n.name, type = n.stored,
        fill_type = CASE WHEN c.type = n.stored THEN fill_type ELSE cdc_internal.durable_type(fill_type) END
    FROM (SELECT number, name, cdc_internal.stored_type(type) AS stored FROM cdc_internal.columns_of(now)) n
    WHERE c.instance_id = instance.id AND c.number = n.number AND (c.name, c.type) <> (n.name, n.stored);

    added := ARRAY(SELECT n.name FROM cdc_internal.columns_of(now) n, cdc_internal.instances i
                   WHERE i.id = instance.id AND i.follows_new_columns AND NOT n.is_generated
                     AND n.name <> ALL (i.excluded)
                     AND n.number NOT IN (SELECT number FROM unnest(before) WHERE number IS NOT NULL));
    PERFORM cdc_internal.add_columns(instance.id, source.relation, now, added);
    UPDATE cdc_internal.instance_columns
    SET fill = cdc_internal.pending_fills(source)->>name, fill_type = type
    WHERE instance_id = instance.id AND ordinal > cardinality(before);

    PERFORM cdc_internal.refuse_metadata_name(source.relation, name)
    FROM cdc_internal.instance_columns WHERE instance_id = instance.id;
    UPDATE cdc_internal.instance_columns c
    SET name = format('%s__dropped_%s', CASE WHEN octet_length(name) > 44 THEN left(name, 11) ELSE name END, ordinal)
    WHERE instance_id = instance.id AND number IS NULL
      AND name IN (SELECT name FROM cdc_internal.instance_columns
                   WHERE instance_id = instance.id AND number IS NOT NULL);

    marker := cdc_internal.unlogged_change(instance.id, source, now);
    converted := cdc_internal.converted_columns(instance.id, source, now);
    is_retype := EXISTS (SELECT FROM cdc_internal.instance_columns c JOIN unnest(before) b USING (instance_id, ordinal)
                         WHERE c.number IS NOT NULL AND c.type <> b.type);
    IF before <> ARRAY(SELECT c FROM cdc_internal.instance_columns c WHERE instance_id = instance.id ORDER BY ordinal)
    THEN
        PERFORM cdc_internal.refresh_query_functions(instance.id);
    END IF;
END $$;
