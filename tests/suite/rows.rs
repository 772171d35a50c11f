//! The subscriber's row is the one that was meant, whatever the table's key.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::stage::{BIG, Pair, T, publisher, server};

/// Runs each step after the snapshot, and finds the subscriber equal and `query` giving `expected` there.
/// That is done with the steps delivered one by one and all at once, and with and without FULL identity.
fn replicate(schema: &str, steps: &[&str], query: &str, expected: &[&str]) -> Result<()> {
    let server = server()?;
    for (capture, one_by_one) in [(true, true), (true, false), (false, true), (false, false)] {
        let pair = Pair::between(publisher(&server, schema)?, server.create_database("subscriber")?, capture)?;
        pair.deliver()?;
        for step in steps {
            pair.publisher.run(step)?;
            if one_by_one {
                pair.deliver()?;
            }
        }
        pair.deliver()?;
        assert_eq!(pair.subscriber.rows(query)?, expected);
        pair.publisher.run("CALL cdc.disable_db()")?;
        server.database("postgres").run("DROP DATABASE publisher WITH (FORCE)")?;
        server.database("postgres").run("DROP DATABASE subscriber WITH (FORCE)")?;
    }
    Ok(())
}

#[test]
fn an_unchanged_large_value_stays() -> Result<()> {
    replicate(
        &format!("{BIG} CREATE TABLE d (id int PRIMARY KEY, n int, body text); CREATE TABLE k (LIKE d)"),
        &[
            "INSERT INTO d VALUES (1, 0, big()), (3, 0, big()); INSERT INTO k TABLE d",
            "UPDATE d SET n = 1; UPDATE k SET n = 1",
            "UPDATE d SET id = 2 WHERE id = 1",
            "UPDATE d SET body = NULL WHERE id = 3; DELETE FROM k WHERE id = 3",
            "UPDATE d SET n = 2",
        ],
        "SELECT id, n, length(body) FROM d ORDER BY id",
        &["2|2|128000", "3|2|NULL"],
    )
}

#[test]
fn a_key_that_is_stored_out_of_line_finds_its_row() -> Result<()> {
    replicate(
        &format!("{BIG} CREATE TABLE d (k text PRIMARY KEY, n int); ALTER TABLE d ALTER k SET STORAGE EXTERNAL"),
        &[
            "INSERT INTO d VALUES (left(big(), 2500), 0), (right(big(), 2500), 10)",
            "UPDATE d SET n = n + 1",
            "UPDATE d SET k = k || '!' WHERE n = 1; DELETE FROM d WHERE n = 11",
        ],
        "SELECT length(k), n FROM d",
        &["2501|1"],
    )
}

#[test]
fn a_key_update_leaves_no_row_behind() -> Result<()> {
    replicate(
        T,
        &[
            "INSERT INTO t VALUES (1, 'a'), (2, 'b')",
            "UPDATE t SET id = 0 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 0;
             INSERT INTO t VALUES (9, 'x'); DELETE FROM t WHERE id = 9",
        ],
        "TABLE t ORDER BY id",
        &["1|b", "2|a"],
    )
}

#[test]
fn a_key_can_be_equal_and_spelt_differently() -> Result<()> {
    replicate(
        "CREATE EXTENSION citext; CREATE TYPE e AS ENUM ('x'); CREATE DOMAIN de AS e;
         CREATE TABLE k (n numeric, c citext, d de, b char(3), PRIMARY KEY (n, c, d, b))",
        &[
            "INSERT INTO k VALUES (1.0, 'a', 'x', 'pq')",
            "UPDATE k SET n = 1.00",
            "UPDATE k SET c = 'A'",
            "UPDATE k SET n = n",
        ],
        "TABLE k",
        &["1.00|A|x|pq "],
    )
}

#[test]
fn a_unique_index_serves_as_the_key() -> Result<()> {
    replicate(
        "CREATE TABLE u (id int PRIMARY KEY, code text NOT NULL, v int); CREATE UNIQUE INDEX by_code ON u (code) INCLUDE (v);
         ALTER TABLE u REPLICA IDENTITY USING INDEX by_code",
        &["INSERT INTO u VALUES (1, 'a', 0), (2, 'b', 0)", "UPDATE u SET id = id + 10", "UPDATE u SET code = 'c' WHERE id = 11", "DELETE FROM u WHERE code = 'b'"],
        "TABLE u",
        &["11|c|0"],
    )
}

#[test]
fn a_deferrable_key_may_be_doubled_for_a_moment() -> Result<()> {
    replicate(
        "CREATE TABLE k (id int PRIMARY KEY DEFERRABLE, v text)",
        &["INSERT INTO k VALUES (1, 'a'), (2, 'b')", "UPDATE k SET id = 3 - id"],
        "TABLE k ORDER BY id",
        &["1|b", "2|a"],
    )
}

#[test]
fn values_are_swapped_across_a_second_unique_index_and_an_exclusion_constraint() -> Result<()> {
    replicate(
        &format!(
            "{T} CREATE UNIQUE INDEX ON t (v); CREATE TABLE x (id int PRIMARY KEY, r int4range, EXCLUDE USING gist (r WITH &&) DEFERRABLE)"
        ),
        &[
            "INSERT INTO t VALUES (1, 'a'), (2, 'b'); INSERT INTO x VALUES (1, '[1,2)'), (2, '[2,3)')",
            "UPDATE t SET v = 'tmp' WHERE id = 1; UPDATE t SET v = 'a' WHERE id = 2; UPDATE t SET v = 'b' WHERE id = 1;
             UPDATE x SET r = int4range(3 - id, 4 - id)",
        ],
        "SELECT * FROM t JOIN x USING (id) ORDER BY id",
        &["1|b|[2,3)", "2|a|[1,2)"],
    )
}

