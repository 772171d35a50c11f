//! Delta tables as a subscriber. They are read back by `pgcdc copy`, which has delta_kernel do that, and by other engines.

mod faults;
mod peers;
mod upkeep;
mod values;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, Program, Server, pgcdc, python};
use serde_json::Value;
use tempfile::TempDir;

use crate::replica::{PUBLISH_SCHEMA, command, published_rows, steer};
use crate::stage::{BIG, COPIED, T, assert_error, assert_mentions, assert_omits, publisher, server};

tag_module!(NotOrdered, "a lake has one way of applying");

/// Publication `p`, and a subscription that is a folder.
pub struct Lake<'s> {
    pub db: Database<'s>,
    folder: TempDir,
}

impl<'s> Lake<'s> {
    /// `options` follow those of `create_subscription`. No snapshot is taken yet.
    pub fn subscribe(db: &Database<'s>, name: &str, options: &str) -> Result<Self> {
        let folder = TempDir::with_prefix("a lake ")?;
        let path = folder.path().display();
        db.run(&format!("CALL cdc.create_subscription('{name}', 'p', '{path}', format => 'delta' {options})"))?;
        Ok(Self { db: db.clone(), folder })
    }

    /// All of schema `public` is published as subscription `s`, and has been copied.
    fn of_schema(server: &'s Server, schema: &str) -> Result<Self> {
        let db = publisher(server, schema)?;
        db.run(PUBLISH_SCHEMA)?;
        let lake = Self::subscribe(&db, "s", "")?;
        lake.deliver("").map(|_| lake)
    }

    fn path(&self, table: &str) -> PathBuf {
        self.folder.path().join(table.replacen('.', "/", 1))
    }

    /// Runs `sql` and then the agent, checks that the tables are equal, and returns what the agent logged.
    fn deliver(&self, sql: &str) -> Result<String> {
        self.db.step(sql)?;
        let log = Agent::once(&self.db)?;
        ensure!(self.ensure_equal()? > 0, "there is no article");
        Ok(log)
    }

    /// Returns how many articles there are.
    pub fn ensure_equal(&self) -> Result<usize> {
        let (articles, mut session) = (published_rows(&self.db)?, self.db.session_without_relay()?);
        for (rows, destination) in &articles {
            session.run(&format!("CREATE SCHEMA back; CREATE UNLOGGED TABLE back.t AS {rows} WITH NO DATA"))?;
            let mut copy = pgcdc()?;
            copy.args([
                "copy",
                "--from-format",
                "delta",
                "--into",
                "back.t",
                "--mode",
                "append",
                "--to",
                &self.db.conninfo(),
            ]);
            copy.arg("--from").arg(self.path(&destination.replace('"', ""))).succeed()?;
            let (expected, found) = (session.digest(&format!("({rows})"))?, session.digest("back.t")?);
            ensure!(found == expected, "{rows} is {expected}, and {destination} is {found}");
            session.run("DROP SCHEMA back CASCADE")?;
        }
        Ok(articles.len())
    }

    /// Runs a function of `peers.py` on a table.
    fn peer(&self, function: &str, table: &str, arguments: &[&str]) -> Result<String> {
        Ok(python("peers.py")?.arg(function).arg(self.path(table)).args(arguments).succeed()?.trim_end().into())
    }

