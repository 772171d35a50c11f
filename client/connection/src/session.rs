//! Sessions whose settings owe nothing to a database's or a role's defaults.
//!
//! Every statement runs in a transaction that first sets what we rely on, and for that transaction alone.
//! So a pooler may give each transaction another backend, and its other clients find none of our settings.
//! Only a session that has its backend to itself may keep them, for the work that it does most often.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::settings::{PINNED, PINNED_WHERE_KNOWN};
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::de::DeserializeOwned;
use tokio_postgres::types::{Json, ToSql, Type};
use tokio_postgres::{Client, Row, SimpleQueryMessage, Statement};

use crate::client::Connection;
use crate::target::Target;

/// Where the user sets none. Without one, a server that does not answer would never be reported.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// So many items are worked on at once.
const SIDE_BY_SIDE: usize = 100;

const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE";

/// These act between transactions. A server must notice within a minute that our host has died.
const BETWEEN_TRANSACTIONS: &str = "SET idle_session_timeout = 0; SET tcp_keepalives_idle = 30;
                                    SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3";

/// A backend that waits for a lock would not notice that we have gone, and keep its own. Windows cannot check.
const CONNECTION_CHECK: (&str, &str) = (
    "client_connection_check_interval",
    "CASE WHEN pg_catalog.version() OPERATOR(pg_catalog.~) 'Visual|mingw|windows' THEN '0' ELSE '1s' END",
);

/// Keepalives do not start while a reply is on its way, so without this a dead host's locks would stay for 15 minutes.
const REPLY_TIMEOUT: (&str, &str) = ("tcp_user_timeout", "'60s'");

/// For a transaction that sends us a table's rows. That timeout would also end it while we are too busy to read them.
pub const STREAMING: &str = "SET LOCAL tcp_user_timeout = 0";

/// Keeps ordinary triggers, rules and foreign keys from acting. A session that is refused it goes on without.
const AS_REPLICA: (&str, &str) = ("session_replication_role", "'replica'");

/// Some managed services allow that setting by this statement, and not by `set_config()`. Each change of its value
/// makes the server forget all its plans.
fn set_replica(is_local: bool) -> String {
    format!("SET LOCAL ROLE NONE; SET {} session_replication_role = replica", if is_local { "LOCAL" } else { "" })
}

/// The expressions that pin our settings, for the transaction or else for the session.
pub fn pins(is_local: bool) -> impl Iterator<Item = String> {
    let pin = move |name, value| format!("pg_catalog.set_config('{name}', {}, {is_local})", escape_literal(value));
    let if_known = move |&(name, value)| {
        format!("CASE WHEN pg_catalog.current_setting('{name}', true) IS NOT NULL THEN {} END", pin(name, value))
    };
    PINNED.iter().map(move |&(name, value)| pin(name, value)).chain(PINNED_WHERE_KNOWN.iter().map(if_known))
}

/// A query for a JSON string that names the processes whose ids the query `pids` gives. It leaves out their statements,
/// which hold values.
pub fn describe_processes(pids: &str) -> String {
    format!(
        "SELECT to_json(string_agg(CASE WHEN coalesce(holder, 0) = 0 THEN 'a prepared transaction'
             ELSE format('process %s (%s)', holder, concat_ws(
                 ', ', 'role ' || usename::text, nullif(application_name, ''), state,
                 'in a transaction since ' || date_trunc('second', xact_start)::text)) END, ' and '))
         FROM (SELECT DISTINCT * FROM ({pids}) pids) holders(holder) LEFT JOIN pg_stat_activity ON pid = holder"
    )
}

/// A connection that may be idle for any length of time.
pub async fn connect_to_wait(target: &Target) -> Result<Connection> {
    let connection = target.clone().with_default_timeout(CONNECT_TIMEOUT).connect().await?;
    connection.batch_execute(BETWEEN_TRANSACTIONS).await?;
    Ok(connection)
}

