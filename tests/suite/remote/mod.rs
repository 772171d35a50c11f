//! A publisher that does not have the extension. `make test-all` also runs the other suites on one.

mod faults;
mod following;
mod partitions;
mod refusals;
mod skipped_triggers;
mod versions;

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Program, Role, Server};

use crate::replica::{Replica, command};
use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher};

tag_module!(NotRemote, "they choose their own kind of publisher");

const IDS: &str = "SELECT id FROM cdc.get_all_changes_public_t()";

/// What is ours on a publisher: slots, publications, schemas, event triggers and replica identities.
const LEFTOVERS: &str = "
    SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)
           + (SELECT count(*) FROM pg_namespace WHERE nspname ~ '^cdc') + (SELECT count(*) FROM pg_event_trigger)
           + (SELECT count(*) FROM pg_class WHERE relreplident = 'f')";

fn server(role: Role) -> Result<Server> {
    Server::builder().remote(Some(role)).start()
}

/// The distributor of `db`, on which no log reader has run.
fn declare<'s>(db: &Database<'s>, address: &str) -> Result<Database<'s>> {
    let distributor = db.create_distributor()?;
    distributor.run(&format!("CALL cdc.enable_db(publisher => $${address}$$)")).map(|()| distributor)
}

fn read_once(db: &Database, status: i32) -> Result<String> {
    command(db, status, &["log-reader", "--once"])
}

/// Runs each of `steps` while no log reader looks, and returns the tables that then have a marker.
fn marked_by(db: &Database, steps: &[&str]) -> Result<Vec<String>> {
    let start = db.value("SELECT cdc.wait_for_capture()")?;
    db.kill_log_reader()?;
    let mut there = db.session_without_relay()?;
    steps.iter().try_for_each(|step| there.run(step))?;
    db.start_log_reader()?;
    captured(
        db,
        &format!("SELECT DISTINCT table_name FROM cdc.audit() WHERE operation = 'rewrite' AND lsn > '{start}'"),
    )
}

