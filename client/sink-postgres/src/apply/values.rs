//! The forms in which values go to a subscriber. In each, a value is text that the subscriber's input function reads.
//! Only a parameter can take a huge `bytea` as it is.

use std::pin::pin;

use bytes::{BufMut, BytesMut};
use futures_util::SinkExt;
use pg_cdc_protocol::batch::MAX_MESSAGE;
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::{Row, Value};
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use tokio_postgres::Client;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};

use crate::destination::Destination;

/// COPY data is sent in pieces of about this size, so that the subscriber starts while we encode.
const COPY_CHUNK: usize = 64 << 10;

#[derive(Debug)]
pub enum Parameter<'a> {
    One(Value<'a>),
    Many(Array),
    /// The same arrays as one of two dimensions, since a statement in a sandbox has one parameter.
    Stacked(Vec<Array>),
}

/// The elements of a `varchar[]` in binary form, which needs no quoting.
#[derive(Clone, Debug, Default)]
pub struct Array {
    length: usize,
    elements: Vec<u8>,
}

impl Array {
    pub fn push(&mut self, value: Value) {
        self.length += 1;
        let Some(text) = value.text() else { return self.elements.put_i32(-1) };
        self.elements.put_u32(text.len() as u32);
        self.elements.put_slice(&text);
    }

    pub fn bytes(&self) -> usize {
        self.elements.len()
    }

    /// One for each column of these rows.
    pub fn columns<'v>(rows: impl Iterator<Item = Vec<Value<'v>>>) -> Vec<Self> {
        let mut arrays = Vec::new();
        for values in rows {
            arrays.resize_with(values.len(), Self::default);
            arrays.iter_mut().zip(values).for_each(|(array, value)| array.push(value));
        }
        arrays
    }
}

fn put_array(dimensions: &[usize], arrays: &[Array], out: &mut BytesMut) {
    let (may_hold_nulls, lower_bound) = (1, 1);
    let bounds = dimensions.iter().flat_map(|&length| [length as u32, lower_bound]);
    let header = [dimensions.len() as u32, may_hold_nulls, Type::VARCHAR.oid()].into_iter().chain(bounds);
    header.for_each(|field| out.put_u32(field));
    arrays.iter().for_each(|array| out.put_slice(&array.elements));
}

impl ToSql for Parameter<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        match self {
            Self::One(Value::Text(bytes) | Value::Bytea(bytes)) => out.put_slice(bytes),
            Self::One(Value::Null | Value::Unchanged) => return Ok(IsNull::Yes),
            Self::Many(array) => put_array(&[array.length], std::slice::from_ref(array), out),
            Self::Stacked(arrays) => {
                put_array(&[arrays.len(), arrays.first().map_or(0, |one| one.length)], arrays, out)
            }
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        match self {
            Self::One(Value::Bytea(_)) | Self::Many(_) | Self::Stacked(_) => Format::Binary,
            Self::One(_) => Format::Text,
        }
    }

    to_sql_checked!();
}

/// For a statement in a sandbox. A parameter there would have a type, and so need a cast where this needs none.
pub fn constant(value: Value) -> Result<String> {
    let Some(text) = value.text() else { return Ok("NULL".into()) };
    if text.len() > MAX_MESSAGE {
        let error = Error::new(&SqlState::PROGRAM_LIMIT_EXCEEDED, "a value prints as more than 1 GB");
        return Err(error.hint("It can be applied only to a table whose owner has the agent's rights."));
    }
    let not_utf8 = |_| Error::new(&SqlState::CHARACTER_NOT_IN_REPERTOIRE, "a value is not valid UTF-8");
    str::from_utf8(&text).map(escape_literal).map_err(not_utf8)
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
    let Some(text) = value.text() else { return data.put_slice(b"\\N") };
    let mut text = &text[..];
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