/// A connection for SQL.
pub struct Session {
    connection: Connection,
    /// The query that pins the settings. It also leaves `signature` on the backend, and returns the one that it found.
    pinning: String,
    /// The same for longer than the transaction, without the caller's further settings.
    /// `None` where there may be a pooler.
    lasting_pinning: Option<String>,
    /// That has been run, and no code since that might have changed a setting.
    is_pinned: Cell<bool>,
    signature: String,
    is_denied_replica_role: bool,
    has_signed: Cell<bool>,
    is_pooled: Cell<bool>,
    /// Several tasks' statements are mixed, so none can be undone by itself.
    is_shared: Cell<bool>,
    backend: Cell<i32>,
    transaction: Cell<Option<OpenTransaction>>,
    /// `None` for one that is being prepared.
    prepared: RefCell<HashMap<String, Option<Statement>>>,
    round_trip: Cell<Duration>,
}

/// The transaction that a session is in.
#[derive(Clone, Copy)]
pub struct OpenTransaction {
    /// The process that runs it.
    pub backend: i32,
    /// When it began.
    pub since: Instant,
}

impl Session {
    /// `more` are further settings, each with an SQL expression for its value.
    pub async fn connect(target: &Target, more: &[(&str, &str)]) -> Result<Self> {
        let connection = connect_to_wait(target).await?;
        let wants_replica_role = more.contains(&AS_REPLICA);
        let is_replica = async { Ok(wants_replica_role && may_be_replica(&connection).await?) };
        let (is_replica, is_direct) = tokio::try_join!(is_replica, connection.is_direct())?;
        let signature = fastrand::u64(..).to_string();
        let pinning = |is_local| {
            let more =
                more.iter().filter(|&&it| is_local && it != AS_REPLICA).chain([&CONNECTION_CHECK, &REPLY_TIMEOUT]);
            let more = more.map(|(name, value)| format!("pg_catalog.set_config('{name}', {value}, {is_local})"));
            format!(
                "{}; SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_setting('pgcdc.signature', true),
                        pg_catalog.set_config('pgcdc.signature', '{signature}', false), {}",
                if is_replica { set_replica(is_local) } else { String::new() },
                list(pins(is_local).chain(more))
            )
        };
        let (pinning, lasting_pinning) =
            (pinning(true), is_direct.then(|| format!("{}; SET default_transaction_read_only = on", pinning(false))));
        let (is_pinned, has_signed, is_pooled, backend, transaction, prepared) = Default::default();
        let is_denied_replica_role = wants_replica_role && !is_replica;
        Ok(Self {
            connection,
            pinning,
            lasting_pinning,
            is_pinned,
            backend,
            signature,
            is_denied_replica_role,
            has_signed,
            is_pooled,
            is_shared: Cell::new(false),
            transaction,
            prepared,
            round_trip: Cell::new(Duration::MAX),
        })
    }

    /// Whether it was to act as a replica, and may not.
    pub fn is_denied_replica_role(&self) -> bool {
        self.is_denied_replica_role
    }

    /// Opens a transaction that may write.
    pub async fn begin(&self) -> Result<()> {
        self.begin_with(BEGIN).await
    }

    /// The same, followed by `settings`. It relies on our own if they are still pinned.
    pub async fn begin_quickly(&self, settings: &str) -> Result<()> {
        let pinning = if self.is_pinned() { "" } else { &self.pinning };
        self.open(&format!("{BEGIN}; {pinning}; {settings}")).await
    }

    /// `opening` holds the BEGIN, and whatever must come before the transaction's snapshot.
    pub async fn begin_with(&self, opening: &str) -> Result<()> {
        self.unpin();
        self.open(&format!("{opening}; {}", self.pinning)).await
    }

    /// Keeps our settings past the commit that must follow, unless there may be a pooler.
    pub async fn pin(&self) -> Result<()> {
        match &self.lasting_pinning {
            Some(pinning) if !self.is_pinned.replace(true) => self.run(pinning).await,
            _ => Ok(()),
        }
    }

