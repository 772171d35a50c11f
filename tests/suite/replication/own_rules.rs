//! What only the subscriber has: rules, checks, rows under a deferrable key, errors, and limits on the agent's role.

use anyhow::Result;
use pg_cdc_tests::{Agent, Server};

use crate::replica::Replica;
use crate::stage::{T, assert_mentions, server};

#[test]
fn a_replica_rule_fires_for_every_insert() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    replica.subscriber.run(
        "CREATE TABLE seen (id int); CREATE RULE see AS ON INSERT TO t DO ALSO INSERT INTO seen VALUES (NEW.id);
         ALTER TABLE t ENABLE REPLICA RULE see",
    )?;
    replica.deliver("INSERT INTO t SELECT generate_series(1, 100)")?;
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM seen")?, "100");
    replica.deliver("CALL cdc.reinitialize_subscription('s')")?;
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM seen")?, "200");
    Ok(())
}

#[test]
fn a_check_of_its_own_sees_a_version_that_is_soon_replaced() -> Result<()> {
    let server = server()?;
    let schema =
        "CREATE DOMAIN d AS text; CREATE TABLE t (id int PRIMARY KEY, v d); INSERT INTO t VALUES (1, 'a'), (2, 'a')";
    let replica = Replica::of_schema(&server, schema)?;
    for (check, value, undoing, code) in [
        ("TABLE t ADD CONSTRAINT c CHECK (v <> 'x')", "'x'", "TABLE t DROP CONSTRAINT c", "23514"),
        ("TABLE t ALTER v SET NOT NULL", "NULL", "TABLE t ALTER v DROP NOT NULL", "23502"),
        ("DOMAIN d ADD CONSTRAINT c CHECK (VALUE <> 'x')", "'x'", "DOMAIN d DROP CONSTRAINT c", "23514"),
    ] {
        replica.subscriber.run(&format!("ALTER {check}"))?;
        replica.fail(&format!("UPDATE t SET v = {value}; UPDATE t SET v = 'b'"))?;
        assert_eq!(replica.status("state, error_sqlstate")?, format!("stopped|{code}"));
        replica.subscriber.run(&format!("ALTER {undoing}"))?;
        replica.deliver("")?;
    }
    Ok(())
}

#[test]
fn a_deferrable_constraint_is_checked_against_its_own_rows() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE ROLE app; CREATE TABLE k (id int PRIMARY KEY DEFERRABLE, v text);
         CREATE TABLE u (id int PRIMARY KEY, n int UNIQUE NULLS NOT DISTINCT DEFERRABLE INITIALLY DEFERRED);
         CREATE TABLE x (id int PRIMARY KEY, a int, b int, EXCLUDE USING gist (int4range(a, b) WITH &&)
             WHERE (id > 0) DEFERRABLE);
         INSERT INTO k VALUES (1), (2); INSERT INTO u VALUES (1, 1), (2, 2);
         INSERT INTO x VALUES (0, 0, 99), (1, 0, 5)",
    )?;
    replica.subscriber.run("ALTER TABLE u OWNER TO app")?;
    replica.deliver("UPDATE k SET id = id + 1; UPDATE u SET n = 3 - n; UPDATE x SET b = b + 1")?;
    for (table, own, published, error) in [
        ("k", "(99, 'own')", "INSERT INTO k VALUES (99)", "23505|(id)=(99)"),
        ("u", "(99, NULL)", "UPDATE u SET n = NULL WHERE id = 1", "23505|(n)=()"),
        ("x", "(99, 10, 20)", "UPDATE x SET a = 10, b = 20 WHERE id = 1", r#"23P01|(int4range(a, b))=("[10,20)")"#),
    ] {
        replica.subscriber.run(&format!("INSERT INTO {table} VALUES {own}"))?;
        replica.publisher.run("UPDATE k SET v = 'before' WHERE id = 2")?;
        replica.fail(published)?;
        assert_eq!(replica.status("error_sqlstate, error_key")?, error);
        assert_eq!(replica.status("pending_transactions")?, "1");
        replica.deliver("CALL cdc.resume_subscription('s', on_conflict => 'overwrite')")?;
    }

    replica.subscriber.run("ALTER TABLE k ADD UNIQUE (v) DEFERRABLE")?;
    replica.publisher.run("UPDATE k SET v = 'same'")?;
    assert_mentions(&replica.fail("CALL cdc.reinitialize_subscription('s')")?, &["23505", "k_v_key"]);
    Ok(())
}

