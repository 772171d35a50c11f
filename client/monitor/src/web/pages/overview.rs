//! The first page: whether all is well, the way of a change, and the last hour or day.

use maud::{Markup, html};
use pg_cdc_protocol::documents::{Finding, StatusViews};
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};

use super::flow::{Flow, Rate};
use crate::status::{LEGS, Status};
use crate::web::charts::{self, Series, Span, Unit};
use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{address, counted, finding, next_steps, not_enabled, subscription_address};

/// The part of the status that any role may see.
const CAPTURE_STATUS: &str = "
    SELECT json_build_object(
        'log', (SELECT to_jsonb(c) || jsonb_build_object('lag_seconds', extract(epoch FROM lag)) FROM cdc.capture_status c),
        'queues', '[]'::json, 'subscriptions', '[]'::json,
        'findings', ARRAY(SELECT f FROM cdc_internal.findings(cdc_internal.caller(), NULL, checks_tables => false) f))";

const RATES: &str = "SELECT to_json(ARRAY(SELECT r FROM cdc_internal.rates(cdc_internal.caller()) r))";
const CAPTURES: &str = "SELECT to_json(EXISTS (SELECT FROM cdc.capture_instances))";

/// So many problems are shown before the rest is folded away.
const PROBLEMS_SHOWN: usize = 3;

#[derive(Clone, Deserialize)]
pub struct Query {
    #[serde(default)]
    span: Span,
}

#[derive(Serialize)]
pub struct Overview {
    status: Status,
    /// No table is captured or published.
    is_empty: bool,
    rates: Vec<Rate>,
    log: Series,
    /// `None` where nothing is published.
    queue: Option<Series>,
    subscriber: Option<Series>,
}

impl Page for Overview {
    type Query = Query;
    const SECTION: Section = Section::Overview;
    const IS_LIVE: bool = true;

    fn title(_: &Query) -> String {
        "Overview".into()
    }

    async fn read(
        distributor: &Distributor,
        Context { viewer, monitor }: &Context,
        &Query { span }: &Query,
    ) -> Result<Self> {
        let of_tables = monitor.table_findings.read(distributor).await?;
        let mut views = match viewer.is_replicator {
            true => distributor.status(None, false).await?,
            false => distributor.look(CAPTURE_STATUS, ()).await?,
        };
        views.findings.extend(of_tables);
        let place = |leg: &str| LEGS.iter().position(|&known| known == leg).unwrap_or(LEGS.len());
        views.findings.sort_by_key(|finding| (finding.severity != "error", place(&finding.leg)));
        let status =
            if viewer.is_replicator { Status::complete(distributor, views).await? } else { Status::new(views) };
        let publishes = !status.views.queues.is_empty();
        let is_empty = !publishes && !distributor.look::<bool>(CAPTURES, ()).await?;
        let series = async |leg| Series::read(distributor, leg, "", span).await;
        let (queue, subscriber) = match publishes {
            true => (Some(series("queue").await?), Some(series("subscriber").await?)),
            false => (None, None),
        };
        Ok(Self {
            status,
            is_empty,
            rates: distributor.look(RATES, ()).await?,
            log: series("log").await?,
            queue,
            subscriber,
        })
    }

    fn heading(_: &Query) -> Markup {
        html! {}
    }

    fn render(&self, context: &Context, query: &Query) -> Markup {
        let views @ StatusViews { log: Some(log), findings, .. } = &self.status.views else { return not_enabled() };
        let flow = Flow { viewer: &context.viewer, views, log, rates: &self.rates };
        let errors = findings.iter().filter(|finding| finding.severity == "error").count() as u64;
        let warnings = findings.len() as u64 - errors;
        let (tone, verdict) = match (errors, warnings) {
            (0, 0) if context.viewer.is_replicator => ("good", "All is well".into()),
            (0, 0) => ("good", "Capture is well".into()),
            (0, _) => ("warning", counted(warnings, "warning")),
            (_, 0) => ("error", counted(errors, "problem")),
            _ => ("error", format!("{} and {}", counted(errors, "problem"), counted(warnings, "warning"))),
        };
        let (first, rest) = findings.split_at(findings.len().min(PROBLEMS_SHOWN));
        html! {
            h1.verdict.(tone) { (verdict) }
            p.lead { (flow.summary()) }
            div #findings .stack {
                @for finding in first { (problem(finding)) }
                @if !rest.is_empty() {
                    details { summary { (rest.len()) " more" } div.stack { @for finding in rest { (problem(finding)) } } }
                }
            }
            (flow.render())
            @if self.is_empty && context.viewer.is_replicator {
                (next_steps("No table is captured or published yet", "Keep a table's history, or replicate it, or both:", FIRST_TABLE))
            }
            (charts::section(query.span, |span| address("/", &[("span", span)]), self.charts()))
        }
    }
}

const FIRST_TABLE: &str = "CALL cdc.enable_table('orders');

CALL cdc.create_publication('sales', tables => '{orders}');
CALL cdc.create_subscription('reports', 'sales', subscriber => 'host=reports dbname=shop');";

impl Overview {
    fn charts(&self) -> Markup {
        let (log, reader) = (&self.log, ("Log reader", &self.log.lag_seconds));
        html! {
            @if let Some((queue, subscriber)) = self.queue.as_ref().zip(self.subscriber.as_ref()) {
                (log.chart("Lag", Unit::Seconds, &[("Slowest subscriber", &subscriber.lag_seconds), reader]))
                (log.chart("Changes", Unit::PerSecond, &[("Applied", &subscriber.rate), ("Queued", &queue.rate)]))
                (log.chart("Queue size", Unit::Bytes, &[("All queues", &queue.bytes)]))
            } @else {
                (log.chart("Lag", Unit::Seconds, &[reader]))
                (log.chart("WAL read", Unit::BytesPerSecond, &[("Log reader", &log.rate)]))
            }
            (log.chart("Retained WAL", Unit::Bytes, &[("Slot", &log.bytes)]))
        }
    }
}

fn problem(found: &Finding) -> Markup {
    let heading = html! {
        @if let Some(name) = found.object.strip_prefix("subscription ") {
            a href=(subscription_address(name)) { (found.object) }
        } @else {
            (found.object)
        }
    };
    finding(heading, found)
}
