//! What a table depends on comes with it: sequences, functions, extensions and collations.

use anyhow::Result;
use pg_cdc_tests::{Program, pgcdc};

use crate::replica::{PUBLISH_SCHEMA, Replica, follow};
use crate::stage::{assert_mentions, assert_past, server};

/// `outer_one` finds `inner_one` only through the `search_path`.
const NESTED: &str = "
    CREATE FUNCTION inner_one(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n + 1';
    CREATE FUNCTION outer_one(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT inner_one(n) * 2';";

#[test]
fn a_sequence_changes_hands() -> Result<()> {
    let schema = "CREATE TABLE t (old serial PRIMARY KEY, v text); INSERT INTO t (v) VALUES ('a'), ('b')";
    let steps = [
        "ALTER TABLE t ADD new bigint; UPDATE t SET new = old; ALTER TABLE t ALTER new SET NOT NULL",
        "CREATE UNIQUE INDEX t_new ON t (new)",
        "ALTER TABLE t ALTER new SET DEFAULT nextval('t_old_seq'); ALTER SEQUENCE t_old_seq OWNED BY t.new;
         ALTER TABLE t DROP old; ALTER TABLE t ADD PRIMARY KEY USING INDEX t_new",
        "ALTER SEQUENCE t_old_seq RENAME TO t_new_seq",
        "INSERT INTO t (v) VALUES ('c'); UPDATE t SET v = 'z' WHERE new = 1",
    ];
    follow(&server()?, schema, &steps, 0, ("SELECT pg_get_serial_sequence('t', 'new')", &["public.t_new_seq"]))
}

#[test]
fn a_table_is_swapped_in_from_another_schema() -> Result<()> {
    let server = server()?;
    for schemas in ["public", "public,staging"] {
        let table = |name| format!("CREATE TABLE {name} (id serial PRIMARY KEY, v text); CREATE INDEX ON {name} (v);");
        let (publisher, subscriber) =
            (server.create_database(&format!("p{}", schemas.len()))?, server.create_database(schemas)?);
        publisher.run(&format!("CREATE SCHEMA staging; {} INSERT INTO t (v) VALUES ('old')", table("t")))?;
        publisher.enable()?;
        publisher.run(&format!("CALL cdc.create_publication('p', schemas => '{{{schemas}}}')"))?;
        publisher.subscribe("s", "p", &subscriber)?;
        let replica = Replica { publisher, subscriber };
        replica.deliver("")?;
        for _ in 0..2 {
            replica.deliver(&format!("{} INSERT INTO staging.t (v) VALUES ('new'), ('newer')", table("staging.t")))?;
            replica.deliver("DROP TABLE t; ALTER TABLE staging.t SET SCHEMA public")?;
            replica.deliver("INSERT INTO t (v) VALUES ('later')")?;
        }
        let indexes = "SELECT indexname FROM pg_indexes WHERE (schemaname, tablename) = ('public', 't') ORDER BY 1";
        assert_eq!(replica.subscriber.rows(indexes)?, ["t_pkey", "t_v_idx"], "of {schemas}");
    }
    Ok(())
}

#[test]
#[tag(Before(17), "from then on, no index can have such a function")]
fn a_function_that_calls_another_without_its_schema_works_everywhere() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{NESTED} CREATE TABLE t (id int PRIMARY KEY, n int CHECK (outer_one(n) > 0), g int GENERATED ALWAYS AS (outer_one(n)) STORED);
         CREATE INDEX t_outer ON t (outer_one(n)); INSERT INTO t SELECT g, g FROM generate_series(1, 50) g"
    );
    let declarations = "CALL cdc.enable_table('t'); CALL cdc.create_publication('p'); CALL cdc.add_article('p', 't', where_clause => 'id > 5')";
    let replica = Replica::declare(&server, &schema, declarations)?;
    replica.deliver("")?;
    assert_eq!(replica.subscriber.rows("SELECT to_regclass('t_outer')")?, ["t_outer"]);

    replica.subscriber.run(
        "CREATE TABLE seen (id int);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO seen VALUES (NEW.id); RETURN NEW; END';
         CREATE TRIGGER note AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE t ENABLE ALWAYS TRIGGER note",
    )?;
    let before = replica.publisher.value("SELECT cdc.wait_for_capture()")?;
    replica.deliver("UPDATE t SET n = 100 WHERE id = 7")?;
    assert_eq!(replica.subscriber.rows("TABLE seen")?, ["7"]);
    replica.command(0, &["validate", "--subscription", "s"])?;
    let past = format!("SELECT n FROM cdc.get_rows_as_of_public_t('{before}'::pg_lsn) WHERE id = 7");
    assert_past(&replica.publisher, &past, &["7"])?;

    let folder = tempfile::tempdir()?;
    let file = folder.path().join("t.csv");
    let source = ["copy", "--from", &replica.publisher.conninfo(), "--query", "SELECT id FROM t WHERE n < 3", "--to"];
    pgcdc()?.args(source).arg(&file).succeed()?;
    assert_eq!(std::fs::read_to_string(file)?, "id\n1\n2\n");
    Ok(())
}

