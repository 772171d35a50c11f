//! `pgcdc cutover`: getting a subscriber ready to take the application's writes.
//!
//! It checks that the writers have stopped, before it drains the queue and again at the end. In between it closes a
//! whole database's tables to them, and opens those again if it fails.

mod catalog;
mod sequences;

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use pg_cdc_protocol::documents::{DeliveryStatus, Subscription};
use pgcdc_delivery::{Delivery, Sink, Source};
use pgcdc_distributor::Publisher;
use pgcdc_error::{Error, Result, SqlState, literal, printable};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::catalog::is_same_sql;
use self::catalog::{Contents, Difference, State};
use self::sequences::{Sequence, Setting};
use crate::connections::Connections;
use crate::position::StoredPosition;
use crate::schema::Replica;
use crate::sink::PostgresSink;
use crate::whole::{self, Outcome, Refreshed, Stage};

/// Nothing may be written for this long.
const QUIET: Duration = Duration::from_secs(2);

/// What `pgcdc cutover` did, or would do.
#[derive(Serialize)]
pub struct Report {
    subscription: String,
    is_check: bool,
    sequences: Vec<Setting>,
    unpublished: Vec<Difference>,
    /// For a whole database: what the subscriber had beyond the publisher, and what could not be brought.
    dropped: Vec<String>,
    failures: Vec<String>,
    /// The publisher's tables now refuse writes.
    is_closed: bool,
    /// An earlier run had done it.
    #[serde(skip)]
    pub was_cut_over: bool,
    /// The subscription through which the subscriber now feeds the publisher.
    pub reverse: Option<String>,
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
pub async fn run(mut delivery: Delivery<PostgresSink>, is_check: bool, refreshed: Refreshed) -> Result<Report> {
    delivery.uses_lulls = false;
    let mut sink = delivery.connect().await?;
    let report = cut_over(&mut delivery, &mut sink, is_check, refreshed).await?;
    sink.close().await;
    Ok(report)
}

async fn cut_over(
    delivery: &mut Delivery<PostgresSink>,
    sink: &mut PostgresSink,
    is_check: bool,
    refreshed: Refreshed,
) -> Result<Report> {
    refuse_if_shared(&sink.connections.subscription)?;
    refuse_if_halted(&sink.connections.subscription, is_check)?;
    sink.require_snapshot().await?;
    let connections @ Connections { subscription, publisher, .. } = &*Rc::clone(&sink.connections);
    if subscription.is_whole {
        whole::require_ready(connections).await?;
    }
    if let Some(doubt) = publisher.doubt().await? {
        let message = format!("the subscriber may differ from the publisher: {doubt}");
        return Err(
            Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint("Run pgcdc validate --repair first.")
        );
    }
    let commands = ensure_quiet(publisher, None).await?;
    // Once it is the application's, nothing on the subscriber may be dropped or replaced.
    let is_whole = subscription.is_whole && !is_check && !sink.is_cut_over();
    let large_objects = if is_whole { Some(whole::large_objects(connections).await?) } else { None };
    tokio::time::sleep(QUIET).await;
    ensure_quiet(publisher, Some(commands)).await?;
    if !is_check {
        delivery.catch_up().await?;
    }

    let is_closed = is_whole && publisher.close_tables(true).await?;
    let finished = finish(sink, is_check, (commands, large_objects), refreshed).await;
    if is_closed && !finished.as_ref().is_ok_and(Report::is_complete) {
        publisher.close_tables(false).await?;
    }
    finished.map(|report| Report { is_closed: is_closed && report.is_complete(), ..report })
}

/// What follows once the queue is drained, and had these `commands`. A whole database comes with its `large_objects`.
async fn finish(
    sink: &mut PostgresSink,
    is_check: bool,
    (commands, large_objects): (u64, Option<whole::LargeObjects>),
    mut refreshed: Refreshed,
) -> Result<Report> {
    let connections @ Connections { subscriber, subscription, publisher, .. } = &*Rc::clone(&sink.connections);
    let (mut outcome, was_cut_over) = (Outcome::default(), sink.is_cut_over());
    if let Some(large_objects) = &large_objects {
        sink.require_snapshot().await?;
        outcome = sink.follow_objects(Stage::Cutover).await?;
        sink.copy_contents(Stage::Cutover, large_objects, &mut refreshed, &mut outcome).await?;
    }

    // This fails if the subscription has been paused or otherwise steered meanwhile.
    let Inventory { sequences, mut destinations, identities, mut contents } = publisher.inventory().await?;
    subscriber.begin().await?;
    let replica = Replica::read(subscriber, subscription).await?;
    for (id, table) in replica.tables.live() {
        replica.check_destination(connections, id, table).await?;
    }
    let settings = sequences::set(subscriber, &sequences, is_check).await?;
    subscriber.commit().await?;

    contents.retain(|contents| !subscription.is_whole || !contents.is_copied_at_cutover);
    destinations.extend(settings.iter().filter_map(Setting::new_name));
    contents.extend(sequences.iter().filter_map(Sequence::unread_value));
    let mut unpublished = catalog::compare(connections, &destinations, &identities, contents).await?;
    // A check has altered no sequence, and is to list what the real run would.
    unpublished.retain(|difference| !settings.iter().any(|setting| setting.mends(difference)));

    if large_objects.is_some() && outcome.failures.is_empty() {
        let missing = unpublished.iter().filter(|it| it.state == State::Missing && it.kind != "setting");
        outcome.failures.extend(missing.map(|it| format!("{} {}", it.kind, it.name)));
    }
    if !is_check && outcome.failures.is_empty() {
        ensure_quiet(publisher, Some(commands)).await?;
        let summary = format!("Writes had stopped, the queue was drained, and {} sequences were set.", settings.len());
        publisher.finish_cutover(&summary).await?;
        let writable = Subscription { read_only: false, ..subscription.clone() };
        subscriber.begin().await?;
        StoredPosition::cut_over(subscriber, &writable).await?;
        Replica::read(subscriber, &writable).await?.guard(subscriber, &writable).await?;
        subscriber.commit().await?;
    }
    let (subscription, Outcome { dropped, failures, .. }) = (subscription.name.clone(), outcome);
    Ok(Report {
        subscription,
        is_check,
        sequences: settings,
        unpublished,
        dropped,
        failures,
        is_closed: false,
        was_cut_over,
        reverse: None,
    })
}

fn refuse_if_shared(subscription: &Subscription) -> Result<()> {
    if subscription.origin_column.is_none() && subscription.conflicts.is_none() {
        return Ok(());
    }
    let message = format!("subscription {:?} shares its tables with other writers", subscription.name);
    let hint = "Stop the application, wait with cdc.wait_for_subscription(), and set the sequences yourself.";
    Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint(hint))
}

