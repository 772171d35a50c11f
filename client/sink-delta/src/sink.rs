//! What delivery calls. A commit stays in memory until it is flushed, and that is when readers see it.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pg_cdc_fail_points::Point;
use pg_cdc_protocol::documents::{Article, CopyRequests, Definition, IfNotEmpty, OnDrop, SchemaChange, Subscription};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, Lsn, Table, Value as Sent};
use pgcdc_delivery::{
    Altered, Articles, Change, Loaded, Manner, Position, Run, Sink, Source, advise_strings, overtaken,
};
use pgcdc_distributor::{Publisher, Snapshot};
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_tabular::store::Place;
use pgcdc_tabular::value::Type;

use crate::changes::Changes;
use crate::journal::{Contents, Entry, Start, Update};
use crate::lake::Lake;
use crate::layout::{self, Layout, Misfit};

/// Changes that take more memory than this are written to files, which the next entry will name.
const HELD_BYTES: usize = 96 << 20;

const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
const VACUUM_INTERVAL: Duration = Duration::from_secs(3600);

/// A lake, as it outlasts any sink.
pub struct Subscriber {
    address: Option<String>,
    may_ask_cloud: bool,
    vacuumed_at: Rc<Cell<Option<Instant>>>,
}

impl Subscriber {
    /// An `address` takes the place of the subscription's. `may_ask_cloud` allows a call to the metadata service.
    pub fn at(address: Option<String>, may_ask_cloud: bool) -> Self {
        Self { address, may_ask_cloud, vacuumed_at: Rc::default() }
    }
}

/// A subscriber that is a folder of Delta tables.
pub struct DeltaSink {
    pub(crate) publisher: Rc<Publisher>,
    pub(crate) lake: Arc<Lake>,
    /// The journal's last entry.
    pub(crate) last: Option<Arc<Entry>>,
    pub(crate) contents: Contents,
    /// Each with the description of the stream's rows that it was last found to take.
    layouts: HashMap<ArticleId, (Arc<Layout>, Option<Rc<Table>>)>,
    /// What the next entry will do, by the path of each table.
    pub(crate) pending: BTreeMap<String, Pending>,
    held_bytes: usize,
    /// The least number of the next entry. Tables may have had those of a journal that is lost.
    pub(crate) least_number: u64,
    /// The position of a commit that has not been flushed.
    committed: Option<Position>,
    vacuumed_at: Rc<Cell<Option<Instant>>>,
}

pub struct Pending {
    layout: Arc<Layout>,
    pub update: Update,
    /// They follow its steps.
    changes: Changes,
}

impl DeltaSink {
    pub(crate) fn subscription(&self) -> &Subscription {
        self.publisher.subscription()
    }

    pub(crate) fn layout(&mut self, id: ArticleId) -> Result<Arc<Layout>> {
        if let Some((layout, _)) = self.layouts.get(&id) {
            return Ok(Arc::clone(layout));
        }
        let definition =
            self.contents.articles.definition(id).ok_or_else(|| Error::restart("an article is not known"))?;
        let layout = Arc::new(Layout::new(definition, self.contents.strings.entry(id).or_default())?);
        self.layouts.insert(id, (Arc::clone(&layout), None));
        Ok(layout)
    }

    /// Takes a definition as carried out, and returns its layout.
    pub(crate) fn record(&mut self, id: ArticleId, version: u32, definition: &Definition) -> Result<Arc<Layout>> {
        self.contents.articles.record(id, version, definition);
        self.layouts.remove(&id);
        self.layout(id)
    }

    fn pending(&mut self, id: ArticleId, layout: &Arc<Layout>) -> &mut Pending {
        self.pending.entry(layout.path.clone()).or_insert_with(|| {
            let (name, shape) = (layout.name.clone(), layout.shape.clone());
            let update = Update { article: id, name, shape, start: Start::Rows, is_altered: false, steps: Vec::new() };
            Pending { layout: Arc::clone(layout), update, changes: Changes::default() }
        })
    }

    /// Has the next entry start an article's table from no rows.
    pub(crate) fn empty(&mut self, id: ArticleId, layout: &Arc<Layout>, start: Start) -> &mut Update {
        self.pending.remove(&layout.path);
        let update = &mut self.pending(id, layout).update;
        (update.start, update.is_altered) = (start, true);
        update
    }

