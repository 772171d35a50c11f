//! Taking a sink through segments: its transactions, runs, schema changes and copies.

use futures_util::FutureExt;
use pg_cdc_fail_points::Point;
use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{ApplyMode, Article, Decision, Definition, Event, Note, SchemaChange};
use pg_cdc_protocol::segment::Segment;
use pgcdc_error::{Error, Result};
use tokio::time::Instant;
use tracing::{debug, info};

use crate::ahead::{Ahead, Applied};
use crate::authors::{Authors, last_of_each};
use crate::digest::Overlap;
use crate::run::{End, Run};
use crate::sink::{Altered, Loaded, Sink};
use crate::snapshot;
use crate::source::Source;
use crate::tracker::{Manner, Memory, Open, Tracker};

/// A fetch of this size or more holds a huge row. It is applied in order, since merging would copy that row.
const MERGED_BYTES: usize = 64 << 20;

pub struct Applier<'a, K: Sink> {
    pub source: &'a K::Source,
    pub sink: &'a mut K,
    pub tracker: &'a mut Tracker,
    pub ahead: Option<&'a Ahead<K>>,
    pub has_committed: bool,
    /// Whether a commit may be left for a later flush. Then it is visible sooner, and costs the distributor no report.
    pub is_leisurely: bool,
    pub next_flush: Instant,
}

