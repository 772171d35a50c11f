//! The agent at work: its modes, its errors, and the queue behind it.

mod own_rules;

use anyhow::Result;
use nix::sys::signal::Signal;
use pg_cdc_tests::{Agent, Server, apply_mode, pgcdc, wait_for};

use crate::stage::{Pair, T, assert_mentions, publisher, server};

tag_module!(MainPath, "every user depends on them");

/// Not segments, since a batch may end inside a transaction.
const QUEUED: &str = "SELECT count(DISTINCT last_lsn) FROM cdc_internal.queue WHERE segment IS NOT NULL";

#[test]
fn one_agent_pushes_to_subscriptions_as_they_come_and_go() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE u (i int)"))?;
    let (both, one) = (server.create_database("both")?, server.create_database("one")?);
    let agent = Agent::start(&db, &[])?;
    db.run("CALL cdc.create_publication('both', '{t,u}'); CALL cdc.create_publication('one', '{u}')")?;
    db.subscribe("both", "both", &both)?;
    db.subscribe("one", "one", &one)?;
    db.wait_until("SELECT bool_and(state = 'streaming') FROM cdc.subscription_status")?;

    db.run("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")?;
    both.wait_until("SELECT count(*) = 1 FROM t, u")?;
    one.wait_until("SELECT count(*) = 1 FROM u")?;
    assert_eq!(one.value("SELECT to_regclass('t')")?, "NULL");

    db.run("CALL cdc.drop_subscription('one'); CALL cdc.drop_publication('one'); INSERT INTO u VALUES (2)")?;
    both.wait_until("SELECT count(*) = 2 FROM u")?;
    db.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = 'one'")?;
    assert_eq!(one.rows("TABLE u")?, ["1"]);
    db.wait_until("SELECT count(DISTINCT publication_id) = 1 FROM cdc_internal.queue")?;

    agent.signal(Signal::SIGTERM)?;
    assert!(agent.finish()?.0.success());
    Ok(())
}

#[test]
fn a_pull_agent_takes_its_connections_as_psql_does() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    let (branch, other) = (server.create_database("branch")?, server.create_database("other")?);
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    db.run(&format!("CALL cdc.create_subscription('s', 'p', apply_mode => '{}')", apply_mode()))?;
    assert_mentions(&crate::replica::command(&db, 1, &["agent", "--once"])?, &["has an address", "--subscriber"]);

    let run = |arguments: &[&str]| {
        let mut agent = pgcdc()?;
        agent.env("PGHOST", server.folder()).env("PGUSER", "postgres").env("PGDATABASE", "publisher");
        agent.env("PGPORT", server.port().to_string());
        if !db.is_local() && !arguments.contains(&"-d") {
            agent.args(["-d", &db.distributor().conninfo()]);
        }
        let output = agent.args(["agent", "--once"]).args(arguments).output()?;
        anyhow::Ok((output.status.code(), String::from_utf8(output.stderr)?))
    };
    assert_eq!(run(&["--subscription", "s", "--subscriber", "postgresql:///branch"])?.0, Some(0));
    db.ensure_equal(&branch, &["t"])?;

    for (arguments, status, cause) in [
        (&["--subscription", "s"][..], 1, "--subscriber"),
        (&["--subscription", "nope"], 1, "\"nope\" does not exist"),
        (&["--subscription", "s", "--subscriber", other.name()], 1, "no record of it"),
        (&["-d", "branch"], 1, "extension is not in"),
        (&["--subscriber", "branch"], 2, "--subscription"),
        (&["-d", "nonsense=1"], 2, "nonsense"),
    ] {
        let (code, log) = run(arguments)?;
        assert_eq!(code, Some(status), "{log}");
        assert_mentions(&log, &[cause]);
    }
    Ok(())
}

#[test]
fn an_unreachable_subscriber_is_named_and_tried_again() -> Result<()> {
    let (server, away) = (server()?, Server::builder().without_pg_cdc().create()?);
    let pair = Pair::between(publisher(&server, T)?, away.database("postgres"), false)?;
    assert_mentions(&pair.fail()?, &["subscriber", &away.folder().to_string_lossy(), "HINT"]);
    assert_eq!(pair.status("state, error_sqlstate, error_hint IS NOT NULL")?, "retrying|08001|t");

    let _agent = Agent::start(&pair.publisher, &[])?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    away.start()?;
    pair.catch_up()?;
    assert_eq!(pair.status("error_message")?, "NULL");
    Ok(())
}

