//! A connection for logical replication, which tokio-postgres does not speak.

use std::io;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use futures_util::FutureExt;
use pg_cdc_protocol::{Lsn, walsender};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::config::ChannelBinding;
use tokio_postgres::fallible_iterator::FallibleIterator;

use crate::attempts::{self, Login, Stream};
use crate::error::ConnectionError;
use crate::inbox::{Inbox, Incoming, READ_BYTES, malformed, values};
use crate::login;
use crate::next::{Failure, Next};
use crate::password_file::Password;
use crate::socket::Socket;
use crate::target::{ServerKind, Target};

/// From 1970 to 2000.
const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);

/// It takes commands and plain SQL until [`Walsender::start`], and then gives the stream.
pub struct Walsender {
    socket: Socket,
    inbox: Inbox,
}

impl Target {
    /// As [`Target::connect`], to a walsender of the database.
    pub async fn connect_for_replication(&self) -> Result<Walsender, ConnectionError> {
        attempts::search(self).await
    }
}

impl Walsender {
    /// The first row that a command gives, if any.
    pub async fn query(&mut self, command: &str) -> Result<Vec<String>, ConnectionError> {
        self.send(|out| frontend::query(command, out)).await?;
        let mut outcome = Ok(Vec::new());
        loop {
            match self.receive().await {
                Ok(Some(Message::DataRow(row))) if outcome.as_ref().is_ok_and(Vec::is_empty) => outcome = values(&row),
                Ok(Some(Message::ReadyForQuery(_))) => return outcome,
                Ok(_) => {}
                Err(error) if error.sqlstate().is_some_and(|code| !code.starts_with("08")) => outcome = Err(error),
                Err(lost) => return outcome.and(Err(lost)),
            }
        }
    }

    /// Has the slot's transactions sent that commit at `lsn` or later.
    pub async fn start(&mut self, slot: &str, lsn: Lsn, publications: &str) -> Result<(), ConnectionError> {
        let options = format!("proto_version '1', publication_names '{publications}'");
        let command = format!("START_REPLICATION SLOT {slot} LOGICAL {lsn} ({options})");
        self.send(|out| frontend::query(&command, out)).await?;
        while self.receive().await?.is_some() {}
        Ok(())
    }

