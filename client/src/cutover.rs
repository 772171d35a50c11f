//! `pgcdc cutover`: getting a subscriber ready to take the application's writes.
//!
//! It stops no writer itself. It checks that they have stopped, before it drains the queue and again at the end.

use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::error::SqlState;

use crate::Failure;
use crate::agent::delivery::Delivery;
use crate::agent::distributor::Subscription;
use crate::agent::ends::Ends;
use crate::agent::schema::Replica;
use crate::agent::{Addresses, named};
use crate::name::{literal, printable};
use crate::session::Session;

/// Nothing may be written for this long.
const QUIET: Duration = Duration::from_secs(2);

/// The subscriber's sequence for column `$2` of table `$1`, or else the one named `$3`.
const COUNTERPART: &str = "
    SELECT json_build_array(seqrelid::regclass, seqincrement, seqmin, seqmax) FROM pg_sequence WHERE seqrelid = coalesce(
        (SELECT s.seqrelid FROM pg_attribute a, LATERAL (
             SELECT objid FROM pg_depend WHERE (refclassid, refobjid, refobjsubid, deptype) = ('pg_class'::regclass, attrelid, attnum, 'i')
             UNION ALL
             SELECT refobjid FROM pg_attrdef f JOIN pg_depend ON (classid, objid) = (f.tableoid, f.oid) WHERE (adrelid, adnum) = (attrelid, attnum)
         ) used(id) JOIN pg_sequence s ON s.seqrelid = id
         WHERE attrelid = to_regclass(nullif($1, '')) AND attname = $2 ORDER BY id = to_regclass($3) DESC LIMIT 1),
        to_regclass($3))";

/// What `pgcdc cutover` did, or would do.
#[derive(Serialize)]
pub struct Report {
    subscription: String,
    is_check: bool,
    sequences: Vec<Setting>,
    unpublished: Vec<Unpublished>,
}

#[derive(Serialize)]
struct Setting {
    sequence: String,
    last_value: i64,
    is_called: bool,
}

#[derive(Serialize, Deserialize)]
struct Unpublished {
    kind: String,
    name: String,
}

#[derive(Deserialize)]
struct Plan {
    sequences: Vec<Sequence>,
    unpublished: Vec<Unpublished>,
}

#[derive(Deserialize)]
struct Sequence {
    name: String,
    /// The destination and column that it serves.
    table: Option<String>,
    column: Option<String>,
    last_value: i64,
    is_called: bool,
    #[serde(rename = "type")]
    type_name: String,
    options: String,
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
    let Plan { sequences, mut unpublished } = survey(&ends, "inventory").await?;
    let (subscriber, mut settings) = (&ends.subscriber, Vec::<Setting>::new());
    subscriber.begin().await?;
    for sequence in sequences {
        match set_sequence(subscriber, &sequence, is_check).await? {
            Some(setting) if settings.iter().any(|done| done.sequence == setting.sequence) => {}
            Some(setting) => settings.push(setting),
            None => unpublished.push(Unpublished { kind: "sequence".into(), name: sequence.name }),
        }
    }
    subscriber.commit().await?;

    if !is_check {
        ensure_quiet(&ends, Some(commands)).await?;
        let Subscription { id, revision, .. } = &ends.subscription;
        let summary = format!("Writes had stopped, the queue was drained, and {} sequences were set.", settings.len());
        ends.distributor
            .tell("cutover_done", ("$1::uuid, $2::integer, $3", &[id, &revision.to_string(), &summary]))
            .await?;
        let writable = Subscription { read_only: false, ..ends.subscription.clone() };
        subscriber.begin().await?;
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

/// `None` where the subscriber has no such sequence. One that is further there is never put back.
async fn set_sequence(subscriber: &Session, sequence: &Sequence, is_check: bool) -> Result<Option<Setting>, Failure> {
    let Sequence { name, table, column, last_value, is_called, type_name, options } = sequence;
    let arguments = [table.as_deref().unwrap_or(""), column.as_deref().unwrap_or(""), name];
    let Some((name, step, least, most)): Option<(String, i64, i64, i64)> =
        subscriber.read(COUNTERPART, &arguments).await?
    else {
        return Ok(None);
    };
    let (theirs, is_used): (i64, bool) =
        subscriber.read(&format!("SELECT json_build_array(last_value, is_called) FROM {name}"), &[]).await?;
    if is_used && (theirs.cmp(last_value) == step.cmp(&0) || theirs == *last_value) {
        return Ok(Some(Setting { sequence: name, last_value: theirs, is_called: true }));
    }
    if !is_check {
        if !(least..=most).contains(last_value) {
            subscriber.run(&format!("ALTER SEQUENCE {name} AS {type_name} {options} RESTART {last_value}")).await?;
        }
        let sql = "SELECT to_json(setval($1::regclass, $2::bigint, $3::boolean))";
        subscriber.read::<i64>(sql, &[&name, &last_value.to_string(), &is_called.to_string()]).await?;
    }
    Ok(Some(Setting { sequence: name, last_value: *last_value, is_called: *is_called }))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Writes to the published tables have stopped.")?;
        if !self.is_check {
            writeln!(f, "The subscriber has every change.")?;
        }
        for Setting { sequence, last_value, is_called } in &self.sequences {
            let (verb, unused) =
                (if self.is_check { "would be" } else { "is" }, if *is_called { "" } else { ", not yet used" });
            writeln!(f, "Sequence {} {verb} at {last_value}{unused}.", printable(sequence))?;
        }
        if !self.unpublished.is_empty() {
            writeln!(f, "\nThese were never published, so the subscriber has them only if you put them there:")?;
            self.unpublished
                .iter()
                .try_for_each(|Unpublished { kind, name }| writeln!(f, "  {kind} {}", printable(name)))?;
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
