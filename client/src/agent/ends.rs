//! The two ends of one subscription: connections to the distributor and to the subscriber.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use pg_cdc_protocol::Lsn;
use serde::de::DeserializeOwned;
use tokio_postgres::error::SqlState;
use tracing::{debug, warn};

use super::Addresses;
use super::advice::advise;
use super::destination::Destination;
use super::distributor::{Distributor, Subscription};
use super::position::Position;
use super::remote::{HAS_SLOT, Remote};
use super::schema::Replica;
use super::snapshot::Staged;
use crate::Failure;
use crate::connection::Target;
use crate::session::Session;

/// How often a transaction on the subscriber that is older than this is checked for waiting on a lock.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub const APPLYING: &[(&str, &str)] = &[
    ("session_replication_role", "'replica'"),
    // A position is reported once it is committed, which must therefore mean flushed.
    ("synchronous_commit", "pg_catalog.replace(pg_catalog.current_setting('synchronous_commit'), 'off', 'local')"),
];

/// Puts in words the processes whose ids the query `{pids}` gives. It leaves out their statements, which hold values.
pub const WHO: &str = "
    SELECT to_json(string_agg(CASE WHEN coalesce(holder, 0) = 0 THEN 'a prepared transaction' ELSE format('process %s (%s)', holder,
               concat_ws(', ', 'role ' || usename::text, nullif(application_name, ''), state,
                         'in a transaction since ' || date_trunc('second', xact_start)::text)) END, ' and '))
    FROM (SELECT DISTINCT * FROM ({pids}) pids) holders(holder) LEFT JOIN pg_stat_activity ON pid = holder";

pub struct Ends {
    pub subscription: Subscription,
    pub distributor: Distributor,
    /// `None` where the publisher is the distributor's own database.
    pub remote: Option<Remote>,
    pub subscriber: Session,
    /// For further connections.
    pub distributor_address: Target,
    pub subscriber_address: Target,
    pub staged: Staged,
    /// To a remote publisher, once it has been polled.
    polling: RefCell<Option<Session>>,
}

impl Ends {
    pub async fn connect(
        distributor: Distributor,
        subscription: Subscription,
        addresses: &Addresses,
    ) -> Result<Self, Failure> {
        let stored = || {
            Target::parse(subscription.subscriber.as_deref().unwrap_or_default()).map_err(|error| {
                Failure::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the subscription's address: {error}"))
                    .hint("Give it one that psql would take with cdc.alter_subscription(), or pass --subscriber.")
            })
        };
        let subscriber_address = addresses.subscriber.clone().map_or_else(stored, Ok)?;
        let subscriber =
            Session::connect(&subscriber_address, APPLYING).await.map_err(|failure| failure.context("subscriber"))?;
        let ends = Self {
            subscription,
            remote: distributor.remote().await?,
            distributor,
            subscriber,
            distributor_address: addresses.distributor.clone(),
            subscriber_address,
            staged: Staged::default(),
            polling: RefCell::default(),
        };
        ends.refuse_itself().await?;
        Position::upgrade(&ends.subscriber).await?;
        Ok(ends)
    }

    /// A physical copy of a server has its identifier, but not its start time.
    async fn refuse_itself(&self) -> Result<(), Failure> {
        let sql = "SELECT to_json(concat_ws(' ', (pg_control_system()).system_identifier, pg_postmaster_start_time(), current_database()))";
        let there = self.subscriber.alone(self.subscriber.read::<String>(sql, &[])).await;
        let there = there.map_err(|failure| failure.context("subscriber"))?;
        let is_here = there == self.distributor.fetch::<String>(sql, &[]).await?;
        let itself = match &self.remote {
            None if is_here => "publisher",
            Some(_) if is_here => "distributor",
            Some(remote) if self.subscriber.alone(self.subscriber.read(HAS_SLOT, &[&remote.slot_name])).await? => {
                "publisher"
            }
            _ => return Ok(()),
        };
        Err(Failure::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the subscriber is the {itself} itself"))
            .hint("Nothing was changed. Give the subscription another database with cdc.alter_subscription()."))
    }

