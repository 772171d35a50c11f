//! A table or a query as a source.

use std::iter;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::{ArrayRef, StringBuilder};
use futures_util::TryStreamExt;
use memchr::memchr2_iter;
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::{STREAMING, Session, Target};
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_pgcopy::relay::{self, Chunk, Format, Inlet};
use pgcdc_pgcopy::{Engine, Extent, Progress, READING, Step, followers};
use pgcdc_tabular::column::Column;
use pgcdc_tabular::error::{Could, refusal};
use pgcdc_tabular::pipeline::wait;

use super::catalog::{self, Named, USERS_MONEY, USERS_SETTINGS};
use crate::batch::{Batch, Origin};
use crate::source::{Database, Part, Parts, Source};

/// What to read, as the user spelt it.
pub enum Relation<'r> {
    Table(&'r str),
    Query(&'r str),
}

/// It has a transaction open, whose snapshot all its rows are of.
pub struct Query {
    pub name: String,
    target: Target,
    columns: Vec<Column>,
    /// What follows FROM, up to the end of a WHERE clause.
    rows: String,
    /// Or why it is not known.
    extent: std::result::Result<Extent, &'static str>,
    lock: String,
    settings: String,
    backend: i32,
    /// Those that are not reading a part.
    sessions: Mutex<Vec<Session>>,
}

impl Query {
    pub async fn open(target: &Target, relation: Relation<'_>, filter: Option<&str>) -> Result<Self> {
        let session = Session::connect(target, &[]).await?;
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        session.begin_with(begin).await?;
        let (name, from, columns, extent, lock) = match relation {
            Relation::Query(query) => {
                let from =
                    format!("({}\n) source", query.trim_end_matches(|last: char| last == ';' || last.is_whitespace()));
                let columns = catalog::describe(&session, &format!("SELECT * FROM {from}"), USERS_SETTINGS).await?;
                (
                    "the query".into(),
                    from,
                    columns,
                    Err("a query cannot be read in parts, as --table with --where can"),
                    String::new(),
                )
            }
            Relation::Table(name) => {
                let table = Named::find(&session, name).await?;
                let missing = || {
                    Error::new(&SqlState::UNDEFINED_TABLE, format!("there is no table {}", table.shown()))
                        .hint("Check --table.")
                };
                // The snapshot must be younger than the lock, or a table that was rewritten in between would seem
                // empty.
                let may_lock = table.may_read_all && matches!(table.kind, Some('r' | 'p' | 'v'));
                let lock =
                    if may_lock { format!("LOCK {} IN ACCESS SHARE MODE", table.quoted()) } else { String::new() };
                session
                    .begin_with(&format!(
                        "COMMIT; {begin}; SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0; {lock}"
                    ))
                    .await?;
                let oid = Named::find(&session, table.quoted().as_str()).await?.oid.ok_or_else(missing)?;
                let extent = Extent::of(&session, &[oid], false).await?.pop().filter(|_| table.may_read_all);
                let extent = extent.ok_or("reading in parts needs SELECT on the whole table");
                (table.shown(), table.quoted().to_string(), catalog::columns(&session, oid).await?, extent, lock)
            }
        };
        let mut settings = String::new();
        if filter.is_some() || matches!(relation, Relation::Query(_)) {
            // An expression on money needs the currency's own decimals, but a column of it must be printed our way.
            if let Some(Column { name, .. }) = columns.iter().find(|column| column.currency().is_some()) {
                let message = format!("column {name:?} is money with other than two decimals");
                return Err(refusal(message, "Cast it to numeric in --query, or copy the whole table."));
            }
            let needs_currency = catalog::currency(&session).await?.is_some();
            settings = format!("{USERS_SETTINGS}; {}", if needs_currency { USERS_MONEY } else { "" });
        } else if session.try_to(&format!("EXPLAIN SELECT FROM {from}")).await?.is_err() {
            // The planner reads the functions of the table's indexes, which may name others without their schema.
            settings = "SET LOCAL search_path TO DEFAULT".into();
        }
        session.run(&format!("{STREAMING}; {}; {settings}", if extent.is_ok() { READING } else { "" })).await?;
        let rows = format!("{from} WHERE ({}\n)", filter.unwrap_or("true"));
        session.prepare(&format!("SELECT FROM {rows}")).await?;
        let backend = session.open_transaction().map_or(0, |open| open.backend);
        Ok(Self {
            name,
            target: target.clone(),
            columns,
            rows,
            extent,
            lock,
            settings,
            backend,
            sessions: Mutex::new(vec![session]),
        })
    }

    /// Whether it may come to read a table that it has not locked yet, as through a function.
    pub(super) fn may_read_more(&self) -> bool {
        self.extent.is_err() || !self.settings.is_empty()
    }

    pub(super) fn sessions(&self) -> MutexGuard<'_, Vec<Session>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A query in parentheses for each part, with these columns. It opens the sessions that are to read them.
    pub(super) fn split(&self, engine: Engine, columns: impl Iterator<Item = usize>) -> Result<Vec<String>> {
        let mut ranges = vec![None];
        if let (Engine::Fast { jobs }, Ok(extent)) = (engine, &self.extent) {
            ranges = extent.ranges(extent.bytes, jobs);
            let mut sessions = self.sessions();
            let opening = |import: &str| {
                let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
                format!("{begin}; {import}; SET LOCAL ROLE NONE; SET LOCAL lock_timeout = '100ms'; {}", self.lock)
            };
            let more =
                wait(followers(&sessions[0], &self.target, jobs.min(ranges.len()) - 1, opening, &self.settings))?;
            sessions.extend(more);
        }
        let columns = list(columns.map(|place| Quoted::new(&self.columns[place].name)));
        let part = |range: Option<String>| {
            format!("(SELECT {columns} FROM {} AND {})", self.rows, range.as_deref().unwrap_or("true"))
        };
        Ok(ranges.into_iter().map(part).collect())
    }

    /// `counts` has the number of rows of each part that has been read.
    fn part<'s>(
        &'s self,
        (number, query): (usize, String),
        counts: Arc<[AtomicU64]>,
        wanted: &'s [bool],
        progress: &'s Progress,
    ) -> Result<Part<'s>> {
        let failed = |error: Error| error.context(format_args!("could not read {}", self.name));
        let mut session = self.sessions().pop();
        let reader = session.as_ref().ok_or("no connection is free").could("read", &self.name)?;
        let mut chunks = Box::pin(wait(relay::read(reader, &query, Format::Text, progress)).map_err(failed)?);
        let before = counts.clone();
        let rows_before = Box::new(move || before[..number].iter().map(|count| count.load(Relaxed)).sum());
        let origin = Arc::new(Origin { name: self.name.clone(), rows_before: Some(rows_before), ..Origin::default() });
        let mut next = move || {
            let Some(chunk) = wait(chunks.try_next()).map_err(failed)? else {
                self.sessions().extend(session.take());
                return Ok(None);
            };
            let done = counts[number].fetch_add(chunk.rows, Relaxed);
            let (columns, places) =
                (unpack(&chunk, wanted).could("read", &self.name)?, (done + 1..=done + chunk.rows).collect());
            Ok(Some(Batch { origin: origin.clone(), columns, places, records: None, bad_rows: Vec::new() }))
        };
        Ok(Part { batches: Box::new(iter::from_fn(move || next().transpose()).fuse()), row_group: None })
    }
}

