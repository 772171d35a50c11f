//! pg_repack, which copies each table of a database while a trigger logs its writes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use pg_cdc_tests::Program;

use crate::stage::{Pair, T, captured, server};

tag_module!(NotRemote, "it repacks a database that holds both tables and history");
tag_module!(NotCondaForge, "it needs Debian's pg_repack");

#[test]
fn a_whole_database_is_repacked_under_writes_and_no_history_is_lost() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    pair.deliver()?;
    db.run("CREATE EXTENSION pg_repack; INSERT INTO t SELECT generate_series(-20000, -1)")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let file = "SELECT pg_relation_filenode('cdc_internal.changes_1')";
    let (before, is_done) = (db.value(file)?, AtomicBool::new(false));

    let written = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut session, mut written) = (db.session()?, 0);
            while !is_done.load(SeqCst) {
                session.run(&format!("INSERT INTO t VALUES ({written}); SELECT pg_sleep(0.001)"))?;
                written += 1;
            }
            anyhow::Ok(written + 20000)
        });
        let repack = server.client("pg_repack").args(["--no-kill-backend", "-d", db.name()]).succeed();
        is_done.store(true, SeqCst);
        repack.and(writer.join().expect("the writer panicked"))
    })?;

    assert_ne!(db.value(file)?, before);

    let counts = "SELECT count(*), count(DISTINCT new_row), count(commit_time) FROM cdc.audit()";
    assert_eq!(captured(db, counts)?, [format!("{written}|{written}|{written}")]);
    pair.deliver()
}
