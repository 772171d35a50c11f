//! What most tests start from, and the checks that most end with.

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Agent, Database, Server, Session};
use postgres::error::DbError;

/// Defines `big()`, a value that is stored out of line and does not compress.
pub const BIG: &str =
    "CREATE FUNCTION big() RETURNS text RETURN (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 4000) g);";

pub const T: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";

/// Words of the agent's log. Some tests expect each and others its absence, so a new wording cannot go unnoticed.
pub const COPIED: &str = "copied";
pub const DELIVERED: &str = "delivered up to";
pub const SET_FAILED: &str = "in order";

/// What a server logs at each start.
pub const STARTED: &str = "ready to accept connections";

/// Whether `make test-all` is running: more rounds and more seeds.
pub fn is_thorough() -> bool {
    std::env::var_os("PG_CDC_THOROUGH").is_some()
}

/// Checks a few seeds, many in `make test-all`, or those that `PG_CDC_SEEDS=20..60` names.
pub fn for_seeds(few: u64, many: u64, mut check: impl FnMut(u64) -> Result<()>) -> Result<()> {
    let mut seeds = match std::env::var("PG_CDC_SEEDS") {
        Ok(range) => {
            let (first, last) = range.split_once("..").context("PG_CDC_SEEDS must be a range such as 20..60")?;
            first.parse()?..last.parse()?
        }
        Err(_) => 0..if is_thorough() { many } else { few },
    };
    ensure!(!seeds.is_empty(), "there is no seed in {seeds:?}");
    seeds.try_for_each(|seed| {
        println!("seed {seed}");
        check(seed).with_context(|| format!("with seed {seed}"))
    })
}

pub fn server() -> Result<Server> {
    Server::builder().start()
}

/// An enabled database in which `schema` has run.
pub fn publisher<'s>(server: &'s Server, schema: &str) -> Result<Database<'s>> {
    let database = server.create_database("publisher")?;
    database.run(schema)?;
    database.enable()?;
    Ok(database)
}

/// A publisher whose tables are all captured and published, and a subscriber that has had no snapshot yet.
pub struct Pair<'s> {
    pub publisher: Database<'s>,
    pub subscriber: Database<'s>,
    pub tables: Vec<String>,
}

impl<'s> Pair<'s> {
    pub fn new(server: &'s Server, schema: &str) -> Result<Self> {
        Self::between(publisher(server, schema)?, server.create_database("subscriber")?, true)
    }

    /// With `capture` off, keyed tables keep their own replica identity.
    pub fn between(publisher: Database<'s>, subscriber: Database<'s>, capture: bool) -> Result<Self> {
        let all = "SELECT oid::regclass FROM pg_class
                   WHERE relkind = 'r' AND relnamespace::regnamespace::text !~ '^(pg_|information_schema|cdc)' ORDER BY oid";
        let tables = publisher.rows(all)?;
        let list = publisher.value(&format!("SELECT format('%L::regclass[]', ARRAY({all}))"))?;
        let mut distributor = publisher.distributor().session()?;
        if capture {
            distributor.run(&format!("DO $do$ DECLARE t regclass; BEGIN FOREACH t IN ARRAY {list} LOOP CALL cdc.enable_table(t); END LOOP; END $do$"))?;
        }
        publisher.run(&format!("CALL cdc.create_publication('p', tables => {list})"))?;
        publisher.subscribe("s", "p", &subscriber)?;
        Ok(Self { publisher, subscriber, tables })
    }

    /// Runs the agent once, and checks that the subscriber is then equal.
    pub fn deliver(&self) -> Result<()> {
        Agent::once(&self.publisher)?;
        self.ensure_equal()
    }

    /// Waits until a running agent has delivered all, and checks that the subscriber is equal.
    pub fn catch_up(&self) -> Result<()> {
        self.publisher.run("SELECT cdc.wait_for_capture()")?;
        self.publisher
            .wait_until("SELECT state = 'streaming' AND oldest_pending_lsn IS NULL FROM cdc.subscription_status")?;
        self.ensure_equal()
    }

