//! A whole database. The oracle is `pg_dump` of a database that has had the same statements without us.

mod random;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, Program, Server, pgcdc};

use crate::dump::{load, pg_dump, restore};
use crate::replica::command;
use crate::stage::{T, assert_error, assert_mentions, server};

const OBJECTS: &str = include_str!("../validation/catalogs.sql");
const MORE: &str = include_str!("more.sql");

/// A publisher, a subscriber of all of it, and the oracle.
pub struct Trio<'s> {
    publisher: Database<'s>,
    subscriber: Database<'s>,
    oracle: Database<'s>,
}

impl<'s> Trio<'s> {
    /// Nothing is enabled yet.
    fn new(server: &'s Server, other: &'s Server, schema: &str) -> Result<Self> {
        for server in [server, other] {
            server.database("postgres").run(
                "DO 'BEGIN CREATE ROLE app ROLE postgres; CREATE ROLE clerk; EXCEPTION WHEN duplicate_object THEN END'",
            )?;
        }
        let (publisher, oracle) = (server.create_database("publisher")?, other.create_database("oracle")?);
        let trio = Self { publisher, oracle, subscriber: other.create_database("subscriber")? };
        trio.run(schema).map(|()| trio)
    }

    /// The subscriber has had its snapshot.
    fn published(server: &'s Server, other: &'s Server, schema: &str) -> Result<Self> {
        let trio = Self::new(server, other, schema)?;
        trio.publisher.enable()?;
        trio.publisher.run("CALL cdc.create_publication('p', whole_database => true)")?;
        trio.publisher.subscribe("s", "p", &trio.subscriber)?;
        Agent::once(&trio.publisher).map(|_| trio)
    }

    fn run(&self, script: &str) -> Result<()> {
        load(&self.oracle, script).and_then(|()| load(&self.publisher, script))
    }

    fn cut_over(&self) -> Result<()> {
        let report = command(&self.publisher, 0, &["cutover", "--subscription", "s"])?;
        self.ensure_equal().map_err(|error| error.context(report.clone()))?;
        ensure!(!report.contains(" these"), "{report}");
        Ok(())
    }

    fn ensure_equal(&self) -> Result<()> {
        // A restore changes how some expressions print, and the order of inherited columns. Either form will do.
        let server = self.oracle.server();
        server.database("postgres").run("DROP DATABASE IF EXISTS restored WITH (FORCE)")?;
        let restored = server.create_database("restored")?;
        restore(&self.oracle, &[], &restored)?;
        let (original, restored, found) = (entries(&self.oracle)?, entries(&restored)?, entries(&self.subscriber)?);
        ensure!(original.iter().any(|entry| entry.contains("CREATE ")), "the oracle is empty");
        let lacking: Vec<_> = original.iter().filter(|it| restored.contains(it) && !found.contains(it)).collect();
        let extra: Vec<_> = found.iter().filter(|it| !original.contains(it) && !restored.contains(it)).collect();
        ensure!(found.len() == original.len() && extra.is_empty(), "it lacks {lacking:#?}\nand has {extra:#?}");
        let views = "SELECT oid::regclass FROM pg_class WHERE relkind = 'm' AND relispopulated";
        self.oracle.rows(views)?.iter().try_for_each(|view| self.subscriber.run(&format!("TABLE {view}")))
    }
}

/// The entries of a dump, in any order, as are each table's rows.
fn entries(database: &Database) -> Result<Vec<String>> {
    let dump = pg_dump(database, &["--exclude-schema=pgcdc"])?;
    let normal = |entry: &str| {
        let mut lines: Vec<_> = entry.lines().filter(|line| !line.is_empty() && !line.starts_with("--")).collect();
        if entry.contains(" FROM stdin;") || entry.contains("Type: ACL") {
            lines.sort();
        }
        lines.retain(|line| !line.starts_with("SET default_table") && !line.starts_with("\\unrestrict"));
        lines.join("\n")
    };
    let mut entries: Vec<_> = dump.split("\n--\n-- ").map(|entry| normal(&format!("-- {entry}"))).collect();
    entries.sort();
    Ok(entries)
}

