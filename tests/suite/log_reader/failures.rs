//! A fault that passes is retried, shows while it lasts, and leaves no gap.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;

use super::IDS;
use crate::stage::{T, captured, publisher, server};

#[test]
fn a_tablespace_that_is_closed_for_a_while_leaves_no_gap() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    let (distributor, folder) = (db.distributor(), db.distributor().server().folder().join("space"));
    fs::create_dir(&folder)?;
    server.hand_over(&folder)?;
    distributor.run(&format!("CREATE TABLESPACE space LOCATION '{}'", folder.display()))?;
    db.run("CALL cdc.enable_table('t', tablespace => 'space'); INSERT INTO t VALUES (1)")?;
    db.run("SELECT cdc.wait_for_capture()")?;

    // A process that has the files open would not notice.
    distributor.run("CHECKPOINT")?;
    fs::set_permissions(&folder, Permissions::from_mode(0o000))?;
    crate::stage::signal_worker(&db, "pg_terminate_backend", "log reader")?;
    db.run("INSERT INTO t VALUES (2)")?;
    distributor.wait_until(
        "SELECT last_error ~ 'Permission denied' OR EXISTS (TABLE cdc.gaps) FROM cdc.capture_status",
    )?;
    server.hand_over(&folder)?;
    db.run("INSERT INTO t VALUES (3)")?;
    assert_eq!(captured(&db, IDS)?, ["1", "2", "3"]);
    Ok(())
}
