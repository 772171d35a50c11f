//! Databases that all take writes to the same tables.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server, wait_for};

use super::{ONCE, columns, node, subscribe};
use crate::replica::command;
use crate::stage::{T, assert_error, assert_mentions, assert_omits, captured, server};

tag_module!(NotRemote, "a node needs the extension");

pub const ROWS: &str = "SELECT * FROM t ORDER BY id";
const PROBLEMS: &str = "SELECT string_agg(problem, ' ') FROM cdc.diagnose()";
pub const CONFLICTS: &str =
    "SELECT key->>'id', conflict, winner, losing_row->>'v', winning_row->>'v' FROM pgcdc.conflicts ORDER BY 1, id";

/// Each subscription is named after its subscriber. The first node's snapshots fill the others.
pub fn join(nodes: &[Database], rule: &str) -> Result<()> {
    for (place, publisher) in nodes.iter().enumerate() {
        for subscriber in nodes.iter().filter(|other| other.name() != publisher.name()) {
            let options = format!(", two_way => true, conflicts => '{rule}', snapshot => {}", place == 0);
            subscribe(publisher, subscriber.name(), subscriber, &options)?;
        }
    }
    nodes.iter().try_for_each(|db| Agent::once(db).map(drop))
}

/// Nodes `a` and `b`, with rows 1 to 3 in `t`.
pub fn pair<'s>(server: &'s Server, rule: &str) -> Result<[Database<'s>; 2]> {
    let schema = format!("{T} INSERT INTO t SELECT generate_series(1, 3), 'old'");
    let nodes = [node(server, "a", &schema)?, node(server, "b", "")?];
    join(&nodes, rule).map(|()| nodes)
}

/// Runs agents on all nodes until nothing is left to deliver, and returns the rows that all of them then have.
pub fn exchange(nodes: &[Database]) -> Result<Vec<String>> {
    let _agents = nodes.iter().map(|db| Agent::start(db, &[])).collect::<Result<Vec<_>>>()?;
    let wait = "SELECT cdc.wait_for_subscription(subscription, '60 s') FROM cdc.subscription_status";
    nodes.iter().chain(nodes).try_for_each(|db| db.run(wait))?;
    for other in &nodes[1..] {
        assert_eq!(other.rows(ROWS)?, nodes[0].rows(ROWS)?, "in {}", other.name());
        assert_eq!(columns(other, "t")?, columns(&nodes[0], "t")?, "in {}", other.name());
    }
    nodes[0].rows(ROWS)
}

#[test]
fn each_change_is_made_once_on_each_node() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    a.run("CREATE TABLE log (v text); INSERT INTO log VALUES ('a'); CALL cdc.enable_table('t')")?;
    a.run("UPDATE t SET v = 'a' WHERE id = 1")?;
    b.run("UPDATE t SET id = 5 WHERE id = 2; DELETE FROM t WHERE id = 3; UPDATE t SET v = 'b' WHERE id = 5")?;
    assert_eq!(exchange(nodes)?, ["1|a", "5|b"]);
    b.run("INSERT INTO log VALUES ('b'); UPDATE t SET v = v || 'b'")?;
    assert_eq!(exchange(nodes)?, ["1|ab", "5|bb"]);
    for db in nodes {
        assert_eq!(db.rows("SELECT v FROM log ORDER BY v")?, ["a", "b"]);
        assert_mentions(
            &command(db, 0, &["validate", "--subscription", if db.name() == "a" { "b" } else { "a" }])?,
            &["equal"],
        );
    }
    assert_eq!(
        captured(a, "SELECT count(*) FROM cdc.audit() WHERE operation IN ('update', 'delete', 'insert')")?,
        ["6"]
    );
    assert_eq!(b.value("SELECT count(*) FROM cdc.agent_history WHERE event = 'schema'")?, "0");
    Ok(())
}

#[test]
fn two_copies_that_wait_for_each_other_end_when_one_node_gives_way() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    nodes.iter().try_for_each(|db| db.run(&format!("TRUNCATE t; INSERT INTO t VALUES (1, '{}')", db.name())))?;
    assert_mentions(&command(a, 1, ONCE)?, &["cannot be copied", "take_over_subscriber('b')"]);
    b.run("CALL cdc.drop_subscription('a')").and_then(|()| a.run("CALL cdc.take_over_subscriber('b')"))?;
    Agent::once(a).and_then(|_| subscribe(b, "a", a, ", two_way => true, snapshot => false"))?;
    b.run("INSERT INTO t VALUES (2, 'b')")?;
    assert_eq!(exchange(nodes)?, ["1|a", "2|b"]);
    Ok(())
}

#[test]
fn a_row_that_was_written_without_a_conversion_stops_whatever_the_rule() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "latest")?;
    a.run("ALTER TABLE t ALTER v TYPE text USING upper(v)").and_then(|()| b.run("INSERT INTO t VALUES (4, 'b')"))?;
    assert_mentions(&command(b, 1, ONCE)?, &["written without a migration", "public.t"]);
    b.run("CALL cdc.resume_subscription('a', on_conflict => 'overwrite')")?;
    assert_eq!(exchange(nodes)?, ["1|OLD", "2|OLD", "3|OLD", "4|b"]);
    Ok(())
}

