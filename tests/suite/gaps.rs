//! One table's trouble is a gap in that table, and holds up no other.

use anyhow::Result;

use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

/// Inserts a value that its type's input function refuses.
const UNREADABLE: &str =
    "DO $$ DECLARE q tsquery := 'a'; BEGIN FOR i IN 1..40 LOOP q := !!q; END LOOP; INSERT INTO q VALUES (q); END $$";

#[test]
fn a_row_that_cannot_be_stored_stops_its_instance_and_no_other() -> Result<()> {
    let server = server()?;
    // It fills a page, so that it no longer fits with our columns in front.
    let columns = (0..1016).map(|n| format!("c{n} bigint DEFAULT 0")).collect::<Vec<_>>().join(", ");
    let db = publisher(&server, &format!("{T} CREATE TABLE wide ({columns})"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('wide')")?;
    db.run("INSERT INTO t VALUES (1); INSERT INTO wide DEFAULT VALUES; INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1", "2"]);
    assert_error(db.error("SELECT cdc.get_all_changes_public_wide()")?, "ZC001", &["gap", "row is too big"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn a_type_that_is_dropped_during_a_backlog_holds_up_no_other_table() -> Result<()> {
    let server = server()?;
    let schema = "CREATE EXTENSION citext; CREATE TABLE seen (c citext); CREATE TABLE unseen (c citext)";
    let db = publisher(&server, &format!("{T} {schema}"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('seen')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run(
        "CALL cdc.pause_capture(); CALL cdc.enable_table('unseen');
         INSERT INTO seen VALUES ('a'); INSERT INTO unseen VALUES ('a'); INSERT INTO t VALUES (1);
         CALL cdc.disable_table('seen'); CALL cdc.disable_table('unseen'); DROP EXTENSION citext CASCADE",
    )?;
    db.run("CALL cdc.resume_capture()")?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
    Ok(())
}

#[test]
fn a_value_that_does_not_read_back_stops_its_instance_and_no_other() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE q (q tsquery)"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('q'); INSERT INTO t VALUES (1)")?;
    db.run(UNREADABLE)?;
    db.run("INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1", "2"]);
    assert_error(db.error("SELECT cdc.get_all_changes_public_q()")?, "ZC001", &["tsquery stack too small"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers; see remote::faults")]
fn a_row_that_is_too_large_to_print_stops_its_table_and_no_other() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE TABLE j (v jsonb)"))?;
    let db = &pair.publisher;
    pair.deliver()?;
    // Two kilobytes on disk, and more than a gigabyte of zeros in print.
    db.run("INSERT INTO j SELECT ('[' || repeat('1e131071,', 8300) || '1]')::jsonb; INSERT INTO t VALUES (1)")?;
    db.run("INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1", "2"]);
    assert_error(db.error("SELECT cdc.get_all_changes_public_j()")?, "ZC001", &["too large to decode"]);
    assert_mentions(&pair.fail()?, &["too large to decode", "public.j"]);
    Ok(())
}

#[test]
fn a_check_that_someone_puts_on_a_change_table_stops_nothing() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')").and_then(|()| db.run("SELECT cdc.wait_for_capture()"))?;
    db.run("ALTER TABLE cdc_internal.changes_1 ADD CHECK (false) NOT VALID; INSERT INTO t VALUES (1)")?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
    Ok(())
}

#[test]
fn a_table_that_was_altered_during_its_gap_has_its_truncates_captured_afterwards() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE TABLE q (q tsquery)")?;
    db.run("CALL cdc.enable_table('q')")?;
    db.run(UNREADABLE)?;
    assert_eq!(captured(&db, "SELECT count(*) FROM cdc.gaps")?, ["1"]);
    db.run("ALTER TABLE q ADD n int")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run("CALL cdc.restart_capture()")?;
    db.run("TRUNCATE q")?;
    let since = "cdc.get_all_changes_public_q((SELECT max(to_lsn) + 1 FROM cdc.gaps), markers => true)";
    assert_eq!(captured(&db, &format!(r#"SELECT "__$operation" FROM {since}"#))?, ["6"]);
    Ok(())
}
