//! Cleanup removes what has expired, and a reader never takes that for "no changes".

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;

use crate::stage::{T, assert_error, assert_past, captured, publisher, server};

tag_module!(NotOrdered, "they have no subscriber");

const IDS: &str = "SELECT id FROM cdc.get_all_changes_public_t";

#[test]
fn history_expires_by_itself_and_its_space_is_freed() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE quiet (i int); CREATE TABLE kept (i int)"))?;
    db.run(
        "CALL cdc.enable_table('t', retention => '1 s'); CALL cdc.enable_table('quiet', retention => '1 s');
         CALL cdc.enable_table('kept', retention => NULL)",
    )?;
    let start = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("INSERT INTO t VALUES (1); INSERT INTO kept VALUES (1)")?;
    db.run("TRUNCATE t; INSERT INTO t VALUES (2)")?;
    let end = db.value("SELECT cdc.wait_for_capture()")?;
    db.wait_until("SELECT to_regclass('cdc_internal.changes_1') IS NULL")?;

    assert_error(db.error(&format!("{IDS}('{start}')"))?, "ZC001", &["readable range"]);
    let code = if db.is_local() { "ZC001" } else { "0A000" };
    assert_error(db.error(&format!("SELECT cdc.get_rows_as_of_public_t('{start}')"))?, code, &[]);
    assert_past(&db, &format!("SELECT id FROM cdc.get_rows_as_of_public_t('{end}')"), &["2"])?;
    assert_eq!(db.rows(&format!("SELECT i FROM cdc.get_all_changes_public_quiet('{start}')"))?, [""; 0]);
    assert_eq!(db.rows("SELECT new_row FROM cdc.audit()")?, [r#"{"i": 1}"#]);
    assert_eq!(db.value("SELECT operation FROM cdc.audit(now() - interval '1 day', source => 't')")?, "gap");
    db.wait_until("SELECT count(*) = 2 AND NOT EXISTS (TABLE cdc_internal.markers) FROM cdc_internal.transactions")?;

    db.run("CALL cdc.alter_capture('public_t', retention => '1 day'); INSERT INTO t VALUES (3)")?;
    assert_eq!(captured(&db, &format!("{IDS}(cdc.increment_lsn('{end}'))"))?, ["3"]);
    Ok(())
}

#[test]
fn a_low_water_mark_takes_effect_at_once_and_never_goes_back() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE ROLE other"))?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    let first = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("INSERT INTO t VALUES (2)")?;
    let second = db.value("SELECT cdc.wait_for_capture()")?;

    db.run(&format!("CALL cdc.cleanup(); SET ROLE other; CALL cdc.cleanup(low_water_mark => '{second}')"))?;
    assert_eq!(db.rows(&format!("{IDS}()"))?, ["1", "2"]);
    assert_error(db.error("SET ROLE other; CALL cdc.cleanup('public_t')")?, "42501", &["owner"]);
    assert_error(db.error("CALL cdc.cleanup('public_t', cdc.get_max_lsn() + 2)")?, "ZC002", &["low_water_mark"]);

    db.run(&format!("CALL cdc.cleanup('public_t', '{second}'); CALL cdc.cleanup('public_t', '{first}')"))?;
    assert_eq!(db.value("SELECT cdc.get_min_lsn('public_t')")?, second);
    assert_eq!(db.rows(&format!("{IDS}()"))?, ["2"]);
    assert_error(db.error(&format!("{IDS}('{first}')"))?, "ZC001", &[&second]);
    Ok(())
}

#[test]
fn an_open_reader_holds_up_no_capture_and_an_old_snapshot_finds_no_hole() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let (mut reading, mut idle) = (db.session()?, db.session()?);
    reading.run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {IDS}()"))?;
    idle.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")?;

    db.run("CALL cdc.cleanup('public_t', cdc.get_max_lsn() + 1)")?;
    db.wait_until("SELECT count(*) = 2 FROM cdc_internal.change_tables")?;
    db.run("INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&db, &format!("{IDS}()"))?, ["2"]);
    assert_eq!(reading.rows(&format!("{IDS}()"))?, ["1"]);
    reading.run("COMMIT")?;

    db.wait_until("SELECT to_regclass('cdc_internal.changes_1') IS NULL")?;
    assert_error(idle.error(&format!("{IDS}()"))?, "ZC001", &["removed"]);
    Ok(())
}

#[test]
fn a_range_is_whole_or_an_error_while_cleanup_runs_beside_its_reader() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t', retention => '300 ms'); INSERT INTO t VALUES (0)")?;
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            let mut session = db.session()?;
            while !is_done.load(SeqCst) {
                session.run("INSERT INTO t SELECT max(id) + 1 FROM t; CALL cdc.cleanup(); SELECT pg_sleep(0.005)")?;
            }
            anyhow::Ok(())
        });
        let outcome = (|| {
            let (mut reader, mut refusals) = (db.distributor().session()?, 0);
            let newest = r#"SELECT cdc.wait_for_capture(); SELECT "__$start_lsn", id FROM cdc.get_all_changes_public_t() ORDER BY id DESC LIMIT 1"#;
            while reader.value("SELECT min(id) > 2 FROM cdc_internal.change_tables")? != "t" {
                let Some(row) = reader.rows(newest)?.pop() else { continue };
                let (lsn, id) = row.split_once('|').expect("two columns");
                let whole = format!(
                    "SELECT min(id) = {id} AND count(*) = max(id) - {id} + 1 FROM cdc.get_all_changes_public_t('{lsn}')"
                );
                let refusal = loop {
                    match reader.0.query_one(&whole, &[]) {
                        Ok(row) => anyhow::ensure!(row.get::<_, Option<bool>>(0) == Some(true), "a hole after {lsn}"),
                        Err(error) => break error,
                    }
                };
                anyhow::ensure!(refusal.code().is_some_and(|code| code.code() == "ZC001"), "{refusal:?}");
                refusals += 1;
            }
            anyhow::ensure!(refusals > 0, "nothing expired");
            Ok(())
        })();
        is_done.store(true, SeqCst);
        writing.join().expect("the writer panicked").and(outcome)
    })
}

#[test]
fn a_consumer_holds_history_back_only_while_its_owner_may_read_it() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.distributor().run(
        "SELECT cdc.wait_for_capture(); CREATE ROLE reader; GRANT SELECT ON t TO reader;
         SET ROLE reader; CALL cdc.create_consumer('c', '{public_t}', cdc.get_min_lsn('public_t'))",
    )?;
    db.run("INSERT INTO t VALUES (1)")?;
    let clean = format!("CALL cdc.cleanup('public_t', cdc.wait_for_capture() + 1); {IDS}()");
    assert_eq!(db.distributor().rows(&clean)?, ["1"]);
    db.distributor().run("REVOKE SELECT ON t FROM reader")?;
    assert_eq!(db.distributor().rows(&clean)?, [""; 0]);
    Ok(())
}
