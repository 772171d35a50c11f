//! A connection to the distributor, and the calls that are not about one subscription.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{CopyReport, RemotePublisher, StatusViews, Subscription};
use pg_cdc_protocol::name::list;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, Retry, SqlState};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::history::IN_OWN_ZONE;
use crate::listener::SharedListener;

/// What `cdc_internal.agent_interface()` must say.
const INTERFACE: i32 = 2;

/// The channel of `cdc_internal.wake_agents()`.
const SUBSCRIPTIONS: &str = "pg_cdc_subscriptions";

/// Does one run of a remote log reader for the distributor at this address. False where another is running.
pub type ReadWal = fn(&Target) -> LocalBoxFuture<'_, Result<bool>>;

/// Where the distributor is, for someone who has to wait for capture.
#[derive(Clone)]
pub struct Address {
    /// The database.
    pub target: Target,
    read_wal: ReadWal,
    /// Clones share it.
    pub(crate) listener: SharedListener,
}

impl Address {
    /// `read_wal` stands in where a remote publisher has no log reader.
    pub fn new(target: Target, read_wal: ReadWal) -> Self {
        Self { target, read_wal, listener: SharedListener::default() }
    }

    /// That of another database.
    pub fn with_target(&self, target: Target) -> Self {
        Self::new(target, self.read_wal)
    }
}

/// A connection to a database that has the extension of this release.
pub struct Distributor {
    pub(crate) session: Session,
    time_spent: Cell<Duration>,
}

