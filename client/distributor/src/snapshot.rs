//! Reading published tables under one snapshot of the publisher.

use std::collections::HashMap;

use pg_cdc_protocol::documents::{Article, SnapshotInfo, Subscription};
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::{ArticleId, RelationId};
use pgcdc_connection::{STREAMING, Session};
use pgcdc_delivery::Blocker;
use pgcdc_error::{Error, Result};
use pgcdc_pgcopy::{Engine, Extent, Plan, Progress, READING, default_jobs, followers};
use pgcdc_sandbox::Reader;
use postgres_protocol::escape::escape_literal;

use crate::distributor::Distributor;
use crate::locking::{chosen, lock, locks_in_order, opening, refuse_renamed, relations, release_first, source_table};
use crate::publisher::Publisher;
use crate::remote_snapshot;

/// An open transaction on a connection of its own, in which no DDL can change the articles' tables.
pub struct Snapshot {
    session: Session,
    info: SnapshotInfo,
    readers: HashMap<ArticleId, Reader>,
    /// Under `origin_column`, the constant that leads each row.
    origin: Option<String>,
}

/// How an article's rows are read.
pub struct Parts {
    /// Each is what a COPY reads.
    pub queries: Vec<String>,
    /// The size of its table.
    pub bytes: u64,
}

/// The source of a copy, for `cdc.copy_history`.
pub fn named(articles: &[Article]) -> String {
    match articles.len() {
        1..=5 => list(articles.iter().map(|article| format!("{}.{}", article.schema, article.name))),
        count => format!("{count} tables"),
    }
}

impl AsRef<SnapshotInfo> for Snapshot {
    fn as_ref(&self) -> &SnapshotInfo {
        &self.info
    }
}

/// What follows FROM in a query for an article's rows, ending in a WHERE clause. A partition can be attached
/// in spite of our locks, and its rows are not ours to read until the stream says so.
pub fn published_rows(article: &Article) -> String {
    let leaves = article.leaves.iter().map(|leaves| list(leaves.iter().map(|leaf| leaf.0)));
    let leaves = leaves.map(|leaves| format!("tableoid = ANY ('{{{leaves}}}'::oid[])"));
    let conditions: Vec<_> =
        leaves.chain(article.filter.iter().map(|filter| format!("({filter})"))).chain(["true".into()]).collect();
    format!("{} WHERE {}", source_table(article), conditions.join(" AND "))
}

/// Whether COPY can read an article without a query.
pub fn is_whole(article: &Article) -> bool {
    article.leaves.is_none() && article.filter.is_none() && !article.definition.table().columns.is_empty()
}

impl Snapshot {
    pub(crate) async fn open(publisher: &Publisher, wanted: Option<&[ArticleId]>) -> Result<Result<Self, Blocker>> {
        let opened = match &publisher.remote {
            Some(remote) => remote_snapshot::open(publisher, remote, wanted).await?,
            None => open_here(publisher, wanted).await?,
        };
        let (session, info) = match opened {
            Ok(opened) => opened,
            Err(blocker) => return Ok(Err(blocker)),
        };
        let readers = Reader::of(&session, &relations(&info.articles)).await?;
        let readers = info.articles.iter().map(|article| article.id).zip(readers).collect();
        let Subscription { name, origin_column, .. } = &publisher.subscription;
        let origin = origin_column.as_ref().map(|_| format!("{}::text", escape_literal(name)));
        let snapshot = Self { session, info, readers, origin };
        snapshot.session.run(snapshot.restriction()).await.map(|()| Ok(snapshot))
    }

