//! A publisher in memory, with its queue. It goes on committing at random while it is read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use pg_cdc_protocol::documents::*;
use pg_cdc_protocol::segment::{Command, Entry, Head, Segment};
use pg_cdc_protocol::{ArticleId, Lsn, Row, Transaction, Value, Xid};
use pgcdc_delivery::{Blocker, Part, Source};
use pgcdc_error::{Error, Result, SqlState};
use serde_json::json;

pub const ARTICLES: [ArticleId; 3] = [ArticleId(1), ArticleId(2), ArticleId(3)];

/// A key and a value, each of one byte.
pub type Rows = BTreeMap<u8, u8>;
pub type Tables = BTreeMap<ArticleId, Rows>;

/// A transaction, with the rows and the version in which it left each table that it touched.
type Committed = (Transaction, BTreeMap<ArticleId, (Rows, u32)>);

/// A large transaction that is running, with the keys of `ARTICLES[0]` that it has given a value. No other has those.
type Running = (Xid, Vec<(u8, u8)>);

/// Large transactions have the ids below this.
const FIRST_XID: u64 = 1000;

#[derive(Default)]
pub struct Database {
    pub random: Rng,
    /// How many more transactions it commits by itself, and how many more calls of either end fail.
    pub to_commit: u32,
    pub to_fail: u32,
    /// How many more large ones it starts.
    pub to_start: u64,
    running: Option<Running>,
    pub committed: Vec<Committed>,
    /// Each with the head after it. `None` has been cleaned up.
    pub queue: Vec<(Head, Option<Vec<u8>>)>,
    filling: Option<Segment>,
    pub snapshot_ids: Vec<String>,
    pub decisions: Vec<(Lsn, Decision)>,
    pub requests: CopyRequests,
    pub acknowledged_lsn: Option<Lsn>,
    pub reported: Option<(DeliveryStatus, Option<ErrorReport>)>,
}

pub type Shared = Rc<RefCell<Database>>;

impl Database {
    /// The rows and version of a table, had only the transactions that pass `is_included` committed.
    fn table(&self, id: ArticleId, is_included: impl Fn(Transaction) -> bool) -> (Rows, u32) {
        let mut included = self.committed.iter().rev().filter(|(transaction, _)| is_included(*transaction));
        included.find_map(|(_, tables)| tables.get(&id).cloned()).unwrap_or_default()
    }

    pub fn tables(&self, is_included: impl Fn(Transaction) -> bool) -> Tables {
        ARTICLES.into_iter().map(|id| (id, self.table(id, &is_included).0)).collect()
    }

    pub fn last_lsn(&self) -> Lsn {
        self.committed.last().map_or(Lsn(0), |(transaction, _)| transaction.lsn)
    }

    fn articles(&self, wanted: Option<&[ArticleId]>, is_included: impl Fn(Transaction) -> bool) -> Vec<Article> {
        let article = |id| {
            let (version, (schema, name)) = (self.table(id, &is_included).1, Default::default());
            Article {
                attached: Vec::new(),
                id,
                version,
                definition: Definition::default(),
                schema,
                name,
                filter: None,
                leaves: None,
            }
        };
        ARTICLES.into_iter().filter(|id| wanted.is_none_or(|wanted| wanted.contains(id))).map(article).collect()
    }

    /// Ends the segment that is being filled.
    pub fn flush(&mut self) {
        self.queue.extend(self.filling.take().map(|segment| (segment.after, Some(segment.encode()))));
    }

    /// A segment may end after any entry.
    fn enqueue(&mut self, transaction: Transaction, entry: &Entry) {
        let head = self.queue.last().map(|last| last.0).unwrap_or_default();
        let segment = self.filling.get_or_insert_with(|| Segment::following(head));
        if segment.is_empty() || segment.after.last_lsn != transaction.lsn {
            segment.push(&Entry::Transaction(transaction));
        }
        segment.push(entry);
        if self.random.u8(..8) == 0 {
            self.flush();
        }
    }

    /// Commits a transaction that gives each key its value, or deletes it.
    pub fn write(&mut self, id: ArticleId, writes: &[(u8, Option<u8>)]) -> Lsn {
        self.commit(|database, transaction, tables| {
            let (rows, _) = tables.entry(id).or_insert_with(|| database.table(id, |_| true));
            writes.iter().for_each(|&write| database.write_row(transaction, id, rows, write));
        })
    }

    /// Commits a transaction with just these entries, which must leave the tables as they were.
    pub fn commit_entries(&mut self, entries: &[Entry]) -> Lsn {
        self.commit(|database, transaction, _| {
            let segment = database.filling.get_or_insert_with(|| {
                Segment::following(database.queue.last().map(|last| last.0).unwrap_or_default())
            });
            [Entry::Transaction(transaction)].iter().chain(entries).for_each(|entry| segment.push(entry));
        })
    }

