/*
 * Every grant, in one place.  First all is taken away, whatever ALTER DEFAULT PRIVILEGES gave.
 *
 * This runs in an upgrade too.  So it touches only members of the extension, and keeps what an administrator has
 * granted or revoked on those that users see.
 */

/* "is_new" holds until a script has granted or revoked something on the member. */
CREATE VIEW cdc_internal.members AS
    SELECT extname AS extension, objid AS id, o.type, o.schema, o.name, o.identity,
           NOT EXISTS (SELECT FROM pg_init_privs WHERE (classoid, objoid) = (classid, objid)) AS is_new
    FROM pg_extension e JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e'),
         pg_identify_object(classid, objid, 0) o;

/* Lets everyone use an extension's new schemas, and its new routines and views outside cdc_internal. */
CREATE FUNCTION cdc_internal.open_new_members(extension name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE coalesce((
        SELECT string_agg(format('GRANT %s %s TO PUBLIC', privilege, identity), '; ') FROM cdc_internal.members m
        JOIN (VALUES ('schema', 'USAGE ON SCHEMA'), ('function', 'EXECUTE ON ROUTINE'),
                     ('procedure', 'EXECUTE ON ROUTINE'), ('view', 'SELECT ON')) p(type, privilege) USING (type)
        WHERE m.extension = open_new_members.extension AND is_new AND schema IS DISTINCT FROM 'cdc_internal'), '');
END $$;

DO $$
DECLARE
    grantees text := (SELECT concat('PUBLIC', string_agg(DISTINCT ', ' || a.grantee::regrole::text, ''))
                      FROM pg_default_acl, aclexplode(defaclacl) a WHERE a.grantee NOT IN (0, defaclrole));
    member   cdc_internal.members;
BEGIN
    FOR member IN SELECT * FROM cdc_internal.members WHERE extension = 'pg_cdc' ORDER BY id LOOP
        IF member.type = 'schema' AND member.is_new THEN
            EXECUTE format('REVOKE ALL ON SCHEMA %1$s FROM %2$s; GRANT USAGE ON SCHEMA %1$s TO PUBLIC',
                           member.identity, grantees);
        END IF;
        CONTINUE WHEN member.schema IS DISTINCT FROM 'cdc_internal';
        IF member.type IN ('function', 'procedure', 'aggregate') THEN
            EXECUTE format('REVOKE ALL ON ROUTINE %s FROM %s', member.identity, grantees);
        ELSIF member.type IN ('table', 'view', 'sequence') THEN
            PERFORM cdc_internal.protect(member.id);
            PERFORM pg_extension_config_dump(oid, '') FROM pg_class
            WHERE oid = member.id AND relkind <> 'v' AND relpersistence = 'p';
        END IF;
    END LOOP;
    -- Statistics would show these columns' values to pg_read_all_data, and keep them after an erasure.
    EXECUTE (SELECT string_agg(format('ALTER TABLE %s ALTER %I SET STATISTICS 0', id::regclass, attname), '; ')
             FROM cdc_internal.members JOIN pg_attribute ON attrelid = id
             WHERE extension = 'pg_cdc' AND type = 'table'
               AND attname IN (
                   'segment', 'error', 'message', 'key', 'context', 'reason', 'command', 'problem', 'last_failure',
                   'changed_by', 'application_name', 'client_addr'));
    -- Nobody may keep a caller in a table, to use once the role is no longer theirs.
    EXECUTE format('REVOKE ALL ON TYPE cdc_internal.caller FROM %s', grantees);
END $$;

SELECT cdc_internal.open_new_members('pg_cdc');

/* The internal routines that anyone may execute.  Each checks its caller, unless it changes and shows nothing. */
GRANT EXECUTE ON FUNCTION
    -- What public routines, views and generated queries call with their caller's rights.
    cdc_internal.caller, cdc_internal.may_commit, cdc_internal.require_superuser, cdc_internal.not_yet,
    cdc_internal.gating_role, cdc_internal.as_lsn, cdc_internal.as_moment, cdc_internal.read_as_of,
    cdc_internal.read_rows, cdc_internal.copies, cdc_internal.unaltered, cdc_internal.json_as_jsonb,
    cdc_internal.refuse_changed_rows, cdc_internal.refuse_referring_rows, cdc_internal.rows_written,
    cdc_internal.refuse_triggers_writes, cdc_internal.report_overrides, cdc_internal.firing_command,
    -- What the library's hooks call.
    cdc_internal.check_index_build, cdc_internal.check_index_drop, cdc_internal.check_truncate,
    cdc_internal.check_toast_read, cdc_internal.keep_values_as_text,
    -- Capture.
    cdc_internal.set_paused, cdc_internal.enable_table, cdc_internal.enable_schema, cdc_internal.alter_capture,
    cdc_internal.disable_table, cdc_internal.disable_schema, cdc_internal.cleanup,
    -- History and its consumers.
    cdc_internal.get_min_lsn, cdc_internal.read_changes, cdc_internal.read_json_changes, cdc_internal.column_names,
    cdc_internal.as_of_query, cdc_internal.changes_to_undo, cdc_internal.erase_history,
    cdc_internal.next_audit_page, cdc_internal.read_audit_page, cdc_internal.instance_id,
    cdc_internal.create_consumer, cdc_internal.drop_consumer, cdc_internal.next_window, cdc_internal.move_consumer,
    cdc_internal.alter_consumer, cdc_internal.marker_commands, cdc_internal.undo_statements, cdc_internal.rows_to_undo,
    -- Publications.
    cdc_internal.create_publication, cdc_internal.alter_publication, cdc_internal.drop_publication,
    cdc_internal.add_article, cdc_internal.alter_article, cdc_internal.drop_article, cdc_internal.post_tracer_token,
    -- Subscriptions.
    cdc_internal.create_subscription, cdc_internal.alter_subscription, cdc_internal.drop_subscription,
    cdc_internal.pause_subscription, cdc_internal.resume_subscription, cdc_internal.skip_transaction,
    cdc_internal.reinitialize_subscription, cdc_internal.take_over_subscriber, cdc_internal.wait_for_subscription,
    cdc_internal.browse_commands,
    -- Views.
    cdc_internal.readable_instances, cdc_internal.key_index, cdc_internal.consumer_status,
    cdc_internal.capture_status, cdc_internal.publication_status, cdc_internal.article_list,
    cdc_internal.subscription_status, cdc_internal.article_status, cdc_internal.tracer_status,
    cdc_internal.agent_history, cdc_internal.copy_history, cdc_internal.findings, cdc_internal.visible_actions,
    -- What pgcdc calls.
    cdc_internal.agent_interface, cdc_internal.agent_subscriptions, cdc_internal.agent_heartbeat,
    cdc_internal.agent_start, cdc_internal.agent_articles, cdc_internal.agent_snapshot,
    cdc_internal.agent_record_snapshot, cdc_internal.agent_read, cdc_internal.agent_report,
    cdc_internal.agent_report_block, cdc_internal.agent_report_progress, cdc_internal.agent_report_articles,
    cdc_internal.agent_report_dropped, cdc_internal.agent_follow_postponed, cdc_internal.cutover_close,
    cdc_internal.agent_note, cdc_internal.cutover_writers, cdc_internal.cutover_doubt, cdc_internal.cutover_commands,
    cdc_internal.cutover_inventory, cdc_internal.cutover_done, cdc_internal.agent_publisher,
    cdc_internal.agent_meeting, cdc_internal.agent_wait, cdc_internal.record_copy, cdc_internal.status,
    cdc_internal.agent_running, cdc_internal.agent_read_ahead, cdc_internal.rates, cdc_internal.series,
    cdc_internal.subscription_details, cdc_internal.latest_events, cdc_internal.diagnose_tables,
    cdc_internal.cutover_forward, cdc_internal.relay, cdc_internal.relay_author, cdc_internal.node_state,
    cdc_internal.node_clocks, cdc_internal.node_seen, cdc_internal.node_head, cdc_internal.node_commit,
    cdc_internal.node_sequences, cdc_internal.node_versions, cdc_internal.node_decisions,
    cdc_internal.node_add_versions, cdc_internal.node_await_time, cdc_internal.node_aliases,
    cdc_internal.node_add_aliases, cdc_internal.node_counterpart, cdc_internal.onward,
    cdc_internal.agent_report_surroundings
TO PUBLIC;

/* The event triggers come last, so that they do not fire for the commands above. */
CREATE EVENT TRIGGER pg_cdc_ddl ON ddl_command_end EXECUTE FUNCTION cdc_internal.on_ddl();
CREATE EVENT TRIGGER pg_cdc_rewrite ON table_rewrite EXECUTE FUNCTION cdc_internal.on_rewrite();
ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_cdc_rewrite ENABLE ALWAYS;