    /// What makes a transaction of ours read-only, unless it has views to create.
    fn restriction(&self) -> &'static str {
        let needs_views = self.readers.values().any(|reader| matches!(reader, Reader::View(_)));
        if needs_views { "" } else { "SET TRANSACTION READ ONLY" }
    }

    /// Has only these partitions of an article read. Their bounds spare the publisher a scan of the others.
    pub async fn keep_only(&mut self, id: ArticleId, partitions: &[RelationId]) -> Result<()> {
        let Some(article) = self.info.articles.iter_mut().find(|article| article.id == id) else { return Ok(()) };
        article.leaves.iter_mut().for_each(|leaves| leaves.retain(|leaf| partitions.contains(leaf)));
        let sql = "SELECT to_json(string_agg(coalesce(pg_get_partition_constraintdef(leaf), 'true'), ' OR '))
                   FROM unnest($1::oid[]) leaf";
        let leaves = format!("{{{}}}", list(article.leaves.iter().flatten().map(|leaf| leaf.0)));
        let bounds = self.session.read::<Option<String>>(sql, &[&leaves]).await?.unwrap_or_else(|| "false".into());
        article.filter = Some(format!("({bounds}) AND ({})", article.filter.as_deref().unwrap_or("true")));
        Ok(())
    }

    /// Every query on an article's table must go through this.
    pub fn reader(&self, article: &Article) -> &Reader {
        self.readers.get(&article.id).unwrap_or(&Reader::Direct)
    }

    /// What a COPY reads for an article's rows that meet `condition`.
    pub fn part(&self, article: &Article, condition: Option<&str>) -> Result<String> {
        let columns = article.definition.table().columns;
        let names =
            list(self.origin.iter().cloned().chain(columns.iter().map(|column| Quoted::new(&column.name).to_string())));
        // No query is planned for this, and so no code runs.
        if is_whole(article) && condition.is_none() && self.origin.is_none() {
            return Ok(format!("{} ({names})", Quoted::qualified(&article.schema, &article.name)));
        }
        let (reader, rows) =
            (self.reader(article), format!("{} AND {}", published_rows(article), condition.unwrap_or("true")));
        let types: Vec<_> =
            self.origin.iter().map(|_| "text").chain(columns.iter().map(|column| column.type_name.as_str())).collect();
        // A function's rows must have a column.
        let query = match types.is_empty() {
            true => reader
                .query(&format!("SELECT 1 FROM {rows}"), &["integer"])
                .map(|ones| format!("(SELECT FROM ({ones}) ones)")),
            false => reader.query(&format!("SELECT {names} FROM {rows}"), &types).map(|query| format!("({query})")),
        };
        query.map_err(|error| error.context("publisher").in_table(article.definition.shown()))
    }

    /// Picks the engine that copies some of its `articles`, and cuts each into parts.
    pub async fn plan(
        &self,
        subscription: &Subscription,
        articles: &[&Article],
        progress: &Progress,
    ) -> Result<(Plan, Vec<Parts>)> {
        let relations: Vec<_> = articles.iter().map(|article| article.definition.relation.0).collect();
        let extents = Extent::of(&self.session, &relations, true).await?;
        let total = extents.iter().map(|extent| extent.bytes).sum();
        let steps = articles.iter().zip(&extents).map(|(article, extent)| extent.step(&article.definition.shown()));
        let jobs = subscription.copy_jobs.unwrap_or_else(default_jobs);
        let plan = Plan::new(steps.collect(), Some(total), subscription.fast_copy, jobs);
        plan.check("Give the subscription fast_copy => 'auto' with cdc.alter_subscription().")?;
        progress.expect(total);

        let cut = |(article, extent): (&&Article, &Extent)| {
            let ranges = match (self.reader(article), plan.engine) {
                (Reader::Refused(..), _) => vec![None],
                (_, Engine::Fast { jobs }) => extent.ranges(total, jobs),
                // A sandbox stores a part's rows before it gives any.
                (Reader::Sandbox(_) | Reader::View(_), _) if !is_whole(article) || self.origin.is_some() => {
                    extent.ranges(total, 1)
                }
                _ => vec![None],
            };
            let queries = ranges.iter().map(|range| self.part(article, range.as_deref())).collect::<Result<_>>()?;
            Ok(Parts { queries, bytes: extent.bytes })
        };
        let parts = articles.iter().zip(&extents).map(cut).collect::<Result<_>>()?;
        Ok((plan, parts))
    }

    /// The connection.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Up to `count` sessions that see the same, and are to read the articles in this `order`. If any opens, it takes
    /// over from the snapshot's own, which could not let go of one table before the others.
    pub async fn readers(&self, publisher: &Publisher, count: usize, order: &[ArticleId]) -> Result<Readers<'_>> {
        self.session().run(&format!("{STREAMING}; {READING}")).await?;
        let articles = &self.info.articles;
        let ordered: Vec<_> = order.iter().filter_map(|&id| articles.iter().find(|article| article.id == id)).collect();
        let settings = format!("{}; {}", self.restriction(), locks_in_order(&ordered));
        let count = if count == 1 && (order.len() <= 1 || self.session.is_pooled()) { 0 } else { count };
        let followers =
            followers(self.session(), &publisher.target()?, count, |import| opening(articles, import), &settings)
                .await?;
        if !followers.is_empty() {
            self.session.commit().await?;
        }
        Ok(Readers { own: &self.session, followers, order: order.into() })
    }

    /// Ends the snapshot. Values are printed by today's catalog, and ALTER TYPE waits for no reader. So what was read
    /// counts only after this.
    pub async fn confirm(self, publisher: &Publisher) -> Result<SnapshotInfo> {
        // A remote log reader may need its locks before it can answer. After an error it may be in the midst of a COPY.
        let Self { session, info, .. } = self;
        if session.open_transaction().is_some() {
            drop(session)
        } else {
            session.close().await
        }
        if info.articles.iter().all(|article| article.definition.types.is_empty()) {
            return Ok(info);
        }
        let now: Vec<Article> = publisher.latest_articles().await?;
        let types_now: Vec<_> = now.iter().flat_map(|article| &article.definition.types).collect();
        let mut read = info.articles.iter().flat_map(|article| &article.definition.types);
        match read.find(|read| types_now.iter().any(|now| now.id == read.id && !now.prints_as(read))) {
            Some(altered) => Err(Error::restart(format!("type {} was altered while it was being read", altered.name))),
            None => Ok(info),
        }
    }
}

