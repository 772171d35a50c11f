//! Two articles whose tables on the subscriber are related by partitioning or inheritance.

use anyhow::Result;
use pg_cdc_tests::{Agent, Server};

use super::{CHECK, REPAIR, VALIDATE};
use crate::replica::Replica;
use crate::stage::{assert_mentions, server};

const EVENTS: &str = "CREATE TABLE ev (id int PRIMARY KEY) PARTITION BY RANGE (id);
                      CREATE TABLE ev1 PARTITION OF ev FOR VALUES FROM (0) TO (10);";

const DETACH: &str = "ALTER TABLE public.ev DETACH PARTITION public.ev1";

const NEW_PARTITION: &str = "CREATE TABLE ev1 PARTITION OF ev FOR VALUES FROM (0) TO (10)";

/// All of schema `public` is published, to a subscriber that has run `own` first.
fn prepared<'s>(server: &'s Server, schema: &str, own: &str) -> Result<Replica<'s>> {
    let replica = Replica::declare(server, schema, "CALL cdc.create_publication('p', schemas => '{public}')")?;
    replica.subscriber.run(own).map(|()| replica)
}

fn ensure_equal(replica: &Replica, tables: &[&str]) -> Result<()> {
    Agent::once(&replica.publisher)?;
    replica.publisher.ensure_equal(&replica.subscriber, tables)?;
    replica.command(0, VALIDATE).map(drop)
}

#[test]
fn a_detached_partition_is_detached_there_too_and_its_name_can_be_used_again() -> Result<()> {
    let server = server()?;
    let replica = prepared(&server, &format!("{EVENTS} INSERT INTO ev VALUES (1)"), EVENTS)?;
    let db = &replica.publisher;
    ensure_equal(&replica, &["ev"])?;
    db.run("ALTER TABLE ev DETACH PARTITION ev1; CREATE TABLE other AS SELECT 1 AS n")?;
    ensure_equal(&replica, &["ev", "ev1", "other"])?;

    db.step(&format!("ALTER TABLE ev1 RENAME TO old; {NEW_PARTITION}"))?;
    db.run("INSERT INTO ev VALUES (2); TRUNCATE old")?;
    ensure_equal(&replica, &["ev", "old"])?;
    assert_eq!(replica.subscriber.rows("TABLE ev")?, ["2"]);
    Ok(())
}

#[test]
fn no_rows_go_to_a_table_that_shares_them_with_another_article() -> Result<()> {
    let server = server()?;
    let replica = prepared(
        &server,
        "CREATE TABLE ev (id int PRIMARY KEY); CREATE TABLE ev1 (LIKE ev INCLUDING ALL); INSERT INTO ev1 VALUES (1)",
        &format!("{EVENTS} CREATE TABLE rest PARTITION OF ev DEFAULT"),
    )?;
    assert_mentions(&replica.fail("")?, &["public.ev1 is a partition of public.ev", DETACH]);
    replica.subscriber.run(DETACH)?;

    // A running agent, which has written to the table before, notices too.
    let agent = Agent::start(&replica.publisher, &[])?;
    replica.publisher.run("CALL cdc.resume_subscription('s')")?;
    for id in [20, 21] {
        replica
            .publisher
            .run(&format!("INSERT INTO ev VALUES ({id}); COMMIT; SELECT cdc.wait_for_subscription('s', '80 s')"))?;
    }
    replica.subscriber.run("ALTER TABLE ev ATTACH PARTITION ev1 FOR VALUES FROM (0) TO (10)")?;
    for command in [VALIDATE, REPAIR, CHECK] {
        assert_mentions(&replica.command(1, command)?, &[DETACH]);
    }
    replica.publisher.run("TRUNCATE ev")?;
    replica.publisher.wait_until("SELECT state = 'stopped' FROM cdc.subscription_status")?;
    assert_eq!(replica.subscriber.rows("TABLE ev1")?, ["1"]);
    drop(agent);
    replica.subscriber.run(DETACH)?;
    ensure_equal(&replica, &["ev", "ev1"])
}

#[test]
fn a_column_that_the_subscriber_alone_inherits_outlives_its_parents() -> Result<()> {
    let server = server()?;
    let replica = prepared(
        &server,
        "CREATE TABLE parent (id int PRIMARY KEY, v text); CREATE TABLE kid (LIKE parent);
         INSERT INTO kid VALUES (1, 'kept')",
        "CREATE TABLE parent (id int PRIMARY KEY, v text); CREATE TABLE kid () INHERITS (parent)",
    )?;
    replica.deliver("")?;
    replica.deliver("ALTER TABLE parent DROP v")?;
    assert_eq!(replica.subscriber.rows("SELECT id, v FROM parent JOIN kid USING (id)")?, ["1|kept"]);
    Ok(())
}

#[test]
fn a_repair_that_disturbs_a_table_which_was_equal_does_not_pass() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a);
         INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)",
    )?;
    replica.subscriber.run(
        "DELETE FROM b; CREATE FUNCTION spill() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN DELETE FROM public.a; RETURN NULL; END';
         CREATE TRIGGER spill AFTER INSERT ON b EXECUTE FUNCTION spill(); ALTER TABLE b ENABLE ALWAYS TRIGGER spill",
    )?;
    assert_mentions(&replica.command(1, REPAIR)?, &["1 rows of public.a still differ"]);
    assert_eq!(replica.subscriber.rows("TABLE a")?, ["1"]);
    replica.subscriber.run("DROP TRIGGER spill ON b")?;
    replica.command(0, REPAIR)?;
    replica.command(0, VALIDATE).map(drop)
}