#[test]
fn a_new_table_brings_its_functions_and_follows_them() -> Result<()> {
    let steps = [
        &format!(
            "{NESTED} CREATE TABLE u (id int PRIMARY KEY, d int DEFAULT inner_one(1), g int GENERATED ALWAYS AS (outer_one(id)) STORED)"
        ),
        "INSERT INTO u VALUES (1); INSERT INTO t VALUES (1)",
        "ALTER FUNCTION outer_one RENAME TO doubled",
        "CREATE OR REPLACE FUNCTION inner_one(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 1 + n'",
        "INSERT INTO u VALUES (2)",
    ];
    let functions = "SELECT proname, prosrc FROM pg_proc WHERE pronamespace = 'public'::regnamespace ORDER BY 1";
    let expected = ["doubled|SELECT inner_one(n) * 2", "inner_one|SELECT 1 + n"];
    follow(&server()?, "CREATE TABLE t (id int PRIMARY KEY)", &steps, 0, (functions, &expected))
}

#[test]
fn a_lesser_roles_function_gets_no_right_on_the_subscriber() -> Result<()> {
    let server = server()?;
    let schema = "
        CREATE ROLE app ROLE postgres; GRANT CREATE ON SCHEMA public TO app; SET ROLE app;
        CREATE FUNCTION is_modest(n int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            RETURN current_database() = 'publisher' OR NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user);
        END $$;
        CREATE TABLE t (id int PRIMARY KEY CHECK (is_modest(id)), g boolean GENERATED ALWAYS AS (is_modest(id)) STORED);
        INSERT INTO t VALUES (1); RESET ROLE";
    let replica = Replica::of_schema(&server, schema)?;
    replica.deliver("INSERT INTO t VALUES (2); CREATE TABLE u (id int); INSERT INTO u VALUES (1)")?;
    replica.deliver("ALTER TABLE u ADD CHECK (is_modest(id)); INSERT INTO u VALUES (2)")?;
    let owners = "SELECT tablename, tableowner FROM pg_tables WHERE schemaname = 'public' ORDER BY 1";
    assert_eq!(replica.subscriber.rows(owners)?, ["t|pgcdc_app", "u|pgcdc_app"]);
    let checks = "SELECT count(*) FROM pg_constraint WHERE contype = 'c' AND connamespace = 'public'::regnamespace";
    assert_eq!(replica.subscriber.value(checks)?, "2");
    Ok(())
}

#[test]
fn the_subscriber_has_an_extension_in_another_schema() -> Result<()> {
    let server = server()?;
    let schema = r#"
        CREATE EXTENSION citext; CREATE EXTENSION pg_trgm; CREATE EXTENSION "uuid-ossp";
        CREATE TABLE t (id uuid PRIMARY KEY DEFAULT uuid_generate_v4(), name citext UNIQUE CHECK (name <> 'x'), tags citext[], v text);
        CREATE INDEX t_like ON t USING gin (v gin_trgm_ops); INSERT INTO t (name, tags) VALUES ('A', '{b}')"#;
    let replica = Replica::declare(&server, schema, PUBLISH_SCHEMA)?;
    replica.subscriber.run(
        r#"CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions; CREATE EXTENSION pg_trgm SCHEMA extensions;
           CREATE EXTENSION "uuid-ossp" SCHEMA extensions"#,
    )?;
    replica.deliver("")?;
    replica.deliver("ALTER TABLE t ADD alias citext DEFAULT 'Z'; INSERT INTO t (name) VALUES ('B')")?;
    replica.deliver("UPDATE t SET alias = 'Y', tags = '{c}' WHERE name = 'a'; DELETE FROM t WHERE name = 'b'")?;
    replica.command(0, &["validate", "--subscription", "s"])?;
    assert_eq!(replica.subscriber.rows("SELECT to_regclass('t_like')")?, ["t_like"]);
    replica.subscriber.run("INSERT INTO t (name) VALUES ('own')")
}

