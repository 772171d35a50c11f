//! Background workers: starting and stopping them, and what each does first.

use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pg_cdc_protocol::{Lsn, settings};
use pgrx::PgSqlErrorCode::ERRCODE_CONFIGURATION_LIMIT_EXCEEDED;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{PgTryBuilder, pg_guard};

use super::error::Failure;
use super::{OWN_ORIGIN, latch, shared, version};
use crate::reader_state::ReaderState;

unsafe extern "C-unwind" {
    // The functions themselves, not pgrx's guarded wrappers: they run as signal handlers.
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
    fn kill(pid: c_int, signal: c_int) -> c_int;
}

#[derive(Clone, Copy)]
pub enum Role {
    Launcher,
    LogReader,
    Decoder,
}

impl Role {
    fn describe(self) -> pg_sys::BackgroundWorker {
        let (name, function) = match self {
            Self::Launcher => ("pg_cdc launcher", "pg_cdc_launcher_main"),
            Self::LogReader => ("pg_cdc log reader", "pg_cdc_log_reader_main"),
            Self::Decoder => ("pg_cdc decoder", "pg_cdc_decoder_main"),
        };
        let mut worker = pg_sys::BackgroundWorker {
            bgw_flags: (pg_sys::BGWORKER_SHMEM_ACCESS | pg_sys::BGWORKER_BACKEND_DATABASE_CONNECTION) as c_int,
            bgw_start_time: pg_sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
            bgw_restart_time: pg_sys::BGW_NEVER_RESTART,
            ..Default::default()
        };
        let copy = |field: &mut [c_char], text: &str| {
            field.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from as c_char)
        };
        copy(&mut worker.bgw_name, name);
        copy(&mut worker.bgw_type, name);
        copy(&mut worker.bgw_library_name, "pg_cdc");
        copy(&mut worker.bgw_function_name, function);
        worker
    }
}

/// What a log reader or decoder is told when it starts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Assignment {
    pub reader: usize,
    pub database: Oid,
    /// For a decoder: where it sends, and where it starts.
    pub pipe: pg_sys::dsm_handle,
    pub start: Lsn,
}

const _: () = assert!(size_of::<Assignment>() <= pg_sys::BGW_EXTRALEN as usize);

impl Assignment {
    /// `reader` is an index into [`shared::readers`].
    pub fn new(reader: usize, database: Oid) -> Self {
        Self { reader, database, pipe: 0, start: Lsn(0) }
    }
}

/// A worker that this process started. Our latch is set when it ends.
pub struct Worker(*mut pg_sys::BackgroundWorkerHandle);

impl Worker {
    /// Not inside a transaction, whose end would free the handle.
    pub fn start(role: Role, assignment: Assignment) -> Result<Self, Failure> {
        let (mut worker, mut handle) = (role.describe(), std::ptr::null_mut());
        // SAFETY: an assignment fits into `bgw_extra`, and the description is copied.
        let is_started = unsafe {
            worker.bgw_extra.as_mut_ptr().cast::<Assignment>().write_unaligned(assignment);
            worker.bgw_notify_pid = pg_sys::MyProcPid;
            pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle)
        };
        is_started.then_some(Self(handle)).ok_or_else(|| {
            Failure::new(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "no background worker is free for pg_cdc")
                .with_hint("Each enabled database takes two: raise max_worker_processes, and restart the server.")
        })
    }

    pub(super) fn handle(&self) -> *mut pg_sys::BackgroundWorkerHandle {
        self.0
    }

    pub fn has_ended(&self) -> bool {
        // SAFETY: the handle is valid until `forget`.
        unsafe { pg_sys::GetBackgroundWorkerPid(self.0, &mut 0) == pg_sys::BgwHandleStatus::BGWH_STOPPED }
    }

    pub fn terminate(&self) {
        // SAFETY: as above.
        unsafe { pg_sys::TerminateBackgroundWorker(self.0) }
    }

    pub fn forget(self) {
        // SAFETY: `self` is consumed.
        unsafe { pg_sys::pfree(self.0.cast()) }
    }
}

/// Only while `shared_preload_libraries` is being loaded.
pub(super) fn register_launcher() {
    let mut launcher = pg_sys::BackgroundWorker { bgw_restart_time: 1, ..Role::Launcher.describe() };
    // SAFETY: the description is copied.
    unsafe { pg_sys::RegisterBackgroundWorker(&mut launcher) }
}

/// A worker's first call. SIGTERM then ends it at the next check for interrupts, however busy it is.
pub fn connect(database: Option<Oid>) {
    // SAFETY: this is the prologue of any background worker. The user is the bootstrap superuser.
    unsafe {
        version::pqsignal(pg_sys::SIGTERM as c_int, Some(die));
        version::pqsignal(pg_sys::SIGHUP as c_int, Some(SignalHandlerForConfigReload));
        pg_sys::BackgroundWorkerUnblockSignals();
        let database = database.unwrap_or(Oid::INVALID);
        pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, pg_sys::BGWORKER_BYPASS_ALLOWCONN);
    }
}

