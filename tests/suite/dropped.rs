//! History outlives its table, and says where it was thrown away.

use anyhow::Result;
use pg_cdc_tests::{Database, Server, Session};

use crate::dump::restore;
use crate::stage::{T, assert_error, captured, publisher, server};

tag_module!(NotOrdered, "they have no subscriber");

const CHANGES: &str = r#"SELECT "__$operation", id FROM cdc.get_all_changes_public_t(markers => true)"#;

#[test]
fn a_dropped_tables_history_stays_until_it_is_disabled() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('t', 'second'); INSERT INTO t VALUES (1), (2)")?;
    db.step("DELETE FROM t WHERE id = 1; DROP TABLE t")?;
    assert_eq!(captured(&db, CHANGES)?, ["2|1", "2|2", "1|1", "7|NULL"]);
    assert_error(db.error("SELECT cdc.get_all_changes('second')")?, "ZC003", &["dropped"]);
    let audit = "SELECT string_agg(operation, ' '), min(table_name), count(commit_time) FROM cdc.audit()";
    assert_eq!(db.value(audit)?, "insert insert delete drop|public.t|4");
    let instances =
        "SELECT capture_instance, source, source_table, dropped_at IS NOT NULL FROM cdc.capture_instances ORDER BY 1";
    assert_eq!(db.rows(instances)?, ["public_t|NULL|t|t", "second|NULL|t|t"]);
    assert_eq!(db.rows("SELECT problem FROM cdc.diagnose()")?, [""; 0]);
    let (code, cause) = if db.is_local() { ("42P01", "dropped") } else { ("0A000", "remote publisher") };
    assert_error(db.error("SELECT cdc.get_rows_as_of_public_t(now())")?, code, &[cause]);

    db.run(
        "CALL cdc.alter_capture('public_t', retention => NULL); CALL cdc.disable_table(capture_instance => 'second')",
    )?;
    db.wait_until("SELECT count(*) = 1 FROM cdc_internal.change_tables")?;
    assert_eq!(db.rows(instances)?, ["public_t|NULL|t|t"]);
    assert_error(db.error("CALL cdc.disable_table(capture_instance => 'second')")?, "22023", &["does not exist"]);
    assert_error(db.error("CALL cdc.disable_table()")?, "22023", &["source"]);
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.distributor().value("SELECT count(*) FROM pg_proc WHERE proname ~ 'public_t'")?, "0");
    Ok(())
}

#[test]
fn it_goes_when_its_retention_ends_and_no_consumer_needs_it() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (id int)"))?;
    db.run("CALL cdc.enable_table('t', retention => '1 s'); CALL cdc.enable_table('u', retention => '1 s')")?;
    db.run("SELECT cdc.wait_for_capture(); CALL cdc.create_consumer('c', '{public_t}', cdc.get_min_lsn('public_t'))")?;
    db.run("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")?;
    db.run("DROP TABLE t, u")?;
    db.wait_until("SELECT array_agg(capture_instance) = '{public_t}' FROM cdc.capture_instances")?;

    let window = "SELECT id, reload, to_lsn FROM cdc.next_window('c'), cdc.get_all_changes_public_t(from_lsn, to_lsn)";
    let window = db.value(window)?;
    let (given, end) = window.split_at("1|{}|".len());
    assert_eq!(given, "1|{}|");
    db.run(&format!("CALL cdc.ack_window('c', '{end}')"))?;
    assert_error(db.error("SELECT cdc.next_window('c')")?, "ZC003", &["was dropped", "seek_consumer"]);
    db.run("CALL cdc.drop_consumer('c')")?;
    db.wait_until("SELECT NOT EXISTS (TABLE cdc.capture_instances) AND NOT EXISTS (TABLE cdc_internal.change_tables)")
}

