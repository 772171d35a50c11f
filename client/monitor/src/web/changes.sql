-- The start of a query: "changes" has a Change for each row of "events", which has the columns of cdc.audit().
WITH asked AS (
    SELECT * FROM json_to_record($1::json) AS a(
        instances text[], since timestamptz, until timestamptz, author name, key text, from_lsn pg_lsn, to_lsn pg_lsn,
        skipped bigint, at_most integer)
), tables AS MATERIALIZED (
    SELECT DISTINCT ON (1) format('%I.%I', source_schema, source_table) AS table_name, key_columns, captured_columns
    FROM cdc.capture_instances WHERE capture_instance = ANY ((SELECT instances FROM asked)::text[])
    ORDER BY 1, cardinality(captured_columns) DESC
), audit AS NOT MATERIALIZED (
    SELECT e.* FROM asked a, cdc.audit(a.since, a.until, NULL, a.key::jsonb, a.from_lsn, a.to_lsn, a.instances) e
), events AS (
    {events}
), changes AS (
    SELECT events.*, json_build_object(
        'lsn', lsn, 'table', table_name, 'operation', operation,
        'key', (SELECT jsonb_object_agg(name, image->name)::text FROM unnest(key_columns) name WHERE image ? name),
        'key_words', (SELECT string_agg(format('%s = %s', name, left(image->>name, 60)), ', ')
                      FROM unnest(key_columns) name WHERE image ? name),
        'columns', ARRAY(
            SELECT json_build_object(
                'name', name, 'old', left(old_row->>name, 2000), 'new', left(new_row->>name, 2000),
                'is_cut', greatest(length(old_row->>name), length(new_row->>name), 0) > 2000,
                'is_changed', name = ANY (coalesce(changed_columns, '{}')))
            FROM jsonb_object_keys(image) name ORDER BY array_position(captured_columns::text[], name), name)) AS change
    FROM events LEFT JOIN tables USING (table_name), coalesce(new_row, old_row) image
)
