//! A batch's way into the queues: one segment for each publication that it touches.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, hash_map};

use pg_cdc_protocol::batch::MAX_MESSAGE;
use pg_cdc_protocol::documents::{ArticleNews, Bound, News, Operation, PublicationId};
use pg_cdc_protocol::pgoutput::Change;
use pg_cdc_protocol::segment::{Entry, Head, Segment};
use pg_cdc_protocol::{ArticleId, RelationId, Xid};

use super::article::{Article, Buffers};
use super::current::Current;
use super::route::Route;
use super::router::Layout;
use super::store;

pub struct Queues {
    queues: BTreeMap<PublicationId, Queue>,
    buffers: Buffers,
}

impl Queues {
    pub fn new(heads: Vec<(PublicationId, Head)>) -> Self {
        let queues = heads.into_iter().map(|(publication, head)| (publication, Queue::after(head))).collect();
        Self { queues, buffers: Buffers::default() }
    }

    pub fn add(&mut self, route: &Route, current: &Current, (leaf, layout): (RelationId, &Layout), change: Change) {
        let may_be_reordered = route.is_partitioned || layout.len() > route.table.columns.len();
        for article in &route.articles {
            let queue = self.queues.entry(article.publication).or_default();
            match article.command(change, layout, may_be_reordered, &mut self.buffers) {
                Ok(Some((command, old)))
                    if command.size() + old.filter(|_| article.has_details).map_or(0, |old| old.size())
                        > MAX_MESSAGE =>
                {
                    queue.push(article, current, &Entry::Gap(article.id, "a change takes more than 1 GB"));
                }
                Ok(Some((command, old))) => {
                    queue.announce_change(article, current);
                    if route.is_partitioned && queue.described.insert(article.id, Some(leaf)) != Some(Some(leaf)) {
                        queue.segment.push(&Entry::Partition(article.id, leaf));
                    }
                    if let Some(old) = old.filter(|_| article.has_details) {
                        queue.segment.push(&Entry::OldRow(old));
                    }
                    queue.segment.push(&Entry::Command(article.id, command));
                }
                Ok(None) => {}
                Err(failure) => {
                    let reason = format!("its filter failed on a row: {}", failure.message);
                    queue.push(article, current, &Entry::Gap(article.id, &reason));
                }
            }
        }
    }

    /// Tables that were truncated together stay together, since foreign keys may join them.
    pub fn add_truncate(&mut self, routes: &[&Route], relations: &[RelationId], current: &Current) {
        let mut truncated = BTreeMap::<_, Vec<_>>::new();
        for route in routes {
            let (emptied, others): (Vec<_>, Vec<_>) = route.leaves.iter().partition(|leaf| relations.contains(leaf));
            if !others.is_empty() {
                emptied.iter().for_each(|leaf: &&_| self.add_removal(route, current, route.bounds.get(leaf)));
                continue;
            }
            for article in truncating(route) {
                self.queues.entry(article.publication).or_default().describe(article, current);
                truncated.entry(article.publication).or_default().push(article);
            }
        }
        for (publication, articles) in truncated {
            let queue = self.queues.entry(publication).or_default();
            articles.first().inspect(|article| queue.announce_change(article, current));
            queue.segment.push(&Entry::Truncate(articles.iter().map(|article| article.id).collect()));
        }
    }

    fn add_removal(&mut self, route: &Route, current: &Current, bound: Option<&Bound>) {
        for article in truncating(route) {
            let queue = self.queues.entry(article.publication).or_default();
            if let Some(condition) = bound.and_then(|bound| article.condition(bound)) {
                queue.announce_change(article, current);
                queue.segment.push(&Entry::Remove(article.id, condition));
            } else {
                let reason = "a partition was emptied or removed, and its bound does not pick its rows";
                queue.push(article, current, &Entry::Gap(article.id, reason));
            }
        }
    }

    pub fn add_gap(&mut self, route: &Route, current: &Current, reason: &str) {
        for article in &route.articles {
            let queue = self.queues.entry(article.publication).or_default();
            queue.push(article, current, &Entry::Gap(article.id, reason));
        }
    }

