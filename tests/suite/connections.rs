//! Connections as psql takes them: the same text and variables must lead both to the same session, or both to none.

mod silence;
mod site;

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use pg_cdc_tests::{DEADLINE, Server, wait_for};
use tokio::time::timeout;

use self::site::{SCRAM_PASSWORD, SESSION, Site};

tag_module!(NotRemote, "they have no publisher");
tag_module!(NotOrdered, "they have no subscription");

#[test]
fn names_keywords_urls_and_variables() -> Result<()> {
    let site = Site::start(false)?;
    site.server.create_database("it's é")?;
    let socket_url = site.expand("postgres://$SOCKET:$PORT").replace('/', "%2F").replacen("%2F", "/", 2);
    for (text, expected) in [
        ("", "postgres postgres plain"),
        ("it's é", "postgres it's é plain"),
        (r"dbname = 'it\'s é'  user=no_tls", "no_tls it's é plain"),
        ("host=$SOCKET sslmode=verify-full", "postgres postgres socket"),
        ("host=$SOCKET hostaddr=127.0.0.1", "postgres postgres plain"),
        ("host=localhost keepalives_idle=5 tcp_user_timeout=9000", "postgres postgres plain"),
        ("options='-c test.mark=a'", "postgres postgres plain a"),
        ("postgresql://", "postgres postgres plain"),
        ("postgresql://md5:sesame@localhost:$PORT/it's%20%C3%A9", "md5 it's é plain"),
        ("postgres:///template1?host=$SOCKET&options=-ctest.mark%3Db", "postgres template1 socket b"),
        (&socket_url, "postgres postgres socket"),
    ] {
        site.admits(text, &[], expected)?;
    }
    let variables = [("PGUSER", "no_tls"), ("PGDATABASE", "template1"), ("PGOPTIONS", "-c test.mark=c")];
    site.admits("", &variables, "no_tls template1 plain c")?;
    site.admits("user=postgres dbname='' options=''", &variables, "postgres postgres plain")?;

    for (text, expected) in [("prot=1", "\"prot\""), ("port=x", "port"), ("postgres://[", "IPv6"), ("user='", "quote")]
    {
        assert!(site.refuses(text, &[], expected)?.is_invalid_setting());
    }
    let error = site.refuses("missing", &[], "psql -l")?;
    let expected = "could not connect to database \"missing\" as \"postgres\" on 127.0.0.1 port $PORT: \
                    database \"missing\" does not exist";
    assert_eq!(error.to_string(), site.expand(expected));
    assert_eq!((error.sqlstate(), error.is_invalid_setting()), (Some("3D000"), false));

    let settings = "SELECT current_setting('application_name') || ' ' || current_setting('client_encoding')";
    let latin = site.connect("client_encoding=LATIN1 options=-cclient_encoding=LATIN1", &[])?;
    assert_eq!(site.value(&latin, settings)?, "pgcdc UTF8");
    assert_eq!(site.value(&site.connect("", &[("PGAPPNAME", "mine")])?, settings)?, "mine UTF8");

    let owner = User::from_uid(Uid::from_raw(fs::metadata(site.server.data_folder())?.uid()))?.context("no user")?;
    site.admits(&format!("host=$SOCKET requirepeer={}", owner.name), &[], "postgres postgres socket")?;
    site.refuses("host=$SOCKET requirepeer=impostor", &[], "requirepeer")?;
    site.admits("requirepeer=impostor", &[], "postgres postgres plain")?;

    site.admits("sslmode=allow", &[], "postgres postgres plain")?;
    site.refuses("sslmode=allow user=tls_only", &[], "pg_hba.conf")?;
    site.refuses("sslmode=require", &[], "does not offer TLS")?;
    site.refuses("postgres://?ssl=true", &[], "does not offer TLS")?;
    site.refuses("", &[("PGREQUIRESSL", "1")], "does not offer TLS")?;
    Ok(())
}

