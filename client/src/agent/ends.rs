//! The two ends of one subscription: connections to the distributor and to the subscriber.

use std::convert::Infallible;
use std::time::Duration;

use tokio_postgres::error::SqlState;
use tracing::{debug, warn};

use super::Addresses;
use super::distributor::{Distributor, Subscription};
use crate::Failure;
use crate::connection::Target;
use crate::session::Session;

/// How often a transaction on the subscriber that is older than this is checked for waiting on a lock.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

const APPLYING: &[(&str, &str)] = &[
    ("session_replication_role", "'replica'"),
    // A position is reported once it is committed, which must therefore mean flushed.
    ("synchronous_commit", "pg_catalog.replace(pg_catalog.current_setting('synchronous_commit'), 'off', 'local')"),
];

/// Puts in words the processes whose ids the query `{pids}` gives. It leaves out their statements, which hold values.
pub const WHO: &str = "
    SELECT to_json(string_agg(CASE WHEN coalesce(holder, 0) = 0 THEN 'a prepared transaction' ELSE format('process %s (%s)', holder,
               concat_ws(', ', 'role ' || usename, nullif(application_name, ''), state,
                         'in a transaction since ' || date_trunc('second', xact_start))) END, ' and '))
    FROM (SELECT DISTINCT * FROM ({pids}) pids) holders(holder) LEFT JOIN pg_stat_activity ON pid = holder";

pub struct Ends {
    pub subscription: Subscription,
    pub distributor: Distributor,
    pub subscriber: Session,
    /// For further connections.
    pub distributor_address: Target,
    pub subscriber_address: Target,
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
            distributor,
            subscriber,
            distributor_address: addresses.distributor.clone(),
            subscriber_address,
        };
        ends.refuse_loop().await?;
        Ok(ends)
    }

    /// A physical copy of a server has its identifier, but not its start time.
    async fn refuse_loop(&self) -> Result<(), Failure> {
        let sql = "SELECT to_json(concat_ws(' ', (pg_control_system()).system_identifier, pg_postmaster_start_time(), current_database()))";
        let there: String = self.subscriber.alone(self.subscriber.read(sql, &[])).await.map_err(|failure| {
            if !failure.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
                return failure.context("subscriber");
            }
            let grant =
                format!("GRANT SET ON PARAMETER session_replication_role TO {}", self.subscriber_address.user());
            failure.context("subscriber").hint(format!("Connect as a superuser, or have one run {grant}."))
        })?;
        if there == self.distributor.fetch::<String>(sql, &[]).await? {
            return Err(Failure::new(&SqlState::INVALID_PARAMETER_VALUE, "the subscriber is the publisher itself")
                .hint("Nothing was changed. Give the subscription another database with cdc.alter_subscription()."));
        }
        Ok(())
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
