//! The application's DDL and its backups succeed as they do without us. History goes on, and subscribers follow.

use anyhow::Result;
use pg_cdc_tests::{Agent, Program};

use crate::dump::{load, pg_dump};
use crate::replica::{Replica, follow};
use crate::stage::{Pair, T, assert_error, assert_mentions, captured, publisher, server};

const NET: &str = r#"SELECT "__$operation", id, v FROM cdc.get_net_changes_public_t"#;

#[test]
#[tag(NotLimited, "each step is one transaction; see remote::following")]
fn history_and_subscribers_follow_a_key_that_changes() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, "CREATE TABLE t (id int PRIMARY KEY, v text NOT NULL)")?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (1, 'a'), (2, 'b'); UPDATE t SET v = 'c' WHERE id = 1")?;
    pair.deliver()?;
    let keyed = db.value("SELECT cdc.wait_for_capture()")?;

    db.run("ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET id = 7")?;
    pair.deliver()?;
    assert_error(db.error(&format!("{NET}(markers => true)"))?, "55000", &["no key"]);
    assert_mentions(&db.value("SELECT problem FROM cdc.diagnose() WHERE leg = 'history'")?, &["lost its key"]);

    db.run("ALTER TABLE t ADD PRIMARY KEY (v); UPDATE t SET id = 8; UPDATE t SET id = 9 WHERE v = 'b'")?;
    pair.deliver()?;
    assert_eq!(db.value("SELECT key_columns FROM cdc.capture_instances")?, "{v}");
    assert_error(db.error(&format!("{NET}()"))?, "ZC003", &["its key changed"]);
    assert_eq!(db.rows(&format!("{NET}(markers => true)"))?, ["7|NULL|NULL", "4|8|c", "4|9|b"]);
    assert_eq!(db.rows(&format!("{NET}(to_lsn => '{keyed}')"))?, ["2|2|b", "2|1|c"]);
    assert_eq!(db.value("SELECT count(*) FROM cdc.get_all_changes_public_t()")?, "8");

    db.run("ALTER TABLE t DROP v; DELETE FROM t WHERE id = 8")?;
    pair.deliver()
}

#[test]
#[tag(NotLimited, "it takes an event trigger to set the identity again in time")]
fn a_replica_identity_that_is_changed_holds_once_the_table_is_released() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T} INSERT INTO t VALUES (1, 'a')"))?;
    let db = &pair.publisher;
    pair.deliver()?;
    for (identity, value) in [("DEFAULT", "b"), ("USING INDEX t_pkey", "c"), ("NOTHING", "d")] {
        db.run(&format!("ALTER TABLE t REPLICA IDENTITY {identity}; UPDATE t SET v = '{value}'"))?;
        pair.deliver()?;
    }
    let values = "SELECT string_agg(v, '') FROM cdc.get_all_changes_public_t(row_filter => 'all update old')";
    assert_eq!(captured(db, values)?, ["abbccd"]);
    db.run("CALL cdc.disable_db()")?;
    assert_eq!(db.value("SELECT relreplident FROM pg_class WHERE relname = 't'")?, "n");
    Ok(())
}