    /// How a table starts that gets all its rows anew.
    pub(crate) fn anew(&self) -> Start {
        if self.subscription().if_not_empty == IfNotEmpty::Truncate { Start::Truncated } else { Start::Empty }
    }

    /// Fails unless the table at this path is ours, or may become so. It returns the last entry that it has.
    pub(crate) async fn claim(&self, definition: &Definition) -> Result<Option<u64>> {
        let (path, name, start) = (layout::path(definition), definition.shown(), self.anew());
        self.lake
            .run(move |lake| lake.table(&path).and_then(|table| table.check(start, &name).map(|()| table.entry)))
            .await
    }

    /// Whether the journal has had no snapshot of the subscription's epoch.
    pub(crate) fn lacks_snapshot(&self) -> bool {
        self.last.as_ref().is_none_or(|last| last.position.epoch != self.subscription().epoch)
    }

    /// Empties the table that an article has had, unless that is another's by now.
    pub(crate) fn vacate(&mut self, id: ArticleId) -> Result<()> {
        let Some(path) = self.contents.articles.definition(id).map(layout::path) else { return Ok(()) };
        if self.contents.articles.live().all(|(other, definition)| other == id || layout::path(definition) != path) {
            let layout = self.layout(id)?;
            self.empty(id, &layout, Start::Vacated);
        }
        Ok(())
    }

    /// The position of the last entry, and the work that gives that entry to the tables which lack it.
    pub(crate) async fn read_journal(
        &mut self,
    ) -> Result<Option<(Position, impl Future<Output = Result<()>> + use<>)>> {
        self.begin_snapshot().await?;
        let Some(last) = self.last.clone().filter(|last| last.position.epoch == self.subscription().epoch) else {
            return Ok(None);
        };
        let (requests, position) = (self.publisher.state(Lsn(0)).await?.requests, last.position.clone());
        let requested: Vec<_> =
            requests.keys().copied().filter(|&id| self.articles().awaits_copy(id, &requests)).collect();
        let lake = Arc::clone(&self.lake);
        Ok(Some((position, async move { lake.run(move |lake| lake.complete(&last, &requested)).await })))
    }

    /// Takes an article as gone from the publication.
    pub(crate) fn release(&mut self, id: ArticleId) {
        self.contents.articles.get_mut(id).into_iter().for_each(|state| state.is_former = true);
        self.layouts.remove(&id);
    }

    /// Whether a column is to be a string, now that it has a value which its own type cannot hold.
    pub(crate) fn may_be_string(&self, layout: &Layout, place: usize) -> bool {
        let is_named = self.subscription().string_columns.contains(&layout.option_name(place));
        layout.columns[place].kind != Type::TEXT && (is_named || layout.columns[place].is_unbounded)
    }

    /// The error for a value that stops the subscription.
    pub(crate) fn stop(&self, layout: &Layout, Misfit { place, error }: Misfit) -> Error {
        advise_strings(error, self.subscription(), &layout.option_name(place))
    }

    /// Writes the changes that are held to files.
    pub(crate) async fn spill(&mut self) -> Result<()> {
        self.held_bytes = 0;
        let mut held: Vec<_> = self.pending.values_mut().filter(|it| it.changes.bytes > 0).collect();
        let changes = held.iter_mut().map(|it| (Arc::clone(&it.layout), take(&mut it.changes))).collect();
        let steps = self.lake.run(|lake| lake.write_steps(changes)).await?;
        held.into_iter().zip(steps).for_each(|(pending, step)| pending.update.steps.push(step));
        Ok(())
    }

    async fn write_entry(&mut self, position: Position) -> Result<()> {
        self.spill().await?;
        let contents = (!self.contents.articles.take_changed().is_empty()).then(|| self.contents.clone());
        let updates: Vec<_> = take(&mut self.pending).into_iter().map(|(path, it)| (path, it.update)).collect();
        let last = self.last.clone();
        let number = last.as_ref().map_or(0, |last| last.number + 1).max(self.least_number);
        self.last = Some(
            self.lake
                .run(move |lake| lake.commit(last.as_deref(), (number, position, contents), updates))
                .await?
                .into(),
        );
        Ok(())
    }

