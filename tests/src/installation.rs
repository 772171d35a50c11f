//! A private PostgreSQL installation that has the extension.
//!
//! The server finds its libraries and shared files relative to its own executable. So a copy of
//! `postgres`, with links to the rest in the same layout, takes our files without any write to the
//! system's folders.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Where a server's programs are.
pub(crate) struct Installation {
    /// The relocated server.
    pub postgres: PathBuf,
    /// The original folder of programs: `initdb`, `psql`, `pgbench`, ….
    pub programs: PathBuf,
    /// From PostgreSQL 18 on, settings can name the folders. That also serves a build that does not relocate.
    pub settings: Vec<(String, String)>,
}

impl Installation {
    /// Lays out the installation that `PG_CONFIG` names under `root`. A stock one has none of our files.
    pub fn create(root: &Path, is_stock: bool) -> Result<Self> {
        let programs = pg_config("--bindir")?;
        let libraries = pg_config("--pkglibdir")?;
        let share = pg_config("--sharedir")?;
        let extensions = share.join("extension");
        let relocated = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));

        for folder in [&programs, &extensions, &libraries] {
            fs::create_dir_all(relocated(folder))?;
            for created in relocated(folder).ancestors().take_while(|path| path.starts_with(root)) {
                open_to_all(created)?;
            }
        }
        let postgres = relocated(&programs).join("postgres");
        install(&programs.join("postgres"), &postgres)?;

        let built = build_folder()?.join("extension");
        let files = fs::read_dir(&built).with_context(|| format!("{} is missing: run make build", built.display()))?;
        for file in files.filter(|_| !is_stock) {
            let file = file?;
            let is_library = file.path().extension().is_some_and(|suffix| suffix == "so");
            let folder = if is_library { &libraries } else { &extensions };
            install(&file.path(), &relocated(folder).join(file.file_name()))?;
        }
        for folder in [&libraries, &share, &extensions] {
            link_missing_entries(folder, &relocated(folder))?;
        }
        let settings = [("dynamic_library_path", &libraries), ("extension_control_path", &share)];
        let settings = settings.map(|(name, folder)| (name.into(), relocated(folder).display().to_string()));
        Ok(Self { postgres, programs, settings: if major_version()? >= 18 { settings.into() } else { Vec::new() } })
    }
}

/// The target folder of the profile that the running program was built in.
pub(crate) fn build_folder() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let folder = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
    Ok(folder.context("the running program has no folder")?.to_owned())
}

/// A program that `scripts/unpack-tools` has provided, copied where the server's user can run it.
pub fn tool(name: &str, server: &crate::Server) -> Result<Command> {
    let copy = server.folder().join(name);
    if !copy.exists() {
        install(&build_folder()?.with_file_name("tools").join(name), &copy).context("run make test")?;
    }
    Ok(Command::new(copy))
}

/// A program that `make` has installed for the tests, by its path in the folder of tools.
pub fn installed(path: &str) -> Result<Command> {
    let program = build_folder()?.with_file_name("tools").join(path);
    ensure!(program.exists(), "{} is missing: run the tests through make", program.display());
    Ok(Command::new(program))
}

/// Runs a script of `tests/python`, with pyarrow, deltalake and DuckDB at hand.
pub fn python(script: &str) -> Result<Command> {
    let mut command = installed("python/bin/python")?;
    command.arg("-B").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("python").join(script));
    Ok(command)
}

/// The servers' version, such as 15.
pub fn major_version() -> Result<u32> {
    let version = pg_config("--version")?.display().to_string();
    let digits = version.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
    Ok(digits.context("pg_config gave no version")?.parse()?)
}

/// Whether the servers can load a library of this name.
pub fn has_library(name: &str) -> bool {
    pg_config("--pkglibdir").is_ok_and(|folder| folder.join(name).with_extension("so").exists())
}

fn pg_config(option: &str) -> Result<PathBuf> {
    let program = std::env::var_os("PG_CONFIG").unwrap_or_else(|| OsString::from("pg_config"));
    let output = Command::new(&program).arg(option).output();
    let output = output.with_context(|| format!("could not run {}: set PG_CONFIG", program.display()))?;
    ensure!(output.status.success(), "pg_config {option} failed");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

fn install(from: &Path, to: &Path) -> Result<()> {
    fs::copy(from, to).with_context(|| format!("could not copy {}", from.display()))?;
    open_to_all(to)
}

/// The server may run as another user than we do, whatever our umask.
fn open_to_all(path: &Path) -> Result<()> {
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

fn link_missing_entries(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let link = to.join(entry.file_name());
        if !link.exists() {
            symlink(entry.path(), link)?;
        }
    }
    Ok(())
}
