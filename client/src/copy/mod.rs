//! The copy engine, which is behind `pgcdc copy` and the snapshot.
//!
//! A `request` is opened into a `source` and a `destination`. The `selection` says which columns go where, and the
//! `steps` how each row is filtered and each `value` converted. A `plan` then picks an engine, and nothing is written
//! until it has. The `job` takes the source's parts down a `pipeline` to the destination, which commits them as one.
//!
//! The two engines share all conversions, so they give the same result. The fast one works on several parts at a
//! time, and passes on as they are the bytes that both ends agree on: binary COPY, and Parquet's row groups.

mod csv;
mod delta;
mod destination;
mod error;
mod files;
mod filter;
mod job;
mod options;
mod parquet;
mod pipeline;
mod plan;
pub(crate) mod postgres;
mod progress;
mod rejects;
mod report;
mod request;
mod selection;
mod source;
mod steps;
mod store;
mod value;

use std::sync::Arc;
use std::time::Instant;

use tracing::warn;

use self::destination::Destination;
pub(crate) use self::destination::Mode;
use self::error::{Could, Result, refusal};
use self::filter::Filter;
use self::job::Job;
pub use self::options::Options;
pub(crate) use self::options::default_jobs;
use self::pipeline::{guarded, wait};
pub use self::plan::Plan;
use self::plan::Step;
pub(crate) use self::plan::{Engine, Fast};
pub(crate) use self::progress::Progress;
use self::rejects::Rejects;
pub use self::report::{Outcome, Report};
pub use self::request::Request;
use self::source::Source;
use self::steps::Steps;
use self::value::Type;
use crate::agent::distributor::Distributor;
use crate::connection::Target;

/// Plans a copy, and carries it out unless it is only to be explained.
///
/// The work is done on threads of its own, which go on if the future is dropped. To end the process is safe at any time.
pub async fn run(request: Request) -> Result<Outcome> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .could("start", "the copy")?;
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let _entered = runtime.enter();
        let _ = sender.send(guarded(|| plan_and_copy(&request)));
    });
    receiver.await.could("finish", "the copy")?
}

fn plan_and_copy(request: &Request) -> Result<Outcome> {
    let (options, started) = (&request.options, Instant::now());
    if let Some(history) = &request.history {
        // Better to hear now that the copy could not be recorded.
        wait(async { Distributor::connect(history).await.map(drop) })?;
    }
    let helpers = if options.fast == Fast::Off { 0 } else { request.jobs() };
    let (mut source, destination) = (request.open_source(helpers)?, request.open_destination()?);
    let steps = arrange(options, &mut *source, &*destination, helpers)?;
    let plan =
        Plan::new(describe(options, &*source, &steps, &*destination), source.size(), options.fast, request.jobs());
    if options.explain {
        return Ok(Outcome::Explained(plan));
    }
    plan.check("--fast auto takes the standard engine for it.")?;

    let (progress, mut rejects) =
        (Arc::new(Progress::default()), Rejects::create(request.rejects.as_ref(), options.mode)?);
    progress.expect(source.size().unwrap_or(0));
    let shown = progress.clone();
    let display = tokio::spawn(async move { shown.show().await });
    let loaded = destination.load(Job {
        engine: plan.engine,
        source: &*source,
        steps: &steps,
        rejects: &mut rejects,
        progress: &progress,
    });
    display.abort();
    let _ = wait(display);

    let mut report = Report::new(request.names(), options.mode, &plan, &progress, started.elapsed());
    (report.rows, report.rejected) = (*loaded.as_ref().unwrap_or(&0), rejects.count);
    report.sqlstate = loaded.as_ref().err().map(|failure| failure.sqlstate().into());
    if let Some(Err(failure)) = request.history.as_ref().map(|history| wait(record(history, &report))) {
        warn!("the copy is not in cdc.copy_history: {failure}");
    }
    loaded.map(|_| Outcome::Copied(report))
}

/// Decides which columns go where, and as what.
fn arrange(options: &Options, source: &mut dyn Source, destination: &dyn Destination, jobs: usize) -> Result<Steps> {
    let mut picks = selection::select(source.columns(), options)?;
    if let Some(targets) = destination.columns() {
        selection::aim(&mut picks, targets, options.no_header && source.is_spelt() && options.rename.is_empty())?;
        if picks.iter().filter_map(|pick| pick.target).any(|place| !targets[place].is_nullable) {
            source.rule_out_null_rows();
        }
    }
    let is_new_table = destination.has_defaults() && destination.columns().is_none();
    if let Some((_, name)) = picks
        .iter()
        .filter_map(|pick| pick.cast.as_ref())
        .find(|(kind, _)| matches!(kind, Type::Other) && !is_new_table)
    {
        let hint = "It knows boolean, smallint, integer, bigint, real, double, numeric, date, time, timestamp, timestamptz, \
                    text, varchar, bytea, uuid, json and their arrays. A new table may have any type of its server's.";
        return Err(refusal(format!("--cast does not know the type {name}"), hint));
    }

    // A database does the filtering itself.
    let filter = options.filter.as_deref().filter(|_| source.as_query().is_none());
    let filtered = filter.map(|text| Filter::survey(text, source.columns())).transpose()?.unwrap_or_default();
    source.settle(&selection::needs(source.columns().len(), &picks, destination.columns(), &filtered), jobs)?;
    let filter = filter.map(|text| Filter::new(text, source.columns())).transpose()?;
    let steps = Steps::new(source, picks, filter, destination, options.spelling())?;
    if !source.is_spelt() {
        options.refuse_idle_flags(&steps, destination)?;
    }
    destination.check(&steps).map(|()| steps)
}

fn describe(options: &Options, source: &dyn Source, steps: &Steps, destination: &dyn Destination) -> Vec<Step> {
    let filtering =
        if steps.has_filter() { "each part tests its own rows" } else { "the source's server tests the rows" };
    let between = [
        (options.filter.is_some(), "--where", filtering),
        (!options.columns.is_empty(), "--columns", "the others are not converted"),
        (!options.rename.is_empty(), "--rename", "it changes no value"),
        (!options.cast.is_empty(), "--cast", "each part converts its own values"),
    ];
    let between = between.into_iter().filter(|step| step.0).map(|(_, step, reason)| Step::fast(step, reason));
    [source.step()].into_iter().chain(between).chain([destination.step(source, steps)]).collect()
}

async fn record(history: &Target, report: &Report) -> Result<()> {
    let distributor = Distributor::connect(history).await?;
    distributor.tell("record_copy", ("$1::jsonb", &[&serde_json::json!(report).to_string()])).await?;
    distributor.close().await;
    Ok(())
}
