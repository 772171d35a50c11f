//! TLS: the `ssl*` settings, the request to the server, and the handshake.

mod binding;
mod files;

use std::error::Error;
use std::io;
use std::sync::{Arc, OnceLock};

use bytes::BytesMut;
use openssl::ssl::{self, ConnectConfiguration, SslConnector, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::X509StoreContextRef;
use postgres_openssl::TlsConnector;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::tls::TlsConnect;

use self::binding::end_point;
pub(super) use self::binding::{AlreadyEncrypted, Encrypted};
use self::files::{Identity, Roots, reason, unusable};
use crate::environment::Environment;
use crate::error::ConnectionError;
use crate::keywords::{Keywords, invalid_value};
use crate::server_name::ServerNames;
use crate::socket::Socket;

/// `sslmode`, from the weakest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: &[(&str, SslMode)] = &[
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

/// From the oldest.
const VERSIONS: [(&str, SslVersion); 4] = [
    ("TLSv1", SslVersion::TLS1),
    ("TLSv1.1", SslVersion::TLS1_1),
    ("TLSv1.2", SslVersion::TLS1_2),
    ("TLSv1.3", SslVersion::TLS1_3),
];

/// The `ssl*` settings. The files that they name are read at each handshake, so that renewed ones are picked up.
#[derive(Clone)]
pub(super) struct TlsSettings {
    pub mode: SslMode,
    roots: Roots,
    identity: Option<Identity>,
    sends_server_name: bool,
    min_version: Option<SslVersion>,
    max_version: Option<SslVersion>,
}

/// What a handshake has made of the server's certificate. OpenSSL itself tells only that it failed.
#[derive(Default)]
struct Verdict {
    refusal: OnceLock<ConnectionError>,
    binding: OnceLock<Option<Vec<u8>>>,
}

impl TlsSettings {
    pub fn new(keywords: &Keywords, environment: &Environment) -> Result<Self, ConnectionError> {
        let roots = Roots::new(keywords, environment);
        let mode = match (keywords.choice("sslmode", MODES)?, &roots) {
            (None | Some(SslMode::VerifyFull), Roots::System) => SslMode::VerifyFull,
            // Anyone can get a certificate from a public authority, so only its name proves anything.
            (Some(_), Roots::System) => return Err(invalid_value("sslmode", "verify-full with sslrootcert=system")),
            (mode, _) => mode.unwrap_or(SslMode::Prefer),
        };
        let min = version(keywords, "ssl_min_protocol_version", "TLSv1.2")?;
        let max = version(keywords, "ssl_max_protocol_version", "")?;
        if max.is_some() && min > max {
            return Err(invalid_value("ssl_max_protocol_version", "at least the minimum, by default TLSv1.2"));
        }
        Ok(Self {
            mode,
            roots,
            identity: Identity::new(keywords, environment),
            sends_server_name: keywords.given("sslsni").is_none_or(|value| value.starts_with('1')),
            min_version: min.map(|index| VERSIONS[index].1),
            max_version: max.map(|index| VERSIONS[index].1),
        })
    }

    /// Starts TLS with a server that has agreed to it. `host` is empty if there is only a `hostaddr`.
    pub async fn handshake(&self, socket: Socket, host: &str) -> Result<Encrypted, ConnectionError> {
        let (settings, name) = (self.clone(), host.to_owned());
        // Reading certificates takes long enough to hold up other tasks.
        let configured = tokio::task::spawn_blocking(move || settings.configure(name)).await;
        let (configuration, verdict) = configured.map_err(|error| ConnectionError::failed(error.to_string()))??;
        let stream = TlsConnector::new(configuration, host).connect(socket).await;
        let stream =
            stream.map_err(|error| verdict.refusal.get().cloned().unwrap_or_else(|| failed_handshake(&*error)))?;
        Ok(Encrypted { socket: Box::new(stream), binding: verdict.binding.get().cloned().flatten() })
    }

    /// OpenSSL's side of one handshake, with every check in place.
    fn configure(&self, host: String) -> Result<(ConnectConfiguration, Arc<Verdict>), ConnectionError> {
        if self.mode == SslMode::VerifyFull && host.is_empty() {
            return Err(ConnectionError::invalid("sslmode=verify-full needs a host name to check")
                .with_hint("Give host as well as hostaddr."));
        }
        let mut builder = SslConnector::builder(SslMethod::tls_client()).map_err(unusable)?;
        builder.set_min_proto_version(self.min_version).map_err(unusable)?;
        builder.set_max_proto_version(self.max_version).map_err(unusable)?;
        postgres_openssl::set_postgresql_alpn(&mut builder).map_err(unusable)?;
        let has_roots = self.roots.load(&mut builder, self.mode >= SslMode::VerifyCa)?;
        if let Some(identity) = &self.identity {
            identity.load(&mut builder)?;
        }

        let mut configuration = builder.build().configure().map_err(unusable)?;
        configuration.set_use_server_name_indication(self.sends_server_name && !host.is_empty());
        // `judge` checks the name.
        configuration.set_verify_hostname(false);
        let verdict = Arc::<Verdict>::default();
        let (found, host) = (Arc::clone(&verdict), (self.mode == SslMode::VerifyFull).then_some(host));
        let mode = if has_roots { SslVerifyMode::PEER } else { SslVerifyMode::NONE };
        configuration.set_verify_callback(mode, move |trusted, chain| {
            if chain.error_depth() == 0 {
                found.binding.get_or_init(|| end_point(chain.current_cert()?));
            }
            !has_roots || judge(trusted, chain, host.as_deref()).map_err(|error| found.refusal.set(error)).is_ok()
        });
        Ok((configuration, verdict))
    }
}

/// Asks the server for TLS, and returns whether it agreed.
pub(super) async fn request(socket: &mut Socket) -> Result<bool, ConnectionError> {
    let mut message = BytesMut::new();
    frontend::ssl_request(&mut message);
    // One byte and no more: whatever follows it must go through TLS, or it could have been planted.
    let answer: io::Result<u8> = async {
        socket.write_all(&message).await?;
        socket.read_u8().await
    }
    .await;
    let problem = match answer {
        Ok(b'S') => return Ok(true),
        Ok(b'N') => return Ok(false),
        // We do not know yet who sent the error, so its text is not shown.
        Ok(b'E') => "the server answered the request for TLS with an error".into(),
        Ok(_) => "the answer to the request for TLS is not PostgreSQL's".into(),
        Err(error) => format!("the request for TLS got no answer: {error}"),
    };
    Err(ConnectionError::failed(problem).with_hint("Check that the port is PostgreSQL's, and see the server's log."))
}

/// The place in [`VERSIONS`] of a setting, which is no limit if empty.
fn version(keywords: &Keywords, keyword: &str, default: &str) -> Result<Option<usize>, ConnectionError> {
    let value = keywords.given(keyword).unwrap_or(default);
    let place = VERSIONS.iter().position(|(name, _)| name.eq_ignore_ascii_case(value));
    if place.is_none() && !value.is_empty() {
        return Err(invalid_value(keyword, "one of TLSv1, TLSv1.1, TLSv1.2, TLSv1.3"));
    }
    Ok(place)
}

/// Called for each certificate of the chain. The server's own is at depth 0.
fn judge(trusted: bool, chain: &X509StoreContextRef, host: Option<&str>) -> Result<(), ConnectionError> {
    if !trusted {
        let reason = chain.error().error_string();
        return Err(ConnectionError::failed(format!("the server's certificate is not trusted: {reason}")).with_hint(
            "Set sslrootcert to the certificate of the authority that signed the server's, \
             and check that the server's has not expired or been revoked.",
        ));
    }
    let Some(host) = host.filter(|_| chain.error_depth() == 0) else { return Ok(()) };
    chain.current_cert().map(ServerNames::of).unwrap_or_default().check(host).map_err(|names| {
        ConnectionError::failed(format!("the server's certificate is for {names:?}, not for \"{host}\""))
            .with_hint("Set host to a name in the certificate. If that name does not lead to the server, add hostaddr.")
    })
}

fn failed_handshake(error: &(dyn Error + 'static)) -> ConnectionError {
    let cause = error.source().unwrap_or(error);
    let stack = cause.downcast_ref::<ssl::Error>().and_then(ssl::Error::ssl_error);
    ConnectionError::failed(format!("the TLS handshake failed: {}", stack.map_or_else(|| cause.to_string(), reason)))
        .with_hint("Compare ssl_min_protocol_version and ssl_max_protocol_version with the server's, and see its log.")
}