    /// `Err` has the reason for which the article must be copied again instead.
    fn change_row<'s>(&mut self, id: ArticleId, command: Command<'s>, run: &Run<'_, 's>) -> Result<Result<(), String>> {
        let (layout, described) = (self.layout(id)?, run.table(id)?);
        if let Some((_, taken)) =
            self.layouts.get_mut(&id).filter(|(_, it)| !it.as_ref().is_some_and(|it| Rc::ptr_eq(it, described)))
        {
            if !layout.takes(described) {
                return Ok(Err("its rows came with other columns".into()));
            }
            *taken = Some(Rc::clone(described));
        }
        let (old, new) = run.whole_rows(command);
        let old = old.or_else(|| new.clone().filter(|_| matches!(command, Command::Update(..))));
        let lacks_identity = |row: &Vec<_>| layout.shape.identity.iter().any(|&place| row[place] == Sent::Unchanged);
        if old.iter().any(lacks_identity) || new.iter().flatten().any(|value| *value == Sent::Unchanged) {
            return Ok(Err("the queue lacks a value of a row".into()));
        }

        let may_have_key = layout.has_key
            && !matches!(command, Command::Update(None, _))
            && (run.manner() == Manner::Overwrite || self.contents.in_doubt.contains(&id));
        let changes = &mut self.pending(id, &layout).changes;
        let held = changes.bytes;
        old.iter().chain(new.iter().filter(|_| may_have_key)).for_each(|row| changes.remove(&layout, row));
        let added = new.map_or(Ok(()), |new| changes.add(&layout, &new));
        self.held_bytes += changes.bytes - held;
        match added {
            Err(Misfit { place, error }) if self.may_be_string(&layout, place) => Ok(Err(format!("{error:#}"))),
            added => added.map(Ok).map_err(|misfit| self.stop(&layout, misfit)),
        }
    }
}

impl Sink for DeltaSink {
    type Source = Publisher;
    type Subscriber = Subscriber;

    const NAMES_ERRORS_AT_ONCE: bool = true;

    /// A flush may follow each run, and reads the keys of every page that it touches.
    const RUN_BYTES: usize = 16 << 20;

    async fn connect(subscriber: &Subscriber, publisher: Rc<Publisher>) -> Result<Self> {
        let Subscription { id, subscriber: stored, .. } = publisher.subscription();
        let address = subscriber.address.as_ref().or(stored.as_ref()).map_or("", String::as_str);
        let (last, contents, layouts, pending, held_bytes, least_number, committed) = Default::default();
        let (lake, vacuumed_at) =
            (Lake::new(Place::parse(address, subscriber.may_ask_cloud)?, id)?, subscriber.vacuumed_at.clone());
        Ok(Self { publisher, lake, last, contents, layouts, pending, held_bytes, least_number, committed, vacuumed_at })
    }

    /// This is also when the tables get an entry that an agent has left half done.
    async fn position(&mut self) -> Result<Option<Position>> {
        let Some((position, completion)) = self.read_journal().await? else { return Ok(None) };
        completion.await.map(|()| Some(position))
    }

    fn articles(&self) -> &Articles {
        &self.contents.articles
    }

    /// Two agents may both copy. The journal takes the snapshot of the first to finish.
    async fn begin_snapshot(&mut self) -> Result<Option<Position>> {
        let read = |lake: &Lake| {
            lake.journal.last()?.map(|last| Ok((lake.journal.contents(&last)?, Arc::new(last)))).transpose()
        };
        let (contents, last) = self.lake.run(read).await?.unzip();
        (self.contents, self.last, self.layouts) = (contents.unwrap_or_default(), last, HashMap::new());
        Ok(self.last.as_ref().map(|last| last.position.clone()))
    }

