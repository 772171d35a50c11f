//! We never wait for a synchronous standby with the lock that every NOTIFY in the cluster needs.

use std::time::Duration;

use anyhow::Result;
use pg_cdc_tests::{Database, Server, Session, wait_for};
use postgres::fallible_iterator::FallibleIterator;

use crate::stage::{Pair, T, publisher, server, server_with_absent_standby, while_commit_is_held};

const NOTIFY: &str = "SET synchronous_commit = local; SET lock_timeout = '2s'; NOTIFY application";

fn listen(db: &Database, channel: &str) -> Result<Session> {
    let mut session = db.session()?;
    session.run(&format!("LISTEN {channel}"))?;
    Ok(session)
}

fn await_notification(listener: &mut Session) -> Result<()> {
    let nap = Duration::from_millis(20);
    wait_for("a notification", || Ok(listener.0.notifications().timeout_iter(nap).next()?.is_some()))
}

fn name_standby(server: &Server, name: &str) -> Result<()> {
    let postgres = server.database("postgres");
    postgres.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"))?;
    postgres.run("SELECT pg_reload_conf()")
}

#[test]
fn a_batch_that_waits_for_a_standby_holds_up_no_notify() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let (db, distributor) = (&pair.publisher, pair.publisher.distributor());
    let mut writer = db.session_without_relay()?;
    writer.run("SET synchronous_commit = local")?;
    pair.deliver()?;

    name_standby(distributor.server(), "absent")?;
    wait_for("the log reader to wait", || {
        writer.run("INSERT INTO t SELECT count(*) FROM t")?;
        // A batch that only moves the position can get there first, and is let go.
        let waiting = "SELECT pid IN (SELECT pid FROM pg_locks WHERE relation = 'cdc_internal.queue'::regclass
                                        AND mode = 'RowExclusiveLock') OR NOT pg_cancel_backend(pid)
                       FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        Ok(distributor.rows(waiting)? == ["t"])
    })?;
    let mut listener = listen(&distributor, "pg_cdc_queue_1")?;
    distributor.server().database("postgres").run(NOTIFY)?;

    // Agents hear of the batch once it has committed.
    distributor.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")?;
    await_notification(&mut listener)?;
    name_standby(distributor.server(), "")?;
    pair.deliver()
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn nor_does_a_call_that_steers_a_subscription() -> Result<()> {
    let server = server_with_absent_standby()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    db.run("CALL cdc.create_subscription('s', 'p')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let mut listener = listen(&db, "pg_cdc_subscriptions")?;
    while_commit_is_held(&db, "CALL cdc.pause_subscription('s')", || server.database("postgres").run(NOTIFY))?;
    await_notification(&mut listener)
}