impl<K: Sink> Applier<'_, K> {
    /// A transaction that goes on past the last segment is left open for the next call.
    pub async fn apply(&mut self, segments: &[Segment]) -> Result<()> {
        self.tracker.may_merge = self.source.subscription().apply_mode == ApplyMode::Auto
            && segments.iter().map(Segment::size).sum::<usize>() < MERGED_BYTES;
        if self.tracker.resync.is_none() {
            self.find_archives();
        }
        self.tracker.copies_partitions = K::COPIES_PARTITIONS;
        self.tracker.ahead = self.ahead.and_then(|ahead| ahead.xid.get());
        self.try_to_apply(segments).await.map_err(|error| match K::NAMES_ERRORS_AT_ONCE {
            true => self.tracker.stop_before(error),
            false if self.source.subscription().conflicts.is_some() => {
                let error = self.tracker.give_way(error);
                self.tracker.narrow_down(error)
            }
            false => self.tracker.narrow_down(error),
        })
    }

    pub fn find_archives(&mut self) {
        let is_archive = |table: &Definition| K::MERGES_COPIES && table.operations.keep_rows() && !table.key.is_empty();
        self.tracker.archives =
            self.sink.articles().live().filter(|(_, it)| is_archive(it)).map(|(id, _)| id).collect();
    }

    async fn try_to_apply(&mut self, segments: &[Segment]) -> Result<()> {
        let Some(last_fetched) = segments.last().map(|last| last.after.complete_lsn) else { return Ok(()) };
        if self.sink.takes_authors() {
            self.tracker.last_of_authors = last_of_each(segments, self.tracker.node.is_some())?;
        }
        let mut entries = segments.iter().flat_map(Segment::entries);
        loop {
            let is_open = self.tracker.open.is_some();
            let mut run = Run::new(&mut entries, self.tracker, last_fetched);
            if is_open {
                self.sink.apply(&mut run).await?;
            } else {
                // This passes over the transactions that the subscriber has, and so yields nothing.
                run.next_change()?;
            }
            match run.end {
                Some(End::Begin) => self.begin().await?,
                Some(End::TakeOver) => self.take_over().await?,
                Some(End::Prepare) => self.prepare().await?,
                Some(End::Replace(ids, reason)) => self.replace(ids, reason).await?,
                Some(End::Alter(id, change)) => self.alter(id, change).await?,
                Some(End::Commit) if self.tracker.may_commit() => self.commit().await?,
                Some(End::Commit) | None => {}
                Some(End::Drained) => return Ok(()),
            }
        }
    }

    pub async fn begin(&mut self) -> Result<()> {
        if self.tracker.open.is_none() {
            self.tracker.position.refuse_cut_over(self.source.subscription())?;
            self.sink.begin(self.tracker.first_time()).await?;
            self.tracker.open = Some(Open::default());
        }
        Ok(())
    }

    /// As `begin`, but in the transaction that has the current one's first changes, if they are what it would apply.
    async fn take_over(&mut self) -> Result<()> {
        // First, since nothing gives way once it is claimed.
        if self.tracker.may_commit() {
            self.commit().await?;
        }
        let ahead = self.ahead.filter(|ahead| ahead.xid.get() == self.tracker.ahead);
        let Some(ahead) = ahead else { return self.begin().await };
        let Some(Applied { sink, digest }) = ahead.claim().await else { return self.begin().await };
        let is_current = digest.articles().all(|id| sink.articles().version(id) == self.sink.articles().version(id));
        let is_plain =
            self.tracker.may_commit() && self.tracker.manner() == Manner::Merged && self.tracker.decision().is_none();
        if digest.commands() == 0 || !is_current || !is_plain {
            sink.close().await;
            return self.begin().await;
        }
        self.tracker.position.refuse_cut_over(self.source.subscription())?;
        debug!("{} changes of the transaction at {} were applied ahead", digest.commands(), self.tracker.last_begun());
        self.sink.take_over(sink).await?;
        let described = self.tracker.tables.iter().map(|(&id, (description, _))| (id, &description[..]));
        (self.tracker.open, self.tracker.overlap) = (Some(Open::default()), Some(Overlap::new(digest, described)?));
        Point::TakenOver.pass();
        Ok(())
    }

    /// Commits the subscriber's open transaction, at the end of a source transaction.
    pub async fn commit(&mut self) -> Result<()> {
        let tracker = &mut *self.tracker;
        let Some(Open { last, tally, notes, altered, has_tracer, authors, .. }) = tracker.open.take() else {
            return Ok(());
        };
        let mut position = tracker.position.clone();
        if let Some(last) = last {
            // pgcdc validate gets here without `begin`, which makes the same check.
            position.refuse_cut_over(self.source.subscription())?;
            (position.applied_lsn, position.mark) = (last.lsn, last.commit_time);
        }
        position.visibility = tracker.limit.take().unwrap_or(position.visibility);
        position.seen = (*tracker.seen).clone();
        if let Authors::One(author) = authors
            && self.sink.takes_authors()
        {
            self.sink.name_author(&author).await?;
        }
        self.sink.commit(&position).await.map_err(|error| tracker.copy_if_forced(error))?;

        let memory = &mut tracker.memory;
        memory.most_transactions = memory.most_transactions.and_then(|most| most.checked_add(most / 8 + 1));
        let earlier = memory.unflushed.take().map(|(_, earlier)| earlier).unwrap_or_default();
        memory.unflushed = Some((position.clone(), earlier + tally));
        (tracker.position, tracker.resync, self.has_committed) = (position, None, true);
        let is_notable =
            has_tracer || !notes.is_empty() || !tracker.memory.notes.is_empty() || tracker.is_narrowing_down();
        let is_awaited = !self.is_leisurely || self.source.awaited().now_or_never().is_some();
        if is_notable || is_awaited || Instant::now() >= self.next_flush {
            self.flush().await?;
        }
        notes.iter().for_each(|note| info!("{}", note.message));
        self.tracker.memory.notes.extend(notes);
        self.tracker.memory.reports.extend(altered.into_iter().filter_map(|id| self.sink.articles().report(id)));
        Ok(())
    }

    /// Has the subscriber flush what it has committed. It must have no transaction open.
    pub async fn flush(&mut self) -> Result<()> {
        self.next_flush = Instant::now() + self.sink.flush_interval();
        flush(self.sink, &mut self.tracker.memory).await
    }

    async fn alter(&mut self, id: ArticleId, change: &str) -> Result<()> {
        self.tracker.refuse_under_limit()?;
        let change = SchemaChange::decode(change)?;
        // Under snapshot => false, the subscriber can start with a definition that its first transaction made.
        if self.sink.articles().version(id).is_some_and(|version| version >= change.version) {
            return Ok(());
        }
        if self.tracker.is_echo() || self.is_copied(&change).await? {
            self.tracker.open.iter_mut().for_each(|open| _ = open.altered.insert(id));
            return self.sink.record(id, &change).await;
        }
        let old = self.sink.articles().definition(id);
        let (was_fed, table) =
            (old.is_some(), change.definition.as_ref().or(old).map(Definition::shown).unwrap_or_default());
        // Skipping gives up the rows. A schema change is still made if it can be, since all later rows need it.
        let is_optional = self.tracker.decision() == Some(Decision::Skip);
        let blame = |error: Error| match error.is_transient() {
            true => error,
            false => error.context(format_args!("could not alter {table}")).in_table(table.clone()),
        };

        if !was_fed && change.definition.is_some() && self.tracker.state.requests.contains_key(&id) {
            self.tracker.mark_stale(id, "it was reinitialized")?;
        }
        if change.definition.as_ref().is_none_or(|new| !new.operations.keep_rows() || new.key.is_empty()) {
            self.tracker.archives.remove(&id);
        }
        let mut altered = self.sink.alter(id, &change, self.tracker.is_stale(id), is_optional).await.map_err(blame)?;
        if let Altered::NeedsCopy(reason) = altered {
            self.tracker.mark_stale(id, &reason)?;
            self.tracker.archives.remove(&id);
            altered = self.sink.alter(id, &change, true, is_optional).await.map_err(blame)?;
        }
        if let Some(resync) = &mut self.tracker.resync {
            resync.stale.retain(|&stale, _| stale != id || change.definition.is_some());
            resync.stale.entry(id).and_modify(|stale| stale.version = Some(change.version));
        }
        if self.tracker.resync.is_none() {
            self.find_archives();
        }
        let message = match (altered, &change.definition) {
            (Altered::LeftOut, _) => format!("left out a schema change of {table}"),
            (_, None) if was_fed && change.is_dropped => format!("{table} has been dropped on the publisher"),
            (_, None) if was_fed => format!("{table} has left the publication, and stays as it is"),
            (_, None) => return Ok(()),
            _ if self.tracker.is_stale(id) => return Ok(()),
            _ if was_fed => format!("altered {table}"),
            _ => format!("{table} has joined the publication"),
        };
        self.note(id, table, Note::new(Event::Schema, message, None));
        Ok(())
    }

    /// Replaces the rows of the stale tables, which are `articles`, between two transactions of the stream.
    pub async fn copy(&mut self, articles: &mut [Article]) -> Result<()> {
        let Some(mut resync) = self.tracker.resync.take() else { return Ok(()) };
        let stale = std::mem::take(&mut resync.stale);
        for (article, stale) in articles.iter_mut().zip(stale.values()) {
            article.attached = stale.partitions.clone().unwrap_or_default();
            info!("copying {}, because {}", article.definition.shown(), stale.reason);
        }
        let (requests, reached) = (&self.tracker.state.requests, self.tracker.reached());
        let loaded = snapshot::copy(self.source, self.sink, articles, requests, reached).await;
        let Loaded { meeting, rows, report } = loaded.map_err(|error| error.at(resync.cause))?;

        self.tracker.open.iter_mut().for_each(|open| open.authors = Authors::Unknown);
        let mut report = Some(report);
        for (article, (id, stale)) in articles.iter().zip(stale) {
            let (table, rows) = (article.definition.shown(), rows.get(&id).unwrap_or(&0));
            let message = format!("copied {rows} rows of {table}, because {}", stale.reason);
            self.note(id, table, Note { copy: report.take(), ..Note::new(Event::Copy, message, None) });
            match stale.partitions {
                None => _ = resync.copied.insert(id, meeting.visibility.clone()),
                Some(partitions) => resync
                    .copied_partitions
                    .extend(partitions.into_iter().map(|partition| ((id, partition), meeting.visibility.clone()))),
            }
        }
        self.tracker.resync = Some(resync);
        Ok(())
    }

    /// For an article that has been altered or copied. That takes strong locks, so the commit does not wait for more.
    pub fn note(&mut self, id: ArticleId, table: String, note: Note) {
        if let Some(open) = &mut self.tracker.open {
            open.notes.push(Note { table: Some(table), lsn: self.tracker.current.map(|current| current.lsn), ..note });
            open.altered.insert(id);
            open.is_full = true;
        }
    }
}

/// Only a position that the subscriber has flushed may be reported, since the queue is cleaned up to it.
pub async fn flush(sink: &mut impl Sink, memory: &mut Memory) -> Result<()> {
    if let Some((position, tally)) = &memory.unflushed {
        sink.flush(position).await?;
        (memory.flushed, memory.tally) = (Some(position.applied_lsn), memory.tally + *tally);
        memory.unflushed = None;
    }
    Ok(())
}
