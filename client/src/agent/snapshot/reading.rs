//! Reading published tables under one snapshot of the publisher.

use std::collections::HashMap;
use std::time::Duration;

use pg_cdc_protocol::{ArticleId, Lsn};
use postgres_protocol::escape::escape_literal;
use tokio_postgres::error::SqlState;
use tracing::info;

use super::remote;
use crate::Failure;
use crate::agent::destination::Destination;
use crate::agent::distributor::{Article, Distributor, Meeting, Moment};
use crate::agent::ends::{Ends, WHO};
use crate::agent::remote::Remote;
use crate::agent::sandbox::Reader;
use crate::agent::writing::{Hold, send};
use crate::copy::Progress;
use crate::copy::postgres::parts::{READING, those_that_open};
use crate::copy::postgres::relay::Format;
use crate::name::{Quoted, list};
use crate::session::{STREAMING, Session};

const RETRY_AFTER: Duration = Duration::from_millis(100);

/// An open transaction on a connection of its own, in which no DDL can change the articles' tables.
pub struct Reading {
    publisher: Session,
    pub meeting: Meeting,
    pub articles: Vec<Article>,
    readers: HashMap<ArticleId, Reader>,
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

    /// Whether COPY can read it without a query.
    pub fn is_whole(&self) -> bool {
        self.leaves.is_none() && self.filter.is_none() && !self.definition.table().columns.is_empty()
    }
}

fn relations(articles: &[Article]) -> Vec<u32> {
    articles.iter().map(|article| article.definition.relation.0).collect()
}

impl Reading {
    /// For those of `wanted` that are still published, or for all articles. It fails with 55P03, naming the holder,
    /// rather than wait for a lock.
    pub async fn open(ends: &Ends, wanted: Option<&[ArticleId]>) -> Result<Self, Failure> {
        let (publisher, Moment { meeting, articles }) = match &ends.remote {
            Some(publisher) => remote::open(ends, publisher, wanted).await?,
            None => open_here(ends, wanted).await?,
        };
        let readers = Reader::of(&publisher, &relations(&articles)).await?;
        let readers = articles.iter().map(|article| article.id).zip(readers).collect();
        let reading = Self { publisher, meeting, articles, readers };
        reading.publisher.run(reading.restriction()).await.map(|()| reading)
    }

    /// What makes a transaction of ours read-only, unless it has views to create.
    fn restriction(&self) -> &'static str {
        let needs_views = self.readers.values().any(|reader| matches!(reader, Reader::View(_)));
        if needs_views { "" } else { "SET TRANSACTION READ ONLY" }
    }

    /// Every query on an article's table must go through this.
    pub fn reader(&self, article: &Article) -> &Reader {
        self.readers.get(&article.id).unwrap_or(&Reader::Direct)
    }

    /// What a COPY reads for an article's rows that meet `condition`.
    pub fn part(&self, article: &Article, condition: Option<&str>) -> Result<String, Failure> {
        let columns = article.definition.table().columns;
        let names = list(columns.iter().map(|column| Quoted::new(&column.name)));
        // No query is planned for this, and so no code runs.
        if article.is_whole() && condition.is_none() {
            return Ok(format!("{} ({names})", Quoted::qualified(&article.schema, &article.name)));
        }
        let (reader, rows) = (self.reader(article), format!("{} AND {}", article.rows(), condition.unwrap_or("true")));
        let types: Vec<_> = columns.iter().map(|column| column.type_name.as_str()).collect();
        // A function's rows must have a column.
        let query = match columns.is_empty() {
            true => reader
                .query(&format!("SELECT 1 FROM {rows}"), &["integer"])
                .map(|ones| format!("(SELECT FROM ({ones}) ones)")),
            false => reader.query(&format!("SELECT {names} FROM {rows}"), &types).map(|query| format!("({query})")),
        };
        query.map_err(|failure| failure.context("publisher").in_table(article.definition.shown()))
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

    /// Up to `count` more sessions that see the same, and have the same locks and sandboxes. Each takes the locks at
    /// once, or is done without, since it would later queue behind DDL that waits for us.
    pub async fn followers(&self, ends: &Ends, count: usize) -> Result<Vec<Session>, Failure> {
        self.session().run(&format!("{STREAMING}; {READING}")).await?;
        let address = ends.remote.as_ref().map_or_else(|| Ok(ends.distributor_address.clone()), Remote::target)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let snapshot: String = self.session().read("SELECT to_json(pg_export_snapshot())", &[]).await?;
        let opening = opening(&self.articles, &format!("SET TRANSACTION SNAPSHOT {}", escape_literal(&snapshot)));
        let follow = || async {
            let session = Session::connect(&address, &[]).await?;
            session.begin_with(&opening).await?;
            session.run(&format!("{STREAMING}; {READING}; {}", self.restriction())).await.map(|()| session)
        };
        Ok(those_that_open((0..count).map(|_| follow())).await)
    }

    /// Sends an article's rows that meet `condition` into a table on the subscriber.
    pub async fn copy(
        &self,
        (article, condition): (&Article, Option<&str>),
        subscriber: &Session,
        destination: &Destination,
    ) -> Result<(), Failure> {
        let (readers, parts) = ([self.session()], [self.part(article, condition)?]);
        let sent =
            send(&readers, &parts, (subscriber, destination), (Format::Text, Hold::Shared), &Progress::default()).await;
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

pub fn could_not_copy(failure: Failure, destination: &Destination) -> Failure {
    failure
        .context(format_args!("could not copy {}", destination.shown()))
        .hint("Nothing was changed on the subscriber. Mend the cause, or change the article.")
        .in_table(destination.shown())
}

/// What begins a transaction that reads these articles, under the snapshot that the statement `snapshot` sets, if any.
///
/// Sandboxes are made in a transaction before it: one that has written keeps every logical slot from letting go of WAL.
/// They are sent together, so a pooler gives both one backend.
fn opening(articles: &[Article], snapshot: &str) -> String {
    let (tables, provision) = (list(articles.iter().map(Article::source)), Reader::provision(&relations(articles)));
    let lock = if articles.is_empty() { String::new() } else { format!("LOCK {tables} IN ACCESS SHARE MODE") };
    let settings = "SET LOCAL ROLE NONE; SET LOCAL statement_timeout = 0; SET LOCAL search_path = pg_catalog, pg_temp";
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; {settings}; SET LOCAL synchronous_commit = off;
         {provision}; COMMIT;
         BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE; {snapshot}; {settings}; SET LOCAL lock_timeout = '100ms';
         {lock}"
    )
}

/// LOCK takes no snapshot, so ours is younger than the locks: were it older, a TRUNCATE or a rewrite in between would
/// leave it an empty table. We do not wait long with some of them in hand, or the application could lose a deadlock.
pub async fn lock(publisher: &Session, articles: &[Article]) -> Result<(), Failure> {
    publisher.begin_with(&opening(articles, "")).await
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
