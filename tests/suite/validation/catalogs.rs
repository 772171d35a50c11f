//! `pgcdc cutover`'s list of what stays behind, with pg_dump as the oracle.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use pg_cdc_tests::Database;

use super::CHECK;
use crate::dump::{load, pg_dump};
use crate::replica::Replica;
use crate::stage::server;

const SCHEMA: &str = include_str!("catalogs.sql");

/// What the list holds, each as `state kind name`.
fn listed(replica: &Replica) -> Result<BTreeSet<String>> {
    let report: serde_json::Value = serde_json::from_str(&replica.command(0, &[CHECK, &["--json"]].concat())?)?;
    let line =
        |entry: &serde_json::Value| ["state", "kind", "name"].map(|key| entry[key].as_str().unwrap_or("?")).join(" ");
    Ok(report["unpublished"].as_array().context("there is no list")?.iter().map(line).collect())
}

/// The users' part of a database's DDL, without what capture has changed.
fn dump(database: &Database) -> Result<String> {
    let text = pg_dump(database, &["--schema-only", "--no-publications", "-N", "cdc|cdc_internal|pgcdc"])?;
    let is_ours =
        |entry: &&str| entry.lines().next().is_some_and(|head| head.contains("pg_cdc") || head.contains("remove_pg"));
    let entries: Vec<_> = text.split("\n-- Name: ").filter(|entry| !is_ours(entry)).collect();
    let text = entries.join("\n-- Name: ");
    Ok(text.lines().filter(|line| !line.ends_with("REPLICA IDENTITY FULL;")).collect::<Vec<_>>().join("\n"))
}

/// Each of a dump's entries, as its heading and its statements.
fn entries(dump: &str) -> BTreeSet<(&str, Vec<&str>)> {
    let entries = dump.split("\n-- Name: ").skip(1).filter_map(|entry| entry.split_once('\n'));
    let is_statement = |line: &&str| !line.is_empty() && !["--", "SET ", "\\"].iter().any(|it| line.starts_with(it));
    entries.map(|(heading, rest)| (heading, rest.lines().filter(is_statement).collect())).collect()
}

/// Whether a line of the list has a kind and a name that fit a dump's heading.
fn names(line: &str, heading: &str) -> bool {
    let (name, rest) = heading.split_once("; Type: ").unwrap_or_default();
    let kinds: &[&str] = match rest.split(';').next().unwrap_or_default() {
        "ACL" | "DEFAULT ACL" => &["grants"],
        "CONSTRAINT" => &["key"],
        "CHECK CONSTRAINT" => &["check"],
        "FK CONSTRAINT" => &["foreign key"],
        "INDEX ATTACH" | "TABLE ATTACH" => return true,
        "TABLE" => &["table", "partitioning", "options", "check", "default", "column"],
        "DOMAIN" => &["type", "check"],
        "SEQUENCE OWNED BY" => &["sequence"],
        other => &[&other.to_lowercase()],
    };
    let word = name.split('(').next().and_then(|name| name.rsplit([' ', '.']).next()).unwrap_or_default();
    let word = word.to_lowercase().replace('"', "");
    let line = line.to_lowercase().replace('-', " ");
    kinds.iter().any(|kind| line.contains(kind)) && line.split(|c| " .(\"".contains(c)).any(|it| it == word)
}

#[test]
fn the_list_names_all_that_pg_dump_finds_only_on_the_publisher() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, SCHEMA)?;
    let list = listed(&replica)?;
    let (ours, theirs) = (dump(&replica.publisher)?, dump(&replica.subscriber)?);
    let (ours, theirs) = (entries(&ours), entries(&theirs));
    let lacking: Vec<_> = ours.difference(&theirs).map(|(heading, _)| *heading).collect();
    // The first three come with an object that is listed. The last has arrived, and is only printed otherwise there.
    let is_due =
        |heading: &str| !["ev1_pkey", "EXTENSION citext", "kept b", "t_by_state"].iter().any(|it| heading.contains(it));
    let unnamed = lacking.iter().filter(|heading| is_due(heading) && !list.iter().any(|line| names(line, heading)));
    assert_eq!(unnamed.collect::<Vec<_>>(), [] as [&&str; 0], "{list:#?}");
    assert!(lacking.len() > 30, "{lacking:#?}");

    for line in ["missing row security of public.t", "missing view public.open", "missing extension citext"] {
        assert!(list.contains(line), "{line} is not in {list:#?}");
    }
    let arrived = ["t_pkey", "t_by_state", "t_state_check", "mood", "public.plain", "t_id_seq", "ev1_own"];
    assert!(!list.iter().any(|line| arrived.iter().any(|name| line.contains(name))), "{list:#?}");
    Ok(())
}

#[test]
fn the_list_is_empty_for_a_restored_dump_and_names_what_is_then_changed() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(&server, SCHEMA, "CALL cdc.create_publication('p', schemas => '{public}')")?;
    load(&replica.subscriber, &dump(&replica.publisher)?)?;
    replica.subscriber.run("REFRESH MATERIALIZED VIEW totals")?;
    replica.deliver("")?;
    assert_eq!(listed(&replica)?, BTreeSet::new());

    replica
        .publisher
        .run("INSERT INTO aside.kept VALUES (1); SELECT lo_create(0); ALTER DATABASE publisher SET work_mem = '9MB'")?;
    replica.subscriber.run(
        "ALTER POLICY own ON t USING (true); ALTER TABLE t FORCE ROW LEVEL SECURITY, DISABLE TRIGGER stamp;
         CREATE OR REPLACE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN n * 3;
         GRANT EXECUTE ON FUNCTION secret TO PUBLIC;
         ALTER TABLE plain ALTER note DROP NOT NULL, OWNER TO pg_monitor; REFRESH MATERIALIZED VIEW totals WITH NO DATA;
         ALTER TYPE mood RENAME VALUE 'sad' TO 'low'; ALTER TABLE aside.kept DROP a, ADD a int;
         CREATE INDEX mine ON t (n); CREATE VIEW mine_too AS SELECT 1",
    )?;
    let expected = [
        "different column order of aside.kept",
        "different column public.plain.note",
        "different function public.twice(integer)",
        "different grants on function public.secret()",
        "different materialized view public.totals",
        "different owner of sequence public.plain_id_seq",
        "different owner of table public.plain",
        "different policy own on public.t",
        "different row security of public.t",
        "different trigger stamp on public.t",
        "different type public.mood",
        "missing setting work_mem",
        "unchecked large objects (1)",
        "unchecked rows of aside.kept",
    ];
    assert_eq!(listed(&replica)?, expected.map(String::from).into());
    Ok(())
}

#[test]
fn an_article_is_compared_with_its_destination() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        r#"CREATE TABLE "Parent" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n serial UNIQUE, secret text);
           CREATE TABLE kid (id int PRIMARY KEY REFERENCES "Parent"); CREATE INDEX ON "Parent" (n, id)"#,
        r#"CALL cdc.create_publication('p'); CALL cdc.add_article('p', '"Parent"', 'other."Co""py"', '{id,n}');
           CALL cdc.add_article('p', 'kid', where_clause => 'id > 0')"#,
    )?;
    replica.deliver("")?;
    let expected = [
        r#"missing column public."Parent".secret"#,
        r#"missing owning column of public."Parent_n_seq""#,
        "unchecked rows of public.kid outside (id > 0)",
    ];
    assert_eq!(listed(&replica)?, expected.map(String::from).into());
    Ok(())
}
