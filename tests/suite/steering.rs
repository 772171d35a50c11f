//! Getting a subscription past an error, and steering one that an agent is serving.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::dump::{public_schema, restore};
use crate::replica::{Replica, ensure_articles_equal};
use crate::stage::{BIG, COPIED, DELIVERED, T, assert_error, assert_mentions, assert_omits, server};

#[test]
fn overwrite_forces_one_transaction_through_and_is_recorded() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{BIG} CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE, body text); CREATE TABLE keyless (i int);
         INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c'); INSERT INTO t VALUES (4, 'd', big()); INSERT INTO keyless VALUES (1)"
    );
    let replica = Replica::of_schema(&server, &schema)?;
    let db = &replica.publisher;
    let overwrite = "CALL cdc.resume_subscription('s', on_conflict => 'overwrite')";
    assert_error(db.error(overwrite)?, "55000", &["not stopped"]);
    for (edit, change, is_copied) in [
        (
            "DELETE FROM t WHERE id < 3; INSERT INTO t VALUES (5, 'mine')",
            "UPDATE t SET v = 'A' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (5, 'e')",
            false,
        ),
        ("DELETE FROM t WHERE id = 3", "UPDATE t SET id = 30 WHERE id = 3", false),
        ("DELETE FROM t WHERE id = 4", "UPDATE t SET v = 'D' WHERE id = 4", true),
        ("INSERT INTO t VALUES (99, 'taken')", "INSERT INTO t VALUES (6, 'taken')", true),
        ("UPDATE keyless SET i = 7", "UPDATE keyless SET i = 2", true),
    ] {
        replica.subscriber.run(edit)?;
        assert_mentions(&replica.fail(change)?, &[overwrite, "cdc.skip_transaction('s', '"]);
        let lsn = replica.status("error_lsn")?;
        assert_eq!(replica.deliver(overwrite)?.contains(COPIED), is_copied, "{change}");
        assert_eq!(
            db.value(&format!("SELECT role_name FROM cdc.agent_history WHERE event = 'overwrite' AND lsn = '{lsn}'"))?,
            "postgres"
        );
    }

    // The next transaction is not forced.
    replica.subscriber.run("DELETE FROM t WHERE id IN (1, 5)")?;
    db.run("DELETE FROM t WHERE id = 1")?;
    replica.fail("DELETE FROM t WHERE id = 5")?;
    replica.fail(overwrite)?;
    assert_eq!(replica.status("error_key")?, "(id)=(5)");
    Ok(())
}

#[test]
fn only_the_transaction_that_it_is_stopped_at_can_be_skipped() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    assert_error(db.error("CALL cdc.skip_transaction('s', '0/1')")?, "55000", &["not stopped"]);
    replica.subscriber.run("ALTER TABLE t ADD CHECK (id <> 2); INSERT INTO t VALUES (8, 'twice'), (9, 'twice')")?;
    for (change, sqlstate) in [
        ("INSERT INTO t VALUES (1); ALTER TABLE t ADD w int; INSERT INTO t VALUES (2)", "23514"),
        ("CREATE UNIQUE INDEX ON t (v)", "23505"),
    ] {
        db.run(change)?;
        assert_error(db.error("SELECT cdc.wait_for_subscription('s')")?, "55000", &[sqlstate, "public.t"]);
        let lsn = replica.status("error_lsn")?;
        assert_error(db.error("CALL cdc.skip_transaction('s', '0/1')")?, "22023", &[&lsn]);
        db.run(&format!("CALL cdc.skip_transaction('s', '{lsn}')"))?;
        db.run("INSERT INTO t (id, w) SELECT max(id) + 1, 0 FROM t")?;
        db.run("SELECT cdc.wait_for_subscription('s')")?;
    }
    assert_eq!(replica.subscriber.rows("SELECT id FROM t WHERE w = 0 OR id < 8 ORDER BY id")?, ["3", "4"]);
    let events =
        "SELECT event, sqlstate, table_name, key FROM cdc.agent_history WHERE event IN ('stop', 'skip') LIMIT 2";
    assert_eq!(db.rows(events)?, ["stop|23514|public.t|(id)=(2)", "skip|23514|public.t|(id)=(2)"]);
    Ok(())
}

