/* Articles: a table in a publication, perhaps under another name and cut down to some of its changes. */

CREATE FUNCTION cdc_internal.publication_id(publication text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    found_id integer := (SELECT id FROM cdc_internal.publications WHERE name = publication);
BEGIN
    IF found_id IS NULL THEN
        RAISE undefined_object USING
            MESSAGE = format('publication "%s" does not exist', publication),
            HINT = coalesce(
                (SELECT 'There are: ' || string_agg(name, ', ' ORDER BY name) || '.' FROM cdc_internal.publications),
                'cdc.create_publication() makes one.');
    END IF;
    RETURN found_id;
END $$;

/* A publication's articles, each with its table. */
CREATE FUNCTION cdc_internal.published_tables(publication integer)
RETURNS TABLE (article integer, relation regclass, is_of_schema boolean)
LANGUAGE sql STABLE AS $$
    SELECT a.id, s.relation, a.is_of_schema
    FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = a.source_id WHERE a.publication_id = publication
$$;

CREATE FUNCTION cdc_internal.article_of(publication integer, source regclass) RETURNS cdc_internal.articles
LANGUAGE plpgsql STABLE AS $$
DECLARE
    article cdc_internal.articles;
BEGIN
    PERFORM cdc_internal.require_argument('source', source);
    SELECT a.* INTO article FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = source_id
    WHERE publication_id = publication AND relation = source;
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('table %s is not in publication "%s"', source,
                             (SELECT name FROM cdc_internal.publications WHERE id = publication)),
            HINT = 'cdc.articles lists those that are, and cdc.add_article() adds one.';
    END IF;
    RETURN article;
END $$;

/* A name as SQL spells it.  Without a schema, it is in the source's. */
CREATE FUNCTION cdc_internal.parse_destination(source regclass, destination text) RETURNS name[]
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    parts text[] := parse_ident(destination);
BEGIN
    IF cardinality(parts) = 1 THEN
        parts := (cdc_internal.describe(source)->>'schema') || parts;
    END IF;
    IF cardinality(parts) > 2 OR octet_length(parts[1]) > 63 OR octet_length(parts[2]) > 63
       OR cdc_internal.is_system_schema(parts[1]) THEN
        RAISE invalid_name USING
            MESSAGE = format('destination "%s" cannot name a table on a subscriber', destination),
            HINT = 'Give a table or schema.table, each of at most 63 bytes, '
                   'outside the schemas of PostgreSQL and pg_cdc.';
    END IF;
    RETURN parts;
END $$;

/* Sets an article's column list and filter as a user typed them. */
CREATE FUNCTION cdc_internal.with_options(article cdc_internal.articles, source regclass, columns name[], filter text)
RETURNS cdc_internal.articles
LANGUAGE plpgsql AS $$
DECLARE
    names   name[] := ARRAY(SELECT name FROM cdc_internal.columns_of(cdc_internal.describe(source)) ORDER BY number);
    unknown text := (SELECT min(coalesce(c, 'NULL')) FROM unnest(columns) c WHERE (c = ANY (names)) IS NOT TRUE);
    lacking name := (SELECT min(k) FROM unnest(cdc_internal.names_of(source, cdc_internal.natural_key(source))) k
                     WHERE k <> ALL (columns));
BEGIN
    IF unknown IS NOT NULL THEN
        RAISE undefined_column USING
            MESSAGE = format('column "%s" of table %s does not exist', unknown, source),
            HINT = format('Its columns are %s.', names);
    ELSIF columns = '{}' OR lacking IS NOT NULL AND columns IS DISTINCT FROM article.columns THEN
        RAISE invalid_column_reference USING
            MESSAGE = format('cannot publish table %s with this column list', source),
            DETAIL = CASE WHEN columns = '{}' THEN 'It has no column.' ELSE format(
                'It lacks %I, which is in the key by which subscribers find a row.', lacking) END,
            HINT = 'Add what is lacking to columns.';
    END IF;
    article.columns :=
        CASE WHEN columns IS NOT NULL THEN ARRAY(SELECT n FROM unnest(names) n WHERE n = ANY (columns)) END;
    article.filter_tree := cdc_internal.parse_filter(source, filter,
        'Give a condition without the word WHERE, on columns of built-in types, '
        'with built-in immutable functions only.');
    article.filter := cdc_internal.print_filter(source, article.filter_tree);
    RETURN article;
END $$;

/* An article's operations as it stores them: each once and in this order, or NULL for all. */
CREATE FUNCTION cdc_internal.parse_operations(operations text[]) RETURNS text[]
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    known constant text[] := '{insert, update, delete, truncate}';
    given constant text[] := ARRAY(SELECT lower(operation) FROM unnest(operations) operation);
BEGIN
    IF given = '{}' OR NOT given <@ known THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('operations must be some of insert, update, delete and truncate, not %s', operations),
            HINT = 'For an archive: operations => ''{insert,update}''.';
    END IF;
    RETURN nullif(ARRAY(SELECT operation FROM unnest(known) operation WHERE operation = ANY (given)), known);
END $$;

/*
 * Makes a locked table an article.  "arrival" says how subscribers come by it: 'snapshot' where there can be none
 * yet, 'copy', or 'stream' where that will do because the table has never held a row.
 */
CREATE FUNCTION cdc_internal.publish(
    publication integer, published regclass, arrival text, of_schema boolean,
    destination name[] DEFAULT NULL, columns name[] DEFAULT NULL, filter text DEFAULT NULL,
    operations text[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    source  cdc_internal.sources := cdc_internal.use_source(published);
    article cdc_internal.articles;
    news    jsonb;
BEGIN
    PERFORM cdc_internal.lock_for_use(ARRAY[published], needs_old_rows => true)
    WHERE cdc_internal.has_details(publication);
    UPDATE cdc_internal.sources SET key = cdc_internal.natural_key(published)
    WHERE id = source.id AND NOT cdc_internal.is_published(id);
    SELECT * INTO source FROM cdc_internal.sources WHERE id = source.id;
    INSERT INTO cdc_internal.articles (publication_id, source_id, is_of_schema, destination, operations)
    VALUES (publication, source.id, of_schema, destination, operations) ON CONFLICT DO NOTHING RETURNING * INTO article;
    IF NOT FOUND THEN
        RAISE duplicate_object USING
            MESSAGE = format('table %s is already in the publication', published),
            HINT = 'cdc.alter_article() changes it.';
    END IF;
    DELETE FROM cdc_internal.exclusions WHERE (publication_id, relation) = (publication, published);
    DELETE FROM cdc_internal.former_names
    WHERE (publication_id, name) = (publication, cdc_internal.name_in(source.description));

    news := cdc_internal.redefine(
        cdc_internal.with_options(article, published, columns, filter), source, 'Add what is lacking to columns.',
        CASE WHEN arrival = 'copy' OR cdc_internal.may_hold_rows(published) THEN 'it was added to the publication' END);
    PERFORM cdc_internal.settle_new_use(
        source.id, CASE WHEN arrival <> 'snapshot' THEN jsonb_build_object('articles', jsonb_build_array(news)) END);
END $$;

CREATE FUNCTION cdc_internal.unpublish(article cdc_internal.articles) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.lock_sources(ARRAY[article.source_id]);
    PERFORM cdc_internal.hold_source(article.source_id);
    PERFORM cdc_internal.settle(article.source_id, jsonb_build_object(
        'articles', cdc_internal.remove_articles(ARRAY[article.id], is_dropped => false)));
END $$;

/* Names the inheriting tables that are not published.  A query of the parent has their rows, so users expect them. */
CREATE FUNCTION cdc_internal.mention_children(publication integer, parents regclass[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    children text := (SELECT string_agg(DISTINCT inhrelid::regclass::text, ', ')
                      FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
                      WHERE inhparent = ANY (parents::oid[]) AND NOT relispartition
                        AND inhrelid NOT IN (SELECT relation FROM cdc_internal.published_tables(publication)));
BEGIN
    IF children IS NOT NULL THEN
        RAISE NOTICE 'tables that inherit from a published one are not published with it: %', children
            USING HINT = 'Add each with cdc.add_article().';
    END IF;
END $$;

CREATE FUNCTION cdc_internal.add_article(
    caller cdc_internal.caller, publication text, source regclass, destination text, columns name[], filter text,
    operations text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id integer;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'add an article');
    PERFORM cdc_internal.begin_declaration();
    PERFORM cdc_internal.require_argument('source', source);
    id := cdc_internal.publication_id(publication);
    PERFORM cdc_internal.lock_for_use(ARRAY[source], needs_old_rows => filter IS NOT NULL);
    PERFORM cdc_internal.publish(id, source, 'copy', false, cdc_internal.parse_destination(source, destination),
                                 columns, filter, cdc_internal.parse_operations(operations));
    PERFORM cdc_internal.admit_partitions(id, source);
    PERFORM cdc_internal.mention_children(id, ARRAY[source]);
END $$;

CREATE PROCEDURE cdc.add_article(
    publication text, source regclass, destination text DEFAULT NULL, columns name[] DEFAULT NULL,
    where_clause text DEFAULT NULL, operations text[] DEFAULT NULL)
BEGIN ATOMIC
    SELECT cdc_internal.add_article(cdc_internal.caller(), publication, source, destination, columns, where_clause,
                                    operations);
END;
COMMENT ON PROCEDURE cdc.add_article IS 'adds a table to a publication; subscribers get a copy of that table alone';

/*
 * An empty argument is one that was not given.  A new destination makes a new article, and subscribers keep the former
 * copy.
 */
CREATE FUNCTION cdc_internal.alter_article(
    caller cdc_internal.caller, publication text, source regclass, destination text, columns name[], filter text,
    operations text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    held    cdc_internal.sources;
    was     cdc_internal.articles;
    article cdc_internal.articles;
    news    jsonb;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'alter an article');
    PERFORM cdc_internal.begin_declaration();
    was := cdc_internal.article_of(cdc_internal.publication_id(publication), source);
    PERFORM cdc_internal.lock_for_use(ARRAY[source], needs_old_rows => filter IS NOT NULL AND filter <> '');
    PERFORM cdc_internal.lock_sources(ARRAY[was.source_id]) WHERE filter IS NULL;
    held := cdc_internal.hold_source(was.source_id);
    was := cdc_internal.article_of(was.publication_id, source);

    article := cdc_internal.with_options(was, source, CASE WHEN columns = '{""}' THEN was.columns ELSE columns END,
                                         CASE WHEN filter = '' THEN was.filter ELSE filter END);
    IF destination IS DISTINCT FROM '' THEN
        article.destination := cdc_internal.parse_destination(source, destination);
    END IF;
    IF operations IS DISTINCT FROM '{""}' THEN
        article.operations := cdc_internal.parse_operations(operations);
    END IF;

    IF cdc_internal.name_in(cdc_internal.define(article, held)) <> cdc_internal.name_in(was.definition) THEN
        PERFORM cdc_internal.unpublish(was);
        PERFORM cdc_internal.publish(was.publication_id, source, 'copy', was.is_of_schema,
                                     article.destination, article.columns, article.filter, article.operations);
        RETURN;
    END IF;
    news := cdc_internal.redefine(
        article, held, 'Add what is lacking to columns.',
        CASE WHEN (cdc_internal.published_columns(article, source), article.filter)
                  IS DISTINCT FROM (cdc_internal.published_columns(was, source), was.filter)
                 THEN 'its column list or filter was changed'
             WHEN was.operations IS NOT NULL AND article.operations <@ was.operations IS NOT TRUE
                 THEN 'it carries more operations' END);
    PERFORM cdc_internal.settle_new_use(held.id, jsonb_build_object('articles', array_remove(ARRAY[news], NULL)));
END $$;

CREATE PROCEDURE cdc.alter_article(
    publication text, source regclass, destination text DEFAULT '', columns name[] DEFAULT '{""}',
    where_clause text DEFAULT '', operations text[] DEFAULT '{""}')
BEGIN ATOMIC
    SELECT cdc_internal.alter_article(cdc_internal.caller(), publication, source, destination, columns, where_clause,
                                      operations);
END;
COMMENT ON PROCEDURE cdc.alter_article IS
    'changes the options that are named, with NULL for the default, and has that table copied again';

CREATE FUNCTION cdc_internal.drop_article(
    caller cdc_internal.caller, publication text, source regclass, if_exists boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    holder integer;
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'drop an article');
    holder := cdc_internal.publication_id(publication);
    DELETE FROM cdc_internal.former_names WHERE publication_id = holder AND to_regclass(name) = source;
    INSERT INTO cdc_internal.exclusions
    SELECT publication_id, source FROM cdc_internal.schemas_in_publications JOIN pg_class ON relnamespace = schema
    WHERE publication_id = holder AND oid = source ON CONFLICT DO NOTHING;
    IF if_exists AND NOT EXISTS (SELECT FROM cdc_internal.published_tables(holder) WHERE relation = source) THEN
        RAISE NOTICE 'table % is not in publication "%", skipping', source, publication;
        RETURN;
    END IF;
    PERFORM cdc_internal.unpublish(cdc_internal.article_of(holder, source));
    PERFORM cdc_internal.admit_partitions(holder, source);
END $$;

CREATE PROCEDURE cdc.drop_article(publication text, source regclass, if_exists boolean DEFAULT false)
BEGIN ATOMIC
    SELECT cdc_internal.drop_article(cdc_internal.caller(), publication, source, if_exists);
END;
COMMENT ON PROCEDURE cdc.drop_article IS 'takes a table out of a publication; subscribers keep their copies';
