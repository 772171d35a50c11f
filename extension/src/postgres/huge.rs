//! Huge strings and `bytea`, which pass pgoutput by.
//!
//! pgoutput prints a change's old and new row into one buffer of at most 1 GB, and `bytea` at twice its length. So it
//! gets a random token in place of each such value, and the value is put back into its message.

use std::hash::{BuildHasher, RandomState};

use pg_cdc_protocol::Value;
use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use pgrx::pg_sys::{self, Datum, HeapTuple, HeapTupleData};

use super::error::Failure;
use super::field::Field;
use super::{encoding, version};

/// An old and a new row, neither of which PostgreSQL could store if it were larger.
const MAX_MESSAGE: usize = 2 << 30;

/// The values that have been taken out of a change.
#[derive(Default)]
pub(super) struct Huge {
    values: Vec<Taken>,
    /// The tuples that have tokens, each with what it was.
    tuples: Vec<(HeapTuple, HeapTupleData)>,
    /// Null until it is needed.
    memory: pg_sys::MemoryContext,
}

struct Taken {
    /// As the message will have it.
    token: Vec<u8>,
    datum: Datum,
    is_bytea: bool,
}

impl Huge {
    /// The change must be to a row of `relation`, and is not itself again until this is dropped.
    pub(super) unsafe fn take(relation: pg_sys::Relation, change: *mut pg_sys::ReorderBufferChange) -> Self {
        let mut huge = Self::default();
        // SAFETY: see above. However well a huge value compresses, it is out of line or more than a page.
        unsafe {
            for tuple in version::tuples(change).into_iter().filter(|tuple| !tuple.is_null()) {
                let has_external = u32::from((*(*tuple).t_data).t_infomask) & pg_sys::HEAP_HASEXTERNAL != 0;
                if has_external || (*tuple).t_len > pg_sys::BLCKSZ {
                    huge.take_from(tuple, (*relation).rd_att);
                }
            }
        }
        huge
    }

    unsafe fn take_from(&mut self, tuple: HeapTuple, descriptor: pg_sys::TupleDesc) {
        // SAFETY: both arrays have a place for each attribute, and each of the three types is a varlena.
        unsafe {
            let (attributes, before) = (pgrx::PgTupleDesc::from_pg_unchecked(descriptor), self.values.len());
            let (mut datums, mut nulls) = (vec![Datum::null(); attributes.len()], vec![true; attributes.len()]);
            pg_sys::heap_deform_tuple(tuple, descriptor, datums.as_mut_ptr(), nulls.as_mut_ptr());
            let outer = pg_sys::CurrentMemoryContext;
            for ((attribute, datum), &is_null) in attributes.iter().zip(&mut datums).zip(&nulls) {
                let has_type = [pg_sys::BYTEAOID, pg_sys::TEXTOID, pg_sys::VARCHAROID].contains(&attribute.atttypid);
                if has_type && !is_null && is_huge(*datum) {
                    self.enter_memory();
                    *datum = self.replace(*datum, attribute.atttypid == pg_sys::BYTEAOID);
                }
            }
            if self.values.len() > before {
                let formed = pg_sys::heap_form_tuple(descriptor, datums.as_mut_ptr(), nulls.as_mut_ptr());
                self.tuples.push((tuple, *tuple));
                ((*tuple).t_data, (*tuple).t_len) = ((*formed).t_data, (*formed).t_len);
            }
            pg_sys::CurrentMemoryContext = outer;
        }
    }

    fn enter_memory(&mut self) {
        // SAFETY: the new context is a child of the current one, which an error resets.
        unsafe {
            if self.memory.is_null() {
                let (name, size) = (c"pg_cdc huge values".as_ptr(), pg_sys::ALLOCSET_SMALL_INITSIZE as usize);
                self.memory = pg_sys::AllocSetContextCreateInternal(pg_sys::CurrentMemoryContext, name, 0, size, size);
            }
            pg_sys::CurrentMemoryContext = self.memory;
        }
    }

    /// Returns the token.
    fn replace(&mut self, datum: Datum, is_bytea: bool) -> Datum {
        let random = RandomState::new().hash_one(self.values.len()).to_be_bytes();
        let (printed, mut token) = (Value::Bytea(&random).text().unwrap_or_default(), Vec::new());
        Value::Text(&printed).put(&mut token);
        self.values.push(Taken { token, datum, is_bytea });
        Field::Bytes(if is_bytea { &random } else { &printed }).datum().unwrap_or(datum)
    }

    /// The message with the values in it, unless it has no token.
    pub(super) fn fill(&self, mut message: &[u8]) -> Option<Vec<u8>> {
        let mut filled = Vec::new();
        for Taken { token, datum, is_bytea } in &self.values {
            // pgoutput leaves some columns out.
            let Some(at) = message.windows(token.len()).position(|window| window == token) else { continue };
            filled.extend_from_slice(&message[..at]);
            message = &message[at + token.len()..];
            // SAFETY: the datum lasts as long as the change, and a copy of it is ours to free.
            unsafe {
                let whole = pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr());
                let bytes = pgrx::varlena_to_byte_slice(whole);
                if filled.len() + bytes.len() > MAX_MESSAGE {
                    Failure::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "the row is too large").raise();
                }
                match is_bytea {
                    true => Value::Bytea(bytes).put(&mut filled),
                    false => Value::Text(&encoding::to_utf8(bytes)).put(&mut filled),
                }
                if whole != datum.cast_mut_ptr() {
                    pg_sys::pfree(whole.cast());
                }
            }
        }
        (!filled.is_empty()).then(|| {
            filled.extend_from_slice(message);
            filled
        })
    }
}

/// Streaming survives some errors, and then counts the change's memory by its tuples.
impl Drop for Huge {
    fn drop(&mut self) {
        // SAFETY: the change is still there, and nothing else points into the context.
        unsafe {
            self.tuples.iter().for_each(|&(tuple, was)| *tuple = was);
            if !self.memory.is_null() {
                pg_sys::MemoryContextDelete(self.memory);
            }
        }
    }
}

/// A value that is still on disk is one that an update has left alone, and is not sent.
unsafe fn is_huge(varlena: Datum) -> bool {
    // SAFETY: the datum is a varlena.
    unsafe {
        let is_on_disk = pgrx::varatt_is_1b_e(varlena.cast_mut_ptr())
            && u32::from(pgrx::vartag_external(varlena.cast_mut_ptr())) == pg_sys::vartag_external::VARTAG_ONDISK;
        !is_on_disk && pg_sys::toast_raw_datum_size(varlena) >= Value::HUGE + pg_sys::VARHDRSZ
    }
}
