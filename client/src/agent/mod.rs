//! The distribution agent: it fills subscribers, and feeds them from the queue.
//!
//! This file finds the subscriptions. Each gets a `delivery` of its own, with its own connections, so
//! that none holds up another. A delivery reads the subscriber's `position`, takes a `snapshot` if there
//! is none, and from then on reads the `queue` on the `distributor` and has it applied (`apply`).
//!
//! The agent keeps nothing of its own. It can be killed, moved or run twice at any time.

mod apply;
mod delivery;
mod destination;
mod distributor;
mod position;
mod queue;
mod snapshot;

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use pg_cdc_protocol::Lsn;
use tokio::sync::watch;
use tokio::task::{JoinHandle, LocalSet};
use tokio_postgres::error::SqlState;
use tracing::{info, warn};

use self::delivery::{Backoff, Delivery, Goal};
use self::distributor::{Distributor, Subscription};
use crate::Failure;
use crate::connection::Target;

/// The way out where a subscriber cannot be brought up to date from the queue.
pub(crate) const START_OVER: &str = "Drop the subscription, empty the subscriber's tables, and create it again.";

/// The code that a reader of history gets for the same.
fn changes_missing() -> SqlState {
    SqlState::from_code("ZC001")
}

/// Notifications wake the agent. This only keeps it visible as alive, and finds a connection that is dead.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// What `pgcdc agent` was asked to do.
pub struct Options {
    /// The database that holds the extension.
    pub distributor: Target,
    /// The one subscription to serve. Without it, all that have an address.
    pub subscription: Option<String>,
    /// Takes the place of that subscription's address.
    pub subscriber: Option<Target>,
    /// Deliver what has committed so far, and return.
    pub once: bool,
}

/// Runs the agent. Unless `once` is set, it returns only for what no retry can mend.
pub async fn run(options: Options) -> Result<(), Failure> {
    if options.once { run_once(&options).await } else { LocalSet::new().run_until(run_continuously(&options)).await }
}

async fn run_once(options: &Options) -> Result<(), Failure> {
    let distributor = Distributor::connect(&options.distributor).await?;
    let subscriptions = chosen(&distributor, options).await?;
    warn_of_unserved(&distributor, options).await?;
    if subscriptions.is_empty() {
        info!("no subscription has an address, so there is nothing to deliver");
        return Ok(());
    }

    // Deliveries start on what is queued while the log reader catches up. If it cannot, that is all they get.
    let (set_goal, goal) = watch::channel(Goal::Unknown);
    let captured = async {
        let captured = distributor.wait_for_capture().await;
        set_goal.send_replace(Goal::Until(*captured.as_ref().unwrap_or(&Lsn(u64::MAX))));
        captured
    };
    let deliveries =
        subscriptions.into_iter().map(|subscription| Delivery::new(subscription, options, goal.clone()).run());
    let (captured, delivered) = tokio::join!(captured, join_all(deliveries));
    distributor.close().await;

    captured.map_err(|failure| failure.context("only what was already queued could be delivered"))?;
    match delivered.iter().filter(|&&is_done| !is_done).count() {
        0 => Ok(()),
        failed => Err(Failure::new(
            &SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("{failed} of {} subscriptions could not be delivered", delivered.len()),
        )),
    }
}

async fn run_continuously(options: &Options) -> Result<(), Failure> {
    let mut deliveries = HashMap::new();
    let mut backoff = Backoff::default();
    let mut has_connected = false;
    loop {
        let failure = match Distributor::connect(&options.distributor).await {
            Ok(distributor) => {
                (has_connected, backoff) = (true, Backoff::default());
                let Err(failure) = follow_subscriptions(&distributor, options, &mut deliveries).await;
                failure
            }
            Err(failure) => failure,
        };
        // Whoever has just started us is there to read of a mistyped name or password.
        let is_mistyped =
            [SqlState::INVALID_CATALOG_NAME, SqlState::INVALID_PASSWORD].iter().any(|code| failure.is(code));
        if !failure.is_transient() || is_mistyped && !has_connected {
            return Err(failure);
        }
        warn!("{failure}");
        backoff.wait().await;
    }
}

/// Starts a delivery for each new subscription, and ends it when that is dropped. One that has stopped
/// stays in `deliveries`, and so is not started again.
async fn follow_subscriptions(
    distributor: &Distributor,
    options: &Options,
    deliveries: &mut HashMap<String, JoinHandle<bool>>,
) -> Result<std::convert::Infallible, Failure> {
    distributor.listen_for_subscriptions().await?;
    info!("connected to {}", options.distributor);
    warn_of_unserved(distributor, options).await?;
    loop {
        let subscriptions = chosen(distributor, options).await?;
        for (_, dropped) in
            deliveries.extract_if(|id, _| !subscriptions.iter().any(|subscription| subscription.id == *id))
        {
            dropped.abort();
        }
        for subscription in subscriptions {
            deliveries.entry(subscription.id.clone()).or_insert_with(|| {
                let (_, goal) = watch::channel(Goal::Never);
                tokio::task::spawn_local(Delivery::new(subscription, options, goal).run())
            });
        }
        distributor.wait_for_news(HEARTBEAT).await;
    }
}

async fn warn_of_unserved(distributor: &Distributor, options: &Options) -> Result<(), Failure> {
    if options.subscription.is_none() {
        for Subscription { name, .. } in
            distributor.subscriptions().await?.iter().filter(|pulled| pulled.subscriber.is_none())
        {
            warn!("subscription {name:?} has no address: it needs an agent with --subscription and --subscriber");
        }
    }
    Ok(())
}

async fn chosen(distributor: &Distributor, options: &Options) -> Result<Vec<Subscription>, Failure> {
    let mut subscriptions = distributor.subscriptions().await?;
    let Some(name) = &options.subscription else {
        subscriptions.retain(|subscription| subscription.subscriber.is_some());
        return Ok(subscriptions);
    };
    subscriptions.retain(|subscription| subscription.name == *name);
    if subscriptions.is_empty() {
        let failure = Failure::new(&SqlState::UNDEFINED_OBJECT, format!("subscription {name:?} does not exist"));
        return Err(failure.hint("cdc.subscription_status lists those that do."));
    }
    if options.subscriber.is_none() && subscriptions.iter().any(|subscription| subscription.subscriber.is_none()) {
        let failure = Failure::new(&SqlState::INVALID_PARAMETER_VALUE, format!("subscription {name:?} has no address"));
        return Err(failure.hint("Say where its subscriber is with --subscriber."));
    }
    Ok(subscriptions)
}
