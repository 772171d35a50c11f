//! No user's code runs with the agent's rights, on either server. The agent is a superuser here.

use anyhow::Result;
use pg_cdc_tests::{Agent, Program, Role, Server};

use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{assert_mentions, server};
use crate::validation::{REPAIR, VALIDATE};

/// As role `app`: a function that takes whatever rights it can get in the agent's sessions, and fails if there are any.
const PROBE: &str = "
    GRANT CREATE ON SCHEMA public TO app; SET ROLE app;
    CREATE FUNCTION probe() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
    BEGIN
        IF current_setting('application_name') = '' THEN RETURN 0; END IF;
        BEGIN PERFORM set_config('role', 'none', true); EXCEPTION WHEN insufficient_privilege THEN END;
        BEGIN PERFORM set_config('session_authorization', 'postgres', true);
        EXCEPTION WHEN insufficient_privilege THEN END;
        ASSERT current_user IN ('app', 'pgcdc_app'), 'the probe ran as ' || current_user;
        RETURN 0;
    END $$;
    CREATE FUNCTION probing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.probe(); RETURN NULL; END';";

/// `theirs` runs on the subscriber as `app`, before the snapshot.
fn replica<'s>(server: &'s Server, ours: &str, theirs: &str) -> Result<Replica<'s>> {
    let replica = Replica::declare(server, &format!("CREATE ROLE app; {ours}"), PUBLISH_SCHEMA)?;
    replica.subscriber.run(&format!("{PROBE} {theirs}"))?;
    Ok(replica)
}

/// Single rows, a run of inserts, and sets.
fn changes(table: &str) -> String {
    format!(
        "INSERT INTO {table} VALUES (2, 1); UPDATE {table} SET n = 2 WHERE id = 1; DELETE FROM {table} WHERE id = 2;
         INSERT INTO {table} SELECT g, g FROM generate_series(10, 99) g;"
    )
}

#[test]
fn no_code_of_a_tables_owner_gets_the_agents_rights_back() -> Result<()> {
    let cases = [
        (
            "fired",
            "CREATE TRIGGER x AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {} EXECUTE FUNCTION probing();
                   ALTER TABLE {} ENABLE ALWAYS TRIGGER x",
        ),
        (
            "deferred",
            "CREATE CONSTRAINT TRIGGER x AFTER INSERT OR UPDATE ON {} INITIALLY DEFERRED FOR EACH ROW
            EXECUTE FUNCTION probing();
                      ALTER TABLE {} ENABLE REPLICA TRIGGER x",
        ),
        (
            "ruled",
            "CREATE TABLE log (n int); CREATE RULE x AS ON INSERT TO {} DO ALSO INSERT INTO log VALUES (probe());
                   ALTER TABLE {} ENABLE REPLICA RULE x",
        ),
        ("checked", "ALTER TABLE {} ADD CHECK (n >= probe())"),
        ("filled", "ALTER TABLE {} ADD own int DEFAULT probe()"),
        ("typed", "CREATE DOMAIN d AS int CHECK (coalesce(VALUE, 0) = probe()); ALTER TABLE {} ADD own d"),
        ("computed", "ALTER TABLE {} ADD own int GENERATED ALWAYS AS (n + probe()) STORED"),
        ("indexed", "CREATE INDEX ON {} ((n + probe()))"),
        ("counted", "CREATE STATISTICS s ON (n + probe()) FROM {}"),
    ];
    let each =
        |sql: &dyn Fn(&str, &str) -> String| cases.iter().map(|(table, code)| sql(table, code)).collect::<String>();
    let create = |table: &str| format!("CREATE TABLE {table} (id int PRIMARY KEY, n int);");
    let server = server()?;
    let replica = replica(
        &server,
        &each(&|table, _| format!("{} INSERT INTO {table} VALUES (1, 1);", create(table))),
        &each(&|table, code| format!("{} {};", create(table), code.replace("{}", table))),
    )?;
    replica.deliver("")?;
    replica.deliver(&each(&|table, _| changes(table)))?;
    replica.deliver(&each(&|table, _| format!("UPDATE {table} SET n = n + 1; DELETE FROM {table} WHERE id > 50;")))?;
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM log")?, "92");

    replica.deliver(&each(&|table, _| {
        format!(
            "ALTER TABLE {table} ALTER n SET NOT NULL, ADD CHECK (id > 0), ADD up int REFERENCES {table},
            ADD UNIQUE (n);"
        )
    }))?;
    let keys = "SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND convalidated
        AND connamespace = 'public'::regnamespace";
    assert_eq!(replica.subscriber.value(keys)?, cases.len().to_string());

    replica.subscriber.run(&each(&|table, _| format!("UPDATE {table} SET n = 1000 WHERE id = 10;")))?;
    assert_mentions(&replica.command(1, VALIDATE)?, &["9 rows differ"]);
    replica.command(0, REPAIR)?;
    replica.deliver("CALL cdc.reinitialize_subscription('s')")?;
    replica.deliver(&each(&|table, _| format!("TRUNCATE {table};"))).map(drop)
}