#[test]
fn a_running_agent_is_paused_resumed_and_sent_elsewhere() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    db.run("CALL cdc.pause_subscription('s')")?;
    db.run("INSERT INTO t VALUES (1)")?;
    assert_error(
        db.error("SELECT cdc.wait_for_subscription('s', '1 s')")?,
        "57014",
        &["paused", "cdc.resume_subscription('s')"],
    );
    assert_mentions(&Agent::once(db)?, &["paused"]);
    assert_eq!(
        (replica.status("state, pending_commands")?, replica.subscriber.value("SELECT count(*) FROM t")?),
        ("paused|1".into(), "0".into())
    );
    assert_error(
        db.error("CALL cdc.resume_subscription('s'); SELECT cdc.wait_for_subscription('s')")?,
        "25001",
        &["Commit first"],
    );
    db.run("CALL cdc.resume_subscription('s')")?;
    replica.catch_up()?;

    // A call that is never committed holds nothing up.
    let mut forgotten = db.session()?;
    forgotten.run("BEGIN; CALL cdc.pause_subscription('s')")?;
    for value in ["a", "b"] {
        db.run(&format!("UPDATE t SET v = '{value}'"))?;
        replica.subscriber.wait_until(&format!("SELECT v = '{value}' FROM t"))?;
    }
    drop(forgotten);
    replica.catch_up()?;

    let other = server.create_database("other")?;
    let error = db.error("CALL cdc.alter_subscription('s', subscriber => 'password=hush')")?;
    assert_omits(&error.to_string(), "password file", "hush");
    db.run(&format!("CALL cdc.alter_subscription('s', subscriber => $${}$$)", other.conninfo()))?;
    db.wait_until("SELECT error_hint ~ 'reinitialize_subscription' FROM cdc.subscription_status")?;
    db.run("CALL cdc.reinitialize_subscription('s'); INSERT INTO t VALUES (2)")?;
    db.run("SELECT cdc.wait_for_subscription('s')")?;
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM t")?, "1");
    ensure_articles_equal(db, &other)
}

#[test]
fn reinitializing_resyncs_one_table_or_all_and_keeps_what_is_the_subscribers() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        &format!("{T} CREATE TABLE u (id int REFERENCES t, w int); INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)"),
    )?;
    replica.subscriber.run("CREATE VIEW mine AS SELECT id FROM t; ALTER TABLE t DROP v; INSERT INTO t VALUES (7); INSERT INTO u VALUES (7)")?;
    let reinitialize = r#"CALL cdc.reinitialize_subscription('s', article => '"public"."t"')"#;
    assert_mentions(&replica.fail("UPDATE t SET v = 'a'")?, &[reinitialize]);
    replica.publisher.run(reinitialize)?;
    assert_eq!(replica.publisher.rows("SELECT state FROM cdc.article_status")?, ["pending", "streaming"]);
    assert_mentions(&Agent::once(&replica.publisher)?, &[COPIED]);
    assert_eq!(replica.subscriber.value("SELECT *, (SELECT count(*) FROM u) FROM t")?, "1|a|2");
    assert_omits(&Agent::once(&replica.publisher)?, DELIVERED, COPIED);

    replica.subscriber.run("DROP TABLE u")?;
    replica
        .deliver("ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME TO t2; CALL cdc.reinitialize_subscription('s')")?;
    assert_eq!(replica.subscriber.rows("TABLE mine")?, ["1"]);
    Ok(())
}

#[test]
fn past_a_limit_the_laggard_expires_and_the_others_go_on() -> Result<()> {
    for (limit, named) in
        [("max_queue_size => '100 kB'", "max_queue_size, 100 kB"), ("max_queue_age => '3 s'", "max_queue_age")]
    {
        let server = server()?;
        let replica = Replica::of_schema(&server, &format!("{BIG} {T}"))?;
        let (db, quick) = (&replica.publisher, server.create_database("quick")?);
        db.subscribe("quick", "p", &quick)?;
        let _agent = Agent::start(db, &["--subscription", "quick"])?;
        db.run("SELECT cdc.wait_for_subscription('quick')")?;
        let mut old = db.session()?;
        old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM t")?;

        db.run(&format!("CALL cdc.alter_publication('p', {limit})"))?;
        db.run("INSERT INTO t VALUES (1, big())")?;
        db.wait_until("SELECT state = 'expired' FROM cdc.subscription_status WHERE subscription = 's'")?;
        db.wait_until("SELECT queue_size = 0 FROM cdc.publications")?;
        let way_out = "CALL cdc.reinitialize_subscription('s')";
        assert_mentions(
            &replica.command(1, &["agent", "--once", "--subscription", "s"])?,
            &["expired", named, way_out],
        );
        assert_mentions(
            &replica.command(1, &["status", "--check"])?,
            &["ERROR in the queue leg, subscription s", named, way_out],
        );
        assert_error(db.error("CALL cdc.resume_subscription('s')")?, "ZC001", &[way_out]);
        assert_eq!(replica.subscriber.value("SELECT count(*) FROM t")?, "0");

        replica.deliver(&format!("{way_out}; CALL cdc.alter_publication('p', max_queue_age => NULL, max_queue_size => 1000000000); INSERT INTO t VALUES (2)"))?;
        ensure_articles_equal(db, &quick)?;
        assert_eq!(db.rows("SELECT subscription FROM cdc.agent_history WHERE event = 'expire'")?, ["s"]);
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "it copies a database that holds both tables and history")]
fn a_restored_publisher_takes_over_its_subscriber() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (gone int, id int PRIMARY KEY, e e, n int CHECK (n > 0)); ALTER TABLE t DROP gone;
                  CREATE TABLE c (id int REFERENCES t); INSERT INTO t VALUES (1, 'a', 1); INSERT INTO c VALUES (1)";
    let replica = Replica::of_schema(&server, schema)?;
    replica.deliver("CALL cdc.alter_article('p', 'c', where_clause => 'id > 0'); CALL cdc.alter_article('p', 't', columns => '{id,e,n}')")?;
    let restored = server.create_database("restored")?;
    restore(&replica.publisher, &[], &restored)?;

    let replica = Replica { publisher: restored, ..replica };
    replica.publisher.run("CALL cdc.restart_capture()")?;
    replica.deliver("CALL cdc.take_over_subscriber('s'); INSERT INTO t VALUES (2, 'a', 2)")?;
    replica.deliver("ALTER TYPE e RENAME VALUE 'a' TO 'b'; ALTER TABLE t DROP CONSTRAINT t_n_check; UPDATE t SET n = 0; CREATE TABLE u (i int); INSERT INTO c VALUES (NULL), (2)")?;
    assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?);
    Ok(())
}

