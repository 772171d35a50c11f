/*
 * Following a row backwards through an ALTER TABLE that gave its key new values.  The WAL has no row for that.  So the
 * row's first image after the command is matched with the last images before it, in the columns that no command has
 * converted.
 */

/*
 * SQL for an instance's row images, or those of one key, as text in three forms: the instance's key, the columns that
 * no command has converted, and the whole row.
 */
CREATE FUNCTION cdc_internal.comparable_images(instance cdc_internal.instances, tables regclass[], key jsonb)
RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT string_agg(
        format('SELECT lsn, seqval, operation, jsonb_object(ARRAY[%s]::text[]) AS key, ARRAY[%s]::text[] AS rest, '
               'ARRAY[%s]::text[] AS whole FROM %s WHERE %s',
               lists.key, rest, whole, t,
               CASE WHEN $3 IS NULL THEN 'true' ELSE cdc_internal.has_key(instance.id, t, $3) END),
        ' UNION ALL ')
    FROM unnest(tables) t, LATERAL (
        SELECT string_agg(format('%L, %s', c.name, cdc_internal.text_of(value)), ', ')
                   FILTER (WHERE ordinal = ANY (instance.key) OR instance.key = '{}'),
               string_agg(widened, ', ' ORDER BY ordinal)
                   FILTER (WHERE NOT EXISTS (SELECT FROM cdc_internal.ddl_history
                                             WHERE instance_id = instance.id AND ordinal = ANY (converted))),
               string_agg(widened, ', ' ORDER BY ordinal)
        FROM cdc_internal.stored_columns(instance.id, t) s JOIN cdc_internal.instance_columns c USING (ordinal),
             cdc_internal.text_of(CASE WHEN cdc_internal.is_widening(s.type, c.type)
                                       THEN cdc_internal.converted(value, s.type, c.type) ELSE value END) widened
        WHERE c.instance_id = instance.id AND c.number IS NOT NULL) lists(key, rest, whole)
$$;

/* The commands within a span that converted its key, each with the key that the row had before. */
CREATE FUNCTION cdc_internal.conversions(instance cdc_internal.instances, tables regclass[], span cdc_internal.key_span)
RETURNS TABLE (lsn pg_lsn, former_key jsonb, former_seqval bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    command cdc_internal.ddl_history;
    keys    jsonb[];
    alike   bigint;
    same    jsonb;
BEGIN
    FOR command IN
        SELECT * FROM cdc_internal.ddl_history h
        WHERE instance_id = instance.id AND (h.lsn, seqval) > (span.from_lsn, span.from_seqval)
          AND (h.lsn, seqval) < (span.to_lsn, span.to_seqval) AND tables <> '{}'
          AND converted && ARRAY(SELECT ordinal FROM cdc_internal.instance_columns
                                 WHERE instance_id = instance.id AND span.key ? name::text)
    LOOP
        -- A row that is older than history has no earlier image, and must not be given that of another like it.
        EXECUTE format($query$
            WITH every AS (%s),
            own AS (SELECT * FROM (%s) own WHERE (lsn, seqval) > ($1, $2) ORDER BY lsn, seqval, operation LIMIT 1),
            before AS (SELECT DISTINCT ON (key) * FROM every WHERE (lsn, seqval) < ($1, $2)
                       ORDER BY key, lsn DESC, seqval DESC, operation DESC),
            after AS (SELECT DISTINCT ON (key) * FROM every
                      WHERE (lsn, seqval) > ($1, $2) ORDER BY key, lsn, seqval, operation)
            SELECT ARRAY(SELECT before.key FROM before JOIN own USING (rest)
                         WHERE own.operation IN (1, 3) AND before.operation IN (2, 4)),
                   (SELECT count(*) FROM after JOIN own USING (rest) WHERE after.operation IN (1, 3)),
                   (SELECT before.key FROM before JOIN own USING (whole)
                    WHERE own.operation IN (1, 3) AND before.operation IN (2, 4) LIMIT 1)$query$,
            cdc_internal.comparable_images(instance, tables, NULL),
            cdc_internal.comparable_images(instance, tables, span.key))
        INTO keys, alike, same USING command.lsn, command.seqval;
        alike := greatest(alike, cardinality(keys));
        -- A remote publisher only tells that a rewrite may have changed any column.  A row that is equal on both sides
        -- of it was not changed.
        IF same IS NOT NULL AND cdc_internal.is_remote() THEN
            keys := ARRAY[same];
            alike := 1;
        END IF;

        -- Where the history before the command has expired, erasing the wrong row's does no harm.
        IF keys <> '{}' AND alike > 1
           AND command.lsn >= (SELECT min_lsn FROM cdc_internal.low_marks WHERE instance_id = instance.id) THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('cannot tell which key this row had before %s', command.lsn),
                DETAIL = format('A command changed the values of its key (%s), '
                                'and %s rows of capture instance "%s" were equal in all else.',
                                command.change, alike, instance.name),
                HINT = format('CALL cdc.cleanup(%L, %L) gives up the history before that command.  Then erase again.',
                              instance.name, command.lsn + 1);
        END IF;
        RETURN QUERY SELECT command.lsn, unnest(keys), command.seqval;
    END LOOP;
END $$;
