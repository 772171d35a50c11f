//! Who gets what from the monitor, and what it says to a bad request.

use std::process::Command;

use anyhow::Result;
use pg_cdc_tests::{Monitor, Program, Server, http_client, pgcdc};
use serde_json::Value;

use super::PAGES;
use crate::stage::{Pair, T, assert_mentions, assert_omits, publisher, server};

const ACTIONS: [&str; 9] =
    ["pause", "resume", "overwrite", "keep", "skip", "reinitialize", "validate", "trace", "undo"];

/// A pair whose subscription has stopped at an insert, because `obstacle` has run on its subscriber.
fn stopped_by<'s>(server: &'s Server, obstacle: &str) -> Result<Pair<'s>> {
    let pair = Pair::new(server, T)?;
    pair.deliver()?;
    pair.subscriber.run(obstacle)?;
    pair.publisher.run("INSERT INTO t VALUES (1)")?;
    pair.fail().map(|_| pair)
}

#[test]
fn nothing_is_told_or_done_without_the_token() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let mut monitor = Monitor::start(&pair.publisher, &[])?;
    assert_ne!(monitor.token, Monitor::start(&pair.publisher, &[])?.token);
    let printed = pgcdc()?.args(["status", "--json", "-d", &pair.publisher.distributor().conninfo()]).succeed()?;
    let (served, printed): (_, Value) = (monitor.json("status")?, serde_json::from_str(&printed)?);
    assert_eq!(served["subscriptions"][0]["format"], "postgres");
    assert_eq!((&served["subscriptions"], &served["is_healthy"]), (&printed["subscriptions"], &printed["is_healthy"]));
    let by_address = http_client().get(format!("{}/api/status?token={}", monitor.origin, monitor.token)).call()?;
    assert_eq!(by_address.status(), 200);
    assert_mentions(
        by_address.headers()["content-security-policy"].to_str()?,
        &["default-src 'self'", "frame-ancestors 'none'"],
    );

    for token in [String::new(), monitor.token[1..].into(), "0".repeat(monitor.token.len())] {
        monitor.token = token;
        for page in PAGES.into_iter().chain(["/api/status", "/api/history", "/api/", "/nowhere"]) {
            let (status, text) = monitor.get(page)?;
            assert_eq!(status, 401, "{page}");
            assert_omits(&text, "token", "publisher");
        }
        for action in ACTIONS {
            assert_eq!(monitor.post(action, &[("name", "s"), ("lsn", "0/1")])?.0, 401);
        }
    }
    assert_eq!(pair.status("state")?, "new");
    Ok(())
}

#[test]
fn read_only_offers_and_takes_no_action() -> Result<()> {
    let server = server()?;
    let pair = stopped_by(&server, "INSERT INTO t VALUES (1)")?;
    let (monitor, lsn) = (Monitor::start(&pair.publisher, &["--read-only"])?, pair.status("error_lsn")?);
    for page in
        PAGES.into_iter().chain([&*format!("/transaction?lsn={lsn}"), &format!("/transaction?lsn={lsn}&undo=true")])
    {
        let (_, text) = monitor.get(page)?;
        ["method=\"post\"", "href=\"/repair", "Undo…"]
            .into_iter()
            .for_each(|offer| assert_omits(&text, "read-only", offer));
    }
    for action in ACTIONS {
        let (status, text) = monitor.post(action, &[("name", "s"), ("lsn", &lsn)])?;
        assert_eq!((status, text.contains("read-only")), (403, true), "{action}");
    }
    assert_eq!(pair.status("state")?, "stopped");
    Ok(())
}

#[test]
#[tag(NotRemote, "its role is the publisher's")]
fn it_has_only_the_rights_of_its_role() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, "CREATE TABLE open (v text); CREATE TABLE closed (v text); CREATE ROLE clerk LOGIN")?;
    let db = &pair.publisher;
    db.run("GRANT SELECT ON open TO clerk; INSERT INTO open VALUES ('plain'); INSERT INTO closed VALUES ('secret')")?;
    db.run("SELECT cdc.set_context('\"secret\"'); INSERT INTO closed VALUES ('secret')")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let [shared, hidden] = ["min", "max"].map(|end| db.value(&format!("SELECT {end}(lsn) FROM cdc.audit()")));
    let (shared, monitor) = (shared?, Monitor::start(db, &["-d", &format!("{} user=clerk", db.conninfo())])?);

    assert_mentions(&monitor.get("/")?.1, &["Capture is well", "Only superusers and REPLICATION roles"]);
    for page in ["/history", "/api/history", &format!("/transaction?lsn={shared}")] {
        ["secret", "closed"]
            .into_iter()
            .try_for_each(|word| monitor.get(page).map(|it| assert_omits(&it.1, "plain", word)))?;
    }
    assert_eq!(monitor.get(&format!("/transaction?lsn={}", hidden?))?.0, 404);
    assert_eq!(monitor.get("/history?table=closed")?.0, 404);
    for page in ["/api/status", "/subscription?name=s", "/pending?name=s"] {
        assert_eq!(monitor.get(page)?.0, 403, "{page}");
    }
    for action in ACTIONS {
        assert_eq!(monitor.post(action, &[("name", "s"), ("lsn", &shared)])?.0, 403, "{action}");
    }
    Ok(())
}

