//! Who gets an answer.
//!
//! A request must bring the token itself, as a header or in its address. There is no cookie: a browser would send that
//! on behalf of other sites, and to every other port of this host. Our script keeps the token in the storage of our own
//! origin instead. So another site's request has nothing to show, whatever name it reaches us by.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;

use super::{Monitor, failure, layout};

const SHORTEST_TOKEN: usize = 16;

const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub struct Token(String);

impl Token {
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        openssl::rand::rand_bytes(&mut bytes)
            .map_err(|error| Error::new(&SqlState::SYSTEM_ERROR, format!("could not make a token: {error}")))?;
        Ok(Self(hex::encode(bytes)))
    }

    pub fn chosen(text: String) -> Result<Self> {
        if text.len() < SHORTEST_TOKEN
            || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            let message =
                format!("a token must have at least {SHORTEST_TOKEN} characters, of letters, digits, - and _");
            return Err(Error::new(&SqlState::INVALID_PARAMETER_VALUE, message).hint("openssl rand -hex 16 makes one."));
        }
        Ok(Self(text))
    }

    /// The time that this takes tells nothing of where they differ.
    fn is(&self, offered: &str) -> bool {
        offered.len() == self.0.len() && openssl::memcmp::eq(offered.as_bytes(), self.0.as_bytes())
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Deserialize)]
struct InAddress {
    token: String,
}

pub async fn require_token(State(monitor): State<Arc<Monitor>>, request: Request, next: Next) -> Response {
    let in_header =
        request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
    let in_address = serde_urlencoded::from_str::<InAddress>(request.uri().query().unwrap_or_default());
    if in_header.is_some_and(|token| monitor.token.is(token)) || in_address.is_ok_and(|it| monitor.token.is(&it.token))
    {
        return next.run(request).await;
    }
    let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
    if !request.uri().path().starts_with("/api/") {
        return (StatusCode::UNAUTHORIZED, challenge, layout::locked()).into_response();
    }
    let error = Error::new(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION, "the token is missing or wrong")
        .hint("Send the one that pgcdc monitor has printed, as \"Authorization: Bearer TOKEN\".");
    (StatusCode::UNAUTHORIZED, challenge, failure::as_json(&error)).into_response()
}

/// Has the browser run only our own files, show us in no frame, and keep nothing.
pub async fn confine(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