/// The sessions that read a snapshot's tables.
pub struct Readers<'s> {
    own: &'s Session,
    followers: Vec<Session>,
    order: Vec<ArticleId>,
}

impl Readers<'_> {
    /// There is at least one.
    pub fn sessions(&self) -> Vec<&Session> {
        if self.followers.is_empty() { vec![self.own] } else { self.followers.iter().collect() }
    }

    /// Has one of them let go of the tables that come before this article's, or before and with it if it `is_read`.
    pub async fn reach(&self, session: &Session, id: ArticleId, is_read: bool) -> Result<()> {
        let count = self.order.iter().position(|&other| other == id).map_or(0, |place| place + usize::from(is_read));
        if count > 0 && !self.followers.is_empty() {
            release_first(session, count).await?;
        }
        Ok(())
    }

    /// Lets go of the rest.
    pub async fn end(self) -> Result<()> {
        if self.followers.is_empty() {
            return self.own.commit().await;
        }
        for follower in self.followers {
            follower.roll_back().await?;
            follower.close().await;
        }
        Ok(())
    }
}

/// Where the publisher is the distributor, its snapshot shows the articles and the queue too.
async fn open_here(
    publisher: &Publisher,
    wanted: Option<&[ArticleId]>,
) -> Result<Result<(Session, SnapshotInfo), Blocker>> {
    let session = Distributor::connect(&publisher.address.target).await?.session;
    let listed = chosen(publisher.latest_articles().await?, wanted);
    let session = match lock(publisher, session, &listed, wanted).await? {
        Ok(session) => session,
        Err(blocker) => return Ok(Err(blocker)),
    };
    let Subscription { id, revision, .. } = &publisher.subscription;
    let ids = format!("{{{}}}", list(listed.iter().map(|article| article.id.0)));
    let sql = "SELECT cdc_internal.agent_snapshot(cdc_internal.caller(), $1::uuid, $2::integer, $3::integer[])";
    let SnapshotInfo { meeting, articles } = session.read(sql, &[id, &revision.to_string(), &ids]).await?;
    let articles = chosen(articles, wanted);
    refuse_renamed(&listed, &articles).map(|()| Ok((session, SnapshotInfo { meeting, articles })))
}
