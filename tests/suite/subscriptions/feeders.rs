//! A table takes rows from one subscription of one publisher, never its own, and none after a cutover.

use std::fs;

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server};

use crate::dump::restore;
use crate::replica::{Replica, command};
use crate::stage::{T, assert_mentions, server};

const ONCE: &[&str] = &["agent", "--once"];
const TAKE_OVER: &str = "CALL cdc.take_over_subscriber('s')";
const IDS: &str = "SELECT id FROM t ORDER BY id";

/// An enabled database that publishes `t`.
fn node<'s>(server: &'s Server, name: &str, sql: &str) -> Result<Database<'s>> {
    let db = server.create_database(name)?;
    db.run(&format!("{T} {sql}")).and_then(|()| db.enable())?;
    db.run("CALL cdc.create_publication('p', '{t}')").map(|()| db)
}

fn subscribe_on_trust(publisher: &Database, name: &str, subscriber: &Database) -> Result<()> {
    publisher
        .run(&format!("CALL cdc.create_subscription('{name}', 'p', $${}$$, snapshot => false)", subscriber.conninfo()))
}

#[test]
fn a_loop_of_two_is_refused_until_the_first_subscription_is_dropped() -> Result<()> {
    let server = server()?;
    let (a, b) = (node(&server, "a", "INSERT INTO t VALUES (1, '')")?, node(&server, "b", "CREATE TABLE u (i int)")?);
    a.subscribe("there", "p", &b)?;
    Agent::once(&a)?;
    subscribe_on_trust(&b, "back", &a)?;
    assert_mentions(&command(&b, 1, ONCE)?, &["loop of subscriptions", "public.t", "\"there\""]);
    a.run("UPDATE t SET v = 'once'").and_then(|()| Agent::once(&a))?;
    a.ensure_equal(&b, &["t"])?;

    // Another table may go the other way.
    b.run("INSERT INTO u VALUES (1); CALL cdc.create_publication('q', '{u}')")?;
    b.subscribe("other", "q", &a)?;
    command(&b, 0, &["agent", "--once", "--subscription", "other"])?;
    b.ensure_equal(&a, &["u"])?;

    a.run("CALL cdc.drop_subscription('there')")?;
    if !a.is_local() {
        // Only its distributor knows that.
        let view = b.value("SELECT relname FROM pg_class WHERE relname ~ '^upstream_'")?;
        b.run(&format!("DROP VIEW pgcdc.{view}"))?;
    }
    b.run("CALL cdc.drop_subscription('back')").and_then(|()| subscribe_on_trust(&b, "back", &a))?;
    b.run("INSERT INTO t VALUES (2)").and_then(|()| Agent::once(&b))?;
    b.ensure_equal(&a, &["t"])
}

#[test]
fn a_chain_works_and_no_change_gets_round_a_loop_of_three() -> Result<()> {
    let server = server()?;
    let [a, b, c] = ["a", "b", "c"].map(|name| node(&server, name, "INSERT INTO t VALUES (1, '')"));
    let (a, b, c) = (a?, b?, c?);
    // The last link is running before the first is made, so nothing on c knows of a yet when the loop is closed.
    subscribe_on_trust(&b, "bc", &c)?;
    let _agent = Agent::start(&b, &[])?;
    b.run("SELECT cdc.wait_for_subscription('bc', '60 s')")?;
    subscribe_on_trust(&a, "ab", &b).and_then(|()| Agent::once(&a))?;
    subscribe_on_trust(&c, "ca", &a).and_then(|()| Agent::once(&c))?;
    a.run("UPDATE t SET v = 'first'")?;
    let view = a.value("SELECT relname FROM pg_class WHERE relname ~ '^upstream_'")?;
    assert_mentions(&command(&a, 1, ONCE)?, &["loop of subscriptions", "\"bc\", \"ca\"", &view]);
    assert_eq!(b.value("SELECT v FROM t")?, "");

    c.run("CALL cdc.drop_subscription('ca')")?;
    a.run(&format!("DROP VIEW pgcdc.{view}")).and_then(|()| Agent::once(&a))?;
    b.run("SELECT cdc.wait_for_subscription('bc', '60 s')")?;
    a.ensure_equal(&c, &["t"])?;

    // That change has brought the knowledge along.
    subscribe_on_trust(&c, "ca", &a)?;
    assert_mentions(&command(&c, 1, ONCE)?, &["loop of subscriptions", "\"ab\", \"bc\""]);
    Ok(())
}