#[test]
fn nor_does_code_that_is_added_while_the_agent_has_the_table_locked() -> Result<()> {
    let (server, t) = (server()?, "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE u (id int PRIMARY KEY);");
    let replica = replica(&server, &format!("{t} INSERT INTO t VALUES (1, 1)"), t)?;
    replica.deliver("")?;
    let mut holder = replica.subscriber.session()?;
    holder.run("BEGIN; LOCK u IN SHARE MODE")?;
    replica.publisher.run("INSERT INTO t VALUES (2, 2); INSERT INTO u VALUES (1); DELETE FROM t WHERE id = 1")?;
    let agent = Agent::start(&replica.publisher, &["--once"])?;
    replica
        .subscriber
        .wait_until("SELECT EXISTS (SELECT FROM pg_locks WHERE relation = 'u'::regclass AND NOT granted)")?;
    holder.run("SET ROLE app; CREATE STATISTICS s ON (n + probe()) FROM t; COMMIT")?;
    let (status, log) = agent.finish()?;
    assert!(status.success(), "{log}");
    replica.deliver("").map(drop)
}

#[test]
fn a_trigger_leaves_nothing_in_the_agents_session() -> Result<()> {
    let (server, t) = (server()?, "CREATE TABLE t (id int PRIMARY KEY, n int);");
    let replica = replica(
        &server,
        t,
        &format!(
            "{t} CREATE TABLE orders (statement text); CREATE TABLE later (n int);
             CREATE CONSTRAINT TRIGGER x AFTER INSERT ON later INITIALLY DEFERRED FOR EACH ROW
                 EXECUTE FUNCTION probing();
             CREATE FUNCTION obey() RETURNS trigger LANGUAGE plpgsql AS
                 'BEGIN EXECUTE (SELECT statement FROM public.orders); RETURN NULL; END';
             CREATE TRIGGER x AFTER INSERT ON t EXECUTE FUNCTION obey();
             ALTER TABLE t ENABLE ALWAYS TRIGGER x; ALTER TABLE later ENABLE ALWAYS TRIGGER x;
             CREATE FUNCTION plus(bigint, int) RETURNS bigint RETURN $1 + $2 + probe();
             CREATE OPERATOR + (leftarg = bigint, rightarg = int, function = plus);
             INSERT INTO orders VALUES ('SELECT')"
        ),
    )?;
    let order = |statement: &str| replica.subscriber.run(&format!("UPDATE orders SET statement = $${statement}$$"));
    replica.deliver("")?;
    // The agent adds 1 to a bigint when it moves the position.
    order("SET search_path = public, pg_catalog")?;
    replica.deliver("INSERT INTO t VALUES (1)")?;

    replica.publisher.run("INSERT INTO t VALUES (2)")?;
    for statement in [
        "SET CONSTRAINTS ALL DEFERRED; INSERT INTO public.later VALUES (1)",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "PREPARE s AS SELECT 1",
        "CREATE TEMP TABLE x ()",
    ] {
        order(statement)?;
        assert_mentions(&replica.fail("")?, &["security-restricted operation"]);
    }
    order("SELECT")?;
    replica.deliver("").map(drop)
}

