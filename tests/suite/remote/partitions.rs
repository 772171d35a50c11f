//! Without event triggers, what comes and goes between two looks at the catalog.

use anyhow::Result;
use pg_cdc_tests::Role;

use super::{marked_by, server};
use crate::replica::Replica;

/// Table `p` has no key, so its updates would fail in a partition that was published with its own replica identity.
const SCHEMA: &str = "
    CREATE TABLE p (id int, v text) PARTITION BY LIST (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
    CREATE TABLE other (n int) PARTITION BY LIST (n);
    INSERT INTO p VALUES (1)";

#[test]
fn a_partition_that_is_written_between_two_looks_leaves_a_marker() -> Result<()> {
    let server = server(Role::Limited)?;
    let replica = Replica::of_schema(&server, SCHEMA)?;
    let db = &replica.publisher;
    db.run("CALL cdc.enable_table('p'); CALL cdc.enable_table('other')")?;
    let create = "CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2)";
    assert_eq!(marked_by(db, &[&format!("{create}; DROP TABLE p2; INSERT INTO p VALUES (1)")])?, [""; 0]);

    let write = "INSERT INTO p VALUES (2); UPDATE p SET v = 'x'; COMMIT";
    for ending in [
        "DROP TABLE p2",
        "ALTER TABLE p DETACH PARTITION p2; ALTER TABLE p2 SET SCHEMA elsewhere",
        "DROP TABLE p2; ALTER TABLE p ADD w int",
        "TRUNCATE p2",
    ] {
        let sql = format!("CREATE SCHEMA IF NOT EXISTS elsewhere; {create}; {write}; {ending}");
        assert_eq!(marked_by(db, &[&sql])?, ["public.p"], "{ending}");
        replica.deliver("")?;
    }
    assert_eq!(marked_by(db, &["INSERT INTO p VALUES (1), (2)"])?, [""; 0]);
    replica.deliver("")?;
    assert_eq!(db.rows("SELECT problem FROM cdc.diagnose()")?, [""; 0]);
    Ok(())
}

#[test]
fn a_partition_that_is_back_with_another_bound_takes_no_other_rows_along() -> Result<()> {
    let server = server(Role::Limited)?;
    let schema = format!("{SCHEMA}; CREATE TABLE rest PARTITION OF p DEFAULT");
    let replica = Replica::of_schema(&server, &schema)?;
    let db = &replica.publisher;
    db.run("CALL cdc.enable_table('p')")?;
    let moved =
        "ALTER TABLE p DETACH PARTITION p1; UPDATE p1 SET id = 5; ALTER TABLE p ATTACH PARTITION p1 FOR VALUES IN (5)";
    assert_eq!(marked_by(db, &[moved])?, ["public.p"]);
    replica.deliver("INSERT INTO p VALUES (1)")?;
    replica.deliver("TRUNCATE p1")?;
    assert_eq!(replica.subscriber.rows("SELECT id FROM p")?, ["1"]);
    Ok(())
}

#[test]
fn a_table_that_passes_through_a_published_schema_leaves_the_subscriber_equal() -> Result<()> {
    let server = server(Role::Limited)?;
    let replica = Replica::of_schema(&server, "CREATE TABLE t (id int PRIMARY KEY)")?;
    let passing = "CREATE TABLE u (id int); INSERT INTO u VALUES (1); INSERT INTO t TABLE u; COMMIT; DROP TABLE u";
    assert_eq!(marked_by(&replica.publisher, &[passing])?, [""; 0]);
    replica.deliver("")?;
    assert_eq!(replica.subscriber.value("SELECT id, to_regclass('u') FROM t")?, "1|NULL");
    Ok(())
}
