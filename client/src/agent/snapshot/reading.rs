//! Reading published tables under one snapshot of the publisher.

use std::time::Duration;

use pg_cdc_protocol::{ArticleId, Lsn};
use tokio_postgres::error::SqlState;
use tracing::info;

use super::remote;
use crate::Failure;
use crate::agent::destination::{Destination, all_inserted};
use crate::agent::distributor::{Article, Distributor, Meeting, Moment};
use crate::agent::ends::{Ends, WHO};
use crate::agent::remote::Remote;
use crate::copy::Progress;
use crate::copy::postgres::parts::{READING, followers};
use crate::copy::postgres::relay::{Format, Inlet, relay};
use crate::name::{Quoted, list};
use crate::session::Session;

const RETRY_AFTER: Duration = Duration::from_millis(100);

/// An open transaction on a connection of its own, in which no DDL can change the articles' tables.
pub struct Reading {
    publisher: Session,
    pub meeting: Meeting,
    pub articles: Vec<Article>,
}

impl Article {
    /// Its table without those that inherit from it. A partitioned table has no rows of its own.
    fn source(&self) -> String {
        format!("{}{}", if self.leaves.is_some() { "" } else { "ONLY " }, Quoted::qualified(&self.schema, &self.name))
    }

    /// What follows FROM in a query for its published rows, ending in a WHERE clause. A partition can be attached
    /// in spite of our locks, and its rows are not ours to read until the stream says so.
    pub fn rows(&self) -> String {
        let leaves = self
            .leaves
            .iter()
            .map(|leaves| format!("tableoid = ANY ('{{{}}}'::oid[])", list(leaves.iter().map(|leaf| leaf.0))));
        let conditions: Vec<_> =
            leaves.chain(self.filter.iter().map(|filter| format!("({filter})"))).chain(["true".into()]).collect();
        format!("{} WHERE {}", self.source(), conditions.join(" AND "))
    }

    /// What a COPY reads for its rows that meet `condition`.
    pub fn part(&self, destination: &Destination, condition: Option<&str>) -> String {
        let columns = list(destination.columns.iter().map(|column| &column.name));
        match (&self.leaves, &self.filter, condition) {
            (None, None, None) if !columns.is_empty() => {
                format!("{} ({columns})", Quoted::qualified(&self.schema, &self.name))
            }
            _ => format!("(SELECT {columns} FROM {} AND {})", self.rows(), condition.unwrap_or("true")),
        }
    }
}

impl Reading {
    /// For those of `wanted` that are still published, or for all articles. It fails with 55P03, naming the holder,
    /// rather than wait for a lock.
    pub async fn open(ends: &Ends, wanted: Option<&[ArticleId]>) -> Result<Self, Failure> {
        let (publisher, Moment { meeting, articles }) = match &ends.remote {
            Some(publisher) => remote::open(ends, publisher, wanted).await?,
            None => open_here(ends, wanted).await?,
        };
        Ok(Self { publisher, meeting, articles })
    }

    /// The same, but it waits, and says so: for locks, and for a snapshot that sees all that is queued up to `lsn`.
    pub async fn await_at(ends: &Ends, wanted: Option<&[ArticleId]>, lsn: Lsn) -> Result<Self, Failure> {
        let (mut tries, mut reported) = (0, None);
        loop {
            tries += 1;
            let blocker = match Self::open(ends, wanted).await {
                Ok(reading) if reading.meeting.sees_up_to(lsn) => {
                    if reported.is_some() {
                        ends.distributor.report_block(&ends.subscription, None).await?;
                    }
                    return Ok(reading);
                }
                Ok(_) => "a commit that is in the log but not yet visible on the publisher".into(),
                Err(failure) => failure.into_blocker()?,
            };
            if tries >= 4 && reported.as_ref() != Some(&blocker) {
                info!("waiting for {blocker}");
                ends.distributor.report_block(&ends.subscription, Some(reported.insert(blocker))).await?;
            }
            tokio::time::sleep(RETRY_AFTER * tries.min(5)).await;
        }
    }

    pub fn session(&self) -> &Session {
        &self.publisher
    }

    /// More sessions that see the same, and have the same locks.
    pub async fn followers(&self, ends: &Ends, count: usize) -> Result<Vec<Session>, Failure> {
        self.session().run(READING).await?;
        let address = ends.remote.as_ref().map_or_else(|| Ok(ends.distributor_address.clone()), Remote::target)?;
        followers(self.session(), &address, (&locking(&self.articles), ""), count).await
    }

    /// Sends an article's rows that meet `condition` into a table on the subscriber.
    pub async fn copy(
        &self,
        (article, condition): (&Article, Option<&str>),
        subscriber: &Session,
        destination: &Destination,
    ) -> Result<(), Failure> {
        let (readers, parts) = ([self.session()], [article.part(destination, condition)]);
        let sent = send(&readers, &parts, (subscriber, destination), (Format::Text, false), &Progress::default()).await;
        sent.map(drop).map_err(|failure| could_not_copy(failure, destination))
    }

