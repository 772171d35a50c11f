//! What delivery calls.

use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::{Article, CopyRequests, Definition, IfNotEmpty, OnDrop, SchemaChange, Subscription};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, Table, Transaction, Value};
use pgcdc_delivery::{Altered, Articles, Change, Loaded, Manner, Position, Run, Sink, Source as _, overtaken};
use pgcdc_distributor::{Publisher, Snapshot};
use pgcdc_error::{Error, Result, SqlState};

use crate::envelope::Source;
use crate::layout;
use crate::settings::{Properties, Settings};
use crate::state::Place;
use crate::topics::Topics;
use crate::transaction::{Transactions, Turn};

/// A cluster and a prefix, as they outlast any sink.
pub struct Subscriber {
    address: Option<String>,
    properties: Properties,
    turn: Rc<Turn>,
}

impl Subscriber {
    /// An `address` takes the place of the subscription's.
    pub fn at(address: Option<String>, properties: Properties) -> Self {
        Self { address, properties, turn: Rc::default() }
    }
}

/// A subscriber that is a set of Kafka topics.
pub struct KafkaSink {
    pub(crate) publisher: Rc<Publisher>,
    pub(crate) topics: Topics,
    /// The description of each article's rows that its layout was last found to take.
    checked: HashMap<ArticleId, Rc<Table>>,
    /// Those whose copy an earlier attempt has left unfinished.
    pub(crate) unfinished: Vec<ArticleId>,
    /// Those whose topic someone has deleted.
    pub(crate) without_topic: Vec<ArticleId>,
}

impl KafkaSink {
    pub(crate) fn subscription(&self) -> &Subscription {
        self.publisher.subscription()
    }

    fn is_ours(&self) -> bool {
        self.topics.kafka.state.head.subscription.as_ref() == Some(&self.subscription().id)
    }

    fn stored(&self) -> Option<&Position> {
        self.topics.kafka.state.head.position.as_ref().filter(|_| self.is_ours())
    }

    pub(crate) fn lacks_snapshot(&self) -> bool {
        self.stored().is_none_or(|position| position.epoch != self.subscription().epoch)
    }

    pub(crate) fn record(&mut self, id: ArticleId, version: u32, definition: &Definition) {
        self.checked.remove(&id);
        self.topics.record(id, version, definition);
    }

