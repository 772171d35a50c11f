//! The files of TLS: whom we trust, and who we are.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslContextBuilder, SslFiletype};
use openssl::x509::store::{X509Lookup, X509StoreBuilder, X509StoreBuilderRef};
use openssl::x509::verify::X509VerifyFlags;

use crate::environment::Environment;
use crate::error::ConnectionError;
use crate::keywords::Keywords;

/// The authorities that we trust.
#[derive(Clone)]
pub(super) enum Roots {
    /// `sslrootcert=system`.
    System,
    /// Those in a file, which need not exist.
    File(Option<PathBuf>, Revocations),
}

/// The lists of revoked certificates.
#[derive(Clone)]
pub(super) struct Revocations {
    file: Option<PathBuf>,
    is_file_named: bool,
    folder: Option<PathBuf>,
}

impl Roots {
    pub fn new(keywords: &Keywords, environment: &Environment) -> Self {
        if keywords.text("sslrootcert") == Some("system") {
            return Self::System;
        }
        let (is_file_named, folder) = (keywords.text("sslcrl").is_some(), keywords.path("sslcrldir"));
        let list = file(keywords, "sslcrl", environment, "root.crl").filter(|_| is_file_named || folder.is_none());
        let roots = file(keywords, "sslrootcert", environment, "root.crt");
        Self::File(roots, Revocations { file: list, is_file_named, folder })
    }

    /// Returns whether there are any. If there are, the server's certificate is checked whatever the `sslmode`.
    pub fn load(&self, builder: &mut SslContextBuilder, required: bool) -> Result<bool, ConnectionError> {
        // A connector starts out trusting the system's authorities.
        let Self::File(path, revocations) = self else { return Ok(true) };
        builder.set_cert_store(X509StoreBuilder::new().map_err(unusable)?.build());
        match path {
            Some(path) if path.exists() => {
                builder.set_ca_file(text(path)?).map_err(|e| unreadable("root certificate", path, reason(&e)))?;
                revocations.load(builder.cert_store_mut())?;
                Ok(true)
            }
            _ if required => {
                let path = path.as_deref().unwrap_or(Path::new("~/.postgresql/root.crt")).display();
                Err(ConnectionError::invalid(format!("root certificate file \"{path}\" does not exist")).with_hint(
                    "Set sslrootcert to the certificate of the authority that signed the server's, \
                     or to \"system\" for the authorities that this machine trusts.",
                ))
            }
            _ => Ok(false),
        }
    }
}

impl Revocations {
    fn load(&self, store: &mut X509StoreBuilderRef) -> Result<(), ConnectionError> {
        let file = self.file.as_deref().filter(|file| file.exists());
        if let Some(file) = file {
            let lookup = store.add_lookup(X509Lookup::file()).map_err(unusable)?;
            let loaded = lookup.load_crl_file(text(file)?, SslFiletype::PEM);
            loaded.map_err(|error| unreadable("revocation list", file, reason(&error)))?;
        } else if let Some(missing) = self.file.as_ref().filter(|_| self.is_file_named) {
            tracing::warn!("revocation list file \"{}\" does not exist, and is ignored", missing.display());
        }
        if let Some(folder) = &self.folder {
            let lookup = store.add_lookup(X509Lookup::hash_dir()).map_err(unusable)?;
            lookup.add_dir(text(folder)?, SslFiletype::PEM).map_err(unusable)?;
        }
        if file.is_some() || self.folder.is_some() {
            store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL).map_err(unusable)?;
        }
        Ok(())
    }
}

/// Our own certificate, which need not exist, and its key.
#[derive(Clone)]
pub(super) struct Identity {
    certificate: PathBuf,
    key: Option<PathBuf>,
    passphrase: String,
}

impl Identity {
    pub fn new(keywords: &Keywords, environment: &Environment) -> Option<Self> {
        if keywords.text("sslcertmode") == Some("disable") {
            return None;
        }
        Some(Self {
            certificate: file(keywords, "sslcert", environment, "postgresql.crt")?,
            key: file(keywords, "sslkey", environment, "postgresql.key"),
            passphrase: keywords.text("sslpassword").unwrap_or_default().into(),
        })
    }

    pub fn load(&self, builder: &mut SslContextBuilder) -> Result<(), ConnectionError> {
        let certificate = &self.certificate;
        match fs::metadata(certificate) {
            Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => return Ok(()),
            found => found.map_err(|error| unreadable("certificate", certificate, error))?,
        };
        let loaded = builder.set_certificate_chain_file(text(certificate)?);
        loaded.map_err(|error| unreadable("certificate", certificate, reason(&error)))?;

        let invalid = |problem| {
            ConnectionError::invalid(format!("certificate file \"{}\" {problem}", certificate.display()))
                .with_hint("Set sslkey to the key that the certificate was made for.")
        };
        let path = self.key.as_deref().ok_or_else(|| invalid("has no private key"))?;
        let key = self.read_key(path)?;
        let paired = builder.set_private_key(&key).and_then(|()| builder.check_private_key());
        paired.map_err(|_| invalid("does not match the private key"))
    }

    fn read_key(&self, path: &Path) -> Result<PKey<Private>, ConnectionError> {
        let failed = |problem: &dyn fmt::Display| unreadable("private key", path, problem);
        let metadata = fs::metadata(path).map_err(|e| failed(&e).with_hint("Set sslkey to the certificate's key."))?;
        if !metadata.is_file() {
            return Err(failed(&"it is not a plain file"));
        }
        // Root may share a key with a group.
        let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
        if metadata.mode() & forbidden != 0 {
            return Err(failed(&"others have access to it").with_hint("Run chmod 600 on it, or 640 if root owns it."));
        }
        let bytes = fs::read(path).map_err(|error| failed(&error))?;
        // Without a callback, OpenSSL would ask on the terminal.
        let passphrase =
            |mut buffer: &mut [u8]| Ok(io::Write::write(&mut buffer, self.passphrase.as_bytes()).unwrap_or(0));
        let key = PKey::private_key_from_pem_callback(&bytes, passphrase);
        key.or_else(|error| PKey::private_key_from_der(&bytes).map_err(|_| error))
            .map_err(|error| failed(&reason(&error)).with_hint("If the key is encrypted, give its sslpassword."))
    }
}

/// The openssl crate panics on a path that is not UTF-8, as one under `HOME` can be.
fn text(path: &Path) -> Result<&str, ConnectionError> {
    path.to_str().ok_or_else(|| unreadable("TLS", path, "its name is not valid UTF-8"))
}

fn unreadable(kind: &str, path: &Path, problem: impl fmt::Display) -> ConnectionError {
    ConnectionError::invalid(format!("could not use {kind} file \"{}\": {problem}", path.display()))
}

pub(super) fn unusable(error: ErrorStack) -> ConnectionError {
    ConnectionError::failed(format!("could not set up TLS: {}", reason(&error)))
}

/// The first cause, without OpenSSL's codes and source lines.
pub(super) fn reason(stack: &ErrorStack) -> String {
    stack.errors().iter().find_map(|error| error.reason()).map_or_else(|| stack.to_string(), String::from)
}

/// The file that a keyword names, or else its default in `~/.postgresql`.
fn file(keywords: &Keywords, keyword: &str, environment: &Environment, default: &str) -> Option<PathBuf> {
    keywords.path(keyword).or_else(|| environment.in_home(&format!(".postgresql/{default}")))
}