#[test]
#[tag(Icu, "the subscriber sorts by ICU")]
fn the_subscriber_has_another_default_collation() -> Result<()> {
    let server = server()?;
    let postgres = server.database("postgres");
    postgres.run("CREATE DATABASE bytewise TEMPLATE template0 LOCALE 'C'")?;
    postgres.run("CREATE DATABASE english TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en' LOCALE 'C'")?;
    let replica = Replica { publisher: server.database("bytewise"), subscriber: server.database("english") };
    replica.publisher.run(
        "CREATE TABLE t (v text PRIMARY KEY CHECK (v < 'a' OR v > 'z'), low text GENERATED ALWAYS AS (lower(v)) STORED);
         CREATE UNIQUE INDEX ON t (lower(v)); INSERT INTO t VALUES ('B'), ('É'), ('é');
         CREATE TABLE r (v text) PARTITION BY RANGE (v); CREATE TABLE capitals PARTITION OF r FOR VALUES FROM ('A') TO ('a');
         INSERT INTO r VALUES ('Q')",
    )?;
    replica.publisher.enable()?;
    replica.publisher.run(PUBLISH_SCHEMA)?;
    replica.publisher.subscribe("s", "p", &replica.subscriber)?;
    replica.deliver("")?;
    replica.deliver("INSERT INTO t VALUES ('Z'), ('Ö'), ('ö'); INSERT INTO r VALUES ('Z')")?;
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM capitals")?, "2");
    replica.command(0, &["validate", "--subscription", "s"]).map(drop)
}

#[test]
fn a_subscribers_views_outlive_a_change_of_type() -> Result<()> {
    let server = server()?;
    let replica =
        Replica::of_schema(&server, "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 2)")?;
    replica.subscriber.run(
        "CREATE VIEW near AS SELECT n FROM t; CREATE VIEW far AS SELECT n + 1 AS m FROM near;
         GRANT SELECT ON far TO pg_monitor; COMMENT ON VIEW far IS 'kept'",
    )?;
    replica.deliver("ALTER TABLE t ALTER n TYPE bigint")?;
    replica.deliver("ALTER TABLE t ALTER n TYPE numeric USING n * 1.5")?;
    let far = "SELECT m, has_table_privilege('pg_monitor', 'far', 'SELECT'), obj_description('far'::regclass) FROM far";
    assert_eq!(replica.subscriber.rows(far)?, ["4.0|t|kept"]);
    Ok(())
}

#[test]
fn advice_on_missing_rows_names_the_repair() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 200), 0";
    let replica = Replica::of_schema(&server, schema)?;
    replica.subscriber.run("DELETE FROM t")?;
    replica.publisher.run("UPDATE t SET n = 1 WHERE id = 1")?;
    replica.fail("UPDATE t SET n = 1 WHERE id = 2")?;
    assert_mentions(&replica.command(1, &["status", "--check"])?, &["pgcdc validate", "--repair"]);
    replica.command(0, &["validate", "--subscription", "s", "--repair"])?;
    replica.deliver("UPDATE t SET n = 2").map(drop)
}

#[test]
fn tables_that_are_made_side_by_side_may_want_the_same_names() -> Result<()> {
    let server = server()?;
    let table = |n| {
        format!("CREATE SCHEMA s{n}; CREATE TABLE s{n}.t (id serial PRIMARY KEY); INSERT INTO s{n}.t DEFAULT VALUES;")
    };
    let article = |n| format!("CALL cdc.add_article('p', 's{n}.t', destination => 'joined.t{n}');");
    let declarations = format!("CALL cdc.create_publication('p'); {}", (1..=5).map(article).collect::<String>());
    let replica = Replica::declare(&server, &(1..=5).map(table).collect::<String>(), &declarations)?;
    replica.deliver("")?;
    let keys = "SELECT count(DISTINCT conname) FROM pg_constraint WHERE connamespace = 'joined'::regnamespace AND contype = 'p'";
    assert_eq!(replica.subscriber.value(keys)?, "5");
    Ok(())
}
