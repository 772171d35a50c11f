//! A bank under load, captured and replicated, that is struck by a fault at a chosen point.

use std::fs;

use anyhow::{Result, ensure};
use pg_cdc_fail_points::{Point, REACHED};
use pg_cdc_tests::{Agent, Database, Proxy, Server, wait_for};

use crate::pgbench::{Load, advance, bank, ensure_history_is_complete};
use crate::replica::{command, ensure_articles_equal};
use crate::stage::{Pair, captured};

const RATE: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    AgentKilled,
    WorkerKilled,
    PublisherCrashed,
    SubscriberCrashed,
    ConnectionCut,
    ReplyLost,
}

pub const FAULTS: [Fault; 6] = [
    Fault::AgentKilled,
    Fault::WorkerKilled,
    Fault::PublisherCrashed,
    Fault::SubscriberCrashed,
    Fault::ConnectionCut,
    Fault::ReplyLost,
];

/// What is going on when the fault strikes.
#[derive(Clone, Copy, Debug)]
pub enum Scene {
    EnableDatabase,
    EnableTable,
    Snapshot,
    /// Nothing but the load. Without a point, the fault strikes wherever things are.
    Stream(Option<Point>),
    /// A large transaction is half streamed. It commits, unless the publisher crashes first.
    Large(Point),
    Alter(Point),
    Rewrite,
    Cleanup(Point),
    Repair,
}

/// Servers on which only our own settings make commits durable.
pub fn servers() -> Result<[Server; 2]> {
    let careless = || Server::builder().set("synchronous_commit", "off").set("logical_decoding_work_mem", "256kB");
    Ok([careless().start()?, careless().without_pg_cdc().start()?])
}

/// Beside pgbench's tables there is `ledger`, which is only inserted into, and so can be rewritten, cleaned and damaged.
pub struct FaultTest<'s> {
    publisher: Database<'s>,
    subscriber: Database<'s>,
    to_publisher: Proxy,
    to_subscriber: Proxy,
    agent: Option<Agent>,
    repair: Option<Agent>,
    load: Option<Load>,
    scenes: u32,
    alterations: usize,
    /// What the history of `ledger` must hold: an id for each insert, and NULL for the marker of each rewrite.
    ledger: Vec<String>,
}

impl<'s> FaultTest<'s> {
    pub fn new([server, other]: &'s [Server; 2]) -> Result<Self> {
        let db = bank(server)?;
        db.run("CREATE TABLE ledger (id int PRIMARY KEY, v text); CREATE TABLE bulk (id int PRIMARY KEY)")?;
        let pair = Pair::between(db, other.database("postgres"), true)?;
        pair.deliver()?;
        let Pair { publisher, subscriber, .. } = pair;
        let (to_publisher, to_subscriber) = (Proxy::start(server)?, Proxy::start(other)?);
        let (agent, repair, load, scenes, alterations, ledger) = Default::default();
        Ok(Self {
            publisher,
            subscriber,
            to_publisher,
            to_subscriber,
            agent,
            repair,
            load,
            scenes,
            alterations,
            ledger,
        })
    }

    /// Returns once changes flow again. The subscriber's books must balance at every look until then.
    pub fn play(&mut self, scene: Scene, fault: Fault) -> Result<()> {
        self.keep_running()?;
        self.scenes += 1;
        self.run(&format!("INSERT INTO ledger VALUES ({})", self.scenes))?;
        self.ledger.push(self.scenes.to_string());
        match scene {
            Scene::EnableDatabase => self.enable_database(fault)?,
            Scene::EnableTable => self.enable_table(fault)?,
            Scene::Snapshot => {
                self.validate()?;
                self.strike(Point::SnapshotLoaded, fault, "CALL cdc.reinitialize_subscription('s')")?;
            }
            Scene::Stream(Some(point)) => self.strike(point, fault, "")?,
            Scene::Stream(None) => self.inflict(fault, None)?,
            Scene::Large(point) => self.large_transaction(point, fault)?,
            Scene::Alter(point) => {
                let ddl = self.next_alteration();
                self.strike(point, fault, ddl)?;
            }
            Scene::Rewrite => {
                self.ledger.push("NULL".into());
                self.validate()?;
                self.strike(Point::CopiedAgain, fault, "ALTER TABLE ledger ALTER v TYPE text USING md5(concat(v, id))")?
            }
            Scene::Cleanup(point) => {
                self.ensure_ledger_is_in_history()?;
                self.run("CALL cdc.cleanup('public_ledger', cdc.get_max_lsn() + 1)")?;
                self.ledger.clear();
                self.strike(point, fault, "")?;
            }
            Scene::Repair => self.repair(fault)?,
        }
        self.keep_running()?;
        self.publisher.run("SELECT cdc.wait_for_capture('80 s')")?;
        let goal = self.publisher.value("SELECT count(*) FROM pgbench_history")?.parse::<u64>()?;
        let now = self.subscriber.value("SELECT count(*) FROM pgbench_history")?.parse()?;
        advance(&self.subscriber, goal.saturating_sub(now) + 1)
    }

