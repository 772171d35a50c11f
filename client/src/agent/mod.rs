//! The distribution agent: it fills subscribers, and feeds them from the queue.
//!
//! This file finds the subscriptions. Each gets a `delivery` of its own, with its own connections, so
//! that none holds up another. A delivery connects its two `ends`, reads the subscriber's `position`, and takes a
//! `snapshot` if there is none. From then on its `stream` reads the `queue` on the `distributor`, and has it applied
//! (`apply`) to each `destination`, whose `schema` follows the publisher's.
//!
//! The agent keeps nothing of its own. It can be killed, moved or run twice at any time.

mod advice;
pub(crate) mod apply;
mod deferrable;
pub(crate) mod delivery;
pub(crate) mod destination;
pub(crate) mod distributor;
pub(crate) mod ends;
pub(crate) mod position;
mod queue;
pub(crate) mod remote;
pub(crate) mod sandbox;
pub(crate) mod schema;
pub(crate) mod snapshot;
pub(crate) mod stream;
mod writing;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use pg_cdc_protocol::Lsn;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio_postgres::error::SqlState;
use tracing::{error, info, warn};

use self::delivery::{Backoff, Delivery, Goal};
use self::distributor::{Distributor, Subscription};
use self::snapshot::Staged;
use crate::Failure;
use crate::connection::Target;
use crate::status::metrics;

/// The code that a reader of history gets for the same.
fn changes_missing() -> SqlState {
    SqlState::from_code("ZC001")
}

/// Notifications wake the agent. This only keeps it visible as alive, and finds a connection that is dead.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// Where a command finds its servers.
#[derive(Clone)]
pub struct Addresses {
    /// The database that holds the extension.
    pub distributor: Target,
    /// Takes the place of the subscription's stored address.
    pub subscriber: Option<Target>,
}

/// What `pgcdc agent` was asked to do.
pub struct Options {
    /// Its servers.
    pub addresses: Addresses,
    /// The one subscription to serve. Without it, all that have an address.
    pub subscription: Option<String>,
    /// Deliver what has committed so far, and return.
    pub once: bool,
    /// Where to serve metrics.
    pub metrics: Option<SocketAddr>,
}

/// Runs the agent. Unless `once` is set, it returns only for what no retry can mend.
pub async fn run(options: Options) -> Result<(), Failure> {
    let tasks = LocalSet::new();
    if let Some(address) = options.metrics {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Failure::new(&SqlState::SYSTEM_ERROR, format!("could not serve metrics at {address}: {error}"))
                .hint("Give --metrics an address of this machine, with a port that is free.")
        })?;
        info!("serving metrics at http://{}/metrics", listener.local_addr().unwrap_or(address));
        tasks.spawn_local(metrics::serve(listener, options.addresses.distributor.clone()));
    }
    if options.once {
        tasks.run_until(run_once(&options)).await
    } else {
        tasks.run_until(run_continuously(&options)).await
    }
}

/// Logs how a delivery has failed, if it has.
async fn deliver(mut delivery: Delivery, goal: watch::Receiver<Goal>) -> bool {
    delivery.run(goal).await.inspect_err(|failure| error!("{failure}")).is_ok()
}

async fn run_once(options: &Options) -> Result<(), Failure> {
    let distributor = Distributor::connect(&options.addresses.distributor).await?;
    let subscriptions = chosen(&distributor, &options.addresses, options.subscription.as_deref()).await?;
    let unserved = warn_of_unserved(&distributor, options).await?;
    if subscriptions.iter().all(|served| served.is_paused) && unserved.iter().any(|unserved| !unserved.is_paused) {
        let message = "nothing could be delivered, since no subscription that is running has an address";
        let hint = "Give one an address with cdc.alter_subscription(), or pass --subscription and --subscriber.";
        return Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
    }
    if subscriptions.is_empty() {
        info!("there is no subscription to deliver");
        return Ok(());
    }

    distributor.show_presence(&subscriptions, true).await?;

    // Deliveries start on what is queued while the log reader catches up. If it cannot, that is all they get.
    let (set_goal, goal) = watch::channel(Goal::Unknown);
    let captured = async {
        let captured = distributor.wait_for_capture().await;
        set_goal.send_replace(Goal::Until(*captured.as_ref().unwrap_or(&Lsn(u64::MAX))));
        captured
    };
    let deliveries = subscriptions
        .iter()
        .map(|subscription| deliver(Delivery::new(subscription.clone(), &options.addresses), goal.clone()));
    let (captured, delivered) = tokio::select! {
        outcome = async { tokio::join!(captured, join_all(deliveries)) } => outcome,
        never = stay_present(&distributor, &subscriptions) => match never {},
    };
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

/// Without the distributor, deliveries fail by themselves.
async fn stay_present(distributor: &Distributor, subscriptions: &[Subscription]) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let _ = distributor.show_presence(subscriptions, true).await;
    }
}