#[test]
fn a_service_comes_between_the_text_and_the_variables() -> Result<()> {
    let site = Site::start(false)?;
    site.write(".pg_service.conf", "# mine\r\n[a]\r\n user=no_tls \r\ndbname=template1\r\n\r\n[bad]\r\nuser = x\r\n")?;
    site.write("system/pg_service.conf", "[a]\noptions=-c test.mark=hidden\n[b]\nhost=$SOCKET\n")?;
    site.write("named.conf", "[a]\nuser=md5\npassword=sesame\n")?;

    site.admits("service=a", &[], "no_tls template1 plain")?;
    site.admits("postgres", &[("PGSERVICE", "a")], "no_tls postgres plain")?;
    site.admits("postgres://?service=b", &[("PGSERVICE", "a")], "postgres postgres socket")?;
    site.admits("service=a", &[("PGSERVICEFILE", "~/named.conf")], "md5 postgres plain")?;
    site.admits("service=b", &[("PGSERVICEFILE", "~/named.conf")], "postgres postgres socket")?;
    site.refuses("service=b", &[("PGSERVICEFILE", "~/missing.conf")], "~/missing.conf")?;
    site.refuses("service=bad", &[], "line 7")?;
    assert!(site.refuses("service=c", &[], "not defined")?.is_invalid_setting());
    Ok(())
}

#[test]
fn passwords_and_the_password_file() -> Result<()> {
    let site = Site::start(false)?;
    site.admits("user=scram", &[("PGPASSWORD", SCRAM_PASSWORD)], "scram postgres plain")?;
    site.admits("user=clear password=sesame", &[("PGPASSWORD", "wrong")], "clear postgres plain")?;
    site.refuses("user=scram", &[], "none was supplied")?;
    assert_eq!(site.refuses("user=scram password=sesame", &[], "its password")?.sqlstate(), Some("28P01"));
    assert_eq!(site.refuses("user=stranger", &[], "pg_hba.conf")?.sqlstate(), Some("28000"));

    let lines =
        "#*:*:*:*:no\r\nlocalhost:*:*:md5:sesame\r\n127.0.0.1:$PORT:postgres:scram:se\\:cr\\\\et é\r\n*:*:*:scram:no";
    let file = site.write(".pgpass", lines)?;
    site.admits("user=scram", &[], "scram postgres plain")?;
    site.admits("user=md5 host=localhost hostaddr=127.0.0.1", &[], "md5 postgres plain")?;
    site.refuses("user=md5", &[], "none was supplied")?;
    site.refuses("user=scram dbname=template1", &[], "~/.pgpass")?;
    site.refuses("user=scram password=wrong", &[], "password authentication failed")?;
    site.write("elsewhere", "$SOCKET:*:*:*:se\\:cr\\\\et é:comment")?;
    site.admits("user=scram host=$SOCKET", &[("PGPASSFILE", "~/elsewhere")], "scram postgres socket")?;
    site.refuses("user=scram passfile=~", &[], "not a plain file")?;
    fs::set_permissions(file, fs::Permissions::from_mode(0o640))?;
    site.refuses("user=scram", &[], "chmod 600")?;

    let target = site.target("user=scram", &[])?;
    for password in ["first", "second"] {
        site.server.database("postgres").run(&format!("ALTER ROLE scram PASSWORD '{password}'"))?;
        assert!(site.runtime.block_on(target.connect()).is_err());
        site.write(".pgpass", &format!("*:*:*:*:{password}"))?;
        site.runtime.block_on(target.connect())?;
    }

    site.write(".pg_service.conf", "[token]\nuser=scram\npassword=expired")?;
    let target = site.target("service=token", &[])?;
    assert!(site.runtime.block_on(target.connect()).is_err());
    site.write(".pg_service.conf", "[token]\nuser=scram\npassword=second")?;
    site.runtime.block_on(target.connect())?;
    Ok(())
}

