//! A row group of a Parquet file that is being read.

use std::sync::Arc;

use arrow::datatypes::DataType;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::basic::Type as Physical;
use parquet::column::page::PageReader;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use pgcdc_tabular::store::Blob;

use crate::batch::{BATCH_BYTES, BATCH_ROWS, Origin};

/// A file whose footer has been read.
pub struct Opened {
    pub blob: Blob,
    pub footer: ArrowReaderMetadata,
    pub origin: Arc<Origin>,
    /// For each column of the source, the file's field.
    pub fields: Vec<Option<usize>>,
}

#[derive(Clone)]
pub struct RowGroup {
    pub file: Arc<Opened>,
    pub number: usize,
    /// With the row group's bytes at hand, if they are far away.
    pub blob: Blob,
}

impl RowGroup {
    pub fn metadata(&self) -> &RowGroupMetaData {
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
    pub fn longest_entry(&self, chunk: &ColumnChunkMetaData) -> Option<u64> {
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

    pub fn reader(&self, fields: impl Iterator<Item = usize>) -> parquet::errors::Result<ParquetRecordBatchReader> {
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
