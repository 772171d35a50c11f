//! Moving a snapshot's rows with the copy engine: the plan, the parts, and word of how far they are.

use std::collections::HashMap;
use std::time::Instant;

use futures_util::future::try_join_all;
use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Article, CopyRequests, Definition, Mode};
use pgcdc_delivery::Loaded;
use pgcdc_distributor::{Parts, Snapshot, named};
use pgcdc_error::Result;
use pgcdc_pgcopy::relay::Format;
use pgcdc_pgcopy::{Engine, Plan, Progress};

use super::ahead;
use super::staging::{Load, Staging};
use crate::connections::Connections;
use crate::merging::merge;
use crate::schema::{Claim, Purpose, Replica};
use crate::two_way::make_safe;
use crate::writing::{Lock, PreparedCopy, could_not_copy, is_plain, send};

/// So many tables' COPYs are sent together.
const AT_ONCE: usize = 100;

pub fn wanted(articles: &[Article]) -> Vec<(ArticleId, u32, &Definition)> {
    articles.iter().map(|article| (article.id, article.version, &article.definition)).collect()
}

/// These articles, with their definitions in the subscriber's terms.
pub async fn translated(connections: &Connections, replica: &Replica, articles: &[Article]) -> Result<Vec<Article>> {
    let mut articles = articles.to_vec();
    for article in &mut articles {
        article.definition = replica.objects.translate(connections, &article.definition).await?;
    }
    Ok(articles)
}

/// Gives the subscriber these articles in its open transaction. The snapshot is opened once their tables are locked.
pub async fn load(
    connections: &Connections,
    replica: &mut Replica,
    (articles, purpose): (&[Article], Purpose),
    requests: &CopyRequests,
    snapshot: impl Future<Output = Result<Snapshot>>,
) -> Result<Loaded> {
    if let Some(nodes) = &connections.nodes {
        make_safe((connections, nodes), replica, articles).await?;
    }
    let (whole, growing): (Vec<_>, Vec<_>) =
        translated(connections, replica, articles).await?.into_iter().partition(|article| article.attached.is_empty());
    // The stream does not name the rows of a partition that has gone.
    for article in whole.iter().filter(|article| article.leaves.is_some()) {
        replica.own_rows.expect_removals(article.id);
    }
    let made = match purpose {
        Purpose::Snapshot => ahead::make_tables(connections, replica, &whole).await?,
        _ => Default::default(),
    };
    let (made, wanted): (Vec<_>, Vec<_>) = wanted(&whole).into_iter().partition(|(id, ..)| made.contains(id));
    let tables: Vec<_> = wanted.iter().map(|&(_, _, definition)| definition).collect();
    let claim = async |replica: &mut Replica| replica.claim(connections, &wanted, purpose, requests).await;
    let mut claims = replica.attempt(connections, &tables, claim).await?;
    for (id, _, definition) in made.into_iter().chain(self::wanted(&growing)) {
        claims.push(Claim::as_it_is(&connections.subscriber, id, definition).await?);
    }
    let mut snapshot = snapshot.await?;
    for article in &growing {
        snapshot.keep_only(article.id, &article.attached).await?;
    }

    let (started, progress) = (Instant::now(), Progress::default());
    let copied = copy(connections, &snapshot, &claims, &progress).await;
    let meeting = snapshot.confirm(&connections.publisher).await?.meeting;
    let (rows, plan) = copied?;
    replica.finish(&connections.subscriber, &claims[..whole.len()], &rows, requests).await?;
    for article in &growing {
        replica.own_rows.add_count(article.id, rows.get(&article.id).copied().unwrap_or(0));
    }
    let report = plan.report(
        (named(articles), connections.subscriber_address.to_string()),
        Mode::Replace,
        &progress,
        started.elapsed(),
    );
    Ok(Loaded { meeting, rows, report })
}

