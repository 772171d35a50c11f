//! Ingest: from batches of pgoutput messages to change rows and queue segments.
//!
//! [`Ingest::store`] runs inside one transaction, and writes the history, the queues and the position
//! that they reach. A crash therefore keeps all three or none, and decoding resumes at the stored
//! position. That is the whole of "exactly once".
//!
//! A change is named by its transaction's commit LSN and its ordinal in that transaction. A batch may
//! end inside a transaction; the position then says how many of its changes are stored, and they are
//! passed over when the transaction is decoded again. Readers do not see them before its end, since
//! `max_lsn` moves only at a commit.
//!
//! Nothing here knows where batches come from, or reads today's catalog to interpret yesterday's WAL.

mod ahead;
mod article;
mod change_rows;
mod control;
mod current;
mod dating;
mod history;
mod queue;
mod route;
mod router;
mod session;
mod sharing;
pub mod store;
mod versions;

use std::collections::HashSet;
use std::rc::Rc;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::batch::{self, Item, TOO_LARGE};
use pg_cdc_protocol::documents::{Announced, StoredRoute};
use pg_cdc_protocol::pgoutput::{Change, Message};
use pg_cdc_protocol::{FormatError, Lsn, RelationId, Row, Transaction, Xid};

use self::ahead::Ahead;
use self::control::Control;
use self::current::Current;
use self::dating::Dating;
use self::history::History;
use self::queue::Queues;
use self::route::Route;
use self::router::Router;
use self::session::Session;
use self::store::{Position, State, Tables};
use self::versions::Versions;
use crate::postgres::error::OrRaise;
use crate::postgres::{latch, transaction};

/// A reason for a gap.
const ALTERED: &str =
    "The table's columns or replica identity were changed while pg_cdc's event triggers did not fire.";

/// A transaction writes to at most (size of the lock table / this) tables. Each takes one lock, or three with TOAST.
const LOCK_TABLE_SHARE: usize = 6;

/// What is kept between batches. It is of no use after an error: load it again.
pub struct Ingest {
    is_remote: bool,
    /// While there are early descriptions, the tables whose rows have been compared with them. See
    /// `sql/6-entry-points/remote/early_descriptions.sql`.
    compared: Option<HashSet<RelationId>>,
    position: Position,
    /// See `sql/3-sources/reader/lsn_offsets.sql`.
    lsn_offsets: Vec<(Lsn, u64)>,
    tables: Tables,
    dating: Dating,
    router: Router,
    queues: Queues,
    versions: Versions,
    ahead: Ahead,
    current: Option<Current>,
}

impl Ingest {
    /// Reads the stored state. Raises an error where the WAL that follows it is not available.
    pub fn load() -> Self {
        let State { is_remote, position, lsn_offsets, tables, routes, heads } = store::load();
        let mut ingest = Self {
            is_remote,
            compared: None,
            position,
            lsn_offsets,
            tables,
            dating: Dating::new(is_remote),
            router: Router::default(),
            queues: Queues::new(heads),
            versions: Versions::default(),
            ahead: Ahead::default(),
            current: None,
        };
        ingest.reroute(routes);
        ingest
    }

    /// Takes up stored routes: at the start, and when cleanup has given their instances new change tables.
    pub fn reroute(&mut self, routes: Vec<StoredRoute>) {
        for route in routes {
            self.router.adopt(route, false).or_raise("a stored route");
        }
    }

    /// Where decoding resumes.
    pub fn stored_lsn(&self) -> Lsn {
        self.position.read_lsn
    }

    /// Whether any route has led to a queue.
    pub fn has_queues(&self) -> bool {
        self.router.has_had_articles()
    }

    /// How many bytes of batches are worth joining. Each table that they touch has a fixed cost to spread.
    pub fn batch_limit(&self) -> usize {
        batch::FULL * (self.router.sources() / 100).clamp(1, 8)
    }