#[test]
fn those_who_could_read_it_still_can_and_no_one_else() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE SCHEMA s; CREATE TABLE s.t (id int, v text); CREATE TABLE s.secured (id int)")?;
    db.run("ALTER TABLE s.secured ENABLE ROW LEVEL SECURITY")?;
    db.run("CALL cdc.enable_table('s.t'); CALL cdc.enable_table('s.secured'); INSERT INTO s.t VALUES (1)")?;
    let distributor = db.distributor();
    distributor.run(
        "CREATE ROLE owner; CREATE ROLE team; CREATE ROLE member IN ROLE team; CREATE ROLE ids; CREATE ROLE partial IN ROLE ids;
         CREATE ROLE pieced IN ROLE ids; CREATE ROLE outside; CREATE ROLE revoked; CREATE ROLE bypass BYPASSRLS IN ROLE team;
         ALTER TABLE s.t OWNER TO owner; GRANT USAGE ON SCHEMA s TO owner, team, ids, revoked;
         GRANT SELECT ON s.t, s.secured TO team, outside, revoked; GRANT SELECT (id) ON s.t TO ids; GRANT SELECT (v) ON s.t TO pieced",
    )?;
    let readers = || -> Result<Vec<String>> {
        let read = |role| {
            let list = "SELECT string_agg(capture_instance, ' ' ORDER BY capture_instance) FROM cdc.capture_instances";
            Ok(format!("{role}: {}", distributor.value(&format!("SET ROLE {role}; {list}"))?))
        };
        ["owner", "member", "partial", "pieced", "outside", "revoked", "bypass", "pg_read_all_data"]
            .map(read)
            .into_iter()
            .collect()
    };

    // The grants of the moment count, and not those of the transaction's snapshot.
    let mut dropping = db.session()?;
    dropping.run(if db.is_local() { "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT" } else { "BEGIN" })?;
    distributor.run("REVOKE USAGE ON SCHEMA s FROM revoked")?;
    let before = readers()?;
    assert_eq!(before[..4], ["owner: s_t", "member: s_t", "partial: NULL", "pieced: s_t"]);
    assert_eq!(before[4..], ["outside: NULL", "revoked: NULL", "bypass: s_secured s_t", "pg_read_all_data: s_t"]);
    dropping.run("DROP SCHEMA s CASCADE; COMMIT")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(db.value("SELECT count(dropped_at) FROM cdc.capture_instances")?, "2");
    assert_eq!(readers()?, before);

    let read = "SET ROLE member; SELECT count(id) FROM cdc.get_all_changes_s_t(markers => true)";
    assert_eq!(distributor.value(read)?, "1");
    distributor.run("REVOKE team FROM member; DROP ROLE outside")?;
    assert_error(distributor.error(read)?, "42501", &["when its table was dropped"]);
    let disable = "CALL cdc.disable_table(capture_instance => 's_t')";
    assert_error(distributor.error(&format!("SET ROLE pieced; {disable}"))?, "42501", &["owner"]);
    distributor.run(&format!("SET ROLE owner; {disable}"))
}

#[test]
fn a_new_table_takes_the_name_and_the_former_history_stays_under_another() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    db.distributor().run("CREATE VIEW mine AS SELECT id FROM cdc.get_all_changes_public_t()")?;
    db.step(&format!("DROP TABLE t; {T}"))?;
    assert_eq!(captured(&db, "SELECT problem ~ 'dropped.* public.t is not captured' FROM cdc.diagnose()")?, ["t"]);

    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&db, CHANGES)?, ["2|2"]);
    assert_eq!(db.rows(&CHANGES.replace("public_t", "public_t_dropped_1"))?, ["2|1", "7|NULL"]);
    assert_error(db.distributor().error("TABLE mine")?, "22023", &["does not exist"]);
    Ok(())
}

#[test]
fn it_is_read_after_its_type_has_gone_and_after_a_restart() -> Result<()> {
    let server = server()?;
    let db =
        publisher(&server, "CREATE SCHEMA s; CREATE EXTENSION citext SCHEMA s; CREATE TABLE s.t (id int, v s.citext)")?;
    db.run("CALL cdc.enable_table('s.t', 'public_t'); INSERT INTO s.t VALUES (1, 'a')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run("DROP SCHEMA s CASCADE")?;
    assert_eq!(captured(&db, CHANGES)?, ["2|1", "7|NULL"]);

    db.run(match db.is_local() {
        true => "UPDATE cdc_internal.log_reader SET installation = 0",
        false => "UPDATE cdc_internal.publisher SET fault = 'It is staged.'",
    })?;
    db.run("CALL cdc.restart_capture()")?;
    assert_eq!(captured(&db, CHANGES)?, ["2|1", "7|NULL"]);
    assert_eq!(db.rows("SELECT problem FROM cdc.diagnose()")?, [""; 0]);
    Ok(())
}

#[test]
fn an_audit_shows_the_time_in_which_a_table_was_not_captured() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let audit = format!("SELECT operation FROM cdc.audit(since => '{}')", db.value("SELECT now()")?);
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    db.run("CALL cdc.enable_table('t', 'younger')")?;
    // The audit starts before a remote publisher has carried out the call, and that time shows as a gap.
    assert_eq!(captured(&db, &audit)?, if db.is_local() { &["insert"][..] } else { &["gap", "insert"] });
    for unseen in ["UPDATE t SET v = 'unseen'", "TRUNCATE t"] {
        ["CALL cdc.disable_table('t')", unseen, "CALL cdc.enable_table('t')"].iter().try_for_each(|sql| db.run(sql))?;
        assert_eq!(captured(&db, &audit)?, ["gap"], "{unseen}");
        assert_eq!(db.rows("SELECT operation FROM cdc.audit(since => now())")?, [""; 0]);
    }
    Ok(())
}

