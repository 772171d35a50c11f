//! Serving HTTP, with or without TLS.

use std::convert::Infallible;
use std::path::Path;
use std::pin::Pin;
use std::time::Duration;

use axum::{BoxError, Router};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use pgcdc_error::{Error, Result, SqlState};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_openssl::SslStream;
use tower::ServiceExt;
use tracing::{debug, warn};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads a certificate chain and its key.
pub fn tls(certificate: &Path, key: &Path) -> Result<SslAcceptor> {
    let acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).and_then(|mut acceptor| {
        acceptor.set_certificate_chain_file(certificate)?;
        acceptor.set_private_key_file(key, SslFiletype::PEM)?;
        acceptor.check_private_key().map(|()| acceptor.build())
    });
    acceptor.map_err(|error| {
        let cause = error.errors().iter().filter_map(|error| error.reason()).collect::<Vec<_>>().join(", ");
        let message =
            format!("could not use certificate {} with key {}: {cause}", certificate.display(), key.display());
        Error::new(&SqlState::CONFIG_FILE_ERROR, message).hint("Both must be readable PEM files, and belong together.")
    })
}

/// Answers requests for ever.
pub async fn serve(listener: TcpListener, tls: Option<SslAcceptor>, router: Router) -> Infallible {
    loop {
        let Ok((socket, _)) = listener.accept().await.inspect_err(|error| warn!("could not accept a client: {error}"))
        else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        let (tls, router) = (tls.clone(), router.clone());
        tokio::spawn(async move {
            let served = match tls {
                Some(tls) => converse_encrypted(socket, &tls, router).await,
                None => converse(socket, router).await,
            };
            served.unwrap_or_else(|error| debug!("lost a client: {error}"));
        });
    }
}

async fn converse_encrypted(socket: TcpStream, tls: &SslAcceptor, router: Router) -> Result<(), BoxError> {
    let mut stream = SslStream::new(Ssl::new(tls.context())?, socket)?;
    timeout(HANDSHAKE_TIMEOUT, Pin::new(&mut stream).accept()).await??;
    converse(stream, router).await
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) -> Result<(), BoxError> {
    let service = service_fn(move |request| router.clone().oneshot(request));
    Ok(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await?)
}