/// Gives the claimed tables their rows, and ends the snapshot. It returns how many each got, and by what plan.
async fn copy(
    connections: &Connections,
    snapshot: &Snapshot,
    claims: &[Claim<'_>],
    progress: &Progress,
) -> Result<(HashMap<ArticleId, u64>, Plan)> {
    let (subscription, articles) = (&connections.subscription, &snapshot.as_ref().articles);
    let tables: Vec<_> = claims
        .iter()
        .filter_map(|claim| Some((claim, articles.iter().find(|article| article.id == claim.id)?)))
        .collect();
    let (plan, parts) =
        snapshot.plan(subscription, &tables.iter().map(|it| it.1).collect::<Vec<_>>(), progress).await?;
    let loads = tables.into_iter().zip(parts).map(|((claim, _), Parts { queries, bytes })| {
        let format = if matches!(plan.engine, Engine::Fast { .. }) && !claim.is_merged() {
            claim.destination.format()
        } else {
            Format::Text
        };
        Load { claim, parts: queries, format, bytes }
    });
    let loads: Vec<_> = loads.collect();
    let filling = fill(connections, snapshot, &loads, plan.engine, progress);
    let rows = connections.publisher.reporting(progress, filling).await?;
    Ok((rows, plan))
}

impl Load<'_> {
    fn manner(&self) -> (Format, Lock) {
        let is_new = self.claim.is_new && !self.claim.destination.is_partitioned;
        (self.format, if is_new { Lock::New } else { Lock::Exclusive })
    }
}

async fn fill(
    connections: &Connections,
    snapshot: &Snapshot,
    loads: &[Load<'_>],
    engine: Engine,
    progress: &Progress,
) -> Result<HashMap<ArticleId, u64>> {
    let jobs = if let Engine::Fast { jobs } = engine { jobs } else { 1 };
    let parts: usize = loads.iter().map(|load| load.parts.len()).sum();
    let staging = Staging::begin(connections, loads, jobs).await?;
    let direct: Vec<_> = loads.iter().filter(|load| !staging.has(load)).collect();
    let order: Vec<_> = staging.loads().chain(direct.iter().copied()).map(|load| load.claim.id).collect();
    let readers = snapshot.readers(&connections.publisher, jobs.min(parts), &order).await?;
    let sessions = readers.sessions();

    let mut rows = staging.fill(&readers, progress).await?;
    let reach =
        async |id| try_join_all(sessions.iter().map(|session| readers.reach(session, id, false))).await.map(drop);
    let is_plain = |load: &&Load| is_plain(&load.claim.destination) && !load.claim.is_merged();
    for loads in direct.chunk_by(|one, next| is_plain(one) && is_plain(next)).flat_map(|loads| loads.chunks(AT_ONCE)) {
        if let [load @ Load { claim, parts, .. }] = loads {
            reach(claim.id).await?;
            let sent = match claim.is_merged() {
                true => {
                    merge((&sessions, parts), (connections, &claim.destination), &claim.new_columns(), progress).await
                }
                false => {
                    send(&sessions, parts, (&connections.subscriber, &claim.destination), load.manner(), progress).await
                }
            };
            rows.insert(claim.id, sent.map_err(|error| could_not_copy(error, &claim.destination))?);
            continue;
        }
        let prepare =
            loads.iter().map(|load| PreparedCopy::new(&connections.subscriber, &load.claim.destination, load.manner()));
        let copies = try_join_all(prepare).await?;
        let run = loads.iter().zip(&copies).map(async |(Load { claim, parts, .. }, copy)| {
            let sent = copy.run(&sessions, parts, reach(claim.id), progress).await;
            sent.map(|sent| (claim.id, sent)).map_err(|error| could_not_copy(error, &claim.destination))
        });
        rows.extend(try_join_all(run).await?);
    }
    readers.end().await?;
    progress.end();
    staging.finish(&connections.subscriber).await.map(|()| rows)
}