#[test]
fn an_error_that_could_pass_and_never_does_is_reported() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    replica.subscriber.run(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE USING ERRCODE = TG_ARGV[0]; END'",
    )?;
    replica.publisher.run("INSERT INTO t VALUES (1)")?;
    for code in ["40001", "40000"] {
        replica.subscriber.run(&format!(
            "CREATE OR REPLACE TRIGGER x AFTER INSERT ON t EXECUTE FUNCTION refuse('{code}');
             ALTER TABLE t ENABLE ALWAYS TRIGGER x"
        ))?;
        let (status, log) = Agent::start(&replica.publisher, &["--once"])?.finish()?;
        assert_eq!(status.code(), Some(1), "{log}");
        assert_eq!(replica.status("state, error_sqlstate")?, format!("retrying|{code}"));
    }
    replica.subscriber.run("DROP TRIGGER x ON t")?;
    replica.deliver("").map(drop)
}

/// The subscriber's database belongs to role `agent`, as which the agent connects.
fn managed<'s>(server: &'s Server, schema: &str) -> Result<Replica<'s>> {
    let replica = Replica::declare(server, schema, "CALL cdc.create_publication('p', schemas => '{public}')")?;
    replica.subscriber.run("CREATE ROLE agent LOGIN; ALTER DATABASE subscriber OWNER TO agent")?;
    let address = format!("{} user=agent", replica.subscriber.conninfo());
    replica.publisher.run(&format!("CALL cdc.alter_subscription('s', subscriber => $${address}$$)"))?;
    Ok(replica)
}

const CHILD: &str = "CREATE TABLE c (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE CASCADE);";

#[test]
fn the_replica_role_is_set_by_the_statement_alone() -> Result<()> {
    let server = server()?;
    let replica = managed(&server, &format!("{T} {CHILD} INSERT INTO t VALUES (1); INSERT INTO c VALUES (1, 1)"))?;
    replica.subscriber.run(
        "GRANT SET ON PARAMETER session_replication_role TO agent;
         ALTER FUNCTION set_config RENAME TO set_any;
         CREATE FUNCTION pg_catalog.set_config(name text, value text,
             is_local boolean) RETURNS text LANGUAGE plpgsql AS $$
         BEGIN
             IF name = 'session_replication_role' THEN RAISE insufficient_privilege; END IF;
             RETURN pg_catalog.set_any(name, value, is_local);
         END $$",
    )?;
    replica.deliver("")?;
    replica.deliver("DELETE FROM t").map(drop)
}

#[test]
fn without_the_replica_role_only_tables_that_need_it_are_refused() -> Result<()> {
    let server = server()?;
    let replica = managed(&server, &format!("{T} INSERT INTO t VALUES (1), (2)"))?;
    replica.deliver("")?;
    assert_mentions(&replica.deliver(&format!("UPDATE t SET v = 'a'; {CHILD}"))?, &["c_t_id_fkey", "stays behind"]);
    replica.subscriber.run("ALTER TABLE c ADD FOREIGN KEY (t_id) REFERENCES t ON DELETE CASCADE")?;
    let log = replica.fail("INSERT INTO c VALUES (1, 1); DELETE FROM t WHERE id = 1")?;
    assert_mentions(&log, &["42501", "c_t_id_fkey", "GRANT SET ON PARAMETER session_replication_role"]);
    replica.subscriber.run("ALTER TABLE c DROP CONSTRAINT c_t_id_fkey")?;
    replica.deliver("")?;
    replica.command(0, &["validate", "--subscription", "s"]).map(drop)
}
