//! Every symbol that PostgreSQL looks up in the library. `sql/1-catalog/library.sql` declares the functions.
//!
//! A database runs the SQL of an earlier release until it is updated, so a function keeps its name and arguments for
//! good.

#![allow(missing_docs, clippy::undocumented_unsafe_blocks, reason = "in what pgrx's macros generate")]

use std::ffi::CString;

use pg_cdc_protocol::{ColumnNumber, RelationId};
use pgrx::iter::SetOfIterator;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{pg_extern, pg_guard};

use super::encoding;
use super::error::OrRaise;
use super::field::Field;
use super::{altered, clock, commit, ddl, filter, hooks, publication, shared, slot, spi, wal, worker};
use crate::reader_state::ReaderState;
use crate::{browse, decoder, launcher, log_reader, mask, mentions, notifications, pending, remote};

/// A value of type text, in the database's encoding. pgrx would take a `String` only in UTF-8, so text travels as
/// bytes.
type Text = Vec<u8>;

fn text(string: String) -> Text {
    encoding::to_server(string.as_bytes()).into()
}

pgrx::pg_module_magic!();

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    // SAFETY: plain globals.
    let (is_preloading, is_upgrading) =
        unsafe { (pg_sys::process_shared_preload_libraries_in_progress, pg_sys::IsBinaryUpgrade) };
    altered::install(is_preloading);
    ddl::install();
    clock::install();
    // SAFETY: PostgreSQL has one thread. Under RUST_BACKTRACE, pgrx would add a trace to the errors that users see.
    unsafe { std::env::set_var("RUST_LIB_BACKTRACE", "0") };

    if is_preloading {
        hooks::install();
    }
    if is_preloading && !is_upgrading {
        shared::request();
        commit::install();
        worker::register_launcher();
    }
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn pg_cdc_launcher_main(_unused: Datum) {
    launcher::run();
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn pg_cdc_log_reader_main(_unused: Datum) {
    worker::serve(|state| &state.reader_pid, log_reader::run);
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn pg_cdc_decoder_main(_unused: Datum) {
    worker::serve(|state| &state.decoder_pid, decoder::run);
}

fn own_reader() -> Option<&'static ReaderState> {
    shared::reader_of(worker::database())
}

/// Whether the library is in `shared_preload_libraries`.
#[pg_extern]
fn is_preloaded() -> bool {
    shared::exists()
}

/// The release of this library.
#[pg_extern]
fn library_version() -> &'static str {
    env!("CARGO_PKG_VERSION")
}

/// The role whose rights are in force.
#[pg_extern]
fn caller() -> Oid {
    // SAFETY: a backend always has one.
    unsafe { pg_sys::GetUserId() }
}

/// Whether the procedure that asks may COMMIT.
#[pg_extern]
fn may_commit() -> bool {
    // SAFETY: reads SPI's stack, which may be empty.
    unsafe { pg_sys::SPI_inside_nonatomic_context() }
}

/// Whether this transaction holds a stronger lock on the relation than queries take.
#[pg_extern]
fn is_locked_for_ddl(relation: Oid) -> bool {
    altered::is_locked_for_ddl(relation)
}

/// Whether this transaction holds a stronger lock on the relation than reading takes.
#[pg_extern]
fn is_locked_for_writing(relation: Oid) -> bool {
    // SAFETY: looks in the backend's own table of locks, for any OID.
    unsafe { pg_sys::CheckRelationOidLockedByMe(relation, pg_sys::RowExclusiveLock as i32, true) }
}

/// Locks a type until the transaction ends: as ALTER TYPE ADD VALUE does, or just against that.
#[pg_extern]
fn lock_type(id: Oid, is_exclusive: bool) {
    let mode = if is_exclusive { pg_sys::ExclusiveLock } else { pg_sys::RowShareLock };
    // SAFETY: any OID can be locked.
    unsafe { pg_sys::LockDatabaseObject(pg_sys::TypeRelationId, id, 0, mode as i32) }
}

#[pg_extern]
fn start_decoding(table: Oid) {
    publication::add(table);
}

#[pg_extern]
fn stop_decoding(membership: Oid) {
    publication::remove(membership);
}

/// The lasting relations that this transaction has altered since `forget_alterations()`. NULL if that is not known.
#[pg_extern]
fn altered_relations() -> Option<Vec<Oid>> {
    altered::relations()
}

/// The domains that have lost a constraint since then.
#[pg_extern]
fn altered_domains() -> Vec<Oid> {
    altered::domains()
}

/// Whether this transaction may have altered the relation since `forget_alterations()`.
#[pg_extern]
fn may_be_altered(relation: Oid) -> bool {
    altered::may_include(relation)
}

#[pg_extern]
fn forget_alterations() {
    altered::forget();
}

/// The text of the last statement that fires event triggers.
#[pg_extern]
fn ddl_command() -> Option<Text> {
    ddl::command().map(text)
}

/// Whether an extension's script is running, so that whatever is created becomes a part of it.
#[pg_extern]
fn is_in_extension_script() -> bool {
    // SAFETY: a plain global.
    unsafe { pg_sys::creating_extension }
}