    /// The end of every cell: subscriber and history are equal to the publisher. It returns pgbench's count of transactions.
    pub fn check(&mut self) -> Result<String> {
        self.load.take().map_or(Ok(()), |load| load.stop(&self.publisher))?;
        self.ensure_history_has_every_column()?;
        self.publisher.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
        ensure_articles_equal(&self.publisher, &self.subscriber)?;
        ensure_history_is_complete(&self.publisher)?;
        self.ensure_ledger_is_in_history()?;
        assert_eq!(self.publisher.rows("TABLE cdc.gaps")?, [""; 0]);
        self.publisher.value("SELECT count(*) FROM pgbench_history")
    }

    fn ensure_ledger_is_in_history(&self) -> Result<()> {
        assert_eq!(
            captured(&self.publisher, "SELECT id FROM cdc.get_all_changes_public_ledger(markers => true)")?,
            self.ledger
        );
        Ok(())
    }

    fn ensure_history_has_every_column(&self) -> Result<()> {
        let start = self.publisher.value("SELECT cdc.wait_for_capture() + 1")?;
        self.run("UPDATE pgbench_accounts SET filler = random() WHERE aid = 1")?;
        let has_all = format!(
            "SELECT to_jsonb(change) @> to_jsonb(account)
             FROM cdc.get_all_changes_public_pgbench_accounts('{start}') change JOIN pgbench_accounts account USING (aid)"
        );
        assert_eq!(captured(&self.publisher, &has_all)?, ["t"]);
        Ok(())
    }

    /// Before a new copy or a repair, which would hide what has gone wrong so far.
    fn validate(&self) -> Result<()> {
        command(&self.publisher, 0, &["validate", "--subscription", "s"]).map(drop)
    }

    /// What we do ourselves must outlast a crash.
    fn run(&self, sql: &str) -> Result<()> {
        self.publisher.run(&format!("SET synchronous_commit = local; {sql}"))
    }

    fn keep_running(&mut self) -> Result<()> {
        if self.agent.is_none() {
            self.agent = Some(self.spawn("agent", &[])?);
        }
        if self.load.is_none() {
            self.load = Some(Load::at_rate(&self.publisher, RATE)?);
        }
        Ok(())
    }

    fn spawn(&self, command: &'static str, more: &[&str]) -> Result<Agent> {
        let (from, to) = (self.to_publisher.conninfo(&self.publisher), self.to_subscriber.conninfo(&self.subscriber));
        Agent::spawn(
            command,
            &self.publisher,
            &[&["-d", &from, "--subscription", "s", "--subscriber", &to], more].concat(),
        )
    }

