//! A proxy before a server's socket, which can break the connections that it has.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::Result;
use tempfile::TempDir;

use crate::{Database, Server};

/// It takes no more connections once it is dropped.
pub struct Proxy {
    folder: TempDir,
    socket: PathBuf,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    links: Mutex<Vec<Weak<Link>>>,
    lost_replies: AtomicU32,
    is_closed: AtomicBool,
}

struct Link {
    client: UnixStream,
    backend: UnixStream,
    loses_reply: AtomicBool,
}

impl Proxy {
    /// It outlives restarts of the server.
    pub fn start(server: &Server) -> Result<Self> {
        let (folder, name) = (tempfile::tempdir()?, format!(".s.PGSQL.{}", server.port()));
        let (socket, target) = (folder.path().join(&name), server.folder().join(&name));
        let (listener, shared) = (UnixListener::bind(&socket)?, Arc::<Shared>::default());
        let proxy = Self { folder, socket, shared: Arc::clone(&shared) };
        std::thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok).take_while(|_| !shared.is_closed.load(SeqCst)) {
                let (shared, target) = (Arc::clone(&shared), target.clone());
                std::thread::spawn(move || shared.serve(client, &target));
            }
        });
        Ok(proxy)
    }

    /// A keyword string that reaches a database of its server through it.
    pub fn conninfo(&self, database: &Database) -> String {
        format!("{} host={}", database.conninfo(), self.folder.path().display())
    }

    /// Cuts every connection.
    pub fn cut(&self) {
        for link in self.links() {
            let _ = (link.client.shutdown(Shutdown::Both), link.backend.shutdown(Shutdown::Both));
        }
    }

    /// Each of the present connections gets its next COMMIT through, and is cut before the reply.
    pub fn lose_replies(&self) {
        self.links().iter().for_each(|link| link.loses_reply.store(true, SeqCst));
    }

    /// How often that has happened.
    pub fn lost_replies(&self) -> u32 {
        self.shared.lost_replies.load(SeqCst)
    }

    fn links(&self) -> Vec<Arc<Link>> {
        self.shared.links.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        let _ = UnixStream::connect(&self.socket);
        self.cut();
    }
}

impl Shared {
    fn serve(&self, client: UnixStream, target: &Path) -> io::Result<()> {
        let link = Arc::new(Link { client, backend: UnixStream::connect(target)?, loses_reply: false.into() });
        self.links.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&link));
        pass_on(&link.client, &link.backend, |sent| {
            let is_last = link.loses_reply.load(SeqCst) && sent.windows(7).any(|word| word == b"COMMIT\0");
            self.lost_replies.fetch_add(is_last.into(), SeqCst);
            is_last
        })
    }
}

/// Joins two sockets until one ends, or the client has sent what `is_last`. The server gets that, and the client no reply.
pub fn pass_on(
    mut client: &UnixStream,
    mut backend: &UnixStream,
    mut is_last: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _ = (io::copy(&mut backend, &mut client), client.shutdown(Shutdown::Both));
            io::copy(&mut backend, &mut io::sink())
        });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            let is_last = is_last(&buffer[..length]);
            if is_last {
                let _ = client.shutdown(Shutdown::Both);
            }
            if backend.write_all(&buffer[..length]).is_err() || is_last {
                break;
            }
        }
        backend.shutdown(Shutdown::Write)
    })
}