/// COPY's text, which has the `wanted` columns, as arrays.
fn unpack(chunk: &Chunk, wanted: &[bool]) -> std::result::Result<Vec<Option<ArrayRef>>, std::str::Utf8Error> {
    let (text, width) = (str::from_utf8(&chunk.bytes)?, wanted.iter().filter(|&&is_wanted| is_wanted).count());
    let mut builders: Vec<_> =
        (0..width).map(|_| StringBuilder::with_capacity(chunk.rows as usize, text.len() / width)).collect();
    let mut start = 0;
    for (end, column) in memchr2_iter(b'\t', b'\n', text.as_bytes()).zip((0..width).cycle()) {
        match &text[start..end] {
            "\\N" => builders[column].append_null(),
            field if field.contains('\\') => builders[column].append_value(unescaped(field)),
            field => builders[column].append_value(field),
        }
        start = end + 1;
    }
    let mut arrays = builders.into_iter().map(|mut builder| Arc::new(builder.finish()) as ArrayRef);
    Ok(wanted.iter().map(|&is_wanted| if is_wanted { arrays.next() } else { None }).collect())
}

fn unescaped(field: &str) -> String {
    let (mut text, mut letters) = (String::with_capacity(field.len()), field.chars());
    while let Some(letter) = letters.next() {
        text.push(match if letter == '\\' { letters.next() } else { None } {
            Some('b') => '\x08',
            Some('f') => '\x0c',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('v') => '\x0b',
            escaped => escaped.unwrap_or(letter),
        });
    }
    text
}

impl Source for Query {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn step(&self) -> Step {
        self.extent.as_ref().map_or_else(
            |obstacle| Step::slow(format!("read {}", self.name), obstacle),
            |extent| extent.step(&self.name),
        )
    }

    fn size(&self) -> Option<u64> {
        self.extent.as_ref().ok().map(|extent| extent.bytes)
    }

    fn parts<'s>(&'s self, engine: Engine, wanted: &'s [bool], progress: &'s Progress) -> Result<Parts<'s>> {
        let queries = self.split(engine, (0..wanted.len()).filter(|&place| wanted[place]))?;
        let counts: Arc<[_]> = queries.iter().map(|_| AtomicU64::new(0)).collect();
        let parts = queries.into_iter().enumerate().map(move |part| self.part(part, counts.clone(), wanted, progress));
        Ok(Parts { parts: Box::new(parts), most_jobs: self.sessions().len() })
    }

    fn as_database(&self) -> Option<&dyn Database> {
        Some(self)
    }
}

impl Database for Query {
    fn reader(&self) -> (i32, bool) {
        (self.backend, self.may_read_more())
    }

    fn relay(
        &self,
        engine: Engine,
        columns: &[usize],
        writer: (&Session, &Inlet),
        progress: &Progress,
    ) -> Result<(u64, u64)> {
        let (parts, sessions) = (self.split(engine, columns.iter().copied())?, self.sessions());
        wait(relay::relay(&sessions.iter().collect::<Vec<_>>(), &parts, writer, progress))
    }
}

impl Drop for Query {
    /// Spares the server's log a complaint.
    fn drop(&mut self) {
        for session in std::mem::take(&mut *self.sessions()) {
            let _ = wait(async { tokio::time::timeout(std::time::Duration::from_millis(200), session.close()).await });
        }
    }
}
