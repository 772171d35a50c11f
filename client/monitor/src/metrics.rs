//! The status in Prometheus's text format, over HTTP. Each scrape asks the distributor, so any agent gives the same.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use pg_cdc_protocol::documents::{StatusViews, SubscriptionStatus};
use pgcdc_connection::Target;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use tokio::net::TcpListener;
use tracing::warn;

use crate::http;
use crate::pool::Pool;
use crate::status::{LEGS, Status};

/// A distributor that takes longer counts as down.
const PATIENCE: Duration = Duration::from_secs(8);

const STATES: [&str; 7] = ["new", "snapshot", "streaming", "retrying", "stopped", "paused", "expired"];

/// Answers scrapes for ever. They take turns, so that they never use more than one of the server's connections.
pub async fn serve(listener: TcpListener, distributor: Target) -> Infallible {
    let router = Router::new().route("/", get(answer)).route("/metrics", get(answer));
    let router = router.fallback((StatusCode::NOT_FOUND, "The metrics are at /metrics.\n"));
    http::serve(listener, None, router.with_state(Pool::new(distributor, 1, PATIENCE))).await
}

async fn answer(State(pool): State<Arc<Pool>>) -> impl IntoResponse {
    let status = pool.with(async |distributor| Status::of(distributor, None).await).await;
    let text = encode(status.inspect_err(|error| warn!("metrics: {error}")).ok().as_ref());
    text.map(|text| ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Samples by their labels' values. One that is not known is left out.
type Samples<'a> = Vec<(Vec<&'a str>, Option<f64>)>;

fn encode(status: Option<&Status>) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("pgcdc".into()), None)?;
    let add = |name: &str, help: &str, labels: &[&str], samples: Samples| {
        let samples = samples.into_iter().filter_map(|(values, sample)| Some((values, sample?)));
        if name.ends_with("_total") {
            let counters = CounterVec::new(Opts::new(name, help), labels)?;
            samples.for_each(|(values, sample)| counters.with_label_values(&values).inc_by(sample));
            registry.register(Box::new(counters))
        } else {
            let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
            samples.for_each(|(values, sample)| gauges.with_label_values(&values).set(sample));
            registry.register(Box::new(gauges))
        }
    };
    let (flag, count) = (|holds: bool| Some(f64::from(u8::from(holds))), |count: u64| count as f64);
    add("up", "Whether the distributor answered.", &[], vec![(vec![], flag(status.is_some()))])?;
    let Some(StatusViews { log, queues, subscriptions, findings, .. }) = status.map(|status| &status.views) else {
        return TextEncoder.encode_to_string(&registry.gather());
    };

    let problems =
        LEGS.iter().flat_map(|&leg| ["error", "warning"].map(|severity| (leg, severity))).map(|(leg, severity)| {
            (
                vec![leg, severity],
                Some(
                    findings.iter().filter(|finding| finding.leg == leg && finding.severity == severity).count() as f64
                ),
            )
        });
    add("problems", "The findings of cdc.diagnose().", &["leg", "severity"], problems.collect())?;
    if let Some(log) = log {
        for (name, help, sample) in [
            ("log_retained_bytes", "The WAL that the slot holds back.", log.retained_log_bytes.map(count)),
            ("log_unread_bytes", "The WAL that the log reader has yet to read.", log.unread_log_bytes.map(count)),
            ("log_reader_lag_seconds", "For how long the log reader has been behind.", log.lag_seconds),
            ("log_reader_running", "Whether the log reader is running.", flag(log.state == "running")),
        ] {
            add(name, help, &[], vec![(vec![], sample)])?;
        }
    }
    let sizes = queues.iter().map(|queue| (vec![queue.publication.as_str()], Some(count(queue.queue_size))));
    add("queue_size_bytes", "What a queue holds.", &["publication"], sizes.collect())?;
    let ages = queues.iter().map(|queue| (vec![queue.publication.as_str()], Some(queue.queue_age_seconds)));
    add("queue_age_seconds", "For how long a queue has held its oldest change.", &["publication"], ages.collect())?;

    let each = |name: &str, help: &str, sample: &dyn Fn(&SubscriptionStatus) -> Option<f64>| {
        let samples = subscriptions.iter().map(|it| (vec![it.subscription.as_str()], sample(it)));
        add(&format!("subscription_{name}"), help, &["subscription"], samples.collect())
    };
    each("lag_seconds", "The age of the oldest transaction that is queued and not applied.", &|it| it.lag_seconds)?;
    each("last_sync_age_seconds", "The time since the position was last confirmed.", &|it| it.last_sync_seconds)?;
    each("pending_transactions", "Transactions that are queued and not applied.", &|it| {
        it.pending_transactions.map(count)
    })?;
    each("pending_commands", "Commands that are queued and not applied.", &|it| it.pending_commands.map(count))?;
    each("delivered_transactions_total", "Transactions that have been applied.", &|it| {
        Some(count(it.delivered_transactions))
    })?;
    each("delivered_commands_total", "Commands that have been applied.", &|it| Some(count(it.delivered_commands)))?;
    each("agent_running", "Whether an agent serves it.", &|it| flag(it.agent_is_running))?;
    each("blocked", "Whether its agent waits for a lock.", &|it| flag(it.blocked_by.is_some()))?;
    let states = subscriptions
        .iter()
        .flat_map(|it| STATES.map(|state| (vec![it.subscription.as_str(), state], flag(it.state == state))));
    add("subscription_state", "1 for the state that it is in.", &["subscription", "state"], states.collect())?;
    TextEncoder.encode_to_string(&registry.gather())
}
