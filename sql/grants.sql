/* Every grant, in one place.  First all is taken away, whatever ALTER DEFAULT PRIVILEGES gave. */

DO $$
DECLARE
    grantee  text;
    relation pg_class;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC' UNION
        SELECT a.grantee::regrole::text FROM pg_default_acl, aclexplode(defaclacl) a WHERE a.grantee NOT IN (0, defaclrole)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA cdc, cdc_internal FROM %1$s; '
                       'REVOKE ALL ON ALL ROUTINES IN SCHEMA cdc_internal FROM %1$s; '
                       -- Nobody may keep a caller in a table, to use once the role is no longer theirs.
                       'REVOKE ALL ON TYPE cdc_internal.caller FROM %1$s', grantee);
    END LOOP;

    FOR relation IN SELECT * FROM pg_class WHERE relnamespace = 'cdc_internal'::regnamespace AND relkind IN ('r', 'v', 'S') LOOP
        PERFORM cdc_internal.protect(relation.oid, holds_values => relation.relname IN (
            'queue', 'deliveries', 'events', 'transactions', 'gaps', 'ddl_history', 'copy_runs', 'shadows', 'requests', 'reader_post'));
        IF relation.relkind <> 'v' THEN
            PERFORM pg_extension_config_dump(relation.oid, '');
        END IF;
    END LOOP;
END $$;

GRANT USAGE ON SCHEMA cdc, cdc_internal TO PUBLIC;
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA cdc TO PUBLIC;
GRANT SELECT ON ALL TABLES IN SCHEMA cdc TO PUBLIC;

/* The entry points.  Each checks its caller, unless it neither changes nor shows anything. */
GRANT EXECUTE ON FUNCTION
    cdc_internal.caller,
    cdc_internal.may_commit,
    cdc_internal.require_superuser,
    cdc_internal.check_index_build,
    cdc_internal.check_index_drop,
    cdc_internal.check_truncate,
    cdc_internal.set_paused,
    cdc_internal.capture_status,
    cdc_internal.diagnose,
    cdc_internal.gating_role,
    cdc_internal.enable_table,
    cdc_internal.enable_schema,
    cdc_internal.alter_capture,
    cdc_internal.disable_table,
    cdc_internal.cleanup,
    cdc_internal.readable_instances,
    cdc_internal.get_min_lsn,
    cdc_internal.read_changes,
    cdc_internal.read_json_changes,
    cdc_internal.column_names,
    cdc_internal.as_lsn,
    cdc_internal.as_moment,
    cdc_internal.read_as_of,
    cdc_internal.as_of_query,
    cdc_internal.changes_to_undo,
    cdc_internal.copies,
    cdc_internal.unaltered,
    cdc_internal.audit,
    cdc_internal.erase_history,
    cdc_internal.create_consumer,
    cdc_internal.drop_consumer,
    cdc_internal.next_window,
    cdc_internal.move_consumer,
    cdc_internal.consumer_status,
    cdc_internal.create_publication,
    cdc_internal.alter_publication,
    cdc_internal.drop_publication,
    cdc_internal.add_article,
    cdc_internal.alter_article,
    cdc_internal.drop_article,
    cdc_internal.create_subscription,
    cdc_internal.alter_subscription,
    cdc_internal.drop_subscription,
    cdc_internal.pause_subscription,
    cdc_internal.resume_subscription,
    cdc_internal.skip_transaction,
    cdc_internal.reinitialize_subscription,
    cdc_internal.post_tracer_token,
    cdc_internal.tracer_status,
    cdc_internal.wait_for_subscription,
    cdc_internal.browse_commands,
    cdc_internal.publication_status,
    cdc_internal.article_list,
    cdc_internal.subscription_status,
    cdc_internal.article_status,
    cdc_internal.agent_history,
    cdc_internal.copy_history,
    cdc_internal.record_copy,
    cdc_internal.status,
    cdc_internal.agent_interface,
    cdc_internal.agent_subscriptions,
    cdc_internal.agent_heartbeat,
    cdc_internal.agent_start,
    cdc_internal.agent_articles,
    cdc_internal.agent_snapshot,
    cdc_internal.agent_witness,
    cdc_internal.agent_read,
    cdc_internal.agent_report,
    cdc_internal.agent_report_block,
    cdc_internal.agent_report_progress,
    cdc_internal.agent_report_articles,
    cdc_internal.agent_note,
    cdc_internal.cutover_writers,
    cdc_internal.cutover_doubt,
    cdc_internal.cutover_commands,
    cdc_internal.cutover_inventory,
    cdc_internal.cutover_done,
    cdc_internal.agent_publisher,
    cdc_internal.agent_meeting,
    cdc_internal.agent_wait,
    cdc_internal.key_index,
    cdc_internal.not_yet
TO PUBLIC;

/* Last, so that they do not fire for the commands above. */
CREATE EVENT TRIGGER pg_cdc_ddl ON ddl_command_end EXECUTE FUNCTION cdc_internal.on_ddl();
CREATE EVENT TRIGGER pg_cdc_rewrite ON table_rewrite EXECUTE FUNCTION cdc_internal.on_rewrite();
ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_cdc_rewrite ENABLE ALWAYS;
