//! Seeing replication: tracer tokens, queued commands, the status as JSON, and metrics.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::{Context, Result};
use pg_cdc_tests::{Agent, pgcdc, tool, wait_for};

use crate::replica::{Replica, ensure_articles_equal};
use crate::stage::{T, assert_error, assert_mentions, server};

#[test]
fn a_tracer_token_is_timed_at_the_end_of_each_leg() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    let db = &replica.publisher;
    let legs = "SELECT token, subscription, queue_latency > '0', subscriber_latency > '0', total_latency = queue_latency + subscriber_latency
                FROM cdc.tracer_tokens";
    db.run("CALL cdc.pause_capture()")?;
    let token = db.value("SELECT cdc.post_tracer_token('p')")?;
    assert_eq!(db.value(legs)?, format!("{token}|s|NULL|NULL|NULL"));
    db.run("CALL cdc.resume_capture()")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(db.value(legs)?, format!("{token}|s|t|NULL|NULL"));
    replica.deliver("")?;
    assert_eq!(db.value(legs)?, format!("{token}|s|t|t|t"));
    Ok(())
}

#[test]
fn queued_commands_read_as_sql_that_does_the_same() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        r#"CREATE TABLE "T" (id int PRIMARY KEY, "it's" text); CREATE TABLE keyless (a int, b text); CREATE ROLE nobody"#,
    )?;
    let db = &replica.publisher;
    db.run(r#"TRUNCATE keyless; INSERT INTO "T" VALUES (1, E'a''; \\ --\n'), (2, NULL); UPDATE "T" SET id = 3 WHERE id = 1"#)?;
    db.run(r#"DELETE FROM "T" WHERE id = 2; INSERT INTO keyless VALUES (1), (1); DELETE FROM keyless WHERE ctid = '(0,1)'; CREATE INDEX i ON keyless (a)"#)?;
    let last = db.value("SELECT cdc.wait_for_capture()")?;
    let commands = [
        r#"1|public."T"|delete"#,
        "2|public.keyless|insert",
        "3|public.keyless|insert",
        "4|public.keyless|delete",
        "5|public.keyless|schema",
    ];
    // Without event triggers, the index is reported by a transaction of its own, and its table early too.
    let (commands, earlier, pending) = if db.has_event_triggers() {
        (&commands[..], "4", "2|9")
    } else {
        (&["1|public.keyless|schema"][..], "9", "3|10")
    };
    assert_eq!(
        db.rows(&format!("SELECT seqval, destination, operation FROM cdc.browse_commands('s', from_lsn => '{last}')"))?,
        commands
    );
    assert_eq!(
        db.value(&format!("SELECT count(*) FROM cdc.browse_commands('s', to_lsn => cdc.decrement_lsn('{last}'))"))?,
        earlier
    );
    assert_eq!(replica.status("pending_transactions, pending_commands")?, pending);
    replica.subscriber.run(&db.rows("SELECT command FROM cdc.browse_commands('s')")?.join("\n"))?;
    ensure_articles_equal(db, &replica.subscriber)?;

    for source in [
        "browse_commands('s')",
        "publications",
        "articles",
        "article_status",
        "agent_history",
        "tracer_tokens",
        "post_tracer_token('p')",
        "wait_for_subscription('s')",
    ] {
        assert_error(db.error(&format!("SET ROLE nobody; SELECT * FROM cdc.{source}"))?, "42501", &["REPLICATION"]);
    }
    assert_eq!(db.value("SET ROLE nobody; SELECT count(*) FROM cdc.diagnose()")?, "0");
    assert_eq!(db.value("SET ROLE pg_monitor; SELECT leg, object FROM cdc.diagnose()")?, "subscriber|subscription s");
    Ok(())
}

#[test]
fn status_serves_people_and_programs() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    let json = |arguments: &[&str], status, path: &str| {
        let text = replica.command(status, &[&["status", "--json"], arguments].concat())?;
        replica.publisher.value(&format!("SELECT jsonb_path_query_array($json${text}$json$, '{path}')"))
    };
    assert_mentions(
        &replica.command(0, &["status", "--check"])?,
        &["log reader", "publication p", "subscription s", "All is well."],
    );
    replica.publisher.run("INSERT INTO t VALUES (1)")?;
    replica.publisher.run("SELECT cdc.wait_for_capture()")?;
    assert_eq!(json(&["--check"], 1, "$.leg_at_fault")?, r#"["subscriber"]"#);
    assert_eq!(json(&["--check", "--max-lag", "1h"], 0, "$.subscriptions.pending_commands")?, "[1]");
    assert_mentions(&replica.command(2, &["status", "--max-lag", "soon"])?, &["--max-lag"]);

    let mut watch = pgcdc()?
        .args(["status", "--watch", "--json", "-d", &replica.publisher.distributor().conninfo()])
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().context("it was piped")?).lines();
    assert_mentions(&lines.next().context("it printed nothing")??, &[r#""is_healthy":false"#]);
    replica.deliver("")?;
    assert!(lines.any(|line| line.is_ok_and(|line| line.contains(r#""is_healthy":true"#))));
    drop(lines);
    assert!(watch.wait()?.success());
    Ok(())
}

#[test]
fn metrics_pass_promtool_whatever_the_names_and_while_the_server_is_down() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, T)?;
    replica.publisher.run(r#"CALL cdc.create_subscription(E'a"\\\n} 1', 'p'); INSERT INTO t VALUES (1), (2)"#)?;
    let agent = Agent::start(&replica.publisher, &["--metrics", "127.0.0.1:0"])?;
    replica.catch_up()?;
    let scrape = || {
        let metrics = agent.metrics()?;
        let mut promtool = tool("promtool", &server)?.args(["check", "metrics"]).stdin(Stdio::piped()).spawn()?;
        promtool.stdin.take().context("it was piped")?.write_all(metrics.as_bytes())?;
        assert!(promtool.wait()?.success(), "{metrics}");
        anyhow::Ok(metrics)
    };
    assert_mentions(
        &scrape()?,
        &[
            "pgcdc_up 1",
            "pgcdc_subscription_delivered_commands_total{subscription=\"s\"} 2",
            "pgcdc_subscription_state{state=\"streaming\",subscription=\"s\"} 1",
            r#"pgcdc_subscription_agent_running{subscription="a\"\\\n} 1"} 0"#,
        ],
    );
    assert_mentions(&replica.command(0, &["status"])?, &[r#"subscription a"\\n} 1"#]);
    assert_mentions(
        &replica.command(1, &["agent", "--metrics", &agent.metrics_address()?])?,
        &["could not serve metrics"],
    );
    replica.publisher.distributor().server().stop()?;
    wait_for("the metrics to say so", || Ok(scrape()?.contains("pgcdc_up 0")))
}