#[test]
#[tag(MainPath, "it is how a database gets to a new version")]
fn every_kind_of_object_arrives_from_a_snapshot() -> Result<()> {
    let server = server()?;
    let trio = Trio::published(&server, &server, &format!("{OBJECTS}{MORE}"))?;
    trio.run("INSERT INTO shop.orders (customer, total) VALUES (1, 7)")?;
    trio.cut_over()?;
    let unanalyzed = "SELECT relname FROM pg_class WHERE relkind IN ('r', 'm') AND relnamespace = 'shop'::regnamespace
                      AND relispopulated AND reltuples < 0";
    assert_eq!(trio.subscriber.rows(unanalyzed)?, [""; 0]);
    assert_eq!(trio.subscriber.rows("TABLE shop.takings")?, ["37"]);
    for write in ["DELETE FROM shop.orders", "INSERT INTO ev1 VALUES (9)", "TRUNCATE shop.sessions"] {
        assert_error(trio.publisher.error(write)?, "25006", &["cut over"]);
    }

    trio.publisher.run("CALL cdc.drop_subscription('s'); CALL cdc.drop_publication('p')")?;
    trio.publisher.run("SELECT cdc.wait_for_capture()")?;
    trio.publisher.wait_until("SELECT NOT EXISTS (SELECT FROM pg_trigger WHERE tgname = 'pg_cdc_cut_over')")
}

#[test]
fn a_cutover_fails_while_large_objects_are_written() -> Result<()> {
    let server = server()?;
    let trio = Trio::published(&server, &server, "CREATE TABLE first (id int)")?;
    let (status, log) = std::thread::scope(|scope| {
        let cutover = scope.spawn(|| Agent::spawn("cutover", &trio.publisher, &["--subscription", "s"])?.finish());
        for id in (1..).take_while(|_| !cutover.is_finished()) {
            trio.run(&format!("SELECT pg_sleep(0.3), lo_from_bytea({id}, 'late')"))?;
        }
        cutover.join().unwrap()
    })?;
    assert!(!status.success(), "{log}");
    assert_mentions(&log, &["writes to large objects have not stopped"]);
    trio.cut_over()
}

#[test]
fn every_kind_of_object_arrives_while_it_streams() -> Result<()> {
    let server = server()?;
    let trio = Trio::published(&server, &server, "CREATE TABLE first (id int)")?;
    let agent = Agent::start(&trio.publisher, &[])?;
    trio.run(&format!("{OBJECTS}{MORE}"))?;
    trio.publisher.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
    drop(agent);
    trio.cut_over()
}

#[test]
#[tag(TwoVersions, "make test-versions provides the servers")]
#[tag(NotRemote, "it chooses its own servers")]
fn every_kind_of_object_gets_from_the_oldest_version_to_the_newest() -> Result<()> {
    let (old, new) = (Server::builder().version(15).start()?, Server::builder().version(18).without_pg_cdc().start()?);
    let trio = Trio::new(&old, &new, &format!("{OBJECTS}{MORE}"))?;
    let mut program = pgcdc()?;
    program.env("PATH", new.programs());
    program.args(["move", "--cutover", "-d", &trio.publisher.conninfo(), "--to", &trio.subscriber.conninfo()]);
    let said = program.end_with(0)?;
    trio.ensure_equal().map_err(|error| error.context(said))
}

#[test]
fn triggers_and_rules_are_there_early_and_do_not_act_twice() -> Result<()> {
    let server = server()?;
    let trio = Trio::published(&server, &server, MORE)?;
    assert_eq!(
        trio.subscriber
            .rows("SELECT tgname FROM pg_trigger WHERE tgrelid = 'shop.orders'::regclass AND NOT tgisinternal")?,
        ["audit"]
    );
    assert_eq!(trio.subscriber.rows("SELECT conname FROM pg_constraint WHERE NOT convalidated")?, [""; 0]);
    trio.run("INSERT INTO shop.orders (customer, total) VALUES (1, 1); DELETE FROM shop.orders WHERE total = 10")?;
    trio.run("ALTER TABLE shop.orders ENABLE ALWAYS TRIGGER audit; INSERT INTO shop.orders (customer) VALUES (2)")?;
    Agent::once(&trio.publisher)?;
    trio.run("UPDATE shop.orders SET total = 3")?;
    trio.cut_over()
}

