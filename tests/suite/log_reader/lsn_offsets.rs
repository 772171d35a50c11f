//! A position that a poller has kept is read on from, or is an error. It never passes over changes.

use anyhow::Result;
use pg_cdc_tests::Server;

use crate::stage::{Pair, T, assert_error, captured, publisher, server};

tag_module!(NotRemote, "they restart a server that holds both tables and history; see remote::faults");

fn after(kept: &str) -> String {
    format!("SELECT id FROM cdc.get_all_changes_public_t(cdc.increment_lsn('{kept}'))")
}

fn restart(server: &Server, stop: fn(&Server) -> Result<()>) -> Result<()> {
    stop(server).and_then(|()| server.start())
}

#[test]
fn a_position_from_before_the_files_were_put_back_is_an_error() -> Result<()> {
    for stop in [Server::stop, Server::crash] {
        let server = server()?;
        let db = publisher(&server, T)?;
        db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
        let shared = db.value("SELECT cdc.wait_for_capture()")?;
        stop(&server).and_then(|()| server.copy_files()).and_then(|()| server.start())?;
        db.run("CREATE TABLE filler AS SELECT generate_series(1, 1000); INSERT INTO t VALUES (2)")?;
        let lost = db.value("SELECT cdc.wait_for_capture()")?;

        server.put_files_back()?;
        db.run("INSERT INTO t VALUES (3)")?;
        db.run("CREATE TABLE filler AS SELECT generate_series(1, 50000); INSERT INTO t VALUES (4)")?;
        assert_eq!(captured(&db, &after(&shared))?, ["3", "4"]);
        assert_error(db.error(&after(&lost))?, "ZC001", &["put back", "Reload"]);
    }
    Ok(())
}

#[test]
fn a_backlog_a_snapshot_and_a_new_instance_go_on_across_restarts() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    let kept = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("CALL cdc.pause_capture(); INSERT INTO t VALUES (1)")?;
    restart(&server, Server::crash)?;
    db.run("INSERT INTO t VALUES (2)")?;
    db.run("CALL cdc.enable_table('t', 'later')")?;
    // The snapshot has both rows, and the stream has yet to bring them.
    pair.fail()?;
    pair.ensure_equal()?;
    restart(&server, Server::stop)?;
    db.run("INSERT INTO t VALUES (3)")?;
    db.run("CALL cdc.resume_capture()")?;

    pair.deliver()?;
    assert_eq!(db.rows(&after(&kept))?, ["1", "2", "3"]);
    assert_eq!(db.rows("SELECT id FROM cdc.get_all_changes_later()")?, ["3"]);
    let second = r#"(SELECT "__$start_lsn" FROM cdc.get_all_changes_public_t() WHERE id = 2)"#;
    assert_error(db.error(&format!("SELECT cdc.get_rows_as_of_later({second})"))?, "ZC001", &[]);
    Ok(())
}
