//! Our shared memory: what belongs to the whole server, and a [`ReaderState`] for each replication slot.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use pgrx::{PgSharedMemoryInitialization, pg_guard, pg_shmem_init, pg_sys};

use super::latch::Doorbell;
use crate::reader_state::ReaderState;

/// For `notifications`. A place holds a database and a publication, or zero. Each such pair has one place, which it
/// shares with few others.
type Mailbox = [AtomicU64; 256];

#[repr(C)]
struct Header {
    launcher: Doorbell,
    questions: AtomicU64,
    mailbox: Mailbox,
    first_lsn: AtomicU64,
    readers: [ReaderState; 0],
}

/// Null unless the library was preloaded.
struct Area(AtomicPtr<Header>);

static AREA: Area = Area(AtomicPtr::new(std::ptr::null_mut()));

fn slots() -> usize {
    // SAFETY: the setting is fixed when the server starts.
    unsafe { pg_sys::max_replication_slots as usize }
}

fn size() -> usize {
    size_of::<Header>() + slots() * size_of::<ReaderState>()
}

impl PgSharedMemoryInitialization for Area {
    type Value = ();

    unsafe fn on_shmem_request(&'static self) {
        // SAFETY: called from the hook that is meant for it.
        unsafe { pg_sys::RequestAddinShmemSpace(size()) };
    }

    unsafe fn on_shmem_startup(&'static self, (): ()) {
        let mut found = false;
        // SAFETY: the postmaster is alone here, and gets `size()` aligned bytes. All zeros is a valid state.
        unsafe {
            let area = pg_sys::ShmemInitStruct(c"pg_cdc".as_ptr(), size(), &mut found);
            if !found {
                area.write_bytes(0, size());
            }
            self.0.store(area.cast(), Relaxed);
        }
    }
}

/// Asks for the memory. Only while `shared_preload_libraries` is being loaded.
#[allow(clippy::undocumented_unsafe_blocks, unexpected_cfgs, reason = "in pgrx's macro")]
pub(super) fn request() {
    pg_shmem_init!(AREA);
}

pub fn exists() -> bool {
    !AREA.0.load(Relaxed).is_null()
}

/// In the order of the server's replication slots. Empty unless the library was preloaded.
pub fn readers() -> &'static [ReaderState] {
    if !exists() {
        return &[];
    }
    // SAFETY: that many follow the header, for as long as this process lives, and hold only atomics.
    unsafe { std::slice::from_raw_parts((&raw const (*AREA.0.load(Relaxed)).readers).cast(), slots()) }
}

fn header() -> Option<&'static Header> {
    // SAFETY: it stays for as long as this process lives, and holds only atomics.
    unsafe { AREA.0.load(Relaxed).as_ref() }
}

/// Rung when a slot of ours has come or gone.
pub fn launcher() -> &'static Doorbell {
    static NOBODY: Doorbell = Doorbell::new();
    header().map_or(&NOBODY, |header| &header.launcher)
}

/// See [`super::wal::note_start`].
pub(super) fn first_lsn() -> Option<&'static AtomicU64> {
    header().map(|header| &header.first_lsn)
}

pub fn mailbox() -> Option<&'static Mailbox> {
    header().map(|header| &header.mailbox)
}

/// See [`crate::remote::ask`].
pub fn questions() -> &'static AtomicU64 {
    static UNHEARD: AtomicU64 = AtomicU64::new(0);
    header().map_or(&UNHEARD, |header| &header.questions)
}

/// The state of a database that the launcher knows to be enabled.
pub fn reader_of(database: pg_sys::Oid) -> Option<&'static ReaderState> {
    readers().iter().find(|state| state.database() == Some(database))
}
