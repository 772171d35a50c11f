//! Finding a host's addresses, and opening a socket to one.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use nix::unistd::{Uid, User};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, UnixStream, lookup_host};

use crate::error::ConnectionError;
use crate::hosts::Host;
use crate::keywords::Keywords;
use crate::next::{Failure, Next};

/// A socket of either family.
pub(super) type Socket = Box<dyn Duplex>;

/// What both families do.
pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Where a server listens.
pub(super) enum Address {
    Tcp(SocketAddr),
    /// The path of the socket, or `@` and its abstract name.
    Unix(String),
}

impl Address {
    pub async fn all_of(host: &Host) -> Result<Vec<Self>, ConnectionError> {
        if let Some(address) = host.address {
            return Ok(vec![Self::Tcp((address, host.port).into())]);
        }
        if host.is_socket() {
            return Ok(vec![Self::Unix(format!("{}/.s.PGSQL.{}", host.name, host.port))]);
        }
        let found = lookup_host((host.name.as_str(), host.port)).await.map_err(|error| {
            ConnectionError::failed(error.to_string())
                .with_hint("Check the host name, or give its address as hostaddr.")
        })?;
        Ok(found.map(Self::Tcp).collect())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.fmt(f),
        }
    }
}

/// `keepalives*`, `tcp_user_timeout` and `requirepeer`.
#[derive(Clone)]
pub(super) struct SocketSettings {
    keepalive: Option<TcpKeepalive>,
    /// Zero is the system's. Where none is given, `silence` sets one when it is needed.
    user_timeout: Option<Duration>,
    required_peer: Option<String>,
}

impl SocketSettings {
    pub fn new(keywords: &Keywords) -> Result<Self, ConnectionError> {
        // The system's own take hours to find that a server has vanished. As in libpq, zero asks for those.
        let setting = |keyword, default| match keywords.given(keyword) {
            Some(_) => keywords.positive(keyword),
            None => Ok(Some(default)),
        };
        let mut keepalive = TcpKeepalive::new();
        if let Some(seconds) = setting("keepalives_idle", 30)? {
            keepalive = keepalive.with_time(Duration::from_secs(seconds.into()));
        }
        if let Some(seconds) = setting("keepalives_interval", 10)? {
            keepalive = keepalive.with_interval(Duration::from_secs(seconds.into()));
        }
        if let Some(count) = setting("keepalives_count", 3)? {
            keepalive = keepalive.with_retries(count);
        }
        Ok(Self {
            keepalive: (keywords.integer("keepalives")? != Some(0)).then_some(keepalive),
            user_timeout: keywords.duration("tcp_user_timeout", Duration::from_millis(1))?,
            required_peer: keywords.text("requirepeer").map(String::from),
        })
    }

    pub async fn open(&self, address: &Address) -> Result<Socket, Failure> {
        match address {
            Address::Tcp(address) => self.open_tcp(*address).await.map_err(|error| Next::Address.after(error)),
            Address::Unix(path) => {
                let path = path.strip_prefix('@').map_or_else(|| path.clone(), |name| format!("\0{name}"));
                let stream = UnixStream::connect(path).await.map_err(|error| {
                    let hint = "Is the server running, with its socket in that folder and on that port?";
                    Next::Address.after(ConnectionError::failed(error.to_string()).with_hint(hint))
                })?;
                self.check_peer(&stream).map_err(|error| Next::Stop.after(error))?;
                Ok(Box::new(stream))
            }
        }
    }

    async fn open_tcp(&self, address: SocketAddr) -> Result<Socket, ConnectionError> {
        let unreachable = |error: io::Error| {
            ConnectionError::failed(error.to_string())
                .with_hint("Is the server running, and listening on that address and port (listen_addresses)?")
        };
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.map_err(unreachable)?;
        self.tune(&SockRef::from(&socket)).map_err(|error| {
            ConnectionError::invalid(format!("the system refused the keepalives or tcp_user_timeout settings: {error}"))
        })?;
        let stream = socket.connect(address).await.map_err(unreachable)?;
        #[cfg(target_os = "linux")]
        if self.keepalive.is_some() && self.user_timeout.is_none() {
            return Ok(Box::new(super::silence::Watched::new(stream).map_err(unreachable)?));
        }
        Ok(Box::new(stream))
    }

    fn tune(&self, socket: &SockRef<'_>) -> io::Result<()> {
        socket.set_tcp_nodelay(true)?;
        if let Some(keepalive) = &self.keepalive {
            socket.set_tcp_keepalive(keepalive)?;
        }
        #[cfg(target_os = "linux")]
        if self.user_timeout.is_some() {
            socket.set_tcp_user_timeout(self.user_timeout)?;
        }
        Ok(())
    }

    fn check_peer(&self, stream: &UnixStream) -> Result<(), ConnectionError> {
        let Some(required) = &self.required_peer else { return Ok(()) };
        let unknown =
            |error: io::Error| ConnectionError::failed(format!("could not tell who runs the server: {error}"));
        let uid = Uid::from_raw(stream.peer_cred().map_err(unknown)?.uid());
        let actual = match User::from_uid(uid).map_err(|error| unknown(error.into()))? {
            Some(user) if user.name == *required => return Ok(()),
            Some(user) => format!("\"{}\"", user.name),
            None => format!("user {uid}"),
        };
        Err(ConnectionError::failed(format!("the server runs as {actual}, but requirepeer is \"{required}\""))
            .with_hint("Check that the socket is that of the server you mean."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conninfo;

    fn tuned(text: &str) -> socket2::Socket {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        SocketSettings::new(&conninfo::parse(text).unwrap()).unwrap().tune(&SockRef::from(&socket)).unwrap();
        socket
    }

    #[test]
    fn keepalives_reach_the_socket() {
        assert!(tuned("").keepalive().unwrap());
        assert!(!tuned("keepalives=0").keepalive().unwrap());
        let socket = tuned("keepalives_idle=11 keepalives_interval=12 keepalives_count=13 tcp_user_timeout=14000");
        assert_eq!(socket.tcp_keepalive_time().unwrap(), Duration::from_secs(11));
        assert_eq!(socket.tcp_keepalive_interval().unwrap(), Duration::from_secs(12));
        assert_eq!(socket.tcp_keepalive_retries().unwrap(), 13);
        #[cfg(target_os = "linux")]
        assert_eq!(socket.tcp_user_timeout().unwrap(), Some(Duration::from_secs(14)));
    }
}
