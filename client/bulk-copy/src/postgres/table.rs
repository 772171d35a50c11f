//! A table as a destination. One transaction makes or empties it and gives it its rows, so it gets all or none.

use pg_cdc_protocol::documents::Mode;
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::type_name::holds;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Result, SqlState, printable};
use pgcdc_pgcopy::relay::{Format, Inlet};
use pgcdc_pgcopy::{Engine, Step};
use pgcdc_tabular::column::{Column, Role};
use pgcdc_tabular::error::{exists, refusal};
use pgcdc_tabular::pipeline::wait;
use pgcdc_tabular::value::{Limit, Type};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tracing::warn;

use super::catalog::{self, BUILT_INS_FIRST, Named, OUR_SETTINGS, USERS_SETTINGS};
use super::encode::format_for;
use super::stream::Stream;
use crate::destination::Destination;
use crate::job::Job;
use crate::source::Source;
use crate::steps::{Output, Steps};

const LONGEST_NAME: usize = 63;

const TRAITS: &str = "
    WITH tree(relid) AS (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid)),
         referrers AS (SELECT conrelid FROM pg_constraint WHERE confrelid IN (TABLE tree))
    SELECT json_build_object(
        'needs_one_statement',
            EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1::oid AND tgtype & 5 = 4 AND tgenabled IN ('O', 'A'))
            OR EXISTS (SELECT FROM referrers
                       WHERE conrelid IN (TABLE tree UNION SELECT relid FROM pg_partition_ancestors($1::oid))),
        'referrer', (SELECT min(conrelid::regclass::text) FROM referrers WHERE conrelid NOT IN (TABLE tree)))";

/// Whether backend `$1` is in this database, and has locked table `$2` or, if `$3`, may yet.
const IS_READ: &str = "
    SELECT pg_catalog.to_json(
        EXISTS (SELECT FROM pg_catalog.pg_stat_activity
                WHERE pid = $1::integer AND datname = pg_catalog.current_database())
        AND ($3::boolean OR EXISTS (SELECT FROM pg_catalog.pg_locks WHERE pid = $1::integer AND (
            relation = $2::regclass OR relation IN (SELECT relid FROM pg_catalog.pg_partition_tree($2::regclass))))))";

const IS_IN_UTC: &str = "
    SELECT pg_catalog.to_json(pg_catalog.texticregexeq(pg_catalog.current_setting('TimeZone'),
                                                       '^(Etc/)?(UTC|UCT|GMT|Universal|Zulu)$'::pg_catalog.text))";

pub struct Table {
    session: Session,
    table: Named,
    mode: Mode,
    may_reject: bool,
    is_in_utc: bool,
    /// `None` where it is to be made.
    columns: Option<Vec<Column>>,
    traits: Traits,
}

#[derive(Default, Deserialize)]
struct Traits {
    needs_one_statement: bool,
    /// Another table that has a foreign key to it.
    referrer: Option<String>,
}

impl Table {
    pub async fn open(target: &Target, name: &str, mode: Mode, may_reject: bool) -> Result<Self> {
        let session = Session::connect(target, &[]).await?;
        session.begin().await?;
        let table = Named::find(&session, name).await?;
        let (mut columns, mut traits) = (None, Traits::default());
        match table.kind {
            None => check_length(&table.name, "--into")?,
            Some(_) if mode == Mode::Create => return Err(exists(format_args!("table {}", table.shown()))),
            Some('r' | 'p') => {
                // From here on nobody can narrow a column's type, which would round its values.
                session.run(&format!("LOCK ONLY {} IN ROW EXCLUSIVE MODE", table.quoted())).await?;
                let oid = Named::find(&session, table.quoted().as_str()).await?.oid.unwrap_or_default();
                (columns, traits) =
                    (Some(catalog::columns(&session, oid).await?), session.read(TRAITS, &[&oid.to_string()]).await?);
            }
            Some(_) => return Err(refusal(format!("{} is not a table", table.shown()), "Name one with --into.")),
        }
        if let (Mode::Replace, Some(referrer)) = (mode, &traits.referrer) {
            let message =
                format!("the rows of {} cannot be replaced, since table {referrer} refers to them", table.shown());
            return Err(refusal(message, "Drop that foreign key first, or use --mode append."));
        }
        session.run(USERS_SETTINGS).await?;
        let is_in_utc = session.read(IS_IN_UTC, &[]).await?;
        session.run(BUILT_INS_FIRST).await?;
        Ok(Self { session, table, mode, may_reject, is_in_utc, columns, traits })
    }

