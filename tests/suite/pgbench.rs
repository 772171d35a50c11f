//! Under pgbench: the books balance at every look, on the subscriber and in the history.

use std::process::Stdio;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Background, Database, Program, Server, wait_for};

use crate::stage::{Pair, assert_mentions, assert_never_stopped, is_thorough, server};

/// The three balances and the sum of the history are one number in every state that pgbench commits.
pub const IS_BALANCED: &str = "
    SELECT count(DISTINCT total) = 1 FROM (
        SELECT sum(abalance) FROM pgbench_accounts UNION ALL SELECT sum(tbalance) FROM pgbench_tellers
        UNION ALL SELECT sum(bbalance) FROM pgbench_branches UNION ALL SELECT coalesce(sum(delta), 0) FROM pgbench_history
    ) totals(total)";

/// The number of pgbench's transactions in the history; and whether its four instances add up alike.
const HISTORY: &str = r#"
    SELECT (SELECT count(*) FROM cdc.get_all_changes_public_pgbench_history()), count(DISTINCT coalesce(total, 0)) = 1 FROM (
        SELECT sum(delta) FROM cdc.get_all_changes_public_pgbench_history()
        UNION ALL SELECT sum(abalance) FROM cdc.get_net_changes_public_pgbench_accounts()
        UNION ALL SELECT sum(bbalance) FROM cdc.get_net_changes_public_pgbench_branches()
        UNION ALL SELECT sum(CASE "__$operation" WHEN 3 THEN -tbalance ELSE tbalance END)
                  FROM cdc.get_all_changes_public_pgbench_tellers(row_filter => 'all update old')
    ) totals(total)"#;

/// An enabled database with pgbench's tables, whose history table has no key.
pub fn bank(server: &Server) -> Result<Database<'_>> {
    let db = server.create_database("publisher")?;
    server.client("pgbench").args(["--initialize", "--quiet", db.name()]).succeed()?;
    db.run("DELETE FROM pgbench_accounts WHERE aid > 5000")?;
    db.run("VACUUM FULL pgbench_accounts")?;
    db.enable()?;
    Ok(db)
}

/// pgbench's TPC-B on a small bank, until this is dropped, the server goes away, or five minutes have passed.
pub struct Load(Background);

impl Load {
    pub fn start(db: &Database) -> Result<Self> {
        Self::at_rate(db, 1000)
    }

    pub fn at_rate(db: &Database, per_second: u64) -> Result<Self> {
        let mut pgbench = db.server().client("pgbench");
        pgbench.args([
            "--no-vacuum",
            "--client=4",
            &format!("--rate={per_second}"),
            "--time=300",
            "--file=-",
            db.name(),
        ]);
        let mut load = Background(pgbench.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        let script = r"\set aid random(1, 5000)
            \set tid random(1, 10)
            \set delta random(-5000, 5000)
            BEGIN;
            UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
            UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
            UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = 1;
            INSERT INTO pgbench_history VALUES (:tid, 1, :aid, :delta, now());
            END;";
        std::io::Write::write_all(&mut load.0.stdin.take().expect("it was piped"), script.as_bytes())?;
        advance(db, per_second / 10)?;
        Ok(Self(load))
    }

    /// Returns when no transaction of pgbench's can commit any more.
    pub fn stop(self, db: &Database) -> Result<()> {
        drop(self.0);
        db.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'")
    }
}

/// Waits for that many more of pgbench's transactions in `db`, whose books must balance all the while.
pub fn advance(db: &Database, transactions: u64) -> Result<()> {
    let mut session = db.session()?;
    let goal = session.value("SELECT count(*) FROM pgbench_history")?.parse::<u64>()? + transactions;
    wait_for(&format!("pgbench's transactions in {}", db.name()), || {
        ensure!(session.value(IS_BALANCED)? == "t", "the books of {} do not balance", db.name());
        Ok(session.value("SELECT count(*) FROM pgbench_history")?.parse::<u64>()? >= goal)
    })
}

/// Checks that the history holds each of pgbench's transactions once.
pub fn ensure_history_is_complete(db: &Database) -> Result<()> {
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(db.value(HISTORY)?, db.value("SELECT count(*), true FROM pgbench_history")?);
    let captured = "(SELECT tid, bid, aid, delta, mtime, filler FROM cdc.get_all_changes_public_pgbench_history())";
    assert_eq!(db.digest(captured)?, db.digest("pgbench_history")?);
    Ok(())
}

#[test]
fn a_subscription_made_under_load_balances_at_every_look() -> Result<()> {
    let (server, other) = (server()?, Server::builder().without_pg_cdc().start()?);
    let db = bank(&server)?;
    for table in ["accounts", "tellers", "branches", "history"] {
        db.run(&format!("CALL cdc.enable_table('pgbench_{table}')"))?;
    }
    let load = Load::start(&db)?;
    let pair = Pair::between(db.clone(), other.database("postgres"), false)?;
    let _agent = Agent::start(&db, &[])?;
    db.wait_until("SELECT state = 'streaming' FROM cdc.subscription_status")?;

    let (mut reader, mut seen) = (db.session()?, 0);
    for _ in 0..if is_thorough() { 200 } else { 30 } {
        advance(&pair.subscriber, 100)?;
        let history = reader.value(HISTORY)?;
        let count =
            history.strip_suffix("|t").unwrap_or_else(|| panic!("the history does not add up: {history}")).parse()?;
        assert!(count >= seen);
        seen = count;
        // Each look reads all of history, so on a slow machine the looks would outlast the load.
        if seen > 40_000 {
            break;
        }
    }
    load.stop(&db)?;
    pair.catch_up()?;
    ensure_history_is_complete(&db)
}

#[test]
fn two_agents_on_one_subscription_deliver_each_row_once() -> Result<()> {
    let server = server()?;
    let pair = Pair::between(bank(&server)?, server.create_database("subscriber")?, false)?;
    let load = Load::start(&pair.publisher)?;
    let agents = [Agent::start(&pair.publisher, &[])?, Agent::start(&pair.publisher, &[])?];
    pair.publisher.wait_until("SELECT state = 'streaming' FROM cdc.subscription_status")?;
    advance(&pair.subscriber, 2000)?;
    load.stop(&pair.publisher)?;
    pair.catch_up()?;
    assert_mentions(&(agents[0].log()? + &agents[1].log()?), &["another agent"]);
    assert_never_stopped(&pair.publisher)
}
