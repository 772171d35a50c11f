//! Applying the stream to a subscriber.
//!
//! This file decides what to apply and when to commit; `ordered` sends it. A commit falls only at the end
//! of a source transaction, so the subscriber shows no state but one that the publisher committed. Many
//! source transactions share one, but none waits for more to be fetched.

mod ordered;
mod statements;

use std::collections::HashMap;
use std::rc::Rc;

use pg_cdc_protocol::segment::{Entry, Segment};
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, Table, Transaction};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use self::ordered::{Pipeline, Prepared};
use super::destination::Destination;
use super::position::Position;
use super::{START_OVER, changes_missing};
use crate::Failure;
use crate::name::shown;

/// A commit is due after this many commands. A row's dead versions cannot be pruned before it, so a row that
/// every transaction updates gets slower to find with each one that shares the commit.
const COMMANDS_PER_COMMIT: usize = 2000;

pub struct Applier<'c> {
    subscriber: &'c Client,
    position: Position,
    /// Up to here each transaction has a commit of its own and each row a statement, so that an error
    /// names the very row, with all before its transaction applied.
    careful_until: Lsn,
    articles: HashMap<ArticleId, Article>,
    current: Option<Transaction>,
    /// While the subscriber is in a transaction, the number of commands in it.
    uncommitted: Option<usize>,
    has_committed: bool,
}

/// An article as the stream last described it. Its table is looked up when there is something to apply.
struct Article {
    description: Vec<u8>,
    table: Table,
    prepared: Option<Rc<Prepared>>,
}

impl<'c> Applier<'c> {
    pub async fn new(subscriber: &'c Client, position: Position, careful_until: Lsn) -> Result<Self, Failure> {
        // A statement that is planned while its table is small must still use the key when it is not.
        subscriber.batch_execute("SET enable_seqscan = off").await?;
        Ok(Self {
            subscriber,
            position,
            careful_until,
            articles: HashMap::new(),
            current: None,
            uncommitted: None,
            has_committed: false,
        })
    }

    /// What the subscriber has committed.
    pub fn applied_lsn(&self) -> Lsn {
        self.position.applied_lsn
    }

    pub fn has_committed(&self) -> bool {
        self.has_committed
    }

    /// After an error, the transaction at fault is this one or an earlier one.
    pub fn last_begun(&self) -> Lsn {
        self.current.map_or(Lsn(0), |transaction| transaction.lsn)
    }

    /// Applies stored segments. A transaction that goes on past the last is left open for the next call.
    pub async fn apply(&mut self, segments: &[Vec<u8>]) -> Result<(), Failure> {
        let Some(last) = segments.last() else { return Ok(()) };
        let commit_at = Segment::heads(last)?.1.complete_lsn;
        for segment in segments {
            self.apply_segment(&Segment::decode(segment)?, commit_at).await.map_err(|failure| {
                if failure.is_transient() {
                    return failure;
                }
                let hint = "Mend the subscriber, and run the agent again: it starts with this transaction.";
                failure.in_transaction(self.last_begun()).hint(hint)
            })?;
        }
        Ok(())
    }

    async fn apply_segment(&mut self, segment: &Segment, commit_at: Lsn) -> Result<(), Failure> {
        let mut pipeline = Pipeline::new(self.subscriber);
        for entry in segment.entries() {
            match entry? {
                Entry::Transaction(transaction) => {
                    self.current = Some(transaction);
                    if self.uncommitted.is_none() && transaction.lsn > self.position.applied_lsn {
                        self.position.begin(self.subscriber).await?;
                        self.uncommitted = Some(0);
                    }
                }
                Entry::Table(article, description) => self.describe(article, description)?,
                Entry::Command(article, command) => {
                    if let Some(table) = self.table_to_change(article, &mut pipeline).await? {
                        pipeline.send(table, command, self.last_begun() > self.careful_until).await?;
                        self.uncommitted = self.uncommitted.map(|commands| commands + 1);
                    }
                }
                Entry::Truncate(articles) => {
                    let mut tables = Vec::new();
                    for article in articles {
                        tables.extend(self.table_to_change(article, &mut pipeline).await?);
                    }
                    pipeline.truncate(&tables).await?;
                }
                Entry::Gap(article, reason) => {
                    if let Some(table) = self.table_to_change(article, &mut pipeline).await? {
                        let failure = Failure::new(&changes_missing(), format!("changes are missing: {reason}"));
                        let failure = failure.hint(format!("Create the publication again. {START_OVER}"));
                        return Err(table.destination.blame(failure, None));
                    }
                }
                Entry::Commit => {
                    let lsn = self.last_begun();
                    let is_due =
                        |commands| commands >= COMMANDS_PER_COMMIT || lsn == commit_at || lsn <= self.careful_until;
                    if let Some(last) = self.current
                        && self.uncommitted.is_some_and(is_due)
                    {
                        pipeline.finish().await?;
                        self.position.commit(self.subscriber, last).await?;
                        (self.uncommitted, self.has_committed) = (None, true);
                        pipeline = Pipeline::new(self.subscriber);
                    }
                }
            }
        }
        pipeline.finish().await
    }

    fn describe(&mut self, id: ArticleId, description: &[u8]) -> Result<(), FormatError> {
        if self.articles.get(&id).is_none_or(|known| known.description != description) {
            let table = Table::decode(description)?;
            self.articles.insert(id, Article { description: description.into(), table, prepared: None });
        }
        Ok(())
    }

    /// `None` where the subscriber already has what the current transaction did to the article.
    async fn table_to_change(
        &mut self,
        id: ArticleId,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Option<Rc<Prepared>>, Failure> {
        let (Some(transaction), Some(article)) = (self.current, self.articles.get_mut(&id)) else {
            return Err(FormatError::Malformed("a command comes before its transaction or its table".into()).into());
        };
        if self.position.has(id, transaction) {
            return Ok(None);
        }
        if article.prepared.is_none() {
            pipeline.finish().await?;
            let destination = Destination::find(self.subscriber, &article.table).await?.ok_or_else(|| {
                let table = shown(&article.table);
                Failure::new(&SqlState::UNDEFINED_TABLE, format!("the subscriber has no table {table}")).in_table(table)
            })?;
            article.prepared = Some(Rc::new(Prepared::new(destination)));
        }
        Ok(article.prepared.clone())
    }
}
