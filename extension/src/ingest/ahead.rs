//! The changes of large transactions that are still running, on their way into `cdc_internal.queue_ahead`.
//!
//! They take today's routes, as if the transaction committed now. At the first thing that is not a plain change to a
//! row, the rest waits for the commit.

use std::collections::HashMap;
use std::rc::Rc;

use pg_cdc_protocol::documents::PublicationId;
use pg_cdc_protocol::pgoutput::{Change, Message, Relation};
use pg_cdc_protocol::{Lsn, RelationId, Transaction, Xid};

use super::control::{self, Control};
use super::current::Current;
use super::queue::Queues;
use super::route::Route;
use super::router::{Layout, Router, lay_out};
use super::store;

#[derive(Default)]
pub struct Ahead {
    running: Vec<Running>,
    /// The place there of the transaction whose changes are coming.
    coming: Option<usize>,
}

struct Running {
    current: Current,
    /// Those that had an agent ready when it was first seen.
    publications: Vec<PublicationId>,
    is_stopped: bool,
    queues: Queues,
    /// Apart from the router's, since the transaction may have altered its tables.
    relations: HashMap<RelationId, Relation>,
    feeds: HashMap<RelationId, Vec<Feed>>,
}

/// `None` where the rows are not as the route describes them.
type Feed = (Rc<Route>, Option<Layout>);

impl Ahead {
    pub fn start(&mut self, xid: Xid) {
        let place = self.running.iter().position(|running| running.xid() == xid).unwrap_or_else(|| {
            self.running.push(Running::new(xid));
            self.running.len() - 1
        });
        // Routes may have changed since.
        self.running[place].feeds.clear();
        self.coming = Some(place);
    }

    pub fn is_coming(&self) -> bool {
        self.coming.is_some()
    }

    pub fn add(&mut self, message: Message, router: &Router) {
        let coming = self.coming.and_then(|place| self.running.get_mut(place));
        let Some(running) = coming.filter(|running| !running.is_stopped) else { return };
        match message {
            Message::Relation(relation) => {
                running.feeds.remove(&relation.id);
                running.relations.insert(relation.id, relation);
            }
            Message::Change(id, change) => running.is_stopped = !running.change(id, change, router),
            Message::Aside => {}
            _ => running.is_stopped = true,
        }
    }

    pub fn end(&mut self) {
        self.coming = None;
    }

    pub fn withdraw(&mut self, xid: Xid) {
        for _ in self.running.extract_if(.., |running| running.xid() == xid) {
            store::withdraw(xid);
        }
    }

    /// After the queues' own, so that each part knows all that must be applied before it.
    pub fn flush(&mut self) {
        for Running { current, publications, queues, .. } in &mut self.running {
            queues.flush(|publication, segment, _| {
                if publications.contains(&publication) {
                    store::append_ahead(current.transaction.xid, publication, segment);
                }
            });
        }
    }
}

impl Running {
    fn new(xid: Xid) -> Self {
        // It will commit after any other.
        let transaction = Transaction { lsn: Lsn(u64::MAX), xid, commit_time: 0 };
        let publications = store::followed_publications();
        Self {
            current: Current::new(transaction, transaction.lsn, 0, 0),
            is_stopped: publications.is_empty(),
            publications,
            queues: Queues::new(Vec::new()),
            relations: HashMap::new(),
            feeds: HashMap::new(),
        }
    }

    fn xid(&self) -> Xid {
        self.current.transaction.xid
    }

    /// False where it cannot be told what the change will be to subscribers.
    fn change(&mut self, id: RelationId, change: Change, router: &Router) -> bool {
        let Some(relation) = self.relations.get(&id) else { return false };
        if control::is_table(relation) {
            return !matches!(change, Change::Insert(row) if matches!(Control::parse(row), Ok(Control::Route(..))));
        }
        let feeds = self
            .feeds
            .entry(id)
            .or_insert_with(|| router.routes(id).map(|route| (Rc::clone(route), lay_out(relation, route))).collect());
        feeds.iter().all(|(route, layout)| {
            let layout = layout.as_ref().filter(|layout| route.can_carry(&change, layout.len()));
            layout.map(|layout| self.queues.add(route, &self.current, (id, layout), change)).is_some()
        })
    }
}
