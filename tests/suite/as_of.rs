//! A table as it stood.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;

use crate::stage::{T, assert_error, publisher, server, server_with_absent_standby, while_commit_is_held};

tag_module!(NotRemote, "they read a table's past");
tag_module!(NotOrdered, "they have no subscriber");

fn as_of(point: &str) -> String {
    format!("SELECT * FROM cdc.get_rows_as_of_public_t({point}) ORDER BY id")
}

#[test]
fn a_point_is_an_lsn_or_a_time_within_what_is_itemised() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} INSERT INTO t VALUES (1, 'a')"))?;
    let too_early = db.value("SELECT now()")?;
    db.run("CALL cdc.enable_table('t')")?;
    let (lsn, time) = (db.value("SELECT cdc.wait_for_capture()")?, db.value("SELECT now()")?);
    db.run("UPDATE t SET v = 'b'; INSERT INTO t VALUES (2)")?;
    for point in [format!("'{lsn}'"), format!("lsn => '{lsn}'"), format!("'{time}'"), format!("timestamptz '{time}'")] {
        assert_eq!(db.rows(&as_of(&point))?, ["1|a"]);
    }
    assert_eq!(db.rows(&as_of("cdc.map_lsn_to_time(cdc.get_max_lsn())"))?, ["1|b", "2|NULL"]);

    for (point, code) in [
        (&*format!("'{too_early}'"), "ZC001"),
        ("'0/1'", "ZC001"),
        ("cdc.get_max_lsn() + 1", "ZC002"),
        ("'FFFFFFFF/FFFFFFFF'", "ZC002"),
        ("now() + '1 hour'", "ZC002"),
    ] {
        assert_error(db.error(&as_of(point))?, code, &["readable range"]);
    }
    assert_error(db.error(&as_of("NULL"))?, "22023", &["null"]);
    assert_error(db.error(&format!("DELETE FROM t; {}", as_of("now()")))?, "25001", &["has changed it"]);
    assert_error(
        db.error(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {}", as_of("now()")))?,
        "25001",
        &["READ COMMITTED"],
    );

    db.run("TRUNCATE t; INSERT INTO t VALUES (3)")?;
    assert_error(db.error(&as_of(&format!("'{lsn}'")))?, "ZC003", &["truncated"]);
    assert_eq!(db.rows(&as_of("now()"))?, ["3|NULL"]);
    Ok(())
}

#[test]
fn values_come_back_whole_whatever_the_session_has_set() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        r#"CREATE TYPE pair AS (a int, b date); CREATE EXTENSION citext;
           CREATE TABLE t (id int, f float8, d date, i interval, c char(3), b bit(2), o boolean, j json, x xml, m money, n inet,
                           a text[], p pair, t citext, y bytea, q "char", r regclass);
           INSERT INTO t SELECT 1, pi(), '2031-04-05', '-1 day -2 hours', 'a', '10', true, '{"k":1, "k":2}', 'a<b/>', 1.5, '::1',
                                '[0:1]={NULL,"NULL"}', '(,)', 'Mixed', '\x00ff', 'x', 'pg_class' FROM generate_series(1, 2);
           INSERT INTO t (id) VALUES (NULL)"#,
    )?;
    db.run("CALL cdc.enable_table('t')")?;
    let (lsn, before) = (db.value("SELECT cdc.wait_for_capture()")?, db.digest("t")?);
    db.run("UPDATE t SET id = 2 WHERE ctid = '(0,1)'; DELETE FROM t WHERE id IS NULL; INSERT INTO t SELECT * FROM t")?;
    db.run(&format!(
        "SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET extra_float_digits = -3; SET array_nulls = off;
         SET xmloption = document; SET bytea_output = escape; SET standard_conforming_strings = off;
         CREATE TABLE past AS SELECT * FROM cdc.get_rows_as_of_public_t('{lsn}')"
    ))?;
    assert_eq!(db.digest("past")?, before);
    Ok(())
}

#[test]
fn a_commit_that_is_captured_but_not_yet_visible_counts_where_it_is_in_the_wal() -> Result<()> {
    let server = server_with_absent_standby()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, 'a')")?;
    let before = db.value("SELECT cdc.wait_for_capture()")?;
    while_commit_is_held(&db, "UPDATE t SET v = 'held'", || {
        db.run("INSERT INTO t VALUES (2, 'b')")?;
        let after = db.value("SELECT cdc.wait_for_capture()")?;
        assert_eq!(db.rows(&as_of(&format!("'{before}'")))?, ["1|a"]);
        assert_eq!(db.rows(&as_of(&format!("'{after}'")))?, ["1|held", "2|b"]);
        Ok(())
    })
}

