//! Partitions arrive as partitions.

use anyhow::Result;
use pg_cdc_tests::Program;

use crate::dump::public_schema;
use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{T, assert_mentions, server};

const EVENTS: &str = "
    CREATE TABLE events (id int, kind text, v int, PRIMARY KEY (id, kind)) PARTITION BY RANGE (id); CREATE INDEX ON events (v);
    CREATE TABLE low PARTITION OF events FOR VALUES FROM (0) TO (10); CREATE UNIQUE INDEX low_own ON low (v);
    CREATE TABLE high PARTITION OF events FOR VALUES FROM (10) TO (20) PARTITION BY LIST (kind);
    CREATE TABLE high_a PARTITION OF high FOR VALUES IN ('a'); CREATE TABLE high_rest PARTITION OF high DEFAULT;
    INSERT INTO events SELECT g, chr(97 + g % 2), g FROM generate_series(1, 19) g;";

#[test]
fn they_come_go_and_change_as_on_the_publisher() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, EVENTS)?;
    for step in [
        "",
        "CREATE TABLE later PARTITION OF events FOR VALUES FROM (20) TO (30); INSERT INTO events VALUES (21, 'a')",
        "ALTER TABLE later ADD CONSTRAINT later_small CHECK (v < 99), ADD UNIQUE (v); DROP INDEX low_own",
        "ALTER TABLE events ADD w text DEFAULT 'x'; UPDATE events SET id = id + 20 WHERE id = 2",
        "ALTER TABLE events DETACH PARTITION low",
        "DROP TABLE high",
        "CREATE TABLE h (id int) PARTITION BY HASH (id); CREATE TABLE h0 PARTITION OF h FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
        "INSERT INTO h VALUES (1)",
        "ALTER TABLE h DETACH PARTITION h0",
    ] {
        replica.deliver(step)?;
        assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?, "after: {step}");
    }
    Ok(())
}

#[test]
#[tag(NotLimited, "without event triggers the whole table is copied")]
fn attaching_one_copies_only_that_one() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, EVENTS)?;
    let versions = "SELECT xmin FROM low ORDER BY id";
    let before = replica.subscriber.rows(versions)?;
    replica
        .deliver("CREATE TABLE more (LIKE events); INSERT INTO more SELECT g, 'a' FROM generate_series(20, 22) g")?;
    let log = replica.deliver(
        "ALTER TABLE events ATTACH PARTITION more FOR VALUES FROM (20) TO (30); UPDATE events SET v = 5 WHERE id = 20;
         INSERT INTO events VALUES (0, 'a', 0), (23, 'b', 0); DELETE FROM events WHERE id = 0",
    )?;
    assert_mentions(&log, &["copied 4 rows"]);
    assert_eq!(replica.subscriber.rows(versions)?, before);
    assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?);
    Ok(())
}

#[test]
fn a_parallel_restore_leaves_no_stray_table() -> Result<()> {
    let server = server()?;
    let (replica, original) = (Replica::of_schema(&server, T)?, server.create_database("original")?);
    original.run(EVENTS)?;
    let archive = tempfile::NamedTempFile::new()?;
    server.client("pg_dump").args(["-Fc", "original", "-f"]).arg(archive.path()).succeed()?;
    let agent = pg_cdc_tests::Agent::start(&replica.publisher, &[])?;
    server.client("pg_restore").args(["-j", "3", "-d", "publisher"]).arg(archive.path()).succeed()?;
    drop(agent);
    replica.deliver("")?;
    assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?);
    Ok(())
}

#[test]
fn an_index_on_a_partition_does_not_wait_for_its_table() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, EVENTS)?;
    let mut other = replica.publisher.session()?;
    other.run("BEGIN; CREATE INDEX first ON high_a (kind)")?;
    replica.publisher.run("SET lock_timeout = '20s'; CREATE INDEX second ON low (kind)")?;
    other.run("COMMIT")?;
    replica.deliver("")?;
    assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?);
    Ok(())
}

#[test]
fn a_subscriber_that_is_partitioned_itself_gets_the_new_ones() -> Result<()> {
    let server = server()?;
    let table = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);";
    let schema =
        format!("{table} CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1)");
    let replica = Replica::declare(&server, &schema, PUBLISH_SCHEMA)?;
    replica.subscriber.run(&format!("{table} CREATE TABLE own PARTITION OF t FOR VALUES FROM (0) TO (20)"))?;
    replica.deliver("")?;
    replica.deliver(
        "CREATE TABLE middle PARTITION OF t FOR VALUES FROM (10) TO (20); CREATE TABLE high PARTITION OF t FOR VALUES FROM (20) TO (30);
         INSERT INTO t VALUES (11), (21)",
    )?;
    assert_eq!(
        replica.subscriber.rows("SELECT tableoid::regclass, id FROM t ORDER BY id")?,
        ["own|1", "own|11", "high|21"]
    );
    Ok(())
}
