//! A Delta table as a destination. Its files are written first, and become its rows with one commit to the log.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use arrow::array::StructArray;
use arrow::datatypes::{DataType, Field, TimeUnit};
use delta_kernel::committer::FileSystemCommitter;
use delta_kernel::engine::arrow_conversion::scalar::extract_primitive_scalar;
use delta_kernel::engine::arrow_conversion::{TryFromArrow, TryFromKernel};
use delta_kernel::schema::{StructField, StructType};
use delta_kernel::table_features::TableFeature;
use delta_kernel::transaction::create_table::create_table;
use delta_kernel::transaction::{BoundWriteContext, CommitResult, Transaction, UpdateTableOperation, WriteState};
use delta_kernel::{FileMeta, KernelResult, SnapshotRef};
use delta_kernel_default_engine::build_add_file_metadata;
use delta_kernel_default_engine::parquet::DataFileMetadata;
use parquet::file::writer::SerializedFileWriter;
use pg_cdc_protocol::documents::Mode;
use pgcdc_error::Result;
use pgcdc_pgcopy::Step;
use pgcdc_tabular::column::{Column, TYPES_KEY};
use pgcdc_tabular::delta::{Log, maps_columns, statistics};
use pgcdc_tabular::error::{Could, exists, refusal};
use pgcdc_tabular::store::{Output, Place};
use pgcdc_tabular::value::Type;
use pgcdc_tabular::value::arrow::list_of;
use url::Url;

use crate::destination::Destination;
use crate::job::Job;
use crate::parquet as files;
use crate::parquet::{Encoder, Piece};
use crate::source::Source;
use crate::steps::Steps;

const FILE_BYTES: usize = 256 << 20;

/// How many partitions have a file open at a time. Each may hold an upload's buffers.
const OPEN_FILES: usize = 8;

const UNSUPPORTED: &str = "The table's protocol asks its writers for that, even where it is not used: \
                           a change data feed does so for constraints. Copy into a new table.";

const COMMIT_TRIES: usize = 10;
const WRITER: &str = concat!("pgcdc/", env!("CARGO_PKG_VERSION"));

pub struct DeltaTable {
    log: Log,
    mode: Mode,
    old: Option<(SnapshotRef, Vec<Column>)>,
}

/// The files of a copy. Unless they are kept, dropping this deletes them.
struct Files<'f> {
    place: &'f Place,
    encoder: &'f Encoder,
    state: Arc<WriteState>,
    /// The one that was last written to is last.
    open: VecDeque<(BoundWriteContext, Url, SerializedFileWriter<Output>)>,
    closed: Vec<(BoundWriteContext, FileMeta, StructArray)>,
    is_kept: bool,
}

/// Delta has no time of day, no unsigned integers, and one unit for timestamps.
fn storable(stored: &DataType) -> DataType {
    let inner =
        |field: &Arc<Field>| Arc::new(Field::new(field.name(), storable(field.data_type()), field.is_nullable()));
    match (stored, Type::of_arrow(stored)) {
        (DataType::Int8, _) => DataType::Int8,
        (_, Type::List(element)) if *element == Type::Uuid => list_of(DataType::Utf8),
        (DataType::List(element), _) => list_of(storable(element.data_type())),
        (DataType::Struct(fields), _) => DataType::Struct(fields.iter().map(inner).collect()),
        (DataType::Map(entries, is_sorted), _) => DataType::Map(inner(entries), *is_sorted),
        (DataType::Time32(_) | DataType::Time64(TimeUnit::Microsecond | TimeUnit::Nanosecond), _) => DataType::Utf8,
        (_, kind) => kind.to_arrow(),
    }
}

impl DeltaTable {
    pub fn open(place: Place, mode: Mode) -> Result<Self> {
        let is_there = place.stamp()?.is_none()
            && place.child("_delta_log")?.list("*")?.iter().any(|(name, _)| name.starts_with('0'));
        if is_there && mode == Mode::Create {
            return Err(exists(format_args!("the Delta table {place}")));
        } else if place.stamp()?.is_some() {
            return Err(refusal(format!("{place} is a file"), "A Delta table is a folder."));
        }
        let log = Log::new(place)?;
        let snapshot = is_there.then(|| log.snapshot()).transpose()?;
        if snapshot.as_deref().is_some_and(maps_columns) {
            return Err(refusal(
                format!("{} has column mapping, which pgcdc reads but does not write", log.place),
                "Copy into a new table.",
            ));
        }
        if snapshot
            .as_ref()
            .is_some_and(|snapshot| snapshot.table_configuration().is_feature_supported(&TableFeature::ClusteredTable))
        {
            return Err(refusal(
                format!("{} is clustered, which pgcdc reads but does not write", log.place),
                "Copy into a new table.",
            ));
        }
        if mode == Mode::Replace
            && snapshot.as_ref().is_some_and(|snapshot| snapshot.table_properties().append_only == Some(true))
        {
            return Err(refusal(format!("{} is append-only", log.place), "Use --mode append."));
        }
        let old = snapshot.map(|snapshot| log.columns(&snapshot).map(|columns| (snapshot, columns))).transpose()?;
        Ok(Self { log, mode, old })
    }

