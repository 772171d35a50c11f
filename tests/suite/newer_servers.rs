//! What only some versions of PostgreSQL can do. Each step runs from the version that has brought it.

use anyhow::Result;
use pg_cdc_tests::major_version;

use crate::replica::{Replica, dump};
use crate::stage::{T, assert_error, assert_mentions, captured, server};

tag_module!(NotRemote, "they choose their own kind of publisher");
tag_module!(MainPath, "they differ between versions");

#[test]
fn their_ddl_reaches_a_subscriber() -> Result<()> {
    let server = server()?;
    let schema = "CREATE EXTENSION btree_gist; CREATE TABLE t (id int PRIMARY KEY, a int, g int GENERATED ALWAYS AS (a * 2) STORED);
                  INSERT INTO t VALUES (1, 1), (2, NULL), (3, NULL)";
    let (replica, major) = (Replica::of_schema(&server, schema)?, major_version()?);
    for (since, step) in [
        (15, "ALTER TABLE t RENAME a TO b; ALTER TABLE t ALTER g TYPE bigint"),
        (15, "REINDEX TABLE CONCURRENTLY t"),
        (
            15,
            "SET restrict_nonsystem_relation_kind = view; ALTER TABLE t ADD c int; CREATE TABLE u (i int); TRUNCATE u",
        ),
        (17, "ALTER TABLE t ALTER g SET EXPRESSION AS (b * 3); INSERT INTO t VALUES (4, 4)"),
        (
            18,
            "ALTER TABLE u ADD FOREIGN KEY (i) REFERENCES t ON DELETE CASCADE NOT ENFORCED; INSERT INTO u VALUES (99)",
        ),
        (
            18,
            "CREATE TABLE rooms (id int, during daterange, PRIMARY KEY (id, during WITHOUT OVERLAPS));
              CREATE TABLE stays (room int, during daterange, FOREIGN KEY (room, PERIOD during) REFERENCES rooms);
              INSERT INTO rooms VALUES (1, '[2031-01-01,)'); UPDATE rooms SET id = 2",
        ),
    ] {
        if major >= since {
            replica.deliver(step)?;
            assert_eq!(dump(&replica.subscriber)?, dump(&replica.publisher)?, "after {step}");
        }
    }
    if major >= 18 {
        replica.deliver("ALTER TABLE t ADD CONSTRAINT nn NOT NULL b NOT VALID, ADD UNIQUE (b)")?;
        assert_error(
            replica.publisher.error("CALL cdc.enable_table('t', index_name => 't_b_key')")?,
            "22023",
            &["t_b_key"],
        );
        replica.deliver("DELETE FROM t WHERE b IS NULL; ALTER TABLE t VALIDATE CONSTRAINT nn")?;
        assert_error(replica.subscriber.error("INSERT INTO t VALUES (9)")?, "23502", &[]);
    }
    Ok(())
}

#[test]
fn what_a_subscriber_would_get_wrong_is_refused_or_reported() -> Result<()> {
    let server = server()?;
    let schema = format!("{T} CREATE TABLE p (a int, g int GENERATED ALWAYS AS (a * 2) STORED) PARTITION BY LIST (a)");
    let replica = Replica::of_schema(&server, &schema)?;
    let (db, reserved) = (&replica.publisher, r#"ALTER TABLE t ADD "system_user" text CHECK ("system_user" <> '')"#);
    if major_version()? == 15 {
        assert_error(db.error(reserved)?, "0A000", &["system_user", "Rename"]);
        return Ok(());
    }
    replica.deliver(reserved)?;
    let own_way = "CREATE TABLE p1 PARTITION OF p (g GENERATED ALWAYS AS (a * 100) STORED) DEFAULT";
    assert_error(db.error(own_way)?, "0A000", &["p1", "way of its own"]);
    if major_version()? >= 17 {
        db.run("ALTER DATABASE publisher SET event_triggers = off")?;
        assert_mentions(&captured(db, "SELECT object FROM cdc.diagnose()")?.concat(), &["setting event_triggers"]);
    }
    Ok(())
}
