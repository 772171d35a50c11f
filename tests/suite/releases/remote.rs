//! A remote publisher and its distributor, as each release left them. No upgrade script reaches the publisher, so a
//! `pgcdc` that changes the objects there has to bring them up to date itself.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Database, Role, Server, wait_for};

use super::{dump, install, pack, releases, restore, update};
use crate::dump::load;
use crate::replica::command;
use crate::stage::{T, assert_mentions, captured, publisher};

const PUBLISHER: &str = "remote_publisher.sql";
const DISTRIBUTOR: &str = "distributor.sql";

pub fn server() -> Result<Server> {
    Server::builder().remote(Some(Role::Superuser)).start()
}

pub fn freeze(folder: &Path) -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t', retention => NULL)")?;
    db.run("INSERT INTO t VALUES (1); ALTER TABLE t ADD w int DEFAULT 7; INSERT INTO t VALUES (2)")?;
    db.kill_log_reader()?;
    db.distributor().run("CALL cdc.enable_db(publisher => 'dbname=publisher')")?;
    pack(&folder.join(PUBLISHER), dump(&db, &[])?)?;
    pack(&folder.join(DISTRIBUTOR), dump(&db.distributor(), &[])?)
}

/// Our objects on a publisher after a dump and a restore, which respell some expressions.
fn objects(db: &Database) -> Result<String> {
    let options = ["--schema-only", "--schema=cdc", "--schema=cdc_internal"];
    let restored = db.server().create_database("restored")?;
    load(&restored, &dump(db, &options)?)?;
    dump(&restored, &options)
}

#[test]
fn what_a_release_has_left_on_a_publisher_is_read_from_and_equals_what_is_made_today() -> Result<()> {
    let expected = objects(&publisher(&server()?, T)?)?;
    assert!(expected.contains("CREATE PROCEDURE cdc.remove_pg_cdc()"));
    for release in releases()? {
        let server = crate::stage::server()?;
        let (db, distributor) = (server.create_database("publisher")?, install(&server, "distributor", &release)?);
        restore(&db, &release.1.join(PUBLISHER))?;
        restore(&distributor, &release.1.join(DISTRIBUTOR))?;
        update(&distributor)?;
        assert_eq!(distributor.rows("SELECT id FROM cdc.get_all_changes_public_t()")?, ["1", "2"]);

        distributor.run(&format!("CALL cdc.enable_db(publisher => $${}$$)", db.conninfo()))?;
        distributor.run("CALL cdc.restart_capture()")?;
        command(&distributor, 0, &["log-reader", "--once"])?;
        db.run("INSERT INTO t VALUES (3)")?;
        command(&distributor, 0, &["log-reader", "--once"])?;
        let since = "SELECT id, w FROM cdc.get_all_changes_public_t((SELECT to_lsn + 1 FROM cdc.gaps))";
        assert_eq!(distributor.rows(since)?, ["3|7"]);
        let found = objects(&db)?;
        let difference = found.lines().zip(expected.lines()).find(|(found, expected)| found != expected);
        ensure!(found == expected, "from {}, pgcdc must make up for {difference:?}", release.0);
    }
    Ok(())
}

/// Does on a restored pair what the release's own log reader would, with the release's own functions. It leaves a slot
/// from which nothing has been read, and table `t` captured, with a trigger of ours on it.
fn start_as_release(db: &Database, role: &str) -> Result<()> {
    let (distributor, mut there) = (db.distributor(), db.session()?);
    distributor.run(&format!("CALL cdc.enable_db(publisher => $${}$$)", db.address()))?;
    distributor.run("CALL cdc.restart_capture()")?;
    let slot = distributor.value("SELECT slot_name FROM cdc_internal.publisher")?;
    let request = there.value(
        "SELECT format('%s, %L', request, jsonb_set(uses, '{0,refuses_truncate}', 'true')) FROM cdc_internal.tables",
    )?;
    for sql in [&format!("SET ROLE {role}; SET search_path = pg_catalog"), "CALL cdc_internal.clear()"] {
        there.run(sql)?;
    }
    there.run(&format!("SELECT cdc_internal.prepare('{slot}')"))?;
    let start = there.value(&format!(
        "SELECT format('%L, %L, %L', concat(system_identifier, '/1/', d.oid), lsn, cdc_internal.default_collation())
         FROM pg_create_logical_replication_slot('{slot}', 'pgoutput'), pg_control_system(), pg_database d
         WHERE datname = current_database()"
    ))?;
    distributor
        .run(&format!("SELECT cdc_internal.reader_visit('{slot}'), cdc_internal.reader_begin('{slot}', {start})"))?;
    there.run(&format!("SELECT cdc_internal.take_turn('{slot}', 'old'), cdc_internal.poll(false)"))?;
    there.run(&format!("SELECT cdc_internal.carry_out('old', 'public.t'::regclass, {request})"))
}

