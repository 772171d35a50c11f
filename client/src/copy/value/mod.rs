//! Values on their way between two formats.
//!
//! [`Type::fit`] is the only conversion there is. It gives the same value in another type, or says why there is
//! none: nothing is rounded, cut short or turned into NULL. A value that is not yet of the type goes by way of its
//! text, so each type needs one printer and one parser, and no pair of types needs anything.

pub mod array;
pub mod arrow;
mod interval;
mod limit;
pub mod moment;
pub mod number;
mod types;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::{self, Display, Write};

pub use self::limit::Limit;
use self::moment::{DAY, Order};
use self::number::Mark;
pub use self::types::Type;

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

/// How a source writes numbers and dates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Spelling {
    pub mark: Mark,
    pub order: Order,
    /// The first of the hundred years in which a year of two digits lies.
    pub century: Option<i64>,
    /// A time with no offset is in a zone that only the destination's server knows, and stays a `Timestamp` for it.
    /// Otherwise it is in UTC.
    pub is_local: bool,
}

impl Spelling {
    /// What PostgreSQL prints, and we do.
    pub const CANONICAL: Self = Self { mark: Mark::Point, order: Order::Unknown, century: None, is_local: false };

    /// For a value that we have printed, or that stands in one of PostgreSQL's literals.
    pub fn canonical(self) -> Self {
        Self { is_local: self.is_local, ..Self::CANONICAL }
    }
}

/// Why a type cannot hold a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    Malformed,
    OutOfRange,
    Inexact,
    TooLong,
    NotFinite,
    Zoned,
    NotAList,
    AmbiguousNumber,
    AmbiguousDate,
    NoCentury,
    MixedZones,
    NotIso,
    NotUtf8,
    Null,
    Empty,
}

impl Unfit {
    /// What follows the value in a message, and the way out.
    pub fn explain(self, kind: &str) -> (String, &'static str) {
        const WIDEN: &str = "Give the column a type that holds it: --cast COLUMN=text holds any value.";
        match self {
            Self::Malformed => {
                (format!("is not valid as {kind}"), "Mend it, or name the spelling of NULL with --null.")
            }
            Self::OutOfRange => (format!("is out of range for {kind}"), WIDEN),
            Self::Inexact => (format!("would be rounded as {kind}"), WIDEN),
            Self::TooLong => (format!("is too long for {kind}"), WIDEN),
            Self::NotFinite => (format!("cannot be stored as {kind} in Parquet or Delta"), WIDEN),
            Self::Zoned => (format!("has a time zone, which {kind} would lose"), "Use --cast COLUMN=timestamptz."),
            Self::NotAList => ("has more than one dimension, or does not start at 1, as a list must".into(), WIDEN),
            Self::AmbiguousNumber => (
                "is ambiguous: it is not clear what marks decimals and what thousands".into(),
                "Say which with --decimal-comma or --decimal-point, or keep it with --cast COLUMN=text.",
            ),
            Self::AmbiguousDate => (
                "is ambiguous: day, month and year could be in more than one order".into(),
                "Say which with --date-format DMY, MDY or YMD, or keep it with --cast COLUMN=text.",
            ),
            Self::NoCentury => (
                "is ambiguous: its year has no century".into(),
                "Give the earliest year that it could be, such as --century 1900, 1950 or 2000.",
            ),
            Self::MixedZones => (
                "is ambiguous in --where: of it and what it is compared with, just one has an offset".into(),
                "Write the constant as the file writes its times, since only the destination knows their zone.",
            ),
            Self::NotIso => (
                "has a date that does not start with its year".into(),
                "Inside a range, a composite or an array of arrays, write it as 2031-04-25.",
            ),
            Self::NotUtf8 => {
                ("is not text in UTF-8".into(), "--cast COLUMN=bytea keeps it as bytes, or as hex in text.")
            }
            Self::Null => ("is not allowed in this column of the destination".into(), "Give it a value."),
            Self::Empty => ("would be read as NULL in a partition column".into(), "Give it a value."),
        }
    }

    /// Then it is the file that needs a flag, and setting the row aside would not do.
    pub fn is_ambiguity(self) -> bool {
        matches!(self, Self::AmbiguousNumber | Self::AmbiguousDate | Self::NoCentury | Self::MixedZones)
    }
}

