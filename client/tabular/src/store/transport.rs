//! Which requests to an object store are worth sending again.
//!
//! object_store retries by an error's kind or status, for [`RETRY_PERIOD`]. This layer lies under that loop, and gives
//! it the kinds that suit a copy: one that has run for hours should outlast a restart of the store, and one with a
//! mistyped endpoint should fail at once.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use hyper::header::{HeaderValue, IF_NONE_MATCH};
use hyper::{Method, StatusCode};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, RetryConfig};
use pgcdc_error::Result;

/// A request is sent again with the signature that it had, which the stores take for 15 minutes.
const RETRY_PERIOD: Duration = Duration::from_secs(5 * 60);

/// How long a store may be silent, unless the user sets a read timeout.
const PATIENCE: Duration = Duration::from_secs(30);

/// A request of this size may take long merely because the link is slow.
const LARGE_UPLOAD: usize = 1 << 20;

/// For a store that has never answered.
const FIRST_TRIES: u32 = 4;

pub fn retries() -> RetryConfig {
    let backoff = BackoffConfig { base: 3.0, ..BackoffConfig::default() };
    RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: RETRY_PERIOD }
}

/// Makes a [`Transport`] to a store of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connector {
    S3,
    Azure,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let given = options.get_config_value(&ClientConfigKey::ReadTimeout);
        let patience = given.map_or(Ok(PATIENCE), |given| humantime::parse_duration(&given));
        let patience =
            patience.map_err(|error| object_store::Error::Generic { store: "Config", source: error.into() })?;
        let client = |options| ReqwestConnector::default().connect(&options);
        Ok(HttpClient::new(Transport {
            kind: *self,
            client: client(options.clone().with_read_timeout(patience))?,
            upload_client: client(options.clone().with_read_timeout_disabled())?,
            patience,
            last_upload_ms: AtomicU64::new(0),
            has_answered: AtomicBool::new(false),
            failures: AtomicU32::new(0),
            hidden: Mutex::default(),
        }))
    }
}

#[derive(Debug)]
struct Transport {
    kind: Connector,
    client: HttpClient,
    /// A read timeout would count the time that sending takes as silence.
    upload_client: HttpClient,
    patience: Duration,
    /// How long the last large upload took, or was waited for.
    last_upload_ms: AtomicU64,
    has_answered: AtomicBool,
    failures: AtomicU32,
    /// The paths of which S3 would not say whether they exist.
    hidden: Mutex<HashSet<String>>,
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if self.kind == Connector::S3 { self.call_s3(request).await } else { self.send(request).await }
    }
}

impl Transport {
    async fn call_s3(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let hidden = || self.hidden.lock().unwrap_or_else(PoisonError::into_inner);
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        // `Place::stamp` takes such an object to be missing. Should it exist, the store itself must refuse to replace
        // it.
        let makes_object = method == Method::PUT && request.uri().query().is_none() || completes_upload(&request);
        if makes_object && hidden().contains(&path) {
            request.headers_mut().insert(IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        let is_conditional = request.headers().contains_key(IF_NONE_MATCH);

        let mut response = self.send(request).await?;
        match response.status() {
            StatusCode::FORBIDDEN if method == Method::HEAD => _ = hidden().insert(path),
            StatusCode::OK | StatusCode::NOT_FOUND if method == Method::HEAD => _ = hidden().remove(&path),
            // Most Delta tables lack this file. It only shortens the listing of the log, so it is safe to do without.
            StatusCode::FORBIDDEN if path.ends_with("/_delta_log/_last_checkpoint") => {
                *response.status_mut() = StatusCode::NOT_FOUND;
            }
            // Another write is under way, and may yet fail. object_store would report that the object exists.
            StatusCode::CONFLICT if is_conditional && method == Method::PUT => {
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            }
            _ => {}
        }
        Ok(response)
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let outcome = if completes_upload(&request) {
            // A store may work on that for minutes in silence.
            self.upload_client.execute(request).await
        } else if request.body().content_length() >= LARGE_UPLOAD {
            self.upload(request).await
        } else {
            self.client.execute(request).await
        };
        self.has_answered.fetch_or(outcome.is_ok(), Relaxed);
        outcome.map_err(|error| {
            let is_absent = !self.has_answered.load(Relaxed) && self.failures.fetch_add(1, Relaxed) + 1 >= FIRST_TRIES;
            // The first kind is never retried, and the second always. Any request of ours may arrive twice, even a
            // Delta commit, which finds out whether the version that is in its way is its own.
            HttpError::new(if is_absent { HttpErrorKind::Unknown } else { HttpErrorKind::Request }, error)
        })
    }

    /// We cannot see how far an upload has got, so the last one is the measure. On a slow link each try gets longer.
    async fn upload(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (started, last) = (Instant::now(), Duration::from_millis(self.last_upload_ms.load(Relaxed)));
        let outcome = tokio::time::timeout(self.patience + 3 * last, self.upload_client.execute(request)).await;
        if !matches!(outcome, Ok(Err(_))) {
            self.last_upload_ms.store(started.elapsed().as_millis() as u64, Relaxed);
        }
        outcome.map_err(|elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed))?
    }
}

/// Whether it asks S3 to join the parts of an upload.
fn completes_upload(request: &HttpRequest) -> bool {
    request.method() == Method::POST && request.uri().query().is_some_and(|query| query.starts_with("uploadId="))
}