#[test]
fn a_copy_sets_aside_the_rows_that_the_publisher_has_skipped() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    a.run("DELETE FROM t WHERE id = 1")?;
    b.run("INSERT INTO t VALUES (4, 'b'); DELETE FROM t WHERE id = 1")?;
    for (db, name) in [(a, "b"), (b, "a")] {
        command(db, 1, ONCE)?;
        db.run(&format!(
            "DO $$ DECLARE lsn pg_lsn := (SELECT error_lsn FROM cdc.subscription_status);
             BEGIN CALL cdc.skip_transaction('{name}', lsn); END $$"
        ))?;
    }
    a.run("CALL cdc.reinitialize_subscription('b', 't')").and_then(|()| Agent::once(b)).and_then(|_| Agent::once(a))?;
    assert_eq!(exchange(nodes)?, ["2|old", "3|old"]);
    assert_eq!(b.rows("TABLE pgcdc.t_aside_1")?, ["4|b"]);
    Ok(())
}

#[test]
fn a_repair_stays_on_the_node_that_it_mends() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    b.run("UPDATE t SET v = 'lost' WHERE id = 1; CALL cdc.drop_subscription('a')")?;
    subscribe(b, "a", a, ", two_way => true, snapshot => false").and_then(|()| Agent::once(b))?;
    command(a, 1, &["validate", "--subscription", "b"])?;
    command(a, 0, &["validate", "--subscription", "b", "--repair"])?;
    assert_eq!(exchange(nodes)?, ["1|old", "2|old", "3|old"]);
    assert_eq!(a.rows(CONFLICTS)?, [""; 0]);
    Ok(())
}

#[test]
fn a_table_that_goes_only_one_way_is_named() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    b.run("CALL cdc.drop_article('p', 't')")
        .and_then(|()| nodes.iter().try_for_each(|db| Agent::once(db).map(drop)))?;
    assert_mentions(&a.value(PROBLEMS)?, &["does not send back", "public.t"]);
    Ok(())
}

#[test]
fn the_other_node_goes_on_writing_through_a_migration() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    for (id, migration) in (10..).zip([
        "ALTER TABLE t ADD n int NOT NULL DEFAULT 7; ALTER TABLE t ALTER n SET DEFAULT 8",
        "ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME n TO v; ALTER TABLE t RENAME w TO n",
        "ALTER TABLE t ALTER v TYPE bigint, DROP n",
        "ALTER TABLE t ADD r float8 DEFAULT random()",
        "ALTER TABLE t RENAME TO u; ALTER TABLE u ADD x int DEFAULT 1; ALTER TABLE u RENAME TO t",
        "CREATE TYPE mood AS ENUM ('a'); ALTER TABLE t ADD m mood",
        "ALTER TYPE mood ADD VALUE 'b'",
    ]) {
        let [migrating, writing] = if id % 2 == 0 { [a, b] } else { [b, a] };
        migrating.run(migration)?;
        writing.run(&format!("INSERT INTO t (id) VALUES ({id})"))?;
        assert_eq!(exchange(nodes)?.len(), id - 6, "{migration}");
    }
    assert_eq!(b.value("SELECT v, enum_range(m) FROM t WHERE id = 10")?, "7|{a,b}");

    // Both run the same migration.
    nodes.iter().try_for_each(|db| db.run("ALTER TABLE t ADD twice int DEFAULT 2"))?;
    exchange(nodes)?;
    a.run("ALTER TABLE t ADD c int DEFAULT 1").and_then(|()| b.run("ALTER TABLE t ADD c int DEFAULT 2"))?;
    assert_mentions(&command(a, 1, ONCE)?, &["both nodes have added a column \"c\""]);
    Ok(())
}

#[test]
fn a_copy_waits_until_the_publisher_has_what_the_subscriber_wrote() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    for (id, cause) in [(4, "TRUNCATE t"), (5, "CALL cdc.reinitialize_subscription('b')")] {
        a.run(cause).and_then(|()| b.run(&format!("INSERT INTO t VALUES ({id}, 'b')")))?;
        assert_mentions(&command(a, 1, ONCE)?, &["cannot be copied while the subscriber has changes"]);
        exchange(nodes)?;
    }
    assert_eq!(b.rows(ROWS)?, ["4|b", "5|b"]);
    assert_eq!(b.value("SELECT count(*) FROM pg_tables WHERE tablename ~ 'aside'")?, "0");
    Ok(())
}

#[test]
fn in_a_mesh_a_change_waits_for_the_one_that_it_builds_on() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b, c] = &[node(&server, "a", T)?, node(&server, "b", "")?, node(&server, "c", "")?];
    join(nodes, "error")?;
    a.run("INSERT INTO t VALUES (1, 'a'); ALTER TABLE t ADD n int")?;
    command(a, 0, &["agent", "--once", "--subscription", "b"])?;
    b.run("UPDATE t SET v = 'b', n = 1")?;
    assert_mentions(&command(b, 1, ONCE)?, &["may build on changes", "\"b\""]);
    assert_eq!(c.value("SELECT count(*) FROM t")?, "0");
    assert_eq!(exchange(nodes)?, ["1|b|1"]);
    Ok(())
}

