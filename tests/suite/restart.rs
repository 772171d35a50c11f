//! What is lost is a gap that `diagnose()` explains and `restart_capture()` ends.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Program, Role, Server, wait_for};

use crate::dump::restore;
use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

tag_module!(NotRemote, "they lose the local slot, or copy tables and history together; see remote::faults");

const IDS: &str = "SELECT id FROM cdc.get_all_changes_public_t";
const FINDINGS: &str = "SELECT * FROM cdc.diagnose()";

/// Restarts after a loss that followed `before`, and checks all that a user then meets.
fn restart(db: &Database, before: &str, cause: &str) -> Result<()> {
    assert_eq!(db.value("SELECT state FROM cdc.capture_status")?, "needs restart");
    assert_mentions(&db.rows(FINDINGS)?.concat(), &["error|log|", cause, "cdc.restart_capture()"]);
    assert_error(db.error("SELECT cdc.next_window('c')")?, "55000", &[cause]);
    assert_eq!(db.rows("SELECT operation FROM cdc.audit(since => now())")?, ["gap"]);
    assert_error(db.error("BEGIN; CALL cdc.restart_capture()")?, "25001", &[]);
    db.run("CALL cdc.restart_capture()")?;
    db.run("INSERT INTO t (id) VALUES (100)")?;

    let end =
        db.value(&format!("SELECT to_lsn FROM cdc.gaps WHERE from_lsn - 1 = '{before}' AND reason ~ '{cause}'"))?;
    assert_eq!(captured(db, &format!("{IDS}(cdc.increment_lsn('{end}'))"))?, ["100"]);
    assert_eq!(db.rows(&format!("{IDS}(to_lsn => '{before}')"))?, ["1"]);
    assert_error(db.error(&format!("{IDS}()"))?, "ZC001", &["gap", cause]);
    assert_error(db.error(&format!("SELECT cdc.get_rows_as_of_public_t('{before}')"))?, "ZC001", &["gap"]);
    assert_eq!(db.rows("SELECT operation FROM cdc.audit()")?, ["insert", "gap", "insert"]);
    let reloaded = "(SELECT id FROM cdc.next_window('c'), cdc.get_rows_as_of_public_t(to_lsn) WHERE reload <> '{}')";
    assert_eq!(db.digest(reloaded)?, db.digest("(SELECT id FROM t)")?);
    assert_eq!(db.rows(&format!("{FINDINGS} WHERE object <> 'subscription s'"))?, [""; 0]);
    Ok(())
}

/// Captures one row, and gives a consumer that has it.
fn start(db: &Database) -> Result<String> {
    db.run("CALL cdc.enable_table('t', if_not_exists => true); INSERT INTO t (id) VALUES (1)")?;
    let end = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("CALL cdc.create_consumer('c', '{public_t}', cdc.get_max_lsn() + 1)")?;
    Ok(end)
}

fn pause(db: &Database) -> Result<()> {
    db.run("CALL cdc.pause_capture()")?;
    db.wait_until("SELECT NOT active FROM pg_replication_slots")
}

#[test]
fn after_a_dropped_slot_capture_goes_on_and_subscriptions_have_expired() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    let before = start(db)?;
    pair.deliver()?;
    pause(db)?;
    db.run("INSERT INTO t VALUES (2); SELECT pg_drop_replication_slot(cdc_internal.slot_name())")?;
    restart(db, &before, "dropped")?;
    assert_eq!(pair.status("state")?, "expired");
    assert_mentions(&pair.fail()?, &["expired", "cdc.reinitialize_subscription('s')"]);

    db.run("CALL cdc.reinitialize_subscription('s')")?;
    pair.deliver()?;
    db.run("DELETE FROM t WHERE id = 2")?;
    pair.deliver()
}

#[test]
fn wal_that_is_held_back_is_reported_before_and_after_it_is_lost() -> Result<()> {
    let server = Server::builder()
        .set("max_slot_wal_keep_size", "80MB")
        .set("max_wal_size", "32MB")
        .set("min_wal_size", "32MB")
        .start()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE noise ()"))?;
    let before = start(&db)?;
    pause(&db)?;
    let fill =
        |segments| (0..segments).try_for_each(|_| db.run("INSERT INTO noise DEFAULT VALUES; SELECT pg_switch_wal()"));
    fill(3)?;
    assert_mentions(&db.rows(FINDINGS)?.concat(), &["paused", "resume_capture", "holds back", "It is lost after"]);
    fill(5)?;
    db.run("CHECKPOINT")?;
    restart(&db, &before, "max_slot_wal_keep_size")
}

#[test]
fn columns_that_are_renamed_in_a_restored_copy_keep_their_roles() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE TABLE t (gone int, id int PRIMARY KEY, ssn text); ALTER TABLE t DROP gone")?;
    db.run("CALL cdc.enable_table('t', excluded_columns => '{ssn}')")?;
    let restored = server.create_database("restored")?;
    restore(&db, &[], &restored)?;
    restored.run("ALTER TABLE t RENAME id TO number; ALTER TABLE t RENAME ssn TO tax_id")?;
    restored.run("CALL cdc.restart_capture()")?;
    assert_eq!(restored.value("SELECT key_columns, captured_columns FROM cdc.capture_instances")?, "{number}|{number}");
    Ok(())
}

