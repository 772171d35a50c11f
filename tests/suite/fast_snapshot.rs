//! The snapshot on the copy engine.

use anyhow::Result;
use nix::sys::signal::Signal;
use pg_cdc_tests::{Agent, Database};

use crate::dump::pg_dump;
use crate::replica::command;
use crate::stage::{Pair, assert_error, assert_mentions, server};

tag_module!(MainPath, "every user depends on them");

const SCHEMA: &str = "
    CREATE SCHEMA other; CREATE TYPE mood AS ENUM ('ok');
    CREATE TABLE orders (id serial PRIMARY KEY, code text CHECK (code <> ''), n int GENERATED ALWAYS AS IDENTITY,
                         twice int GENERATED ALWAYS AS (id * 2) STORED, span int4range, EXCLUDE USING gist (span WITH &&),
                         UNIQUE NULLS NOT DISTINCT (code) INCLUDE (n) DEFERRABLE INITIALLY DEFERRED);
    CREATE INDEX by_code ON orders (lower(code)) WHERE id > 5;
    CREATE TABLE other.orders (id int PRIMARY KEY REFERENCES public.orders, note text DEFAULT 'none');
    CREATE TABLE moods (id int PRIMARY KEY, m mood);
    INSERT INTO orders (code) SELECT md5(g::text) FROM generate_series(1, 5000) g;
    INSERT INTO other.orders SELECT id FROM orders; INSERT INTO moods SELECT id, 'ok' FROM orders";

const LEFTOVERS: &str = "SELECT count(*) FROM pg_namespace WHERE nspname ~ '^pgcdc_loading'";

fn dump(database: &Database) -> Result<String> {
    pg_dump(database, &["--schema-only", "-N", "pgcdc"])
}

#[test]
fn a_value_that_names_a_table_names_the_subscribers() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        "CREATE TABLE a AS SELECT 1 AS id; CREATE DOMAIN tables AS regclass[];
         CREATE TABLE b AS SELECT '{a}'::tables AS named",
    )?;
    pair.deliver()?;
    assert_eq!(pair.subscriber.value("SELECT named[1] = 'a'::regclass FROM b")?, "t");
    Ok(())
}

#[test]
fn both_engines_make_the_same_subscriber_and_are_recorded() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, SCHEMA)?;
    let (db, plain, small) = (&pair.publisher, server.create_database("plain")?, server.create_database("small")?);
    db.run("CREATE ROLE reader; CALL cdc.alter_subscription('s', fast_copy => 'require', copy_jobs => 3)")?;
    db.run(&format!("CALL cdc.create_subscription('plain', 'p', $${}$$, fast_copy => 'off')", plain.conninfo()))?;
    db.run(&format!("CALL cdc.create_subscription('small', 'p', $${}$$)", small.conninfo()))?;
    for subscriber in [&pair.subscriber, &plain] {
        subscriber.run("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO reader")?;
    }
    pair.deliver()?;
    db.ensure_equal(&plain, &["orders", "other.orders", "moods"])?;
    assert_eq!(dump(&pair.subscriber)?, dump(&plain)?);
    assert_mentions(
        &dump(&plain)?,
        &["GRANT SELECT ON TABLE public.orders TO reader", "OWNED BY", "DEFERRABLE INITIALLY DEFERRED"],
    );

    // Only a staging table is written by several transactions.
    let writers = "SELECT count(DISTINCT xmin::text) > 1 FROM";
    assert_eq!(
        (pair.subscriber.value(&format!("{writers} orders"))?, plain.value(&format!("{writers} orders"))?),
        ("t".into(), "f".into())
    );
    assert_eq!(
        db.rows("SELECT subscription, engine, parts > 3, rows, bytes > 0, reason ~ 'threshold' FROM cdc.copy_history ORDER BY 1")?,
        ["plain|standard|f|15000|t|f", "s|fast|t|15000|t|f", "small|standard|f|15000|t|t"]
    );

    db.run("CALL cdc.reinitialize_subscription('s', 'moods'); DELETE FROM other.orders WHERE id = 1")?;
    pair.deliver()?;
    assert_eq!(
        db.value("SELECT source, engine, rows FROM cdc.copy_history ORDER BY finished_at DESC LIMIT 1")?,
        "public.moods|fast|5000"
    );
    assert_error(db.error("CALL cdc.alter_subscription('s', fast_copy => 'yes')")?, "22023", &["'require'"]);
    Ok(())
}

