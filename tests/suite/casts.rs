//! The implicit casts that applications install change nothing that our SQL means.

use anyhow::Result;
use pg_cdc_tests::{Database, Role, Server};

use crate::replica::command;
use crate::stage::{Pair, assert_error, captured, server};

tag_module!(NotRemote, "they choose their own kind of publisher");

/// Those that PostgreSQL 8.3 took away, and those that let a driver send every parameter as a string.
const CASTS: &str = "
    DO $$ DECLARE pair record; BEGIN
        FOR pair IN
            SELECT type AS source, 'text' AS target FROM unnest('{int2, int4, int8, numeric, float4, float8, oid, date, time,
                timetz, timestamp, timestamptz, interval, uuid, pg_lsn, xid8, json, jsonb, bytea, regclass, regtype, regrole,
                regnamespace}'::text[]) type
            UNION ALL
            SELECT * FROM unnest('{text, varchar}'::text[]) string,
                unnest('{int2, int4, int8, numeric, float8, bool, date, timestamp, timestamptz, uuid, json, jsonb}'::text[]) type
        LOOP
            EXECUTE format('CREATE CAST (%s AS %s) WITH INOUT AS IMPLICIT', pair.source, pair.target);
        END LOOP;
    END $$;";

const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('glad'); CREATE TYPE span AS RANGE (subtype = float8); CREATE TYPE pair AS (a int);
                      CREATE TABLE t (id serial PRIMARY KEY, v text, m mood, s span, p pair); CREATE TABLE log (n int);";

/// Each statement of our routines that cannot be planned. Those with a body in standard SQL are bound when they are created.
fn faults(db: &Database) -> Result<Vec<String>> {
    let ours = "pronamespace::regnamespace::text IN ('cdc', 'cdc_internal', 'sys') AND prosqlbody IS NULL";
    let routines = |language| {
        format!(
            "(SELECT p.* FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE {ours} AND lanname = '{language}')"
        )
    };
    db.run("CREATE EXTENSION plpgsql_check")?;
    assert_eq!(db.value(&format!("SELECT count(fmgr_sql_validator(oid)) > 5 FROM {} p", routines("sql")))?, "t");
    assert_eq!(db.value(&format!("SELECT count(*) > 5 FROM {} p", routines("plpgsql")))?, "t");
    db.rows(&format!(
        "SELECT proname, lineno, message FROM {} p, plpgsql_check_function_tb(oid::regprocedure, fatal_errors => false)
         WHERE prorettype <> 'trigger'::regtype AND level = 'error'",
        routines("plpgsql")
    ))
}

#[test]
#[tag(NotCondaForge, "it needs Debian's plpgsql_check")]
fn plpgsql_check_finds_no_statement_that_they_break() -> Result<()> {
    let server = server()?;
    let db = server.database("postgres");
    db.run(CASTS)?;
    db.run("CREATE EXTENSION pg_cdc_sqlserver CASCADE")?;
    db.run("CREATE FUNCTION cdc.broken(n int) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN 'a' || n; END $$")?;
    assert_eq!(faults(&db)?, ["broken|1|operator is not unique: unknown || integer"]);

    let server = Server::builder().remote(Some(Role::Superuser)).start()?;
    let db = crate::stage::publisher(&server, CASTS)?;
    assert_eq!(faults(&db)?, [""; 0]);
    Ok(())
}

#[test]
fn capture_and_replication_go_on_beside_them() -> Result<()> {
    for role in [None, Some(Role::Superuser)] {
        let server = Server::builder().remote(role).start()?;
        let pair = Pair::new(&server, SCHEMA)?;
        let db = &pair.publisher;
        db.run(CASTS).and_then(|()| pair.subscriber.run(CASTS))?;
        if !db.is_local() {
            db.distributor().run(CASTS)?;
        }
        db.run("INSERT INTO t (v, m, s, p) VALUES ('a', 'glad', '[1,2]', '(1)'); INSERT INTO log VALUES (1)")?;
        pair.deliver()?;
        db.run(
            "ALTER TABLE t ADD w int DEFAULT 7; ALTER TABLE t RENAME v TO u; UPDATE t SET w = 8; UPDATE log SET n = 2",
        )?;
        db.run("CALL cdc.reinitialize_subscription('s', 'log'); ALTER TABLE t ALTER w TYPE bigint")?;
        pair.deliver()?;

        assert_eq!(captured(db, "SELECT id, u, w FROM cdc.get_all_changes_public_t()")?, ["1|a|7", "1|a|8"]);
        assert_eq!(db.rows("SELECT data->>'w' FROM cdc.get_net_changes('public_t')")?, ["8"]);
        assert_eq!(db.rows(r#"SELECT operation FROM cdc.audit(key => '{"id": 1}')"#)?, ["insert", "update"]);
        assert_error(db.error("SELECT cdc.get_all_changes('public_t', '0/1')")?, "ZC001", &["readable range"]);
        db.run(r#"CALL cdc.erase_history('t', '{"id": 1}')"#)?;
        for name in ["validate", "cutover"] {
            command(db, 0, &[name, "--subscription", "s"])?;
        }
        command(db, 0, &["status"])?;
    }
    Ok(())
}
