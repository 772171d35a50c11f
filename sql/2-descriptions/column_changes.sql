/* What a command has done to a table's columns.  All that follows it works on these few, and not on every column. */

/* The columns in which a table's description differs from the one that we recorded. */
CREATE FUNCTION cdc_internal.column_changes(source cdc_internal.sources, now jsonb)
RETURNS cdc_internal.column_change[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT (number, o.name, n.name, o.type, n.type, o.type_name, n.type_name, o.is_generated, n.is_generated,
                NOT n.forms @> o.forms, n.name = ANY (source.rewrite))::cdc_internal.column_change
        FROM cdc_internal.columns_of(source.description) o FULL JOIN cdc_internal.columns_of(now) n USING (number)
        WHERE (o.name, o.type, o.type_name, o.is_generated)
              IS DISTINCT FROM (n.name, n.type, n.type_name, n.is_generated)
           OR n.name = ANY (source.rewrite) OR NOT n.forms @> o.forms
        ORDER BY number);
END $$;

/* One of them in words, for cdc.ddl_history. */
CREATE FUNCTION cdc_internal.change_in_words(c cdc_internal.column_change) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN c.name IS NULL THEN format('column %I dropped', c.old_name)
        WHEN c.old_name IS NULL THEN format('column %I %s added', c.name, c.type_name)
        WHEN c.name <> c.old_name THEN format('column %I renamed to %I', c.old_name, c.name)
        WHEN c.type_name <> c.old_type_name
            THEN format('column %I changed from %s to %s', c.name, c.old_type_name, c.type_name)
        WHEN c.is_generated <> c.was_generated THEN format('column %I no longer generated', c.name)
        WHEN c.is_rewritten THEN format('column %I rewritten', c.name)
        ELSE format('type %s of column %I altered', c.type_name, c.name)
    END;
END $$;
