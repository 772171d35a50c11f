//! The `pgcdc` program as a child process.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::installation::{Build, product_folder};
use crate::server::clear_pg_variables;
use crate::{Database, wait_for};

/// The `pgcdc` that was built, with no `PG*` variable set. It finds the `pg_dump` of this pass's server.
pub fn pgcdc() -> Result<Command> {
    let mut command = Command::new(product_folder()?.join("pgcdc"));
    clear_pg_variables(&mut command);
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let folders = [Build::current()?.ask("--bindir")?].into_iter().chain(std::env::split_paths(&inherited));
    command.env("PATH", std::env::join_paths(folders)?);
    Ok(command)
}

/// A running `pgcdc agent` or `pgcdc log-reader`, killed when dropped.
pub struct Agent {
    name: &'static str,
    process: Child,
    log: NamedTempFile,
}

impl Agent {
    /// Starts `pgcdc agent` for a publisher, with more `arguments`.
    pub fn start(publisher: &Database, arguments: &[&str]) -> Result<Self> {
        Self::spawn("agent", publisher, arguments)
    }

    /// The same for `pgcdc log-reader`.
    pub fn log_reader(publisher: &Database, arguments: &[&str]) -> Result<Self> {
        Self::spawn("log-reader", publisher, arguments)
    }

    /// The same for any command.
    pub fn spawn(name: &'static str, publisher: &Database, arguments: &[&str]) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let mut command = pgcdc()?;
        command.arg(name).args(arguments);
        if !arguments.contains(&"-d") {
            command.args(["-d", &publisher.distributor().conninfo()]);
        }
        command.env(pg_cdc_fail_points::FOLDER, publisher.server().folder());
        let process = command.stdin(Stdio::null()).stderr(log.reopen()?).spawn().context("could not run pgcdc")?;
        Ok(Self { name, process, log })
    }

    /// Runs `pgcdc agent --once`, which must succeed, and returns what it logged.
    pub fn once(publisher: &Database) -> Result<String> {
        let (status, log) = Self::start(publisher, &["--once"])?.finish()?;
        ensure!(status.success(), "the agent ended with {status}:\n{log}");
        Ok(log)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// What it has logged so far.
    pub fn log(&self) -> Result<String> {
        Ok(std::fs::read_to_string(self.log.path())?)
    }

    /// Where it serves metrics, once it says so.
    pub fn metrics_address(&self) -> Result<String> {
        wait_for("the agent to serve metrics", || Ok(self.log()?.contains("/metrics")))?;
        let log = self.log()?;
        let address = log.split_once("http://").and_then(|(_, rest)| rest.split('/').next());
        Ok(address.context("it names no address")?.into())
    }

    /// What a scrape gives.
    pub fn metrics(&self) -> Result<String> {
        let (mut socket, mut response) = (TcpStream::connect(self.metrics_address()?)?, String::new());
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut response)?;
        Ok(response.split_once("\r\n\r\n").context("it has no body")?.1.into())
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    /// Waits for it to end by itself, and returns how it did and what it logged.
    pub fn finish(mut self) -> Result<(ExitStatus, String)> {
        wait_for("the agent to end", || Ok(self.process.try_wait()?.is_some()))?;
        Ok((self.process.wait()?, self.log()?))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::env::var_os("PG_CDC_SHOW_LOGS").is_some() {
            eprintln!("--- the {}'s log\n{}", self.name, self.log().unwrap_or_default());
        }
    }
}