#[test]
fn a_subscription_stops_at_the_very_transaction_that_fails() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (1, 'a')"))?;
    let db = &pair.publisher;
    pair.deliver()?;

    for (round, (edit, statement, error, repair)) in (1..).zip([
        (
            "DELETE FROM t WHERE id = 1",
            "UPDATE t SET v = 'b' WHERE id = 1",
            "P0002|public.t|(id)=(1)",
            "INSERT INTO t VALUES (1)",
        ),
        (
            "INSERT INTO t VALUES (50)",
            "INSERT INTO t SELECT generate_series(2, 99)",
            "23505|public.t|(id)=(50)",
            "DELETE FROM t WHERE id = 50",
        ),
    ]) {
        pair.subscriber.run(edit)?;
        let (before, with, after) = (-10 * round, -10 * round - 1, -10 * round - 2);
        db.run("CALL cdc.pause_capture()")?;
        db.run(&format!("INSERT INTO t VALUES ({before})"))?;
        db.run(&format!("INSERT INTO t VALUES ({with}); {statement}"))?;
        db.run(&format!("INSERT INTO t VALUES ({after})"))?;
        db.run("CALL cdc.resume_capture()")?;

        assert_mentions(&pair.fail()?, &["stopped", "HINT"]);
        let lsn =
            |id| db.value(&format!(r#"SELECT "__$start_lsn" FROM cdc.get_all_changes_public_t() WHERE id = {id}"#));
        assert_eq!(
            pair.status("state, applied_lsn, error_lsn, oldest_pending_lsn, pending_transactions, error_sqlstate, error_table, error_key")?,
            format!("stopped|{}|{1}|{1}|2|{error}", lsn(before)?, lsn(with)?)
        );
        assert_eq!(pair.subscriber.value("SELECT min(id) FROM t")?, before.to_string());
        pair.subscriber.run(repair)?;
        pair.deliver()?;
    }
    Ok(())
}

#[test]
fn a_stopped_subscription_holds_up_no_other() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let broken = server.create_database("broken")?;
    pair.publisher.subscribe("broken", "p", &broken)?;
    pair.deliver()?;
    broken.run("DROP TABLE t")?;

    let _agent = Agent::start(&pair.publisher, &[])?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    pair.publisher
        .wait_until("SELECT error_sqlstate = '42P01' FROM cdc.subscription_status WHERE subscription = 'broken'")?;
    pair.publisher.run("INSERT INTO t VALUES (2)")?;
    pair.subscriber.wait_until("SELECT count(*) = 2 FROM t")
}

#[test]
fn the_queue_is_kept_for_the_slowest_subscriber_and_no_longer() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let (db, slow) = (&pair.publisher, server.create_database("slow")?);
    db.subscribe("slow", "p", &slow)?;
    pair.deliver()?;
    for id in 1..=3 {
        db.run(&format!("INSERT INTO t VALUES ({id}), (-{id})"))?;
        assert!(Agent::start(db, &["--once", "--subscription", "s"])?.finish()?.0.success());
    }
    let pending =
        "SELECT subscription, pending_transactions, pending_commands, lag > '0', oldest_pending_lsn > applied_lsn
                   FROM cdc.subscription_status";
    assert_eq!(db.rows(pending)?, ["s|0|0|f|NULL", "slow|3|6|t|t"]);
    wait_for("cleanup of what came before", || Ok(db.value(QUEUED)? == "3"))?;

    pair.deliver()?;
    db.ensure_equal(&slow, &["t"])?;
    wait_for("cleanup", || Ok(db.value(QUEUED)? == "0"))?;
    db.run("INSERT INTO t VALUES (4)")?;
    pair.deliver()
}

#[test]
fn a_subscriber_that_is_behind_the_cleanup_gets_an_error_and_no_later_change() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let (db, postgres) = (&pair.publisher, server.database("postgres"));
    pair.deliver()?;
    postgres.run("CREATE DATABASE backup TEMPLATE subscriber")?;
    db.run("INSERT INTO t VALUES (1)")?;
    pair.deliver()?;
    wait_for("cleanup", || Ok(db.value(QUEUED)? == "0"))?;

    postgres.run("DROP DATABASE subscriber WITH (FORCE)")?;
    postgres.run("ALTER DATABASE backup RENAME TO subscriber")?;
    for later in ["", "INSERT INTO t VALUES (2)"] {
        db.run(later)?;
        assert_mentions(&pair.fail()?, &["no longer holds", "cdc.reinitialize_subscription('s')"]);
        assert_eq!(pair.subscriber.value("SELECT count(*) FROM t")?, "0");
    }
    Ok(())
}

