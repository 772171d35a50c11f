/*
 * Articles follow their tables.  Each change gives "news", which travels with the source's route and which ingest
 * puts in the publication's queue at that very point: a new definition, a reason to copy the table again, or both.
 */

/* The table of another article that has this one's destination, if any. */
CREATE FUNCTION cdc_internal.rival_of(article cdc_internal.articles) RETURNS regclass
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT relation FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = source_id
            WHERE a.publication_id = article.publication_id AND a.id <> article.id
              AND (a.definition->>'schema', a.definition->>'name')
                  = (article.definition->>'schema', article.definition->>'name'));
END $$;

/* Fails if a publication, or one of its subscriptions, cannot have an article with these options. */
CREATE FUNCTION cdc_internal.check_options(article cdc_internal.articles) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    subscription cdc_internal.subscriptions;
BEGIN
    IF num_nonnulls(article.destination, article.columns, article.filter, article.operations) = 0 THEN
        RETURN;
    ELSIF (SELECT is_whole FROM cdc_internal.publications WHERE id = article.publication_id) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'an article of the whole database takes no destination, columns, where_clause or operations',
            HINT = 'Publish that table in a publication of its own.';
    END IF;
    FOR subscription IN SELECT * FROM cdc_internal.subscriptions WHERE publication_id = article.publication_id LOOP
        IF subscription.format = 'delta' AND article.operations IS NOT NULL THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('subscription "%s" is to Delta tables, which take all operations', subscription.name),
                HINT = 'Give the article that has only some a publication of its own.';
        ELSIF subscription.two_way AND num_nonnulls(article.columns, article.filter, article.operations) > 0 THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('subscription "%s" is two-way, so its articles take no columns, where_clause or '
                                 'operations', subscription.name),
                HINT = 'Give that article a publication of its own.';
        END IF;
    END LOOP;
END $$;