impl Distributor {
    /// It fails where the extension is missing, or of another release.
    pub async fn connect(target: &Target) -> Result<Self> {
        // A report that is lost only keeps the queue a little longer.
        let session = Session::connect(target, &[("synchronous_commit", "'off'")]).await?;
        match session.read("SELECT pg_catalog.to_json(cdc_internal.agent_interface())", &[]).await {
            Ok(INTERFACE) => Ok(Self { session, time_spent: Cell::default() }),
            Ok(..INTERFACE) => {
                let message = format!("the extension in {target} is older than this pgcdc");
                let error = Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
                Err(error.hint("Run ALTER EXTENSION pg_cdc UPDATE there.").retry_as(Retry::Later))
            }
            Ok(other) => {
                let message =
                    format!("the extension in {target} has agent interface {other}, and this pgcdc has {INTERFACE}");
                Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, message)
                    .hint("Use the pgcdc of the extension's release."))
            }
            // A remote publisher has the schema alone.
            Err(error) if error.is(&SqlState::INVALID_SCHEMA_NAME) || error.is(&SqlState::UNDEFINED_FUNCTION) => {
                Err(Error::new(&SqlState::UNDEFINED_OBJECT, format!("the pg_cdc extension is not in {target}"))
                    .hint("Name the database that has it with -d: the publisher's, or its distributor. Or run CREATE EXTENSION pg_cdc in this one."))
            }
            Err(error) => Err(error),
        }
    }

    /// Says goodbye.
    pub async fn close(self) {
        self.session.close().await;
    }

    pub(crate) async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T> {
        self.session.fetch(sql, arguments).await
    }

    /// Calls a function that takes the caller and then `parameters`, and returns nothing.
    pub(crate) async fn tell(&self, function: &str, parameters: &str, arguments: &[&str]) -> Result<()> {
        let sql = format!("SELECT NULL::json FROM cdc_internal.{function}(cdc_internal.caller(), {parameters})");
        self.fetch(&sql, arguments).await
    }

    /// All of them, by name.
    pub async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        self.fetch("SELECT cdc_internal.agent_subscriptions(cdc_internal.caller())", &[]).await
    }

    /// Makes this connection the sign that an agent serves these subscriptions. It also has the DDL followed that could
    /// not wait for its table.
    pub async fn show_presence(&self, subscriptions: &[Subscription], is_once: bool) -> Result<()> {
        let ids = format!("{{{}}}", list(subscriptions.iter().map(|subscription| &subscription.id)));
        self.tell("agent_heartbeat", "$1::uuid[], $2::boolean", &[&ids, &is_once.to_string()]).await?;
        self.fetch("SELECT NULL::json FROM cdc_internal.agent_follow_postponed(cdc_internal.caller())", &[]).await
    }

    /// `None` where the publisher is this database.
    pub async fn remote(&self) -> Result<Option<RemotePublisher>> {
        self.fetch("SELECT cdc_internal.agent_publisher(cdc_internal.caller())", &[]).await
    }

    /// Returns once all that has committed on the publisher is stored. Where a remote publisher has no log reader,
    /// this does one's work, if the role may.
    pub async fn wait_for_capture(&self, address: &Address) -> Result<Lsn> {
        let captured = async {
            loop {
                if let Some(lsn) = self.wait_for_reader().await? {
                    return Ok(lsn);
                } else if !self.remote().await?.is_some_and(|remote| remote.may_read_log) {
                    return self.fetch("SELECT to_json(cdc.wait_for_capture())", &[]).await;
                } else if (address.read_wal)(&address.target).await? {
                    return self.fetch("SELECT to_json(cdc.get_max_lsn())", &[]).await;
                }
            }
        };
        // Capture that is not running is no fault of a subscription, and passes when someone sees to the log reader.
        captured.await.map_err(|error| error.retry_if(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, Retry::Later))
    }

    /// The same, but `None` where no log reader is running for a remote publisher.
    pub async fn wait_for_reader(&self) -> Result<Option<Lsn>> {
        self.fetch("SELECT cdc_internal.agent_wait(cdc_internal.caller())", &[]).await
    }

    /// Has `wait_for_subscriptions` notice any change to one.
    pub async fn listen_for_subscriptions(&self) -> Result<()> {
        self.session.run(&format!("LISTEN {SUBSCRIPTIONS}")).await
    }

    /// Returns once one has changed `since` that time, the connection is lost, or `timeout` has passed.
    pub async fn wait_for_subscriptions(&self, since: Instant, timeout: Duration) {
        let _ = tokio::time::timeout(timeout, self.session.notified(SUBSCRIPTIONS, since)).await;
    }

    /// The JSON that a query gives for the JSON in `$1`. It cannot write, and has times in the user's own zone.
    pub async fn look<T: DeserializeOwned>(&self, sql: &str, argument: impl Serialize) -> Result<T> {
        let (argument, started) = (serde_json::to_string(&argument)?, Instant::now());
        let arguments = [argument.as_str()];
        let (begun, zoned, answer, committed) = tokio::join!(
            biased;
            self.session.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY"),
            self.session.run(IN_OWN_ZONE),
            self.session.read(sql, &arguments),
            self.session.commit()
        );
        self.time_spent.update(|spent| spent + started.elapsed().saturating_sub(self.session.round_trip()));
        begun.and(zoned).and(committed).and(answer)
    }

    /// How long the server has worked on those queries since this was last asked.
    pub fn take_time_spent(&self) -> Duration {
        self.time_spent.take()
    }

    /// Rolls back what an error has left open.
    pub async fn abandon_transaction(&self) -> Result<()> {
        if self.session.open_transaction().is_some() { self.session.roll_back().await } else { Ok(()) }
    }

    /// Whether the connection is known to be lost.
    pub fn is_closed(&self) -> bool {
        self.session.is_closed()
    }

    /// `max_lag` takes the place of the lags at which the diagnosis speaks up by itself.
    pub async fn status(&self, max_lag: Option<Duration>, checks_tables: bool) -> Result<StatusViews> {
        let max_lag = max_lag.map(|lag| format!("{} microseconds", lag.as_micros().min(1 << 60)));
        let sql =
            "SELECT cdc_internal.status(cdc_internal.caller(), ($1::json->>0)::interval, ($1::json->>1)::boolean)";
        self.look(sql, (max_lag, checks_tables)).await
    }

    /// For `cdc.copy_history`.
    pub async fn record_copy(&self, report: &CopyReport) -> Result<()> {
        self.tell("record_copy", "$1::jsonb", &[&json!(report).to_string()]).await
    }
}
