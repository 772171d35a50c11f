//! The pages, and their addresses.

mod consumers;
mod copies;
mod details;
mod entries;
mod flow;
mod history;
mod overview;
mod pending;
mod repair;
mod stop;
mod subscription;
mod transaction;
mod validation;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;

use super::{Monitor, failure, page};
use crate::Status;

pub fn routes() -> Router<Arc<Monitor>> {
    Router::new()
        .route("/api/status", get(status))
        .merge(page::routes::<overview::Overview>("/", "/api/overview"))
        .merge(page::routes::<subscription::Subscription>("/subscription", "/api/subscription"))
        .merge(page::routes::<pending::Pending>("/pending", "/api/pending"))
        .merge(page::routes::<repair::Repair>("/repair", "/api/repair"))
        .merge(page::routes::<history::History>("/history", "/api/history"))
        .merge(page::routes::<transaction::Transaction>("/transaction", "/api/transaction"))
        .merge(page::routes::<consumers::Consumers>("/consumers", "/api/consumers"))
        .merge(page::routes::<copies::Copies>("/copies", "/api/copies"))
}

/// What `pgcdc status --json` prints.
async fn status(State(monitor): State<Arc<Monitor>>) -> Response {
    let status = monitor.pool.with(async |distributor| Status::of(distributor, None).await).await;
    status.map_or_else(|error| failure::as_json(&error), |status| page::json_response(&status))
}