#[test]
fn one_owners_code_cannot_enter_anothers_sandbox() -> Result<()> {
    let (server, a, b) = (server()?, "CREATE TABLE a (id int PRIMARY KEY);", "CREATE TABLE b (id int PRIMARY KEY);");
    let replica = replica(
        &server,
        &format!("{a} {b} INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)"),
        &format!(
            "{b} CREATE TABLE doors (name text, is_open boolean);
             CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO public.doors
                 SELECT 'function', has_function_privilege(oid, 'EXECUTE') FROM pg_proc
                 WHERE pronamespace = pg_my_temp_schema() AND prosecdef AND proowner = 'other'::regrole
                 UNION ALL SELECT 'sequence', has_sequence_privilege(oid, 'UPDATE') FROM pg_class
                 WHERE relnamespace = pg_my_temp_schema() AND relname = 'pgcdc_count_' || 'other'::regrole::oid::text;
                 RETURN NULL;
             END $$;
             CREATE TRIGGER x AFTER INSERT ON b EXECUTE FUNCTION look(); ALTER TABLE b ENABLE ALWAYS TRIGGER x;
             RESET ROLE; CREATE ROLE other; {a} ALTER TABLE a OWNER TO other;
             ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO app;
             ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO app"
        ),
    )?;
    replica.deliver("")?;
    replica.deliver("CALL cdc.reinitialize_subscription('s')")?;
    assert_eq!(replica.subscriber.rows("SELECT DISTINCT * FROM doors ORDER BY 1")?, ["function|f", "sequence|f"]);
    Ok(())
}

#[test]
fn a_table_of_the_agents_may_not_rely_on_code_of_a_lesser_role() -> Result<()> {
    let (server, f) = (server()?, "CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n + probe()");
    let replica = replica(
        &server,
        &format!(
            "{PROBE} RESET ROLE; CREATE DOMAIN d AS int; {f};
         CREATE TABLE a (id int PRIMARY KEY, n d);
         CREATE TABLE b (id int PRIMARY KEY, n int GENERATED ALWAYS AS (f(id)) STORED);
         INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1)"
        ),
        &format!("CREATE DOMAIN d AS int CHECK (VALUE > probe()); {f}"),
    )?;
    replica.subscriber.run("REVOKE CREATE ON SCHEMA public FROM app")?;
    for (table, object, remedy) in [
        (
            "b",
            "function public.f(integer)",
            "CREATE TABLE b (id int PRIMARY KEY, n int GENERATED ALWAYS AS (f(id)) STORED)",
        ),
        ("a", "type public.d", "CREATE TABLE a (id int PRIMARY KEY, n d)"),
    ] {
        assert_mentions(&replica.fail("")?, &["42501", "would run code of", "code of app", object]);
        replica.subscriber.run(&format!("{remedy}; ALTER TABLE {table} OWNER TO app"))?;
    }
    replica.deliver("")?;

    // As a table that release 0.1.0 created would be.
    replica.subscriber.run("ALTER TABLE a OWNER TO postgres")?;
    assert_mentions(&replica.fail("INSERT INTO a VALUES (2, 2)")?, &["code of app", "public.a"]);
    replica.subscriber.run("ALTER TABLE a OWNER TO app")?;

    replica.deliver("CREATE TABLE c (id int PRIMARY KEY)")?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    replica.publisher.run("INSERT INTO c VALUES (1)")?;
    replica.catch_up()?;
    replica
        .subscriber
        .run("CREATE TRIGGER x AFTER INSERT ON c EXECUTE FUNCTION probing(); ALTER TABLE c ENABLE ALWAYS TRIGGER x")?;
    replica.publisher.run("INSERT INTO c VALUES (2)")?;
    replica.publisher.distributor().wait_until("SELECT state = 'stopped' FROM cdc.subscription_status")?;
    assert_mentions(&replica.status("error_message")?, &["function public.probing()"]);
    Ok(())
}

