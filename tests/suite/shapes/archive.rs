//! Articles that carry only some operations.

use anyhow::Result;
use pg_cdc_tests::{Agent, Server};

use super::columns;
use crate::replica::Replica;
use crate::stage::{T, assert_error, assert_mentions, server};

const ROWS: &str = "SELECT * FROM t ORDER BY 1, 2";
const CONFLICTS: &str = "SELECT conflict, losing_row->>'v', winning_row->>'v' FROM pgcdc.conflicts ORDER BY id";

/// It has had its snapshot of `t`.
fn carrying<'s>(server: &'s Server, schema: &str, operations: &str) -> Result<Replica<'s>> {
    let calls =
        format!("CALL cdc.create_publication('p'); CALL cdc.add_article('p', 't', operations => '{operations}')");
    let replica = Replica::declare(server, schema, &calls)?;
    Agent::once(&replica.publisher).map(|_| replica)
}

/// It has rows 1 and 2, of which the publisher has deleted the first.
fn archive(server: &Server) -> Result<Replica<'_>> {
    let replica = carrying(server, &format!("{T} INSERT INTO t VALUES (1, 'one'), (2, 'two')"), "{insert,update}")?;
    assert_eq!(after(&replica, "DELETE FROM t WHERE id = 1")?, ["1|one", "2|two"]);
    Ok(replica)
}

fn after(replica: &Replica, sql: &str) -> Result<Vec<String>> {
    replica.publisher.step(sql).and_then(|()| Agent::once(&replica.publisher))?;
    replica.subscriber.rows(ROWS)
}

#[test]
fn it_keeps_what_is_deleted_or_truncated_through_every_copy() -> Result<()> {
    let server = server()?;
    let replica = archive(&server)?;
    let kept = ["1|one", "2|second", "3|three"];
    assert_eq!(after(&replica, "UPDATE t SET v = 'second'; TRUNCATE t; INSERT INTO t VALUES (3, 'three')")?, kept);
    for call in ["('s', 't')", "('s')"] {
        assert_eq!(after(&replica, &format!("CALL cdc.reinitialize_subscription{call}"))?, kept);
    }
    assert_mentions(&replica.command(0, &["validate", "--subscription", "s", "--repair"])?, &["equal"]);
    assert_eq!(replica.subscriber.rows(ROWS)?, kept);
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM pgcdc.conflicts")?, "0");
    assert_eq!(replica.publisher.value("SELECT operations FROM cdc.articles")?, "{insert,update}");
    Ok(())
}

#[test]
fn a_row_whose_key_comes_back_is_kept_among_the_conflicts() -> Result<()> {
    let server = server()?;
    let replica = archive(&server)?;
    assert_eq!(after(&replica, "INSERT INTO t VALUES (1, 'again')")?, ["1|again", "2|two"]);
    assert_eq!(after(&replica, "DELETE FROM t WHERE id = 1; UPDATE t SET id = 1")?, ["1|two"]);
    replica.publisher.run("CALL cdc.pause_subscription('s')")?;
    replica.publisher.run("DELETE FROM t; INSERT INTO t VALUES (1, 'copied')")?;
    replica.publisher.run("CALL cdc.reinitialize_subscription('s')")?;
    assert_eq!(after(&replica, "CALL cdc.resume_subscription('s')")?, ["1|copied"]);
    let conflicts = ["insert_exists|one|again", "insert_exists|again|two", "copy_differs|two|copied"];
    assert_eq!(replica.subscriber.rows(CONFLICTS)?, conflicts);
    Ok(())
}

#[test]
#[tag(NotLimited, "without event triggers, DDL is found only by looking")]
fn a_row_that_comes_and_goes_between_a_migration_and_its_copy_is_kept() -> Result<()> {
    let server = server()?;
    let replica = archive(&server)?;
    replica.publisher.run("ALTER TABLE t ADD r float8 DEFAULT 1 + 0 * random()")?;
    replica.publisher.run("INSERT INTO t VALUES (3, 'brief', 3); UPDATE t SET r = 4 WHERE id = 3")?;
    assert_eq!(after(&replica, "DELETE FROM t WHERE id = 3")?, ["1|one|NULL", "2|two|1", "3|brief|4"]);
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM pgcdc.conflicts")?, "0");
    Ok(())
}

