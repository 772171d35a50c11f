//! Parquet files as a source. A part is a row group, which is read a page at a time.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as Physical;
use parquet::column::page::PageReader;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use super::TYPES_KEY;
use crate::copy::error::{Could, Result, bad_input, refusal};
use crate::copy::files::{Combination, File, places};
use crate::copy::pipeline::in_order;
use crate::copy::plan::{Engine, Step};
use crate::copy::progress::Progress;
use crate::copy::source::{BATCH_BYTES, BATCH_ROWS, Batch, Column, Need, Origin, Part, Parts, Source};
use crate::copy::store::{Blob, Place};
use crate::copy::value::Type;

const DAMAGED: &str = "It is cut off or damaged, or it is not Parquet. Get a whole copy of it.";

pub struct ParquetFiles {
    name: String,
    combination: Combination,
    files: Vec<File>,
}

/// A file whose footer has been read.
struct Opened {
    blob: Blob,
    footer: ArrowReaderMetadata,
    origin: Arc<Origin>,
    /// For each column of the source, the file's field.
    fields: Vec<Option<usize>>,
}

#[derive(Clone)]
pub struct RowGroup {
    file: Arc<Opened>,
    number: usize,
    /// With the row group's bytes at hand, if they are far away.
    pub blob: Blob,
}

/// `declared` is the type that it had in PostgreSQL, which text is parsed as.
pub fn column_of(field: &Field, declared: Option<&String>) -> Column {
    let declared_text = declared.filter(|_| *field.data_type() == DataType::Utf8);
    let kind = declared_text.map_or_else(|| Type::of_field(field), |declared| Type::named(declared));
    Column {
        is_nullable: field.is_nullable(),
        declared: declared.cloned(),
        stored: Some(field.clone()),
        ..Column::new(field.name(), kind)
    }
}

/// Parquet's own types count, and not those that its writer had in Arrow.
fn footer(place: &Place, blob: &Blob) -> Result<ArrowReaderMetadata> {
    let read = || {
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let footer = ArrowReaderMetadata::load(blob, options.clone())?;
        // Spark's old timestamps would be read as nanoseconds, which wrap around after the year 2262.
        let is_old =
            |root: &parquet::schema::types::Type| root.is_primitive() && root.get_physical_type() == Physical::INT96;
        let roots = footer.parquet_schema().root_schema().get_fields();
        if !roots.iter().any(|root| is_old(root)) {
            return Ok(footer);
        }
        let fields = footer.schema().fields().iter().zip(roots).map(|(field, root)| match is_old(root) {
            true => Field::new(
                field.name(),
                DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
                field.is_nullable(),
            ),
            false => Field::clone(field),
        });
        let schema = Schema::new(fields.collect::<Vec<_>>());
        ArrowReaderMetadata::try_new(footer.metadata().clone(), options.with_schema(schema.into()))
    };
    read().could("read", place).map_err(|failure| failure.hint(DAMAGED))
}

fn columns(place: &Place) -> Result<Vec<Column>> {
    let footer = footer(place, &place.open()?)?;
    let entry = footer
        .metadata()
        .file_metadata()
        .key_value_metadata()
        .into_iter()
        .flatten()
        .find(|entry| entry.key == TYPES_KEY);
    let declared: HashMap<String, String> =
        entry.and_then(|entry| serde_json::from_str(entry.value.as_ref()?).ok()).unwrap_or_default();
    Ok(footer.schema().fields().iter().map(|field| column_of(field, declared.get(field.name()))).collect())
}

impl ParquetFiles {
    pub fn open(name: String, files: Vec<File>, jobs: usize) -> Result<Self> {
        let mut combination = Combination::default();
        let typed = |column: Column| {
            let has_type = column.stored.as_ref().is_some_and(|field| *field.data_type() != DataType::Null);
            (column, has_type)
        };
        let threads = (if files.len() > 1 { jobs } else { 0 }, 1);
        in_order(
            threads,
            files.iter().map(Ok),
            |file, give| give((file, columns(&file.place)?)),
            |(file, columns)| {
                combination.add(file, columns.into_iter().map(typed).collect());
                Ok(())
            },
        )?;
        Ok(Self { name, combination, files })
    }

