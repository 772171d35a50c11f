//! The snapshot: what it creates, what it refuses, and where it meets the stream.

use anyhow::Result;
use pg_cdc_tests::{Agent, Program, Server};

use crate::dump::pg_dump;
use crate::stage::{
    Pair, STARTED, T, assert_mentions, assert_omits, publisher, server, server_with_absent_standby,
    while_commit_is_held,
};

tag_module!(MainPath, "every user depends on them");

const LOG: &str = "CREATE TABLE log (n int)";
const NOTHING_MADE: &str = "SELECT count(*) FROM pg_namespace WHERE nspname = 'pgcdc'";

#[test]
fn it_creates_the_tables_as_pg_dump_describes_them() -> Result<()> {
    create_tables("locale = 'C'", "POSIX")
}

#[test]
#[tag(Icu, "its columns have ICU collations")]
fn so_it_does_with_icu_collations() -> Result<()> {
    create_tables("provider = icu, locale = 'und-u-ks-level1', deterministic = false", "en-x-icu")
}

/// One column has a collation that is defined by `own_collation`, and another one that comes with the server.
fn create_tables(own_collation: &str, built_in_collation: &str) -> Result<()> {
    let server = server()?;
    let schema = format!(
        r#"CREATE SCHEMA shop; CREATE SCHEMA types; CREATE EXTENSION btree_gist; CREATE EXTENSION "uuid-ossp";
           CREATE TYPE types.mood AS ENUM ('sad', 'glad'); CREATE DOMAIN types.positive AS int DEFAULT 1 NOT NULL CHECK (VALUE > 0);
           CREATE TYPE types.line AS (n types.positive, moods types.mood[], s text COLLATE "C");
           CREATE COLLATION types.blind ({own_collation});
           CREATE TABLE shop.notes (code text COLLATE "{built_in_collation}" PRIMARY KEY, tag text COLLATE types.blind UNIQUE, body text);
           CREATE INDEX ON shop.notes USING gin (to_tsvector('english', body));
           CREATE SEQUENCE shop.tickets AS int INCREMENT -2 CYCLE;
           CREATE TABLE shop.customers (id int GENERATED ALWAYS AS IDENTITY (START 10) PRIMARY KEY, name text COLLATE "C" NOT NULL UNIQUE,
               token uuid DEFAULT uuid_generate_v4(), mood types.mood DEFAULT 'glad' CHECK (mood <> 'sad'), lines types.line[]);
           CREATE TABLE shop.orders (id bigserial PRIMARY KEY, customer int REFERENCES shop.customers ON DELETE CASCADE DEFERRABLE,
               ticket int DEFAULT nextval('shop.tickets'), net numeric(12, 2), gross numeric GENERATED ALWAYS AS (net * 1.2) STORED,
               during tsrange, placed timestamptz DEFAULT now(), EXCLUDE USING gist (customer WITH =, during WITH &&));
           CREATE INDEX recent ON shop.orders (placed DESC) WHERE net > 0; CREATE UNIQUE INDEX ON shop.customers (lower(name));
           INSERT INTO shop.customers (name) VALUES ('a'); INSERT INTO shop.orders (customer, net) VALUES (10, 5)"#,
    );

    let pair = Pair::between(publisher(&server, &schema)?, server.create_database("subscriber")?, false)?;
    pair.deliver()?;

    let dump = |database| pg_dump(database, &["--schema-only", "--no-publications", "--schema=shop", "--schema=types"]);
    assert_mentions(&dump(&pair.subscriber)?, &["CREATE TABLE shop.orders"]);
    let mut ours = dump(&pair.publisher)?;
    if !pair.publisher.has_event_triggers() {
        ours = regex::Regex::new(r"\nALTER TABLE ONLY .* REPLICA IDENTITY FULL;\n")?.replace_all(&ours, "").into();
    }
    assert_eq!(dump(&pair.subscriber)?, ours);
    Ok(())
}

