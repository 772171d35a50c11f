//! No one gains a right.

use anyhow::Result;
use pg_cdc_tests::{Agent, apply_mode};

use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

/// Each names the instance, and gives 1 to a role that may read it.
const READS: [&str; 17] = [
    "SELECT count(*) FROM cdc.get_all_changes_public_t()",
    "SELECT count(*) FROM cdc.get_net_changes_public_t(cdc.get_max_lsn())",
    "SELECT count(*) FROM cdc.get_all_changes('public_t')",
    "SELECT count(*) FROM cdc.get_net_changes('public_t')",
    "SELECT count(*) FROM cdc.get_rows_as_of_public_t(now())",
    "SELECT (cdc.get_min_lsn('public_t') IS NOT NULL)::int",
    r"SELECT cardinality(cdc.changed_columns('public_t', '\x01'))",
    r"SELECT cdc.has_column_changed('public_t', 'id', '\x01')::int",
    "BEGIN; CALL cdc.create_consumer('new', '{public_t}'); SELECT 1",
    "SELECT count(*) FROM cdc.next_window('own')",
    "SELECT count(*) FROM cdc.fn_cdc_get_all_changes_public_t(cdc.get_max_lsn(), cdc.get_max_lsn(), 'all')",
    "SELECT (sys.fn_cdc_get_min_lsn('PUBLIC_T') IS NOT NULL)::int",
    "SELECT sys.fn_cdc_get_column_ordinal('public_t', 'id')",
    r"SELECT sys.fn_cdc_has_column_changed('public_t', 'id', '\x01')",
    "SELECT min(column_ordinal) FROM sys.sp_cdc_get_captured_columns('public_t')",
    "SELECT count(*) FROM sys.sp_cdc_get_ddl_history('public_t')",
    "SELECT count(*) / 2 FROM sys.sp_cdc_generate_wrapper_function('public_t')",
];

/// Each has rows of the instance for such a role, and none for another.
const LISTS: [&str; 9] = [
    "cdc.audit()",
    "cdc.audit(source => (SELECT oid FROM pg_class WHERE relname = 't'))",
    "cdc.capture_instances",
    "cdc.captured_columns",
    "cdc.ddl_history",
    "cdc.transactions",
    "cdc.change_tables",
    "cdc.index_columns",
    "sys.sp_cdc_help_change_data_capture()",
];

#[test]
#[tag(NotRemote, "it needs one set of roles and grants for tables and history")]
fn reading_takes_every_column_the_gate_and_no_row_security() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE ROLE reader"))?;
    db.run(
        "CREATE EXTENSION pg_cdc_sqlserver; CALL cdc.enable_table('t'); GRANT SELECT ON t TO reader;
         SET ROLE reader; CALL cdc.create_consumer('own', '{public_t}'); RESET ROLE; REVOKE SELECT ON t FROM reader;
         CALL cdc.alter_capture('public_t', role_name => 'The Gate'); ALTER TABLE t ALTER id TYPE bigint;
         INSERT INTO t VALUES (1, 'a')",
    )?;
    db.run("SELECT cdc.wait_for_capture()")?;

    for (change, lacking) in [
        ("", Some("SELECT on every captured column")),
        ("GRANT SELECT (id) ON t TO reader", Some("SELECT on every captured column")),
        ("GRANT SELECT (v) ON t TO reader", Some("membership in role \"The Gate\"")),
        ("GRANT \"The Gate\" TO reader", None),
        ("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY open ON t USING (true)", Some("row security")),
        ("ALTER TABLE t OWNER TO reader", None),
        ("ALTER TABLE t FORCE ROW LEVEL SECURITY", Some("row security")),
        ("ALTER ROLE reader BYPASSRLS", None),
        ("REVOKE USAGE ON SCHEMA public FROM PUBLIC", Some("USAGE on schema public")),
        ("GRANT USAGE ON SCHEMA public TO reader; DROP ROLE \"The Gate\"", Some("alter_capture")),
    ] {
        db.run(change)?;
        for read in READS.map(|read| format!("SET ROLE reader; {read}")) {
            match lacking {
                Some(lacking) => assert_error(db.error(&read)?, "42501", &[lacking]),
                None => assert_eq!(db.value(&read)?, "1", "after {change}"),
            }
        }
        for list in LISTS {
            let rows = db.rows(&format!("SET ROLE reader; SELECT FROM {list}"))?;
            assert_eq!(rows.is_empty(), lacking.is_some(), "{list} after {change}");
        }
    }
    Ok(())
}

