//! Channel binding: what ties a SCRAM login to the TLS connection that it is made on.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::x509::X509Ref;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::socket::Socket;

/// `tls-server-end-point` of RFC 5929: a hash by the certificate's own algorithm, or by SHA-256 in place of a weak one.
pub(super) fn end_point(certificate: &X509Ref) -> Option<Vec<u8>> {
    let hash = match signature_hash(certificate)? {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        strong => MessageDigest::from_nid(strong)?,
    };
    Some(certificate.digest(hash).ok()?.to_vec())
}

fn signature_hash(certificate: &X509Ref) -> Option<Nid> {
    let algorithm = certificate.signature_algorithm().object().nid();
    if algorithm != Nid::RSASSAPSS {
        return Some(algorithm.signature_algorithms()?.digest);
    }
    // RSA-PSS names its hash in parameters, which the openssl crate shows only in print. The signature's come last.
    let text = certificate.to_text().ok()?;
    let text = String::from_utf8_lossy(&text);
    let name = text.rsplit_once("Hash Algorithm:")?.1.split_ascii_whitespace().next()?;
    Some(MessageDigest::from_name(name)?.type_())
}

/// A stream whose handshake is done.
pub(crate) struct Encrypted {
    pub socket: Socket,
    /// `None` where the server's certificate allows no binding.
    pub binding: Option<Vec<u8>>,
}

/// Hands tokio-postgres such a stream as if it had made the handshake itself, so that its SCRAM takes our binding.
pub(crate) struct AlreadyEncrypted;

impl TlsConnect<Encrypted> for AlreadyEncrypted {
    type Stream = Encrypted;
    type Error = Infallible;
    type Future = Ready<Result<Encrypted, Infallible>>;

    fn connect(self, stream: Encrypted) -> Self::Future {
        ready(Ok(stream))
    }
}

impl TlsStream for Encrypted {
    fn channel_binding(&self) -> ChannelBinding {
        self.binding.clone().map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Encrypted {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, into)
    }
}

impl AsyncWrite for Encrypted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
