-- A publisher, as mod.rs reads it.  This must run on a standby too, and on a version that is too old.
SELECT json_build_object(
    'version', current_setting('server_version_num')::int4,
    'wal_level', current_setting('wal_level'),
    'is_standby', pg_is_in_recovery(),
    'encoding', getdatabaseencoding(),
    'database', datname,
    'role', session_user,
    'may_create', has_database_privilege(oid, 'CREATE'),
    'place', ARRAY[(pg_control_system()).system_identifier::text, oid::text],
    'synced_slots', ARRAY(SELECT slot_name FROM pg_replication_slots s WHERE to_jsonb(s) @> '{"synced": true}'),
    'is_installed', EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                            WHERE nspname = 'cdc_internal' AND relname = 'service'),
    'stranger', (SELECT nspowner::regrole FROM pg_namespace
                 WHERE nspname = 'cdc_internal' AND NOT pg_has_role(nspowner, session_user, 'USAGE')),
    'has_extension', EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_cdc'),
    'in_the_way', (SELECT 'schema ' || nspname::text FROM pg_namespace WHERE nspname IN ('cdc', 'cdc_internal')
                   UNION ALL SELECT 'publication ' || pubname::text FROM pg_publication
                             WHERE pubname IN ('pg_cdc', 'pg_cdc_parents') LIMIT 1))
FROM pg_database WHERE datname = current_database()