#[test]
fn what_needs_an_unpublished_object_stays_behind_with_a_warning() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE private (id int PRIMARY KEY); CREATE FUNCTION f(int) RETURNS int IMMUTABLE RETURN $1 + (SELECT count(*) FROM private);
         CREATE TABLE t (id int PRIMARY KEY DEFAULT f(1), p int REFERENCES private); CREATE INDEX by_f ON t (f(id));
         INSERT INTO t VALUES (1)",
    )?;
    let subscriber = server.create_database("subscriber")?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    db.subscribe("s", "p", &subscriber)?;
    let log = Agent::once(&db)?;
    assert_mentions(
        &log,
        &["default of public.t.id stays", "index by_f of public.t stays", "foreign key t_p_fkey of public.t stays"],
    );
    db.ensure_equal(&subscriber, &["t"])
}

#[test]
fn a_transaction_in_progress_is_streamed_and_a_later_one_is_not_doubled() -> Result<()> {
    for epoch in ["0", "5"] {
        let server = Server::builder().create()?;
        server.administer("pg_resetwal", &["--epoch", epoch, "data"])?;
        server.start()?;
        let pair = Pair::new(&server, LOG)?;
        let db = &pair.publisher;
        assert_eq!(db.value("SELECT pg_current_xact_id()::text::bigint >> 32")?, epoch);

        // While capture is paused, the stream starts before all of these, and only their xids can decide.
        // A remote publisher's snapshot would wait for capture.
        if db.is_local() {
            db.run("CALL cdc.pause_capture()")?;
        }
        let (mut earlier, mut later) = (db.session()?, db.session()?);
        earlier.run("BEGIN; SAVEPOINT s; INSERT INTO log VALUES (1)")?;
        db.run("INSERT INTO log VALUES (2)")?;
        later.run("BEGIN; INSERT INTO log VALUES (3)")?;
        if db.is_local() {
            assert_mentions(&pair.fail()?, &["copied 1 rows", "paused"]);
        } else {
            assert_mentions(&Agent::once(db)?, &["copied 1 rows"]);
        }
        earlier.run("COMMIT")?;
        later.run("COMMIT")?;
        db.run("CALL cdc.resume_capture()")?;
        pair.deliver()?;
        assert_eq!(pair.subscriber.rows("TABLE log ORDER BY n")?, ["1", "2", "3"]);
    }
    Ok(())
}

#[test]
fn a_commit_that_is_logged_but_not_visible_is_neither_lost_nor_cleaned_up() -> Result<()> {
    let server = server_with_absent_standby()?;
    let pair = Pair::new(&server, LOG)?;
    let (db, late) = (&pair.publisher, server.create_database("late")?);
    pair.deliver()?;
    db.run("INSERT INTO log VALUES (0)")?;
    db.run("SELECT cdc.wait_for_capture()")?;

    while_commit_is_held(db, "INSERT INTO log VALUES (1)", || {
        // The only subscriber gets all three, so cleanup would take them were it not for the held one.
        db.run("INSERT INTO log VALUES (2)")?;
        Agent::once(db)?;
        db.wait_until("SELECT min(segments) > 1 FROM cdc_internal.queue")?;
        assert_eq!(db.rows("TABLE log ORDER BY n")?, ["0", "2"]);
        db.subscribe("late", "p", &late)?;
        Agent::once(db).map(drop)
    })?;
    db.run("INSERT INTO log VALUES (3)")?;
    pair.deliver()?;
    assert_eq!(late.rows("TABLE log ORDER BY n")?, ["0", "1", "2", "3"]);
    Ok(())
}

#[test]
fn a_truncate_that_the_snapshot_waited_for_is_not_applied_again() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    let mut writer = pair.publisher.session()?;
    writer.run("BEGIN; TRUNCATE t; INSERT INTO t VALUES (2)")?;
    let _agent = Agent::start(&pair.publisher, &[])?;
    pair.publisher.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")?;
    assert_eq!(pair.status("state")?, "snapshot");
    writer.run("COMMIT")?;
    pair.catch_up()
}

