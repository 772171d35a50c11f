//! What delivery calls.

mod node;
mod schema_change;

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::{Rc, Weak};

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::{Article, CopyRequests, Definition, SchemaChange};
use pg_cdc_protocol::{ArticleId, Lsn, Table, Transaction};
use pgcdc_delivery::{Altered, Articles, Clocks, Loaded, Position, Run, Sink, Source, advise, overtaken};
use pgcdc_distributor::{Publisher, Snapshot};
use pgcdc_error::{Error, Result, SqlState};

use self::schema_change::{follow, follow_if_possible};
use crate::apply::Applier;
use crate::connections::{Connections, Subscriber, watch};
use crate::destination::Destination;
use crate::position::{StoredPosition, record_publisher};
use crate::relay::name_author;
use crate::schema::{Purpose, Replica, refuse_loop};
use crate::snapshot::{load, translated, wanted};
use crate::staged::{lock_for_copying, take_turn};
use crate::surroundings::Survey;
use crate::two_way::{Counterpart, Unrecorded, add_aliases, clocks, record_copies};
use crate::whole::{LastLook, require_ready};

/// So many of a distant subscriber's tables are prepared before they have a change.
const PREPARED_EARLY: usize = 1000;

/// For a node. It is well below `deadlock_timeout`, so that none of its own writers is chosen as a victim.
const GIVING_WAY: &str = "SET LOCAL lock_timeout = '200ms'";

/// A connection to a subscriber that is a PostgreSQL database.
pub struct PostgresSink {
    pub(crate) connections: Rc<Connections>,
    /// The same for `watch`, which outlasts their replacement by `take_over`.
    watched: Rc<RefCell<Weak<Connections>>>,
    /// `None` during a snapshot.
    pub(crate) stored: Option<StoredPosition>,
    pub(crate) replica: Replica,
    applier: Applier,
    beginning: Option<Beginning>,
    /// For a node.
    unrecorded: Unrecorded,
    has_had_lull: bool,
    survey: Survey,
    pub(crate) last_look: LastLook,
}

/// Delivery has begun a transaction, and the subscriber will hear of that with its first statements.
struct Beginning {
    first_time: Option<i64>,
}

impl PostgresSink {
    /// Takes up what the subscriber has, in the transaction that has read its position.
    async fn take_up(&mut self, mut stored: Option<StoredPosition>) -> Result<Option<Position>> {
        let Connections { subscriber, subscription, nodes, .. } = &*self.connections;
        if let Some(stored) = &mut stored {
            self.replica = Replica::read(subscriber, subscription).await?;
            if let Some(nodes) = nodes {
                stored.position.seen = nodes.seen(subscriber).await?.unwrap_or_default();
            }
        }
        self.stored = stored;
        Ok(self.stored.as_ref().map(|stored| stored.position.clone()))
    }

    /// Opens a transaction in which nobody else can move the position, however long that takes. `None` where the
    /// subscriber needs a snapshot.
    pub(crate) async fn lock(&mut self) -> Result<Option<Position>> {
        let Connections { subscriber, subscription, .. } = &*self.connections;
        self.connections.begin().await?;
        let stored = StoredPosition::lock(subscriber, subscription).await?;
        self.take_up(stored.filter(|stored| stored.position.epoch == subscription.epoch)).await
    }

    /// For a command that makes no first copy: fails unless the subscriber has had its snapshot, and still has its
    /// tables.
    pub(crate) async fn require_snapshot(&mut self) -> Result<()> {
        let position = self.lock().await?;
        let Connections { subscriber, subscriber_address, subscription, publisher, .. } = &*self.connections;
        if position.is_none() {
            let message =
                format!("{subscriber_address} does not have the snapshot of subscription {:?}", subscription.name);
            let hint = "Check the subscriber's address. If it is right, run pgcdc agent first.";
            return Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
        }
        let (articles, requests) = (self.articles(), publisher.state(Lsn(0)).await?.requests);
        for (_, definition) in articles.live().filter(|&(id, _)| !articles.awaits_copy(id, &requests)) {
            if let Err(error) = Destination::find(subscriber, definition).await {
                return Err(advise(error, subscription, &publisher.articles().await?));
            }
        }
        subscriber.commit().await
    }

