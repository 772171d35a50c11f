//! A value, its order, and its text.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::{self, Display, Write};

use super::moment::{self, DAY};
use super::number;
use super::unfit::Unfit;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Real(f32),
    Double(f64),
    /// As [`number::plain`] spells it.
    Number(Cow<'a, str>),
    /// Days since 1970. The least and the greatest stand for the infinities.
    Date(i32),
    /// Microseconds since midnight.
    Time(i64),
    /// Microseconds since 1970, with infinities as a date has them.
    Timestamp(i64),
    /// The same, in UTC.
    Instant(i64),
    Bytes(Cow<'a, [u8]>),
    Text(Cow<'a, str>),
    List(Vec<Value<'a>>),
}

impl Value<'_> {
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Boolean(value) => Value::Boolean(value),
            Self::Integer(value) => Value::Integer(value),
            Self::Real(value) => Value::Real(value),
            Self::Double(value) => Value::Double(value),
            Self::Number(digits) => Value::Number(digits.into_owned().into()),
            Self::Date(days) => Value::Date(days),
            Self::Time(micros) => Value::Time(micros),
            Self::Timestamp(micros) => Value::Timestamp(micros),
            Self::Instant(micros) => Value::Instant(micros),
            Self::Bytes(bytes) => Value::Bytes(bytes.into_owned().into()),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::List(values) => Value::List(values.into_iter().map(Value::into_owned).collect()),
        }
    }

    /// With its bytes as the text that they encode. Many writers of Parquet do not mark their strings as such.
    pub fn decoded(self) -> Result<Self, Unfit> {
        match self {
            Self::Bytes(bytes) => {
                String::from_utf8(bytes.into()).map(|text| Self::Text(text.into())).or(Err(Unfit::NotUtf8))
            }
            Self::List(values) => values.into_iter().map(Self::decoded).collect::<Result<_, _>>().map(Self::List),
            other => Ok(other),
        }
    }

    /// Whether Parquet has a place for it. A float may be anything.
    pub fn is_finite(&self) -> bool {
        match self {
            Self::Number(digits) => number::is_finite(digits),
            Self::Date(days) => !matches!(*days, i32::MIN | i32::MAX),
            Self::Time(micros) => *micros < DAY,
            Self::Timestamp(micros) | Self::Instant(micros) => !matches!(*micros, i64::MIN | i64::MAX),
            Self::List(values) => values.iter().all(Self::is_finite),
            _ => true,
        }
    }

    /// As PostgreSQL orders values of one type, with text in the order of its bytes. NULL has no place.
    pub fn compare(&self, other: &Value) -> Option<Ordering> {
        let floats = |one: f64, other: f64| one.partial_cmp(&other).unwrap_or(one.is_nan().cmp(&other.is_nan()));
        Some(match (self, other) {
            (Self::Null, _) | (_, Value::Null) => return None,
            (Self::Integer(one), Value::Integer(other))
            | (Self::Time(one), Value::Time(other))
            | (Self::Timestamp(one) | Self::Instant(one), Value::Timestamp(other) | Value::Instant(other)) => {
                one.cmp(other)
            }
            (Self::Date(one), Value::Date(other)) => one.cmp(other),
            (Self::Real(one), Value::Real(other)) => floats((*one).into(), (*other).into()),
            (Self::Double(one), Value::Double(other)) => floats(*one, *other),
            (Self::Number(one), Value::Number(other)) => number::compare(one, other),
            (Self::Text(one), Value::Text(other)) => one.cmp(other),
            _ => self.to_string().cmp(&other.to_string()),
        })
    }

    /// Its text, for which `buffer` is used if need be.
    pub fn print<'b>(&'b self, buffer: &'b mut String) -> &'b str {
        if let Self::Text(text) | Self::Number(text) = self {
            return text;
        }
        buffer.clear();
        // Writing to a string cannot fail.
        let _ = write!(buffer, "{self}");
        buffer
    }
}

/// The text that PostgreSQL reads as this value, whatever its settings.
impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let infinity = |is_negative| if is_negative { "-Infinity" } else { "Infinity" };
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(number) => f.write_str(itoa::Buffer::new().format(*number)),
            Self::Real(number) if number.is_infinite() => f.write_str(infinity(*number < 0.0)),
            Self::Double(number) if number.is_infinite() => f.write_str(infinity(*number < 0.0)),
            Self::Real(number) => f.write_str(ryu::Buffer::new().format(*number).trim_end_matches(".0")),
            Self::Double(number) => f.write_str(ryu::Buffer::new().format(*number).trim_end_matches(".0")),
            Self::Number(text) | Self::Text(text) => f.write_str(text),
            Self::Date(i32::MAX) | Self::Timestamp(i64::MAX) | Self::Instant(i64::MAX) => f.write_str("infinity"),
            Self::Date(i32::MIN) | Self::Timestamp(i64::MIN) | Self::Instant(i64::MIN) => f.write_str("-infinity"),
            Self::Date(days) => moment::print(f, (*days).into(), None, ""),
            Self::Time(micros) => moment::print_time(f, micros * 1000),
            Self::Timestamp(micros) | Self::Instant(micros) => {
                let zone = if matches!(self, Self::Instant(_)) { "+00" } else { "" };
                moment::print(f, micros.div_euclid(DAY), Some(micros.rem_euclid(DAY) * 1000), zone)
            }
            Self::Bytes(bytes) => write!(f, "\\x{}", hex::encode(bytes)),
            Self::List(values) => print_array(f, values),
        }
    }
}

fn print_array(out: &mut impl Write, values: &[Value]) -> fmt::Result {
    let mut buffer = String::new();
    out.write_char('{')?;
    for (place, value) in values.iter().enumerate() {
        out.write_str(if place > 0 { "," } else { "" })?;
        let text = value.print(&mut buffer);
        let is_special = |letter: char| letter <= ' ' || "{},\"\\".contains(letter);
        if *value != Value::Null && (text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special))
        {
            write!(out, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))?;
        } else {
            out.write_str(text)?;
        }
    }
    out.write_char('}')
}
