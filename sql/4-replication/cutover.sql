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