/// The `table_rewrite` event trigger. Only the parse tree tells a plain change of type from `USING`.
#[pg_extern]
fn on_rewrite(call: pg_sys::FunctionCallInfo) {
    // SAFETY: it is declared as an event trigger, and can be called in no other way.
    let columns = unsafe { ddl::rewritten_columns(call) };
    for column in columns.iter().map(|name| Field::Text(name)).chain([Field::Null]) {
        spi::query(c"SELECT cdc_internal.note_rewrite(pg_event_trigger_table_rewrite_oid(), $1)", &[column]);
    }
}

/// `pg_cdc.is_own_ddl`. Only once the library is loaded is it certain that a superuser set it.
#[pg_extern]
fn is_own_ddl() -> bool {
    ddl::is_own()
}

/// Runs a query under a new snapshot, whatever the transaction's isolation, and returns its first value, if any.
#[pg_extern]
fn run_at_latest_snapshot(query: &[u8]) -> Option<Text> {
    first_value(query, None)
}

/// Runs a query under a snapshot from just before this transaction dropped the relation, if it has.
#[pg_extern]
fn run_before_drop(relation: Oid, query: &[u8]) -> Option<Text> {
    first_value(query, ddl::dropping_command(relation))
}

fn first_value(query: &[u8], before: Option<pg_sys::CommandId>) -> Option<Text> {
    let value = spi::query_at_latest_snapshot(&CString::new(query).or_raise("the query"), before);
    (!value.is_empty()).then(|| text(String::from_utf8_lossy(&value).into_owned()))
}

/// Flushes all that is in the WAL, has the log reader read it, and returns where it ends.
#[pg_extern]
fn flush_log() -> i64 {
    let end = wal::inserted();
    wal::flush(end);
    own_reader().inspect(|state| state.announce(end)).inspect(|state| state.hurry());
    end.0.cast_signed()
}

/// Has the launcher look at the slots.
#[pg_extern]
fn wake_launcher() {
    shared::launcher().ring();
}

/// Ends this database's workers, and waits for them.
#[pg_extern]
fn stop_reader() {
    own_reader().inspect(|state| worker::stop_reader(state));
}

/// Has standbys keep a copy of this database's slot, or no longer. Nobody may be reading it.
#[pg_extern]
fn mark_for_failover(failover: bool) {
    slot::mark_for_failover(worker::database(), failover);
}

/// The log reader's state as JSON, or NULL where the launcher keeps none for this database.
#[pg_extern]
fn reader_report() -> Option<Text> {
    own_reader().map(ReaderState::report).map(text)
}

/// Has the log reader wake agents once this transaction has committed.
#[pg_extern]
fn defer_notification(publication: i32) {
    notifications::defer(publication);
}

/// The same at once.
#[pg_extern]
fn post_notification(publication: i32) {
    notifications::post(&[publication]);
    own_reader().inspect(|state| state.mail.ring());
}

/// Has the decoder hand on the next changes as soon as they have committed.
#[pg_extern]
fn hurry_decoder() {
    own_reader().inspect(|state| state.hurry());
}

/// Where the WAL ended when the server started, or was promoted.
#[pg_extern]
fn server_start_lsn() -> i64 {
    wal::at_start().0.cast_signed()
}

/// How far the clock has been set since the server started, in seconds.
#[pg_extern]
fn clock_offset() -> f64 {
    clock::offset()
}

#[pg_extern]
fn ask() -> i64 {
    remote::ask().cast_signed()
}

#[pg_extern]
fn last_question(known: i64) -> i64 {
    remote::last_question(known.cast_unsigned()).cast_signed()
}

#[pg_extern]
fn start_ingest() {
    remote::start();
}

#[pg_extern]
fn ingest(batches: &[u8], has_early_descriptions: bool) {
    remote::store(batches, has_early_descriptions);
}

#[pg_extern]
fn clean_between_batches(is_due: bool) -> bool {
    remote::clean(is_due)
}

/// The first transaction of a segment that a subscriber lacks, as JSON. A damaged one must not stop the status or the
/// log reader's cleanup, so it is left for the agent to report.
#[pg_extern]
fn first_pending(segment: &[u8], applied_lsn: &str) -> Option<String> {
    pending::first_after(segment, applied_lsn.parse().or_raise("the LSN")).ok()?
}

/// Whether a segment holds the row that `wanted` describes.
#[pg_extern]
fn segment_mentions(segment: &[u8], wanted: &[u8]) -> bool {
    serde_json::from_slice::<mentions::Wanted>(&encoding::to_utf8(wanted))
        .or_raise("the key")
        .is_in(segment)
        .or_raise("a queue segment")
}

/// The distinct texts that a segment has in one column of a table.
#[pg_extern]
fn segment_values(segment: &[u8], relation: Oid, number: i16) -> SetOfIterator<'static, Text> {
    let values = mentions::values(segment, RelationId(relation.to_u32()), ColumnNumber(number));
    SetOfIterator::new(values.or_raise("a queue segment").into_iter().map(text))
}

/// A segment's entries for people to read, each as JSON.
#[pg_extern]
fn segment_commands(segment: &[u8]) -> SetOfIterator<'static, Text> {
    SetOfIterator::new(browse::commands(segment).or_raise("a queue segment").into_iter().map(text))
}

/// Raises an error unless the text can stand between parentheses without reaching out of them.
#[pg_extern]
fn check_expression(expression: &[u8]) {
    filter::check_syntax(&CString::new(expression).or_raise("the expression"));
}

/// The union of two update masks.
#[pg_extern]
fn mask_or(one: &[u8], other: &[u8]) -> Vec<u8> {
    mask::union(one, other)
}