    /// The names in a table's folder, or in one below it, that end so.
    fn files(&self, folder: &str, ending: &str) -> Result<Vec<String>> {
        let names =
            std::fs::read_dir(self.path(folder))?.map(|file| Ok(file?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.retain(|name| name.ends_with(ending));
        names.sort();
        Ok(names)
    }

    /// The actions of this kind in a table's last commit.
    fn actions(&self, table: &str, kind: &str) -> Result<Vec<Value>> {
        let log = format!("{table}/_delta_log");
        let last = std::fs::read_to_string(self.path(&log).join(self.files(&log, ".json")?.pop().unwrap()))?;
        let actions = last.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        Ok(actions.iter().filter_map(|action| action.get(kind).cloned()).collect())
    }

    fn validate(&self, status: i32, more: &[&str]) -> Result<String> {
        command(&self.db, status, &[&["validate", "--subscription", "s"], more].concat())
    }
}

#[test]
#[tag(MainPath, "it is the one check of this kind of subscriber")]
fn a_table_holds_the_publishers_rows() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(
        &server,
        &format!(
            "{BIG} CREATE TABLE t (id int PRIMARY KEY, n int, v text); INSERT INTO t SELECT g, 0, g FROM generate_series(1, 3000) g;
             CREATE TABLE bag (a int, b text); INSERT INTO bag VALUES (1, 'x'), (1, 'x'), (1, 'x'), (NULL, NULL), (2, NULL)"
        ),
    )?;
    let first = lake.files("public.t", ".parquet")?;
    let log = lake.deliver(
        "UPDATE t SET v = big() WHERE id = 7; DELETE FROM t WHERE id % 1000 = 0; UPDATE t SET id = -id WHERE id = 8;
         DELETE FROM bag WHERE ctid = (SELECT min(ctid) FROM bag WHERE a = 1); UPDATE bag SET b = 'y' WHERE b IS NULL",
    )?;
    assert_omits(&log, "delivered", COPIED);
    assert_omits(&log, "delivered", "path=");
    // The first file stays, with a deletion vector, and the position is in the same commit.
    let added = lake.actions("public.t", "add")?;
    assert_eq!((&added[0]["path"], &added[0]["deletionVector"]["cardinality"]), (&first[0].as_str().into(), &5.into()));
    let position = lake.db.value("SELECT applied_lsn - '0/0' FROM cdc.subscription_status")?;
    assert_eq!(lake.actions("public.t", "txn")?[0]["version"].to_string(), position);

    lake.deliver("UPDATE t SET n = 1, id = 9000 WHERE id = 7; INSERT INTO t VALUES (7); DELETE FROM bag WHERE a = 1")?;
    let sums = "SELECT count(*), sum(id), sum(n), max(length(v)) FROM t";
    assert_eq!(lake.peer("query", "public.t", &[sums])?, format!("[({})]", lake.db.rows(sums)?[0].replace('|', ", ")));
    assert_mentions(&lake.validate(0, &[])?, &["All 3000 rows of 2 tables are equal"]);
    lake.deliver("UPDATE t SET n = 2 WHERE id < 5; TRUNCATE t, bag; INSERT INTO t VALUES (1)").map(drop)
}

#[test]
#[tag(NotLimited, "without event triggers, more changes take a copy")]
fn schema_changes_follow() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(
        &server,
        "CREATE TABLE t (id int PRIMARY KEY, v varchar(3)); INSERT INTO t VALUES (1, 'a'), (2, 'b'); CREATE TABLE u (LIKE t);
         CREATE TABLE parts (id int) PARTITION BY LIST (id); CREATE SCHEMA away; CREATE TABLE away.one PARTITION OF parts FOR VALUES IN (1);
         INSERT INTO parts VALUES (1)",
    )?;
    for in_place in [
        "ALTER TABLE t ADD at timestamp; INSERT INTO t VALUES (3, 'c', now())",
        "UPDATE t SET v = 'x' WHERE id = 1; ALTER TABLE t ADD \"Order ID\" int, ALTER v TYPE text; UPDATE t SET \"Order ID\" = 5",
        "CREATE INDEX ON t (v); CREATE TABLE new (id int); INSERT INTO new VALUES (1)",
    ] {
        assert_omits(&lake.deliver(in_place)?, "delivered", COPIED);
    }
    assert_eq!(lake.peer("query", "public.t", &["SELECT sum(\"Order ID\"), count(at) FROM t"])?, "[(15, 1)]");
    for anew in [
        "ALTER TABLE t ADD n int DEFAULT 7",
        "ALTER TABLE t ALTER id TYPE bigint",
        "ALTER TABLE t RENAME v TO w; ALTER TABLE t DROP \"Order ID\"",
        "DROP TABLE away.one",
        "BEGIN; ALTER TABLE t RENAME TO swap; ALTER TABLE u RENAME TO t; ALTER TABLE swap RENAME TO u; COMMIT",
        "ALTER TABLE u RENAME TO later",
    ] {
        assert_mentions(&lake.deliver(anew)?, &[COPIED]);
    }
    assert_eq!(lake.peer("query", "public.u", &["SELECT count(*) FROM t"])?, "[(0,)]");
    lake.deliver("DROP TABLE later")?;
    assert_eq!(lake.peer("query", "public.later", &["SELECT count(*) FROM t"])?, "[(3,)]");
    Ok(())
}

#[test]
fn it_replaces_no_rows_but_its_own_unless_told_to() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    let again = format!("CALL cdc.create_subscription('other', 'p', '{}', format => 'delta')", lake.path("").display());
    let once = |name, status| command(&lake.db, status, &["agent", "--once", "--subscription", name]);
    lake.db.run(&again)?;
    assert_mentions(&once("other", 1)?, &["has rows, or another subscription", "if_not_empty"]);
    lake.db.run("CALL cdc.alter_subscription('other', if_not_empty => 'truncate'); INSERT INTO t VALUES (2)")?;
    once("s", 0).and_then(|_| once("other", 0))?;
    lake.db.run("INSERT INTO t VALUES (3)")?;
    assert_mentions(&once("s", 1)?, &["removed or replaced"]);
    lake.deliver("CALL cdc.drop_subscription('s')")?;

    std::fs::remove_dir_all(lake.path("public.t"))?;
    lake.db.run("INSERT INTO t VALUES (4)")?;
    let copy_again = "CALL cdc.reinitialize_subscription('other', article => '\"public\".\"t\"')";
    assert_mentions(&once("other", 1)?, &["removed or replaced", copy_again]);
    std::fs::create_dir_all(lake.path("public.t"))?;
    std::fs::write(lake.path("public.t/theirs.parquet"), "")?;
    lake.db.run(copy_again)?;
    assert_mentions(&once("other", 1)?, &["has files, and is not a Delta table"]);
    std::fs::remove_file(lake.path("public.t/theirs.parquet"))?;
    lake.deliver("CALL cdc.resume_subscription('other')").map(drop)
}

