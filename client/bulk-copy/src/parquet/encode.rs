//! Making row groups, each on the thread that read its rows.
//!
//! Encoding costs several times what decoding does. So where a column of a source's row group already is what the
//! destination stores, the fast engine keeps its bytes. It still decodes them, so that a damaged page is never passed
//! on.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{filter, take, take_record_batch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves,
};
use parquet::basic::Compression;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;
use pgcdc_error::Result;
use pgcdc_pgcopy::Engine;
use pgcdc_tabular::column::{Role, TYPES_KEY};
use pgcdc_tabular::error::Could;
use pgcdc_tabular::parquet::splice;
use pgcdc_tabular::store::Blob;
use pgcdc_tabular::value::arrow::{build, recast};

use super::row_group::RowGroup;
use crate::batch::{BadRow, Batch};
use crate::job::{Give, Yield};
use crate::source::Part;
use crate::steps::{Output, Steps};

/// A row group is ended at so many bytes in memory, or rows.
const GROUP_BYTES: usize = 24 << 20;
const GROUP_ROWS: usize = 1 << 20;

pub struct Encoder {
    schema: SchemaRef,
    options: ArrowWriterOptions,
    descriptor: SchemaDescriptor,
    factory: ArrowRowGroupWriterFactory,
    /// The columns on which all rows of a piece must agree.
    partition_by: Vec<usize>,
    may_splice: bool,
}

/// A row group.
pub struct Piece {
    pub rows: u64,
    /// One row of the partition columns.
    pub key: Vec<(String, ArrayRef)>,
    chunks: Vec<Chunk>,
}

enum Chunk {
    Encoded(ArrowColumnChunk),
    Kept(Blob, ColumnCloseResult),
}

/// The numbers of batches, each with its rows that are of one partition.
type Partition = Vec<(usize, Vec<u32>)>;

/// A row group in the making.
struct Group {
    writers: Vec<ArrowColumnWriter>,
    rows: usize,
    key: Vec<(String, ArrayRef)>,
}

impl Piece {
    pub fn append_to<W: Write + Send>(self, file: &mut SerializedFileWriter<W>) -> ParquetResult<()> {
        let mut group = file.next_row_group()?;
        for chunk in self.chunks {
            match chunk {
                Chunk::Encoded(chunk) => chunk.append_to_row_group(&mut group)?,
                Chunk::Kept(blob, chunk) => group.append_column(&blob, chunk)?,
            }
        }
        group.close().map(drop)
    }
}

impl Encoder {
    /// For files with these fields, one for each of the outputs of `steps`.
    pub fn new(fields: Vec<Field>, steps: &Steps, engine: Engine) -> ParquetResult<Self> {
        let declared: HashMap<_, _> =
            steps.targets().filter_map(|column| Some((&column.name, column.declared.as_ref()?))).collect();
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_key_value_metadata(Some(vec![KeyValue::new(
                TYPES_KEY.into(),
                serde_json::json!(declared).to_string(),
            )]));
        let schema = Arc::new(Schema::new(fields));
        // Only Arrow's own metadata can tell a duration's unit.
        let durations = schema.fields().filter_leaves(|_, leaf| matches!(leaf.data_type(), DataType::Duration(_)));
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(durations.is_empty());
        let (file, factory) =
            ArrowWriter::try_new_with_options(io::sink(), schema.clone(), options.clone())?.into_serialized_writer()?;
        let partition_by: Vec<_> = steps
            .targets()
            .enumerate()
            .filter(|(_, column)| column.role == Role::Partition)
            .map(|(place, _)| place)
            .collect();
        let may_splice = engine != Engine::Standard && !steps.has_filter() && partition_by.is_empty();
        Ok(Self { schema, options, descriptor: file.schema_descr().clone(), factory, partition_by, may_splice })
    }

