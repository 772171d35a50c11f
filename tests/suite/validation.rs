//! `pgcdc validate` and `pgcdc cutover`.

mod catalogs;
mod generated;
mod overlap;
mod sequences;

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::pgbench::{Load, advance, bank};
use crate::replica::{Replica, ensure_articles_equal};
use crate::stage::{
    T, assert_mentions, assert_never_stopped, is_thorough, server, server_with_absent_standby, while_commit_is_held,
};

pub const VALIDATE: &[&str] = &["validate", "--subscription", "s"];
pub const REPAIR: &[&str] = &["validate", "--subscription", "s", "--repair"];
const CUTOVER: &[&str] = &["cutover", "--subscription", "s"];
const CHECK: &[&str] = &["cutover", "--subscription", "s", "--check"];

#[test]
fn under_pgbench_it_finds_no_false_difference_and_one_true_one() -> Result<()> {
    let server = server()?;
    let replica = Replica { publisher: bank(&server)?, subscriber: server.create_database("subscriber")? };
    let (db, rows) = (&replica.publisher, if is_thorough() { 1_000_000 } else { 50_000 });
    db.run(&format!("INSERT INTO pgbench_accounts SELECT g, 1, 0, '' FROM generate_series(5001, {rows}) g"))?;
    db.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
    db.subscribe("s", "p", &replica.subscriber)?;
    let load = Load::start(db)?;
    Agent::once(db)?;
    let mut agent = None;
    for round in 0..6 {
        assert_mentions(&replica.command(0, VALIDATE)?, &[&format!("pgbench_accounts: {rows} rows, equal")]);
        if round == 2 {
            agent = Some(Agent::start(db, &[])?);
        }
    }

    replica.subscriber.run("UPDATE pgbench_accounts SET filler = 'x' WHERE aid = 43210")?;
    assert_mentions(
        &replica.command(1, VALIDATE)?,
        &["changed  (aid)=(43210)", "1 rows differ in public.pgbench_accounts"],
    );
    assert_mentions(&replica.command(0, REPAIR)?, &["1 repaired"]);
    advance(&replica.subscriber, 200)?;
    load.stop(db)?;
    replica.catch_up()?;
    drop(agent);
    assert_never_stopped(db)
}

#[test]
fn it_meets_a_snapshot_that_misses_one_commit_and_sees_a_later_one() -> Result<()> {
    let server = server_with_absent_standby()?;
    let replica = Replica::of_schema(&server, "CREATE TABLE log (n int)")?;
    let db = &replica.publisher;
    // It takes the position twice: to check the subscriber, and after its delivery, just before the publisher's snapshot.
    let seize = "BEGIN; SELECT FROM pgcdc.subscriptions FOR UPDATE";
    let waiting = |count| db.wait_until(&format!("SELECT count(*) = {count} FROM pg_locks WHERE NOT granted"));
    let (mut first, mut gate) = (replica.subscriber.session()?, replica.subscriber.session()?);
    first.run(seize)?;
    std::thread::scope(|scope| {
        let validating = scope.spawn(|| replica.command(0, VALIDATE));
        waiting(1)?;
        let queued = scope.spawn(move || gate.run(seize).map(|()| gate));
        waiting(2).and(first.run("COMMIT"))?;
        let mut gate = queued.join().expect("it panicked")?;
        waiting(1)?;
        while_commit_is_held(db, "INSERT INTO log VALUES (1)", || {
            db.run("INSERT INTO log VALUES (2)")?;
            gate.run("COMMIT")?;
            assert_mentions(&validating.join().expect("it panicked")?, &["All 1 rows"]);
            Ok(())
        })
    })?;
    replica.deliver("").map(drop)
}

