//! What stands between a log reader and its publisher is named, with its cure.

use anyhow::Result;
use pg_cdc_tests::{Program, Role, Server};

use super::{IDS, LEFTOVERS, declare, read_once, server};
use crate::dump::pg_dump;
use crate::pooler::{PORT, start_pooler};
use crate::replica::command;
use crate::stage::{T, assert_error, assert_mentions, captured, publisher};

tag_module!(Slow, "each takes a publisher and a distributor through many steps");

#[test]
fn each_obstacle_is_named_and_leaves_nothing_on_the_publisher() -> Result<()> {
    let server = Server::builder().remote(Some(Role::Limited)).set("wal_level", "replica").start()?;
    let (db, stranger) = (server.create_database("shop")?, self::server(Role::Limited)?);
    db.run(T)?;
    let distributor = declare(&db, &db.address())?;
    let refused = |address: &str, words: &[&str]| {
        distributor.run(&format!("CALL cdc.enable_db(publisher => $${} {address}$$)", db.address()))?;
        assert_mentions(&read_once(&db, 1)?, words);
        assert_mentions(&distributor.value("SELECT last_error FROM cdc.capture_status")?, &words[..1]);
        assert_eq!(db.value(LEFTOVERS)?, "0");
        anyhow::Ok(())
    };
    refused("", &["wal_level is replica", "wal_level = logical", "restart"])?;
    db.run("ALTER SYSTEM SET wal_level = logical")?;
    server.stop().and_then(|()| server.start())?;

    let (other_root, _pooler) = (stranger.data_folder().join("server.crt"), start_pooler(&server)?);
    refused(&format!("sslrootcert={}", other_root.display()), &["certificate", "sslrootcert"])?;
    refused("host=localhost hostaddr=127.0.0.1", &["certificate", "localhost"])?;
    refused(
        "sslmode=disable channel_binding=disable",
        &["no pg_hba.conf entry", "a line of the server's pg_hba.conf"],
    )?;
    refused("passfile=/nonexistent", &["asks for a password", ".pgpass"])?;
    refused(
        &format!("host={} port={PORT} channel_binding=disable", server.folder().display()),
        &["publisher", "pooler", "own address"],
    )?;
    for (take, give, words) in [
        (
            "ALTER ROLE cdc_reader NOREPLICATION",
            "ALTER ROLE cdc_reader REPLICATION",
            ["to start ", r#"ALTER ROLE "cdc_reader" REPLICATION"#],
        ),
        (
            "REVOKE postgres FROM cdc_reader",
            "GRANT CREATE ON DATABASE shop TO cdc_reader",
            ["permission denied", "GRANT CREATE ON DATABASE"],
        ),
    ] {
        db.run(take)?;
        refused("", &words)?;
        db.run(give)?;
    }

    let (_pooler, pooled) = (start_pooler(distributor.server())?, format!("{} port={PORT}", distributor.conninfo()));
    let output = pg_cdc_tests::pgcdc()?.args(["log-reader", "--once", "-d", &pooled]).end_with(1)?;
    assert_mentions(&output, &["pooler stands before the distributor", "own address"]);

    db.run("CREATE ROLE squatter; CREATE SCHEMA cdc_internal AUTHORIZATION squatter")?;
    assert_mentions(&read_once(&db, 1)?, &["belongs to another role, squatter", "drop it"]);
    db.run("DROP SCHEMA cdc_internal; ALTER DATABASE shop SET synchronous_commit = local")?;
    let set_standbys = |names| {
        db.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"))?;
        db.wait_until(&format!("SELECT pg_reload_conf() AND current_setting('synchronous_standby_names') = '{names}'"))
    };
    set_standbys("ANY 1 (a, *)")?;
    assert_mentions(&read_once(&db, 1)?, &["commits would wait", "by their names"]);
    set_standbys("a")?;

    read_once(&db, 0)?;
    pg_dump(&db, &["--role=squatter", "-T", "t"])?;
    assert_error(
        distributor.error("CALL cdc.enable_table('t')")?,
        "0A000",
        &["does not own public.t", "GRANT postgres TO cdc_reader"],
    );
    db.run("ALTER TABLE t OWNER TO cdc_reader")?;
    read_once(&db, 0)?;
    distributor.run("CALL cdc.enable_table('t')")?;
    read_once(&db, 0)?;
    db.run("INSERT INTO t VALUES (1)")?;
    read_once(&db, 0)?;
    assert_eq!(distributor.rows(IDS)?, ["1"]);
    Ok(())
}

#[test]
fn a_publisher_serves_one_distributor_and_a_distributor_one_publisher() -> Result<()> {
    let server = server(Role::Superuser)?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    let mistaken = pg_cdc_tests::pgcdc()?.args(["status", "-d", &db.conninfo()]).end_with(1)?;
    assert_mentions(&mistaken, &["extension is not in", "its distributor"]);
    let second = server.create_database("second")?;
    let distributor = second.create_distributor()?;
    assert_mentions(&read_once(&second, 1)?, &["no remote publisher", "cdc.enable_db(publisher"]);
    let error = distributor.error("CALL cdc.enable_db(publisher => 'host=h password=hush')")?;
    assert!(!error.to_string().contains("hush"));
    assert_error(error, "22023", &["password file"]);

    declare(&second, &db.address())?;
    assert_mentions(&read_once(&second, 1)?, &["serves another distributor", "cdc.disable_db()"]);
    distributor.run("CALL cdc.disable_db()")?;
    command(&second, 1, &["log-reader", "--once"])?;
    db.run("INSERT INTO t VALUES (1)")?;
    assert_eq!(captured(&db, IDS)?, ["1"]);
    Ok(())
}

#[test]
fn a_publication_of_all_tables_is_refused_or_else_named() -> Result<()> {
    const EVERYTHING: &str = "CREATE PUBLICATION everything FOR ALL TABLES";
    const CURE: &str = "CREATE PUBLICATION everything FOR TABLES IN SCHEMA public";
    for role in [Role::Superuser, Role::Limited] {
        let server = server(role)?;
        let db = server.create_database("shop")?;
        db.run(&format!("{T} {EVERYTHING}"))?;
        let distributor = declare(&db, &db.address())?;
        assert_mentions(&read_once(&db, 1)?, &["publication everything", CURE]);
        db.run("DROP PUBLICATION everything")?;
        assert_eq!(db.value(LEFTOVERS)?, "0");

        read_once(&db, 0)?;
        distributor.run("CALL cdc.enable_table('t')")?;
        read_once(&db, 0)?;
        if db.has_event_triggers() {
            assert_error(db.error(EVERYTHING)?, "0A000", &[CURE]);
            continue;
        }
        db.run(&format!("{EVERYTHING}; INSERT INTO t VALUES (1)"))?;
        read_once(&db, 0)?;
        assert_eq!(distributor.rows(IDS)?, ["1"]);
        let advice = "SELECT advice FROM cdc.diagnose() WHERE object = 'publisher'";
        assert_mentions(&distributor.value(advice)?, &[CURE]);
        db.run(&format!("DROP PUBLICATION everything; {CURE}"))?;
        read_once(&db, 0)?;
        assert_eq!(distributor.rows(advice)?, [""; 0]);
    }
    Ok(())
}
