//! Values in Arrow's arrays, and the map between its types and ours.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, FixedSizeBinaryArray, ListArray, MapArray, PrimitiveArray,
    StringBuilder, StructArray, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, make_encoder};

use super::datum::Value;
use super::moment::{self, DAY};
use super::spelling::Spelling;
use super::types::Type;
use super::{array, number};
use crate::column::find;

/// Gives the value in a row of an array.
pub type Cells<'a> = Box<dyn Fn(usize) -> Value<'a> + 'a>;

const UTC: &str = "UTC";

impl Type {
    /// With the annotations that Arrow keeps beside a type.
    pub fn of_field(field: &Field) -> Self {
        match field.extension_type_name() {
            Some("arrow.uuid") => Self::Uuid,
            Some("arrow.json") => Self::Json { is_binary: true },
            _ => Self::of_arrow(field.data_type()),
        }
    }

    pub fn of_arrow(stored: &DataType) -> Self {
        let digits = |unit: &TimeUnit| match unit {
            TimeUnit::Second => 0,
            TimeUnit::Millisecond => 3,
            TimeUnit::Microsecond | TimeUnit::Nanosecond => 6,
        };
        match stored {
            DataType::Boolean => Self::Boolean,
            DataType::Int8 => Self::Integer(i8::MIN.into()..=i8::MAX.into()),
            DataType::Int16 => Self::SMALLINT,
            DataType::Int32 => Self::INTEGER,
            DataType::Int64 => Self::BIGINT,
            DataType::UInt8 => Self::Integer(0..=u8::MAX.into()),
            DataType::UInt16 => Self::Integer(0..=u16::MAX.into()),
            DataType::UInt32 => Self::Integer(0..=u32::MAX.into()),
            DataType::UInt64 => Self::Numeric(Some((20, 0))),
            DataType::Float16 | DataType::Float32 => Self::Real,
            DataType::Float64 => Self::Double,
            &(DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale)) => {
                Self::Numeric(Some((precision.into(), scale.into())))
            }
            DataType::Date32 => Self::Date,
            DataType::Time32(unit) | DataType::Time64(unit) => Self::Time(digits(unit)),
            DataType::Timestamp(unit, None) => Self::Timestamp(digits(unit)),
            DataType::Timestamp(unit, Some(_)) => Self::Instant(digits(unit)),
            DataType::Duration(_) => Self::Other,
            DataType::Binary | DataType::FixedSizeBinary(_) => Self::Bytes,
            DataType::Utf8 | DataType::Null => Self::TEXT,
            DataType::List(element) => match Self::of_field(element) {
                Self::List(_) | Self::Nested => Self::Nested,
                element => Self::List(element.into()),
            },
            _ => Self::Nested,
        }
    }

    /// What has no like there is text.
    pub fn to_arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer(range) if *range.end() <= i16::MAX.into() => DataType::Int16,
            Self::Integer(range) if *range.end() <= i32::MAX.into() => DataType::Int32,
            Self::Integer(_) => DataType::Int64,
            Self::Real => DataType::Float32,
            Self::Double => DataType::Float64,
            &Self::Numeric(Some((precision @ ..=38, scale @ 0..))) if scale <= precision => {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            Self::Money => Self::CENTS.to_arrow(),
            Self::Date => DataType::Date32,
            Self::Time(_) => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp(_) => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Instant(_) => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::Bytes => DataType::Binary,
            Self::Array(element) | Self::List(element) => list_of(element.to_arrow()),
            _ => DataType::Utf8,
        }
    }
}

pub fn list_of(element: DataType) -> DataType {
    DataType::List(Field::new("element", element, true).into())
}