    /// The files of a table that has these columns, whatever else they hold.
    pub fn of_table(name: String, files: Vec<File>, columns: Vec<Column>) -> Self {
        let mut combination = Combination::default();
        combination.columns = columns;
        Self { name, combination, files }
    }

    fn open_file(&self, file: &File) -> Result<Arc<Opened>> {
        let blob = file.place.open()?;
        let footer = footer(&file.place, &blob)?;
        let own: Vec<_> = footer.schema().fields().iter().map(|field| field.name().clone()).collect();
        let places = places(self.columns(), &own);
        let fields =
            (0..self.columns().len()).map(|column| places.iter().position(|&place| place == Some(column))).collect();
        Ok(Opened { blob, footer, origin: Origin { name: file.place.to_string(), ..Origin::default() }.into(), fields }
            .into())
    }

    fn part<'s>(
        &'s self,
        (file, opened): (&'s File, &Arc<Opened>),
        number: usize,
        wanted: &'s [bool],
        progress: &'s Progress,
    ) -> Result<Part<'s>> {
        let groups = opened.footer.metadata().row_groups();
        let (group, first): (_, i64) = (&groups[number], groups[..number].iter().map(RowGroupMetaData::num_rows).sum());
        let span = group.columns().iter().map(span).reduce(|all, one| all.start.min(one.start)..all.end.max(one.end));
        let blob = opened.blob.prefetched(span.unwrap_or_default()).could("read", &file.place)?;
        let row_group = RowGroup { file: opened.clone(), number, blob };

        let mut fields: Vec<_> = opened
            .fields
            .iter()
            .enumerate()
            .filter_map(|(place, field)| field.zip(wanted[place].then_some(place)))
            .collect();
        fields.sort_unstable();
        let mut reader = row_group.reader(fields.iter().map(|&(field, _)| field)).could("read", &file.place)?;
        let (origin, expected) = (opened.origin.clone(), group.num_rows() as u64);
        let share = opened.blob.size() as f64 / opened.footer.metadata().file_metadata().num_rows().max(1) as f64;
        let mut done = 0;
        let batches = iter::from_fn(move || {
            let read = match reader.next() {
                Some(read) => read.could("read", format_args!("row group {} of {}", number + 1, origin.name)),
                None if done == expected => return None,
                None => Err(bad_input(
                    format!("row group {} of {} has {done} of its {expected} rows", number + 1, origin.name),
                    DAMAGED,
                )),
            };
            Some(read.map_err(|failure| failure.hint(DAMAGED)).map(|read| {
                let (rows, mut columns) = (read.num_rows() as u64, vec![None; wanted.len()]);
                fields.iter().zip(read.columns()).for_each(|(&(_, place), array)| columns[place] = Some(array.clone()));
                file.fill_constants(self.columns(), &mut columns, read.num_rows());
                let start = first as u64 + done;
                done += rows;
                progress
                    .add(((start + rows) as f64 * share).round() as u64 - (start as f64 * share).round() as u64, rows);
                Batch {
                    origin: origin.clone(),
                    columns,
                    places: (start + 1..=start + rows).collect(),
                    records: None,
                    bad_rows: Vec::new(),
                }
            }))
        });
        Ok(Part { batches: Box::new(batches), row_group: Some(row_group) })
    }
}

/// Arrow would give one without its months.
fn has_interval(stored: &DataType) -> bool {
    match stored {
        DataType::List(inner) | DataType::Map(inner, _) => has_interval(inner.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_interval(field.data_type())),
        leaf => matches!(leaf, DataType::Interval(_)),
    }
}

fn span(chunk: &ColumnChunkMetaData) -> std::ops::Range<u64> {
    let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).unsigned_abs();
    start..start.saturating_add(chunk.compressed_size().unsigned_abs())
}

impl RowGroup {
    fn metadata(&self) -> &RowGroupMetaData {
        self.file.footer.metadata().row_group(self.number)
    }

    pub fn rows(&self) -> u64 {
        self.metadata().num_rows() as u64
    }

