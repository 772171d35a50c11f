//! `pgcdc validate` for Delta tables.
//!
//! # Why it finds no false difference
//!
//! It reads the journal's last entry, and then takes a snapshot of the publisher. The queued transactions that this
//! snapshot sees become updates, as for an entry that is never written. Each table is opened as that last entry left it,
//! and the files that it would have after the updates are compared with the snapshot. An agent goes on meanwhile.
//!
//! Each side's rows are summed into buckets by their identity. Only those of buckets that differ are read again, and named.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use arrow::array::RecordBatch;
use pg_cdc_protocol::documents::{Article, ArticleReport, Event, Note, SnapshotInfo};
use pgcdc_connection::Session;
use pgcdc_delivery::validation::{Difference, NAMED, Outcome, Report, paused};
use pgcdc_delivery::{Blocker, Delivery, Sink, Source};
use pgcdc_error::retry::despite_races;
use pgcdc_error::{Error, Result, Retry, SqlState, changes_missing};
use pgcdc_pgcopy::Progress;
use pgcdc_tabular::error::Could;
use pgcdc_tabular::value::Type;
use pgcdc_tabular::value::arrow::cells;

use crate::files::Reader;
use crate::lake::Lake;
use crate::layout::Layout;
use crate::lookup::converter;
use crate::sink::DeltaSink;
use crate::snapshot::{self, Failure};
use crate::table::{Revised, Table};

const BUCKETS: usize = 1 << 14;

/// No more rows of a side than about this are told apart. A further bucket that differs counts as one row.
const LOOKED_AT: u64 = 300_000;

/// Compares every article of a subscription. With `repairs`, those that differ are copied again.
pub async fn run(mut delivery: Delivery<DeltaSink>, repairs: bool) -> Result<Report> {
    delivery.uses_lulls = false;
    let mut sink = delivery.connect().await?;
    if sink.position().await?.is_none() {
        let message =
            format!("{} does not have the snapshot of subscription {:?}", sink.lake.shown(), sink.subscription().name);
        let hint = "Check the subscriber's address. If it is right, run pgcdc agent first.";
        return Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
    }
    let mut compare = async || {
        despite_races(async || {
            delivery.catch_up().await.map_err(|error| error.retry_as(Retry::Never))?;
            // An agent may have had the queue cleaned up meanwhile.
            let codes = [SqlState::LOCK_NOT_AVAILABLE, changes_missing()];
            attempt(&mut delivery)
                .await
                .map_err(|error| codes.iter().fold(error, |it, code| it.retry_if(code, Retry::Soon)))
        })
        .await
    };
    let (first, differing) = compare().await?;
    if !repairs || first.is_equal {
        return Ok(first);
    }
    for article in &differing {
        sink.publisher.request_copy(article).await?;
    }
    let (mut report, _) = compare().await?;
    for found in first.tables.into_iter().filter(|table| table.differences > 0) {
        if let Some(now) = report.tables.iter_mut().find(|now| now.table == found.table && now.differences == 0) {
            *now = Outcome { is_repaired: true, ..found };
        }
    }
    Ok(report)
}