/// Runs a log reader or a decoder. `post` picks the place of its pid, which only one process can hold.
pub(super) fn serve(post: fn(&ReaderState) -> &AtomicI32, body: fn(&ReaderState, Assignment)) {
    // SAFETY: `Worker::start` wrote it.
    let assignment = unsafe { (*pg_sys::MyBgworkerEntry).bgw_extra.as_ptr().cast::<Assignment>().read_unaligned() };
    let state = shared::readers().get(assignment.reader).filter(|state| state.database() == Some(assignment.database));
    let Some(state) = state else { return };
    // SAFETY: the place is in shared memory, and `vacate` runs before that is detached.
    unsafe {
        if post(state).compare_exchange(0, pg_sys::MyProcPid, SeqCst, SeqCst).is_err() {
            return;
        }
        pg_sys::on_shmem_exit(Some(vacate), Datum::from(std::ptr::from_ref(post(state))));
    }

    connect(Some(assignment.database));
    for (name, value) in settings::PINNED.iter().chain(settings::PINNED_WHERE_KNOWN) {
        set(name, value);
    }
    // Its conversion is looked up in the catalog.
    super::transaction::in_transaction(|| set("client_encoding", super::encoding::of_stream()));

    PgTryBuilder::new(AssertUnwindSafe(|| body(state, assignment)))
        .catch_others(|error| {
            state.note_cause(&Failure::caught(&error));
            error.rethrow()
        })
        .execute();
}

#[pg_guard]
unsafe extern "C-unwind" fn vacate(_code: c_int, post: Datum) {
    // SAFETY: `serve` passed this pointer.
    unsafe { (*post.cast_mut_ptr::<AtomicI32>()).store(0, SeqCst) }
}

/// Sets a parameter, if the server has it, above anything that a database, a role or a reload says.
pub(super) fn set(name: &str, value: &str) {
    let (name, value) = (CString::new(name).unwrap_or_default(), CString::new(value).unwrap_or_default());
    // SAFETY: both strings are copied.
    unsafe {
        if pg_sys::GetConfigOption(name.as_ptr(), true, false).is_null() {
            return;
        }
        pg_sys::SetConfigOption(
            name.as_ptr(),
            value.as_ptr(),
            pg_sys::GucContext::PGC_SUSET,
            pg_sys::GucSource::PGC_S_OVERRIDE,
        );
    }
}

/// The database that this process is connected to.
pub fn database() -> Oid {
    // SAFETY: a plain global.
    unsafe { pg_sys::MyDatabaseId }
}

static IS_WRITER: AtomicBool = AtomicBool::new(false);

pub(super) fn is_writer() -> bool {
    IS_WRITER.load(SeqCst)
}

/// Marks the rows that this process writes as not to be decoded, and keeps users' triggers out of it.
pub fn become_writer() {
    // SAFETY: a plain global; this origin needs no session set up.
    unsafe { pg_sys::replorigin_session_origin = OWN_ORIGIN };
    IS_WRITER.store(true, SeqCst);
    set("session_replication_role", "replica");
    // Our small tables are rewritten all the time, and are mostly dead rows while an old snapshot lasts.
    set("enable_seqscan", "off");
    // A scan that cannot be avoided then looks so dear that workers would be started for a few rows.
    set("max_parallel_workers_per_gather", "0");
}

/// Shows in `pg_stat_activity`.
pub fn report_activity(activity: &CStr) {
    // SAFETY: the string is copied.
    unsafe { pg_sys::pgstat_report_activity(pg_sys::BackendState::STATE_IDLE, activity.as_ptr()) }
}

/// Lets autovacuum know what we wrote. Not inside a transaction.
pub fn report_statistics() {
    // SAFETY: no more than that is required.
    unsafe { pg_sys::pgstat_report_stat(true) };
}

/// Ends a database's log reader and decoder, and waits until they have left it. The launcher starts others.
pub fn stop_reader(state: &ReaderState) {
    // One that is still waiting to get in, behind our lock on the database, is left alone.
    let is_inside = |pid: c_int| {
        // SAFETY: a PGPROC is never freed.
        unsafe { pg_sys::BackendPidGetProc(pid).as_ref() }
            .is_some_and(|process| Some(process.databaseId) == state.database())
    };
    for pid in [state.reader_pid.load(SeqCst), state.decoder_pid.load(SeqCst)] {
        if is_inside(pid) {
            // SAFETY: the pid is a live backend's.
            unsafe { kill(pid, pg_sys::SIGTERM as c_int) };
        }
        while is_inside(pid) {
            latch::wait(Duration::from_millis(2));
        }
    }
}