    /// Opens the transaction that delivery has begun, unless that has been done.
    pub(crate) async fn open(&mut self) -> Result<()> {
        open(&self.connections, &mut self.stored, &mut self.beginning).await
    }

    /// Spares the first change to each table its round trips. What is wrong with a table is an error only then.
    async fn prepare_all(&mut self) -> Result<()> {
        let subscriber = &self.connections.subscriber;
        let tables =
            self.replica.tables.live().take(PREPARED_EARLY).map(|(id, it)| (id, Rc::new(it.table()))).collect();
        subscriber.begin_quickly("SET LOCAL lock_timeout = '100ms'").await?;
        match self.applier.tables.prepare(&self.connections, &self.replica, tables).await {
            Ok(()) => tokio::try_join!(biased; subscriber.pin(), subscriber.commit()).map(drop),
            Err(_) => subscriber.roll_back().await,
        }
    }

    /// Runs DDL, or anything else that is not a change to a row, in the midst of the stream.
    async fn aside_from_rows<T>(
        &mut self,
        work: impl AsyncFnOnce(&Connections, &mut Replica) -> Result<T>,
    ) -> Result<T> {
        self.open().await?;
        self.connections.subscriber.unpin();
        self.applier.tables.clear();
        self.survey = Survey::default();
        let connections @ Connections { subscriber, subscription, nodes, .. } = &*self.connections;
        subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
        if nodes.is_some() {
            subscriber.run("SET LOCAL lock_timeout = 0").await?;
        }
        if subscription.origin_column.is_some() || nodes.is_some() {
            take_turn(subscriber).await?;
        }
        let outcome = work(connections, &mut self.replica).await?;
        let giving_way = if nodes.is_some() { GIVING_WAY } else { "" };
        subscriber.run(&format!("SET LOCAL enable_seqscan = off; {giving_way}")).await.map(|()| outcome)
    }

    async fn load(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Loaded> {
        if self.stored.is_some() {
            let resync = async |connections: &Connections, replica: &mut Replica| {
                lock_for_copying(&connections.subscriber).await?;
                load(connections, replica, (articles, Purpose::Resync), requests, snapshot).await
            };
            let loaded = self.aside_from_rows(resync).await?;
            Point::CopiedAgain.pass();
            return Ok(loaded);
        }
        let (connections, replica) = (&*self.connections, &mut self.replica);
        if connections.subscription.is_whole {
            require_ready(connections).await?;
        }
        StoredPosition::prepare(&connections.subscriber).await?;
        refuse_loop(connections, &articles.iter().map(|article| &article.definition).collect::<Vec<_>>()).await?;
        let gone =
            replica.tables.live().map(|(id, _)| id).filter(|&id| articles.iter().all(|article| article.id != id));
        for id in gone.collect::<Vec<_>>() {
            replica.release(&connections.subscriber, id).await?;
        }
        let loaded = load(connections, replica, (articles, Purpose::Snapshot), requests, snapshot).await?;
        let former = replica.tables.all().filter(|(_, copy)| copy.is_former && connections.subscription.is_whole);
        for id in former.map(|(id, _)| id).collect::<Vec<_>>() {
            replica.follow_drop(connections, id).await?;
        }
        Ok(loaded)
    }
}

impl Sink for PostgresSink {
    type Source = Publisher;
    type Subscriber = Subscriber;

    const COPIES_PARTITIONS: bool = true;
    const MERGES_COPIES: bool = true;

    async fn connect(subscriber: &Subscriber, publisher: Rc<Publisher>) -> Result<Self> {
        let connections = Rc::new(Connections::open(subscriber, publisher).await?);
        StoredPosition::upgrade(&connections.subscriber).await?;
        Ok(Self {
            watched: Rc::new(Rc::downgrade(&connections).into()),
            connections,
            stored: None,
            replica: Replica::default(),
            applier: Applier::default(),
            beginning: None,
            unrecorded: Unrecorded::default(),
            has_had_lull: false,
            survey: Survey::default(),
            last_look: LastLook::default(),
        })
    }

