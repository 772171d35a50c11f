//! Moving a snapshot's rows with the copy engine: the plan, the parts, and word of how far they are.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use pg_cdc_protocol::ArticleId;
use tracing::debug;

use super::reading::{Reading, could_not_copy};
use super::staging::{Load, Staging};
use crate::Failure;
use crate::agent::distributor::Article;
use crate::agent::ends::Ends;
use crate::agent::sandbox::Reader;
use crate::agent::schema::Claim;
use crate::agent::writing::{Hold, send};
use crate::copy::postgres::parts::Extent;
use crate::copy::postgres::relay::Format;
use crate::copy::{Engine, Mode, Plan, Progress, Report, default_jobs};
use crate::name::list;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// So many tables are named in `cdc.copy_history`.
const NAMED_TABLES: usize = 5;

pub struct Loaded {
    pub rows: HashMap<ArticleId, u64>,
    plan: Plan,
    progress: Progress,
    started: Instant,
}

impl Loaded {
    /// For when the indexes are there too.
    pub fn report(&self, ends: &Ends, articles: &[Article]) -> Report {
        let tables = match articles.len() {
            1..=NAMED_TABLES => list(articles.iter().map(|article| format!("{}.{}", article.schema, article.name))),
            count => format!("{count} tables"),
        };
        let names = (tables, ends.subscriber_address.to_string());
        Report::new(names, Mode::Replace, &self.plan, &self.progress, self.started.elapsed())
    }
}

/// Gives the claimed tables their rows, and ends `reading`.
pub async fn load(ends: &Ends, reading: &Reading, claims: &[Claim<'_>]) -> Result<Loaded, Failure> {
    let (started, subscription, progress) = (Instant::now(), &ends.subscription, Progress::default());
    let tables: Vec<_> = claims
        .iter()
        .filter_map(|claim| Some((claim, reading.articles.iter().find(|article| article.id == claim.id)?)))
        .collect();
    let relations: Vec<_> = tables.iter().map(|(_, article)| article.definition.relation.0).collect();
    let extents = Extent::of(reading.session(), &relations, true).await?;
    let total = extents.iter().map(|extent| extent.bytes).sum();
    let steps = tables.iter().zip(&extents).map(|((_, article), extent)| extent.step(&article.definition.shown()));
    let plan = Plan::new(
        steps.collect(),
        Some(total),
        subscription.fast_copy,
        subscription.copy_jobs.unwrap_or_else(default_jobs),
    );
    plan.check("Give the subscription fast_copy => 'auto' with cdc.alter_subscription().")?;

    let mut loads = Vec::new();
    for ((claim, article), extent) in tables.into_iter().zip(&extents) {
        let ranges = match (reading.reader(article), plan.engine) {
            (Reader::Refused { .. }, _) => vec![None],
            (_, Engine::Fast { jobs }) => extent.ranges(total, jobs),
            // A sandbox stores a part's rows before it gives any.
            (Reader::Sandbox(_) | Reader::View(_), _) if !article.is_whole() => extent.ranges(total, 1),
            _ => vec![None],
        };
        let format = if matches!(plan.engine, Engine::Fast { .. }) { claim.destination.format() } else { Format::Text };
        let parts = ranges.iter().map(|range| reading.part(article, range.as_deref())).collect::<Result<_, _>>()?;
        loads.push(Load { claim, parts, format, bytes: extent.bytes });
    }
    progress.expect(total);
    let rows = tokio::select! {
        biased;
        rows = fill(ends, reading, &loads, plan.engine, &progress) => rows?,
        never = progress.show() => match never {},
        never = tell(ends, &progress) => match never {},
    };
    Ok(Loaded { rows, plan, progress, started })
}

async fn fill(
    ends: &Ends,
    reading: &Reading,
    loads: &[Load<'_>],
    engine: Engine,
    progress: &Progress,
) -> Result<HashMap<ArticleId, u64>, Failure> {
    let jobs = if let Engine::Fast { jobs } = engine { jobs } else { 1 };
    let parts: usize = loads.iter().map(|load| load.parts.len()).sum();
    let followers = reading.followers(ends, jobs.min(parts).saturating_sub(1)).await?;
    let readers: Vec<_> = [reading.session()].into_iter().chain(&followers).collect();
    let staging = Staging::begin(ends, loads, jobs).await?;

    let mut rows = staging.fill(&readers, progress).await?;
    for Load { claim, parts, format, .. } in loads.iter().filter(|load| !staging.has(load)) {
        let hold = if claim.is_new { Hold::New } else { Hold::Exclusive };
        let sent = send(&readers, parts, (&ends.subscriber, &claim.destination), (*format, hold), progress).await;
        rows.insert(claim.id, sent.map_err(|failure| could_not_copy(failure, &claim.destination))?);
    }
    for follower in followers {
        follower.commit().await?;
        follower.close().await;
    }
    reading.end().await?;
    progress.end();
    staging.finish(&ends.subscriber).await.map(|()| rows)
}

/// For `cdc.subscription_status`.
async fn tell(ends: &Ends, progress: &Progress) -> Infallible {
    loop {
        tokio::time::sleep(REPORT_INTERVAL).await;
        if let Err(failure) = ends.distributor.report_progress(&ends.subscription, progress).await {
            debug!("could not report progress: {failure}");
        }
    }
}