#[test]
fn it_honours_the_article_and_names_each_kind_of_difference() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        "CREATE TABLE t (a int, b text, u int UNIQUE, secret int, PRIMARY KEY (a, b)); CREATE TABLE keyless (j json, n numeric);
         INSERT INTO t SELECT g, 'k', g, g FROM generate_series(1, 300) g; INSERT INTO keyless VALUES ('{}', 1.0), ('{}', 1.0), (NULL, 2)",
        "CALL cdc.create_publication('p', '{keyless}'); CALL cdc.add_article('p', 't', 'copy', '{a,b,u}', 'secret > 10')",
    )?;
    replica.deliver("")?;
    replica.command(0, VALIDATE)?;
    replica.subscriber.run(
        "UPDATE copy SET u = -a WHERE a IN (11, 12); UPDATE copy SET u = 23 + u WHERE u < 0; DELETE FROM copy WHERE a = 13;
         INSERT INTO copy VALUES (1, E'x\\n'); UPDATE keyless SET n = 1.00 WHERE ctid = '(0,1)'",
    )?;
    let kinds = [
        "changed  (a, b)=(11,k)",
        "changed  (a, b)=(12,k)",
        "missing  (a, b)=(13,k)",
        r#"extra    (a, b)=(1,"x\n")"#,
        "extra    (j, n)=({},1.00)",
    ];
    assert_mentions(&replica.command(1, VALIDATE)?, &kinds);
    assert_mentions(
        &replica.command(1, &[VALIDATE, &["--json"]].concat())?,
        &[r#""is_equal":false"#, r#"{"key":"(a, b)=(13,k)","kind":"missing"}"#],
    );
    assert_eq!(replica.publisher.rows("SELECT differences FROM cdc.article_status")?, ["4", "2"]);
    let untouched = "SELECT xmin FROM copy WHERE a = 200";
    let before = replica.subscriber.value(untouched)?;
    replica.command(0, REPAIR)?;
    ensure_articles_equal(&replica.publisher, &replica.subscriber)?;
    assert_eq!(replica.subscriber.value(untouched)?, before);

    // A difference that stops the stream is in the way of a comparison, and not of a repair.
    replica.subscriber.run("DELETE FROM copy WHERE a > 100")?;
    replica.publisher.run("UPDATE t SET u = -u WHERE a = 150")?;
    assert_mentions(&replica.command(1, VALIDATE)?, &["(a, b)=(150, k)", "--repair"]);
    assert_mentions(&replica.command(0, REPAIR)?, &["199 repaired", "and 99 more"]);
    assert_eq!(replica.status("state, error_message")?, "streaming|NULL");

    replica.publisher.run("CALL cdc.pause_subscription('s')")?;
    replica.command(0, VALIDATE)?;
    replica.publisher.run("DELETE FROM t WHERE a = 20")?;
    assert_mentions(&replica.command(1, REPAIR)?, &["paused"]);
    replica.deliver("CALL cdc.resume_subscription('s')").map(drop)
}

#[test]
fn a_repair_keeps_the_values_of_the_subscribers_own_columns() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        &format!(
            "{T} CREATE TABLE keyless (n int); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c');
             INSERT INTO keyless VALUES (1), (1), (1); CREATE TABLE many AS SELECT generate_series(0, 100002) AS n"
        ),
    )?;
    replica.subscriber.run(
        "ALTER TABLE t ADD key text, ADD seen int GENERATED ALWAYS AS IDENTITY;
         CREATE ROLE keeper; ALTER TABLE t OWNER TO keeper;
         UPDATE t SET key = v || v; UPDATE t SET v = 'changed' WHERE id = 1; DELETE FROM t WHERE id = 3;
         DELETE FROM keyless WHERE ctid = '(0,1)'; ALTER TABLE keyless ADD own serial;
         DELETE FROM many WHERE n > 0; ALTER TABLE many ADD note text; UPDATE many SET note = 'equal all along'",
    )?;
    replica.command(0, REPAIR)?;
    ensure_articles_equal(&replica.publisher, &replica.subscriber)?;
    assert_eq!(replica.subscriber.rows("TABLE t ORDER BY id")?[..2], ["1|a|aa|1", "2|b|bb|2"]);
    assert_eq!(replica.subscriber.rows("SELECT own FROM keyless ORDER BY 1")?[..2], ["1", "2"]);
    assert_eq!(replica.subscriber.rows("SELECT * FROM many WHERE note IS NOT NULL")?, ["0|equal all along"]);
    Ok(())
}

