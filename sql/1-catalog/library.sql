/* The functions of the shared library, which do what SQL cannot.  extension/src/postgres/exports.rs describes each. */

/* The library itself. */
CREATE FUNCTION cdc_internal.is_preloaded() RETURNS boolean
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'is_preloaded_wrapper';
CREATE FUNCTION cdc_internal.library_version() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'library_version_wrapper';

/* The current transaction: whether it may commit, what it has locked, and other snapshots than its own. */
CREATE FUNCTION cdc_internal.may_commit() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'may_commit_wrapper';
CREATE FUNCTION cdc_internal.is_locked_for_ddl(relation oid) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'is_locked_for_ddl_wrapper';
CREATE FUNCTION cdc_internal.is_locked_for_writing(relation oid) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'is_locked_for_writing_wrapper';
CREATE FUNCTION cdc_internal.lock_type(id oid, is_exclusive boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'lock_type_wrapper';
CREATE FUNCTION cdc_internal.run_at_latest_snapshot(query text) RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'run_at_latest_snapshot_wrapper';
CREATE FUNCTION cdc_internal.run_before_drop(relation oid, query text) RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'run_before_drop_wrapper';

/* A table's membership in publication pg_cdc. */
CREATE FUNCTION cdc_internal.start_decoding(relation oid) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'start_decoding_wrapper';
CREATE FUNCTION cdc_internal.stop_decoding(membership oid) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'stop_decoding_wrapper';

/* For the event triggers. */
CREATE FUNCTION cdc_internal.altered_relations() RETURNS oid[]
    LANGUAGE c AS 'MODULE_PATHNAME', 'altered_relations_wrapper';
CREATE FUNCTION cdc_internal.altered_domains() RETURNS oid[]
    LANGUAGE c AS 'MODULE_PATHNAME', 'altered_domains_wrapper';
CREATE FUNCTION cdc_internal.may_be_altered(relation oid) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'may_be_altered_wrapper';
CREATE FUNCTION cdc_internal.forget_alterations() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'forget_alterations_wrapper';
CREATE FUNCTION cdc_internal.last_ddl_command() RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'ddl_command_wrapper';
CREATE FUNCTION cdc_internal.is_in_extension_script() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'is_in_extension_script_wrapper';
CREATE FUNCTION cdc_internal.is_own_ddl() RETURNS boolean
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'is_own_ddl_wrapper';
CREATE FUNCTION cdc_internal.on_rewrite() RETURNS event_trigger
    LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'on_rewrite_wrapper';

/* The WAL, the clock, and the background workers. */
CREATE FUNCTION cdc_internal.flush_wal() RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'flush_log_wrapper';
CREATE FUNCTION cdc_internal.server_start_lsn() RETURNS bigint
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'server_start_lsn_wrapper';
CREATE FUNCTION cdc_internal.clock_offset() RETURNS double precision
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'clock_offset_wrapper';
CREATE FUNCTION cdc_internal.wake_launcher() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'wake_launcher_wrapper';
CREATE FUNCTION cdc_internal.stop_reader() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'stop_reader_wrapper';
CREATE FUNCTION cdc_internal.mark_for_failover(failover boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'mark_for_failover_wrapper';
CREATE FUNCTION cdc_internal.reader_report() RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'reader_report_wrapper';
CREATE FUNCTION cdc_internal.defer_notification(publication integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'defer_notification_wrapper';
CREATE FUNCTION cdc_internal.post_notification(publication integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'post_notification_wrapper';
CREATE FUNCTION cdc_internal.hurry_decoder() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'hurry_decoder_wrapper';

/* For the log reader of a remote publisher. */
CREATE FUNCTION cdc_internal.ask() RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'ask_wrapper';
CREATE FUNCTION cdc_internal.last_question(known bigint DEFAULT -1) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'last_question_wrapper';
CREATE FUNCTION cdc_internal.start_ingest() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'start_ingest_wrapper';
CREATE FUNCTION cdc_internal.ingest(batches bytea, has_early_descriptions boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'ingest_wrapper';
CREATE FUNCTION cdc_internal.clean_between_batches(is_due boolean) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'clean_between_batches_wrapper';

/* Looking into a queue segment. */
CREATE FUNCTION cdc_internal.first_pending(segment bytea, applied_lsn text) RETURNS text
    LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'first_pending_wrapper';
CREATE FUNCTION cdc_internal.segment_mentions(segment bytea, wanted text) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'segment_mentions_wrapper';
CREATE FUNCTION cdc_internal.segment_values(segment bytea, relation oid, number smallint) RETURNS SETOF text
    LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'segment_values_wrapper';
CREATE FUNCTION cdc_internal.segment_commands(segment bytea) RETURNS SETOF text
    LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'segment_commands_wrapper';

CREATE FUNCTION cdc_internal.check_expression(expression text) RETURNS void
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'check_expression_wrapper';

/* Prints a parse tree that the server made.  We keep those as text, because a pg_node_tree cannot be restored. */
CREATE FUNCTION cdc_internal.print_tree(tree text, relation oid) RETURNS text
    LANGUAGE internal STABLE STRICT AS 'pg_get_expr';

CREATE FUNCTION cdc_internal.mask_or(bytea, bytea) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'mask_or_wrapper';

CREATE AGGREGATE cdc_internal.mask_union(bytea) (SFUNC = cdc_internal.mask_or, STYPE = bytea, PARALLEL = SAFE);

/*
 * A SECURITY DEFINER function cannot see who called it, and an argument of type regrole could be a lie.
 * A value of this type is the role that was current where it was made: caller() is the only way to
 * make one, since its input function refuses everything.
 */
CREATE TYPE cdc_internal.caller;
CREATE FUNCTION cdc_internal.caller_in(cstring) RETURNS cdc_internal.caller
    LANGUAGE internal IMMUTABLE STRICT AS 'shell_in';
CREATE FUNCTION cdc_internal.caller_out(cdc_internal.caller) RETURNS cstring
    LANGUAGE internal IMMUTABLE STRICT AS 'oidout';
CREATE TYPE cdc_internal.caller (INPUT = cdc_internal.caller_in, OUTPUT = cdc_internal.caller_out, LIKE = oid);
CREATE CAST (cdc_internal.caller AS oid) WITHOUT FUNCTION;

CREATE FUNCTION cdc_internal.caller() RETURNS cdc_internal.caller
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'caller_wrapper';
