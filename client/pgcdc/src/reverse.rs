//! `pgcdc cutover --reverse`: a cutover after which the new server feeds the former one.
//!
//! Writes have stopped and the queue is drained, so the two are equal, and the way back needs no copy. Like `pgcdc move`
//! it keeps no state, and can be run again for as long as the subscription that it cuts over exists.

use pgcdc_connection::Target;
use pgcdc_delivery::{Delivery, Source};
use pgcdc_distributor::{Publisher, Setup};
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sink_postgres::cutover::{self, Report};
use pgcdc_sink_postgres::whole::Refreshed;
use pgcdc_sink_postgres::{PostgresSink, Subscriber};

use crate::agent::named;
use crate::subscribers::Addresses;

/// Tells the way back from the way there. The way back of that has the first name again.
const SUFFIX: &str = "_reverse";

/// Fails with all that the subscriber lacks to be a publisher.
pub async fn check(subscriber: &Target) -> Result<()> {
    let setup = Setup::open(subscriber).await?;
    let missing = setup.missing_to_publish_back().await?;
    setup.close().await;
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("the new server cannot feed the former one yet:\n  {}", missing.join("\n  "));
    Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint("Nothing was changed."))
}

/// With `is_check` it changes nothing.
pub async fn run(addresses: &Addresses, name: &str, is_check: bool, refreshed: Refreshed) -> Result<Report> {
    let subscription = named(addresses, name).await?;
    let new = addresses.subscriber.as_ref().or(subscription.subscriber.as_ref());
    let new = Target::parse(new.map_or("", String::as_str))?;
    let delivery = addresses.to_postgres(subscription.clone())?;
    let mut former = Publisher::connect(&addresses.distributor, &subscription).await?;
    former.refresh().await?;
    let (old, _) = (former.target()?, former.forward().await?);
    let address = old.to_store()?;
    check(&new).await?;

    let mut report = cutover::run(delivery, is_check, refreshed).await?;
    if is_check || !report.is_complete() {
        return Ok(report);
    }
    let name = name.strip_suffix(SUFFIX).filter(|first| !first.is_empty()).map_or(name.to_owned() + SUFFIX, Into::into);
    let back = Addresses::new(addresses.distributor.with_target(new.clone()), None)?;
    let catch_up = async || {
        let (subscription, subscriber) = (named(&back, &name).await?, Subscriber::at(Some(old.clone())));
        Delivery::<PostgresSink>::new(subscription, back.distributor.clone(), subscriber).catch_up().await
    };
    let declared = async {
        former.refresh().await?;
        let setup = Setup::open(&new).await?;
        // The application may have written there since an earlier cutover.
        setup.publish_back(&name, &address, &former.forward().await?, report.was_cut_over).await?;
        setup.close().await;
        // That makes the tables read-only, so that no straggler gets in when they are opened.
        if !report.was_cut_over {
            catch_up().await?;
        }
        former.close_tables(false).await?;
        former.unsubscribe().await
    };
    declared.await.map_err(|error| {
        error.context("it has been cut over, but there is no way back yet").hint("Mend that, and run this again.")
    })?;
    former.close().await;
    catch_up().await?;
    report.reverse = Some(name);
    Ok(report)
}