impl Type {
    /// `spelling` is how to read the value if it is text.
    #[inline]
    pub fn fit<'a>(&self, value: Value<'a>, spelling: Spelling) -> Result<Value<'a>, Unfit> {
        let is_unchanged = match (self, &value) {
            (_, Value::Null)
            | (Self::Text(None) | Self::Other | Self::Json { .. } | Self::Nested, Value::Text(_))
            | (Self::Boolean, Value::Boolean(_))
            | (Self::Real, Value::Real(_))
            | (Self::Double, Value::Double(_))
            | (Self::Date, Value::Date(_))
            | (Self::Time(6), Value::Time(_))
            | (Self::Timestamp(6), Value::Timestamp(_))
            | (Self::Instant(6), Value::Instant(_))
            | (Self::Bytes, Value::Bytes(_)) => true,
            (Self::Integer(range), Value::Integer(number)) => range.contains(number),
            _ => false,
        };
        if is_unchanged { Ok(value) } else { self.convert(value, spelling) }
    }

    fn convert<'a>(&self, value: Value<'a>, spelling: Spelling) -> Result<Value<'a>, Unfit> {
        match (self, value) {
            (Self::Double, Value::Real(number)) => Ok(Value::Double(number.into())),
            (Self::Real, Value::Double(number)) if f64::from(number as f32) == number => Ok(Value::Real(number as f32)),
            (Self::Instant(6), local @ Value::Timestamp(_)) if spelling.is_local => Ok(local),
            (Self::Instant(6), Value::Timestamp(micros)) => Ok(Value::Instant(micros)),
            (Self::Numeric(limits), Value::Number(digits)) => {
                number::within(&digits, *limits).map(|()| Value::Number(digits))
            }
            (Self::Array(element) | Self::List(element), Value::List(values)) => {
                values.into_iter().map(|value| element.fit(value, spelling)).collect::<Result<_, _>>().map(Value::List)
            }
            (Self::Json { .. }, list @ Value::List(_)) => Ok(Value::Text(array::json(&list).into())),
            (_, Value::Text(Cow::Borrowed(text))) => self.parse(text, spelling),
            (_, Value::Text(Cow::Owned(text))) => self.parse(&text, spelling).map(Value::into_owned),
            (_, other) => self.parse(&other.to_string(), spelling.canonical()).map(Value::into_owned),
        }
    }

    fn parse<'a>(&self, text: &'a str, spelling: Spelling) -> Result<Value<'a>, Unfit> {
        let word = text.trim_ascii();
        Ok(match self {
            Self::Text(Some(limit)) if text.len() > *limit && text.chars().count() > *limit => {
                return Err(Unfit::TooLong);
            }
            Self::Text(_) | Self::Other | Self::Json { .. } | Self::Nested => Value::Text(text.into()),
            Self::Boolean => Value::Boolean(boolean(word).ok_or(Unfit::Malformed)?),
            Self::Integer(range) => {
                let number = number::integer(word, spelling.mark)?;
                range.contains(&number).then_some(Value::Integer(number)).ok_or(Unfit::OutOfRange)?
            }
            Self::Real => Value::Real(number::float(word, spelling.mark, f32::DIGITS)?),
            Self::Double => Value::Double(number::float(word, spelling.mark, f64::DIGITS)?),
            Self::Numeric(_) => self.convert(Value::Number(number::plain(word, spelling.mark)?), spelling)?,
            Self::Money => {
                let mark = if word.contains('$') { Mark::Point } else { spelling.mark };
                Type::CENTS.parse(&word.replacen('$', "", 1), Spelling { mark, ..spelling })?.into_owned()
            }
            Self::Date => Value::Date(moment::parse(word, spelling)?.date()?),
            Self::Time(digits) => Value::Time(moment::with_digits(moment::time(word)?, *digits)?),
            Self::Timestamp(digits) => Value::Timestamp(moment::parse(word, spelling)?.timestamp(*digits)?),
            Self::Instant(digits) => {
                let moment = moment::parse(word, spelling)?;
                let micros = moment.instant(*digits)?;
                if spelling.is_local && moment.offset.is_none() {
                    Value::Timestamp(micros)
                } else {
                    Value::Instant(micros)
                }
            }
            Self::Bytes => Value::Bytes(match text.strip_prefix("\\x") {
                Some(digits) => hex::decode(digits).map_err(|_| Unfit::Malformed)?.into(),
                None if text.contains('\\') => return Err(Unfit::Malformed),
                None => text.as_bytes().into(),
            }),
            Self::Uuid => Value::Text(uuid::Uuid::try_parse(word).map_err(|_| Unfit::Malformed)?.to_string().into()),
            Self::Array(element) | Self::List(element) => {
                let literal = array::parse(word)?;
                let mut values = literal.elements.into_iter();
                match self {
                    _ if literal.is_list => Value::List(
                        values.map(|value| element.fit(value, spelling.canonical())).collect::<Result<_, _>>()?,
                    ),
                    Self::Array(_) => {
                        values.try_for_each(|value| element.check(value)).map(|()| Value::Text(word.into()))?
                    }
                    _ => return Err(Unfit::NotAList),
                }
            }
        })
    }

    /// Whether it holds a value that goes to the server as it is spelt, and the server will read it as we do.
    fn check(&self, value: Value) -> Result<(), Unfit> {
        let spelling = Spelling { order: Order::Year, ..Spelling::CANONICAL };
        match (self.element(), &value) {
            (element, Value::Text(text)) if element != self => {
                return array::parse(text.trim_ascii())?
                    .elements
                    .into_iter()
                    .try_for_each(|value| element.check(value));
            }
            (element, Value::Text(text)) if element.has_date() => {
                let moment = moment::parse(text.trim_ascii(), spelling);
                let moment = moment.map_err(|unfit| if unfit == Unfit::Inexact { unfit } else { Unfit::NotIso })?;
                if moment.offset.is_some() && !matches!(element, Self::Instant(_)) {
                    return Err(Unfit::Zoned);
                }
            }
            _ => {}
        }
        self.fit(value, spelling).map(drop)
    }
}

fn boolean(word: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 6]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
    let is_true = is_one_of(["t", "true", "y", "yes", "on", "1"]);
    (is_true || is_one_of(["f", "false", "n", "no", "off", "0"])).then_some(is_true)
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
            Self::List(values) => array::print(f, values),
        }
    }
}
