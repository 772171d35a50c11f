//! Between two versions of PostgreSQL.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Role, Server};

use crate::replica::{Replica, command};
use crate::stage::{BIG, COPIED, DELIVERED, Pair, assert_error, assert_mentions, assert_omits, captured, publisher};

tag_module!(NotRemote, "they choose their own kind of publisher");
tag_module!(TwoVersions, "make test-versions provides the servers");

const OLDEST: u32 = 15;
const NEWEST: u32 = 18;

const SHOP: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN positive AS numeric NOT NULL CHECK (VALUE > 0); CREATE TYPE pair AS (a int, m mood);
    CREATE TABLE customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text COLLATE \"C\" NOT NULL UNIQUE, mood mood DEFAULT 'glad', notes text);
    CREATE TABLE orders (id bigserial PRIMARY KEY, customer int NOT NULL REFERENCES customers, net positive, p pair[], doc jsonb, wait interval,
        gross numeric GENERATED ALWAYS AS (net * 1.2) STORED, during tstzmultirange, placed timestamptz DEFAULT now(), f float8 CHECK (f <> 0));
    CREATE TABLE log (at date, what text) PARTITION BY RANGE (at); CREATE TABLE log_rest PARTITION OF log DEFAULT;
    INSERT INTO customers (name) VALUES ('a'), ('b')";

const ORDERS: &str = r#"
    INSERT INTO orders (customer, net, p, doc, wait, during, f)
    SELECT 1, g * 1.5, '{"(1,sad)",NULL}', jsonb_build_object('n', g), g * interval '1 day 1 s', '{[2031-01-01,)}', 0.1 * g FROM generate_series(1, 500) g"#;

fn replicate(from: &Server, to: &Server) -> Result<()> {
    let replica = Replica {
        publisher: publisher(from, &format!("{BIG} {SHOP}; {ORDERS}"))?,
        subscriber: to.database("postgres"),
    };
    replica.publisher.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
    replica.publisher.subscribe("s", "p", &replica.subscriber)?;
    for step in [
        "",
        ORDERS,
        "UPDATE customers SET notes = big(); UPDATE customers SET mood = 'sad'; DELETE FROM orders WHERE id % 3 = 0",
        "INSERT INTO log VALUES ('2031-04-05', 'a'), ('2031-04-05', 'a'); UPDATE log SET what = 'b'; UPDATE orders SET net = 2",
        "ALTER TYPE mood ADD VALUE 'calm'; ALTER TABLE customers ADD since date NOT NULL DEFAULT '2031-01-01'; CREATE INDEX ON orders (placed)",
        "ALTER TABLE orders ALTER doc SET NOT NULL, ALTER customer DROP NOT NULL; ALTER TABLE log ALTER what TYPE text USING upper(what)",
        "CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1); TRUNCATE log",
    ] {
        replica.deliver(step)?;
    }
    replica.command(0, &["validate", "--subscription", "s"])?;
    replica.command(0, &["cutover", "--subscription", "s"])?;
    replica
        .subscriber
        .run("INSERT INTO customers (name) VALUES ('c'); INSERT INTO orders (customer, net, doc) VALUES (3, 1, '1')")
}

#[test]
fn the_oldest_feeds_the_newest_and_the_newest_the_oldest() -> Result<()> {
    let [old, new] = [OLDEST, NEWEST].map(|major| Server::builder().version(major).start());
    let (old, new) = (old?, new?);
    replicate(&old, &new).and_then(|()| replicate(&new, &old))
}

#[test]
fn a_distributor_and_its_publisher_need_not_be_of_one_version() -> Result<()> {
    for (publishers, distributors) in [(OLDEST, NEWEST), (NEWEST, OLDEST)] {
        let from =
            Server::builder().version(publishers).remote(Some(Role::Superuser)).distributor_version(distributors);
        replicate(&from.start()?, &Server::builder().version(distributors).without_pg_cdc().start()?)?;
    }
    Ok(())
}

/// conda-forge's builds are the ones that pg_upgrade can go between.
fn upgrade<'s>(old: &Database, new: &'s Server) -> Result<Database<'s>> {
    new.upgrade_from(old.server()).map(|()| new.database(old.name()))
}

#[test]
fn pg_upgrade_keeps_a_subscribers_position_and_a_publishers_history() -> Result<()> {
    [16, 17].into_iter().try_for_each(upgrade_both)
}