#[test]
fn a_second_publisher_is_refused_unless_it_takes_over() -> Result<()> {
    let server = server()?;
    let (first, second) = (node(&server, "first", "INSERT INTO t VALUES (1)")?, node(&server, "second", "")?);
    let hub = server.create_database("hub")?;
    hub.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF t DEFAULT",
    )?;
    first.subscribe("first", "p", &hub)?;
    Agent::once(&first)?;

    second.run("CALL cdc.alter_article('p', 't', destination => 'rest')")?;
    subscribe_on_trust(&second, "s", &hub)?;
    assert_mentions(&command(&second, 1, ONCE)?, &["\"first\" of another publisher", "already feeds", "public.rest"]);
    second.run("CALL cdc.drop_subscription('s'); CALL cdc.alter_article('p', 't', destination => NULL)")?;
    subscribe_on_trust(&second, "s", &hub)?;
    second.run("INSERT INTO t VALUES (2)")?;
    assert_mentions(&command(&second, 1, ONCE)?, &["\"first\" of another publisher", "public.t", TAKE_OVER]);
    assert_eq!(hub.rows(IDS)?, ["1"]);

    second.run(TAKE_OVER).and_then(|()| Agent::once(&second))?;
    first.run("INSERT INTO t VALUES (3)")?;
    assert_mentions(&command(&first, 1, ONCE)?, &["has no record of it"]);
    first.run("CALL cdc.reinitialize_subscription('first')")?;
    assert_mentions(&command(&first, 1, ONCE)?, &["\"s\" of another publisher"]);
    assert_eq!(hub.rows(IDS)?, ["1", "2"]);
    Ok(())
}