async fn run_continuously(options: &Options) -> Result<(), Failure> {
    let mut deliveries = HashMap::new();
    let mut backoff = Backoff::default();
    let mut has_connected = false;
    loop {
        let failure = match Distributor::connect(&options.addresses.distributor).await {
            Ok(distributor) => {
                (has_connected, backoff) = (true, Backoff::default());
                let Err(failure) = follow_subscriptions(&distributor, options, &mut deliveries).await;
                failure
            }
            Err(failure) => failure,
        };
        if !failure.is_transient() || failure.is_mistyped() && !has_connected {
            for (_, staged, task) in deliveries.into_values() {
                task.abort();
                staged.sweep().await;
            }
            return Err(failure);
        }
        warn!("{failure}");
        backoff.wait().await;
    }
}

/// Keeps a delivery running for each subscription, by its id, and starts it afresh at each revision. One that has
/// ended is left so until a person or another agent has got the subscription going.
async fn follow_subscriptions(
    distributor: &Distributor,
    options: &Options,
    deliveries: &mut HashMap<String, (i32, Staged, JoinHandle<bool>)>,
) -> Result<std::convert::Infallible, Failure> {
    distributor.listen_for_subscriptions().await?;
    info!("connected to {}", options.addresses.distributor);
    warn_of_unserved(distributor, options).await?;
    loop {
        let subscriptions = chosen(distributor, &options.addresses, options.subscription.as_deref()).await?;
        distributor.show_presence(&subscriptions, false).await?;
        deliveries.retain(|id, (revision, staged, task)| {
            let is_at_rest = |now: &Subscription| now.is_paused || ["stopped", "expired"].contains(&now.state.as_str());
            let now = subscriptions.iter().find(|now| now.id == *id);
            let is_kept = now.is_some_and(|now| now.revision == *revision && (!task.is_finished() || is_at_rest(now)));
            if !is_kept {
                task.abort();
                spawn_local(staged.clone().sweep());
            }
            is_kept
        });
        for subscription in subscriptions {
            deliveries.entry(subscription.id.clone()).or_insert_with(|| {
                let (revision, goal) = (subscription.revision, watch::channel(Goal::Never).1);
                let delivery = Delivery::new(subscription, &options.addresses);
                (revision, delivery.staged.clone(), spawn_local(deliver(delivery, goal)))
            });
        }
        distributor.wait_for_news(HEARTBEAT).await;
    }
}

/// Returns the subscriptions that this agent would serve if they had an address.
async fn warn_of_unserved(distributor: &Distributor, options: &Options) -> Result<Vec<Subscription>, Failure> {
    if options.subscription.is_some() {
        return Ok(Vec::new());
    }
    let mut unserved = distributor.subscriptions().await?;
    unserved.retain(|subscription| subscription.subscriber.is_none());
    for Subscription { name, .. } in &unserved {
        warn!("subscription {name:?} has no address: it needs an agent with --subscription and --subscriber");
    }
    Ok(unserved)
}

/// The subscription of a command that works on one.
pub(crate) async fn named(addresses: &Addresses, name: &str) -> Result<Subscription, Failure> {
    let distributor = Distributor::connect(&addresses.distributor).await?;
    let subscription = chosen(&distributor, addresses, Some(name)).await?.pop().ok_or_else(|| unknown(name));
    distributor.close().await;
    subscription
}

fn unknown(name: &str) -> Failure {
    Failure::new(&SqlState::UNDEFINED_OBJECT, format!("subscription {name:?} does not exist"))
        .hint("pgcdc status lists those that do.")
}

async fn chosen(
    distributor: &Distributor,
    addresses: &Addresses,
    name: Option<&str>,
) -> Result<Vec<Subscription>, Failure> {
    let mut subscriptions = distributor.subscriptions().await?;
    let Some(name) = name else {
        subscriptions.retain(|subscription| subscription.subscriber.is_some());
        return Ok(subscriptions);
    };
    subscriptions.retain(|subscription| subscription.name == name);
    if subscriptions.is_empty() {
        return Err(unknown(name));
    }
    if addresses.subscriber.is_none() && subscriptions.iter().any(|subscription| subscription.subscriber.is_none()) {
        let failure = Failure::new(&SqlState::INVALID_PARAMETER_VALUE, format!("subscription {name:?} has no address"));
        return Err(failure.hint("Say where its subscriber is with --subscriber."));
    }
    Ok(subscriptions)
}
