//! Running `pg_dump`, and reading the table of contents of its archive.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use pgarchive::Archive;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, Retry, SqlState};
use tokio::process::Command;

use super::entry::Dump;

/// Where the packages of Debian and of Red Hat keep each version's programs.
const FOLDERS: [&str; 2] = ["/usr/lib/postgresql/{}/bin", "/usr/pgsql-{}/bin"];

/// A `pg_dump` that can read some servers. One program must dump both ends, or the same object would print differently.
pub struct PgDump(PathBuf);

async fn version_of(program: &Path) -> Option<u32> {
    let said = Command::new(program).arg("--version").output().await.ok()?.stdout;
    String::from_utf8_lossy(&said).split(|letter: char| !letter.is_ascii_digit()).find_map(|number| number.parse().ok())
}

impl PgDump {
    /// The earliest that is no earlier than any of these servers, since a later one may write what they do not know.
    pub async fn find(servers: &[&Target]) -> Result<Self> {
        let mut needed = 0;
        for server in servers {
            let session = Session::connect(server, &[]).await?;
            let sql = "SELECT to_json(current_setting('server_version_num')::integer / 10000)";
            needed = session.fetch::<u32>(sql, &[]).await?.max(needed);
            session.close().await;
        }
        let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
        let packaged =
            (needed..needed + 5).flat_map(|major| FOLDERS.map(|it| it.replace("{}", &major.to_string()).into()));
        let mut found = Vec::new();
        for program in packaged.chain(on_path).map(|folder: PathBuf| folder.join("pg_dump")).filter(|it| it.is_file()) {
            match version_of(&program).await {
                Some(version) if version == needed => return Ok(Self(program)),
                Some(version) if version > needed => found.push((version, program)),
                _ => {}
            }
        }
        found.into_iter().min().map(|(_, program)| Self(program)).ok_or_else(|| {
            Error::new(
                &SqlState::UNDEFINED_FILE,
                format!("there is no pg_dump of version {needed} or later on the PATH"),
            )
            .hint(format!("Install PostgreSQL's client programs where pgcdc runs, as postgresql-client-{needed}."))
            .retry_as(Retry::Never)
        })
    }

    /// It gives up on a lock before the application could lose a deadlock to it.
    pub async fn schema_of(&self, database: &Target) -> Result<Dump> {
        let failed = |cause: String| {
            Error::new(&SqlState::SYSTEM_ERROR, format!("pg_dump failed on {database}: {}", cause.trim_end()))
        };
        let (keywords, password) = database.for_libpq()?;
        let mut command = Command::new(&self.0);
        command.args(["--schema-only", "--format=custom", "--compress=0", "--encoding=UTF8", "--no-password"]);
        command.args(["--lock-wait-timeout=500", "--exclude-schema=cdc|cdc_internal|pgcdc|pgcdc_loading_*"]);
        command.arg(format!("--dbname={keywords}")).envs(password.map(|password| ("PGPASSWORD", password)));
        let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| failed(error.to_string()))?;
        if !output.status.success() {
            return Err(failed(String::from_utf8_lossy(&output.stderr).into()));
        }
        let archive = Archive::parse(&mut &output.stdout[..]).map_err(|error| failed(error.to_string()))?;
        Ok(Dump::new(archive.toc_entries))
    }
}