#[test]
fn a_segment_that_is_missing_in_the_middle_is_noticed() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    pair.deliver()?;
    for id in 1..=3 {
        pair.publisher.run(&format!("INSERT INTO t VALUES ({id})"))?;
        pair.publisher.run("SELECT cdc.wait_for_capture()")?;
    }
    let second = r#"SELECT "__$start_lsn" FROM cdc.get_all_changes_public_t() WHERE id = 2"#;
    pair.publisher.run(&format!("DELETE FROM cdc_internal.queue WHERE last_lsn = ({second})"))?;
    assert_mentions(&pair.fail()?, &["no longer holds"]);
    assert_eq!(pair.subscriber.value("SELECT count(*) FROM t WHERE id > 1")?, "0");
    Ok(())
}

#[test]
#[tag(NotRemote, "it copies a database that holds both tables and history")]
fn a_publisher_that_was_put_back_to_a_copy_is_noticed_however_far_it_gets() -> Result<()> {
    let (server, other) = (server()?, Server::builder().without_pg_cdc().start()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), false)?;
    let db = &pair.publisher;
    pair.deliver()?;
    server.stop()?;
    server.copy_files()?;
    server.start()?;
    db.run("CREATE TABLE filler AS SELECT generate_series(1, 1000); INSERT INTO t VALUES (1)")?;
    pair.deliver()?;

    server.put_files_back()?;
    for sql in [
        "INSERT INTO t VALUES (2)",
        "CREATE TABLE filler AS SELECT generate_series(1, 100000); INSERT INTO t VALUES (3)",
    ] {
        db.run(sql)?;
        db.run("SELECT cdc.wait_for_capture()")?;
        assert_mentions(&pair.fail()?, &["has been restored", "cdc.reinitialize_subscription('s')"]);
    }
    assert_eq!(pair.subscriber.rows("SELECT id FROM t")?, ["1"]);
    Ok(())
}

#[test]
fn a_trigger_that_drops_rows_is_an_error_on_every_path() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (0)"))?;
    pair.subscriber.run(&format!(
        "{T} CREATE FUNCTION swallow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;
         CREATE TRIGGER swallow BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id % 50 = 0) EXECUTE FUNCTION swallow()"
    ))?;
    for change in ["", "INSERT INTO t SELECT generate_series(1, 99)", "INSERT INTO t VALUES (100)"] {
        pair.publisher.run(change)?;
        pair.subscriber.run("ALTER TABLE t ENABLE ALWAYS TRIGGER swallow")?;
        assert_mentions(&pair.fail()?, &["let in 0 of 1 rows"]);
        pair.subscriber.run("ALTER TABLE t DISABLE TRIGGER swallow")?;
        pair.deliver()?;
    }
    Ok(())
}

#[test]
fn a_truncate_never_reaches_a_table_that_only_the_subscriber_has() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    pair.deliver()?;
    pair.subscriber.run("CREATE TABLE mine (id int REFERENCES t); INSERT INTO mine VALUES (1)")?;
    pair.publisher.run("TRUNCATE t CASCADE")?;
    let log = pair.fail()?;
    assert!(log.contains("\"mine\" references \"t\"") && !log.contains("CASCADE"), "{log}");
    assert_eq!(pair.subscriber.rows("TABLE mine")?, ["1"]);
    Ok(())
}

#[test]
fn an_agent_that_hangs_is_reported_by_the_next() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    pair.deliver()?;
    let mut hanging = pair.subscriber.session()?;
    hanging.run("BEGIN; SELECT FROM pgcdc.subscriptions FOR UPDATE")?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    let _agent = Agent::start(&pair.publisher, &[])?;
    pair.publisher
        .wait_until("SELECT state = 'retrying' AND error_message ~ 'another agent' FROM cdc.subscription_status")?;
    drop(hanging);
    pair.catch_up()?;

    // Nor does the error of an agent with a wrong address stay on show.
    let wrong = server.database("postgres").conninfo();
    let (status, _) =
        Agent::start(&pair.publisher, &["--once", "--subscription", "s", "--subscriber", &wrong])?.finish()?;
    assert_eq!(status.code(), Some(1));
    pair.catch_up()
}