#[test]
fn new_constraints_and_types_do_not_refuse_the_rows_that_it_keeps() -> Result<()> {
    let server = server()?;
    let replica = archive(&server)?;
    let migration = "UPDATE t SET v = '2'; ALTER TABLE t ADD UNIQUE (v), ADD CHECK (id > 1);
                     ALTER TABLE t ALTER v TYPE int USING v::int; ALTER TABLE t ADD n int;
                     UPDATE t SET n = 0; ALTER TABLE t ALTER n SET NOT NULL;
                     DELETE FROM t; INSERT INTO t VALUES (3, 2, 0)";
    assert_eq!(after(&replica, migration)?, ["1|one|NULL", "2|2|0", "3|2|0"]);
    assert_eq!(columns(&replica.subscriber, "t")?, "id integer, n integer, v text");
    Ok(())
}

#[test]
fn a_column_that_the_publisher_drops_keeps_its_values() -> Result<()> {
    let server = server()?;
    let replica = archive(&server)?;
    let migration = "ALTER TABLE t DROP v; ALTER TABLE t ADD v int DEFAULT 7; INSERT INTO t VALUES (3, 8)";
    assert_eq!(after(&replica, migration)?, ["1|one|7", "2|two|7", "3|NULL|8"]);
    let copied = after(&replica, "ALTER TABLE t DROP v, ADD n int DEFAULT random() * 0")?;
    assert_eq!(copied, ["1|one|7|NULL", "2|two|7|0", "3|NULL|8|0"]);
    assert_eq!(columns(&replica.subscriber, "t")?, "id integer, n integer, v_dropped_1 text, v_dropped_2 integer");
    Ok(())
}

#[test]
fn a_dropped_columns_domain_does_not_hold_for_later_rows() -> Result<()> {
    let server = server()?;
    let schema = "CREATE DOMAIN filled AS text DEFAULT 'none'; CREATE DOMAIN required AS int NOT NULL;
                  CREATE TABLE t (id int PRIMARY KEY, v filled, n required); INSERT INTO t VALUES (1, 'one', 1)";
    let replica = carrying(&server, schema, "{insert}")?;
    replica.subscriber.run("CREATE VIEW report AS SELECT id, v FROM t")?;
    let migration = "ALTER TABLE t DROP v, DROP n; INSERT INTO t VALUES (2)";
    assert_eq!(after(&replica, migration)?, ["1|one|1", "2|NULL|NULL"]);
    assert_eq!(replica.subscriber.rows("SELECT v FROM report ORDER BY id")?, ["one", "NULL"]);
    Ok(())
}

#[test]
fn a_copy_fills_a_new_column_though_updates_are_not_carried() -> Result<()> {
    let server = server()?;
    let replica = carrying(&server, &format!("{T} INSERT INTO t VALUES (1, 'first')"), "{insert}")?;
    let migration =
        "UPDATE t SET v = 'later'; ALTER TABLE t ADD n int DEFAULT 0; CALL cdc.reinitialize_subscription('s')";
    assert_eq!(after(&replica, migration)?, ["1|first|0"]);
    Ok(())
}

#[test]
fn without_a_key_a_copy_adds_only_the_rows_that_it_lacks() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'a'), (1, 'a'), (2, 'b')";
    let replica = carrying(&server, schema, "{insert}")?;
    replica.publisher.run("DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (1, 'a')")?;
    assert_eq!(after(&replica, "CALL cdc.reinitialize_subscription('s')")?, ["1|a", "1|a", "1|a", "2|b"]);
    Ok(())
}

#[test]
fn a_change_to_a_row_that_was_never_carried_is_passed_over() -> Result<()> {
    let server = server()?;
    let replica = carrying(&server, &format!("{T} INSERT INTO t VALUES (1, 'a'), (2, 'b')"), "{update,delete}")?;
    let writes = "INSERT INTO t VALUES (3, 'c'); UPDATE t SET v = 'new'; DELETE FROM t WHERE id > 1";
    assert_eq!(after(&replica, writes)?, ["1|new"]);
    Ok(())
}

#[test]
fn operations_are_checked() -> Result<()> {
    let server = server()?;
    let db = archive(&server)?.publisher;
    for operations in ["{}", "{upsert}", "{insert,NULL}"] {
        let error = db.error(&format!("CALL cdc.alter_article('p', 't', operations => '{operations}')"))?;
        assert_error(error, "22023", &["insert, update, delete and truncate"]);
    }
    let error = db.error("CALL cdc.create_subscription('lake', 'p', '/lake', format => 'delta')")?;
    assert_error(error, "22023", &["take all operations"]);
    Ok(())
}
