//! The forms in which values go to a subscriber. In each, a value is text that the subscriber's input function reads.

use std::error::Error;
use std::pin::pin;

use bytes::{BufMut, BytesMut};
use futures_util::SinkExt;
use pg_cdc_protocol::{Row, Value};
use tokio_postgres::Client;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};

use crate::agent::destination::Destination;
use crate::name::list;

/// COPY data is sent in pieces of about this size, so that the subscriber starts while we encode.
const COPY_CHUNK: usize = 64 << 10;

#[derive(Debug)]
pub enum Parameter<'a> {
    One(Value<'a>),
    Many(Array),
}

/// A `varchar[]` in binary form, which needs no quoting.
#[derive(Debug)]
pub struct Array(Vec<u8>);

impl Array {
    /// `length` values must follow.
    pub fn new(length: usize) -> Self {
        let (dimensions, may_hold_nulls, lower_bound) = (1, 1, 1);
        let header = [dimensions, may_hold_nulls, Type::VARCHAR.oid(), length as u32, lower_bound];
        Self(header.into_iter().flat_map(u32::to_be_bytes).collect())
    }

    pub fn push(&mut self, value: Value) {
        let Value::Text(text) = value else { return self.0.put_i32(-1) };
        self.0.put_u32(text.len() as u32);
        self.0.put_slice(text);
    }
}

impl ToSql for Parameter<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        out.put_slice(match self {
            Self::One(Value::Text(text)) => text,
            Self::One(_) => return Ok(IsNull::Yes),
            Self::Many(Array(bytes)) => bytes,
        });
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        match self {
            Self::One(_) => Format::Text,
            Self::Many(_) => Format::Binary,
        }
    }

    to_sql_checked!();
}

pub async fn copy(
    subscriber: &Client,
    destination: &Destination,
    rows: &[Row<'_>],
) -> Result<u64, tokio_postgres::Error> {
    let columns = list(destination.columns.iter().map(|column| &column.name));
    let mut sink = pin!(subscriber.copy_in(&format!("COPY {} ({columns}) FROM STDIN", destination.name)).await?);
    let mut data = BytesMut::new();
    for row in rows {
        for (index, value) in row.values().enumerate() {
            put_copy_value(&mut data, value);
            data.put_u8(if index + 1 == row.width() { b'\n' } else { b'\t' });
        }
        if data.len() >= COPY_CHUNK {
            sink.send(data.split().freeze()).await?;
        }
    }
    sink.send(data.freeze()).await?;
    sink.finish().await
}

/// COPY's text format.
fn put_copy_value(data: &mut BytesMut, value: Value) {
    let Value::Text(mut text) = value else { return data.put_slice(b"\\N") };
    let is_special = |byte: &u8| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r');
    // A search that does not stop early is vectorized.
    if !text.iter().fold(false, |has_special, byte| has_special | is_special(byte)) {
        return data.put_slice(text);
    }
    while let Some(special) = text.iter().position(is_special) {
        data.put_slice(&text[..special]);
        data.put_slice(match text[special] {
            b'\t' => b"\\t",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => b"\\\\",
        });
        text = &text[special + 1..];
    }
    data.put_slice(text);
}