/// Drops the types of a captured table's columns, and then the table. It also returns a transaction from before that.
fn drop_types(server: &Server) -> Result<(Database<'_>, Session)> {
    let db = publisher(server, "CREATE SCHEMA s; CREATE EXTENSION citext; CREATE EXTENSION hstore SCHEMA s")?;
    db.run("CREATE TABLE t (id int, a citext[], b citext, c s.hstore); CALL cdc.enable_table('t')")?;
    db.run("INSERT INTO t VALUES (1, '{A}', 'B', 'c=>1'), (2, NULL, NULL, NULL)")?;
    db.run("SELECT cdc.wait_for_capture()")?;

    let mut earlier = db.distributor().session()?;
    earlier.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")?;

    db.run("ALTER TABLE t DROP a, ALTER b TYPE text; DROP EXTENSION citext")?;
    db.run("DO $$ BEGIN DROP SCHEMA s CASCADE; END $$; DROP TABLE t")?;
    db.run("SELECT cdc.wait_for_capture()").map(|()| (db, earlier))
}

#[test]
fn its_values_outlive_the_extension_of_their_type() -> Result<()> {
    let server = server()?;
    let (db, _earlier) = drop_types(&server)?;
    let read = "SELECT id, a, b, c FROM cdc.get_all_changes_public_t(markers => true) WHERE id IS NOT NULL";
    assert_eq!(captured(&db, read)?, [r#"1|{A}|B|"c"=>"1""#, "2|NULL|NULL|NULL"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn so_do_those_that_were_yet_to_be_captured() -> Result<()> {
    let server = server()?;
    let db =
        publisher(&server, "CREATE SCHEMA s; CREATE EXTENSION hstore SCHEMA s; CREATE TABLE t (id int, v s.hstore)")?;
    db.run("CALL cdc.pause_capture()")?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, 'c=>1')")?;
    db.run("DROP SCHEMA s CASCADE; INSERT INTO t VALUES (2); CALL cdc.resume_capture()")?;
    assert_eq!(captured(&db, "SELECT id, v FROM cdc.get_all_changes_public_t()")?, [r#"1|"c"=>"1""#, "2|NULL"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "the types must be dropped in the database that holds history")]
fn a_snapshot_from_before_its_types_were_dropped_is_told_to_retry() -> Result<()> {
    let server = server()?;
    let (_, mut earlier) = drop_types(&server)?;
    assert_error(earlier.error("SELECT cdc.get_all_changes('public_t')")?, "40001", &[]);
    Ok(())
}

#[test]
fn values_that_go_with_their_type_after_all_are_an_error() -> Result<()> {
    let server = Server::builder().remote(None).start()?;
    let db = publisher(&server, "CREATE ROLE app SUPERUSER; SET ROLE app; CREATE EXTENSION citext")?;
    db.run("CREATE TABLE t (id int, v citext); CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, 'a')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run("DROP OWNED BY app CASCADE")?;
    assert_error(db.error("SELECT cdc.get_all_changes('public_t')")?, "ZC001", &["lost its values", "\"v\""]);
    Ok(())
}

#[test]
fn in_another_cluster_its_grants_go_by_name() -> Result<()> {
    let (server, other) = (Server::builder().remote(None).start()?, Server::builder().remote(None).start()?);
    let db = publisher(&server, &format!("{T} CREATE ROLE gone; CREATE ROLE kept; GRANT SELECT ON t TO gone, kept"))?;
    db.run("ALTER TABLE t OWNER TO gone; CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    db.run("DROP TABLE t")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let restored = other.create_database("restored")?;
    restored.run("CREATE ROLE stranger; CREATE ROLE kept")?;
    restore(&db, &[], &restored)?;
    assert_eq!(restored.rows(&format!("SET ROLE kept; {CHANGES}"))?, ["2|1", "7|NULL"]);
    assert_error(restored.error(&format!("SET ROLE stranger; {CHANGES}"))?, "42501", &[]);
    Ok(())
}

#[test]
fn a_consumer_goes_on_without_it_and_no_stranger_takes_its_name() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (id int)"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('u')")?;
    db.run("SELECT cdc.wait_for_capture(); CALL cdc.create_consumer('c', '{public_t,public_u}')")?;
    db.run("DROP TABLE t")?;
    db.run(&format!("CALL cdc.seek_consumer('c', '{}')", db.value("SELECT cdc.wait_for_capture()")?))?;

    db.distributor().run("CREATE ROLE stranger; ALTER TABLE u OWNER TO stranger")?;
    assert_error(db.distributor().error("SET ROLE stranger; CALL cdc.enable_table('u', 'public_t')")?, "42710", &[]);
    db.run("CALL cdc.disable_table(capture_instance => 'public_t')")?;
    db.run("INSERT INTO u VALUES (1)")?;
    let window = "SELECT id FROM cdc.next_window('c'), cdc.get_all_changes_public_u(from_lsn, to_lsn)";
    assert_eq!(captured(&db, window)?, ["1"]);
    Ok(())
}