#[test]
fn the_invoking_role_counts_and_cannot_be_forged() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE ROLE outsider; GRANT CREATE ON SCHEMA public TO outsider"))?;
    db.run(
        "CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, 'a');
         CREATE FUNCTION lent() RETURNS bigint SECURITY DEFINER RETURN (SELECT count(*) FROM cdc.get_all_changes_public_t())",
    )?;
    assert_eq!(captured(&db.distributor(), "SET ROLE outsider; SELECT lent()")?, ["1"]);

    let as_outsider = |sql| db.error(&format!("SET ROLE outsider; {sql}"));
    assert_error(as_outsider("SELECT cdc_internal.get_min_lsn('10', 'public_t')")?, "0A000", &[]);
    assert_error(
        as_outsider("SELECT cdc_internal.get_min_lsn(10::oid::cdc_internal.caller, 'public_t')")?,
        "42846",
        &[],
    );
    assert_error(as_outsider("SELECT cdc_internal.get_min_lsn(NULL, 'public_t')")?, "42501", &[]);
    assert_error(as_outsider("SELECT cdc_internal.disable_table(NULL, 't', NULL, false)")?, "42501", &[]);
    assert_error(as_outsider("CREATE TABLE kept AS SELECT cdc_internal.caller()")?, "42501", &[]);
    Ok(())
}

#[test]
fn an_owner_enables_a_table_and_only_a_superuser_the_rest() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        &format!("{T} CREATE ROLE owner ROLE postgres; CREATE ROLE other; ALTER TABLE t OWNER TO owner"),
    )?;
    db.distributor().run("ALTER TABLE t OWNER TO owner")?;
    assert_error(db.error("SET ROLE other; CALL cdc.enable_table('t')")?, "42501", &["must be owner", "Ask its owner"]);
    assert_error(
        db.error("SET ROLE owner; CALL cdc.enable_table('t', role_name => 'gate')")?,
        "42501",
        &["create role"],
    );
    db.run("SET ROLE owner; CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    assert_eq!(captured(&db, &format!("SET ROLE owner; {}", READS[0]))?, ["1"]);
    assert_error(db.error("SET ROLE other; CALL cdc.disable_table('t')")?, "42501", &["must be owner"]);

    let mut owner = db.session()?;
    owner.run("SET ROLE owner")?;
    for call in [
        "enable_db()",
        "disable_db()",
        "pause_capture()",
        "resume_capture()",
        "create_publication('p', '{t}')",
        "drop_publication('p')",
        "create_subscription('s', 'p')",
        "drop_subscription('s')",
        "alter_publication('p')",
        "add_article('p', 't')",
        "alter_article('p', 't')",
        "drop_article('p', 't')",
        "alter_subscription('s')",
        "pause_subscription('s')",
        "resume_subscription('s')",
        "skip_transaction('s', '0/1')",
        "reinitialize_subscription('s')",
    ] {
        assert_error(owner.error(&format!("CALL cdc.{call}"))?, "42501", &["superuser"]);
    }
    assert_error(owner.error("SET pg_cdc.is_own_ddl = on")?, "42501", &[]);
    assert_error(owner.error("TABLE cdc.subscription_status")?, "42501", &["REPLICATION"]);
    owner.run("CALL cdc.disable_table('t')")
}

#[test]
#[tag(NotRemote, "it needs one set of roles and grants for tables and history")]
fn blanket_grants_do_not_open_our_tables() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        &format!(
            "{T} CREATE ROLE by_default; CREATE ROLE reads_all IN ROLE pg_read_all_data;
             CREATE ROLE writes_all BYPASSRLS IN ROLE pg_write_all_data;
             ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO by_default, PUBLIC;
             ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO by_default"
        ),
    )?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (1, 'secret')")?;
    for table in ["changes_1", "queue"] {
        let count = format!("SELECT count(*) FROM cdc_internal.{table}");
        assert_eq!(captured(db, &count)?, ["1"]);
        assert_error(db.error(&format!("SET ROLE by_default; {count}"))?, "42501", &[]);
        assert_eq!(db.value(&format!("SET ROLE reads_all; {count}"))?, "0");
    }
    assert_error(db.error("SET ROLE by_default; SELECT cdc_internal.stop_reader()")?, "42501", &[]);
    let tables = db.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'cdc_internal'")?;
    assert!(tables.contains(&"queue".into()), "{tables:?}");
    for table in tables {
        assert_error(db.error(&format!("SET ROLE writes_all; DELETE FROM cdc_internal.{table}"))?, "42501", &[]);
    }
    assert_error(
        db.error("SET ROLE writes_all; INSERT INTO cdc_internal.control (message) VALUES ('{}')")?,
        "42501",
        &[],
    );
    Ok(())
}