#[test]
fn a_lost_journal_takes_a_new_snapshot() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(&server, T)?;
    lake.deliver("INSERT INTO t VALUES (1)")?;
    std::fs::remove_dir_all(lake.path("_pgcdc"))?;
    lake.db.run("INSERT INTO t VALUES (2)")?;
    assert_mentions(&command(&lake.db, 1, &["agent", "--once"])?, &["has no record of it"]);
    lake.deliver("CALL cdc.reinitialize_subscription('s')")?;
    lake.deliver("INSERT INTO t VALUES (3)").map(drop)
}

#[test]
#[tag(NotLimited, "without event triggers, a table joins with a copy")]
fn a_table_that_comes_or_goes_in_trouble_does_no_harm() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(&server, "CREATE TABLE t (id int PRIMARY KEY, n numeric); INSERT INTO t VALUES (1, 1)")?;
    lake.deliver("CREATE TABLE late (); ALTER TABLE late ADD id int; UPDATE t SET n = 1 / 3.0; DROP TABLE t")?;
    assert_eq!(lake.peer("query", "public.t", &["SELECT id FROM t"])?, "[(1,)]");
    lake.db.run("CREATE TABLE days (day date); INSERT INTO days VALUES ('infinity')")?;
    command(&lake.db, 1, &["agent", "--once"])?;
    lake.db.run("UPDATE days SET day = now()")?;
    lake.deliver("CALL cdc.reinitialize_subscription('s', article => 'days')").map(drop)
}

#[test]
fn validation_names_the_rows_that_differ_and_repairs_them() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(&server, &format!("{T} INSERT INTO t SELECT g, g FROM generate_series(1, 2000) g"))?;
    lake.deliver("UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (0)")?;
    // The commit loses its rows, and keeps its position.
    let commit = lake.path("public.t/_delta_log/00000000000000000001.json");
    let lines = std::fs::read_to_string(&commit)?;
    std::fs::write(commit, lines.lines().filter(|line| line.contains("appId")).collect::<Vec<_>>().join("\n"))?;
    assert_mentions(
        &lake.validate(1, &[])?,
        &["changed  (id)=(1)", "extra    (id)=(2)", "missing  (id)=(0)", "3 rows differ"],
    );
    assert_mentions(&lake.validate(0, &["--repair"])?, &["Repaired 3 rows of public.t"]);
    lake.ensure_equal().map(drop)
}

#[test]
#[tag(NotRemote, "it looks at the publisher's catalog as soon as a call returns")]
fn its_options_are_checked_and_its_cost_ends_with_it() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(&server, T)?;
    for (arguments, words) in [
        ("'lake', format => 'delta'", "absolute path"),
        ("'https://a.blob.core.windows.net/lake?sig=x', format => 'delta'", "no secret"),
        ("'s3://key:secret@lake', format => 'delta'", "no secret"),
        ("'/lake', format => 'iceberg'", "delta"),
        ("'/lake', format => 'delta', snapshot => false", "need a snapshot"),
        ("'/lake', format => 'delta', read_only => true", "read-only"),
        ("'/lake', format => 'delta', string_columns => '{total}'", "public.orders.total"),
        ("'dbname=x', commit_interval => '1 s'", "only for Delta"),
    ] {
        assert_error(
            lake.db.error(&format!("CALL cdc.create_subscription('x', 'p', {arguments})"))?,
            "22023",
            &[words],
        );
    }
    assert_mentions(&command(&lake.db, 1, &["cutover", "--subscription", "s"])?, &["not a PostgreSQL database"]);
    let identity = "SELECT relreplident FROM pg_class WHERE relname = 't'";
    assert_eq!(lake.db.value(identity)?, "f");
    lake.db.run("CALL cdc.drop_subscription('s')")?;
    assert_eq!(lake.db.value(identity)?, "d");
    Ok(())
}

#[test]
fn it_is_paused_and_watched_as_a_database_is() -> Result<()> {
    let server = server()?;
    let lake = Lake::of_schema(&server, T)?;
    steer(&lake.db).and_then(|()| lake.ensure_equal()).map(drop)
}
