//! The search for a server that will have us.
//!
//! For each kind of server wanted, each host is tried, and each of its addresses. At one address, `sslmode=prefer`
//! tries TLS and then without, and `allow` the other way round. How a try fails decides what comes [`Next`]: a server
//! that is down is passed over, but one that turns us away ends the search, as in libpq.

use crate::error::ConnectionError;
use crate::hosts::Host;
use crate::next::{Failure, Next};
use crate::password_file::Password;
use crate::socket::{Address, Socket};
use crate::target::{ServerKind, Target};
use crate::tls::{self, Encrypted, SslMode};

/// A stream to a server that is waiting for the start-up message.
pub(super) enum Stream {
    Plain(Socket),
    Encrypted(Encrypted),
}

/// A client of the protocol, which takes over once there is a stream.
pub(super) trait Login: Sized {
    /// Authenticates, and makes sure that the server is of the `wanted` kind.
    fn log_in(
        target: &Target,
        stream: Stream,
        password: &Password,
        wanted: ServerKind,
    ) -> impl Future<Output = Result<Self, Failure>> + Send;
}

/// The first connection that succeeds, or an error that tells of every try.
pub(super) async fn search<C: Login>(target: &Target) -> Result<C, ConnectionError> {
    let hosts = in_order(target, target.hosts.iter().collect());
    let mut failures = Vec::new();
    'search: for &wanted in target.wanted {
        // That a server is not a standby is beside the point once any will do.
        failures.clear();
        for &host in &hosts {
            let addresses = match in_time(target, Address::all_of(host)).await.flatten() {
                Ok(addresses) => in_order(target, addresses),
                Err(error) => {
                    failures.push((host.to_string(), error));
                    continue;
                }
            };
            let password = target.password_for(host);
            for address in &addresses {
                let attempt = Attempt { target, host, address, password: &password, wanted };
                let Failure { error, next } = match in_time(target, attempt.run()).await {
                    Ok(Ok(connection)) => return Ok(connection),
                    Ok(Err(failure)) => failure,
                    Err(timeout) => Next::Address.after(timeout),
                };
                failures.push((address.to_string(), error));
                match next {
                    Next::Address => {}
                    Next::Host => break,
                    Next::OtherEncryption | Next::Stop => break 'search,
                }
            }
        }
    }
    Err(summary(target, failures))
}

fn in_order<T>(target: &Target, mut candidates: Vec<T>) -> Vec<T> {
    if target.shuffle_hosts {
        fastrand::shuffle(&mut candidates);
    }
    candidates
}

async fn in_time<T>(target: &Target, work: impl Future<Output = T>) -> Result<T, ConnectionError> {
    let Some(limit) = target.connect_timeout.filter(|limit| !limit.is_zero()) else { return Ok(work.await) };
    tokio::time::timeout(limit, work).await.map_err(|_| {
        ConnectionError::failed(format!("timed out after {limit:?}"))
            .with_hint("Check the address and any firewall on the way, or raise connect_timeout.")
    })
}

/// The last failure gives the hint and the code, since it is the one that ended the search.
fn summary(target: &Target, mut failures: Vec<(String, ConnectionError)>) -> ConnectionError {
    let causes = match &failures[..] {
        [(_, only)] if target.hosts.len() == 1 => only.to_string(),
        _ => failures.iter().map(|(place, error)| format!("{place}: {error}")).collect::<Vec<_>>().join("; "),
    };
    let last = failures.pop().map_or_else(|| ConnectionError::failed(""), |(_, error)| error);
    last.with_message(format!("could not connect to {target}: {causes}"))
}

/// The tries at one address.
struct Attempt<'a> {
    target: &'a Target,
    host: &'a Host,
    address: &'a Address,
    password: &'a Password,
    wanted: ServerKind,
}

impl Attempt<'_> {
    async fn run<C: Login>(&self) -> Result<C, Failure> {
        let mode = if self.host.is_socket() { SslMode::Disable } else { self.target.tls.mode };
        let (socket, encrypts) = self.open(mode >= SslMode::Prefer).await?;
        if !encrypts && mode >= SslMode::Require {
            let error = ConnectionError::failed("the server does not offer TLS, which the sslmode requires");
            return Err(Next::Stop.after(error.with_hint("Set ssl = on at the server, or use a weaker sslmode.")));
        }
        let has_other_way = mode == SslMode::Allow || (mode == SslMode::Prefer && encrypts);
        let first = match self.log_in(socket, encrypts).await {
            Err(failure) if failure.next == Next::OtherEncryption && has_other_way => failure,
            outcome => return outcome,
        };
        let second = match self.open(!encrypts).await {
            Ok((_, again)) if again == encrypts => return Err(first),
            Ok((socket, encrypts)) => self.log_in(socket, encrypts).await,
            Err(failure) => Err(failure),
        };
        match second {
            Ok(connection) => {
                tracing::debug!("connected to {} at the second try, after: {}", self.target, first.error);
                Ok(connection)
            }
            Err(second) => Err(both(first.error, second, encrypts)),
        }
    }

    /// A socket, and whether the server is now waiting for a TLS handshake on it.
    async fn open(&self, asks_for_tls: bool) -> Result<(Socket, bool), Failure> {
        let mut socket = self.target.socket.open(self.address).await?;
        let agreed = asks_for_tls && tls::request(&mut socket).await.map_err(|error| Next::Stop.after(error))?;
        Ok((socket, agreed))
    }

    async fn log_in<C: Login>(&self, socket: Socket, encrypts: bool) -> Result<C, Failure> {
        let stream = if encrypts {
            let stream = self.target.tls.handshake(socket, &self.host.name).await;
            Stream::Encrypted(stream.map_err(|error| Next::OtherEncryption.after(error))?)
        } else {
            Stream::Plain(socket)
        };
        C::log_in(self.target, stream, self.password, self.wanted).await
    }
}

fn both(first: ConnectionError, second: Failure, was_first_encrypted: bool) -> Failure {
    let Failure { error: second, next } = second;
    let (one, other) = if was_first_encrypted { ("with", "without") } else { ("without", "with") };
    let message = if first.to_string() == second.to_string() {
        first.to_string()
    } else {
        format!("{one} TLS: {first}; {other} TLS: {second}")
    };
    // If pg_hba.conf rules out the second way, then the first was the one that could have worked.
    let telling = if second.sqlstate() == Some("28000") { first } else { second };
    next.after(telling.with_message(message))
}