/// `kind` is what the column is known to hold, which tells a UUID from other bytes.
pub fn cells<'a>(array: &'a dyn Array, kind: &Type) -> Result<Cells<'a>, ArrowError> {
    fn nullable<'a>(array: &dyn Array, value: impl Fn(usize) -> Value<'a> + 'a) -> Cells<'a> {
        match array.logical_nulls() {
            Some(nulls) => Box::new(move |row| if nulls.is_null(row) { Value::Null } else { value(row) }),
            None => Box::new(value),
        }
    }
    fn each<'a, T: ArrowPrimitiveType>(array: &'a dyn Array, value: impl Fn(T::Native) -> Value<'a> + 'a) -> Cells<'a> {
        let numbers = array.as_primitive::<T>().values();
        nullable(array, move |row| value(numbers[row]))
    }
    let decimal = |units: &str, scale: i8| Value::Number(number::of_units(units, scale.unsigned_abs().into()).into());

    Ok(match *array.data_type() {
        DataType::Null => Box::new(|_| Value::Null),
        DataType::Boolean => {
            let truths = array.as_boolean();
            nullable(array, move |row| Value::Boolean(truths.value(row)))
        }
        DataType::Int8 => each::<Int8Type>(array, |number| Value::Integer(number.into())),
        DataType::Int16 => each::<Int16Type>(array, |number| Value::Integer(number.into())),
        DataType::Int32 => each::<Int32Type>(array, |number| Value::Integer(number.into())),
        DataType::Int64 => each::<Int64Type>(array, Value::Integer),
        DataType::UInt8 => each::<UInt8Type>(array, |number| Value::Integer(number.into())),
        DataType::UInt16 => each::<UInt16Type>(array, |number| Value::Integer(number.into())),
        DataType::UInt32 => each::<UInt32Type>(array, |number| Value::Integer(number.into())),
        DataType::UInt64 => each::<UInt64Type>(array, |number| Value::Number(number.to_string().into())),
        DataType::Float16 => each::<Float16Type>(array, |number| Value::Real(number.into())),
        DataType::Float32 => each::<Float32Type>(array, Value::Real),
        DataType::Float64 => each::<Float64Type>(array, Value::Double),
        DataType::Decimal128(_, scale) => {
            each::<Decimal128Type>(array, move |units| decimal(itoa::Buffer::new().format(units), scale))
        }
        DataType::Decimal256(_, scale) => {
            each::<Decimal256Type>(array, move |units| decimal(&units.to_string(), scale))
        }
        DataType::Date32 => each::<Date32Type>(array, Value::Date),
        DataType::Time32(TimeUnit::Millisecond) => {
            each::<Time32MillisecondType>(array, |millis| time(i64::from(millis) * 1_000_000))
        }
        DataType::Time64(TimeUnit::Microsecond) => {
            each::<Time64MicrosecondType>(array, |micros| time(micros.saturating_mul(1000)))
        }
        DataType::Time64(TimeUnit::Nanosecond) => each::<Time64NanosecondType>(array, time),
        DataType::Timestamp(unit, ref zone) => {
            let (value, zone): (fn(i64) -> Value<'a>, _) =
                if zone.is_some() { (Value::Instant, "+00") } else { (Value::Timestamp, "") };
            // What microseconds cannot count stays text, which only a column of text will take.
            let scaled = move |count: i64, per_day: i64| match count.checked_mul(DAY / per_day) {
                Some(micros) => value(micros),
                None => printed(count, per_day, zone),
            };
            match unit {
                TimeUnit::Second => each::<TimestampSecondType>(array, move |count| scaled(count, 86_400)),
                TimeUnit::Millisecond => {
                    each::<TimestampMillisecondType>(array, move |count| scaled(count, 86_400_000))
                }
                TimeUnit::Microsecond => each::<TimestampMicrosecondType>(array, value),
                TimeUnit::Nanosecond => each::<TimestampNanosecondType>(array, move |nanos| match nanos % 1000 {
                    0 => value(nanos / 1000),
                    _ => printed(nanos, DAY * 1000, zone),
                }),
            }
        }
        DataType::Duration(TimeUnit::Second) => each::<DurationSecondType>(array, |count| duration(count, 0)),
        DataType::Duration(TimeUnit::Millisecond) => each::<DurationMillisecondType>(array, |count| duration(count, 3)),
        DataType::Duration(TimeUnit::Microsecond) => each::<DurationMicrosecondType>(array, |count| duration(count, 6)),
        DataType::Duration(TimeUnit::Nanosecond) => each::<DurationNanosecondType>(array, |count| duration(count, 9)),
        DataType::Utf8 => {
            let texts = array.as_string::<i32>();
            nullable(array, |row| Value::Text(texts.value(row).into()))
        }
        DataType::Binary => nullable(array, |row| Value::Bytes(array.as_binary::<i32>().value(row).into())),
        DataType::FixedSizeBinary(_) => {
            let is_uuid = *kind == Type::Uuid;
            nullable(array, move |row| {
                let bytes = array.as_fixed_size_binary().value(row);
                match uuid::Uuid::from_slice(bytes) {
                    Ok(id) if is_uuid => Value::Text(id.to_string().into()),
                    _ => Value::Bytes(bytes.into()),
                }
            })
        }
        DataType::List(ref element) if *kind != Type::Nested => {
            let lists = array.as_list::<i32>();
            let (elements, offsets) = (cells(lists.values(), &Type::of_field(element))?, lists.value_offsets());
            nullable(array, move |row| {
                Value::List((offsets[row] as usize..offsets[row + 1] as usize).map(&elements).collect())
            })
        }
        _ => {
            let texts = json(array, None)?;
            nullable(array, move |row| Value::Text(texts[row].clone().into()))
        }
    })
}

