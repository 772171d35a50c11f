//! An agent that has caught up, and what it keeps from one transaction to the next.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server};

use crate::replica::Replica;
use crate::stage::{assert_never_stopped, server};

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY, day date)";

/// Inserts a row, and waits for it without asking the agent for anything.
fn insert(publisher: &Database, subscribers: &[Database], id: u32) -> Result<()> {
    publisher.run(&format!("INSERT INTO t VALUES ({id}, '2020-01-02')"))?;
    subscribers.iter().try_for_each(|it| it.wait_until(&format!("SELECT EXISTS (SELECT FROM t WHERE id = {id})")))
}

#[test]
fn subscriptions_share_their_reads_and_seldom_report_but_a_pause_holds() -> Result<()> {
    let server = Server::builder().set("track_functions", "pl").start()?;
    let replica = Replica::of_schema(&server, SCHEMA)?;
    let (db, mut subscribers) = (&replica.publisher, vec![replica.subscriber.clone()]);
    for name in ["a", "b", "c", "d", "e"] {
        subscribers.push(server.create_database(name)?);
        db.subscribe(name, "p", &server.database(name))?;
    }
    replica.deliver("")?;
    let agent = Agent::start(db, &[])?;
    (1..=100).try_for_each(|id| insert(db, &subscribers, id))?;

    db.run("CALL cdc.pause_subscription('s')")?;
    insert(db, &subscribers[1..], 101)?;
    assert_eq!(replica.subscriber.value("SELECT max(id) FROM t")?, "100");
    // All that it has is reported, whether it was stopped or is idle.
    db.wait_until("SELECT sum(pending_transactions) = 1 FROM cdc.subscription_status")?;

    drop(agent);
    let distributor = db.distributor();
    distributor.wait_until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgcdc' AND query !~ 'reader|question')")?;
    let calls =
        |name| distributor.value(&format!("SELECT calls FROM pg_stat_user_functions WHERE funcname = '{name}'"));
    let (reads, reports): (u32, u32) = (calls("agent_read")?.parse()?, calls("agent_report")?.parse()?);
    assert!((100..300).contains(&reads) && reports < 300, "600 deliveries took {reads} reads and {reports} reports");
    Ok(())
}

#[test]
fn what_a_trigger_sets_for_the_session_ends_with_its_transaction() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{SCHEMA}; CREATE TABLE shown (style text)"))?;
    replica.subscriber.run(
        "CREATE FUNCTION unsettle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN SET DateStyle = German; RETURN NEW; END';
         CREATE TRIGGER unsettle BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION unsettle();
         ALTER TABLE t ENABLE ALWAYS TRIGGER unsettle; ALTER TABLE shown ADD here text DEFAULT current_setting('DateStyle')",
    )?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    for id in 1..=5 {
        insert(&replica.publisher, std::slice::from_ref(&replica.subscriber), id)?;
        replica.publisher.run("INSERT INTO shown DEFAULT VALUES")?;
        replica.subscriber.wait_until(&format!("SELECT count(*) = {id} FROM shown"))?;
    }
    assert_eq!(replica.subscriber.rows("SELECT DISTINCT here FROM shown")?, ["ISO, MDY"]);
    Ok(())
}

#[test]
fn a_conflict_is_named_in_a_table_whose_types_must_be_looked_up() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, e e)")?;
    replica.subscriber.run("INSERT INTO t VALUES (1, 'a')")?;
    replica.fail("INSERT INTO t VALUES (1, 'a')")?;
    assert_eq!(replica.status("error_sqlstate, error_key")?, "23505|(id)=(1)");
    Ok(())
}

#[test]
fn a_check_that_is_added_meanwhile_sees_every_version_of_a_row() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, "CREATE TABLE t (id int PRIMARY KEY, v int)")?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    replica.publisher.run("INSERT INTO t SELECT g, 0 FROM generate_series(1, 50) g; UPDATE t SET v = 1")?;
    replica.catch_up()?;
    replica.subscriber.run("ALTER TABLE t ALTER v SET NOT NULL")?;
    replica.publisher.run("UPDATE t SET v = 2")?;
    replica.catch_up().and_then(|()| assert_never_stopped(&replica.publisher))?;

    replica.subscriber.run("ALTER TABLE t ALTER v DROP NOT NULL")?;
    replica.publisher.run("UPDATE t SET v = 3")?;
    replica.catch_up()?;
    replica.subscriber.run("ALTER TABLE t ALTER v SET NOT NULL")?;
    replica.publisher.run("UPDATE t SET v = NULL; UPDATE t SET v = 4")?;
    replica.publisher.wait_until("SELECT state = 'stopped' FROM cdc.subscription_status")?;
    assert_eq!(replica.subscriber.rows("SELECT DISTINCT v FROM t")?, ["3"]);
    Ok(())
}
