//! The types that the copy engine tells apart, and their names in SQL.

use std::fmt;
use std::ops::RangeInclusive;

/// Times and timestamps carry their number of digits after the second.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean,
    Integer(RangeInclusive<i64>),
    Real,
    Double,
    /// With its precision and scale.
    Numeric(Option<(i32, i32)>),
    Money,
    Date,
    Time(u32),
    Timestamp(u32),
    /// A timestamp with time zone.
    Instant(u32),
    Bytes,
    /// Of at most so many characters.
    Text(Option<usize>),
    Uuid,
    Json {
        is_binary: bool,
    },
    /// One that only a server can parse. It travels as text.
    Other,
    /// PostgreSQL's, of any shape.
    Array(Box<Type>),
    /// Parquet's, of one dimension.
    List(Box<Type>),
    /// A struct, a map or a list of such. Outside Parquet it is JSON.
    Nested,
}

impl Type {
    pub const SMALLINT: Self = Self::Integer(i16::MIN as i64..=i16::MAX as i64);
    pub const INTEGER: Self = Self::Integer(i32::MIN as i64..=i32::MAX as i64);
    pub const BIGINT: Self = Self::Integer(i64::MIN..=i64::MAX);
    pub const TEXT: Self = Self::Text(None);
    pub(super) const CENTS: Self = Self::Numeric(Some((19, 2)));

    /// For a name as `format_type` prints it, or as people type it.
    pub fn named(name: &str) -> Self {
        let name = name.trim().to_ascii_lowercase();
        if let Some(element) = name.strip_suffix("[]") {
            return match Self::named(element) {
                Self::Other => Self::Other,
                array @ Self::Array(_) => array,
                element => Self::Array(element.into()),
            };
        }
        let (before, rest) = name.split_once('(').unwrap_or((&name, ")"));
        let Some((limits, after)) = rest.split_once(')') else { return Self::Other };
        let limits = limits.split_terminator(',').map(|limit| limit.trim().parse::<i32>());
        let Ok(limits) = limits.collect::<Result<Vec<_>, _>>() else { return Self::Other };
        let length = limits.first().map(|limit| limit.unsigned_abs() as usize);
        let digits = length.map_or(6, |digits| digits.min(6) as u32);
        match (format!("{}{after}", before.trim_end()).as_str(), &limits[..]) {
            ("boolean" | "bool", []) => Self::Boolean,
            ("smallint" | "int2", []) => Self::SMALLINT,
            ("integer" | "int" | "int4", []) => Self::INTEGER,
            ("bigint" | "int8", []) => Self::BIGINT,
            ("real" | "float4", []) => Self::Real,
            ("double precision" | "double" | "float8" | "float", []) => Self::Double,
            ("numeric" | "decimal", []) => Self::Numeric(None),
            ("numeric" | "decimal", &[precision @ 1..=1000]) => Self::Numeric(Some((precision, 0))),
            ("numeric" | "decimal", &[precision @ 1..=1000, scale @ -1000..=1000]) => {
                Self::Numeric(Some((precision, scale)))
            }
            ("money", []) => Self::Money,
            ("date", []) => Self::Date,
            ("time" | "time without time zone", _) => Self::Time(digits),
            ("timestamp" | "timestamp without time zone", _) => Self::Timestamp(digits),
            ("timestamptz" | "timestamp with time zone", _) => Self::Instant(digits),
            ("bytea", []) => Self::Bytes,
            ("text" | "string" | "varchar" | "character varying" | "bpchar", _) => Self::Text(length),
            ("char" | "character", _) => Self::Text(length.or(Some(1))),
            ("name", []) => Self::Text(Some(63)),
            ("uuid", []) => Self::Uuid,
            ("json", []) => Self::Json { is_binary: false },
            ("jsonb", []) => Self::Json { is_binary: true },
            _ => Self::Other,
        }
    }

    /// Itself, or what it is an array of.
    pub fn element(&self) -> &Self {
        if let Self::Array(element) | Self::List(element) = self { element } else { self }
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::Real | Self::Double | Self::Numeric(_) | Self::Money)
    }

    pub fn has_date(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp(_) | Self::Instant(_))
    }

    /// Whether the empty string is one of its values.
    pub fn has_empty_value(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Other | Self::Bytes)
    }

    /// The type that holds the values of both, where they are of a kind.
    pub fn join(&self, other: &Self) -> Option<Self> {
        let digits = |kind: &Self| match kind {
            Self::Integer(range) => Some((range.end().ilog10() as i32 + 1, 0)),
            Self::Numeric(limits) => limits.map(|(precision, scale)| (precision - scale, scale)),
            _ => None,
        };
        Some(match (self, other) {
            _ if self == other => self.clone(),
            (Self::Integer(one), Self::Integer(other)) => {
                Self::Integer(*one.start().min(other.start())..=*one.end().max(other.end()))
            }
            (Self::Integer(_) | Self::Numeric(_), Self::Integer(_) | Self::Numeric(_)) => {
                Self::Numeric(digits(self).zip(digits(other)).map(|(one, other)| {
                    let scale = one.1.max(other.1);
                    ((one.0.max(other.0) + scale).min(38), scale)
                }))
            }
            (Self::Real | Self::Double, number) | (number, Self::Real | Self::Double) if number.is_number() => {
                Self::Double
            }
            (Self::Timestamp(one), Self::Timestamp(other)) => Self::Timestamp(*one.max(other)),
            (Self::Instant(one), Self::Instant(other)) => Self::Instant(*one.max(other)),
            (Self::Date, Self::Timestamp(_)) | (Self::Timestamp(_), Self::Date) => Self::Timestamp(6),
            (Self::Text(_), Self::Text(_)) => Self::TEXT,
            (Self::List(one), Self::List(other)) => Self::List(one.join(other)?.into()),
            _ => return None,
        })
    }
}

/// The PostgreSQL type that holds it.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "boolean",
            Self::Integer(range) if *range.end() <= i16::MAX.into() => "smallint",
            Self::Integer(range) if *range.end() <= i32::MAX.into() => "integer",
            Self::Integer(_) => "bigint",
            Self::Real => "real",
            Self::Double => "double precision",
            Self::Numeric(None) => "numeric",
            Self::Numeric(Some((precision, scale))) => return write!(f, "numeric({precision},{scale})"),
            Self::Money => "money",
            Self::Date => "date",
            Self::Time(6) => "time",
            Self::Timestamp(6) => "timestamp",
            Self::Instant(6) => "timestamptz",
            Self::Time(digits) => return write!(f, "time({digits})"),
            Self::Timestamp(digits) => return write!(f, "timestamp({digits})"),
            Self::Instant(digits) => return write!(f, "timestamptz({digits})"),
            Self::Bytes => "bytea",
            Self::Text(Some(length)) => return write!(f, "varchar({length})"),
            Self::Text(None) | Self::Other => "text",
            Self::Uuid => "uuid",
            Self::Json { is_binary: false } => "json",
            Self::Json { is_binary: true } | Self::Nested => "jsonb",
            Self::Array(element) | Self::List(element) => return write!(f, "{element}[]"),
        })
    }
}