#[test]
fn an_interrupted_snapshot_leaves_nothing() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} {LOG}; INSERT INTO t VALUES (1); INSERT INTO log VALUES (1)"))?;
    // It gets stuck on its last table, when the first is created and filled.
    pair.subscriber.run(&format!(
        "{LOG}; CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $$;
         CREATE TRIGGER stall AFTER INSERT ON log EXECUTE FUNCTION stall(); ALTER TABLE log ENABLE ALWAYS TRIGGER stall"
    ))?;
    let mut blocker = pair.subscriber.session()?;
    blocker.run("SELECT pg_advisory_lock(1)")?;
    let agent = Agent::start(&pair.publisher, &[])?;
    pair.subscriber.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")?;
    pair.publisher.run("INSERT INTO log VALUES (2)")?;
    drop((agent, blocker));

    assert_eq!(pair.subscriber.value("SELECT to_regclass('t'), count(*) FROM log")?, "NULL|0");
    pair.deliver()
}

#[test]
fn a_target_that_cannot_take_the_rows_is_refused_and_left_as_it_was() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        &format!(
            "{LOG}; CREATE TABLE t (id int PRIMARY KEY, v numeric, twice numeric GENERATED ALWAYS AS (2 * v) STORED);
 INSERT INTO t VALUES (1, 1.5)"
        ),
    )?;
    for (table, cause) in [
        ("CREATE TABLE t (id int, v numeric); INSERT INTO t VALUES (7)", "is not empty"),
        ("CREATE TABLE t (id int)", "has no writable column \"v\""),
        ("CREATE TABLE t (id int, v numeric(5))", "as numeric(5,0), not numeric"),
        ("CREATE TABLE t (id int, v numeric) PARTITION BY LIST (id)", "no partition of relation"),
        ("CREATE UNLOGGED TABLE t (id int, v numeric)", "is not a logged table"),
        ("CREATE TABLE t (id int, v numeric, twice numeric)", "\"twice\" of public.t is not generated"),
        ("CREATE TABLE t (id int, v numeric CHECK (v > 2))", "violates check constraint"),
    ] {
        pair.subscriber.run(table)?;
        let before = pair.subscriber.digest("t")?;
        assert_mentions(&pair.fail()?, &[cause, "cdc.resume_subscription("]);
        assert_eq!(pair.status("state, applied_lsn, error_table")?, "stopped|NULL|public.t");
        assert_eq!(pair.subscriber.digest("t")?, before);
        assert_eq!(pair.subscriber.value(&format!("SELECT to_regclass('log'), ({NOTHING_MADE})"))?, "NULL|0");
        pair.subscriber.run("DROP TABLE t")?;
    }

    pair.subscriber.run("CREATE TABLE t (extra text DEFAULT 'mine', v numeric, id int)")?;
    Agent::once(&pair.publisher)?;
    pair.publisher.run("INSERT INTO t VALUES (2, 2); UPDATE t SET v = v * 2")?;
    Agent::once(&pair.publisher)?;
    assert_eq!(pair.subscriber.rows("TABLE t ORDER BY id")?, ["mine|3.0|1", "mine|4|2"]);
    assert_eq!(pair.status("state, error_message")?, "streaming|NULL");
    Ok(())
}

#[test]
fn a_table_cannot_be_fed_by_itself_or_twice() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, LOG)?;
    pair.deliver()?;
    for (subscriber, cause) in
        [(&pair.publisher, "the publisher itself"), (&pair.subscriber, "\"s\" already feeds public.log")]
    {
        pair.publisher.subscribe("wrong", "p", subscriber)?;
        assert_mentions(&pair.fail()?, &[cause]);
        pair.publisher.run("CALL cdc.drop_subscription('wrong')")?;
    }
    assert_eq!(pair.publisher.value(NOTHING_MADE)?, "0");

    pair.publisher.run("CALL cdc.drop_subscription('s'); INSERT INTO log VALUES (1)")?;
    pair.publisher.subscribe("s", "p", &pair.subscriber)?;
    pair.deliver()
}