    pub fn ensure_equal(&self) -> Result<()> {
        self.publisher.ensure_equal(&self.subscriber, &self.tables.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Runs the agent once, which must fail with exit status 1, and returns what it logged.
    pub fn fail(&self) -> Result<String> {
        let (status, log) = Agent::start(&self.publisher, &["--once"])?.finish()?;
        ensure!(status.code() == Some(1), "the agent ended with {status}:\n{log}");
        Ok(log)
    }

    pub fn status(&self, columns: &str) -> Result<String> {
        self.publisher.value(&format!("SELECT {columns} FROM cdc.subscription_status"))
    }
}

/// The rows of `query` once all that has committed is captured.
pub fn captured(database: &Database, query: &str) -> Result<Vec<String>> {
    database.run("SELECT cdc.wait_for_capture()")?;
    database.rows(query)
}

/// Checks a query for a table's past, which only a database that captures itself can show.
pub fn assert_past(database: &Database, query: &str, expected: &[&str]) -> Result<()> {
    if database.is_local() {
        assert_eq!(database.rows(query)?, expected, "{query}");
    } else {
        assert_error(database.error(query)?, "0A000", &["remote publisher"]);
    }
    Ok(())
}

/// Checks an error's SQLSTATE, and that its message, detail and hint together mention each of `words`.
#[track_caller]
pub fn assert_error(error: DbError, sqlstate: &str, words: &[&str]) {
    let text = error.to_string();
    assert_eq!(error.code().code(), sqlstate, "{text}");
    assert_mentions(&text, words);
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}

/// Checks that `text` lacks `phrase`. It must mention `landmark`, since an empty or a wrong text lacks every phrase.
#[track_caller]
pub fn assert_omits(text: &str, landmark: &str, phrase: &str) {
    assert_mentions(text, &[landmark]);
    assert!(!text.contains(phrase), "{phrase:?} is in: {text}");
}

/// Checks that the agent's history shows a snapshot, and no stop.
pub fn assert_never_stopped(database: &Database) -> Result<()> {
    let events = "SELECT DISTINCT event FROM cdc.agent_history WHERE event IN ('snapshot', 'stop')";
    assert_eq!(database.rows(events)?, ["snapshot"]);
    Ok(())
}

/// Ends a worker of ours with `pg_terminate_backend` or `pg_cancel_backend`, and waits until it is gone.
/// A remote publisher's log reader stands for all of them.
pub fn signal_worker(database: &Database, function: &str, kind: &str) -> Result<()> {
    if !database.is_local() {
        return database.start_log_reader();
    }
    let mut session = database.session()?;
    let mut pids = Vec::new();
    pg_cdc_tests::wait_for(kind, || {
        pids = session.rows(&format!("SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_cdc {kind}'"))?;
        Ok(!pids.is_empty())
    })?;
    session.run(&format!("SELECT {function}({})", pids[0]))?;
    database.wait_until(&format!("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {})", pids[0]))
}

/// A server on which a session that asks for it waits at COMMIT for a standby that never comes.
pub fn server_with_absent_standby() -> Result<Server> {
    Server::builder().set("synchronous_standby_names", "absent").set("synchronous_commit", "local").start()
}

/// Runs `body` while the commit of `sql` is in the WAL but not yet visible.
pub fn while_commit_is_held(database: &Database, sql: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut held: Session = database.session()?;
    std::thread::scope(|scope| {
        let commit = scope.spawn(move || held.run(&format!("SET synchronous_commit = on; {sql}")));
        let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        let outcome = database.wait_until(&format!("SELECT count(*) = 1 {waiting}")).and_then(|()| body());
        database.run(&format!("SELECT pg_cancel_backend(pid) {waiting}"))?;
        commit.join().expect("the held session panicked")?;
        outcome
    })
}

/// How a test ends whose DDL a log reader without event triggers has found too late to follow: readers of `t` are told.
pub fn assert_marker_or_gap(database: &Database) -> Result<()> {
    database.run("SELECT cdc.wait_for_capture()")?;
    let error = database.error("SELECT cdc.get_all_changes('public_t')")?;
    assert!(["ZC001", "ZC003"].contains(&error.code().code()), "{error}");
    Ok(())
}
