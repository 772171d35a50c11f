//! One subscription's connections to its publisher and its subscriber.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use pg_cdc_protocol::documents::Subscription;
use pgcdc_connection::{Session, Target, describe_processes};
use pgcdc_delivery::Source;
use pgcdc_distributor::Publisher;
use pgcdc_error::{Error, Result, SqlState};
use tracing::{debug, warn};

use crate::relay::Relay;
use crate::staged::{APPLYING, Staged};
use crate::two_way::Nodes;

/// How often a transaction on the subscriber that is older than this is checked for waiting on a lock.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// A subscriber, as it outlasts any connection.
pub struct Subscriber {
    address: Option<Target>,
    pub(crate) staged: Staged,
}

impl Subscriber {
    /// An `address` takes the place of the subscription's stored one.
    pub fn at(address: Option<Target>) -> Self {
        Self { address, staged: Staged::default() }
    }
}

pub struct Connections {
    pub subscription: Subscription,
    pub publisher: Rc<Publisher>,
    pub subscriber: Session,
    /// For further connections.
    pub subscriber_address: Target,
    pub relay: Relay,
    /// `None` unless the subscription is two-way, and the subscriber can send changes back.
    pub nodes: Option<Nodes>,
    pub staged: Staged,
    /// DDL is asking for a lock in short tries, between which no catalog shows whom it waits for.
    pub is_waiting: Cell<bool>,
}

impl Connections {
    pub async fn open(Subscriber { address, staged }: &Subscriber, publisher: Rc<Publisher>) -> Result<Self> {
        let subscription = publisher.subscription().clone();
        let stored = || {
            Target::parse(subscription.subscriber.as_deref().unwrap_or_default()).map_err(|error| {
                Error::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the subscription's address: {error}"))
                    .remedy("Give it one that psql would take with cdc.alter_subscription(), or pass --subscriber.")
            })
        };
        let subscriber_address = address.clone().map_or_else(stored, Ok)?;
        let subscriber =
            Session::connect(&subscriber_address, APPLYING).await.map_err(|error| error.context("subscriber"))?;
        publisher.refuse_itself(&subscriber).await?;
        let relay = Relay::read(&subscriber).await?;
        let nodes = match subscription.conflicts {
            Some(_) => Nodes::read(&publisher, &subscriber, relay).await?,
            None => None,
        };
        Ok(Self {
            relay: Relay { is_echo: nodes.is_some(), ..relay },
            nodes,
            subscription,
            publisher,
            subscriber,
            subscriber_address,
            staged: staged.clone(),
            is_waiting: Cell::default(),
        })
    }

    /// Opens a transaction on the subscriber that may change its tables, and is for no one transaction of the stream.
    pub async fn begin(&self) -> Result<()> {
        self.subscriber.begin().await?;
        self.relay.mark(&self.subscriber, None).await
    }

    async fn blocker(&self, watcher: &mut Option<Session>) -> Result<Option<String>> {
        let Some(open) = self.subscriber.open_transaction().filter(|open| open.since.elapsed() >= WATCH_INTERVAL)
        else {
            futures_util::future::OptionFuture::from(watcher.take().map(Session::close)).await;
            return Ok(None);
        };
        let watcher = match watcher {
            Some(watcher) => watcher,
            None => watcher.insert(Session::connect(&self.subscriber_address, &[]).await?),
        };
        let sql = describe_processes(&format!("SELECT unnest(pg_blocking_pids({}))", open.backend));
        let blocker: Option<String> = watcher.fetch(&sql, &[]).await?;
        Ok(blocker.map(|blocker| format!("{blocker} on the subscriber")))
    }
}

/// Runs beside the work, and reports whom the `current` session on the subscriber waits for. It never gets in the way
/// of that work.
pub async fn watch(current: impl Fn() -> Option<Rc<Connections>>) -> Infallible {
    let (mut watcher, mut reported) = (None, None);
    loop {
        let is_between_tries = current().is_some_and(|connections| connections.is_waiting.get()) && reported.is_none();
        tokio::time::sleep(if is_between_tries { WATCH_INTERVAL / 20 } else { WATCH_INTERVAL }).await;
        let Some(connections) = current() else { continue };
        let looked = async {
            let blocker = connections.blocker(&mut watcher).await?;
            if blocker != reported && (blocker.is_some() || !connections.is_waiting.get()) {
                blocker.iter().for_each(|blocker| warn!("waiting for a lock that is held by {blocker}"));
                connections.publisher.report_blocker(blocker.as_deref()).await?;
                reported = blocker;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = looked.await {
            debug!("could not look for locks: {error}");
            watcher = None;
        }
    }
}
