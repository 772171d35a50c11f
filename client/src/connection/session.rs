//! A connection for SQL: tokio-postgres on a stream, and the task that drives it.

use std::convert::Infallible;
use std::error::Error;
use std::future::{Ready, poll_fn, ready};
use std::ops::{Deref, DerefMut};
use std::{fmt, iter};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::error::{DbError, Severity};
use tokio_postgres::tls::{TlsConnect, TlsStream};
use tokio_postgres::{AsyncMessage, Client, Config, NoTls, SimpleQueryMessage};

use super::attempts::{self, Failure, Login, Next, Stream};
use super::password_file::Password;
use super::target::ServerKind;
use super::{ConnectionError, Target};

/// An open connection. Dropping it closes the socket without waiting for a query in flight.
pub struct Connection {
    client: Client,
    notifications: Mutex<mpsc::Receiver<()>>,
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
    /// Returns once a NOTIFY has arrived since the last call, or the connection has closed.
    ///
    /// Any number of notifications count as one. None is lost if the future is dropped.
    pub async fn notified(&self) {
        self.notifications.lock().await.recv().await;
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
        let (notify, notifications) = mpsc::channel(1);
        let mut driver = JoinSet::new();
        driver.spawn(async move {
            while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
                match message {
                    // If the channel is full, the wake-up that is in it stands for this one too.
                    Ok(AsyncMessage::Notification(_)) => _ = notify.try_send(()),
                    Ok(AsyncMessage::Notice(notice)) => log_notice(&notice),
                    Ok(_) => {}
                    // The client learns only that the connection is closed, so the cause is told here.
                    Err(error) if !error.is_closed() => return tracing::warn!("lost {label}: {}", cause(&error)),
                    Err(_) => return,
                }
            }
        });
        Ok(Self { client, notifications: Mutex::new(notifications), driver })
    }

    async fn ensure_kind(self, wanted: ServerKind) -> Result<Self, ConnectionError> {
        const READ_ONLY: &str = "SHOW transaction_read_only";
        const IN_RECOVERY: &str = "SELECT pg_catalog.pg_is_in_recovery()";
        let (query, expected, otherwise) = match wanted {
            ServerKind::Any => return Ok(self),
            ServerKind::ReadWrite => (READ_ONLY, "off", "the session is read-only"),
            ServerKind::ReadOnly => (READ_ONLY, "on", "the session is not read-only"),
            ServerKind::Primary => (IN_RECOVERY, "f", "the server is a standby"),
            ServerKind::Standby => (IN_RECOVERY, "t", "the server is not a standby"),
        };
        let answer = self.simple_query(query).await.map_err(|error| ConnectionError::failed(cause(&error)))?;
        if answer
            .iter()
            .any(|m| matches!(m, SimpleQueryMessage::Row(row) if row.try_get(0).ok() == Some(Some(expected))))
        {
            return Ok(self);
        }
        self.close().await;
        Err(ConnectionError::failed(otherwise).with_hint("List a host of the kind that target_session_attrs asks for."))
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

/// Hands tokio-postgres a stream whose handshake is done, as a TLS stream, so that SCRAM can bind to it.
struct AlreadyEncrypted;

impl<S: TlsStream + Unpin> TlsConnect<S> for AlreadyEncrypted {
    type Stream = S;
    type Error = Infallible;
    type Future = Ready<Result<S, Infallible>>;

    fn connect(self, stream: S) -> Self::Future {
        ready(Ok(stream))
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
        let sqlstate = refusal.code().code();
        let hint = refusal.hint().map_or_else(|| advice(sqlstate, password), String::from);
        let error = ConnectionError::failed(cause).with_sqlstate(sqlstate).with_hint(hint);
        return Next::for_sqlstate(sqlstate).after(error);
    }
    // The kinds of tokio-postgres's own errors are private, so only their text tells them apart.
    let (message, hint) = match cause.as_str() {
        "password missing" => (
            match password {
                Password::Missing(Some(why)) => format!("the server asks for a password, and {why}"),
                _ => "the server asks for a password, and none was supplied".into(),
            },
            "Put it in the password file (~/.pgpass, mode 600), or set PGPASSWORD.",
        ),
        "server did not use channel binding" => (
            "the server did not use channel binding, which channel_binding requires".into(),
            "Channel binding needs TLS, and scram-sha-256 in pg_hba.conf.",
        ),
        "unsupported authentication method" | "unsupported SASL mechanism" => (
            "the server asks for a method of authentication that is not supported".into(),
            "Use scram-sha-256, cert or peer for this role in pg_hba.conf.",
        ),
        _ => (cause, "Check that the port is PostgreSQL's, and see the server's log."),
    };
    Next::Stop.after(ConnectionError::failed(message).with_hint(hint))
}

fn advice(sqlstate: &str, password: &Password) -> String {
    match (sqlstate, password) {
        ("28P01", Password::Filed(_, file)) => {
            return format!("Check the role's name, and its password in \"{}\".", file.display());
        }
        ("28P01", _) => "Check the role's name and its password.",
        ("28000", _) => {
            "Check that the role exists and may log in, and that a line of the server's pg_hba.conf admits it \
             to this database, from this address, with this encryption and certificate."
        }
        ("3D000", _) => "Name a database that exists: psql -l lists them. The default is the role's name.",
        ("42501", _) => "Grant the role CONNECT on the database, and the right to set what is in options.",
        ("53300", _) => "Close other connections, or raise max_connections or the connection limit.",
        ("57P03", _) => "Try again once the server takes connections.",
        _ => "See the server's log.",
    }
    .into()
}