    /// Values are printed by today's catalog, and ALTER TYPE waits for no reader. So what was read counts only after this.
    pub async fn confirm(&self, ends: &Ends) -> Result<(), Failure> {
        if self.articles.iter().all(|article| article.definition.types.is_empty()) {
            return Ok(());
        }
        if ends.remote.is_some() {
            ends.distributor.wait_for_capture().await?;
        }
        let now = ends.distributor.articles(&ends.subscription).await?;
        let types_now: Vec<_> = now.iter().flat_map(|article| &article.definition.types).collect();
        let mut read = self.articles.iter().flat_map(|article| &article.definition.types);
        match read.find(|read| types_now.iter().any(|now| now.id == read.id && !now.prints_as(read))) {
            Some(altered) => Err(Failure::again(format!("type {} was altered while it was being read", altered.name))),
            None => Ok(()),
        }
    }

    /// Lets go of the locks.
    pub async fn end(&self) -> Result<(), Failure> {
        self.session().commit().await
    }
}

pub fn chosen(mut articles: Vec<Article>, wanted: Option<&[ArticleId]>) -> Vec<Article> {
    articles.retain(|article| wanted.is_none_or(|wanted| wanted.contains(&article.id)));
    articles
}

fn names(articles: &[Article]) -> Vec<(ArticleId, String)> {
    articles.iter().map(|article| (article.id, article.source())).collect()
}

fn renamed() -> Failure {
    Failure::again("a table was renamed, added or dropped while it was being locked")
}

/// Where the publisher is the distributor, its snapshot shows the articles and the queue too.
async fn open_here(ends: &Ends, wanted: Option<&[ArticleId]>) -> Result<(Session, Moment), Failure> {
    let publisher = Distributor::connect(&ends.distributor_address).await?;
    let listed = chosen(ends.distributor.articles(&ends.subscription).await?, wanted);
    if let Err(failure) = lock(publisher.session(), &listed).await {
        publisher.close().await;
        return Err(not_locked(ends, failure, &listed, wanted).await?);
    }
    let ids: Vec<_> = listed.iter().map(|article| article.id).collect();
    let Moment { meeting, articles } = publisher.moment(&ends.subscription, &ids).await?;
    let articles = chosen(articles, wanted);
    if names(&articles) == names(&listed) {
        Ok((publisher.into_session(), Moment { meeting, articles }))
    } else {
        Err(renamed())
    }
}

/// What it means that the tables could not be locked.
pub async fn not_locked(
    ends: &Ends,
    failure: Failure,
    listed: &[Article],
    wanted: Option<&[ArticleId]>,
) -> Result<Failure, Failure> {
    if failure.is(&SqlState::LOCK_NOT_AVAILABLE) {
        return Ok(Failure::blocked(blocker(ends, listed).await?));
    } else if failure.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
        return Ok(failure.context("publisher").hint("The agent's role needs SELECT on every published table."));
    } else if ends.remote.is_some() {
        ends.distributor.wait_for_capture().await?;
    }
    let now = chosen(ends.distributor.articles(&ends.subscription).await?, wanted);
    Ok(if names(&now) == names(listed) { failure.context("publisher") } else { renamed() })
}

/// Fills a table in the subscriber's open transaction, and returns how many rows there were. A new one takes them frozen.
pub async fn send(
    readers: &[&Session],
    parts: &[String],
    (subscriber, destination): (&Session, &Destination),
    (format, is_new): (Format, bool),
    progress: &Progress,
) -> Result<u64, Failure> {
    let inlet = Inlet::new(&destination.name, destination.columns.iter().map(|column| &column.name), format, is_new);
    subscriber.run(&destination.become_owner()).await?;
    let (sent, inserted) = relay(readers, parts, (subscriber, &inlet), progress).await?;
    subscriber.run("SET LOCAL ROLE NONE").await.and(all_inserted(sent, inserted))
}

pub fn could_not_copy(failure: Failure, destination: &Destination) -> Failure {
    failure
        .context(format_args!("could not copy {}", destination.shown()))
        .hint("Nothing was changed on the subscriber. Mend the cause, or change the article.")
        .in_table(destination.shown())
}

fn locking(articles: &[Article]) -> String {
    let tables = list(articles.iter().map(Article::source));
    if articles.is_empty() { String::new() } else { format!("LOCK {tables} IN ACCESS SHARE MODE") }
}

/// LOCK takes no snapshot, so ours is younger than the locks: were it older, a TRUNCATE or a rewrite in between would
/// leave it an empty table. We do not wait long with some of them in hand, or the application could lose a deadlock.
pub async fn lock(publisher: &Session, articles: &[Article]) -> Result<(), Failure> {
    let lock = locking(articles);
    let opening = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL ROLE NONE; SET LOCAL statement_timeout = 0;
         SET LOCAL lock_timeout = '100ms'; {lock}"
    );
    publisher.begin_with(&opening).await
}

async fn blocker(ends: &Ends, articles: &[Article]) -> Result<String, Failure> {
    let relations =
        articles.iter().flat_map(|article| article.leaves.iter().flatten().chain([&article.definition.relation]));
    let holders = format!(
        "SELECT pid FROM pg_locks WHERE relation IN ({}) AND mode = 'AccessExclusiveLock'
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        list(relations.map(|relation| relation.0))
    );
    let holder: Option<String> = ends.ask_publisher(&WHO.replace("{pids}", &holders)).await?;
    Ok(format!(
        "{} on the publisher, which has an exclusive lock on a table",
        holder.as_deref().unwrap_or("a transaction")
    ))
}