    async fn copy(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Loaded> {
        let is_first = self.lacks_snapshot();
        let gone =
            self.articles().live().map(|(id, _)| id).filter(|&id| is_first && articles.iter().all(|it| it.id != id));
        gone.collect::<Vec<_>>().into_iter().for_each(|id| self.release(id));
        let loaded = self.load(articles, requests, snapshot).await?;
        (!is_first).then(|| Point::CopiedAgain.pass());
        Ok(loaded)
    }

    async fn assume(&mut self, _: &[Article], _: &CopyRequests) -> Result<()> {
        Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, "a Delta table needs a snapshot").needing_snapshot())
    }

    async fn start(&mut self, position: &Position) -> Result<()> {
        let is_stored = |stored: &Position| {
            stored.snapshot_id == position.snapshot_id && stored.feeder.publisher == position.feeder.publisher
        };
        if self.last.as_ref().is_some_and(|last| is_stored(&last.position)) {
            return Ok(());
        }
        // The articles that are to be copied may lack the last entry, and stay so until they are.
        self.write_entry(position.clone()).await
    }

    async fn begin(&mut self, _: Option<i64>) -> Result<()> {
        Ok(())
    }

    async fn apply(&mut self, run: &mut Run<'_, '_>) -> Result<()> {
        while let Some(change) = run.next_change()? {
            match change {
                Change::Row(id, command) => {
                    self.change_row(id, command, run)?.or_else(|reason| run.copy_because(id, &reason))?;
                }
                Change::Truncate(ids) => {
                    for id in ids {
                        let layout = self.layout(id)?;
                        let before = self.pending(id, &layout).update.start;
                        self.empty(id, &layout, if before == Start::Truncated { before } else { Start::Empty });
                    }
                }
                Change::Remove(id, _) => run.copy_because(id, "it has lost a partition")?,
                Change::UnappliedRemoval(id) if run.is_skipped() && self.contents.in_doubt.insert(id) => {
                    self.contents.articles.mark_changed(id)
                }
                Change::UnappliedRemoval(_) => {}
            }
            if self.held_bytes >= HELD_BYTES {
                self.spill().await?;
            }
        }
        Ok(())
    }

    async fn alter(&mut self, id: ArticleId, change: &SchemaChange, is_stale: bool, _: bool) -> Result<Altered> {
        match (self.articles().definition(id), &change.definition) {
            (_, None) => {
                // It will have no copy, and may have a part of a transaction.
                self.pending.retain(|_, pending| !is_stale || pending.update.article != id);
                if change.is_dropped && self.subscription().on_drop == OnDrop::Drop {
                    self.vacate(id)?;
                }
                self.release(id);
            }
            (_, Some(_)) if is_stale => {}
            // A later definition may do.
            (_, Some(new)) if let Err(error) = Layout::new(new, &Default::default()) => {
                return Ok(Altered::NeedsCopy(format!("{error:#}")));
            }
            (None, Some(new)) => {
                self.claim(new).await?;
                let layout = self.start_anew(id, change.version, new)?;
                self.empty(id, &layout, self.anew());
            }
            (Some(old), Some(new)) => {
                if let Some(reason) = change.obstacle(old) {
                    return Ok(Altered::NeedsCopy(reason.into()));
                }
                let (before, after) =
                    (self.layout(id)?, Layout::new(new, self.contents.strings.entry(id).or_default())?);
                if !after.columns.starts_with(&before.columns) {
                    return Ok(Altered::NeedsCopy("a column has gone, or has another type".into()));
                }
                let layout = self.record(id, change.version, new)?;
                if layout.shape != before.shape {
                    self.spill().await?;
                    let pending = self.pending(id, &layout);
                    (pending.update.shape, pending.update.is_altered, pending.layout) =
                        (layout.shape.clone(), true, layout);
                }
            }
        }
        Point::Altered.pass();
        Ok(Altered::Done)
    }

    async fn commit(&mut self, position: &Position) -> Result<()> {
        if !self.lacks_snapshot() {
            self.committed = Some(position.clone());
            return Ok(());
        }
        Point::SnapshotLoaded.pass();
        self.write_entry(position.clone()).await
    }

    async fn flush(&mut self, position: &Position) -> Result<()> {
        if let Some(committed) = self.committed.take() {
            Point::Applied.pass();
            self.write_entry(committed).await?;
            Point::ApplyCommitted.pass();
        } else if self.last.is_none() {
            self.position().await?;
        }
        let has_it = |last: &Position| last.epoch == position.epoch && last.applied_lsn >= position.applied_lsn;
        self.last.as_ref().filter(|last| has_it(&last.position)).map(drop).ok_or_else(overtaken)
    }

    fn flush_interval(&self) -> Duration {
        self.subscription()
            .commit_seconds
            .and_then(|it| Duration::try_from_secs_f64(it).ok())
            .unwrap_or(COMMIT_INTERVAL)
    }

    async fn use_lull(&mut self) -> Result<()> {
        let is_due = self.vacuumed_at.get().is_none_or(|then| then.elapsed() >= VACUUM_INTERVAL);
        let Some(last) = self.last.clone().filter(|_| is_due) else { return Ok(()) };
        self.vacuumed_at.set(Some(Instant::now()));
        let mut paths: Vec<_> = self.articles().all().map(|(_, state)| layout::path(&state.definition)).collect();
        paths.sort();
        paths.dedup();
        self.lake.run(move |lake| lake.vacuum(&paths, &last)).await
    }
}
