//! The articles' topics: whose each is, and the messages that go to it.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::{Definition, IfNotEmpty, SchemaChange, Subscription};
use pg_cdc_protocol::{ArticleId, Value};
use pgcdc_error::{Error, Result, SqlState, printable};

use crate::envelope::{Envelope, Source};
use crate::layout::{self, Layout};
use crate::producer::Message;
use crate::state::Claim;
use crate::transaction::Transactions;

type Topic = Rc<(Layout, Envelope)>;

pub struct Topics {
    pub kafka: Transactions,
    subscription: Subscription,
    known: HashMap<ArticleId, Topic>,
    /// Those that lose their rows before anything else is sent.
    ///
    /// A schema change has no ordinal. So what it does is sent with the next change, and is left out if that was sent.
    emptied: Vec<Topic>,
    /// For the JSON of the rows before and after, of their keys, and of a message's key and value.
    buffers: [Vec<u8>; 6],
}

impl Topics {
    pub fn new(kafka: Transactions, subscription: Subscription) -> Self {
        Self { kafka, subscription, known: HashMap::new(), emptied: Vec::new(), buffers: Default::default() }
    }

    pub fn get(&mut self, id: ArticleId) -> Result<Topic> {
        if let Some(topic) = self.known.get(&id) {
            return Ok(Rc::clone(topic));
        }
        let Transactions { state, settings, .. } = &self.kafka;
        let definition = state.articles.definition(id).ok_or_else(|| Error::restart("an article is not known"))?;
        let layout = Layout::new(definition, &self.subscription, settings);
        let envelope = Envelope::new(&layout, settings);
        Ok(Rc::clone(self.known.entry(id).or_insert(Rc::new((layout, envelope)))))
    }

    fn name(&self, definition: &Definition) -> String {
        layout::topic(definition, &self.kafka.settings.prefix)
    }

    /// Takes a definition as carried out. If it has another topic, the old one loses its rows.
    pub fn record(&mut self, id: ArticleId, version: u32, definition: &Definition) {
        if self.kafka.state.articles.definition(id).is_some_and(|old| self.name(old) != self.name(definition)) {
            self.vacate(id);
        }
        self.kafka.state.articles.record(id, version, &layout::essence(definition));
        self.known.remove(&id);
    }

    /// Takes an article as gone from the publication.
    pub fn release(&mut self, id: ArticleId) {
        self.kafka.state.articles.get_mut(id).into_iter().for_each(|state| state.is_former = true);
        self.known.remove(&id);
    }

    /// Has an article's topic lose its rows.
    pub fn empty(&mut self, id: ArticleId) -> Result<()> {
        self.get(id).map(|topic| self.emptied.push(topic))
    }

    /// The same, unless they are another's.
    pub fn vacate(&mut self, id: ArticleId) {
        let topic = self.get(id).ok();
        let is_own = |topic: &Topic| self.kafka.state.claim_on(&topic.0.topic).is_some_and(|claim| claim.article == id);
        self.emptied.extend(topic.filter(is_own));
    }

    /// Another article of the publication, whose rows this topic has.
    fn rival(&self, id: ArticleId, topic: &str) -> Option<&Definition> {
        let owner = self.kafka.state.claim_on(topic).map(|claim| claim.article).filter(|&owner| owner != id)?;
        self.kafka.state.articles.definition(owner).filter(|owner| self.name(owner) == topic)
    }

