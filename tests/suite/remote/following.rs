//! Schema changes where they differ from local ones. Without event triggers each is followed, marked, or a gap.

use anyhow::Result;
use pg_cdc_tests::Role;

use super::server;
use crate::replica::Replica;
use crate::stage::{T, assert_error, assert_mentions, captured, publisher};

tag_module!(Slow, "each takes a publisher and a distributor through many steps");

#[test]
fn a_change_in_a_backlog_is_followed_or_told_of_and_the_subscriber_ends_equal() -> Result<()> {
    let server = server(Role::Limited)?;
    let schema = "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, v text, e e); INSERT INTO t VALUES (0, 'a', 'a')";
    let replica = Replica::of_schema(&server, schema)?;
    let db = &replica.publisher;
    db.run("CALL cdc.enable_table('t')")?;
    let steps = [
        ("ALTER TABLE t ADD n int DEFAULT 5", "followed"),
        ("ALTER TABLE t RENAME v TO w", "followed"),
        (
            "ALTER TYPE e ADD VALUE 'b'; COMMIT; UPDATE t SET e = 'b' WHERE id = 1; ALTER TYPE e RENAME VALUE 'b' TO 'c'",
            "ZC003",
        ),
        ("CREATE INDEX ON t (n); ALTER TABLE t DROP n", "followed"),
        ("ALTER TABLE t ALTER w TYPE text USING upper(w)", "ZC003"),
        ("ALTER TYPE e RENAME VALUE 'a' TO 'z'", "ZC003"),
        ("ALTER TABLE t ADD r float8 DEFAULT random()", "ZC003"),
        ("ALTER TABLE t DROP w; ALTER TABLE t ADD w text", "ZC001"),
        ("ALTER TABLE t ADD x int; INSERT INTO t (id, x) VALUES (-1, 1); ALTER TABLE t DROP x", "ZC001"),
        (
            "ALTER PUBLICATION pg_cdc DROP TABLE t; DELETE FROM t WHERE id = 1; ALTER PUBLICATION pg_cdc ADD TABLE t",
            "ZC003",
        ),
    ];
    for (id, (ddl, outcome)) in (1..).zip(steps) {
        let start = db.value("SELECT cdc.wait_for_capture() + 1")?;
        db.run("CALL cdc.pause_capture()")?;
        db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
        db.run(&format!("INSERT INTO t (id) VALUES ({id}); {ddl}; INSERT INTO t (id) VALUES ({id} + 100)"))?;
        db.run("CALL cdc.resume_capture()")?;
        let ids = format!("SELECT id FROM cdc.get_all_changes_public_t('{start}')");
        match outcome {
            "followed" => assert_eq!(db.rows(&ids)?, [id, id + 100].map(|id| id.to_string()), "{ddl}"),
            sqlstate => assert_eq!(db.error(&ids)?.code().code(), sqlstate, "{ddl}"),
        }
        replica.deliver("")?;
    }
    // The agent cannot tell the row whose DELETE it never saw from one of the subscriber's own.
    assert_mentions(&db.value("SELECT problem FROM cdc.diagnose()")?, &["1 rows of public.t aside"]);
    Ok(())
}

#[test]
fn what_would_have_been_refused_is_reported() -> Result<()> {
    let server = server(Role::Limited)?;
    let replica = Replica::of_schema(&server, &format!("{T} CREATE TABLE u (i int)"))?;
    let db = &replica.publisher;
    assert_eq!(db.value("SELECT relreplident FROM pg_class WHERE relname = 't'")?, "f");
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('u')")?;

    db.run("CREATE PUBLICATION theirs FOR TABLE t (id)")?;
    assert_mentions(
        &db.value("SELECT * FROM cdc.diagnose()")?,
        &["error|log|table public.t", "publication theirs", "UPDATE"],
    );
    db.run("DROP PUBLICATION theirs")?;

    let start = db.value("SELECT cdc.wait_for_capture() + 1")?;
    db.run("ALTER TABLE t REPLICA IDENTITY DEFAULT; INSERT INTO t VALUES (1); UPDATE t SET v = 'x'; INSERT INTO u VALUES (1)")?;
    assert_eq!(captured(db, &format!("SELECT i FROM cdc.get_all_changes_public_u('{start}')"))?, ["1"]);
    assert_error(db.error(&format!("SELECT cdc.get_all_changes_public_t('{start}')"))?, "ZC001", &["gap"]);
    let problem = db.value("SELECT problem FROM cdc.diagnose() WHERE object = 'table public.t'")?;
    assert_mentions(&problem, &["replica identity"]);
    db.run("CALL cdc.restart_capture()")?;
    replica.deliver("")?;
    assert_eq!(db.rows("SELECT problem FROM cdc.diagnose()")?, [""; 0]);
    Ok(())
}

#[test]
fn a_new_partition_is_marked_and_a_dropped_table_keeps_its_history() -> Result<()> {
    let server = server(Role::Limited)?;
    let db = publisher(&server, "CREATE TABLE p (id int) PARTITION BY LIST (id)")?;
    db.run("CALL cdc.enable_table('p')")?;
    db.run("CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); INSERT INTO p VALUES (1)")?;
    db.run("DELETE FROM p")?;
    assert_eq!(captured(&db, "SELECT operation FROM cdc.audit()")?, ["rewrite", "delete"]);
    db.run("DROP TABLE p")?;
    assert_eq!(captured(&db, "SELECT count(*), to_regclass('p') FROM cdc.capture_instances")?, ["1|NULL"]);
    let deleted = r#"SELECT id FROM cdc.get_all_changes_public_p(markers => true) WHERE "__$operation" = 1"#;
    assert_eq!(db.rows(deleted)?, ["1"]);
    Ok(())
}

#[test]
fn a_table_that_has_got_another_owner_can_be_released() -> Result<()> {
    let server = server(Role::Limited)?;
    let db = publisher(&server, &format!("{T} CREATE ROLE other; CREATE TABLE u (i int)"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('u')")?;
    db.run("ALTER TABLE t OWNER TO other; ALTER TABLE u OWNER TO other; CALL cdc.disable_table('t')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(db.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1")?, ["control", "u"]);
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.value("SELECT to_regnamespace('cdc_internal')")?, "NULL");
    Ok(())
}

#[test]
fn event_triggers_hold_up_no_unrelated_ddl_and_tell_using_from_a_cast() -> Result<()> {
    let server = server(Role::Superuser)?;
    let schema = r#"CREATE TABLE t ("A" int, "a" int); CREATE SEQUENCE s; CREATE TYPE e AS ENUM ()"#;
    let db = Replica::of_schema(&server, schema)?.publisher;
    db.run("CALL cdc.enable_table('t')")?;
    let mut altering = db.session()?;
    altering.run("BEGIN; ALTER TABLE t ADD x int")?;
    db.session()?.0.batch_execute("SET lock_timeout = '5s'; ALTER SEQUENCE s RESTART; ALTER TYPE e ADD VALUE 'a'")?;
    altering.run("COMMIT")?;

    for (column, markers) in [("A", "0"), ("a", "1")] {
        db.run(&format!(r#"ALTER TABLE t ALTER "{column}" TYPE bigint USING "A"::bigint"#))?;
        assert_eq!(db.value("SELECT count(*) FROM cdc.get_all_changes_public_t(markers => true)")?, markers);
    }
    Ok(())
}