/// With the articles that differ.
async fn attempt(delivery: &mut Delivery<DeltaSink>) -> Result<(Report, Vec<Article>)> {
    let mut sink = delivery.connect().await?;
    let publisher = &*sink.publisher.clone();
    let subscription = publisher.subscription();
    let restart = |reason| if subscription.is_paused { paused() } else { Error::restart(reason) };
    let (position, completion) =
        sink.read_journal().await?.ok_or_else(|| restart("the subscription was reinitialized"))?;
    let paths: Vec<_> = sink.articles().live().map(|(id, definition)| (id, crate::layout::path(definition))).collect();
    let entry = sink.last.as_ref().map(|last| last.number);
    // All are opened before any is rewound, or the later ones would be ever further ahead.
    let open = move |lake: &Lake| {
        let latest = paths.iter().map(|(id, path)| Ok((*id, lake.table(path)?))).collect::<Result<Vec<_>>>()?;
        latest.into_iter().map(|(id, table)| Ok((id, Arc::new(table.rewind(entry)?)))).collect()
    };
    let lake = Arc::clone(&sink.lake);
    let opened = async {
        completion.await?;
        lake.run(open).await
    };

    let (state, lsn) = (publisher.state(position.applied_lsn).await?, position.applied_lsn);
    position.check_against(&state, subscription)?;
    let mut stream = delivery.stream(publisher, &mut sink, position, state);
    let caught_up = async {
        let snapshot = publisher.open_snapshot(None).await?.map_err(Blocker::into_error)?;
        let SnapshotInfo { meeting, articles } = snapshot.as_ref();
        if !meeting.sees_up_to(lsn) {
            return Err(restart("the subscriber has a commit that is not yet visible on the publisher"));
        } else if articles.iter().any(|it| !is_current(stream.sink(), it)) {
            return Err(restart("a table has been altered"));
        } else if stream.catch_up_to(meeting.visibility.clone()).await? > 0 && subscription.is_paused {
            return Err(paused());
        }
        Ok(snapshot)
    };
    // The queue does not wait for the tables to open, since it is cleaned up as an agent goes on.
    let (snapshot, tables): (_, BTreeMap<_, _>) = tokio::try_join!(caught_up, opened)?;
    let articles = &snapshot.as_ref().articles;
    stream.sink().spill().await?;

    let order: Vec<_> = articles.iter().map(|article| article.id).collect();
    let (readers, mut outcomes) = (snapshot.readers(publisher, 1, &order).await?, Vec::new());
    for (article, table) in articles.iter().filter_map(|article| Some((article, tables.get(&article.id)?))) {
        let (session, part) = (readers.sessions()[0], snapshot.part(article, None)?);
        readers.reach(session, article.id, false).await?;
        outcomes.push(compare(stream.sink(), article, table, (session, &part)).await?);
    }
    readers.end().await?;
    let articles = snapshot.confirm(publisher).await?.articles;

    let report = Report::new(subscription, lsn, outcomes);
    let reports = articles.iter().zip(&report.tables).map(|(article, table)| ArticleReport {
        id: article.id,
        differences: Some(table.differences),
        ..ArticleReport::default()
    });
    stream.report_comparison(Note::new(Event::Validate, report.summary(), Some(lsn)), reports).await?;
    let differing = articles.iter().zip(&report.tables).filter(|(_, table)| table.differences > 0);
    let differing = differing.map(|(article, _)| article.clone()).collect();
    Ok((report, differing))
}

fn is_current(sink: &DeltaSink, article: &Article) -> bool {
    sink.articles().version(article.id) == Some(article.version) && sink.articles().definition(article.id).is_some()
}

