//! `pgcdc agent`: it finds the subscriptions, and keeps each of them delivered.
//!
//! Each gets a delivery of its own, with its own connections, so that none holds up another. They are spread
//! over a thread for each core.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::num::NonZero;
use std::thread::available_parallelism;
use std::time::Instant;

use futures_util::future::join_all;
use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{DeliveryStatus, Subscription};
use pgcdc_delivery::{Goal, HEARTBEAT};
use pgcdc_distributor::Distributor;
use pgcdc_error::retry::despite_outages;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_monitor::metrics;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio_util::task::LocalPoolHandle;
use tracing::{error, info, warn};

use crate::subscribers::Addresses;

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
pub async fn run(options: Options) -> Result<()> {
    if let Some(address) = options.metrics {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Error::new(&SqlState::SYSTEM_ERROR, format!("could not serve metrics at {address}: {error}"))
                .hint("Give --metrics an address of this machine, with a port that is free.")
        })?;
        info!("serving metrics at http://{}/metrics", listener.local_addr().unwrap_or(address));
        tokio::spawn(metrics::serve(listener, options.addresses.distributor.target.clone()));
    }
    if options.once { run_once(&options).await } else { run_continuously(&options).await }
}

/// Delivers a subscription until its goal, or until `stop`. It logs how it has failed, if it has.
async fn deliver(
    subscription: Subscription,
    addresses: Addresses,
    goal: watch::Receiver<Goal>,
    stop: impl Future<Output = ()>,
) -> bool {
    let outcome = addresses.deliver(subscription, goal, stop).await;
    outcome.inspect_err(|error| error!("{error}")).is_ok()
}

fn threads() -> LocalPoolHandle {
    LocalPoolHandle::new(available_parallelism().map_or(1, NonZero::get))
}

async fn run_once(options: &Options) -> Result<()> {
    let distributor = Distributor::connect(&options.addresses.distributor.target).await?;
    let subscriptions = chosen(&distributor, &options.addresses, options.subscription.as_deref()).await?;
    let unserved = warn_of_unserved(&distributor, options).await?;
    if subscriptions.iter().all(|served| served.is_paused) && unserved.iter().any(|unserved| !unserved.is_paused) {
        let message = "nothing could be delivered, since no subscription that is running has an address";
        let hint = "Give one an address with cdc.alter_subscription(), or pass --subscription and --subscriber.";
        return Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
    }
    if subscriptions.is_empty() {
        info!("there is no subscription to deliver");
        return Ok(());
    }

    distributor.show_presence(&subscriptions, true).await?;

    // Deliveries start on what is queued while the log reader catches up. If it cannot, that is all they get.
    let (set_goal, goal) = watch::channel(Goal::Unknown);
    let captured = async {
        let captured = distributor.wait_for_capture(&options.addresses.distributor).await;
        set_goal.send_replace(Goal::Until(*captured.as_ref().unwrap_or(&Lsn(u64::MAX))));
        captured
    };
    let threads = threads();
    let deliveries = subscriptions.iter().map(|subscription| {
        let (subscription, addresses, goal) = (subscription.clone(), options.addresses.clone(), goal.clone());
        threads.spawn_pinned(|| deliver(subscription, addresses, goal, pending()))
    });
    let (captured, delivered) = tokio::select! {
        outcome = async { tokio::join!(captured, join_all(deliveries)) } => outcome,
        never = stay_present(&distributor, &subscriptions) => match never {},
    };
    distributor.close().await;

    captured.map_err(|error| error.context("only what was already queued could be delivered"))?;
    match delivered.iter().filter(|is_done| !matches!(is_done, Ok(true))).count() {
        0 => Ok(()),
        failed => Err(Error::new(
            &SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("{failed} of {} subscriptions could not be delivered", delivered.len()),
        )),
    }
}

/// Without the distributor, deliveries fail by themselves.
async fn stay_present(distributor: &Distributor, subscriptions: &[Subscription]) -> Infallible {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let _ = distributor.show_presence(subscriptions, true).await;
    }
}

/// The delivery of one revision of a subscription. It stops when `stop` is dropped.
struct Running {
    revision: i32,
    stop: oneshot::Sender<()>,
    task: JoinHandle<bool>,
}

async fn run_continuously(options: &Options) -> Result<()> {
    let (mut deliveries, threads) = (HashMap::new(), threads());
    let connect = async || Distributor::connect(&options.addresses.distributor.target).await;
    let Err(error) = despite_outages(connect, async |distributor| {
        follow_subscriptions(&distributor, options, &threads, &mut deliveries).await
    })
    .await;
    for Running { stop, task, .. } in deliveries.into_values() {
        drop(stop);
        let _ = task.await;
    }
    Err(error)
}

/// Keeps a delivery running for each subscription, by its id, and starts it afresh at each revision. One that has
/// ended is left so until a person or another agent has got the subscription going.
async fn follow_subscriptions(
    distributor: &Distributor,
    options: &Options,
    threads: &LocalPoolHandle,
    deliveries: &mut HashMap<String, Running>,
) -> Result<Infallible> {
    distributor.listen_for_subscriptions().await?;
    info!("connected to {}", options.addresses.distributor.target);
    warn_of_unserved(distributor, options).await?;
    loop {
        let started = Instant::now();
        let subscriptions = chosen(distributor, &options.addresses, options.subscription.as_deref()).await?;
        distributor.show_presence(&subscriptions, false).await?;
        deliveries.retain(|id, Running { revision, task, .. }| {
            let is_at_rest = |now: &Subscription| {
                now.is_paused || matches!(now.state, DeliveryStatus::Stopped | DeliveryStatus::Expired)
            };
            let now = subscriptions.iter().find(|now| now.id == *id);
            now.is_some_and(|now| now.revision == *revision && (!task.is_finished() || is_at_rest(now)))
        });
        for subscription in subscriptions {
            deliveries.entry(subscription.id.clone()).or_insert_with(|| {
                let (revision, goal, (stop, stopped)) =
                    (subscription.revision, watch::channel(Goal::Never).1, oneshot::channel());
                let addresses = options.addresses.clone();
                let task = threads.spawn_pinned(|| deliver(subscription, addresses, goal, async { _ = stopped.await }));
                Running { revision, stop, task }
            });
        }
        distributor.wait_for_subscriptions(started, HEARTBEAT).await;
    }
}

/// Returns the subscriptions that this agent would serve if they had an address.
async fn warn_of_unserved(distributor: &Distributor, options: &Options) -> Result<Vec<Subscription>> {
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

/// The subscription of this name, for a command that works on one.
pub async fn named(addresses: &Addresses, name: &str) -> Result<Subscription> {
    let distributor = Distributor::connect(&addresses.distributor.target).await?;
    let subscription = chosen(&distributor, addresses, Some(name)).await?.pop().ok_or_else(|| unknown(name));
    distributor.close().await;
    subscription
}

fn unknown(name: &str) -> Error {
    Error::new(&SqlState::UNDEFINED_OBJECT, format!("subscription {name:?} does not exist"))
        .hint("pgcdc status lists those that do.")
}

async fn chosen(distributor: &Distributor, addresses: &Addresses, name: Option<&str>) -> Result<Vec<Subscription>> {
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
        let error = Error::new(&SqlState::INVALID_PARAMETER_VALUE, format!("subscription {name:?} has no address"));
        return Err(error.hint("Say where its subscriber is with --subscriber."));
    }
    Ok(subscriptions)
}