#[test]
fn objects_that_are_in_the_way_of_a_migration_give_way() -> Result<()> {
    let server = server()?;
    let trio = Trio::published(&server, &server, MORE)?;
    trio.run(
        "DROP MATERIALIZED VIEW shop.takings; DROP VIEW shop.large CASCADE; DROP POLICY own ON shop.orders;
         ALTER TABLE shop.orders DROP total; CREATE TABLE shop.large (id int); INSERT INTO shop.large VALUES (1);
         DROP FUNCTION shop.audit CASCADE; SELECT lo_unlink(70001), lo_put(70002, 1, 'x')",
    )?;
    trio.cut_over()
}

#[test]
fn a_view_of_an_earlier_moment_holds_up_no_type_or_function() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TYPE pair AS (a int, b int); CREATE FUNCTION f(int) RETURNS int IMMUTABLE RETURN 1;
                  CREATE TABLE t (id int PRIMARY KEY, p pair); CREATE TABLE u (id int DEFAULT f(1));
                  CREATE VIEW of_type AS SELECT (NULL::pair).b; CREATE VIEW of_function AS SELECT f(2);";
    let trio = Trio::published(&server, &server, schema)?;
    trio.run(
        "DROP VIEW of_type, of_function; ALTER TYPE pair DROP ATTRIBUTE b; DROP FUNCTION f CASCADE;
         CREATE FUNCTION f(int) RETURNS text IMMUTABLE RETURN 'z'; ALTER TABLE u ADD g text GENERATED ALWAYS AS (f(id)) STORED;",
    )?;
    trio.cut_over()
}

#[test]
fn no_table_with_the_subscribers_own_rows_is_dropped() -> Result<()> {
    let server = server()?;
    let trio = Trio::published(&server, &server, T)?;
    trio.subscriber.run("CREATE TABLE mine AS SELECT 1; CREATE UNLOGGED TABLE scratch AS SELECT 2")?;
    trio.publisher.run("CREATE VIEW v AS TABLE t").and_then(|()| Agent::once(&trio.publisher))?;
    trio.publisher.run("CREATE TABLE mine (id int)")?;
    assert_mentions(&command(&trio.publisher, 1, &["agent", "--once"])?, &["mine on the subscriber is not empty"]);
    assert_eq!(trio.subscriber.rows("TABLE mine UNION ALL TABLE scratch")?, ["1", "2"]);
    Ok(())
}

#[test]
fn making_a_lesser_roles_objects_runs_none_of_its_code_as_the_agent() -> Result<()> {
    let server = server()?;
    let schema = "
        GRANT CREATE ON SCHEMA public TO app; SET ROLE app;
        CREATE FUNCTION probe() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            ASSERT current_database() <> 'subscriber' OR current_user <> 'postgres', 'it ran as the agent'; RETURN 1;
        END $$;
        CREATE DOMAIN d AS int CHECK (probe() = 1);
        CREATE VIEW v AS SELECT '{1}'::d[] AS x; CREATE MATERIALIZED VIEW m AS SELECT probe(), '{1}'::d[] AS x;
        CREATE UNLOGGED TABLE u (a int, b int GENERATED ALWAYS AS (a + probe()) STORED); CREATE INDEX ON u ((a + probe()));
        CREATE FUNCTION takes(x d[] DEFAULT '{1}') RETURNS int RETURN 1;
        CREATE TABLE t (id int DEFAULT cardinality('{1}'::d[])); CREATE POLICY p ON t USING (id = ANY ('{1}'::d[]));
        INSERT INTO u VALUES (1); INSERT INTO t DEFAULT VALUES;
        RESET ROLE; REVOKE CREATE ON SCHEMA public FROM app;";
    Trio::published(&server, &server, schema)?.cut_over()
}

