//! A way to a server's socket on which everything takes its time, as on a long cable.

use std::fs::{Permissions, set_permissions};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::Result;
use pg_cdc_tests::Database;
use tempfile::TempDir;

pub struct SlowLink {
    /// A keyword string that reaches the database through it.
    pub conninfo: String,
    _folder: TempDir,
}

impl SlowLink {
    pub fn to(database: &Database, round_trip: Duration) -> Result<Self> {
        let (folder, name) = (tempfile::tempdir()?, format!(".s.PGSQL.{}", database.server().port()));
        let (socket, target) = (folder.path().join(&name), database.server().folder().join(&name));
        let listener = UnixListener::bind(&socket)?;
        // The other server may run as another user.
        [folder.path(), &socket]
            .into_iter()
            .try_for_each(|path| set_permissions(path, Permissions::from_mode(0o777)))?;
        spawn(move || {
            listener.incoming().try_for_each(|client| {
                let (client, backend) = (client?, UnixStream::connect(&target)?);
                pass_on(client.try_clone()?, backend.try_clone()?, round_trip / 2);
                pass_on(backend, client, round_trip / 2);
                io::Result::Ok(())
            })
        });
        Ok(Self { conninfo: format!("{} host={}", database.conninfo(), folder.path().display()), _folder: folder })
    }
}

fn pass_on(mut from: UnixStream, mut to: UnixStream, delay: Duration) {
    let (sent, under_way) = channel();
    spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sent.send((Instant::now(), buffer[..length].to_vec()));
        }
    });
    spawn(move || {
        let _ = under_way.iter().try_for_each(|(since, bytes)| {
            sleep(delay.saturating_sub(since.elapsed()));
            to.write_all(&bytes)
        });
        to.shutdown(Shutdown::Write)
    });
}
