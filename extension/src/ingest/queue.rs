//! A batch's way into the queues: one segment for each publication that it touches.

use std::collections::{BTreeMap, HashSet};

use pg_cdc_protocol::pgoutput::Change;
use pg_cdc_protocol::segment::{Command, Entry, Head, Segment};
use pg_cdc_protocol::{ArticleId, Row, Transaction, Value, Xid};

use super::route::{PublicationId, Route};
use super::store;

pub struct Queues {
    queues: BTreeMap<PublicationId, Queue>,
    key_buffer: Vec<u8>,
}

impl Queues {
    pub fn new(heads: Vec<(PublicationId, Head)>) -> Self {
        let queues = heads.into_iter().map(|(publication, head)| (publication, Queue::after(head))).collect();
        Self { queues, key_buffer: Vec::new() }
    }

    pub fn add(&mut self, route: &Route, transaction: Transaction, change: Change) {
        if route.articles.is_empty() {
            return;
        }
        let command = match change {
            Change::Insert(new) => Command::Insert(new),
            Change::Delete(old) => Command::Delete(identity(route, old.row, &mut self.key_buffer)),
            Change::Update(old, new) => {
                let old = old.map(|old| old.row).filter(|&old| !has_same_key(route, old, new));
                Command::Update(old.map(|old| identity(route, old, &mut self.key_buffer)), new)
            }
        };
        for article in &route.articles {
            let queue = self.queues.entry(article.publication).or_default();
            queue.describe(article.id, route, transaction);
            queue.segment.push(&Entry::Command(article.id, command));
        }
    }

    /// Tables that were truncated together stay together, since foreign keys may join them.
    pub fn add_truncate(&mut self, routes: &[&Route], transaction: Transaction) {
        let mut truncated = BTreeMap::<_, Vec<_>>::new();
        for route in routes {
            for article in &route.articles {
                self.queues.entry(article.publication).or_default().describe(article.id, route, transaction);
                truncated.entry(article.publication).or_default().push(article.id);
            }
        }
        for (publication, articles) in truncated {
            self.queues.entry(publication).or_default().segment.push(&Entry::Truncate(articles));
        }
    }

    pub fn add_gap(&mut self, route: &Route, transaction: Transaction, reason: &str) {
        for article in &route.articles {
            let queue = self.queues.entry(article.publication).or_default();
            queue.describe(article.id, route, transaction);
            queue.segment.push(&Entry::Gap(article.id, reason));
        }
    }

    /// The table's description may have changed, so the next command repeats it.
    pub fn forget_description(&mut self, route: &Route) {
        for article in &route.articles {
            if let Some(queue) = self.queues.get_mut(&article.publication) {
                queue.described.remove(&article.id);
            }
        }
    }

    /// Ends the transaction in the queues that have a part of it.
    pub fn commit(&mut self, transaction: Transaction) {
        for queue in self.queues.values_mut().filter(|queue| queue.segment.after.is_open()) {
            queue.enter(transaction);
            queue.segment.push(&Entry::Commit);
        }
    }

    pub fn flush(&mut self) {
        for (&publication, queue) in self.queues.iter_mut().filter(|(_, queue)| !queue.segment.is_empty()) {
            store::append_segment(publication, &queue.segment, &queue.xids);
            *queue = Queue::after(queue.segment.after);
        }
    }
}

/// The segment that a publication's queue gets next.
struct Queue {
    segment: Segment,
    xids: Vec<Xid>,
    described: HashSet<ArticleId>,
}

impl Default for Queue {
    fn default() -> Self {
        Self::after(Head::default())
    }
}

impl Queue {
    fn after(head: Head) -> Self {
        Self { segment: Segment::following(head), xids: Vec::new(), described: HashSet::new() }
    }

    fn enter(&mut self, transaction: Transaction) {
        if self.segment.is_empty() || self.segment.after.last_lsn != transaction.lsn {
            self.segment.push(&Entry::Transaction(transaction));
            self.xids.push(transaction.xid);
        }
    }

    /// Adds what a reader must know before an entry for the article, unless this segment has said it.
    fn describe(&mut self, article: ArticleId, route: &Route, transaction: Transaction) {
        self.enter(transaction);
        if self.described.insert(article) {
            self.segment.push(&Entry::Table(article, &route.description));
        }
    }
}

/// What a subscriber needs of an old row to find it. Capture makes the log hold more than that.
fn identity<'a>(route: &Route, old: Row<'a>, buffer: &'a mut Vec<u8>) -> Row<'a> {
    if route.key.is_empty() {
        return old;
    }
    Row::encode(
        old.values().zip(&route.key).map(|(value, &is_key)| if is_key { value } else { Value::Unchanged }),
        buffer,
    )
}

/// A large key that an update left alone is missing from the new row, and so does not count as the same.
fn has_same_key(route: &Route, old: Row, new: Row) -> bool {
    !route.key.is_empty()
        && old.values().zip(new.values()).zip(&route.key).all(|((old, new), &is_key)| !is_key || old == new)
}