    pub fn start<W: Write + Send>(&self, output: W) -> ParquetResult<SerializedFileWriter<W>> {
        Ok(ArrowWriter::try_new_with_options(output, self.schema.clone(), self.options.clone())?
            .into_serialized_writer()?
            .0)
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    pub fn encode(&self, mut part: Part, steps: &Steps, give: Give<Piece>) -> Result<()> {
        if let Some(group) = part.row_group.take()
            && let Some(kept) = self.reusable(&group, steps)
        {
            let piece =
                Piece { rows: group.rows(), key: Vec::new(), chunks: self.splice(part, steps, &group.blob, kept)? };
            return if piece.rows > 0 { give(Yield::Piece(piece)) } else { Ok(()) };
        }
        let (mut group, mut held, mut bad_rows) = (None, Vec::new(), Vec::new());
        let mut batches = part.batches.peekable();
        while let Some(batch) = batches.next() {
            let rows = self.convert(&batch?, steps, &mut bad_rows)?;
            if !bad_rows.is_empty() {
                give(Yield::BadRows(std::mem::take(&mut bad_rows)))?;
            }
            let is_last = batches.peek().is_none();
            if self.partition_by.is_empty() {
                self.write(&mut group, &rows).could("encode", "a row group")?;
                group.take_if(|group| is_last || group.is_full()).map_or(Ok(()), |group| group.close(give))?;
                continue;
            }
            held.push(rows);
            if is_last || held.iter().map(RecordBatch::get_array_memory_size).sum::<usize>() >= 2 * GROUP_BYTES {
                for partition in self.partitions(&held).could("partition", "the rows")? {
                    let write = |(batch, rows): (usize, Vec<u32>)| {
                        self.write(&mut group, &take_record_batch(&held[batch], &UInt32Array::from(rows))?)
                    };
                    partition.into_iter().try_for_each(write).could("encode", "a row group")?;
                    group.take().map_or(Ok(()), |group| group.close(give))?;
                }
                held.clear();
            }
        }
        Ok(())
    }

    /// For each column its chunk, or `None` where it has the right values in another form, as a decimal often does.
    /// `None` unless no row can be left out, and what must be encoded anew fits in memory.
    fn reusable(&self, group: &RowGroup, steps: &Steps) -> Option<Vec<Option<ColumnCloseResult>>> {
        if !self.may_splice || self.descriptor.num_columns() != steps.outputs.len() {
            return None;
        }
        let (mut chunks, mut anew) = (Vec::new(), 0);
        for (output, ours) in steps.outputs.iter().zip(self.descriptor.columns()) {
            let (chunk, found) = group.chunk(output.source?)?;
            let takes_its_nulls = output.target.is_nullable || chunk.column_descr().max_def_level() == 0;
            if !takes_its_nulls || !steps.passes_on(output, found) {
                return None;
            }
            let kept = splice::keep(chunk, ours, group.rows());
            anew += if kept.is_none() { chunk.uncompressed_size().unsigned_abs().max(group.rows() * 4) } else { 0 };
            chunks.push(kept);
        }
        (anew <= 2 * GROUP_BYTES as u64).then_some(chunks)
    }

    /// Decodes all of a row group, and encodes the columns that are not `kept`.
    fn splice(
        &self,
        part: Part,
        steps: &Steps,
        blob: &Blob,
        kept: Vec<Option<ColumnCloseResult>>,
    ) -> Result<Vec<Chunk>> {
        let mut writers = self.factory.create_column_writers(0).could("encode", "a row group")?;
        for batch in part.batches {
            let batch = batch?;
            let columns = steps.outputs.iter().zip(self.schema.fields()).zip(&mut writers).zip(&kept);
            for (((output, field), writer), _) in columns.filter(|(_, kept)| kept.is_none()) {
                let write = |array: &ArrayRef| {
                    compute_leaves(field, &recast(array, field)?)?.iter().try_for_each(|leaf| writer.write(leaf))
                };
                output
                    .source
                    .iter()
                    .flat_map(|&source| &batch.columns[source])
                    .try_for_each(write)
                    .could("encode", "a row group")?;
            }
        }
        let chunk = |(kept, writer): (Option<_>, ArrowColumnWriter)| match kept {
            Some(kept) => Ok(Chunk::Kept(blob.clone(), kept)),
            None => writer.close().map(Chunk::Encoded).could("encode", "a row group"),
        };
        kept.into_iter().zip(writers).map(chunk).collect()
    }

    /// Arrays that are already of their type are kept. The others are built from their values.
    fn convert(&self, batch: &Batch, steps: &Steps, bad_rows: &mut Vec<BadRow>) -> Result<RecordBatch> {
        let array = |output: &Output| output.source.and_then(|source| batch.columns[source].as_ref());
        let is_kept = |output: &Output| match array(output) {
            Some(array) => {
                steps.passes_on(output, array.data_type()) && (output.target.is_nullable || array.null_count() == 0)
            }
            None => output.target.is_nullable,
        };
        let converted: Vec<_> = steps.outputs.iter().filter(|output| !is_kept(output)).collect();
        let mut columns: Vec<_> = converted.iter().map(|_| Vec::with_capacity(batch.places.len())).collect();
        let mut passed = vec![false; batch.places.len()];
        *bad_rows = steps.run(batch, &converted, |row, values| {
            columns.iter_mut().zip(values.drain(..)).for_each(|(column, value)| column.push(value));
            passed[row] = true;
            Ok(())
        })?;

        let (passed, mut columns) = (BooleanArray::from(passed), columns.into_iter());
        let arrays = steps.outputs.iter().zip(self.schema.fields()).map(|(output, field)| {
            match array(output) {
                _ if !is_kept(output) => build(columns.next().unwrap_or_default(), field.data_type()),
                Some(array) => filter(array, &passed).and_then(|array| recast(&array, field)),
                None => Ok(new_null_array(field.data_type(), passed.true_count())),
            }
            .could("convert", format_args!("column {:?} of {}", field.name(), batch.origin.name))
        });
        RecordBatch::try_new(self.schema.clone(), arrays.collect::<Result<_>>()?).could("convert", &batch.origin.name)
    }

    fn partitions(&self, batches: &[RecordBatch]) -> ParquetResult<Vec<Partition>> {
        let converter = RowConverter::new(
            self.partition_by
                .iter()
                .map(|&place| SortField::new(self.schema.field(place).data_type().clone()))
                .collect(),
        )?;
        let mut partitions = BTreeMap::<_, Partition>::new();
        for (number, batch) in batches.iter().enumerate() {
            let keys = converter.convert_columns(
                &self.partition_by.iter().map(|&place| batch.column(place).clone()).collect::<Vec<_>>(),
            )?;
            let mut rows = HashMap::<_, Vec<u32>>::new();
            (0..).zip(&keys).for_each(|(row, key)| rows.entry(key).or_default().push(row));
            rows.into_iter().for_each(|(key, rows)| partitions.entry(key.owned()).or_default().push((number, rows)));
        }
        Ok(partitions.into_values().collect())
    }

    fn write(&self, group: &mut Option<Group>, rows: &RecordBatch) -> ParquetResult<()> {
        let group = match group {
            _ if rows.num_rows() == 0 => return Ok(()),
            Some(group) => group,
            None => {
                let first = |&place: &usize| {
                    Ok((
                        self.schema.field(place).name().clone(),
                        take(rows.column(place), &UInt32Array::from(vec![0]), None)?,
                    ))
                };
                let key = self.partition_by.iter().map(first).collect::<ParquetResult<_>>()?;
                group.insert(Group { writers: self.factory.create_column_writers(0)?, rows: 0, key })
            }
        };
        let mut writers = group.writers.iter_mut();
        for (field, array) in self.schema.fields().iter().zip(rows.columns()) {
            compute_leaves(field, array)?.iter().zip(&mut writers).try_for_each(|(leaf, writer)| writer.write(leaf))?;
        }
        group.rows += rows.num_rows();
        Ok(())
    }
}

impl Group {
    fn is_full(&self) -> bool {
        self.rows >= GROUP_ROWS
            || self.writers.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum::<usize>() >= GROUP_BYTES
    }

    fn close(self, give: Give<Piece>) -> Result<()> {
        let chunks = self
            .writers
            .into_iter()
            .map(|writer| writer.close().map(Chunk::Encoded))
            .collect::<ParquetResult<_>>()
            .could("encode", "a row group")?;
        give(Yield::Piece(Piece { rows: self.rows as u64, key: self.key, chunks }))
    }
}
