//! What the log says of a file, so that readers can skip it: its rows, and the bounds and NULLs of its integers, dates
//! and timestamps.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use arrow::error::ArrowError;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

/// From the year 1 to 9999, outside which readers cannot parse a bound.
const DAYS: RangeInclusive<i64> = -719_162..=2_932_896;

pub fn of_file(schema: &Schema, groups: &[RowGroupMetaData]) -> Result<StructArray, ArrowError> {
    let rows: i64 = groups.iter().map(RowGroupMetaData::num_rows).sum();
    let (mut least, mut greatest, mut nulls) = (Vec::new(), Vec::new(), Vec::new());
    for field in schema.fields() {
        // Given bounds alone, deltalake takes a column to have no NULL.
        let Some((low, mut high, null_count)) = bounds(field.name(), groups) else { continue };
        if matches!(field.data_type(), DataType::Timestamp(..)) {
            // The log cuts it to milliseconds.
            high = high.saturating_add(999).div_euclid(1000) * 1000;
        }
        let array = |bound: i64| -> Option<ArrayRef> {
            match field.data_type() {
                DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Int64 => {
                    Some(Arc::new(Int64Array::from(vec![bound])))
                }
                DataType::Date32 if DAYS.contains(&bound) => Some(Arc::new(Int32Array::from(vec![bound as i32]))),
                DataType::Timestamp(..) if DAYS.contains(&bound.div_euclid(86_400_000_000)) => {
                    Some(Arc::new(Int64Array::from(vec![bound])))
                }
                _ => None,
            }
        };
        if let (Some(low), Some(high)) = (array(low), array(high)) {
            least.push((field.name().as_str(), cast(&low, field.data_type())?));
            greatest.push((field.name().as_str(), cast(&high, field.data_type())?));
            nulls.push((field.name().as_str(), Arc::new(Int64Array::from(vec![null_count])) as ArrayRef));
        }
    }
    let mut statistics = vec![("numRecords", Arc::new(Int64Array::from(vec![rows])) as ArrayRef)];
    for (name, bounds) in [("minValues", least), ("maxValues", greatest), ("nullCount", nulls)]
        .into_iter()
        .filter(|(_, bounds)| !bounds.is_empty())
    {
        statistics.push((name, Arc::new(StructArray::try_from(bounds)?)));
    }
    StructArray::try_from(statistics)
}

/// The least and greatest value, and the number of NULLs. `None` unless every row group has them.
fn bounds(name: &str, groups: &[RowGroupMetaData]) -> Option<(i64, i64, i64)> {
    let of_group = |group: &RowGroupMetaData| {
        let known = group.columns().iter().find(|chunk| chunk.column_path().parts() == [name])?.statistics()?;
        let nulls = known.null_count_opt()?.cast_signed();
        match known {
            Statistics::Int32(known) => Some((i64::from(*known.min_opt()?), i64::from(*known.max_opt()?), nulls)),
            Statistics::Int64(known) => Some((*known.min_opt()?, *known.max_opt()?, nulls)),
            _ => None,
        }
    };
    groups.iter().map(of_group).reduce(|all, one| Some((all?.0.min(one?.0), all?.1.max(one?.1), all?.2 + one?.2)))?
}
