//! `pgcdc cutover`: getting a subscriber ready to take the application's writes.
//!
//! It stops no writer itself. It checks that they have stopped, before it drains the queue and again at the end.

mod catalog;
mod sequences;

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::error::SqlState;

use self::catalog::{Contents, Difference, State};
use self::sequences::{Sequence, Setting};
use crate::Failure;
use crate::agent::delivery::Delivery;
use crate::agent::distributor::Subscription;
use crate::agent::ends::Ends;
use crate::agent::position::Position;
use crate::agent::schema::Replica;
use crate::agent::{Addresses, named};
use crate::name::{literal, printable};

/// Nothing may be written for this long.
const QUIET: Duration = Duration::from_secs(2);

/// What `pgcdc cutover` did, or would do.
#[derive(Serialize)]
pub struct Report {
    subscription: String,
    is_check: bool,
    sequences: Vec<Setting>,
    unpublished: Vec<Difference>,
}

/// `cdc_internal.inventory()`.
#[derive(Deserialize)]
struct Inventory {
    sequences: Vec<Sequence>,
    /// By the publisher's name, each table that has another on the subscriber.
    destinations: HashMap<String, String>,
    identities: Value,
    contents: Vec<Contents>,
}

/// With `is_check` it changes nothing, and fails only where the real run would.
pub async fn run(addresses: &Addresses, subscription: &str, is_check: bool) -> Result<Report, Failure> {
    let mut delivery = Delivery::new(named(addresses, subscription).await?, addresses);
    let ends = delivery.connect().await?;
    refuse_if_halted(&ends.subscription, is_check)?;
    ends.require_snapshot().await?;
    if let Some(doubt) = ends.distributor.ask::<Option<String>>("cutover_doubt", &ends.subscription, ("", &[])).await? {
        let message = format!("the subscriber may differ from the publisher: {doubt}");
        return Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint("Run pgcdc validate --repair first."));
    }
    let commands = ensure_quiet(&ends, None).await?;
    tokio::time::sleep(QUIET).await;
    ensure_quiet(&ends, Some(commands)).await?;
    if !is_check {
        delivery.catch_up().await?;
    }

    // This fails if the subscription has been paused or otherwise steered meanwhile.
    let Inventory { sequences, mut destinations, identities, mut contents } = survey(&ends, "inventory").await?;
    let subscriber = &ends.subscriber;
    subscriber.begin().await?;
    let replica = Replica::read(subscriber, &ends.subscription).await?;
    for id in replica.articles() {
        replica.check_destination(&ends, id).await?;
    }
    let settings = sequences::set(subscriber, &sequences, is_check).await?;
    subscriber.commit().await?;

    destinations.extend(settings.iter().filter_map(Setting::new_name));
    contents.extend(sequences.iter().filter_map(Sequence::unread_value));
    let mut unpublished = catalog::compare(&ends, &destinations, &identities, contents).await?;
    // A check has altered no sequence, and is to list what the real run would.
    unpublished.retain(|difference| !settings.iter().any(|setting| setting.mends(difference)));

    if !is_check {
        ensure_quiet(&ends, Some(commands)).await?;
        let Subscription { id, revision, .. } = &ends.subscription;
        let summary = format!("Writes had stopped, the queue was drained, and {} sequences were set.", settings.len());
        ends.distributor
            .tell("cutover_done", ("$1::uuid, $2::integer, $3", &[id, &revision.to_string(), &summary]))
            .await?;
        let writable = Subscription { read_only: false, ..ends.subscription.clone() };
        subscriber.begin().await?;
        Position::cut_over(subscriber, &writable).await?;
        Replica::read(subscriber, &writable).await?.guard(subscriber, &writable).await?;
        subscriber.commit().await?;
    }
    ends.close().await;
    Ok(Report { subscription: subscription.into(), is_check, sequences: settings, unpublished })
}

/// The real run tries a stopped subscription again, as any agent does.
fn refuse_if_halted(subscription: &Subscription, is_check: bool) -> Result<(), Failure> {
    let state = match subscription.state.as_str() {
        _ if subscription.is_paused => "is paused",
        "stopped" if is_check => "has stopped",
        _ => return Ok(()),
    };
    let message = format!("subscription {:?} {state}, so its queue cannot be drained", subscription.name);
    Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .hint("pgcdc status says how to get it going."))
}

/// Calls a function of `sql/plain/inventory.sql` on the publisher.
async fn survey<T: DeserializeOwned>(ends: &Ends, function: &str) -> Result<T, Failure> {
    let Ends { distributor, subscription, .. } = ends;
    let Some(remote) = &ends.remote else {
        return distributor.ask(&format!("cutover_{function}"), subscription, ("", &[])).await;
    };
    loop {
        distributor.wait_for_capture().await?;
        if let Some(articles) = distributor.ask::<Option<Value>>("agent_articles", subscription, ("", &[])).await? {
            return remote.fetch(&format!("SELECT cdc_internal.{function}($1::jsonb)"), &[&articles.to_string()]).await;
        }
    }
}

/// Returns the queue's count of commands, which must still be `before`.
async fn ensure_quiet(ends: &Ends, before: Option<u64>) -> Result<u64, Failure> {
    // Writers first: one that commits in between is then counted.
    let writers: Vec<String> = survey(ends, "writers").await?;
    ends.distributor.wait_for_capture().await?;
    let commands: u64 = ends.distributor.ask("cutover_commands", &ends.subscription, ("", &[])).await?;
    let sign = match before {
        _ if !writers.is_empty() => writers.join("; "),
        Some(before) if before != commands => {
            format!("{} changes were committed while it watched", commands.abs_diff(before))
        }
        _ => return Ok(commands),
    };
    Err(Failure::new(&SqlState::OBJECT_IN_USE, format!("writes to the published tables have not stopped: {sign}"))
        .hint("Stop the application, or take away its right to write, and run this again. Do not switch before it succeeds."))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Writes to the published tables have stopped.")?;
        if !self.is_check {
            writeln!(f, "The subscriber has every change.")?;
        }
        for Setting { sequence, last_value, is_called, .. } in &self.sequences {
            let (verb, unused) =
                (if self.is_check { "would be" } else { "is" }, if *is_called { "" } else { ", not yet used" });
            writeln!(f, "Sequence {} {verb} at {last_value}{unused}.", printable(sequence))?;
        }
        for (state, heading) in [
            (State::Missing, "The subscriber lacks these:"),
            (State::Different, "It has these, but not as the publisher does:"),
            (State::Unchecked, "These were never published, so it has them only if you put them there:"),
        ] {
            let mut listed = self.unpublished.iter().filter(|difference| difference.state == state).peekable();
            if listed.peek().is_some() {
                writeln!(f, "\n{heading}")?;
            }
            listed.try_for_each(|Difference { kind, name, .. }| {
                writeln!(f, "  {}", printable(&format!("{kind} {name}")))
            })?;
        }
        if self.is_check {
            return writeln!(f, "\nNothing was changed. Run it without --check to cut over.");
        }
        let name = literal(&self.subscription);
        writeln!(
            f,
            "\nPoint the application at the subscriber. Then, where pg_cdc is: CALL cdc.drop_subscription({});",
            printable(&name)
        )
    }
}
