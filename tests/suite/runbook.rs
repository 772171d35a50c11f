//! Each symptom of docs/runbook.md is staged, `pgcdc status` names its leg and cause, and what it says to type fixes it.

use anyhow::{Context, Result};
use pg_cdc_tests::{Agent, Role, Server, wait_for};

use crate::replica::Replica;
use crate::stage::{BIG, T, assert_mentions, publisher, server, signal_worker};

const RUNBOOK: &str = include_str!("../../docs/runbook.md");

fn status_with(replica: &Replica, options: &[&str], words: &str) -> Result<String> {
    let mut shown = String::new();
    let found = wait_for(words, || {
        shown = replica.command(0, &[&["status"], options].concat())?;
        Ok(shown.contains(words))
    });
    found.with_context(|| shown.clone()).map(|()| shown)
}

/// Waits until `pgcdc status` gives a finding of `leg` with the runbook's `symptom`, and returns that finding's advice.
fn diagnosis(replica: &Replica, leg: &str, symptom: &str) -> Result<String> {
    let section = RUNBOOK
        .split("\n## ")
        .find(|section| section.contains(&format!("| `{symptom}")))
        .context("it is not in the runbook")?;
    assert!(section.lines().next().is_some_and(|heading| heading.contains(&format!("`{leg}`"))));
    let shown = status_with(replica, &["--max-lag", "1s"], symptom)?;
    let lines: Vec<_> = shown.lines().collect();
    let finding = lines.windows(3).find(|lines| lines[1].contains(symptom)).context("it is no cause")?;
    assert_mentions(finding[0], &[&format!("in the {leg} leg")]);
    replica.command(1, &["status", "--check", "--max-lag", "1s"])?;
    Ok(finding[2].into())
}

/// Makes the first call that the advice spells out.
fn obey(replica: &Replica, advice: &str) -> Result<()> {
    let call = &advice[advice.find("CALL ").context("there is nothing to type")?..];
    replica.publisher.run(&call[..=call.find(')').context("the call does not end")?])
}

fn ensure_well(replica: &Replica) -> Result<()> {
    replica.catch_up()?;
    status_with(replica, &[], "All is well.")?;
    replica.command(0, &["status", "--check"]).map(drop)
}

