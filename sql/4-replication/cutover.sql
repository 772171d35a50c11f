/* What pgcdc cutover asks of the publisher, through crate distributor. */

/* How many commands the queue has ever had. */
CREATE FUNCTION cdc_internal.cutover_commands(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(coalesce((SELECT commands FROM cdc_internal.queue_head(publication)), 0))
    FROM cdc_internal.agent_publication(caller, subscription, revision) publication
$$;

/* The functions of sql/plain/4-replication/inventory.sql, for a publisher that is this database. */
CREATE FUNCTION cdc_internal.cutover_writers(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN cdc_internal.writers(cdc_internal.agent_articles(caller, subscription, revision));

CREATE FUNCTION cdc_internal.cutover_inventory(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN cdc_internal.inventory(cdc_internal.agent_articles(caller, subscription, revision));

/* Why the subscriber is known or likely to differ, or null.  A conflict that was overwritten is seldom the only one. */
CREATE FUNCTION cdc_internal.cutover_doubt(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(coalesce(
        (SELECT 'rows differed when it was last validated' FROM cdc_internal.article_deliveries
         WHERE subscription_id = subscription AND differences > 0 LIMIT 1),
        (SELECT format('transaction %s was %s, and it has not been validated since', lsn,
                       CASE event WHEN 'skip' THEN 'skipped' ELSE 'forced through' END)
         FROM (SELECT lsn, event, happened_at
               FROM cdc_internal.events JOIN cdc_internal.deliveries USING (subscription_id, epoch)
               WHERE subscription_id = subscription AND event IN ('skip', 'overwrite') ORDER BY id DESC LIMIT 1) decided
         WHERE NOT EXISTS (SELECT FROM cdc_internal.article_deliveries
                           WHERE subscription_id = subscription AND validated_at > happened_at))))
    FROM cdc_internal.agent_publication(caller, subscription, revision)
$$;

/* Keeping the application from writing is more than a REPLICATION role may do. */
CREATE FUNCTION cdc_internal.cutover_close(
    caller cdc_internal.caller, subscription uuid, revision integer, is_closed boolean) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT cdc_internal.close_tables(cdc_internal.agent_articles(caller, subscription, revision), is_closed)
    WHERE cdc_internal.is_superuser(caller);
    SELECT to_jsonb(cdc_internal.is_superuser(caller));
$$;

/* The application is about to write to the subscriber, so its tables must no longer refuse that. */
CREATE FUNCTION cdc_internal.cutover_done(caller cdc_internal.caller, subscription uuid, revision integer, summary text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM cdc_internal.agent_publication(caller, subscription, revision);
    UPDATE cdc_internal.subscriptions SET read_only = false WHERE id = subscription AND read_only;
    IF FOUND THEN
        UPDATE cdc_internal.deliveries d SET revision = d.revision + 1 WHERE subscription_id = subscription;
        PERFORM cdc_internal.wake_agents();
    END IF;
    PERFORM cdc_internal.log_event(subscription, 'cutover', summary);
END $$;

/* What publish_back() needs to know of a subscription.  It fails where the subscriber lacks some of the rows. */
CREATE FUNCTION cdc_internal.cutover_forward(caller cdc_internal.caller, subscription uuid, revision integer)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication integer := cdc_internal.agent_publication(caller, subscription, revision);
    partial     text := (SELECT min(cdc_internal.name_in(definition)) FROM cdc_internal.articles
                         WHERE publication_id = publication AND num_nonnulls(columns, filter, operations) > 0);
BEGIN
    PERFORM cdc_internal.require_superuser(caller, 'reverse a subscription');
    IF partial IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('the subscriber has only a part of %s, and so cannot feed it back', partial),
            HINT = 'Take away its columns, where_clause and operations with cdc.alter_article(), '
                   'or cut over without --reverse.';
    END IF;
    RETURN jsonb_build_object(
        'is_whole', (SELECT is_whole IS TRUE FROM cdc_internal.publications WHERE id = publication),
        'schemas', ARRAY(SELECT name FROM cdc_internal.published_schemas WHERE publication_id = publication),
        'articles', ARRAY(
            SELECT jsonb_build_object('source', cdc_internal.name_in(s.description),
                                      'destination', cdc_internal.name_in(a.definition))
            FROM cdc_internal.articles a JOIN cdc_internal.sources s ON s.id = source_id
            WHERE publication_id = publication));
END $$;

/* On a subscriber that has been cut over: publishes what it was fed, and returns the publication's name. */
CREATE FUNCTION cdc_internal.publish_back(new_name text, forward jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    is_whole    constant boolean := forward->'is_whole';
    schemas     constant name[] := ARRAY(SELECT nspname FROM pg_namespace WHERE forward->'schemas' ? nspname::text);
    publication text := new_name;
    article     record;
BEGIN
    WHILE EXISTS (SELECT FROM cdc_internal.publications WHERE name = publication) LOOP
        publication := publication || '_';
    END LOOP;
    CALL cdc.create_publication(publication, schemas => schemas, whole_database => is_whole);
    FOR article IN
        SELECT coalesce(relation, destination::regclass) AS relation, source, destination, relation IS NULL AS is_new
        FROM jsonb_to_recordset(forward->'articles') AS fed(source text, destination text)
        FULL JOIN cdc_internal.published_tables((SELECT id FROM cdc_internal.publications WHERE name = publication))
            ON relation::oid = destination::regclass::oid
    LOOP
        IF article.source IS NULL THEN
            CALL cdc.drop_article(publication, article.relation);
        ELSIF article.is_new THEN
            CALL cdc.add_article(publication, article.relation, nullif(article.source, article.destination));
        ELSIF article.source <> article.destination THEN
            CALL cdc.alter_article(publication, article.relation, article.source);
        END IF;
    END LOOP;
    RETURN to_jsonb(publication);
END $$;