    pub fn shown(&self) -> String {
        self.table.shown()
    }

    /// A name from a file goes into our SQL only if the server takes all of it for one type.
    async fn has_type(&self, name: &str) -> Result<bool> {
        let query = format!("SELECT {}::pg_catalog.regtype", escape_literal(name));
        let is_plain = name.starts_with(|first: char| first.is_alphabetic() || "_\"".contains(first))
            && !["--", "/*", "\0"].iter().any(|odd| name.contains(odd));
        Ok(is_plain && self.session.try_to(&query).await?.is_ok())
    }

    /// Only the server knows what a domain is over, or a composite made of.
    async fn kind_of(&self, declared: &str) -> Result<(Type, Option<Limit>)> {
        if !catalog::may_have_limit(declared) {
            return Ok((Type::named(declared), None));
        }
        let settings = format!("{USERS_SETTINGS}; {BUILT_INS_FIRST}");
        let described = catalog::describe(&self.session, &format!("SELECT NULL::{declared}"), &settings).await?.pop();
        self.session.run(&settings).await?;
        Ok(described.map_or((Type::Other, None), |column| (column.kind, column.limit)))
    }

    /// The format in which the source's rows can be passed on unparsed, if no value could change on the way.
    fn relay_format(&self, source: &dyn Source, steps: &Steps) -> Option<Format> {
        source.as_database().filter(|_| !self.may_reject)?;
        fn types<'s>(steps: &'s Steps, output: &'s Output) -> Option<(&'s str, &'s str)> {
            let (from, into) = (steps.source_of(output).filter(|_| !output.is_cast)?, &output.target);
            let (old, new) = (from.declared.as_deref()?, into.declared.as_deref()?);
            // A type of that name may be another on each server. A limit that the source shares is gone by now.
            (if old == new { from.kind == into.kind && into.limit.is_none() } else { holds(new, old) })
                .then_some((old, new))
        }
        Some(Format::between(
            steps.outputs.iter().map(|output| types(steps, output)).collect::<Option<Vec<_>>>()?.into_iter(),
        ))
    }

    /// Makes or empties the table. It returns whether that lets rows be written frozen.
    async fn prepare(&self, job: &Job<'_>) -> Result<bool> {
        let (session, name) = (&self.session, self.table.quoted());
        if self.columns.is_none() {
            let declaration = |column: &Column| {
                let not_null = if column.is_nullable { "" } else { " NOT NULL" };
                format!("{} {}{not_null}", Quoted::new(&column.name), column.declared.as_deref().unwrap_or("text"))
            };
            return session
                .run(&format!("CREATE TABLE {name} ({})", list(job.steps.targets().map(declaration))))
                .await
                .map(|()| true);
        } else if self.mode == Mode::Append {
            return Ok(false);
        }
        // TRUNCATE would wait for ever for our own source, if that reads this table.
        let (reader, may_read_more) = job.source.as_database().map_or((0, false), |database| database.reader());
        session.run(OUR_SETTINGS).await?;
        let is_source: bool =
            session.read(IS_READ, &[&reader.to_string(), name.as_str(), &may_read_more.to_string()]).await?;
        session.run(USERS_SETTINGS).await?;
        let is_plain = self.table.kind == Some('r');
        let rows = format!("{}{name}", if is_plain { "ONLY " } else { "" });
        let empty = if is_source {
            format!("LOCK {rows} IN EXCLUSIVE MODE; DELETE FROM {rows}")
        } else {
            format!("TRUNCATE {rows}")
        };
        session.run(&empty).await.map(|()| is_plain && !is_source)
    }

    /// A new table gets its source's primary key, if it has all of its columns.
    async fn complete(&self, job: &Job<'_>) -> Result<()> {
        let key = |column: &Column| {
            if let Role::Key(place) = column.role { Some((place, column.name.clone())) } else { None }
        };
        let mut columns: Vec<_> = job.steps.targets().filter_map(key).collect();
        columns.sort();
        if self.columns.is_none()
            && !columns.is_empty()
            && columns.len() == job.source.columns().iter().filter_map(key).count()
        {
            let columns = list(columns.iter().map(|(_, name)| Quoted::new(name)));
            self.session.run(&format!("ALTER TABLE {} ADD PRIMARY KEY ({columns})", self.table.quoted())).await?;
        }
        self.session.run("SET CONSTRAINTS ALL IMMEDIATE").await
    }
}

