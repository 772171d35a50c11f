-- The search_path for a user's code: the database's own, after pg_catalog.  Our statements run under it too.  So unless
-- they run in a sandbox, it leaves out each schema where a lesser role could have overloaded a built-in name.
SELECT concat_ws(', ', 'pg_catalog', string_agg(quote_ident(nspname), ', ' ORDER BY place), 'pg_temp')
FROM regexp_matches((SELECT reset_val FROM pg_settings WHERE name = 'search_path'), '"((?:[^"]|"")*)"|([^", ]+)', 'g')
     WITH ORDINALITY entries(entry, place)
JOIN pg_namespace n ON nspname = replace(coalesce(replace(entry[1], '""', '"'), lower(entry[2])), '$user', {user})
WHERE nspname !~ '^pg_' AND ({in_sandbox} OR NOT EXISTS (
    SELECT FROM pg_roles r
    WHERE rolname <> 'pg_database_owner' AND NOT pg_has_role(r.oid, session_user, 'USAGE') AND (
        has_schema_privilege(r.oid, n.oid, 'CREATE') OR pg_has_role(r.oid, nspowner, 'MEMBER')
        OR (n.oid, r.oid) IN (
            SELECT own.pronamespace, own.proowner FROM pg_proc own JOIN pg_proc built_in USING (proname)
            WHERE own.oid >= 16384::oid AND built_in.oid < 16384::oid
            UNION ALL SELECT oprnamespace, oprowner FROM pg_operator WHERE oid >= 16384::oid))))
