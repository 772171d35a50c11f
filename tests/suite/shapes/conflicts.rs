//! Two nodes that change the same rows.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database};

use super::two_way::{CONFLICTS, ROWS, exchange, join, pair};
use super::{ONCE, node};
use crate::replica::command;
use crate::stage::{BIG, T, assert_mentions, server};

tag_module!(NotRemote, "a node needs the extension");

/// Rows 1 to 4 each meet another kind of conflict. `b` writes later.
fn quarrel([a, b]: &[Database; 2]) -> Result<()> {
    a.run("UPDATE t SET v = 'a' WHERE id < 3; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (4, 'a')")?;
    b.run("UPDATE t SET v = 'b' WHERE id <> 2; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (4, 'b')")
}

/// Lets a node's one subscription run into a conflict, and makes this choice there.
fn decide(db: &Database, choice: &str) -> Result<()> {
    let name = db.value("SELECT subscription FROM cdc.subscription_status")?;
    command(db, 1, ONCE)?;
    db.run(&format!("CALL cdc.resume_subscription('{name}', on_conflict => '{choice}')"))
}

#[test]
fn without_a_rule_a_conflict_stops_both_directions_until_a_person_decides() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    quarrel(nodes)?;
    for db in nodes {
        let words = ["conflict: the row to update has other values", "(id)=(1)", "'overwrite'", "'keep'"];
        assert_mentions(&command(db, 1, ONCE)?, &words);
    }
    assert_eq!(b.rows(ROWS)?, ["1|b", "3|b", "4|b"]);
    a.run("CALL cdc.resume_subscription('b', on_conflict => 'overwrite')")?;
    b.run("CALL cdc.resume_subscription('a', on_conflict => 'keep')")?;
    assert_eq!(exchange(nodes)?, ["1|a", "2|a", "4|a"]);
    assert_eq!(b.rows("SELECT count(*) FROM pgcdc.conflicts WHERE winner = 'publisher'")?, ["4"]);
    Ok(())
}

#[test]
fn the_same_choice_in_both_directions_is_refused() -> Result<()> {
    for (choice, opposite, rows) in
        [("overwrite", "keep", ["1|a", "2|a", "4|a"]), ("keep", "overwrite", ["1|b", "3|b", "4|b"])]
    {
        let server = server()?;
        let nodes @ [a, b] = &pair(&server, "error")?;
        quarrel(nodes).and_then(|()| decide(a, choice)).and_then(|()| Agent::once(a))?;
        let before = a.rows(ROWS)?;
        decide(b, choice)?;
        let words = ["could leave the nodes different", "(id)=(1)", &format!("on_conflict => '{opposite}'")];
        assert_mentions(&command(b, 1, ONCE)?, &words);
        assert_eq!(a.rows(ROWS)?, before);
        decide(b, opposite)?;
        assert_eq!(exchange(nodes)?, rows);
    }
    Ok(())
}

#[test]
fn of_two_equal_choices_that_are_made_at_once_one_must_be_changed() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    quarrel(nodes).and_then(|()| nodes.iter().try_for_each(|db| decide(db, "overwrite")))?;
    for db in nodes {
        assert_mentions(&command(db, 1, ONCE)?, &["could leave the nodes different"]);
    }
    decide(a, "keep").and_then(|()| b.run("CALL cdc.resume_subscription('a')"))?;
    assert_eq!(exchange(nodes)?, ["1|b", "3|b", "4|b"]);
    Ok(())
}

#[test]
fn a_transaction_that_has_won_one_row_and_lost_another_is_skipped_and_repaired() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    b.run("UPDATE t SET v = 'b'")?;
    for (id, choice) in [(1, "overwrite"), (2, "keep")] {
        a.run(&format!("UPDATE t SET v = 'a' WHERE id = {id}")).and_then(|()| decide(a, choice))?;
    }
    Agent::once(a)?;
    for choice in ["overwrite", "keep"] {
        decide(b, choice)?;
        assert_mentions(&command(b, 1, ONCE)?, &["could leave the nodes different", "--repair"]);
    }
    let lsn = b.value("SELECT error_lsn FROM cdc.subscription_status")?;
    b.run(&format!("CALL cdc.skip_transaction('a', '{lsn}')"))?;
    command(b, 0, &["validate", "--subscription", "a", "--repair"])?;
    assert_eq!(exchange(nodes)?, ["1|a", "2|b", "3|b"]);
    Ok(())
}

#[test]
fn a_choice_is_checked_though_the_row_is_as_its_change_expects() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    a.run("UPDATE t SET v = v WHERE id = 1").and_then(|()| b.run("UPDATE t SET v = 'b' WHERE id = 1"))?;
    decide(a, "overwrite").and_then(|()| Agent::once(a)).and_then(|_| decide(b, "overwrite"))?;
    assert_mentions(&command(b, 1, ONCE)?, &["could leave the nodes different"]);
    decide(b, "keep")?;
    assert_eq!(exchange(nodes)?, ["1|old", "2|old", "3|old"]);
    Ok(())
}

