//! An error as an answer.

use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use pgcdc_error::{Error, SqlState};
use serde_json::json;

use super::layout::Frame;
use super::page::json_response;
use super::parts::{advice, sentence};

/// The script takes 503 for a lost server, and keeps what it was showing.
pub fn status_of(error: &Error) -> StatusCode {
    match error.sqlstate() {
        "42501" => StatusCode::FORBIDDEN,
        "42704" | "42P01" | "ZC001" => StatusCode::NOT_FOUND,
        "55000" | "55P03" | "ZC002" | "ZC004" | "27000" => StatusCode::CONFLICT,
        _ if error.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
        code if code.starts_with("XX") => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    }
}

pub fn as_json(error: &Error) -> Response {
    let report = error.report();
    let body = json!({"sqlstate": report.sqlstate, "message": sentence(&report.message), "hint": report.hint});
    (status_of(error), json_response(&body)).into_response()
}

pub fn as_html(error: &Error) -> Markup {
    let report = error.report();
    html! {
        section #failure .finding.error role="alert" {
            p { (sentence(&report.message)) }
            (advice(&report.hint))
        }
    }
}

pub async fn not_found(uri: Uri) -> Response {
    let error = Error::new(&SqlState::UNDEFINED_OBJECT, format!("there is nothing at {}", uri.path()));
    if uri.path().starts_with("/api/") {
        return as_json(&error);
    }
    let frame = Frame { title: "Not found", ..Frame::default() };
    (StatusCode::NOT_FOUND, frame.around(html! { h1 { "Not found" } (as_html(&error)) })).into_response()
}