#[test]
#[tag(NotLimited, "PostgreSQL itself refuses SET UNLOGGED there")]
fn a_table_or_a_partition_is_made_unlogged_and_logged_again() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{T} CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
         CREATE TABLE p2 PARTITION OF p DEFAULT; INSERT INTO t VALUES (1, 'a'); INSERT INTO p VALUES (1), (2)"
    );
    let declarations = "CALL cdc.create_publication('p', '{t,p}'); CALL cdc.enable_table('t')";
    let replica = Replica::declare(&server, &schema, declarations)?;
    let db = &replica.publisher;
    replica.deliver("")?;
    db.run("ALTER TABLE t SET UNLOGGED; ALTER TABLE p2 SET UNLOGGED; DELETE FROM t; INSERT INTO p VALUES (3)")?;
    Agent::once(db)?;
    let findings = captured(db, "SELECT leg, problem FROM cdc.diagnose() WHERE problem ~ 'unlogged'")?.join("\n");
    assert_mentions(&findings, &["log|Table public.t ", "log|Table public.p2 ", "history|Table public.t "]);
    let list = replica.command(0, &["cutover", "--subscription", "s", "--check"])?;
    assert_mentions(&list, &["rows of public.t", "public.p2"]);

    replica.deliver("ALTER TABLE t SET LOGGED; ALTER TABLE p2 SET LOGGED; INSERT INTO t VALUES (2, 'b')")?;
    let history = r#"SELECT "__$operation", v FROM cdc.get_all_changes_public_t(markers => true)"#;
    assert_eq!(captured(db, history)?, ["7|NULL", "7|NULL", "2|b"]);
    assert_eq!(db.value("SELECT count(*) FROM cdc.diagnose() WHERE problem ~ 'unlogged'")?, "0");
    Ok(())
}

#[test]
fn any_table_joins_a_published_schema() -> Result<()> {
    let steps = [
        "CREATE TABLE empty (); INSERT INTO empty SELECT FROM generate_series(1, 3)",
        "DELETE FROM empty WHERE ctid = '(0,1)'",
        "CREATE TABLE derived (i int, k int GENERATED ALWAYS AS (i) STORED PRIMARY KEY); INSERT INTO derived VALUES (1), (2)",
        "UPDATE derived SET i = 3 WHERE k = 1; DELETE FROM derived WHERE k = 2",
        r#"CREATE TABLE "a.""b" ("system_user" int CHECK ("system_user" > 0)); INSERT INTO "a.""b" VALUES (1)"#,
        "ALTER TABLE t DROP id, DROP v; INSERT INTO t DEFAULT VALUES",
    ];
    let query = "SELECT (SELECT count(*) FROM empty), (SELECT count(*) FROM t), k FROM derived";
    follow(&server()?, T, &steps, 0, (query, &["2|1|3"]))
}

#[test]
#[tag(NotLimited, "each step is one transaction; see remote::following")]
fn ddl_gets_past_a_column_list_and_a_destination() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int PRIMARY KEY, v text, secret int NOT NULL); CREATE TABLE u (i int);
                  INSERT INTO t VALUES (1, 'a', 1), (2, 'a', 2)";
    let declarations = "CALL cdc.create_publication('p', '{u}');
                        CALL cdc.add_article('p', 't', destination => 'copy', columns => '{id,v}')";
    let replica = Replica::declare(&server, schema, declarations)?;
    replica.deliver("")?;
    replica.deliver("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (secret); UPDATE t SET id = 0")?;
    replica.deliver("DELETE FROM t WHERE secret = 1; ALTER TABLE u RENAME TO copy; INSERT INTO copy VALUES (1)")?;
    assert_eq!(replica.subscriber.value("SELECT id, i FROM copy, u")?, "0|1");
    Ok(())
}

#[test]
fn a_column_with_the_name_of_a_metadata_column_is_left_out_of_history() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.step(r#"ALTER TABLE t ADD "__$seqval" int; INSERT INTO t VALUES (1, 'a', 5)"#)?;
    assert_eq!(captured(&db, "SELECT id, v FROM cdc.get_all_changes_public_t()")?, ["1|a"]);
    assert_mentions(&db.value("SELECT problem FROM cdc.diagnose()")?, &["__$seqval", "not captured"]);
    db.step(r#"ALTER TABLE t RENAME "__$seqval" TO n; UPDATE t SET v = 'b'"#)?;
    let history = r#"SELECT "__$operation", n FROM cdc.get_all_changes_public_t(markers => true)"#;
    assert_eq!(captured(&db, history)?, ["2|NULL", "7|NULL", "4|5"]);
    Ok(())
}

#[test]
fn a_change_of_zone_costs_nothing_unless_it_rewrites_the_table() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, "CREATE TABLE t (id int PRIMARY KEY, a timestamp, b timestamp)")?;
    let db = &replica.publisher;
    replica.deliver("CALL cdc.enable_table('t'); INSERT INTO t VALUES (1, '2020-01-01', '2020-01-01')")?;
    let mut copies = Vec::new();
    for (zone, column) in [("UTC", "a"), ("Asia/Tokyo", "b")] {
        let log =
            replica.deliver(&format!("SET TimeZone = '{zone}'; ALTER TABLE t ALTER {column} TYPE timestamptz"))?;
        copies.push(log.contains("copied"));
    }
    assert_eq!(copies, [false, true]);
    assert_eq!(captured(db, "SELECT left_marker FROM cdc.ddl_history ORDER BY ddl_lsn")?, ["f", "t"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "ALTER PUBLICATION makes transactions that add a table take turns there")]
