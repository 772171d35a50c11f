//! Reading articles' rows from the publisher, and writing them as their tables' files.

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use pg_cdc_protocol::documents::{Article, CopyRequests, Definition, Mode, SnapshotInfo};
use pg_cdc_protocol::{ArticleId, Value as Sent};
use pgcdc_connection::Session;
use pgcdc_delivery::Loaded;
use pgcdc_distributor::{Readers, Snapshot, named};
use pgcdc_error::{Error, Result};
use pgcdc_pgcopy::relay::{self, Chunk, Format};
use pgcdc_pgcopy::{Engine, Progress, fields};
use tracing::warn;

use crate::files::DataFile;
use crate::journal::Step;
use crate::layout::{Layout, Misfit, batch};
use crate::sink::DeltaSink;
use crate::threads::blocking;

/// So many chunks of COPY are handed to a thread at a time.
const CHUNKS: usize = 16;

/// Why a table's rows were not all read.
pub enum Failure {
    Misfit(Misfit),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

fn convert(chunk: &Chunk, layout: &Layout) -> Result<RecordBatch, Failure> {
    let fields: Vec<_> = fields(&chunk.bytes).collect();
    let values: Vec<_> = fields.iter().map(|field| field.as_deref().map_or(Sent::Null, Sent::Text)).collect();
    let rows = values.chunks_exact(layout.columns.len()).map(|row| layout.fit(row, 0..row.len()));
    Ok(batch(&layout.schema, rows.collect::<Result<Vec<_>, _>>().map_err(Failure::Misfit)?)?)
}

/// Reads a part, and has `take` fold its rows into `state` on another thread.
pub async fn read<S: Send + 'static>(
    layout: &Arc<Layout>,
    (session, part): (&Session, &str),
    progress: &Progress,
    mut state: S,
    take: fn(&mut S, RecordBatch) -> Result<()>,
) -> Result<S, Failure> {
    let mut chunks = pin!(relay::read(session, part, Format::Text, progress).await?.try_chunks(CHUNKS));
    while let Some(chunks) = chunks.next().await {
        let (chunks, layout) = (chunks.map_err(|failed| failed.1)?, Arc::clone(layout));
        let fold =
            move || chunks.iter().try_for_each(|chunk| Ok(take(&mut state, convert(chunk, &layout)?)?)).map(|()| state);
        state = blocking(|| Ok::<Result<S, Failure>, _>(fold())).await??;
    }
    Ok(state)
}

impl DeltaSink {
    /// Takes a definition for a table that gets all its rows anew, and returns its layout.
    pub(crate) fn start_anew(&mut self, id: ArticleId, version: u32, definition: &Definition) -> Result<Arc<Layout>> {
        let (usual, had) =
            (Layout::new(definition, &Default::default())?, self.contents.strings.remove(&id).unwrap_or_default());
        // One that has outgrown a decimal does not go back and forth.
        let strings = usual.columns.iter().enumerate().filter(|&(place, column)| {
            column.is_unbounded && had.contains(&column.number.0)
                || self.subscription().string_columns.contains(&usual.option_name(place))
        });
        let strings = strings.map(|(_, column)| column.number.0).collect();
        self.contents.strings.insert(id, strings);
        self.contents.in_doubt.remove(&id);
        self.record(id, version, definition)
    }

    /// Has the next entry replace the rows of these articles.
    pub(crate) async fn load(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Loaded> {
        for article in articles {
            let entry = self.claim(&article.definition).await?.filter(|_| self.lacks_snapshot());
            self.least_number = self.least_number.max(entry.map_or(0, |entry| entry + 1));
            self.vacate(article.id)?;
            self.release(article.id);
        }
        let (snapshot, publisher) = (snapshot.await?, self.publisher.clone());
        let (started, progress, articles) = (Instant::now(), Progress::default(), &snapshot.as_ref().articles);
        let (plan, parts) = snapshot.plan(self.subscription(), &articles.iter().collect::<Vec<_>>(), &progress).await?;
        let jobs = if let Engine::Fast { jobs } = plan.engine { jobs } else { 1 };
        let order: Vec<_> = articles.iter().map(|article| article.id).collect();
        let readers =
            snapshot.readers(&publisher, jobs.min(parts.iter().map(|it| it.queries.len()).sum()), &order).await?;

        let mut rows = HashMap::new();
        let copied = async {
            for (article, parts) in articles.iter().zip(&parts) {
                let count = self.load_table(article, &parts.queries, &readers, &progress).await?;
                self.contents.articles.record_copy(article.id, count, requests);
                rows.insert(article.id, count);
            }
            Ok(())
        };
        let copied: Result<()> = publisher.reporting(&progress, copied).await;
        let copied = async move { copied.map(|()| readers)?.end().await }.await;
        let SnapshotInfo { meeting, articles } = snapshot.confirm(&publisher).await?;
        copied?;
        progress.end();
        let report = plan.report((named(&articles), self.lake.shown()), Mode::Replace, &progress, started.elapsed());
        Ok(Loaded { meeting, rows, report })
    }

    /// Returns its number of rows.
    async fn load_table(
        &mut self,
        article: &Article,
        parts: &[String],
        readers: &Readers<'_>,
        progress: &Progress,
    ) -> Result<u64> {
        let (&Article { id, version, ref definition, .. }, sessions) = (article, readers.sessions());
        try_join_all(sessions.iter().map(|session| readers.reach(session, id, false))).await?;
        let mut layout = self.start_anew(id, version, definition)?;
        let added = loop {
            match self.write_files(&layout, parts, &sessions, progress).await {
                Ok(files) => break files,
                Err(Failure::Misfit(Misfit { place, error })) if self.may_be_string(&layout, place) => {
                    warn!("a column is stored as strings, since {error:#}");
                    self.contents.strings.entry(id).or_default().insert(layout.columns[place].number.0);
                    layout = self.record(id, version, definition)?;
                }
                Err(Failure::Misfit(misfit)) => return Err(self.stop(&layout, misfit)),
                Err(Failure::Other(error)) => return Err(error.context(format_args!("could not copy {}", layout.name))),
            }
        };
        let rows = added.iter().filter_map(|file| file.statistics()["numRecords"].as_u64()).sum();
        let step = Step { identity: layout.shape.identity.clone(), removed: Vec::new(), added };
        self.empty(id, &layout, self.anew()).steps.push(step);
        Ok(rows)
    }

    /// Each session takes the next part that is left, and has files of its own.
    async fn write_files(
        &self,
        layout: &Arc<Layout>,
        parts: &[String],
        sessions: &[&Session],
        progress: &Progress,
    ) -> Result<Vec<DataFile>, Failure> {
        let parts = RefCell::new(parts.iter().inspect(|_| progress.add_part()));
        let next = || parts.borrow_mut().next();
        let lane = async |session: &Session| {
            let mut writer = self.lake.writer(layout)?;
            while let Some(part) = next() {
                writer = read(layout, (session, part), progress, writer, |writer, rows| writer.write(rows)).await?;
            }
            Ok::<_, Failure>(self.lake.run(|lake| lake.finish(writer)).await?)
        };
        Ok(try_join_all(sessions.iter().map(|session| lane(session))).await?.concat())
    }
}
