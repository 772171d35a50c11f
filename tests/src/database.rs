//! SQL on a throw-away server, with results as text.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use postgres::error::DbError;
use postgres::{Client, NoTls, SimpleQueryMessage};

use crate::relay::{Relay, statements};
use crate::{Server, idle, wait_for};

/// One database. Each call on it is as on a new connection, so it outlives a restart of its server.
#[derive(Clone)]
pub struct Database<'server> {
    server: &'server Server,
    name: String,
}

impl<'server> Database<'server> {
    pub(crate) fn new(server: &'server Server, name: &str) -> Self {
        Self { server, name: name.into() }
    }

    /// The server that holds it.
    pub fn server(&self) -> &'server Server {
        self.server
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A keyword string that reaches it as the superuser.
    pub fn conninfo(&self) -> String {
        let word = |text: &str| text.replace('\\', "\\\\").replace(' ', "\\ ").replace('\'', "\\'");
        let (host, port) = (word(&self.server.folder().to_string_lossy()), self.server.port());
        format!("host={host} port={port} user=postgres dbname={}", word(&self.name))
    }

    /// A connection that lasts.
    pub fn session(&self) -> Result<Session> {
        let relay = self.is_relayed().then(|| Relay::new(self.distributor().conninfo()));
        Ok(Session(Client::connect(&self.conninfo(), NoTls)?, relay))
    }

    /// One that sends nothing to a distributor.
    pub fn session_without_relay(&self) -> Result<Session> {
        Ok(Session(Client::connect(&self.conninfo(), NoTls)?, None))
    }

    /// Does `work`, which runs `sql`, in a session that nothing else is using.
    fn briefly<T>(&self, sql: &str, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let key = (self.conninfo(), self.is_relayed());
        let is_shared = !idle::conflicts_with(sql);
        let mut session = is_shared.then(|| idle::take(&key)).flatten().map_or_else(|| self.session(), Ok)?;
        let outcome = work(&mut session);
        if is_shared {
            idle::leave(key, session);
        }
        outcome
    }

    /// [`Session::run`].
    pub fn run(&self, sql: &str) -> Result<()> {
        self.briefly(sql, |session| session.run(sql))
    }

    /// The same, but where DDL is found only by looking, each statement is a transaction that is looked at.
    pub fn step(&self, sql: &str) -> Result<()> {
        let steps = if self.has_event_triggers() { vec![sql] } else { statements(sql) };
        self.briefly(sql, |session| steps.into_iter().try_for_each(|step| session.run(step)))
    }

    /// [`Session::rows`].
    pub fn rows(&self, sql: &str) -> Result<Vec<String>> {
        self.briefly(sql, |session| session.rows(sql))
    }

    /// [`Session::value`].
    pub fn value(&self, sql: &str) -> Result<String> {
        self.briefly(sql, |session| session.value(sql))
    }

    /// [`Session::error`].
    pub fn error(&self, sql: &str) -> Result<DbError> {
        self.briefly(sql, |session| session.error(sql))
    }

    /// Waits until `condition`, a query for one boolean, is true.
    pub fn wait_until(&self, condition: &str) -> Result<()> {
        self.briefly(condition, |session| wait_for(condition, || Ok(session.rows(condition)? == ["t"])))
    }

    /// Creates the extension and enables the database. For a remote publisher that is the distributor's.
    pub fn enable(&self) -> Result<()> {
        if self.role().is_some() {
            return self.enable_remotely();
        }
        self.run("CREATE EXTENSION IF NOT EXISTS pg_cdc")?;
        self.run("CALL cdc.enable_db()")
    }

    /// Subscribes `subscriber` to `publication`, for an agent to push to.
    pub fn subscribe(&self, name: &str, publication: &str, subscriber: &Database) -> Result<()> {
        let call = "CALL cdc.create_subscription($1::text, $2::text, subscriber => $3::text, apply_mode => $4::text, fast_copy => $5::text)";
        let (address, mode, engine) = (subscriber.conninfo(), apply_mode(), fast_copy());
        let subscribe =
            |session: &mut Session| Ok(session.0.execute(call, &[&name, &publication, &address, &mode, &engine])?);
        self.distributor().briefly(call, subscribe).map(drop)
    }

