//! Locking the tables that a snapshot is to read.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::Article;
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::{Session, describe_processes};
use pgcdc_delivery::Blocker;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::Reader;

use crate::publisher::Publisher;

pub fn chosen(mut articles: Vec<Article>, wanted: Option<&[ArticleId]>) -> Vec<Article> {
    articles.retain(|article| wanted.is_none_or(|wanted| wanted.contains(&article.id)));
    articles
}

pub fn relations(articles: &[Article]) -> Vec<u32> {
    articles.iter().map(|article| article.definition.relation.0).collect()
}

/// An article's table without those that inherit from it. A partitioned table has no rows of its own.
pub fn source_table(article: &Article) -> String {
    let only = if article.leaves.is_some() { "" } else { "ONLY " };
    format!("{only}{}", Quoted::qualified(&article.schema, &article.name))
}

/// What begins a transaction that reads these articles. It takes their locks, unless a statement imports its
/// `snapshot`.
///
/// Sandboxes are made in a transaction before it: one that has written keeps every logical slot from letting go of WAL.
/// They are sent together, so a pooler gives both one backend.
pub fn opening(articles: &[Article], snapshot: &str) -> String {
    let (tables, provision) = (list(articles.iter().map(source_table)), Reader::provision(&relations(articles)));
    let lock = if articles.is_empty() || !snapshot.is_empty() {
        String::new()
    } else {
        format!("LOCK {tables} IN ACCESS SHARE MODE")
    };
    let settings = "SET LOCAL ROLE NONE; SET LOCAL statement_timeout = 0; SET LOCAL search_path = pg_catalog, pg_temp";
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; {settings}; SET LOCAL synchronous_commit = off;
         {provision}; COMMIT;
         BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE; {snapshot}; {settings}; SET LOCAL lock_timeout = '100ms';
         {lock}"
    )
}

/// Locks tables that are to be read in this order. Only a rollback lets go of a lock, so each gets a savepoint, and the
/// first to be read is the innermost.
pub fn locks_in_order(articles: &[&Article]) -> String {
    let locks = articles.iter().enumerate().rev().map(|(place, article)| {
        format!("SAVEPOINT read_{place}; LOCK {} IN ACCESS SHARE MODE; ", source_table(article))
    });
    format!("SET LOCAL lock_timeout = '100ms'; {}SET LOCAL lock_timeout = 0", locks.collect::<String>())
}

/// Lets go of the first `count` of those, which must be at least one.
pub async fn release_first(session: &Session, count: usize) -> Result<()> {
    session.run(&format!("ROLLBACK TO read_{}; SET LOCAL lock_timeout = 0", count - 1)).await
}

/// Opens a transaction in `session` that has the `listed` tables locked.
///
/// LOCK takes no snapshot, so ours is younger than the locks: were it older, a TRUNCATE or a rewrite in between would
/// leave it an empty table. We do not wait long with some of them in hand, or the application could lose a deadlock.
pub async fn lock(
    publisher: &Publisher,
    session: Session,
    listed: &[Article],
    wanted: Option<&[ArticleId]>,
) -> Result<Result<Session, Blocker>> {
    let Err(error) = session.begin_with(&opening(listed, "")).await else { return Ok(Ok(session)) };
    session.close().await;
    if error.is(&SqlState::LOCK_NOT_AVAILABLE) {
        return blocker(publisher, listed).await.map(Err);
    } else if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
        return Err(error.context("publisher").hint("The agent's role needs SELECT on every published table."));
    }
    refuse_renamed(listed, &chosen(publisher.latest_articles().await?, wanted))?;
    Err(error.context("publisher"))
}

/// Fails unless the tables that were `listed` to be locked still have their names.
pub fn refuse_renamed(listed: &[Article], now: &[Article]) -> Result<()> {
    let name = |article: &Article| (article.id, source_table(article));
    if listed.iter().map(name).eq(now.iter().map(name)) {
        return Ok(());
    }
    Err(Error::restart("a table was renamed, added or dropped while it was being locked"))
}

async fn blocker(publisher: &Publisher, articles: &[Article]) -> Result<Blocker> {
    let tables =
        articles.iter().flat_map(|article| article.leaves.iter().flatten().chain([&article.definition.relation]));
    let holders = format!(
        "SELECT pid FROM pg_locks WHERE relation IN ({}) AND mode = 'AccessExclusiveLock'
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        list(tables.map(|table| table.0))
    );
    let holder: Option<String> = publisher.fetch(&describe_processes(&holders), &[]).await?;
    let holder = holder.as_deref().unwrap_or("a transaction");
    Ok(Blocker(format!("{holder} on the publisher, which has an exclusive lock on a table")))
}
