//! Running a row filter, from the tree that `sql/2-descriptions/filters.sql` had the server make and check.
//!
//! The tree holds only built-in, immutable functions and built-in types, so no DDL can change what it does.

use std::ffi::{CStr, CString};

use pg_cdc_protocol::{Column, Value};
use pgrx::pg_sys::{self, Datum, Oid};

use super::error::{Activity, Failure, OrRaise};
use super::transaction::try_data;

/// A filter that is ready to run. All that it needs is in a memory context of its own, and outlives transactions.
pub struct Filter {
    memory: pg_sys::MemoryContext,
    condition: *mut pg_sys::ExprState,
    context: *mut pg_sys::ExprContext,
    inputs: Vec<Input>,
}

/// How a column's text becomes its value in the slot that the tree reads.
struct Input {
    index: usize,
    function: Oid,
    parameter: Oid,
    typmod: i32,
}

impl Filter {
    /// `columns` are those that the tree reads. It needs a transaction.
    pub fn new(tree: &str, columns: &[&Column]) -> Self {
        let tree = CString::new(tree).or_raise("a row filter");
        let width = columns.iter().map(|column| column.number.0).max().unwrap_or(0);
        // SAFETY: the slot has the tree's columns at their numbers and with their types. The rest are never read.
        unsafe {
            let sizes = (pg_sys::ALLOCSET_SMALL_INITSIZE as usize, pg_sys::ALLOCSET_SMALL_MAXSIZE as usize);
            let name = c"pg_cdc row filter".as_ptr();
            let memory = pg_sys::AllocSetContextCreateInternal(pg_sys::TopMemoryContext, name, 0, sizes.0, sizes.1);
            let outer = pg_sys::MemoryContextSwitchTo(memory);

            let descriptor = pg_sys::CreateTemplateTupleDesc(width.into());
            for number in 1..=width {
                let column = columns.iter().find(|column| column.number.0 == number);
                let type_oid = column.map_or(pg_sys::BOOLOID, |column| column.type_oid.into());
                pg_sys::TupleDescInitEntry(descriptor, number, std::ptr::null(), type_oid, -1, 0);
            }
            let context = pg_sys::CreateStandaloneExprContext();
            (*context).ecxt_scantuple = pg_sys::MakeTupleTableSlot(descriptor, &raw const pg_sys::TTSOpsVirtual);
            pg_sys::ExecStoreAllNullTuple((*context).ecxt_scantuple);
            let expression = pg_sys::stringToNode(tree.as_ptr()).cast();
            let inputs = columns.iter().map(|column| {
                let (mut function, mut parameter) = (Oid::INVALID, Oid::INVALID);
                pg_sys::getTypeInputInfo(column.type_oid.into(), &mut function, &mut parameter);
                Input { index: column.number.0 as usize - 1, function, parameter, typmod: column.typmod }
            });
            let mut filter = Self { memory, condition: std::ptr::null_mut(), context, inputs: inputs.collect() };
            // Planning computes what is constant, which can fail.
            let _ = try_computing(|| {
                pg_sys::CurrentMemoryContext = memory;
                filter.condition = pg_sys::ExecInitExpr(pg_sys::expression_planner(expression), std::ptr::null_mut());
            });
            pg_sys::MemoryContextSwitchTo(outer);
            filter
        }
    }

    /// Whether it is true for a row, given the values of its columns. It may fail, as a division by zero does.
    pub fn holds<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> Result<bool, Failure> {
        if self.condition.is_null() {
            return Err(Failure::new(
                pgrx::PgSqlErrorCode::ERRCODE_DATA_EXCEPTION,
                "a constant in it cannot be computed",
            ));
        }
        let mut holds = false;
        // SAFETY: each datum is made by its column's input function, and lives until the next row resets its memory.
        try_computing(|| unsafe {
            let (slot, row_memory) = ((*self.context).ecxt_scantuple, (*self.context).ecxt_per_tuple_memory);
            pg_sys::MemoryContextReset(row_memory);
            pg_sys::CurrentMemoryContext = row_memory;
            for (&Input { index, function, parameter, typmod }, value) in self.inputs.iter().zip(values) {
                let Some(text) = value.text() else {
                    (*(*slot).tts_values.add(index), *(*slot).tts_isnull.add(index)) = (Datum::null(), true);
                    continue;
                };
                let text = super::encoding::to_server(&text);
                let text = pg_sys::pnstrdup(text.as_ptr().cast(), text.len());
                *(*slot).tts_values.add(index) = pg_sys::OidInputFunctionCall(function, text, parameter, typmod);
                *(*slot).tts_isnull.add(index) = false;
            }
            let mut is_null = false;
            holds = pg_sys::ExecEvalExpr(self.condition, self.context, &mut is_null).value() != 0 && !is_null;
        })?;
        Ok(holds)
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        // An error ends the process, and may have left us inside that context.
        if !std::thread::panicking() {
            // SAFETY: nothing else points into it.
            unsafe { pg_sys::MemoryContextDelete(self.memory) };
        }
    }
}

fn try_computing(body: impl FnOnce()) -> Result<(), Failure> {
    try_data(|| Activity::Computing.run(body))
}

/// PL/pgSQL's grammar for an expression has no second statement, and no parenthesis without its partner.
pub(super) fn check_syntax(expression: &CStr) {
    // SAFETY: the tree is left to the caller's memory context.
    unsafe { pg_sys::raw_parser(expression.as_ptr(), pg_sys::RawParseMode::RAW_PARSE_PLPGSQL_EXPR) };
}