#[test]
fn a_choice_leaves_to_the_rule_the_rows_that_it_can_settle() -> Result<()> {
    let server = server()?;
    let schema = format!("{T} INSERT INTO t VALUES (1, 'old'); CREATE TABLE keyless AS SELECT 1 n");
    let nodes @ [a, b] = &[node(&server, "a", &schema)?, node(&server, "b", "")?];
    join(nodes, "latest")?;
    for db in nodes {
        db.run(&format!("UPDATE t SET v = '{}'; DELETE FROM keyless", db.name()))?;
    }
    decide(a, "keep").and_then(|()| decide(b, "keep"))?;
    assert_eq!(exchange(nodes)?, ["1|b"]);
    Ok(())
}

#[test]
fn a_choice_is_checked_against_each_of_the_changes_that_were_captured_together() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    a.run("CALL cdc.pause_capture()")?;
    [a, a, b].into_iter().try_for_each(|db| db.run(&format!("UPDATE t SET v = v || '{}' WHERE id = 1", db.name())))?;
    a.run("CALL cdc.resume_capture()").and_then(|()| decide(a, "overwrite")).and_then(|()| decide(b, "overwrite"))?;
    assert_mentions(&command(b, 1, ONCE)?, &["could leave the nodes different"]);
    decide(b, "keep").and_then(|()| decide(a, "overwrite"))?;
    assert_eq!(exchange(nodes)?, ["1|oldaa", "2|old", "3|old"]);
    Ok(())
}

#[test]
fn a_change_cannot_overwrite_one_that_has_won_before_it_was_captured() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    let agent = Agent::start(b, &[])?;
    let deliver = |id: i32| {
        b.run(&format!("UPDATE t SET v = 'b' WHERE id = {id}"))?;
        b.run("SELECT cdc.wait_for_subscription('a', '60 s')")
    };
    // An agent waits for the subscriber's capture before its first change to a table.
    deliver(2).and_then(|()| a.run("CALL cdc.pause_capture()"))?;
    a.run("UPDATE t SET v = v WHERE id = 1").and_then(|()| deliver(1))?;
    drop(agent);
    a.run("CALL cdc.resume_capture()").and_then(|()| decide(a, "overwrite"))?;
    assert_mentions(&command(a, 1, ONCE)?, &["could leave the nodes different"]);
    decide(a, "keep")?;
    assert_eq!(exchange(nodes)?, ["1|b", "2|b", "3|old"]);
    Ok(())
}

#[test]
fn a_repair_leaves_a_conflict_to_a_person() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    quarrel(nodes)?;
    assert_mentions(&command(a, 1, &["validate", "--subscription", "b", "--repair"])?, &["conflict:", "'keep'"]);
    assert_eq!(b.rows(ROWS)?, ["1|b", "3|b", "4|b"]);
    Ok(())
}

#[test]
fn a_change_that_builds_on_a_losing_one_stops_though_its_row_is_as_it_expects() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    [a, b, b].into_iter().try_for_each(|db| db.run("UPDATE t SET v = v || '+' WHERE id = 1"))?;
    b.run("SELECT cdc.wait_for_capture()")?;
    for (db, name, choice) in [(b, "a", "keep"), (b, "a", "keep"), (a, "b", "overwrite")] {
        assert_mentions(&command(db, 1, ONCE)?, &["conflict:"]);
        db.run(&format!("CALL cdc.resume_subscription('{name}', on_conflict => '{choice}')"))?;
    }
    assert_eq!(exchange(nodes)?, ["1|old+", "2|old", "3|old"]);
    Ok(())
}

#[test]
fn rows_with_two_keys_and_one_unique_value_are_for_a_person_to_choose_between() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] =
        &[node(&server, "a", "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)")?, node(&server, "b", "")?];
    join(nodes, "latest")?;
    a.run("INSERT INTO t VALUES (1, 'x')").and_then(|()| b.run("INSERT INTO t VALUES (2, 'x'), (3, 'y')"))?;
    for (db, name, choice) in [(a, "b", "overwrite"), (b, "a", "keep")] {
        assert_mentions(&command(db, 1, ONCE)?, &["duplicate key value", "the opposite choice"]);
        db.run(&format!("CALL cdc.resume_subscription('{name}', on_conflict => '{choice}')"))?;
    }
    assert_eq!(exchange(nodes)?, ["1|x", "3|y"]);
    assert_eq!(a.rows(CONFLICTS)?, ["2|insert_exists|subscriber|x|NULL"]);
    Ok(())
}

#[test]
fn a_key_can_come_back_that_both_nodes_have_deleted() -> Result<()> {
    let server = server()?;
    let nodes @ [_, b] = &pair(&server, "publisher")?;
    nodes.iter().try_for_each(|db| db.run("DELETE FROM t"))?;
    exchange(nodes).and_then(|_| b.run("INSERT INTO t VALUES (1, 'b')"))?;
    assert_eq!(exchange(nodes)?, ["1|b"]);
    Ok(())
}