    /// Says whether the next batches may have rows that only an early description fits.
    pub fn expect_early_descriptions(&mut self, has_early_descriptions: bool) {
        self.compared = has_early_descriptions.then(HashSet::new);
    }

    /// Stores what `stream` brings, and returns the LSN below which all that committed is then readable.
    ///
    /// It leaves the rest for another transaction once it has locked its share of tables. The batches of a remote
    /// log reader are stored whole, and that one cuts them.
    pub fn store<'a>(&mut self, stream: impl Iterator<Item = Result<Item<'a>, FormatError>>) -> Lsn {
        self.try_store(stream).or_raise("the change stream")
    }

    fn try_store<'a>(
        &mut self,
        stream: impl Iterator<Item = Result<Item<'a>, FormatError>>,
    ) -> Result<Lsn, FormatError> {
        let mut history = History::new(self.tables, self.is_remote);
        let most_tables = if self.is_remote { usize::MAX } else { transaction::lock_table_size() / LOCK_TABLE_SHARE };
        let (mut read_lsn, mut last_commit, mut is_worth_storing) = (self.position.read_lsn, None, false);
        self.dating.read_clock();
        for item in stream {
            let (progress, message) = item?;
            is_worth_storing |= progress.releases_log || message.is_some();
            match message {
                None => {
                    // After a cut we can be a page header ahead of the decoder, which counts from a record's end.
                    read_lsn = read_lsn.max(progress.read_lsn);
                    self.dating.end_batch(progress.recent_xid);
                }
                Some(Message::Ahead(xid)) => self.ahead.start(progress.recent_xid.widen(xid)),
                Some(Message::AheadEnd) => self.ahead.end(),
                Some(message) if self.ahead.is_coming() => self.ahead.add(message, &self.router),
                Some(Message::Withdraw(xid)) => self.ahead.withdraw(progress.recent_xid.widen(xid)),
                Some(Message::Begin { lsn, commit_time, xid }) => {
                    self.begin(lsn, progress.recent_xid.widen(xid), commit_time)?;
                }
                Some(Message::Relation(relation)) => {
                    self.compared.iter_mut().for_each(|compared| _ = compared.remove(&relation.id));
                    self.router.learn(relation);
                }
                Some(Message::Change(relation, change)) => self.change(relation, change, &mut history)?,
                Some(Message::Truncate(relations)) => self.truncate(&relations, &mut history)?,
                Some(Message::TooLarge(relation)) => self.too_large(relation)?,
                Some(Message::Commit) => last_commit = Some(self.commit(&mut history)?),
                Some(Message::Origin(name)) => {
                    let current = self.current.as_mut().ok_or_else(outside_transaction)?;
                    current.origin = Some(name.into());
                    // Our own decoder has put the local time in place of the origin's. A walsender cannot.
                    if self.is_remote {
                        current.time = self.dating.date_replayed();
                    }
                }
                Some(Message::Author { mut tables, session }) => {
                    let current = self.current.as_mut().ok_or_else(outside_transaction)?;
                    tables.retain(|&table| !self.router.is_captured(table) && !self.router.is_control(table));
                    (current.session, current.uncaptured) = (Session::parse(session), tables);
                }
                Some(Message::Aside) => {}
            }
            if let Some(current) = self.current.as_ref().filter(|_| history.tables_locked() >= most_tables) {
                read_lsn = current.wal_lsn;
                break;
            }
        }

        if is_worth_storing {
            history.flush();
            self.queues.flush(store::append_segment);
            self.versions.flush(self.tables.row_versions);
            self.ahead.flush();
            self.position.read_lsn = read_lsn;
            store::advance(&mut self.position, last_commit, self.is_remote || self.router.has_had_instances());
            Point::BatchWritten.pass_with(latch::wait);
        }
        Ok(read_lsn)
    }

    fn begin(&mut self, wal_lsn: Lsn, xid: Xid, commit_time: i64) -> Result<(), FormatError> {
        let Position { read_lsn, partial_lsn, partial_changes, lsn_offset, .. } = self.position;
        // A commit that starts exactly where reading stopped is the next one, hence not `<=`.
        if self.current.is_some() || wal_lsn < read_lsn || partial_lsn.is_some_and(|partial| partial != wal_lsn) {
            return Err(FormatError::Malformed(format!("the transaction at {wal_lsn} is out of order")));
        }
        let lsn_offset =
            self.lsn_offsets.iter().rfind(|&&(from, _)| from <= wal_lsn).map_or(lsn_offset, |&(_, offset)| offset);
        let transaction = Transaction { lsn: Lsn(wal_lsn.0 + lsn_offset), xid, commit_time };
        self.current =
            Some(Current::new(transaction, wal_lsn, self.dating.date(xid, commit_time), partial_changes.unwrap_or(0)));
        Ok(())
    }

    fn change<'a>(
        &mut self,
        relation: RelationId,
        change: Change<'a>,
        history: &mut History<'a>,
    ) -> Result<(), FormatError> {
        if self.router.is_control(relation) {
            return if let Change::Insert(row) = change { self.control(row, history) } else { Ok(()) };
        }
        let current = self.current.as_mut().ok_or_else(outside_transaction)?;
        let is_new = current.count_change(&mut self.position);
        if is_new && self.compared.as_mut().is_some_and(|compared| compared.insert(relation)) {
            // An early description's marker must sort before this change.
            let (transaction, seqval) = (current.dated(), current.seqval - 1);
            history.flush();
            for route in self
                .router
                .relation(relation)
                .map(|sent| store::adopt_early_description(transaction, sent))
                .unwrap_or_default()
            {
                self.adopt(seqval, route.as_bytes())?;
            }
        }
        if is_new
            && self.is_remote
            && let Some(sent) = self.router.newly_unrouted(relation)
        {
            store::note_unknown_partition(sent);
        }
        let current = self.current.as_mut().ok_or_else(outside_transaction)?;
        for (route, layout) in self.router.feeds(relation) {
            current.touch(route);
            match layout {
                _ if !is_new => {}
                Some(layout) if route.can_carry(&change, layout.len()) => {
                    history.add(route, current, layout, change);
                    self.queues.add(route, current, (relation, layout), change);
                    self.versions.add(route, current, layout, change);
                }
                _ => break_off(route, current, ALTERED, (&mut self.queues, &mut self.versions)),
            }
        }
        Ok(())
    }

    fn control(&mut self, row: Row, history: &mut History) -> Result<(), FormatError> {
        let current = self.current.as_mut().ok_or_else(outside_transaction)?;
        match Control::parse(row)? {
            // A context is stored at the commit, so it is not among the changes that are counted.
            Control::Context(session, json) => (current.session, current.context) = (session, json.map(Vec::from)),
            Control::Relay(relay) => current.relay = Some(relay),
            Control::Seen(publication, json) => {
                current.seen = Some(json.into());
                if let Some(publication) = publication.filter(|_| current.count_change(&mut self.position)) {
                    self.queues.enter(publication, current);
                }
            }
            Control::Author(session, json) => current.relayed_author = Some((session, json.map(Vec::from))),
            Control::Tracer(publication, token) => {
                if current.count_change(&mut self.position) {
                    self.queues.add_tracer(publication, current, token);
                }
            }
            Control::Route(source, announced) if !self.is_remote => {
                if current.count_change(&mut self.position) {
                    let seqval = current.seqval;
                    history.flush();
                    self.adopt(seqval, announced)?;
                    self.router.route(source).inspect(|route| history.count_new_tables(route));
                    return Ok(());
                }
                self.router.route(source).inspect(|route| current.touch(route));
                store::altered_instances(current.transaction).into_iter().for_each(|id| current.touch_instance(id));
            }
            Control::Report(report) if self.is_remote => {
                if current.count_change(&mut self.position) {
                    let (transaction, seqval) = (current.dated(), current.seqval);
                    history.flush();
                    return store::mirror(transaction, report)
                        .iter()
                        .try_for_each(|route| self.adopt(seqval, route.as_bytes()));
                }
                store::altered_instances(current.transaction).into_iter().for_each(|id| current.touch_instance(id));
            }
            // A route holds a filter's tree, which is run here. So we take none from another server.
            Control::Route(..) | Control::Report(_) => {
                return Err(FormatError::Malformed("a control row is not for this kind of publisher".into()));
            }
        }
        Ok(())
    }

    /// Takes up an announced route. History has been flushed.
    fn adopt(&mut self, seqval: i64, announced: &[u8]) -> Result<(), FormatError> {
        let current = self.current.as_mut().ok_or_else(outside_transaction)?;
        let Announced { news } =
            serde_json::from_slice(announced).map_err(|error| FormatError::Malformed(error.to_string()))?;
        // A remote publisher's publication lags behind our routes, but it cannot keep a table that was dropped.
        let is_drop = news.as_ref().is_some_and(|news| news.is_drop);
        let mut stored = store::adopt_route(current.dated(), seqval, announced);
        stored.leaves.retain(|_| !is_drop);
        let route = self.router.adopt(stored, !self.is_remote || is_drop)?;
        current.touch(&route);
        if route.instances.is_empty() {
            // A dropped table's last route has none, though each of them has got a marker.
            store::altered_instances(current.transaction).into_iter().for_each(|id| current.touch_instance(id));
        }
        Point::RouteAdopted.pass_with(latch::wait);
        if let Some(news) = news.as_ref().filter(|news| news.is_for_subscribers()) {
            self.versions.add_news(&route, current, news);
        }
        self.queues.add_news(&route, current, news);
        Ok(())
    }

    fn too_large(&mut self, relation: RelationId) -> Result<(), FormatError> {
        let current = self.current.as_mut().ok_or_else(outside_transaction)?;
        if current.count_change(&mut self.position) {
            for route in self.router.routes(relation) {
                current.touch(route);
                break_off(route, current, TOO_LARGE, (&mut self.queues, &mut self.versions));
            }
        }
        Ok(())
    }

    fn truncate(&mut self, relations: &[RelationId], history: &mut History) -> Result<(), FormatError> {
        let current = self.current.as_mut().ok_or_else(outside_transaction)?;
        let mut sources = HashSet::new();
        let routes = relations.iter().flat_map(|&relation| self.router.routes(relation));
        let routes: Vec<_> = routes.filter(|route| sources.insert(route.source)).map(Rc::as_ref).collect();
        routes.iter().for_each(|route| current.touch(route));
        if current.count_change(&mut self.position) {
            for route in &routes {
                history.add_truncate(route, current, route.leaves.iter().all(|leaf| relations.contains(leaf)));
                self.versions.add_wholesale(route, current);
            }
            self.queues.add_truncate(&routes, relations, current);
        }
        Ok(())
    }

    fn commit(&mut self, history: &mut History) -> Result<Transaction, FormatError> {
        let mut current = self.current.take().ok_or_else(outside_transaction)?;
        if let Some(author) = current.relayed_author.take() {
            (current.session, current.context) = author;
        }
        let (transaction, dated) = (current.transaction, current.dated());
        if !current.has_caught_up() {
            return Err(FormatError::Malformed(format!("the transaction at {} has lost changes", transaction.lsn)));
        }
        self.queues.commit(&current);
        history.add_transaction(current);
        self.router.forget_unused();
        (self.position.partial_lsn, self.position.partial_changes) = (None, None);
        Ok(dated)
    }
}

/// The table's readers and subscribers run into a gap here, and every other table goes on.
fn break_off(route: &Route, current: &Current, reason: &str, (queues, versions): (&mut Queues, &mut Versions)) {
    versions.add_wholesale(route, current);
    for instance in &route.instances {
        instance.stop(current.transaction.lsn, reason);
    }
    queues.add_gap(route, current, reason.trim_end_matches('.'));
}

fn outside_transaction() -> FormatError {
    FormatError::Malformed("a message is outside any transaction".into())
}