#[test]
#[tag(MainPath, "every user of a remote publisher depends on it")]
fn history_and_a_subscriber_are_fed_by_single_runs_and_nothing_is_left() -> Result<()> {
    for role in [Role::Superuser, Role::Limited] {
        let server = server(role)?;
        let (db, subscriber) = (server.create_database("shop")?, server.create_database("reports")?);
        db.run("CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE t (id serial PRIMARY KEY, m mood); INSERT INTO t DEFAULT VALUES")?;
        // Those builds do not relocate, so all their servers share our files.
        let has_files = [16, 17].contains(&server.major_version());
        assert!(has_files || db.rows("SELECT FROM pg_available_extensions WHERE name = 'pg_cdc'")?.is_empty());
        let distributor = declare(&db, &db.address())?;
        assert_error(distributor.error("CALL cdc.enable_table('t')")?, "42P01", &[]);
        assert_mentions(&read_once(&db, 0)?, &[if role == Role::Limited { "without event" } else { "with event" }]);

        distributor.run("CALL cdc.enable_table('t'); CALL cdc.create_publication('p', '{t}')")?;
        db.subscribe("s", "p", &subscriber)?;
        assert_error(distributor.error("SELECT cdc.wait_for_capture('0.1 s')")?, "57014", &["pgcdc log-reader"]);
        Agent::once(&db)?;
        db.run("SELECT cdc.set_context('7'); INSERT INTO t (m) VALUES ('glad')")?;
        db.run("ALTER TABLE t ADD n int DEFAULT 5; UPDATE t SET n = 6 WHERE id = 1")?;
        distributor.run("SELECT cdc.post_tracer_token('p')")?;
        assert_mentions(
            &command(&db, 1, &["status", "--check"])?,
            &["ERROR in the log leg", "No log reader", "kept on the publisher"],
        );
        read_once(&db, 0)?;
        assert_eq!(
            distributor.rows("SELECT operation, new_row, context FROM cdc.audit()")?,
            [r#"insert|{"m": "glad", "id": 2}|7"#, r#"update|{"m": null, "n": 6, "id": 1}|NULL"#]
        );
        assert_error(distributor.error("SELECT cdc.get_rows_as_of_public_t(now())")?, "0A000", &["remote"]);

        assert_mentions(&command(&db, 0, &["validate", "--subscription", "s"])?, &["All 2 rows"]);
        command(&db, 0, &["cutover", "--subscription", "s"])?;
        db.ensure_equal(&subscriber, &["t"])?;
        assert_eq!(subscriber.value("INSERT INTO t DEFAULT VALUES RETURNING id")?, "3");
        assert_eq!(distributor.value("SELECT total_latency > '0' FROM cdc.tracer_tokens")?, "t");

        let psql = distributor.server().client("psql").args(["-Xc", "CALL cdc.disable_db()", "shop"]).end_with(0)?;
        assert_mentions(&psql, &["slot pg_cdc_", "log-reader --once", "cdc.remove_pg_cdc()"]);
        read_once(&db, 0)?;
        assert_eq!((db.value(LEFTOVERS)?, distributor.value("SELECT to_regclass('t')")?), ("0".into(), "NULL".into()));
        distributor.run("DROP EXTENSION pg_cdc")?;
    }
    Ok(())
}

#[test]
fn a_running_log_reader_carries_out_calls_lets_the_slot_move_and_ends_with_disabling() -> Result<()> {
    let server = server(Role::Limited)?;
    let pair = Pair::new(&server, T)?;
    let (db, _agent) = (&pair.publisher, Agent::start(&pair.publisher, &[])?);
    db.run("INSERT INTO t VALUES (1); CREATE TABLE other (i int)")?;
    pair.catch_up()?;
    assert_mentions(&command(db, 0, &["status", "--check"])?, &["log reader", "running", "All is well."]);

    for (place, sql) in
        [(db, "INSERT INTO other VALUES (1)"), (&server.database("postgres"), "CREATE TABLE elsewhere ()")]
    {
        let written = place.value(&format!("{sql}; SELECT pg_current_wal_insert_lsn()"))?;
        db.wait_until(&format!("CHECKPOINT; SELECT restart_lsn > '{written}' FROM pg_replication_slots"))?;
    }
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.value(LEFTOVERS)?, "0");
    Ok(())
}

#[test]
fn what_an_unreachable_publisher_is_left_with_is_named_and_can_be_dropped_there() -> Result<()> {
    let server = server(Role::Limited)?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    let slot = db.value("SELECT slot_name FROM pg_replication_slots")?;
    server.stop()?;
    let distributor = db.distributor();
    let psql = distributor.server().client("psql").args(["-Xc", "CALL cdc.disable_db()", db.name()]).end_with(0)?;
    assert_mentions(&psql, &["WARNING", &slot, "CALL cdc.remove_pg_cdc()"]);
    assert_mentions(&distributor.value("SELECT problem FROM cdc.diagnose() WHERE severity = 'error'")?, &[&slot]);

    db.kill_log_reader()?;
    server.start()?;
    server.client("psql").args(["-Xc", "CALL cdc.remove_pg_cdc()", &db.address()]).succeed()?;
    assert_eq!(db.value(LEFTOVERS)?, "0");
    read_once(&db, 0)?;
    assert_eq!(distributor.rows("SELECT FROM cdc.diagnose() WHERE severity = 'error'")?, [""; 0]);
    Ok(())
}

#[test]
fn a_publisher_that_is_gone_for_good_can_be_forgotten() -> Result<()> {
    let server = server(Role::Limited)?;
    let distributor = publisher(&server, T)?.distributor();
    server.stop()?;
    distributor.run("CALL cdc.disable_db()")?;
    let advice = "SELECT advice FROM cdc.diagnose() WHERE severity = 'error'";
    assert_mentions(&distributor.value(advice)?, &["CALL cdc.forget_publishers()"]);
    assert_error(distributor.error("CREATE ROLE plain; SET ROLE plain; CALL cdc.forget_publishers()")?, "42501", &[]);
    distributor.run("CALL cdc.forget_publishers()")?;
    assert_eq!(distributor.rows(advice)?, [""; 0]);
    distributor.run("DROP EXTENSION pg_cdc")
}