#[test]
fn a_row_without_a_key_that_both_have_deleted_is_for_a_person_to_pass_over() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2)";
    let nodes @ [a, b] = &[node(&server, "a", schema)?, node(&server, "b", "")?];
    join(nodes, "latest").and_then(|()| nodes.iter().try_for_each(|db| db.run("DELETE FROM t WHERE id = 1")))?;
    for (db, name) in [(a, "b"), (b, "a")] {
        command(db, 1, ONCE)?;
        db.run(&format!("CALL cdc.resume_subscription('{name}', on_conflict => 'keep')"))?;
    }
    assert_eq!(exchange(nodes)?, ["2"]);
    assert_eq!(a.rows(CONFLICTS)?, ["1|delete_missing|subscriber|NULL|NULL"]);
    Ok(())
}

#[test]
fn an_update_that_finds_no_row_without_a_key_is_kept_among_the_conflicts() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'old')";
    let nodes @ [a, b] = &[node(&server, "a", schema)?, node(&server, "b", "")?];
    join(nodes, "error").and_then(|()| a.run("DELETE FROM t")).and_then(|()| b.run("UPDATE t SET v = 'b'"))?;
    command(b, 1, ONCE)?;
    b.run("CALL cdc.resume_subscription('a', on_conflict => 'keep')").and_then(|()| Agent::once(b))?;
    assert_eq!(a.rows(CONFLICTS)?, ["1|update_missing|subscriber|b|NULL"]);
    Ok(())
}

#[test]
fn the_latest_change_wins_on_both_nodes_and_each_keeps_the_loser() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "latest")?;
    quarrel(nodes)?;
    assert_eq!(exchange(nodes)?, ["1|b", "3|b", "4|b"]);
    let here = [
        "1|update_differs|publisher|a|b",
        "2|delete_differs|publisher|a|NULL",
        "3|update_missing|publisher|NULL|b",
        "4|insert_exists|publisher|a|b",
    ];
    let there = [
        "1|update_differs|subscriber|a|b",
        "2|update_missing|subscriber|a|NULL",
        "3|delete_differs|subscriber|NULL|b",
        "4|insert_exists|subscriber|a|b",
    ];
    assert_eq!(
        (a.rows(CONFLICTS)?, b.rows(CONFLICTS)?),
        (here.map(String::from).into(), there.map(String::from).into())
    );
    a.run("UPDATE t SET v = 'seen'").and_then(|()| exchange(nodes))?;
    a.wait_until("SELECT NOT EXISTS (SELECT FROM cdc_internal.row_versions)")
}

#[test]
fn a_change_that_is_undone_again_still_wins_if_it_is_the_latest() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "latest")?;
    a.run("UPDATE t SET v = 'a' WHERE id = 1; INSERT INTO t VALUES (4, 'a')")?;
    b.run("UPDATE t SET v = 'b' WHERE id = 1; INSERT INTO t VALUES (4, 'b')")?;
    b.run("UPDATE t SET v = 'old' WHERE id = 1; DELETE FROM t WHERE id = 4")?;
    assert_eq!(exchange(nodes)?, ["1|old", "2|old", "3|old"]);
    Ok(())
}

#[test]
fn the_first_publisher_wins_however_late_the_other_is() -> Result<()> {
    let server = server()?;
    let nodes @ [_, b] = &pair(&server, "publisher")?;
    quarrel(nodes)?;
    assert_eq!(exchange(nodes)?, ["1|a", "2|a", "4|a"]);
    b.run("UPDATE t SET v = 'b' WHERE id = 1")?;
    assert_eq!(exchange(nodes)?, ["1|b", "2|a", "4|a"]);
    Ok(())
}

#[test]
fn a_node_whose_clock_is_behind_can_still_change_what_it_has_got() -> Result<()> {
    let (fast, slow) = (server()?, server()?);
    fast.set_clock(3)?;
    let nodes @ [a, b] = &[node(&fast, "a", T)?, node(&slow, "b", "")?];
    join(nodes, "latest")?;
    a.run("INSERT INTO t VALUES (1, 'a')").and_then(|()| Agent::once(a))?;
    b.run("UPDATE t SET v = 'b'")?;
    assert_eq!(exchange(nodes)?, ["1|b"]);
    Ok(())
}

#[test]
fn a_large_value_that_the_winner_left_alone_is_its_own() -> Result<()> {
    let server = server()?;
    let schema =
        format!("{BIG} CREATE TABLE t (id int PRIMARY KEY, v text, large text); INSERT INTO t VALUES (1, '', big())");
    let nodes @ [a, b] = &[node(&server, "a", &schema)?, node(&server, "b", "")?];
    join(nodes, "latest")?;
    a.run("UPDATE t SET large = 'small'").and_then(|()| b.run("UPDATE t SET v = 'b'"))?;
    exchange(nodes)?;
    assert_eq!(a.value("SELECT v, large = big() FROM t")?, "b|t");
    Ok(())
}