/* Stores an article with its table's present definition, and returns the news, if there is any. */
CREATE FUNCTION cdc_internal.redefine(
    article cdc_internal.articles, source cdc_internal.sources, advice text, copy_reason text,
    fills jsonb DEFAULT '{}', among oid[] DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    former  jsonb := article.definition;
    rival   regclass;
    is_news boolean;
BEGIN
    PERFORM cdc_internal.check_options(article);
    PERFORM cdc_internal.check_columns(source.relation, cdc_internal.published_columns(article, source.relation),
                                       advice);
    article.definition := cdc_internal.define(article, source, among);
    rival := cdc_internal.rival_of(article);
    IF rival IS NOT NULL AND former IS NULL THEN
        RAISE duplicate_object USING
            MESSAGE = format('tables %s and %s would have the same destination, %s',
                             rival, source.relation, cdc_internal.name_in(article.definition)),
            HINT = 'Give one of them another destination.';
    ELSIF rival IS NOT NULL THEN
        RAISE NOTICE 'table % is still called % on subscribers', source.relation, cdc_internal.name_in(former)
            USING DETAIL = format('Its new name is the destination of %s.', rival);
        article.destination := ARRAY[former->>'schema', former->>'name'];
        article.definition := cdc_internal.define(article, source, among);
    END IF;
    is_news := article.definition IS DISTINCT FROM former OR copy_reason IS NOT NULL;
    UPDATE cdc_internal.articles
    SET (destination, columns, filter, filter_tree, operations, definition, version)
      = (article.destination, article.columns, article.filter, article.filter_tree, article.operations,
         article.definition, version + is_news::integer)
    WHERE id = article.id RETURNING * INTO article;
    IF former IS NOT NULL AND copy_reason IS NULL
       AND (SELECT conflicts IS NOT NULL FROM cdc_internal.publications WHERE id = article.publication_id)
    THEN
        INSERT INTO cdc_internal.fills
        SELECT source.id, number, fills->>name
        FROM jsonb_to_recordset(article.definition->'columns') AS (number smallint, name text)
        WHERE NOT former->'columns' @> jsonb_build_array(jsonb_build_object('number', number)) ON CONFLICT DO NOTHING;
    END IF;

    RETURN CASE WHEN is_news THEN jsonb_build_object(
        'id', article.id, 'publication', article.publication_id, 'copy', copy_reason,
        'is_conversion', copy_reason IS NOT NULL AND former IS NOT NULL
                         AND NOT (article.definition->'columns' @> (former->'columns')
                                  AND article.definition->'columns' <> former->'columns'),
        'change', CASE WHEN NOT article.definition ? 'is_stand_in' THEN jsonb_build_object(
            'version', article.version, 'definition', article.definition,
            'fills', (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(fills)
                      WHERE coalesce(key = ANY (article.columns), true))) END) END;
END $$;

/* Why a subscriber cannot get an article's values right by altering its table, or NULL. */
CREATE FUNCTION cdc_internal.copy_reason(
    article cdc_internal.articles, source regclass, altered cdc_internal.column_change[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    filtered smallint[] := cdc_internal.filter_columns(article.filter_tree);
    carried  smallint[] := cdc_internal.published_columns(article, source) || filtered;
BEGIN
    RETURN min(CASE
        WHEN is_generated AND coalesce(old_type = type, true) THEN NULL
        WHEN was_generated AND NOT is_generated THEN format('column %I is no longer generated', name)
        WHEN is_rewritten THEN format('column %I got new values in a rewrite', name)
        WHEN old_type <> type AND (number = ANY (filtered) OR NOT cdc_internal.keeps_values(old_type, type))
            THEN format('column %I was converted to %s', name, type_name)
    END) FROM unnest(altered) WHERE number = ANY (carried) AND name IS NOT NULL;
END $$;

/* An article's options as further arguments of cdc.add_article(). */
CREATE FUNCTION cdc_internal.options_of(article cdc_internal.articles) RETURNS text
LANGUAGE sql STABLE
RETURN concat(', destination => '
              || quote_literal(quote_ident((article).destination[1]) || '.' || quote_ident((article).destination[2])),
              ', columns => ' || quote_literal((article).columns::text),
              ', where_clause => ' || quote_literal((article).filter),
              ', operations => ' || quote_literal((article).operations::text));

CREATE FUNCTION cdc_internal.note_former_name(article cdc_internal.articles, was cdc_internal.sources) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO cdc_internal.former_names
    VALUES (article.publication_id, cdc_internal.name_in(was.description), cdc_internal.options_of(article))
    ON CONFLICT (publication_id, name) DO UPDATE SET options = excluded.options
$$;

/* Takes a source's articles from the table as it was to the table as it is. */
CREATE FUNCTION cdc_internal.follow_articles(
    was cdc_internal.sources, source cdc_internal.sources, altered cdc_internal.column_change[], added_rows text,
    among oid[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    article cdc_internal.articles;
    advice  text;
    reason  text;
    tree    text;
    news    jsonb[];
BEGIN
    FOR article IN SELECT * FROM cdc_internal.articles WHERE source_id = source.id ORDER BY id LOOP
        advice := format('First change the article with cdc.alter_article(%L, %L, ...), or call cdc.drop_article().',
                         (SELECT name FROM cdc_internal.publications WHERE id = article.publication_id),
                         cdc_internal.name_in(was.description));
        IF cdc_internal.name_in(was.description) <> cdc_internal.name_in(source.description) THEN
            PERFORM cdc_internal.note_former_name(article, was);
        END IF;
        IF article.columns IS NOT NULL THEN
            article.columns := ARRAY(SELECT n.name FROM cdc_internal.columns_of(was.description) o
                                     JOIN cdc_internal.columns_of(source.description) n USING (number)
                                     WHERE o.name = ANY (article.columns) ORDER BY number);
        END IF;
        reason := coalesce(added_rows, cdc_internal.copy_reason(article, source.relation, altered));

        IF cdc_internal.filter_columns(article.filter_tree) && ARRAY(SELECT number FROM unnest(altered)
                                                                     WHERE name IS NULL) THEN
            RAISE dependent_objects_still_exist USING
                MESSAGE = format('cannot drop a column of table %s that a row filter reads', source.relation),
                DETAIL = format('The filter is %s.', article.filter), HINT = advice;
        END IF;
        tree := cdc_internal.parse_filter(
            source.relation,
            coalesce(cdc_internal.print_filter(source.relation, article.filter_tree), article.filter), advice);
        IF ARRAY(SELECT DISTINCT regexp_matches(tree, ':varattno \d+|:varcollid \d+', 'g') ORDER BY 1)
           <> ARRAY(SELECT DISTINCT regexp_matches(coalesce(article.filter_tree, tree),
                                                   ':varattno \d+|:varcollid \d+', 'g') ORDER BY 1)
        THEN
            reason := 'a column of its filter has another collation';
        END IF;
        article.filter_tree := tree;
        article.filter := cdc_internal.print_filter(source.relation, tree);

        news := news || cdc_internal.redefine(article, source, advice, reason, cdc_internal.pending_fills(was), among);
    END LOOP;
    RETURN nullif(to_jsonb(array_remove(news, NULL)), '[]');
END $$;

/* Has every subscriber of a source copy it again. */
CREATE FUNCTION cdc_internal.call_for_copies(source cdc_internal.sources, reason text) RETURNS void
LANGUAGE sql AS $$
    SELECT cdc_internal.announce(source, jsonb_build_object('articles', ARRAY(
        SELECT jsonb_build_object('id', id, 'publication', publication_id, 'copy', reason)
        FROM cdc_internal.articles WHERE source_id = source.id)))
$$;

/* Deletes articles, and returns the news of it. */
CREATE FUNCTION cdc_internal.remove_articles(ids integer[], is_dropped boolean) RETURNS jsonb
LANGUAGE sql AS $$
    WITH gone AS (DELETE FROM cdc_internal.articles WHERE id = ANY (ids) RETURNING *)
    SELECT jsonb_agg(jsonb_build_object('id', id, 'publication', publication_id, 'change', jsonb_build_object(
        'version', version + 1, 'departed', cdc_internal.name_in(definition), 'is_dropped', is_dropped)))
    FROM gone
$$;