#[test]
fn the_books_balance_at_every_point_while_writers_run() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(0, 49), 0",
    )?;
    db.run("CALL cdc.enable_table('t')")?;
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let write = |seed| {
            let (mut session, mut random) = (db.session()?, fastrand::Rng::with_seed(seed));
            while !is_done.load(SeqCst) {
                let (from, to) = (random.u8(..25), random.u8(25..50));
                session.run(&format!(
                    "UPDATE t SET n = n - 1 WHERE id = {from}; UPDATE t SET n = n + 1 WHERE id = {to}"
                ))?;
            }
            anyhow::Ok(())
        };
        let writers = [1, 2].map(|seed| scope.spawn(move || write(seed)));
        let outcome = db.session().and_then(|mut reader| {
            (0..30).try_for_each(|_| {
                let lsn = reader.value("SELECT cdc.wait_for_capture()")?;
                let books = reader.value(&format!(
                    "SELECT count(*), sum(n), sum(abs(n)) = (SELECT count(*) FROM cdc.get_all_changes_public_t(to_lsn => '{lsn}'))
                     FROM cdc.get_rows_as_of_public_t('{lsn}')"
                ))?;
                anyhow::ensure!(books == "50|0|t", "{books} at {lsn}");
                Ok(())
            })
        });
        is_done.store(true, SeqCst);
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked")).and(outcome)
    })
}

#[test]
fn a_renamed_label_is_given_as_it_was_at_the_point() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TYPE mood AS ENUM ('sad', 'it''s ok'); CREATE DOMAIN feeling AS mood;
         CREATE TABLE t (id int PRIMARY KEY, m mood, f feeling, note text DEFAULT 'sad');
         INSERT INTO t VALUES (1, 'sad', 'it''s ok'), (2, 'it''s ok', NULL)",
    )?;
    db.run("CALL cdc.enable_table('t')")?;
    let mut states = Vec::new();
    for step in [
        "INSERT INTO t VALUES (3, 'sad', 'sad')",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TYPE mood ADD VALUE 'sad'",
        "UPDATE t SET m = 'sad' WHERE id < 3",
        "DELETE FROM t WHERE id = 1; ALTER TYPE mood RENAME VALUE 'it''s ok' TO 'x'; INSERT INTO t VALUES (4, 'x')",
        "ALTER TYPE mood RENAME VALUE 'blue' TO 'it''s ok'; ALTER TYPE mood RENAME VALUE 'x' TO 'blue'",
        "ALTER TABLE t RENAME m TO humour; UPDATE t SET f = 'blue'",
    ] {
        db.run(step)?;
        states.push((db.value("SELECT cdc.wait_for_capture()")?, db.rows("SELECT * FROM t ORDER BY id")?));
    }
    for (lsn, rows) in &states {
        assert_eq!(&db.rows(&as_of(&format!("'{lsn}'")))?, rows);
    }

    // Inside an array, a label is only part of a text.
    db.run("ALTER TABLE t ADD many mood[]; ALTER TYPE mood RENAME VALUE 'sad' TO 'low'")?;
    assert_error(db.error(&as_of(&format!("'{}', true", states[6].0)))?, "ZC003", &["was altered"]);
    Ok(())
}

#[test]
fn the_rows_that_a_removed_partition_did_not_hold_are_given_on_request() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE t (id int, day date) PARTITION BY RANGE (day);
         CREATE TABLE may PARTITION OF t FOR VALUES FROM ('2031-05-01') TO ('2031-06-01');
         CREATE TABLE june PARTITION OF t FOR VALUES FROM ('2031-06-01') TO ('2031-07-01');
         CREATE TABLE rest PARTITION OF t DEFAULT;
         INSERT INTO t VALUES (1, '2031-05-09'), (2, '2031-05-31'), (3, '2031-06-01'), (4, '2031-06-02'), (5, NULL)",
    )?;
    db.run("CALL cdc.enable_table('t')")?;
    let lsn = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("UPDATE t SET day = '2031-06-09' WHERE id = 2; UPDATE t SET day = '2031-05-02' WHERE id = 3")?;
    db.run("SET DateStyle = 'SQL, DMY'; DROP TABLE may; INSERT INTO t VALUES (6, '2031-05-03')")?;

    assert_error(db.error(&as_of(&format!("'{lsn}'")))?, "ZC003", &["partition dropped", "markers => true"]);
    let untouched = as_of(&format!("'{lsn}', markers => true"));
    assert_eq!(db.rows(&untouched)?, ["3|2031-06-01", "4|2031-06-02", "5|NULL"]);
    db.run("ALTER TABLE t DETACH PARTITION rest")?;
    assert_eq!(db.rows(&untouched)?, ["3|2031-06-01", "4|2031-06-02"]);
    db.run("ALTER TABLE t ATTACH PARTITION rest DEFAULT")?;
    assert_error(db.error(&untouched)?, "ZC003", &["attached"]);
    Ok(())
}
