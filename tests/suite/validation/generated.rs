//! Generated columns, whose values a subscriber computes for itself.

use anyhow::Result;
use pg_cdc_tests::{Agent, Server};

use super::{REPAIR, VALIDATE};
use crate::replica::Replica;
use crate::stage::{assert_mentions, publisher, server};

/// The publisher's locale is C.UTF-8, and the subscriber's as `options` say.
fn with_locale<'s>(server: &'s Server, schema: &str, options: &str) -> Result<Replica<'s>> {
    server.database("postgres").run(&format!("CREATE DATABASE subscriber TEMPLATE template0 {options}"))?;
    let replica = Replica { publisher: publisher(server, schema)?, subscriber: server.database("subscriber") };
    replica.publisher.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
    replica.publisher.subscribe("s", "p", &replica.subscriber).map(|()| replica)
}

fn generated(expression: &str) -> String {
    format!("g text GENERATED ALWAYS AS ({expression}) STORED")
}

#[test]
fn another_locale_stops_the_subscribers_own_column_until_that_has_a_collation() -> Result<()> {
    let server = server()?;
    let table = |expression| format!("CREATE TABLE t (id int PRIMARY KEY, v varchar, {});", generated(expression));
    let replica = with_locale(&server, &(table("lower(v)") + "INSERT INTO t VALUES (1, 'É')"), "LOCALE 'C'")?;
    let refusal = [r#"generated column "g" of public.t"#, "depends on the locale", "COLLATE"];
    replica.subscriber.run(&table(r#"lower(v COLLATE "POSIX")"#))?;
    assert_mentions(&replica.fail("")?, &refusal);

    replica.subscriber.run("DROP TABLE t; CREATE COLLATION unicode (locale = 'C.UTF-8')")?;
    replica.subscriber.run(&table("lower(v COLLATE public.unicode)"))?;
    replica.deliver("INSERT INTO t VALUES (2, 'Ü')")?;
    replica.deliver("INSERT INTO t VALUES (3, 'Ø')")?;
    assert_eq!(replica.subscriber.rows("SELECT g FROM t ORDER BY id")?, ["é", "ü", "ø"]);

    // So does a table that is there already, before it gets another row.
    replica.subscriber.run(&format!("ALTER TABLE t DROP g, ADD {}", generated("lower(v)")))?;
    assert_mentions(&replica.fail("INSERT INTO t VALUES (4, 'Å')")?, &refusal);
    replica
        .deliver("CALL cdc.alter_article('p', 't', columns => '{id,v}'); CALL cdc.reinitialize_subscription('s')")?;
    replica.command(0, VALIDATE).map(drop)
}

/// Each of `passing` is delivered, and each of `stopping` is not.
fn add_columns(options: &str, passing: &[&str], stopping: &[&str]) -> Result<()> {
    let server = server()?;
    let schema = r#"CREATE TABLE t (id int PRIMARY KEY, v text, c text COLLATE "C", j jsonb);
                    INSERT INTO t VALUES (1, 'Éß b', 'É', '{"k": "É"}')"#;
    let replica = with_locale(&server, schema, options)?;
    let deliver = |sql: &str| replica.publisher.run(sql).and_then(|()| Agent::once(&replica.publisher));
    deliver("")?;
    let additions =
        passing.iter().enumerate().map(|(n, expression)| format!("ADD g{n}{}", &generated(expression)[1..]));
    deliver(&format!("ALTER TABLE t {}", additions.collect::<Vec<_>>().join(", ")))?;
    for expression in stopping {
        let log = replica.fail(&format!("ALTER TABLE t ADD {}", generated(expression)))?;
        assert_mentions(&log, &["would have other values"]);
        deliver("ALTER TABLE t DROP g; CALL cdc.reinitialize_subscription('s')")?;
    }
    assert_eq!(replica.subscriber.rows("TABLE t")?, replica.publisher.rows("TABLE t")?);
    Ok(())
}

#[test]
fn only_what_no_collation_can_mend_is_stopped() -> Result<()> {
    let blind = ["md5(v) || btrim(v) || (j->>'k')", "split_part(replace(v, 'b', 'c'), ' ', 2)", "lower(c)"];
    add_columns("LOCALE 'C'", &[&blind[..], &["v ~ '^\\w'"]].concat(), &["to_tsvector('simple', c)"])?;

    add_columns("ENCODING LATIN1 LOCALE 'C'", &["left(v, 2) || 'x'"], &["md5(v)"])
}

#[test]
#[tag(Icu, "the subscriber has an ICU locale")]
fn another_locale_provider_stops_nothing() -> Result<()> {
    let icu = "LOCALE_PROVIDER icu ICU_LOCALE 'en'";
    add_columns(icu, &["to_tsvector('simple', v)", "v IN ('a', 'b')", "greatest(v, 'f')", "(v, id) < ('f', 0)"], &[])
}

#[test]
fn a_table_with_another_expression_is_refused() -> Result<()> {
    let server = server()?;
    let table = |columns, expression| format!("CREATE TABLE t ({columns}, {});", generated(expression));
    let schema = table("n int, v varchar(5)", "upper(v) || (n / 2)::text") + "INSERT INTO t VALUES (3, 'a')";
    let replica = with_locale(&server, &schema, "")?;
    replica.subscriber.run(&table("n numeric, v text", "upper(v) || (n / 2)::text"))?;
    assert_mentions(&replica.fail("")?, &["would have other values on the subscriber", "(2)::numeric"]);
    replica.subscriber.run(&format!("DROP TABLE t; {}", table("n bigint, v text", "upper(v) || (n / 2)::text")))?;
    replica.deliver("").map(drop)
}

#[test]
fn another_function_is_refused_and_validate_finds_one_that_is_replaced_later() -> Result<()> {
    let server = server()?;
    let function = |factor| format!("CREATE OR REPLACE FUNCTION f(n int) RETURNS real IMMUTABLE RETURN n * {factor};");
    let table = |kind| format!("CREATE TABLE t (id int PRIMARY KEY, g {kind} GENERATED ALWAYS AS (f(id)) STORED);");
    let replica = with_locale(&server, &(function(2) + &table("real") + "INSERT INTO t VALUES (0), (1)"), "")?;
    replica.subscriber.run(&(function(3) + &table("double precision")))?;
    assert_mentions(&replica.fail("")?, &["function public.f(integer) is not the publisher's"]);
    replica.subscriber.run(&function(2))?;
    replica.deliver("")?;

    replica.publisher.run(&function(5))?;
    assert_mentions(&replica.command(1, &["cutover", "--subscription", "s"])?, &["is not the publisher's"]);
    assert_mentions(&replica.fail("INSERT INTO t VALUES (2)")?, &["is not the publisher's"]);
    replica.deliver(&(function(2) + "DELETE FROM t WHERE id = 2"))?;

    replica.subscriber.run(&(function(3) + "UPDATE t SET id = id"))?;
    assert_mentions(&replica.command(1, VALIDATE)?, &["1 different", "changed  (id)=(1)"]);
    assert_mentions(&replica.command(1, REPAIR)?, &["still differ", "a generated column"]);
    replica.subscriber.run(&function(2))?;
    replica.command(0, REPAIR)?;
    assert_eq!(replica.subscriber.rows("SELECT g FROM t ORDER BY id")?, ["0", "2"]);

    replica.subscriber.run(&(function(3) + "ALTER TABLE t DROP g"))?;
    assert_mentions(&replica.command(0, VALIDATE)?, &["lacks generated column g"]);
    let log = replica.fail("ALTER TABLE t ADD h real GENERATED ALWAYS AS (f(id)) STORED")?;
    assert_mentions(&log, &[r#"column "h""#, "is not the publisher's"]);
    Ok(())
}
