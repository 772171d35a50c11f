//! No one gains a right.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

const READS: [&str; 3] = [
    "SELECT count(*) FROM cdc.get_all_changes_public_t()",
    "SELECT count(*) FROM cdc.get_net_changes_public_t(cdc.get_max_lsn())",
    "SELECT (cdc.get_min_lsn('public_t') IS NOT NULL)::int",
];

#[test]
fn reading_takes_every_column_the_gate_and_no_row_security() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE ROLE reader"))?;
    db.run("CALL cdc.enable_table('t', role_name => 'The Gate'); INSERT INTO t VALUES (1, 'a')")?;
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
        ("GRANT USAGE ON SCHEMA public TO reader; DROP ROLE \"The Gate\"", Some("membership")),
    ] {
        db.run(change)?;
        for read in READS.map(|read| format!("SET ROLE reader; {read}")) {
            match lacking {
                Some(lacking) => assert_error(db.error(&read)?, "42501", &[lacking]),
                None => assert_eq!(db.value(&read)?, "1", "after {change}"),
            }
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
    assert_eq!(captured(&db, "SET ROLE outsider; SELECT lent()")?, ["1"]);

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
    let db = publisher(&server, &format!("{T} CREATE ROLE owner; CREATE ROLE other; ALTER TABLE t OWNER TO owner"))?;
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
    ] {
        assert_error(owner.error(&format!("CALL cdc.{call}"))?, "42501", &["superuser"]);
    }
    assert_error(owner.error("SET pg_cdc.is_own_ddl = on")?, "42501", &[]);
    assert_error(owner.error("TABLE cdc.subscription_status")?, "42501", &["REPLICATION"]);
    owner.run("CALL cdc.disable_table('t')")
}

#[test]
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
    for table in db.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'cdc_internal'")? {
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
fn no_users_code_runs_in_the_log_reader_or_travels_to_a_subscriber() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        "CREATE FUNCTION only_here(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
             $$ BEGIN ASSERT current_setting('application_name') = 'application'; RETURN true; END $$;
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
fn an_agent_needs_no_superuser_and_is_told_each_right_that_it_lacks() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} INSERT INTO t VALUES (1); CREATE ROLE agent LOGIN"))?;
    let subscriber = server.create_database("subscriber")?;
    db.run("CALL cdc.create_publication('p', '{t}'); CALL cdc.create_subscription('s', 'p')")?;
    let run = || {
        let (from, to) = (format!("{} user=agent", db.conninfo()), format!("{} user=agent", subscriber.conninfo()));
        let mut agent = pg_cdc_tests::pgcdc()?;
        anyhow::Ok(agent.args(["agent", "--once", "-d", &from, "--subscription", "s", "--subscriber", &to]).output()?)
    };

    for (words, database, grant) in [
        ("ALTER ROLE agent REPLICATION", &db, "ALTER ROLE agent REPLICATION"),
        ("GRANT SET ON PARAMETER", &db, "GRANT SET ON PARAMETER session_replication_role TO agent"),
        ("needs CREATE", &subscriber, "GRANT CREATE ON DATABASE subscriber TO agent"),
        ("needs SELECT", &db, "GRANT SELECT ON t TO agent"),
        ("permission denied for schema public", &subscriber, "GRANT CREATE ON SCHEMA public TO agent"),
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
