//! Partitioned and inherited tables.

use anyhow::Result;

use crate::stage::{T, assert_past, captured, publisher, server};

tag_module!(NotOrdered, "they have no subscriber");

const P: &str = "CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);";
const ALL: &str = r#"SELECT "__$operation", id, v FROM cdc.get_all_changes_public_p(markers => true)"#;

#[test]
fn rows_that_come_or_go_with_a_partition_leave_a_marker() -> Result<()> {
    let server = server()?;
    let db =
        publisher(&server, &format!("{P} CREATE TABLE p1 (v text, id int NOT NULL); INSERT INTO p1 VALUES ('a', 1)"))?;
    db.run("CALL cdc.enable_table('p')")?;
    if db.has_event_triggers() {
        db.run("CALL cdc.pause_capture()")?;
    }
    let marker = "7|NULL|NULL";
    let mut expected = Vec::new();
    for (statement, changes) in [
        ("ALTER TABLE p ATTACH PARTITION p1 FOR VALUES FROM (0) TO (10)", &[marker][..]),
        ("INSERT INTO p VALUES (2, 'b')", &["2|2|b"]),
        ("CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20) PARTITION BY RANGE (id)", &[]),
        ("CREATE TABLE p21 PARTITION OF p2 DEFAULT", &[]),
        ("UPDATE p SET id = 11 WHERE id = 2", &["1|2|b", "2|11|b"]),
        ("DELETE FROM p21", &["1|11|b"]),
        ("TRUNCATE p1", &[marker]),
        ("TRUNCATE p", &["6|NULL|NULL"]),
        ("INSERT INTO p VALUES (3, 'c'), (13, 'd')", &["2|3|c", "2|13|d"]),
        ("ALTER TABLE p DETACH PARTITION p1 CONCURRENTLY", &[marker]),
        ("UPDATE p1 SET v = 'outside'", &[]),
        ("DROP TABLE p2", &[marker]),
    ] {
        db.run(statement)?;
        expected.extend_from_slice(changes);
    }
    db.run("CALL cdc.resume_capture()")?;
    assert_eq!(captured(&db, ALL)?, expected);
    assert_eq!(db.value("SELECT relreplident FROM pg_class WHERE relname = 'p1'")?, "d");
    Ok(())
}

#[test]
fn a_root_and_its_partition_are_each_captured_through_column_changes() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        &format!("{P} CREATE TABLE p1 (v text, id int NOT NULL); ALTER TABLE p ATTACH PARTITION p1 DEFAULT"),
    )?;
    db.run("CALL cdc.enable_table('p'); CALL cdc.enable_table('p1'); INSERT INTO p VALUES (1, 'a')")?;
    let before = db.value("SELECT cdc.wait_for_capture()")?;
    db.step("ALTER TABLE p ADD w int DEFAULT 7; ALTER TABLE p RENAME v TO name; UPDATE p SET w = 8")?;
    for instance in ["public_p", "public_p1"] {
        let rows = format!("SELECT id, name, w FROM cdc.get_all_changes_{instance}()");
        assert_eq!(captured(&db, &rows)?, ["1|a|7", "1|a|8"]);
        assert_past(&db, &format!("SELECT id, name, w FROM cdc.get_rows_as_of_{instance}('{before}')"), &["1|a|7"])?;
    }
    db.step("CALL cdc.disable_table('p1'); ALTER TABLE p ALTER name TYPE text USING upper(name); DELETE FROM p")?;
    let rows = r#"SELECT "__$operation", name FROM cdc.get_net_changes_public_p(markers => true)"#;
    assert_eq!(captured(&db, rows)?, ["7|NULL", "1|A"]);
    Ok(())
}

#[test]
fn a_parent_and_its_child_each_have_their_own_rows() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE kid (e int, PRIMARY KEY (id)) INHERITS (t)"))?;
    db.run("CALL cdc.enable_schema('public'); INSERT INTO t VALUES (1, 'p'); INSERT INTO kid VALUES (1, 'c', 5)")?;
    assert_past(&db, "SELECT * FROM cdc.get_rows_as_of_public_t(now())", &["1|p"])?;
    db.step("ALTER TABLE t ADD w int; UPDATE t SET w = 1; DELETE FROM ONLY t; TRUNCATE ONLY t")?;
    let parent = r#"SELECT "__$operation", v, w FROM cdc.get_all_changes_public_t(markers => true)"#;
    assert_eq!(captured(&db, parent)?, ["2|p|NULL", "4|p|1", "1|p|1", "6|NULL|NULL"]);
    assert_eq!(db.rows("SELECT v, e, w FROM cdc.get_all_changes_public_kid()")?, ["c|5|NULL", "c|5|1"]);
    Ok(())
}

#[test]
fn a_table_and_its_partitions_that_are_all_captured_can_be_dropped() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE p (i int) PARTITION BY LIST (i);
         CREATE TABLE a PARTITION OF p FOR VALUES IN (1); CREATE TABLE b PARTITION OF p DEFAULT",
    )?;
    db.run("CALL cdc.enable_table('a'); CALL cdc.enable_table('p'); CALL cdc.enable_table('b')")?;
    db.run("DROP TABLE a")?;
    assert_eq!(db.rows("SELECT source FROM cdc.capture_instances ORDER BY 1")?, ["p", "b", "NULL"]);
    db.run("DROP TABLE p")?;
    assert_eq!(
        captured(
            &db,
            "SELECT FROM cdc.capture_instances WHERE dropped_at IS NULL UNION ALL SELECT FROM cdc_internal.identities"
        )?,
        [""; 0]
    );
    assert_eq!(db.value("SELECT count(dropped_at) FROM cdc.capture_instances")?, "3");
    Ok(())
}

#[test]
fn a_detach_that_was_interrupted_is_reported_until_it_is_finished() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE p (i int) PARTITION BY LIST (i); CREATE TABLE a PARTITION OF p FOR VALUES IN (1)",
    )?;
    db.run("CALL cdc.enable_table('p'); INSERT INTO p VALUES (1)")?;
    let mut reader = db.session()?;
    reader.run("BEGIN; TABLE p")?;
    std::thread::scope(|scope| {
        let detaching = scope.spawn(|| db.error("ALTER TABLE p DETACH PARTITION a CONCURRENTLY"));
        db.wait_until("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'virtualxid'")?;
        detaching.join().expect("the detach panicked")
    })?;
    reader.run("COMMIT")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let advice = db.value("SELECT substring(advice FROM 'ALTER.*FINALIZE') FROM cdc.diagnose()")?;
    db.run(&advice)?;
    assert_eq!(captured(&db, "SELECT operation FROM cdc.audit()")?, ["insert", "rewrite"]);
    assert_eq!(db.rows("SELECT FROM cdc.diagnose()")?, [""; 0]);
    Ok(())
}