#[test]
fn no_users_code_runs_in_the_log_reader_or_travels_with_a_domain() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        "CREATE FUNCTION only_here(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
             $$ BEGIN ASSERT current_setting('application_name') = 'application'; RETURN true; END $$;
         CREATE ROLE author; ALTER FUNCTION only_here OWNER TO author;
         CREATE DOMAIN checked AS int CHECK (only_here(VALUE)); CREATE TYPE wrapped AS (c checked);
         CREATE TABLE t (c checked, a checked[], w wrapped,
                         CONSTRAINT sneaky CHECK (query_to_xml('SELECT 1', true, true, '') IS NOT NULL))",
    )?;
    let log = Agent::once(&pair.publisher)?;
    assert_mentions(&log, &["sneaky of public.t stays behind", "checked_check of public.checked stays behind"]);
    pair.publisher.run("SET application_name = application; INSERT INTO t VALUES (1, '{2}', '(3)')")?;
    let types = "SELECT c, a, w, pg_typeof(c), pg_typeof(a), pg_typeof(w) FROM cdc.get_all_changes_public_t()";
    assert_eq!(captured(&pair.publisher, types)?, ["1|{2}|(3)|integer|integer[]|text"]);
    pair.deliver()
}

#[test]
fn a_subscribers_trigger_runs_as_the_tables_owner() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (0); CREATE TABLE agents_own AS SELECT 1"))?;
    pair.subscriber.run(&format!(
        "CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner; SET ROLE owner; {T} CREATE TABLE seen (who name);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN INSERT INTO public.seen VALUES (current_user); RETURN NULL; END $$;
         CREATE TRIGGER note AFTER INSERT OR UPDATE OR TRUNCATE ON t EXECUTE FUNCTION note();
         CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
         ALTER TABLE t ENABLE ALWAYS TRIGGER note, ENABLE ALWAYS TRIGGER at_commit"
    ))?;
    pair.deliver()?;
    pair.publisher.run("UPDATE t SET v = 'a'; TRUNCATE t; INSERT INTO t SELECT generate_series(1, 100)")?;
    pair.deliver()?;
    pair.publisher.run("TRUNCATE agents_own, t; INSERT INTO t VALUES (1); INSERT INTO agents_own VALUES (2)")?;
    pair.deliver()?;
    assert_eq!(pair.subscriber.rows("SELECT DISTINCT who FROM seen")?, ["owner"]);
    Ok(())
}

#[test]
fn one_tables_owner_needs_no_right_on_anothers_schema() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} CREATE SCHEMA closed; CREATE TABLE closed.u (id int PRIMARY KEY)"))?;
    pair.subscriber.run(&format!("CREATE ROLE owner; {T} ALTER TABLE t OWNER TO owner"))?;
    pair.deliver()?;
    for sql in [
        "INSERT INTO t VALUES (1); INSERT INTO closed.u VALUES (1); UPDATE t SET v = 'a'",
        "UPDATE t SET v = 'b'; ALTER TABLE closed.u ADD w int; UPDATE t SET v = 'c'; UPDATE closed.u SET w = 1",
        "UPDATE t SET v = 'd'; ALTER TABLE closed.u ALTER w TYPE int USING w + 1; UPDATE t SET v = 'e'; CREATE INDEX ON closed.u (w)",
        "DELETE FROM t; TRUNCATE closed.u, t",
    ] {
        pair.publisher.run(sql).and_then(|()| pair.deliver())?;
    }
    Ok(())
}

#[test]
fn a_subscribers_operator_is_never_called_and_its_checks_run_as_the_tables_owner() -> Result<()> {
    let server = server()?;
    let tables = "CREATE DOMAIN d AS int; CREATE TABLE t (k varchar PRIMARY KEY, d d); CREATE TABLE keyless (LIKE t);";
    let replica = crate::replica::Replica::declare(&server, tables, "CALL cdc.create_publication('p', '{t,keyless}')")?;
    replica.subscriber.run(&format!(
        "CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner; SET ROLE owner; {tables}
         CREATE FUNCTION as_owner() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN ASSERT current_user = 'owner'; RETURN true; END $$;
         CREATE FUNCTION trap(varchar, varchar) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RAISE 'called'; END $$;
         CREATE OPERATOR = (LEFTARG = varchar, RIGHTARG = varchar, FUNCTION = trap); ALTER DOMAIN d ADD CHECK (public.as_owner())"
    ))?;
    for change in [
        "INSERT INTO t VALUES ('a', 1), ('b', 2); INSERT INTO keyless TABLE t",
        "UPDATE t SET d = 3; DELETE FROM keyless WHERE d = 1",
        "ALTER TABLE t ADD e d DEFAULT 5; CREATE INDEX ON t (d)",
    ] {
        replica.deliver(change)?;
    }
    replica.subscriber.run("DELETE FROM t")?;
    replica.command(0, &["validate", "--subscription", "s", "--repair"]).map(drop)
}