    fn write_row(&mut self, transaction: Transaction, id: ArticleId, rows: &mut Rows, (key, value): (u8, Option<u8>)) {
        let mut buffer = Vec::new();
        let row = Row::encode([Value::Text(&[key]), Value::Text(value.as_slice())], &mut buffer);
        let command = match value.map_or(rows.get(&key).copied(), |value| rows.insert(key, value)) {
            None if value.is_none() => return,
            None => Command::Insert(row),
            Some(_) if value.is_some() => Command::Update(None, row),
            Some(_) => Command::Delete(row),
        };
        rows.retain(|&other, _| other != key || value.is_some());
        self.enqueue(transaction, &Entry::Command(id, command));
    }

    fn commit(&mut self, work: impl FnOnce(&mut Self, Transaction, &mut BTreeMap<ArticleId, (Rows, u32)>)) -> Lsn {
        self.commit_as(Xid(FIRST_XID + self.committed.len() as u64), work)
    }

    fn commit_as(
        &mut self,
        xid: Xid,
        work: impl FnOnce(&mut Self, Transaction, &mut BTreeMap<ArticleId, (Rows, u32)>),
    ) -> Lsn {
        let number = self.committed.len() as u64 + 1;
        let transaction = Transaction { lsn: Lsn(number * 16), xid, commit_time: number.cast_signed() };
        let mut tables = BTreeMap::new();
        work(self, transaction, &mut tables);
        self.enqueue(transaction, &Entry::Commit);
        self.committed.push((transaction, tables));
        transaction.lsn
    }

    /// The large transaction commits, or aborts, or first takes back one change or the last ones.
    fn end_running(&mut self) {
        let Some((xid, mut writes)) = self.running.take() else { return };
        let at = self.random.usize(1..writes.len());
        match self.random.u8(..6) {
            0 => return,
            1 => writes[at].1 ^= 1,
            2 => writes.truncate(at),
            _ => {}
        }
        self.commit_as(xid, |database, transaction, tables| {
            let (rows, _) = tables.entry(ARTICLES[0]).or_insert_with(|| database.table(ARTICLES[0], |_| true));
            writes
                .iter()
                .for_each(|&(key, value)| database.write_row(transaction, ARTICLES[0], rows, (key, Some(value))));
        });
    }

    /// Commits a few changes of any kind to these tables.
    fn commit_at_random(&mut self, ids: &[ArticleId]) {
        self.to_commit = self.to_commit.saturating_sub(1);
        self.commit(|database, transaction, tables| {
            for _ in 0..database.random.u8(1..6) {
                let id = ids[database.random.usize(..ids.len())];
                let (rows, version) = tables.entry(id).or_insert_with(|| database.table(id, |_| true));
                match database.random.u8(..40) {
                    0 => {
                        rows.clear();
                        database.enqueue(transaction, &Entry::Truncate(vec![id]));
                    }
                    1 => {
                        rows.values_mut().for_each(|value| *value = value.wrapping_add(1));
                        database.enqueue(transaction, &Entry::Gap(id, "its values were rewritten"));
                    }
                    2 => {
                        *version += 1;
                        let change = json!({ "version": version, "definition": Definition::default() });
                        database.enqueue(transaction, &Entry::Alter(id, &change.to_string()));
                    }
                    kind => {
                        let write = (database.random.u8(..12), (kind > 12).then(|| database.random.u8(..)));
                        database.write_row(transaction, id, rows, write);
                    }
                }
            }
        });
    }
}

/// Comes with every call to either end: others get their turn, the publisher may commit, and the call may fail.
pub async fn round_trip(shared: &Shared) -> Result<()> {
    tokio::task::yield_now().await;
    let mut database = shared.borrow_mut();
    while database.to_commit > 0 && database.random.bool() {
        database.commit_at_random(&ARTICLES);
    }
    if database.running.is_some() && database.random.u8(..30) == 0 {
        database.end_running();
    }
    if database.to_fail > 0 && database.random.u8(..20) == 0 {
        database.to_fail -= 1;
        return Err(Error::new(&SqlState::CONNECTION_FAILURE, "the connection was cut"));
    }
    Ok(())
}

pub struct Publisher {
    pub database: Shared,
    subscription: Subscription,
}

pub struct Snapshot {
    pub info: SnapshotInfo,
    pub tables: Tables,
}

impl AsRef<SnapshotInfo> for Snapshot {
    fn as_ref(&self) -> &SnapshotInfo {
        &self.info
    }
}

impl Source for Publisher {
    type Address = Shared;
    type Snapshot = Snapshot;

    async fn connect(database: &Shared, subscription: &Subscription) -> Result<Self> {
        Ok(Self { database: Rc::clone(database), subscription: subscription.clone() })
    }

    async fn refresh(&mut self) -> Result<()> {
        round_trip(&self.database).await
    }

    fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    async fn state(&self, applied: Lsn) -> Result<SubscriptionState> {
        round_trip(&self.database).await?;
        let database = self.database.borrow();
        let last = database.committed.iter().rfind(|(transaction, _)| transaction.lsn <= applied);
        Ok(SubscriptionState {
            acknowledged_lsn: database.acknowledged_lsn,
            max_lsn: database.last_lsn(),
            mark: last.map(|(transaction, _)| transaction.commit_time),
            snapshot_ids: database.snapshot_ids.clone(),
            requests: database.requests.clone(),
            decisions: database.decisions.clone(),
            ..SubscriptionState::default()
        })
    }