#[test]
fn without_a_key_one_change_hits_one_row() -> Result<()> {
    replicate(
        "CREATE TABLE h (a int, b text)",
        &[
            "INSERT INTO h VALUES (1, NULL), (1, NULL), (1, NULL), (1, ''), (NULL, NULL)",
            "DELETE FROM h WHERE ctid = (SELECT min(ctid) FROM h)",
            "UPDATE h SET a = 2 WHERE ctid = (SELECT min(ctid) FROM h)",
            "DELETE FROM h WHERE a IS NULL",
        ],
        "TABLE h ORDER BY a, b",
        &["1|", "1|NULL", "2|NULL"],
    )
}

#[test]
fn without_a_key_rows_are_told_apart_where_equality_is_missing_or_loose() -> Result<()> {
    replicate(
        "CREATE TABLE j (a json, p point, n numeric, i interval, b box, f float8, js json[])",
        &[
            r#"INSERT INTO j VALUES ('{"k":1, "k":2}', '(0,0)', 1.0, '1 day', '(1,4),(0,0)', 0, '{1}')"#,
            "INSERT INTO j SELECT a, p, 1.00, i, b, f, js FROM j",
            "INSERT INTO j SELECT a, p, n, '24 hours', b, f, js FROM j",
            "INSERT INTO j SELECT a, p, n, i, '(2,2),(0,0)', f, js FROM j",
            "INSERT INTO j SELECT a, p, n, i, b, '-0', js FROM j",
            "DELETE FROM j WHERE scale(n) = 2 OR i::text <> '1 day' OR width(b) = 2 OR f::text = '-0'",
        ],
        "SELECT a, n, i, b, f FROM j",
        &[r#"{"k":1, "k":2}|1.0|1 day|(1,4),(0,0)|0"#],
    )
}

#[test]
fn identity_and_generated_columns_take_the_publishers_values() -> Result<()> {
    replicate(
        &format!(
            "{BIG} CREATE TABLE g (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, a int,
                                   b int GENERATED ALWAYS AS (a * 2) STORED, body text);
             CREATE TABLE beside (id int PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, a int);
             CREATE TABLE alone (n int GENERATED ALWAYS AS IDENTITY)"
        ),
        &[
            "INSERT INTO g (a, body) VALUES (1, big()); INSERT INTO beside (id) VALUES (1); INSERT INTO alone DEFAULT VALUES",
            "UPDATE g SET a = 2; UPDATE beside SET a = 2",
            "UPDATE g SET id = DEFAULT; UPDATE beside SET n = DEFAULT; UPDATE alone SET n = DEFAULT",
        ],
        "SELECT id, a, b, length(body) FROM g",
        &["2|2|4|128000"],
    )
}

#[test]
fn related_tables_are_truncated_together_at_their_place() -> Result<()> {
    replicate(
        &format!("{T} CREATE TABLE c (id int PRIMARY KEY, t_id int REFERENCES t)"),
        &[
            "INSERT INTO t VALUES (0, 'z'); INSERT INTO c VALUES (1, 0)",
            "INSERT INTO t VALUES (1, 'a'); TRUNCATE t RESTART IDENTITY CASCADE; INSERT INTO t VALUES (2, 'b')",
        ],
        "TABLE t",
        &["2|b"],
    )
}

#[test]
fn any_name_stays_a_name() -> Result<()> {
    replicate(
        r#"CREATE SCHEMA "S; $$"; CREATE TYPE "S; $$"."e'" AS ENUM ('it''s \');
           CREATE TABLE "S; $$"."A.b""c $function$" ("select" serial PRIMARY KEY, "x'$1 %s \" "S; $$"."e'", lsn int);
           CREATE TABLE found (place int, is_same int GENERATED ALWAYS AS IDENTITY)"#,
        &[
            r#"INSERT INTO "S; $$"."A.b""c $function$" SELECT g, 'it''s \' FROM generate_series(1, 50) g"#,
            r#"UPDATE "S; $$"."A.b""c $function$" SET lsn = 1; DELETE FROM "S; $$"."A.b""c $function$" WHERE "select" > 1"#,
            "INSERT INTO found VALUES (1); UPDATE found SET place = 2; UPDATE found SET is_same = DEFAULT",
        ],
        r#"TABLE "S; $$"."A.b""c $function$""#,
        &[r"1|it's \|1"],
    )
}

#[test]
fn a_subscribers_triggers_and_foreign_keys_do_not_act_a_second_time() -> Result<()> {
    let schema = format!(
        "{T} CREATE TABLE c (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE CASCADE);
         CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.v := NEW.v || '!'; RETURN NEW; END $$;
         CREATE TRIGGER shout BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION shout();"
    );
    let server = server()?;
    let pair = Pair::new(&server, &format!("{schema} INSERT INTO t VALUES (0, 'copied')"))?;
    pair.subscriber.run(&schema)?;
    Agent::once(&pair.publisher)?;
    pair.publisher.run(
        "INSERT INTO t VALUES (1, 'parent'); INSERT INTO c VALUES (1, 1); DELETE FROM t WHERE id = 1;
         INSERT INTO t SELECT g, 'streamed' FROM generate_series(2, 100) g",
    )?;
    pair.deliver()?;
    assert_eq!(pair.subscriber.rows("SELECT DISTINCT v FROM t ORDER BY v")?, ["copied!", "streamed!"]);
    Ok(())
}
