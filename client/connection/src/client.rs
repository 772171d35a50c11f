//! A connection for SQL: tokio-postgres on a stream, and the task that drives it.

use std::collections::HashMap;
use std::error::Error;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::time::Instant;
use std::{fmt, iter};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, duplex};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::error::{DbError, Severity};
use tokio_postgres::tls::TlsConnect;
use tokio_postgres::{AsyncMessage, Client, Config, NoTls, SimpleQueryMessage};

use crate::attempts::{self, Login, Stream};
use crate::error::ConnectionError;
use crate::login;
use crate::next::{Failure, Next};
use crate::password_file::Password;
use crate::target::{ServerKind, Target};
use crate::tls::{AlreadyEncrypted, Encrypted};

/// When each channel was last notified.
type Notifications = HashMap<String, Instant>;

/// An open connection. Dropping it closes the socket without waiting for a query in flight.
pub struct Connection {
    client: Client,
    notifications: watch::Receiver<Notifications>,
    /// The one task that owns the socket. A `JoinSet` aborts its tasks when dropped.
    driver: JoinSet<()>,
}

impl Target {
    /// Connects, reading the password file and the certificates afresh. It needs a tokio runtime with I/O and time.
    pub async fn connect(&self) -> Result<Connection, ConnectionError> {
        attempts::search(self).await
    }
}

impl Connection {
    /// Returns once `channel` has been notified at or after `since`. False where the connection has closed first.
    pub async fn notified(&self, channel: &str, since: Instant) -> bool {
        self.notifications.clone().wait_for(|last| last.get(channel).is_some_and(|&last| last >= since)).await.is_ok()
    }

    /// Whether it has been, by now.
    pub fn is_notified(&self, channel: &str, since: Instant) -> bool {
        self.notifications.borrow().get(channel).is_some_and(|&last| last >= since)
    }

    /// Returns when the connection is lost.
    pub async fn closed(&self) {
        let _ = self.notifications.clone().wait_for(|_| false).await;
    }

    /// Whether it has a backend to itself. A server tells each client its backend's process id, for cancelling
    /// queries, and a pooler that shares backends has to make one up.
    pub async fn is_direct(&self) -> pgcdc_error::Result<bool> {
        // tokio-postgres shows that id only in a request to cancel, so we have one written to memory.
        let ((socket, mut written), mut request) = (duplex(64), Vec::new());
        let socket = Encrypted { socket: Box::new(socket), binding: None };
        self.cancel_token().cancel_query_raw(socket, AlreadyEncrypted).await?;
        let _ = written.read_to_end(&mut request).await;
        let pid: i32 = self.query_typed_one("SELECT pg_catalog.pg_backend_pid()", &[]).await?.try_get(0)?;
        Ok(request.get(8..12) == Some(&pid.to_be_bytes()))
    }

    /// Waits for the queries in flight and says goodbye, so that the server does not count the session as abandoned.
    pub async fn close(self) {
        let Self { client, mut driver, .. } = self;
        drop(client);
        driver.join_next().await;
    }

    async fn start<S, T>(config: &Config, stream: S, tls: T, label: String) -> Result<Self, tokio_postgres::Error>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        T: TlsConnect<S, Stream: Send + 'static>,
    {
        let (client, mut connection) = config.connect_raw(stream, tls).await?;
        let (notify, notifications) = watch::channel(Notifications::new());
        let mut driver = JoinSet::new();
        driver.spawn(async move {
            while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
                match message {
                    Ok(AsyncMessage::Notification(heard)) => {
                        notify.send_modify(|last| _ = last.insert(heard.channel().into(), Instant::now()));
                    }
                    Ok(AsyncMessage::Notice(notice)) => log_notice(&notice),
                    Ok(_) => {}
                    // The client learns only that the connection is closed, so the cause is told here.
                    Err(error) if !error.is_closed() => return tracing::warn!("lost {label}: {}", cause(&error)),
                    Err(_) => return,
                }
            }
        });
        Ok(Self { client, notifications, driver })
    }

    async fn ensure_kind(self, wanted: ServerKind) -> Result<Self, ConnectionError> {
        let Some((query, expected, otherwise)) = wanted.test() else { return Ok(self) };
        let answer = self.simple_query(query).await.map_err(|error| ConnectionError::failed(cause(&error)))?;
        if answer
            .iter()
            .any(|m| matches!(m, SimpleQueryMessage::Row(row) if row.try_get(0).ok() == Some(Some(expected))))
        {
            return Ok(self);
        }
        self.close().await;
        Err(otherwise)
    }
}

impl Login for Connection {
    async fn log_in(target: &Target, stream: Stream, password: &Password, wanted: ServerKind) -> Result<Self, Failure> {
        let mut config = Config::new();
        config.user(&target.user).dbname(&target.dbname).application_name(&target.application_name);
        config.channel_binding(target.channel_binding);
        if let Some(options) = &target.options {
            config.options(options);
        }
        if let Some(password) = password.bytes() {
            config.password(password);
        }
        let label = format!("the connection to {target}");
        let started = match stream {
            Stream::Plain(socket) => Self::start(config.ssl_mode(SslMode::Disable), socket, NoTls, label).await,
            Stream::Encrypted(stream) => {
                // "Direct" keeps tokio-postgres from asking the server for TLS a second time.
                config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
                Self::start(&config, stream, AlreadyEncrypted, label).await
            }
        };
        let connection = started.map_err(|error| failed_login(&error, password))?;
        connection.ensure_kind(wanted).await.map_err(|error| Next::Host.after(error))
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("is_closed", &self.is_closed()).finish()
    }
}

fn log_notice(notice: &DbError) {
    let parts: Vec<_> = iter::once(notice.message()).chain(notice.detail()).chain(notice.hint()).collect();
    if notice.parsed_severity() == Some(Severity::Warning) {
        tracing::warn!("{}", parts.join(": "));
    } else {
        tracing::debug!("{}", parts.join(": "));
    }
}

/// tokio-postgres displays only the kind of an error, such as "db error".
fn cause(error: &tokio_postgres::Error) -> String {
    match error.as_db_error() {
        Some(error) => iter::once(error.message()).chain(error.detail()).collect::<Vec<_>>().join(": "),
        None => error.source().map_or_else(|| error.to_string(), ToString::to_string),
    }
}

fn failed_login(error: &tokio_postgres::Error, password: &Password) -> Failure {
    let cause = cause(error);
    if let Some(refusal) = error.as_db_error() {
        return login::refused(refusal.code().code(), cause, refusal.hint(), password);
    }
    // The kinds of tokio-postgres's own errors are private, so only their text tells them apart.
    match cause.as_str() {
        "password missing" => login::no_password(password),
        "server did not use channel binding" => login::not_bound(),
        "unsupported authentication method" | "unsupported SASL mechanism" => login::unknown_method(),
        _ => login::garbled(cause),
    }
}