    /// Says that a user's code is about to run, which may set anything for the rest of the session.
    pub fn unpin(&self) {
        self.is_pinned.set(false);
    }

    /// If so, statements may follow a BEGIN without waiting for its answer. The backend is the one that has prepared
    /// them, and should that BEGIN fail, they find the session read-only.
    pub fn is_pinned(&self) -> bool {
        self.is_pinned.get()
    }

    async fn open(&self, sql: &str) -> Result<()> {
        let sent = Instant::now();
        let answer = self.simple_query(sql).await.map_err(|error| match error.code() {
            Some(&SqlState::FEATURE_NOT_SUPPORTED) => {
                Error::new(&SqlState::READ_ONLY_SQL_TRANSACTION, "the server is a standby")
                    .hint("Connect to its primary, or promote it.")
            }
            _ => error.into(),
        })?;
        self.round_trip.set(self.round_trip().min(sent.elapsed()));
        for message in answer {
            if let SimpleQueryMessage::Row(row) = message {
                let expected = if self.has_signed.replace(true) { &self.signature } else { "" };
                self.is_pooled.set(self.is_pooled() || row.try_get(1)?.unwrap_or("") != expected);
                self.backend.set(row.try_get(0)?.and_then(|pid| pid.parse().ok()).unwrap_or_default());
            }
        }
        self.transaction.set(Some(OpenTransaction { backend: self.backend.get(), since: Instant::now() }));
        Ok(())
    }

    /// It rolls back if a statement has failed.
    pub async fn commit(&self) -> Result<()> {
        let committed = self.batch_execute("COMMIT").await;
        self.transaction.set(None);
        Ok(committed?)
    }

    /// Undoes the open transaction.
    pub async fn roll_back(&self) -> Result<()> {
        self.transaction.set(None);
        self.is_pinned.set(false);
        self.run("ROLLBACK").await
    }

    /// Whether it has its backend to itself.
    pub fn is_direct(&self) -> bool {
        self.lasting_pinning.is_some()
    }

    /// Whether the backend has been seen to change, or to serve someone else. Then no prepared statement lasts.
    pub fn is_pooled(&self) -> bool {
        self.is_pooled.get()
    }

    /// The shortest time in which the server has opened a transaction.
    pub fn round_trip(&self) -> Duration {
        self.round_trip.get()
    }

    /// Whether a round trip costs less than some needless work on the server would.
    pub fn is_near(&self) -> bool {
        self.round_trip() < Duration::from_millis(5)
    }

    /// `None` between two.
    pub fn open_transaction(&self) -> Option<OpenTransaction> {
        self.transaction.get()
    }

    /// Runs statements in the open transaction.
    pub async fn run(&self, sql: &str) -> Result<()> {
        Ok(self.batch_execute(sql).await?)
    }

    /// The same, but what fails for a reason that will not pass is undone, and returned.
    pub async fn try_to(&self, sql: &str) -> Result<Result<()>> {
        // Apart, since a syntax error fails a whole string.
        let sql = format!("{sql}; RELEASE trial");
        let (saved, outcome) = tokio::join!(biased; self.run("SAVEPOINT trial"), self.run(&sql));
        saved?;
        match outcome {
            Err(error) if !error.is_transient() && !self.is_shared.get() => {
                self.run("ROLLBACK TO trial; RELEASE trial").await.map(|()| Err(error))
            }
            outcome => outcome.map(Ok),
        }
    }

