//! A remote publisher and its distributor, as each release left them. No upgrade script reaches the publisher, so a
//! `pgcdc` that changes the objects there has to bring them up to date itself.

use std::path::Path;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Database, Role, Server};

use super::{dump, install, pack, releases, restore, update};
use crate::replica::command;
use crate::stage::{T, publisher};

const PUBLISHER: &str = "remote_publisher.sql";
const DISTRIBUTOR: &str = "distributor.sql";

pub fn server() -> Result<Server> {
    Server::builder().remote(Some(Role::Superuser)).start()
}

pub fn freeze(folder: &Path) -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t', retention => NULL)")?;
    db.run("INSERT INTO t VALUES (1); ALTER TABLE t ADD w int DEFAULT 7; INSERT INTO t VALUES (2)")?;
    db.kill_log_reader()?;
    db.distributor().run("CALL cdc.enable_db(publisher => 'dbname=publisher')")?;
    pack(&folder.join(PUBLISHER), dump(&db, &[])?)?;
    pack(&folder.join(DISTRIBUTOR), dump(&db.distributor(), &[])?)
}

fn objects(db: &Database) -> Result<String> {
    dump(db, &["--schema-only", "--schema=cdc", "--schema=cdc_internal"])
}

#[test]
fn what_a_release_has_left_on_a_publisher_is_read_from_and_equals_what_is_made_today() -> Result<()> {
    // Through a dump as well, which respells some expressions.
    let (today, folder) = (server()?, tempfile::tempdir()?);
    let (fresh, file) = (today.create_database("fresh")?, folder.path().join(PUBLISHER));
    pack(&file, dump(&publisher(&today, T)?, &[])?).and_then(|()| restore(&fresh, &file))?;
    let expected = objects(&fresh)?;
    assert!(expected.contains("CREATE PROCEDURE cdc.remove_pg_cdc()"));
    for release in releases()? {
        let server = crate::stage::server()?;
        let (db, distributor) = (server.create_database("publisher")?, install(&server, "distributor", &release)?);
        restore(&db, &release.1.join(PUBLISHER))?;
        restore(&distributor, &release.1.join(DISTRIBUTOR))?;
        update(&distributor)?;
        assert_eq!(distributor.rows("SELECT id FROM cdc.get_all_changes_public_t()")?, ["1", "2"]);

        distributor.run(&format!("CALL cdc.enable_db(publisher => $${}$$)", db.conninfo()))?;
        distributor.run("CALL cdc.restart_capture()")?;
        command(&distributor, 0, &["log-reader", "--once"])?;
        db.run("INSERT INTO t VALUES (3)")?;
        command(&distributor, 0, &["log-reader", "--once"])?;
        let since = "SELECT id, w FROM cdc.get_all_changes_public_t((SELECT to_lsn + 1 FROM cdc.gaps))";
        assert_eq!(distributor.rows(since)?, ["3|7"]);
        let found = objects(&db)?;
        let difference = found.lines().zip(expected.lines()).find(|(found, expected)| found != expected);
        ensure!(found == expected, "from {}, pgcdc must make up for {difference:?}", release.0);
    }
    Ok(())
}