    /// A transaction on top of `snapshot`, which has removed its files if they are to be replaced.
    fn update(&self, snapshot: SnapshotRef) -> KernelResult<Transaction> {
        let engine = &*self.log.engine;
        let update = snapshot.clone().update_table(UpdateTableOperation::Write, WRITER, true);
        let update = if self.mode == Mode::Append { update.with_blind_append() } else { update };
        let mut transaction = update.build(engine, Box::new(FileSystemCommitter::new()))?;
        if self.mode == Mode::Replace {
            for files in snapshot.scan_builder().build()?.scan_metadata(engine)? {
                transaction.remove_files(files?.scan_files);
            }
        }
        Ok(transaction)
    }

    /// False where someone else has committed that version.
    fn commit<S>(&self, mut transaction: Transaction<S>, files: &mut Files) -> Result<bool> {
        let place = &self.log.place;
        for (context, file, statistics) in &files.closed {
            let added = build_add_file_metadata(DataFileMetadata::new(file.clone(), statistics.clone()), context);
            transaction.add_files(added.could("commit to", place)?);
        }
        // After an error here, the commit may or may not have been made.
        files.is_kept = true;
        match transaction.commit(&*self.log.engine).could("commit to", place)? {
            CommitResult::Committed(_) => Ok(true),
            // A request that is sent twice conflicts with itself, so the version that won may be our own.
            CommitResult::Conflicted(lost) => {
                let winner = place.child(&format!("_delta_log/{:020}.json", lost.conflict_version()))?.open()?;
                let actions = std::io::read_to_string(winner.reader(0)).could("read the Delta log of", place)?;
                let mut names = files.closed.iter().filter_map(|(_, file, _)| file.location.path().rsplit('/').next());
                files.is_kept = names.next().is_some_and(|name| actions.contains(name));
                Ok(files.is_kept)
            }
            CommitResult::Retryable(failed) => Err(failed.error).could("commit to", place),
        }
    }

    fn write<'f>(
        &'f self,
        state: KernelResult<Arc<WriteState>>,
        encoder: &'f Encoder,
        job: &mut Job,
    ) -> Result<(Files<'f>, u64)> {
        let (place, steps, mut written) = (&self.log.place, job.steps, 0);
        let state = state.could("write", place)?;
        let mut files = Files { place, encoder, state, open: VecDeque::new(), closed: Vec::new(), is_kept: false };
        job.run(
            1,
            |part, give| encoder.encode(part, steps, give),
            |piece, _| {
                written += piece.rows;
                files.add(piece)
            },
        )?;
        while !files.open.is_empty() {
            files.close(0)?;
        }
        job.rejects.commit(written).map(|()| (files, written))
    }
}

impl Files<'_> {
    fn add(&mut self, piece: Piece) -> Result<()> {
        let values = piece.key.iter().map(|(name, value)| Ok((name.clone(), extract_primitive_scalar(value, 0)?)));
        let context = values.collect::<KernelResult<HashMap<_, _>>>().and_then(|values| {
            let builder = self.state.write_context_builder();
            if values.is_empty() { builder.build() } else { builder.with_partition_values(values).build() }
        });
        let context = context.could("write", self.place)?;
        let known = self
            .open
            .iter()
            .position(|(open, ..)| open.physical_partition_values() == context.physical_partition_values());
        let (context, url, mut file) = match known.and_then(|known| self.open.remove(known)) {
            Some(open) => open,
            None => {
                let name = format!("part-{:05}-{}.parquet", self.open.len() + self.closed.len(), uuid::Uuid::new_v4());
                let url = context.write_dir().join(&name).could("name a file in", self.place)?;
                (
                    context,
                    url.clone(),
                    self.encoder.start(self.place.at(&url)?.create(None)?).could("write", self.place)?,
                )
            }
        };
        piece.append_to(&mut file).could("write", self.place)?;
        let is_full = file.bytes_written() >= FILE_BYTES;
        self.open.push_back((context, url, file));
        match self.open.len() {
            count if is_full => self.close(count - 1),
            count if count > OPEN_FILES => self.close(0),
            _ => Ok(()),
        }
    }

    fn close(&mut self, which: usize) -> Result<()> {
        let Some((context, location, file)) = self.open.remove(which) else { return Ok(()) };
        let statistics =
            statistics::of_file(self.encoder.schema(), file.flushed_row_groups()).could("write", self.place)?;
        let size = file
            .into_inner()
            .could("write", self.place)
            .and_then(Output::commit)
            .and_then(|()| self.place.at(&location)?.open())?
            .size();
        let last_modified = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
        self.closed.push((context, FileMeta { location, last_modified, size }, statistics));
        Ok(())
    }
}