fn time<'a>(nanos: i64) -> Value<'a> {
    if nanos % 1000 == 0 && (0..=DAY).contains(&(nanos / 1000)) {
        return Value::Time(nanos / 1000);
    }
    let mut text = String::new();
    let _ = moment::print_time(&mut text, nanos);
    Value::Text(text.into())
}

/// As an interval of hours, since a day need not have 24. `count` has so many `decimals` of a second.
fn duration<'a>(count: i64, decimals: usize) -> Value<'a> {
    let (sign, per_second) = (if count < 0 { "-" } else { "" }, 10_u64.pow(decimals as u32));
    let (seconds, fraction) = (count.unsigned_abs() / per_second, count.unsigned_abs() % per_second);
    let text =
        format!("{sign}{:02}:{:02}:{:02}.{fraction:0decimals$}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    Value::Text(text.trim_end_matches('0').trim_end_matches('.').to_owned().into())
}

fn printed(count: i64, per_day: i64, zone: &str) -> Value<'static> {
    let mut text = String::new();
    let _ = moment::print(
        &mut text,
        count.div_euclid(per_day),
        Some(count.rem_euclid(per_day) * (DAY * 1000 / per_day)),
        zone,
    );
    Value::Text(text.into())
}

/// Each row of a nested array as JSON. Arrow's own encoder would write NaN as null, so it gets only odd leaves.
fn json(array: &dyn Array, field: Option<&Field>) -> Result<Vec<String>, ArrowError> {
    let rows = 0..array.len();
    let span = |offsets: &[i32], row: usize| offsets[row] as usize..offsets[row + 1] as usize;
    let member = |name: &str, value: &str| format!("{}:{value}", serde_json::Value::from(name));
    let mut texts: Vec<String> = match array.data_type() {
        DataType::List(element) => {
            let (elements, offsets) =
                (json(array.as_list::<i32>().values(), Some(element))?, array.as_list::<i32>().value_offsets());
            rows.map(|row| format!("[{}]", elements[span(offsets, row)].join(","))).collect()
        }
        DataType::Struct(fields) => {
            let columns = array
                .as_struct()
                .columns()
                .iter()
                .zip(fields)
                .map(|(column, field)| json(column, Some(field)))
                .collect::<Result<Vec<_>, _>>()?;
            let members = |row: usize| {
                fields.iter().zip(&columns).map(|(field, texts)| member(field.name(), &texts[row])).collect::<Vec<_>>()
            };
            rows.map(|row| format!("{{{}}}", members(row).join(","))).collect()
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let (keys, values) = (cells(map.keys(), &Type::Nested)?, json(map.values(), Some(map.entries_fields().1))?);
            let members = |row| {
                span(map.value_offsets(), row)
                    .map(|entry| member(&keys(entry).to_string(), &values[entry]))
                    .collect::<Vec<_>>()
            };
            rows.map(|row| format!("{{{}}}", members(row).join(","))).collect()
        }
        leaf if Type::of_arrow(leaf) != Type::Nested => {
            let kind = field.map(Type::of_field).filter(|kind| *kind == Type::Uuid).unwrap_or(Type::TEXT);
            rows.map(cells(array, &kind)?).map(|value| array::json(&value)).collect()
        }
        other => {
            let (field, options) = (Field::new("", other.clone(), true).into(), EncoderOptions::default());
            let mut encoder = make_encoder(&field, array, &options)?;
            rows.map(|row| {
                let mut text = Vec::new();
                encoder.encode(row, &mut text);
                String::from_utf8_lossy(&text).into_owned()
            })
            .collect()
        }
    };
    if let Some(nulls) = array.logical_nulls() {
        texts.iter_mut().zip(&nulls).filter(|(_, is_valid)| !is_valid).for_each(|(text, _)| *text = "null".into());
    }
    Ok(texts)
}