#[test]
fn every_sslmode_with_every_root_certificate() -> Result<()> {
    let site = Site::start(true)?;
    const TLS: Result<&str, &str> = Ok("TLSv1.3");
    const PLAIN: Result<&str, &str> = Ok("plain");
    const UNTRUSTED: Result<&str, &str> = Err("not trusted");
    const NO_ROOT: Result<&str, &str> = Err("~/missing.crt\" does not exist");
    for (mode, outcomes) in [
        ("disable", [PLAIN, PLAIN, PLAIN]),
        ("allow", [PLAIN, PLAIN, PLAIN]),
        ("prefer", [TLS, TLS, PLAIN]),
        ("require", [TLS, TLS, UNTRUSTED]),
        ("verify-ca", [NO_ROOT, TLS, UNTRUSTED]),
        ("verify-full", [NO_ROOT, TLS, UNTRUSTED]),
    ] {
        for (root, outcome) in ["missing", "ca", "other"].into_iter().zip(outcomes) {
            let text = format!("sslmode={mode} sslrootcert=~/{root}.crt");
            match outcome {
                Ok(transport) => site.admits(&text, &[], &format!("postgres postgres {transport}"))?,
                Err(cause) => assert_eq!(site.refuses(&text, &[], cause)?.is_invalid_setting(), outcome == NO_ROOT),
            }
        }
    }

    site.admits("sslmode=allow user=tls_only password=sesame", &[], "tls_only postgres TLSv1.3")?;
    site.admits("sslmode=prefer user=no_tls", &[], "no_tls postgres plain")?;
    site.refuses("sslmode=require user=no_tls", &[], "pg_hba.conf")?;
    site.refuses("sslmode=disable user=tls_only password=sesame", &[], "pg_hba.conf")?;
    for mode in ["allow", "prefer"] {
        let error = site.refuses(&format!("sslmode={mode} user=tls_only password=wrong"), &[], "without TLS")?;
        assert_eq!(error.sqlstate(), Some("28P01"));
    }

    site.admits("ssl_max_protocol_version=tlsv1.2 sslsni=0", &[], "postgres postgres TLSv1.2")?;
    site.refuses("sslmode=require ssl_min_protocol_version='' ssl_max_protocol_version=TLSv1", &[], "handshake")?;
    site.admits("user=tls_only password=sesame channel_binding=require", &[], "tls_only postgres TLSv1.3")?;
    site.admits("user=tls_only password=sesame channel_binding=disable", &[], "tls_only postgres TLSv1.3")?;
    for text in ["user=postgres", "user=md5 password=sesame", "user=scram password=sesame sslmode=disable"] {
        site.refuses(text, &[("PGCHANNELBINDING", "require")], "channel binding")?;
    }

    // Older versions of psql do not know "system".
    assert!(site.connect("sslrootcert=system", &[]).is_err_and(|error| error.to_string().contains("not trusted")));
    site.install("other.crt", ".postgresql/root.crt")?;
    site.refuses("sslmode=require", &[], "not trusted")?;
    Ok(())
}

#[test]
fn names_revocations_and_client_certificates() -> Result<()> {
    let site = Site::start(true)?;
    site.install("ca.crt", ".postgresql/root.crt")?;
    let verified = &[("PGSSLMODE", "verify-full"), ("PGHOSTADDR", "127.0.0.1")];
    for text in ["host=localhost", "host=A.db.test", "sslcrl=~/clean.crl", "sslcrldir=~/clean", "sslcrl=~/missing"] {
        site.admits(text, verified, "postgres postgres TLSv1.3")?;
    }
    site.admits("host=other.test sslmode=verify-ca", verified, "postgres postgres TLSv1.3")?;
    for (text, expected) in [
        ("host=other.test", "not for \"other.test\""),
        ("host=a.b.db.test", "*.db.test"),
        ("host='' hostaddr=127.0.0.1", "needs a host name"),
        ("sslcrl=~/revoked.crl", "certificate revoked"),
        ("sslcrldir=~/revoked", "certificate revoked"),
        ("sslrootcert=~/conf", "root certificate file"),
        ("user=certified", "certificate"),
    ] {
        site.refuses(text, verified, expected)?;
    }
    // psql would go on without the list.
    assert!(site.connect("sslcrl=~/conf", verified).is_err_and(|error| error.is_invalid_setting()));

    const CERTIFIED: &str = "certified postgres TLSv1.3 /CN=certified";
    let certified = &[("PGSSLMODE", "require"), ("PGUSER", "certified"), ("PGSSLCERT", "~/client.crt")];
    for text in ["sslkey=~/client.key", "sslkey=~/der.key", "sslkey=~/locked.key sslpassword=sesame"] {
        site.admits(text, certified, CERTIFIED)?;
    }
    for (text, expected) in [
        ("sslkey=~/locked.key sslpassword=not-sesame", "sslpassword"),
        ("sslkey=~/other.key", "does not match"),
        ("sslkey=~/shared.key", "chmod 600"),
        ("", "postgresql.key"),
    ] {
        assert!(site.refuses(text, certified, expected)?.is_invalid_setting());
    }
    // psql would ask on the terminal.
    assert!(site.connect("sslkey=~/locked.key", certified).is_err_and(|error| error.is_invalid_setting()));

    site.install("client.crt", ".postgresql/postgresql.crt")?;
    site.install("client.key", ".postgresql/postgresql.key")?;
    site.admits("user=certified", &[], CERTIFIED)?;
    assert!(site.connect("user=certified sslcertmode=disable", &[]).is_err());
    site.install("revoked.crl", ".postgresql/root.crl")?;
    site.refuses("", verified, "certificate revoked")?;
    Ok(())
}

