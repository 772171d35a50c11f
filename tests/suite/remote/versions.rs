//! A remote publisher of another version than its distributor.

use anyhow::Result;
use pg_cdc_tests::{Role, Server};

use super::read_once;
use crate::stage::{assert_error, assert_mentions, publisher};

tag_module!(TwoVersions, "make test-versions provides the servers");

#[test]
fn after_pg_upgrade_to_18_the_log_reader_lets_the_application_update_again() -> Result<()> {
    let old = Server::builder().version(16).remote(Some(Role::Superuser)).distributor_version(15).start()?;
    let new = Server::builder().version(18).remote(None).set("shared_preload_libraries", "").create()?;
    let schema = "CREATE TABLE t (id int, twice int GENERATED ALWAYS AS (id * 2) STORED) PARTITION BY LIST (id);
                  CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (1)";
    let before = publisher(&old, schema)?;
    before.run("CALL cdc.enable_table('t')").and_then(|()| before.kill_log_reader())?;
    new.upgrade_from(&old)?;

    let (db, distributor) = (new.database(before.name()), before.distributor());
    assert_error(db.error("UPDATE t SET id = 2")?, "42P10", &["generated"]);
    distributor.run(&format!("CALL cdc.enable_db(publisher => $${}$$)", db.conninfo()))?;
    assert_mentions(&read_once(&before, 1)?, &["upgraded", "restart_capture"]);
    db.run("UPDATE t SET id = 2")?;

    distributor.run("CALL cdc.restart_capture()")?;
    read_once(&before, 0)?;
    db.run("UPDATE t SET id = 3; CREATE TABLE t4 PARTITION OF t FOR VALUES IN (4); INSERT INTO t VALUES (4)")?;
    read_once(&before, 0)?;
    let since = "SELECT id FROM cdc.get_all_changes_public_t((SELECT to_lsn + 1 FROM cdc.gaps))";
    assert_eq!(distributor.rows(since)?, ["3", "4"]);
    Ok(())
}