/// An array of values that have been fitted to `Type::of_arrow(stored)`, and are finite.
pub fn build(values: Vec<Value>, stored: &DataType) -> Result<ArrayRef, ArrowError> {
    macro_rules! primitives {
        ($arrow:ty, $variant:pat => $native:expr) => {
            values
                .iter()
                .map(|value| if let $variant = value { Some($native) } else { None })
                .collect::<PrimitiveArray<$arrow>>()
        };
    }
    let null_count = values.iter().filter(|value| **value == Value::Null).count();
    let built: ArrayRef = match (Type::of_arrow(stored), stored) {
        (Type::Boolean, _) => Arc::new(BooleanArray::from_iter(
            values.iter().map(|value| if let &Value::Boolean(value) = value { Some(value) } else { None }),
        )),
        (_, DataType::Int16) => Arc::new(primitives!(Int16Type, &Value::Integer(number) => number as i16)),
        (_, DataType::Int32) => Arc::new(primitives!(Int32Type, &Value::Integer(number) => number as i32)),
        (Type::Integer(_), _) => Arc::new(primitives!(Int64Type, &Value::Integer(number) => number)),
        (Type::Real, _) => Arc::new(primitives!(Float32Type, &Value::Real(number) => number)),
        (Type::Double, _) => Arc::new(primitives!(Float64Type, &Value::Double(number) => number)),
        (_, &DataType::Decimal128(precision, scale @ 0..)) => Arc::new(
            primitives!(Decimal128Type, Value::Number(digits) => number::units(digits, scale as usize))
                .with_precision_and_scale(precision, scale)?,
        ),
        (Type::Date, _) => Arc::new(primitives!(Date32Type, &Value::Date(days) => days)),
        (Type::Time(_), _) => Arc::new(primitives!(Time64MicrosecondType, &Value::Time(micros) => micros)),
        (_, DataType::Timestamp(_, zone)) => Arc::new(
            primitives!(TimestampMicrosecondType, &(Value::Timestamp(micros) | Value::Instant(micros)) => micros)
                .with_timezone_opt(zone.clone()),
        ),
        (_, DataType::FixedSizeBinary(16)) if values.iter().any(|value| matches!(value, Value::Text(_))) => {
            let ids = values.iter().map(|value| value.to_string().parse::<uuid::Uuid>().ok());
            Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(ids, 16)?)
        }
        (Type::Bytes, _) => Arc::new(BinaryArray::from_iter(
            values.iter().map(|value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None }),
        )),
        (Type::List(_), DataType::List(element)) => {
            let nulls = values.iter().map(|value| *value != Value::Null).collect();
            let lists: Vec<_> =
                values.into_iter().map(|value| if let Value::List(list) = value { list } else { Vec::new() }).collect();
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
            let elements = build(lists.into_iter().flatten().collect(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), offsets, elements, Some(nulls))?)
        }
        _ if null_count == values.len() => new_null_array(stored, null_count),
        (_, DataType::Duration(_)) => return Err(ArrowError::CastError(format!("{stored} takes only its own type"))),
        _ => {
            let (mut texts, mut buffer) = (StringBuilder::with_capacity(values.len(), 0), String::new());
            values
                .iter()
                .for_each(|value| texts.append_option((*value != Value::Null).then(|| value.print(&mut buffer))));
            Arc::new(texts.finish())
        }
    };
    if built.logical_null_count() != null_count {
        return Err(ArrowError::CastError(format!("a value is not of type {stored}")));
    }
    if built.data_type() == stored {
        Ok(built)
    } else {
        cast_with_options(&built, stored, &CastOptions { safe: false, ..CastOptions::default() })
    }
}