#[test]
#[tag(Slow, "it restores four dumps")]
fn a_table_that_loses_its_key_in_a_copy_can_still_be_updated() -> Result<()> {
    for role in [None, Some(Role::Superuser)] {
        let server = Server::builder().remote(role).start()?;
        let db = publisher(&server, &format!("{T} CREATE TABLE u (id int PRIMARY KEY); INSERT INTO t VALUES (1)"))?;
        db.run("CALL cdc.create_publication('p', '{t,u}')")?;
        let copy = server.create_database("copy")?;
        restore(&db, &[], &copy)?;
        copy.run("ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET v = 'a'")?;
        assert_eq!(copy.rows("SELECT tablename FROM pg_publication_tables WHERE schemaname = 'public'")?, ["u"]);
        let bare = server.create_database("bare")?;
        restore(&db, &["--schema-only"], &bare)?;
        bare.run("INSERT INTO t VALUES (1); ALTER TABLE t DROP id; UPDATE t SET v = 'a'")?;
        if role.is_none() {
            copy.run("CALL cdc.restart_capture()")?;
            let subscriber = server.create_database("subscriber")?;
            copy.subscribe("s", "p", &subscriber)?;
            Agent::once(&copy)?;
            copy.run("UPDATE t SET v = 'b'").and_then(|()| Agent::once(&copy))?;
            copy.ensure_equal(&subscriber, &["t"])?;
        }
    }
    Ok(())
}

#[test]
fn a_users_publication_of_our_name_keeps_such_a_table() -> Result<()> {
    let server = server()?;
    let db = server.create_database("other")?;
    db.run(&format!("{T} CREATE PUBLICATION pg_cdc FOR TABLE t; CREATE EXTENSION pg_cdc; ALTER TABLE t DROP id"))?;
    assert_eq!(db.rows("SELECT tablename FROM pg_publication_tables")?, ["t"]);
    Ok(())
}

#[test]
#[tag(Slow, "it dumps, restores and copies 40 tables")]
fn a_parallel_restore_goes_on_too() -> Result<()> {
    let server = server()?;
    let tables: String =
        (0..40).map(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY); INSERT INTO t{n} VALUES (0);")).collect();
    let Pair { publisher: db, subscriber, .. } =
        Pair::between(publisher(&server, &tables)?, server.create_database("subscriber")?, false)?;
    db.run("CALL cdc.enable_table('t1'); DELETE FROM t1; SELECT cdc.post_tracer_token('p')")
        .and_then(|()| Agent::once(&db))?;
    let (copy, dump) = (server.create_database("copy")?, tempfile::NamedTempFile::new()?);
    server.client("pg_dump").args(["-Fc", db.name(), "-f"]).arg(dump.path()).succeed()?;
    server.client("pg_restore").args(["-j4", "-d", copy.name()]).arg(dump.path()).succeed()?;
    assert_eq!(copy.rows("SELECT id FROM cdc.get_all_changes_public_t1()")?, ["0"]);
    copy.run("CALL cdc.restart_capture()")?;
    for database in [&db, &copy] {
        assert_eq!(database.value("SELECT bool_and(tgenabled <> 'D') FROM pg_trigger")?, "t");
    }
    copy.run("CALL cdc.take_over_subscriber('s')").and_then(|()| Agent::once(&copy))?;
    copy.run("UPDATE t0 SET id = 1; DELETE FROM t39").and_then(|()| Agent::once(&copy))?;
    copy.ensure_equal(&subscriber, &["t0", "t1", "t39"])
}

#[test]
fn a_dump_of_the_schema_alone_is_enabled_afresh() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (id int PRIMARY KEY, v text); CREATE TABLE w (i int)"))?;
    db.run("CALL cdc.enable_schema('public'); CREATE VIEW feed AS SELECT id FROM cdc.get_all_changes_public_t('0/1', '0/0')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let copy = server.create_database("copy")?;
    restore(&db, &["--schema-only", "--no-publications"], &copy)?;
    copy.enable()?;
    copy.run("CALL cdc.enable_table('u')")?;
    assert_error(copy.error("TABLE feed")?, "22023", &["does not exist"]);
    copy.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    assert_eq!(captured(&copy, &format!("TABLE feed UNION ALL {IDS}()"))?, ["1"]);
    copy.run("DROP VIEW feed; DROP TABLE t, u")?;
    copy.run("CALL cdc.disable_db()")?;
    copy.run("DROP EXTENSION pg_cdc")
}

