//! New data folders. `initdb` would take longer than most tests, so its results are kept in the target folder.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::installation::build_folder;
use crate::{Program, Server};

thread_local! {
    /// Each of a test's servers has a result of its own, and so its own system identifier.
    static CREATED: Cell<u32> = const { Cell::new(0) };
}

/// More than any test has running at once.
const KEPT: u32 = 4;

/// Makes the server's data folder, with `founder` as its superuser.
pub(crate) fn create(server: &Server, founder: &str) -> Result<()> {
    let (store, number) = (build_folder()?.join("clusters"), CREATED.replace(CREATED.get() + 1) % KEPT);
    let kept = store.join(format!("{}-{founder}-{number}", server.major_version()));
    if kept.exists() {
        return copy_folder(&kept, &server.data_folder());
    }
    let mut options = vec!["--no-sync", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8", "-U", founder];
    // They are the default of 18, and pg_upgrade needs them on both sides or neither.
    options.extend((server.major_version() >= 16).then_some("--data-checksums"));
    server.administer("initdb", &options)?;
    fs::create_dir_all(&store)?;
    let draft = tempfile::tempdir_in(store)?;
    copy_folder(&server.data_folder(), &draft.path().join("data"))?;
    // Another test may have been first.
    let _ = fs::rename(draft.path().join("data"), kept);
    Ok(())
}

/// Copies a folder with its owners and modes.
pub fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    Command::new("cp").arg("-a").args([from, to]).succeed().map(drop)
}