    /// The chunk of a column of the source, and its type, if it is not nested.
    pub fn chunk(&self, column: usize) -> Option<(&ColumnChunkMetaData, &DataType)> {
        let (field, schema) = (self.file.fields[column]?, self.file.footer.parquet_schema());
        let leaf = (0..schema.num_columns()).find(|&leaf| schema.get_column_root_idx(leaf) == field)?;
        let found = self.file.footer.schema().field(field).data_type();
        (!found.is_nested()).then(|| (self.metadata().column(leaf), found))
    }

    /// Of a chunk's dictionary, where nothing else tells how large its rows become.
    fn longest_entry(&self, chunk: &ColumnChunkMetaData) -> Option<u64> {
        if chunk.column_type() != Physical::BYTE_ARRAY || chunk.unencoded_byte_array_data_bytes().is_some() {
            return None;
        }
        let mut pages = SerializedPageReader::new(self.blob.clone().into(), chunk, self.rows() as usize, None).ok()?;
        pages.peek_next_page().ok()?.filter(|page| page.is_dict)?;
        let page = pages.get_next_page().ok()??;
        let (mut entries, mut longest) = (&page.buffer()[..], 0);
        while let Some((length, rest)) = entries.split_first_chunk() {
            let length = u32::from_le_bytes(*length);
            (entries, longest) = (rest.get(length as usize..)?, longest.max(length));
        }
        Some(longest.into())
    }

    fn reader(&self, fields: impl Iterator<Item = usize>) -> parquet::errors::Result<ParquetRecordBatchReader> {
        let size = |chunk: &ColumnChunkMetaData| {
            chunk.unencoded_byte_array_data_bytes().unwrap_or(0).max(chunk.uncompressed_size())
        };
        let bytes = self.metadata().columns().iter().map(size).fold(1, i64::saturating_add).unsigned_abs().max(1);
        let widest: u64 = self.metadata().columns().iter().map(|chunk| self.longest_entry(chunk).unwrap_or(0)).sum();
        let rows = (self.rows().saturating_mul(BATCH_BYTES as u64) / bytes).min(8 * BATCH_BYTES as u64 / widest.max(1));
        let rows = rows.clamp(1, BATCH_ROWS as u64);
        ParquetRecordBatchReaderBuilder::new_with_metadata(self.blob.clone(), self.file.footer.clone())
            .with_row_groups(vec![self.number])
            .with_projection(ProjectionMask::roots(self.file.footer.parquet_schema(), fields))
            .with_batch_size(rows as usize)
            .build()
    }
}

impl Source for ParquetFiles {
    fn columns(&self) -> &[Column] {
        &self.combination.columns
    }

    fn settle(&mut self, needs: &[Need], _: usize) -> Result<()> {
        let mut copied = self.columns().iter().zip(needs).filter(|(_, need)| **need != Need::Nothing);
        if let Some((column, _)) =
            copied.find(|(column, _)| column.stored.as_ref().is_some_and(|field| has_interval(field.data_type())))
        {
            let message =
                format!("column {:?} of {} holds Parquet's INTERVAL, which is not read", column.name, self.name);
            return Err(refusal(message, "Have it written as text, or leave it out with --columns."));
        }
        self.combination.check(needs)
    }

    fn step(&self) -> Step {
        let combined = if self.files.len() > 1 {
            format!("{} files are combined by column name, and ", self.files.len())
        } else {
            String::new()
        };
        Step::fast(format!("read {}", self.name), format!("{combined}row groups are decoded side by side"))
    }

    fn size(&self) -> Option<u64> {
        Some(self.files.iter().map(|file| file.size).sum())
    }

    fn parts<'s>(&'s self, _: Engine, wanted: &'s [bool], progress: &'s Progress) -> Result<Parts<'s>> {
        let parts = self.files.iter().flat_map(move |file| -> Box<dyn Iterator<Item = _> + Send> {
            match self.open_file(file) {
                Ok(opened) => Box::new(
                    (0..opened.footer.metadata().num_row_groups())
                        .map(move |number| self.part((file, &opened), number, wanted, progress)),
                ),
                Err(failure) => Box::new(iter::once(Err(failure))),
            }
        });
        Ok(Parts { parts: Box::new(parts), most_jobs: usize::MAX })
    }
}