    /// Has an article's topic go on under a new definition. It returns the reason if that takes a copy.
    pub fn follow(&mut self, id: ArticleId, new: &Definition, change: &SchemaChange) -> Option<&'static str> {
        let topic = self.name(new);
        let Some(old) = self.kafka.state.articles.definition(id) else {
            // A later definition may settle that.
            return self.rival(id, &topic).map(|_| "another table has its topic");
        };
        if let Some(reason) = change.obstacle(old) {
            return Some(reason);
        }
        let (table, mut claim) = (new.table(), self.kafka.state.claim_on(&topic)?.clone());
        let lost = old.table().columns.into_iter().filter(|column| table.position(column.number).is_none());
        claim.dropped.extend(lost.map(|column| column.name));
        if table.columns.iter().any(|column| claim.dropped.contains(&column.name)) {
            return Some("a new column has the name of an old one");
        }
        self.kafka.state.claim(&topic, claim);
        None
    }

    /// Makes the topics of these articles theirs. If they `start_anew`, the rows that those have are void.
    pub async fn claim(&mut self, ids: &[ArticleId], start_anew: bool) -> Result<()> {
        let topics = ids.iter().map(|&id| self.get(id)).collect::<Result<Vec<_>>>()?;
        let all = self.kafka.cluster.ensure(&topics.iter().map(|it| &it.0.topic[..]).collect::<Vec<_>>()).await?;
        for (&article, topic) in ids.iter().zip(topics) {
            let Layout { table, topic: name, key_form, .. } = &topic.0;
            let refusal = |message: String, hint: &str| {
                Error::new(&SqlState::DUPLICATE_OBJECT, printable(&message)).hint(hint).in_table(table.shown())
            };
            if let Some(rival) = self.rival(article, name) {
                let message = format!("{} and {} would both have the topic {name}", rival.shown(), table.shown());
                return Err(refusal(message, "Give one of them another destination with cdc.alter_article()."));
            }
            let is_claimed = self.kafka.state.claim_on(name).is_some();
            let has_others = start_anew && !is_claimed && self.has_messages(name, all[name]).await?;
            if has_others && self.subscription.if_not_empty != IfNotEmpty::Truncate {
                // They may be from another agent of this subscription.
                self.kafka.confirm_turn().await?;
                let hint = "Delete it, or have a truncate event and the table's rows follow those: \
                            give this subscription if_not_empty => 'truncate'.";
                return Err(refusal(format!("topic {name} has messages already"), hint));
            }
            self.kafka.state.claim(name, Claim { article, key_form: key_form.clone(), dropped: Default::default() });
            if start_anew && (is_claimed || has_others) && self.emptied.iter().all(|other| other.0.topic != *name) {
                self.emptied.push(topic);
            }
        }
        Ok(())
    }

    async fn has_messages(&self, topic: &str, partitions: i32) -> Result<bool> {
        let note = |found: &mut bool, _: &[u8], _: Option<&[u8]>| {
            *found = true;
            ControlFlow::Break(())
        };
        self.kafka.cluster.read((topic.into(), partitions), false, note).await
    }

    /// Gives a source the `lsn` after the last one, unless its own is higher.
    pub fn number(&mut self, source: Source) -> Source {
        let last = &mut self.kafka.state.head.last_lsn;
        *last = source.lsn.max(*last + 1);
        Source { lsn: *last, ..source }
    }

    /// Every partition gets the event, since no order holds between two of them.
    pub async fn send_truncations(&mut self, source: Source) -> Result<()> {
        if self.emptied.is_empty() {
            return Ok(());
        }
        let (emptied, source, mut value) = (std::mem::take(&mut self.emptied), self.number(source), Vec::new());
        let all = self.kafka.cluster.topics().await?;
        for (Layout { topic, .. }, envelope) in emptied.iter().map(|topic| &**topic) {
            envelope.value(b't', [None, None], &source, &mut value);
            let message = Message { topic, key: Some(envelope.null_key()), value: Some(&value), ..Message::default() };
            for partition in 0..all.get(topic).copied().unwrap_or(0) {
                self.kafka.send(Message { partition: Some(partition), ..message }).await?;
            }
        }
        Ok(())
    }

    /// For those that an earlier attempt has sent.
    pub fn forget_truncations(&mut self) {
        self.emptied.clear();
    }

    /// For an insert, an update or a delete.
    pub async fn send_change(&mut self, id: ArticleId, rows: [Option<&[Value<'_>]>; 2], source: Source) -> Result<()> {
        if !self.emptied.is_empty() {
            self.send_truncations(source.clone()).await?;
        }
        let source = self.number(source);
        self.send_rows(id, rows, &source).await
    }

    /// Sends the messages for a row as it was and is. A change of its key is a delete and an insert.
    pub async fn send_rows(&mut self, id: ArticleId, rows: [Option<&[Value<'_>]>; 2], source: &Source) -> Result<()> {
        let topic = self.get(id)?;
        let ((layout, envelope), [before, after, old_key, new_key, key, value]) = (&*topic, &mut self.buffers);
        for (row, whole, key) in [(rows[0], &mut *before, &mut *old_key), (rows[1], &mut *after, &mut *new_key)] {
            whole.clear();
            key.clear();
            let Some(row) = row else { continue };
            layout.write(row, 0..row.len(), &self.subscription, whole)?;
            layout.write(row, layout.key.iter().copied(), &self.subscription, key)?;
        }

        let (before, after, has_key) = (Some(&before[..]), Some(&after[..]), !layout.key.is_empty());
        let delete = |header| (b'd', [before, None], &old_key[..], header);
        let insert =
            |header| (if source.snapshot.is_some() { b'r' } else { b'c' }, [None, after], &new_key[..], header);
        let events = match rows {
            [Some(_), Some(_)] if old_key == new_key => [Some((b'u', [before, after], &new_key[..], None)), None],
            [Some(_), Some(_)] => [
                Some(delete(Some(("__debezium.newkey", &new_key[..])))),
                Some(insert(Some(("__debezium.oldkey", &old_key[..])))),
            ],
            [old, new] => [old.map(|_| delete(None)), new.map(|_| insert(None))],
        };
        for (op, rows, json, header) in events.into_iter().flatten() {
            envelope.key(json, key);
            envelope.value(op, rows, source, value);
            // Rows without a key keep their order only in one partition.
            let (key, partition) = if has_key { (Some(&key[..]), None) } else { (None, Some(0)) };
            let message = Message { topic: &layout.topic, partition, key, value: Some(value), header };
            self.kafka.send(message).await?;
            if op == b'd' && has_key {
                self.kafka.send(Message { value: None, ..message }).await?;
            }
        }
        Point::Sent.pass();
        Ok(())
    }
}
