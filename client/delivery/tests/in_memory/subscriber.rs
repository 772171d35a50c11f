//! A sink in memory. It is also the shortest example of one.

use std::cell::RefCell;
use std::rc::Rc;

use pg_cdc_protocol::documents::{Article, CopyReport, CopyRequests, SchemaChange};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, Lsn, Value};
use pgcdc_delivery::{Altered, Articles, Change, Details, Loaded, Manner, Position, Run, Sink, overtaken};
use pgcdc_error::{Error, Result, SqlState};

use crate::publisher::{Publisher, Rows, Snapshot, Tables, round_trip};

/// What a commit stores.
#[derive(Clone, Default)]
pub struct Stored {
    pub position: Option<Position>,
    pub tables: Tables,
    articles: Articles,
    commits: usize,
}

#[derive(Default)]
pub struct Subscriber {
    pub stored: Stored,
    /// What a crash would leave.
    pub flushed: Stored,
    /// Every state that a reader could have seen.
    pub history: Vec<(Position, Tables)>,
    /// The transaction, ordinal and old value of each row that came with details.
    pub details: Vec<(Lsn, u64, Option<String>)>,
    /// How many transactions that were applied ahead have been taken over.
    pub taken_over: usize,
    /// What applying a row raises, as a trigger might.
    pub raises: Option<SqlState>,
}

pub struct MemorySink {
    subscriber: Rc<RefCell<Subscriber>>,
    publisher: Rc<Publisher>,
    /// With the changes of the open transaction.
    own: Stored,
}

impl Sink for MemorySink {
    type Source = Publisher;
    type Subscriber = Rc<RefCell<Subscriber>>;

    async fn connect(subscriber: &Self::Subscriber, publisher: Rc<Publisher>) -> Result<Self> {
        Ok(Self { subscriber: Rc::clone(subscriber), publisher, own: Stored::default() })
    }

    async fn position(&mut self) -> Result<Option<Position>> {
        round_trip(&self.publisher.database).await?;
        self.own = self.subscriber.borrow().stored.clone();
        Ok(self.own.position.clone())
    }

    fn articles(&self) -> &Articles {
        &self.own.articles
    }

    async fn begin_snapshot(&mut self) -> Result<Option<Position>> {
        self.position().await
    }

    async fn copy(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Loaded> {
        let (Snapshot { info, mut tables }, mut rows) = (snapshot.await?, std::collections::HashMap::new());
        for &Article { id, version, ref definition, .. } in articles {
            let table = tables.remove(&id).unwrap_or_default();
            rows.insert(id, table.len() as u64);
            self.own.articles.record(id, version, definition);
            self.own.articles.record_copy(id, table.len() as u64, requests);
            self.own.tables.insert(id, table);
        }
        Ok(Loaded { meeting: info.meeting, rows, report: CopyReport::default() })
    }

    async fn assume(&mut self, articles: &[Article], _: &CopyRequests) -> Result<()> {
        articles.iter().for_each(|article| self.own.articles.record(article.id, article.version, &article.definition));
        Ok(())
    }

    async fn start(&mut self, _: &Position) -> Result<()> {
        Ok(())
    }

    async fn begin(&mut self, _: Option<i64>) -> Result<()> {
        round_trip(&self.publisher.database).await?;
        if self.own.commits == self.subscriber.borrow().stored.commits { Ok(()) } else { Err(overtaken()) }
    }

    /// As a server's, it finds a conflict only at the end of the run, unless it is to be exact.
    async fn apply(&mut self, run: &mut Run<'_, '_>) -> Result<()> {
        let mut outcome = round_trip(&self.publisher.database).await;
        while let Some(change) = run.next_change()? {
            match change {
                Change::Row(id, command) => {
                    let Details { transaction, ordinal, old_row, .. } = run.details();
                    let old_value = old_row.and_then(|row| row.values().last()).map(|value| format!("{value:?}"));
                    self.subscriber
                        .borrow_mut()
                        .details
                        .extend(transaction.zip(ordinal).map(|(it, ordinal)| (it.lsn, ordinal, old_value)));
                    let raised = self.subscriber.borrow().raises.clone();
                    raised.map_or(Ok(()), |code| Err(Error::new(&code, "a trigger has failed")))?;
                    outcome = outcome.and(apply_row(self.own.tables.entry(id).or_default(), command, run.manner()));
                }
                Change::Truncate(ids) => self.own.tables.extend(ids.into_iter().map(|id| (id, Rows::new()))),
                Change::Remove(..) | Change::UnappliedRemoval(_) => {}
            }
            if run.manner() == Manner::Exact && outcome.is_err() {
                break;
            }
        }
        outcome
    }

    /// Every other version takes a copy.
    async fn alter(&mut self, id: ArticleId, change: &SchemaChange, is_stale: bool, _: bool) -> Result<Altered> {
        match &change.definition {
            Some(_) if !is_stale && change.version.is_multiple_of(2) => {
                return Ok(Altered::NeedsCopy("it is even".into()));
            }
            Some(definition) if !is_stale => self.own.articles.record(id, change.version, definition),
            _ => {}
        }
        Ok(Altered::Done)
    }

    /// The connection may be cut before the commit, or after it and before the reply.
    async fn commit(&mut self, position: &Position) -> Result<()> {
        self.begin(None).await?;
        (self.own.position, self.own.commits) = (Some(position.clone()), self.own.commits + 1);
        self.subscriber.borrow_mut().stored = self.own.clone();
        self.subscriber.borrow_mut().history.push((position.clone(), self.own.tables.clone()));
        round_trip(&self.publisher.database).await
    }

    /// Its tables start empty, which will do for inserts.
    async fn connect_ahead(subscriber: &Self::Subscriber, publisher: Rc<Publisher>) -> Result<Option<Self>> {
        let own = Stored { articles: subscriber.borrow().stored.articles.clone(), ..Stored::default() };
        Ok(Some(Self { subscriber: Rc::clone(subscriber), publisher, own }))
    }

    async fn is_in_the_way(&self) -> Result<bool> {
        Ok(self.publisher.database.borrow_mut().random.u8(..50) == 0)
    }

    async fn take_over(&mut self, ahead: Self) -> Result<()> {
        self.subscriber.borrow_mut().taken_over += 1;
        ahead.own.tables.into_iter().for_each(|(id, rows)| self.own.tables.entry(id).or_default().extend(rows));
        self.begin(None).await
    }

    async fn flush(&mut self, position: &Position) -> Result<()> {
        round_trip(&self.publisher.database).await?;
        let Subscriber { stored, flushed, .. } = &mut *self.subscriber.borrow_mut();
        stored.position.as_ref().filter(|stored| stored.applied_lsn >= position.applied_lsn).ok_or_else(overtaken)?;
        flushed.clone_from(stored);
        Ok(())
    }
}

fn apply_row(rows: &mut Rows, command: Command, manner: Manner) -> Result<()> {
    let (Command::Insert(row) | Command::Update(_, row) | Command::Delete(row)) = command;
    let (key, was) = match row.values().collect::<Vec<_>>()[..] {
        [Value::Text(&[key]), Value::Text(&[value])] => (key, rows.insert(key, value)),
        [Value::Text(&[key]), _] => (key, rows.remove(&key)),
        _ => return Err(Error::new(&SqlState::DATA_CORRUPTED, "a row has no key")),
    };
    if manner == Manner::Overwrite || was.is_none() == matches!(command, Command::Insert(_)) {
        return Ok(());
    }
    Err(Error::new(&SqlState::NO_DATA_FOUND, "the row is not as on the publisher").in_row(key.to_string()))
}