#[test]
#[tag(NotRemote, "it enables the database itself")]
fn one_command_moves_it_and_can_be_run_again() -> Result<()> {
    let (server, other) = (server()?, Server::builder().without_pg_cdc().start()?);
    let trio = Trio::new(&server, &other, MORE)?;
    let to = trio.subscriber.conninfo();
    server.database("postgres").run("CREATE ROLE stranger; CREATE ROLE guest")?;
    trio.publisher.run("GRANT SELECT ON shop.orders TO stranger, guest")?;
    assert_mentions(
        &command(&trio.publisher, 1, &["move", "--to", &to])?,
        &["roles guest, stranger", "Nothing was changed"],
    );
    assert_eq!(trio.publisher.rows("SELECT extname FROM pg_extension WHERE extname = 'pg_cdc'")?, [""; 0]);
    trio.publisher.run("REVOKE SELECT ON shop.orders FROM stranger, guest")?;

    drop(Agent::spawn("move", &trio.publisher, &["--to", &to])?);
    for _ in 0..2 {
        assert_mentions(&command(&trio.publisher, 0, &["move", "--to", &to])?, &["equal", "Stop the application"]);
        trio.run("INSERT INTO shop.orders (customer, total) VALUES (2, 5)")?;
    }
    let cut_over = |status| command(&trio.publisher, status, &["move", "--to", &to, "--cutover"]);
    trio.run("CREATE VIEW late AS SELECT 1")?;
    trio.subscriber.run("CREATE TABLE late AS SELECT 1")?;
    assert_mentions(&cut_over(1)?, &["view late", "has not been cut over"]);
    trio.run("DELETE FROM shop.sessions; DELETE FROM shop.trail")?;
    trio.subscriber.run("DROP TABLE late")?;
    assert_mentions(&cut_over(0)?, &["Point the application"]);
    trio.ensure_equal()?;

    let work =
        "CREATE VIEW later AS SELECT 1; INSERT INTO shop.sessions (token) VALUES ('b'); SELECT lo_put(70001, 0, 'x')";
    trio.subscriber.run(work).and_then(|()| trio.oracle.run(work))?;
    cut_over(0)?;
    assert_mentions(&command(&trio.publisher, 1, &["move", "--to", &to])?, &["was cut over"]);
    trio.ensure_equal()
}

#[test]
#[tag(Slow, "it makes 600 tables")]
fn more_tables_than_one_transaction_could_make_arrive_after_an_interruption() -> Result<()> {
    let server = server()?;
    let other = Server::builder().without_pg_cdc().set("max_locks_per_transaction", "20").set("max_connections", "100");
    let other = other.start()?;
    let tables = "
        CREATE TABLE t0 (id serial PRIMARY KEY); INSERT INTO t0 VALUES (1);
        DO $do$ BEGIN FOR n IN 1 .. 600 LOOP
            EXECUTE format('CREATE TABLE t%1$s (id serial PRIMARY KEY REFERENCES t0, v text); INSERT INTO t%1$s VALUES (1)', n);
            COMMIT;
        END LOOP; END $do$";
    let trio = Trio::new(&server, &other, tables)?;
    trio.publisher.enable()?;
    trio.publisher.run("CALL cdc.create_publication('p', whole_database => true)")?;
    trio.publisher.subscribe("s", "p", &trio.subscriber)?;
    trio.subscriber.run("CREATE TABLE t0 AS SELECT 1 AS id")?;
    assert_mentions(&command(&trio.publisher, 1, &["agent", "--once"])?, &["t0 on the subscriber is not empty"]);

    trio.subscriber.run("DROP TABLE t0")?;
    trio.run("ALTER TABLE t1 ADD w int DEFAULT 7; DROP TABLE t2")?;
    Agent::once(&trio.publisher)?;
    assert_eq!(trio.subscriber.value("SELECT count(*) FROM pg_constraint WHERE confrelid = 't0'::regclass")?, "599");
    command(&trio.publisher, 0, &["cutover", "--subscription", "s"])?;
    trio.ensure_equal()
}

#[test]
fn what_cannot_be_part_of_it_is_refused() -> Result<()> {
    let server = server()?;
    let db = Trio::published(&server, &server, T)?.publisher;
    for call in [
        "create_publication('q', '{t}', whole_database => true)",
        "alter_publication('p', schemas => '{public}')",
        "alter_article('p', 't', where_clause => 'id > 1')",
    ] {
        assert_error(db.error(&format!("CALL cdc.{call}"))?, "22023", &["whole database takes no"]);
    }
    Ok(())
}
