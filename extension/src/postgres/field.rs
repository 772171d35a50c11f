//! A value on its way into PostgreSQL.

use pg_cdc_protocol::{Lsn, Xid};
use pgrx::pg_sys::{self, Datum, Oid};

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Null,
    /// In the database's encoding. For a column, the text form of whatever type it has.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Integer(i32),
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
            Self::Integer(_) => pg_sys::INT4OID,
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
            Self::Text(bytes) | Self::Bytes(bytes) => {
                let length = bytes.len().try_into().unwrap_or(i32::MAX);
                // SAFETY: text and bytea have one layout; a length past the limit is an ERROR before any read.
                Datum::from(unsafe { pg_sys::cstring_to_text_with_len(bytes.as_ptr().cast(), length) })
            }
            Self::Integer(value) => Datum::from(value),
            Self::Bigint(value) | Self::Time(value) => Datum::from(value),
            Self::Lsn(Lsn(value)) | Self::Xid(Xid(value)) => Datum::from(value),
        })
    }
}