fn upgrade_both(major: u32) -> Result<()> {
    let (old, new) = (|| Server::builder().version(major), || Server::builder().version(NEWEST));
    let (server, other) = (old().start()?, old().without_pg_cdc().start()?);
    let (successor, others_successor) = (new().create()?, new().without_pg_cdc().create()?);
    let schema = "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (gone int, id int PRIMARY KEY, e e DEFAULT 'a', twice int GENERATED ALWAYS AS (id * 2) STORED);
                  ALTER TABLE t DROP gone";
    let pair = Pair::between(publisher(&server, schema)?, other.database("postgres"), true)?;
    pair.publisher.run("CREATE EXTENSION pg_cdc_sqlserver; INSERT INTO t VALUES (1)")?;
    pair.deliver()?;

    pair.publisher.run("INSERT INTO t VALUES (2)")?;
    let pair = Pair { subscriber: upgrade(&pair.subscriber, &others_successor)?, ..pair };
    pair.publisher.run(&format!("CALL cdc.alter_subscription('s', $${}$$)", pair.subscriber.conninfo()))?;
    assert_omits(&Agent::once(&pair.publisher)?, DELIVERED, COPIED);
    pair.ensure_equal()?;

    pair.publisher.run("INSERT INTO t VALUES (3)").and_then(|()| pair.deliver())?;
    let end = pair.publisher.value("SELECT cdc.wait_for_capture()")?;
    if major >= 17 {
        pair.publisher.run("CALL cdc.pause_capture()")?;
        pair.publisher.wait_until("SELECT NOT active FROM pg_replication_slots")?;
        pair.publisher.run("SELECT pg_drop_replication_slot(slot_name) FROM cdc.capture_status")?;
    }
    let pair = Pair { publisher: upgrade(&pair.publisher, &successor)?, ..pair };
    let (db, ids) = (&pair.publisher, "SELECT id, e FROM cdc.get_all_changes_public_t");
    assert_eq!(db.rows(&format!("{ids}()"))?, ["1|a", "2|a", "3|a"]);
    assert_mentions(&command(db, 1, &["status", "--check"])?, &["upgraded", "cdc.restart_capture()"]);
    assert_mentions(&pair.fail()?, &["upgraded"]);
    db.run("BEGIN; UPDATE t SET e = 'a'; DELETE FROM t; ROLLBACK")?;

    db.run("CALL cdc.restart_capture()")?;
    db.run("CALL cdc.drop_subscription('s')")?;
    db.run(&format!("CALL cdc.create_subscription('s', 'p', $${}$$, snapshot => false)", pair.subscriber.conninfo()))?;
    db.run("CALL cdc.take_over_subscriber('s')")?;
    db.run("ALTER TABLE t ADD w int; UPDATE t SET w = 1 WHERE id = 3")?;
    assert_omits(&Agent::once(db)?, DELIVERED, COPIED);
    pair.ensure_equal()?;
    assert_eq!(captured(db, &format!("{ids}((SELECT to_lsn + 1 FROM cdc.gaps WHERE to_lsn > '{end}'))"))?, ["3|a"]);
    assert_error(db.error(&format!("{ids}()"))?, "ZC001", &["gap"]);
    Ok(())
}

#[test]
fn what_one_version_lacks_is_named_and_never_taken_for_something_else() -> Result<()> {
    let [old, new] = [OLDEST, NEWEST].map(|major| Server::builder().version(major).start());
    let (old, new) = (old?, new?);
    let replica = |from, to: &'_ Server, schema| -> Result<Database> {
        let db = publisher(from, schema)?;
        db.run("CALL cdc.create_publication('p', '{t}')")?;
        db.subscribe("s", "p", &to.database("postgres")).map(|()| db)
    };

    let db = replica(
        &old,
        &new,
        "CREATE TABLE t (email text NOT NULL CONSTRAINT t_email_not_null CHECK (email IS NOT NULL))",
    )?;
    Agent::once(&db)?;
    db.run("ALTER TABLE t DROP CONSTRAINT t_email_not_null")?;
    Agent::once(&db)?;
    assert_error(new.database("postgres").error("INSERT INTO t VALUES (NULL)")?, "23502", &[]);

    let schema = "CREATE TABLE t (id uuid PRIMARY KEY DEFAULT uuidv7(), doc text CHECK (doc IS JSON), wait interval,
                                  g int GENERATED ALWAYS AS (length(doc)) STORED);
                  INSERT INTO t (doc, wait) VALUES ('1', 'infinity')";
    let db = replica(&new, &old, schema)?;
    assert_mentions(&command(&db, 1, &["agent", "--once"])?, &["interval", "infinity"]);
    db.run("UPDATE t SET wait = '1 day'")?;
    assert_mentions(&Agent::once(&db)?, &["default of public.t.id stays behind", "check t_doc_check stays behind"]);
    db.run("ALTER TABLE t ALTER g SET EXPRESSION AS (length(doc) + 1)")?;
    assert_mentions(&command(&db, 1, &["agent", "--once"])?, &["takes PostgreSQL 17", "Drop public.t"]);
    old.database("postgres").run("DROP TABLE t")?;
    db.run("CALL cdc.reinitialize_subscription('s', 't')")?;
    Agent::once(&db)?;
    db.ensure_equal(&old.database("postgres"), &["t"])
}
