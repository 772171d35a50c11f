//! The agent holds up neither the subscriber's readers nor the publisher's migrations.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{T, server};

#[test]
fn readers_go_on_while_a_schema_change_waits_for_an_idle_transaction() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    let mut idle = replica.subscriber.session()?;
    idle.run("BEGIN; TABLE t")?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    replica.publisher.run("ALTER TABLE t ADD w int; INSERT INTO t VALUES (1, 'a', 2)")?;
    for _ in 0..3 {
        replica
            .subscriber
            .wait_until("SELECT EXISTS (SELECT FROM pg_locks WHERE relation = 't'::regclass AND NOT granted)")?;
        assert_eq!(replica.subscriber.value("SET lock_timeout = '60s'; SELECT count(*) FROM t")?, "0");
    }
    idle.run("COMMIT")?;
    replica.catch_up()
}

#[test]
fn a_snapshot_lets_go_of_a_table_that_it_has_read() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE first (id int); CREATE TABLE second (id int); CREATE TABLE third (id int); INSERT INTO first VALUES (1);
                  INSERT INTO second VALUES (1); INSERT INTO third VALUES (1)";
    let replica = Replica::declare(&server, schema, PUBLISH_SCHEMA)?;
    replica.subscriber.run(
        "CREATE TABLE second (id int);
         CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
         CREATE TRIGGER hold BEFORE INSERT ON second FOR EACH ROW EXECUTE FUNCTION hold();
         ALTER TABLE second ENABLE ALWAYS TRIGGER hold",
    )?;
    let mut gate = replica.subscriber.session()?;
    gate.run("SELECT pg_advisory_lock(1)")?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    replica.subscriber.wait_until("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'advisory')")?;
    replica.publisher.run(
        "SET lock_timeout = '60s'; TRUNCATE first; ALTER TABLE first ADD v int; INSERT INTO first VALUES (2, 3)",
    )?;
    gate.run("SELECT pg_advisory_unlock(1)")?;
    replica.catch_up()
}