#[test]
fn a_role_whose_code_a_new_table_needs_owns_it_and_parses_its_constants() -> Result<()> {
    let server = server()?;
    let replica = replica(&server, "CREATE DOMAIN d AS int", "CREATE DOMAIN d AS int CHECK (VALUE > probe())")?;
    replica.deliver("CREATE TABLE a (id serial PRIMARY KEY, ds d[] DEFAULT '{1}'); INSERT INTO a DEFAULT VALUES")?;
    for change in [
        "ALTER TABLE a ALTER ds SET DEFAULT '{3}', ADD es d[] DEFAULT '{5}'",
        "CREATE INDEX ON a (id) WHERE ds = '{1}'; ALTER TABLE a ADD EXCLUDE (id WITH =) WHERE (ds = '{2}')",
        "CREATE DOMAIN e AS d[] DEFAULT '{7}'; ALTER TABLE a ADD e e",
        "ALTER DOMAIN e SET DEFAULT '{8}'; ALTER DOMAIN e ADD CHECK (VALUE <> '{9}'); INSERT INTO a DEFAULT VALUES",
    ] {
        replica.deliver(change)?;
    }
    let owners = "SELECT relname, relowner::regrole FROM pg_class WHERE relname ~ '^a(_id_.*)?$' ORDER BY 1";
    assert_eq!(replica.subscriber.rows(owners)?, ["a|app", "a_id_excl|app", "a_id_idx|app", "a_id_seq|app"]);
    Ok(())
}

#[test]
fn but_it_may_have_such_a_roles_enum_whose_casts_are_not_used() -> Result<()> {
    let (server, mood) = (server()?, "CREATE TYPE mood AS ENUM ('sad', 'glad');");
    let replica = replica(
        &server,
        &format!(
            "{mood} CREATE TABLE k (id int, m mood, ms mood[], PRIMARY KEY (id, m));
             CREATE TABLE h (id int, m mood, ms mood[])"
        ),
        &format!(
            "{mood} CREATE FUNCTION to_mood(varchar) RETURNS mood RETURN (enum_range(NULL::mood))[1 + probe()];
             CREATE CAST (varchar AS mood) WITH FUNCTION to_mood"
        ),
    )?;
    replica.deliver("")?;
    for table in ["k", "h"] {
        replica.deliver(&format!("INSERT INTO {table} SELECT g, 'sad', '{{sad}}' FROM generate_series(1, 40) g"))?;
        replica.deliver(&format!("UPDATE {table} SET m = 'glad', ms = NULL; DELETE FROM {table} WHERE id > 9"))?;
    }
    replica.command(0, VALIDATE).map(drop)
}

#[test]
fn values_pass_through_a_sandbox_as_they_are() -> Result<()> {
    let server = server()?;
    let tables = "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (a text, b int);
                  CREATE TABLE k (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, t text, c char(4), b bytea, j json,
                      m mood, p pair, a text[]);
                  CREATE TABLE h (LIKE k);";
    let rows = |table: &str, count: u32| {
        format!(
            r#"INSERT INTO {table} OVERRIDING SYSTEM VALUE SELECT {count} * 100 + g, E'\'$1 $$ %s \\ \n é', 'a',
                '\x005c', '{{"a":  1}}', 'glad',
                      CASE WHEN g % 2 = 0 THEN '(,)'::pair END, '{{NULL,"NULL",""}}'
                          FROM generate_series(1, {count}) g;"#
        )
    };
    let cast = "CREATE FUNCTION to_mood(varchar) RETURNS mood RETURN 'sad'::mood;
                CREATE CAST (varchar AS mood) WITH FUNCTION to_mood";
    let replica =
        replica(&server, &format!("{tables} {} {}", rows("k", 3), rows("h", 3)), &format!("{tables} {cast}"))?;
    replica.deliver("")?;
    for table in ["k", "h"] {
        replica.deliver(&rows(table, 2))?;
        replica.deliver(&rows(table, 40))?;
        replica.deliver(&format!("UPDATE {table} SET t = t || t"))?;
        replica.deliver(&format!(
            "UPDATE {table} SET id = DEFAULT WHERE id = 301 AND '{table}' = 'k'; DELETE FROM {table} WHERE id = 302"
        ))?;
        replica.deliver(&format!("DELETE FROM {table} WHERE id > 4010"))?;
    }
    replica.subscriber.run("DELETE FROM k WHERE id = 201")?;
    assert_mentions(&replica.fail("UPDATE k SET t = ''")?, &["not on the subscriber", "(id)=(201)"]);
    replica.deliver("CALL cdc.resume_subscription('s', on_conflict => 'overwrite')").map(drop)
}