#[test]
fn a_publisher_is_upgraded_beside_its_application_and_leaves_no_gap() -> Result<()> {
    let first = releases()?.into_iter().min().context("no release is kept")?;
    for (role, name) in [(Role::Superuser, "postgres"), (Role::Limited, "cdc_reader")] {
        let server = Server::builder().remote(Some(role)).start()?;
        let db = server.create_database("publisher")?;
        let distributor = install(db.distributor().server(), db.name(), &first)?;
        restore(&db, &first.1.join(PUBLISHER))?;
        restore(&distributor, &first.1.join(DISTRIBUTOR))?;
        update(&distributor)?;
        if role == Role::Limited {
            db.run(
                "DROP EVENT TRIGGER pg_cdc_ddl, pg_cdc_rewrite, pg_cdc_index; REASSIGN OWNED BY postgres TO cdc_reader",
            )?;
        }
        start_as_release(&db, name)?;
        db.run("CREATE VIEW why AS SELECT cdc.set_context('7')::text; INSERT INTO t VALUES (3)")?;
        // Without event triggers, a change is followed only from a report that has been read, and none has.
        if db.has_event_triggers() {
            db.run("ALTER TABLE t ADD x int DEFAULT 8")?;
        }
        db.run("INSERT INTO t VALUES (4)")?;
        assert_eq!(db.value("SELECT tgname FROM pg_trigger WHERE tgrelid = 't'::regclass")?, "pg_cdc_refuse_truncate");

        // A dump's locks put the upgrade off. The application's open transaction does not.
        let (mut dumping, mut application) = (db.session()?, db.session()?);
        dumping.run("BEGIN; LOCK cdc_internal.service IN ACCESS SHARE MODE")?;
        assert_mentions(&command(&db, 1, &["log-reader", "--once"])?, &["could not upgrade", "pg_dump"]);
        dumping.run("COMMIT")?;
        application.run("BEGIN; TABLE why; INSERT INTO t VALUES (5)")?;
        db.start_log_reader()?;
        db.session_without_relay().and_then(|mut there| {
            wait_for("the upgrade", || Ok(there.value("SELECT format > 1 FROM cdc_internal.service")? == "t"))
        })?;
        application.run("TABLE why; COMMIT")?;
        db.run("SELECT cdc.wait_for_capture(); ALTER TABLE t RENAME v TO u; INSERT INTO t VALUES (6)")?;

        // The one gap is that of the restore.
        let gaps = captured(&db, "SELECT * FROM cdc.gaps")?;
        assert_eq!(gaps.len(), 1, "as {name}: {gaps:?}");
        let since = "SELECT id FROM cdc.get_all_changes_public_t((SELECT to_lsn + 1 FROM cdc.gaps))";
        assert_eq!(db.rows(since)?, ["3", "4", "5", "6"]);
        assert_eq!(distributor.rows("SELECT new_row->'id', context FROM cdc.audit() WHERE context = '7'")?, ["5|7"]);
        assert_eq!(distributor.rows("SELECT problem FROM cdc.diagnose() WHERE severity = 'error'")?, [""; 0]);

        // Once the slot is past the upgrade, the log reader takes up the publication that came with it.
        let reads_parents = "SELECT query ~ 'pg_cdc_parents' FROM pg_stat_activity WHERE backend_type = 'walsender'";
        db.wait_until(&format!("CHECKPOINT; {reads_parents}"))?;
        db.run("INSERT INTO t VALUES (7)")?;
        assert_eq!(captured(&db, since)?, ["3", "4", "5", "6", "7"]);
        db.run("DROP VIEW why")?;
        db.run("CALL cdc.disable_db()")?;
        assert_eq!(db.value("SELECT count(*), to_regnamespace('cdc') FROM pg_publication")?, "0|NULL");
    }
    Ok(())
}
