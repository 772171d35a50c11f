//! `pgcdc move`: the other commands in their order, for one whole database.
//!
//! It keeps no state. Each step finds out whether it has been done, so the command can be interrupted and run again.

use std::future::pending;
use std::io::IsTerminal;

use pgcdc_connection::Target;
use pgcdc_delivery::Goal;
use pgcdc_distributor::Setup;
use pgcdc_error::{Error, Result, SqlState, printable};
use pgcdc_sink_postgres::{cutover, whole};
use tokio::sync::{oneshot, watch};

use crate::agent::named;
use crate::reverse;
use crate::subscribers::Addresses;

/// `None` where it has stopped short of the cutover.
pub async fn run(
    addresses: &Addresses,
    name: &str,
    is_stopped: bool,
    is_reversed: bool,
) -> Result<Option<cutover::Report>> {
    let setup = Setup::open(&addresses.distributor.target).await?;
    if let Some(subscriber) = &addresses.target()? {
        check(&setup, subscriber).await?;
        if is_reversed {
            reverse::check(subscriber).await?;
        }
    }
    setup.publish_all(name).await?;

    let mut delivery = addresses.to_postgres(named(addresses, name).await?)?;
    delivery.uses_lulls = false;
    let mut refreshed = whole::Refreshed::new();
    // Once the application has been stopped, each second counts.
    if !is_stopped || !setup.is_validated(name).await? {
        eprintln!("Copying, and catching up.");
        delivery.catch_up().await?;
        eprintln!("Bringing the other objects.");
        let failures;
        (refreshed, failures) = whole::prepare_cutover(&mut delivery).await?;
        failures.iter().for_each(|failure| eprintln!("  left for the cutover: {}", printable(failure)));
        eprintln!("Validating.");
        let report = addresses.validate(named(addresses, name).await?, false).await?;
        eprintln!("{}", printable(&report.summary()));
        if !report.is_equal {
            let hint = format!(
                "pgcdc validate --subscription {name} --subscriber CONN --repair mends it. Then run this again."
            );
            return Err(Error::new(&SqlState::DATA_CORRUPTED, "the new database differs").hint(hint));
        }
        delivery.catch_up().await?;
    }
    setup.close().await;

    if !is_stopped {
        if !std::io::stdin().is_terminal() {
            eprintln!("\nAll is ready. Stop the application, and then run this again with --cutover.");
            return Ok(None);
        }
        eprintln!("\nAll is ready, and changes go on being delivered. Stop the application, and then press Enter.");
        delivery.uses_lulls = true;
        tokio::select! {
            delivered = delivery.run(watch::channel(Goal::Never).1) => return delivered.map(|()| None),
            () = enter() => {}
        }
    }
    drop(delivery);
    cut_over(addresses, name, (false, is_reversed), refreshed).await.map(Some)
}

/// `pgcdc cutover`.
pub async fn cut_over(
    addresses: &Addresses,
    name: &str,
    (is_check, is_reversed): (bool, bool),
    refreshed: whole::Refreshed,
) -> Result<cutover::Report> {
    match is_reversed {
        true => reverse::run(addresses, name, is_check, refreshed).await,
        false => cutover::run(addresses.to_postgres(named(addresses, name).await?)?, is_check, refreshed).await,
    }
}

/// Fails with all that either end lacks.
async fn check(setup: &Setup, subscriber: &Target) -> Result<()> {
    let mut missing = setup.missing().await?;
    match whole::missing(&setup.publisher().await?, subscriber).await {
        Ok(more) => missing.extend(more),
        Err(error) => missing.push(format!("{error:#}")),
    }
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("the database cannot be moved yet:\n  {}", missing.join("\n  "));
    Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint("Nothing was changed."))
}

/// Returns when a line has been typed. A thread of its own does not keep the program from ending.
async fn enter() {
    let (typed, heard) = oneshot::channel();
    std::thread::spawn(|| {
        std::io::stdin().read_line(&mut String::new()).is_ok_and(|length| length > 0).then(|| typed.send(()))
    });
    if heard.await.is_err() {
        pending().await
    }
}