    /// Passes on what came with a source's new route. A gap goes first, so that a table is not altered in vain.
    pub fn add_news(&mut self, route: &Route, current: &Current, news: Option<News>) {
        for article in &route.articles {
            self.queues.entry(article.publication).or_default().described.remove(&article.id);
        }
        let Some(News { articles, removed, attached, .. }) = news else { return };

        for bound in removed.iter().flatten() {
            self.add_removal(route, current, bound.as_ref());
        }
        for (article, &leaf) in
            route.articles.iter().flat_map(|it| attached.iter().flatten().map(move |leaf| (it, leaf)))
        {
            let queue = self.queues.entry(article.publication).or_default();
            queue.push(article, current, &Entry::Attach(article.id, leaf));
        }
        for ArticleNews { id, publication, copy, change, .. } in articles.into_iter().flatten() {
            let queue = self.queues.entry(publication).or_default();
            queue.enter(current);
            if let Some((article, reason)) = route.articles.iter().find(|article| article.id == id).zip(copy) {
                queue.push(article, current, &Entry::Gap(id, &reason));
            }
            change.inspect(|change| queue.segment.push(&Entry::Alter(id, &change.to_string())));
        }
    }

    pub fn add_tracer(&mut self, publication: PublicationId, current: &Current, token: u64) {
        let queue = self.queues.entry(publication).or_default();
        queue.enter(current);
        queue.segment.push(&Entry::Tracer(token));
        store::add_tracer(publication, token, current.transaction);
    }

    /// Gives the queue a part of the transaction, though that may stay empty.
    pub fn enter(&mut self, publication: PublicationId, current: &Current) {
        self.queues.entry(publication).or_default().enter(current);
    }

    /// Ends the transaction in the queues that have a part of it.
    pub fn commit(&mut self, current: &Current) {
        let author = LazyCell::new(|| serde_json::json!(current.session.author(&current.context)).to_string());
        for queue in self.queues.values_mut().filter(|queue| queue.segment.after.is_open()) {
            queue.enter(current);
            current.seen.as_ref().inspect(|seen| queue.segment.push(&Entry::Seen(seen)));
            if current.session.user.is_some() {
                queue.segment.push(&Entry::Author(&author));
            }
            queue.segment.push(&Entry::Commit);
        }
    }

    /// Ends each queue's segment, and has it stored, with the ids of its transactions.
    pub fn flush(&mut self, store: impl Fn(PublicationId, &Segment, &[Xid])) {
        for (&publication, queue) in self.queues.iter_mut().filter(|(_, queue)| !queue.segment.is_empty()) {
            store(publication, &queue.segment, &queue.xids);
            *queue = Queue::after(queue.segment.after);
        }
    }
}

/// The articles that lose rows by a TRUNCATE, or with a partition.
fn truncating(route: &Route) -> impl Iterator<Item = &Article> {
    route.articles.iter().filter(|article| article.operations.include(Operation::Truncate))
}

/// The segment that a publication's queue gets next.
struct Queue {
    segment: Segment,
    xids: Vec<Xid>,
    /// Each with the partition that was last named for it.
    described: HashMap<ArticleId, Option<RelationId>>,
    /// The ordinal that a reader gives the next change, once this segment has told it one for the transaction.
    next_ordinal: Option<i64>,
}

impl Default for Queue {
    fn default() -> Self {
        Self::after(Head::default())
    }
}

impl Queue {
    fn after(head: Head) -> Self {
        Self { segment: Segment::following(head), xids: Vec::new(), described: HashMap::new(), next_ordinal: None }
    }

    fn enter(&mut self, current: &Current) {
        let (transaction, is_start) = (current.transaction, self.segment.after.last_lsn != current.transaction.lsn);
        if self.segment.is_empty() || is_start {
            current.relay.filter(|_| is_start).inspect(|&relay| self.segment.push(&Entry::Relay(relay)));
            if is_start && current.time != transaction.commit_time {
                self.segment.push(&Entry::Time(current.time));
            }
            self.segment.push(&Entry::Transaction(transaction));
            self.xids.push(transaction.xid);
            self.next_ordinal = None;
        }
    }

    /// Adds what a reader must know before an entry for the article, unless this segment has said it.
    fn describe(&mut self, article: &Article, current: &Current) {
        self.enter(current);
        if let hash_map::Entry::Vacant(place) = self.described.entry(article.id) {
            place.insert(None);
            self.segment.push(&Entry::Table(article.id, &article.description));
        }
    }

    /// The same before a change to rows, which has details too. An ordinal that a reader can count for itself is left
    /// out.
    fn announce_change(&mut self, article: &Article, current: &Current) {
        self.describe(article, current);
        if !article.has_details {
            return;
        }
        let expected = self.next_ordinal.replace(current.seqval + 1);
        if let Some(origin) = current.origin.as_ref().filter(|_| expected.is_none()) {
            self.segment.push(&Entry::Origin(origin));
        }
        if expected != Some(current.seqval) {
            self.segment.push(&Entry::Ordinal(current.seqval.unsigned_abs()));
        }
    }

    fn push(&mut self, article: &Article, current: &Current, entry: &Entry) {
        self.describe(article, current);
        self.segment.push(entry);
    }
}
