//! A throw-away MariaDB server, on a socket in a temporary folder.

use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use crate::{Background, Program, wait_for};

/// It has one database, `shop`, and is killed when it is dropped.
pub struct MariaDb {
    _server: Background,
    folder: TempDir,
}

impl MariaDb {
    /// Returns once it takes connections.
    pub fn start() -> Result<Self> {
        let folder = TempDir::new()?;
        let command = |program: &str| {
            let mut command = Command::new(program);
            command.args(["--no-defaults", "--innodb-log-file-size=8M", "--character-set-server=utf8mb4"]);
            command.arg(format!("--datadir={}/data", folder.path().display()));
            // A server that starts removes the temporary tables that it finds, which may be another's.
            command.arg(format!("--tmpdir={}", folder.path().display()));
            command.args(nix::unistd::geteuid().is_root().then_some("--user=root"));
            command
        };
        command("mariadb-install-db").args(["--auth-root-authentication-method=normal", "--skip-test-db"]).succeed()?;
        let mut server = command("/usr/sbin/mariadbd");
        server.arg("--skip-networking").arg(format!("--socket={}/socket", folder.path().display()));
        let started = Self { _server: Background(server.stderr(Stdio::null()).spawn()?), folder };
        wait_for("MariaDB to start", || Ok(started.client().args(["-e", "CREATE DATABASE shop"]).succeed().is_ok()))?;
        Ok(started)
    }

    /// Its socket's path.
    pub fn socket(&self) -> String {
        format!("{}/socket", self.folder.path().display())
    }

    /// For `pgcdc copy --from`.
    pub fn address(&self, user: &str) -> String {
        format!("odbc:Driver=MariaDB Unicode;Socket={};Database=shop;User={user}", self.socket())
    }

    /// The `mariadb` program, as root.
    pub fn client(&self) -> Command {
        let mut client = Command::new("mariadb");
        client.args([
            "--no-defaults",
            "--user=root",
            "--default-character-set=utf8mb4",
            "--batch",
            "--skip-column-names",
        ]);
        client.arg("--socket").arg(self.socket());
        client
    }

    /// Runs statements in `shop`, and returns what they print.
    pub fn run(&self, sql: &str) -> Result<String> {
        self.client().args(["shop", "-e", sql]).succeed()
    }
}