#[test]
fn timeouts_that_a_database_sets_do_not_end_long_work() -> Result<()> {
    let server = server()?;
    let replica =
        Replica::declare(&server, &format!("{T} INSERT INTO t VALUES (1)"), "CALL cdc.create_publication('p', '{t}')")?;
    replica.subscriber.run(&format!(
        "{T} CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(1); RETURN NULL; END $$;
         CREATE TRIGGER slow AFTER INSERT ON t EXECUTE FUNCTION slow(); ALTER TABLE t ENABLE ALWAYS TRIGGER slow"
    ))?;
    let mut writer = replica.publisher.session()?;
    for database in ["publisher", "subscriber"] {
        for timeout in
            ["statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout"]
        {
            writer.run(&format!("ALTER DATABASE {database} SET {timeout} = '600ms'"))?;
        }
        if pg_cdc_tests::major_version()? >= 17 {
            writer.run(&format!("ALTER DATABASE {database} SET transaction_timeout = '600ms'"))?;
        }
        writer.run(&format!("ALTER DATABASE {database} SET default_transaction_read_only = on"))?;
    }
    for change in ["", "INSERT INTO t VALUES (2)", "CALL cdc.reinitialize_subscription('s', 't')"] {
        writer.run(change)?;
        assert_omits(&replica.deliver("")?, "INFO", "WARN");
    }
    Ok(())
}

#[test]
fn text_is_converted_for_a_subscriber_in_another_encoding_or_refused() -> Result<()> {
    let server = server()?;
    server.database("postgres").run("CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")?;
    let replica = Replica {
        publisher: crate::stage::publisher(&server, "CREATE TABLE café (v text); INSERT INTO café VALUES ('é')")?,
        subscriber: server.database("latin"),
    };
    replica.publisher.run("CALL cdc.create_publication('p', '{café}')")?;
    replica.publisher.subscribe("s", "p", &replica.subscriber)?;
    Agent::once(&replica.publisher)?;
    replica.publisher.run("UPDATE café SET v = 'ü'")?;
    replica.command(0, &["validate", "--subscription", "s"])?;
    assert_mentions(&replica.fail("INSERT INTO café VALUES ('€')")?, &["22P05", "LATIN1"]);
    assert_eq!(replica.subscriber.value("SELECT v, octet_length(v) FROM café")?, "ü|1");
    Ok(())
}

#[test]
#[tag(NotRemote, "it plays the agent in the catalog")]
fn a_drop_waits_for_an_agents_report() -> Result<()> {
    let server = server()?;
    let db = Replica::of_schema(&server, T)?.publisher;
    let (mut agent, mut person) = (db.session()?, db.session()?);
    agent.run("BEGIN; SELECT FROM cdc_internal.deliveries FOR UPDATE")?;
    let dropping = std::thread::spawn(move || person.run("CALL cdc.drop_subscription('s')"));
    db.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")?;
    agent.run("SELECT cdc_internal.log_event(id, 'progress', 'Delivered.') FROM cdc_internal.subscriptions; COMMIT")?;
    dropping.join().unwrap()?;
    assert_eq!(db.value("SELECT count(*) FROM cdc.subscription_status")?, "0");
    Ok(())
}

#[test]
#[tag(NotRemote, "it plays the agent in the catalog")]
fn a_persons_decisions_outlast_the_last_thousand_events() -> Result<()> {
    let server = server()?;
    let db = Replica::of_schema(&server, T)?.publisher;
    db.run(
        "SELECT cdc_internal.log_event(id, event, '') FROM cdc_internal.subscriptions,
         unnest('{skip, overwrite, keep, pause}' || array_fill('progress'::text, '{1000}')) event",
    )?;
    let events = "SELECT event, count(*) FROM cdc.agent_history GROUP BY 1 ORDER BY 1";
    assert_eq!(db.rows(events)?, ["keep|1", "overwrite|1", "progress|1000", "skip|1"]);
    Ok(())
}