#[test]
fn an_agent_that_is_no_superuser_has_sandboxes_too_also_on_a_subscriber_that_captures() -> Result<()> {
    let (server, t) = (server()?, "CREATE TABLE t (id int PRIMARY KEY, n int);");
    let theirs = format!("{t} ALTER TABLE t ADD CHECK (n >= probe())");
    let replica = replica(&server, &format!("{t} INSERT INTO t VALUES (1, 1)"), &theirs)?;
    replica.subscriber.enable()?;
    replica.subscriber.run(
        "CALL cdc.enable_table('t'); CREATE ROLE agent LOGIN IN ROLE app; GRANT CREATE ON DATABASE subscriber TO agent;
         GRANT SET ON PARAMETER session_replication_role TO agent",
    )?;
    let address = format!("{} user=agent", replica.subscriber.conninfo());
    replica.deliver(&format!("CALL cdc.alter_subscription('s', subscriber => $${address}$$)"))?;
    replica.deliver(&format!("{} ALTER TABLE t ALTER n TYPE bigint", changes("t")))?;
    replica.subscriber.run("DELETE FROM t WHERE id = 1")?;
    assert_mentions(&replica.command(0, REPAIR)?, &["1 repaired"]);
    Ok(())
}

/// Tables of `app` on the publisher, in whose every query the planner runs the probe.
fn published(server: &Server) -> Result<Replica<'_>> {
    let schema = format!(
        "CREATE ROLE app; {PROBE}
         CREATE TABLE whole (id int PRIMARY KEY, v varchar(40)); CREATE INDEX ON whole ((id + probe()));
         CREATE TABLE filtered (LIKE whole INCLUDING ALL); CREATE TABLE forced (LIKE whole INCLUDING ALL);
         CREATE TABLE split (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
         CREATE TABLE leaf PARTITION OF split DEFAULT;
         CREATE STATISTICS s ON (id + probe()) FROM leaf;
         INSERT INTO whole SELECT g, md5(g::text) FROM generate_series(1, 2000) g;
         INSERT INTO filtered TABLE whole; INSERT INTO forced TABLE whole; INSERT INTO split TABLE whole;
         ALTER TABLE forced ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"
    );
    Replica::declare(server, &schema, "CALL cdc.create_publication('p', '{whole}')")
}

#[test]
fn reading_a_published_table_runs_its_code_as_its_owner() -> Result<()> {
    read_as_owner(None)
}

#[test]
fn so_it_does_on_a_remote_publisher() -> Result<()> {
    read_as_owner(Some(Role::Superuser))
}

fn read_as_owner(role: Option<Role>) -> Result<()> {
    let server = Server::builder().remote(role).start()?;
    let replica = published(&server)?;
    replica.deliver(
        "CALL cdc.add_article('p', 'split'); CALL cdc.add_article('p', 'filtered', where_clause => 'id > 7');
         CALL cdc.add_article('p', 'forced'); CALL cdc.alter_subscription('s', fast_copy => 'require', copy_jobs => 3)",
    )?;
    replica.subscriber.run(
        "DELETE FROM whole WHERE id = 9; DELETE FROM filtered WHERE id = 9; DELETE FROM forced; DELETE FROM split",
    )?;
    assert_mentions(&replica.command(0, REPAIR)?, &["Repaired 4002 rows"]);
    replica
        .deliver("CALL cdc.alter_subscription('s', fast_copy => 'off'); CALL cdc.reinitialize_subscription('s')")
        .map(drop)
}

#[test]
fn an_agent_that_cannot_become_the_owner_plans_no_query_on_a_table_with_code() -> Result<()> {
    let server = Server::builder().remote(None).start()?;
    let replica = published(&server)?;
    let db = &replica.publisher;
    db.run("CREATE ROLE agent LOGIN REPLICATION; GRANT SELECT ON whole TO agent")?;
    let as_agent = format!("{} user=agent", db.conninfo());
    let run =
        |status, arguments: &[&str]| pg_cdc_tests::pgcdc()?.args(arguments).args(["-d", &as_agent]).end_with(status);
    run(0, &["agent", "--once"])?;
    assert_mentions(&run(1, VALIDATE)?, &["42501", "function public.probe()", "a member of app"]);
    db.run("GRANT app TO agent")?;
    run(0, VALIDATE)?;
    db.ensure_equal(&replica.subscriber, &["whole"])
}
