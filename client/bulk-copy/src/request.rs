//! The two ends of a copy, from what the user has typed to a source and a destination that are open.

use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Target;
use pgcdc_error::Result;
use pgcdc_pgcopy::default_jobs;
use pgcdc_tabular::error::refusal;
use pgcdc_tabular::pipeline::wait;
use pgcdc_tabular::store::Place;

use crate::csv::{CsvFile, CsvFiles};
use crate::destination::Destination;
use crate::options::{Format, Options};
use crate::parquet::{ParquetFile, ParquetFiles};
use crate::postgres::{Query, Relation, Table};
use crate::source::Source;
use crate::{delta, files};

/// A copy whose arguments go together. Nothing has been opened yet.
pub struct Request {
    pub(super) options: Options,
    from: End,
    to: End,
    pub(super) rejects: Option<Place>,
    /// The database whose `copy_history` is to have it.
    pub(super) history: Option<Target>,
}

enum End {
    Database(Box<Target>),
    Files(Place),
}

impl End {
    /// A bare word is a database's name only beside the name of a table.
    fn parse(text: &str, has_table: bool, options: &Options) -> Result<Self> {
        let keyword = text.split_once('=').map_or("", |(keyword, _)| keyword.trim());
        let is_path = text.contains('/') && !text.contains('=') || Format::of(text).is_some() && keyword.is_empty();
        if text.starts_with("postgres") && text.contains("://") || Target::is_keyword(keyword) || has_table && !is_path
        {
            return Ok(Self::Database(Target::parse(text)?.into()));
        }
        Place::parse(text, options.cloud_identity).map(Self::Files)
    }
}

impl Request {
    /// `history` is the argument of `-d`. An error is one of usage.
    pub fn new(options: Options, history: Option<&str>) -> Result<Self> {
        let has_relation = options.table.is_some() || options.query.is_some();
        let (from, to) = (
            End::parse(&options.from, has_relation, &options)?,
            End::parse(&options.to, options.into.is_some(), &options)?,
        );
        let rejects = options.rejects.as_ref().map(|name| Place::parse(name, options.cloud_identity)).transpose()?;
        let is_rejects =
            |end: &End| matches!((end, &rejects), (End::Files(place), Some(rejects)) if place.is_same(rejects));
        let (problem, hint) = match (&from, &to) {
            (End::Database(_), _) if !has_relation => {
                ("the source is a database", "Say what to read with --table or --query.")
            }
            (End::Files(_), _) if has_relation => {
                ("the source is not a database", "Leave out --table and --query. --where chooses rows.")
            }
            (_, End::Files(_)) if options.into.is_some() => ("the destination is not a database", "Leave out --into."),
            (_, End::Database(_)) if options.to_format.is_some() => {
                ("the destination is a database", "Leave out --to-format.")
            }
            (_, End::Database(_)) if default_table(&options).is_none() => {
                ("the table to write has no name", "Give one with --into.")
            }
            _ if is_rejects(&from) || is_rejects(&to) => {
                ("--rejects names the source or the destination", "Give it a file of its own.")
            }
            _ => return Ok(Self { from, to, rejects, history: history.map(Target::parse).transpose()?, options }),
        };
        Err(refusal(problem, hint))
    }

    pub(super) fn jobs(&self) -> usize {
        self.options.jobs.map_or_else(default_jobs, Into::into)
    }

    /// The source and the destination for people to read, with no secret.
    pub(super) fn names(&self) -> (String, String) {
        let name = |end: &End, table: Option<String>| match end {
            End::Database(target) => format!("{} in {target}", table.as_deref().unwrap_or("a query")),
            End::Files(place) => place.to_string(),
        };
        (name(&self.from, self.options.table.clone()), name(&self.to, default_table(&self.options)))
    }

    pub(super) fn open_source(&self, jobs: usize) -> Result<Box<dyn Source>> {
        let options = &self.options;
        let place = match &self.from {
            End::Files(place) => place,
            End::Database(target) => {
                let relation = options
                    .table
                    .as_deref()
                    .map_or(Relation::Query(options.query.as_deref().unwrap_or_default()), Relation::Table);
                let query = wait(Query::open(target, relation, options.filter.as_deref()));
                return Ok(Box::new(query.map_err(|error| error.context("source"))?));
            }
        };
        Ok(match files::list(place, options.from_format)? {
            (Format::Csv, files) => Box::new(CsvFiles::open(place.to_string(), files, options.csv(), jobs)?),
            (Format::Parquet, files) => Box::new(ParquetFiles::open(place.to_string(), files, jobs)?),
            (Format::Delta, _) => delta::open(place.clone())?,
        })
    }

    pub(super) fn open_destination(&self) -> Result<Box<dyn Destination>> {
        let options = &self.options;
        let place = match &self.to {
            End::Files(place) => place.clone(),
            End::Database(target) => {
                let table = wait(Table::open(
                    target,
                    &default_table(options).unwrap_or_default(),
                    options.mode,
                    self.rejects.is_some(),
                ));
                return Ok(Box::new(table.map_err(|error| error.context("destination"))?));
            }
        };
        let name = without_signature(&options.to);
        let is_folder = place.stamp()?.is_none() && (name.ends_with('/') || place.is_folder()?);
        let is_delta = is_folder && place.child("_delta_log")?.has_files()?;
        Ok(match options.to_format.or(is_delta.then_some(Format::Delta)).or(Format::of(name)) {
            Some(Format::Delta) => Box::new(delta::DeltaTable::open(place, options.mode)?),
            Some(_) if is_folder => {
                return Err(refusal(format!("{place} is a folder"), "Name a file in it, or give --to-format delta."));
            }
            Some(Format::Csv) => Box::new(CsvFile::open(place, options.mode, options.csv())?),
            Some(Format::Parquet) => Box::new(ParquetFile::open(place, options.mode)?),
            None => {
                let hint = "Give --to-format csv, parquet or delta. A database is given as a URL or as keywords: \
                            \"dbname=shop\".";
                return Err(refusal(format!("the name of {place} does not tell its format"), hint));
            }
        })
    }
}

/// As SQL spells it: `--into`, or the source table's name, or that of its file or folder.
fn default_table(options: &Options) -> Option<String> {
    if let Some(name) = options.into.as_ref().or(options.table.as_ref()) {
        return Some(name.clone());
    }
    let path = without_signature(&options.from);
    let stem = path.trim_end_matches('/').rsplit('/').next()?.trim_end_matches(".gz");
    let stem = if Format::of(stem).is_some() { stem.rsplit_once('.')?.0 } else { stem };
    let is_name =
        options.query.is_none() && !stem.is_empty() && !stem.contains(['*', '?', '[']) && !stem.starts_with('.');
    is_name.then(|| Quoted::new(&stem.to_lowercase()).to_string())
}

/// An Azure address may end in one. Elsewhere a question mark is part of a name or a glob.
fn without_signature(address: &str) -> &str {
    address.split_once('?').filter(|_| address.starts_with("https://")).map_or(address, |(path, _)| path)
}
