//! What the subscriber has written itself is set aside, and not deleted, when its table is emptied.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::replica::Replica;
use crate::stage::{T, assert_mentions, server};

const REWRITE: &str = "ALTER TABLE t ALTER v TYPE text USING upper(v)";

/// The rows of each table that has been set aside, which is then dropped.
fn take_aside(replica: &Replica) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    for table in replica.subscriber.rows("SELECT oid::regclass FROM pg_class WHERE relname ~ '_aside_\\d+$'")? {
        rows.extend(replica.subscriber.rows(&format!("SELECT * FROM {table} ORDER BY 1"))?);
        replica.subscriber.run(&format!("DROP TABLE {table}"))?;
    }
    Ok(rows)
}

#[test]
fn a_migration_sets_them_aside_and_says_where() -> Result<()> {
    let server = server()?;
    let schema =
        "CREATE TYPE e AS ENUM ('x'); CREATE TABLE t (id int PRIMARY KEY, v text, e e); INSERT INTO t VALUES (1, 'a')";
    let replica = Replica::of_schema(&server, schema)?;
    replica.subscriber.run("INSERT INTO t VALUES (100, 'mine', 'x'), (101, NULL, NULL)")?;
    let told = ["set 2 rows of public.t aside", "t_aside_1", "may be the subscriber's own"];
    assert_mentions(&replica.deliver("ALTER TABLE t ADD token uuid DEFAULT gen_random_uuid()")?, &told);
    assert_mentions(&replica.publisher.value("SELECT problem FROM cdc.diagnose()")?, &told);
    assert_eq!(take_aside(&replica)?, ["100|mine|x", "101|NULL|NULL"]);
    replica.deliver("CALL cdc.resume_subscription('s')")?;
    assert_eq!(replica.publisher.value("SELECT count(*) FROM cdc.diagnose()")?, "0");
    Ok(())
}

#[test]
fn so_does_every_other_way_in_which_a_table_is_emptied() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{T} INSERT INTO t VALUES (1, 'A'), (2, 'B'), (3, 'C'); CREATE TABLE keyless AS SELECT 1 AS i;
         CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
         CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); INSERT INTO p VALUES (1), (11)"
    );
    let replica = Replica::of_schema(&server, &schema)?;
    let mine = "INSERT INTO t VALUES (100, 'mine')";
    for (own, change, expected) in [
        ("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (100, 'mine')", REWRITE, &["100|mine"][..]),
        (mine, &format!("{REWRITE}; INSERT INTO t VALUES (100, 'theirs')"), &["100|mine"]),
        ("", "DELETE FROM t WHERE id = 100", &[]),
        (mine, "CALL cdc.alter_article('p', 't', where_clause => 'id > 0')", &["100|mine"]),
        (mine, "CALL cdc.reinitialize_subscription('s')", &["100|mine"]),
        (
            mine,
            "DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'A')",
            &["2|B", "3|C", "100|mine"],
        ),
        (mine, "TRUNCATE t; INSERT INTO t VALUES (1, 'A')", &["100|mine"]),
        ("INSERT INTO keyless VALUES (7)", "ALTER TABLE keyless ADD r float8 DEFAULT random()", &["7"]),
        ("INSERT INTO p VALUES (2)", "TRUNCATE p1", &["1", "2"]),
        ("ALTER TABLE t ADD note text; UPDATE t SET note = 'mine'", REWRITE, &["1|A|mine"]),
    ] {
        replica.subscriber.run(own)?;
        replica.deliver(change)?;
        assert_eq!(take_aside(&replica)?, expected, "after {change}");
    }
    Ok(())
}

