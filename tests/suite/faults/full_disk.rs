//! A disk that fills is an error, and then a recovery.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Server, ServerBuilder, copy_folder, wait_for};

use crate::replica::command;
use crate::stage::{Pair, T, captured, publisher, server};

tag_module!(Soak, "mounting a disk takes root or sudo");

const NO_SPACE: &str = "No space left on device";
const ROWS: &str = "INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 20000) g";

/// A server whose data folder is a small file system of its own.
struct Cramped {
    server: Server,
    ballast: PathBuf,
}

fn as_root(program: &str) -> Command {
    let mut command = Command::new(if nix::unistd::Uid::effective().is_root() { "env" } else { "sudo" });
    command.arg(program);
    command
}

impl Cramped {
    fn start(builder: ServerBuilder) -> Result<Self> {
        let server = builder.create()?;
        let (data, first) = (server.data_folder(), server.folder().join("first"));
        fs::rename(&data, &first).and_then(|()| fs::create_dir(&data))?;
        let options = format!("size=300m,uid={}", nix::unistd::Uid::effective());
        let mounted = as_root("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&data).status()?;
        ensure!(mounted.success(), "could not mount a tmpfs");
        let cramped = Self { ballast: data.join("ballast"), server };
        copy_folder(&first.join("."), &data)?;
        cramped.server.start().map(|()| cramped)
    }

    fn fill(&self) -> Result<()> {
        let outcome = io::copy(&mut io::repeat(0), &mut File::create(&self.ballast)?);
        ensure!(outcome.is_err_and(|error| error.kind() == ErrorKind::StorageFull));
        Ok(())
    }

    fn free(&self) -> Result<()> {
        Ok(fs::remove_file(&self.ballast)?)
    }

    /// Has the server need a new WAL segment, which brings it down, and starts it again with room.
    fn go_down_and_recover(&self) -> Result<()> {
        let db = self.server.database("postgres");
        wait_for("a panic", || {
            let _ = db.run("SELECT pg_current_xact_id(); COMMIT; SELECT pg_switch_wal()");
            Ok(self.server.log()?.contains("PANIC"))
        })?;
        self.server.crash()?;
        self.free()?;
        self.server.start()
    }
}

impl Drop for Cramped {
    fn drop(&mut self) {
        let _ = self.server.crash();
        let _ = as_root("umount").arg("--lazy").arg(self.server.data_folder()).status();
    }
}

/// What was held back is released onto a full disk. `pgcdc status` says so, and all arrives once there is some.
fn survive(pair: &Pair, cramped: &Cramped, [hold, release]: [&str; 2]) -> Result<()> {
    let db = &pair.publisher;
    pair.deliver()?;
    let _agent = Agent::start(db, &[])?;
    for (change, goes_down) in [(ROWS, false), ("UPDATE t SET v = v || v", true)] {
        let mut session = db.session()?;
        session.run(hold).and_then(|()| session.run(change))?;
        session.run(&format!("BEGIN; {release}"))?;
        cramped.fill()?;
        session.run("COMMIT")?;
        wait_for("the error", || {
            Ok(command(db, 1, &["status", "--check"]).is_ok_and(|shown| shown.contains(NO_SPACE)))
        })?;
        if goes_down { cramped.go_down_and_recover() } else { cramped.free() }?;
        db.run("SELECT cdc.wait_for_capture('80 s')")?;
        pair.catch_up()?;
    }
    let counts = r#"SELECT "__$operation", count(*) FROM cdc.get_all_changes_public_t() GROUP BY 1 ORDER BY 1"#;
    assert_eq!(captured(db, counts)?, ["2|20000", "4|20000"]);
    Ok(())
}

#[test]
fn on_the_publisher() -> Result<()> {
    let (cramped, other) = (Cramped::start(Server::builder())?, Server::builder().without_pg_cdc().start()?);
    let pair = Pair::between(publisher(&cramped.server, T)?, other.database("postgres"), true)?;
    survive(&pair, &cramped, ["CALL cdc.pause_capture()", "CALL cdc.resume_capture()"])
}

#[test]
fn on_the_subscriber() -> Result<()> {
    let (server, cramped) = (server()?, Cramped::start(Server::builder().without_pg_cdc())?);
    let pair = Pair::between(publisher(&server, T)?, cramped.server.database("postgres"), true)?;
    survive(&pair, &cramped, ["CALL cdc.pause_subscription('s')", "CALL cdc.resume_subscription('s')"])
}