    /// Fails if an early commit has sent changes that the publisher no longer knows of.
    async fn check_sent(&self) -> Result<()> {
        let is_ahead = |sent: &Place| self.stored().is_some_and(|position| sent.lsn > position.applied_lsn);
        let Some(sent) = self.topics.kafka.state.head.sent.filter(is_ahead) else { return Ok(()) };
        self.publisher.wait_for_capture().await?;
        let state = self.publisher.state(sent.lsn).await?;
        if sent.lsn <= state.max_lsn && state.mark.is_none_or(|mark| mark == sent.commit_time) {
            return Ok(());
        }
        let message = format!("the publisher has been restored to a point before the topics', {}", sent.lsn);
        Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).needing_snapshot())
    }

    fn copy_because(&mut self, id: ArticleId, reason: &str, run: &mut Run) -> Result<()> {
        self.topics.kafka.state.head.unfinished.insert(id);
        run.copy_because(id, reason)
    }

    /// Why the article must be copied again in place of a change with these rows, if there is a reason.
    fn obstacle(&mut self, id: ArticleId, rows: [&Option<Vec<Value>>; 2], run: &Run) -> Result<Option<&'static str>> {
        let described = run.table(id)?;
        if !self.checked.get(&id).is_some_and(|checked| Rc::ptr_eq(checked, described)) {
            let topic = self.topics.get(id)?;
            let layout = &topic.0;
            if self.without_topic.contains(&id) {
                let message = format!("topic {} has been deleted, or is hidden from the agent", layout.topic);
                let error = Error::new(&SqlState::UNDEFINED_OBJECT, message).in_table(layout.table.shown());
                return Err(error.needing_snapshot());
            } else if !layout.takes(described) {
                return Ok(Some("its rows came with other columns"));
            } else if self.topics.kafka.state.claim_on(&layout.topic).is_none_or(|it| it.key_form != layout.key_form) {
                return Ok(Some("its messages have another key now"));
            }
            self.checked.insert(id, Rc::clone(described));
        }
        let lacks_value = rows.into_iter().flatten().flatten().any(|value| *value == Value::Unchanged);
        Ok(lacks_value.then_some("the queue lacks a value of a row"))
    }

    async fn take<'s>(&mut self, change: Change<'s>, run: &mut Run<'_, 's>) -> Result<()> {
        let details = run.details();
        let Some(transaction) = details.transaction else { return Ok(()) };
        let Transaction { lsn, commit_time, .. } = transaction;
        let place = details.ordinal.map(|ordinal| Place { lsn, ordinal, commit_time });
        let source = Source::of_change(transaction, details.ordinal.unwrap_or_default(), details.origin);
        let is_sent = place.is_some() && place <= self.topics.kafka.state.head.sent;
        if place > self.topics.kafka.last_sent && !is_sent {
            self.topics.kafka.commit_if_overdue().await?;
        }
        match change {
            Change::Row(id, command) => {
                let (old, new) = run.whole_rows(command);
                if let Some(reason) = self.obstacle(id, [&old, &new], run)? {
                    return self.copy_because(id, reason, run);
                } else if old.is_none() && !matches!(command, Command::Insert(_)) {
                    return self.copy_because(id, "the queue lacks an old row", run);
                } else if !is_sent {
                    self.topics.send_change(id, [old.as_deref(), new.as_deref()], source).await?;
                }
            }
            Change::Truncate(ids) if !is_sent => {
                ids.into_iter().try_for_each(|id| self.topics.empty(id))?;
                self.topics.send_truncations(source).await?;
            }
            Change::Truncate(_) => {}
            Change::Remove(id, _) => return self.copy_because(id, "it has lost a partition", run),
            Change::UnappliedRemoval(_) => return Ok(()),
        }
        self.topics.kafka.last_sent = place;
        if is_sent {
            self.topics.forget_truncations();
        } else if run.manner() == Manner::Exact {
            self.topics.kafka.drain().await?;
        }
        Ok(())
    }
}

impl Sink for KafkaSink {
    type Source = Publisher;
    type Subscriber = Subscriber;

    async fn connect(subscriber: &Subscriber, publisher: Rc<Publisher>) -> Result<Self> {
        let address = subscriber.address.as_ref().or(publisher.subscription().subscriber.as_ref());
        let settings =
            Settings::new(address.map_or("", String::as_str), publisher.target()?.dbname(), &subscriber.properties)?;
        let kafka = Transactions::new(settings, Rc::clone(&subscriber.turn))?;
        let topics = Topics::new(kafka, publisher.subscription().clone());
        Ok(Self { publisher, topics, checked: HashMap::new(), unfinished: Vec::new(), without_topic: Vec::new() })
    }

    async fn position(&mut self) -> Result<Option<Position>> {
        self.topics.kafka.refresh().await?;
        let Transactions { state, settings, cluster, .. } = &self.topics.kafka;
        if self.lacks_snapshot() {
            return Ok(None);
        } else if !state.is_whole() {
            let message = format!("topic {} has lost messages", settings.state_topic());
            let error = Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
            return Err(error.hint("Give it cleanup.policy=compact.").needing_snapshot());
        }
        self.check_sent().await?;
        let topics = cluster.topics().await?;
        let lacking =
            state.articles.live().filter(|(_, it)| !topics.contains_key(&layout::topic(it, &settings.prefix)));
        self.without_topic = lacking.map(|(id, _)| id).collect();
        self.unfinished = state.head.unfinished.iter().copied().collect();
        Ok(self.stored().cloned())
    }

    fn articles(&self) -> &Articles {
        &self.topics.kafka.state.articles
    }