fn check_length(name: &str, flag: &str) -> Result<()> {
    let message = || format!("the name {name:?} is longer than PostgreSQL's {LONGEST_NAME} bytes");
    (name.len() <= LONGEST_NAME)
        .then_some(())
        .ok_or_else(|| refusal(message(), format!("Give a shorter one with {flag}.")))
}

impl Destination for Table {
    fn columns(&self) -> Option<&[Column]> {
        self.columns.as_deref()
    }

    fn has_defaults(&self) -> bool {
        true
    }

    fn has_local_time(&self) -> bool {
        !self.is_in_utc
    }

    fn check(&self, steps: &Steps) -> Result<()> {
        for output in steps.outputs.iter().filter(|output| !output.is_cast) {
            let (Some(Column { name, kind, .. }), target) = (steps.source_of(output), &output.target) else { continue };
            let (problem, hint) = match (kind.element(), target.kind.element()) {
                (Type::Instant(_), Type::Timestamp(_) | Type::Date) if !self.is_in_utc => (
                    "has a time zone that the destination's lacks, so it could be stored in UTC or in local time",
                    "--cast COLUMN=timestamp stores it in UTC. For local time, convert it with --query.",
                ),
                (number, _) if number.is_number() && target.limit.as_ref().is_some_and(Limit::is_interval) => (
                    "holds numbers with no unit, and the destination's is an interval",
                    "--cast COLUMN=text has them read in the interval's last unit, which by default is the second.",
                ),
                _ => continue,
            };
            return Err(refusal(format!("column {name:?} {problem}"), hint));
        }
        Ok(())
    }

    fn declare(&self, column: Column, is_cast: bool) -> Result<Column> {
        check_length(&column.name, "--rename")?;
        let declared = match column.declared {
            Some(declared) if wait(self.has_type(&declared))? => declared,
            Some(declared) if is_cast => {
                return Err(refusal(format!("the destination has no type {declared}"), "Check --cast."));
            }
            Some(declared) => {
                warn!(
                    "column {:?} is {}, since the destination has no type {}",
                    column.name,
                    column.kind,
                    printable(&declared)
                );
                column.kind.to_string()
            }
            None => column.kind.to_string(),
        };
        let (kind, limit) = wait(self.kind_of(&declared))?;
        Ok(Column { kind, limit, declared: Some(declared), stored: None, ..column })
    }

    fn step(&self, source: &dyn Source, steps: &Steps) -> Step {
        let how = match (self.relay_format(source, steps), format_for(&steps.outputs)) {
            (Some(Format::Binary), _) => "the types agree, so rows pass unparsed through a binary COPY",
            (Some(Format::Text), _) => "rows pass unparsed through a text COPY",
            (None, Format::Binary) => "parts are converted side by side, for a binary COPY",
            (None, Format::Text) => {
                "parts are converted side by side, for a text COPY, since only the server parses some type"
            }
        };
        Step::fast(format!("write {}", self.shown()), how)
    }

    fn load(self: Box<Self>, mut job: Job) -> Result<u64> {
        let (steps, is_fast) = (job.steps, job.engine != Engine::Standard);
        let is_frozen = wait(self.prepare(&job))? && !self.may_reject;
        wait(self.session.run(USERS_SETTINGS))?;
        let columns: Vec<_> = steps.targets().map(|column| Quoted::new(&column.name)).collect();
        let inlet = |format| {
            Inlet::new(&self.table.quoted(), columns.iter(), if is_fast { format } else { Format::Text }, is_frozen)
        };
        let (sent, taken) = match job.source.as_database().zip(self.relay_format(job.source, steps)) {
            Some((database, format)) => {
                let columns: Vec<_> = steps.outputs.iter().filter_map(|output| output.source).collect();
                database.relay(job.engine, &columns, (&self.session, &inlet(format)), job.progress)?
            }
            None => {
                let inlet = inlet(format_for(&steps.outputs));
                let needs_one_statement = self.traits.needs_one_statement;
                Stream { session: &self.session, inlet, table: &self.table.name, needs_one_statement }.load(&mut job)?
            }
        };
        if taken != sent {
            warn!("a trigger of {} let in {taken} of {sent} rows", printable(&self.shown()));
        }
        job.progress.end();
        wait(self.complete(&job))?;
        job.rejects.commit(sent)?;
        wait(self.session.commit()).map_err(|error| match error.is(&SqlState::CONNECTION_FAILURE) {
            true => error
                .hint("The commit was sent, and may have been made. Look at the table before you run the copy again."),
            false => error,
        })?;
        wait(self.session.close());
        Ok(taken)
    }
}
