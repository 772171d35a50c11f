//! Our own tables beside tools that go through all tables, and beside roles that have no right to them.

use anyhow::{Context, Result};

use crate::stage::{BIG, T, assert_error, captured, publisher, server};

tag_module!(NotOrdered, "they have no subscriber");

const IDS: &str = "SELECT id FROM cdc.get_all_changes_public_t()";

#[test]
fn what_a_stranger_builds_on_a_change_table_keeps_no_history_alive() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('t', 'second'); INSERT INTO t VALUES (1)")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let (distributor, mut stranger) = (db.distributor(), db.distributor().session()?);
    stranger.run("CREATE ROLE stranger; CREATE SCHEMA own AUTHORIZATION stranger; SET ROLE stranger")?;
    assert_error(stranger.error("CREATE TABLE own.pin (x cdc_internal.changes_1)")?, "42501", &[]);
    stranger.run(
        "CREATE VIEW own.pin AS SELECT 1 FROM cdc_internal.changes_1;
         CREATE TABLE own.other (r regclass DEFAULT 'cdc_internal.changes_2')",
    )?;

    let left = "SELECT count(*), sum(pg_relation_size(oid)) FROM pg_class WHERE relname ~ '^(changes|emptied)_' AND relkind = 'r'";
    db.run("CALL cdc.cleanup('public_t', cdc.get_max_lsn() + 1)")?;
    db.wait_until("SELECT to_regclass('cdc_internal.changes_1') IS NULL")?;
    stranger.run("DROP VIEW own.pin")?;
    distributor.wait_until("SELECT NOT EXISTS (SELECT FROM pg_class WHERE relname ~ '^emptied_')")?;
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(distributor.value(left)?, "1|0");
    Ok(())
}

#[test]
fn a_change_that_would_lose_or_leak_history_is_refused() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1)")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let distributor = db.distributor();
    distributor
        .run("CREATE ROLE app; CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")?;
    for table in ["changes_1", "transactions", "queue"] {
        for (sql, word) in [
            ("ALTER TABLE $T SET UNLOGGED", "crash"),
            ("ALTER TABLE $T OWNER TO app", "owner"),
            ("TRUNCATE $T", "lost"),
            ("CREATE TRIGGER x BEFORE INSERT ON $T FOR EACH ROW EXECUTE FUNCTION f()", "after each row"),
            ("CREATE TRIGGER x AFTER INSERT ON $T EXECUTE FUNCTION f()", "after each row"),
        ] {
            let sql = sql.replace("$T", &format!("cdc_internal.{table}"));
            assert_error(distributor.error(&sql)?, "0A000", &[word, "Leave out schema cdc_internal"]);
        }
    }
    distributor
        .run("CREATE INDEX ON cdc_internal.changes_1 (c1); ALTER TABLE cdc_internal.changes_1 SET (fillfactor = 90)")?;
    db.run("INSERT INTO t VALUES (2)")?;
    assert_eq!(captured(&db, IDS)?, ["1", "2"]);
    assert_eq!(
        distributor.value("SET enable_seqscan = off; SELECT count(*) FROM cdc_internal.changes_1 WHERE c1 = 2")?,
        "1"
    );
    Ok(())
}

#[test]
fn a_reader_of_all_data_finds_no_history_in_toast_tables_or_statistics() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} {BIG}"))?;
    db.run("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, big())")?;
    for id in 2..5 {
        db.run(&format!(r#"SELECT cdc.set_context('"secret"'); INSERT INTO t VALUES ({id}, 'secret')"#))?;
    }
    db.run("SELECT cdc.wait_for_capture()")?;
    let distributor = db.distributor();
    distributor.run(
        "CREATE ROLE everything IN ROLE pg_read_all_data; CREATE TABLE own AS VALUES ('secret'), ('secret'); ANALYZE",
    )?;
    let count = |table: &str| {
        let toast = format!("SELECT reltoastrelid::regclass FROM pg_class WHERE oid = '{table}'::regclass");
        anyhow::Ok(format!("SELECT count(*) > 0 FROM {}", distributor.value(&toast)?))
    };
    assert_eq!(distributor.value(&count("cdc_internal.changes_1")?)?, "t");
    for table in ["cdc_internal.changes_1", "cdc_internal.queue"] {
        assert_error(distributor.error(&format!("SET ROLE everything; {}", count(table)?))?, "42501", &["history"]);
    }
    assert_eq!(distributor.value(&format!("SET ROLE everything; {}", count("own")?))?, "f");
    let sampled =
        "SELECT starelid::regclass FROM pg_statistic s WHERE s::text ~ 'secret' AND starelid::regclass::text <> 't'";
    assert_eq!(distributor.rows(sampled)?, ["own"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it chooses its own kind of publisher")]
fn a_publication_that_would_carry_them_is_refused_with_the_statement_that_fixes_it() -> Result<()> {
    let server = server()?;
    let db = server.database("postgres");
    db.run(&format!(
        "CREATE EXTENSION pg_cdc_sqlserver CASCADE; {T} CREATE SCHEMA \"Odd one\"; CREATE TABLE \"Odd one\".u (i int)"
    ))?;
    let everything = "CREATE PUBLICATION \"all\" FOR ALL TABLES WITH (publish = 'insert, delete')";
    db.run(everything)?;
    let refusal = db.error("CALL cdc.enable_db()")?;
    let fix =
        refusal.hint().and_then(|hint| Some(hint.split_once(": ")?.1.split_once("  ")?.0)).context("no statement")?;
    db.run(fix)?;
    db.run("CALL cdc.enable_db()")?;
    assert_eq!(db.rows("SELECT tablename FROM pg_publication_tables WHERE pubname = 'all' ORDER BY 1")?, ["t", "u"]);
    assert_eq!(db.value("SELECT pubinsert, pubupdate, pubdelete FROM pg_publication WHERE pubname = 'all'")?, "t|f|t");

    for sql in [
        &format!("DROP PUBLICATION \"all\"; {everything}"),
        "ALTER PUBLICATION \"all\" ADD TABLES IN SCHEMA cdc_internal",
        "CREATE PUBLICATION other FOR TABLE cdc_internal.queue",
    ] {
        assert_error(db.error(sql)?, "0A000", &["would publish the tables of pg_cdc"]);
    }
    db.run("ALTER EVENT TRIGGER pg_cdc_ddl DISABLE; CREATE PUBLICATION unseen FOR ALL TABLES; ALTER EVENT TRIGGER pg_cdc_ddl ENABLE ALWAYS")?;
    assert_eq!(db.rows("SELECT severity, object FROM cdc.diagnose()")?, ["error|publication unseen"]);
    Ok(())
}
