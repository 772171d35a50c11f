//! Each part fails under load, and every change arrives once.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Role, Server, wait_for};

use super::{IDS, read_once, server};
use crate::dump::restore;
use crate::pgbench::{Load, advance, bank, ensure_history_is_complete};
use crate::replica::command;
use crate::stage::{Pair, T, assert_error, assert_mentions, captured, is_thorough, publisher};

tag_module!(Slow, "each takes a publisher and a distributor through many steps");

#[test]
fn the_log_reader_is_killed_or_doubled_and_either_server_crashes() -> Result<()> {
    // Commits that only our own settings make durable.
    let server = Server::builder().remote(Some(Role::Limited)).set("synchronous_commit", "off").start()?;
    let other = Server::builder().without_pg_cdc().start()?;
    let db = bank(&server)?;
    let pair = Pair::between(db.clone(), other.database("postgres"), true)?;
    pair.deliver()?;
    let crash = |server: &Server| server.crash().and_then(|()| server.start());
    let (_agent, mut second) = (Agent::start(&db, &[])?, None);
    for round in 0..if is_thorough() { 20 } else { 5 } {
        let load = Load::start(&db)?;
        advance(&pair.subscriber, 200)?;
        match round % 5 {
            0 => {
                second = None;
                db.start_log_reader()?;
            }
            1 => crash(&server)?,
            2 | 4 => crash(db.distributor().server())?,
            _ => {
                second = Some(Agent::log_reader(&db, &[])?);
                // Were the first to lose its claim, both would read.
                db.distributor().run("UPDATE cdc_internal.reader_post SET reader_pid = NULL")?;
                read_once(&db, 0).map(drop).or_else(|_| advance(&pair.subscriber, 200))?;
            }
        }
        load.stop(&db)?;
    }
    db.distributor().wait_until("SELECT state = 'running' FROM cdc.capture_status")?;
    pair.catch_up()?;
    drop(second);
    ensure_history_is_complete(&db)
}

/// Passes a connection on to `server`, and cuts it once that has sent `budget` bytes.
fn cut_at(client: TcpStream, server: &Server, budget: u64) -> io::Result<u64> {
    let backend = TcpStream::connect(("127.0.0.1", server.port()))?;
    std::thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut &client, &mut &backend), backend.shutdown(Shutdown::Both)));
        let sent = io::copy(&mut (&backend).take(budget), &mut &client);
        let _ = client.shutdown(Shutdown::Both);
        sent
    })
}

/// Runs a log reader whose stream is cut after `budget` bytes, inside a transaction.
fn read_part(db: &Database, budget: u64) -> Result<()> {
    let proxy = TcpListener::bind("127.0.0.1:0")?;
    let point_to = |port| db.distributor().run(&format!("CALL cdc.enable_db($${} port={port}$$)", db.address()));
    point_to(proxy.local_addr()?.port())?;
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| read_once(db, 1));
        // One connection is for calls, and one for the stream.
        for client in proxy.incoming().take(2) {
            scope.spawn(move || cut_at(client?, db.server(), budget));
        }
        reading.join().expect("it panicked").map(|log| assert_mentions(&log, &["lost the replication connection"]))
    })?;
    assert_eq!(db.value("SELECT partial_changes > 0 FROM cdc_internal.position")?, "t");
    point_to(db.server().port())
}

#[test]
fn the_stream_is_cut_inside_a_transaction() -> Result<()> {
    let server = server(Role::Limited)?;
    let db = bank(&server)?;
    db.run("CREATE TABLE log (n int)")?;
    let pair = Pair::between(db.clone(), server.create_database("subscriber")?, true)?;
    pair.deliver()?;
    db.kill_log_reader()?;
    let load = Load::start(&db)?;
    db.run("INSERT INTO log SELECT generate_series(1, 200000)")?;

    for budget in [5_000_000, 7_500_001] {
        read_part(&db, budget)?;
        assert_eq!(db.value("SELECT count(*) FROM cdc.get_all_changes_public_log()")?, "0");
    }
    db.start_log_reader()?;
    load.stop(&db)?;
    pair.deliver()?;
    assert_eq!(db.digest("(SELECT n FROM cdc.get_all_changes_public_log())")?, db.digest("log")?);
    ensure_history_is_complete(&db)
}

#[test]
fn an_ingest_that_takes_long_does_not_trip_the_senders_timeout() -> Result<()> {
    let server = Server::builder().remote(Some(Role::Superuser)).set("wal_sender_timeout", "2s").start()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    let (sender, mut holder) = (db.value("SELECT pid FROM pg_stat_replication")?, db.distributor().session()?);
    holder.run("BEGIN; LOCK TABLE cdc_internal.transactions")?;
    db.run("INSERT INTO t SELECT generate_series(1, 200000)")?;
    db.distributor().wait_until("SELECT count(*) > 0 FROM pg_locks WHERE now() - waitstart > '5 s'")?;
    holder.run("COMMIT")?;
    assert_eq!(captured(&db, IDS)?.len(), 200_000);
    assert_eq!(db.value("SELECT pid FROM pg_stat_replication")?, sender);

    // Nor does it keep the publisher from shutting down.
    holder.run("BEGIN; LOCK TABLE cdc_internal.transactions")?;
    db.run("DELETE FROM t WHERE id = 1")?;
    db.distributor().wait_until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")?;
    server.stop()
}