#[test]
#[tag(NotRemote, "it needs one set of roles and grants for tables and history")]
fn row_security_gives_an_error_rather_than_fewer_rows() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        &format!(
            "{T} INSERT INTO t VALUES (1), (2); CREATE ROLE agent LOGIN REPLICATION; GRANT SELECT ON t TO agent;
             ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON t USING (id = 1)"
        ),
    )?;
    let distributor = format!("{} user=agent", pair.publisher.conninfo());
    let log = pg_cdc_tests::pgcdc()?.args(["agent", "--once", "-d", &distributor]).end_with(1)?;
    assert_mentions(&log, &["row-level security"]);
    assert_eq!(pair.subscriber.value(NOTHING_MADE)?, "0");
    Ok(())
}

#[test]
fn a_type_that_only_has_the_same_name_is_refused() -> Result<()> {
    let server = server()?;
    let (amount, address) =
        ("CREATE DOMAIN amount AS numeric(12, 4);", "CREATE TYPE address AS (city text, street text);");
    let pair = Pair::new(&server, &format!("{amount} {address} CREATE TABLE t (a amount, b address[])"))?;
    for (types, cause) in [
        ("CREATE DOMAIN amount AS numeric(12, 2)", "a domain over numeric(12,2), not a domain over numeric(12,4)"),
        ("CREATE TYPE address AS (street text, city text)", "(street text, city text), not (city text, street text)"),
    ] {
        pair.subscriber.run(types)?;
        assert_mentions(&pair.fail()?, &[cause]);
        pair.subscriber.run("DROP TYPE IF EXISTS amount, address")?;
    }
    pair.subscriber.run(&format!("{amount} {address}"))?;
    pair.deliver()
}

#[test]
fn a_foreign_key_that_the_publishers_rows_break_is_made_not_valid() -> Result<()> {
    let server = server()?;
    let orphan =
        "CREATE TABLE c (t_id int REFERENCES t); SET session_replication_role = replica; INSERT INTO c VALUES (1)";
    let pair = Pair::new(&server, &format!("{T} {orphan}"))?;
    pair.deliver()?;
    assert_eq!(pair.subscriber.value("SELECT convalidated FROM pg_constraint WHERE conname = 'c_t_id_fkey'")?, "f");
    Ok(())
}

#[test]
fn waiting_for_one_table_does_not_deadlock_the_application_on_another() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} {LOG}"))?;
    let mut application = pair.publisher.session()?;
    application.run("BEGIN; TRUNCATE log")?;
    let agent = Agent::start(&pair.publisher, &[])?;
    pg_cdc_tests::wait_for("the agent to wait", || Ok(agent.log()?.contains("exclusive lock")))?;
    application.run("SET LOCAL deadlock_timeout = '5s'; TRUNCATE t; INSERT INTO t VALUES (1); COMMIT")?;
    pair.catch_up()?;
    assert_omits(&server.log()?, STARTED, "deadlock");
    Ok(())
}

#[test]
fn what_was_copied_survives_a_crash_of_the_publisher() -> Result<()> {
    let server = Server::builder().set("synchronous_commit", "off").set("wal_writer_delay", "10s").start()?;
    let other = Server::builder().without_pg_cdc().start()?;
    let pair = Pair::between(publisher(&server, LOG)?, other.database("postgres"), false)?;
    // A running decoder would flush the commit for its own sake. A walsender does not.
    if pair.publisher.is_local() {
        pair.publisher.run("SET synchronous_commit = on; CALL cdc.pause_capture()")?;
        pair.publisher.wait_until("SELECT NOT active FROM pg_replication_slots")?;
    }
    pair.publisher.run("INSERT INTO log VALUES (1)")?;
    let agent = Agent::start(&pair.publisher, &[])?;
    pair.publisher.wait_until("SELECT state = 'streaming' FROM cdc.subscription_status")?;
    drop(agent);
    server.crash()?;
    server.start()?;
    pair.publisher.run("CALL cdc.resume_capture(); INSERT INTO log VALUES (2)")?;
    pair.deliver()
}