    /// Does `work` for many items side by side in the open transaction, so that they share their round trips. Where
    /// any statement fails, that is undone and they are done one by one. So `work` must change nothing but the database,
    /// and leave no setting from one request to the next.
    pub async fn side_by_side<'i, I, T>(
        &self,
        items: &'i [I],
        work: impl AsyncFn(&'i I) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for items in items.chunks(SIDE_BY_SIDE) {
            if items.len() > 1 {
                self.run("SAVEPOINT side_by_side").await?;
                self.is_shared.set(true);
                let outcomes = join_all(items.iter().map(|item| work(item))).await;
                self.is_shared.set(false);
                if outcomes.iter().all(Result::is_ok) && self.run("RELEASE side_by_side").await.is_ok() {
                    results.extend(outcomes.into_iter().flatten());
                    continue;
                }
                self.run("ROLLBACK TO side_by_side; RELEASE side_by_side").await?;
            }
            for item in items {
                results.push(work(item).await?);
            }
        }
        Ok(results)
    }

    /// The JSON that a query gives in the open transaction. No row counts as null. Its arguments are text.
    pub async fn read<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T> {
        json_in(self.query_typed_opt(sql, &typed(arguments)).await?)
    }

    /// The same in a transaction of its own.
    pub async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T> {
        self.alone(self.read(sql, arguments)).await
    }

    /// As `read`, for a query that is worth planning only once. It is sent at once all the same.
    pub async fn read_often<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T> {
        json_in(self.query_often(sql, arguments).await?.pop())
    }

    /// The rows of such a query, in a transaction of its own. It must run no user's code, and while the session is
    /// pinned it cannot write.
    pub async fn fetch_often(&self, sql: &str, arguments: &[&str]) -> Result<Vec<Row>> {
        if self.is_pinned() {
            return self.query_often(sql, arguments).await;
        }
        let rows = async { Ok(self.query_typed(sql, &typed(arguments)).await?) };
        let pinned = self.alone(async { tokio::try_join!(biased; rows, self.pin()) }).await;
        pinned.map(|(rows, ())| rows).inspect_err(|_| self.unpin())
    }

    /// The same for one that writes, with `settings` for its transaction.
    pub async fn write_often(&self, settings: &str, sql: &str, arguments: &[&str]) -> Result<()> {
        if !self.is_pinned() {
            return self.fetch(sql, arguments).await;
        }
        let (begun, written, committed) =
            tokio::join!(biased; self.begin_quickly(settings), self.query_often(sql, arguments), self.commit());
        begun.and(committed).and(written).map(drop)
    }

    async fn query_often(&self, sql: &str, arguments: &[&str]) -> Result<Vec<Row>> {
        let (known, typed) = (self.prepared.borrow().get(sql).cloned(), typed(arguments));
        match known {
            Some(Some(statement)) if !self.is_pooled() => {
                Ok(self.query(&statement, &typed.iter().map(|&(text, _)| text).collect::<Vec<_>>()).await?)
            }
            None if !self.is_pooled() => {
                self.prepared.borrow_mut().insert(sql.into(), None);
                let types = vec![Type::TEXT; arguments.len()];
                let (statement, rows) =
                    tokio::join!(biased; self.prepare_typed(sql, &types), self.query_typed(sql, &typed));
                self.prepared.borrow_mut().remove(sql);
                self.prepared.borrow_mut().insert(sql.into(), Some(statement?));
                Ok(rows?)
            }
            _ => Ok(self.query_typed(sql, &typed).await?),
        }
    }

    /// Gives `work`, which must be one request, a transaction of its own. All three are sent at once.
    pub async fn alone<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (begun, outcome, committed) = tokio::join!(biased; self.begin(), work, self.commit());
        begun.and(committed).and(outcome)
    }

    /// Says goodbye, which spares the server's log a complaint.
    pub async fn close(self) {
        self.connection.close().await;
    }
}

async fn may_be_replica(client: &Client) -> Result<bool> {
    // Statements that are sent together are one transaction.
    match client.batch_execute(&set_replica(true)).await.map_err(Error::from) {
        Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

impl Deref for Session {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

fn typed<'a>(arguments: &'a [&str]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    arguments.iter().map(|text| (text as _, Type::TEXT)).collect()
}

fn json_in<T: DeserializeOwned>(row: Option<Row>) -> Result<T> {
    let found: Option<Json<T>> = row.map(|row| row.try_get(0)).transpose()?.flatten();
    found.map_or_else(|| Ok(serde_json::from_str("null")?), |json| Ok(json.0))
}
