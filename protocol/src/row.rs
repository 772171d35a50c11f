//! A row's values, in pgoutput's `TupleData` layout. The queue keeps that layout, so most rows are
//! copied into it unopened.

use std::borrow::Cow;

use crate::FormatError;
use crate::wire::{Cursor, put_counted};

/// One column of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value<'a> {
    /// SQL's NULL.
    Null,
    /// Not sent: a large value that an update left alone, or a column outside the key of an old row.
    Unchanged,
    /// What the type's output function printed.
    Text(&'a [u8]),
    /// A `bytea` of at least [`Value::HUGE`] bytes, which our own decoder does not print.
    Bytea(&'a [u8]),
}

impl<'a> Value<'a> {
    /// From this size on, a value is not copied without need.
    pub const HUGE: usize = 8 << 20;

    #[inline]
    fn parse(cursor: &mut Cursor<'a>) -> Result<Self, FormatError> {
        match cursor.u8()? {
            b'n' => Ok(Self::Null),
            b'u' => Ok(Self::Unchanged),
            b't' => cursor.counted().map(Self::Text),
            b'b' => cursor.counted().map(Self::Bytea),
            tag => Err(FormatError::UnknownTag { what: "kind of value", tag }),
        }
    }

    /// Appends it as a row has it.
    pub fn put(self, out: &mut Vec<u8>) {
        match self {
            Self::Null => out.push(b'n'),
            Self::Unchanged => out.push(b'u'),
            Self::Text(bytes) | Self::Bytea(bytes) => {
                out.push(if matches!(self, Self::Text(_)) { b't' } else { b'b' });
                put_counted(out, bytes);
            }
        }
    }

    /// As PostgreSQL prints it. `None` for NULL, and for one that was not sent.
    #[inline]
    pub fn text(self) -> Option<Cow<'a, [u8]>> {
        let digits = |byte: &u8| [byte >> 4, byte & 15].map(|half| b"0123456789abcdef"[usize::from(half)]);
        match self {
            Self::Null | Self::Unchanged => None,
            Self::Text(text) => Some(text.into()),
            Self::Bytea(bytes) => Some(br"\x".iter().copied().chain(bytes.iter().flat_map(digits)).collect()),
        }
    }

    /// This value, or `old` where it was not sent.
    pub fn or(self, old: Self) -> Self {
        if self == Self::Unchanged { old } else { self }
    }
}

/// An encoded row that is known to be well formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Row<'a> {
    width: u16,
    values: &'a [u8],
}

impl<'a> Row<'a> {
    pub(crate) fn parse(cursor: &mut Cursor<'a>) -> Result<Self, FormatError> {
        let width = cursor.u16()?;
        let start = cursor.0;
        for _ in 0..width {
            Value::parse(cursor)?;
        }
        Ok(Self { width, values: &start[..start.len() - cursor.0.len()] })
    }

    /// Encodes `values` in `buffer`, replacing what it held.
    pub fn encode<'v>(values: impl IntoIterator<Item = Value<'v>>, buffer: &'a mut Vec<u8>) -> Self {
        buffer.clear();
        let mut width = 0;
        for value in values {
            width += 1;
            value.put(buffer);
        }
        Self { width, values: buffer }
    }

    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.width.to_be_bytes());
        out.extend_from_slice(self.values);
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width.into()
    }

    /// The bytes that it takes.
    pub fn size(&self) -> usize {
        self.values.len()
    }

    /// The values, in column order.
    pub fn values(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let mut cursor = Cursor(self.values);
        std::iter::from_fn(move || Value::parse(&mut cursor).ok())
    }
}