    /// The next message that has been read, if any. That is `None` for one which is no part of the stream, such as a
    /// notice.
    pub fn take(&mut self) -> Result<Option<Option<walsender::Message<'_>>>, ConnectionError> {
        let read = |incoming| match incoming {
            Incoming::Data(data) => walsender::Message::parse(data).map(Some).map_err(malformed),
            Incoming::Error(error) => Err(error),
            Incoming::Other(Message::CopyDone | Message::CommandComplete(_)) => {
                Err(lost("the server has ended the stream"))
            }
            _ => Ok(None),
        };
        self.inbox.next()?.map(read).transpose()
    }

    /// Reads what has arrived, or waits for some. False if there may be more. Nothing is lost if the future is dropped.
    pub async fn fill(&mut self) -> Result<bool, ConnectionError> {
        let mut total = self.socket.read_buf(self.inbox.room()).await.map_err(lost)?;
        if total == 0 {
            return Err(lost("the server has closed it"));
        }
        // TLS gives a message at a time. An end or an error is met again by the next call.
        while total < READ_BYTES
            && let Some(Ok(length @ 1..)) = self.socket.read_buf(self.inbox.room()).now_or_never()
        {
            total += length;
        }
        Ok(total < READ_BYTES)
    }

    /// Shows that we are alive, and lets the slot move to `stored`.
    pub async fn confirm(&mut self, received: Lsn, stored: Lsn, wants_reply: bool) -> Result<(), ConnectionError> {
        let clock = (SystemTime::UNIX_EPOCH + POSTGRES_EPOCH).elapsed().unwrap_or_default().as_micros() as u64;
        let feedback = walsender::feedback(received, stored, clock, wants_reply);
        self.send(|out| frontend::CopyData::new(&feedback[..]).map(|data| data.write(out))).await
    }

    /// Says goodbye, and gives the server a moment to act on what was confirmed and to let go of the slot.
    pub async fn close(mut self) {
        let _ = tokio::time::timeout(Duration::from_secs(2), async {
            let mut goodbye = BytesMut::new();
            frontend::terminate(&mut goodbye);
            self.socket.write_all(&goodbye).await?;
            tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await
        })
        .await;
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<(), ConnectionError> {
        let mut out = BytesMut::new();
        write(&mut out).map_err(|error| ConnectionError::invalid(error.to_string()))?;
        self.socket.write_all(&out).await.map_err(lost)?;
        self.socket.flush().await.map_err(lost)
    }

    /// `None` where the stream starts.
    async fn receive(&mut self) -> Result<Option<Message>, ConnectionError> {
        loop {
            match self.inbox.next()? {
                Some(Incoming::Other(message)) => return Ok(Some(message)),
                Some(Incoming::CopyBoth) => return Ok(None),
                Some(Incoming::Error(error)) => return Err(error),
                Some(Incoming::Data(_)) => return Err(malformed("data came before the stream had started")),
                None => _ = self.fill().await?,
            }
        }
    }

    async fn authenticate(
        &mut self,
        target: &Target,
        password: &Password,
        binding: Option<Vec<u8>>,
    ) -> Result<(), Failure> {
        let failed = |error: ConnectionError| match error.sqlstate() {
            Some(code) => login::refused(code, error.to_string(), error.hint(), password),
            None => login::garbled(error.to_string()),
        };
        let secret = || password.bytes().ok_or_else(|| login::no_password(password));
        let must_bind = target.channel_binding == ChannelBinding::Require;
        let binding = binding.filter(|_| target.channel_binding != ChannelBinding::Disable);
        // An exchange that has begun must end, or the server has not shown that it knows the password.
        let (mut exchange, mut is_proven) = (None::<ScramSha256>, false);
        loop {
            let sent = match (self.receive().await.map_err(failed)?, &mut exchange) {
                (Some(Message::AuthenticationOk), Some(_)) if is_proven => return Ok(()),
                (Some(Message::AuthenticationSasl(offer)), None) => {
                    let offered: Vec<_> = offer.mechanisms().collect().map_err(|error| failed(malformed(error)))?;
                    let (mechanism, bound) = match &binding {
                        Some(hash) if offered.contains(&SCRAM_SHA_256_PLUS) => {
                            (SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash.clone()))
                        }
                        _ if must_bind => return Err(login::not_bound()),
                        _ if !offered.contains(&SCRAM_SHA_256) => return Err(login::unknown_method()),
                        Some(_) => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                        None => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                    };
                    let scram = exchange.insert(ScramSha256::new(secret()?, bound));
                    self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await
                }
                (Some(Message::AuthenticationSaslContinue(challenge)), Some(scram)) => {
                    match scram.update(challenge.data()) {
                        Ok(()) => self.send(|out| frontend::sasl_response(scram.message(), out)).await,
                        Err(error) => Err(malformed(error)),
                    }
                }
                (Some(Message::AuthenticationSaslFinal(proof)), Some(scram)) => {
                    scram.finish(proof.data()).map(|()| is_proven = true).map_err(malformed)
                }
                (_, Some(_)) => Err(malformed("the server has broken off the SCRAM exchange")),
                _ if must_bind => return Err(login::not_bound()),
                (Some(Message::AuthenticationOk), None) => return Ok(()),
                (Some(Message::AuthenticationCleartextPassword), None) => {
                    let secret = secret()?;
                    self.send(|out| frontend::password_message(secret, out)).await
                }
                (Some(Message::AuthenticationMd5Password(salted)), None) => {
                    let hash = md5_hash(target.user.as_bytes(), secret()?, salted.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await
                }
                _ => return Err(login::unknown_method()),
            };
            sent.map_err(failed)?;
        }
    }
}

impl Login for Walsender {
    async fn log_in(target: &Target, stream: Stream, password: &Password, wanted: ServerKind) -> Result<Self, Failure> {
        let (socket, binding) = match stream {
            Stream::Plain(socket) => (socket, None),
            Stream::Encrypted(stream) => (stream.socket, stream.binding),
        };
        let mut walsender = Self { socket, inbox: Inbox::default() };
        let parameters = [
            ("user", &*target.user),
            ("database", &target.dbname),
            ("application_name", &target.application_name),
            ("replication", "database"),
        ];
        let parameters = parameters.into_iter().chain(target.options.as_deref().map(|options| ("options", options)));
        let garbled = |error: ConnectionError| login::garbled(error.to_string());
        walsender.send(|out| frontend::startup_message(parameters, out)).await.map_err(garbled)?;
        walsender.authenticate(target, password, binding).await?;
        loop {
            match walsender.receive().await {
                Ok(Some(Message::ReadyForQuery(_))) => break,
                Ok(_) => {}
                Err(error) => {
                    return Err(login::refused(
                        error.sqlstate().unwrap_or("08006"),
                        error.to_string(),
                        error.hint(),
                        password,
                    ));
                }
            }
        }
        match wanted.test() {
            Some((query, expected, otherwise)) if walsender.query(query).await.map_err(garbled)? != [expected] => {
                Err(Next::Host.after(otherwise))
            }
            _ => Ok(walsender),
        }
    }
}

fn lost(cause: impl std::fmt::Display) -> ConnectionError {
    ConnectionError::failed(format!("lost the replication connection: {cause}")).with_sqlstate("08006")
}