    async fn articles(&self) -> Result<Vec<Article>> {
        round_trip(&self.database).await.map(|()| self.database.borrow().articles(None, |_| true))
    }

    /// Some miss a commit that is in the queue but not yet visible, and see a later one to other tables.
    async fn open_snapshot(&self, wanted: Option<&[ArticleId]>) -> Result<Result<Snapshot, Blocker>> {
        round_trip(&self.database).await?;
        let mut database = self.database.borrow_mut();
        let (start_lsn, mark) = (database.last_lsn(), database.committed.len() as i64);
        let mut hidden = None;
        if database.to_commit > 0 && database.random.bool() {
            database.commit_at_random(&ARTICLES[..1]);
            hidden = database.committed.last().map(|(transaction, _)| *transaction);
            database.commit_at_random(&ARTICLES[1..]);
        }
        let (xmax, horizon_lsn) = (Xid(FIRST_XID + database.committed.len() as u64), Lsn(database.last_lsn().0 + 1));
        let visibility = Visibility { xmax, running: hidden.iter().map(|hidden| hidden.xid).collect(), horizon_lsn };
        let is_seen = |transaction| visibility.sees(transaction);
        let (articles, tables) = (database.articles(wanted, is_seen), database.tables(is_seen));
        let meeting = Meeting {
            start_lsn,
            mark,
            next_lsn: hidden.map(|hidden| hidden.lsn),
            visibility,
            peers: Default::default(),
        };
        Ok(Ok(Snapshot { info: SnapshotInfo { meeting, articles }, tables }))
    }

    async fn record_snapshot(&self) -> Result<String> {
        round_trip(&self.database).await?;
        let ids = &mut self.database.borrow_mut().snapshot_ids;
        ids.push(ids.len().to_string());
        Ok((ids.len() - 1).to_string())
    }

    async fn wait_for_capture(&self) -> Result<Lsn> {
        round_trip(&self.database).await?;
        let mut database = self.database.borrow_mut();
        database.flush();
        Ok(database.last_lsn())
    }

    async fn read(&self, after: (Lsn, i64)) -> Result<Option<Vec<Arc<[u8]>>>> {
        round_trip(&self.database).await?;
        let mut database = self.database.borrow_mut();
        let count = database.random.usize(1..5);
        let following = database.queue.iter().filter(|(head, _)| (head.last_lsn, head.segments.cast_signed()) > after);
        Ok(following.take(count).map(|(_, segment)| segment.as_deref().map(Arc::from)).collect())
    }

    fn may_have_segments(&self) -> bool {
        self.database.borrow_mut().random.bool()
    }

    async fn wait_for_segments(&self) -> Result<()> {
        self.database.borrow_mut().flush();
        Ok(())
    }

    async fn running(&self, known: &[Xid]) -> Result<Vec<Xid>> {
        while self.database.borrow().to_start > 0 {
            tokio::task::yield_now().await;
            let database = &mut *self.database.borrow_mut();
            if database.running.is_none() && database.to_start > 0 {
                let first = 100 + 8 * database.to_start as u8;
                let writes = (first..first + 8).map(|key| (key, database.random.u8(..))).collect();
                (database.running, database.to_start) = (Some((Xid(database.to_start), writes)), database.to_start - 1);
            }
            if let Some(&(xid, _)) = database.running.as_ref().filter(|(xid, _)| !known.contains(xid)) {
                return Ok(vec![xid]);
            }
        }
        pending().await
    }

    async fn read_ahead(&self, xid: Xid, commands: u64, _: Lsn) -> Result<Part> {
        round_trip(&self.database).await?;
        let database = self.database.borrow();
        let running = database.running.as_ref().filter(|(running, _)| *running == xid);
        let Some(&(key, value)) = running.and_then(|(_, writes)| writes.get(commands as usize)) else {
            return Ok(Part::NotYet);
        };
        let (mut segment, mut buffer) = (Segment::following(Head::default()), Vec::new());
        segment.push(&Entry::Transaction(Transaction { lsn: Lsn(u64::MAX), xid, commit_time: 0 }));
        let row = Row::encode([Value::Text(&[key]), Value::Text(&[value])], &mut buffer);
        segment.push(&Entry::Command(ARTICLES[0], Command::Insert(row)));
        Ok(Part::Next(segment.encode()))
    }

    async fn awaited(&self) {
        if self.database.borrow_mut().random.u8(..10) > 0 {
            pending().await
        }
    }

    async fn report(&self, report: &DeliveryReport<'_>) -> Result<()> {
        round_trip(&self.database).await?;
        let mut database = self.database.borrow_mut();
        database.acknowledged_lsn = database.acknowledged_lsn.max(report.applied_lsn);
        database.reported = Some((report.state, report.error.cloned()));
        Ok(())
    }

    async fn report_blocker(&self, _: Option<&str>) -> Result<()> {
        Ok(())
    }

    async fn report_articles(&self, _: &[ArticleReport]) -> Result<()> {
        Ok(())
    }

    async fn note(&self, _: &[Note]) -> Result<()> {
        Ok(())
    }

    async fn close(self) {}
}