#[test]
fn two_publishers_that_the_first_release_let_in_do_not_empty_the_table() -> Result<()> {
    let server = server()?;
    let (first, second) = (node(&server, "first", "INSERT INTO t VALUES (1)")?, node(&server, "second", "")?);
    let hub = server.create_database("hub")?;
    first.subscribe("first", "p", &hub).and_then(|()| Agent::once(&first))?;
    hub.run("UPDATE pgcdc.articles SET destination = NULL")?;
    subscribe_on_trust(&second, "s", &hub).and_then(|()| Agent::once(&second))?;
    hub.run(r#"UPDATE pgcdc.articles SET destination = '"public"."t"'"#)?;
    hub.run("DROP TABLE pgcdc.conflicts, pgcdc.publishers, pgcdc.row_counts, pgcdc.objects, pgcdc.large_objects")?;

    second.run("INSERT INTO t VALUES (2)").and_then(|()| second.run("TRUNCATE t"))?;
    assert_mentions(&command(&second, 1, ONCE)?, &["\"first\" of another publisher"]);
    assert_eq!(hub.rows(IDS)?, ["1", "2"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it copies a database that holds both tables and history")]
fn a_copy_of_the_publisher_leaves_the_subscriber_alone_unless_it_takes_over() -> Result<()> {
    let (server, other) = (server()?, Server::builder().without_pg_cdc().start()?);
    let (db, subscriber) = (node(&server, "publisher", "INSERT INTO t VALUES (1)")?, other.database("postgres"));
    db.subscribe("s", "p", &subscriber)?;
    Agent::once(&db)?;
    let backup = Server::builder().create_standby_of(&server)?;
    fs::remove_file(backup.data_folder().join("standby.signal"))?;
    backup.start()?;
    let (started, restored) = (backup.database("publisher"), server.create_database("restored")?);
    restore(&db, &[], &restored)?;

    for copy in [&started, &restored] {
        copy.run("CALL cdc.restart_capture()")?;
        copy.run("UPDATE t SET id = 99; CALL cdc.reinitialize_subscription('s')")?;
        assert_mentions(&command(copy, 1, ONCE)?, &["belongs to another publisher", TAKE_OVER]);
        copy.run("CALL cdc.drop_subscription('s')").and_then(|()| copy.subscribe("s", "p", &subscriber))?;
        copy.run("CALL cdc.alter_subscription('s', if_not_empty => 'truncate')")?;
        assert_mentions(&command(copy, 1, ONCE)?, &["of another publisher", TAKE_OVER]);
        assert_eq!(subscriber.rows(IDS)?, ["1"]);
    }

    // The original is itself, even after a restart.
    server.stop().and_then(|()| server.start())?;
    db.run("INSERT INTO t VALUES (2); CALL cdc.reinitialize_subscription('s')").and_then(|()| Agent::once(&db))?;
    assert_eq!(subscriber.rows(IDS)?, ["1", "2"]);
    restored.run(TAKE_OVER).and_then(|()| Agent::once(&restored))?;
    assert_eq!(subscriber.rows(IDS)?, ["99"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it copies a database that holds both tables and history")]
fn so_does_a_copy_of_its_files_that_has_the_slot_too() -> Result<()> {
    let (server, other) = (server()?, Server::builder().without_pg_cdc().start()?);
    let (db, subscriber) = (node(&server, "publisher", "INSERT INTO t VALUES (1)")?, other.database("postgres"));
    db.subscribe("s", "p", &subscriber).and_then(|()| Agent::once(&db))?;
    server.stop().and_then(|()| server.copy_files()).and_then(|()| server.start())?;
    db.run("INSERT INTO t VALUES (2)").and_then(|()| Agent::once(&db))?;

    server.put_files_back()?;
    db.run("UPDATE t SET id = 99").and_then(|()| db.run("SELECT cdc.wait_for_capture()"))?;
    for call in ["resume_subscription", "reinitialize_subscription"] {
        db.run(&format!("CALL cdc.{call}('s')"))?;
        assert_mentions(&command(&db, 1, ONCE)?, &[TAKE_OVER]);
    }
    db.run("CALL cdc.drop_subscription('s')").and_then(|()| subscribe_on_trust(&db, "s", &subscriber))?;
    assert_mentions(&command(&db, 1, ONCE)?, &["of another publisher"]);
    assert_eq!(subscriber.rows(IDS)?, ["1", "2"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it copies a database that holds both tables and history")]
fn so_does_a_copy_of_its_files_when_nothing_has_been_delivered_since() -> Result<()> {
    let (server, other) = (server()?, Server::builder().without_pg_cdc().start()?);
    let (db, subscriber) = (node(&server, "publisher", "INSERT INTO t VALUES (1)")?, other.database("postgres"));
    db.subscribe("s", "p", &subscriber).and_then(|()| Agent::once(&db))?;
    server.stop().and_then(|()| server.copy_files()).and_then(|()| server.start())?;
    Agent::once(&db)?;

    server.put_files_back()?;
    db.run("UPDATE t SET id = 99")?;
    assert_mentions(&command(&db, 1, ONCE)?, &["has been restored"]);
    assert_eq!(subscriber.rows(IDS)?, ["1"]);
    Ok(())
}

#[test]
fn after_a_cutover_nothing_of_the_former_server_is_written() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{T} INSERT INTO t VALUES (1, 'old')"))?;
    let (db, agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    replica.catch_up()?;
    replica.command(0, &["cutover", "--subscription", "s"])?;
    replica.subscriber.run("UPDATE t SET v = 'new'")?;
    assert_mentions(&replica.command(1, &["validate", "--subscription", "s", "--repair"])?, &["was cut over"]);

    db.run("UPDATE t SET v = 'late'")?;
    db.wait_until("SELECT state = 'stopped' AND error_message ~ 'was cut over' FROM cdc.subscription_status")?;
    drop(agent);
    for call in ["resume_subscription('s')", "reinitialize_subscription('s', 't')", "reinitialize_subscription('s')"] {
        assert_mentions(&replica.fail(&format!("CALL cdc.{call}"))?, &["was cut over", TAKE_OVER]);
    }
    assert_eq!(replica.subscriber.value("SELECT v FROM t")?, "new");
    replica.deliver(TAKE_OVER)?;
    replica.deliver("UPDATE t SET v = 'again'").map(drop)
}
