//! `pgcdc monitor`: the state of replication, and history, in a browser.
//!
//! Each of the `pages` is read from the database with the role's own rights, and sent as HTML, or under `/api/` as
//! JSON. The script in `assets/` only fetches pages, posts `actions` and draws charts. All data is behind the `guard`.

mod actions;
mod assets;
mod changes;
mod charts;
mod failure;
mod guard;
mod layout;
mod page;
mod pages;
mod parts;
mod table;
mod table_findings;
mod validations;

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::middleware::{from_fn_with_state, map_response};
use openssl::ssl::SslAcceptor;
use pgcdc_connection::Target;
use pgcdc_error::{Error, Result, SqlState};
use tokio::net::TcpListener;
use tracing::warn;

use self::guard::Token;
use self::table_findings::TableFindings;
pub use self::validations::Validate;
use self::validations::Validations;
use crate::http;
use crate::pool::Pool;

const CONNECTIONS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(30);

/// What `pgcdc monitor` was asked to do.
pub struct Options {
    /// The database that holds the extension.
    pub distributor: Target,
    /// Where to serve.
    pub listen: SocketAddr,
    /// A certificate and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Whether an address other than loopback may do without those.
    pub allows_http: bool,
    /// Takes the place of a random one.
    pub token: Option<String>,
    /// Whether to offer no action.
    pub is_read_only: bool,
    /// Compares a subscriber with its publisher.
    pub validate: Validate,
}

/// A monitor whose options have been checked.
pub struct Server {
    listen: SocketAddr,
    tls: Option<SslAcceptor>,
    monitor: Arc<Monitor>,
}

/// What all requests share.
struct Monitor {
    pool: Arc<Pool>,
    token: Token,
    is_read_only: bool,
    validations: Validations,
    table_findings: TableFindings,
}

impl Server {
    /// An error here is one of usage.
    pub fn new(options: Options) -> Result<Self> {
        let Options { distributor, listen, tls, allows_http, token, is_read_only, validate } = options;
        if !listen.ip().to_canonical().is_loopback() && tls.is_none() && !allows_http {
            let message = format!("{listen} is not a loopback address, so others could read the token and the rows");
            return Err(Error::new(&SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("Give --tls-cert and --tls-key, or --allow-http if something else encrypts the way."));
        }
        let monitor = Monitor {
            pool: Pool::new(distributor, CONNECTIONS, PATIENCE),
            token: token.map_or_else(Token::random, Token::chosen)?,
            is_read_only,
            validations: Validations::new(validate),
            table_findings: TableFindings::default(),
        };
        let tls = tls.map(|(certificate, key)| http::tls(&certificate, &key)).transpose()?;
        Ok(Self { listen, tls, monitor: Arc::new(monitor) })
    }

    /// Prints the address to open, and serves for ever.
    pub async fn run(self) -> Result<Infallible> {
        let Self { listen, tls, monitor } = self;
        let listener = TcpListener::bind(listen).await.map_err(|error| {
            Error::new(&SqlState::SYSTEM_ERROR, format!("could not listen at {listen}: {error}"))
                .hint("Give --listen an address of this machine, with a port that is free.")
        })?;
        // Whoever has just started us is there to read of a mistyped name. The pages tell of all else.
        let trouble = match monitor.pool.with(async |_| Ok(())).await {
            Err(error) if error.is(&SqlState::INVALID_CATALOG_NAME) || error.sqlstate().starts_with("28") => {
                return Err(error);
            }
            outcome => outcome.err(),
        };
        let mut address = listener.local_addr().unwrap_or(listen);
        if address.ip().is_unspecified() {
            address.set_ip([127, 0, 0, 1].into());
        }
        let scheme = if tls.is_some() { "https" } else { "http" };
        let _ = writeln!(std::io::stdout(), "{scheme}://{address}/?token={}", monitor.token);
        trouble.inspect(|error| warn!("{error}"));

        let guarded = pages::routes().merge(actions::routes()).fallback(failure::not_found);
        let router = guarded.layer(from_fn_with_state(Arc::clone(&monitor), guard::require_token));
        let router = router.merge(assets::routes()).layer(map_response(guard::confine));
        Ok(http::serve(listener, tls, router.with_state(monitor)).await)
    }
}