/// The real run tries a stopped subscription again, as any agent does.
fn refuse_if_halted(subscription: &Subscription, is_check: bool) -> Result<()> {
    let state = match subscription.state {
        _ if subscription.is_paused => "is paused",
        DeliveryStatus::Stopped if is_check => "has stopped",
        _ => return Ok(()),
    };
    let message = format!("subscription {:?} {state}, so its queue cannot be drained", subscription.name);
    Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint("pgcdc status says how to get it going."))
}

/// Returns the queue's count of commands, which must still be `before`.
async fn ensure_quiet(publisher: &Publisher, before: Option<u64>) -> Result<u64> {
    // Writers first: one that commits in between is then counted.
    let writers = publisher.writers().await?;
    publisher.wait_for_capture().await?;
    let commands = publisher.commands().await?;
    let sign = match before {
        _ if !writers.is_empty() => writers.join("; "),
        Some(before) if before != commands => {
            format!("{} changes were committed while it watched", commands.abs_diff(before))
        }
        _ => return Ok(commands),
    };
    Err(Error::new(&SqlState::OBJECT_IN_USE, format!("writes to the published tables have not stopped: {sign}")).hint(
        "Stop the application, or take away its right to write, and run this again. Do not switch before it succeeds.",
    ))
}

impl Report {
    /// False where an object of a whole database could not be brought.
    pub fn is_complete(&self) -> bool {
        self.failures.is_empty()
    }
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
        for (lines, heading) in [
            (&self.dropped, "These were dropped, since the publisher does not have them:"),
            (&self.failures, "These could not be brought:"),
        ] {
            if !lines.is_empty() {
                writeln!(f, "\n{heading}")?;
            }
            lines.iter().try_for_each(|line| writeln!(f, "  {}", printable(line)))?;
        }
        if let Some(reverse) = &self.reverse {
            let name = printable(reverse);
            return writeln!(
                f,
                "\nPoint the application at the subscriber. Its subscription {name:?} feeds the former publisher, whose \
                 tables are read-only now. Run pgcdc agent with the new server as -d. \
                 To go back, cut over that subscription."
            );
        } else if self.is_closed {
            writeln!(f, "\nThe publisher's tables now refuse writes.")?;
        }
        if !self.is_complete() {
            return writeln!(
                f,
                "\nIt has not been cut over. Mend those, or make them there by hand, and run this again."
            );
        } else if self.is_check {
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