#[test]
fn after_a_cutover_the_subscriber_takes_the_applications_writes() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        &format!(
            "{T} CREATE SEQUENCE free; CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE alone; CREATE VIEW v AS SELECT 1;
             CREATE TABLE q (a int PRIMARY KEY DEFAULT nextval('free'), b int DEFAULT nextval('down'), c smallserial,
                             d int GENERATED ALWAYS AS IDENTITY, secret int);
             CREATE TABLE unused (id serial)"
        ),
        "CALL cdc.create_publication('p', '{unused}'); CALL cdc.add_article('p', 'q', 'other.q', '{a,b,c,d}')",
    )?;
    replica.deliver("CALL cdc.alter_subscription('s', read_only => true)")?;
    let db = &replica.publisher;
    db.run("ALTER TABLE q ALTER c TYPE int; ALTER SEQUENCE q_c_seq AS int RESTART 50000; INSERT INTO q (secret) SELECT generate_series(1, 100)")?;

    let mut writer = db.session()?;
    let pid = writer.value("BEGIN; DELETE FROM unused; SELECT pg_backend_pid()")?;
    assert_mentions(&replica.command(1, CUTOVER)?, &["have not stopped", &pid, "public.unused"]);
    writer.run("COMMIT")?;
    std::thread::scope(|scope| {
        let checking = scope.spawn(|| replica.command(1, CHECK));
        pg_cdc_tests::wait_for("the check", || {
            writer.run("UPDATE q SET b = b - 1 WHERE a = 1").map(|()| checking.is_finished())
        })?;
        checking.join().expect("it panicked").map(|text| assert_mentions(&text, &["have not stopped"]))
    })?;

    let unpublished = ["table public.t", "view public.v", "column public.q.secret", "sequence public.alone"];
    assert_mentions(&replica.command(0, CHECK)?, &unpublished);
    assert_eq!(replica.subscriber.value("SELECT count(*), (SELECT is_called FROM free) FROM other.q")?, "0|f");
    assert_mentions(&replica.command(0, CUTOVER)?, &unpublished);
    ensure_articles_equal(db, &replica.subscriber)?;
    assert_eq!(replica.subscriber.value("INSERT INTO other.q DEFAULT VALUES RETURNING *")?, "101|-101|50100|101");
    assert_eq!(replica.subscriber.value("INSERT INTO unused DEFAULT VALUES RETURNING *")?, "1");

    // Run again, with an agent this time, it puts no sequence back.
    let _agent = Agent::start(db, &[])?;
    assert_mentions(&replica.command(0, &[CUTOVER, &["--json"]].concat())?, &[r#""last_value":-101"#]);
    assert_eq!(replica.subscriber.value("INSERT INTO other.q DEFAULT VALUES RETURNING a")?, "102");
    Ok(())
}

#[test]
fn neither_command_trusts_or_touches_a_subscriber_that_is_in_doubt() -> Result<()> {
    let server = server()?;
    let replica =
        Replica::declare(&server, &format!("{T} INSERT INTO t VALUES (1)"), "CALL cdc.create_publication('p', '{t}')")?;
    let wrong = server.database("postgres").conninfo();
    for command in [VALIDATE, REPAIR, CHECK, CUTOVER] {
        assert_mentions(&replica.command(1, command)?, &["does not have the snapshot"]);
    }
    replica.deliver("")?;
    assert_mentions(
        &replica.command(1, &[VALIDATE, &["--subscriber", &wrong]].concat())?,
        &["does not have the snapshot"],
    );
    assert_eq!(replica.status("state")?, "streaming");

    replica.subscriber.run("ALTER TABLE t RENAME TO u")?;
    assert_mentions(
        &replica.command(1, CHECK)?,
        &["has no table public.t", "cdc.reinitialize_subscription('s', article"],
    );
    replica.subscriber.run("ALTER TABLE u RENAME TO t; DELETE FROM t")?;
    replica.fail("UPDATE t SET v = 'a'")?;
    replica.publisher.run(&format!("CALL cdc.skip_transaction('s', '{}')", replica.status("error_lsn")?))?;
    assert_mentions(&replica.command(1, CUTOVER)?, &["was skipped", "--repair"]);
    replica.command(1, VALIDATE)?;
    assert_mentions(&replica.command(1, CHECK)?, &["rows differed"]);
    replica.command(0, REPAIR)?;

    replica.subscriber.run("DELETE FROM t")?;
    replica.fail("UPDATE t SET v = 'b'")?;
    replica.deliver("CALL cdc.resume_subscription('s', on_conflict => 'overwrite')")?;
    assert_mentions(&replica.command(1, CHECK)?, &["was forced through", "--repair"]);
    replica.command(0, VALIDATE)?;
    replica.command(0, CUTOVER).map(drop)
}
