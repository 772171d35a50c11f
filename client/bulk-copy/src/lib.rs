//! `pgcdc copy`.
//!
//! A `request` is opened into a `source` and a `destination`. `arrange` makes a `selection` of columns, and the
//! `steps` by which each row is filtered and each value converted. A plan then picks an engine, and nothing is written
//! until it has. The `job` takes the source's parts to the destination, which commits them as one.
//!
//! The two engines share all conversions, so they give the same result. The fast one works on several parts at a
//! time, and passes on as they are the bytes that both ends agree on: binary COPY, and Parquet's row groups.

#![forbid(unsafe_code)]

mod arrange;
mod batch;
mod csv;
mod delta;
mod destination;
mod files;
mod filter;
mod job;
mod options;
mod parquet;
mod postgres;
mod rejects;
mod report;
mod request;
mod selection;
mod source;
mod steps;

use std::sync::Arc;
use std::time::Instant;

use pg_cdc_protocol::documents::{CopyReport, Fast};
use pgcdc_connection::Target;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use pgcdc_pgcopy::{Plan, Progress, Step};
use pgcdc_tabular::error::Could;
use pgcdc_tabular::pipeline::{guarded, wait};
use tracing::warn;

use self::arrange::arrange;
use self::destination::Destination;
use self::job::Job;
pub use self::options::Options;
use self::rejects::Rejects;
pub use self::report::Outcome;
pub use self::request::Request;
use self::source::Source;
use self::steps::Steps;

/// Plans a copy, and carries it out unless it is only to be explained.
///
/// The work is done on threads of its own, which go on if the future is dropped. To end the process is safe at any
/// time.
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

    let mut report = plan.report(request.names(), options.mode, &progress, started.elapsed());
    (report.rows, report.rejected) = (*loaded.as_ref().unwrap_or(&0), rejects.count);
    report.sqlstate = loaded.as_ref().err().map(|error| error.sqlstate().into());
    if let Some(Err(error)) = request.history.as_ref().map(|history| wait(record(history, &report))) {
        warn!("the copy is not in cdc.copy_history: {error}");
    }
    loaded.map(|_| Outcome::Copied(report))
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

async fn record(history: &Target, report: &CopyReport) -> Result<()> {
    let distributor = Distributor::connect(history).await?;
    distributor.record_copy(report).await?;
    distributor.close().await;
    Ok(())
}
