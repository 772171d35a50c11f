//! What only some versions of PostgreSQL can do.

use anyhow::Result;
use pg_cdc_tests::Server;

use crate::dump::public_schema;
use crate::replica::Replica;
use crate::stage::{T, assert_error, assert_mentions, captured, server};

tag_module!(NotRemote, "they choose their own kind of publisher");
tag_module!(MainPath, "they differ between versions");

const DDL_OF_15: &[&str] = &[
    "ALTER TABLE t RENAME a TO b; ALTER TABLE t ALTER g TYPE bigint",
    "REINDEX TABLE CONCURRENTLY t",
    "SET restrict_nonsystem_relation_kind = view; ALTER TABLE t ADD c int; CREATE TABLE u (i int); TRUNCATE u",
];
const DDL_OF_17: &[&str] = &["ALTER TABLE t ALTER g SET EXPRESSION AS (b * 3); INSERT INTO t VALUES (4, 4)"];
const DDL_OF_18: &[&str] = &[
    "ALTER TABLE u ADD FOREIGN KEY (i) REFERENCES t ON DELETE CASCADE NOT ENFORCED; INSERT INTO u VALUES (99)",
    "CREATE TABLE rooms (id int, during daterange, PRIMARY KEY (id, during WITHOUT OVERLAPS));
     CREATE TABLE stays (room int, during daterange, FOREIGN KEY (room, PERIOD during) REFERENCES rooms);
     INSERT INTO rooms VALUES (1, '[2031-01-01,)'); UPDATE rooms SET id = 2",
];
const RESERVED_FROM_16: &str = r#"ALTER TABLE t ADD "system_user" text CHECK ("system_user" <> '')"#;

/// Delivers each step, and finds the subscriber's schema equal after it.
fn deliver_ddl<'s>(server: &'s Server, steps: &[&str]) -> Result<Replica<'s>> {
    let schema = "CREATE EXTENSION btree_gist; CREATE TABLE t (id int PRIMARY KEY, a int, g int GENERATED ALWAYS AS (a * 2) STORED);
                  INSERT INTO t VALUES (1, 1), (2, NULL), (3, NULL)";
    let replica = Replica::of_schema(server, schema)?;
    for step in steps {
        replica.deliver(step)?;
        assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?, "after {step}");
    }
    Ok(replica)
}

#[test]
fn ddl_of_15_reaches_a_subscriber() -> Result<()> {
    deliver_ddl(&server()?, DDL_OF_15).map(drop)
}

#[test]
#[tag(Since(17), "SET EXPRESSION came with 17")]
fn ddl_of_17_reaches_a_subscriber() -> Result<()> {
    deliver_ddl(&server()?, &[DDL_OF_15, DDL_OF_17].concat()).map(drop)
}

#[test]
#[tag(Since(18), "these kinds of constraint came with 18")]
fn ddl_of_18_reaches_a_subscriber() -> Result<()> {
    let server = server()?;
    let replica = deliver_ddl(&server, &[DDL_OF_15, DDL_OF_17, DDL_OF_18].concat())?;
    replica.deliver("ALTER TABLE t ADD CONSTRAINT nn NOT NULL b NOT VALID, ADD UNIQUE (b)")?;
    let keyed_by_nulls = "CALL cdc.enable_table('t', index_name => 't_b_key')";
    assert_error(replica.publisher.error(keyed_by_nulls)?, "22023", &["t_b_key"]);
    replica.deliver("DELETE FROM t WHERE b IS NULL; ALTER TABLE t VALIDATE CONSTRAINT nn")?;
    assert_error(replica.subscriber.error("INSERT INTO t VALUES (9)")?, "23502", &[]);
    Ok(())
}

#[test]
fn a_name_that_later_versions_reserve_reaches_a_subscriber() -> Result<()> {
    let server = server()?;
    Replica::of_schema(&server, T)?.deliver(RESERVED_FROM_16).map(drop)
}

#[test]
#[tag(Since(16), "a partition can have an expression of its own from 16 on")]
fn a_partition_that_generates_a_column_in_its_own_way_does_so_on_the_subscriber_or_stops_it() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE p (a int, g int GENERATED ALWAYS AS (a * 2) STORED) PARTITION BY LIST (a)";
    let own_way = "CREATE TABLE p1 PARTITION OF p (g GENERATED ALWAYS AS (a * 100) STORED) DEFAULT";
    let replica = Replica::of_schema(&server, schema)?;
    replica.deliver(&format!("{own_way}; INSERT INTO p VALUES (1)"))?;
    assert_eq!(replica.subscriber.rows("TABLE p")?, ["1|100"]);

    replica.subscriber.run("DROP TABLE p; CREATE TABLE p (a int, g int GENERATED ALWAYS AS (a * 2) STORED)")?;
    assert_mentions(&replica.fail("CALL cdc.reinitialize_subscription('s')")?, &["p1", "way of its own"]);
    Ok(())
}

#[test]
#[tag(Since(17), "the setting event_triggers came with 17")]
fn event_triggers_that_are_set_off_are_reported() -> Result<()> {
    let server = server()?;
    let db = Replica::of_schema(&server, T)?.publisher;
    db.run("ALTER DATABASE publisher SET event_triggers = off")?;
    assert_mentions(&captured(&db, "SELECT object FROM cdc.diagnose()")?.concat(), &["setting event_triggers"]);
    Ok(())
}