    fn next_alteration(&mut self) -> &'static str {
        const CYCLE: [&str; 5] = [
            "ALTER TABLE pgbench_accounts ADD a int DEFAULT 7",
            "ALTER TABLE pgbench_accounts RENAME a TO b",
            "CREATE INDEX ON pgbench_accounts (b)",
            "ALTER TABLE pgbench_accounts ALTER b TYPE bigint",
            "ALTER TABLE pgbench_accounts DROP b",
        ];
        self.alterations += 1;
        CYCLE[(self.alterations - 1) % CYCLE.len()]
    }

    fn enable_database(&mut self, fault: Fault) -> Result<()> {
        let second = self.publisher.server().create_database("second")?;
        second.run("SET synchronous_commit = local; CREATE EXTENSION pg_cdc; CREATE TABLE t (id int)")?;
        let mut psql = second.server().client("psql");
        psql.args(["-Xqc", "CALL cdc.enable_db()", &self.to_publisher.conninfo(&second)]);
        self.arm(Point::ReaderStarting, fault)?;
        // Whether the call was seen to succeed or not, it can be made again.
        let enabling = std::thread::spawn(move || psql.output());
        self.strike_when_reached(Point::ReaderStarting, fault)?;
        enabling.join().expect("it panicked")?;
        second.enable()?;
        second.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
        assert_eq!(captured(&second, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["1"]);
        self.publisher.run("DROP DATABASE second WITH (FORCE)")
    }

    fn enable_table(&mut self, fault: Fault) -> Result<()> {
        let sql =
            "CREATE TABLE extra AS SELECT 0 AS id; CALL cdc.enable_table('extra'); CALL cdc.add_article('p', 'extra');
                   INSERT INTO extra SELECT generate_series(1, 20000)";
        self.strike(Point::RouteAdopted, fault, sql)?;
        self.keep_running()?;
        self.publisher.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
        self.publisher.ensure_equal(&self.subscriber, &["extra"])?;
        let history =
            self.publisher.digest("(SELECT id FROM cdc.get_all_changes_public_extra() UNION ALL SELECT 0)")?;
        assert_eq!(history, self.publisher.digest("extra")?);
        self.run("DROP TABLE extra")?;
        self.publisher.run("SELECT cdc.wait_for_subscription('s', '80 s')")
    }

    fn large_transaction(&mut self, point: Point, fault: Fault) -> Result<()> {
        let start = self.publisher.value("SELECT cdc.wait_for_capture() + 1")?;
        self.publisher.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
        self.publisher.wait_until("SELECT cdc_internal.followed_publications() <> '{}'")?;
        let mut large = self.publisher.session()?;
        large.run("SET synchronous_commit = local; BEGIN; DELETE FROM bulk")?;
        // A worker is held in the midst of any stream, and the agent only in this transaction.
        let is_early = matches!(point, Point::AppliedAhead);
        if is_early {
            self.arm(point, fault)?;
        }
        large.run("INSERT INTO bulk SELECT generate_series(1, 5000)")?;
        if !is_early {
            self.subscriber.wait_until(
                "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND query ~ 'pg_blocking_pids')",
            )?;
            self.arm(point, fault)?;
        }
        if matches!(point, Point::TakenOver) {
            large.run("COMMIT")?;
        }
        self.strike_when_reached(point, fault)?;
        if fault != Fault::PublisherCrashed {
            large.run("COMMIT")?;
        }
        let inserts =
            format!(r#"SELECT count(*) FROM cdc.get_all_changes_public_bulk('{start}') WHERE "__$operation" = 2"#);
        let has_committed = fault != Fault::PublisherCrashed || matches!(point, Point::TakenOver);
        assert_eq!(captured(&self.publisher, &inserts)?, [if has_committed { "5000" } else { "0" }]);
        Ok(())
    }

    fn repair(&mut self, fault: Fault) -> Result<()> {
        self.publisher.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
        self.validate()?;
        self.subscriber.run("SET synchronous_commit = local; DELETE FROM ledger WHERE id = 1")?;
        self.arm(Point::Compared, fault)?;
        self.repair = Some(self.spawn("validate", &["--repair"])?);
        self.strike_when_reached(Point::Compared, fault)?;
        self.repair.take().map(Agent::finish).transpose()?;
        let report = command(&self.publisher, 0, &["validate", "--subscription", "s", "--repair"])?;
        ensure!(report.contains("are equal at") || report.contains("Repaired 1 rows of public.ledger at"), "{report}");
        Ok(())
    }

    /// Runs `sql`, which leads to `point`, and has the fault strike there.
    fn strike(&mut self, point: Point, fault: Fault, sql: &str) -> Result<()> {
        self.arm(point, fault)?;
        self.run(sql)?;
        self.strike_when_reached(point, fault)
    }

    fn arm(&self, point: Point, fault: Fault) -> Result<()> {
        match fault {
            Fault::PublisherCrashed => self.publisher.server().stall_wal_writer()?,
            Fault::SubscriberCrashed => self.subscriber.server().stall_wal_writer()?,
            _ => {}
        }
        Ok(fs::write(self.publisher.server().folder().join(point.name()), "")?)
    }

    fn strike_when_reached(&mut self, point: Point, fault: Fault) -> Result<()> {
        wait_for(&format!("{point:?}"), || Ok(self.publisher.server().folder().join(REACHED).exists()))?;
        self.inflict(fault, Some(point))
    }

    /// It also lets go of a process that is held at `point`.
    fn inflict(&mut self, fault: Fault, point: Option<Point>) -> Result<()> {
        let (server, other) = (self.publisher.server(), self.subscriber.server());
        // The agent's next commit is the one that matters: its report, or else the subscriber's. Workers commit in
        // process, and the reply to `enable_db` is lost when its connection is cut.
        let is_reporting = matches!(point, Some(Point::ApplyCommitted | Point::BatchCommitted));
        let proxy = if is_reporting { &self.to_publisher } else { &self.to_subscriber };
        let lost = proxy.lost_replies();
        match fault {
            Fault::AgentKilled => (self.agent, self.repair) = (None, None),
            Fault::WorkerKilled => self.publisher.run(
                "SELECT pg_terminate_backend(pid, 80000) FROM pg_stat_activity WHERE backend_type = 'pg_cdc log reader'",
            )?,
            Fault::PublisherCrashed => {
                server.crash().and_then(|()| server.start())?;
                self.load = None;
            }
            Fault::SubscriberCrashed => other.crash().and_then(|()| other.start())?,
            Fault::ConnectionCut => [&self.to_publisher, &self.to_subscriber].into_iter().for_each(Proxy::cut),
            Fault::ReplyLost => proxy.lose_replies(),
        }
        point.map_or(Ok(()), |_| fs::remove_file(server.folder().join(REACHED)))?;
        wait_for("a reply to be lost", || {
            let is_done = fault != Fault::ReplyLost || proxy.lost_replies() > lost;
            // The agent may have been between two connections.
            if !is_done {
                proxy.lose_replies();
            }
            Ok(is_done)
        })
    }
}