#[test]
fn the_publishers_own_rows_are_not_set_aside() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{T} INSERT INTO t SELECT g, 'a' FROM generate_series(1, 100) g;
         CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
         CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); INSERT INTO p VALUES (1), (11), (12)"
    );
    let replica = Replica::of_schema(&server, &schema)?;
    for change in [
        "DELETE FROM t WHERE id < 10; INSERT INTO t VALUES (200); UPDATE t SET id = 201 WHERE id = 10",
        REWRITE,
        &format!("{REWRITE}; DELETE FROM t WHERE id < 20; UPDATE t SET id = 202 WHERE id = 20"),
        "ALTER TABLE t ALTER id TYPE text USING 'k' || id",
        "CALL cdc.alter_article('p', 't', where_clause => $$id > 'k5'$$)",
        "TRUNCATE t; INSERT INTO t VALUES ('z'); TRUNCATE t; TRUNCATE p1",
        "DROP TABLE p2",
    ] {
        replica.deliver(change)?;
        assert_eq!(take_aside(&replica)?, [""; 0], "after {change}");
    }
    Ok(())
}

#[test]
fn they_are_found_on_a_subscriber_of_the_first_release_too() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{T} INSERT INTO t VALUES (1, 'a')"))?;
    replica.subscriber.run(
        "DROP TABLE pgcdc.publishers, pgcdc.row_counts, pgcdc.objects, pgcdc.large_objects, pgcdc.conflicts;
              INSERT INTO t VALUES (100, 'mine')",
    )?;
    replica.publisher.run("INSERT INTO t VALUES (2, 'b')").and_then(|()| Agent::once(&replica.publisher))?;
    replica.deliver(REWRITE)?;
    assert_eq!(take_aside(&replica)?, ["100|mine"]);
    Ok(())
}

#[test]
fn and_in_a_table_whose_owner_lacks_the_agents_rights() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{T} INSERT INTO t VALUES (1, 'a')"))?;
    replica.subscriber.run("CREATE ROLE plain; ALTER TABLE t OWNER TO plain")?;
    for change in [REWRITE, "TRUNCATE t; INSERT INTO t VALUES (1, 'A')"] {
        replica.subscriber.run("INSERT INTO t VALUES (100, 'mine')")?;
        replica.deliver(change)?;
        assert_eq!(take_aside(&replica)?, ["100|mine"], "after {change}");
    }
    Ok(())
}

#[test]
fn and_in_a_table_that_was_taken_on_trust() -> Result<()> {
    let server = server()?;
    let schema = format!("{T} INSERT INTO t VALUES (1, 'a'); CREATE TABLE keyless AS SELECT 1 AS i");
    let replica = Replica::of_schema(&server, &schema)?;
    replica.subscriber.run("INSERT INTO keyless VALUES (7)")?;
    replica.publisher.run("CALL cdc.drop_subscription('s')")?;
    let subscriber = replica.subscriber.conninfo();
    replica.publisher.run(&format!("CALL cdc.create_subscription('s', 'p', $${subscriber}$$, snapshot => false)"))?;
    Agent::once(&replica.publisher)?;

    replica.subscriber.run("INSERT INTO t VALUES (100, 'mine')")?;
    replica.deliver("TRUNCATE t; ALTER TABLE keyless ADD r float8 DEFAULT random()")?;
    let mut aside = take_aside(&replica)?;
    aside.sort();
    assert_eq!(aside, ["100|mine", "1|a", "7"]);
    Ok(())
}

#[test]
fn nobody_reads_them_there_who_could_not_before() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    replica.subscriber.run(
        "CREATE ROLE reader IN ROLE pg_read_all_data; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
         ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC; INSERT INTO t VALUES (100, 'mine')",
    )?;
    replica.deliver("TRUNCATE t")?;
    assert_eq!(replica.subscriber.value("SELECT has_table_privilege('public', 'pgcdc.t_aside_1', 'SELECT')")?, "f");
    assert_eq!(replica.subscriber.value("SET ROLE reader; SELECT count(*) FROM pgcdc.t_aside_1")?, "0");
    assert_eq!(take_aside(&replica)?, ["100|mine"]);
    Ok(())
}