fn ddl_on_one_table_neither_waits_nor_fails_for_ddl_on_another() -> Result<()> {
    let server = server()?;
    let schema =
        "CREATE TYPE e AS ENUM ('a'); CREATE TABLE a (id int PRIMARY KEY, e e); CREATE TABLE b (LIKE a INCLUDING ALL)";
    let replica = Replica::of_schema(&server, schema)?;
    let db = &replica.publisher;
    db.run("CALL cdc.enable_schema('public')")?;
    for (round, level) in ["READ COMMITTED", "REPEATABLE READ"].into_iter().enumerate() {
        let mut sessions = [(db.session()?, "a"), (db.session()?, "b")];
        for step in [
            &format!("BEGIN ISOLATION LEVEL {level}; SET LOCAL statement_timeout = '60s'; SELECT 1"),
            "ALTER TABLE {t} ADD c{n} int; CREATE INDEX ON {t} (c{n})",
            "CREATE TABLE {t}{n} (id serial PRIMARY KEY, e e); CREATE TABLE {t}_gone (); DROP TABLE {t}_gone",
            "ALTER TABLE {t} ALTER c{n} TYPE bigint; COMMIT",
        ] {
            for (session, table) in &mut sessions {
                session.run(&step.replace("{t}", table).replace("{n}", &round.to_string()))?;
            }
        }
    }
    replica.deliver("").map(drop)
}

#[test]
fn the_owners_backup_works_and_shows_no_history() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE ROLE shop LOGIN ROLE postgres; ALTER TABLE t OWNER TO shop"))?;
    db.run("ALTER DATABASE publisher OWNER TO shop; CREATE ROLE backup LOGIN IN ROLE pg_read_all_data")?;
    if db.is_local() {
        db.run("CREATE EXTENSION pg_cdc_sqlserver")?;
    }
    db.run(
        "CALL cdc.enable_table('t'); CALL cdc.create_publication('p', '{t}'); CALL cdc.create_subscription('s', 'p')",
    )?;
    db.run("INSERT INTO t VALUES (1, 'secret'); UPDATE t SET v = 'kept'")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    for role in ["shop", "backup"] {
        let dump = pg_dump(&db, &["-U", role])?;
        assert!(dump.contains("kept") && !dump.contains("secret"), "{dump}");
        let copy = server.create_database(&format!("by_{role}"))?;
        load(&copy, &dump)?;
        copy.run("UPDATE t SET v = 'restored'")?;
        if db.is_local() {
            copy.run("DROP PUBLICATION pg_cdc")?;
            copy.enable()?;
            copy.run("CALL cdc.enable_table('t'); DELETE FROM t")?;
            assert_eq!(captured(&copy, "SELECT v FROM cdc.get_all_changes_public_t()")?, ["restored"]);
            let said = server.client("pg_dump").args(["-v", "-U", role, "publisher"]).end_with(0)?;
            assert_mentions(&said, &["leaves out pg_cdc's history"]);
        }
    }
    Ok(())
}