#[test]
#[tag(NotRemote, "it has no publisher")]
fn every_symptom_is_staged_here() {
    let symptoms: Vec<_> = RUNBOOK.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
    assert!(symptoms.len() > 15);
    let tests = [
        include_str!("runbook.rs"),
        include_str!("overreach/sandbox.rs"),
        include_str!("shapes/conflicts.rs"),
        include_str!("shapes/two_way.rs"),
        include_str!("validation/generated.rs"),
        include_str!("subscriptions/feeders.rs"),
        include_str!("subscriptions/own_rows.rs"),
        include_str!("subscriptions/swaps.rs"),
    ];
    for symptom in symptoms {
        assert!(tests.iter().any(|test| test.contains(&format!("\"{symptom}\""))), "{symptom:?} is not staged");
    }
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn the_wal() -> Result<()> {
    let server = Server::builder().set("max_wal_size", "32MB").set("min_wal_size", "32MB").start()?;
    let replica = Replica::declare(&server, T, "CALL cdc.create_publication('p', '{t}')")?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    ensure_well(&replica)?;

    db.run("ALTER TABLE t RENAME TO t_old; CREATE TABLE t AS SELECT 1 AS id")?;
    obey(&replica, &diagnosis(&replica, "log", "is not published")?)?;
    ensure_well(&replica)?;

    db.run("ALTER EVENT TRIGGER pg_cdc_ddl DISABLE; ALTER TABLE t ADD w int DEFAULT 1; INSERT INTO t VALUES (2)")?;
    assert_mentions(&diagnosis(&replica, "log", "It does not always fire")?, &["ENABLE ALWAYS"]);
    db.run("ALTER PUBLICATION pg_cdc DROP TABLE t_old; INSERT INTO t_old VALUES (1); ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS")?;
    obey(&replica, &diagnosis(&replica, "log", "has left publication pg_cdc")?)?;
    db.run("CALL cdc.add_article('p', 't_old')")?;
    obey(&replica, &diagnosis(&replica, "subscriber", "was changed while pg_cdc's event triggers did not fire")?)?;
    db.run("CALL cdc.resume_subscription('s')")?;
    ensure_well(&replica)?;

    let mut open = db.session()?;
    let pid = open.value("BEGIN; INSERT INTO t VALUES (3); SELECT pg_backend_pid()")?;
    (0..4).try_for_each(|_| db.run("INSERT INTO t VALUES (4); SELECT pg_switch_wal()"))?;
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_mentions(&diagnosis(&replica, "log", "It holds back")?, &[&pid]);
    drop(open);

    db.run("CALL cdc.pause_capture()")?;
    db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
    db.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots; INSERT INTO t VALUES (5)")?;
    obey(&replica, &diagnosis(&replica, "log", "Replication slot")?)?;
    obey(&replica, &diagnosis(&replica, "queue", "It has expired")?)?;
    ensure_well(&replica)
}

#[test]
#[tag(NotRemote, "it chooses its own kind of publisher")]
fn a_remote_publisher() -> Result<()> {
    let server = Server::builder().remote(Some(Role::Limited)).start()?;
    let replica =
        Replica::declare(&server, &format!("{T} CREATE TABLE u (i int)"), "CALL cdc.create_publication('p', '{t}')")?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    ensure_well(&replica)?;

    db.kill_log_reader()?;
    assert_mentions(&diagnosis(&replica, "log", "No log reader is running")?, &["pgcdc log-reader"]);
    db.start_log_reader()?;

    let mut writer = db.session()?;
    writer.run("BEGIN; INSERT INTO u VALUES (1)")?;
    db.distributor().run("CALL cdc.add_article('p', 'u')")?;
    assert_mentions(
        &diagnosis(&replica, "log", "A call for it has not been carried out")?,
        &["Let that transaction finish"],
    );
    writer.run("COMMIT")?;
    ensure_well(&replica)?;

    db.run("ALTER TABLE t REPLICA IDENTITY NOTHING; INSERT INTO t VALUES (1)")?;
    obey(&replica, &diagnosis(&replica, "log", "It is not being followed")?)?;
    db.run("CALL cdc.resume_subscription('s')")?;
    ensure_well(&replica)
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn the_log_reader_and_the_queue() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{BIG} {T}"))?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);

    db.run("CALL cdc.pause_capture(); INSERT INTO t VALUES (1)")?;
    obey(&replica, &diagnosis(&replica, "queue", "Capture is paused")?)?;
    ensure_well(&replica)?;

    let mut blocker = db.session()?;
    let pid = blocker.value("BEGIN; LOCK cdc_internal.queue IN SHARE MODE; SELECT pg_backend_pid()")?;
    db.run("INSERT INTO t VALUES (2)")?;
    assert_mentions(&diagnosis(&replica, "queue", "The log reader has been behind")?, &[&pid]);
    drop(blocker);

    db.run("ALTER TABLE cdc_internal.queue ADD CONSTRAINT broken CHECK (false) NOT VALID; INSERT INTO t VALUES (3)")?;
    diagnosis(&replica, "queue", "The log reader has failed")?;
    db.run("ALTER TABLE cdc_internal.queue DROP CONSTRAINT broken")?;
    signal_worker(db, "pg_terminate_backend", "log reader")?;
    ensure_well(&replica)?;

    db.run("CALL cdc.pause_subscription('s'); INSERT INTO t VALUES (4, big())")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run(&format!("CALL cdc.alter_publication('p', max_queue_size => {})", replica.status("pending_bytes + 100")?))?;
    assert_mentions(&diagnosis(&replica, "queue", "It will soon expire")?, &["cdc.alter_publication('p'"]);
    obey(&replica, &diagnosis(&replica, "subscriber", "It is paused")?)?;
    ensure_well(&replica)
}

#[test]
fn the_agent() -> Result<()> {
    let (server, away) = (server()?, Server::builder().without_pg_cdc().create()?);
    let replica = Replica { publisher: publisher(&server, T)?, subscriber: away.database("postgres") };
    let db = &replica.publisher;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    db.subscribe("s", "p", &replica.subscriber)?;
    diagnosis(&replica, "subscriber", "Its snapshot has not been applied yet")?;
    assert_mentions(&diagnosis(&replica, "subscriber", "No agent is running")?, &["pgcdc agent --dbname=publisher"]);

    let agent = Agent::start(db, &[])?;
    diagnosis(&replica, "subscriber", "The agent cannot get through")?;
    away.start()?;
    ensure_well(&replica)?;

    let mut blocker = replica.subscriber.session()?;
    let pid = blocker.value("BEGIN; LOCK t; SELECT pg_backend_pid()")?;
    db.run("INSERT INTO t VALUES (1)")?;
    diagnosis(&replica, "subscriber", "The agent waits for a lock")?;
    assert_mentions(&replica.status("blocked_by")?, &[&format!("process {pid} "), "idle in transaction"]);
    blocker.run("COMMIT")?;
    ensure_well(&replica)?;

    blocker.run(
        "CREATE TABLE brake (); CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN WHILE EXISTS (TABLE public.brake) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN NULL; END $$;
         CREATE TRIGGER slow AFTER INSERT ON t EXECUTE FUNCTION slow(); ALTER TABLE t ENABLE ALWAYS TRIGGER slow",
    )?;
    for (change, symptom) in [
        ("INSERT INTO t VALUES (2)", "The agent is behind"),
        ("ALTER TABLE t ALTER v TYPE text USING 'x'", "The agent is copying"),
    ] {
        blocker.run("INSERT INTO brake DEFAULT VALUES")?;
        db.run(change)?;
        diagnosis(&replica, "subscriber", symptom)?;
        blocker.run("DELETE FROM brake")?;
        ensure_well(&replica)?;
    }
    drop(agent);
    diagnosis(&replica, "subscriber", "No agent is running").map(drop)
}

#[test]
fn the_subscriber() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{T} INSERT INTO t VALUES (0); CREATE ROLE owner"))?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    let insert = "INSERT INTO t SELECT max(id) + 1, 'x' FROM t";
    for (damage, change, symptom, advice, repair) in [
        ("DELETE FROM t", "UPDATE t SET v = 'a'", "is not on the subscriber", "changed by hand", ""),
        ("INSERT INTO t VALUES (1)", insert, "duplicate key value", "changed by hand", ""),
        (
            "ALTER TABLE t ADD CONSTRAINT c CHECK (v <> 'x') NOT VALID",
            insert,
            "violates check constraint",
            "Drop or widen",
            "ALTER TABLE t DROP CONSTRAINT c",
        ),
        ("ALTER TABLE t RENAME TO u", insert, "the subscriber has no table", "is missing", "ALTER TABLE u RENAME TO t"),
        (
            "ALTER TABLE t ALTER v TYPE char(1)",
            insert,
            "has column",
            "does not match",
            "ALTER TABLE t ALTER v TYPE text",
        ),
        (
            "ALTER TABLE t RENAME v TO w",
            insert,
            "has no writable column",
            "does not match",
            "ALTER TABLE t RENAME w TO v",
        ),
        (
            "ALTER TABLE t OWNER TO owner, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            insert,
            "row-level security",
            "A right is missing",
            "ALTER TABLE t OWNER TO postgres",
        ),
        (
            "CREATE VIEW mine AS TABLE t",
            "ALTER TABLE t DROP v",
            "other objects depend on it",
            "in the way",
            "DROP VIEW mine",
        ),
    ] {
        replica.subscriber.run(damage)?;
        db.run(change)?;
        let next = diagnosis(&replica, "subscriber", symptom)?;
        assert_mentions(&next, &[advice]);
        replica.subscriber.run(repair)?;
        obey(&replica, &next)?;
        ensure_well(&replica)?;
    }

    replica.subscriber.run("DELETE FROM t WHERE id = 0")?;
    replica.command(1, &["validate", "--subscription", "s"])?;
    assert_mentions(&diagnosis(&replica, "subscriber", "When it was last validated")?, &["--repair"]);
    replica.command(0, &["validate", "--subscription", "s", "--repair"])?;
    ensure_well(&replica)?;

    replica.subscriber.run("DROP SCHEMA pgcdc CASCADE")?;
    db.run("CALL cdc.resume_subscription('s')")?;
    obey(&replica, &diagnosis(&replica, "subscriber", "this subscriber has no record of it")?)?;
    obey(&replica, &diagnosis(&replica, "subscriber", "on the subscriber is not empty")?)?;
    ensure_well(&replica)
}
