//! Noticing a server that has vanished while we have data on the way to it.
//!
//! Keepalives are sent only on an idle connection. With data outstanding, Linux retransmits for about 15 minutes.
//! `TCP_USER_TIMEOUT` shortens that, but it also ends a connection whose peer answers and merely does not read, as a
//! backend that waits for a lock during COPY does. So we set it only while the kernel says that its packets go
//! unanswered, and then the kernel gives up after as long as keepalives would have taken.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fs, io};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

/// A TCP stream that fails once its peer has been silent for `limit`.
pub(super) struct Watched {
    stream: TcpStream,
    limit: Duration,
    /// Between two checks. None is needed while the peer is heard from.
    period: Duration,
    timer: Pin<Box<Sleep>>,
    last_heard: Instant,
    state: Sending,
}

/// What has become of the bytes that we wrote.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Acknowledged,
    /// They are on their way, or wait for a peer that answers to make room.
    Pending,
    Unanswered,
}

impl Watched {
    /// The stream must have keepalives, whose settings it goes by.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        let socket = SockRef::from(&stream);
        let period = socket.tcp_keepalive_interval()?;
        let limit = socket.tcp_keepalive_time()? + period * socket.tcp_keepalive_retries()?;
        let timer = Box::pin(sleep(period));
        Ok(Self { stream, limit, period, timer, last_heard: Instant::now(), state: Sending::Acknowledged })
    }

    /// Makes any check that is due, and has the task woken for the next.
    fn watch(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while self.state != Sending::Acknowledged && self.timer.as_mut().poll(context).is_ready() {
            self.timer.as_mut().reset(Instant::now() + self.period);
            let is_heard = self.last_heard.elapsed() < self.period;
            self.state = if is_heard { None } else { self.ask_kernel() }.unwrap_or(Sending::Pending);
            let limit = (self.state == Sending::Unanswered).then_some(self.limit);
            SockRef::from(&self.stream).set_tcp_user_timeout(limit)?;
        }
        Ok(())
    }

    /// `TCP_INFO` has the same facts, but no safe interface.
    fn ask_kernel(&self) -> Option<Sending> {
        let inode = fs::metadata(format!("/proc/self/fd/{}", self.stream.as_raw_fd())).ok()?.ino().to_string();
        let table = if self.stream.local_addr().ok()?.is_ipv4() { "/proc/self/net/tcp" } else { "/proc/self/net/tcp6" };
        fs::read_to_string(table).ok()?.lines().find_map(|line| {
            let fields: Vec<_> = line.split_ascii_whitespace().collect();
            let [_, _, _, _, queues, _, retransmissions, _, probes, socket, ..] = fields[..] else { return None };
            (socket == inode).then(|| {
                // One probe of a closed window may be out for a moment before its answer comes.
                if retransmissions != "00000000" || !["0", "1"].contains(&probes) {
                    Sending::Unanswered
                } else if queues.starts_with("00000000:") {
                    Sending::Acknowledged
                } else {
                    Sending::Pending
                }
            })
        })
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, into);
        match read {
            Poll::Ready(_) => self.last_heard = Instant::now(),
            Poll::Pending => self.watch(context)?,
        }
        read
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.state == Sending::Acknowledged {
            let first_check = Instant::now() + self.period;
            self.timer.as_mut().reset(first_check);
            self.state = Sending::Pending;
        }
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.watch(context)?;
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