impl Drop for Files<'_> {
    fn drop(&mut self) {
        let unwanted = self.closed.iter().filter(|_| !self.is_kept);
        unwanted.filter_map(|(_, file, _)| self.place.at(&file.location).ok()).for_each(|file| file.discard());
    }
}

impl Destination for DeltaTable {
    fn columns(&self) -> Option<&[Column]> {
        self.old.as_ref().map(|(_, columns)| &columns[..])
    }

    fn declare(&self, column: Column, _: bool) -> Result<Column> {
        let own = column.stored.as_ref().map_or_else(|| column.kind.to_arrow(), |field| field.data_type().clone());
        let own = if column.kind == Type::Uuid { DataType::Utf8 } else { storable(&own) };
        let as_delta =
            delta_kernel::schema::DataType::try_from_arrow(&own).and_then(|kind| DataType::try_from_kernel(&kind));
        let stored = as_delta.could("store in Delta", format_args!("column {:?}", column.name))?;
        Ok(files::declare(Column { stored: Some(Field::new("", stored, true)), is_nullable: true, ..column }))
    }

    fn step(&self, _: &dyn Source, _: &Steps) -> Step {
        Step::fast(
            format!("write {}", self.log.place),
            "row groups are encoded side by side, or kept as they are, and committed together",
        )
    }

    fn load(self: Box<Self>, mut job: Job) -> Result<u64> {
        let (steps, Log { place, root, engine }) = (job.steps, &self.log);
        // A file may say that a column has no NULL where the table allows it, and the source's row groups then fit.
        let fields = steps.outputs.iter().filter_map(|output| {
            let is_nullable =
                output.target.is_nullable && steps.source_of(output).is_none_or(|source| source.is_nullable);
            Some(Field::new(&output.target.name, output.target.stored.as_ref()?.data_type().clone(), is_nullable))
        });
        let encoder = Encoder::new(fields.collect(), steps, job.engine).could("write", place)?;
        let overtaken = || {
            refusal(
                format!("someone else changed the Delta table {place} during the copy"),
                "It is left as they wrote it. Run the copy again.",
            )
        };

        let Some((first, _)) = &self.old else {
            let fields = steps.targets().zip(encoder.schema().fields()).map(|(column, field)| {
                let field = StructField::try_from_arrow(&Field::clone(field).with_nullable(true))?;
                Ok(field.with_metadata(column.declared.clone().map(|declared| (TYPES_KEY, declared))))
            });
            if let Place::Local(path) = place {
                std::fs::create_dir_all(path).could("create", place)?;
            }
            let schema = fields.collect::<KernelResult<Vec<_>>>().and_then(StructType::try_new);
            let transaction = schema.and_then(|schema| {
                create_table(root, schema.into(), WRITER, true).build(&**engine, Box::new(FileSystemCommitter::new()))
            });
            let transaction = transaction
                .could("create", place)
                .map_err(|error| error.hint("--rename gives a column another name."))?;
            let (mut files, written) = self.write(transaction.write_state(), &encoder, &mut job)?;
            return self.commit(transaction, &mut files)?.then_some(written).ok_or_else(overtaken);
        };
        let mut transaction =
            self.update(first.clone()).could("write", place).map_err(|error| error.hint(UNSUPPORTED))?;
        let (mut files, written) = self.write(transaction.write_state(), &encoder, &mut job)?;
        for _ in 0..COMMIT_TRIES {
            if self.commit(transaction, &mut files)? {
                return Ok(written);
            }
            let latest = self.log.snapshot()?;
            if latest.table_configuration().metadata() != first.table_configuration().metadata() {
                break;
            }
            transaction = self.update(latest).could("write", place)?;
        }
        Err(overtaken())
    }
}