#[test]
fn a_login_is_bound_to_a_certificate_that_is_signed_with_rsa_pss() -> Result<()> {
    let site = Site::start(true)?;
    site.server.database("postgres").run("ALTER ROLE tls_only REPLICATION")?;
    let login = "user=tls_only password=sesame channel_binding=require";
    for hash in ["sha256", "sha384"] {
        let request = format!(
            "req -x509 -newkey rsa:2048 -sigopt rsa_padding_mode:pss -{hash} -nodes -days 2 -subj /CN=127.0.0.1 \
             -keyout server.key -out server.crt"
        );
        let made = Command::new("openssl").args(request.split(' ')).current_dir(site.server.data_folder()).output()?;
        ensure!(made.status.success(), "no certificate: {}", String::from_utf8_lossy(&made.stderr));
        site.server.stop().and_then(|()| site.server.start())?;
        site.admits(login, &[], "tls_only postgres TLSv1.3")?;
        site.runtime.block_on(site.target(login, &[])?.connect_for_replication())?;
    }
    Ok(())
}

#[test]
fn several_hosts() -> Result<()> {
    let site = Site::start(false)?;
    // The standby is reached through its socket and the primary through TCP, which tells their sessions apart.
    let standby = Server::builder().without_pg_cdc().start()?;
    standby.stop()?;
    fs::write(standby.data_folder().join("standby.signal"), "")?;
    standby.hand_over(&standby.data_folder().join("standby.signal"))?;
    standby.start()?;
    let (folder, port) = (standby.folder().display(), standby.port());
    let standby_first = format!("host=~,{folder},127.0.0.1 port=$PORT,{port},$PORT");
    let primary_first = format!("host=127.0.0.1,{folder} port=$PORT,{port}");
    for (hosts, wanted, transport) in [
        (standby_first.as_str(), "any", "socket"),
        (&standby_first, "read-write", "plain"),
        (&standby_first, "primary", "plain"),
        (&primary_first, "read-only", "socket"),
        (&primary_first, "standby", "socket"),
        (&primary_first, "prefer-standby", "socket"),
        ("", "prefer-standby", "plain"),
    ] {
        site.admits(&format!("{hosts} target_session_attrs={wanted}"), &[], &format!("postgres postgres {transport}"))?;
    }
    site.refuses("target_session_attrs=standby", &[], "not a standby")?;
    // A server that turns us away ends the search, although the next has no such rule.
    site.refuses(&format!("{primary_first} user=stranger"), &[], "no pg_hba.conf entry")?;

    let shuffled = format!("{primary_first} load_balance_hosts=random");
    for transport in ["plain", "socket"] {
        wait_for(transport, || Ok(site.value(&site.connect(&shuffled, &[])?, SESSION)?.ends_with(transport)))?;
    }

    let silent = TcpListener::bind("127.0.0.1:0")?;
    let silent_port = silent.local_addr()?.port();
    let text = format!("host=127.0.0.1,$SOCKET port={silent_port},$PORT connect_timeout=1");
    site.admits(&text, &[], "postgres postgres socket")?;
    let limited = site.target(&format!("port={silent_port} sslmode=disable"), &[])?;
    let outcome = site.runtime.block_on(limited.with_default_timeout(Duration::from_millis(50)).connect());
    assert!(outcome.is_err_and(|error| error.to_string().contains("timed out")));

    // A server that takes no connections yet is passed over.
    standby.stop()?;
    fs::write(standby.data_folder().join("postgresql.auto.conf"), "hot_standby = off")?;
    std::thread::scope(|scope| {
        let starting = scope.spawn(|| standby.start());
        let alone = format!("host={folder} port={port}");
        let outcome = wait_for("57P03", || Ok(site.connect(&alone, &[]).is_err_and(|e| e.sqlstate() == Some("57P03"))))
            .and_then(|()| site.admits(&standby_first, &[], "postgres postgres plain"));
        standby.administer("pg_ctl", &["promote"])?;
        starting.join().unwrap()?;
        outcome
    })?;

    site.server.stop()?;
    let error = site.refuses("host=$SOCKET,127.0.0.1", &[], "Is the server running")?;
    assert!(error.to_string().contains(".s.PGSQL.") && error.to_string().contains("refused"), "{error}");
    assert!(!error.is_invalid_setting());
    Ok(())
}