#[test]
fn only_the_transaction_that_was_shown_is_forced_or_skipped() -> Result<()> {
    let server = server()?;
    let pair = stopped_by(&server, "INSERT INTO t VALUES (1)")?;
    let monitor = Monitor::start(&pair.publisher, &[])?;
    for action in ["overwrite", "skip"] {
        let (status, text) = monitor.post(action, &[("name", "s"), ("lsn", "0/1")])?;
        assert!((400..500).contains(&status), "{text}");
        assert_mentions(&text, &["stopped at transaction", "0/1"]);
    }
    assert_eq!(pair.status("state")?, "stopped");
    Ok(())
}

#[test]
fn overwriting_is_not_offered_where_it_cannot_help() -> Result<()> {
    let server = server()?;
    let pair = stopped_by(&server, "ALTER TABLE t ADD CHECK (id > 1)")?;
    pair.publisher.run("CALL cdc.pause_subscription('s')")?;
    let monitor = Monitor::start(&pair.publisher, &[])?;
    assert_omits(&monitor.get("/subscription?name=s")?.1, "Skip…", "Overwrite…");
    assert_omits(&monitor.get("/repair?name=s&by=overwrite")?.1, "would not help", "<form");
    Ok(())
}

#[test]
fn a_bad_request_is_told_its_cause() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{T}; CREATE TABLE pairs (a int, b int, PRIMARY KEY (a, b))"))?;
    let monitor = Monitor::start(&pair.publisher, &[])?;
    for (page, status, cause) in [
        ("/subscription", 400, "missing field `name`"),
        ("/subscription?name=nobody", 404, "does not exist"),
        ("/subscription?name=s&events=4294967295", 400, "out of range"),
        ("/pending?name=s&lsn=soon", 400, "soon"),
        ("/history?table=nothing", 404, "has no history"),
        ("/history?table=a%20b", 400, "a b"),
        ("/history?user=%00", 400, "Unicode"),
        ("/history?since=whenever", 400, "how long ago"),
        ("/history?key=7", 400, "needs its table"),
        ("/history?table=t&key=seven", 400, "does not fit"),
        ("/history?table=pairs&key=7", 400, "several columns"),
        ("/history?table=t&key=%7Bid", 400, "json"),
        ("/transaction?lsn=0/1", 404, "no transaction"),
        ("/nowhere", 404, "nothing at"),
    ] {
        for page in [page.to_owned(), format!("/api{page}")] {
            let answer = monitor.get(&page)?;
            assert!(answer.0 == status && answer.1.contains(cause), "{page}: {answer:?}");
        }
    }
    Ok(())
}

#[test]
fn beyond_loopback_it_needs_tls_or_a_choice() -> Result<()> {
    let (server, folder) = (server()?, tempfile::tempdir()?);
    let db = publisher(&server, T)?;
    let refusal = |arguments: &[&str], token: &str, status| {
        pgcdc()?
            .args(["monitor", "-d", &db.conninfo()])
            .args(arguments)
            .env("PGCDC_MONITOR_TOKEN", token)
            .end_with(status)
    };
    let token = "a-token-of-my-own";
    assert_mentions(
        &refusal(&["--listen", ":0"], token, 2)?,
        &["not a loopback address", "--tls-cert", "--allow-http"],
    );
    assert_mentions(&refusal(&[], "short", 2)?, &["at least 16"]);
    assert_mentions(&refusal(&["--tls-cert", "none", "--tls-key", "none"], token, 2)?, &["could not use certificate"]);
    let chosen = Monitor::start(&db, &["--listen", ":0", "--allow-http"])?;
    assert_eq!(chosen.get("/api/status")?.0, 200);
    assert_mentions(&refusal(&["--listen", &chosen.origin["http://".len()..]], token, 1)?, &["a port that is free"]);

    let [certificate, key, request] =
        ["certificate", "key", "request"].map(|name| format!("{}/{name}", folder.path().display()));
    let self_signed = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=monitor";
    Command::new("openssl").args(self_signed.split(' ')).args(["-out", &certificate, "-keyout", &key]).succeed()?;
    let encrypted = Monitor::start(&db, &["--listen", ":0", "--tls-cert", &certificate, "--tls-key", &key])?;
    std::fs::write(
        &request,
        format!("GET /api/status?token={} HTTP/1.1\r\nConnection: close\r\n\r\n", encrypted.token),
    )?;
    let mut client = Command::new("openssl");
    client.args(["s_client", "-quiet", "-verify_return_error", "-CAfile", &certificate, "-connect"]);
    client.arg(encrypted.origin.strip_prefix("https://").unwrap()).stdin(std::fs::File::open(request)?);
    assert_mentions(&client.succeed()?, &["200 OK", "is_healthy"]);
    Ok(())
}