/// Checks that capture has stopped for `cause`, restarts it, and finds a gap between the rows 1 and 3.
fn restart(db: &Database, cause: &str) -> Result<()> {
    assert_mentions(&read_once(db, 1)?, &[cause, "cdc.restart_capture()"]);
    assert_error(db.error("SELECT cdc.wait_for_capture()")?, "55000", &[cause, "cdc.restart_capture()"]);
    assert_mentions(&command(db, 1, &["status", "--check"])?, &["needs restart", cause]);
    let before = db.value("SELECT cdc.get_max_lsn()")?;
    assert_eq!(db.rows(&IDS.replace("id", "DISTINCT id"))?, ["1"]);

    db.start_log_reader()?;
    db.run("CALL cdc.restart_capture()")?;
    let after = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("INSERT INTO t VALUES (3)")?;
    assert_eq!(captured(db, &format!("SELECT id FROM cdc.get_all_changes_public_t('{after}'::pg_lsn + 1)"))?, ["3"]);
    assert_error(db.error(IDS)?, "ZC001", &["gap", cause]);
    assert_eq!(
        db.value(&format!(
            "SELECT state, applied_lsn < '{after}', '{before}'::pg_lsn < '{after}' FROM cdc.subscription_status"
        ))?,
        "expired|t|t"
    );
    Ok(())
}

#[test]
fn a_publisher_that_was_put_back_to_a_copy_is_noticed_however_far_it_gets() -> Result<()> {
    // We have a change that it lacks, or a part of one, or it makes one where we have read past.
    let many = "INSERT INTO t SELECT generate_series(10, 150000)";
    for (lost, instead) in [("UPDATE t SET v = 'lost'", ""), (many, ""), ("", "INSERT INTO t VALUES (2)")] {
        let (server, other) = (server(Role::Limited)?, Server::builder().without_pg_cdc().start()?);
        let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
        let db = &pair.publisher;
        db.run("INSERT INTO t VALUES (1)")?;
        pair.deliver()?;
        db.kill_log_reader().and_then(|()| server.stop())?;
        server.copy_files()?;
        server.start()?;
        db.run(lost).and_then(|()| db.run("SELECT pg_switch_wal()"))?;
        if lost == many { read_part(db, 5_000_000) } else { read_once(db, 0).map(drop) }?;

        server.put_files_back()?;
        if lost != many {
            assert_mentions(&read_once(db, 1)?, &["restored to an earlier state"]);
        }
        db.run(instead)?;
        (0..3).try_for_each(|_| db.run("SELECT pg_current_xact_id(); COMMIT; SELECT pg_switch_wal()"))?;
        read_once(db, 1)?;
        restart(db, "restored to an earlier state")?;
    }
    Ok(())
}

#[test]
fn a_position_from_before_both_servers_were_put_back_is_an_error() -> Result<()> {
    let (server, other) = (server(Role::Superuser)?, Server::builder().without_pg_cdc().start()?);
    let pair = Pair::between(publisher(&server, T)?, other.database("postgres"), true)?;
    let db = &pair.publisher;
    let while_stopped = |work: &dyn Fn(&Server) -> Result<()>| {
        db.kill_log_reader()?;
        for server in [&server, db.distributor().server()] {
            server.stop().and_then(|()| work(server))?;
        }
        db.start_log_reader()
    };
    let after = |kept: &str| format!("SELECT id FROM cdc.get_all_changes_public_t(cdc.increment_lsn('{kept}'))");
    db.run("INSERT INTO t VALUES (1)")?;
    let shared = db.value("SELECT cdc.wait_for_capture()")?;
    while_stopped(&|server| server.copy_files().and_then(|()| server.start()))?;
    db.run("CREATE TABLE filler AS SELECT generate_series(1, 1000); INSERT INTO t VALUES (2)")?;
    let lost = db.value("SELECT cdc.wait_for_capture()")?;

    while_stopped(&Server::put_files_back)?;
    db.run("INSERT INTO t VALUES (3)")?;
    db.run("CREATE TABLE filler AS SELECT generate_series(1, 50000); INSERT INTO t VALUES (4)")?;
    pair.deliver()?;
    assert_eq!(captured(db, &after(&shared))?, ["3", "4"]);
    assert_error(db.error(&after(&lost))?, "ZC001", &["put back"]);
    Ok(())
}