#[test]
fn notifications_notices_and_closing() -> Result<()> {
    let site = Site::start(false)?;
    let database = site.server.database("postgres");
    let log = site.write("log", "")?;
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(fs::File::create(&log)?);
    let _logging = tracing::subscriber::set_default(logger.with_ansi(false).with_target(false).finish());

    let target = site.target("", &[])?;
    let connection = site.runtime.block_on(site.runtime.spawn(async move { target.connect().await }))??;
    let run = |sql| site.runtime.block_on(connection.batch_execute(sql));
    let started = Instant::now();

    run("DO $$ BEGIN RAISE NOTICE 'so so'; RAISE WARNING 'look out'; END $$")?;
    let logged = fs::read_to_string(&log)?;
    assert!(logged.contains("DEBUG so so") && logged.contains("WARN look out"), "{logged}");

    run("LISTEN news")?;
    assert!(!connection.is_notified("news", started));
    run("SELECT pg_notify('news', n::text) FROM generate_series(1, 1000) n")?;
    assert!(connection.is_notified("news", started) && !connection.is_notified("other", started));
    let started = Instant::now();
    assert!(!connection.is_notified("news", started));
    let is_notified =
        |since| site.runtime.block_on(async { timeout(DEADLINE, connection.notified("news", since)).await });
    database.run("NOTIFY news")?;
    assert!(is_notified(started)?);

    database.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgcdc'")?;
    assert!(!is_notified(Instant::now())? && connection.is_closed());
    assert!(fs::read_to_string(&log)?.contains("administrator command"));

    let sessions = |condition: &str| {
        site.runtime.block_on(tokio::task::yield_now());
        database.value(&format!("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'busy' {condition}"))
    };
    let busy = site.connect("application_name=busy options=-cclient_connection_check_interval=20", &[])?;
    let sleep =
        site.runtime.block_on(async { timeout(Duration::ZERO, busy.batch_execute("SELECT pg_sleep(999)")).await });
    assert!(sleep.is_err());
    wait_for("the query to start", || Ok(sessions("AND wait_event = 'PgSleep'")? == "1"))?;
    drop(busy);
    wait_for("the server to see the socket closed", || Ok(sessions("")? == "0"))?;

    site.runtime.block_on(site.connect("template1", &[])?.close());
    database.wait_until("SELECT sessions = 1 AND numbackends = 0 FROM pg_stat_database WHERE datname = 'template1'")?;
    assert_eq!(database.value("SELECT sessions_abandoned FROM pg_stat_database WHERE datname = 'template1'")?, "0");
    Ok(())
}