#[test]
fn a_dump_goes_on_in_another_cluster_with_its_columns_renumbered() -> Result<()> {
    let (server, elsewhere) = (server()?, server()?);
    let db = publisher(
        &server,
        "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (gone int, id int PRIMARY KEY, e e DEFAULT 'a'); ALTER TABLE t DROP gone",
    )?;
    (0..3).try_for_each(|_| db.run("COMMENT ON TABLE t IS 'higher LSNs'; SELECT pg_switch_wal()"))?;
    db.run("CREATE EXTENSION pg_cdc_sqlserver")?;
    let before = start(&db)?;
    let restored = elsewhere.create_database("restored")?;
    restore(&db, &[], &restored)?;

    restored.run("ALTER TABLE t ADD later int DEFAULT 5")?;
    restart(&restored, &before, "restored")?;
    assert_eq!(restored.value("SELECT id, e, later FROM cdc.get_all_changes_public_t(cdc.get_max_lsn())")?, "100|a|5");

    // A position that a reader kept from the original lies in the copy's gap.
    db.run("INSERT INTO t VALUES (2)")?;
    let kept = db.value("SELECT cdc.wait_for_capture() + 1")?;
    assert_error(restored.error(&format!("{IDS}('{kept}')"))?, "ZC001", &["gap"]);
    Ok(())
}

#[test]
fn a_restart_that_is_interrupted_is_finished_by_the_next() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let before = start(&db)?;
    pause(&db)?;
    db.run("SELECT pg_drop_replication_slot(cdc_internal.slot_name())")?;
    let mut writer = db.session()?;
    writer.run("BEGIN; CREATE TABLE elsewhere ()")?;
    std::thread::scope(|scope| {
        let restarting = scope.spawn(|| db.error("CALL cdc.restart_capture()"));
        db.wait_until("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query ~ '^CALL' AND wait_event = 'transactionid'")?;
        restarting.join().expect("the restart panicked")
    })?;
    writer.run("COMMIT")?;
    assert_mentions(&db.rows(FINDINGS)?.concat(), &["has not finished"]);
    db.run("CALL cdc.restart_capture()")?;
    assert_eq!(db.value("SELECT from_lsn - 1, to_lsn IS NOT NULL FROM cdc.gaps")?, format!("{before}|t"));
    Ok(())
}

#[test]
fn an_instance_that_has_stopped_is_restarted_alone() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE other (i int)"))?;
    db.run("CALL cdc.enable_table('other')")?;
    start(&db)?;
    db.run("ALTER EVENT TRIGGER pg_cdc_ddl DISABLE; ALTER TABLE t ADD w int, REPLICA IDENTITY DEFAULT; INSERT INTO t VALUES (2)")?;
    assert_eq!(
        captured(&db, "SELECT object FROM cdc.diagnose()")?,
        ["event trigger pg_cdc_ddl", "capture instance public_t"]
    );
    assert_error(db.error("SELECT cdc.next_window('c')")?, "ZC001", &["restart_capture"]);

    db.run("ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS; INSERT INTO other VALUES (1)")?;
    db.run("CALL cdc.restart_capture()")?;
    db.run("CALL cdc.restart_capture()")?;
    db.run("UPDATE t SET w = 5 WHERE id = 2")?;
    assert_eq!(captured(&db, "SELECT id, w FROM cdc.gaps g, cdc.get_all_changes_public_t(g.to_lsn + 1)")?, ["2|5"]);
    assert_eq!(db.rows("SELECT i FROM cdc.get_all_changes_public_other()")?, ["1"]);
    assert_eq!(db.value("SELECT reload FROM cdc.next_window('c')")?, "{public_t}");
    Ok(())
}

#[test]
fn a_log_reader_that_lags_is_reported_with_what_it_waits_for() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    start(&db)?;
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(db.value("SELECT state, lag FROM cdc.capture_status")?, "running|00:00:00");
    let mut blocker = db.session()?;
    let pid = blocker.value("BEGIN; LOCK cdc_internal.changes_1 IN SHARE MODE; SELECT pg_backend_pid()")?;
    db.run("INSERT INTO t VALUES (2)")?;
    wait_for("the finding", || Ok(!db.rows(FINDINGS)?.is_empty()))?;
    assert_mentions(&db.value(FINDINGS)?, &["warning|queue|log reader", "behind", &format!("process {pid}")]);
    Ok(())
}

#[test]
fn a_published_schema_is_found_by_its_name_in_a_restored_copy() -> Result<()> {
    let server = server()?;
    let (db, restored) =
        (publisher(&server, "CREATE SCHEMA shop; CREATE TABLE shop.t (id int)")?, server.create_database("restored")?);
    db.run("CALL cdc.create_publication('p', schemas => '{shop}')")?;
    restore(&db, &[], &restored)?;
    restored.run("CREATE TABLE shop.early (id int)")?;
    restored.run("CALL cdc.restart_capture()")?;
    restored.run("ALTER SCHEMA shop RENAME TO store; CREATE TABLE store.late (id int)")?;
    assert_eq!(restored.value("SELECT schemas, articles FROM cdc.publications")?, "{store}|3");
    Ok(())
}
