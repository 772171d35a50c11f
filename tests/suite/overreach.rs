//! What an ordinary role can reach through the entry points, and through objects of its own that depend on ours.

mod sandbox;

use anyhow::Result;
use pg_cdc_tests::{Role, Server};

use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{Pair, T, assert_error, captured, publisher, server};

tag_module!(NotRemote, "they choose their own kind of publisher");

/// Role `plain`, and a function of its own that fails under any other.
const PLAIN: &str = "
    CREATE ROLE plain; GRANT CREATE ON SCHEMA public TO plain; SET ROLE plain;
    CREATE FUNCTION own() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN ASSERT current_user = 'plain'; RETURN 0; END $$;";

#[test]
fn every_definer_pins_its_path_and_is_told_its_caller_unless_it_is_harmless() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CREATE EXTENSION pg_cdc_sqlserver; CALL cdc.enable_table('t')")?;
    let ours = "SELECT proname FROM pg_proc WHERE pronamespace::regnamespace::text IN ('cdc', 'cdc_internal', 'sys')";
    let unpinned =
        format!("{ours} AND prosecdef AND 'search_path=pg_catalog, pg_temp' <> ALL (coalesce(proconfig, '{{}}'))");
    assert_eq!(db.rows(&unpinned)?, [""; 0]);
    let unchecked = format!(
        "{ours} AND prosecdef AND has_function_privilege('public', oid, 'EXECUTE')
         AND 'cdc_internal.caller'::regtype <> ALL (proargtypes::oid[]) ORDER BY 1"
    );
    let harmless = "check_index_build check_index_drop check_toast_read check_truncate get_max_lsn is_enabled \
                    map_lsn_to_time map_time_to_lsn set_context wait_for_capture";
    assert_eq!(db.rows(&unchecked)?.join(" "), harmless);
    Ok(())
}

#[test]
fn each_entry_point_for_replication_refuses_an_ordinary_role_before_it_looks_at_its_arguments() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE ROLE plain"))?;
    let calls = pair.publisher.rows(
        "SELECT format('SELECT cdc_internal.%I(%s)', proname, (
                    SELECT string_agg(CASE type WHEN 'cdc_internal.caller'::regtype THEN 'cdc_internal.caller()' ELSE 'NULL' END, ', ' ORDER BY place)
                    FROM unnest(proargtypes) WITH ORDINALITY a(type, place)))
         FROM pg_proc WHERE pronamespace = 'cdc_internal'::regnamespace AND prosecdef AND has_function_privilege('public', oid, 'EXECUTE')
           AND proname ~ 'agent|publication|article|subscription|cutover|tracer|browse|skip|paused'",
    )?;
    assert!(calls.len() > 35, "{calls:?}");
    let mut plain = pair.publisher.session()?;
    plain.run("SET ROLE plain")?;
    calls.iter().try_for_each(|call| plain.error(call).map(|error| assert_error(error, "42501", &[])))
}

#[test]
fn a_domain_over_a_row_type_of_ours_is_not_evaluated_when_its_table_is_retyped() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{PLAIN} {T}"))?;
    db.run(
        "SET ROLE plain; CALL cdc.enable_table('t'); CREATE DOMAIN d AS cdc.rows_public_t CHECK ((VALUE).id > public.own());
         ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (1)",
    )?;
    assert_eq!(captured(&db, "SELECT pg_typeof(id) FROM cdc.get_all_changes_public_t()")?, ["bigint"]);
    Ok(())
}

#[test]
fn nor_is_one_over_a_shadow() -> Result<()> {
    let server = Server::builder().remote(Some(Role::Superuser)).start()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    let distributor = db.distributor();
    assert_error(distributor.error("CREATE INDEX CONCURRENTLY ON t (v)")?, "0A000", &["shadow"]);
    distributor.run(&format!("{PLAIN} CREATE DOMAIN d AS t CHECK ((VALUE).id > public.own())"))?;
    db.run("ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (1)")?;
    assert_eq!(captured(&db, "SELECT pg_typeof(id) FROM cdc.get_all_changes_public_t()")?, ["bigint"]);
    Ok(())
}

#[test]
fn an_index_that_is_renamed_behind_a_snapshot_does_not_become_sql() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        "CREATE SCHEMA s; CREATE TABLE s.t (n int); CREATE INDEX i ON s.t (n)",
        PUBLISH_SCHEMA,
    )?;
    replica.deliver_no_article("")?;
    let (mut owner, arrival) = (replica.publisher.session()?, "ALTER TABLE s.t SET SCHEMA public");
    owner.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")?;
    replica.publisher.run(r#"ALTER INDEX s.i RENAME TO "0123456789012345 ON x USING ""y""#)?;
    assert_error(owner.error(arrival)?, "40001", &[]);
    owner.run("ROLLBACK")?;
    replica.deliver(arrival)?;
    let indexes = "SELECT indexdef FROM pg_indexes WHERE tablename = 't'";
    assert_eq!(replica.subscriber.value(indexes)?, replica.publisher.value(indexes)?);
    Ok(())
}

#[test]
fn a_reader_spoils_nothing_for_others_and_sees_no_command_about_other_columns() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE ROLE plain; GRANT SELECT (id) ON t TO plain"))?;
    let (db, mut plain) = (&pair.publisher, pair.publisher.session()?);
    db.run("CALL cdc.enable_table('t', 'ids', captured_columns => '{id}'); ALTER TABLE t ALTER v TYPE text USING v || 'secret'")?;
    pair.deliver()?;
    plain.run("SET ROLE plain")?;
    assert_eq!(plain.value("SELECT change, ddl_command FROM cdc.ddl_history")?, "column v rewritten|NULL");

    let lopsided = "'1000000 years -359999999 days'";
    assert_error(
        plain.error(&format!("CALL cdc.create_consumer('c', '{{ids}}', max_hold => {lopsided})"))?,
        "22023",
        &["negative"],
    );
    assert_error(db.error(&format!("CALL cdc.alter_capture('ids', retention => {lopsided})"))?, "22023", &["negative"]);
    let many = "DO $$ BEGIN FOR n IN 1 .. 1001 LOOP CALL cdc.create_consumer('c' || n, '{ids}'); END LOOP; END $$";
    assert_error(plain.error(many)?, "54000", &["1000 consumers"]);

    let texts = r#""source": "", "destination": "", "mode": "", "engine": "", "reason": """#;
    let report = format!(r#"{{{texts}, "parts": 1, "rows": 1, "rejected": 0, "bytes": 1, "seconds": 1e12}}"#);
    plain.run(&format!("SELECT cdc_internal.record_copy(cdc_internal.caller(), '{report}')"))?;
    assert_eq!(db.value("SELECT count(started_at) FROM cdc.copy_history")?, "2");

    let forged = "GRANT pg_write_all_data TO plain; GRANT USAGE ON SCHEMA pgcdc TO plain; SET ROLE plain; UPDATE pgcdc.articles SET state = '{}'";
    assert_error(pair.subscriber.error(forged)?, "42501", &["pgcdc.articles"]);
    Ok(())
}