async fn compare(
    sink: &mut DeltaSink,
    article: &Article,
    table: &Arc<Table>,
    part: (&Session, &str),
) -> Result<Outcome> {
    let (layout, own) = (sink.layout(article.id)?, Arc::clone(table));
    let update = sink.pending.remove(&layout.path).map(|pending| pending.update);
    let files: Arc<Vec<Revised>> = Arc::new(
        sink.lake
            .run(move |lake| match update {
                Some(update) => own.revise(&update, &lake.journal.folder),
                None => Ok(own.files.iter().map(|file| (file.clone(), None)).collect()),
            })
            .await?,
    );

    let keys = RandomState::new();
    let read_both = async |named: HashSet<usize>| {
        let side = || Side {
            layout: Arc::clone(&layout),
            keys: keys.clone(),
            sums: vec![(0, 0); BUCKETS],
            named: named.clone(),
            rows: BTreeMap::new(),
        };
        let (mut theirs, table, files) = (side(), Arc::clone(table), Arc::clone(&files));
        let theirs = sink.lake.run(move |_| {
            let schema = theirs.layout.schema.clone();
            for (file, revised) in files.iter() {
                let deleted = revised.clone().map_or_else(|| table.deleted_in(file), Ok)?;
                Reader::open(table.place_of(file)?)?.read_all(&deleted, &schema, |rows| theirs.add(rows))?;
            }
            Ok(theirs)
        });
        let ours = async {
            snapshot::read(&layout, part, &Progress::default(), side(), Side::add).await.map_err(
                |failure| match failure {
                    Failure::Misfit(misfit) => sink.stop(&layout, misfit),
                    Failure::Other(error) => error,
                },
            )
        };
        tokio::try_join!(ours, theirs)
    };

    let (ours, theirs) = read_both(HashSet::new()).await?;
    let mut differing = (0..BUCKETS).filter(|&bucket| ours.sums[bucket] != theirs.sums[bucket]).peekable();
    let (mut named, mut rows) = (HashSet::new(), 0);
    while let Some(bucket) = differing.next_if(|_| rows < LOOKED_AT) {
        rows += ours.sums[bucket].0.max(theirs.sums[bucket].0);
        named.insert(bucket);
    }
    let mut outcome = Outcome {
        table: layout.name.clone(),
        rows: ours.sums.iter().map(|sum| sum.0).sum(),
        subscriber_rows: theirs.sums.iter().map(|sum| sum.0).sum(),
        differences: differing.count() as u64,
        ..Outcome::default()
    };
    if named.is_empty() {
        return Ok(outcome);
    }
    let (ours, mut theirs) = read_both(named).await?;
    let pairs: Vec<_> = ours.rows.into_iter().map(|(key, ours)| (Some(ours), theirs.rows.remove(&key))).collect();
    for pair in pairs.into_iter().chain(theirs.rows.into_values().map(|theirs| (None, Some(theirs)))) {
        let (key, kind) = match pair {
            (Some((key, ours)), Some((_, theirs))) if ours != theirs => (key, "changed"),
            (Some((key, _)), None) => (key, "missing"),
            (None, Some((key, _))) => (key, "extra"),
            _ => continue,
        };
        outcome.differences += 1;
        outcome.differing_rows.extend((outcome.differing_rows.len() < NAMED).then_some(Difference { key, kind }));
    }
    Ok(outcome)
}

/// A number of rows, and the sum of their hashes.
type Sum = (u64, u64);

/// The rows of the publisher, or of the subscriber.
struct Side {
    layout: Arc<Layout>,
    /// They are new for each comparison, so no rows can be made to collide.
    keys: RandomState,
    sums: Vec<Sum>,
    /// The buckets whose rows are kept apart.
    named: HashSet<usize>,
    /// By the hash of their identity, with its text.
    rows: BTreeMap<u64, (String, Sum)>,
}

impl Side {
    fn add(&mut self, rows: RecordBatch) -> Result<()> {
        let identities = rows.project(&self.layout.shape.identity).could("compare", "rows")?;
        let hashes = |rows: &RecordBatch| -> Result<Vec<u64>> {
            let rows =
                converter(&rows.schema(), usize::MAX)?.convert_columns(rows.columns()).could("compare", "rows")?;
            Ok(rows.iter().map(|row| self.keys.hash_one(row)).collect())
        };
        let columns = identities.columns().iter().map(|column| cells(column, &Type::TEXT));
        let columns = columns.collect::<Result<Vec<_>, _>>().could("compare", "rows")?;
        for (row, (identity, hash)) in hashes(&identities)?.into_iter().zip(hashes(&rows)?).enumerate() {
            let (add, bucket) =
                (|sum: &mut Sum| *sum = (sum.0 + 1, sum.1.wrapping_add(hash)), identity as usize % BUCKETS);
            add(&mut self.sums[bucket]);
            if self.named.contains(&bucket) {
                let new = || (self.layout.show(columns.iter().map(|cells| cells(row).to_string())), (0, 0));
                add(&mut self.rows.entry(identity).or_insert_with(new).1);
            }
        }
        Ok(())
    }
}