#[test]
fn a_third_node_joins_while_the_others_write() -> Result<()> {
    let server = server()?;
    let [a, b] = pair(&server, "latest")?;
    let nodes @ [a, b, c] = &[a, b, node(&server, "c", "")?];
    let on_trust = ", two_way => true, conflicts => 'latest', snapshot => false";
    subscribe(b, "c", c, on_trust)?;
    b.run("INSERT INTO t VALUES (4, 'by way of a')")
        .and_then(|()| command(b, 0, &["agent", "--once", "--subscription", "a"]))?;
    b.run("INSERT INTO t VALUES (5, 'directly')")?;
    subscribe(a, "c", c, ", two_way => true").and_then(|()| Agent::once(a))?;
    subscribe(c, "a", a, on_trust).and_then(|()| subscribe(c, "b", b, on_trust))?;
    c.run("DELETE FROM t WHERE id < 4")?;
    assert_eq!(exchange(nodes)?, ["4|by way of a", "5|directly"]);
    nodes.iter().try_for_each(|db| db.value("SELECT count(*) FROM pgcdc.conflicts").map(|count| assert_eq!(count, "0")))
}

#[test]
fn sequences_that_would_collide_are_named_with_what_mends_them() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int PRIMARY KEY GENERATED ALWAYS AS IDENTITY, v serial UNIQUE, other serial)";
    let nodes @ [a, b] = &[node(&server, "a", schema)?, node(&server, "b", "")?];
    join(nodes, "error")?;
    assert_mentions(
        &server.log()?,
        &["WARNING:  each node would take the same keys", "SEQUENCE public.t_id_seq INCREMENT"],
    );
    assert_mentions(&a.value(PROBLEMS)?, &["would take the same keys"]);
    let finding = "SELECT advice FROM cdc.diagnose() WHERE problem ~ 'sequences'";
    let advice = a.value(finding)?;
    assert_omits(&advice, "t_v_seq", "t_other_seq");
    let (here, there) = advice.trim_start_matches("On the publisher:").split_once("On the subscriber:").unwrap();
    a.run(here).and_then(|()| b.run(there))?;
    nodes.iter().try_for_each(|db| db.run("INSERT INTO t (other) SELECT generate_series(1, 20)"))?;
    assert_eq!(exchange(nodes)?.len(), 40);
    let _agent = Agent::start(a, &[])?;
    wait_for("the finding to go", || Ok(a.rows(finding)?.is_empty()))
}

#[test]
fn a_subscriber_that_is_not_enabled_has_its_rows_checked_and_can_become_a_node() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] =
        &[node(&server, "a", &format!("{T} INSERT INTO t VALUES (1, 'old')"))?, server.create_database("b")?];
    subscribe(a, "b", b, ", two_way => true, conflicts => 'publisher'").and_then(|()| Agent::once(a))?;
    b.run("UPDATE t SET v = 'b'").and_then(|()| a.run("UPDATE t SET v = 'a'")).and_then(|()| Agent::once(a))?;
    assert_eq!(b.rows(CONFLICTS)?, ["1|update_differs|publisher|b|a"]);
    assert_mentions(&a.value(PROBLEMS)?, &["nothing has come back"]);

    b.enable().and_then(|()| b.run("CALL cdc.create_publication('p', '{t}')"))?;
    subscribe(b, "a", a, ", two_way => true, snapshot => false")?;
    a.run("UPDATE t SET v = 'a again'")
        .and_then(|()| b.run("UPDATE t SET v = 'b again'; INSERT INTO t VALUES (2, 'b')"))?;
    assert_eq!(exchange(nodes)?, ["1|a again", "2|b"]);
    Ok(())
}

#[test]
fn what_cannot_be_two_way_is_refused() -> Result<()> {
    let server = server()?;
    let [a, b] = &pair(&server, "latest")?;
    a.run("CALL cdc.create_publication('q', '{t}')")?;
    for (call, words) in [
        ("create_subscription('s', 'q', two_way => true)", "only one publication may"),
        ("create_subscription('s', 'p', two_way => true, conflicts => 'error')", "have conflicts => 'latest'"),
        ("create_subscription('s', 'p', two_way => true, read_only => true)", "takes writes"),
        ("create_subscription('s', 'p', conflicts => 'latest')", "is not two-way"),
        ("alter_subscription('b', conflicts => 'first')", "latest"),
        ("alter_article('p', 't', where_clause => 'id > 0')", "is two-way"),
    ] {
        assert_error(a.error(&format!("CALL cdc.{call}"))?, "22023", &[words]);
    }
    assert_mentions(&command(a, 1, &["cutover", "--subscription", "b"])?, &["shares its tables"]);
    b.run("CALL cdc.drop_subscription('a')").and_then(|()| subscribe(b, "back", a, ", snapshot => false"))?;
    assert_mentions(&command(b, 1, ONCE)?, &["loop of subscriptions", "two_way => true"]);
    Ok(())
}
