//! A value on its way into PostgreSQL.

use pg_cdc_protocol::{Lsn, Xid};
use pgrx::pg_sys::{self, Datum, Oid};

use super::encoding;

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Null,
    /// In UTF-8. For a column, the text form of whatever type it has.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Boolean(bool),
    Integer(i32),
    Integers(&'a [i32]),
    Bigint(i64),
    Lsn(Lsn),
    Xid(Xid),
    /// Microseconds since 2000.
    Time(i64),
}

impl Field<'_> {
    pub(super) fn type_oid(self) -> Oid {
        match self {
            Self::Null | Self::Text(_) => pg_sys::TEXTOID,
            Self::Bytes(_) => pg_sys::BYTEAOID,
            Self::Boolean(_) => pg_sys::BOOLOID,
            Self::Integer(_) => pg_sys::INT4OID,
            Self::Integers(_) => pg_sys::INT4ARRAYOID,
            Self::Bigint(_) => pg_sys::INT8OID,
            Self::Lsn(_) => pg_sys::PG_LSNOID,
            Self::Xid(_) => pg_sys::XID8OID,
            Self::Time(_) => pg_sys::TIMESTAMPTZOID,
        }
    }

    /// A datum of that type, in the current memory context.
    pub(super) fn datum(self) -> Option<Datum> {
        Some(match self {
            Self::Null => return None,
            Self::Text(text) => return Field::Bytes(&encoding::to_server(text)).datum(),
            Self::Bytes(bytes) => {
                let length = bytes.len().try_into().unwrap_or(i32::MAX);
                // SAFETY: text and bytea have one layout; a length past the limit is an ERROR before any read.
                Datum::from(unsafe { pg_sys::cstring_to_text_with_len(bytes.as_ptr().cast(), length) })
            }
            Self::Boolean(value) => Datum::from(value),
            Self::Integer(value) => Datum::from(value),
            Self::Integers(values) => {
                let mut values: Vec<_> = values.iter().map(|&value| Datum::from(value)).collect();
                let (count, align) = (values.len() as i32, pg_sys::TYPALIGN_INT as _);
                // SAFETY: these are the length, passing and alignment of int4, and the values are copied.
                Datum::from(unsafe {
                    pg_sys::construct_array(values.as_mut_ptr(), count, pg_sys::INT4OID, 4, true, align)
                })
            }
            Self::Bigint(value) | Self::Time(value) => Datum::from(value),
            Self::Lsn(Lsn(value)) | Self::Xid(Xid(value)) => Datum::from(value),
        })
    }
}