    /// This is also when a change of `read_only` is carried out.
    async fn position(&mut self) -> Result<Option<Position>> {
        let Connections { subscriber, subscription, .. } = &*Rc::clone(&self.connections);
        subscriber.begin().await?;
        let stored = StoredPosition::read(subscriber, subscription).await?;
        let position = self.take_up(stored.filter(|stored| stored.position.epoch == subscription.epoch)).await?;
        if position.is_some() {
            self.replica.guard(subscriber, subscription).await?;
            self.replica.report_dropped(&self.connections).await?;
        }
        subscriber.commit().await.map(|()| position)
    }

    fn articles(&self) -> &Articles {
        &self.replica.tables
    }

    async fn begin_snapshot(&mut self) -> Result<Option<Position>> {
        let Connections { subscriber, subscription, .. } = &*self.connections;
        self.connections.begin().await?;
        lock_for_copying(subscriber).await?;
        let position = self.take_up(StoredPosition::lock(subscriber, subscription).await?).await?;
        self.stored = None;
        Ok(position)
    }

    async fn copy(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Loaded> {
        let loaded = self.load(articles, requests, snapshot).await?;
        if let Some(nodes) = &self.connections.nodes {
            record_copies((&self.connections, nodes), (articles, &loaded.meeting), &mut self.unrecorded).await?;
        }
        Ok(loaded)
    }

    async fn assume(&mut self, articles: &[Article], requests: &CopyRequests) -> Result<()> {
        StoredPosition::prepare(&self.connections.subscriber).await?;
        let articles = translated(&self.connections, &self.replica, articles).await?;
        self.unrecorded.fitted.extend(articles.iter().map(|article| article.id));
        self.replica.claim(&self.connections, &wanted(&articles), Purpose::Trust, requests).await.map(drop)
    }

    async fn start(&mut self, position: &Position) -> Result<()> {
        if self.is_node() && self.replica.tables.live().any(|(_, table)| !table.is_two_way) {
            let unmoved = self.stored.as_ref().ok_or_else(overtaken)?.position.clone();
            self.become_node(&unmoved).await?;
        }
        let connections @ Connections { subscriber, subscription, .. } = &*self.connections;
        let stored = self.stored.as_mut().ok_or_else(overtaken)?;
        let Replica { tables, upstream, own_rows, .. } = &mut self.replica;
        if stored.position.feeder.publisher != position.feeder.publisher || stored.is_republished {
            stored.begin(subscriber).await?;
            record_publisher(subscriber, &subscription.id, &position.feeder).await?;
            upstream.record(connections, tables, true).await?;
            // Moving the position makes another agent start again, so it is not done in vain.
            match stored.position.snapshot_id == position.snapshot_id {
                true => subscriber.commit().await?,
                false => stored.commit(subscriber, position).await?,
            }
        }
        if own_rows.uncounted(tables).next().is_some() && connections.nodes.is_none() {
            stored.begin(subscriber).await?;
            own_rows.assume_counts(connections, tables).await?;
            subscriber.commit().await?;
        }
        if self.replica.has_drops_due(connections) {
            stored.begin(subscriber).await?;
            subscriber.unpin();
            connections.relay.mark(subscriber, None).await?;
            lock_for_copying(subscriber).await?;
            self.replica.attempt(connections, &[], async |replica| replica.discard_dropped(connections).await).await?;
            self.replica.settle(connections, false).await?;
            subscriber.commit().await?;
        }
        Ok(())
    }

    async fn begin(&mut self, first_time: Option<i64>) -> Result<()> {
        self.beginning = Some(Beginning { first_time });
        Ok(())
    }

    fn takes_authors(&self) -> bool {
        self.connections.relay.takes_authors
    }

    async fn name_author(&mut self, author: &str) -> Result<()> {
        self.open().await?;
        name_author(&self.connections.subscriber, author).await
    }

    async fn apply(&mut self, run: &mut Run<'_, '_>) -> Result<()> {
        // What is asked of a node goes by whether the transaction is open.
        if !self.connections.subscriber.is_pinned() || self.is_node() {
            self.open().await?;
        }
        let Self { connections, stored, beginning, applier, replica, .. } = self;
        let applied = applier.apply(connections, replica, run);
        let (opened, applied) = tokio::join!(biased; open(connections, stored, beginning), applied);
        opened.and(applied)
    }

    async fn alter(
        &mut self,
        id: ArticleId,
        change: &SchemaChange,
        is_stale: bool,
        is_optional: bool,
    ) -> Result<Altered> {
        if let Some(old) = self.replica.tables.definition(id).filter(|_| self.is_node() && change.is_dropped)
            && self.counterpart(old.table()).await?.is_some_and(|ours| ours.is_tracked)
        {
            self.replica.own_rows.vouch_for(id);
        }
        self.unrecorded.fitted.extend((self.is_node() && !is_stale).then_some(id));
        let alter = async |connections: &Connections, replica: &mut Replica| {
            if !is_optional {
                return follow(connections, replica, id, change, is_stale).await;
            }
            follow_if_possible(connections, replica, id, change, is_stale).await
        };
        self.aside_from_rows(alter).await.inspect(|_| Point::Altered.pass())
    }

    async fn commit(&mut self, position: &Position) -> Result<()> {
        self.open().await?;
        self.record_for_node(position).await?;
        let connections @ Connections { subscriber, subscription, staged, .. } = &*self.connections;
        let Some(stored) = &mut self.stored else {
            StoredPosition::create(subscriber, subscription, position).await?;
            self.replica.settle(connections, false).await?;
            self.replica.own_rows.store_counts(connections).await?;
            Point::SnapshotLoaded.pass();
            return subscriber.commit().await.map(|()| staged.clear());
        };
        self.applier.end_transaction(connections, &self.replica.tables).await?;
        if self.replica.tables.have_changed() {
            // Foreign keys may be about to come.
            self.applier.tables.clear();
        }
        self.replica.settle(connections, stored.is_republished).await?;
        Point::Applied.pass();
        tokio::try_join!(biased; self.replica.own_rows.store_counts(connections), stored.commit(subscriber, position))?;
        Point::ApplyCommitted.pass();
        Ok(())
    }

    async fn flush(&mut self, position: &Position) -> Result<()> {
        StoredPosition::flush(&self.connections.subscriber, &self.connections.subscription, position).await
    }

    /// Behind a pooler, it might take the one backend that the stream needs. Unless it acts as a replica, foreign keys
    /// would see the order.
    async fn connect_ahead(subscriber: &Subscriber, publisher: Rc<Publisher>) -> Result<Option<Self>> {
        let mut sink = Self::connect(subscriber, publisher).await?;
        let Connections { subscriber, subscription, .. } = &*sink.connections;
        if !subscriber.is_direct() || subscriber.is_denied_replica_role() {
            sink.close().await;
            return Ok(None);
        }
        // Well below deadlock_timeout, so that nobody else is chosen as a victim.
        subscriber.begin_quickly("SET LOCAL lock_timeout = '100ms'; SET LOCAL enable_seqscan = off").await?;
        (sink.replica, sink.applier.is_ahead) = (Replica::read(subscriber, subscription).await?, true);
        Ok(Some(sink))
    }

    async fn is_in_the_way(&self) -> Result<bool> {
        let sql = "SELECT to_json(EXISTS (SELECT FROM pg_locks
                                          WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))))";
        let subscriber = &self.connections.subscriber;
        let ((), is_awaited) =
            tokio::try_join!(biased; subscriber.run("SET LOCAL ROLE NONE"), subscriber.read_often(sql, &[]))?;
        Ok(is_awaited)
    }

    async fn take_over(&mut self, ahead: Self) -> Result<()> {
        self.replica.own_rows.add_changes(&ahead.replica.own_rows);
        self.applier = ahead.applier;
        self.applier.is_ahead = false;
        self.watched.replace(Rc::downgrade(&ahead.connections));
        if let Some(former) = Rc::into_inner(std::mem::replace(&mut self.connections, ahead.connections)) {
            former.subscriber.close().await;
        }
        self.stored.as_mut().ok_or_else(overtaken)?.join(&self.connections.subscriber).await
    }

    fn is_node(&self) -> bool {
        self.connections.nodes.is_some()
    }

    async fn clocks(&mut self) -> Result<Clocks> {
        clocks(&self.connections.subscriber).await
    }

    fn expect_emptied(&mut self, id: ArticleId) {
        self.replica.own_rows.expect_removals(id);
    }

    async fn has_copy(&mut self, table: &Table, transaction: Transaction) -> Result<bool> {
        let (ours, nodes) = (self.counterpart(table.clone()).await?, self.connections.nodes.as_ref());
        Ok(ours.zip(nodes).is_some_and(|(ours, nodes)| ours.has_copy(&nodes.sender, transaction)))
    }

    async fn copies_reach(&mut self) -> Result<Option<Lsn>> {
        let Some(nodes) = &self.connections.nodes else { return Ok(None) };
        let tables: Vec<_> = self.replica.tables.live().map(|(_, table)| table.table()).collect();
        let reach = |ours: Counterpart| Some(ours.found()?.copy_of(&nodes.sender)?.lsn);
        Ok(Counterpart::of(&self.connections, &tables).await?.into_iter().map(reach).min().flatten())
    }

    async fn record(&mut self, id: ArticleId, change: &SchemaChange) -> Result<()> {
        self.open().await?;
        self.connections.subscriber.run("SET LOCAL ROLE NONE").await?;
        // The aliases of what we have altered go by its names of that time.
        if self.unrecorded.fitted.remove(&id) {
            let fitted = Vec::from_iter(self.replica.tables.definition(id).map(Definition::table));
            add_aliases(&self.connections, &fitted).await?;
        }
        let Some(definition) = &change.definition else {
            self.replica.tables.remove(id);
            return Ok(());
        };
        let definition = self.replica.objects.translate(&self.connections, definition).await?;
        self.replica.objects.assume(&definition);
        self.replica.tables.record(id, change.version, &definition);
        Ok(())
    }

    async fn use_lull(&mut self) -> Result<()> {
        self.survey.repeat(&self.connections, &self.replica.tables).await?;
        if !std::mem::replace(&mut self.has_had_lull, true) && !self.connections.subscriber.is_near() {
            self.prepare_all().await?;
        }
        if self.connections.subscription.is_whole { self.follow_objects_at_leisure().await } else { Ok(()) }
    }

    fn watch(&self) -> impl Future<Output = Infallible> + use<> {
        let watched = Rc::clone(&self.watched);
        watch(move || watched.borrow().upgrade())
    }

    async fn idle(&self) -> Result<()> {
        self.connections.subscriber.closed().await;
        self.connections.subscriber.run("").await
    }

    async fn clean_up(subscriber: &Subscriber) {
        subscriber.staged.sweep().await;
    }

    async fn close(self) {
        let Some(Connections { subscriber, publisher, .. }) = Rc::into_inner(self.connections) else { return };
        subscriber.close().await;
        if let Some(publisher) = Rc::into_inner(publisher) {
            publisher.close().await;
        }
    }
}

async fn open(
    connections: &Connections,
    stored: &mut Option<StoredPosition>,
    beginning: &mut Option<Beginning>,
) -> Result<()> {
    let Some(Beginning { first_time }) = beginning.take() else { return Ok(()) };
    let (Connections { subscriber, relay, .. }, stored) = (connections, stored.as_mut().ok_or_else(overtaken)?);
    let give_way = async { if relay.is_echo { subscriber.run(GIVING_WAY).await } else { Ok(()) } };
    let (begun, marked, set) =
        tokio::join!(biased; stored.begin(subscriber), relay.mark(subscriber, first_time), give_way);
    begun.and_then(|()| relay.confirm(stored.is_republished)).and(marked).and(set)
}