#[test]
fn a_restored_distributor_leaves_its_originals_slot_alone_and_goes_on_when_that_is_gone() -> Result<()> {
    let (server, other) = (server(Role::Limited)?, Server::builder().without_pg_cdc().start()?);
    let schema = "CREATE TABLE t (gone int, id int PRIMARY KEY, v text); ALTER TABLE t DROP gone";
    let pair = Pair::between(publisher(&server, schema)?, other.database("postgres"), true)?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (1)")?;
    pair.deliver()?;
    db.kill_log_reader()?;
    restore(&db.distributor(), &["--create", "--clean"], &db.distributor().server().database("postgres"))?;

    db.run("INSERT INTO t VALUES (2)")?;
    assert_mentions(&read_once(db, 1)?, &["is a copy", "cdc.restart_capture()"]);
    assert_eq!(db.rows(IDS)?, ["1"]);
    db.run("CALL cdc.restart_capture()")?;
    assert_mentions(&read_once(db, 1)?, &["serves another distributor", "pg_drop_replication_slot"]);
    db.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")?;
    db.start_log_reader()?;
    db.wait_until("SELECT state = 'running' FROM cdc.capture_status")?;
    db.run("CALL cdc.reinitialize_subscription('s')")?;
    let after = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("INSERT INTO t VALUES (3, 'c')")?;
    pair.deliver()?;
    assert_eq!(db.rows(&format!("SELECT id, v FROM cdc.get_all_changes_public_t('{after}'::pg_lsn + 1)"))?, ["3|c"]);
    assert_error(db.error(IDS)?, "ZC001", &["gap"]);
    Ok(())
}

#[test]
fn a_lost_slot_or_another_cluster_stops_capture_until_it_is_restarted() -> Result<()> {
    let other = Server::builder().without_pg_cdc().set("wal_level", "logical").start()?;
    let server = server(Role::Superuser)?;
    for (round, (sql, cause)) in [
        ("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots", "has been dropped"),
        (
            "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots",
            "has been moved",
        ),
        ("", "Another cluster"),
    ]
    .into_iter()
    .enumerate()
    {
        let db = server.create_database(&format!("publisher{round}"))?;
        db.run(T).and_then(|()| db.enable())?;
        let subscriber = other.create_database(&format!("subscriber{round}"))?;
        let pair = Pair::between(db.clone(), subscriber, true)?;
        db.run("INSERT INTO t VALUES (1)")?;
        pair.deliver()?;
        db.kill_log_reader()?;
        db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
        db.run("INSERT INTO t VALUES (2)").and_then(|()| db.run(sql))?;
        if sql.is_empty() {
            let successor = Server::builder().without_pg_cdc().set("wal_level", "logical").start()?;
            let table = "CREATE TABLE t (gone int, id int PRIMARY KEY, v text); ALTER TABLE t DROP gone; INSERT INTO t VALUES (1), (2)";
            successor.create_database(db.name())?.run(table)?;
            successor.stop().and_then(|()| server.stop())?;
            std::fs::copy(
                server.data_folder().join("postgresql.conf"),
                successor.data_folder().join("postgresql.conf"),
            )?;
            std::fs::remove_dir_all(server.data_folder())?;
            std::fs::rename(successor.data_folder(), server.data_folder())?;
            server.start()?;
        }
        restart(&db, cause)?;
        let call = if sql.is_empty() { "take_over_subscriber" } else { "reinitialize_subscription" };
        db.run(&format!("CALL cdc.{call}('s'); UPDATE t SET v = 'again'"))?;
        pair.deliver()?;
        db.run("CALL cdc.disable_db()")?;
        wait_for("the slot to go", || Ok(db.value("SELECT count(*) FROM pg_replication_slots")? == "0"))?;
    }
    Ok(())
}

#[test]
fn a_row_that_the_walsender_cannot_print_stops_capture_until_it_is_restarted() -> Result<()> {
    let server = server(Role::Superuser)?;
    let pair = Pair::new(&server, &format!("{T} CREATE TABLE j (v jsonb)"))?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (1)")?;
    pair.deliver()?;
    db.kill_log_reader()?;
    db.run("INSERT INTO j SELECT ('[' || repeat('1e131071,', 8300) || '1]')::jsonb; INSERT INTO t VALUES (2)")?;
    restart(db, "too large to decode")
}

#[test]
fn a_snapshot_waits_while_capture_is_paused() -> Result<()> {
    let server = server(Role::Superuser)?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    pair.publisher.run("CALL cdc.pause_capture(); ALTER TABLE t ADD w int")?;
    let _agent = Agent::start(&pair.publisher, &[])?;
    pair.publisher.wait_until("SELECT state = 'retrying' FROM cdc.subscription_status")?;
    pair.publisher.run("CALL cdc.resume_capture()")?;
    pair.catch_up()
}