#[test]
#[tag(NotRemote, "it needs one set of roles and grants for tables and history")]
fn an_agent_needs_no_superuser_and_is_told_each_right_that_it_lacks() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} INSERT INTO t VALUES (1); CREATE ROLE agent LOGIN"))?;
    let subscriber = server.create_database("subscriber")?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    db.run(&format!("CALL cdc.create_subscription('s', 'p', apply_mode => '{}')", apply_mode()))?;
    let run = || {
        let (from, to) = (format!("{} user=agent", db.conninfo()), format!("{} user=agent", subscriber.conninfo()));
        let mut agent = pg_cdc_tests::pgcdc()?;
        anyhow::Ok(agent.args(["agent", "--once", "-d", &from, "--subscription", "s", "--subscriber", &to]).output()?)
    };

    for (words, database, grant) in [
        ("ALTER ROLE agent REPLICATION", &db, "ALTER ROLE agent REPLICATION"),
        ("needs CREATE", &subscriber, "GRANT CREATE ON DATABASE subscriber TO agent"),
        ("permission denied for schema public", &subscriber, "GRANT CREATE ON SCHEMA public TO agent"),
        ("needs SELECT", &db, "GRANT SELECT ON t TO agent"),
    ] {
        let output = run()?;
        assert_eq!(output.status.code(), Some(1));
        assert_mentions(&String::from_utf8(output.stderr)?, &["42501", words, "HINT"]);
        assert_eq!(subscriber.value("SELECT to_regclass('t'), to_regnamespace('pgcdc')")?, "NULL|NULL");
        database.run(grant)?;
    }
    for change in ["", "UPDATE t SET v = 'a'"] {
        db.run(change)?;
        let output = run()?;
        assert!(output.status.success(), "{output:?}");
        db.ensure_equal(&subscriber, &["t"])?;
    }
    Ok(())
}

#[test]
fn a_new_or_dropped_column_is_read_only_with_a_right_to_it() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE ROLE reader"))?;
    db.distributor().run("GRANT SELECT (id, v) ON t TO reader")?;
    db.run("CALL cdc.enable_table('t'); ALTER TABLE t ADD secret text; INSERT INTO t VALUES (1, 'a', 's')")?;
    let read = "SET ROLE reader; SELECT secret FROM cdc.get_all_changes_public_t()";
    assert_error(db.error(read)?, "42501", &[]);
    db.run("ALTER TABLE t DROP secret")?;
    assert_error(db.error(read)?, "42501", &["dropped"]);
    db.distributor().run("GRANT SELECT ON t TO reader")?;
    assert_eq!(captured(&db, read)?, ["s"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it reads a table's past")]
fn no_owners_function_check_cast_or_operator_runs_with_our_rights() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner")?;
    let mut owner = db.session()?;
    owner.run(
        "SET ROLE owner; SET search_path = public, pg_catalog;
         CREATE FUNCTION own() RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
             $$ BEGIN ASSERT current_user OPERATOR(pg_catalog.=) 'owner'::name; RETURN true; END $$;
         CREATE TYPE e AS ENUM ('a'); CREATE DOMAIN checked AS varchar CHECK (public.own()); CREATE TYPE wrapped AS (c checked);
         CREATE FUNCTION to_text(e) RETURNS text RETURN public.own()::text; CREATE CAST (e AS text) WITH FUNCTION to_text AS IMPLICIT;
         CREATE FUNCTION e_json(e) RETURNS json RETURN to_json(public.own()); CREATE CAST (e AS json) WITH FUNCTION e_json;
         CREATE FUNCTION same(varchar, varchar) RETURNS boolean RETURN public.own();
         CREATE OPERATOR = (LEFTARG = varchar, RIGHTARG = varchar, FUNCTION = same);
         CREATE TABLE t (k checked PRIMARY KEY, e e, w wrapped);
         CALL cdc.enable_table('t'); INSERT INTO t VALUES ('k', 'a', '(c)');
         ALTER TABLE t ADD d e DEFAULT 'a', ADD x wrapped DEFAULT '(x)'; UPDATE t SET e = NULL",
    )?;
    owner.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(owner.value("SELECT * FROM cdc.get_rows_as_of_public_t(now())")?, "k|NULL|(c)|a|(x)");
    assert_eq!(owner.value("SELECT data->>'d' FROM cdc.get_net_changes('public_t')")?, "a");
    assert_eq!(owner.rows(r#"SELECT new_row->>'e' FROM cdc.audit(key => '{"k": "k"}')"#)?, ["a", "NULL"]);
    owner.run(r#"CALL cdc.erase_history('t', '{"k": "k"}')"#)?;

    let forged = r#"SELECT * FROM cdc_internal.read_changes(cdc_internal.caller(), 1, '{"(public.checked,-1)"}', false,
                    cdc.get_max_lsn(), cdc.get_max_lsn(), 'all', false) AS (l pg_lsn, s bigint, o int, m bytea, k checked)"#;
    assert_error(owner.error(forged)?, "22023", &["these types"]);
    Ok(())
}