    /// [`Session::digest`].
    pub fn digest(&self, table: &str) -> Result<String> {
        self.briefly(table, |session| session.digest(table))
    }

    /// The same for several tables.
    pub fn digests(&self, tables: &[impl AsRef<str>]) -> Result<Vec<String>> {
        tables.iter().map(|table| self.digest(table.as_ref())).collect()
    }

    /// Fails unless each table holds the same rows here and in `other`.
    pub fn ensure_equal(&self, other: &Database, tables: &[&str]) -> Result<()> {
        ensure!(!tables.is_empty(), "there is no table to compare");
        let mut differences = String::new();
        for (table, (ours, theirs)) in tables.iter().zip(self.digests(tables)?.iter().zip(&other.digests(tables)?)) {
            if ours != theirs {
                writeln!(differences, "{table} (rows|hash): {ours} in {}, {theirs} in {}", self.name, other.name)?;
            }
        }
        ensure!(differences.is_empty(), "tables differ:\n{differences}");
        Ok(())
    }
}

/// A connection.
pub struct Session(pub Client, Option<Relay>);

impl Session {
    /// What the server says to `sql`.
    pub fn send(&mut self, sql: &str) -> Result<Vec<SimpleQueryMessage>, postgres::Error> {
        if idle::conflicts_with(sql) {
            idle::close_all();
        }
        match &mut self.1 {
            Some(relay) => relay.run(&mut self.0, sql),
            None => self.0.simple_query(sql),
        }
    }

    /// Whether `sql` succeeds on each of its connections.
    pub(crate) fn run_on_each_side(&mut self, sql: &str) -> bool {
        let relayed = self.1.iter_mut().flat_map(Relay::start_over);
        relayed.chain([&mut self.0]).all(|client| client.batch_execute(sql).is_ok())
    }

    /// Runs statements. Several in one call are one transaction unless they say otherwise.
    pub fn run(&mut self, sql: &str) -> Result<()> {
        self.rows(sql).map(drop)
    }

    /// The rows of the last query in `sql`, as `psql -At` prints them, but with `NULL` spelt out.
    pub fn rows(&mut self, sql: &str) -> Result<Vec<String>> {
        let mut rows = Vec::new();
        for message in self.send(sql).with_context(|| format!("in: {sql}"))? {
            match message {
                SimpleQueryMessage::RowDescription(_) => rows.clear(),
                SimpleQueryMessage::Row(row) => {
                    rows.push((0..row.len()).map(|i| row.get(i).unwrap_or("NULL")).collect::<Vec<_>>().join("|"));
                }
                _ => {}
            }
        }
        Ok(rows)
    }

    /// The only row of a query.
    pub fn value(&mut self, sql: &str) -> Result<String> {
        match <[String; 1]>::try_from(self.rows(sql)?) {
            Ok([row]) => Ok(row),
            Err(rows) => bail!("expected one row, got {rows:?} from: {sql}"),
        }
    }

    /// A table's row count and a hash of its rows as text, in any order, whatever the database's settings.
    /// It changes the session's own.
    pub fn digest(&mut self, table: &str) -> Result<String> {
        self.value(&format!(
            "SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3; SET bytea_output = hex;
             SET lc_monetary = 'C'; SET TimeZone = UTC; SET search_path = public; SET quote_all_identifiers = off;
             SELECT count(*), sum(hashtextextended(ROW(digested.*)::text COLLATE \"C\", 0)) FROM {table} digested"
        ))
    }

    /// The error that `sql` must raise.
    pub fn error(&mut self, sql: &str) -> Result<DbError> {
        match self.send(sql) {
            Ok(_) => bail!("expected an error from: {sql}"),
            Err(error) => error.as_db_error().cloned().with_context(|| format!("{error} in: {sql}")),
        }
    }
}

/// The mode for a subscription that a test delivers. `make test-all` runs the suite in each.
pub fn apply_mode() -> String {
    std::env::var("PG_CDC_APPLY_MODE").unwrap_or_else(|_| "auto".into())
}

/// Tests' tables are mostly under the threshold, so the pass in the default apply mode asks for the fast engine.
fn fast_copy() -> &'static str {
    if apply_mode() == "auto" { "require" } else { "auto" }
}
