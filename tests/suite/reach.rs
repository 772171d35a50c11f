//! A command is followed in every table that it reaches, and looks at no other.

use anyhow::Result;
use pg_cdc_tests::Server;

use crate::replica::{Replica, follow};
use crate::stage::{T, server};

#[test]
#[tag(NotRemote, "it counts the calls of the extension's functions")]
fn a_command_describes_only_the_tables_that_it_reaches() -> Result<()> {
    let server = Server::builder().set("track_functions", "all").start()?;
    let schema = format!(
        "{T} CREATE TYPE used AS ENUM ('a'); CREATE TYPE unused AS ENUM ('a'); CREATE SCHEMA empty;
         CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER touch AFTER UPDATE ON t EXECUTE FUNCTION touch();
         CREATE DOMAIN over_it AS used[]; CREATE TABLE u (id int REFERENCES t, v over_it);
         CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
         CREATE TABLE one PARTITION OF parted FOR VALUES IN (1)"
    );
    let replica = Replica::of_schema(&server, &schema)?;
    let calls = |function: &str, ddl: &str| {
        let count =
            format!("SELECT coalesce(sum(calls), 0) FROM pg_stat_xact_user_functions WHERE funcname = '{function}'");
        replica.publisher.value(&format!("{ddl}; {count}"))
    };
    for (ddl, tables) in [
        ("ALTER TYPE unused ADD VALUE 'b'", "0"),
        ("DROP SCHEMA empty", "0"),
        ("CREATE OR REPLACE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'", "0"),
        ("COMMENT ON SCHEMA public IS 'ours'", "0"),
        ("ALTER TYPE used ADD VALUE 'b'", "1"),
        ("ALTER TABLE t ADD w int", "1"),
        ("ALTER SCHEMA public RENAME TO shop", "3"),
    ] {
        assert_eq!(calls("is_outdated", ddl)?, tables, "{ddl}");
    }
    assert_eq!(
        calls("follow_ddl", "CREATE TEMP TABLE scratch (id serial PRIMARY KEY, v text); DROP TABLE scratch")?,
        "0"
    );
    assert_eq!(calls("follow_ddl", "CREATE TABLE shop.lasting (id int); DROP TABLE shop.lasting")?, "2");
    replica.deliver("INSERT INTO shop.u VALUES (NULL, '{b}')").map(drop)
}

#[test]
fn a_drop_reaches_the_tables_of_a_domain_that_it_takes_a_check_from() -> Result<()> {
    let schema = "CREATE EXTENSION fuzzystrmatch; CREATE DOMAIN word AS text CHECK (soundex(VALUE) = 'A000');
                  CREATE TABLE t (id int PRIMARY KEY, v word)";
    let steps = ["DROP EXTENSION fuzzystrmatch CASCADE", "INSERT INTO t VALUES (1, 'other')"];
    follow(
        &server()?,
        schema,
        &steps,
        0,
        ("SELECT count(*) FROM pg_constraint WHERE contypid = 'word'::regtype", &["0"]),
    )
}

#[test]
fn a_table_that_leaves_a_published_schema_leaves_its_partitions_published() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE SCHEMA other; CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
         CREATE TABLE one PARTITION OF parted FOR VALUES IN (1)",
    )?;
    replica.publisher.run("ALTER TABLE parted SET SCHEMA other")?;
    replica.deliver("INSERT INTO other.parted VALUES (1)")?;
    assert_eq!(replica.subscriber.rows("TABLE one")?, ["1"]);
    Ok(())
}

#[test]
fn a_partition_in_a_published_schema_is_an_article_unless_its_table_is() -> Result<()> {
    let server = server()?;
    let Replica { publisher: db, .. } = Replica::of_schema(
        &server,
        "CREATE SCHEMA other; CREATE TABLE other.parted (id int PRIMARY KEY) PARTITION BY LIST (id);
         CREATE TABLE one PARTITION OF other.parted FOR VALUES IN (1)",
    )?;
    for (call, article) in [("add_article", "other.parted"), ("drop_article", "one")] {
        db.run(&format!("CALL cdc.{call}('p', 'other.parted')"))?;
        assert_eq!(db.rows("SELECT source FROM cdc.articles")?, [article]);
    }
    Ok(())
}

#[test]
#[tag(NotLimited, "that role may not make an event trigger")]
fn a_table_joins_its_schema_whatever_runs_inside_its_command() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF parted DEFAULT;
         CREATE FUNCTION rows() RETURNS SETOF int LANGUAGE plpgsql AS
             'BEGIN CREATE TEMP TABLE w AS SELECT 1; RETURN QUERY TABLE w; END';
         CREATE FUNCTION grant_all() RETURNS event_trigger LANGUAGE plpgsql AS
             'BEGIN GRANT USAGE ON SCHEMA public TO PUBLIC; END'",
    )?;
    let db = &replica.publisher;
    db.run("CREATE TABLE report AS SELECT * FROM rows()")?;
    assert_eq!(db.value("SELECT count(*) FROM cdc.articles")?, "2");
    db.run("EXPLAIN ANALYZE CREATE TABLE explained AS SELECT 1 AS i; CREATE TABLE later (i int)")?;
    db.run("CREATE EVENT TRIGGER a_first ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION grant_all()")?;
    db.run("ALTER TABLE parted DETACH PARTITION one")?;
    db.distributor().wait_until("SELECT count(*) = 5 FROM cdc.articles")?;
    replica.deliver("INSERT INTO one VALUES (1)").map(drop)
}