    async fn begin_snapshot(&mut self) -> Result<Option<Position>> {
        let (is_ours, Subscription { id, if_not_empty, .. }) = (self.is_ours(), self.publisher.subscription());
        let Transactions { state, settings, .. } = &self.topics.kafka;
        if !is_ours && state.head.subscription.is_some() && *if_not_empty != IfNotEmpty::Truncate {
            let message = format!("the topics that start with {} are another subscription's", settings.prefix);
            let hint = "Choose another prefix, or take them over: give this subscription if_not_empty => 'truncate'.";
            return Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
        }
        self.topics.kafka.begin().await?;
        let state = &mut self.topics.kafka.state;
        if !is_ours || state.head.position.is_none() {
            (state.head.subscription, state.head.position) = (Some(id.clone()), None);
            state
                .articles
                .all()
                .map(|(id, _)| id)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| _ = state.articles.remove(id));
        }
        state.head.sent = None;
        Ok(state.head.position.clone())
    }

    async fn copy(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Loaded> {
        self.prepare(articles, true).await?;
        let loaded = self.load(requests, snapshot.await?).await?;
        (!self.lacks_snapshot()).then(|| Point::CopiedAgain.pass());
        Ok(loaded)
    }

    async fn assume(&mut self, articles: &[Article], requests: &CopyRequests) -> Result<()> {
        self.prepare(articles, false).await?;
        articles.iter().for_each(|article| self.topics.kafka.state.articles.record_copy(article.id, 0, requests));
        Ok(())
    }

    async fn start(&mut self, position: &Position) -> Result<()> {
        let is_stored = |stored: &Position| {
            stored.snapshot_id == position.snapshot_id && stored.feeder.publisher == position.feeder.publisher
        };
        if self.stored().is_some_and(is_stored) {
            return Ok(());
        }
        self.topics.kafka.begin().await?;
        self.topics.kafka.commit(Some(position)).await
    }

    async fn begin(&mut self, _: Option<i64>) -> Result<()> {
        self.topics.kafka.begin().await
    }

    async fn apply(&mut self, run: &mut Run<'_, '_>) -> Result<()> {
        for id in std::mem::take(&mut self.unfinished) {
            if self.articles().definition(id).is_some() {
                run.copy_because(id, "its last copy was interrupted")?;
            }
        }
        while let Some(change) = run.next_change()? {
            self.take(change, run).await?;
        }
        self.topics.kafka.drain().await
    }

    async fn alter(&mut self, id: ArticleId, change: &SchemaChange, is_stale: bool, _: bool) -> Result<Altered> {
        let Some(new) = &change.definition else {
            if change.is_dropped && self.subscription().on_drop == OnDrop::Drop {
                self.topics.vacate(id);
            }
            self.topics.release(id);
            return Ok(Altered::Done);
        };
        let obstacle = if is_stale { None } else { self.topics.follow(id, new, change) };
        if let Some(reason) = obstacle {
            self.topics.kafka.state.head.unfinished.insert(id);
            return Ok(Altered::NeedsCopy(reason.into()));
        }
        let has_joined = self.articles().definition(id).is_none();
        self.record(id, change.version, new);
        if has_joined && !is_stale {
            self.topics.claim(&[id], true).await?;
        }
        Point::Altered.pass();
        Ok(Altered::Done)
    }

    async fn commit(&mut self, position: &Position) -> Result<()> {
        let is_first = self.lacks_snapshot();
        self.topics.send_truncations(Source::now(position.applied_lsn)).await?;
        self.topics.kafka.state.head.unfinished = self.unfinished.iter().copied().collect();
        if is_first { Point::SnapshotLoaded } else { Point::Applied }.pass();
        self.topics.kafka.commit(Some(position)).await?;
        (!is_first).then(|| Point::ApplyCommitted.pass());
        Ok(())
    }

    async fn flush(&mut self, position: &Position) -> Result<()> {
        let has_it = |stored: &Position| stored.epoch == position.epoch && stored.applied_lsn >= position.applied_lsn;
        if self.topics.kafka.state.head.number == 0 {
            self.topics.kafka.refresh().await?;
        }
        self.stored().filter(|&stored| has_it(stored)).map(drop).ok_or_else(overtaken)
    }

    fn watch(&self) -> impl Future<Output = Infallible> + use<> {
        Rc::clone(&self.topics.kafka.turn).beat(self.topics.kafka.settings.state_topic())
    }

    async fn clean_up(subscriber: &Subscriber) {
        subscriber.turn.abort().await;
    }
}