#[test]
fn a_call_waits_for_an_open_writer_and_holds_up_no_other_table() -> Result<()> {
    let server = server(Role::Superuser)?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (i int)"))?;
    db.run("CALL cdc.enable_table('u')")?;
    let (mut writer, distributor) = (db.session()?, db.distributor());
    writer.run("BEGIN; INSERT INTO t VALUES (1)")?;
    distributor.run("CALL cdc.enable_table('t')")?;
    db.wait_until("SELECT problem ~ 'lock' FROM cdc.diagnose()")?;
    assert_error(db.error("SELECT cdc.get_min_lsn('public_t')")?, "55000", &["yet to start", "cdc.wait_for_capture()"]);
    assert_eq!(db.value("SELECT min_lsn FROM cdc.capture_instances WHERE capture_instance = 'public_t'")?, "NULL");
    db.run("INSERT INTO t VALUES (2); INSERT INTO u VALUES (1)")?;
    db.wait_until("SELECT count(*) = 1 FROM cdc.get_all_changes_public_u()")?;
    assert_error(distributor.error("SELECT cdc.wait_for_capture('0.1 s')")?, "57014", &["public.t"]);

    writer.run("COMMIT; SELECT cdc.wait_for_capture(); INSERT INTO t VALUES (3)")?;
    assert_eq!(captured(&db, IDS)?, ["3"]);
    Ok(())
}

#[test]
fn rights_are_those_on_the_shadows_which_take_no_rows_and_no_code() -> Result<()> {
    let server = server(Role::Superuser)?;
    let replica =
        Replica::of_schema(&server, &format!("{T} CREATE ROLE owner; CREATE ROLE analyst; GRANT ALL ON t TO analyst"))?;
    let (db, distributor) = (&replica.publisher, replica.publisher.distributor());
    assert_error(distributor.error("SET ROLE owner; CALL cdc.enable_table('t')")?, "42501", &["owner"]);
    distributor.run("ALTER TABLE t OWNER TO owner")?;
    db.run("SET ROLE owner; CALL cdc.enable_table('t'); RESET ROLE; INSERT INTO t VALUES (1)")?;
    let read = format!("SET ROLE analyst; {IDS}");
    assert_error(db.error(&read)?, "42501", &[]);
    distributor.run("GRANT SELECT ON t TO analyst")?;
    assert_eq!(captured(db, &read)?, ["1"]);
    db.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY")?;
    assert_error(db.error(&read)?, "42501", &["row"]);

    assert_error(distributor.error("INSERT INTO t VALUES (2)")?, "23514", &["on the publisher"]);
    for ddl in [
        "ALTER TABLE t ADD CHECK (id > 0)",
        "CREATE INDEX ON t (v)",
        "ALTER TABLE t ADD w int",
        "ALTER TABLE t DISABLE ROW LEVEL SECURITY",
        "DROP TABLE t",
    ] {
        assert_error(distributor.error(ddl)?, "0A000", &["shadow", "on the publisher"]);
    }
    // Nor does anyone on the publisher get a word into the stream.
    let forge = "GRANT pg_write_all_data TO analyst; SET ROLE analyst; INSERT INTO cdc_internal.control (kind, subject) VALUES ('report', '')";
    for sql in [forge, "SET ROLE analyst; SELECT cdc_internal.send('report', '', '{}')"] {
        let refusal = db.session()?.0.batch_execute(sql).expect_err("it was let through");
        assert_eq!(refusal.code().map(|code| code.code()), Some("42501"));
    }
    Ok(())
}
