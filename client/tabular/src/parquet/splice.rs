//! Taking a column chunk from one file into another, as it is.

use parquet::basic::{CompressionCodec, Type as Physical};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

/// What appends `chunk` to a file as the column `ours`. `None` where it is stored in another form.
pub fn keep(chunk: &ColumnChunkMetaData, ours: &ColumnDescPtr, rows: u64) -> Option<ColumnCloseResult> {
    let form = |column: &ColumnDescriptor| {
        let length = (column.physical_type() == Physical::FIXED_LEN_BYTE_ARRAY).then(|| column.type_length());
        (column.physical_type(), length, column.max_def_level(), column.max_rep_level())
    };
    // Every reader knows these.
    let is_usual =
        matches!(chunk.compression_codec(), CompressionCodec::SNAPPY | CompressionCodec::ZSTD | CompressionCodec::GZIP);
    if !is_usual || form(chunk.column_descr()) != form(ours) {
        return None;
    }
    let mut metadata = ColumnChunkMetaData::builder(ours.clone())
        .set_compression_codec(chunk.compression_codec())
        .set_encodings_mask(*chunk.encodings_mask())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_num_values(chunk.num_values())
        .set_data_page_offset(chunk.data_page_offset())
        .set_dictionary_page_offset(chunk.dictionary_page_offset())
        .set_unencoded_byte_array_data_bytes(chunk.unencoded_byte_array_data_bytes());
    // Old writers ordered bytes as signed, and writers differ on where NaN belongs.
    let is_float = matches!(ours.physical_type(), Physical::FLOAT | Physical::DOUBLE);
    if let Some(statistics) = chunk.statistics().filter(|statistics| !statistics.is_min_max_deprecated() && !is_float) {
        metadata = metadata.set_statistics(statistics.clone());
    }
    let (bytes_written, rows_written) = (chunk.compressed_size() as u64, rows);
    Some(ColumnCloseResult {
        bytes_written,
        rows_written,
        metadata: metadata.build().ok()?,
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    })
}
