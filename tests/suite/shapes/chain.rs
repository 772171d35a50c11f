//! A subscriber that captures and publishes what it gets.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server};

use super::{columns, node, subscribe};
use crate::stage::{T, assert_error, captured, server};

/// The first feeds the second, and that the third.
fn chain(server: &Server) -> Result<[Database<'_>; 3]> {
    let (first, last) = (node(server, "first", T)?, node(server, "last", "")?);
    let middle = node(server, "middle", "")?;
    subscribe(&first, "near", &middle, "").and_then(|()| subscribe(&middle, "far", &last, ""))?;
    let nodes = [first, middle, last];
    deliver(&nodes).map(|()| nodes)
}

fn deliver([first, middle, _]: &[Database; 3]) -> Result<()> {
    Agent::once(first).and_then(|_| Agent::once(middle)).map(drop)
}

#[test]
#[tag(NotLimited, "the middle's agent makes tables that this role could not publish")]
fn schema_changes_and_copies_follow_down_it() -> Result<()> {
    let server = server()?;
    let nodes @ [first, _, last] = &chain(&server)?;
    for sql in [
        "INSERT INTO t SELECT g, g FROM generate_series(1, 50) g",
        "ALTER TABLE t ADD n int DEFAULT 3; ALTER TABLE t RENAME v TO w; UPDATE t SET n = id WHERE id < 9",
        "ALTER TABLE t RENAME n TO x; ALTER TABLE t RENAME w TO n; ALTER TABLE t RENAME x TO w",
        "ALTER TABLE t ALTER w TYPE int USING w::int * 2",
        "CREATE TYPE mood AS ENUM ('a'); ALTER TABLE t ADD m mood DEFAULT 'a'",
        "ALTER TYPE mood ADD VALUE 'b'",
        "UPDATE t SET m = 'b'; CALL cdc.reinitialize_subscription('near')",
        "TRUNCATE t; INSERT INTO t VALUES (1, 1)",
    ] {
        first.run(sql).and_then(|()| deliver(nodes))?;
        first.ensure_equal(last, &["t"])?;
        assert_eq!(columns(last, "t")?, columns(first, "t")?, "{sql}");
    }
    first.run("CREATE TABLE u AS SELECT * FROM t").and_then(|()| deliver(nodes))?;
    first.ensure_equal(last, &["u"])
}

#[test]
#[tag(NotRemote, "only the extension takes an agent's word")]
fn history_down_the_chain_says_who_made_each_change() -> Result<()> {
    let server = server()?;
    let nodes @ [first, middle, last] = &chain(&server)?;
    first.run("CREATE ROLE clerk; CREATE ROLE buyer; GRANT ALL ON t TO clerk, buyer")?;
    middle.run("CALL cdc.enable_table('t')").and_then(|()| last.run("CALL cdc.enable_table('t')"))?;
    let mut session = first.session()?;
    session.run("SET application_name = till")?;
    for (id, user, context) in [
        (1, "clerk", ""),
        (2, "clerk", ""),
        (3, "buyer", ""),
        (4, "buyer", r#"SELECT cdc.set_context('{"ticket": 7}');"#),
    ] {
        session.run(&format!("SET SESSION AUTHORIZATION {user}"))?;
        session.run(&format!("{context} INSERT INTO t VALUES ({id})"))?;
    }
    deliver(nodes)?;
    let authors =
        "SELECT new_row->'id', changed_by, application_name, context FROM cdc.audit() WHERE operation = 'insert'";
    for db in [middle, last] {
        let expected = ["1|clerk|till|NULL", "2|clerk|till|NULL", "3|buyer|till|NULL", r#"4|buyer|till|{"ticket": 7}"#];
        assert_eq!(captured(db, authors)?, expected);
    }

    let forgery =
        r#"SET ROLE clerk; SELECT cdc_internal.relay_author(cdc_internal.caller(), '{"changed_by": "buyer"}')"#;
    assert_error(middle.error(forgery)?, "42501", &["REPLICATION"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "only the extension takes an agent's word")]
fn the_lag_from_end_to_end_counts_from_the_first_commit() -> Result<()> {
    let server = server()?;
    let [first, middle, _] = &chain(&server)?;
    first.run("INSERT INTO t VALUES (1)")?;
    first.run("SELECT pg_sleep(1)").and_then(|()| Agent::once(first))?;
    assert_eq!(captured(middle, "SELECT end_to_end_lag - lag >= '1 s' FROM cdc.subscription_status")?, ["t"]);
    Agent::once(middle)?;
    assert_eq!(middle.value("SELECT end_to_end_lag FROM cdc.subscription_status")?, "00:00:00");
    Ok(())
}