    /// The JSON of a query on the publisher, wherever that is.
    pub async fn ask_publisher<T: DeserializeOwned>(&self, sql: &str) -> Result<T, Failure> {
        match &self.remote {
            Some(remote) => remote.fetch(sql, &[]).await,
            None => self.distributor.fetch(sql, &[]).await,
        }
    }

    /// The same for a query that is run for every transaction, so that a connection is worth keeping.
    pub async fn poll_publisher<T: DeserializeOwned>(&self, sql: &str) -> Result<T, Failure> {
        let Some(remote) = &self.remote else { return self.distributor.fetch(sql, &[]).await };
        let session = match self.polling.take() {
            Some(session) => session,
            None => remote.connect().await?,
        };
        let answer = session.alone(session.read(sql, &[])).await.map_err(|failure| failure.context("publisher"))?;
        self.polling.replace(Some(session));
        Ok(answer)
    }

    /// For a command that makes no first copy: fails unless the subscriber has had its snapshot, and still has its tables.
    pub async fn require_snapshot(&self) -> Result<(), Failure> {
        let Self { subscriber, subscription, .. } = self;
        subscriber.begin().await?;
        if Position::seize(subscriber, subscription).await?.is_none_or(|position| position.epoch != subscription.epoch)
        {
            let message = format!(
                "{} does not have the snapshot of subscription {:?}",
                self.subscriber_address, subscription.name
            );
            let hint = "Check the subscriber's address. If it is right, run pgcdc agent first.";
            return Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
        }
        let (replica, requests) = (
            Replica::read(subscriber, subscription).await?,
            self.distributor.standing(subscription, Lsn(0)).await?.requests,
        );
        let is_awaited = |id| requests.get(&id).is_some_and(|request| replica.lacks(id, request));
        for definition in
            replica.articles().into_iter().filter(|&id| !is_awaited(id)).filter_map(|id| replica.definition(id))
        {
            if let Err(failure) = Destination::find(subscriber, &definition.table()).await {
                return Err(advise(failure, &subscription.name, &self.distributor.articles(subscription).await?));
            }
        }
        subscriber.commit().await
    }

    /// Runs beside the work, and reports whom the subscriber's session waits for. It never gets in the way of that work.
    pub async fn watch(&self) -> Infallible {
        let (mut watcher, mut reported) = (None, None);
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let looked = async {
                let blocker = self.blocker(&mut watcher).await?;
                if blocker != reported {
                    blocker.iter().for_each(|blocker| warn!("waiting for a lock that is held by {blocker}"));
                    self.distributor.report_block(&self.subscription, blocker.as_deref()).await?;
                    reported = blocker;
                }
                Ok::<_, Failure>(())
            };
            if let Err(failure) = looked.await {
                debug!("could not look for locks: {failure}");
                watcher = None;
            }
        }
    }

    async fn blocker(&self, watcher: &mut Option<Session>) -> Result<Option<String>, Failure> {
        let Some(open) = self.subscriber.open_transaction().filter(|open| open.since.elapsed() >= WATCH_INTERVAL)
        else {
            futures_util::future::OptionFuture::from(watcher.take().map(Session::close)).await;
            return Ok(None);
        };
        let watcher = match watcher {
            Some(watcher) => watcher,
            None => watcher.insert(Session::connect(&self.subscriber_address, &[]).await?),
        };
        let sql = WHO.replace("{pids}", &format!("SELECT unnest(pg_blocking_pids({}))", open.backend));
        let blocker: Option<String> = watcher.alone(watcher.read(&sql, &[])).await?;
        Ok(blocker.map(|blocker| format!("{blocker} on the subscriber")))
    }

    pub async fn close(self) {
        tokio::join!(self.subscriber.close(), self.distributor.close());
    }
}