#[test]
fn progress_shows_and_an_interrupted_snapshot_leaves_nothing() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, SCHEMA)?;
    let (db, subscriber) = (&pair.publisher, &pair.subscriber);
    db.run("CALL cdc.alter_subscription('s', fast_copy => 'require')")?;
    // The staging tables are full when this table's first row waits.
    subscriber.run(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE FUNCTION gate() RETURNS boolean RETURN pg_advisory_xact_lock_shared(1)::text = '';
         CREATE TABLE moods (id int PRIMARY KEY, m mood, CONSTRAINT gate CHECK (public.gate()), CONSTRAINT few CHECK (id < 5000))",
    )?;
    let mut keeper = subscriber.session()?;
    keeper.run("SELECT pg_advisory_lock(1)")?;
    let agent = Agent::start(db, &[])?;
    db.wait_until("SELECT snapshot_rows >= 10000 AND snapshot_percent > 0 FROM cdc.subscription_status")?;
    assert_mentions(&command(db, 0, &["status"])?, &["% copied"]);
    assert_eq!(subscriber.value(&format!("SELECT to_regclass('orders'), ({LEFTOVERS})"))?, "NULL|2");
    agent.signal(Signal::SIGKILL)?;
    drop(keeper);

    assert_mentions(&pair.fail()?, &["\"few\""]);
    assert_eq!(subscriber.value(&format!("SELECT to_regclass('orders'), ({LEFTOVERS})"))?, "NULL|0");
    subscriber.run("ALTER TABLE moods DROP CONSTRAINT few")?;
    pair.deliver()?;
    assert_eq!(pair.status("snapshot_rows, snapshot_percent")?, "NULL|NULL");
    Ok(())
}

#[test]
fn a_subscription_that_is_dropped_during_its_snapshot_leaves_nothing() -> Result<()> {
    drop_during_snapshot(&[]).and_then(|()| drop_during_snapshot(&["--subscription", "s"]))
}

fn drop_during_snapshot(flags: &[&str]) -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, SCHEMA)?;
    let (db, subscriber) = (&pair.publisher, &pair.subscriber);
    db.run("CALL cdc.alter_subscription('s', fast_copy => 'require')")?;
    subscriber.run(
        "CREATE TYPE mood AS ENUM ('ok');
         CREATE FUNCTION gate() RETURNS boolean RETURN pg_advisory_xact_lock_shared(1)::text = '';
         CREATE TABLE moods (id int PRIMARY KEY, m mood, CHECK (public.gate()))",
    )?;
    let mut keeper = subscriber.session()?;
    keeper.run("SELECT pg_advisory_lock(1)")?;
    let _agent = Agent::start(db, flags)?;
    subscriber.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")?;
    assert_eq!(subscriber.value(LEFTOVERS)?, "2");
    db.run("CALL cdc.drop_subscription('s')")?;
    subscriber.wait_until(&format!("SELECT ({LEFTOVERS}) = 0"))
}

#[test]
fn it_gets_by_with_the_connections_that_there_are() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, SCHEMA)?;
    pair.publisher.run(&format!(
        "CREATE ROLE agent LOGIN CONNECTION LIMIT 2; GRANT SET ON PARAMETER session_replication_role TO agent;
         ALTER DATABASE subscriber OWNER TO agent;
         CALL cdc.alter_subscription('s', $${} user=agent$$, fast_copy => 'require', copy_jobs => 4)",
        pair.subscriber.conninfo()
    ))?;
    assert_mentions(&Agent::once(&pair.publisher)?, &["one connection fewer"]);
    pair.ensure_equal()
}