/// The same values in another nested type. A struct's fields go by name, and one that the array lacks is NULL.
pub fn recast(array: &ArrayRef, stored: &Field) -> Result<ArrayRef, ArrowError> {
    let nulls = || array.nulls().cloned();
    Ok(match (array.data_type(), stored.data_type()) {
        (found, wanted) if found == wanted => array.clone(),
        (DataType::Struct(found), DataType::Struct(fields)) => {
            let mut columns = vec![None; fields.len()];
            for (own, column) in found.iter().zip(array.as_struct().columns()) {
                let place =
                    find(fields.iter().map(|field| field.name()), own.name()).filter(|&place| columns[place].is_none());
                let place = place
                    .ok_or_else(|| ArrowError::CastError(format!("the destination has no field {:?}", own.name())))?;
                columns[place] = Some(recast(column, &fields[place])?);
            }
            let or_nulls = |(column, field): (Option<_>, &FieldRef)| {
                column.unwrap_or_else(|| new_null_array(field.data_type(), array.len()))
            };
            Arc::new(StructArray::try_new(
                fields.clone(),
                columns.into_iter().zip(fields).map(or_nulls).collect(),
                nulls(),
            )?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let lists = array.as_list::<i32>();
            Arc::new(ListArray::try_new(
                element.clone(),
                lists.offsets().clone(),
                recast(lists.values(), element)?,
                nulls(),
            )?)
        }
        (DataType::Map(..), DataType::Map(entry, is_sorted)) if let DataType::Struct(fields) = entry.data_type() => {
            let map = array.as_map();
            let halves = [map.keys(), map.values()].into_iter().zip(fields).map(|(half, field)| recast(half, field));
            let entries = StructArray::try_new(fields.clone(), halves.collect::<Result<_, _>>()?, None)?;
            Arc::new(MapArray::try_new(entry.clone(), map.offsets().clone(), entries, nulls(), *is_sorted)?)
        }
        (found, wanted) => {
            let (kind, cells) = (Type::of_arrow(wanted), cells(array, &Type::of_arrow(found))?);
            let value = |row| if *kind.element() == Type::Bytes { Ok(cells(row)) } else { cells(row).decoded() };
            let fitted = |row| value(row).and_then(|value| kind.fit(value, Spelling::CANONICAL));
            let fit = |row| fitted(row).ok().filter(Value::is_finite).ok_or(row);
            let unfit =
                |row| ArrowError::CastError(format!("field {:?} cannot hold {} as {kind}", stored.name(), cells(row)));
            build((0..array.len()).map(fit).collect::<Result<_, _>>().map_err(unfit)?, wanted)?
        }
    })
}
